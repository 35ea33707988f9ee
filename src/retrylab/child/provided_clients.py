"""The HTTP transport of the clients that `Process` provides in a child process."""

from __future__ import annotations

import httpx

from retrylab.child.http_clients import CHANNEL
from retrylab.core.clients.factory import Channel
from retrylab.core.http.httpx_types import get_httpx_module


class ChannelTransport(httpx.AsyncBaseTransport):
    """Sends each request with the default transport of its library, on `channel`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        transport = get_httpx_module(request).AsyncHTTPTransport(trust_env=False)
        token = CHANNEL.set(self._channel)
        try:
            response: httpx.Response = await transport.handle_async_request(request)
        finally:
            CHANNEL.reset(token)
        return response
