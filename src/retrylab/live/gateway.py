"""A loopback HTTP proxy that applies network faults by passing each request to an `HttpCall`."""

from __future__ import annotations

import asyncio
import socket
import struct
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import h11

from retrylab.core.clients.factory import Channel
from retrylab.core.http.call import HttpCall, PrematureClose, Request
from retrylab.core.http.upstream import REQUEST_ID_HEADER
from retrylab.core.network import Network
from retrylab.live.loop import RealLoop
from retrylab.live.reaper import HOST

_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
_END_EVENTS = (h11.EndOfMessage, h11.ConnectionClosed)


def reset_stream(writer: asyncio.StreamWriter) -> None:
    """Close the connection of `writer` with a TCP reset."""
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    writer.transport.abort()


class Gateway:
    def __init__(
        self,
        loop: RealLoop,
        network: Network,
        wait_for_startup: Callable[[str], Awaitable[None]],
    ) -> None:
        """`wait_for_startup(service)` returns when a request to `service` may be sent."""
        self.loop, self._network, self.wait_for_startup = loop, network, wait_for_startup
        self._calls: list[HttpCall] = []
        self.sockets: list[socket.socket] = []
        self._port = self.open_listener(None)
        self._refusing_port = self._reserve_refusing_port()

    def _reserve_refusing_port(self) -> int:
        """Return a reserved port that refuses connections.

        The socket is connected, because macOS ignores connection attempts to a socket that is only
        bound.
        """
        reserved = socket.socket()
        self.sockets.append(reserved)
        reserved.bind((HOST, 0))
        reserved.connect((HOST, self._port))
        return int(reserved.getsockname()[1])

    def open_listener(self, channel: Channel | None) -> int:
        """Listen on a new port, and return the port.

        The port serves `channel`, or, if that is None, requests registered with `open_request`.
        """
        listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
        self.sockets.append(listener)
        self.loop.start_task(self._accept_connections(listener, channel))
        return int(listener.getsockname()[1])

    async def _accept_connections(self, listener: socket.socket, channel: Channel | None) -> None:
        server = await asyncio.start_server(
            lambda reader, writer: self.loop.start_task(
                self._handle_connection(reader, writer, channel)
            ),
            sock=listener,
            backlog=socket.SOMAXCONN,
        )
        try:
            await self._network.schedule.wait_forever()
        finally:
            server.close()

    async def open_request(self, channel: Channel, request: Request) -> tuple[int, int]:
        """Execute the steps that precede sending `request`, and return its port and request ID."""
        call = await self._open_call(channel, request)
        self._calls.append(call)
        if call.connection_refused:
            self._network.send_request(call)
        port = self._refusing_port if call.connection_refused else self._port
        return port, len(self._calls) - 1

    async def _open_call(self, channel: Channel, request: Request) -> HttpCall:
        call = await self._network.open_call(None, channel, request)
        await self.wait_for_startup(call.service)
        return call

    def record_failure(self, request_id: int, error: str, text: str) -> None:
        """Record the `error` that a `GatewayTransport` reports for the request `request_id`.

        For an external client, the gateway can only observe the disconnect.
        """
        self._calls[request_id].record_failure(error, text)

    async def _handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, channel: Channel | None
    ) -> None:
        http = h11.Connection(h11.SERVER)
        try:
            with suppress(h11.ProtocolError, UnicodeError, OSError):
                if call := await self._receive_request(http, reader, writer, channel):
                    await self._relay_call(
                        call, http, reader, writer, is_external_client=channel is not None
                    )
        finally:
            writer.close()

    async def _receive_request(
        self,
        http: h11.Connection,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        channel: Channel | None,
    ) -> HttpCall | None:
        parts: list[Any] = []
        # If the upload is interrupted, the partial request is still forwarded.
        with suppress(h11.RemoteProtocolError, ConnectionError):
            while not isinstance(event := http.next_event(), _END_EVENTS):
                if event is not h11.NEED_DATA:
                    parts.append(event)
                    continue
                if http.they_are_waiting_for_100_continue:
                    writer.write(http.send(h11.InformationalResponse(status_code=100, headers=[])))
                http.receive_data(await reader.read(65536))
        if not parts:
            return None
        head, body = parts[0], b"".join(part.data for part in parts[1:])
        if channel is None:
            request_id = dict(head.headers).get(REQUEST_ID_HEADER, b"")
            if not (request_id.isdigit() and int(request_id) < len(self._calls)):
                return None
            call = self._calls[int(request_id)]
        else:
            headers = list(head.headers)
            request = Request(head.method.decode(), "http", HOST, None, head.target, headers, body)
            call = await self._open_call(channel, request)
        call.set_uploaded_body(body, complete=http.their_state in (h11.DONE, h11.MUST_CLOSE))
        return call

    async def _relay_call(
        self,
        call: HttpCall,
        http: h11.Connection,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        is_external_client: bool,
    ) -> None:
        async def write_response() -> None:
            status, headers, _ = await call.read_head()
            if is_external_client:  # A `GatewayTransport` never reuses a connection.
                headers = [*headers, (b"connection", b"close")]
            writer.write(http.send(h11.Response(status_code=status, headers=headers)))
            is_last = False
            while not is_last:
                data, is_last = await call.read_chunk()
                if data:
                    writer.write(http.send(h11.Data(data)))
            writer.write(http.send(h11.EndOfMessage()))

        async def wait_for_disconnect() -> None:
            with suppress(OSError):
                while await reader.read(65536):
                    pass
            response_task.cancel()

        self._network.send_request(call)
        response_task = asyncio.ensure_future(write_response())
        disconnect_task = self.loop.start_task(wait_for_disconnect())
        try:
            await response_task
        except asyncio.CancelledError:
            if is_external_client:
                call.record_failure("CancelledError", "stops waiting")
            raise
        except PrematureClose:
            if is_external_client:
                call.record_failure("RemoteProtocolError")
        except ConnectionError as error:
            # A connection that has been accepted can no longer be refused, only reset.
            if is_external_client:
                refused = isinstance(error, ConnectionRefusedError)
                call.record_failure("ConnectError" if refused else "ReadError")
            reset_stream(writer)
        finally:
            disconnect_task.cancel()
            call.disconnect_client()
