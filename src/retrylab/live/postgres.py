"""A world's PostgreSQL database in a live run, where the server uses its own clock."""

from __future__ import annotations

import asyncio
from typing import Any, cast

import psycopg

from retrylab.core.clients.database import Parameters, Schema
from retrylab.live.loop import RealLoop
from retrylab.sim.postgres.database import PostgresDatabase
from retrylab.sim.postgres.server import convert_to_libpq_url

_USE_REAL_CLOCK_SQL = "".join(
    f"CREATE OR REPLACE FUNCTION retrylab.{name}() RETURNS timestamptz {volatility} "
    f"LANGUAGE sql AS 'SELECT pg_catalog.{name}()';"
    for name, volatility in (
        ("now", "STABLE"),
        ("statement_timestamp", "STABLE"),
        ("clock_timestamp", "VOLATILE"),
    )
)
_NOTIFICATION_POLL_SECONDS = 0.05


class LivePostgresDatabase(PostgresDatabase):
    """A database to which processes connect through the proxy, and the scenario directly."""

    def create_database(self, schema: Schema, server: str) -> None:
        super().create_database(schema, server)
        assert self.scheduler
        self.scheduler.storage.control.fetch_rows(_USE_REAL_CLOCK_SQL)
        self._poll_notifications()

    def _poll_notifications(self) -> None:
        """Deliver the scenario's notifications. The proxy only reads them after an action."""
        if self.scheduler and self.sessions and self.scheduler.storage.has_asynchronous_messages:
            self.sessions[0].submit_action(lambda: None)
        self.schedule.call_later(_NOTIFICATION_POLL_SECONDS, self._poll_notifications)

    def audit_definitions(self) -> None:
        """Skip the audit, because a definition may use the real clock in a live run."""

    def query(self, sql: str, parameters: Parameters = ()) -> list[tuple[Any, ...]]:
        if self._observer is None or self._observer.closed:
            self._observer = psycopg.connect(convert_to_libpq_url(self.url), autocommit=True)
        # The statement may wait for a lock of a process, which needs the loop to release it.
        execution = asyncio.to_thread(self._observer.execute, sql.encode(), parameters or None)
        cursor = cast(RealLoop, self.schedule.loop).run_coroutine(execution)
        return cursor.fetchall() if cursor.description else []
