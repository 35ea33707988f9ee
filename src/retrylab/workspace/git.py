"""Protect a workspace from the git repository that encloses it.

`git clean` and `git stash --all` remove untracked and ignored directories, but skip one that is a
repository itself. The nested repository's files are written directly, so git does not have to be
installed.
"""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from retrylab.grading.atomic import write_file_atomically

__all__ = ["protect_from_git_clean"]

_REPOSITORY_FILES = {
    "config": b"[core]\n\trepositoryformatversion = 0\n\tbare = false\n",
    "HEAD": b"ref: refs/heads/main\n",
}


def protect_from_git_clean(workspace: Path) -> bool:
    """Make `workspace` a nested repository, if a repository encloses it and does not track it.

    Returns whether a repository was created.
    """
    workspace = workspace.resolve()
    git_directory = workspace / ".git"
    root = next((path for path in workspace.parents if os.path.exists(path / ".git")), None)
    if root is None or git_directory.is_file():
        return False
    relative_path = workspace.relative_to(root).as_posix()
    is_new = not git_directory.exists()
    if is_new and _is_path_tracked(root, relative_path):
        return False
    _initialize_repository(git_directory)
    if is_new:
        with suppress(OSError):  # The enclosing repository may be read-only.
            _exclude_directory(root, relative_path)
    return is_new


def _initialize_repository(git_directory: Path) -> None:
    """Create any missing repository files in `git_directory`.

    Archivers and sync tools can omit empty directories.
    """
    for name in ("objects", "refs"):
        (git_directory / name).mkdir(parents=True, exist_ok=True)
    for name, content in _REPOSITORY_FILES.items():
        if not os.path.lexists(git_directory / name):
            write_file_atomically(git_directory / name, [content])


def _is_path_tracked(root: Path, relative_path: str) -> bool:
    """Return whether the index of the repository at `root` has a file under `relative_path`."""
    command = ["git", "--literal-pathspecs", "ls-files", "--", f"{relative_path}/"]
    with suppress(OSError, subprocess.CalledProcessError):
        return bool(subprocess.run(command, cwd=root, capture_output=True, check=True).stdout)
    # Without git, search the index. In the default format a path follows its 16-bit length.
    pattern = rb"(?s)\x00." + re.escape(os.fsencode(f"{relative_path}/"))
    with suppress(OSError):
        return bool(re.search(pattern, (_find_git_directory(root) / "index").read_bytes()))
    return False


def _exclude_directory(root: Path, relative_path: str) -> None:
    """Add `relative_path` to the local exclude file of the repository at `root`.

    Otherwise `git add .` fails on a nested repository that has no commit.
    """
    git_directory = _find_git_directory(root)
    common_file = git_directory / "commondir"  # Linked worktrees share one exclude file.
    if common_file.is_file():
        git_directory /= os.fsdecode(common_file.read_bytes().strip())
    escaped_path = re.sub(r"[\\*?\[]", r"\\\g<0>", relative_path).replace("\n", "?")
    pattern = os.fsencode(f"/{escaped_path}/")
    exclude_file = git_directory / "info" / "exclude"
    exclude_file.parent.mkdir(exist_ok=True)
    with exclude_file.open("a+b") as file:
        file.seek(0)
        if pattern not in file.read().splitlines():
            file.write(b"\n# A retrylab workspace\n" + pattern + b"\n")


def _find_git_directory(root: Path) -> Path:
    """Return the git directory of `root`, following a worktree's or submodule's `.git` file."""
    path = root / ".git"
    if path.is_file():
        return root / os.fsdecode(path.read_bytes().removeprefix(b"gitdir:").strip())
    return path
