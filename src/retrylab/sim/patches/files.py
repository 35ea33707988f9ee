"""Track the file changes of the scenario and of the processes that are given as functions."""

from __future__ import annotations

import asyncio
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from retrylab.core.files.interception import FileInterceptor, iter_interceptions
from retrylab.core.files.steps import FileChange, FileTracker
from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.connections import get_connections
from retrylab.sim.loop import VirtualLoop, get_current_owner
from retrylab.sim.patches.primitives import intercept_calls
from retrylab.sim.patches.thread_state import current, real_thread_loops
from retrylab.sim.process import VirtualProcess

_interceptors: list[FileInterceptor] = []
"""The interceptor of the active search."""


class InProcessFiles:
    """The `FileLink` of the code that runs in the simulator's process."""

    def __init__(self, tracker: FileTracker) -> None:
        self._tracker = tracker
        self._interceptor = FileInterceptor(self, is_import_repeated=False)

    @contextmanager
    def track_files(self) -> Iterator[None]:
        """Intercept file changes during the block, and undo those of an interrupted run."""
        with ExitStack() as undo:
            _interceptors.append(self._interceptor)
            undo.callback(_interceptors.pop)
            for patch in _PATCHES:
                patch(undo)
            undo.callback(self._restore_files_or_warn)
            yield

    def restore_files(self) -> str:
        """Undo the last run's changes. Return a description of any failure, or ""."""
        try:
            self._interceptor.detach_open_files()
        finally:
            errors = self._tracker.restore_files()
        if not errors:
            return ""
        return f"The files that the run changed could not all be restored: {errors[0]}."

    def _restore_files_or_warn(self) -> None:
        if message := self.restore_files():
            warnings.warn(message, stacklevel=1)

    def begin_change(self, change: FileChange) -> list[Path]:
        loop = current.loop or real_thread_loops[threading.current_thread()]
        owner = get_current_owner()
        # A real thread has no owner. A thread may still have one after its run has ended.
        if isinstance(owner, VirtualProcess) and owner.loop is loop and not loop.cleaning_up:
            task = asyncio.current_task(loop)
            was_blocking = task in loop.blocking_tasks
            step = self._tracker.take_step(owner.instance, change)
            get_connections(loop).greenlet_bridge.run_coroutine(step)
            if task and not was_blocking:  # `time.sleep` on the loop remains an error.
                loop.blocking_tasks.pop(task, None)
        return self._tracker.back_up_files(change, loop.termination)

    def cancel_change(self, saved_paths: list[Path]) -> None:
        self._tracker.journal.discard_paths(saved_paths)

    def register_file_owner(self) -> object:
        owner = get_current_owner()
        if isinstance(owner, VirtualProcess):
            detach_files = partial(self._interceptor.detach_open_files, owner.instance)
            owner.instance.exit_callbacks.append(detach_files)
            return owner.instance
        return None


def _create_patch(target: object, name: str, handler: Function) -> Patch:
    def call_handler(loop: VirtualLoop, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return handler(_interceptors[-1], original, *args, **kwargs)

    return intercept_calls(target, name, call_handler)


_PATCHES = [_create_patch(*interception) for interception in iter_interceptions()]
