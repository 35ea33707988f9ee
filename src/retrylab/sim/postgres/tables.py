"""Reads the tables of a PostgreSQL database for the viewer. See `read_tables` in functions.sql."""

from __future__ import annotations

import json

from retrylab.core.execution.sql_tables import MAX_TABLE_ROWS, Table, Tables
from retrylab.sim.postgres import wire
from retrylab.sim.postgres.upstream import UpstreamConnection, decode_rows

_STATEMENT_NAME = "retrylab_read_tables"
# Hexadecimal output is independent of the session's client_encoding.
_READ_TABLES_SQL = f"""
    SELECT pg_catalog.current_setting('transaction_isolation'), pg_catalog.encode(
        pg_catalog.convert_to(retrylab.read_tables({MAX_TABLE_ROWS})::text, 'UTF8'), 'hex')
"""


def read_tables(connection: UpstreamConnection) -> tuple[str, Tables | None]:
    """Return the isolation level of `connection`, and the tables that are visible to it."""
    query = wire.make_named_query(_STATEMENT_NAME, _READ_TABLES_SQL)
    replies = connection.exchange_messages(*query, wire.SYNC)
    [[isolation_level, encoded_tables]] = decode_rows(replies)
    if not encoded_tables:
        return isolation_level, None
    return isolation_level, {
        table_name: Table(tuple(columns), None if rows is None else tuple(map(tuple, rows)))
        for table_name, columns, rows in json.loads(bytes.fromhex(encoded_tables))
    }
