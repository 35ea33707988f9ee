"""Transaction tools on real SQLite. Only committed changes survive an instance's crash."""

import sqlite3
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from retrylab.tools.declaration import Context, ToolError, tool

_FORBIDDEN_ACTIONS = (
    sqlite3.SQLITE_ATTACH,
    sqlite3.SQLITE_PRAGMA,
    sqlite3.SQLITE_SAVEPOINT,
    sqlite3.SQLITE_TRANSACTION,
)
_MAX_INSTRUCTIONS = 1_000_000


class _Connection(sqlite3.Connection):
    def close(self) -> None:
        # SQLite defers the close, and keeps its lock, while any statement is referenced. A sampled
        # stack frame can hold a reference for milliseconds of real time, which can be minutes of
        # virtual time.
        with suppress(sqlite3.ProgrammingError):  # The connection is already closed.
            self.rollback()
        super().close()


class Database:
    """A context manager for a temporary SQLite database that is initialized by `script`.

    Pass it to the tools with `tool_app(..., shared=database)`.
    """

    def __init__(self, script: str) -> None:
        self._script = script
        self._connections: list[sqlite3.Connection] = []

    def __enter__(self) -> Self:
        self._directory = tempfile.TemporaryDirectory(prefix="retrylab-")
        self._query_connection = self.open_connection()
        try:
            self._query_connection.executescript(self._script)
        except sqlite3.Error:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for connection in self._connections:
            connection.close()
        self._directory.cleanup()

    def open_connection(self) -> sqlite3.Connection:
        # timeout=0, because SQLite waits for a lock in real time and would block the simulation.
        path = Path(self._directory.name, "lab.db")
        connection = sqlite3.connect(path, timeout=0, isolation_level=None, factory=_Connection)
        connection.execute("PRAGMA synchronous = OFF")
        self._connections.append(connection)
        return connection

    def query(self, sql: str) -> list[Any]:
        """Return the rows of `sql`, run on a separate connection that sees only committed data."""
        return self._query_connection.execute(sql).fetchall()


@tool(kind="stateful", opens_session=True)
async def begin_transaction(context: Context) -> sqlite3.Connection:
    """Open a transaction, which keeps other writers out. Closing the session rolls it back."""
    await context.process.step("BEGIN")
    connection: sqlite3.Connection = context.shared.open_connection()
    try:
        connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        connection.close()
        raise ToolError("Another transaction is open.", code="locked", status=429) from None
    context.process.on_crash(connection.close)
    return connection


@tool(kind="stateful", session=begin_transaction)
async def execute_sql(
    context: Context, sql: str, parameters: tuple[int | float | str | None, ...] = ()
) -> list[list[Any]]:
    """Run one statement, with a parameter for each `?`, and return its rows."""
    connection = _get_open_transaction(context)
    await context.process.step("".join(sql.split()[:1]).upper()[:12] or "SQL")
    connection.set_authorizer(_authorize_action)
    connection.set_progress_handler(lambda: 1, _MAX_INSTRUCTIONS)
    try:
        return [list(row) for row in connection.execute(sql, parameters)]
    except (sqlite3.Error, OverflowError) as error:
        code = "constraint" if isinstance(error, sqlite3.IntegrityError) else "bad-sql"
        raise ToolError(str(error), code=code) from None
    finally:
        connection.set_authorizer(None)


@tool(kind="stateful", session=begin_transaction)
async def commit(context: Context) -> None:
    """Make the transaction's changes last."""
    connection = _get_open_transaction(context)
    await context.process.step("COMMIT")
    connection.execute("COMMIT")


def _authorize_action(action: int, *details: object) -> int:
    return sqlite3.SQLITE_DENY if action in _FORBIDDEN_ACTIONS else sqlite3.SQLITE_OK


def _get_open_transaction(context: Context) -> sqlite3.Connection:
    connection: sqlite3.Connection = context.state
    if not connection.in_transaction:
        raise ToolError("This session's transaction is over.", code="no-transaction")
    return connection
