"""Records the committed and the pending rows of a database's tables, for runs with debug info."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from retrylab.core.trace import Event

MAX_TABLE_ROWS = 500
MAX_READS = 1000
"""The maximum number of times that one run reads one database's committed rows."""

Values = tuple[Any, ...]


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: tuple[Values, ...] | None
    """None if the table is locked, or has more than `MAX_TABLE_ROWS` rows."""


Tables = dict[str, Table]


class PendingChanges(NamedTuple):
    """The uncommitted changes of one transaction, by table name. An update is in both dicts."""

    lane: str
    inserted: dict[str, list[Values]]
    deleted: dict[str, list[Values]]
    is_known: bool
    """False if the rows could not be read without taking a lock."""


class DatabaseState(NamedTuple):
    """The state of one database from the event at the trace index `position` onward."""

    position: int
    lane: str
    committed: Tables | None
    """None if the database could not be read, or after `MAX_READS` reads."""
    pending: tuple[PendingChanges, ...]


def subtract_rows(tables: Tables, baseline: Tables) -> dict[str, list[Values]]:
    """Return the rows of `tables` that are not in `baseline`, by table name.

    A table is omitted if its `rows` is None in either argument.
    """
    difference = {}
    for name, table in tables.items():
        baseline_rows = baseline[name].rows if name in baseline else ()
        if table.rows is not None and baseline_rows is not None:
            difference[name] = list((Counter(table.rows) - Counter(baseline_rows)).elements())
    return difference


class TableRecorder:
    """Appends to `states` whenever the rows of the database at `lane` change.

    A commit only sets `_stale_position`, so that a scenario's consecutive writes cost one read.
    """

    def __init__(self, lane: str, trace: list[Event], read_tables: Callable[[], Tables | None]):
        self._lane, self._trace, self._read_tables = lane, trace, read_tables
        self.states: list[DatabaseState] = []
        self.committed: Tables | None = None
        self._pending: dict[object, PendingChanges] = {}
        self._stale_position: int | None = len(trace)
        self._read_count = 0

    @property
    def is_recording(self) -> bool:
        return self._read_count <= MAX_READS

    def refresh_committed_rows(self) -> None:
        """Read the rows if a commit preceded the last event. No other process may be running."""
        position = self._stale_position
        if position is None or position == len(self._trace):
            return
        self._stale_position = None
        self._read_count += 1
        tables = self._read_tables() if self.is_recording else None
        if tables != self.committed:  # Otherwise the states share one copy.
            self.committed = tables
        self._append_state(position)

    def record_pending_rows(
        self, session: object, lane: str, visible: Tables | None, baseline: Tables | None
    ) -> None:
        """Record how the tables `visible` to `session`, of `lane`, differ from `baseline`."""
        if visible is None or baseline is None:
            changes = PendingChanges(lane, {}, {}, is_known=False)
        else:
            inserted, deleted = subtract_rows(visible, baseline), subtract_rows(baseline, visible)
            changes = PendingChanges(lane, inserted, deleted, is_known=True)
        self._pending[session] = changes
        self._append_state(len(self._trace) - 1)

    def clear_pending_rows(self, session: object, *, committed: bool, has_event: bool) -> None:
        """Remove the pending changes of `session` after a commit (`committed`) or a rollback.

        The new state applies from the last event if `has_event`, or else from the next event.
        """
        position = len(self._trace) - 1 if has_event else len(self._trace)
        changes = self._pending.pop(session, None)
        if committed:
            self._stale_position = position
        elif changes:
            self._append_state(position)

    def _append_state(self, position: int) -> None:
        state = DatabaseState(position, self._lane, self.committed, tuple(self._pending.values()))
        if not self.states or self.states[-1]._replace(position=position) != state:
            self.states.append(state)
