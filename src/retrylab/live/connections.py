"""The parent's ends of the real connections that one live process opens."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from retrylab.child.real_sockets import CONNECTION_ID_BYTES, HOST
from retrylab.core.http.call import Request
from retrylab.core.processes.messages import Destination
from retrylab.core.processes.remote_methods import Streams
from retrylab.live.gateway import Gateway, reset_stream
from retrylab.sim.children.client_connections import ClientConnections
from retrylab.sim.connections import Connections

_UNUSED_ATTEMPT_ID = -1
_MAX_BUFFERED_BYTES = 2**30
"""A client's `sendall` must complete before the parent reads its data."""


class RedirectedConnections(ClientConnections):
    """The methods that the sockets of a live process call.

    A connection to `world.url`, a port of `gateway`, or to `redis_port` is not redirected.
    """

    def __init__(self, connections: Connections, gateway: Gateway, redis_port: int) -> None:
        super().__init__(connections)
        self._gateway, self._redis_port = gateway, redis_port
        self._streams: dict[int, asyncio.Future[Streams]] = {}
        self._server: asyncio.Server | None = None
        self._listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)

    def _is_run_address(self, host: str, port: int | None) -> bool:
        gateway_ports = [listener.getsockname()[1] for listener in self._gateway.sockets]
        return host == HOST and port in (self._redis_port, *gateway_ports)

    async def open_http_call(self, request: Request, *args: Any, **kwargs: Any) -> int | None:
        """Execute the steps of `request`, unless its destination is `world.url`.

        The gateway executes the steps of a request to `world.url`.
        """
        if self._is_run_address(request.host, request.port):
            return _UNUSED_ATTEMPT_ID
        return await super().open_http_call(request, *args, **kwargs)

    async def _wait_for_startup(self, service: str) -> None:
        await self._gateway.wait_for_startup(service)

    async def accept_connections(self) -> None:
        self._server = await asyncio.start_server(
            self._identify_connection, sock=self._listener, limit=_MAX_BUFFERED_BYTES
        )

    async def _identify_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(EOFError, OSError):
            connection_id = int.from_bytes(await reader.readexactly(CONNECTION_ID_BYTES))
            streams = self._streams.get(connection_id)
            if streams and not streams.done():
                return streams.set_result((reader, writer))
        writer.close()

    async def open_connection(
        self, connection_id: int, destination: Destination
    ) -> tuple[int, bool]:
        """Return the port to connect to for `destination`, and whether it is redirected."""
        if destination.port and self._is_run_address(destination.host, destination.port):
            return destination.port, False
        streams = self._streams[connection_id] = asyncio.get_running_loop().create_future()

        def use_writer(action: Callable[..., object], *args: object) -> None:
            streams.add_done_callback(lambda _: action(streams.result()[1], *args))

        await self.add_connection(
            connection_id,
            destination,
            on_data=partial(use_writer, _write_to_stream),
            on_eof=partial(use_writer, _close_stream),
        )
        return self._listener.getsockname()[1], True

    async def read_from_connection(self, connection_id: int, byte_count: int) -> None:
        """Pass the next `byte_count` bytes of `connection_id` to its server."""
        reader, _ = await asyncio.shield(self._streams[connection_id])
        try:
            data = await reader.readexactly(byte_count)
        except (EOFError, OSError):  # The server has closed the connection.
            return
        await self.write_to_connection(connection_id, data)

    def close_all_connections(self) -> None:
        super().close_all_connections()
        (self._server or self._listener).close()
        for streams in self._streams.values():
            if streams.done():
                streams.result()[1].close()


def _write_to_stream(writer: asyncio.StreamWriter, data: bytes) -> None:
    if not writer.is_closing():
        writer.write(data)


def _close_stream(writer: asyncio.StreamWriter, error: Exception | None) -> None:
    if error and not writer.is_closing():
        reset_stream(writer)
    else:
        writer.close()
