"""The real database that backs a world's PostgreSQL database for the duration of a search."""

from __future__ import annotations

import random
import re
from collections.abc import Hashable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from importlib.resources import files
from urllib.parse import urlsplit

import psycopg

from retrylab.core.clients.database import Schema
from retrylab.sim.patches.thread_state import suspend_patches
from retrylab.sim.postgres import timers, wire
from retrylab.sim.postgres.audit import PREPARE_AUDIT_SQL
from retrylab.sim.postgres.migration import serve_migration
from retrylab.sim.postgres.server import (
    DISABLE_TIMERS_SQL,
    PostgresServer,
    convert_to_libpq_url,
)
from retrylab.sim.postgres.snapshot import Snapshot, take_snapshot
from retrylab.sim.postgres.timer_errors import trigger_timer_error
from retrylab.sim.postgres.translator import MessageTranslator
from retrylab.sim.postgres.upstream import UpstreamConnection
from retrylab.sim.postgres.wire import Backend, Frontend, Message, Parse, ServerError
from retrylab.sim.sql.scratch import Templates

_INITIAL_SLOT_COUNT = 4
_ASYNCHRONOUS_COMMAND = re.compile(r"\b(LISTEN|pg_terminate_backend)\b", re.IGNORECASE)
_LIST_PREPARED_SQL = (
    "SELECT quote_literal(gid) FROM pg_prepared_xacts WHERE database = current_database()"
)
_CONTROL_PARAMETERS = {
    "search_path": "pg_catalog",
    "client_encoding": "UTF8",
    "client_min_messages": "error",
    "default_transaction_isolation": "read committed",
    "extra_float_digits": "3",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
    "row_security": "off",
    "synchronous_commit": "off",
}


class MigrationError(Exception):
    """Wraps `cause`, an exception of the user's schema or migration rather than of the server."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class PostgresStorage:
    """A database that `prepare_database` returns to its migrated state before each run."""

    def __init__(
        self,
        server: PostgresServer,
        server_url: str,
        name: str,
        templates: Templates,
        template_key: Hashable,
    ) -> None:
        self._templates, self._template_key = templates, template_key
        self.server, self.name = server, name
        self.has_asynchronous_messages = False
        """Whether any SQL so far can make the server send a message to an idle session."""
        self.get_timer_error = cache(partial(trigger_timer_error, connect=self._open_connection))
        self._scheme = urlsplit(server_url).scheme
        self._template_name = f"{name}_template"
        self._has_template = False
        self._was_migrated = False
        self._control: UpstreamConnection | None = None
        self._snapshot: Snapshot | None = None
        self._is_restorable = False
        self._slot_count = _INITIAL_SLOT_COUNT
        self._default_timeouts: dict[str, int] = {}
        self._sequence_values: dict[str, int] = {}
        self._time_parameters: dict[object, frozenset[int] | None] = {}

    @property
    def control(self) -> UpstreamConnection:
        """Return the proxy's own connection to the database."""
        assert self._control
        return self._control

    def prepare_database(self, schema: Schema, seed: int, now: int) -> None:
        """Reset the database to its state after `schema` has run at the Unix time `now`, in µs."""
        is_restorable, self._is_restorable = self._is_restorable, False
        if not (is_restorable and self._snapshot and self._snapshot.restore_rows(self.control)):
            if self._has_template:
                self._replace_database(self._template_name)
            elif not self._copy_shared_template():
                self._migrate_database(schema, seed, now)
            self._create_slots(0)
            self.control.fetch_rows(PREPARE_AUDIT_SQL)
            if self._snapshot:
                self._snapshot.record_baseline(self.control)
        self._is_restorable = True
        self.set_sequences({"expired_sleep": 1})

    def _copy_shared_template(self) -> bool:
        """Copy the template of another process of the search. Return False if there is none."""
        if self._template_key not in self._templates:
            return False
        template_name, self.has_asynchronous_messages = self._templates[self._template_key]
        try:
            self._replace_database(template_name)
        except psycopg.errors.InvalidCatalogName:  # That process has dropped it.
            return False
        self._snapshot = take_snapshot(self.control)
        self._save_template()
        return True

    def _save_template(self) -> None:
        self.control.terminate_session()
        self.server.copy_database(self.name, self._template_name)
        self._has_template = True
        self._open_control()

    def _migrate_database(self, schema: Schema, seed: int, now: int) -> None:
        self._replace_database("template0")
        self.control.fetch_rows((files(__package__) / "functions.sql").read_text("utf-8"))
        self.set_sequences({"clock": now})
        if schema:
            migrate = schema if callable(schema) else partial(_execute_sql, schema)
            with suspend_patches(), serve_migration(self, self._scheme, seed, now) as url:
                try:
                    migrate(url)
                except Exception as error:
                    raise MigrationError(error) from None
            self._terminate_clients()
        self._snapshot = take_snapshot(self.control)
        # SQL can run again, so it gets a template only once a search turns out to need one.
        if callable(schema) or self._was_migrated:
            self._save_template()
        if callable(schema):
            self._templates[self._template_key] = (
                self._template_name,
                self.has_asynchronous_messages,
            )
        self._was_migrated = True

    def _replace_database(self, template_name: str) -> None:
        if self._control:
            self._control.close()
        self.server.copy_database(template_name, self.name)
        self._open_control()

    def _open_control(self) -> None:
        self._control = self._open_connection(_CONTROL_PARAMETERS)
        self._sequence_values.clear()
        rows = self.control.fetch_rows(
            f"SELECT name, reset_val FROM pg_settings WHERE name IN {timers.NAMES}"
        )
        self._default_timeouts = {name: int(value) for name, value in rows}

    def _open_connection(self, parameters: Mapping[str, str] | None = None) -> UpstreamConnection:
        """Open a connection for the proxy itself, which has no timeouts."""
        parameters = {**(parameters or {}), "database": self.name}
        connection = UpstreamConnection(self.server.endpoint, parameters)
        connection.fetch_rows(DISABLE_TIMERS_SQL)
        return connection

    def _create_slots(self, first_slot: int) -> None:
        names = [
            f"retrylab.{kind}_start_{slot}"
            for slot in range(first_slot, self._slot_count)
            for kind in ("transaction", "statement")
        ]
        create_sql = "".join(f"CREATE SEQUENCE {name};" for name in names)
        self.control.fetch_rows(f"{create_sql} GRANT SELECT ON {', '.join(names)} TO PUBLIC")

    def reserve_slot(self, slot: int) -> None:
        """Create the sequences that hold the start times of the session with the index `slot`."""
        if slot >= self._slot_count:
            first_slot, self._slot_count = self._slot_count, 4 * slot
            self._create_slots(first_slot)

    def set_sequences(self, values: Mapping[str, int]) -> None:
        """Set each sequence named in `values`, for the functions in `functions.sql` to read."""
        calls = [
            f"setval('retrylab.{name}', {value})"
            for name, value in values.items()
            if self._sequence_values.get(name) != value
        ]
        if calls:
            self.control.fetch_rows(f"SELECT {', '.join(calls)}")
            self._sequence_values.update(values)

    def open_session(
        self, parameters: Mapping[str, str], seed: str
    ) -> tuple[UpstreamConnection, dict[str, int]]:
        """Connect with a client's startup `parameters`, and derive random() from `seed`.

        Return the connection, and the session's initial timeouts in milliseconds.
        """
        server = self.server
        parameters, timeouts = timers.redirect_startup_timers(
            parameters, self._default_timeouts, server.is_superuser
        )
        user = parameters.get("user", "")
        if user != server.endpoint.options["user"] and user in server.role_names:
            parameters.setdefault("role", user)
        connection = UpstreamConnection(server.endpoint, parameters)
        connection.fetch_rows(f"SELECT pg_catalog.setseed({random.Random(seed).random()})")
        return connection, timeouts

    def create_translator(
        self, connection: UpstreamConnection, parameters: Mapping[str, str]
    ) -> MessageTranslator:
        """Return the translator for `connection`, which has the startup `parameters`."""

        def find_time_parameters(sql: str, types: tuple[int, ...]) -> frozenset[int] | None:
            key = (sql, types, parameters.get("options"), parameters.get("search_path"))
            if self._time_parameters.get(key) is None:
                with closing(self._open_connection(parameters)) as probe:
                    self._time_parameters[key] = _fetch_time_parameters(probe, sql, types)
            return self._time_parameters[key]

        return MessageTranslator(
            connection.settings, find_time_parameters, self._observe_sql, parameters.get("database")
        )

    def _observe_sql(self, sql: str) -> None:
        if _ASYNCHRONOUS_COMMAND.search(sql):
            self.has_asynchronous_messages = True

    def finish_run(self) -> None:
        """Release all locks of the run. If that fails, the next run recreates the database."""
        is_restorable, self._is_restorable = self._is_restorable, False
        with suppress(psycopg.Error, ServerError, OSError):
            self._terminate_clients()
            if not self.control.was_interrupted:
                for (identifier,) in self.control.fetch_rows(_LIST_PREPARED_SQL):
                    self.control.fetch_rows(f"ROLLBACK PREPARED {identifier}")
                self._is_restorable = is_restorable

    def _terminate_clients(self) -> None:
        """Terminate all sessions except the control connection, and wait until they have exited."""
        while self.server.fetch_column(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = session_user "
            f"AND datname = '{self.name}' AND pid <> {self.control.pid}"
        ):
            pass

    def close(self) -> None:
        if self._control:
            self._control.close()
        with ExitStack() as stack:
            stack.callback(self.server.drop_database, self._template_name)
            stack.callback(self.server.drop_database, self.name)


def _execute_sql(sql: str, url: str) -> None:
    with psycopg.connect(convert_to_libpq_url(url), autocommit=True) as connection:
        connection.execute(sql.encode())


def _fetch_time_parameters(
    connection: UpstreamConnection, sql: str, types: tuple[int, ...]
) -> frozenset[int] | None:
    """Return the indexes of the date and time parameters of `sql`.

    Return None if `sql` is invalid, or if the server infers no parameter types for it.
    """
    connection.fetch_rows("SET lock_timeout = 1")
    describe = Message(Frontend.DESCRIBE, b"S\0")
    try:
        replies = connection.exchange_messages(
            Parse("", sql, types).encode_message(), describe, wire.SYNC
        )
    except ServerError:
        return None
    description = next(reply for reply in replies if reply.kind == Backend.PARAMETER_DESCRIPTION)
    inferred_types = wire.BodyReader(description.body).read_integers(4)
    if not inferred_types:  # The server does not analyze a command such as CREATE TABLE.
        return None
    rows = connection.fetch_rows("SELECT oid FROM pg_catalog.pg_type WHERE typcategory = 'D'")
    return frozenset(index for index, oid in enumerate(inferred_types) if [str(oid)] in rows)
