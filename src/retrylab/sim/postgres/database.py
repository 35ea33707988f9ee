"""A world's PostgreSQL database in one run: its URL and its sessions."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NoReturn
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import psycopg

from retrylab.core.clients.database import Parameters, Schema
from retrylab.core.execution.sql_tables import Tables
from retrylab.sim.postgres.audit import reject_real_time_definitions
from retrylab.sim.postgres.rewrite import UnsupportedSqlError
from retrylab.sim.postgres.scheduler import ScheduledSession, SessionScheduler, get_server_time
from retrylab.sim.postgres.server import PostgresServer, convert_to_libpq_url
from retrylab.sim.postgres.session import Client, PostgresSession
from retrylab.sim.postgres.storage import MigrationError, PostgresStorage
from retrylab.sim.postgres.tables import read_tables
from retrylab.sim.postgres.translator import ServerWideCommandError
from retrylab.sim.postgres.wire import ServerError
from retrylab.sim.sql import scratch
from retrylab.sim.sql.session import ScratchDatabase


class PostgresDatabase(ScratchDatabase):
    scheduler: SessionScheduler | None = None
    _observer: psycopg.Connection[Any] | None = None
    _session_count = 0

    @property
    def path(self) -> NoReturn:
        raise AttributeError("A PostgreSQL database has no `path` attribute. Use `url` instead.")

    def create_database(self, schema: Schema, server: str) -> None:
        parts = urlsplit(server)
        query_pairs = [pair for pair in parse_qsl(parts.query) if pair[0] != "dbname"]
        query = f"?{urlencode(query_pairs, quote_via=quote)}" if query_pairs else ""
        self.url = f"{parts.scheme}://{parts.netloc}/{self.name}{query}"
        halt_run = partial(self.schedule.termination.halt_run, "unsupported")
        # A migration runs once, so its clock must not depend on which schedule runs first.
        now = get_server_time() - (round(self.schedule.now * 1e6) if callable(schema) else 0)
        version = (server, scratch.get_schema_version(schema), None if callable(schema) else now)
        template_key = (self.lane, server, scratch.identify_schema(schema))
        try:
            admin = scratch.get_search_resource(server, None, partial(PostgresServer, server))
            storage = scratch.get_search_resource(
                self.name,
                version,
                partial(
                    PostgresStorage, admin, server, self.name, scratch.get_templates(), template_key
                ),
            )
            storage.prepare_database(schema, self.schedule.injector.plan.seed, now)
        except (UnsupportedSqlError, ServerWideCommandError) as error:
            halt_run(str(error))
        except MigrationError as error:
            raise error.cause from None
        except (psycopg.Error, ServerError, OSError) as error:
            halt_run(f"Could not create a scratch database: {' '.join(str(error).split())}")
        else:
            self.scheduler = SessionScheduler(self.schedule, storage)

    @property
    def sessions(self) -> tuple[ScheduledSession, ...]:
        return self.scheduler.sessions if self.scheduler else ()

    def query(self, sql: str, parameters: Parameters = ()) -> list[tuple[Any, ...]]:
        if self._observer is None or self._observer.closed:
            self._observer = psycopg.connect(convert_to_libpq_url(self.url), autocommit=True)
            self.sessions[-1].is_observer = True
        cursor = self._observer.execute(sql.encode(), parameters or None)
        return cursor.fetchall() if cursor.description else []

    def read_committed_tables(self) -> Tables | None:
        try:
            return read_tables(self.scheduler.storage.control)[1] if self.scheduler else None
        except (ServerError, OSError):
            return None

    def open_session(self, parameters: dict[str, str], client: Client) -> PostgresSession:
        """Connect `client` with its startup `parameters`, or raise the server's error."""
        used_slots = {session.slot for session in self.sessions}
        slot = next(slot for slot in itertools.count() if slot not in used_slots)
        self._session_count += 1
        seed = f"{self.schedule.injector.plan.seed} {self.lane} {self._session_count}"
        assert self.scheduler
        self.audit_definitions()
        self.scheduler.storage.reserve_slot(slot)
        session = PostgresSession(self, self.scheduler, client, parameters, slot, seed)
        self.scheduler.sessions += (session,)
        return session

    def audit_definitions(self) -> None:
        """Halt the run if a column default or a function uses the server's real clock."""
        assert self.scheduler
        try:
            reject_real_time_definitions(self.scheduler.storage.control)
        except UnsupportedSqlError as error:
            self.schedule.termination.halt_run("unsupported", str(error))

    def close(self) -> None:
        self.closed = True
        if self._observer:
            self._observer.pgconn.finish()
        if self.scheduler:
            self.scheduler.close()
