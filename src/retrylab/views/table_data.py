"""Serialize the state of a database for the "SQL tables" section of static/stepper.js."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from typing import Any

from retrylab.core.execution.sql_tables import DatabaseState, Values
from retrylab.views.trace_rows import abbreviate_text

_MAX_LISTED_TABLES = 12
_MAX_LISTED_ROWS = 8
_MAX_VALUE_LENGTH = 60

_TableRow = tuple[Values, str, str]
"""A row's values, its change ("insert", "delete" or ""), and the lane that has not committed it."""


def serialize_database(state: DatabaseState, previous: DatabaseState) -> dict[str, Any]:
    """Serialize `state`, and mark the rows that differ from the `previous` state."""
    tables = [_serialize_table(name, state, previous) for name in state.committed or ()]
    # Changed tables come first only if some must be omitted, so that stepping keeps the order.
    if len(tables) > _MAX_LISTED_TABLES:
        tables.sort(key=lambda table: (not table["changed"], not table["rows"]))
    return {
        "lane": state.lane,
        "recorded": state.committed is not None,
        "tables": tables[:_MAX_LISTED_TABLES],
        "moreTables": max(0, len(tables) - _MAX_LISTED_TABLES),
        "unknownWriters": [changes.lane for changes in state.pending if not changes.is_known],
    }


def _list_table_rows(name: str, state: DatabaseState) -> list[_TableRow] | None:
    """Return the committed and pending rows of the table `name`, or None if `state` has none."""
    table = (state.committed or {}).get(name)
    if table is None or table.rows is None:
        return None
    rows = [(values, "", "") for values in table.rows]
    for changes in state.pending:
        for values in changes.deleted.get(name, ()):
            if (values, "", "") in rows:
                rows[rows.index((values, "", ""))] = (values, "delete", changes.lane)
        rows += [(values, "insert", changes.lane) for values in changes.inserted.get(name, ())]
    return rows


def _serialize_table(name: str, state: DatabaseState, previous: DatabaseState) -> dict[str, Any]:
    assert state.committed
    table = state.committed[name]
    rows, previous_rows = _list_table_rows(name, state), _list_table_rows(name, previous)
    new_rows: Counter[_TableRow] = Counter()
    removed_rows: Counter[Values] = Counter()
    if rows is not None and previous_rows is not None:
        new_rows = Counter(rows) - Counter(previous_rows)
        removed_rows = Counter(values for values, change, _ in previous_rows if change != "insert")
        removed_rows -= Counter(table.rows)
    marked_rows = []
    for row in reversed(rows or ()):
        marked_rows.append((row, new_rows[row] > 0))
        new_rows[row] -= 1
    marked_rows += [((values, "delete", ""), True) for values in removed_rows.elements()]
    # Prefer the changed rows, then the pending rows, then the last rows.
    indexes = sorted(
        range(len(marked_rows)), key=lambda n: (not marked_rows[n][1], not marked_rows[n][0][2])
    )
    listed_rows = [marked_rows[n] for n in sorted(indexes[:_MAX_LISTED_ROWS], reverse=True)]
    return {
        "name": abbreviate_text(name),
        "columns": list(map(abbreviate_text, table.columns)),
        "count": None if table.rows is None else len(table.rows),
        "changed": any(is_new or row[2] for row, is_new in listed_rows),
        "moreRows": len(marked_rows) - len(listed_rows),
        "rows": [
            {"values": list(map(_format_value, values)), "change": change, "by": by, "new": is_new}
            for (values, change, by), is_new in listed_rows
        ],
    }


@lru_cache(maxsize=1024, typed=True)
def _format_value(value: object) -> str:
    text = "NULL" if value is None else abbreviate_text(str(value))
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "…"
