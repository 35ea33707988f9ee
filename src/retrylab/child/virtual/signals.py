"""Deliver signals to the real handlers of a child process, at deterministic points."""

from __future__ import annotations

import _thread
import errno
import os
import signal
import sys
import threading
from bisect import insort
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from retrylab.child.patching import apply_patches, replace_function, route_calls
from retrylab.child.virtual.endpoints import endpoints
from retrylab.child.virtual.lock_step import link, termination
from retrylab.child.virtual.process_ids import is_process_running
from retrylab.child.virtual.scheduler import scheduler
from retrylab.core.patching.attributes import Function


class _Signals:
    """The signal state that the operating system would keep for the process."""

    def __init__(self) -> None:
        self._wakeup_fd = -1
        self._timer: tuple[float, Any] | None = None
        self._interval_seconds = 0.0
        self._blocked: set[int] = set()
        """The signal mask of the main thread."""
        self._pending: set[int] = set()
        """The signals that arrived while they were blocked."""
        self._handled_count = 0

    def set_wakeup_fd(self, descriptor: int, /, **options: Any) -> int:
        previous_descriptor, self._wakeup_fd = self._wakeup_fd, descriptor
        return previous_descriptor

    def deliver_signal(self, signal_number: int) -> None:
        """Schedule the handler of `signal_number` on the main thread, with no delay."""
        self._schedule_interrupt(0, partial(self._run_handler, signal_number))

    def raise_signal(self, signal_number: int) -> None:
        self.deliver_signal(signal_number)
        scheduler.yield_thread()

    def kill_process(self, process_id: int, signal_number: int) -> None:
        """Implement `os.kill`, for this process only. Signal 0 tests whether a process exists."""
        if signal_number and process_id != os.getpid():
            termination.halt_run(
                "unsupported", f"This code tried to signal the real process {process_id}."
            )
        if signal_number:
            self.raise_signal(signal_number)
        elif process_id not in (0, os.getppid()) and not is_process_running(process_id):
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))

    def set_mask(self, original: Function, how: int, mask: Iterable[int]) -> Any:
        """Implement `signal.pthread_sigmask`, and run the handlers of signals that it unblocks."""
        previous_mask = original(how, mask)
        if threading.current_thread() is threading.main_thread():
            self._blocked = original(signal.SIG_BLOCK, ())
            for signal_number in sorted(self._pending - self._blocked):
                self._pending.remove(signal_number)
                self._run_handler(signal_number)
        return previous_mask

    def wait_for_handler(self) -> None:
        """Implement `signal.pause`."""
        initial_count = self._handled_count
        scheduler.wait_until(lambda: self._handled_count > initial_count)

    def take_pending_signal(self, signal_numbers: Iterable[int]) -> signal.Signals:
        """Implement `signal.sigwait`, for `signal_numbers` that the main thread blocks."""
        awaited = set(signal_numbers)
        scheduler.wait_until(lambda: awaited & self._pending)
        signal_number = min(awaited & self._pending)
        self._pending.remove(signal_number)
        return signal.Signals(signal_number)

    def interrupt_main_thread(self, signal_number: int = signal.SIGINT, /) -> None:
        """Implement `_thread.interrupt_main`, which ignores a signal that has no handler."""
        if callable(signal.getsignal(signal_number)):
            self.raise_signal(signal_number)

    def set_timer(self, which: int, seconds: float, interval: float = 0) -> tuple[float, float]:
        """Implement `signal.setitimer`. Timers of CPU time never expire."""
        if which != signal.ITIMER_REAL:
            return 0, 0
        previous = (0.0, 0.0)
        if self._timer in scheduler.interrupts and self._timer:
            scheduler.interrupts.remove(self._timer)
            previous = (self._timer[0] - scheduler.now, self._interval_seconds)
        self._interval_seconds = interval
        if seconds:
            scheduler.timeouts.add(seconds)
            self._timer = self._schedule_interrupt(scheduler.get_time() + seconds, self._fire_timer)
        return previous

    def set_alarm(self, seconds: int) -> int:
        return round(self.set_timer(signal.ITIMER_REAL, seconds)[0])

    def _fire_timer(self) -> None:
        self.set_timer(signal.ITIMER_REAL, self._interval_seconds, self._interval_seconds)
        self._run_handler(signal.SIGALRM)

    @staticmethod
    def _schedule_interrupt(when: float, callback: Any) -> tuple[float, Any]:
        interrupt = (when, callback)
        insort(scheduler.interrupts, interrupt, key=lambda entry: entry[0])
        return interrupt

    def _run_handler(self, signal_number: int) -> None:
        handler = signal.getsignal(signal_number)
        if signal_number in self._blocked:
            self._pending.add(signal_number)
        elif callable(handler):
            self._handled_count += 1
            if endpoint := endpoints.get(self._wakeup_fd):
                endpoint.write_data(bytes([signal_number]), is_blocking=False)
            elif self._wakeup_fd >= 0:
                with suppress(OSError):
                    os.write(self._wakeup_fd, bytes([signal_number]))
            handler(signal_number, sys._getframe(1))
        elif (
            handler == signal.SIG_DFL
            and signal.Signals(signal_number).name not in _NON_TERMINATING_SIGNALS
        ):
            link.call_parent("handle_exit", -signal_number)


_NON_TERMINATING_SIGNALS = ("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH")
"""The signals whose default action does not terminate a process."""


def install_signals() -> None:
    signals = _Signals()
    link.event_handlers["deliver_signal"] = signals.deliver_signal
    replacements: list[tuple[object, str, Any]] = [
        (signal, "set_wakeup_fd", signals.set_wakeup_fd),
        (signal, "raise_signal", signals.raise_signal),
        (signal, "setitimer", signals.set_timer),
        (signal, "alarm", signals.set_alarm),
        (signal, "pause", signals.wait_for_handler),
        (signal, "sigwait", signals.take_pending_signal),
        (signal, "pthread_kill", lambda _, number: signals.kill_process(os.getpid(), number)),
        (_thread, "interrupt_main", signals.interrupt_main_thread),
        (os, "kill", signals.kill_process),
        (os, "killpg", signals.kill_process),
        (os, "_exit", lambda status: link.call_parent("handle_exit", status)),
    ]
    for module, name, replacement in replacements:
        if hasattr(module, name):
            apply_patches(replace_function(module, name, replacement))
    if hasattr(signal, "pthread_sigmask"):
        apply_patches(route_calls(signal, "pthread_sigmask", signals.set_mask))
