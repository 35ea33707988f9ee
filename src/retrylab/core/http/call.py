"""One HTTP attempt and its response, independent of any HTTP library.

A server responds to an `HttpCall` with `start_response` and `write_body`, or ends it with
`close_connection` or `reset_connection`. A client reads it with `read_head` and `read_chunk`, which
raise socket errors, and reports its library's exception with `record_failure`.
"""

from __future__ import annotations

import asyncio
from collections import deque
from http import HTTPStatus
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from retrylab.core.execution.schedule import Schedule
from retrylab.core.faults.injector import Site, make_step_name
from retrylab.core.faults.plan import Fault
from retrylab.core.trace import CutEvent, ErrorEvent, ReplyEvent, RequestEvent, format_count

LATENCY = 0.01
"""The one-way network latency in seconds."""

_MAX_TRACED_BODY_BYTES = 4096
REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus} | {
    # Python 3.13 renamed these, and a trace must not depend on the version.
    413: "Content Too Large",
    414: "URI Too Long",
    416: "Range Not Satisfiable",
    422: "Unprocessable Content",
}

Headers = list[tuple[bytes, bytes]]


class Request(NamedTuple):
    method: str
    scheme: str
    host: str
    port: int | None
    target: bytes
    """The path and the query string, as sent."""
    headers: Headers
    body: bytes
    streamed: bool = False
    """Whether the body is unknown until connected. `HttpCall.set_uploaded_body` then sets it."""

    @property
    def raw_path(self) -> bytes:
        return self.target.partition(b"?")[0]

    @property
    def path(self) -> str:
        return unquote(self.raw_path.decode())

    def get_header(self, name: bytes) -> str | None:
        """Return the comma-joined values of the lowercase header `name`, or None if absent."""
        values = [value for key, value in self.headers if key.lower() == name]
        return b", ".join(values).decode(errors="replace") if values else None


class ResponseHead(NamedTuple):
    status: int
    headers: Headers
    event: ReplyEvent


class BodyChunk(NamedTuple):
    data: bytes
    last: bool


class PrematureClose(ConnectionError):
    """The server closed the connection cleanly before the response was complete."""


def describe_incomplete_body(received: int, declared: int | None) -> str:
    """Return h11's error message for a body that ends after `received` of `declared` bytes."""
    if declared is None:
        reason = "incomplete chunked read"
    else:
        reason = f"received {received} bytes, expected {declared}"
    return f"peer closed connection without sending complete message body ({reason})"


ResponsePart = TypeVar("ResponsePart", ResponseHead, BodyChunk)


class HttpCall:
    """One HTTP attempt, from when it is sent until the client stops waiting."""

    request_event: RequestEvent

    def __init__(self, schedule: Schedule, lane: str, service: str, request: Request) -> None:
        self.schedule, self.lane, self.service, self.request = schedule, lane, service, request
        self.action = make_step_name(f"{request.method} {request.raw_path.decode()}")
        self._idempotency_key = request.get_header(b"idempotency-key")
        content = schedule.step_count if request.streamed else request.body
        self.poll_key = (service, self.action, request.target, tuple(request.headers), content)
        """Identifies repeats of a poll, which must be byte-identical. A streamed request is unique.
        """
        self.fault: Fault | None = None
        self.site: Site | None = None
        self.is_exempt_from_outage = False
        """Whether the client's `faults` argument excludes `outage`."""
        self._content_length: int | None = None
        """The length of the response body, if the response head declares it."""
        self._byte_count = self._chunk_count = 0
        self._truncated = False
        self.connection_refused = False
        """Whether connecting will fail, so that the client never sends the request."""
        self.upload_complete = True
        """False if the client aborted the upload of the request body."""
        self.client_disconnected = False
        """Whether the client has closed the connection."""
        self._request_recorded = self._response_consumed = False
        self._error: str | None = None
        self._source: object = None
        """The copy of the request that responded first. The client receives no other response."""
        self._inbox: deque[ResponseHead | BodyChunk | ConnectionError] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._disconnect_events: dict[object, asyncio.Event] = {}

    @property
    def _traced_body(self) -> str:
        return self.request.body[:_MAX_TRACED_BODY_BYTES].decode(errors="replace")

    @property
    def _cut_after_chunks(self) -> int | None:
        """Return the chunk count after which a `cut-response` fault truncates the body, or None."""
        return self.fault.chunks if self.fault and self.fault.kind == "cut-response" else None

    @property
    def is_body_buffered(self) -> bool:
        """Return whether a gateway has buffered the request body to delay or duplicate the request.

        A buffered request is delivered even if the client has disconnected.
        """
        return self.fault is not None and self.fault.kind in ("delay", "duplicate")

    # Methods that the network calls.

    def record_request(self, to: str, fault: str | None) -> None:
        request = self.request
        data = {
            "service": self.service,
            "method": request.method,
            "path": request.path,
            "key": self._idempotency_key,
            "body": self._traced_body,
            "status": None,
            "error": self._error,
            "ended": self.schedule.now if self.client_disconnected else None,
        }
        text = f"{request.method} {request.target.decode()}"
        self.request_event = self.schedule.record_event(
            RequestEvent, self.lane, text, to, fault, data
        )
        self._request_recorded = True

    def refuse_connection(self) -> None:
        self._send_to_client(self, ConnectionRefusedError())

    def send_gateway_error(self, status: int = 503, retry_after: int | None = None) -> None:
        """Respond as a gateway with `status`, and with `retry_after` in seconds if it is given."""
        headers = [(b"content-type", b"text/plain")]
        if retry_after is not None:
            headers.append((b"retry-after", b"%d" % retry_after))
        event = self._record_response(self.request_event.to or self.lane, status, headers, None)
        event.gateway, event.body = True, REASON_PHRASES[status]
        self._send_to_client(self, ResponseHead(status, headers, event))
        self._send_to_client(self, BodyChunk(event.body.encode(), True))

    # Methods that the server calls. `source` distinguishes the two copies of a duplicated request.

    def start_response(
        self, source: object, lane: str, status: int, app_headers: Headers, headers: Headers
    ) -> ReplyEvent:
        """Record the response head and send it to the client, applying any response fault.

        The trace records `app_headers`. The client receives `headers`, which include the server's.
        """
        kind = self.fault.kind if self.fault else None
        loss_fault = kind if kind in ("drop-response", "error-after") else None
        event = self._record_response(lane, status, app_headers, loss_fault)
        self._content_length = self._get_content_length(event)
        if loss_fault == "error-after":
            self.send_gateway_error()
        elif kind == "cut-response" and self._content_length == 0:
            # The response has no body, so the fault drops its head.
            event.fault = kind
            self.close_connection(source)
        elif not loss_fault:
            self._send_to_client(source, ResponseHead(status, headers, event))
            self._truncate_body_if_due(source, event, at_end=False)
        return event

    def write_body(self, source: object, event: ReplyEvent, chunk: bytes, last: bool) -> None:
        """Send `chunk` to the client, and append it to the response body recorded in `event`."""
        if self._truncated:
            return
        completes_body = (
            self._content_length is not None
            and self._byte_count + len(chunk) >= self._content_length
        )
        cut_planned = self._cut_after_chunks is not None and not event.fault
        if cut_planned and completes_body:
            return self._truncate_body_if_due(source, event, at_end=True)
        remaining = max(0, _MAX_TRACED_BODY_BYTES - len(event.body))
        event.body += chunk[:remaining].decode(errors="replace")
        self._byte_count += len(chunk)
        if chunk and not completes_body and not self.client_disconnected:
            self._chunk_count += 1
            if self.site:
                self.site.chunk_count = self._chunk_count
        if (chunk or last) and not event.fault:
            self._send_to_client(source, BodyChunk(chunk, last and not cut_planned))
            self._truncate_body_if_due(source, event, at_end=last)
        if last:
            result = (event.status, event.body if event.status < 400 else None)
            self.schedule.injector.record_result(self.poll_key, result)

    def _get_content_length(self, event: ReplyEvent) -> int | None:
        if self.request.method == "HEAD" or event.status in (204, 304):
            return 0
        length = event.headers.get("content-length", "")
        return int(length) if length.isdecimal() else None

    def _truncate_body_if_due(self, source: object, event: ReplyEvent, at_end: bool) -> None:
        """Apply a `cut-response` fault once the planned number of chunks has been sent.

        A response with fewer chunks than planned is truncated just before its end (`at_end`).
        """
        if self._cut_after_chunks is None or (
            self._chunk_count < self._cut_after_chunks and not at_end
        ):
            return
        self._truncated = True
        delivered = format_count(self._chunk_count, "chunk") if self._chunk_count else "its headers"
        text = f"breaks off after {delivered}"
        self.schedule.set_pending_steps(self.request_event.steps[-1:])
        self.schedule.record_event(CutEvent, event.lane, text, self.lane, "cut-response")
        self.close_connection(
            source, describe_incomplete_body(self._byte_count, self._content_length)
        )

    def close_connection(self, source: object, message: str = "") -> None:
        self._send_to_client(source, PrematureClose(message))

    def reset_connection(self, source: object) -> None:
        """Reset the connection, as closing a socket with unread data does."""
        self._send_to_client(source, ConnectionResetError())

    def watch_disconnect(self, source: object, disconnected: asyncio.Event) -> None:
        """Set the event `disconnected` when the client disconnects."""
        self._disconnect_events[source] = disconnected
        if self.client_disconnected:
            disconnected.set()

    def _record_response(
        self, lane: str, status: int, headers: Headers, fault: str | None
    ) -> ReplyEvent:
        data = {
            "status": status,
            "headers": {
                name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers
            },
            "body": "",
            "heard": False,
            "gateway": False,
        }
        text = f"{status} {REASON_PHRASES.get(status, '')}".strip()
        event = self.schedule.record_event(ReplyEvent, lane, text, self.lane, fault, data)
        event.steps += self.request_event.steps[-1:]
        event.request = self.request_event
        return event

    def _send_to_client(
        self, source: object, item: ResponseHead | BodyChunk | ConnectionError
    ) -> None:
        self.schedule.call_later(LATENCY, self._deliver_to_client, source, item)

    def _deliver_to_client(
        self, source: object, item: ResponseHead | BodyChunk | ConnectionError
    ) -> None:
        self._source = self._source or source
        if source is self._source and not self.client_disconnected:
            self._inbox.append(item)
            self._wake_reader()

    # Methods that the client calls.

    def set_uploaded_body(self, body: bytes, complete: bool) -> None:
        """Record `body`, the part of the request body that the client wrote to the connection."""
        self.request, self.upload_complete = self.request._replace(body=body), complete

    async def read_head(self, timeout: float | None = None) -> ResponseHead:
        head = await self._read_part(ResponseHead, timeout)
        self.request_event.status, head.event.heard = head.status, True
        return head

    async def read_chunk(self, timeout: float | None = None) -> BodyChunk:
        chunk = await self._read_part(BodyChunk, timeout)
        self._response_consumed = chunk.last
        return chunk

    async def _read_part(self, part: type[ResponsePart], timeout: float | None) -> ResponsePart:
        """Wait up to `timeout` seconds for the next part of the response.

        Raises `TimeoutError`, `ConnectionRefusedError`, `ConnectionResetError` or `PrematureClose`.
        """
        if not self._inbox:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if timeout is None else loop.call_later(timeout, self._wake_reader)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        item = self._inbox.popleft() if self._inbox else TimeoutError()
        if isinstance(item, OSError):
            raise item
        assert isinstance(item, part)
        return item

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def record_failure(self, error: str, text: str = "") -> None:
        """Record `error`, the class name of the client's exception, and disconnect the client."""
        if not self.schedule.finished:
            self._error = error
            if self._request_recorded:
                self.request_event.error = error
            self.schedule.record_event(ErrorEvent, self.lane, text or error)
            self.disconnect_client()

    def disconnect_client(self) -> None:
        """Close the client's side of the connection, without cancelling the handler.

        The handler detects the disconnect only through `receive`. It is not notified if the client
        has read the complete response, because a real client then keeps the connection alive.
        """
        if not self.client_disconnected and not self.schedule.finished:
            self.client_disconnected = True
            if self._request_recorded:
                self.request_event.ended = self.schedule.now
            for source, disconnected in self._disconnect_events.items():
                if not (self._response_consumed and source is self._source):
                    disconnected.set()
