"""Parses an SQL statement into a step name and the text of a trace event."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from retrylab.core.faults.injector import make_step_name
from retrylab.core.trace import format_count

MAX_TRACED_CHARS = 300
MAX_TRACED_ROWS = 5

_STRING = r"'(?:[^']|'')*'"
_WORD = re.compile(r"([A-Za-z]+)")
_COMMENT = re.compile(rf"({_STRING})|--[^\n]*|/\*.*?\*/", re.DOTALL)
_PLACEHOLDER = re.compile(rf"{_STRING}|::|\?(\d*)|[$](\d+)|[:@$]([A-Za-z_]\w*)")
_NAME = r"""(?:[\w"`]+\.)?["`\[]?([A-Za-z_]\w*)"""
_WRITE = re.compile(
    rf"\b(INSERT|REPLACE|MERGE|DELETE|(?<!FOR )(?<!KEY )UPDATE)(?: OR \w+)?(?: INTO| FROM)?"
    rf"(?: ONLY)? {_NAME}",
    re.IGNORECASE,
)
_TABLE = re.compile(
    rf"\b(?:FROM|TABLE(?: IF(?: NOT)? EXISTS)?|^COPY|^TRUNCATE(?! TABLE)) {_NAME}", re.IGNORECASE
)
# Matches statements that drivers and ORMs send to set up or check a connection, often while holding
# a mutex, and statements that open a transaction without taking a lock. A fault at such a statement
# is equivalent to a fault at the next one.
_SETUP_STATEMENT = re.compile(
    r"(?:PRAGMA|SET|SHOW|RESET|DEALLOCATE|DISCARD|SAVEPOINT|START)\b|;?$"
    r"|BEGIN(?! (?:IMMEDIATE|EXCLUSIVE))"
    r"|SELECT (?:\d+|(?:pg_catalog\.)?(?:\w*version|current_schema|set_config)\([^()]*\)) ?;?$"
    # asyncpg's type introspection.
    r"|WITH RECURSIVE typeinfo_tree\(|SELECT current_setting\(''\) AS cur, set_config\("
    r"|SELECT .*?\bFROM (?:\w+\.)?(?:pg_catalog\.|information_schema\.|pg_type\b|sqlite_\w*master)",
    re.IGNORECASE,
)
_SERVER_WIDE = re.compile(
    r"(?:^|;|\$ ?BEGIN|THEN) ?((?:CREATE|ALTER|DROP) "
    r"(?:DATABASE|ROLE|USER(?! MAPPING)|GROUP|TABLESPACE|SUBSCRIPTION|SYSTEM))\b",
    re.IGNORECASE,
)
_POOL_RESET_QUERY = "SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;"
"""The query with which asyncpg resets a connection that returns to its pool."""
_SYNONYMS = {"END": "COMMIT", "ABORT": "ROLLBACK"}
_WRITES = ("INSERT", "REPLACE", "MERGE", "UPDATE", "DELETE", "TRUNCATE", "CREATE", "DROP", "ALTER")


class Statement(NamedTuple):
    text: str
    """The statement on one line, without comments."""
    verb: str
    step: str
    """The step name, such as "sql INSERT orders"."""
    is_setup: bool
    """Whether the statement only sets up or checks a connection, and so is not a step."""
    server_wide_command: str
    """The keywords of any command that would change the server outside this database, or ""."""

    @property
    def is_write(self) -> bool:
        return self.verb in _WRITES

    @property
    def ends_transaction(self) -> bool:
        """Return whether the statement ends a transaction or a savepoint."""
        return self.verb in ("COMMIT", "ROLLBACK", "RELEASE")

    def format_with_parameters(self, parameters: Sequence[Any] | Mapping[str, Any]) -> str:
        """Return the text with `parameters` substituted and a long SELECT column list elided."""
        positions = iter(range(len(self.text)))

        def substitute_placeholder(match: re.Match[str]) -> str:
            if match.lastindex is None:
                return match[0]
            number = match[1] or match[2]
            position = int(number) - 1 if number else next(positions)
            try:
                parameter = parameters[match[3] if isinstance(parameters, Mapping) else position]  # type: ignore[index]
            except (LookupError, TypeError):
                return match[0]
            return format_literal(parameter)

        text = _PLACEHOLDER.sub(substitute_placeholder, _abbreviate_sql(self.text))
        return text[:MAX_TRACED_CHARS]


@lru_cache(maxsize=512)
def _abbreviate_sql(text: str) -> str:
    """Return the start of `text`, without identifier quotes or a long SELECT column list."""
    text = text.replace('"', "")
    text = re.sub(r"(?i)^SELECT (?:(?! FROM ).){40,} FROM ", "SELECT … FROM ", text)
    return text[: 2 * MAX_TRACED_CHARS]


@lru_cache(maxsize=512)
def parse_statement(sql: str) -> Statement:
    """Parse `sql` with regular expressions, to find its verb and the table that it accesses."""
    text = " ".join(_COMMENT.sub(lambda match: match[1] or " ", sql).split())
    without_strings = re.sub(_STRING, "''", text)
    verb = _find_first_group(_WORD, without_strings).upper()
    verb = _SYNONYMS.get(verb, verb)
    find_write = _WRITE.search if verb == "WITH" else _WRITE.match
    if write := find_write(without_strings):
        verb = write[1].upper()
        table = write[2]
    else:
        verb = verb.replace("WITH", "SELECT")
        table = _find_first_group(_TABLE, without_strings)
    step = make_step_name(f"sql {verb} {table}")
    is_single_statement = ";" not in without_strings.rstrip("; ")
    is_setup = is_single_statement and bool(_SETUP_STATEMENT.match(without_strings))
    is_setup = is_setup or text == _POOL_RESET_QUERY
    server_wide_command = _find_first_group(_SERVER_WIDE, without_strings)
    return Statement(text.rstrip("; "), verb, step, is_setup, server_wide_command)


def _find_first_group(pattern: re.Pattern[str], text: str) -> str:
    """Return group 1 of the first match of `pattern` in `text`, or "" if there is no match."""
    match = pattern.search(text)
    return match[1] if match else ""


def format_literal(value: object) -> str:
    if isinstance(value, str):
        return f"'{value[:MAX_TRACED_CHARS]}'"
    return "NULL" if value is None else str(value)[:MAX_TRACED_CHARS]


def format_rows(rows: Sequence[Sequence[object]], row_count: int) -> str:
    """Format a query result from its first `rows` and its total `row_count`."""
    text = ", ".join(f"({', '.join(map(format_literal, row))})" for row in rows)
    if row_count > 1:
        text = f"{format_count(row_count, 'row')}: {text}"
    return text[:MAX_TRACED_CHARS] or "no rows"
