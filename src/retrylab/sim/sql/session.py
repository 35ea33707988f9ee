"""Logic shared by all scratch databases: a statement's process, step and trace event."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from functools import lru_cache, partial

from retrylab.core.clients.database import Database, Parameters, Schema
from retrylab.core.execution.schedule import Schedule
from retrylab.core.execution.sql_tables import TableRecorder, Tables
from retrylab.core.execution.termination import RunAborted
from retrylab.core.faults.injector import mask_random_tokens
from retrylab.core.faults.plan import PROCESS_FAULTS, STORE_CONNECTION_FAULTS, STORE_FAULTS
from retrylab.core.processes.supervisor import CURRENT_INSTANCE, ProcessInstance
from retrylab.core.stores.lease_detection import find_time_offsets
from retrylab.core.stores.sql_statement import MAX_TRACED_CHARS, Statement
from retrylab.core.trace import NoteEvent, SqlEvent
from retrylab.sim.sql.scratch import make_database_name

STATEMENT_SECONDS = 0.002

# The schedules of a search repeat the same statements.
_mask_statement_text = lru_cache(maxsize=1024)(mask_random_tokens)


class ScratchDatabase(Database):
    """A database that exists for the duration of one run."""

    def __init__(self, schedule: Schedule, number: int) -> None:
        self.schedule = schedule
        self.lane = "sql" if number == 1 else f"sql-{number}"
        self.name = make_database_name(number)
        self.closed = False
        self.recorder: TableRecorder | None = None
        """The recorder of the tables, in a run with debug info."""

    def read_committed_tables(self) -> Tables | None:
        """Return the committed rows without waiting for a lock, or None if that fails.

        The caller must suspend the patches.
        """
        raise NotImplementedError

    def create_database(self, schema: Schema, server: str) -> None:
        """Create the database and execute `schema`. `server` is a URL, or empty for SQLite."""
        raise NotImplementedError

    def close(self) -> None:
        """End the run's use of the database, even if `create_database` did not complete."""
        raise NotImplementedError


class Session:
    """The state of one connection. Its transaction belongs to the process that used it last."""

    connection_faults: tuple[str, ...] = ()
    """The fault kinds that apply to every statement because it is sent over a connection."""

    def __init__(self, database: ScratchDatabase) -> None:
        self.schedule, self._lane = database.schedule, database.lane
        self._database = database
        self.is_observer = False
        """Whether this is the connection of `Database.query`, which takes no steps."""
        self._last_process: ProcessInstance | None = None
        self._transaction_has_step = False
        """Whether the open transaction has taken a step."""
        self._last_write: SqlEvent | None = None
        """The event of the last statement in the open transaction that changed data."""
        self._savepoints: list[tuple[str, SqlEvent | None]] = []
        """The name of each open savepoint, with the value of `_last_write` at its creation."""

    @property
    def recorder(self) -> TableRecorder | None:
        return self._database.recorder

    def roll_back_transaction(self) -> None:
        """Roll back the transaction and release its locks, as after a client disconnect."""
        raise NotImplementedError

    def abandon_transaction(self) -> None:
        """Roll back after a close or a process exit, and record an event if that undoes a step."""
        if self._transaction_has_step and self._last_process:
            text = f"rolls back the transaction of {self._last_process.name}"
            self.schedule.record_event(NoteEvent, self._lane, text)
        self.track_transaction(False, committed=False)
        self.roll_back_transaction()

    def _handle_process_exit(self, process: ProcessInstance) -> None:
        if self._last_process is process:
            self.abandon_transaction()

    async def begin_statement(
        self, statement: Statement, parameters: Parameters, can_lose_reply: bool
    ) -> StatementExecution:
        """Execute the step for `statement`, record its event, and return its `StatementExecution`.

        Statements of the scenario are not steps and consume no virtual time. `can_lose_reply` is
        whether a `drop-store-reply` fault can be injected.
        """
        process = CURRENT_INSTANCE.get()
        self._refresh_committed_rows()
        execution = StatementExecution(self, statement)
        if self.is_observer or process is None:
            return execution
        if self.schedule.finished and not statement.ends_transaction:
            raise RunAborted
        if process is not self._last_process:
            self._last_process = process
            process.exit_callbacks.append(partial(self._handle_process_exit, process))
        if (
            statement.is_setup
            or (statement.ends_transaction and not self._transaction_has_step)
            or self.schedule.finished
        ):
            return execution
        text = statement.format_with_parameters(parameters)
        # Mask the text, because each query of a poll may contain a new timestamp or token.
        execution.poll_key = (process.plan_name, self._lane, _mask_statement_text(text))
        self.schedule.injector.deadlines.update(map(abs, find_time_offsets(text, time.time())))
        kinds = STORE_FAULTS if can_lose_reply else PROCESS_FAULTS
        fault = await process.reach_step(
            statement.step, execution.poll_key, kinds + self.connection_faults
        )
        if fault and fault.kind in STORE_CONNECTION_FAULTS:
            execution.event_fault = fault.kind
        execution.event = self.schedule.record_event(
            SqlEvent, process.name, text, self._lane, execution.event_fault
        )
        execution.event.committed = False
        self._refresh_committed_rows()
        if not execution.request_lost:
            self._transaction_has_step = True
        return execution

    def _refresh_committed_rows(self) -> None:
        if self.recorder and not self.schedule.finished:
            self.recorder.refresh_committed_rows()

    def record_tables(
        self, read_pending_tables: Callable[[], tuple[Tables | None, Tables | None]]
    ) -> None:
        """Record the rows after a statement, while no other process is running.

        `read_pending_tables` returns the tables of the open transaction, and those that it changed.
        """
        if not self.recorder or self.schedule.finished:
            return
        self.recorder.refresh_committed_rows()
        if self._last_write and self.recorder.is_recording:
            self.recorder.record_pending_rows(self, self._last_write.lane, *read_pending_tables())
        else:  # A rollback to a savepoint may have undone every write.
            self.recorder.clear_pending_rows(self, committed=False, has_event=True)

    def track_savepoint(self, statement: Statement) -> None:
        """Update the savepoint stack if `statement` creates, releases or rolls back to one."""
        if not self._savepoints and statement.verb != "SAVEPOINT":
            return
        name = statement.text.rstrip("; ").rpartition(" ")[2].strip('"').lower()
        if statement.verb == "SAVEPOINT":
            self._savepoints.append((name, self._last_write))
            return
        indexes = [
            index for index, savepoint in enumerate(self._savepoints) if savepoint[0] == name
        ]
        if not indexes:
            return
        if statement.verb == "RELEASE":
            del self._savepoints[indexes[-1] :]
        elif statement.verb == "ROLLBACK":
            del self._savepoints[indexes[-1] + 1 :]
            self._last_write = self._savepoints[-1][1]

    def track_transaction(self, is_open: bool, *, committed: bool = True) -> None:
        """Reset the transaction state unless `is_open`. If `committed`, mark the last write
        committed.
        """
        if not is_open:
            if committed and self._last_write and not self.schedule.finished:
                self._last_write.committed = True
                self.schedule.injector.reset_repeat_counts()
            has_step = self._transaction_has_step
            if (
                self.recorder
                and not self.schedule.finished
                and (has_step or not self._last_process)
            ):
                self.recorder.clear_pending_rows(self, committed=committed, has_event=has_step)
            self._transaction_has_step = False
            self._last_write = None
            self._savepoints = []


class StatementExecution:
    """One execution of a statement. It has a trace event only if it is a step."""

    def __init__(self, session: Session, statement: Statement) -> None:
        self.session, self.statement = session, statement
        self.event: SqlEvent | None = None
        self.poll_key: Hashable = None
        self.event_fault: str | None = None
        """The fault to record in the statement's trace event."""
        self._wait_event: SqlEvent | None = None

    @property
    def request_lost(self) -> bool:
        return self.event_fault == "drop-store-request"

    @property
    def reply_lost(self) -> bool:
        return self.event_fault == "drop-store-reply"

    def record_lock_wait(self) -> None:
        if self.event and not self._wait_event:
            self._wait_event = self.event
            self.event.answer, self.event.fault = SqlEvent.LOCK_WAIT, None

    def record_result(
        self, result_text: str, in_transaction: bool, *, changed: bool, failed: bool
    ) -> None:
        """Record `result_text` in the trace, and update the session's transaction state."""
        session, schedule = self.session, self.session.schedule
        wait_event = self._wait_event
        if wait_event and not schedule.finished:
            # The first event shows the lock wait, so the result gets a second event.
            self.event = schedule.record_event(
                SqlEvent, wait_event.lane, wait_event.text, wait_event.to, self.event_fault
            )
            self.event.steps = wait_event.steps
            self.event.committed = False
        if self.event and not schedule.finished:
            self.event.answer = result_text[:MAX_TRACED_CHARS]
            schedule.injector.record_result(self.poll_key, result_text)
            if changed and self.statement.is_write and not failed:
                session._last_write = self.event
        if not failed:
            session.track_savepoint(self.statement)
        committed = not failed and self.statement.verb != "ROLLBACK"
        session.track_transaction(in_transaction, committed=committed)

    async def wait_for_latency(self) -> None:
        if self.event:
            await self.session.schedule.sleep_without_owner(STATEMENT_SECONDS)
