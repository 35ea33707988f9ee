"""Intercept the functions that change files, in the process that calls them."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from retrylab.core.files.exemptions import classify_caller, is_exempt_path
from retrylab.core.files.journal import list_destination_paths, list_tree
from retrylab.core.files.steps import FileChange
from retrylab.core.patching.attributes import Function
from retrylab.core.patching.temporary_names import has_own_temporary_name

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MODE_FLAGS = {"w": os.O_CREAT | os.O_TRUNC, "x": os.O_CREAT, "a": os.O_CREAT, "+": os.O_RDWR}
_MAX_PATH_BYTES = 1024
_COPY_FILE_COPY_SYMLINK = 0x800


class FileLink(Protocol):
    """The connection of a process to the run's `FileTracker`."""

    def begin_change(self, change: FileChange) -> list[Path]:
        """Take the step of `change`, save its paths, and return those that were newly saved."""

    def cancel_change(self, saved_paths: list[Path]) -> None:
        """Discard `saved_paths`, because their operation failed."""

    def register_file_owner(self) -> object:
        """Return the value to pass to `detach_open_files` when the calling process exits."""


class FileInterceptor:
    """Reports each file change to `link` before it happens.

    `is_import_repeated` is passed to `classify_caller`.
    """

    def __init__(self, link: FileLink, *, is_import_repeated: bool) -> None:
        self._link, self._is_import_repeated = link, is_import_repeated
        self._writable_paths: dict[tuple[int, int], Path] = {}
        """Maps the device and inode of each file that was opened for writing to its path."""
        self._file_object_owners: WeakKeyDictionary[io.FileIO, object] = WeakKeyDictionary()
        self._descriptor_owners: dict[int, object] = {}
        """The owner of each open descriptor that no file object will close."""

    def open_file_object(
        self,
        original: Function,
        file_object: io.FileIO,
        /,
        file: Any,
        mode: Any = "r",
        closefd: bool = True,
        opener: Any = None,
    ) -> None:
        initialize = partial(original, file_object, file, mode, closefd, opener)
        flags = 0
        for character in str(mode):
            flags |= _MODE_FLAGS.get(character, 0)
        if not flags or opener or isinstance(file, int):  # `os.open` reports these descriptors.
            initialize()
        else:
            path = self._find_tracked_path(file, None, follow_symlinks=True)
            with self._report_open(path, flags):
                initialize()
            self._register_descriptor(file_object.fileno(), path)
        if closefd and self._find_open_path(file_object):
            self._descriptor_owners.pop(file_object.fileno(), None)
            self._file_object_owners[file_object] = self._link.register_file_owner()

    def open_descriptor(
        self, original: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> Any:
        if not flags & _WRITE_FLAGS:
            return original(path, flags, mode, dir_fd=dir_fd)
        tracked_path = self._find_tracked_path(path, dir_fd, follow_symlinks=True)
        with self._report_open(tracked_path, flags):
            descriptor = original(path, flags, mode, dir_fd=dir_fd)
        is_unnamed = tracked_path and tracked_path.is_dir()  # O_TMPFILE
        self._register_descriptor(descriptor, None if is_unnamed else tracked_path)
        if self._find_open_path(descriptor):
            self._descriptor_owners[descriptor] = self._link.register_file_owner()
        return descriptor

    def close_descriptor(self, original: Function, /, fd: int) -> None:
        self._descriptor_owners.pop(fd, None)
        original(fd)

    def write_data(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call `original`, whose first argument is the file object or descriptor to change."""
        path = self._find_open_path(args[0]) if args else None
        if path is None or classify_caller(self._is_import_repeated) == "exempt":
            return original(*args, **kwargs)
        has_data = len(args) > 1 and isinstance(args[1], bytes | bytearray | memoryview)
        checksum = zlib.crc32(bytes(args[1])) if has_data else 0
        self._link.begin_change(_describe_change("write", (path,), checksum))
        return original(*args, **kwargs)

    def create_directory(self, original: Function, /, path: Any, *args: Any, **options: Any) -> Any:
        tracked_path = self._find_tracked_path(path, options.get("dir_fd"))
        if tracked_path and (os.path.lexists(tracked_path) or not tracked_path.parent.is_dir()):
            tracked_path = None
        with self._report_change("mkdir", tracked_path):
            return original(path, *args, **options)

    def remove_path(self, original: Function, /, path: Any, **options: Any) -> Any:
        tracked_path = self._find_tracked_path(path, options.get("dir_fd"))
        if tracked_path and not os.path.lexists(tracked_path):
            tracked_path = None
        with self._report_change("delete", tracked_path):
            return original(path, **options)

    def rename_path(self, original: Function, /, src: Any, dst: Any, **options: Any) -> Any:
        source = self._find_tracked_path(src, options.get("src_dir_fd"))
        destination = self._find_tracked_path(dst, options.get("dst_dir_fd"))
        operation = "rename" if source and destination else None
        paths: Sequence[Path | None] = [source, destination]
        # If only one path is exempt, the other's tree still has to be restored.
        if source and not destination:
            paths = list_tree(source)
        elif destination and not source:
            paths = list_destination_paths(Path(os.fsdecode(src)), destination)
        with self._report_change(operation, *paths):
            return original(src, dst, **options)

    def create_hard_link(self, original: Function, /, src: Any, dst: Any, **options: Any) -> Any:
        destination = self._find_tracked_path(dst, options.get("dst_dir_fd"))
        # A write through the link changes the source too.
        source = self._find_tracked_path(src, options.get("src_dir_fd"), follow_symlinks=True)
        with self._report_change("link", destination and source, destination):
            return original(src, dst, **options)

    def create_symbolic_link(
        self, original: Function, /, src: Any, dst: Any, *args: Any, **options: Any
    ) -> Any:
        with self._report_change("link", self._find_tracked_path(dst, options.get("dir_fd"))):
            return original(src, dst, *args, **options)

    def copy_file(self, original: Function, /, source: str, destination: str, flags: int) -> None:
        """Replace `_winapi.CopyFile2`, which `shutil.copy2` calls, with intercepted operations."""
        follow_symlinks = not flags & _COPY_FILE_COPY_SYMLINK
        shutil.copyfile(source, destination, follow_symlinks=follow_symlinks)
        shutil.copystat(source, destination, follow_symlinks=follow_symlinks)

    def truncate_path(self, original: Function, /, path: Any, length: int) -> Any:
        if isinstance(path, int):
            return self.write_data(original, path, length)
        with self._report_change("write", self._find_tracked_path(path, None, True)):
            return original(path, length)

    def change_metadata(self, original: Function, /, path: Any, *args: Any, **options: Any) -> Any:
        follow_symlinks = options.get("follow_symlinks", True)
        tracked_path = self._find_tracked_path(path, options.get("dir_fd"), follow_symlinks)
        with self._report_change(None, tracked_path):
            return original(path, *args, **options)

    def detach_open_files(self, owner: object = None) -> None:
        """Redirect the open files of `owner` to the null device, or with None, all open files.

        Otherwise a later flush of a buffer would change a restored file, a lock would outlive its
        process, and Windows would refuse to rename or delete the file.
        """
        owners = self._descriptor_owners.copy()
        for file_object, file_owner in list(self._file_object_owners.items()):
            if not file_object.closed:
                owners[file_object.fileno()] = file_owner
        for descriptor, file_owner in owners.items():
            if owner in (None, file_owner) and self._find_open_path(descriptor):
                with open(os.devnull, "r+b") as null_device:
                    os.dup2(null_device.fileno(), descriptor, inheritable=False)
        if owner is None:
            self._writable_paths.clear()
            self._file_object_owners.clear()
            self._descriptor_owners.clear()

    def _find_tracked_path(
        self, path: Any, directory_descriptor: int | None, follow_symlinks: bool = False
    ) -> Path | None:
        """Return `path` resolved to an absolute path, or None if it is exempt or invalid."""
        caller = classify_caller(self._is_import_repeated)
        if caller == "exempt":
            return None
        try:
            name = Path(os.fsdecode(path))
            if directory_descriptor is not None:
                name = _get_descriptor_path(directory_descriptor) / name
            if follow_symlinks or name.name in ("", ".."):
                resolved = Path(os.path.realpath(name))
            else:
                resolved = Path(os.path.realpath(name.parent), name.name)
            with suppress(FileNotFoundError):
                os.lstat(resolved)
            return None if is_exempt_path(resolved, caller) else resolved
        except (TypeError, ValueError, OSError):  # The original function reports the error.
            return None

    def _report_open(self, path: Path | None, flags: int) -> Any:
        """Return a context that reports the opening of `path`, if it creates or truncates it."""
        if path and os.path.lexists(path):
            is_changed = bool(flags & os.O_TRUNC) and path.is_file()
        else:
            is_changed = bool(flags & os.O_CREAT)
        return self._report_change("open", path if is_changed else None)

    @contextmanager
    def _report_change(self, operation: str | None, *paths: Path | None) -> Iterator[None]:
        """Report that the block changes those of `paths` that are not None."""
        tracked_paths = tuple(filter(None, paths))
        saved_paths = []
        if tracked_paths:
            saved_paths = self._link.begin_change(_describe_change(operation, tracked_paths))
        try:
            yield
        except OSError:
            if saved_paths:
                self._link.cancel_change(saved_paths)
            raise

    def _register_descriptor(self, descriptor: int, path: Path | None) -> None:
        status = os.fstat(descriptor)
        if path and path.is_file():
            self._writable_paths[status.st_dev, status.st_ino] = path
        else:  # The inode of a deleted file can be reused.
            self._writable_paths.pop((status.st_dev, status.st_ino), None)

    def _find_open_path(self, file: Any) -> Path | None:
        """Return the path of `file`, a file object or a descriptor, or None if it is untracked."""
        if not self._writable_paths:
            return None
        try:
            status = os.fstat(file if isinstance(file, int) else file.fileno())
        except (AttributeError, ValueError, OSError):
            return None
        return self._writable_paths.get((status.st_dev, status.st_ino))


def _describe_change(
    operation: str | None, paths: tuple[Path, ...], data_checksum: int = 0
) -> FileChange:
    # A process ID in a name, as in `jobs.json.4711.tmp`, differs between schedules.
    display_name = re.sub(rf"(?<![0-9a-f]){os.getpid()}(?!\d)", "*", paths[-1].name)
    is_private = all(map(has_own_temporary_name, paths))
    return FileChange(operation, paths, display_name, is_private, data_checksum)


def _get_descriptor_path(descriptor: int) -> Path:
    """Return the path of the open directory `descriptor`. Windows has no such descriptors."""
    if sys.platform == "darwin":
        import fcntl

        path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_MAX_PATH_BYTES))
        return Path(os.fsdecode(path.partition(b"\0")[0]))
    return Path(os.readlink(f"/proc/self/fd/{descriptor}"))


def iter_interceptions() -> Iterator[tuple[object, str, Function]]:
    """Yield each `(target, name, handler)` that a process must install.

    A call of `target.name(*args)` must become `handler(interceptor, original, *args)`.
    """
    # Every file object that `open` returns writes through a `FileIO`, when it flushes its buffer.
    yield io.FileIO, "__init__", FileInterceptor.open_file_object
    yield io.FileIO, "write", FileInterceptor.write_data
    yield io.FileIO, "truncate", FileInterceptor.write_data
    handlers: dict[str, Function] = {
        "open": FileInterceptor.open_descriptor,
        "close": FileInterceptor.close_descriptor,
        "write pwrite writev sendfile ftruncate": FileInterceptor.write_data,
        "truncate": FileInterceptor.truncate_path,
        "mkdir": FileInterceptor.create_directory,
        "remove unlink rmdir": FileInterceptor.remove_path,
        "rename replace": FileInterceptor.rename_path,
        "link": FileInterceptor.create_hard_link,
        "symlink": FileInterceptor.create_symbolic_link,
        "chmod utime": FileInterceptor.change_metadata,
    }
    for names, handler in handlers.items():
        yield from ((os, name, handler) for name in names.split() if hasattr(os, name))
    if sys.platform == "win32" and sys.version_info >= (3, 12):
        import _winapi

        yield _winapi, "CopyFile2", FileInterceptor.copy_file
