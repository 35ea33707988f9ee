"""The original state of each path that a run changes, and its restoration."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

MAX_SAVED_BYTES = 256 * 2**20

_RESTORABLE_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class _Original(NamedTuple):
    status: os.stat_result
    content: bytes
    """The data of a file, or the target of a symbolic link."""


class FileJournal:
    """Saves each path before its first change. `restore_files` modifies no other path.

    Paths are absolute, and contain no symbolic link except as their last component.
    """

    def __init__(self) -> None:
        self._originals: dict[Path, _Original | None] = {}
        """The state of each path, in the order of saving. None means that it did not exist."""

    def save_paths(self, paths: Iterable[Path]) -> list[Path]:
        """Save those of `paths` that are not saved yet, and return them.

        Raise `OSError`, and save nothing, if one of them could not be restored.
        """
        new_paths = [path for path in dict.fromkeys(paths) if path not in self._originals]
        if not new_paths:
            return []
        originals = list(self._originals.values())
        free_bytes = MAX_SAVED_BYTES - sum(len(item.content) for item in originals if item)
        new_originals = {}
        for path in new_paths:
            original = new_originals[path] = self._read_original(path, free_bytes)
            free_bytes -= len(original.content) if original else 0
        self._originals.update(new_originals)
        return new_paths

    def discard_paths(self, paths: Iterable[Path]) -> None:
        """Discard `paths`, because the operation for which they were saved has failed."""
        for path in paths:
            self._originals.pop(path, None)

    def _read_original(self, path: Path, max_bytes: int) -> _Original | None:
        status = _get_status(path)
        if status is None or any(self._originals.get(parent, 1) is None for parent in path.parents):
            return None
        if stat.S_IFMT(status.st_mode) not in _RESTORABLE_TYPES:
            raise OSError(errno.EINVAL, "It is a socket, a pipe or a device", str(path))
        if stat.S_ISREG(status.st_mode) and status.st_size > max_bytes:
            reason = f"A run can change at most {MAX_SAVED_BYTES // 2**20} MiB of existing files"
            raise OSError(errno.EFBIG, reason, str(path))
        return _Original(status, _read_content(path, status))

    def restore_files(self) -> list[OSError]:
        """Restore every saved path, and return the errors of those that could not be restored.

        A `KeyboardInterrupt` is deferred until the end.
        """
        errors: list[OSError] = []
        interrupt = None
        while self._originals:
            try:
                errors = self._restore_all_paths()
                self._originals.clear()
            except KeyboardInterrupt as raised:
                interrupt = raised
        if interrupt:
            raise interrupt
        return errors

    def _restore_all_paths(self) -> list[OSError]:
        """Restore the saved paths. It is safe to repeat this method after an interruption."""
        errors = []
        for path, restore_path in self._iter_restorations():
            try:
                # The run may have replaced a directory with a link to one that it never changed.
                if Path(os.path.realpath(path.parent)) == path.parent:
                    restore_path()
            except OSError as error:
                errors.append(error)
        return errors

    def _iter_restorations(self) -> Iterator[tuple[Path, Callable[[], None]]]:
        originals = self._originals.copy()
        parents_first = sorted(originals)
        directories = {
            path: original
            for path in parents_first
            if (original := originals[path]) and stat.S_ISDIR(original.status.st_mode)
        }
        for path in parents_first:
            yield path, partial(_make_directory_writable, path)
        for path in reversed(parents_first):
            yield path, partial(_remove_replacement, path, originals[path])
        for path in directories:
            yield path, partial(path.mkdir, 0o700, exist_ok=True)
        # Of two hard links to one file, the one that was saved first has the original content.
        for path, original in reversed(originals.items()):
            if original and path not in directories:
                yield path, partial(_restore_file, path, original)
        for path, original in reversed(directories.items()):
            yield path, partial(_restore_mode, path, original.status.st_mode)


def list_moved_paths(source: Path, destination: Path) -> list[Path]:
    """Return every path that renaming `source` to `destination` changes."""
    return list_tree(source) + list_destination_paths(source, destination)


def list_destination_paths(source: Path, destination: Path) -> list[Path]:
    """Return every path that renaming `source` to `destination` creates."""
    return [destination / path.relative_to(source) for path in list_tree(source)]


def list_tree(root: Path) -> list[Path]:
    """Return `root` and its descendants, without following symbolic links."""
    paths = [root]
    if root.is_dir() and not root.is_symlink():
        for child in root.iterdir():
            paths += list_tree(child)
    return paths


def _get_status(path: Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _read_content(path: Path, status: os.stat_result) -> bytes:
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(os.fsencode(path))
    return path.read_bytes() if stat.S_ISREG(status.st_mode) else b""


def _make_directory_writable(path: Path) -> None:
    status = _get_status(path)
    if status and stat.S_ISDIR(status.st_mode) and not os.access(path, os.W_OK | os.X_OK):
        path.chmod(status.st_mode | stat.S_IRWXU)


def _remove_replacement(path: Path, original: _Original | None) -> None:
    """Remove `path`, unless it is the same file as `original` or both are directories.

    A directory that still has entries is kept, because the run did not create them.
    """
    status = _get_status(path)
    if status is None:
        return
    has_same_type = original and stat.S_IFMT(status.st_mode) == stat.S_IFMT(original.status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        if not has_same_type and not any(path.iterdir()):
            path.rmdir()
    elif not (original and has_same_type and _is_same_file(path, status, original)):
        path.unlink()


def _is_same_file(path: Path, status: os.stat_result, original: _Original) -> bool:
    if stat.S_ISLNK(status.st_mode):
        return _read_content(path, status) == original.content
    return os.path.samestat(status, original.status)


def _restore_file(path: Path, original: _Original) -> None:
    """Restore a file in place, which keeps its owner, hard links and open handles."""
    status, saved = _get_status(path), original.status
    if stat.S_ISLNK(saved.st_mode):
        if status is None:
            path.symlink_to(os.fsdecode(original.content))
        return
    if status is None:
        path.touch(0o600, exist_ok=False)
    elif not stat.S_ISREG(status.st_mode):
        raise FileExistsError(errno.EEXIST, "It is no longer a regular file", str(path))
    elif status.st_mode != saved.st_mode:
        path.chmod(0o600)
    if path.stat().st_size != len(original.content) or path.read_bytes() != original.content:
        if not os.access(path, os.W_OK):
            path.chmod(0o600)
        path.write_bytes(original.content)
    _restore_mode(path, saved.st_mode)
    if path.stat().st_mtime_ns != saved.st_mtime_ns:
        os.utime(path, ns=(saved.st_atime_ns, saved.st_mtime_ns))


def _restore_mode(path: Path, mode: int) -> None:
    if path.stat().st_mode != mode:
        path.chmod(stat.S_IMODE(mode))
