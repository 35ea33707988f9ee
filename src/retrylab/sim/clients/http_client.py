"""Patch `http.client`, and thereby `urllib.request`, to use pipes instead of sockets.

Every search loads this adapter, so `http_pipe` and h11 are imported only when a client connects.
"""

from __future__ import annotations

from collections.abc import Iterator
from http.client import HTTPS_PORT
from types import ModuleType
from typing import TYPE_CHECKING, Any

from retrylab.core.http.call import Request
from retrylab.core.http.client_libraries import HTTP_CLIENT_ERROR_NAMES
from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.pipe import Socket, intercept_client, resolve_timeout
from retrylab.sim.connections import Connections

if TYPE_CHECKING:
    from retrylab.sim.clients.http_pipe import HttpPipe


class _HttpSocket(Socket):
    """A socket that this module opened. urllib3 takes the steps of its connections itself."""

    pipe: HttpPipe


def _convert_request(connection: Any, body: Any) -> Request:
    """Return the request whose head `connection` has buffered, and which begins with `body`."""
    request_line, *header_lines = connection._buffer
    method, target, _ = request_line.split(b" ")
    headers = [tuple(line.split(b": ", 1)) for line in header_lines]
    request = Request(
        method.decode(),
        "https" if connection.default_port == HTTPS_PORT else "http",
        connection.host.lower().rstrip("."),
        None if connection.port == connection.default_port else connection.port,
        target,
        headers,
        body if isinstance(body, bytes) else b"",
    )
    declared_length = request.get_header(b"content-length") or "0"
    is_chunked = request.get_header(b"transfer-encoding") is not None
    return request._replace(streamed=is_chunked or declared_length != str(len(request.body)))


def _open_socket(connections: Connections, original: Function, connection: Any) -> None:
    from retrylab.sim.clients.http_pipe import HttpPipe, reject_proxy

    if connection._tunnel_host:
        reject_proxy(connections)
    connection.sock = _HttpSocket(HttpPipe(connections), resolve_timeout(connection.timeout))
    connections.cleanup_callbacks.append(connection.close)


def _send_request(
    connections: Connections,
    original: Function,
    connection: Any,
    message_body: Any = None,
    encode_chunked: bool = False,
) -> None:
    """Take the steps of the request that `connection` has buffered, and then send it."""
    from retrylab.sim.clients.http_pipe import RequestAttempt, reject_proxy

    if connection.sock is None and connection.auto_open:
        connection.connect()
    sock = connection.sock
    if isinstance(sock, _HttpSocket) and not sock.pipe.is_closing():
        request = _convert_request(connection, message_body)
        if request.target.startswith((b"http://", b"https://")):
            reject_proxy(connections)
        attempt = RequestAttempt(connections, HTTP_CLIENT_ERROR_NAMES)
        sock.run_blocking(attempt.open_call(request))
        try:
            sock.run_blocking(attempt.check_connection())
        except ConnectionRefusedError:
            sock.close()
            connection.sock = None
            connection._buffer.clear()
            raise
        sock.pipe.attach_attempt(attempt)
    original(connection, message_body, encode_chunked)


def create_patches(http_client: ModuleType) -> Iterator[Patch]:
    yield intercept_client(http_client.HTTPConnection, "connect", _open_socket)
    yield intercept_client(http_client.HTTPSConnection, "connect", _open_socket)
    # `_send_output` is the only method that has the complete head before any byte is written.
    yield intercept_client(http_client.HTTPConnection, "_send_output", _send_request)
