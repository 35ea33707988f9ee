"""The `Runtime` of live mode, in which every process is an operating-system process."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn, TypeVar, cast

from redis.asyncio import Redis

from retrylab.core.clients.database import Database, Schema
from retrylab.core.clients.factory import Channel, Connector
from retrylab.core.clients.redis_options import connect_redis
from retrylab.core.execution.termination import Cause
from retrylab.core.faults.plan import STORE_CONNECTION_FAULTS
from retrylab.core.files.steps import FileTracker
from retrylab.core.network import Network
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.mail_service import MailService
from retrylab.core.processes.process import Main, MakeApp
from retrylab.core.processes.remote_methods import JobMethods, ProcessMethods, ServerMethods
from retrylab.core.processes.runtime import Server
from retrylab.core.processes.supervisor import CURRENT_INSTANCE, ProcessHandle, ProcessInstance
from retrylab.live.clients import GatewayTransport
from retrylab.live.connections import RedirectedConnections
from retrylab.live.gateway import Gateway
from retrylab.live.launcher import IMPORT_TIMEOUT_SECONDS, Launcher
from retrylab.live.loop import RealLoop
from retrylab.live.processes import LiveProcess, LiveServer, StandbyProcess
from retrylab.live.redis_proxy import RedisProxyPipe
from retrylab.live.serialization import LiveError, pack_code
from retrylab.sim.connections import Connections
from retrylab.sim.databases import create_scratch_database
from retrylab.sim.loop import VirtualLoop

P = TypeVar("P", bound=LiveProcess)

_MAX_WRITE_GAP_SECONDS = 0.05
"""Writes within this real time of each other are consecutive, as at one virtual instant."""
_RESTARTING_FAULTS = ("crash", "terminate", "cancel", *STORE_CONNECTION_FAULTS)


class LiveRuntime:
    """Starts live processes, and acts as the scenario's `Connector`.

    The scenario's Redis commands are not steps.
    """

    def __init__(
        self, loop: RealLoop, network: Network, launcher: Launcher, redis_port: int
    ) -> None:
        self._loop, self._launcher, self.redis_port = loop, launcher, redis_port
        self._plan = network.schedule.injector.plan
        self.connector: Connector = self
        self.gateway = Gateway(loop, network, self._wait_for_startup)
        self.launch_error: LiveError | None = None
        self._services: dict[str, dict[str, LiveServer]] = {}
        self._redis_clients: list[Redis] = []
        create_raw_redis = partial(self.create_redis, decode_responses=False, resend=False)
        self.connections = Connections(cast(VirtualLoop, loop), network)
        self.connections.create_redis_pipe = partial(
            RedisProxyPipe, redis_port, create_raw_redis, set()
        )
        self.connections.greenlet_bridge = cast(Any, loop)  # Only `run_coroutine` is used.
        self._redirections: list[RedirectedConnections] = []
        self._file_tracker: FileTracker | None = None
        if any(fault.step.what.startswith("file ") for fault in self._plan):
            self._file_tracker = FileTracker(False, max_write_gap_seconds=_MAX_WRITE_GAP_SECONDS)

    def create_database(self, schema: Schema, server: str | None) -> Database:
        with self._loop.pause_clock():
            return create_scratch_database(
                self.connections.schedule,
                schema,
                server,
                "retrylab.live.postgres:LivePostgresDatabase",
            )

    def start_mail_service(self, service: MailService) -> None:
        # Imported lazily: few scenarios need aiosmtpd.
        from retrylab.sim.clients.smtp_pipe import open_smtp_pipe

        self.connections.listeners[service.name] = partial(open_smtp_pipe, service)

    def prepare_service(
        self, name: str, make_app: MakeApp | ImportString, instances: int, env: dict[str, str]
    ) -> Callable[[ProcessInstance], Server]:
        take_standby = self._prepare_standbys(name, make_app, instances, env)
        servers = self._services[name] = {}

        def launch_server(instance: ProcessInstance) -> Server:
            server = self._run_process(
                LiveServer, make_app, take_standby(), ServerMethods(instance)
            )
            servers[instance.name], server.instances = server, servers
            return server

        return launch_server

    def prepare_job(
        self,
        name: str,
        main: Main | ImportString,
        result_future: asyncio.Future[Any],
        env: dict[str, str],
    ) -> Callable[[ProcessInstance], ProcessHandle]:
        take_standby = self._prepare_standbys(name, main, 1, env)

        def launch_job(instance: ProcessInstance) -> ProcessHandle:
            methods = JobMethods(instance, result_future)
            return self._run_process(LiveProcess, main, take_standby(), methods)

        return launch_job

    def _run_process(
        self, process_class: type[P], code: object, standby: StandbyProcess, methods: ProcessMethods
    ) -> P:
        """Run `code` in `standby`. The clock is paused during the import of an `ImportString`."""
        methods.restarts_failed_startup = isinstance(code, ImportString)
        connections = RedirectedConnections(self.connections, self.gateway, self.redis_port)
        self._redirections.append(connections)
        process = process_class(self._loop, standby, methods, connections)
        process.run_process(self._file_tracker)
        if isinstance(code, ImportString):
            with self._loop.pause_clock():
                standby.child.has_started.wait(IMPORT_TIMEOUT_SECONDS)
        return process

    def _prepare_standbys(
        self, process_name: str, function: object, instance_count: int, env: dict[str, str]
    ) -> Callable[[], StandbyProcess]:
        """Start standby processes for `function`, and return a getter for the next one."""
        # Serialize once, so that every process starts from the same captured state.
        get_code = cache(partial(pack_code, function, process_name))

        def launch_standbys(count: int) -> list[StandbyProcess]:
            try:
                with self._loop.pause_clock():
                    children = [self._launcher.launch_child(get_code(), env) for _ in range(count)]
                    return [
                        StandbyProcess(child, child.wait_for_import(process_name))
                        for child in children
                    ]
            except LiveError as error:
                self.launch_error = error
                self.halt_run("unsupported", str(error))

        # One spare process per planned restart makes restarts as fast as in the simulator.
        restart_count = sum(
            fault.kind in _RESTARTING_FAULTS and fault.step.who == process_name
            for fault in self._plan
        )
        standbys = launch_standbys(instance_count + restart_count)

        def take_standby() -> StandbyProcess:
            if not standbys:
                standbys.extend(launch_standbys(1))
            return standbys.pop()

        return take_standby

    async def _wait_for_startup(self, service: str) -> None:
        """Wait while `service` is starting, so that start-up time is excluded from timeouts."""
        servers = self._services[service]
        while any(server.is_starting(CURRENT_INSTANCE.get()) for server in servers.values()):
            await asyncio.sleep(0.005)

    def create_transport(self, channel: Channel) -> GatewayTransport:
        return GatewayTransport(self.gateway, channel)

    def create_redis(self, decode_responses: bool, resend: bool) -> Redis:
        client = connect_redis(self.redis_port, decode_responses, resend=resend, has_limits=resend)
        self._redis_clients.append(client)
        return client

    def halt_run(self, cause: Cause, message: str) -> NoReturn:
        self._loop.termination.halt_run(cause, message)

    def restore_files(self) -> None:
        """Undo the file changes of the processes, which must have exited."""
        for error in self._file_tracker.restore_files() if self._file_tracker else ():
            # The scenario may have removed the directory of a saved file.
            if not isinstance(error, FileNotFoundError):
                warnings.warn(f"A file could not be restored: {error}.", stacklevel=1)

    async def close(self) -> None:
        for connections in self._redirections:
            connections.close_all_connections()
        for client in self._redis_clients:
            await client.connection_pool.disconnect()
