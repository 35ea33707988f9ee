"""Finds the statements of an SQLite script, and the file that a statement opens."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import Any

# Whitespace, comments and empty statements. SQLite treats a byte order mark as whitespace.
_GAP = r"(?:[\s;\ufeff]|--[^\n]*|/\*.*?\*/)*+"
_QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]"""
_FILE_STATEMENT = re.compile(
    rf"{_GAP}(?:ATTACH\b{_GAP}(?:DATABASE\b)?|VACUUM\b{_GAP}(?:(?:\w+|{_QUOTED}){_GAP})??\bINTO\b)",
    re.IGNORECASE | re.DOTALL,
)
_ALIAS_PARAMETER = re.compile(rf"({_QUOTED})|\bAS\s*(?=[?:@$])", re.IGNORECASE)


def split_script(script: str) -> Iterator[str]:
    """Yield the statements of `script`, splitting only at semicolons that end a statement."""
    sql = ""
    for fragment in script.split(";"):
        sql += fragment + ";"
        if sqlite3.complete_statement(sql):
            yield sql
            sql = ""
    yield sql.removesuffix(";")


def find_opened_file(sql: str, parameters: Any) -> str | bytes | None:
    """Return the file name in an `ATTACH` or `VACUUM INTO`, or None if `sql` is neither.

    The name is an expression, which is evaluated with `parameters` on an empty database. Raises
    `sqlite3.Error` if that is impossible.
    """
    match = _FILE_STATEMENT.match(sql)
    if not match:
        return None
    # `name AS alias` is a valid result column, unless the alias is a parameter.
    columns = _ALIAS_PARAMETER.sub(lambda token: token[1] or ",", sql[match.end() :])
    with closing(sqlite3.connect(":memory:")) as connection:
        rows = connection.execute(f"SELECT {columns}", parameters).fetchall()
    name = rows[0][0] if rows else None
    return name if isinstance(name, bytes) else "" if name is None else str(name)
