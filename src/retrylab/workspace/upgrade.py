"""Upgrade a workspace's files to the installed course version, preserving the learner's edits."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from retrylab.grading.atomic import write_file_atomically
from retrylab.workspace import versions
from retrylab.workspace.versions import History, Version, compute_version

__all__ = ["BACKUP_DIRECTORY", "MANAGED_DIRECTORY", "UpgradeResult", "upgrade_files"]

MANAGED_DIRECTORY = Path(".github", "retrylab")
"""The files that the learner's CI installs. Upgrades overwrite edits only in this directory."""
BACKUP_DIRECTORY = Path(".backup")
"""The directory for backups. It is hidden so that the grader skips it."""


@dataclass
class UpgradeResult:
    """The files that an upgrade affected, as workspace-relative paths."""

    added: list[Path] = field(default_factory=list)
    updated: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    """Unmodified files that are no longer part of the course."""
    kept: list[Path] = field(default_factory=list)
    """Files that were not updated because the learner modified them."""
    new_versions: dict[Path, Path] = field(default_factory=dict)
    """Maps a kept file to the adjacent `.new` file that contains the course's version."""
    backed_up: list[Path] = field(default_factory=list)
    created_repository: bool = False
    """Whether the workspace became a nested git repository."""


def upgrade_files(workspace: Path, files: dict[Path, bytes]) -> UpgradeResult:
    """Update `workspace` to `files`, which maps relative paths to contents.

    An interrupted upgrade can safely be rerun, with the same or different `files`.
    """
    history_path = workspace / MANAGED_DIRECTORY / "versions.json"
    histories = versions.load_histories(history_path)
    for relative_path, content in files.items():
        known_versions = histories.setdefault(relative_path.as_posix(), History()).known
        version = compute_version(relative_path.name, content)
        if version not in known_versions:
            known_versions.append(version)
    # Save before writing files, so that after an interruption none is mistaken for an edit.
    versions.save_histories(history_path, histories)
    result = UpgradeResult()
    for name, history in sorted(histories.items()):
        file = _CourseFile(workspace, Path(name), history, result)
        if file.relative_path in files:
            file.update_content(files[file.relative_path])
        elif file.path.resolve().is_relative_to(workspace.resolve()):
            file.remove_unmodified_file()
    versions.save_histories(history_path, histories)
    return result


class _CourseFile:
    """A course file in a workspace, together with its adjacent `.new` files."""

    def __init__(
        self, workspace: Path, relative_path: Path, history: History, result: UpgradeResult
    ) -> None:
        self.workspace = workspace
        self.relative_path = relative_path
        self.path = workspace / relative_path
        self.history = history
        self.result = result

    def update_content(self, content: bytes) -> None:
        """Update the file to `content`. If the learner modified it, write a `.new` file instead."""
        new_version = compute_version(self.path.name, content)
        local_version = self._read_version(self.path)
        if not os.path.lexists(self.path):
            write_file_atomically(self.path, [content])
            self.result.added.append(self.relative_path)
        elif local_version == new_version or self._is_executed_copy(new_version, local_version):
            pass
        elif self._is_file_unmodified(self.path) or self.relative_path.is_relative_to(
            MANAGED_DIRECTORY
        ):
            self._back_up_file(self.path)
            write_file_atomically(self.path, [content])
            self.result.updated.append(self.relative_path)
        else:
            self.result.kept.append(self.relative_path)
            self._write_new_version(new_version, content)
            return
        self.history.copied = new_version
        self.history.offered = None
        self._remove_new_versions()

    def remove_unmodified_file(self) -> None:
        if self._is_file_unmodified(self.path):
            self._back_up_and_remove_file(self.path)
            self.result.removed.append(self.relative_path)
        self._remove_new_versions()

    def _is_executed_copy(self, new_version: Version, local_version: Version | None) -> bool:
        """Return whether `local_version` differs from `new_version` only by added outputs."""
        was_delivered = new_version in (self.history.copied, self.history.offered)
        return (
            was_delivered
            and local_version not in self.history.known
            and bool(local_version and local_version.source_hash == new_version.source_hash)
        )

    def _write_new_version(self, new_version: Version, content: bytes) -> None:
        """Write `content` to a `.new` file, unless this source version was delivered before.

        A `.new` file that the learner deleted or renamed is therefore not recreated.
        """
        copied, offered = self.history.copied, self.history.offered
        if copied and copied.source_hash == new_version.source_hash:
            self.history.offered = None
            self._remove_new_versions()
            return
        if not offered or offered.source_hash != new_version.source_hash:
            self._remove_new_versions()
            names = (self._format_new_version_name(str(n) if n > 1 else "") for n in count(1))
            candidates = map(self.path.with_name, names)
            unused_path = next(path for path in candidates if not os.path.lexists(path))
            write_file_atomically(unused_path, [content])
            self.history.offered = new_version
        for new_file in self._find_unmodified_new_versions():
            self.result.new_versions[self.relative_path] = new_file.relative_to(self.workspace)

    def _format_new_version_name(self, number: str) -> str:
        """Return the name of the `.new` file, with `number` as a disambiguating suffix.

        A notebook keeps its extension, so that JupyterLab opens it. Other files do not, because
        GitHub would run a second .yml file as a workflow.
        """
        if self.path.suffix == ".ipynb":
            return f"{self.path.stem}.new{number}.ipynb"
        return f"{self.path.name}.new{number}"

    def _find_unmodified_new_versions(self) -> list[Path]:
        patterns = map(self._format_new_version_name, ("", "[0-9]", "[0-9][0-9]"))
        new_files = (path for pattern in patterns for path in self.path.parent.glob(pattern))
        return list(filter(self._is_file_unmodified, new_files))

    def _remove_new_versions(self) -> None:
        for new_file in self._find_unmodified_new_versions():
            self._back_up_and_remove_file(new_file)

    def _read_version(self, path: Path) -> Version | None:
        return compute_version(self.path.name, path.read_bytes()) if path.is_file() else None

    def _is_file_unmodified(self, path: Path) -> bool:
        """Return whether `path` matches the source of a version in the history.

        A symlink counts as modified, because its target must not be overwritten.
        """
        local_version = None if path.is_symlink() else self._read_version(path)
        return local_version is not None and any(
            local_version.source_hash == v.source_hash for v in self.history.known
        )

    def _back_up_and_remove_file(self, path: Path) -> None:
        self._back_up_file(path)
        path.unlink()

    def _back_up_file(self, path: Path) -> None:
        """Back up `path` if it differs from every course version, even if only in its outputs."""
        local_version = self._read_version(path)
        if local_version and local_version not in self.history.known:
            name = f"{path.stem}.{local_version.file_hash[:8]}{path.suffix}"
            backup = BACKUP_DIRECTORY / self.relative_path.with_name(name)
            write_file_atomically(self.workspace / backup, [path.read_bytes()])
            self.result.backed_up.append(backup)
