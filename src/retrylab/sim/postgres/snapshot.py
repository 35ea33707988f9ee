"""Restore a database's rows in place, which is several times faster than recreating it.

A table is truncated and reloaded. Deleted rows would change later query plans and the order of
unsorted results, so a run would depend on the runs before it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from retrylab.sim.postgres import wire
from retrylab.sim.postgres.tokens import quote_string
from retrylab.sim.postgres.upstream import UpstreamConnection
from retrylab.sim.postgres.wire import Backend, Frontend, Message, ServerError

_MAX_TABLE_BYTES = 16 * 2**20
_USER_RELATIONS = (
    "pg_class WHERE relnamespace::regnamespace::text "
    "NOT IN ('pg_catalog', 'information_schema', 'retrylab')"
)
_LIST_CATALOGS_SQL = """
    SELECT oid::regclass FROM pg_class
    WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r' AND NOT relisshared
    AND relname <> 'pg_statistic' AND has_table_privilege(oid, 'SELECT')
"""
_LIST_TRIGGERS_SQL = """
    SELECT tgrelid::regclass, quote_ident(tgname), CASE tgenabled WHEN 'A' THEN 'ALWAYS' END
    FROM pg_trigger WHERE NOT tgisinternal AND tgenabled IN ('O', 'A')
"""
# VACUUM and ANALYZE change query plans, but update pg_class without a new row version.
_MAINTENANCE_COUNT = (
    "pg_stat_get_vacuum_count(oid) + pg_stat_get_autovacuum_count(oid) "
    "+ pg_stat_get_analyze_count(oid) + pg_stat_get_autoanalyze_count(oid)"
)


class Snapshot:
    """The rows and the sequence values of a database."""

    def __init__(self, connection: UpstreamConnection, tables: list[str]) -> None:
        self._catalogs = [name for (name,) in connection.fetch_rows(_LIST_CATALOGS_SQL)]
        self._rows = {table: _copy_rows(connection, table) for table in tables}
        self._dependents: dict[str, set[str]] = defaultdict(set)
        for table, referenced_table in connection.fetch_rows(
            "SELECT conrelid::regclass, confrelid::regclass FROM pg_constraint "
            "WHERE contype = 'f' AND conrelid <> confrelid"
        ):
            self._dependents[referenced_table].add(table)
        populated = {table: self._dependents[table] for table in tables if self._rows[table]}
        self._load_order = list(TopologicalSorter(populated).static_order())[::-1]
        self._triggers = connection.fetch_rows(_LIST_TRIGGERS_SQL)
        self._restore_sequences_sql = "".join(
            f"SELECT setval({quote_string(name)}, {value}, '{is_called}');"
            for (name,) in connection.fetch_rows(
                f"SELECT oid::regclass FROM {_USER_RELATIONS} AND relkind = 'S'"
            )
            for value, is_called in connection.fetch_rows(
                f"SELECT last_value, is_called FROM {name}"
            )
        )
        self._baseline_xid = ""
        self._baseline: dict[str, str] = {}
        self._reload_tables(connection, tables)

    def record_baseline(self, connection: UpstreamConnection) -> None:
        """Prepare `connection` for `restore_rows`. Its database must equal the snapshot."""
        new_row_count = "count(*) FILTER (WHERE age(xmin) BETWEEN 0 AND (SELECT age($1::xid)))"
        queries = [f"SELECT '', sum({_MAINTENANCE_COUNT})::text FROM {_USER_RELATIONS}"]
        for table in (*self._catalogs, *self._rows):
            counts = f"count(*), ' ', {new_row_count}"
            name = quote_string(table)
            if table in self._rows:  # A write that was rolled back leaves only dead rows.
                counts += f", ' ', pg_relation_size({name})"
                if self._rows[table]:
                    counts += f", ' ', pg_stat_get_dead_tuples({name}::regclass)"
            queries.append(f"SELECT {name}, concat({counts}) FROM ONLY {table}")
        connection.fetch_rows(f"PREPARE fingerprint (text) AS {' UNION ALL '.join(queries)}")
        self._advance_baseline(connection)
        self._baseline = self._fetch_fingerprints(connection)

    def _advance_baseline(self, connection: UpstreamConnection) -> None:
        [[self._baseline_xid]] = connection.fetch_rows("SELECT txid_current() % 4294967296")

    def _fetch_fingerprints(self, connection: UpstreamConnection) -> dict[str, str]:
        rows = connection.fetch_rows(f"EXECUTE fingerprint('{self._baseline_xid}')")
        return {row[0]: row[1] for row in rows}

    def restore_rows(self, connection: UpstreamConnection) -> bool:
        """Undo all changes to the database of `connection` since the baseline.

        Return False if anything other than rows has changed, or on a server or socket error.
        """
        try:
            fingerprints = self._fetch_fingerprints(connection)
            changed = {
                name for name, value in fingerprints.items() if value != self._baseline[name]
            }
            if not changed <= self._rows.keys():
                return False
            self._reload_tables(connection, changed)
            self._advance_baseline(connection)
        except (ServerError, OSError):
            return False
        return True

    def _reload_tables(self, connection: UpstreamConnection, changed: Iterable[str]) -> None:
        """Reload the `changed` tables and those that reference them, in one transaction."""
        tables: set[str] = set()
        unvisited = set(changed)
        while unvisited:
            table = unvisited.pop()
            tables.add(table)
            unvisited |= self._dependents[table] - tables
        triggers = [trigger for trigger in self._triggers if trigger[0] in tables]
        statements = ["SET CONSTRAINTS ALL IMMEDIATE"]
        for table, name, _ in triggers:
            statements.append(f"ALTER TABLE ONLY {table} DISABLE TRIGGER {name}")
        if tables:
            names = (f"ONLY {table}" if table in self._rows else table for table in sorted(tables))
            statements.append(f"TRUNCATE {', '.join(names)}")
        copy_messages = []
        for table in self._load_order:
            if table in tables and self._rows.get(table):
                statements.append(f"COPY {table} FROM STDIN")
                copy_messages.append(Message(Frontend.COPY_DATA, self._rows[table]))
                copy_messages.append(Message(Frontend.COPY_DONE))
        for table, name, mode in triggers:
            statements.append(f"ALTER TABLE ONLY {table} ENABLE {mode} TRIGGER {name}")
        statements.append(self._restore_sequences_sql)
        connection.exchange_messages(wire.make_query(";".join(statements)), *copy_messages)


def _copy_rows(connection: UpstreamConnection, table: str) -> bytes:
    replies = connection.exchange_messages(wire.make_query(f"COPY {table} TO STDOUT"))
    return b"".join(reply.body for reply in replies if reply.kind == Backend.COPY_DATA)


def take_snapshot(connection: UpstreamConnection) -> Snapshot | None:
    """Return a snapshot of the database of `connection`, or None if it cannot be reloaded.

    That is the case for large tables, event triggers, and rows in a cycle of foreign keys.
    """
    sizes = connection.fetch_rows(
        f"SELECT oid::regclass, pg_table_size(oid) FROM {_USER_RELATIONS} AND relkind = 'r' "
        "AND relpersistence <> 't'"
    )
    is_large = sum(int(size) for _, size in sizes) > _MAX_TABLE_BYTES
    if is_large or connection.fetch_rows("SELECT 1 FROM pg_event_trigger"):
        return None
    try:
        return Snapshot(connection, [table for table, _ in sizes])
    except (ServerError, CycleError):
        return None
