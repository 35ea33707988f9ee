"""The order in which the sessions of one database proceed on the real server."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextvars import Context
from typing import Protocol

import psycopg

from retrylab.core.execution.schedule import Schedule
from retrylab.sim.postgres.locks import LockWait
from retrylab.sim.postgres.rewrite import UnsupportedSqlError
from retrylab.sim.postgres.storage import PostgresStorage
from retrylab.sim.postgres.translator import ServerWideCommandError
from retrylab.sim.postgres.upstream import UpstreamConnection
from retrylab.sim.postgres.wire import ServerError


def get_server_time() -> int:
    """Return the server's Unix time in microseconds. No process's clock skew applies."""
    return Context().run(time.time_ns) // 1000


class ScheduledSession(Protocol):
    """The members of `PostgresSession` that its scheduler and its timers use."""

    upstream: UpstreamConnection
    slot: int
    request_number: int
    lock_wait: LockWait | None
    is_observer: bool

    @property
    def is_executing(self) -> bool: ...

    def submit_action(self, action: Callable[[], object]) -> None: ...

    def cancel_statement(self) -> None: ...

    def close_session(self, last_reply: bytes = b"", delay: float = 0) -> None: ...

    def start_action(self) -> bool: ...

    def receive_replies(self) -> bool: ...

    def publish_progress(self) -> None: ...

    def receive_asynchronous_messages(self) -> None: ...


class SessionScheduler:
    def __init__(self, schedule: Schedule, storage: PostgresStorage) -> None:
        self.schedule, self.storage = schedule, storage
        self.sessions: tuple[ScheduledSession, ...] = ()
        self.request_numbers = itertools.count()
        self.closed = False
        self._is_running = False

    def remove_session(self, session: ScheduledSession) -> None:
        self.sessions = tuple(other for other in self.sessions if other is not session)

    def set_sequences(self, **values: int) -> None:
        """Store the current time and `values` in the server's sequences, before it executes SQL."""
        self.storage.set_sequences({"clock": get_server_time(), **values})

    def run_sessions(self) -> None:
        """Execute the pending work of all sessions, until each is idle or waits in virtual time.

        Only one action starts at a time, and the resulting replies of all sessions are received
        before the next action starts.
        """
        if self._is_running or self.closed:
            return
        self._is_running = True
        try:
            while session := next((item for item in self.sessions if item.start_action()), None):
                self._collect_replies(session)
        except (UnsupportedSqlError, ServerWideCommandError) as error:
            self.stop_run(str(error))
        except (psycopg.Error, ServerError, OSError) as error:
            self.stop_run(f"The PostgreSQL server failed during the run: {error}")
        finally:
            self._is_running = False

    def stop_run(self, message: str) -> None:
        """End the run as unsupported with `message`, and close the scheduler to further actions."""
        termination = self.schedule.termination
        termination.request_stop("unsupported", message, termination.get_stack())
        self.closed = True

    def _collect_replies(self, acting_session: ScheduledSession) -> None:
        waiters = sorted(
            (session for session in self.sessions if session is not acting_session),
            key=lambda session: session.request_number,
        )
        sessions = [acting_session, *waiters]
        # A session that resumes can unblock any other, so repeat until none makes progress.
        while sum(session.receive_replies() for session in sessions):
            pass
        for session in sessions:
            session.publish_progress()
        if self.storage.has_asynchronous_messages:
            for session in self.sessions:
                session.receive_asynchronous_messages()

    def close(self) -> None:
        self.closed = True
        sessions, self.sessions = self.sessions, ()
        for session in sessions:
            session.upstream.close()
        self.storage.finish_run()
