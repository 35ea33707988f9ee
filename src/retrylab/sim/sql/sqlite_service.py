"""A run's SQLite state: steps, trace events, lock waits and the set of scratch files.

The driver in `core/stores/sqlite/` calls the methods of `SqliteService` by name, from this process
or from a child process.
"""

from __future__ import annotations

import asyncio
import itertools
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CoroutineType
from typing import Any, NoReturn

from retrylab.core.clients.database import Parameters
from retrylab.core.execution.sql_tables import Tables
from retrylab.core.stores.sql_statement import parse_statement
from retrylab.core.stores.sqlite.connection import find_connection
from retrylab.core.stores.sqlite.link import FileKind
from retrylab.sim.connections import get_connections
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.sql import scratch
from retrylab.sim.sql.session import ScratchDatabase, Session, StatementExecution

# The delays of SQLite's default busy handler. The last delay repeats.
_BUSY_DELAYS_MS = (1, 2, 5, 10, 15, 20, 25, 25, 25, 50, 50, 100)
# The name of a directory from `mkdtemp(prefix="retrylab-")`, such as a grader's.
_OWN_DIRECTORY_NAME = re.compile(r"retrylab-[a-z0-9_]{8}")

_scratch_paths: set[Path] = set()
"""The files and temporary directories that runs have created."""
_ids = itertools.count(1)
"""The IDs of sessions and executions. A connection can outlive its run, so none is reused."""


class _SqliteSession(Session):
    def __init__(self, service: SqliteService, database: ScratchDatabase, session_id: int) -> None:
        super().__init__(database)
        self._service, self.database, self._session_id = service, database, session_id

    def roll_back_transaction(self) -> None:
        """Increment `lock_change_count`. The driver or the operating system releases the locks."""
        self._service.lock_change_count += 1
        process, connection = self._last_process, find_connection(self._session_id)
        # A process that was given as a function has no operating system to do so when it exits.
        if connection and process and process.dead:
            connection.session.release_all_locks(connection)


@dataclass
class _PendingStatement:
    execution: StatementExecution
    database: ScratchDatabase
    lock_change_count: int
    """The service's count before the latest attempt."""
    delays_ms: Iterator[int]


class SqliteService:
    """The SQLite state of one run."""

    def __init__(self, loop: VirtualLoop) -> None:
        self.loop = loop
        self.databases: dict[str, ScratchDatabase] = {}
        """The world's SQLite databases, by path."""
        self.sessions: dict[int, _SqliteSession] = {}
        self.lock_change_count = 0
        """The number of operations that may have released a lock."""
        self._pending_statements: dict[int, _PendingStatement] = {}

    def close_connections(self, database: ScratchDatabase) -> None:
        """Close this process's connections to `database`."""
        for session_id, session in self.sessions.items():
            if session.database is database and (connection := find_connection(session_id)):
                connection.detach_from_run()

    # Methods that the driver's guard invokes.

    def classify_file(self, path: str, writable: bool) -> FileKind:
        """Return the kind of the file at the resolved `path`, which is about to be opened.

        A missing or empty temporary file becomes scratch if it is opened as `writable`.
        """
        if path in self.databases:
            return "world"
        file = Path(path)
        if not file.is_relative_to(Path(tempfile.gettempdir()).resolve()):
            return "real"
        status = file.stat() if file.exists() else None
        if status and status.st_nlink > 1:  # Another name of the file may be anywhere.
            return "real"
        if writable and not (status and status.st_size):
            _scratch_paths.add(file)
        is_run_file = not _scratch_paths.isdisjoint([file, *file.parents])
        is_own_file = _OWN_DIRECTORY_NAME.fullmatch(file.parent.name)
        return "scratch" if is_run_file or is_own_file else "real"

    def add_scratch_directory(self, path: str) -> None:
        _scratch_paths.add(Path(path))

    def halt_run(self, message: str) -> NoReturn:
        self.loop.termination.halt_run("unsupported", message)

    def request_stop(self, message: str) -> None:
        self.loop.termination.request_stop("unsupported", message)

    def reject_stale_connection(self) -> NoReturn:
        scratch.reject_stale_connection(self.loop)

    # Methods that the driver's connections invoke.

    def open_session(self, path: str) -> tuple[int, bool]:
        """Create the session of a new connection to the database at `path`.

        Returns its ID, and whether the run records the tables.
        """
        session_id = next(_ids)
        self.sessions[session_id] = _SqliteSession(self, self.databases[path], session_id)
        return session_id, self.databases[path].recorder is not None

    def close_session(self, session_id: int) -> None:
        self.sessions[session_id].abandon_transaction()

    def record_lock_release(self, session_id: int, committed: bool) -> None:
        """Record that `session_id` released a lock between statements, and if it `committed`."""
        self.lock_change_count += 1
        session = self.sessions[session_id]
        if committed:
            session.track_transaction(False)
        elif session.recorder:  # A connection that is freed rolls back its transaction.
            session.recorder.clear_pending_rows(session, committed=False, has_event=False)

    async def begin_statement(
        self, session_id: int, sql: str, parameters: Parameters, can_lose_reply: bool
    ) -> int:
        """Execute the step of `session_id` for `sql`, and return the ID of the execution."""
        session = self.sessions[session_id]
        execution = await session.begin_statement(parse_statement(sql), parameters, can_lose_reply)
        delays_ms = itertools.chain(_BUSY_DELAYS_MS, itertools.repeat(_BUSY_DELAYS_MS[-1]))
        execution_id = next(_ids)
        self._pending_statements[execution_id] = _PendingStatement(
            execution, session.database, self.lock_change_count, delays_ms
        )
        return execution_id

    async def wait_for_lock_change(self, execution_id: int, remaining_ms: int) -> int:
        """Sleep as the busy handler does until a lock may be free or `remaining_ms` has elapsed.

        Returns the remaining timeout in milliseconds. Retries of `execution_id` that would
        encounter the same locks are skipped, because switching to the driver is slow.
        """
        pending = self._pending_statements[execution_id]
        pending.execution.record_lock_wait()
        if not self.loop.virtual:  # The operating system releases locks at any time.
            delay_ms = min(next(pending.delays_ms), remaining_ms)
            await asyncio.sleep(delay_ms / 1000)
            return remaining_ms - delay_ms
        future: asyncio.Future[int] = self.loop.create_future()

        def poll_lock_change(remaining_ms: int) -> None:
            if future.done():
                return
            if remaining_ms <= 0 or self.lock_change_count != pending.lock_change_count:
                return future.set_result(remaining_ms)
            delay_ms = next(pending.delays_ms)
            pending.database.schedule.call_later(
                min(delay_ms, remaining_ms) / 1000, poll_lock_change, remaining_ms - delay_ms
            )

        poll_lock_change(remaining_ms)
        remaining_ms = await future
        pending.lock_change_count = self.lock_change_count
        return remaining_ms

    async def finish_statement(
        self,
        execution_id: int,
        result_text: str,
        in_transaction: bool,
        changed: bool,
        failed: bool,
        pending_tables: Tables | None,
    ) -> bool:
        """Record `result_text` for `execution_id`, and return whether a fault drops its reply.

        `pending_tables` has the rows that are visible in a transaction that has written.
        """
        execution = self._pending_statements.pop(execution_id).execution
        self.lock_change_count += 1
        execution.record_result(result_text, in_transaction, changed=changed, failed=failed)
        if recorder := execution.session.recorder:
            execution.session.record_tables(lambda: (pending_tables, recorder.committed))
        await execution.wait_for_latency()
        return execution.reply_lost


class InProcessLink:
    """The `Link` of a driver that runs in the simulator's process."""

    def __init__(self, service: SqliteService) -> None:
        self._service = service

    def call_method(self, method: str, /, *args: Any) -> Any:
        result = getattr(self._service, method)(*args)
        if isinstance(result, CoroutineType):
            return get_connections(self._service.loop).greenlet_bridge.run_coroutine(result)
        return result

    def notify_method(self, method: str, /, *args: Any) -> None:
        getattr(self._service, method)(*args)


def get_sqlite_service(loop: VirtualLoop) -> SqliteService:
    """Return the `SqliteService` of the run that uses `loop`, creating it if necessary."""
    if SqliteService not in loop.extensions:
        loop.extensions[SqliteService] = SqliteService(loop)
    service = loop.extensions[SqliteService]
    assert isinstance(service, SqliteService)
    return service
