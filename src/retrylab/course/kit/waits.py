"""Bounded waits for an answer's result, and sleeps until a given virtual time."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from retrylab.core.execution.debug_info import get_last_user_line
from retrylab.core.execution.frames import get_coroutine_stack
from retrylab.core.trace import Violation, format_count, format_duration
from retrylab.core.world import World
from retrylab.course.kit.rules import get_exit_location, record_located_note

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR

MIN_RETRY_SECONDS = 30
# A loop with a deadline may begin its last wait this long before the deadline.
_MAX_FINAL_WAIT_SECONDS = 10

# These exact types indicate a bug, and not a deliberately reported failure. Their subclasses may be
# deliberate.
_PROGRAMMING_ERRORS = (
    AttributeError,
    IndexError,
    KeyError,
    NameError,
    TypeError,
    UnboundLocalError,
    json.JSONDecodeError,
)
PERMANENT_ERROR_ADVICE = (
    "Find the response that your code keeps getting, and stop retrying if it is a permanent error."
)
_UNBOUNDED_LOOP_ADVICE = (
    "Give the loop a limit or a deadline, and check that no bare `except:` catches the exception "
    "that ends it."
)


@dataclass(frozen=True)
class CallResult:
    """The return value or exception of a call, and its duration in virtual seconds."""

    value: Any
    error: Exception | None
    seconds: float

    def has_retried_long_enough(self, last_attempt_time: float) -> bool:
        """Return whether the call kept retrying for `MIN_RETRY_SECONDS`, as an outage requires.

        `last_attempt_time` is in seconds from the start of the call.
        """
        return (
            self.seconds >= MIN_RETRY_SECONDS - 0.001
            and last_attempt_time >= MIN_RETRY_SECONDS - _MAX_FINAL_WAIT_SECONDS
        )

    def describe_giving_up(self, subject: str, attempt_count: int) -> str:
        """Return a message that `subject` stopped retrying after only `attempt_count` attempts.

        For example: "pay gave up too soon: it returned None after 3 attempts in 6 s."
        """
        outcome = f"returned {self.value!r:.80}"
        if self.error:
            outcome = f"raised {type(self.error).__name__}"
        attempts_text = (
            f"{format_count(attempt_count, 'attempt')} in {format_duration(round(self.seconds, 1))}"
        )
        return f"{subject} gave up too soon: it {outcome} after {attempts_text}."


async def wait_for_result(
    world: World,
    call: Awaitable[Any],
    *,
    timeout: float = 300,
    advice: str = _UNBOUNDED_LOOP_ADVICE,
) -> CallResult:
    """Wait for `call`, and raise `Violation` with `advice` if it exceeds `timeout` seconds.

    The call is never cancelled, because a bare `except:` would suppress the `CancelledError`. A
    `Violation` or a programming error such as `NameError` propagates. Any other exception is
    returned in the result.
    """
    start_time = world.now
    task = asyncio.ensure_future(call)
    await asyncio.wait([task], timeout=timeout + 0.001)
    if not task.done():
        message = f"The call was still running after {format_duration(timeout)}. {advice}"
        stack = get_coroutine_stack(task.get_coro()) if isinstance(task, asyncio.Task) else []
        note = record_located_note(world, "time limit exceeded", get_last_user_line(stack))
        raise Violation(message, note)
    try:
        return CallResult(task.result(), None, world.now - start_time)
    except Exception as error:
        if isinstance(error, Violation) or type(error) in _PROGRAMMING_ERRORS:
            raise
        return CallResult(None, error, world.now - start_time)


async def wait_and_record_result(world: World, call: Awaitable[Any]) -> CallResult:
    """Call `wait_for_result`, and add a note with the line at which `call` returned or raised."""
    return await wait_for_result(world, record_call_end(world, call))


async def record_call_end(world: World, call: Awaitable[Any], lane: str = "client") -> Any:
    """Await `call`, and add a note on `lane` with the line at which it returned or raised.

    A violation that names no event is located at that note.
    """
    frame = getattr(call, "cr_frame", None)

    def add_note(text: str) -> None:
        note = record_located_note(world, text, get_exit_location(frame))
        note.lane, note.ends_call = lane, True

    try:
        value = await call
    except Exception as error:
        add_note(f"raises {type(error).__name__}")
        raise
    add_note(f"returns {value!r:.80}")
    return value


async def sleep_until(world: World, target_time: float) -> None:
    """Sleep until `world.now` reaches `target_time`, unless that time has passed."""
    await asyncio.sleep(max(0, target_time - world.now))


async def sleep_until_before_midnight(seconds: float) -> None:
    """Sleep until `seconds` before midnight UTC, when the day, hour and minute all roll over."""
    await asyncio.sleep((-time.time() - seconds) % DAY)
