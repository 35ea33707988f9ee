"""Worker threads that never run concurrently with the loop, so that runs are deterministic.

A `def` endpoint requires a separate stack to block on while it calls back into async code. It runs
on a real thread, but only one thread runs at a time: all others are blocked on a queue.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from contextvars import Context, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary

from retrylab.core.execution.frames import format_user_location, get_thread_stack
from retrylab.core.execution.termination import RunAborted
from retrylab.core.execution.watchdog import WatchedThread, get_current_thread
from retrylab.sim.loop import WAITING_TASK, Owner, VirtualLoop, get_current_owner

BLOCKED_TIMEOUT_SECONDS = 10.0
"""Real seconds for which a worker may stay at one instruction without using CPU."""

THREAD_SCHEDULING_HINT = (
    "Simulated threads run one at a time, so one cannot wait for another on a flag or a pipe. "
    "Locks, queues and events from `threading` work only in a process started from an import "
    "string."
)

_POLL_SECONDS = 0.05
_MAX_ABORT_COUNT = 100
_real_thread_start = threading.Thread.start


class Worker:
    """A real thread that runs only while the loop thread waits for it."""

    def __init__(
        self,
        loop: VirtualLoop,
        thread_context: Callable[[Worker], AbstractContextManager[Any]],
    ) -> None:
        self.loop = loop
        self.pending_sleep_seconds = 0.0
        """Sleep time not yet applied to the clock. `time.sleep` does not yield to the loop, because
        the thread may hold a lock.
        """
        self.task: asyncio.Task[Any] | None = None
        """The task that waits for this thread. Since Python 3.14, `current_task` is per thread."""
        self.idle = True
        self._stopped, self._abort_count = False, 0
        self._commands: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._results: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._process_commands,
            args=[thread_context(self)],
            name="retrylab worker",
            daemon=True,
        )
        Context().run(_real_thread_start, self._thread)
        self.thread: WatchedThread = self._results.get()[1]

    # Methods that run on the worker thread.

    def _process_commands(self, thread_context: AbstractContextManager[Any]) -> None:
        with suppress(RunAborted), thread_context:
            self._results.put(("started", get_current_thread()))
            while job := self._commands.get():
                try:
                    self._results.put(("returned", job()))
                except BaseException as error:
                    self._results.put(("raised", error))

    def wait_for_awaitable(self, create_awaitable: Callable[[], Awaitable[Any]]) -> Any:
        """Yield to the loop until it has awaited `create_awaitable()`, and return the result."""
        if not self._stopped:
            self._results.put(("awaits", create_awaitable))
            if outcome := self._commands.get():
                return outcome()
            self._commands.put(None)
        self._abort_count += 1
        if self._abort_count > _MAX_ABORT_COUNT:
            # A loop around a bare `except:` keeps catching the abort, so block the thread forever.
            SimpleQueue().get()
        raise RunAborted

    def submit_coroutine(
        self, coroutine: Coroutine[Any, Any, Any]
    ) -> concurrent.futures.Future[Any]:
        """Schedule `coroutine` like `asyncio.run_coroutine_threadsafe`.

        The returned future's `result()` yields to the loop instead of blocking it.
        """
        if self._stopped:
            coroutine.close()
            raise RunAborted
        worker = self
        task = self.loop.create_task(_await_after_delay(self.pending_sleep_seconds, coroutine))

        class Future(concurrent.futures.Future[Any]):
            def result(self, timeout: float | None = None) -> Any:
                if not self.done():
                    worker.wait_for_awaitable(lambda: asyncio.wait([task], timeout=timeout))
                return super().result(0)

        def copy_result(task: asyncio.Task[Any]) -> None:
            if task.cancelled():
                future.cancel()
            elif future.set_running_or_notify_cancel():
                error = task.exception()
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(task.result())

        future = Future()
        task.add_done_callback(copy_result)
        future.add_done_callback(lambda _: task.cancel())
        return future

    # Methods that run on the loop thread.

    async def run_function(self, func: Callable[..., Any], *args: Any) -> Any:
        """Call `func(*args)` on the worker thread, and return its result."""
        self.idle, self.task = False, asyncio.current_task(self.loop)
        WAITING_TASK.set(None)
        kind, value = self._switch_to_thread(partial(copy_context().run, func, *args))
        while True:
            sleep_seconds, self.pending_sleep_seconds = self.pending_sleep_seconds, 0
            self.idle = kind != "awaits"
            if self.idle:
                self.task = None  # The task would keep its result alive.
            await asyncio.sleep(sleep_seconds)
            if kind == "returned":
                return value
            if kind == "raised":
                raise value
            outcome = asyncio.ensure_future(value())
            await asyncio.wait([outcome])
            kind, value = self._switch_to_thread(outcome.result)

    def _switch_to_thread(self, command: Callable[[], Any]) -> tuple[str, Any]:
        """Run `command` on the worker thread, and block until it returns, raises or awaits."""
        loop, thread = self.loop, self.thread
        loop.worker = self
        self._commands.put(command)
        position: object = None
        location = ""
        cpu_seconds = blocked_seconds = 0.0
        # Count polls instead of elapsed time: on an overloaded machine, this thread is delayed as
        # much as the worker.
        while blocked_seconds < BLOCKED_TIMEOUT_SECONDS:
            with suppress(Empty):
                result = self._results.get(timeout=_POLL_SECONDS)
                loop.worker = None
                return result
            if not (frames := get_thread_stack(thread.ident)):
                break  # The watchdog has terminated the thread.
            previous_position, position = position, (id(frames[-1][0]), frames[-1][0].f_lasti)
            location = format_user_location(frames)
            del frames  # A frame keeps its variables alive, such as a cursor that holds a lock.
            previous_cpu_seconds, cpu_seconds = cpu_seconds, thread.cpu_seconds()
            is_idle = cpu_seconds - previous_cpu_seconds < _POLL_SECONDS / 20
            if is_idle and position == previous_position and not loop.is_waiting_for_user:
                blocked_seconds += _POLL_SECONDS
            else:
                blocked_seconds = 0
        loop.worker = None
        loop.termination.request_stop(
            "unsupported",
            f"A worker thread is blocked{location}. {THREAD_SCHEDULING_HINT}",
        )
        raise RunAborted

    def stop_thread(self) -> None:
        """Terminate the thread, aborting any call left waiting by a crash or the end of the run."""
        self._stopped = True
        self._commands.put(None)
        self._thread.join(None if self.idle else 1)


class WorkerPools:
    """One pool of workers per executor and process, so that thread-local data is not shared."""

    def __init__(self, create_worker: Callable[..., Worker]) -> None:
        self._create_worker = create_worker
        self.workers: list[Worker] = []
        self._pools: WeakKeyDictionary[object, dict[Owner | None, _Pool]] = WeakKeyDictionary()

    async def run_function(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        pools, owner = self._pools.setdefault(executor or self, {}), get_current_owner()
        if owner not in pools:
            pools[owner] = (asyncio.Semaphore(getattr(executor, "_max_workers", 2**31)), [])
        semaphore, workers = pools[owner]
        async with semaphore:
            worker = next((candidate for candidate in workers if candidate.idle), None)
            if worker is None:
                self._stop_unused_workers()
                worker = self._create_worker()
                workers.append(worker)
                self.workers.append(worker)
            return await worker.run_function(func, *args)

    def _stop_unused_workers(self) -> None:
        """Stop the workers of garbage-collected executors. Django creates one per request."""
        used_workers: set[Worker] = set()
        for pools_by_owner in self._pools.values():
            for _, workers in pools_by_owner.values():
                used_workers.update(workers)
        for worker in list(self.workers):
            if worker not in used_workers:
                self.workers.remove(worker)
                worker.stop_thread()


_Pool = tuple[asyncio.Semaphore, list[Worker]]


async def _await_after_delay(seconds: float, coroutine: Coroutine[Any, Any, Any]) -> Any:
    WAITING_TASK.set(None)
    await asyncio.sleep(seconds)
    return await coroutine
