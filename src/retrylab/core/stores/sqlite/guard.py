"""Restricts sqlite3, which opens files from C, to the world's databases and scratch files.

This module is imported while sqlite3 is being patched, which can happen during the import of a
sibling module. So it imports its siblings only when it needs them.
"""

from __future__ import annotations

import gc
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote_to_bytes, urlsplit

from retrylab.core.stores.sqlite.link import Link

_Function = Callable[..., Any]


def parse_database_file(database: Any, *args: Any, **options: Any) -> tuple[str | None, bool]:
    """Return the file that `sqlite3.connect(database)` would open, and whether it is writable.

    The file is None for an in-memory or temporary database.
    """
    name, query = os.fsdecode(database), {}
    # Most SQLite builds interpret a `file:` URI even without `uri=True`.
    if name.startswith("file:"):
        parts = urlsplit(name)
        query = dict(parse_qsl(parts.query))
        name = os.fsdecode(unquote_to_bytes(parts.path))
        if os.path.splitdrive(name[1:])[0]:  # A URI has a slash before a Windows drive.
            name = name[1:]
    if name in ("", ":memory:") or query.get("mode") == "memory" or query.get("vfs") == "memdb":
        return None, False
    return os.path.realpath(name), query.get("mode") != "ro"


class FileGuard:
    """Validates the SQLite file accesses of one process in one run.

    A failed check halts the run before a real file can be modified.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._allowed_connection_ids: set[int] = set()
        """The `id()` of each checked connection. Connections do not support weak references."""

    def open_connection(self, connect: _Function, /, *args: Any, **kwargs: Any) -> Any:
        """Return a traced `Connection` for a database of the world, or else call `connect`."""
        file, writable = parse_database_file(*args, **kwargs)
        if file and self.link.call_method("classify_file", file, writable) == "world":
            from retrylab.core.stores.sqlite.connection import open_connection

            return open_connection(self.link, file, *args, **kwargs)
        return connect(*args, **kwargs)

    def create_directory(self, mkdtemp: _Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call `mkdtemp`, and register the new directory as scratch."""
        directory = mkdtemp(*args, **kwargs)
        self.link.notify_method(
            "add_scratch_directory", str(Path(os.fsdecode(directory)).resolve())
        )
        return directory

    def check_database_open(self, connection: Any, /, *args: Any, **kwargs: Any) -> None:
        self._check_file(connection, "open", *parse_database_file(*args, **kwargs))
        self._allowed_connection_ids.add(id(connection))

    def check_connection_use(self, receiver: Any, /, *args: Any, **kwargs: Any) -> None:
        """Check the files of `receiver`'s connection, if it was opened before the run."""
        connection = _get_connection(receiver)
        if id(connection) in self._allowed_connection_ids:
            return
        if _is_world_connection(connection):
            self.link.call_method("reject_stale_connection")
        # The query passes through this check again.
        self._allowed_connection_ids.add(id(connection))
        try:
            databases = sqlite3.Cursor(connection).execute("PRAGMA database_list").fetchall()
        finally:
            self._allowed_connection_ids.remove(id(connection))
        for _, _, name in databases:
            action = "use a connection from before the run to"
            self._check_file(connection, action, *parse_database_file(name))
        self._allowed_connection_ids.add(id(connection))

    def check_statement(self, receiver: Any, sql: Any = "", parameters: Any = (), /) -> None:
        """Check the connection of `receiver`, and any file that `sql` opens."""
        self.check_connection_use(receiver)
        if _may_open_file(sql):
            self._check_opened_file(receiver, sql, parameters)

    def check_batch(self, receiver: Any, sql: Any = "", parameter_sets: Any = (), /) -> None:
        # `parameter_sets` may be an iterator, so a file name that is a parameter is rejected.
        self.check_statement(receiver, sql)

    def check_script(self, receiver: Any, script: Any = "", /) -> None:
        self.check_connection_use(receiver)
        if _may_open_file(script):
            from retrylab.core.stores.sqlite.script import split_script

            for sql in split_script(script):
                self._check_opened_file(receiver, sql, ())

    def check_backup(self, source: Any, /, target: Any = None, **options: Any) -> None:
        if isinstance(target, sqlite3.Connection):
            self.check_connection_use(target)

    def check_attribute_change(self, connection: Any, name: str, value: object, /) -> None:
        if name in ("isolation_level", "autocommit"):  # Setting either can commit.
            self.check_connection_use(connection)

    def _check_opened_file(self, receiver: Any, sql: str, parameters: Any) -> None:
        from retrylab.core.stores.sqlite.script import find_opened_file

        try:
            name = find_opened_file(sql, parameters)
        except sqlite3.Error as error:
            self.link.call_method(
                "halt_run",
                f"The file name in the SQLite statement {sql.strip()!r:.200} cannot be checked "
                f"({error}). It must be a string literal, or a parameter of `execute`.",
            )
            raise
        if name is not None:
            self._check_file(_get_connection(receiver), "open", *parse_database_file(name))

    def _check_file(self, connection: Any, action: str, file: str | None, writable: bool) -> None:
        """Halt the run unless `connection` may access `file`. `action` is for the message."""
        kind = file and self.link.call_method("classify_file", file, writable)
        if kind == "world" and not _is_world_connection(connection):
            self.link.call_method(
                "halt_run", "A connection to world.database must be opened with sqlite3.connect."
            )
        if kind == "real" and writable:
            self.link.call_method(
                "halt_run",
                f"This code tried to {action} the SQLite file {file}, but a simulated run must not "
                "access a real database. Use the path of world.database(schema).",
            )


def _get_connection(receiver: Any) -> Any:
    """Return the connection of `receiver`, which is a cursor, a blob or a connection."""
    if isinstance(receiver, sqlite3.Cursor):
        return receiver.connection
    if isinstance(receiver, sqlite3.Blob):  # A blob has no attribute for its connection.
        referents = gc.get_referents(receiver)
        return next(value for value in referents if isinstance(value, sqlite3.Connection))
    return receiver


def _is_world_connection(connection: sqlite3.Connection) -> bool:
    return hasattr(connection, "detach_from_run")


def _may_open_file(sql: object) -> bool:
    """Return whether `sql` contains a keyword that opens a file. This is a fast prefilter."""
    text = sql.upper() if isinstance(sql, str) else ""
    return "ATTACH" in text or "VACUUM" in text


def _call_after_check(
    check: _Function, guard: FileGuard, original: _Function, /, *args: Any, **kwargs: Any
) -> Any:
    check(guard, *args, **kwargs)
    return original(*args, **kwargs)


def iter_interceptions() -> Iterator[tuple[Any, str, _Function]]:
    """Yield each `(target, name, handler)` that a process must install.

    A call of `target.name(*args)` must become `handler(guard, original, *args)`.
    """
    connection_class, cursor_class = sqlite3.Connection, sqlite3.Cursor
    checks: list[tuple[type, str, _Function]] = [
        (connection_class, "__init__", FileGuard.check_database_open),
        (connection_class, "__setattr__", FileGuard.check_attribute_change),
        (connection_class, "backup", FileGuard.check_backup),
    ]
    for target in (connection_class, cursor_class):
        checks.append((target, "execute", FileGuard.check_statement))
        checks.append((target, "executemany", FileGuard.check_batch))
        checks.append((target, "executescript", FileGuard.check_script))
    for name in ("cursor", "commit", "__exit__", "blobopen"):
        checks.append((connection_class, name, FileGuard.check_connection_use))
    for name in ("write", "__setitem__"):
        checks.append((sqlite3.Blob, name, FileGuard.check_connection_use))
    yield tempfile, "mkdtemp", FileGuard.create_directory
    yield sqlite3, "connect", FileGuard.open_connection
    for cls, name, check in checks:
        yield cls, name, partial(_call_after_check, check)
