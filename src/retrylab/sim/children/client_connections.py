"""The server ends of the connections that a child process opens, chosen by their protocol."""

from __future__ import annotations

import asyncio
import errno
import itertools
import re
from collections.abc import Callable
from typing import NoReturn

import h11

from retrylab.core.clients.factory import Channel
from retrylab.core.http.call import Request
from retrylab.core.http.client_libraries import HTTP_CLIENT_ERROR_NAMES, ErrorNames
from retrylab.core.processes.messages import Destination
from retrylab.core.stores.redis_command import REDIS_PORT
from retrylab.sim.clients.http_pipe import HttpPipe, RequestAttempt
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.connections import Connections
from retrylab.sim.postgres.wire import is_startup_packet

_SMTP_PORTS = (25, 465, 587, 1025, 2525)
_HTTP_REQUEST_LINE = re.compile(rb"[A-Z]+ \S+ HTTP/")


class ClientConnection(asyncio.Protocol):
    """One connection of a child process to `destination`, with data and EOF callbacks."""

    def __init__(
        self,
        connections: Connections,
        destination: Destination,
        on_data: Callable[[bytes], object],
        on_eof: Callable[[Exception | None], object],
    ) -> None:
        self._connections, self._destination = connections, destination
        self._host, self._port = destination.host, destination.port
        self.on_data, self.on_eof = on_data, on_eof
        self._pipe: Pipe | None = None
        self._unsent_data = b""
        self._is_refused = False
        self._read_timeout: float | None = None
        self._last_activity_time = 0.0
        self._write_lock = asyncio.Lock()

    def data_received(self, data: bytes) -> None:
        self._last_activity_time = self._connections.loop.time()
        self.on_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.on_eof(error)

    async def connect_to_server(
        self, attempt: RequestAttempt | None, timeout: float | None
    ) -> None:
        """Open the server's end if the protocol is known, from `attempt` or from the address.

        `timeout` is the read timeout of `attempt` in seconds.
        """
        self._read_timeout = timeout
        if attempt:
            self._open_http_pipe(attempt)
        elif self._is_mail_connection:
            open_pipe = self._connections.get_listener(self._host)
            self._pipe = await open_pipe(self._connections, self)

    @property
    def _is_mail_connection(self) -> bool:
        is_named = self._host in map(str.lower, self._connections.listeners)
        return self._destination.is_mail_client or is_named or self._port in _SMTP_PORTS

    @property
    def has_sent_http_request(self) -> bool:
        return isinstance(self._pipe, HttpPipe) and self._pipe.has_forwarded_request

    def _open_http_pipe(self, attempt: RequestAttempt) -> None:
        self._pipe = pipe = HttpPipe(self._connections, self)
        pipe.keeps_alive = False
        pipe.attach_attempt(attempt)

    async def write_data(self, data: bytes) -> None:
        """Pass `data` to the server, and return when its steps have been taken."""
        async with self._write_lock:
            if not self._pipe and not self._is_refused:
                self._unsent_data = data = self._unsent_data + data
                await self._open_protocol_pipe(data)
            if self._pipe:
                self._pipe.write(data)
                await self._pipe.flush_writes()
            self._last_activity_time = self._connections.loop.time()

    async def _open_protocol_pipe(self, data: bytes) -> None:
        """Detect the protocol from `data` and open its pipe, unless `data` is incomplete."""
        if data.startswith(b"*"):
            self._pipe = self._connections.create_redis_pipe(self._connections, self)
        elif is_startup_packet(data):
            from retrylab.sim.postgres.pipe import PostgresPipe

            self._pipe = PostgresPipe(self._connections, self)
        elif _HTTP_REQUEST_LINE.match(data):
            await self._open_unannounced_call(data)
        else:
            self._reject_protocol()

    async def _open_unannounced_call(self, data: bytes) -> None:
        """Take the steps of the request in `data`, whose client `retrylab.child` does not patch.

        That client has already connected, so it receives a reset if the request is refused, and
        its later writes are discarded.
        """
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(data)
        try:
            head = parser.next_event()
        except h11.RemoteProtocolError:
            self._reject_protocol()
        if not isinstance(head, h11.Request):
            return
        address = ("http", self._host, self._port)
        body = parser.trailing_data[0]
        request = Request(head.method.decode(), *address, head.target, list(head.headers), body)
        attempt = RequestAttempt(self._connections, HTTP_CLIENT_ERROR_NAMES)
        await attempt.open_call(request)
        try:
            await attempt.check_connection()
        except ConnectionRefusedError:
            self._is_refused = True
            self.on_eof(ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"))
        else:
            self._open_http_pipe(attempt)

    def _reject_protocol(self) -> NoReturn:
        address = self._host if self._port is None else f"{self._host}:{self._port}"
        self._connections.schedule.termination.halt_run(
            "unsupported",
            f"This code tried to use the real network, to reach {address} in a protocol that is "
            "not simulated. Nothing was sent. HTTP, Redis, PostgreSQL (world.database) and SMTP "
            "(world.serve_smtp) are simulated. Replace any other client with a stub.",
        )

    def reject_if_silent(self) -> None:
        """Halt the run if the client has sent no data, which implies an unsupported protocol.

        Such a client waits for a server greeting. `REDIS_PORT` is exempt, because a pool may open
        Redis connections before it uses them.
        """
        if not self._pipe and not self._unsent_data and self._port != REDIS_PORT:
            self._reject_protocol()

    async def close_after_writes(self, socket_timeout: float | None) -> None:
        """Close the connection. `socket_timeout` determines whether the client's read timed out."""
        async with self._write_lock:
            timeout = socket_timeout or self._read_timeout
            idle_seconds = self._connections.loop.time() - self._last_activity_time
            if self._pipe and timeout and idle_seconds > timeout - 1e-6:
                self._pipe.expired_timeout = timeout
            self.close()

    def close(self) -> None:
        if self._pipe:
            self._pipe.close()


class ClientConnections:
    """The methods with which a child process announces HTTP requests and uses its connections."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._attempts: dict[int, tuple[RequestAttempt, float | None]] = {}
        """Each announced attempt that has no connection yet, with its read timeout, by ID."""
        self._attempt_ids = itertools.count()
        self._outgoing: dict[int, ClientConnection] = {}
        self.after_next_request: Callable[[], object] | None = None
        """A function to call once, when the process has next sent a complete HTTP request."""

    async def open_http_call(
        self,
        request: Request,
        error_names: ErrorNames,
        channel: Channel | None = None,
        read_timeout: float | None = None,
    ) -> int | None:
        """Take the steps of `request`, and return the attempt's ID, or None if it is refused."""
        attempt = await RequestAttempt(self._connections, error_names).open_call(request, channel)
        await self._wait_for_startup(attempt.call.service)
        try:
            await attempt.check_connection()
        except ConnectionRefusedError:
            return None
        attempt_id = next(self._attempt_ids)
        self._attempts[attempt_id] = attempt, read_timeout
        return attempt_id

    async def _wait_for_startup(self, service: str) -> None:
        """Return immediately, because a simulated `service` starts in zero virtual time."""

    async def add_connection(
        self,
        connection_id: int,
        destination: Destination,
        on_data: Callable[[bytes], object],
        on_eof: Callable[[Exception | None], object],
    ) -> None:
        """Connect `connection_id` to `destination`, or raise `ConnectionRefusedError`."""
        connection = ClientConnection(self._connections, destination, on_data, on_eof)
        attempt_id = destination.http_attempt_id
        attempt, timeout = (None, None) if attempt_id is None else self._attempts.pop(attempt_id)
        await connection.connect_to_server(attempt, timeout)
        self._outgoing[connection_id] = connection

    async def write_to_connection(self, connection_id: int, data: bytes) -> None:
        if connection := self._outgoing.get(connection_id):
            await connection.write_data(data)
            if self.after_next_request and connection.has_sent_http_request:
                self.after_next_request()
                self.after_next_request = None

    async def close_connection(self, connection_id: int, socket_timeout: float | None) -> None:
        if connection_id in self._outgoing:
            await self._outgoing[connection_id].close_after_writes(socket_timeout)
            del self._outgoing[connection_id]

    def close_all_connections(self) -> None:
        """Close the connections of the process, which has exited."""
        for connection in self._outgoing.values():
            connection.close()
