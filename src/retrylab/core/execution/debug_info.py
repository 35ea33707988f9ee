"""Records the source line and the steps of each event, for runs that may be displayed.

A search runs its schedules without debug info, and then reruns its counterexample with it.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType

from retrylab.core.execution.frames import Frames, filter_user_frames
from retrylab.core.execution.sql_tables import DatabaseState, TableRecorder
from retrylab.core.execution.termination import Termination
from retrylab.core.faults.plan import Step
from retrylab.core.trace import Event, ExceptionEvent, RedisWrite, SourceLocation

ANSWER_MARKER = "__answer__"
"""The name of a global variable that is defined only in an answer under grading."""


@dataclass
class DebugInfo:
    """The debug information collected during one run."""

    max_events: int | None = None
    """The trace length at which the run is halted, or None for no limit."""
    site_positions: list[tuple[int, float]] = field(default_factory=list)
    """The trace length and the virtual time at which each site was reached."""
    pending_steps: tuple[Step, ...] = ()
    """The steps to assign to the next recorded event."""
    get_writes: Callable[[], list[RedisWrite] | None] = lambda: None
    """Returns the changes to Redis, or None if the run did not use Redis."""
    stacks: dict[Step, tuple[SourceLocation, ...]] = field(default_factory=dict)
    """The user's call stack at each step, outermost frame first."""
    table_recorders: list[TableRecorder] = field(default_factory=list)

    def list_database_states(self) -> list[DatabaseState]:
        """Return the recorded states of all SQL databases, in trace order."""
        for recorder in self.table_recorders:
            recorder.refresh_committed_rows()
        states = [state for recorder in self.table_recorders for state in recorder.states]
        return sorted(states, key=lambda state: state.position)

    def annotate_last_event(self, trace: list[Event], termination: Termination) -> None:
        """Set `steps` and `where` on the last event of `trace`, and halt at `max_events`."""
        event = trace[-1]
        event.steps = self.pending_steps
        self.pending_steps = ()
        if isinstance(event, ExceptionEvent) and sys.exception():
            lines = get_user_lines(traceback.walk_tb(sys.exc_info()[2]))
        else:
            lines = get_user_lines(termination.get_stack())
        event.where = lines[-1] if lines else None
        for step in event.steps:
            self.stacks.setdefault(step, lines)
        if len(trace) == self.max_events:
            termination.halt_run("budget", f"The replay reached max_events={self.max_events}.")


def get_user_lines(frames: Iterable[tuple[FrameType, int]]) -> tuple[SourceLocation, ...]:
    """Return the locations of the user frames in `frames`, excluding a grading check's fakes."""
    user_frames = filter_user_frames(frames)
    if user_frames and ANSWER_MARKER in getattr(sys.modules.get("__main__"), "__dict__", ()):
        user_frames = _filter_answer_frames(user_frames)
    return tuple(SourceLocation(frame.f_code.co_filename, line) for frame, line in user_frames)


def get_last_user_line(frames: Iterable[tuple[FrameType, int]]) -> SourceLocation | None:
    """Return the innermost user line in `frames`, which are outermost first, or None."""
    lines = get_user_lines(frames)
    return lines[-1] if lines else None


def _filter_answer_frames(frames: Frames) -> Frames:
    """Return the `frames` in the answer under grading, or else those in its helper modules."""
    answer_frames = [(frame, line) for frame, line in frames if ANSWER_MARKER in frame.f_globals]
    if answer_frames:
        return answer_frames
    # The helper modules are in the working directory, which is a copy made for the answer.
    directory = os.getcwd()
    return [
        (frame, line) for frame, line in frames if frame.f_code.co_filename.startswith(directory)
    ]
