"""HTTP/1.1 validation and framing, delegated to h11 as in httpx and uvicorn.

Only message heads go through h11. The results are cached, because a search sends the same heads
many times.
"""

from __future__ import annotations

from email.utils import formatdate
from functools import lru_cache
from typing import Any

import h11

from retrylab.core.http.call import Headers, Request, describe_incomplete_body

_HeaderPairs = tuple[tuple[Any, Any], ...]
_CLOSE_HEADER = (b"connection", b"close")


class BodyLength:
    """Counts body bytes against Content-Length. `declared` is None for a chunked body."""

    def __init__(self, declared: int | None) -> None:
        self.declared, self.sent = declared, 0

    @property
    def is_complete(self) -> bool:
        return self.sent == self.declared

    def add_bytes(self, data: bytes) -> None:
        if self.declared is not None and self.sent + len(data) > self.declared:
            raise h11.LocalProtocolError("Too much data for declared Content-Length")
        self.sent += len(data)

    def check_body_complete(self) -> None:
        if self.declared is not None and not self.is_complete:
            raise h11.LocalProtocolError("Too little data for declared Content-Length")

    def describe_truncation(self) -> str:
        """Return the error message that the reader gets if the connection closes now."""
        return describe_incomplete_body(self.sent, self.declared)


def check_request(request: Request) -> BodyLength:
    """Return the body counter of `request`, or raise `h11.LocalProtocolError` if it is invalid."""
    return BodyLength(
        _validate_request_head(request.method, request.target, tuple(request.headers))
    )


def frame_response(
    request: Request, status: int, headers: Any, now: float
) -> tuple[Headers, Headers, BodyLength]:
    """Return `headers` as bytes, the headers sent to the client, and the body length counter.

    For an invalid response, raise the same exception as uvicorn's `send`.
    """
    closing = _CLOSE_HEADER in request.headers or (b"Connection", b"close") in request.headers
    app_headers, framed, length = _encode_response_head(
        request.method, closing, status, tuple(map(tuple, headers))
    )
    return (
        app_headers,
        [_make_date_header(int(now)), (b"server", b"uvicorn"), *framed],
        BodyLength(length),
    )


@lru_cache(maxsize=1024)
def _validate_request_head(method: str, target: bytes, headers: _HeaderPairs) -> int | None:
    return _get_declared_length(h11.Request(method=method, target=target, headers=list(headers)))


@lru_cache(maxsize=1024)
def _encode_response_head(
    method: str, closing: bool, status: int, headers: _HeaderPairs
) -> tuple[Headers, Headers, int | None]:
    if status not in range(100, 600):
        raise KeyError(status)  # uvicorn raises this when it looks up the reason phrase.
    client, server = h11.Connection(h11.CLIENT), h11.Connection(h11.SERVER)
    request = h11.Request(method=method, target="/", headers=[(b"host", b"-")])
    server.receive_data(client.send(request))
    server.next_event()
    app_response = h11.Response(status_code=status, headers=list(headers))
    pairs = app_response.headers.raw_items()
    added = [_CLOSE_HEADER] if closing and _CLOSE_HEADER not in app_response.headers else []
    client.receive_data(server.send(h11.Response(status_code=status, headers=pairs + added)))
    parsed_response = client.next_event()
    assert isinstance(parsed_response, h11.Response)
    no_body = isinstance(client.next_event(), h11.EndOfMessage)
    return (
        pairs,
        parsed_response.headers.raw_items(),
        0 if no_body else _get_declared_length(parsed_response),
    )


def _get_declared_length(head: h11.Request | h11.Response) -> int | None:
    headers = dict(head.headers)
    return None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))


@lru_cache(maxsize=256)
def _make_date_header(second: int) -> tuple[bytes, bytes]:
    return b"date", formatdate(second, usegmt=True).encode()
