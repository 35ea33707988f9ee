"""Make asgiref's sync-async adapters, which Django and Flask use, run on worker threads."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import add_guard, intercept_calls
from retrylab.sim.patches.thread_state import current


def _run_until_future(_: VirtualLoop, original: Function, executor: Any, done: Future[Any]) -> None:
    """Block the worker until `done` resolves, running the sync jobs that async code submits."""
    worker = current.worker
    if not worker:
        return original(executor, done)  # type: ignore[no-any-return]
    jobs: asyncio.Queue[Callable[[], None] | None] = asyncio.Queue()

    def stop_executor(_: object) -> None:
        executor.jobs = None
        jobs.put_nowait(None)

    executor.jobs = jobs
    done.add_done_callback(stop_executor)
    while job := worker.wait_for_awaitable(jobs.get):
        job()


def _run_in_executor(
    loop: VirtualLoop, original: Function, _: VirtualLoop, executor: Any, func: Function, *args: Any
) -> Any:
    """Submit `func` to the worker that waits in `executor.run_until_future`, if there is one."""
    while hasattr(executor, "run_until_future") and not executor.jobs:
        executor = getattr(executor, "_old_executor", None)
    if not hasattr(executor, "run_until_future"):
        return original(loop, executor, func, *args)
    outcome = loop.create_future()

    def run_job() -> None:
        try:
            result = func(*args)
        except (Exception, asyncio.CancelledError) as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    executor.jobs.put_nowait(run_job)
    return asyncio.shield(outcome)


def _create_patches(sync: ModuleType) -> Iterator[Patch]:
    def select_virtual_loop(loop: VirtualLoop, *args: Any, **kwargs: Any) -> None:
        """Make `AsyncToSync` use `loop`. Under WSGI, it would start a loop on a new thread."""
        if current.worker:
            vars(sync.SyncToAsync.threadlocal).update(
                main_event_loop=loop, main_event_loop_pid=os.getpid()
            )

    async def exit_context(
        loop: VirtualLoop, original: Function, context: Any, *error: Any
    ) -> None:
        """Wait for the executor of `context` in virtual time. asgiref would start a real thread."""
        owns_executor = context.token and not getattr(context, "_executor", None)
        executor = owns_executor and sync.SyncToAsync.context_to_thread_executor.pop(context, None)
        await original(context, *error)
        if executor and not loop.cleaning_up:
            await loop.run_in_executor(executor, int)

    yield add_guard(sync.AsyncToSync, "__call__", select_virtual_loop)
    yield intercept_calls(sync.ThreadSensitiveContext, "__aexit__", exit_context)
    yield intercept_calls(sync.CurrentThreadExecutor, "run_until_future", _run_until_future)
    yield intercept_calls(VirtualLoop, "run_in_executor", _run_in_executor)


PATCHES = [patch_on_import("asgiref.sync", _create_patches)]
