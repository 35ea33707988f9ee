"""Call tools with the retry policy that their declarations allow, and report the outcome."""

from __future__ import annotations

import asyncio
import re
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from retrylab.retry import Backoff, GaveUp, Outcome, is_transient, outcome_of, retry
from retrylab.tools.declaration import Policy, Tool, ToolError, index_tools_by_name
from retrylab.tools.sessions import get_path_template

_DEFAULT_BACKOFF = Backoff(cap=5, jitter="equal")
_RETRYABLE_SESSION_CODES = ("wrong-instance", "still-running", "number-taken", "out-of-order")
_NO_SESSION_CODES = ("wrong-instance", "session-lost", "session-expired", "session-closed")
# These requests reached neither the tool nor its record, so they do not determine the outcome of
# earlier attempts.
_NOT_DELIVERED_CODES = (*_NO_SESSION_CODES, "wrong-caller", "no-answer")


class Result(BaseModel, frozen=True):
    """The outcome of a call. "failed" means no effect; "unknown" means a possible effect."""

    status: Literal["done", "failed", "unknown"]
    value: Any = None
    error: str | None = None
    """An error code, such as "bad-arguments" or "session-lost"."""
    message: str = ""
    """The error message, for a person or a model. Recordings depend on its exact text."""
    attempts: int = 0
    """The number of requests to the tool, excluding lookups and session inspections."""


class Harness:
    """A client for `tools` that retries each request for up to `deadline` seconds."""

    def __init__(
        self,
        client: httpx.AsyncClient,
        tools: Iterable[Tool],
        *,
        deadline: float = 60,
        backoff: Backoff = _DEFAULT_BACKOFF,
    ) -> None:
        self.tools = index_tools_by_name(tools)
        self._client, self._deadline, self._backoff = client, deadline, backoff
        self._session_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_sequence_numbers: dict[str, int] = {}
        """The last sequence number of each session, if it is known."""

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        policy: Policy | None = None,
    ) -> Result:
        """Call the tool `name` with `arguments`. A failure is returned in the `Result`, not raised.

        With a `key` that is persisted outside the process, a keyed or stateful call is safe to
        repeat after a crash. `policy` overrides the declared policy, and can be unsafe.
        """
        if key is not None and not re.fullmatch(r"[#-~]{1,255}", key):
            raise ValueError(f"key must be 1 to 255 ASCII characters from # to ~, got {key!r:.60}.")
        if name not in self.tools:
            message = f"There is no tool {name!r:.80}, only {', '.join(self.tools)}."
            return Result(status="failed", error="no-such-tool", message=message)
        tool = self.tools[name]
        try:
            body = tool.parse({} if arguments is None else arguments).model_dump(mode="json")
        except ToolError as error:
            return Result(status="failed", error=error.code, message=str(error))
        intent = _Intent(self._client, tool, body, key)
        policy = tool.policy if policy is None else Policy(policy)
        if policy is Policy.INSPECT and tool.session:
            result = await self._call_with_inspection(intent)
        elif policy is Policy.LOOK and tool.lookup:
            result = await self._call_with_lookup(intent)
        elif policy is Policy.KEY:
            result = await self._call_with_key(intent)
        else:  # Without a lookup or a session, LOOK and INSPECT behave like STOP.
            result = await self._run_with_retries(
                intent.send_request, tool, may_repeat=policy is Policy.RETRY
            )
        return result.model_copy(update={"attempts": intent.attempts})

    async def keep_alive(self, session: str) -> Result:
        """Reset the idle timer of `session`. Return a failed `Result` if `session` has ended."""
        return await self._run_with_retries(
            lambda: _request_json(self._client, "GET", _build_session_path(session))
        )

    async def close(self, session: str) -> Result:
        """Close `session`. The call also succeeds if `session` has already ended."""
        result = await self._run_with_retries(
            lambda: _request_json(self._client, "DELETE", _build_session_path(session))
        )
        self._last_sequence_numbers.pop(session, None)
        self._session_locks.pop(session, None)
        return result

    async def _call_with_key(self, intent: _Intent) -> Result:
        """Retry `intent` with one idempotency key. On an unknown outcome, call its lookup tool."""
        tool = intent.tool
        is_keyed = tool.policy is Policy.KEY
        result = await self._run_with_retries(
            lambda: intent.send_request(keyed=True), tool, server_deduplicates=is_keyed
        )
        result = intent.resolve_status(result) if is_keyed else result
        if result.status == "done" and tool.opens_session:
            self._last_sequence_numbers.setdefault(result.value, 0)
        if result.error == "wrong-caller":  # A lookup could return the other caller's result.
            return result
        if result.status == "unknown" and tool.lookup and is_keyed:
            lookup_result = await self._run_with_retries(intent.call_lookup)
            return lookup_result if lookup_result.value is not None else result
        return result

    async def _call_with_lookup(self, intent: _Intent) -> Result:
        """Send `intent`, and call the tool's lookup after an unknown outcome.

        The request is resubmitted only after `settles_within` seconds.
        """
        clock, settle_seconds = asyncio.get_running_loop().time, intent.tool.settles_within
        end_time = clock() + self._deadline
        while True:
            result = await self._run_with_retries(
                intent.send_request, intent.tool, may_repeat=False, end_time=end_time
            )
            if result.status != "unknown":
                return result
            lookup_result = await self._run_with_retries(intent.call_lookup)
            if lookup_result.value is None and lookup_result.status == "done":
                # An empty lookup is inconclusive while the request may still be in flight.
                await asyncio.sleep(self._backoff.cap if settle_seconds is None else settle_seconds)
                lookup_result = await self._run_with_retries(intent.call_lookup)
            if lookup_result.value is not None:
                return lookup_result
            if settle_seconds is None or lookup_result.status != "done" or clock() >= end_time:
                return result

    async def _call_with_inspection(self, intent: _Intent) -> Result:
        """Send `intent` as a numbered command, querying the session for its number if unknown."""
        session = intent.body["session"]

        async def run_attempt() -> Any:
            # Remove the cached number, so that the attempt after a failure queries the session.
            last_number = self._last_sequence_numbers.pop(session, None)
            assigned_number = None
            if last_number is None or intent.has_caller_key:
                last_number, assigned_number = await intent.inspect_session()
            number = assigned_number or last_number + 1
            # If the command has run, its number returns the stored response. Otherwise the number
            # prevents a delayed earlier attempt from running the command a second time.
            value = await intent.send_request(keyed=True, seq=number)
            self._last_sequence_numbers[session] = max(number, last_number)
            return value

        async with self._session_locks[session]:
            result = await self._run_with_retries(
                run_attempt, intent.tool, server_deduplicates=True
            )
            return intent.resolve_status(result)

    async def _run_with_retries(
        self,
        attempt: Callable[[], Awaitable[Any]],
        tool: Tool | None = None,
        *,
        may_repeat: bool = True,
        server_deduplicates: bool = False,
        end_time: float | None = None,
    ) -> Result:
        """Retry `attempt` until `end_time` or the deadline, and convert its outcome to a `Result`.

        `may_repeat` allows a retry after an unknown outcome. `server_deduplicates` means that the
        server replays the first response to every repeated request.
        """

        def is_retryable(error: Exception) -> bool:
            code = _describe_error(error)[0]
            if server_deduplicates and code == "tool-raised":
                return False
            if server_deduplicates and tool and tool.session and code != "no-answer":
                return code in _RETRYABLE_SESSION_CODES
            return code == "wrong-instance" or is_transient(error)

        remaining_seconds = (
            self._deadline if end_time is None else end_time - asyncio.get_running_loop().time()
        )
        try:
            value = await retry(
                attempt,
                kind="idempotent-write" if may_repeat else "write",
                attempts=None,
                deadline=max(remaining_seconds, 0.001),
                backoff=self._backoff,
                on=is_retryable,
            )
        except (GaveUp, httpx.HTTPError, _InvalidResponse) as failure:
            error = (failure.__cause__ if isinstance(failure, GaveUp) else None) or failure
            code, message = _describe_error(error)
            # A rejection that the server has stored is also the outcome of all earlier attempts.
            is_rejected = outcome_of(error) is Outcome.REJECTED and not is_transient(error)
            is_definitive = (
                server_deduplicates
                and is_rejected
                and code not in (*_RETRYABLE_SESSION_CODES, *_NOT_DELIVERED_CODES)
            )
            if _is_possible_gateway_rejection(error):
                is_definitive = False
            is_read_only = tool is None or tool.kind == "stateless-read"
            is_unknown = (
                outcome_of(failure) is Outcome.UNKNOWN and not is_definitive and not is_read_only
            )
            return Result(status="unknown" if is_unknown else "failed", error=code, message=message)
        return Result(status="done", value=value)


class _InvalidResponse(Exception):
    """Raised when a 2xx response does not match the declared result type."""


class _Intent:
    """One logical tool call, and the state that is shared by its attempts."""

    def __init__(self, client: httpx.AsyncClient, tool: Tool, body: Any, key: str | None) -> None:
        self.client = client
        self.tool = tool
        self.body = body
        self.key = key or uuid.uuid4().hex
        self.has_caller_key = key is not None
        """Whether the caller supplied the key, which an earlier process may also have used."""
        self.attempts = 0
        self._no_effect_count = 0

    def resolve_status(self, result: Result) -> Result:
        """Set `result`'s status for an undelivered call: "unknown" if any attempt may have run."""
        if result.error not in _NOT_DELIVERED_CODES:
            return result
        may_have_run = self.has_caller_key or self.attempts > self._no_effect_count
        return result.model_copy(update={"status": "unknown" if may_have_run else "failed"})

    async def send_request(self, *, keyed: bool = False, seq: int | None = None) -> Any:
        self.attempts += 1
        headers = {"Idempotency-Key": self.key} if keyed else None
        params = None if seq is None else {"seq": seq}
        try:
            return await self._post_to_tool(self.tool, self.body, headers=headers, params=params)
        except httpx.HTTPError as error:
            if outcome_of(error) is not Outcome.UNKNOWN:
                self._no_effect_count += 1
            raise

    async def call_lookup(self) -> Any:
        lookup = self.tool.lookup
        assert lookup is not None
        return await self._post_to_tool(
            lookup, {name: self.body[name] for name in lookup.arguments.model_fields}
        )

    async def inspect_session(self) -> tuple[int, int | None]:
        """Return the session's last sequence number, and this call's number if it has one."""
        path = _build_session_path(self.body["session"])
        session_status = await _request_json(self.client, "GET", path, params={"key": self.key})
        try:
            last_number = int(session_status["last"])
            command = session_status["command"]
            return last_number, int(command["seq"]) if command else None
        except (ValueError, TypeError, KeyError) as error:
            raise _InvalidResponse("The reply is not the status of a session.") from error

    async def _post_to_tool(self, tool: Tool, body: Any, **options: Any) -> Any:
        response_body = await _request_json(
            self.client, "POST", f"/{tool.name}", json=body, **options
        )
        try:
            return tool.dump(response_body["result"])
        except (ValueError, TypeError, KeyError) as error:
            raise _InvalidResponse(
                f"The reply of {tool.name} is not of the declared type."
            ) from error


async def _request_json(client: httpx.AsyncClient, method: str, path: str, **options: Any) -> Any:
    template = {"url.template": get_path_template(path)}  # For tracing.
    response = await client.request(method, path, extensions=template, **options)
    response.raise_for_status()
    try:
        return response.json()
    except ValueError as error:
        raise _InvalidResponse(
            f"The reply to {method} {get_path_template(path)} is not JSON."
        ) from error


def _build_session_path(session: str) -> str:
    return f"/sessions/{quote(session, safe='')}"


def _is_possible_gateway_rejection(error: BaseException) -> bool:
    """Return whether `error` may be a rejection by an authenticating gateway, not by the tool."""
    return (
        isinstance(error, httpx.HTTPStatusError)
        and error.response.status_code in (401, 403)
        and "Idempotent-Replayed" not in error.response.headers
    )


def _describe_error(error: BaseException) -> tuple[str, str]:
    """Return the error code and message for `error`, the exception of a failed attempt."""
    if isinstance(error, _InvalidResponse):
        return "bad-reply", str(error)
    if not isinstance(error, httpx.HTTPStatusError):
        return "no-answer", f"The last attempt ended in {type(error).__name__}."
    with suppress(ValueError, TypeError, KeyError):
        body = error.response.json()
        if "code" in body and body["code"] in ("wrong-caller", "response-too-large"):
            return body["code"], str(body["detail"])  # From the middleware.
        if error.response.status_code == 422 and "detail" in body:  # From the key store.
            return "key-reused", str(body["detail"])
        return str(body["error"]), str(body["message"])
    return "no-answer", f"The last attempt ended in status {error.response.status_code}."
