"""Attribution of a step to the user's code, when a library's task or thread executes it."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.execution.frames import (
    filter_user_frames,
    get_coroutine_stack,
    walk_stack_across_greenlets,
)
from retrylab.core.execution.remote_frames import PackedFrames, pack_frames
from retrylab.core.patching.attributes import Function

SUBMITTER_STACK: ContextVar[PackedFrames] = ContextVar("submitter_stack", default=())
"""The stack of the code that submitted the current work item of this thread."""

_task_creators: WeakKeyDictionary[asyncio.Task[Any], asyncio.Task[Any]] = WeakKeyDictionary()


def _get_current_task() -> asyncio.Task[Any] | None:
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def get_user_stack() -> PackedFrames:
    """Return the user's frames on the current stack, outermost first.

    If there are none, return those of the task's creator, or else `SUBMITTER_STACK`.
    """
    frames = filter_user_frames(walk_stack_across_greenlets())[::-1]
    task = None if frames else _get_current_task()
    while not frames and task and (task := _task_creators.get(task)):
        frames = filter_user_frames(get_coroutine_stack(task.get_coro()))
    return pack_frames(frames) or SUBMITTER_STACK.get()


def get_calling_task() -> asyncio.Task[Any] | None:
    """Return the task that a `cancel` fault must cancel, or None outside a task.

    In Python 3.11, `asyncio.wait_for` runs its argument in a task of its own, which is skipped.
    """
    task = _get_current_task()
    while task and (creator := _task_creators.get(task)):
        waiting_frames = get_coroutine_stack(creator.get_coro())[-1:]
        if [frame.f_code for frame, _ in waiting_frames] != [asyncio.wait_for.__code__]:
            break
        task = creator
    return task


def _create_task(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    task, creator = original(*args, **kwargs), _get_current_task()
    if creator:
        _task_creators[task] = creator
    return task


def track_task_creators() -> None:
    apply_patches(route_calls(asyncio.BaseEventLoop, "create_task", _create_task))
