"""The `World` that a scenario receives in a live run."""

from __future__ import annotations

from collections.abc import Collection

from retrylab.core import world
from retrylab.core.clients.factory import Channel
from retrylab.core.faults.plan import parse_fault_kinds
from retrylab.core.network import Network
from retrylab.live.reaper import HOST
from retrylab.live.runtime import LiveRuntime


class World(world.World):
    """A `retrylab.World` that also provides URLs for non-Python clients."""

    def __init__(self, network: Network, runtime: LiveRuntime) -> None:
        super().__init__(network, runtime)
        self._gateway = runtime.gateway
        self.redis_url = f"redis://{HOST}:{runtime.redis_port}/0"
        """The URL of the run's Redis. As with `world.redis`, no faults are injected."""

    def url(
        self, service: str, *, faults: Collection[str] | None = None, name: str = "client"
    ) -> str:
        """Return a loopback URL at which any HTTP client can call `service`, with network faults.

        `faults` restricts the fault kinds for its requests. `name` is the client's lane in the
        diagram.
        """
        self._network.get_service(service)
        channel = Channel(service, parse_fault_kinds(faults), name)
        return f"http://{HOST}:{self._gateway.open_listener(channel)}"
