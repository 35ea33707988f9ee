"""The base class of `World` and `Process` that creates their HTTP and Redis clients."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from retrylab.core.execution.termination import Cause
from retrylab.core.faults.plan import parse_fault_kinds

if TYPE_CHECKING:
    import httpx
    from redis import Redis as BlockingRedis
    from redis.asyncio import Redis


class Channel(NamedTuple):
    """The destination, allowed fault kinds and diagram lane of one client's requests."""

    service: str | None
    """The target service. None routes each request to the service named by its host."""
    kinds: tuple[str, ...] | None = None
    """The fault kinds that can be injected. None means that the client sets no restriction."""
    lane: str | None = None
    """The lane in the diagram. None means the lane of the sender."""


class Connector(Protocol):
    """The runtime interface that connects the scenario, or one process, to services and Redis."""

    def create_transport(self, channel: Channel) -> httpx.AsyncBaseTransport: ...

    def create_redis(self, decode_responses: bool, resend: bool) -> Redis: ...

    def halt_run(self, cause: Cause, message: str) -> NoReturn: ...


class ClientFactory:
    """Creates HTTP and Redis clients that are connected through `connector`."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    def client(
        self,
        service: str,
        *,
        timeout: float | httpx.Timeout | None = 2,
        faults: Collection[str] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> httpx.AsyncClient:
        """Return an `httpx.AsyncClient` that sends every request to `service`.

        `faults` lists the fault kinds that can be injected into its requests. `name` gives the
        client a separate lane in the diagram. Other options, such as `headers`, are passed to
        httpx.
        """
        import httpx  # Imported lazily, because the app of a child process may not use httpx.

        options.setdefault("base_url", f"http://{service}")
        transport = self.transport(service, faults=faults, name=name)
        return httpx.AsyncClient(transport=transport, timeout=timeout, trust_env=False, **options)

    def transport(
        self,
        service: str | None = None,
        *,
        faults: Collection[str] | None = None,
        name: str | None = None,
    ) -> Any:
        """Return a transport for an httpx or httpx2 client that you create, such as an SDK's.

        If `service` is None, each request goes to the service named by its host.
        """
        return self._connector.create_transport(Channel(service, parse_fault_kinds(faults), name))

    @cached_property
    def redis(self) -> Redis:
        """Return a `redis.asyncio.Redis` client with `decode_responses=True`.

        Commands sent through `world.redis` get no faults and produce no trace events.
        """
        return self.connect_redis()

    def connect_redis(self, *, decode_responses: bool = True, resend: bool = False) -> Redis:
        """Return a new client of the world's Redis. With `decode_responses=False` it returns bytes.

        With `resend=True` it retries as `Redis(host, port)` does: after a lost reply or a 5 s
        timeout, it resends the command, up to ten times.
        """
        return self._connector.create_redis(decode_responses, resend)

    def blocking_redis(
        self, *, decode_responses: bool = True, resend: bool = False
    ) -> BlockingRedis:
        """Return a `redis.Redis` for `def` endpoints and other worker threads, without pub/sub."""
        # Imported lazily: importing redis takes longer than a small search.
        from retrylab.core.clients import blocking

        async_client = self.connect_redis(decode_responses=decode_responses, resend=resend)
        return blocking.create_blocking_redis(
            async_client, decode_responses, self._connector.halt_run
        )

    def blocking_transport(
        self, service: str | None = None, *, faults: Collection[str] | None = None
    ) -> Any:
        """Return a transport to `service` for an `httpx.Client` that runs on a worker thread."""
        from retrylab.core.clients import blocking

        return blocking.BlockingTransport(self.transport(service, faults=faults))
