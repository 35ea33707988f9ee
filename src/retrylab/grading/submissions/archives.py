"""Open and unpack untrusted zip files within size limits."""

from __future__ import annotations

import io
import itertools
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from retrylab.grading.submissions.notebook import MAX_FILE_MB, UnreadableFileError, is_code_file

__all__ = ["list_members", "open_zip", "unpack_zip"]

MAX_MEMBERS = 100_000
MAX_GB = 2
MAX_RATIO = 100
MAX_INDEX_MB = 30
MAX_DEPTH = 100
"""The maximum directory nesting. pathlib and shutil recurse once for each level."""
_MAX_FILE_BYTES = MAX_FILE_MB * 10**6
_INDEX_ENTRY_SIGNATURE = b"PK\x01\x02"
_INVALID_ON_WINDOWS = re.compile(
    r'[<>:"|?*\x00-\x1f]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$))', re.IGNORECASE
)
"""A forbidden character, a suffix that Windows strips, or the position before a device name."""


class _IndexLimitedFile(io.FileIO):
    """A file that rejects an oversized zip index, which `ZipFile()` reads and parses at once."""

    is_reading_index = True

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.is_reading_index:
            return super().read(size)
        filename = Path(str(self.name)).name
        if size and size > MAX_INDEX_MB * 10**6:
            raise UnreadableFileError(
                f"{filename} lists too many files: its zip index exceeds {MAX_INDEX_MB} MB."
            )
        data = super().read(size)
        if data.count(_INDEX_ENTRY_SIGNATURE) > MAX_MEMBERS:
            raise UnreadableFileError(
                f"{filename} exceeds the limit of {MAX_MEMBERS:,} files per zip."
            )
        return data


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open the zip at `path`, and convert every read error to `UnreadableFileError`."""
    try:
        with _IndexLimitedFile(str(path)) as file, zipfile.ZipFile(file) as archive:
            file.is_reading_index = False
            yield archive
    except MemoryError:
        raise UnreadableFileError(
            f"{path.name} does not fit in memory. Submit fewer files."
        ) from None
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableFileError(
            f"{path.name} could not be unpacked: {cause}. Submit a directory or a zip."
        ) from None


def list_members(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    """Return the members of `archive` by path, or raise `UnreadableFileError` if any is unsafe."""
    filename, index = Path(archive.filename or "").name, {}
    for member in archive.infolist():
        name = PurePosixPath(member.filename.replace("\\", "/"))
        has_drive = any(PureWindowsPath(part).drive for part in name.parts)
        if member.filename != "/" and (name.is_absolute() or ".." in name.parts or has_drive):
            raise UnreadableFileError(
                f"{filename} contains the path {member.filename!r:.200}, "
                "which is outside the extraction directory."
            )
        # Only for these two methods does zipfile stop at the size that the index states.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableFileError(
                f"{filename} must use deflate compression, got compression type "
                f"{member.compress_type}. Create the zip again."
            )
        index[name] = member
    return index


class _PathAllocator:
    """Allocates a unique path in `directory` for each member of a zip.

    On macOS and Windows, names that differ only in case would otherwise collide.
    """

    def __init__(self, directory: Path) -> None:
        self._directories = {PurePosixPath(): directory, PurePosixPath("/"): directory}
        self._copy_numbers = itertools.count(2)
        directory.mkdir(parents=True, exist_ok=True)

    def create_directory(self, name: PurePosixPath) -> Path:
        """Return the path of the directory `name`, which the first call creates."""
        if name not in self._directories:
            self._directories[name] = self.allocate_path(name)
            self._directories[name].mkdir()
        return self._directories[name]

    def allocate_path(self, name: PurePosixPath) -> Path:
        """Return an unused path for the member `name`, and create its parent directories."""
        filename = _INVALID_ON_WINDOWS.sub("_", name.name) if os.name == "nt" else name.name
        path = preferred_path = self.create_directory(name.parent) / filename
        while os.path.lexists(path):
            path = preferred_path.with_stem(f"{preferred_path.stem} ({next(self._copy_numbers)})")
        return path


def unpack_zip(path: Path, directory: Path) -> None:
    """Extract the class zip at `path` into `directory`. Symbolic links become regular files."""
    with open_zip(path) as archive:
        index = list_members(archive)
        _check_unpacked_size(path, index)
        if len(index) < len(archive.infolist()):
            indexed_members = set(index.values())
            duplicate = next(item for item in archive.infolist() if item not in indexed_members)
            raise UnreadableFileError(
                f"{path.name} contains two files named {duplicate.filename!r:.200}, "
                "so extraction would overwrite one of them."
            )
        allocator = _PathAllocator(directory)
        for number, (name, member) in enumerate(index.items()):
            if len(name.parts) > MAX_DEPTH:  # Flatten the levels below the limit.
                name = PurePosixPath(*name.parts[: MAX_DEPTH - 2], f"nested-{number}", name.name)
            if member.filename.endswith(("/", "\\")) or not name.name:  # "." is the root.
                allocator.create_directory(name)
                continue
            with archive.open(member) as packed, allocator.allocate_path(name).open("xb") as file:
                if _is_notebook(name) and member.file_size > _MAX_FILE_BYTES:
                    # A sparse placeholder, which `read_document` rejects by its size.
                    file.truncate(_MAX_FILE_BYTES + 1)
                else:
                    shutil.copyfileobj(packed, file)


def _is_notebook(name: PurePosixPath) -> bool:
    return is_code_file(name) and ".ipynb" in name.name.lower()


def _check_unpacked_size(path: Path, index: dict[PurePosixPath, zipfile.ZipInfo]) -> None:
    """Raise `UnreadableFileError` if the sizes in `index` show that `path` is a zip bomb.

    The largest notebook is exempt, so that one submission cannot prevent grading the class.
    """
    size = largest_notebook_size = 0
    for name, member in index.items():
        member_size = member.file_size
        if _is_notebook(name):
            member_size = min(member_size, _MAX_FILE_BYTES)
            largest_notebook_size = max(largest_notebook_size, member_size)
        size += member_size
    limit = min(MAX_GB * 10**9, max(_MAX_FILE_BYTES, MAX_RATIO * path.stat().st_size))
    if size - largest_notebook_size > limit:
        raise UnreadableFileError(
            f"{path.name} would unpack to {size / 1e6:,.0f} MB, and the limit for a zip of its "
            f"size is {limit / 1e6:,.0f} MB. If you trust it, unpack it and pass the directory."
        )
