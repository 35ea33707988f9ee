"""The scheduler of a child process, which runs its threads one at a time in virtual time.

A thread runs until it waits. The scheduler then resumes the first thread whose wait has ended. If
there is none, the process is idle until the parent resumes it.
"""

from __future__ import annotations

import _thread
import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from retrylab.child.virtual.snapshots import inputs
from retrylab.core.patching.wall_clock import INITIAL_CLOCK_SECONDS

acquire_real_lock = _thread.LockType.acquire

# `while not done: await asyncio.sleep(0)` takes time on a real machine. After this many yields, the
# thread sleeps instead, for a duration that doubles while the process never waits.
_MAX_YIELDS_PER_INSTANT = 1_000
_MIN_BUSY_SECONDS, _MAX_BUSY_SECONDS = 0.001, 1.0


class Waiter:
    """A suspended thread, which can resume once `predicate()` is true or at `deadline`."""

    def __init__(self, predicate: Callable[[], object], deadline: float) -> None:
        self.predicate, self.deadline = predicate, deadline
        self.wakeup_lock = _thread.allocate_lock()
        acquire_real_lock(self.wakeup_lock)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, because a finalizer that waits would reenter the scheduler."""
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_gc_enabled:
            gc.enable()


class Scheduler:
    """Selects the thread to run, and stores the virtual time."""

    wait_for_parent: Callable[[float], None]
    """Reports that the process is idle until a deadline, and returns when it is resumed."""

    def __init__(self) -> None:
        self.now = INITIAL_CLOCK_SECONDS
        self.running_thread_id: int | None = _thread.get_ident()
        self.yield_count = 0
        self.timeouts: set[float] = set()
        """The duration in seconds of each timeout that has not been reported to the parent."""
        self.before_next_wait: Callable[[], None] | None = None
        """A function to call once, before the running thread next waits."""
        self.interrupts: list[tuple[float, Callable[[], None]]] = []
        """The time and the function of each call that will interrupt the main thread."""
        self._main_thread_id = _thread.get_ident()
        self._main_waiter: Waiter | None = None
        self._waiters: list[Waiter] = []
        self._join_exiting_thread: Callable[[], None] | None = None
        self._busy_seconds = _MIN_BUSY_SECONDS
        self._exclusive_thread_id: int | None = None

    @property
    def is_current_thread_scheduled(self) -> bool:
        """Whether the calling thread waits in virtual time. Any other thread waits in real time."""
        return _thread.get_ident() == self.running_thread_id

    def get_time(self) -> float:
        """Return the virtual monotonic time in seconds."""
        inputs.read_input("clock")
        return self.now

    def wait_until(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `predicate()` is true, and return False if `timeout` seconds pass first.

        Any thread may evaluate `predicate`, so it must have no side effects.
        """
        self.run_deferred_call()
        if timeout is not None and timeout <= 0 and not predicate():
            self.yield_thread()
            return bool(predicate())
        deadline = math.inf if timeout is None else self.get_time() + timeout
        while not predicate():
            self._suspend_thread(predicate, deadline)
            if self.now >= deadline:
                return bool(predicate())
        return True

    def yield_thread(self) -> None:
        """Yield to the other runnable threads, like a wait with a timeout of 0."""
        self.run_deferred_call()
        self.yield_count += 1
        if self.yield_count >= _MAX_YIELDS_PER_INSTANT:
            self._suspend_thread(bool, self.get_time() + self._busy_seconds)
        elif self._waiters or self.interrupts:
            self._suspend_thread(bool, -math.inf)

    def run_deferred_call(self) -> None:
        """Call and clear `before_next_wait`, if it is set."""
        deferred_call, self.before_next_wait = self.before_next_wait, None
        if deferred_call:
            deferred_call()

    @contextmanager
    def use_real_waits(self) -> Iterator[None]:
        """Make this thread wait in real time, without running other threads, inside the block."""
        thread_id, self.running_thread_id = self.running_thread_id, None
        try:
            yield
        finally:
            self.running_thread_id = thread_id

    @contextmanager
    def suspend_other_threads(self) -> Iterator[None]:
        """Run no other thread while this one waits inside the block, unless a signal is due."""
        self.run_deferred_call()
        previous_id, self._exclusive_thread_id = self._exclusive_thread_id, _thread.get_ident()
        try:
            yield
        finally:
            self._exclusive_thread_id = previous_id

    def add_thread(self) -> Waiter:
        """Return the waiter of a new thread, which must pass it to `enter_thread`."""
        waiter = Waiter(bool, -math.inf)
        self._waiters.append(waiter)
        return waiter

    def enter_thread(self, waiter: Waiter) -> None:
        """Block the calling thread, which has just started, until `waiter` is selected."""
        acquire_real_lock(waiter.wakeup_lock)
        self.running_thread_id = _thread.get_ident()

    def exit_thread(self, join_thread: Callable[[], None]) -> None:
        """Make the main thread call `join_thread`, and then select the next thread.

        The finalizers of the exiting thread's local data therefore run before any other code.
        """
        assert self._main_waiter
        self._join_exiting_thread = join_thread
        self._main_waiter.wakeup_lock.release()

    def _suspend_thread(self, predicate: Callable[[], object], deadline: float) -> None:
        has_due_interrupt = self.interrupts and self.interrupts[0][0] <= self.now
        if self._exclusive_thread_id == _thread.get_ident() and not has_due_interrupt:
            with _disable_gc():
                return self.wait_for_parent(deadline)
        waiter = Waiter(predicate, deadline)
        is_main_thread = _thread.get_ident() == self._main_thread_id
        if is_main_thread:
            self._main_waiter = waiter
        self._waiters.append(waiter)
        while (selected := self._select_waiter()) is not waiter:
            selected.wakeup_lock.release()
            acquire_real_lock(waiter.wakeup_lock)
            join_thread, self._join_exiting_thread = self._join_exiting_thread, None
            if not join_thread:
                break
            join_thread()
        self.running_thread_id = _thread.get_ident()
        while is_main_thread and self.interrupts and self.interrupts[0][0] <= self.now:
            _, run_interrupt = self.interrupts.pop(0)
            run_interrupt()

    def _select_waiter(self) -> Waiter:
        """Remove and return the first runnable waiter. While there is none, wait for the parent."""
        self.running_thread_id = _thread.get_ident()
        with _disable_gc():
            while True:
                for waiter in self._waiters:
                    if self._get_deadline(waiter) <= self.now or waiter.predicate():
                        self._waiters.remove(waiter)
                        return waiter
                is_busy = self.yield_count >= _MAX_YIELDS_PER_INSTANT
                doubled_seconds = min(2 * self._busy_seconds, _MAX_BUSY_SECONDS)
                self._busy_seconds = doubled_seconds if is_busy else _MIN_BUSY_SECONDS
                self.wait_for_parent(min(map(self._get_deadline, self._waiters)))

    def _get_deadline(self, waiter: Waiter) -> float:
        if waiter is self._main_waiter and self.interrupts:
            return min(waiter.deadline, self.interrupts[0][0])
        return waiter.deadline


scheduler = Scheduler()
