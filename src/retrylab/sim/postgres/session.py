"""One client's session on the real server: sends its requests, and collects their replies."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from retrylab.core.execution.sql_tables import Tables
from retrylab.sim.postgres import wire
from retrylab.sim.postgres.locks import LockWait, find_lock_wait
from retrylab.sim.postgres.requests import COPY_END_KINDS, SYNCHRONIZING_KINDS, Request
from retrylab.sim.postgres.scheduler import SessionScheduler, get_server_time
from retrylab.sim.postgres.session_timers import SessionTimers
from retrylab.sim.postgres.tables import read_tables
from retrylab.sim.postgres.translator import reject_relative_time_in_copy, restore_column_names
from retrylab.sim.postgres.wire import Backend, Frontend, Message
from retrylab.sim.sql.session import STATEMENT_SECONDS, ScratchDatabase, Session

_INITIAL_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.05
_IDLE, _IN_TRANSACTION = b"I", b"T"
_UNANSWERED_KINDS = (Frontend.FLUSH, Frontend.COPY_DATA, *COPY_END_KINDS)
_COMPLETION_KINDS = (
    *(Backend.PARSE_COMPLETE, Backend.BIND_COMPLETE, Backend.CLOSE_COMPLETE),
    *(Backend.ROW_DESCRIPTION, Backend.NO_DATA),
    *(Backend.COMMAND_COMPLETE, Backend.EMPTY_QUERY, Backend.PORTAL_SUSPENDED),
)
_ROLLBACK_TO_SAVEPOINT = re.compile(r"\bROLLBACK\s+(\w+\s+)?TO\b", re.IGNORECASE)


class Client(Protocol):
    def send_reply(self, data: bytes, delay: float, *, close: bool = False) -> None:
        """Deliver `data` after `delay` seconds and after all earlier replies."""


class PostgresSession(Session):
    """A state machine that `SessionScheduler` drives.

    `receive_replies` races with other sessions in real time, so only `publish_progress` affects
    the simulation.
    """

    connection_faults = ("drop-store-request",)

    def __init__(
        self,
        database: ScratchDatabase,
        scheduler: SessionScheduler,
        client: Client,
        parameters: dict[str, str],
        slot: int,
        seed: str,
    ) -> None:
        super().__init__(database)
        self.scheduler, self.slot, self._client = scheduler, slot, client
        storage = scheduler.storage
        self.upstream, timeouts = storage.open_session(
            parameters | {"retrylab.slot": str(slot)}, seed
        )
        self.timers = SessionTimers(self, scheduler, timeouts)
        self.request_number = -1
        self.lock_wait: LockWait | None = None
        self.pending_actions: deque[Callable[[], object]] = deque()
        """Actions, such as a cancellation, that start even while a request is executing."""
        self._translator = storage.create_translator(self.upstream, parameters)
        self._queue: deque[Request] = deque()
        self._request: Request | None = None
        self._unanswered_kinds: deque[bytes] = deque()
        self._replies: list[Message] = []
        self._status = _IDLE
        self._transaction_start: int | None = None
        self._snapshot_tables: Tables | None = None
        """The committed rows at the first step of the open transaction."""
        self._is_ready = True
        """Whether the server has answered the client's last message with ReadyForQuery."""
        self._is_discarding = False
        """Whether an error has occurred since the client's last Sync."""
        self._is_copying = False
        """Whether the server waits for the client's COPY data."""
        self._close_delay = 0.0
        self._is_client_closed = False
        self._is_server_closed = False
        self.timers.start_idle_timer(in_transaction=False)

    @property
    def is_executing(self) -> bool:
        return bool(self._unanswered_kinds)

    def submit_request(self, request: Request) -> None:
        self._queue.append(request)
        self.scheduler.run_sessions()

    def submit_action(self, action: Callable[[], object]) -> None:
        self.pending_actions.append(action)
        self.scheduler.run_sessions()

    def cancel_statement(self) -> None:
        self.submit_action(self.timers.cancel_statement)

    def drop_connection(self) -> None:
        """Close the session once its queued requests have executed.

        The client's connection closes `STATEMENT_SECONDS` later.
        """
        self._close_delay = STATEMENT_SECONDS
        self.disconnect_client()

    def disconnect_client(self) -> None:
        """Close the session once its queued requests have executed.

        The server does not detect a disconnect during a statement, even during a lock wait.
        """
        self._is_client_closed = True
        self.scheduler.run_sessions()

    def abandon_transaction(self) -> None:
        """Handle the exit of the process that used this session last."""
        if self._request or self._queue or self._transaction_start is not None:
            self.disconnect_client()
        else:
            self.submit_action(self._release_session_state)

    def _release_session_state(self) -> None:
        """Release the session's advisory locks, and cancel its `LISTEN` registrations.

        The idle connection stays open, because a pool that outlives the process may reuse it.
        """
        with suppress(ConnectionError):
            self.upstream.fetch_rows("SELECT pg_catalog.pg_advisory_unlock_all(); UNLISTEN *")

    def roll_back_transaction(self) -> None:
        self.upstream.terminate_session()

    def close_session(self, last_reply: bytes = b"", delay: float = 0) -> None:
        """End the server's session, and close the client's connection after `last_reply`."""
        self.scheduler.remove_session(self)
        self.timers.stop_timers()
        super().abandon_transaction()
        self._client.send_reply(last_reply, delay, close=True)

    def start_action(self) -> bool:
        """Start the next action on the server, and return whether there was one."""
        is_waiting_for_client = self._request is None or self._is_copying
        if self.pending_actions:
            self.scheduler.set_sequences()
            self.pending_actions.popleft()()
        elif is_waiting_for_client and self._queue:
            self._start_request(self._queue.popleft())
        elif is_waiting_for_client and (self._is_client_closed or self._is_server_closed):
            self.scheduler.set_sequences()
            self.close_session(delay=self._close_delay)
        else:
            return False
        return True

    def _start_request(self, request: Request) -> None:
        if not self._is_copying and all(
            item.kind in _UNANSWERED_KINDS for item in request.messages
        ):
            return  # Every reply has been flushed, and the server ignores stray COPY data.
        now = get_server_time()
        self._transaction_start = transaction_start = self._transaction_start or now
        start_times = {f"transaction_start_{self.slot}": transaction_start}
        if not self._is_copying:
            start_times[f"statement_start_{self.slot}"] = now
        self.scheduler.set_sequences(**start_times)
        messages = request.messages
        if self._is_copying:
            reject_relative_time_in_copy(messages)
            self._is_copying = messages[-1].kind not in COPY_END_KINDS
            return self.upstream.send_messages(
                *messages, *([] if self._is_copying else [wire.FLUSH])
            )
        if self._is_discarding:
            messages = [wire.SYNC] if messages[-1] == wire.SYNC else []
            request.error = {"M": "skipped after an earlier error"}
            self._is_discarding = not messages
        messages = [
            self._translator.translate_message(item, transaction_start) for item in messages
        ]
        self._request, self._is_ready = request, False
        self.request_number = next(self.scheduler.request_numbers)
        self._unanswered_kinds.extend(
            message.kind for message in messages if message.kind not in _UNANSWERED_KINDS
        )
        sql = request.portal.statement.sql if request.portal else ""
        self.timers.start_statement(self._translator.list_timer_assignments(sql))
        self.upstream.send_messages(*messages, *([] if request.is_synchronizing else [wire.FLUSH]))

    def receive_replies(self) -> bool:
        """Read until the request completes or blocks. Return whether it made any progress."""
        previous_wait, has_received = self.lock_wait, False
        poll_seconds = 0 if previous_wait else _INITIAL_POLL_SECONDS
        self.lock_wait = None
        try:
            while self.is_executing and not self._is_copying:
                is_blocked = self.lock_wait or self.timers.is_sleeping
                if reply := self.upstream.receive_message(0 if is_blocked else poll_seconds):
                    self.lock_wait, has_received = None, True
                    self._handle_reply(reply)
                elif is_blocked:
                    break
                else:
                    self.lock_wait = self._find_lock_wait()
                    self.timers.check_real_duration(poll_seconds)
                    poll_seconds = min(2 * poll_seconds + _INITIAL_POLL_SECONDS, _MAX_POLL_SECONDS)
        except ConnectionError:
            self._unanswered_kinds.clear()
            self._is_server_closed = has_received = True
        return has_received or self.lock_wait != previous_wait

    def _find_lock_wait(self) -> LockWait | None:
        if self.timers.is_cancelling:
            return None
        wait = find_lock_wait(self.scheduler.storage.control, self.upstream.pid)
        pids = {session.upstream.pid for session in self.scheduler.sessions}
        return wait if wait and wait.blocker_pids & pids else None

    def _handle_reply(self, reply: Message) -> None:
        assert self._request
        is_extended = self._unanswered_kinds[0] not in SYNCHRONIZING_KINDS
        if reply.kind == Backend.NOTICE and self.timers.handle_notice(reply):
            return
        if reply.kind == Backend.ERROR:
            reply = self.timers.translate_error(reply)
            if self._unanswered_kinds[-1] not in SYNCHRONIZING_KINDS:
                # The server releases the locks after it sends the error, so wait for that.
                self.upstream.send_messages(wire.SYNC)
                self._is_discarding = True
        elif reply.kind == Backend.READY:
            self._unanswered_kinds.clear()
            self._status = reply.body
            if self._is_discarding:
                return
            self._is_ready = True
        elif reply.kind == Backend.COPY_IN:
            self._is_copying = True
            if is_extended:  # The server ignores a Sync during COPY.
                self._unanswered_kinds = deque([Frontend.EXECUTE])
        elif reply.kind in _COMPLETION_KINDS and is_extended:
            self._unanswered_kinds.popleft()
        if reply.kind == Backend.ROW_DESCRIPTION:
            reply = restore_column_names(reply)
        self._request.observe_reply(reply)
        self._replies.append(reply)

    def publish_progress(self) -> None:
        """Record the state of the request in the trace, start its timers, and send its replies."""
        request = self._request
        if request is None:
            return
        execution = request.execution
        delay = STATEMENT_SECONDS if execution and execution.event else 0
        self.timers.start_wait_timers()
        if self.is_executing:
            if self.lock_wait and execution:
                execution.record_lock_wait()
            if not self._is_copying:
                return
        else:
            self._finish_request(request)
        data = b"".join(reply.encode_frame() for reply in self._replies)
        self._replies.clear()
        if execution and execution.reply_lost and not self._is_copying:
            self.submit_action(lambda: self.close_session(b"", delay))
        else:
            self._client.send_reply(data, delay)

    def _finish_request(self, request: Request) -> None:
        self._request = None
        sql = request.portal.statement.sql if request.portal else ""
        last_tag = request.command_tags[-1] if request.command_tags else ""
        has_ended = "COMMIT" in request.command_tags or (
            "ROLLBACK" in request.command_tags and not _ROLLBACK_TO_SAVEPOINT.search(sql)
        )
        is_synchronized = self._is_ready or self._is_discarding
        is_open = self._status != _IDLE if is_synchronized else not has_ended
        if has_ended or not is_open:
            self._transaction_start = get_server_time() if is_open else None
        failed = request.error is not None or self._is_server_closed
        if execution := request.execution:
            result_text, changed = request.describe_result()
            failed = failed or (last_tag == "ROLLBACK" and execution.statement.verb == "COMMIT")
            execution.record_result(result_text, is_open, changed=changed, failed=failed)
        else:  # The Sync at the end of a pipeline commits it.
            self.track_transaction(is_open, committed=not failed)
        if self._is_server_closed:
            return
        if self.recorder:
            if not self._transaction_has_step:
                self._snapshot_tables = None
            elif self._snapshot_tables is None:
                self._snapshot_tables = self.recorder.committed
            self.record_tables(self._read_pending_tables)
        if not is_synchronized or self._status in (_IDLE, _IN_TRANSACTION):
            if request.portal or self._is_ready:
                self._replies += self.timers.fetch_timeouts(is_synchronized, is_open)
        elif not self._savepoints:
            self.timers.roll_back_timeouts()
        self.timers.finish_statement(is_open)
        if self._is_ready:
            self.timers.start_idle_timer(is_open)

    def _read_pending_tables(self) -> tuple[Tables | None, Tables | None]:
        """Return the tables of the open transaction, and the committed tables of its snapshot."""
        assert self.recorder
        if not self._is_ready or self._status != _IN_TRANSACTION:
            return None, None
        isolation_level, tables = read_tables(self.upstream)
        is_repeatable = isolation_level == "repeatable read"
        return tables, self._snapshot_tables if is_repeatable else self.recorder.committed

    def receive_asynchronous_messages(self) -> None:
        """Fetch the notifications of an idle session.

        The server signals a listener before it replies to the notifier, and sends a session's
        pending notifications before ReadyForQuery. A Sync therefore collects them without a race.
        """
        if not self._is_ready or self._is_server_closed:
            return
        replies = []
        self.upstream.send_messages(wire.SYNC)
        try:
            while (reply := self.upstream.receive_message()) and reply.kind != Backend.READY:
                replies.append(reply.encode_frame())
        except ConnectionError:
            self._is_server_closed = True
        if replies:
            self._client.send_reply(b"".join(replies), STATEMENT_SECONDS)
