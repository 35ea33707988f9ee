"""Route thread work to simulated worker threads, and track any real thread that is started."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial
from types import ModuleType
from typing import Any

from retrylab.core.cpython import raise_in_thread
from retrylab.core.execution.termination import RunAborted
from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.core.stores.sqlite.thread_check import set_thread_alias
from retrylab.sim.loop import REAL_THREAD_MESSAGE, THREAD_LOOP_TASKS, VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls
from retrylab.sim.patches.thread_state import current, real_thread_loops
from retrylab.sim.threads import Worker, WorkerPools


async def _run_sync_in_worker(
    loop: VirtualLoop,
    original: Function,
    backend: type,
    func: Any,
    args: Any,
    abandon_on_cancel: bool = False,
    limiter: Any = None,
) -> Any:
    from anyio import CancelScope, lowlevel

    await lowlevel.checkpoint_if_cancelled()
    with CancelScope(shield=not abandon_on_cancel):
        return await loop.run_in_executor(None, func, *args)


async def _call_on_loop(func: Any, args: Any) -> Any:
    return func(*args)


def _intercept_on_worker(target: type, name: str, handler: Function) -> Patch:
    """Return a patch that routes calls on worker threads to `handler(worker, *args)`."""

    def dispatch_call(loop: VirtualLoop, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if current.worker:
            return handler(current.worker, *args, **kwargs)
        return original(*args, **kwargs)

    return intercept_calls(target, name, dispatch_call, real_threads=False)


def _start_thread(loop: VirtualLoop, original: Function, thread: threading.Thread) -> None:
    def record_thread_if_alive() -> None:
        if thread.is_alive():
            loop.unjoined_threads.add(thread)

    if not thread.name.startswith("retrylab "):
        # Drop the frames of the patch's wrapper and of this function.
        loop.real_threads[thread] = loop.get_stack()[:-2]
        real_thread_loops[thread] = loop
        loop.call_soon(record_thread_if_alive, context=loop.unowned_context)
    Context().run(original, thread)


def _submit_work(
    loop: VirtualLoop, original: Function, executor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Submit to `executor`, or halt the run if the executor has a thread that predates the run.

    Such a thread is neither tracked nor guarded.
    """
    if any(real_thread_loops.get(thread) is not loop for thread in executor._threads):
        loop.termination.halt_run("unsupported", REAL_THREAD_MESSAGE)
    return original(executor, *args, **kwargs)


def _wrap_future(running_loop: VirtualLoop, original: Function, future: Any, **options: Any) -> Any:
    if not asyncio.isfuture(future):
        running_loop.termination.halt_run("unsupported", REAL_THREAD_MESSAGE)
    return original(future, **options)


def _run_main_coroutine(loop: VirtualLoop, original: Function, main: Any, **options: Any) -> Any:
    """Implement `asyncio.run` for a worker thread, as a separate set of tasks on `loop`.

    The tasks that are still pending when `main` ends are cancelled and awaited.
    """
    worker = current.worker
    if not worker:
        return original(main, **options)
    tasks: list[asyncio.Task[Any]] = []
    context, worker_thread_id = copy_context(), threading.get_ident()
    context.run(THREAD_LOOP_TASKS.set, tasks)

    def start_main_task() -> Any:
        # The coroutine runs on the loop thread, but may use the worker's SQLite connections.
        context.run(set_thread_alias, threading.get_ident(), worker_thread_id)
        return context.run(loop.create_task, main)

    def cancel_pending_tasks() -> asyncio.Future[Any]:
        cancelled_tasks = [task for task in tasks if task.cancel()]
        return asyncio.gather(*cancelled_tasks, return_exceptions=True)

    try:
        return worker.wait_for_awaitable(start_main_task)
    finally:
        if not all(task.done() for task in tasks):
            worker.wait_for_awaitable(cancel_pending_tasks)


def _call_soon_threadsafe(
    loop: VirtualLoop, original: Function, /, *args: Any, context: Context | None = None
) -> Any:
    """Schedule a callback. If the caller is a task of a thread's loop, use its process's loop.

    One object represents both loops, and a task needs a thread-safe call only for another loop.
    """
    is_thread_loop_task = THREAD_LOOP_TASKS.get() is not None and not current.worker
    if context is None and is_thread_loop_task:
        context = copy_context()
        context.run(THREAD_LOOP_TASKS.set, None)
    return original(*args, context=context)


def _submit_coroutine(running_loop: VirtualLoop, original: Function, coro: Any, loop: Any) -> Any:
    """Implement `asyncio.run_coroutine_threadsafe` on a worker thread."""
    return current.worker.submit_coroutine(coro) if current.worker else original(coro, loop)


def _reject_second_loop(worker: Worker, *args: Any, **kwargs: Any) -> None:
    worker.loop.termination.halt_run(
        "unsupported", "A second event loop cannot run in virtual time. Use asyncio.run here."
    )


def _create_anyio_patches(module: ModuleType) -> Iterator[Patch]:
    backend = module.AsyncIOBackend
    # Virtual time does not wait for a real thread, so a `def` endpoint would time out.
    yield intercept_calls(
        backend, "run_sync_in_worker_thread", _run_sync_in_worker, real_threads=False
    )
    # The originals would deadlock: they block the worker thread while the loop waits for it.
    yield _intercept_on_worker(
        backend,
        "run_async_from_thread",
        lambda worker, cls, func, args, token: worker.wait_for_awaitable(lambda: func(*args)),
    )
    yield _intercept_on_worker(
        backend,
        "run_sync_from_thread",
        lambda worker, cls, func, args, token: worker.wait_for_awaitable(
            lambda: _call_on_loop(func, args)
        ),
    )
    yield _intercept_on_worker(backend, "check_cancelled", lambda worker, cls: None)


PATCHES = [
    patch_on_import("anyio._backends._asyncio", _create_anyio_patches),
    intercept_calls(threading.Thread, "start", _start_thread, real_threads=False),
    intercept_calls(ThreadPoolExecutor, "submit", _submit_work, real_threads=False, in_place=True),
    intercept_calls(asyncio, "wrap_future", _wrap_future, real_threads=False),
    _intercept_on_worker(asyncio.BaseEventLoop, "call_at", _reject_second_loop),
    intercept_calls(asyncio.runners, "run", _run_main_coroutine, real_threads=False),
    intercept_calls(asyncio, "run_coroutine_threadsafe", _submit_coroutine, real_threads=False),
    intercept_calls(VirtualLoop, "call_soon_threadsafe", _call_soon_threadsafe, real_threads=False),
]


@contextmanager
def manage_worker_threads(loop: VirtualLoop) -> Iterator[None]:
    """Provide `loop` with worker threads during the block, and stop them all afterwards."""
    entropy = current.entropy

    @contextmanager
    def enter_worker_context(worker: Worker) -> Iterator[None]:
        from anyio._backends._asyncio import AsyncIOBackend
        from anyio._core._eventloop import claim_worker_thread

        current.loop, current.entropy, current.worker = loop, entropy, worker
        with claim_worker_thread(AsyncIOBackend, loop):
            yield

    pools = WorkerPools(partial(Worker, loop, enter_worker_context))
    loop.run_in_worker = pools.run_function
    try:
        yield
    finally:
        if loop.worker:  # An interrupt arrived while this worker was running.
            raise_in_thread(loop.worker.thread.ident, RunAborted)
        for worker in pools.workers:
            worker.stop_thread()
