"""The per-run resources that clients created by the user's code connect to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any

from retrylab.core.files.steps import FileTracker
from retrylab.core.network import Network
from retrylab.core.processes.supervisor import CURRENT_INSTANCE, ProcessInstance
from retrylab.sim.loop import VirtualLoop

if TYPE_CHECKING:
    from fakeredis import FakeServer

    from retrylab.sim.greenlet_bridge import GreenletBridge

Listener = Callable[["Connections", asyncio.Protocol | None], Coroutine[Any, Any, Any]]
"""Opens a `Pipe` to a server that speaks first, or raises `ConnectionRefusedError`."""


class Connections:
    """The simulated network, Redis server and greenlet bridge of one run."""

    create_redis_server: Callable[[], FakeServer]
    create_redis_pipe: Callable[[Connections, asyncio.Protocol], Any]
    """Returns a new `Pipe` to the run's Redis, which delivers its replies to a protocol."""

    def __init__(self, loop: VirtualLoop, network: Network) -> None:
        loop.extensions[Connections] = self
        self.loop, self.network, self.schedule = loop, network, network.schedule
        self.cleanup_callbacks: list[Callable[[], object]] = []
        """Called when the run ends, so that module-level clients drop their connections to it."""
        self.file_tracker: FileTracker | None = None
        """The search's tracker, or None if files are not tracked."""
        self.listeners: dict[str, Listener] = {}
        """Maps the name of each mail service to the function that connects to it."""
        self.instances_by_process_id: dict[int, ProcessInstance] = {}
        """The instance of each child process that has read its process ID."""

    def get_listener(self, host: str) -> Listener:
        """Return the listener named `host`, or else the only listener, or else halt the run."""
        for name, listener in self.listeners.items():
            if name.lower() == host.lower().rstrip(".") or len(self.listeners) == 1:
                return listener
        self.loop.termination.halt_run(
            "unsupported",
            f"There is no mail service for the host {host!r}, and no real network. Start one with "
            f"world.serve_smtp({host!r}). Mail services so far: "
            f"{', '.join(self.listeners) or 'none'}.",
        )

    @staticmethod
    def get_current_instance() -> ProcessInstance | None:
        """Return the process instance whose code is running, or None for the scenario."""
        return CURRENT_INSTANCE.get()

    # These are created lazily, because their imports take longer than a small search.

    @cached_property
    def greenlet_bridge(self) -> GreenletBridge:
        from retrylab.sim.greenlet_bridge import GreenletBridge

        bridge = GreenletBridge(self.loop)
        self.cleanup_callbacks.append(bridge.stop_idle_greenlets)
        return bridge

    @cached_property
    def redis_server(self) -> FakeServer:
        return self.create_redis_server()

    def close(self) -> None:
        while self.cleanup_callbacks:
            self.cleanup_callbacks.pop()()


def get_connections(loop: VirtualLoop) -> Connections:
    """Return the `Connections` of the run that uses `loop`."""
    connections = loop.extensions[Connections]
    assert isinstance(connections, Connections)
    return connections
