"""The interface of the object that `world.database` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

Parameters = Sequence[Any] | Mapping[str, Any]
Schema = str | Callable[[str], object]
"""SQL statements, or a function that migrates the database at the URL that it receives."""


class Database(Protocol):
    """A scratch database that exists for one schedule. Connect to it with its standard driver."""

    url: str
    """The connection URL, such as "sqlite:////tmp/…/scratch.db" or "postgresql://…/retrylab_…"."""

    @property
    def path(self) -> str:
        """Return the file path of the database, which must be an SQLite database."""

    def query(self, sql: str, parameters: Parameters = ()) -> list[tuple[Any, ...]]:
        """Run `sql` with `parameters` on committed data, without faults or events, and return the
        rows.
        """
