"""An in-memory HTTP/1.1 connection, which parses each request with h11 into an `HttpCall`."""

from __future__ import annotations

import asyncio
import errno
from contextlib import suppress
from typing import Any

import h11

from retrylab.core.clients.factory import Channel
from retrylab.core.http.call import (
    LATENCY,
    REASON_PHRASES,
    Headers,
    HttpCall,
    PrematureClose,
    Request,
)
from retrylab.core.http.client_libraries import ErrorNames
from retrylab.core.trace import format_duration
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.connections import Connections

_BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\nconnection: close\r\n"
    b"\r\nInvalid HTTP request received."
)


def reject_proxy(connections: Connections) -> None:
    """End the run as unsupported, because the client is configured with a proxy."""
    connections.loop.termination.halt_run(
        "unsupported",
        "This client uses a proxy, which the simulator does not support. Remove its proxy setting.",
    )


class RequestAttempt:
    """One attempt at a request, whose steps are taken before its bytes are written.

    A plan identifies a refused connection by its request, so the request must be available before
    the client connects.
    """

    call: HttpCall

    def __init__(self, connections: Connections, error_names: ErrorNames) -> None:
        self._network = connections.network
        self.error_names = error_names
        self.caller = connections.get_current_instance()

    async def open_call(self, request: Request, channel: Channel | None = None) -> RequestAttempt:
        """Take the steps of `request`, and save them for the event that `send_request` records."""
        self.call = await self._network.open_call(self.caller, channel or Channel(None), request)
        schedule = self.call.schedule
        self._pending_steps = schedule.debug_info.pending_steps if schedule.debug_info else ()
        schedule.set_pending_steps(())
        return self

    async def check_connection(self) -> None:
        """Raise `ConnectionRefusedError` if the simulated network refuses the connection."""
        if self.call.connection_refused:
            self.send_request()
            with suppress(ConnectionRefusedError):
                await self.call.read_head()
            self.call.record_failure(self.error_names.refused)
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")

    def send_request(self) -> None:
        self.call.schedule.set_pending_steps(self._pending_steps)
        self._network.send_request(self.call)


class HttpPipe(Pipe):
    """A pipe whose server end forwards HTTP requests to the simulated network."""

    def __init__(self, connections: Connections, protocol: asyncio.Protocol | None = None) -> None:
        super().__init__(connections, protocol)
        self._h11_connection = h11.Connection(h11.SERVER)
        self.keeps_alive = True
        """Whether the connection stays open after a response."""
        self.attempt: RequestAttempt | None = None
        """The attempt that is using the connection, until its response is complete."""
        self._request_body: bytearray | None = None
        """The body written so far, or None unless a request is between its head and its end."""
        self._response_task: asyncio.Task[None] | None = None

    @property
    def has_forwarded_request(self) -> bool:
        return self._response_task is not None

    def attach_attempt(self, attempt: RequestAttempt) -> None:
        self.attempt, self._response_task = attempt, None

    def write(self, data: Any) -> None:
        if not data or self.is_closing():
            return
        self._h11_connection.receive_data(bytes(data))
        try:
            while self.attempt and self._h11_connection.their_state in (h11.IDLE, h11.SEND_BODY):
                match self._h11_connection.next_event():
                    case h11.Request() as head:
                        self._handle_request_head(self.attempt.call, head)
                    case h11.Data(data=chunk) if self._request_body is not None:
                        self._request_body += chunk
                    case h11.EndOfMessage():
                        self._forward_request(self.attempt, is_complete=True)
                    case _:
                        break
        except h11.RemoteProtocolError:
            self.attempt = None
            self.schedule.call_later(2 * LATENCY, self.deliver_data, _BAD_REQUEST)
            self.schedule.call_later(2 * LATENCY, self.close_from_server)

    def _handle_request_head(self, call: HttpCall, head: h11.Request) -> None:
        if head.method == b"CONNECT" or head.target.startswith(b"http://"):
            reject_proxy(self.connections)
        is_websocket = dict(head.headers).get(b"upgrade", b"").lower() == b"websocket"
        if head.method == b"PRI" or is_websocket:
            feature = "HTTP/2" if head.method == b"PRI" else "WebSockets"
            self.loop.termination.halt_run(
                "unsupported", f"The simulator does not support {feature}, only HTTP/1.1."
            )
        call.request = call.request._replace(target=head.target, headers=head.headers.raw_items())
        self._request_body = bytearray()
        if self._h11_connection.they_are_waiting_for_100_continue:
            continue_response = h11.InformationalResponse(
                status_code=100, headers=[], reason=b"Continue"
            )
            self.schedule.call_later(
                0, self.deliver_data, self._h11_connection.send(continue_response)
            )

    def _forward_request(self, attempt: RequestAttempt, is_complete: bool) -> None:
        attempt.call.set_uploaded_body(bytes(self._request_body or b""), is_complete)
        self._request_body = None
        attempt.send_request()
        self._response_task = self.loop.create_task(
            self._relay_response(attempt), context=self.loop.unowned_context.copy()
        )

    def _add_connection_header(self, headers: Headers) -> Headers:
        """Return the response's `headers`, with `Connection: close` unless `keeps_alive` is set."""
        if self.keeps_alive:
            return headers
        other_headers = [header for header in headers if header[0].lower() != b"connection"]
        return [*other_headers, (b"connection", b"close")]

    async def _relay_response(self, attempt: RequestAttempt) -> None:
        """Deliver the response of `attempt` to the client, or close the pipe if the call fails."""
        call, error_names = attempt.call, attempt.error_names
        server = self._h11_connection
        head = None
        try:
            head = await call.read_head()
            reason = REASON_PHRASES.get(head.status, "")
            data = server.send(
                h11.Response(
                    status_code=head.status,
                    headers=self._add_connection_header(head.headers),
                    reason=reason,
                )
            )
            # A client continues as soon as its response is complete, so the final bytes are
            # delivered together with the end of the message.
            headers = [(name.lower(), value) for name, value in head.headers]
            has_body = not (
                call.request.method == "HEAD"
                or head.status in (204, 304)
                or (b"content-length", b"0") in headers
            )
            is_last_chunk = False
            while not is_last_chunk:
                if has_body:
                    self.deliver_data(data)
                    data = b""
                chunk, is_last_chunk = await call.read_chunk()
                if chunk and has_body:
                    data += server.send(h11.Data(data=chunk))
        except ConnectionError as error:
            self.attempt = None
            if isinstance(error, PrematureClose):
                call.record_failure(error_names.truncated if head else error_names.closed)
                return self.close_from_server()
            call.record_failure(error_names.reset)
            return self.close_from_server(
                ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
            )
        data += server.send(h11.EndOfMessage())
        self.attempt = None
        call.disconnect_client()
        keep_alive = server.our_state is h11.DONE and server.their_state is h11.DONE
        if keep_alive:
            server.start_next_cycle()
        self.deliver_data(data)
        if not keep_alive or server.trailing_data[0]:
            self.close_from_server()

    def close(self) -> None:
        """Close the pipe, and record why the client abandoned a request that is in flight."""
        attempt = self.attempt
        if attempt and not self.schedule.finished:
            self.attempt = None
            call = attempt.call
            if self._request_body is not None:
                self._forward_request(attempt, is_complete=False)
            if self._response_task:
                self._response_task.cancel()
                if self.expired_timeout:
                    error = attempt.error_names.timeout
                    call.record_failure(
                        error, f"{error} after {format_duration(self.expired_timeout)}"
                    )
                elif (
                    self.has_pending_read
                    or self._protocol is not None
                    or not call.request_event.status
                ):
                    call.record_failure("CancelledError", "stops waiting")
            call.disconnect_client()
        super().close()
