"""Run aiosqlite's queued calls in sequential tasks instead of on its background thread."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context
from types import ModuleType
from typing import Any

from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.core.stores.sqlite.thread_check import set_thread_alias
from retrylab.sim.loop import IN_THREAD_TASK, WAITING_TASK, VirtualLoop
from retrylab.sim.patches.primitives import add_guard, intercept_calls
from retrylab.sim.patches.thread_state import current
from retrylab.sim.sql.scratch import reject_stale_connection

_QueuedCall = tuple["asyncio.Future[Any] | None", Callable[[], Any]]


class _TaskQueue:
    """A replacement for aiosqlite's call queue that runs each call in a task, in order."""

    def __init__(self, loop: VirtualLoop) -> None:
        self.loop = loop
        self._last_task: asyncio.Task[None] | None = None

    def put_nowait(self, queued_call: _QueuedCall) -> None:
        if current.loop is not self.loop:  # The garbage collector may close a connection later.
            return
        waiting_task = WAITING_TASK.get(asyncio.current_task(self.loop))
        context = copy_context()
        context.run(WAITING_TASK.set, waiting_task)
        # The queue's ID replaces that of the connection's thread.
        context.run(set_thread_alias, threading.get_ident(), id(self))
        coroutine = self._run_queued_call(self._last_task, *queued_call)
        self._last_task = self.loop.create_task(coroutine, context=context)

    @staticmethod
    async def _run_queued_call(
        previous_task: asyncio.Task[None] | None, future: asyncio.Future[Any] | None, call: Function
    ) -> None:
        IN_THREAD_TASK.set(True)
        if previous_task and not previous_task.done():
            await asyncio.wait([previous_task])
        try:
            result = call()
        except Exception as error:
            if future and not future.done():
                future.set_exception(error)
        else:
            if future and not future.done():
                future.set_result(result)


def _connect_with_task_queue(loop: VirtualLoop, _: Function, connection: Any) -> Any:
    connection._tx = _TaskQueue(loop)
    return connection._connect().__await__()


def _reject_stale_connection(
    loop: VirtualLoop, connection: Any, /, *args: Any, **kwargs: Any
) -> None:
    if getattr(connection._tx, "loop", None) is not loop:
        reject_stale_connection(loop)


def _create_patches(aiosqlite: ModuleType) -> Iterator[Patch]:
    yield intercept_calls(aiosqlite.Connection, "__await__", _connect_with_task_queue)
    yield add_guard(aiosqlite.Connection, "_execute", _reject_stale_connection)


PATCHES = [patch_on_import("aiosqlite", _create_patches)]
