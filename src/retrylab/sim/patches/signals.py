"""Give each simulated process a separate SIGTERM handler and `asyncio.all_tasks()` result."""

from __future__ import annotations

import asyncio
import signal
from typing import Any

from retrylab.core.patching.attributes import Function, get_original
from retrylab.sim.loop import THREAD_LOOP_TASKS, VirtualLoop, get_current_owner
from retrylab.sim.patches.primitives import intercept_calls

_real_getsignal = get_original(signal.getsignal)


def _set_signal_handler(loop: VirtualLoop, original: Function, signalnum: int, handler: Any) -> Any:
    owner = get_current_owner()
    if owner is None:
        return original(signalnum, handler)
    previous = _get_signal_handler(loop, _real_getsignal, signalnum)
    if signalnum == signal.SIGTERM:
        owner.sigterm_handler = handler
    return previous


def _get_signal_handler(loop: VirtualLoop, original: Function, signalnum: int) -> Any:
    owner = get_current_owner()
    return owner.sigterm_handler if owner and signalnum == signal.SIGTERM else original(signalnum)


def _get_process_tasks(running_loop: VirtualLoop, original: Function, loop: Any = None) -> Any:
    """Return the pending tasks of the caller's event loop: its thread's, or else its process's."""
    if (loop or asyncio.get_running_loop()) is not running_loop:
        return original(loop)
    tasks = THREAD_LOOP_TASKS.get()
    if tasks is None:
        owner = get_current_owner()
        process_tasks = owner.tasks if owner else original(running_loop)
        tasks = [task for task in process_tasks if task not in running_loop.thread_tasks]
    return {task for task in tasks if not task.done()}


PATCHES = [
    intercept_calls(signal, "signal", _set_signal_handler, real_threads=False),
    intercept_calls(signal, "getsignal", _get_signal_handler, real_threads=False),
    intercept_calls(asyncio, "all_tasks", _get_process_tasks, real_threads=False),
]
