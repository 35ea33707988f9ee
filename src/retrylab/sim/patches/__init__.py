"""The simulator's monkeypatches. The patches of client libraries are in `sim/clients/`."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from retrylab.core.patching import wall_clock
from retrylab.core.patching.attributes import Patch
from retrylab.core.stores.driver_guards import create_driver_patches
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches import (
    aiosqlite,
    asgiref,
    certificates,
    clock,
    connection_pools,
    console,
    entropy,
    optimizations,
    set_order,
    signals,
    sockets,
    sqlite,
    sse_starlette,
    subprocesses,
    threads,
)
from retrylab.sim.patches.primitives import add_termination_guard, intercept_calls
from retrylab.sim.patches.thread_state import current

_PATCHES = [
    *certificates.PATCHES,
    *clock.PATCHES,
    *console.PATCHES,
    *entropy.PATCHES,
    *set_order.PATCHES,
    *optimizations.PATCHES,
    *signals.PATCHES,
    *sockets.PATCHES,
    *subprocesses.PATCHES,
    *create_driver_patches(add_termination_guard),
    *sqlite.PATCHES,
    *aiosqlite.PATCHES,
    *connection_pools.PATCHES,
    *threads.PATCHES,
    *asgiref.PATCHES,
    *sse_starlette.PATCHES,
    # A module-level `asyncio.Lock` or `Semaphore` would stay bound to the first schedule's loop.
    intercept_calls(
        asyncio.mixins._LoopBoundMixin,
        "_get_loop",
        lambda loop, original, primitive: loop,
        real_threads=False,
    ),
]


@contextmanager
def install_patches(*extra_patches: Patch) -> Iterator[None]:
    """Apply all patches and `extra_patches` for the duration of the block, typically a search."""
    with ExitStack() as undo:
        for patch in (*_PATCHES, *extra_patches):
            patch(undo)
        yield


@contextmanager
def activate_loop(loop: VirtualLoop, seed: int) -> Iterator[None]:
    """Make `loop` this thread's running loop, and seed all randomness with `seed`.

    A loop that is already running, as in a notebook cell, is restored afterwards.
    """
    outer_loop = asyncio._get_running_loop()
    outer_task = asyncio.current_task(outer_loop) if outer_loop else None
    hooks = sys.get_asyncgen_hooks()

    def finalize_generator(generator: Any) -> None:
        if not loop.is_closed():
            loop.create_task(generator.aclose())

    entropy.seed_entropy(seed)
    wall_clock.reset_uuid_timestamps()
    try:
        if outer_loop and outer_task:
            asyncio._leave_task(outer_loop, outer_task)
        asyncio._set_running_loop(loop)
        sys.set_asyncgen_hooks(firstiter=None, finalizer=finalize_generator)
        current.loop = loop
        with threads.manage_worker_threads(loop):
            yield
    finally:
        current.loop = None
        sys.set_asyncgen_hooks(*hooks)
        asyncio._set_running_loop(outer_loop)
        if outer_loop and outer_task:
            asyncio._enter_task(outer_loop, outer_task)


@contextmanager
def redirect_log_handlers(output: Any) -> Iterator[None]:
    """Redirect console log handlers to `output` for the duration of the block.

    A handler keeps a reference to its stream, so redirecting `sys.stderr` does not affect it.
    """

    def iter_handlers(*streams: object) -> Iterator[Any]:
        for reference in list(logging._handlerList):  # type: ignore[attr-defined]
            handler = reference()
            if type(handler) is logging.StreamHandler and handler.stream in streams:
                yield handler

    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    original_streams = {handler: handler.stream for handler in iter_handlers(*consoles)}
    try:
        for handler in original_streams:
            handler.stream = output
        yield
    finally:
        for handler in iter_handlers(output):
            handler.stream = original_streams.get(handler, sys.stderr)


def get_unretrieved_error(task: asyncio.Future[Any]) -> BaseException | None:
    """Return the exception of `task` if no code has retrieved it, or None.

    asyncio reports such an exception only when the task is garbage-collected.
    """
    return task.exception() if task._log_traceback else None
