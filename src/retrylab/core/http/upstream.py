"""Forward one copy of a request to an instance's uvicorn server, on a dedicated connection."""

from __future__ import annotations

import asyncio
import time
from email.utils import formatdate

import h11

from retrylab.core.http.call import Headers, HttpCall
from retrylab.core.trace import ReplyEvent

REQUEST_ID_HEADER = b"x-retrylab-request-id"
_FRAMING_HEADERS = (b"connection", b"transfer-encoding")


class UpstreamRequest:
    """One copy of a request, sent to an instance that runs in another process.

    The connection closes when the client's does, so uvicorn reports the disconnect to the handler.
    """

    def __init__(self, call: HttpCall, lane: str, request_id: int) -> None:
        self.call, self._lane, self._request_id = call, lane, request_id
        self.handler_started = asyncio.Event()
        self._finished = asyncio.Event()
        """Set when the client has disconnected or the handler has returned."""
        self._reply_event: ReplyEvent | None = None
        call.watch_disconnect(self, self._finished)

    async def forward_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Send the request to `writer`, and pass the response from `reader` to the call."""
        call, http = self.call, h11.Connection(h11.CLIENT)
        request = call.request
        headers = [*request.headers, (REQUEST_ID_HEADER, b"%d" % self._request_id)]
        head = h11.Request(method=request.method, target=request.target, headers=headers)
        payload = http.send(head)
        if request.body:
            payload += http.send(h11.Data(request.body))
        writer.write(payload)
        if call.upload_complete:
            writer.write(http.send(h11.EndOfMessage()))
        response_task = asyncio.ensure_future(self._read_response(http, reader))
        try:
            await self._finished.wait()
            if not call.client_disconnected:
                await response_task
        finally:
            response_task.cancel()
            writer.close()

    def mark_finished(self) -> None:
        self._finished.set()

    async def _read_response(self, http: h11.Connection, reader: asyncio.StreamReader) -> None:
        call = self.call
        try:
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await reader.read(65536))
                elif isinstance(event, h11.Response):
                    headers = event.headers.raw_items()
                    app_headers = [
                        pair for pair in headers if pair[0].lower() not in _FRAMING_HEADERS
                    ]
                    date = formatdate(time.time(), usegmt=True).encode()
                    headers = [(b"date", date), (b"server", b"uvicorn"), *headers]
                    self._reply_event = call.start_response(
                        self, self._lane, event.status_code, app_headers, headers
                    )
                elif isinstance(event, h11.Data):
                    self.write_body(bytes(event.data), is_last=False)
            self.write_body(b"", is_last=True)
        except h11.RemoteProtocolError as error:
            call.close_connection(self, str(error))
        except OSError:
            call.reset_connection(self)
        if not self.handler_started.is_set():  # uvicorn rejected the request, or never read it.
            self._finished.set()

    def record_response_if_disconnected(self, status: int, headers: Headers) -> bool:
        """Return whether the client has disconnected, and record the response if so.

        uvicorn discards a response to a disconnected client, so the process reports it directly.
        """
        if self._finished.is_set():
            self._reply_event = self.call.start_response(self, self._lane, status, headers, headers)
        return self._finished.is_set()

    def write_body(self, data: bytes, is_last: bool) -> None:
        assert self._reply_event
        self.call.write_body(self, self._reply_event, data, is_last)
