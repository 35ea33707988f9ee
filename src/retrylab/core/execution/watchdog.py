"""Aborts code that exceeds a CPU time limit. It uses a thread because signals are not portable."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, NoReturn, Self

from retrylab.core.cpython import raise_in_thread
from retrylab.core.execution.frames import Frames, get_thread_stack, is_importing_library
from retrylab.core.execution.termination import RunAborted

CPU_TIMEOUT_SECONDS = 4.0
"""The default limit on uninterrupted CPU time. Wall time would depend on machine load."""

_POLL_SECONDS = 0.1
_current_watchdog: ContextVar[Watchdog | None] = ContextVar("watchdog", default=None)
_aborting_threads: dict[int, Watchdog] = {}


class WatchedThread(NamedTuple):
    ident: int
    cpu_seconds: Callable[[], float]


def get_current_thread() -> WatchedThread:
    ident = threading.get_ident()
    if hasattr(time, "pthread_getcpuclockid"):
        return WatchedThread(ident, partial(time.clock_gettime, time.pthread_getcpuclockid(ident)))
    # macOS and Windows have no per-thread CPU clock that another thread can read.
    return WatchedThread(ident, time.process_time)


class Watchdog:
    """A context manager that aborts its block once the block has used `seconds` of CPU time.

    After an abort, `frames` holds the stack of the aborted code. Library imports are not counted,
    nor is time under a nested watchdog, such as a simulated run's. A call into C is aborted only
    when it returns.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = CPU_TIMEOUT_SECONDS if seconds is None else seconds
        self.frames: Frames = []
        self._block_token: object = None
        self._monitor_running = self._suspended = False
        self._lock = threading.Lock()

    # Hooks for subclasses. Each is called on the monitor thread.

    def get_watched_thread(self) -> WatchedThread:
        return self._thread

    def get_activity(self, frames: Frames) -> object:
        """Return a token for the current activity.

        The CPU time count resets when the token changes, and pauses while it is None.
        """
        return True

    def should_abort_thread(self, cpu_seconds: float, frames: Frames) -> bool:
        return cpu_seconds > self.seconds

    @contextmanager
    def keep_monitor_running(self) -> Iterator[None]:
        """Reuse one monitor thread for all nested `with self` blocks, instead of one per block."""
        self._thread = get_current_thread()
        done = threading.Event()
        outer = _current_watchdog.get()
        monitor = threading.Thread(
            target=self._monitor_thread, args=[done], name="retrylab watchdog", daemon=True
        )
        monitor.start()
        token = _current_watchdog.set(self)
        self._monitor_running = True
        if outer:
            outer._suspended = True
        try:
            yield
        finally:
            done.set()
            monitor.join()
            _current_watchdog.reset(token)
            self._monitor_running = False
            if outer:
                outer._suspended = False

    def __enter__(self) -> Self:
        self._exit_stack = ExitStack()
        if not self._monitor_running:
            self._exit_stack.enter_context(self.keep_monitor_running())
        self.frames = []
        self._tracer = sys.gettrace()
        self._block_token = object()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        with self._lock:
            self._block_token = None
        if self.frames:
            for ident, watchdog in list(_aborting_threads.items()):
                if watchdog is self:
                    del _aborting_threads[ident]
            sys.settrace(self._tracer)
        self._exit_stack.close()
        return bool(self.frames) and isinstance(error, RunAborted)

    def _monitor_thread(self, done: threading.Event) -> None:
        """Sample the watched thread's CPU time until `done` is set, and abort it at the limit."""
        previous_state = None
        used_seconds = cpu_seconds = 0.0
        while not done.wait(_POLL_SECONDS / 10 if self.frames else _POLL_SECONDS):
            with self._lock, suppress(OSError), ExitStack() as cleanup:  # The thread may exit.
                if self._block_token is None:
                    continue
                thread = self.get_watched_thread()
                frames = get_thread_stack(thread.ident)
                # A frame keeps its variables alive, such as a cursor that holds a database lock.
                cleanup.callback(frames.clear)
                previous_cpu_seconds = cpu_seconds
                cpu_seconds = thread.cpu_seconds()
                if self._suspended or is_importing_library(frames):
                    continue
                activity = self.get_activity(frames)
                if activity is None:
                    continue
                state = (self._block_token, thread, activity)
                if state != previous_state:
                    previous_state = state
                    used_seconds = 0.0
                    continue
                used_seconds += cpu_seconds - previous_cpu_seconds
                should_abort = self.should_abort_thread(used_seconds, frames)
                if should_abort and not _is_exiting_watchdog(thread):
                    self.frames = self.frames or frames.copy()
                    _aborting_threads[thread.ident] = self
                    raise_in_thread(thread.ident, _RepeatingAbort)


def _is_exiting_watchdog(thread: WatchedThread) -> bool:
    """Return whether `thread` is in `Watchdog.__exit__`, where an abort would escape the block."""
    frames = get_thread_stack(thread.ident)
    return not frames or frames[-1][0].f_code is Watchdog.__exit__.__code__


class _RepeatingAbort(RunAborted):
    """An abort that is raised again on the next line if a bare `except:` discards it."""

    def __del__(self) -> None:
        if threading.get_ident() in _aborting_threads:
            frame = sys._getframe(1)
            if not frame.f_globals.get("__name__", "").startswith("retrylab.sim."):
                frame.f_trace = _raise_abort
                sys.settrace(lambda *call: None)


def _raise_abort(*event: object) -> NoReturn:
    raise _RepeatingAbort
