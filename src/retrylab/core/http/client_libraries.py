"""The requests and the exception names of each HTTP client library, in a common form."""

from __future__ import annotations

from typing import Any, NamedTuple

from retrylab.core.http.call import Request


class ErrorNames(NamedTuple):
    """A library's exception name for each kind of connection failure.

    The names are only for the trace. The library raises the exceptions itself.
    """

    refused: str
    timeout: str
    reset: str
    closed: str
    truncated: str


HTTPCORE_ERROR_NAMES = ErrorNames(
    refused="ConnectError",
    timeout="ReadTimeout",
    reset="ReadError",
    closed="RemoteProtocolError",
    truncated="RemoteProtocolError",
)
URLLIB3_ERROR_NAMES = ErrorNames(
    refused="NewConnectionError",
    timeout="ReadTimeoutError",
    reset="ProtocolError",
    closed="ProtocolError",
    truncated="ProtocolError",
)
AIOHTTP_ERROR_NAMES = ErrorNames(
    refused="ClientConnectorError",
    timeout="TimeoutError",
    reset="ClientOSError",
    closed="ServerDisconnectedError",
    truncated="ClientPayloadError",
)
HTTP_CLIENT_ERROR_NAMES = ErrorNames(
    refused="ConnectionRefusedError",
    timeout="TimeoutError",
    reset="ConnectionResetError",
    closed="RemoteDisconnected",
    truncated="IncompleteRead",
)


def convert_httpcore_request(request: Any) -> Request:
    """Return the httpcore `request` as a `Request`."""
    url = request.url
    # Compare by name, because httpx and httpcore each define a `ByteStream`.
    is_buffered = type(request.stream).__name__ == "ByteStream"
    head = (request.method.decode(), url.scheme.decode(), url.host.decode(), url.port)
    body = b"".join(request.stream) if is_buffered else b""
    return Request(*head, url.target, request.headers, body, streamed=not is_buffered)


def convert_aiohttp_request(request: Any) -> Request:
    """Return the aiohttp `request` as a `Request`."""
    url = request.url
    body = getattr(request.body, "_value", request.body) or b""
    is_buffered = isinstance(body, bytes)
    return Request(
        request.method,
        url.scheme,
        url.raw_host,
        url.explicit_port,
        url.raw_path_qs.encode(),
        [(name.encode(), str(value).encode()) for name, value in request.headers.items()],
        body if is_buffered else b"",
        streamed=not is_buffered,
    )


def convert_connection_request(
    connection: Any, method: str, url: str, body: Any, headers: Any
) -> Request:
    """Return the request that `connection`, of http.client or urllib3, is about to send."""
    is_buffered = isinstance(body, bytes | str | None)
    return Request(
        method,
        "https" if connection.default_port == 443 else "http",
        connection.host.rstrip("."),
        None if connection.port == connection.default_port else connection.port,
        _convert_to_bytes(url),
        [
            (_convert_to_bytes(name), _convert_to_bytes(value))
            for name, value in (headers or {}).items()
        ],
        _convert_to_bytes(body) if body and is_buffered else b"",
        streamed=not is_buffered,
    )


def _convert_to_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="replace")
