"""The methods that a child process calls before it changes a file."""

from __future__ import annotations

from pathlib import Path

from retrylab.core.files.steps import FileChange, FileTracker
from retrylab.core.processes.supervisor import ProcessInstance


class FileMethods:
    """Forwards the changes of `instance` to `tracker`, or ignores them if `tracker` is None."""

    def __init__(self, tracker: FileTracker | None, instance: ProcessInstance) -> None:
        self._tracker, self._instance = tracker, instance

    async def begin_file_change(self, change: FileChange) -> list[Path]:
        if self._tracker is None:
            return []
        await self._tracker.take_step(self._instance, change)
        return self._tracker.back_up_files(change, self._instance.schedule.termination)

    def cancel_file_change(self, saved_paths: list[Path]) -> None:
        if self._tracker:
            self._tracker.journal.discard_paths(saved_paths)
