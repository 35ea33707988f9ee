"""Locates the SQL statement that violated an invariant of `place_order_once`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from retrylab.core.results import Run
from retrylab.core.stores.sql_statement import parse_statement
from retrylab.core.trace import Event, SqlEvent, filter_events

RowsByTable = dict[str, Sequence[tuple[Any, ...]]]


def list_statements(trace: Sequence[Event], lane: str) -> list[SqlEvent]:
    """Return the statements of `lane` in `trace`, without lock waits, commits and rollbacks."""
    return [
        event
        for event in filter_events(trace, SqlEvent)
        if event.lane == lane
        and event.answer != SqlEvent.LOCK_WAIT
        and not parse_statement(event.text).ends_transaction
    ]


def find_violating_write(
    assert_rule: Callable[[RowsByTable], None], table: str, run: Run
) -> Event | None:
    """Return a write of the last transaction in `run` that made `assert_rule` start to fail.

    That is its last write to `table`, or else its write to `orders`.
    """
    transaction: list[Event] = []
    was_valid, previous_state = False, None
    for state in run.database_states:
        if not state.committed or (previous_state and state.committed == previous_state.committed):
            continue
        try:
            assert_rule({name: content.rows or () for name, content in state.committed.items()})
        except (AssertionError, KeyError, TypeError):  # The answer may have changed the schema.
            if was_valid and previous_state:
                transaction = run.trace[previous_state.position : state.position + 1]
            was_valid = False
        else:
            was_valid = True
        previous_state = state
    if not transaction:
        return None
    for table_name in (table, "orders"):
        for event in reversed(list_statements(transaction, transaction[-1].lane)):
            statement = parse_statement(event.text)
            if statement.is_write and statement.step.lower().endswith(f" {table_name}"):
                return event
    return transaction[-1]
