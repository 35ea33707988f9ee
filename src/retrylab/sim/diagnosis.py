"""Messages for failures that only the simulator detects: deadlocks and a missing `await`."""

from __future__ import annotations

import asyncio
import linecache
import re
from typing import Any
from warnings import WarningMessage

from retrylab.core.execution.frames import format_user_location, get_coroutine_stack, is_user_file
from retrylab.core.world import World

NEVER_AWAITED = re.compile(r"coroutine '(.+)' was never awaited")
_COROUTINE_USED_AS_VALUE = re.compile(r"'coroutine'|\bcoroutine object\b|type coroutine")


def describe_deadlock(world: World, main: asyncio.Task[Any]) -> str:
    """Return the deadlock message for a run of `world` with no pending callback or timer."""
    for request in world.requests():
        if request.ended is None:
            return (
                f"{request.lane} waits forever for the response to {request.text}. "
                "Give the request a timeout."
            )
    location = format_user_location(get_coroutine_stack(main.get_coro()))
    for job in world.jobs:
        if job.has_waiter_after_exit:
            return (
                f"The scenario waits forever for {job.name}, "
                f"which was killed without a restart{location}."
            )
    return (
        f"Deadlock: every task is waiting{location}, and no timer or callback is pending. Look for "
        "a lock that is never released, or an event that is never set."
    )


def describe_missing_await(warnings: list[WarningMessage], error_text: str) -> str | None:
    """Return a hint if `warnings` or `error_text` shows an unawaited coroutine, or else None."""
    for warning in warnings:
        if match := NEVER_AWAITED.search(str(warning.message)):
            line = linecache.getline(warning.filename, warning.lineno).strip()
            # This line released the coroutine, but may not be the line that created it.
            line = line if is_user_file(warning.filename) and "await " not in line else ""
            call = _format_call(match[1], line)
            return f"An `await` is missing before {call}, so that call never ran."
    if _COROUTINE_USED_AS_VALUE.search(error_text):
        return "An `await` is missing: the code used a coroutine in place of its result."
    return None


def _format_call(coroutine_name: str, line: str) -> str:
    if coroutine_name == "Redis.execute_command":  # All Redis commands share this coroutine.
        call = re.search(r"\w*redis\.\w+(?=\()", line)
        return f"`{call[0]}(...)` in `{line}`" if call else "a call to Redis"
    name = coroutine_name.rpartition("<locals>.")[2].replace("AsyncClient.", "client.")
    location = f" in `{line}`" if f"{name.rpartition('.')[2]}(" in line else ""
    if name == "sleep":
        name = "asyncio.sleep"
    return f"`{name}(...)`{location}"
