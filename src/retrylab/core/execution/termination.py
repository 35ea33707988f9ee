"""The statuses and termination causes of a run, and the mechanism that halts a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NoReturn

from retrylab.core.execution.frames import (
    Frames,
    filter_user_frames,
    format_user_location,
    get_thread_stack,
)
from retrylab.core.trace import SourceLocation

Status = Literal["held", "broke", "no verdict"]
Cause = Literal[
    "violation", "exception", "endless", "deadlock", "spin", "misuse", "unsupported", "budget"
]
NO_VERDICT_CAUSES: tuple[Cause, ...] = ("unsupported", "budget")
"""Causes that are limits of retrylab, not failures of the code, and so give no verdict."""


class RunAborted(BaseException):
    """Unwinds user code when a run is halted. `except Exception` does not catch it."""


class Termination:
    """Records why a run must stop, and stops it."""

    def __init__(self, get_stack: Callable[[], Frames] = get_thread_stack) -> None:
        self.reason: tuple[Cause, str] | None = None
        """The cause and the message of the first stop request, or None if there was none."""
        self.location: SourceLocation | None = None
        """The innermost user line in the stack of the first stop request."""
        self.get_stack = get_stack
        """Returns the stack of the code that is currently running."""

    def request_stop(self, cause: Cause, message: str, frames: Frames | None = None) -> None:
        """Stop the run when its event loop next has control. Safe to call from any thread.

        The location of the innermost user frame in `frames` is appended to `message`.
        """
        if self.reason:
            return
        if user_frames := filter_user_frames(frames or []):
            frame, line = user_frames[-1]
            self.location = SourceLocation(frame.f_code.co_filename, line)
        self.reason = cause, message + format_user_location(user_frames)

    def halt_run(self, cause: Cause, message: str) -> NoReturn:
        """Request a stop with `cause` and `message`, and raise `RunAborted`.

        The run stops even if the exception is caught.
        """
        frames = self.get_stack() if cause in ("misuse", "unsupported") else None
        self.request_stop(cause, message, frames)
        raise RunAborted(message)
