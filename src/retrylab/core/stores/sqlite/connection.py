"""Real sqlite3 connections and cursors, whose statements are steps."""

from __future__ import annotations

import inspect
import itertools
import sqlite3
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal, Self

from retrylab.core.stores.sql_statement import parse_statement
from retrylab.core.stores.sqlite.functions import install_deterministic_functions
from retrylab.core.stores.sqlite.link import Link
from retrylab.core.stores.sqlite.script import split_script
from retrylab.core.stores.sqlite.session import (
    ActiveStatement,
    DriverSession,
    StatementResult,
    has_legacy_transaction_control,
)
from retrylab.core.stores.sqlite.thread_check import get_thread_id

_LockKind = Literal["read", "write"] | None

_POSITIONAL_OPTIONS = (
    "detect_types",
    "isolation_level",
    "check_same_thread",
    "factory",
    "cached_statements",
    "uri",
)
# The methods that need only the thread check. Some depend on Python's version or build.
_THREAD_CHECKED_METHODS = (
    "backup",
    "blobopen",
    "create_aggregate",
    "create_collation",
    "create_function",
    "create_window_function",
    "deserialize",
    "enable_load_extension",
    "getconfig",
    "getlimit",
    "load_extension",
    "serialize",
    "set_progress_handler",
    "setconfig",
    "setlimit",
)
_MAX_CACHED_STATEMENTS = 512
# The guard checks each statement of the cursor instead.
_create_unguarded_cursor = inspect.unwrap(sqlite3.Connection.cursor)

_connections: dict[int, weakref.ref[Connection]] = {}
"""Maps a session ID to its connection, if this process has the connection."""
_lock_kinds: dict[str, _LockKind] = {}
"""The cache of `_get_lock_kind`, by SQL text, for connections with only a main database."""


def open_connection(
    link: Link, path: str, /, database: Any, timeout: float = 5.0, *args: Any, **options: Any
) -> Connection:
    """Open the world's database at `path`. The other parameters are those of `sqlite3.connect`."""
    options |= zip(_POSITIONAL_OPTIONS, args, strict=False)
    factory = _combine_classes(options.pop("factory", sqlite3.Connection), Connection)
    connection: Connection = factory.__new__(factory)
    session_id, records_tables = link.call_method("open_session", path)
    session = connection.session = DriverSession(link, session_id, timeout, records_tables)
    # The check is emulated, because the simulator rolls back a killed process from another thread.
    if options.pop("check_same_thread", True):
        connection.owner_thread_id = get_thread_id()
    _connections[session.session_id] = weakref.ref(
        connection, partial(_unregister_connection, session)
    )
    factory.__init__(connection, database, timeout=0, check_same_thread=False, **options)
    # This fails if the file is locked, or if the connection starts in a transaction.
    with suppress(sqlite3.OperationalError):
        session.execute_internal_sql(connection, "PRAGMA synchronous = OFF")
    install_deterministic_functions(connection)
    return connection


def find_connection(session_id: int) -> Connection | None:
    """Return the connection of `session_id`, or None if it is freed or in another process."""
    reference = _connections.get(session_id)
    return reference() if reference else None


def _unregister_connection(session: DriverSession, reference: object) -> None:
    del _connections[session.session_id]
    session.link.notify_method("record_lock_release", session.session_id, False)


@cache
def _combine_classes(user_class: type, traced_class: type) -> Any:
    """Return a subclass of both `user_class`, such as Django's cursor, and `traced_class`.

    The methods of `user_class` take precedence, and their `super()` calls reach `traced_class`.
    """
    if issubclass(traced_class, user_class):
        return traced_class
    if issubclass(user_class, traced_class):
        return user_class
    return type(user_class.__name__, (user_class, traced_class), {})


class Connection(sqlite3.Connection):
    """A sqlite3 connection that executes every statement through its `session`."""

    session: DriverSession
    owner_thread_id: int | None = None
    """The only thread that may use the connection, or None if `check_same_thread` is false."""

    def check_thread(self) -> None:
        """Raise sqlite3's error if `check_same_thread` forbids a call on the current thread."""
        if self.owner_thread_id is not None and self.owner_thread_id != get_thread_id():
            # Real thread IDs would differ between runs.
            raise sqlite3.ProgrammingError(
                "SQLite objects created in a thread can only be used in that same thread. "
                "The object was created in thread id 1 and this is thread id 2."
            )

    def detach_from_run(self) -> None:
        """Close the connection at the end of its run, from any thread."""
        self.session.is_detached = True
        # The entry's callback refers to the run, which may refer to this connection.
        del _connections[self.session.session_id]
        self.owner_thread_id = None
        for active in list(self.session.active_statements):
            active.release_locks()
        sqlite3.Connection.close(self)

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        self.check_thread()
        return _create_unguarded_cursor(self, _combine_classes(factory, Cursor))

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return Connection.cursor(self).execute(sql, parameters)

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Any:
        return Connection.cursor(self).executemany(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return Connection.cursor(self).executescript(script)

    def commit(self) -> None:
        self.check_thread()
        if self.session.execute_statement(self, "COMMIT", (), super().commit):
            raise _create_io_error()

    def rollback(self) -> None:
        self.check_thread()
        if not self.session.is_detached:
            self.session.execute_statement(self, "ROLLBACK", (), super().rollback)

    def close(self) -> None:
        self.check_thread()
        session = self.session
        # A deferred autocommit could not be rolled back after the close, so it commits now.
        for active in list(session.active_statements):
            if active.is_write:
                session.finish_active_statement(active)
        # Roll back first: SQLite defers the close while any statement is referenced.
        session.roll_back_transaction(self)
        super().close()
        if not session.is_detached:
            session.link.notify_method("close_session", session.session_id)

    def set_authorizer(self, authorizer_callback: Any) -> None:
        self.check_thread()
        super().set_authorizer(_skip_internal_sql(self.session, authorizer_callback))

    def set_trace_callback(self, trace_callback: Any) -> None:
        self.check_thread()
        super().set_trace_callback(_skip_internal_sql(self.session, trace_callback))

    def __exit__(self, error_type: object, *error: object) -> Literal[False]:
        if error_type is not None:
            Connection.rollback(self)
            return False
        try:
            Connection.commit(self)
        except sqlite3.Error:
            Connection.rollback(self)
            raise
        return False


def _add_thread_check(name: str) -> None:
    """Override the method `name` of `Connection` with one that first checks the thread."""

    def call_with_thread_check(self: Connection, /, *args: Any, **kwargs: Any) -> Any:
        self.check_thread()
        return getattr(super(Connection, self), name)(*args, **kwargs)

    setattr(Connection, name, call_with_thread_check)


for _name in _THREAD_CHECKED_METHODS:
    if hasattr(sqlite3.Connection, _name):
        _add_thread_check(_name)


def _skip_internal_sql(session: DriverSession, callback: Callable[..., Any] | None) -> Any:
    """Return a wrapper of `callback` that is not called for the internal SQL of `session`."""
    if callback is None:
        return None
    return lambda *args: sqlite3.SQLITE_OK if session.is_executing_internal_sql else callback(*args)


def _create_io_error() -> sqlite3.OperationalError:
    """Return the error for a commit whose reply is dropped."""
    error = sqlite3.OperationalError("disk I/O error")
    error.sqlite_errorcode = sqlite3.SQLITE_IOERR
    error.sqlite_errorname = "SQLITE_IOERR"
    return error


class Cursor(sqlite3.Cursor):
    """A cursor that buffers all rows for the trace, and holds its locks until they are fetched."""

    connection: Connection
    _buffered_rows: deque[Any] = deque(maxlen=0)
    _active_statement: ActiveStatement | None = None
    _row_count_offset = 0
    """The number of rows that the current batch changed before its latest lock conflict."""

    @property
    def rowcount(self) -> int:
        return super().rowcount + self._row_count_offset

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        attempt = partial(self._execute_and_buffer_rows, sql, parameters)
        self._execute_step(sql, parameters, attempt)
        return self

    def executemany(self, sql: str, parameters: Iterable[Any], /) -> Self:
        pending_sets = deque(parameters)
        completed_row_count = 0

        def iterate_pending_sets() -> Iterator[Any]:
            nonlocal completed_row_count
            while pending_sets:
                yield pending_sets[0]
                pending_sets.popleft()
                completed_row_count = max(self.rowcount, 0)

        def resume_batch() -> StatementResult:
            """Execute the pending parameter sets. Skip those completed before a lock conflict."""
            self._row_count_offset = completed_row_count
            super(Cursor, self).executemany(sql, iterate_pending_sets())
            return StatementResult(None, self.rowcount)

        self._execute_step(sql, pending_sets[0] if len(pending_sets) == 1 else (), resume_batch)
        return self

    def executescript(self, script: str, /) -> Self:
        connection = self.connection
        isolation_level = connection.isolation_level
        if has_legacy_transaction_control(connection):
            Connection.commit(connection)
            connection.isolation_level = None
        try:
            for sql in split_script(script):
                Cursor.execute(self, sql)
            self._discard_rows()
        finally:
            if isolation_level is not None:
                connection.isolation_level = isolation_level
        return self

    def close(self) -> None:
        self.connection.check_thread()
        super().close()
        with suppress(sqlite3.OperationalError):  # sqlite3 ignores a failed autocommit here.
            self._discard_rows()

    def __next__(self) -> Any:
        for row in Cursor.fetchmany(self, 1):
            return row
        raise StopIteration

    def fetchone(self) -> Any:
        rows = Cursor.fetchmany(self, 1)
        return rows[0] if rows else None

    def fetchall(self) -> list[Any]:
        return Cursor.fetchmany(self, len(self._buffered_rows))

    def fetchmany(self, size: int | None = None) -> list[Any]:
        self.connection.check_thread()
        super().fetchone()  # Raises if the cursor or its connection is closed.
        buffered_rows = self._buffered_rows
        rows = list(itertools.islice(buffered_rows, self.arraysize if size is None else size))
        for _ in rows:
            buffered_rows.popleft()
        if not buffered_rows:
            self._finish_statement()
        row_factory: Any = self.row_factory
        return [row_factory(self, row) for row in rows] if row_factory else rows

    def _execute_step(
        self, sql: str, parameters: Any, attempt: Callable[[], StatementResult]
    ) -> None:
        connection = self.connection
        connection.check_thread()
        self._discard_rows()
        self._row_count_offset = 0
        if connection.session.execute_statement(connection, sql, parameters, attempt):
            self._discard_rows()
            raise _create_io_error()

    def _discard_rows(self) -> None:
        self._buffered_rows = Cursor._buffered_rows
        self._finish_statement()

    def _finish_statement(self) -> None:
        active, self._active_statement = self._active_statement, None
        if active and active.cursor:
            self.connection.session.finish_active_statement(active)

    def _execute_and_buffer_rows(self, sql: str, parameters: Any) -> StatementResult:
        super().execute(sql, parameters)
        if self.description is None:
            return StatementResult(None, self.rowcount)
        connection = self.connection
        lock_kind = _get_lock_kind(connection, sql, parameters)
        # This precedes the fetch, which would otherwise commit a write in autocommit mode.
        if lock_kind:
            active = ActiveStatement(connection.session, connection, is_write=lock_kind == "write")
            self._active_statement = active
        row_factory, self.row_factory = self.row_factory, None
        try:
            rows = deque(super().fetchall())
        except BaseException:
            self._release_locks()
            raise
        finally:
            self.row_factory = row_factory
        autocommits = parse_statement(sql).is_write and not connection.in_transaction
        # A single-row autocommit, such as an ORM's INSERT, commits within its step.
        if not rows or (autocommits and len(rows) == 1):
            self._release_locks()
        self._buffered_rows = rows
        return StatementResult(rows, self.rowcount)

    def _release_locks(self) -> None:
        active, self._active_statement = self._active_statement, None
        if active:
            active.release_locks()


def _get_lock_kind(connection: Connection, sql: str, parameters: Any) -> _LockKind:
    """Return the kind of lock that `sql` holds on the main database while it is unfinished."""
    statement = parse_statement(sql)
    if statement.is_write:
        return "write"
    if statement.verb == "EXPLAIN":
        return None
    if connection.session.may_have_other_databases:
        return _explain_lock_kind(connection, sql, parameters)
    if sql not in _lock_kinds:
        if len(_lock_kinds) >= _MAX_CACHED_STATEMENTS:
            _lock_kinds.clear()
        _lock_kinds[sql] = _explain_lock_kind(connection, sql, parameters)
    return _lock_kinds[sql]


def _explain_lock_kind(connection: Connection, sql: str, parameters: Any) -> _LockKind:
    """Return the kind of lock that the bytecode of `sql` takes on the main database."""
    explain_sql = "EXPLAIN " + sql.lstrip("; \t\r\n")
    text_factory, connection.text_factory = connection.text_factory, bytes
    try:
        program = connection.session.execute_internal_sql(connection, explain_sql, parameters)
        # The first operand of these opcodes is the index of a database, which is 0 for main.
        opcodes = {opcode for _, opcode, database_index, *_ in program if database_index == 0}
    finally:
        connection.text_factory = text_factory
    if b"JournalMode" in opcodes:
        return "write"
    return "read" if b"Transaction" in opcodes else None
