"""A real-time asyncio event loop whose clock can be paused while a subprocess starts."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager
from contextvars import Context
from typing import Any, TypeVar, cast

from retrylab.core.execution.frames import get_thread_stack
from retrylab.core.execution.remote_frames import REMOTE_STACK
from retrylab.core.execution.termination import RunAborted, Termination

T = TypeVar("T")

if sys.platform == "win32":
    _Base = asyncio.ProactorEventLoop
else:
    _Base = asyncio.SelectorEventLoop


class RealLoop(_Base):
    virtual = False

    def __init__(self, register_process: Callable[[int], None]) -> None:
        self._clock_origin = time.perf_counter()
        self._latest_time = 0.0
        self._register_process = register_process
        self._subprocesses: list[asyncio.SubprocessTransport] = []
        super().__init__()
        self.is_clock_paused = False
        self.termination = Termination(lambda: REMOTE_STACK.get() or get_thread_stack())
        # The pipes of `retrylab.sim` use these attributes of its loop.
        self.unowned_context = Context()
        self.extensions: dict[type, object] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def time(self) -> float:
        # The time must strictly increase, or consecutively scheduled timers could fire out of
        # order.
        self._latest_time = max(self._latest_time + 1e-9, time.perf_counter() - self._clock_origin)
        return self._latest_time

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Pause the loop's clock, so that interpreter start-up time is excluded from timeouts."""
        paused_at = self.time()
        self.is_clock_paused = True
        try:
            yield
        finally:
            self._clock_origin = time.perf_counter() - paused_at
            self.is_clock_paused = False

    def schedule_at(self, when: float, callback: Callable[..., object], *args: Any) -> None:
        def run_callback() -> None:
            # asyncio may run a timer one clock tick early.
            self._latest_time = max(self._latest_time, when)
            callback(*args)

        self.call_at(when, run_callback, context=self.unowned_context.copy())

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in a task, and keep a reference so that the task is not
        garbage-collected.
        """
        task = self.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` for a synchronous caller on this loop's thread, and return its result."""
        with closing(coroutine):
            while True:
                try:
                    future = coroutine.send(None)
                except StopIteration as stop:
                    return cast(T, stop.value)
                if future is not None:
                    self._run_nested_until_done(future)

    def _run_nested_until_done(self, future: asyncio.Future[Any]) -> None:
        """Run other callbacks until `future` is done. asyncio has no public API for this."""
        loop: Any = self
        task, ready_count = asyncio.current_task(self), len(loop._ready)
        if task:
            asyncio._leave_task(self, task)
        try:
            while not future.done():
                if self.termination.reason:
                    raise RunAborted
                loop._run_once()
        finally:
            if task:
                asyncio._enter_task(self, task)
            for _ in range(ready_count):  # The outer iteration has already counted its callbacks.
                self.call_soon(lambda: None)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.termination.reason and not isinstance(context.get("exception"), RunAborted):
            super().call_exception_handler(context)

    # Subprocesses that the scenario starts, such as Node, are killed when the run ends.

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        return self._register_subprocess(await super().subprocess_exec(*args, **options))

    async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
        return self._register_subprocess(await super().subprocess_shell(*args, **options))

    def _register_subprocess(self, transport_and_protocol: Any) -> Any:
        self._subprocesses.append(transport_and_protocol[0])
        self._register_process(transport_and_protocol[0].get_pid())
        return transport_and_protocol

    async def close_subprocesses(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the subprocesses to exit, then close their transports.

        asyncio cannot observe an exit after the loop has closed.
        """
        deadline = self.time() + timeout
        for transport in self._subprocesses:
            while transport.get_returncode() is None and self.time() < deadline:
                await asyncio.sleep(0.01)
        for transport in self._subprocesses:
            transport.close()
