"""The fake search service that the check of `search_with_retry` uses."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from email.utils import formatdate
from typing import Any

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from retrylab.core.processes.process import Process
from retrylab.core.trace import Event, Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import record_note
from retrylab.course.kit.waits import CallResult, record_call_end

_MAX_REQUIRED_WAIT_SECONDS = 30
"""If Retry-After exceeds this many seconds, an answer may raise instead of waiting."""


@dataclass(frozen=True)
class RetryAfterResponse:
    """An error response with a Retry-After header, in seconds or as an HTTP date."""

    status: int
    seconds: int
    as_date: bool = False


ScriptedResponse = int | RetryAfterResponse | type[httpx.TransportError]


def describe_response(response: ScriptedResponse) -> str:
    if isinstance(response, RetryAfterResponse):
        return f"a {response.status} whose Retry-After is {response.seconds} s away"
    name = str(response) if isinstance(response, int) else response.__name__
    return f"a {name}"


def _get_hits(query: str) -> list[str]:
    return [] if query == "nothing" else [f"{query}.md", f"about {query}.md", "A-Z.md"]


@dataclass
class Attempt:
    response: ScriptedResponse
    start_time: float
    not_before: float = 0
    """The earliest `world.now` at which the response's Retry-After allows the next attempt."""
    end_time: float = 0


class SearchService:
    """A search service that returns scripted responses and records the client's attempts."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.attempts: list[Attempt] = []
        self._script: Iterator[ScriptedResponse] = iter(())
        self._excess_attempt: Event | None = None
        world.serve("search", self._make_app)
        self._client = world.client("search", event_hooks={"request": [self._start_attempt]})

    def _make_app(self, process: Process) -> Starlette:
        return Starlette(routes=[Route("/search", self._handle_search)])

    async def _start_attempt(self, request: httpx.Request) -> None:
        if len(self.attempts) == 8:
            # The answer might retry an exception too, so block and let `call_answer` report it.
            self._excess_attempt = record_note(self.world, self.world, "attempt 9")
            self._attempt_limit_exceeded.set()
            await asyncio.Event().wait()
        response = next(self._script, 200)
        self.attempts.append(Attempt(response, self.world.now, end_time=self.world.now))
        if isinstance(response, type) and response is not httpx.ReadTimeout:
            self.world.note(f"attempt {len(self.attempts)} fails with {response.__name__}")
            raise response(
                f"Simulated connection failure on attempt {len(self.attempts)}.", request=request
            )

    async def _handle_search(self, request: Request) -> Response:
        attempt = self.attempts[-1]
        response, now = attempt.response, time.time()
        headers = {"Date": formatdate(now, usegmt=True)}
        if isinstance(response, RetryAfterResponse):
            retry_time = (
                math.floor(now) + response.seconds if response.as_date else now + response.seconds
            )
            retry_after = (
                formatdate(retry_time, usegmt=True) if response.as_date else str(response.seconds)
            )
            headers["Retry-After"] = retry_after
            attempt.not_before = self.world.now + retry_time - now
            self.world.note(f"Retry-After: {retry_after}")
            response = response.status
        if not isinstance(response, int):
            await asyncio.Event().wait()
        elif response != 200:
            return PlainTextResponse("No results for you.", response, headers)
        return JSONResponse({"hits": _get_hits(request.query_params.get("q", ""))}, headers=headers)

    async def call_answer(
        self, answer: Any, script: Iterator[ScriptedResponse], query: str = "taxi fares"
    ) -> Any:
        """Call `answer` with `query`, and return its result or the exception that it raised.

        Its attempts receive the responses in `script`, and status 200 once `script` is exhausted.
        """
        self._script, self.attempts, self._attempt_limit_exceeded = script, [], asyncio.Event()

        async def get_result_or_error() -> Any:
            try:
                returned = await record_call_end(self.world, answer(self._client, query))
            except httpx.HTTPError as error:
                return error
            except Exception as error:
                # An answer may give up with any exception. An earlier exception is a bug, so let it
                # propagate.
                if self.can_stop_retrying():
                    return error
                raise
            if isinstance(returned, Exception):
                raise Violation(
                    f"The search returned its {type(returned).__name__} as a value. The exception "
                    "must be raised."
                )
            return returned

        answer_task = asyncio.ensure_future(get_result_or_error())
        limit_task = asyncio.ensure_future(self._attempt_limit_exceeded.wait())
        await asyncio.wait([answer_task, limit_task], return_when=asyncio.FIRST_COMPLETED)
        limit_task.cancel()
        if not answer_task.done():
            last_failure = describe_response(self.attempts[-1].response)
            raise Violation(
                f"The search made a ninth attempt, after {last_failure}. "
                "Make at most 8, whatever the failures were, and then raise.",
                at=self._excess_attempt,
            )
        self._record_end_times()
        return answer_task.result()

    def can_stop_retrying(self) -> bool:
        """Return whether the answer may raise, given `self.attempts`.

        It may if there were at least 4 attempts and the last one failed, or if the last response's
        Retry-After exceeds `_MAX_REQUIRED_WAIT_SECONDS`.
        """
        last = self.attempts[-1].response if self.attempts else 200
        if isinstance(last, RetryAfterResponse) and last.seconds > _MAX_REQUIRED_WAIT_SECONDS:
            return True
        return last != 200 and len(self.attempts) >= 4

    def _record_end_times(self) -> None:
        end_times = {e.time: e.ended for e in self.world.requests()[-len(self.attempts) :]}
        for attempt in self.attempts:
            attempt.end_time = end_times.get(attempt.start_time) or attempt.start_time

    def assert_hits(self, actual: Any, query: str = "taxi fares") -> None:
        """Raise `Violation` with the likely cause unless `actual` is the hits for `query`."""
        if actual == _get_hits(query):
            return
        requests = self.world.requests()
        status = requests[-1].status if requests else None
        if status in (404, 405):
            raise Violation(f"The service returned {status}. It serves only GET /search.")
        failed = self.attempts and (self.attempts[-1].response != 200 or status != 200)
        if failed and self.can_stop_retrying() and not isinstance(actual, Exception):
            raise Violation(
                f"Every attempt failed, but the search returned {actual!r:.80}. Raise, so that "
                "the caller can distinguish an outage from a search that found nothing."
            )
        if failed:
            last = self.attempts[-1]
            cause = describe_response(last.response)
            if last.response == 200:  # A network fault caused the failure.
                cause = f"a {status or requests[-1].error}"
            error = actual if isinstance(actual, Exception) else None
            result = CallResult(actual, error, self.world.now - self.attempts[0].start_time)
            summary = result.describe_giving_up("The search", len(self.attempts))
            raise Violation(
                f"{summary} The last failure was {cause}. Retry every transport error, 429 and "
                "5xx, making at least 4 attempts."
            )
        if isinstance(actual, Exception):
            raise Violation(
                f"The last attempt succeeded, but the search raised {type(actual).__name__}."
            )
        query_was_altered = requests and actual and query not in str(actual)
        advice = " Pass the query in `params=`, which escapes it." if query_was_altered else ""
        raise Violation(
            f"Searching for {query!r:.60} must return {_get_hits(query)!r:.160}, not "
            f"{actual!r:.120}.{advice}"
        )
