"""Reads the tables of an SQLite database for the viewer."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable

from retrylab.core.execution.sql_tables import MAX_TABLE_ROWS, Table, Tables

_LIST_TABLES_SQL = """
    SELECT name FROM main.sqlite_master
    WHERE sql LIKE 'CREATE TABLE%' AND name NOT GLOB 'sqlite_*'
"""


def read_tables(
    connection: sqlite3.Connection, execute_sql: Callable[[str], sqlite3.Cursor]
) -> Tables | None:
    """Return the tables that `execute_sql` reads on `connection`, or None if that fails."""
    text_factory = connection.text_factory
    connection.text_factory = lambda data: data.decode(errors="replace")
    try:
        # A write to a temporary or attached database does not lock the main one, but a read would.
        if len(execute_sql("PRAGMA database_list").fetchall()) > 1:
            return None
        names = [name for (name,) in execute_sql(_LIST_TABLES_SQL).fetchall()]
        return {name: _read_table(execute_sql, _quote_identifier(name)) for name in names}
    except sqlite3.Error:
        return None
    finally:
        connection.text_factory = text_factory


def _read_table(execute_sql: Callable[[str], sqlite3.Cursor], quoted_name: str) -> Table:
    columns = tuple(row[1] for row in execute_sql(f"PRAGMA main.table_info({quoted_name})"))
    # An expression has no declared type, so the unary plus bypasses the user's converters.
    expressions = ", ".join(f"+{_quote_identifier(column)}" for column in columns)
    sql = f"SELECT {expressions} FROM main.{quoted_name} LIMIT {MAX_TABLE_ROWS + 1}"
    rows = tuple(execute_sql(sql))
    return Table(columns, rows if len(rows) <= MAX_TABLE_ROWS else None)


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
