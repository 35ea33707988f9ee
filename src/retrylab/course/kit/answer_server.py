"""Serves an answer over HTTP on two instances, with a client that retries at fixed times."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from retrylab.core.execution.diagnosis import describe_error
from retrylab.core.processes.process import Process
from retrylab.core.trace import CrashEvent, NoteEvent, Violation, filter_events, format_duration
from retrylab.core.world import World
from retrylab.course.kit.hashing import salt_hash
from retrylab.course.kit.providers import make_key_header
from retrylab.course.kit.rules import (
    RuleMonitor,
    get_exit_location,
    record_exception_note,
    record_note,
)
from retrylab.course.kit.waits import sleep_until
from retrylab.grading.exercises.exercise import Load

# Seconds after the first send. Two retries arrive just before a first and a second stall end. The
# list is short because an answer that waits for the claim's holder polls Redis once per request.
DEFAULT_SEND_TIMES = (0, 10.1, 20.1, 45, 130, 300)
EARLY_RETRY_SEND_TIMES = (0, 2.1, *DEFAULT_SEND_TIMES[1:])

# The client retries at fixed times, so for the server `refuse` and `error-before` are equivalent to
# `drop-request`, and `error-after` to `drop-response`. Two-fault searches try one fault of each
# equivalence class.
DISTINCT_FAULTS = ("drop-request", "drop-response", "delay", "duplicate", "stall")

RequestHandler = Callable[[Process, Any, dict[str, Any]], Awaitable[tuple[int, Any]]]
"""Calls the answer for one request, and raises `Violation` if the return value is wrong."""


class AnswerServer:
    """A service that checks every call of the answer, even if the client loses the response.

    Run the scenario with `monitor.run_scenario`. After a crash, the client sends nothing for
    `pause_after_crash` seconds.
    """

    def __init__(
        self,
        world: World,
        load: Load,
        handler: RequestHandler,
        name: str,
        path: str,
        *,
        round_robin: bool = False,
        network_faults: Collection[str] | None = None,
        pause_after_crash: float = 0,
        timeout: float = 2,
    ) -> None:
        self.monitor = RuleMonitor()
        self._world = world
        self._load = load
        self._handler = handler
        self._path = path
        self._request_count = 0
        self._pause_after_crash = pause_after_crash
        world.serve(
            name, self._make_app, instances=2, route=None if round_robin else self._choose_instance
        )
        self._client = world.client(name, faults=network_faults, timeout=timeout)

    def _choose_instance(self, request: httpx.Request, running_instances: list[str]) -> str:
        """Route the first request to the first instance, and all later requests to the last.

        A retry is most likely to cause a duplicate on an instance that is not stalled with the
        original request.
        """
        self._request_count += 1
        return running_instances[0] if self._request_count == 1 else running_instances[-1]

    def _make_app(self, process: Process) -> Router:
        answer = self._load()
        salt_hash(answer, process.name)

        async def handle_request(request: Request) -> Response:
            status, content = await self.call_answer(process, answer, await request.json())
            return JSONResponse(content, status)

        return Router([Route(self._path, handle_request, methods=["POST"])])

    async def call_answer(
        self, process: Process, answer: Any, request: dict[str, Any]
    ) -> tuple[int, Any]:
        """Call `answer` for `request`. End the run if it raises an exception or violates a rule."""
        frames: list[FrameType | None] = []

        def call_and_save_frame(*args: Any) -> Any:
            result = answer(*args)
            frames.append(getattr(result, "cr_frame", None))
            return result

        try:
            return await self._handler(process, call_and_save_frame, request)
        except Violation as violation:
            if isinstance(violation.at, NoteEvent) and frames:
                violation.at.where = violation.at.where or get_exit_location(frames[-1])
            await self.monitor.report_violation(violation)
        except Exception as error:
            event = record_exception_note(self._world, process, error)
            message = (
                f"Your code must not raise, but did on {process.name}. {describe_error(error)}"
            )
            await self.monitor.report_violation(Violation(message, event))

    def make_return_violation(self, process: Process, returned: Any, message: str) -> Violation:
        """Return a `Violation` located at a new trace note that shows the `returned` value."""
        return Violation(message, record_note(self._world, process, f"returns {returned!r:.120}"))

    def parse_status_and_body(
        self, process: Process, returned: Any, allowed_statuses: Sequence[int]
    ) -> tuple[int, Any]:
        """Return `returned` as (status, body). Raise `Violation` for any other shape or status."""
        match returned:
            case (int(status), body) if status in allowed_statuses:
                return int(status), body
        raise self.make_return_violation(
            process,
            returned,
            f"Return a pair such as (200, result), whose status is one of "
            f"{', '.join(map(str, allowed_statuses))}. Your code returned {returned!r:.120}.",
        )

    async def send_until_final_status(
        self, request: dict[str, Any], send_times: Sequence[float] = DEFAULT_SEND_TIMES
    ) -> int:
        """Send `request` at each of `send_times` (seconds from now), and return the final status.

        Any status other than 409 and 503 is final. Raise `Violation` if no attempt gets one.
        """
        start, last_result = self._world.now, "no response"
        headers = make_key_header(request["key"])
        for send_time in send_times:
            await sleep_until(self._world, start + send_time)
            start += await self.wait_after_crash()
            last_result = "no response"
            with suppress(httpx.TransportError):
                response = await self._client.post(self._path, json=request, headers=headers)
                if response.status_code not in (409, 503):
                    return response.status_code
                last_result = str(response.status_code)
        raise Violation(
            f"The request with key {request['key']!r:.60} never finished: after "
            f"{format_duration(send_times[-1])} of retries the caller still got {last_result}, "
            "expected a final status."
        )

    async def wait_after_crash(self) -> float:
        """Sleep until `pause_after_crash` seconds after the last crash. Return the delay."""
        if not self._pause_after_crash:
            return 0
        crash_times = [event.time for event in filter_events(self._world.trace, CrashEvent)]
        if not crash_times:
            delay = 0.0
        else:
            delay = max(0, crash_times[-1] + self._pause_after_crash - self._world.now)
        await asyncio.sleep(delay)
        return delay
