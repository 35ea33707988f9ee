"""Preserve asyncio's state across the fork of a snapshot.

In a fork, asyncio clears its running loop and, since Python 3.14, its tasks.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.patching.attributes import Function

_event_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def _initialize_event_loop(original: Function, loop: asyncio.AbstractEventLoop) -> None:
    original(loop)
    _event_loops.add(loop)


def track_event_loops() -> None:
    apply_patches(route_calls(asyncio.BaseEventLoop, "__init__", _initialize_event_loop))


@contextmanager
def preserve_asyncio_state() -> Iterator[None]:
    """Restore the running loop, the current task and all pending tasks after the block forks."""
    running_loop = asyncio._get_running_loop()
    current_task = asyncio.current_task(running_loop) if running_loop else None
    tasks = [task for loop in _event_loops for task in asyncio.all_tasks(loop)]
    for task in tasks:
        # A fork empties the linked list of tasks, but would leave each task marked as a member.
        asyncio._unregister_task(task)
    yield
    for task in tasks:
        asyncio._register_task(task)
    asyncio._set_running_loop(running_loop)
    if running_loop and current_task and not asyncio.current_task(running_loop):
        asyncio._enter_task(running_loop, current_task)
