"""The remote method through which a child's SQLite driver calls the run's `SqliteService`."""

from __future__ import annotations

from typing import Any

from retrylab.sim.loop import VirtualLoop


class SqliteMethods:
    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop

    def invoke_sqlite_method(self, name: str, *args: Any) -> Any:
        """Call the method `name` of the run's `SqliteService` with `args`."""
        from retrylab.sim.sql.sqlite_service import get_sqlite_service  # This imports sqlite3.

        return getattr(get_sqlite_service(self._loop), name)(*args)
