"""Make the clocks and `time.sleep` of a child process follow virtual time."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from retrylab.child.patching import apply_patches, route_calls
from retrylab.child.virtual.scheduler import scheduler
from retrylab.child.virtual.snapshots import inputs
from retrylab.core.execution.frames import is_importing_library
from retrylab.core.patching import wall_clock
from retrylab.core.patching.attributes import Function

_MONOTONIC_CLOCK_IDS = {
    getattr(time, name, None)
    for name in ("CLOCK_MONOTONIC", "CLOCK_MONOTONIC_RAW", "CLOCK_BOOTTIME")
}
_SLEEP_CALLBACK = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


def _read_clock() -> tuple[float, float]:
    """Return the monotonic time, and the offset of the wall clock, in seconds.

    Many libraries record a timestamp at import. Until other code reads the clock, a read during a
    library's import returns the run's start time, so that a restart can still be forked from a
    snapshot.
    """
    if "clock" not in inputs.read_names and is_importing_library():
        return wall_clock.INITIAL_CLOCK_SECONDS, 0
    return scheduler.get_time(), inputs.values["clock"].skew_seconds


def _get_wall_time_ns() -> int:
    return wall_clock.convert_to_wall_time_ns(sum(_read_clock()))


def _get_monotonic_time(original: Function, *clock_id: int) -> Any:
    is_virtual = scheduler.is_current_thread_scheduled and _MONOTONIC_CLOCK_IDS.issuperset(clock_id)
    return _read_clock()[0] if is_virtual else original(*clock_id)


def _get_monotonic_time_ns(original: Function, *clock_id: int) -> Any:
    is_virtual = scheduler.is_current_thread_scheduled and _MONOTONIC_CLOCK_IDS.issuperset(clock_id)
    return round(_read_clock()[0] * 1e9) if is_virtual else original(*clock_id)


def _get_clock_info(original: Function, name: str) -> Any:
    """Return the information of the clock `name`, with its resolution set to 1 ns.

    asyncio runs a timer up to one resolution early, and the real resolution on Windows is 16 ms.
    """
    info = original(name)
    info.resolution = 1e-9
    return info


def _sleep_in_virtual_time(original: Function, seconds: float) -> None:
    if scheduler.is_current_thread_scheduled and seconds >= 0:
        scheduler.wait_until(bool, seconds)
    else:
        original(seconds)


def _record_timeout(
    original: Function, loop: Any, when: float, callback: Any, *args: Any, **options: Any
) -> Any:
    """Record the duration of a timer, unless it is a sleep or uvicorn's keep-alive timer."""
    is_server_timer = str(getattr(callback, "__module__", "")).startswith("uvicorn.")
    if callback is not _SLEEP_CALLBACK and not is_server_timer:
        scheduler.timeouts.add(round(when - scheduler.get_time(), 3))
    return original(loop, when, callback, *args, **options)


def _set_start_time() -> None:
    scheduler.now = inputs.values["clock"].monotonic_seconds


def install_clock() -> None:
    inputs.after_start.append(_set_start_time)
    for name in ("monotonic", "perf_counter", "clock_gettime"):
        if hasattr(time, name):
            apply_patches(
                route_calls(time, name, _get_monotonic_time),
                route_calls(time, f"{name}_ns", _get_monotonic_time_ns),
            )
    apply_patches(
        wall_clock.replace_wall_clock(_get_wall_time_ns),
        route_calls(time, "get_clock_info", _get_clock_info),
        route_calls(time, "sleep", _sleep_in_virtual_time),
        route_calls(asyncio.BaseEventLoop, "call_at", _record_timeout),
    )
