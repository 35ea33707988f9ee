"""The simulated process ID of a child process, and patches for functions that accept an ID.

A real ID differs between runs, so a key that contains it would identify a different step in each
run. The simulated ID is the real one plus `_ID_OFFSET`, so that it has the digit count required to
be masked in step names.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any

from retrylab.child.patching import apply_patches, replace_function, route_calls
from retrylab.child.virtual.lock_step import link
from retrylab.child.virtual.snapshots import get_real_process_id, inputs
from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import

_ID_OFFSET = 1_000_000_000


@cache
def _get_process_id() -> int:
    """Return `_ID_OFFSET` plus the real ID of the process that first called this function.

    That process may later become a snapshot, whose forks inherit the cached ID. The ID is still
    unique to this identity, and a library that compares IDs does not detect the fork.
    """
    inputs.read_input("identity")
    process_id = _ID_OFFSET + get_real_process_id()
    link.notify_parent("record_process_id", process_id)
    return process_id


def is_process_running(process_id: int) -> bool:
    """Return whether the run has a live process whose simulated ID is `process_id`."""
    return process_id == os.getpid() or link.call_parent("is_process_running", process_id)


def _call_with_real_id(original: Function, process_id: int, /, *args: Any) -> Any:
    return original(process_id % _ID_OFFSET, *args)


def _create_psutil_patches(psutil: ModuleType) -> Iterator[Patch]:
    def initialize_process(original: Function, process: object, pid: int | None = None) -> None:
        process_id = os.getpid() if pid is None else pid
        if process_id < _ID_OFFSET:
            original(process, process_id)
        elif is_process_running(process_id):
            original(process, process_id - _ID_OFFSET)
        else:
            raise psutil.NoSuchProcess(process_id)

    yield route_calls(psutil.Process, "__init__", initialize_process)
    yield replace_function(psutil, "pid_exists", lambda pid: is_process_running(pid))


def install_process_ids() -> None:
    apply_patches(
        replace_function(os, "getpid", _get_process_id),
        patch_on_import("psutil", _create_psutil_patches),
    )
    for name in ("getpgid", "getsid", "sched_getaffinity"):
        if hasattr(os, name):
            apply_patches(route_calls(os, name, _call_with_real_id))
