"""The parent's ends of the simulated sockets of one child process."""

from __future__ import annotations

import asyncio
import errno
import itertools
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from retrylab.core.execution.termination import RunAborted
from retrylab.core.http.upstream import UpstreamRequest
from retrylab.core.processes.dispatcher import SendEvent
from retrylab.core.processes.messages import Destination
from retrylab.core.processes.remote_methods import Streams
from retrylab.sim.children.client_connections import ClientConnections
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.connections import Connections


class _RequestPipe(Pipe):
    """The parent's end of a connection that carries one request to a child's server."""

    def __init__(
        self, connections: Connections, protocol: asyncio.Protocol, send_event: SendEvent
    ) -> None:
        super().__init__(connections, protocol)
        self._send_event = send_event

    def write(self, data: Any) -> None:
        self._send_event("receive_data", bytes(data))

    def close(self) -> None:
        self._send_event("receive_eof", None)
        super().close()


class SocketMethods(ClientConnections):
    """The remote methods that the sockets of a child process call.

    `send_event` sends an event to that process.
    """

    def __init__(self, connections: Connections, send_event: SendEvent) -> None:
        super().__init__(connections)
        self._send_event = send_event
        self._incoming: dict[int, tuple[_RequestPipe, UpstreamRequest]] = {}
        self._incoming_ids = itertools.count(-1, -1)
        self._new_connections: dict[int, Context] = {}
        """The context of each `open_connection` call since the process last had no requests."""

    def _send_connection_event(self, connection_id: int, name: str, *args: object) -> None:
        self._send_event(name, connection_id, *args)

    async def open_connection(self, connection_id: int, destination: Destination) -> None:
        await self.add_connection(
            connection_id,
            destination,
            on_data=partial(self._send_event, "receive_data", connection_id),
            on_eof=partial(self._send_event, "receive_eof", connection_id),
        )
        self._new_connections[connection_id] = copy_context()

    async def write_to_connection(self, connection_id: int, data: bytes) -> None:
        if connection_id in self._incoming:
            self._incoming[connection_id][0].deliver_data(data)
        else:
            await super().write_to_connection(connection_id, data)

    async def close_connection(self, connection_id: int, socket_timeout: float | None) -> None:
        if connection_id in self._incoming:
            self._incoming.pop(connection_id)[0].close_from_server()
        else:
            await super().close_connection(connection_id, socket_timeout)

    def reject_silent_connections(self) -> None:
        """Halt the run if the idle process waits for the greeting of an unsupported protocol."""
        while self._new_connections:
            connection_id, context = self._new_connections.popitem()
            if connection := self._outgoing.get(connection_id):
                with suppress(RunAborted):
                    context.run(connection.reject_if_silent)

    async def connect_to_child(self, upstream: UpstreamRequest) -> Streams:
        """Open a connection to the process's server for `upstream`, and return its streams."""
        connection_id = next(self._incoming_ids)
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        send_event = partial(self._send_connection_event, connection_id)
        pipe = _RequestPipe(self._connections, protocol, send_event)
        self._incoming[connection_id] = pipe, upstream
        send_event("accept_connection")
        return reader, asyncio.StreamWriter(pipe, protocol, reader, self._connections.loop)

    def close_all_connections(self) -> None:
        """Close the terminated process's connections, and reset those with an unread request."""
        super().close_all_connections()
        for pipe, upstream in self._incoming.values():
            reset = ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
            pipe.close_from_server(None if upstream.handler_started.is_set() else reset)
