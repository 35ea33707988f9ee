"""The simulator as a `Runtime`: each process is a set of tasks, or a child process."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from retrylab.core.clients.database import Database, Schema
from retrylab.core.clients.factory import Channel, Connector
from retrylab.core.execution.sql_tables import TableRecorder
from retrylab.core.execution.termination import Cause
from retrylab.core.network import Network
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.mail_service import MailService
from retrylab.core.processes.process import Main, MakeApp, Process, report_error
from retrylab.core.processes.runtime import Server
from retrylab.core.processes.supervisor import FAILED_STARTUP_TEXT, ProcessHandle, ProcessInstance
from retrylab.sim.children.launcher import ChildLauncher
from retrylab.sim.children.snapshots import SnapshotCache
from retrylab.sim.clients.httpx import Transport
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.connections import Connections
from retrylab.sim.databases import create_scratch_database
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.module_state.monitor import ModuleStateMonitor, VariableCache
from retrylab.sim.patches.environment import ProcessEnvironment
from retrylab.sim.patches.thread_state import suspend_patches
from retrylab.sim.process import VirtualProcess
from retrylab.sim.server import VirtualServer

if TYPE_CHECKING:
    from fakeredis import FakeServer
    from redis.asyncio import Redis


class VirtualRuntime:
    def __init__(
        self,
        loop: VirtualLoop,
        network: Network,
        snapshots: SnapshotCache,
        variables: VariableCache,
    ) -> None:
        self._loop, self.network = loop, network
        self._module_state = ModuleStateMonitor(network.schedule, variables)
        self.connections = Connections(loop, network)
        self.connections.create_redis_server = self._create_redis_server
        self.connections.create_redis_pipe = _create_redis_pipe
        self.connections.cleanup_callbacks.append(self._module_state.close)
        self._children = ChildLauncher(self.connections, snapshots)
        loop.deadlines = network.schedule.injector.deadlines
        self.connector: Connector = _Connector(self, lambda: None)

    def create_database(self, schema: Schema, server: str | None) -> Database:
        self.connections.greenlet_bridge.enable_greenlets()
        database = create_scratch_database(
            self.network.schedule, schema, server, "retrylab.sim.postgres.database:PostgresDatabase"
        )
        # Live mode records no tables, because a read could collide with a concurrent commit.
        if debug_info := database.schedule.debug_info:
            read_tables = suspend_patches()(database.read_committed_tables)
            database.recorder = TableRecorder(database.lane, database.schedule.trace, read_tables)
            debug_info.table_recorders.append(database.recorder)
        return database

    def start_mail_service(self, service: MailService) -> None:
        # Imported lazily: few scenarios need aiosmtpd.
        from retrylab.sim.clients.smtp_pipe import open_smtp_pipe

        self.connections.listeners[service.name] = partial(open_smtp_pipe, service)

    def prepare_service(
        self, name: str, make_app: MakeApp | ImportString, instances: int, env: dict[str, str]
    ) -> Callable[[ProcessInstance], Server]:
        if isinstance(make_app, ImportString):
            return self._children.prepare_service(make_app, env)

        def launch_instance(instance: ProcessInstance) -> Server:
            server = VirtualServer(self._loop, instance)
            server.environment = ProcessEnvironment(env) if env else None
            self._module_state.add_process(server, make_app)
            server.start_task(server.serve_app(make_app, _Backend(self, server)))
            return server

        return launch_instance

    def prepare_job(
        self,
        name: str,
        main: Main | ImportString,
        outcome: asyncio.Future[Any],
        env: dict[str, str],
    ) -> Callable[[ProcessInstance], ProcessHandle]:
        if isinstance(main, ImportString):
            return self._children.prepare_job(main, outcome, env)

        async def run_job(process: VirtualProcess, backend: _Backend) -> None:
            instance = process.instance
            try:
                result = await main(Process(backend))
                await instance.reach_step("return")
            except BaseException as error:
                if instance.schedule.finished:
                    return
                report_error(error, backend)
                if instance.is_interrupted(error):
                    return process.shut_down_tasks()
                outcome.set_exception(error)
            else:
                if instance.is_interrupted():
                    return process.shut_down_tasks()
                outcome.set_result(result)
            instance.mark_exited()

        def launch_instance(instance: ProcessInstance) -> ProcessHandle:
            def handle_cancellation(task: asyncio.Task[None]) -> None:
                # `run_job` cannot handle a cancellation that arrives before it starts.
                if task.cancelled() and not instance.schedule.finished:
                    outcome.set_exception(asyncio.CancelledError(f"{name} was cancelled."))
                    instance.mark_exited()

            process = VirtualProcess(self._loop, instance)
            process.environment = ProcessEnvironment(env) if env else None
            self._module_state.add_process(process, main)
            task = process.start_task(run_job(process, _Backend(self, process)))
            task.add_done_callback(handle_cancellation, context=process.context)
            return process

        return launch_instance

    def _create_redis_server(self) -> FakeServer:
        # Imported lazily: importing fakeredis takes longer than a small search.
        from fakeredis import FakeServer

        from retrylab.sim.patches.keyspace import KeyspaceRecorder

        server = FakeServer()
        schedule = self.network.schedule
        if schedule.debug_info:
            schedule.debug_info.get_writes = KeyspaceRecorder(server, schedule).get_writes
        return server


def _create_redis_pipe(connections: Connections, protocol: asyncio.Protocol) -> Pipe:
    from retrylab.sim.clients.redis_pipe import RedisPipe  # Imported lazily, like fakeredis.

    return RedisPipe(connections, protocol)


class _Connector:
    """Creates HTTP transports and Redis clients whose steps belong to `get_sender()`."""

    def __init__(
        self, runtime: VirtualRuntime, get_sender: Callable[[], ProcessInstance | None]
    ) -> None:
        self._runtime = runtime
        self._get_sender = get_sender
        self.schedule = runtime.network.schedule

    def create_transport(self, channel: Channel) -> Transport:
        return Transport(self._runtime.network, self._get_sender, channel)

    def create_redis(self, decode_responses: bool, resend: bool) -> Redis:
        # Imported lazily: importing redis-py takes longer than a small search.
        from retrylab.sim.clients.redis import create_client

        server = self._runtime.connections.redis_server
        return create_client(server, self.schedule, self._get_sender, decode_responses, resend)

    def halt_run(self, cause: Cause, message: str) -> NoReturn:
        self.schedule.termination.halt_run(cause, message)


class _Backend(_Connector):
    """The simulator's implementation of the `Process` API for one process instance."""

    def __init__(self, runtime: VirtualRuntime, process: VirtualProcess) -> None:
        super().__init__(runtime, process.get_calling_instance)
        self._process, self.name = process, process.instance.name

    async def perform_effect(self, name: str, data: dict[str, Any]) -> int:
        return await self._process.get_calling_instance().perform_effect(name, data)

    async def take_step(self, name: str) -> None:
        await self._process.get_calling_instance().take_step(name)

    def record_note(self, text: str) -> None:
        self._process.get_calling_instance().record_note(text)

    def record_exception(self, text: str, data: dict[str, Any]) -> None:
        self._process.instance.record_exception(text, data)

    def add_crash_callback(self, callback: Callable[[], object]) -> None:
        self._process.instance.crash_callbacks.append(callback)

    def halt_run(self, cause: Cause, message: str) -> NoReturn:
        """Halt the run with `cause` and `message`, unless a store fault made startup fail.

        In that case, the process exits and is restarted.
        """
        instance, error = self._process.instance, sys.exception()
        if cause == "exception" and error and instance.is_injected_store_error(error):
            instance.stop_process(FAILED_STARTUP_TEXT)
            raise asyncio.CancelledError
        super().halt_run(cause, message)
