"""Report this process's file changes to the parent.

The parent executes the step for each change, and performs any rollback.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

from retrylab.child.link import Link
from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.files.interception import FileInterceptor, iter_interceptions
from retrylab.core.files.steps import FileChange


class ParentFiles:
    """The `FileLink` of a child process."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def begin_change(self, change: FileChange) -> list[Path]:
        saved_paths: list[Path] = self._link.call_parent("begin_file_change", change)
        return saved_paths

    def cancel_change(self, saved_paths: list[Path]) -> None:
        self._link.notify_parent("cancel_file_change", saved_paths)

    def register_file_owner(self) -> None:
        """Do nothing: the operating system closes the files of a process that exits."""

    def intercept_changes(self) -> None:
        interceptor = FileInterceptor(self, is_import_repeated=True)
        for target, name, handler in iter_interceptions():
            apply_patches(route_calls(target, name, partial(handler, interceptor)))
