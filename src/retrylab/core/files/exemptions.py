"""The file changes that are neither steps nor undone: logs, bytecode, caches and retrylab's own."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal

from retrylab.core.execution.frames import is_user_file, walk_stack_across_greenlets

Caller = Literal["user", "library", "exempt"]

_EXEMPT_MODULES = re.compile(
    r"(logging|loguru|structlog|coverage|_pytest|pdb"
    # A finalizer may remove a temporary directory that predates the run.
    r"|weakref"
    r"|retrylab\.(agents|course|tools|core\.clients|sim\.(postgres|sql\w*)))(\.|$)"
)
_OUTERMOST_MODULES = ("retrylab.sim.loop", "retrylab.sim.gc_control")
"""The frames outside these modules belong to the caller of the run."""
_CACHE_DIRECTORY = re.compile(r"\.cache|Caches|__pycache__|.+[-_.]cache")
_SYSTEM_DIRECTORIES = ("/dev", "/proc", "/sys")


def classify_caller(is_import_repeated: bool) -> Caller:
    """Classify the code that is changing a file as "user", "library" or "exempt", by its stack.

    `is_import_repeated` is whether every start of this process imports the user's modules again.
    """
    caller: Caller = "user"
    is_outside_user_frame = False
    for frame, _ in walk_stack_across_greenlets():
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if module in _OUTERMOST_MODULES:
            break
        if "importlib._bootstrap" in code.co_filename:
            return "exempt"
        if is_outside_user_frame:
            continue
        if is_user_file(code.co_filename):
            if is_import_repeated:
                break
            is_outside_user_frame = True
        elif _EXEMPT_MODULES.match(module) or code.co_name == "_get_default_tempdir":
            return "exempt"
        elif "-packages" in code.co_filename and not module.startswith("retrylab."):
            caller = "library"
    return caller


def is_exempt_path(path: Path, caller: Caller) -> bool:
    """Return whether `path` is a system file or, if `caller` is a library, its cache."""
    if any(map(path.is_relative_to, _SYSTEM_DIRECTORIES)):
        return not path.is_relative_to("/dev/shm")
    if caller != "library":
        return False
    if not is_user_file(str(path)):
        return True
    working_directory = Path.cwd()
    if path.is_relative_to(working_directory):
        path = path.relative_to(working_directory)
    return any(map(_CACHE_DIRECTORY.fullmatch, path.parts[:-1]))
