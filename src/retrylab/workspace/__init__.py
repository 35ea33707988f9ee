"""Create and upgrade a workspace, which is a learner's copy of the course."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from retrylab.core.ignored_files import IGNORED_NAMES
from retrylab.grading.atomic import write_file_atomically
from retrylab.workspace.git import protect_from_git_clean
from retrylab.workspace.upgrade import (
    BACKUP_DIRECTORY,
    MANAGED_DIRECTORY,
    UpgradeResult,
    upgrade_files,
)
from retrylab.workspace.wheel import pack_wheel

__all__ = [
    "BACKUP_DIRECTORY",
    "UpgradeResult",
    "WorkspaceError",
    "create_or_upgrade_workspace",
    "find_enclosing_workspace",
    "get_default_directory",
]

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent


class WorkspaceError(Exception):
    """Raised when the course cannot be copied to the requested directory."""


def find_enclosing_workspace() -> Path | None:
    """Return the workspace that contains the working directory, or None."""
    cwd = Path.cwd()
    for directory in (cwd, *cwd.parents):
        if (directory / MANAGED_DIRECTORY).is_dir():
            return directory
    return None


def get_default_directory() -> Path:
    return find_enclosing_workspace() or Path("workspace")


def create_or_upgrade_workspace(directory: Path) -> UpgradeResult:
    """Copy the course to `directory`, or upgrade the workspace that it already contains."""
    course = _find_course_directory()
    if directory.exists() and not directory.is_dir():
        raise WorkspaceError(f"The workspace path must be a directory, got the file {directory}.")
    target = directory.resolve()
    sources = (course / "notebooks", course / "exercises", _PACKAGE_DIRECTORY.parent)
    if target == course or any(target.is_relative_to(source) for source in sources):
        raise WorkspaceError(
            f"The workspace directory {target} contains the course's source files, which an "
            "upgrade would overwrite. Choose a different directory."
        )
    created_repository = protect_from_git_clean(directory)
    result = upgrade_files(directory, dict(_iter_course_files(course)))
    result.created_repository = created_repository
    _update_wheel(directory / MANAGED_DIRECTORY)
    return result


def _find_course_directory() -> Path:
    """Return the directory that contains the lessons: package data, or the source checkout."""
    packaged, checkout = _PACKAGE_DIRECTORY / "_course", _PACKAGE_DIRECTORY.parents[2]
    for directory in (packaged, checkout):
        if (directory / "notebooks").is_dir() and (directory / "constraints.txt").is_file():
            return directory
    raise WorkspaceError(
        "This retrylab installation supports only grading: it contains no lesson files. "
        "Install retrylab from a clone of its repository, or from its git URL."
    )


def _iter_course_files(course: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the workspace-relative path and content of each file to copy from `course`."""
    template = _PACKAGE_DIRECTORY / "template"
    for root, subdirectory in ((course, "notebooks"), (course, "exercises"), (template, ".")):
        for path in sorted((root / subdirectory).rglob("*")):
            relative = path.relative_to(root)
            if path.is_file() and IGNORED_NAMES.isdisjoint(relative.parts):
                yield relative, path.read_bytes()
    yield MANAGED_DIRECTORY / "constraints.txt", (course / "constraints.txt").read_bytes()
    yield (
        MANAGED_DIRECTORY / ".python-version",
        f"{sys.version_info.major}.{sys.version_info.minor}\n".encode(),
    )


def _update_wheel(managed_directory: Path) -> None:
    """Write the current retrylab wheel to `managed_directory`, and delete other versions."""
    name, content = pack_wheel()
    wheel = managed_directory / name
    if not wheel.is_file() or wheel.read_bytes() != content:
        write_file_atomically(wheel, [content])
    for other_wheel in managed_directory.glob("retrylab-*.whl"):
        if other_wheel != wheel:
            other_wheel.unlink()
