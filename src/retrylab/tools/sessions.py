"""The in-memory sessions of one instance. They are lost if the instance crashes."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from retrylab.tools.declaration import ToolError

ToolResponse = tuple[int, Any]
"""An HTTP status and a JSON body."""

_KEY_REUSED_MESSAGE = "This Idempotency-Key was first used for a different request."
_ENDED_SESSION_TTL = 24 * 3600
"""Seconds for which an ended session is reported as "closed" or "expired", not "lost"."""
_MAX_STORED_BYTES = 10_000_000
"""The maximum total size of the responses that one session stores for replay."""
_EVICTED_RESPONSE: ToolResponse = (
    507,
    {"error": "response-too-large", "message": "The command ran, but its reply was evicted."},
)


def get_session_owner(session_id: str) -> str:
    """Return the name of the instance that owns the session: the prefix of `session_id`."""
    return session_id.rpartition(".")[0]


def get_path_template(path: str) -> str:
    """Return `path` for use in a trace, with the secret session id replaced by a placeholder."""
    return "/sessions/{session}" if path.startswith("/sessions/") else path


@dataclass(frozen=True)
class Caller:
    """The identity of a request's sender."""

    tenant: str
    credentials: str
    """A hash of the request's credentials if `tenant` is empty, and otherwise ""."""


@dataclass
class _Command:
    request_digest: str
    key: str | None
    response: ToolResponse | None = None


@dataclass
class Session:
    """An open session. `opener` is the name of the tool that created `state`."""

    id: str
    opener: str
    caller: Caller
    state: Any
    commands: list[_Command] = field(default_factory=list)
    """The numbered commands. Sequence number n is at index n - 1."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    idle_timer: asyncio.TimerHandle | None = None
    _response_sizes: deque[tuple[_Command, int]] = field(default_factory=deque)
    _stored_bytes: int = 0

    def limit_stored_responses(self, latest: _Command) -> None:
        """Add the response size of `latest` to the total, and evict the oldest responses.

        Eviction stops once the total is at most `_MAX_STORED_BYTES`. `latest` is not evicted.
        """
        size = len(json.dumps(latest.response))
        self._stored_bytes += size
        while self._response_sizes and self._stored_bytes > _MAX_STORED_BYTES:
            oldest, oldest_size = self._response_sizes.popleft()
            oldest.response = _EVICTED_RESPONSE
            self._stored_bytes -= oldest_size
        self._response_sizes.append((latest, size))

    def get_status(self, key: str | None) -> dict[str, Any]:
        """Return the last sequence number, and the status of the command identified by `key`."""
        command_status = None
        for number, command in enumerate(self.commands, 1):
            if key is not None and command.key == key:
                command_status = {"seq": number, "finished": command.response is not None}
        return {"last": len(self.commands), "command": command_status}


class SessionManager:
    """The manager of session creation, command ordering and expiry for one instance."""

    def __init__(self, instance: str, idle_timeout: float, max_sessions: int) -> None:
        if not (idle_timeout > 0 and max_sessions >= 1):
            raise ValueError(
                "idle must be > 0 and max_sessions must be >= 1, "
                f"got idle={idle_timeout} and {max_sessions=}"
            )
        self._instance = instance
        self._idle_timeout = idle_timeout
        self._max_sessions = max_sessions
        self._open_sessions: dict[str, Session] = {}
        self._starting_count = 0
        self._creations_by_key: dict[Hashable, tuple[Caller, str, asyncio.Task[str]]] = {}
        self._keys_by_session_id: dict[str, Hashable] = {}
        self._ended_sessions: dict[str, tuple[float, str]] = {}

    def __len__(self) -> int:
        return len(self._open_sessions)

    async def create_session(
        self,
        opener: str,
        caller: Caller,
        idempotency_key: str,
        request_digest: str,
        create_state: Callable[[], Awaitable[Any]],
    ) -> str:
        """Open at most one session per `idempotency_key`. Return its id even if it has ended."""
        key = caller.tenant, idempotency_key
        if key not in self._creations_by_key:
            if len(self._open_sessions) + self._starting_count >= self._max_sessions:
                message = f"{self._instance} already holds {self._max_sessions} sessions."
                raise ToolError(message, code="too-many-sessions", status=429)
            self._starting_count += 1
            task = asyncio.create_task(self._start_session(opener, caller, key, create_state))
            self._creations_by_key[key] = caller, request_digest, task
        first_caller, first_digest, start_task = self._creations_by_key[key]
        if first_caller != caller:
            message = "This Idempotency-Key was first used with different credentials."
            raise ToolError(message, code="wrong-caller", status=422)
        if first_digest != request_digest:
            raise ToolError(_KEY_REUSED_MESSAGE, code="key-reused", status=422)
        return await asyncio.shield(start_task)

    async def _start_session(
        self, opener: str, caller: Caller, key: Hashable, create_state: Callable[[], Awaitable[Any]]
    ) -> str:
        try:
            state = await create_state()
        except (Exception, asyncio.CancelledError):
            del self._creations_by_key[key]
            raise
        finally:
            self._starting_count -= 1
        # The id is random. If it were derived from the key, a request that arrived after a restart
        # would replace a lost session with an empty one.
        session = Session(f"{self._instance}.{uuid.uuid4().hex}", opener, caller, state)
        self._open_sessions[session.id] = session
        self._keys_by_session_id[session.id] = key
        self._reset_idle_timer(session)
        return session.id

    def get_session(self, session_id: str, caller: Caller) -> Session:
        """Return the session `session_id` and reset its idle timer.

        Raise `ToolError` if the session is unavailable or does not belong to `caller`.
        """
        session = self._open_sessions.get(session_id)
        if session:
            if session.caller != caller:
                message = "This session was opened by another tenant or with different credentials."
                raise ToolError(message, code="wrong-caller", status=403)
            self._reset_idle_timer(session)
            return session
        owner = get_session_owner(session_id)
        if not owner:
            raise ToolError(f"{session_id!r:.60} is not a session id.", code="bad-arguments")
        if owner != self._instance:
            message = f"This session is on {owner}, but the call reached {self._instance}."
            raise ToolError(message, code="wrong-instance", status=421)
        _, end_reason = self._ended_sessions.get(session_id, (0, "lost"))
        message = {
            "closed": "This session was closed.",
            "expired": f"This session expired after {self._idle_timeout:g} s without a call.",
            "lost": f"This session is lost: {owner} does not know it, and may have restarted.",
        }[end_reason]
        raise ToolError(message, code=f"session-{end_reason}", status=410)

    async def run_command(
        self,
        session: Session,
        number: int | None,
        request_digest: str,
        key: str | None,
        run_handler: Callable[[], Awaitable[ToolResponse]],
    ) -> ToolResponse:
        """Await `run_handler` under the lock of `session`.

        Commands that have a sequence `number` run once and in order.
        """
        command, last_number = _Command(request_digest, key), len(session.commands)
        if number is not None:
            if number > last_number + 1:
                message = f"Command {number} is too early: the next number is {last_number + 1}."
                raise ToolError(message, code="out-of-order", status=409)
            if number <= last_number:
                return _replay_command(number, session.commands[number - 1], command)
            session.commands.append(command)
        try:
            async with self._lock_session(session):
                command.response = await run_handler()
        except asyncio.CancelledError:
            # Store a response, or the command would be "still-running" forever.
            message = "The tool was cancelled, and may have done part of its work."
            command.response = 500, {"error": "tool-raised", "message": message}
            raise
        if number is not None:
            session.limit_stored_responses(command)
        return command.response

    async def close_session(self, session_id: str, caller: Caller) -> None:
        """Close the session `session_id`, if it is open, after its running command finishes."""
        try:
            session = self.get_session(session_id, caller)
            async with self._lock_session(session):
                self._end_session(session, "closed")
        except ToolError as error:
            if error.status != 410:
                raise

    def close_all_sessions(self) -> None:
        for session in list(self._open_sessions.values()):
            self._end_session(session, "closed")

    @asynccontextmanager
    async def _lock_session(self, session: Session) -> AsyncIterator[None]:
        async with session.lock:
            # Raises if the session ended during the wait for the lock.
            self.get_session(session.id, session.caller)
            yield
            if session.id in self._open_sessions:
                self._reset_idle_timer(session)

    def _reset_idle_timer(self, session: Session) -> None:
        if session.idle_timer:
            session.idle_timer.cancel()
        session.idle_timer = asyncio.get_running_loop().call_later(
            self._idle_timeout, self._expire_session, session
        )

    def _expire_session(self, session: Session) -> None:
        if session.lock.locked():
            self._reset_idle_timer(session)
        else:
            self._end_session(session, "expired")

    def _end_session(self, session: Session, end_reason: str) -> None:
        del self._open_sessions[session.id]
        self._ended_sessions[session.id] = time.monotonic(), end_reason
        self._prune_ended_sessions()
        if session.idle_timer:
            session.idle_timer.cancel()
        close_state = getattr(session.state, "close", None)
        if close_state:
            close_state()

    def _prune_ended_sessions(self) -> None:
        """Delete the records of sessions that ended over `_ENDED_SESSION_TTL` seconds ago."""
        cutoff_time = time.monotonic() - _ENDED_SESSION_TTL
        while self._ended_sessions:
            oldest_id = next(iter(self._ended_sessions))
            end_time, _ = self._ended_sessions[oldest_id]
            if end_time >= cutoff_time:
                break
            del self._ended_sessions[oldest_id]
            del self._creations_by_key[self._keys_by_session_id.pop(oldest_id)]


def _replay_command(number: int, original: _Command, repeated: _Command) -> ToolResponse:
    """Return the stored response of the command `original`.

    Raise `ToolError` if `repeated` differs from `original`, or if `original` is still running.
    """
    if (
        original.key is not None
        and original.key == repeated.key
        and original.request_digest != repeated.request_digest
    ):
        raise ToolError(_KEY_REUSED_MESSAGE, code="key-reused", status=422)
    if (original.request_digest, original.key) != (repeated.request_digest, repeated.key):
        message = f"Number {number} belongs to a different command."
        raise ToolError(message, code="number-taken", status=422)
    if original.response is None:
        raise ToolError(f"Command {number} is still running.", code="still-running", status=409)
    return original.response
