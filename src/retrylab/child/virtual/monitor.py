"""A real thread that terminates a child process which never becomes idle."""

from __future__ import annotations

import _thread
import threading
import time

from retrylab.child.virtual.lock_step import link
from retrylab.child.virtual.scheduler import scheduler
from retrylab.child.virtual.snapshots import exit_process, inputs
from retrylab.core.execution.frames import (
    format_user_location,
    get_thread_stack,
    is_importing_library,
)
from retrylab.core.execution.watchdog import CPU_TIMEOUT_SECONDS

BLOCKED_TIMEOUT_SECONDS = 10.0
"""Real seconds for which a process may neither use the CPU nor be idle."""

_POLL_SECONDS = 0.1
_start_real_thread = _thread.start_new_thread


def start_monitor() -> None:
    """Start the monitor thread. A fork has no other threads, so it must start one again."""
    _start_real_thread(_monitor_process, ())


def _locate_running_code() -> str | None:
    """Return the location of the running user code, or None during a library's import."""
    stack = get_thread_stack(scheduler.running_thread_id or threading.main_thread().ident)
    return None if is_importing_library(stack) else format_user_location(stack)


def _monitor_process() -> None:
    resume_count = None
    cpu_seconds = used_seconds = blocked_seconds = 0.0
    while True:
        time.sleep(_POLL_SECONDS)
        previous_cpu_seconds, cpu_seconds = cpu_seconds, time.process_time()
        if inputs.is_snapshot:
            return
        if link.is_idle or link.resume_count != resume_count:
            resume_count = link.resume_count
            used_seconds = blocked_seconds = 0.0
            continue
        if inputs.has_parent_disconnected():
            exit_process(0)
        location = _locate_running_code()
        if location is None:
            continue
        used_seconds += cpu_seconds - previous_cpu_seconds
        is_blocked = cpu_seconds - previous_cpu_seconds < _POLL_SECONDS / 50
        blocked_seconds = blocked_seconds + _POLL_SECONDS if is_blocked else 0
        if blocked_seconds > BLOCKED_TIMEOUT_SECONDS:
            link.abort_process(
                "unsupported",
                f"A thread is blocked in a call that the simulator cannot observe{location}, such "
                "as a read from a pipe or a wait in native code. Replace the call with a stub.",
            )
        elif used_seconds > CPU_TIMEOUT_SECONDS and threading.active_count() > 1:
            link.abort_process(
                "unsupported",
                f"A thread is polling{location}. Simulated threads run one at a time, so one "
                "cannot wait for another on a flag. Wait with a lock, an event or a sleep.",
            )
        elif used_seconds > CPU_TIMEOUT_SECONDS:
            link.abort_process(
                "spin",
                f"An endless loop{location}: it ran for {CPU_TIMEOUT_SECONDS:g} s without waiting. "
                "Add an exit condition, and a sleep, because virtual time advances only during a "
                "wait.",
            )
