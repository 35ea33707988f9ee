"""The launch functions of the services and jobs of one run that are given as import strings."""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.messages import Identity, Program
from retrylab.core.processes.remote_methods import JobMethods, ServerMethods
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.sim.children.process import ChildProcess, ChildServer
from retrylab.sim.children.snapshots import SnapshotCache
from retrylab.sim.connections import Connections


class ChildLauncher:
    """Starts child processes from `snapshots`, connected to `connections`."""

    def __init__(self, connections: Connections, snapshots: SnapshotCache) -> None:
        self._connections, self._snapshots = connections, snapshots
        self._start_counts: Counter[str] = Counter()

    def prepare_service(
        self, code: ImportString, env: dict[str, str]
    ) -> Callable[[ProcessInstance], ChildServer]:
        program = self._create_program(code, env, is_server=True)

        def launch_instance(instance: ProcessInstance) -> ChildServer:
            identity, methods = self._create_identity(instance), ServerMethods(instance)
            return ChildServer(self._connections, self._snapshots, program, identity, methods)

        return launch_instance

    def prepare_job(
        self, code: ImportString, result_future: asyncio.Future[Any], env: dict[str, str]
    ) -> Callable[[ProcessInstance], ChildProcess]:
        program = self._create_program(code, env, is_server=False)

        def launch_instance(instance: ProcessInstance) -> ChildProcess:
            identity, methods = self._create_identity(instance), JobMethods(instance, result_future)
            return ChildProcess(self._connections, self._snapshots, program, identity, methods)

        return launch_instance

    def _create_program(self, code: ImportString, env: dict[str, str], is_server: bool) -> Program:
        return Program(
            import_string=code.text,
            is_server=is_server,
            environment={**os.environ, **env},
            working_directory=os.getcwd(),
            temporary_directory=env.get("TMPDIR") or tempfile.gettempdir(),
            module_search_path=list(sys.path),
            module_locations=self._snapshots.module_locations,
        )

    def _create_identity(self, instance: ProcessInstance) -> Identity:
        self._start_counts[instance.name] += 1
        seed = instance.schedule.injector.plan.seed
        return Identity(seed, instance.name, self._start_counts[instance.name])
