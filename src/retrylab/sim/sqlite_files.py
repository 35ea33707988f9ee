"""The SQLite files that outlive a run: the result of a migration, and those of killed processes."""

from __future__ import annotations

import re
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from retrylab.sim.patches.thread_state import suspend_patches
from retrylab.sim.sql import scratch

_LOCK_TIMEOUT_SECONDS = 30
_LOCK_FILE_NAME = re.compile(rf"{scratch.OWNER_PATTERN}\.lock")


def _lock_file(path: Path, timeout: float) -> sqlite3.Connection:
    """Lock the existing file `path`, which SQLite does portably, or raise `sqlite3.Error`."""
    uri = f"{path.as_uri()}?mode=rw"
    connection = sqlite3.connect(uri, timeout=timeout, uri=True, check_same_thread=False)
    try:
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


class _OwnerLock:
    """A file lock that marks this process's scratch directories as in use until it exits."""

    def __init__(self) -> None:
        """Acquire the lock, and remove the scratch directories of terminated processes."""
        directory = Path(tempfile.gettempdir()).resolve()
        self._path = directory / f"{scratch.get_owner_name()}.lock"
        while True:  # Another search may remove the new file before it is locked.
            self._path.touch(0o600)
            try:
                self._connection = _lock_file(self._path, _LOCK_TIMEOUT_SECONDS)
            except sqlite3.Error:
                if self._path.exists():
                    raise
            if self._path.exists():
                break
        for path in directory.glob("retrylab_scratch_*.lock"):
            if _LOCK_FILE_NAME.fullmatch(path.name) and path != self._path:
                with suppress(sqlite3.Error, OSError), closing(_lock_file(path, 0)):
                    for orphan in directory.glob(f"{path.stem}_*"):
                        shutil.rmtree(orphan)
                    path.unlink()

    def close(self) -> None:
        self._connection.close()
        self._path.unlink(missing_ok=True)


def _read_migrated_file(path: Path) -> bytes:
    """Return the committed content of the database `path`, and remove its files."""
    # The migration may have left a connection open, with rows that are only in its WAL file.
    copy_path = path.with_name("copy.db")
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(copy_path)) as copy:
        source.execute("PRAGMA schema_version")  # Raises if it is locked; `backup` would hang.
        source.backup(copy)
    content = copy_path.read_bytes()
    for file in path.parent.iterdir():
        file.unlink()
    return content


def lock_scratch_directories() -> None:
    """Acquire `_OwnerLock`, so that other searches do not remove this search's directories."""
    with suspend_patches():
        scratch.get_search_resource("sqlite lock", None, _OwnerLock)


def write_migrated_file(migrate: Callable[[str], object], url: str) -> None:
    """Write the database file that `migrate(url)` produces.

    Only the first call in a search runs `migrate`. Later calls write the cached content.
    """
    path = Path(url.removeprefix("sqlite:///"))
    database_number = path.parent.name.rpartition("_")[2]
    templates, key = scratch.get_templates(), (database_number, scratch.identify_schema(migrate))
    if key not in templates:
        migrate(url)
        with suspend_patches():
            templates[key] = _read_migrated_file(path)
    path.write_bytes(templates[key])
