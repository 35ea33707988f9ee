"""Intercept the file changes of a process whose threads are scheduled cooperatively."""

from __future__ import annotations

from pathlib import Path

from retrylab.child.file_steps import ParentFiles
from retrylab.child.virtual.lock_step import link
from retrylab.child.virtual.scheduler import scheduler
from retrylab.core.files.steps import FileChange


class _LockStepFiles(ParentFiles):
    def begin_change(self, change: FileChange) -> list[Path]:
        if not scheduler.is_current_thread_scheduled or link.is_idle:
            return []
        # A flush holds its file's lock in C, where another thread would block in real time.
        with scheduler.suspend_other_threads():
            return super().begin_change(change)


def install_file_steps() -> None:
    _LockStepFiles(link).intercept_changes()
