"""Classification of user code and library code, and notebook locations for user code."""

from __future__ import annotations

import importlib.util
import linecache
import sys
import traceback
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from retrylab.core.execution.debug_info import ANSWER_MARKER
from retrylab.core.execution.frames import is_user_file
from retrylab.core.execution.user_modules import is_user_module
from retrylab.grading.submissions.notebook import Document

__all__ = [
    "describe_exception",
    "find_innermost_location",
    "is_library_path",
    "is_user_namespace",
    "register_cell_sources",
]


def register_cell_sources(document: Document) -> None:
    """Add the cells of `document` to `linecache`, so that tracebacks show their source."""
    for cell in document.cells:
        filename = document.get_traceback_filename(cell)
        lines = [line + "\n" for line in cell.source.split("\n")]
        linecache.cache[filename] = (len(cell.source), None, lines, filename)


def find_innermost_location(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return the location of the first of `frames` that is in an answer's code, or ""."""
    for frame, line in frames:
        name = frame.f_code.co_filename
        if ANSWER_MARKER in frame.f_globals and name in linecache.cache:
            return f"{name.strip('<>')}, line {line}"
    return ""


def describe_exception(error: BaseException) -> str:
    """Describe `error` in a verb phrase such as "raised KeyError: 'id'."."""
    if isinstance(error, SystemExit):
        return "called sys.exit(), which ends the program. Return or raise instead."
    text = traceback.format_exception_only(error)[-1].strip()
    return f"raised {text[:500].rstrip('.')}."


def is_user_namespace(module_globals: Mapping[str, Any]) -> bool:
    """Return whether `module_globals` belong to a user module rather than a library."""
    return ANSWER_MARKER in module_globals or is_user_module(module_globals)


def is_library_path(path: str) -> bool:
    """Return whether the dotted `path` is in the standard library or an installed package.

    Nothing is imported.
    """
    top_level_name = path.partition(".")[0]
    if top_level_name in sys.stdlib_module_names or top_level_name in sys.modules:
        return not is_user_namespace(getattr(sys.modules.get(top_level_name), "__dict__", {}))
    spec = importlib.util.find_spec(top_level_name)
    return bool(spec and spec.origin and not is_user_file(spec.origin))
