"""Make waits for pipes, file locks and semaphores take virtual time in a child process.

These objects are real, so a blocking call would stop the only thread that the scheduler runs.
"""

from __future__ import annotations

import os
import select
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from retrylab.child.patching import apply_patches, route_calls
from retrylab.child.virtual.scheduler import scheduler
from retrylab.child.virtual.snapshots import inputs
from retrylab.core import cpython
from retrylab.core.patching.attributes import Function, Patch, get_original
from retrylab.core.patching.imports import patch_on_import

_FILE_LOCK_POLL_SECONDS = 0.05

local_pipes: set[int] = set()
"""The descriptors of the pipes whose writers are threads of this process."""


def _create_pipe(original: Function, *flags: int) -> Any:
    descriptors = original(*flags)
    if scheduler.is_current_thread_scheduled:
        local_pipes.update(descriptors)
    else:  # The writer is a subprocess, which runs in real time.
        local_pipes.difference_update(descriptors)
    return descriptors


def _read_descriptor(original: Function, descriptor: int, size: int, /) -> Any:
    is_virtual = descriptor in local_pipes and scheduler.is_current_thread_scheduled
    if is_virtual and size and os.get_blocking(descriptor):
        select.select([descriptor], [], [])
    return original(descriptor, size)


def _create_file_lock_patches(fcntl: ModuleType) -> Iterator[Patch]:
    def lock_file(original: Function, file: Any, operation: int, /, *args: Any) -> Any:
        """Apply the lock `operation` to `file`, polling in virtual time if it would block.

        Polling is required because the process that releases the lock sends no event.
        """
        if operation == fcntl.LOCK_UN or not scheduler.is_current_thread_scheduled:
            return original(file, operation, *args)
        while True:
            try:
                return original(file, operation | fcntl.LOCK_NB, *args)
            except BlockingIOError:
                if operation & fcntl.LOCK_NB:
                    raise
            scheduler.wait_until(bool, _FILE_LOCK_POLL_SECONDS)

    yield route_calls(fcntl, "flock", lock_file)
    yield route_calls(fcntl, "lockf", lock_file)


def _acquire_semaphore(
    original: Function, semaphore: Any, block: bool = True, timeout: float | None = None
) -> Any:
    if not block or not scheduler.is_current_thread_scheduled:
        return original(semaphore, block, timeout)
    if original(semaphore, False):
        return True
    scheduler.wait_until(lambda: not semaphore._is_zero(), timeout)
    return original(semaphore, False)


def _create_semaphore(original: Function, /, *args: Any, **kwargs: Any) -> None:
    inputs.take_last_snapshot()  # All forks of a later snapshot would share the semaphore's value.
    original(*args, **kwargs)


def _create_semaphore_patches(synchronize: ModuleType) -> Iterator[Patch]:
    native_class = synchronize._multiprocessing.SemLock
    yield route_calls(synchronize.SemLock, "__init__", _create_semaphore)
    yield route_calls(native_class, "acquire", _acquire_semaphore)
    yield route_calls(native_class, "__enter__", lambda _, semaphore: semaphore.acquire())


def install_kernel_object_waits() -> None:
    apply_patches(
        patch_on_import("fcntl", _create_file_lock_patches),
        patch_on_import("multiprocessing.synchronize", _create_semaphore_patches),
    )
    if os.name == "posix":  # Windows cannot select a pipe.
        read_descriptor = partial(_read_descriptor, get_original(os.read))
        apply_patches(
            # `multiprocessing.connection` already refers to `os.read`, so it is patched in place.
            partial(cpython.redirect_bound_method, os.read, read_descriptor),
            *(
                route_calls(os, name, _create_pipe)
                for name in ("pipe", "pipe2")
                if hasattr(os, name)
            ),
        )
