"""Helpers for starting and killing operating system processes."""

import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import current_thread, main_thread
from types import ModuleType
from typing import Any

import psutil

# macOS has fork, but its system libraries are not fork-safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

NEW_PROCESS_GROUP: dict[str, Any] = {"start_new_session": True}
"""The options of `subprocess.Popen` with which only the parent receives Ctrl-C."""
if sys.platform == "win32":
    NEW_PROCESS_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


def count_cpus() -> int:
    """Return the number of CPUs that this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@contextmanager
def hide_main_module() -> Iterator[None]:
    """Replace `__main__` with an empty module, so that a spawned child does not rerun the script.

    Also suppress the DeprecationWarning about forking a multithreaded process, such as a kernel.
    """
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block exits.

    Python discards a KeyboardInterrupt that is raised inside a fork hook.
    """
    received: list[int] = []
    with ExitStack() as stack:
        stack.callback(lambda: signal.raise_signal(received[0]) if received else None)
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)) and current_thread() is main_thread():
                previous_handler = signal.signal(
                    number, lambda number, frame: received.append(number)
                )
                stack.callback(signal.signal, number, previous_handler)
        yield


def kill_tree(*roots: psutil.Process) -> list[psutil.Process]:
    """Send SIGKILL to `roots` and their descendants, and return all of those processes.

    psutil guards against reused process IDs.
    """
    processes = list(roots)
    for root in roots:
        with suppress(psutil.Error):
            processes += root.children(recursive=True)
    current = psutil.Process()
    for process in sorted(
        processes, key=lambda process: process == current
    ):  # Kill the current process last.
        with suppress(psutil.Error):
            process.kill()
    return processes
