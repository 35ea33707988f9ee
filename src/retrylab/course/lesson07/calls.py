"""Helpers for the lesson 07 checkers: open a session, await an answer and check its outcome."""

from __future__ import annotations

import json
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from retrylab.core.trace import CrashEvent, RequestEvent, Violation, filter_events, format_duration
from retrylab.core.world import World
from retrylab.course.kit.waits import (
    PERMANENT_ERROR_ADVICE,
    CallResult,
    record_call_end,
    wait_for_result,
)

IMMEDIATE_SECONDS = 0.25
"""The time limit for raising immediately: enough for a few requests, but not for a backoff."""

_RECOVERY_SECONDS = 45
"""Seconds after which a fault has ended and any session that it left idle has expired."""
_RETRY_ADVICE_BY_STATUS = {
    410: "The session is lost, but the work must still be done.",
    429: "An unclosed session keeps its lock for 30 s.",
}


@dataclass(frozen=True)
class AnswerCall(CallResult):
    """The outcome of one call of an answer, with its end time and the requests that it sent."""

    end_time: float
    requests: list[RequestEvent]

    def raise_if_failed(self, exercise_name: str) -> None:
        """Raise the cause of this call's failure, naming `exercise_name` in the message.

        Raise `Violation` if the call stopped at a transient failure. Otherwise re-raise the call's
        exception, if it has one.
        """
        # A DELETE that closes the session during cleanup is not a further attempt.
        attempts = [request for request in self.requests if request.method != "DELETE"]
        is_programming_error = isinstance(self.error, NameError | TypeError | AttributeError)
        if attempts and not is_programming_error and _is_transient_failure(attempts[-1]):
            raise self._make_giving_up_violation(exercise_name, attempts[-1])
        if self.error:
            raise self.error

    def _make_giving_up_violation(self, name: str, last_request: RequestEvent) -> Violation:
        failure = last_request.status or last_request.error
        if self.seconds > _RECOVERY_SECONDS:
            return Violation(
                f"{name} was still getting {failure} after "
                f"{format_duration(round(self.seconds))}. Do not retry a response that is a "
                "permanent error.",
                at=last_request,
            )
        if isinstance(self.error, json.JSONDecodeError):
            failure = f"{failure}, which is not JSON"
        failures = filter(_is_transient_failure, self.requests)
        attempt_count = sum(request.text == last_request.text for request in failures)
        summary = self.describe_giving_up(name, attempt_count)
        advice = _RETRY_ADVICE_BY_STATUS.get(last_request.status or 0, "A fault can last 10 s.")
        return Violation(f"{summary} The last attempt got {failure}. {advice}", at=last_request)


def _is_transient_failure(request: RequestEvent) -> bool:
    return request.status is None or request.status in (409, 410, 429) or request.status >= 500


async def await_answer(world: World, awaitable: Awaitable[Any], lane: str = "client") -> AnswerCall:
    """Await `awaitable`, a call of the answer, and return its outcome and `lane`'s requests.

    Every exception is captured in the outcome, including the `KeyError` from a response without a
    result.
    """

    async def capture_outcome() -> tuple[Any, Exception | None]:
        try:
            return await record_call_end(world, awaitable, lane), None
        except Exception as error:
            return None, error

    request_count = len(world.requests())
    result = await wait_for_result(world, capture_outcome(), advice=PERMANENT_ERROR_ADVICE)
    value, error = result.value
    requests = [request for request in world.requests()[request_count:] if request.lane == lane]
    return AnswerCall(value, error, result.seconds, world.now, requests)


async def open_session(world: World, service: str, opener: str) -> str:
    """Call the tool `opener` of `service` until it responds, and return the session ID."""
    client = world.client(service, faults=[], name="set-up", timeout=None)
    while True:
        with suppress(httpx.TransportError):
            return str((await client.post(f"/{opener}")).json()["result"])


def has_crashed_since(world: World, since: float) -> bool:
    return any(crash.time >= since for crash in filter_events(world.trace, CrashEvent))


def check_session_loss(world: World, call: AnswerCall, opened_at: float) -> bool:
    """Return whether `call` raised because its session was lost.

    Raise `Violation` if the call received a 410 and did not raise immediately.
    """
    gone_requests = [request for request in call.requests if request.status == 410]
    if not gone_requests:
        return bool(call.error) and has_crashed_since(world, opened_at)
    first_gone, *later_gone = gone_requests
    if not call.error:
        message = "The session was lost (410), but your code returned. Raise an exception."
        raise Violation(message, at=first_gone)
    rule = "A lost session (410) cannot be recovered"
    for request in later_gone:
        if request.text == first_gone.text and request.method != "DELETE":
            raise Violation(f"{rule}, but your code retried. Raise immediately.", at=request)
    later_requests = [request for request in call.requests if request.time > first_gone.time]
    has_later_fault = any(request.fault for request in later_requests)
    elapsed = call.end_time - (first_gone.ended or call.end_time)
    if elapsed > IMMEDIATE_SECONDS and not has_later_fault:
        raise Violation(
            f"{rule}, but your code continued for {format_duration(round(elapsed, 1))}. "
            "Raise immediately.",
            at=first_gone,
        )
    return True
