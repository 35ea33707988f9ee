"""Executes a connection's statements as steps, and waits for their locks in virtual time."""

from __future__ import annotations

import inspect
import itertools
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from retrylab.core.stores.sql_statement import (
    MAX_TRACED_ROWS,
    Statement,
    format_literal,
    format_rows,
    parse_statement,
)
from retrylab.core.stores.sqlite.functions import UNTRUSTED_FUNCTION_ERROR
from retrylab.core.stores.sqlite.link import Link
from retrylab.core.stores.sqlite.tables import read_tables
from retrylab.core.trace import format_count

_LEGACY_TRANSACTION_CONTROL = getattr(sqlite3, "LEGACY_TRANSACTION_CONTROL", -1)
_LOCKED_MESSAGE = "database is locked"
_unguarded_execute = inspect.unwrap(sqlite3.Cursor.execute)


class StatementResult(NamedTuple):
    rows: Sequence[Any] | None = None
    """The rows, or None if the statement has no result columns."""
    row_count: int = -1
    """The number of changed rows, or -1 if the statement is not an INSERT, UPDATE or DELETE."""

    def format_text(self) -> str:
        """Return the result as it appears in the trace."""
        if self.rows is not None:
            return format_rows(list(itertools.islice(self.rows, MAX_TRACED_ROWS)), len(self.rows))
        return format_count(self.row_count, "row") if self.row_count >= 0 else "done"


Attempt = Callable[[], StatementResult | None]
"""A function that executes a statement once, without waiting for a lock."""


class DriverSession:
    """The simulated state of one connection.

    Methods take the connection as a parameter. A reference to it would form a cycle, and an
    unreferenced connection must close and release its locks immediately.
    """

    def __init__(
        self, link: Link, session_id: int, timeout_seconds: float, records_tables: bool
    ) -> None:
        self.link, self.session_id = link, session_id
        self.is_detached = False
        """Whether the run has ended, after which nothing is sent to `link`."""
        self.is_executing_internal_sql = False
        self.may_have_other_databases = False
        """Whether a table name may refer to a temporary or an attached database."""
        self.active_statements: WeakSet[ActiveStatement] = WeakSet()
        self._timeout_ms = round(timeout_seconds * 1000)
        self._has_read = self._has_written = False
        self._records_tables = records_tables

    def execute_internal_sql(self, connection: sqlite3.Connection, sql: str, *args: Any) -> Any:
        """Execute `sql` with `args` on `connection` without a step, and return a plain cursor."""
        self.is_executing_internal_sql = True
        try:
            return _unguarded_execute(sqlite3.Cursor(connection), sql, *args)
        finally:
            self.is_executing_internal_sql = False

    def has_transaction(self, connection: sqlite3.Connection) -> bool:
        """Return whether `connection` is in a transaction, or an active write defers its commit."""
        return connection.in_transaction or (
            bool(self.active_statements)
            and any(active.is_write for active in self.active_statements)
        )

    def execute_statement(
        self, connection: sqlite3.Connection, sql: str, parameters: Any, attempt: Attempt
    ) -> bool:
        """Take the step for `sql`, and call `attempt` until `connection` acquires its locks.

        `parameters` are only for the trace. Returns whether a fault has dropped the reply.
        """
        if self.is_detached:
            # This raises: a later run rejects the stale connection, and otherwise sqlite3 reports
            # that it is closed.
            attempt()
            return False
        statement = parse_statement(sql)
        if statement.verb == "ATTACH" or (statement.verb == "CREATE" and "temp" in sql.lower()):
            self.may_have_other_databases = True
        commits = statement.verb == "COMMIT" or (statement.is_write and _is_autocommit(connection))
        execution_id = self.link.call_method(
            "begin_statement", self.session_id, sql, _copy_parameters(parameters), commits
        )
        if statement.verb == "PRAGMA" and "busy_timeout" in sql.lower():
            attempt = partial(self._execute_busy_timeout_pragma, connection, attempt)
        self._has_read = self._has_read and connection.in_transaction
        self._has_written = self._has_written and connection.in_transaction
        try:
            result = self._retry_while_locked(connection, statement, execution_id, attempt)
        except Exception as error:
            self._finish_statement(
                connection, execution_id, f"error: {error}", changed=False, failed=True
            )
            raise
        self._has_read = connection.in_transaction and (self._has_read or not statement.is_setup)
        self._has_written = self._has_written or statement.is_write
        return self._finish_statement(
            connection,
            execution_id,
            result.format_text() if result else "done",
            changed=result is not None and result.row_count != 0,
            failed=False,
        )

    def finish_active_statement(self, active: ActiveStatement) -> None:
        """Release the locks of `active`, and wait to commit if it has deferred an autocommit."""
        assert active.cursor
        connection = active.cursor.connection
        if (
            not active.is_write
            or connection.in_transaction
            or sum(other.is_write for other in self.active_statements) > 1
        ):
            active.release_locks()
            return
        # An autocommit that fails is rolled back, whereas an explicit COMMIT can be retried.
        self.execute_internal_sql(connection, "BEGIN")
        active.release_locks()

        def commit_transaction() -> None:
            self.execute_internal_sql(connection, "COMMIT")

        try:
            # The empty statement takes no step.
            self.execute_statement(connection, "", (), commit_transaction)
        except sqlite3.Error:
            self.roll_back_transaction(connection)
            self.link.notify_method("record_lock_release", self.session_id, False)
            raise

    def roll_back_transaction(self, connection: sqlite3.Connection) -> None:
        """Roll back the transaction of `connection`, if any, without taking a step."""
        with suppress(sqlite3.ProgrammingError):  # The connection is closed.
            sqlite3.Connection.rollback(connection)

    def release_all_locks(self, connection: sqlite3.Connection) -> None:
        """Discard the uncommitted writes and the locks of `connection`, as a process exit does."""
        with suppress(sqlite3.ProgrammingError):  # The connection is closed.
            if self.has_transaction(connection) and not connection.in_transaction:
                self.execute_internal_sql(connection, "BEGIN")
        for active in list(self.active_statements):
            active.release_locks()
        self.roll_back_transaction(connection)

    def _finish_statement(
        self,
        connection: sqlite3.Connection,
        execution_id: int,
        result_text: str,
        *,
        changed: bool,
        failed: bool,
    ) -> bool:
        in_transaction = self.has_transaction(connection)
        pending_tables = None
        self._has_written = self._has_written and in_transaction
        # The transaction already holds the write lock, so reading takes no further lock.
        if self._records_tables and self._has_written:
            pending_tables = read_tables(connection, partial(self.execute_internal_sql, connection))
        reply_lost: bool = self.link.call_method(
            "finish_statement",
            execution_id,
            result_text,
            in_transaction,
            changed,
            failed,
            pending_tables,
        )
        return reply_lost

    def _retry_while_locked(
        self,
        connection: sqlite3.Connection,
        statement: Statement,
        execution_id: int,
        attempt: Attempt,
    ) -> StatementResult | None:
        """Call `attempt` until it succeeds or the timeout expires, like SQLite's busy handler."""
        remaining_ms = self._timeout_ms
        while True:
            try:
                return self._call_with_trusted_functions(connection, attempt)
            except sqlite3.OperationalError as error:
                if (
                    remaining_ms <= 0
                    or not _is_lock_conflict(error)
                    or self._is_lock_upgrade_refused(connection, statement)
                ):
                    raise
            remaining_ms = self.link.call_method("wait_for_lock_change", execution_id, remaining_ms)

    def _is_lock_upgrade_refused(
        self, connection: sqlite3.Connection, statement: Statement
    ) -> bool:
        """Return whether `statement` failed to upgrade a read lock of `connection` to a write lock.

        Waiting for the upgrade could deadlock, so SQLite fails immediately. In contrast, it waits
        for the lock that a commit requires.
        """
        holds_read_lock = self._has_read or bool(self.active_statements)
        if not holds_read_lock or not (statement.is_write or statement.verb == "BEGIN"):
            return False
        if connection.in_transaction:
            return True
        # The statement includes its commit, so test the upgrade separately.
        try:
            self.execute_internal_sql(connection, "BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
        self.execute_internal_sql(connection, "ROLLBACK")
        return False

    def _call_with_trusted_functions(
        self, connection: sqlite3.Connection, attempt: Attempt
    ) -> StatementResult | None:
        """Call `attempt`, and allow the schema to use the replacements of built-in functions.

        sqlite3 cannot mark a function as innocuous, which the built-in functions are.
        """
        try:
            return attempt()
        except sqlite3.DatabaseError as error:
            if not UNTRUSTED_FUNCTION_ERROR.search(str(error)):
                raise
        self.execute_internal_sql(connection, "PRAGMA trusted_schema = ON")
        try:
            return attempt()
        finally:
            self.execute_internal_sql(connection, "PRAGMA trusted_schema = OFF")

    def _execute_busy_timeout_pragma(
        self, connection: sqlite3.Connection, attempt: Attempt
    ) -> StatementResult | None:
        """Call `attempt`, whose `PRAGMA busy_timeout` reads or sets the simulated timeout.

        The real timeout is then reset to 0, because SQLite must never wait in real time.
        """
        execute_sql = partial(self.execute_internal_sql, connection)
        execute_sql(f"PRAGMA busy_timeout = {self._timeout_ms}")
        try:
            return attempt()
        finally:
            (self._timeout_ms,) = execute_sql("PRAGMA busy_timeout").fetchone()
            execute_sql("PRAGMA busy_timeout = 0")


class ActiveStatement:
    """Holds the locks of a statement whose rows are buffered, until all of them are fetched.

    It leaves a real statement without side effects unfinished on the same connection, so SQLite
    applies its own rules for an unfinished read or write.
    """

    cursor: sqlite3.Cursor | None = None

    def __init__(
        self, session: DriverSession, connection: sqlite3.Connection, *, is_write: bool
    ) -> None:
        self._session, self.is_write = session, is_write
        # SQLite counts the pragma as a write, even though it only reads the mode.
        sql = "PRAGMA main.journal_mode" if is_write else "SELECT count(*) FROM main.sqlite_master"
        self.cursor = session.execute_internal_sql(connection, sql)
        session.active_statements.add(self)

    def release_locks(self) -> None:
        """Finish the statement. Raises `OperationalError` if a deferred autocommit then fails."""
        session, cursor = self._session, self.cursor
        if not cursor:
            return
        self.cursor, connection, committed = None, cursor.connection, False
        session.active_statements.discard(self)
        if session.is_detached:
            return
        try:
            if self.is_write:
                cursor.fetchall()
                committed = not session.has_transaction(connection)
            elif connection.in_transaction:
                return  # The transaction keeps the read lock.
        except sqlite3.ProgrammingError:  # The connection is closed.
            committed = self.is_write
        del cursor
        session.link.notify_method("record_lock_release", session.session_id, committed)

    def __del__(self) -> None:
        try:
            self.release_locks()
        except sqlite3.OperationalError as error:
            self._session.link.notify_method(
                "request_stop",
                "An SQLite cursor was discarded with unread RETURNING rows, and its autocommit "
                f"failed ({error}). The simulator cannot wait for a lock in a finalizer. Fetch all "
                "rows, or close the cursor.",
            )


def has_legacy_transaction_control(connection: sqlite3.Connection) -> bool:
    """Return whether `isolation_level`, not `autocommit`, controls `connection`'s transactions."""
    autocommit = getattr(connection, "autocommit", _LEGACY_TRANSACTION_CONTROL)
    return bool(autocommit == _LEGACY_TRANSACTION_CONTROL)


def _is_autocommit(connection: sqlite3.Connection) -> bool:
    """Return whether a write on `connection` would commit immediately."""
    if connection.in_transaction:
        return False
    return connection.isolation_level is None or not has_legacy_transaction_control(connection)


def _is_lock_conflict(error: sqlite3.OperationalError) -> bool:
    # A COMMIT with an unfinished write has the same code, with another message.
    is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
    return is_busy and str(error) == _LOCKED_MESSAGE


class _FormattedValue(NamedTuple):
    """A picklable substitute for a parameter of an arbitrary type."""

    text: str

    def __str__(self) -> str:
        return self.text


def _copy_parameters(parameters: Any) -> list[object] | dict[str, object]:
    """Return a picklable copy of `parameters` that has the same text in the trace."""
    if isinstance(parameters, (tuple, list, Sequence)):
        return [_copy_value(value) for value in parameters]
    if isinstance(parameters, Mapping):
        return {name: _copy_value(value) for name, value in parameters.items() if type(name) is str}
    return []


def _copy_value(value: object) -> object:
    if value is None or type(value) in (int, float, str):
        return value
    # The text of a memoryview contains its address, which differs between runs.
    return _FormattedValue(format_literal(bytes(value) if type(value) is memoryview else value))
