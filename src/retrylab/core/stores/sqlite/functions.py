"""Replace SQLite's time and random functions, whose C code bypasses the run's clock and seed."""

from __future__ import annotations

import os
import re
import sqlite3
from datetime import UTC, datetime
from functools import cache, partial

_TIME_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")
_SUBSECOND_MODIFIERS = ("subsec", "subsecond")
"""In the position of a time value, these modifiers imply "now"."""
_FUNCTION_BY_KEYWORD = {
    "current_date": "date",
    "current_time": "time",
    "current_timestamp": "datetime",
}
_REPLACED_NAMES = "|".join([*_TIME_FUNCTIONS, *_FUNCTION_BY_KEYWORD, "random", "randomblob"])
UNTRUSTED_FUNCTION_ERROR = re.compile(rf"unsafe use of (?:{_REPLACED_NAMES})\(\)", re.IGNORECASE)
"""Matches the error for a schema that calls a replacement while `trusted_schema` is off."""


@cache
def _get_unpatched_connection(pid: int) -> sqlite3.Connection:
    """Return a connection that has SQLite's built-in functions.

    The cache key is `pid`, because a connection must not be used across a fork.
    """
    return sqlite3.connect(":memory:", check_same_thread=False)


def _format_current_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")


def _call_at_virtual_time(name: str, *arguments: object) -> str | float | None:
    """Call SQLite's function `name`, with virtual time for a missing or "now" time argument."""
    values = list(arguments)
    time_index = 1 if name == "strftime" else 0
    keywords = [str(value).lower() for value in values[time_index:]]
    if name == "timediff":  # It takes two time values, and no modifier.
        for index, keyword in enumerate(keywords):
            if keyword in ("now", *_SUBSECOND_MODIFIERS):
                values[index] = _format_current_time()
    elif len(values) == time_index or (keywords and keywords[0] in _SUBSECOND_MODIFIERS):
        values.insert(time_index, _format_current_time())
    elif keywords[:1] == ["now"]:
        values[time_index] = _format_current_time()
    placeholders = ", ".join("?" for _ in values)
    cursor = _get_unpatched_connection(os.getpid()).execute(
        f"SELECT {name}({placeholders})", values
    )
    result: str | float | None = cursor.fetchall()[0][0]
    return result


def install_deterministic_functions(connection: sqlite3.Connection) -> None:
    """Replace the time and random functions of `connection`."""
    create_function = partial(sqlite3.Connection.create_function, connection)
    for name in _TIME_FUNCTIONS:
        create_function(name, -1, partial(_call_at_virtual_time, name), deterministic=True)
    for keyword, name in _FUNCTION_BY_KEYWORD.items():
        create_function(keyword, 0, partial(_call_at_virtual_time, name))
    create_function("random", 0, lambda: int.from_bytes(os.urandom(8), signed=True))
    create_function("randomblob", 1, lambda size: os.urandom(max(int(size), 1)))
