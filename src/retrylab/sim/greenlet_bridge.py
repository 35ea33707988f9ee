"""Let a blocking call, such as a sqlite3 statement, take steps and consume virtual time.

A worker thread can yield to the loop. A blocking call inside an `async def` cannot, because it is
on the loop's stack. So after the first such call, every task runs in a greenlet, which can be
suspended. The task's process is paused during the call, as a real process would be blocked, while
the other processes continue.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar, cast

from greenlet import getcurrent, greenlet

from retrylab.core.execution.termination import RunAborted
from retrylab.sim.loop import (
    IN_THREAD_TASK,
    OWNER,
    REAL_THREAD_MESSAGE,
    WAITING_TASK,
    Owner,
    ScheduledCall,
    VirtualLoop,
    get_current_owner,
)
from retrylab.sim.threads import Worker

T = TypeVar("T")

_YIELD_TO_HUB = object()
"""The value that a task greenlet passes to the hub, which is the greenlet that runs the loop."""


class GreenletBridge:
    """Runs coroutines on behalf of synchronous code, and suspends the caller while they wait."""

    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop
        self._hub: greenlet | None = None
        self._deferred_calls: dict[Owner | None, list[ScheduledCall]] = {}
        self._suspended_calls: list[_ResumeCallback] = []
        self._task_greenlets: dict[object, greenlet] = {}
        """Each task keeps one greenlet, because async SQLAlchemy switches back to the greenlet in
        which it started.
        """
        self._idle_greenlets: list[greenlet] = []
        """The greenlets that wait for a callback. Reusing one is faster than starting one."""
        self._active_greenlet: greenlet | None = None
        self._run_in_worker = loop.run_in_worker
        loop.run_in_worker = self._run_as_thread_task

    def enable_greenlets(self) -> None:
        """Run all subsequent callbacks in greenlets. This is slower, so it is enabled on demand."""
        loop = self._loop
        if "_run_callback" not in vars(loop):
            loop._run_callback = self._dispatch_callback  # type: ignore[method-assign]
            loop.start_internal_task(self._abort_calls_on_cleanup(), loop.unowned_context.copy())

    def stop_idle_greenlets(self) -> None:
        """Terminate the idle greenlets, which the garbage collector cannot free."""
        while self._idle_greenlets:
            self._take_idle_greenlet().throw()

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the caller's stack. Other code runs only if `coroutine` suspends."""
        worker = self._get_current_worker()
        waiting_task_token = WAITING_TASK.set(WAITING_TASK.get(None))
        task = None if worker else asyncio.current_task(self._loop)
        if task:
            self._loop.blocking_tasks[task] = self.run_coroutine
        try:
            if worker and worker.pending_sleep_seconds:
                worker.wait_for_awaitable(lambda: asyncio.sleep(0))
            while True:
                outer_loop = asyncio._get_running_loop()
                asyncio._set_running_loop(self._loop)
                # The coroutine's timers must fire while its process is frozen.
                token = IN_THREAD_TASK.set(True)
                try:
                    future = coroutine.send(None)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                finally:
                    IN_THREAD_TASK.reset(token)
                    asyncio._set_running_loop(outer_loop)
                if future is not None:
                    future._asyncio_future_blocking = False
                    self._wait_for_future(future)
        finally:
            coroutine.close()
            WAITING_TASK.reset(waiting_task_token)

    def wait_until(
        self,
        predicate: Callable[[], object],
        timeout: float | None,
        poll_sleep: Callable[[float, float], Awaitable[object]],
    ) -> bool:
        """Block in virtual time until `predicate()` is true, and return False on timeout.

        `predicate` is evaluated after each `await poll_sleep(elapsed, remaining)`.
        `timeout`, `elapsed` and `remaining` are in seconds. A `timeout` of None means no limit.
        """
        loop = self._loop

        async def wait_for_predicate() -> None:
            start = loop.time()
            deadline = math.inf if timeout is None else start + timeout
            while not predicate() and loop.time() < deadline:
                await poll_sleep(loop.time() - start, deadline - loop.time())

        self.run_coroutine(wait_for_predicate())
        return bool(predicate())

    async def _run_as_thread_task(self, *call: Any) -> Any:
        token = IN_THREAD_TASK.set(True)
        try:
            return await self._run_in_worker(*call)
        finally:
            # The garbage collector may finalize this coroutine in another context.
            with suppress(ValueError):
                IN_THREAD_TASK.reset(token)

    def _get_current_worker(self) -> Worker | None:
        worker = self._loop.worker
        is_current = isinstance(worker, Worker) and worker.thread.ident == threading.get_ident()
        return cast(Worker, worker) if is_current else None

    def _wait_for_future(self, future: asyncio.Future[Any]) -> None:
        loop = self._loop
        if worker := self._get_current_worker():
            worker.wait_for_awaitable(lambda: future)
            return
        if threading.get_ident() != loop._thread_id:
            loop.termination.halt_run("unsupported", REAL_THREAD_MESSAGE)
        if loop.cleaning_up:
            raise RunAborted
        self.enable_greenlets()
        resume = _ResumeCallback(getcurrent(), self._active_greenlet)
        task = asyncio.current_task(loop)
        hub = None if self._hub is getcurrent() else self._hub
        owner = None if IN_THREAD_TASK.get() else get_current_owner()
        future.add_done_callback(resume, context=copy_context())
        self._suspended_calls.append(resume)
        if owner:
            self._deferred_calls[owner] = []
        if task:
            asyncio._leave_task(loop, task)
        try:
            # The first call to block has no task greenlet, so it runs a nested loop instead.
            if hub is not None:
                hub.switch(_YIELD_TO_HUB)
            elif not loop.run_nested(lambda: resume.is_ready):
                raise RunAborted
        finally:
            if task:
                asyncio._enter_task(loop, task)
            self._suspended_calls.remove(resume)
            loop.ready.extendleft(reversed(self._deferred_calls.pop(owner, [])))

    def _dispatch_callback(self, call: ScheduledCall) -> None:
        """Defer `call`, run it in a greenlet, or resume the blocking call that it marks."""
        _, callback, _, context = call
        self._hub, owner = getcurrent(), context.get(OWNER)
        if not isinstance(callback, _ResumeCallback):
            if owner in self._deferred_calls and not context.get(IN_THREAD_TASK):
                self._deferred_calls[owner].append(call)
            else:
                task = getattr(callback, "__self__", None)
                task_greenlet = (
                    self._task_greenlets.get(task) if isinstance(task, asyncio.Task) else None
                )
                task_greenlet = task_greenlet or self._take_idle_greenlet()
                self._switch_to_greenlet(task_greenlet, task_greenlet.switch, call)
        elif owner and owner.paused:
            owner.deferred_calls.append(call)
        elif callback.suspended_greenlet is self._hub:
            self._loop.switch_owner(owner)
            callback.is_ready = True
        elif self._loop.cleaning_up:
            with suppress(RunAborted):
                self._switch_to_greenlet(
                    callback.task_greenlet, callback.suspended_greenlet.throw, RunAborted
                )
        else:
            self._loop.switch_owner(owner)
            self._switch_to_greenlet(
                callback.task_greenlet, callback.suspended_greenlet.switch, None
            )

    def _take_idle_greenlet(self) -> greenlet:
        """Return a greenlet that waits for a callback, and will yield to the current greenlet."""
        if not self._idle_greenlets:
            greenlet(self._serve_callbacks).switch()
        idle_greenlet = self._idle_greenlets.pop()
        idle_greenlet.parent = getcurrent()
        return idle_greenlet

    def _serve_callbacks(self) -> None:
        while True:
            self._idle_greenlets.append(getcurrent())
            self._run_task_callbacks(getcurrent().parent.switch(_YIELD_TO_HUB))

    def _run_task_callbacks(self, call: ScheduledCall) -> None:
        """Run `call` and, if it belongs to a task, the task's later callbacks in this greenlet."""
        loop, task = self._loop, getattr(call[1], "__self__", None)
        VirtualLoop._run_callback(loop, call)
        if isinstance(task, asyncio.Task) and task not in self._task_greenlets:
            self._task_greenlets[task] = getcurrent()
            try:
                while not task.done():
                    VirtualLoop._run_callback(loop, getcurrent().parent.switch(_YIELD_TO_HUB))
            finally:
                del self._task_greenlets[task]

    def _switch_to_greenlet(
        self, task_greenlet: greenlet, switch: Callable[[Any], Any], value: object
    ) -> None:
        """Call `switch(value)`, and return when `task_greenlet` yields to the hub.

        A task that predates `enable_greenlets` started on the hub, so SQLAlchemy may send values
        and exceptions for that task to the hub. They are forwarded to `task_greenlet`.
        """
        self._active_greenlet = task_greenlet
        while value is not _YIELD_TO_HUB:
            try:
                switch, value = task_greenlet.switch, switch(value)
            except BaseException as error:
                if task_greenlet.dead:
                    raise
                switch, value = task_greenlet.throw, error

    async def _abort_calls_on_cleanup(self) -> None:
        """Abort suspended blocking calls at cleanup, because their tasks cannot be cancelled."""
        loop = self._loop
        with suppress(asyncio.CancelledError):
            await loop.create_future()
        for resume in self._suspended_calls:
            loop.call_soon(resume, context=loop.unowned_context)


class _ResumeCallback:
    """A marker callback that makes `GreenletBridge` resume a suspended blocking call."""

    def __init__(self, suspended_greenlet: greenlet, task_greenlet: greenlet) -> None:
        self.suspended_greenlet = suspended_greenlet
        self.task_greenlet = task_greenlet
        self.is_ready = False

    def __call__(self, future: object) -> None:
        raise AssertionError("_ResumeCallback must be dispatched by GreenletBridge, not called.")
