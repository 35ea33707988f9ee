"""The transport of the provided httpx and httpx2 clients."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import TypeVar

import h11
import httpx

from retrylab.core.clients.factory import Channel
from retrylab.core.http.call import HttpCall, PrematureClose
from retrylab.core.http.httpx_types import convert_from_httpx, get_httpx_module, make_stream_class
from retrylab.core.network import Network
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.core.trace import format_duration
from retrylab.sim.http11 import check_request

T = TypeVar("T")


class Transport(httpx.AsyncBaseTransport):
    """Sends requests directly to the simulated network, as steps of `get_sender()`."""

    def __init__(
        self, network: Network, get_sender: Callable[[], ProcessInstance | None], channel: Channel
    ) -> None:
        self.schedule = network.schedule
        self._network, self._get_sender, self._channel = network, get_sender, channel

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        library = get_httpx_module(request)
        timeout = request.extensions.get("timeout", {}).get("read")
        call = await self._network.open_call(
            self._get_sender(), self._channel, convert_from_httpx(request)
        )
        if not call.connection_refused:
            await self._upload_request(call, request)
        self._network.send_request(call)

        async def read_with_timeout(read_part: Callable[[float | None], Awaitable[T]]) -> T:
            """Await `read_part`. Record a failure in the trace, and raise it as httpx would."""
            try:
                return await read_part(timeout)
            except asyncio.CancelledError:
                call.record_failure("CancelledError", "stops waiting")
                raise
            except TimeoutError:
                call.record_failure("ReadTimeout", f"ReadTimeout after {format_duration(timeout)}")
                error = library.ReadTimeout("timed out")
            except ConnectionRefusedError:
                call.record_failure("ConnectError")
                error = library.ConnectError("All connection attempts failed")
            except ConnectionResetError:
                call.record_failure("ReadError")
                error = library.ReadError("Connection reset by peer")
            except PrematureClose as closed:
                call.record_failure("RemoteProtocolError")
                detail = "Server disconnected without sending a response."
                error = library.RemoteProtocolError(
                    str(closed) if call.request_event.status else detail
                )
            raise error

        async def iter_chunks() -> AsyncIterator[bytes]:
            is_last_chunk = False
            while not is_last_chunk:
                data, is_last_chunk = await read_with_timeout(call.read_chunk)
                if data:
                    yield data

        async def close_response() -> None:
            call.disconnect_client()

        head = await read_with_timeout(call.read_head)
        body = make_stream_class(library)(iter_chunks, close_response)
        response: httpx.Response = library.Response(head.status, headers=head.headers, stream=body)
        return response

    async def _upload_request(self, call: HttpCall, request: httpx.Request) -> None:
        """Validate the head of `request`, and read its body into `call`.

        An invalid head is never sent. If the body fails, the partial request is sent, because a
        real client would already have written the head.
        """
        try:
            length_checker = check_request(call.request)
        except h11.LocalProtocolError as error:
            call.record_failure("LocalProtocolError")
            raise get_httpx_module(request).LocalProtocolError(str(error)) from error
        if not call.request.streamed and len(call.request.body) == length_checker.declared:
            return
        uploaded = bytearray()
        try:
            assert isinstance(request.stream, AsyncIterable)
            async for chunk in request.stream:
                length_checker.add_bytes(chunk)
                uploaded += chunk
            length_checker.check_body_complete()
        except (Exception, asyncio.CancelledError) as error:
            call.set_uploaded_body(bytes(uploaded), complete=length_checker.is_complete)
            self._network.send_request(call)
            call.record_failure(type(error).__name__)
            raise
        call.set_uploaded_body(bytes(uploaded), complete=True)
