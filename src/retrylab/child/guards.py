"""Guards that halt the run before a child process performs an unsupported operation.

The parent cannot intercept these operations.
"""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, NoReturn

from retrylab.child.patching import apply_patches, replace_function, route_calls
from retrylab.core.execution.subprocess_guard import reject_process_start, reject_user_subprocess
from retrylab.core.execution.termination import Termination
from retrylab.core.patching.attributes import AddGuard, Function, Patch, set_attribute
from retrylab.core.patching.imports import patch_on_import
from retrylab.core.stores.driver_guards import create_driver_patches


def create_guard_factory(termination: Termination) -> AddGuard:
    """Return an `AddGuard` whose checks receive `termination`."""

    def add_guard(target: object, name: str, check: Function) -> Patch:
        def call_with_check(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            check(termination, *args, **kwargs)
            return original(*args, **kwargs)

        return route_calls(target, name, call_with_check)

    return add_guard


def _reject_debugger(termination: Termination, /, *args: object, **kwargs: object) -> NoReturn:
    termination.halt_run(
        "unsupported",
        "breakpoint() needs a terminal, and a process started from an import string has none. "
        "Use print(), whose text is in the run's output, or process.note().",
    )


def _create_uvloop_patches(uvloop: ModuleType) -> Iterator[Patch]:
    """Replace uvloop's loop with asyncio's, because its C sockets would reach the real network."""
    yield set_attribute(uvloop, "Loop", asyncio.SelectorEventLoop)
    yield replace_function(uvloop, "new_event_loop", asyncio.SelectorEventLoop)


def install_client_guards(termination: Termination) -> None:
    """Prevent clients written in C from accessing the real network.

    Unsupported drivers halt the run through `termination`. Event loops that do their I/O in C are
    replaced with `asyncio.SelectorEventLoop`.
    """
    apply_patches(
        *create_driver_patches(create_guard_factory(termination)),
        patch_on_import("uvloop", _create_uvloop_patches),
    )
    if sys.platform == "win32":  # The default loop connects and sends in C, like uvloop's.
        create_loop = staticmethod(lambda *args: asyncio.SelectorEventLoop())
        apply_patches(set_attribute(asyncio.ProactorEventLoop, "__new__", create_loop))


def install_process_guards(termination: Termination) -> None:
    """Halt the run through `termination` before the code starts a process or a debugger."""
    add_guard = create_guard_factory(termination)
    guards: list[tuple[object, str, Function]] = [
        (subprocess.Popen, "__init__", reject_user_subprocess),
        (os, "system", reject_user_subprocess),
        (os, "posix_spawn", reject_user_subprocess),
        (os, "posix_spawnp", reject_user_subprocess),
        (os, "fork", reject_process_start),
        (os, "forkpty", reject_process_start),
        (os, "execv", reject_process_start),
        (os, "execve", reject_process_start),
        (BaseProcess, "start", reject_process_start),
        (asyncio.BaseEventLoop, "subprocess_exec", reject_process_start),
        (asyncio.BaseEventLoop, "subprocess_shell", reject_process_start),
        (sys, "breakpointhook", _reject_debugger),
    ]
    apply_patches(*(add_guard(*guard) for guard in guards if hasattr(guard[0], guard[1])))
