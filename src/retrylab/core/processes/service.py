"""A service: instances of an ASGI or WSGI app behind a load balancer."""

from __future__ import annotations

from collections.abc import Callable, Collection

import httpx

from retrylab.core.execution.diagnosis import describe_error
from retrylab.core.execution.schedule import Schedule
from retrylab.core.faults.plan import parse_fault_kinds
from retrylab.core.http.call import Request
from retrylab.core.http.httpx_types import convert_to_httpx
from retrylab.core.processes.runtime import Server
from retrylab.core.processes.supervisor import ProcessInstance, Supervisor
from retrylab.core.trace import RestartEvent

Route = Callable[[httpx.Request, list[str]], str]


class Service:
    """A handle for adding and killing the instances of a service. `world.serve` returns it."""

    def __init__(
        self,
        schedule: Schedule,
        name: str,
        launch: Callable[[ProcessInstance], Server],
        instances: int,
        route: Route | None,
        faults: Collection[str] | None,
    ) -> None:
        if instances < 1:
            raise ValueError(
                f"instances must be at least 1 for the service {name!r}, got {instances}."
            )
        self.name = name
        self.faults = parse_fault_kinds(faults)
        self.supervisors: dict[str, Supervisor[Server]] = {}
        self._schedule, self._launch, self._route = schedule, launch, route
        self._round_robin_index = 0
        for number in range(1, instances + 1):
            self._start_instance(name if instances == 1 else f"{name}-{number}")

    @property
    def instances(self) -> list[str]:
        """Return the names of the instances that are running and not shutting down."""
        processes = [supervisor.current for supervisor in self.supervisors.values()]
        return [process.name for process in processes if not (process.dead or process.stopping)]

    @property
    def is_down(self) -> bool:
        """Return whether every instance has exited and none is scheduled to restart."""
        return all(
            supervisor.current.dead and not supervisor.restart_at
            for supervisor in self.supervisors.values()
        )

    @property
    def is_busy(self) -> bool:
        """Return whether any instance has work in progress that `World.settle` must wait for."""
        return any(supervisor.handle.is_busy for supervisor in self.supervisors.values())

    def add(self) -> str:
        """Start one more instance, and return its name."""
        name = f"{self.name}-{len(self.supervisors) + 1}"
        self._schedule.record_event(RestartEvent, name, "starts")
        self._start_instance(name)
        return name

    def kill(self, instance: str, *, restart: bool = True) -> None:
        """Kill `instance` immediately, as SIGKILL does, and schedule its restart if `restart` is
        true.
        """
        if instance not in self.supervisors:
            names = ", ".join(self.supervisors)
            raise ValueError(
                f"`instance` must be one of this service's instances ({names}), got {instance!r}."
            )
        self.supervisors[instance].kill(restart=restart)

    def _start_instance(self, name: str) -> None:
        supervisor = Supervisor(self._schedule, self.name, name, self.faults, self._launch)
        self.supervisors[name] = supervisor

    def choose_instance(self, request: Request) -> Supervisor[Server] | None:
        """Return the instance that should handle `request`, or None if none is available."""
        available, halt_run = self.instances, self._schedule.termination.halt_run
        if not available:
            return None
        if self._route is None:
            self._round_robin_index += 1
            return self.supervisors[available[(self._round_robin_index - 1) % len(available)]]
        try:
            name = self._route(convert_to_httpx(request), list(available))
        except Exception as error:
            halt_run("exception", f"Routing failed. {describe_error(error)}")
        if name not in available:
            halt_run(
                "misuse",
                f"`route` must return one of the available instances {available}, got {name!r}.",
            )
        return self.supervisors[name]
