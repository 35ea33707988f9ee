"""Distinguishes user code from library code, and reads the stacks of threads and coroutines."""

from __future__ import annotations

import gc
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePath
from types import FrameType

Frames = list[tuple[FrameType, int]]
"""Pairs of a frame and its line number, outermost first."""

PACKAGE_DIRECTORY = str(Path(__file__).parents[2]) + os.sep
_LIBRARY_DIRECTORIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    PACKAGE_DIRECTORY,
)


_user_prefixes: list[str] = []


@cache
def is_user_file(filename: str) -> bool:
    """Return whether `filename` is user code, not part of Python, a library or retrylab."""
    if filename.startswith(tuple(_user_prefixes)):
        return True
    if filename.startswith((*_LIBRARY_DIRECTORIES, "<frozen")) or re.search(
        "(site|dist)-packages", filename
    ):
        return False
    # `pip install --target` can install libraries in any directory on sys.path.
    for entry in sys.path:
        if entry and filename.startswith(entry + os.sep):
            top_level_name = filename.removeprefix(entry + os.sep).partition(os.sep)[0]
            if top_level_name in _list_installed_names(Path(entry)):
                return False
    return True


@cache
def _list_installed_names(directory: Path) -> set[str]:
    return {
        name for record in directory.glob("*.dist-info") for name in list_distribution_names(record)
    }


def list_distribution_names(dist_info: Path) -> set[str]:
    """Return the top-level file and directory names of the distribution at `dist_info`."""
    record = dist_info / "RECORD"
    text = record.read_text("utf-8", "replace") if record.is_file() else ""
    return set(re.findall(r"(?m)^[^/,\n]+", text))


def register_user_paths(*prefixes: str) -> None:
    """Treat files whose paths start with one of `prefixes` as user code, even if installed."""
    _user_prefixes.extend(prefixes)
    is_user_file.cache_clear()


def clear_user_paths() -> None:
    if _user_prefixes:
        _user_prefixes.clear()
        is_user_file.cache_clear()


def get_display_filename(filename: str) -> str:
    """Return a short name for `filename` that is identical on every machine and in every kernel."""
    if re.search(r"ipykernel_\d+|<ipython-input", filename):
        return "a cell"
    return filename.strip("<>") if filename.startswith("<") else PurePath(filename).name


def filter_user_frames(frames: Iterable[tuple[FrameType, int]]) -> Frames:
    """Return the `frames` of user code. One with no line number gets its function's first line.

    Compiler-generated code, such as the re-raise at the end of a `with` block, has no line number.
    """
    return [
        (frame, line or frame.f_code.co_firstlineno)
        for frame, line in frames
        if is_user_file(_get_source_file(frame))
    ]


def _get_source_file(frame: FrameType) -> str:
    """Return the source file to which the code of `frame` is attributed.

    Code that a library compiles from a string, as SQLAlchemy does, belongs to that library's file.
    """
    name, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "__main__")
    if name.startswith(("<string>", "<sqlalchemy")) and module != "__main__":
        return getattr(sys.modules.get(module), "__file__", None) or name
    return name


def is_importing_library(frames: Frames | None = None) -> bool:
    """Return whether `frames` show an import in progress with no user frame inside it.

    None means the caller's stack, which is then read only as far as necessary.
    """
    innermost_first = traceback.walk_stack(sys._getframe(1)) if frames is None else reversed(frames)
    for frame, _ in innermost_first:
        if "importlib._bootstrap" in frame.f_code.co_filename:
            return True
        if is_user_file(frame.f_code.co_filename):
            break
    return False


def walk_stack_across_greenlets() -> Iterator[tuple[FrameType, int]]:
    """Yield the frames of the current stack, then those of its parent greenlets.

    Async SQLAlchemy runs driver calls in a child greenlet, whose stack has no user frames.
    """
    yield from traceback.walk_stack(sys._getframe(1))
    greenlet = sys.modules["greenlet"].getcurrent() if "greenlet" in sys.modules else None
    while greenlet and greenlet.parent:
        greenlet = greenlet.parent
        yield from traceback.walk_stack(greenlet.gr_frame)


def format_user_location(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Format the innermost user frame in `frames` as " (in charge, shop.py, line 7)", or ""."""
    user_frames = filter_user_frames(frames)
    if not user_frames:
        return ""
    frame, line = user_frames[-1]
    filename = get_display_filename(frame.f_code.co_filename)
    return f" (in {frame.f_code.co_name}, {filename}, line {line})"


def get_thread_stack(thread_id: int | None = None) -> Frames:
    """Return the stack of the thread `thread_id`, or of the calling thread if it is None."""
    # Python 3.11 may run the garbage collector while it creates a frame object. If a finalizer then
    # releases the GIL, the other thread frees the frame and the interpreter crashes.
    pause_gc = thread_id is not None and gc.isenabled()
    if pause_gc:
        gc.disable()
    try:
        frame = sys._getframe(1) if thread_id is None else sys._current_frames().get(thread_id)
        return list(traceback.walk_stack(frame))[::-1] if frame else []
    finally:
        if pause_gc:
            gc.enable()


def get_coroutine_stack(coroutine: object) -> Frames:
    """Return the stack frames of the suspended `coroutine`."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None)
    return frames
