"""Handles a file change in the parent process: takes its step and saves the original files."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from retrylab.core.execution.termination import Termination
from retrylab.core.faults.injector import make_step_name
from retrylab.core.files.journal import FileJournal, list_moved_paths
from retrylab.core.patching.temporary_names import has_own_temporary_name
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.core.trace import StepEvent

_MAX_CONSECUTIVE_WRITES = 2
"""Further writes to the same file at the same instant are not steps. A large file has thousands."""


class FileChange(NamedTuple):
    """An operation that is about to change `paths`."""

    operation: str | None
    """The verb in the step's name, or None if the change is not a step."""
    paths: tuple[Path, ...]
    display_name: str
    is_private: bool
    """Whether every path is in a temporary file or directory of the calling process."""
    data_checksum: int = 0


class FileTracker:
    """Takes the steps of one search's file changes, and saves the originals in `journal`."""

    def __init__(self, is_parallel: bool, max_write_gap_seconds: float = 0) -> None:
        self.journal = FileJournal()
        self.has_rejected_shared_file = False
        """Whether a run was halted because it would change a file that other workers can see."""
        self._is_parallel = is_parallel
        self._max_write_gap_seconds = max_write_gap_seconds
        self._last_write: object = None
        self._last_write_time = 0.0
        self._consecutive_write_count = 0

    async def take_step(self, instance: ProcessInstance, change: FileChange) -> None:
        """Take the step of `change` in `instance`. Never return if the process crashes there."""
        schedule = instance.schedule
        if change.operation is None or schedule.finished:
            return

        def get_position() -> object:
            return id(instance), change.paths, schedule.step_count

        is_write = change.operation == "write"
        has_gap = schedule.now - self._last_write_time > self._max_write_gap_seconds
        if not is_write or has_gap or self._last_write != get_position():
            self._consecutive_write_count = 0
        self._last_write_time = schedule.now
        if self._consecutive_write_count == _MAX_CONSECUTIVE_WRITES:
            return
        text = f"file {change.operation} {make_step_name(change.display_name)}"
        await instance.reach_step(text, (change.paths, change.data_checksum))
        schedule.record_event(StepEvent, instance.name, text)
        self._consecutive_write_count += 1
        self._last_write = get_position() if is_write else None
        self._last_write_time = schedule.now

    def back_up_files(self, change: FileChange, termination: Termination) -> list[Path]:
        """Save the paths of `change`, and return those that are new to the journal.

        Halt the run through `termination` if the change could not be undone.
        """
        is_private = change.is_private or all(map(has_own_temporary_name, change.paths))
        if self._is_parallel and not is_private:
            self.has_rejected_shared_file = True
            termination.halt_run("unsupported", f"Parallel schedules share {change.paths[-1]}.")
        try:
            is_rename = change.operation == "rename"
            paths = list_moved_paths(*change.paths) if is_rename else change.paths
            return self.journal.save_paths(paths)
        except OSError as error:
            termination.halt_run(
                "unsupported",
                f"This code was about to change {error.filename}, which could not be restored for "
                f"the next schedule. {error.strerror}. The file was not changed.",
            )

    def restore_files(self) -> list[OSError]:
        """Undo the current run's changes, and return an error for each failed restoration."""
        self._last_write = None
        return self.journal.restore_files()
