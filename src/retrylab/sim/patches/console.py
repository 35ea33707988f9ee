"""Exempt the prompts of the debugger and of `input` from a run's output capture."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import ModuleType
from typing import Any, TextIO

from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls
from retrylab.sim.patches.thread_state import suspend_patches

_console_streams: list[tuple[TextIO, TextIO]] = []
"""The stdout and stderr from before the search."""


def _save_console_streams(undo: ExitStack) -> None:
    _console_streams.append((sys.stdout, sys.stderr))
    undo.callback(_console_streams.pop)


@contextmanager
def _attach_console(loop: VirtualLoop) -> Iterator[TextIO]:
    """Suspend the patches and output capture during the block, and yield the console's stdout."""
    stdout, stderr = _console_streams[-1]
    with suspend_patches(), redirect_stdout(stdout), redirect_stderr(stderr):
        loop.is_waiting_for_user = True
        try:
            yield stdout
        finally:
            loop.is_waiting_for_user = False


def _run_debugger_prompt(
    loop: VirtualLoop, original: Function, debugger: Any, /, *args: Any, **kwargs: Any
) -> None:
    try:
        with _attach_console(loop) as stdout:
            debugger.stdout = stdout
            original(debugger, *args, **kwargs)
    except SystemExit:  # Since Python 3.14, `quit` calls `sys.exit`.
        debugger.set_quit()
    if debugger.quitting:
        loop.termination.request_stop(
            "unsupported", "The debugger was quit, or its stdin is closed."
        )


def _read_input(loop: VirtualLoop, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with _attach_console(loop):
        return original(*args, **kwargs)


def _intercept_input(undo: ExitStack) -> None:
    """Patch the current `input`, which a Jupyter kernel replaces for each cell."""
    intercept_calls(builtins, "input", _read_input, real_threads=False)(undo)


def _create_pdb_patches(pdb: ModuleType) -> Iterator[Patch]:
    yield intercept_calls(pdb.Pdb, "interaction", _run_debugger_prompt, real_threads=False)


PATCHES = [_save_console_streams, _intercept_input, patch_on_import("pdb", _create_pdb_patches)]
