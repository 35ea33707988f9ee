"""A world's SQLite database, which is a file in a new temporary directory."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from retrylab.core.clients.database import Parameters, Schema
from retrylab.core.execution.sql_tables import Tables
from retrylab.core.stores.sqlite.connection import open_connection
from retrylab.core.stores.sqlite.tables import read_tables
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.sql.session import ScratchDatabase
from retrylab.sim.sql.sqlite_service import InProcessLink, get_sqlite_service

_OBSERVER_TIMEOUT_SECONDS = 3600


class SqliteDatabase(ScratchDatabase):
    path = ""
    _directory: Path | None = None

    def create_database(self, schema: Schema, server: str) -> None:
        service = self._service = get_sqlite_service(cast(VirtualLoop, self.schedule.loop))
        self._directory = Path(tempfile.gettempdir(), self.name).resolve()
        self._directory.mkdir(mode=0o700)
        self.path = str(self._directory / "scratch.db")
        self.url = f"sqlite:///{self.path}"
        if callable(schema):
            schema(self.url)
        service.databases[self.path] = self
        self._observer = open_connection(
            InProcessLink(service),
            self.path,
            self.path,
            _OBSERVER_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        service.sessions[self._observer.session.session_id].is_observer = True
        if isinstance(schema, str):
            self._observer.executescript(schema)

    def query(self, sql: str, parameters: Parameters = ()) -> list[tuple[Any, ...]]:
        rows: list[tuple[Any, ...]] = self._observer.execute(sql, parameters).fetchall()
        return rows

    def read_committed_tables(self) -> Tables | None:
        if not self._directory or not Path(self.path).exists():
            return None
        # A connection that stayed open would prevent a change from WAL to another journal mode.
        with closing(sqlite3.connect(self.path, timeout=0)) as connection:
            return read_tables(connection, connection.execute)

    def close(self) -> None:
        self.closed = True
        if self._directory:
            self._service.close_connections(self)
            shutil.rmtree(self._directory, ignore_errors=True)
