"""Announce each HTTP request to the parent before its client connects.

A plan identifies a refused connection by its request, but the request is written to the socket only
after it connects. Responses close their connection, so every request opens a new one.
"""

from __future__ import annotations

import errno
import http.client
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from retrylab.child.link import Link
from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.clients.factory import Channel
from retrylab.core.http import client_libraries
from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import

CHANNEL: ContextVar[Channel | None] = ContextVar("channel", default=None)
"""The channel of the provided client that is sending a request, if any."""


@dataclass
class _Announcement:
    arguments: tuple[Any, ...]
    """The arguments of the parent's `open_http_call`."""
    attempt_id: int | None
    """The result of that call, which is None if the connection will be refused."""
    is_used: bool = False


_ANNOUNCEMENT: ContextVar[_Announcement | None] = ContextVar("announcement", default=None)


def take_http_attempt(link: Link) -> int | None:
    """Return the ID of the attempt for which a socket is connecting, or None if there is none.

    Raise `ConnectionRefusedError` if the network refuses that attempt.
    """
    announcement = _ANNOUNCEMENT.get()
    if announcement is None or (announcement.is_used and announcement.attempt_id is not None):
        return None
    if announcement.is_used:  # The client connects again, as httpx does with `retries=`.
        announcement.attempt_id = link.call_parent("open_http_call", *announcement.arguments)
    announcement.is_used = True
    if announcement.attempt_id is None:
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    return announcement.attempt_id


@contextmanager
def _announce_attempt(arguments: tuple[Any, ...], attempt_id: int | None) -> Iterator[None]:
    token = _ANNOUNCEMENT.set(_Announcement(arguments, attempt_id))
    try:
        yield
    finally:
        _ANNOUNCEMENT.reset(token)


def _create_announcement_patch(
    link: Link, target: type, name: str, describe_request: Function
) -> Patch:
    """Return a patch that announces `describe_request(*args)` before each call of `target.name`.

    `describe_request` returns the arguments of `open_http_call`, or None to announce nothing.
    """

    def call_blocking_client(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = describe_request(*args, **kwargs)
        if arguments is None:
            return original(*args, **kwargs)
        with _announce_attempt(arguments, link.call_parent("open_http_call", *arguments)):
            return original(*args, **kwargs)

    return route_calls(target, name, call_blocking_client)


def _create_async_announcement_patch(
    link: Link, target: type, name: str, describe_request: Function
) -> Patch:
    """Return the equivalent of `_create_announcement_patch` for the async method `target.name`."""

    async def call_async_client(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = describe_request(*args, **kwargs)
        attempt_id = await link.call_parent_async("open_http_call", *arguments)
        with _announce_attempt(arguments, attempt_id):
            return await original(*args, **kwargs)

    return route_calls(target, name, call_async_client)


def _describe_httpcore_request(connection: Any, request: Any) -> tuple[Any, ...]:
    return (
        client_libraries.convert_httpcore_request(request),
        client_libraries.HTTPCORE_ERROR_NAMES,
        CHANNEL.get(),
        request.extensions.get("timeout", {}).get("read"),
    )


def _describe_aiohttp_request(connector: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    return client_libraries.convert_aiohttp_request(req), client_libraries.AIOHTTP_ERROR_NAMES


def _describe_urllib3_request(pool: Any, conn: Any, method: str, url: str, **options: Any) -> Any:
    body, headers = options.get("body"), options.get("headers")
    request = client_libraries.convert_connection_request(conn, method, url, body, headers)
    return None if conn.sock else (request, client_libraries.URLLIB3_ERROR_NAMES)


def _describe_http_client_request(
    connection: Any, method: str, url: str, body: Any, headers: Any, *args: Any
) -> Any:
    if connection.sock or _ANNOUNCEMENT.get():
        return None
    request = client_libraries.convert_connection_request(connection, method, url, body, headers)
    return request, client_libraries.HTTP_CLIENT_ERROR_NAMES


def _create_httpcore_patches(link: Link, httpcore: ModuleType) -> Iterator[Patch]:
    yield _create_announcement_patch(
        link, httpcore.HTTPConnection, "handle_request", _describe_httpcore_request
    )
    yield _create_async_announcement_patch(
        link, httpcore.AsyncHTTPConnection, "handle_async_request", _describe_httpcore_request
    )


def _create_aiohttp_patches(link: Link, aiohttp: ModuleType) -> Iterator[Patch]:
    yield _create_async_announcement_patch(
        link, aiohttp.BaseConnector, "connect", _describe_aiohttp_request
    )


def _create_urllib3_patches(link: Link, urllib3: ModuleType) -> Iterator[Patch]:
    yield _create_announcement_patch(
        link, urllib3.HTTPConnectionPool, "_make_request", _describe_urllib3_request
    )


def install_http_announcements(link: Link) -> None:
    """Make each supported HTTP client announce its requests through `link`."""
    apply_patches(
        _create_announcement_patch(
            link, http.client.HTTPConnection, "_send_request", _describe_http_client_request
        ),
        patch_on_import("httpcore", partial(_create_httpcore_patches, link)),
        patch_on_import("httpcore2", partial(_create_httpcore_patches, link)),
        patch_on_import("aiohttp", partial(_create_aiohttp_patches, link)),
        patch_on_import("urllib3", partial(_create_urllib3_patches, link)),
    )
