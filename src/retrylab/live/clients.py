"""The scenario's HTTP transport, on real sockets."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import ModuleType
from typing import Any

import httpx

from retrylab.core.clients.factory import Channel
from retrylab.core.http.httpx_types import convert_from_httpx, get_httpx_module, make_stream_class
from retrylab.core.http.upstream import REQUEST_ID_HEADER
from retrylab.core.trace import format_duration
from retrylab.live.gateway import Gateway
from retrylab.live.reaper import HOST


def _create_socket_transport(library: ModuleType) -> Any:
    """Return `library`'s HTTP transport, without TLS, with a new connection per request."""
    limits = library.Limits(max_connections=None, max_keepalive_connections=0)
    return library.AsyncHTTPTransport(verify=False, trust_env=False, limits=limits)


class GatewayTransport(httpx.AsyncBaseTransport):
    """An httpx transport that sends every request to the `Gateway`."""

    def __init__(self, gateway: Gateway, channel: Channel) -> None:
        self._gateway, self._channel = gateway, channel

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        gateway, library = self._gateway, get_httpx_module(request)
        socket_transport = _create_socket_transport(library)
        port, request_id = await gateway.open_request(self._channel, convert_from_httpx(request))

        @asynccontextmanager
        async def record_failures() -> AsyncIterator[None]:
            """Record any exception raised in the `with` block in the trace, and re-raise it
            unchanged.
            """
            try:
                yield
            except asyncio.CancelledError:
                gateway.record_failure(request_id, "CancelledError", "stops waiting")
                raise
            except Exception as error:
                text = error_name = type(error).__name__
                if isinstance(error, library.ReadTimeout):
                    read_timeout = request.extensions["timeout"]["read"]
                    text = f"{error_name} after {format_duration(read_timeout)}"
                gateway.record_failure(request_id, error_name, text)
                raise

        async def iter_chunks() -> AsyncIterator[bytes]:
            async with record_failures():
                async for chunk in stream:
                    yield chunk

        outgoing = library.Request(
            request.method,
            request.url.copy_with(scheme="http", host=HOST, port=port),
            headers=[*request.headers.raw, (REQUEST_ID_HEADER, b"%d" % request_id)],
            stream=request.stream,
            extensions={"timeout": request.extensions.get("timeout", {})},
        )
        async with record_failures():
            response: httpx.Response = await socket_transport.handle_async_request(outgoing)
        stream: Any = response.stream
        response.stream = make_stream_class(library)(iter_chunks, stream.aclose)
        return response
