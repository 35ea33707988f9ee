"""Transfer of call stacks between processes.

A stack is rebuilt from real frame objects, so code that reports a location handles the stack of a
child process like a local one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType, FunctionType, TracebackType

from retrylab.core.execution.frames import Frames

PackedFrames = tuple[tuple[str, str, int], ...]
"""The filename, function name and line number of each frame, outermost first."""


REMOTE_STACK: ContextVar[Frames | None] = ContextVar("remote_stack", default=None)
"""The stack of a child process, in the task that handles one of its requests."""


def pack_frames(frames: Iterable[tuple[FrameType, int]]) -> PackedFrames:
    """Return `frames` in a form that can be pickled."""
    return tuple((frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in frames)


def unpack_frames(packed: PackedFrames) -> Frames:
    """Return a stack with the locations in `packed`."""
    return [(_create_frame(filename, name), line) for filename, name, line in packed]


def unpack_traceback(packed: PackedFrames) -> TracebackType | None:
    """Return a traceback with the locations in `packed`, or None if `packed` is empty."""
    traceback = None
    for frame, line in reversed(unpack_frames(packed)):
        traceback = TracebackType(traceback, frame, -1, line)
    return traceback


def _create_generator() -> Iterator[None]:
    yield


@lru_cache(maxsize=1024)
def _create_frame(filename: str, function_name: str) -> FrameType:
    """Return the frame of a generator that never started, and so references no other frame."""
    code = _create_generator.__code__.replace(co_filename=filename, co_name=function_name)
    frame: FrameType = FunctionType(code, {})().gi_frame
    return frame
