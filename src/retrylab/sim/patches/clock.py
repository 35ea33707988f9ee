"""Make the wall clock, the monotonic clocks and `time.sleep` follow virtual time."""

from __future__ import annotations

import asyncio
import queue
import subprocess
import threading
import time

from retrylab.core.patching import wall_clock
from retrylab.core.patching.attributes import Function, Patch, get_original, set_attribute
from retrylab.sim.loop import VirtualLoop, get_current_owner
from retrylab.sim.patches.primitives import intercept_calls
from retrylab.sim.patches.thread_state import current

_real_monotonic = get_original(time.monotonic)


def _get_monotonic_time(loop: VirtualLoop) -> float:
    return loop.clock + current.worker.pending_sleep_seconds if current.worker else loop.clock


def _get_monotonic_time_ns(loop: VirtualLoop) -> int:
    return round(_get_monotonic_time(loop) * 1e9)


def _sleep_in_virtual_time(loop: VirtualLoop, original: Function, seconds: float) -> None:
    if current.worker:
        current.worker.pending_sleep_seconds += seconds
    elif (task := asyncio.current_task(loop)) in loop.blocking_tasks:
        # This is a sleep between the attempts of a blocking client. It freezes the process, as the
        # attempts do.
        loop.blocking_tasks[task](asyncio.sleep(seconds))
    elif seconds:
        loop.termination.halt_run(
            "misuse",
            "time.sleep() blocks every task in the process, including timeouts. "
            "Write `await asyncio.sleep(...)` instead.",
        )


def _get_wall_time_ns() -> int:
    if current.loop is None:  # A thread outside the run, such as one of the kernel's.
        return wall_clock.get_real_time_ns()
    owner = get_current_owner()
    skew = owner.skew if owner else 0
    return wall_clock.convert_to_wall_time_ns(_get_monotonic_time(current.loop) + skew)


def _intercept_clock(name: str, get_time: Function) -> Patch:
    """Return a patch that makes `time.<name>()` return `get_time(loop)`."""
    return intercept_calls(time, name, lambda loop, original: get_time(loop), real_threads=False)


def _intercept_clock_gettime(name: str, get_time: Function) -> Patch:
    """Return a patch that makes `time.<name>(id)` return `get_time(loop)` for monotonic clocks."""
    constant_names = ("CLOCK_MONOTONIC", "CLOCK_MONOTONIC_RAW", "CLOCK_BOOTTIME")
    monotonic_ids = {getattr(time, constant_name, None) for constant_name in constant_names}

    def read_clock(loop: VirtualLoop, original: Function, clock_id: int) -> object:
        return get_time(loop) if clock_id in monotonic_ids else original(clock_id)

    return intercept_calls(time, name, read_clock, real_threads=False)


PATCHES = [
    wall_clock.replace_wall_clock(_get_wall_time_ns),
    # time-machine patches only the wall clock.
    _intercept_clock("monotonic", _get_monotonic_time),
    _intercept_clock("monotonic_ns", _get_monotonic_time_ns),
    _intercept_clock("perf_counter", _get_monotonic_time),
    _intercept_clock("perf_counter_ns", _get_monotonic_time_ns),
    intercept_calls(time, "sleep", _sleep_in_virtual_time, real_threads=False),
    # Real waits in these modules need a real clock. Virtual time does not advance during a real
    # wait, so the timeout would never expire.
    set_attribute(threading, "_time", _real_monotonic),
    set_attribute(queue, "time", _real_monotonic),
    set_attribute(subprocess, "_time", _real_monotonic),
]
if hasattr(time, "clock_gettime"):
    PATCHES += [
        _intercept_clock_gettime("clock_gettime", _get_monotonic_time),
        _intercept_clock_gettime("clock_gettime_ns", _get_monotonic_time_ns),
    ]
