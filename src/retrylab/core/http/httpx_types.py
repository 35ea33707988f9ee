"""Conversions between `Request` and the request class of httpx or its fork httpx2."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from types import ModuleType
from typing import Any

import httpx

from retrylab.core.http.call import Request


def get_httpx_module(request: httpx.Request) -> ModuleType:
    """Return the module, httpx or httpx2, that created `request`."""
    return sys.modules[type(request).__module__.partition(".")[0]]


def convert_from_httpx(request: httpx.Request) -> Request:
    """Convert the httpx `request` to a `Request`.

    A streamed body is not read: it can be read only once, and only after connecting.
    """
    url, library, stream = request.url, get_httpx_module(request), request.stream
    if url.scheme not in ("http", "https"):
        raise library.UnsupportedProtocol("Request URL is missing 'http://' or 'https://'.")
    head = (request.method, url.scheme, url.host, url.port, url.raw_path, request.headers.raw)
    if isinstance(stream, library.ByteStream):
        return Request(*head, b"".join(stream))
    return Request(*head, b"", streamed=True)


def convert_to_httpx(request: Request) -> httpx.Request:
    method, scheme, host, port, target, headers, body, _ = request
    url = httpx.URL(scheme=scheme, host=host, port=port, raw_path=target)
    return httpx.Request(method, url, headers=headers, content=body)


@cache
def make_stream_class(library: ModuleType) -> Callable[..., Any]:
    """Return a subclass of `library.AsyncByteStream` that delegates to callbacks.

    httpx and httpx2 each require a subclass of their own `AsyncByteStream`.
    """

    class CallbackStream(library.AsyncByteStream):  # type: ignore[misc,name-defined]
        def __init__(
            self, chunks: Callable[[], AsyncIterator[bytes]], close: Callable[[], Awaitable[None]]
        ) -> None:
            self._chunks, self.aclose = chunks, close

        def __aiter__(self) -> AsyncIterator[bytes]:
            return self._chunks()

    return CallbackStream
