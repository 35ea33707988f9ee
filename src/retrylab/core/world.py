"""The `World` that a scenario receives. The scenario itself never crashes or stalls."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from functools import wraps
from typing import Any, TypeVar

from retrylab.core.clients.database import Database, Schema
from retrylab.core.clients.factory import ClientFactory
from retrylab.core.network import Network
from retrylab.core.processes.import_string import Env, ImportString, validate_env
from retrylab.core.processes.job import Job
from retrylab.core.processes.mail_service import MailService
from retrylab.core.processes.process import MakeApp, Process
from retrylab.core.processes.runtime import Runtime
from retrylab.core.processes.service import Route, Service
from retrylab.core.trace import Event, NoteEvent, RequestEvent, filter_effects, filter_requests

T = TypeVar("T")

_SETTLE_POLL_SECONDS = 1.0
_WORKER_TIMEOUT_SECONDS = 5.0
_HANDLER_TIMEOUT_SECONDS = 120.0
_RETRY_BACKOFF_SECONDS = 10.0


class World(ClientFactory):
    """The scenario's interface for starting services and jobs and for inspecting the trace."""

    def __init__(self, network: Network, runtime: Runtime) -> None:
        super().__init__(runtime.connector)
        self._schedule, self._network, self._runtime = network.schedule, network, runtime
        self.jobs: list[Job[Any]] = []
        self._mail_services: dict[str, MailService] = {}

    def serve(
        self,
        name: str,
        make_app: MakeApp | str,
        *,
        instances: int = 1,
        route: Route | None = None,
        faults: Collection[str] | None = None,
        env: Env | None = None,
    ) -> Service:
        """Start an ASGI or WSGI app: an import string such as "shop.main:app", or
        `make_app(process)`.

        Each start and restart is a new operating-system process, or a new call of `make_app`.
        `env` is added to each instance's environment.

        Requests are routed round-robin, unless `route(request, names)` chooses among the available
        instances. `faults` lists the fault kinds that can be injected into the service and into
        requests to it, and may include kinds that are disabled by default.
        """
        services = self._network.services
        self._reject_duplicate_name(name)
        code = ImportString(make_app) if isinstance(make_app, str) else make_app
        launch = self._runtime.prepare_service(name, code, instances, validate_env(env))
        services[name] = Service(self._schedule, name, launch, instances, route, faults)
        return services[name]

    def serve_smtp(self, name: str, *, faults: Collection[str] | None = None) -> MailService:
        """Start an SMTP server that records each accepted message as an effect named "email".

        The effect's data are `sender`, `recipients` and `subject`. A client reaches the server at
        the host `name`, or at any host if it is the only mail service. `faults` lists the fault
        kinds that can be injected into its connections.
        """
        self._reject_duplicate_name(name)
        service = self._mail_services[name] = MailService(self._schedule, name, faults)
        self._runtime.start_mail_service(service)
        return service

    def _reject_duplicate_name(self, name: str) -> None:
        if name in self._network.services or name in self._mail_services:
            raise ValueError(f"`name` must be unique, but a service named {name!r} already exists.")

    def spawn(
        self,
        name: str,
        main: Callable[[Process], Awaitable[T]] | str,
        *,
        faults: Collection[str] | None = None,
        env: Env | None = None,
    ) -> Job[T]:
        """Start `main(process)` as a process, and restart it after each crash.

        A function given as an import string, such as "shop.worker:main", runs in a new
        operating-system process at each start. It may be a plain `def`, and its
        `process` parameter is optional.

        Await the job to get the return value of `main`. A worker that never returns need not be
        awaited.
        """
        code = ImportString(main) if isinstance(main, str) else main
        self.jobs.append(Job(self._schedule, self._runtime, name, code, faults, validate_env(env)))
        return self.jobs[-1]

    def database(self, schema: Schema = "", *, server: str | None = None) -> Database:
        """Return a scratch database that starts each schedule in the state that `schema` creates.

        `schema` is SQL, or a function of the database's URL that runs once per search, outside the
        simulation. The database is SQLite, or is on the PostgreSQL server at the URL `server`.
        Each statement that a process sends through sqlite3, aiosqlite, psycopg or asyncpg is a
        step.
        """
        if not isinstance(schema, str) and not callable(schema):
            raise TypeError(
                "schema must be a string of SQL statements or a function of the database URL, "
                f"got a {type(schema).__name__}."
            )
        if server is not None and not re.match(r"postgres(ql)?(\+\w+)?://", server):
            raise ValueError(
                '`server` must be a URL that begins with "postgresql://". '
                "Its value is not shown, because it may contain a password."
            )
        return self._runtime.create_database(schema, server)

    @property
    def now(self) -> float:
        """Return the virtual time in seconds since the start of the run."""
        return self._schedule.now

    @property
    def trace(self) -> list[Event]:
        return list(self._schedule.trace)

    def effects(self, name: str | None = None) -> list[Event]:
        """Return the effects named `name`, or all effects, oldest first.

        `effect["cents"]` reads an effect's data.
        """
        return filter_effects(self._schedule.trace, name)

    def requests(self, service: str | None = None) -> list[RequestEvent]:
        """Return all request attempts, or those to `service`, including undelivered ones."""
        return filter_requests(self._schedule.trace, service)

    def note(self, text: str) -> None:
        """Add a note with `text` that spans all lanes of the diagram."""
        self._schedule.record_event(NoteEvent, "", str(text))

    async def settle(self) -> None:
        """Wait for active faults to end and for work in progress, then stop injecting faults.

        The timeout is 120 seconds for running handlers, and 5 seconds for other work that is still
        taking steps. A fault that is injected during the wait restarts it, and extends it by the
        duration of a retry or a lease expiry.
        """
        injector = self._schedule.injector
        injector.begin_settling()
        try:
            while True:
                fault_count = len(injector.injected)
                if injector.requires_recovery:
                    injector.requires_recovery = False
                    await self._wait_for_recovery()
                await self._wait_for_work()
                if len(injector.injected) == fault_count:
                    return
        finally:
            injector.active = False

    async def _wait_for_recovery(self) -> None:
        """Wait for the run's longest lease or timeout of up to 120 seconds, and for one backoff.

        A process takes no step during such a wait, so `_wait_for_work` would treat it as idle. The
        wait ends early if polling has used half of `max_steps`.
        """
        schedule, time = self._schedule, self._schedule.loop.time
        await asyncio.sleep(max(0, schedule.faults_end_at - time()))
        start_time = time()
        while schedule.step_count < schedule.max_steps / 2:
            deadlines = schedule.injector.deadlines
            timeouts = [seconds for seconds in deadlines if seconds <= _HANDLER_TIMEOUT_SECONDS]
            if time() >= start_time + max([0, *timeouts]) + _RETRY_BACKOFF_SECONDS:
                return
            await asyncio.sleep(_SETTLE_POLL_SECONDS)

    async def _wait_for_work(self) -> None:
        """Wait for active faults to end, then for running handlers and for other steps."""
        schedule, time = self._schedule, self._schedule.loop.time
        busy_at = max(schedule.faults_end_at, time())
        deadline = busy_at + _HANDLER_TIMEOUT_SECONDS
        await asyncio.sleep(busy_at - time())
        while time() < min(deadline, busy_at + _WORKER_TIMEOUT_SECONDS):
            steps = schedule.step_count
            await asyncio.sleep(_SETTLE_POLL_SECONDS)
            if any(service.is_busy for service in self._network.services.values()):
                busy_at = time()
            elif schedule.step_count == steps:
                return


Scenario = Callable[[World], Awaitable[Any]]


def make_graded_scenario(scenario: Scenario) -> Scenario:
    """Return a scenario that sets `Injector.is_graded`, and then calls `scenario`."""

    @wraps(scenario)
    def start_scenario(world: World) -> Awaitable[Any]:
        world._schedule.injector.is_graded = True
        return scenario(world)

    return start_scenario
