"""A client that raises a given httpx error on its first POST."""

from __future__ import annotations

import httpx

from retrylab.core.world import World

BROKEN_CONNECTION_ERRORS = (
    httpx.ReadError,
    httpx.WriteError,
    httpx.CloseError,
    httpx.RemoteProtocolError,
)
"""Errors that can occur after the server has processed the request."""


def make_client_failing_once(
    world: World, service: str, error: type[httpx.TransportError], *, served: bool
) -> httpx.AsyncClient:
    """Return a client for `service` whose first POST raises `error`.

    The error is raised before the request is sent or, if `served`, instead of its response.
    """
    pending_errors = [error]

    async def raise_error_once(message: httpx.Request | httpx.Response) -> None:
        request = message.request if isinstance(message, httpx.Response) else message
        if pending_errors and request.method == "POST":
            description = "that reply breaks off" if served else "a POST cannot be sent"
            world.note(f"{description}: the client raises {error.__name__}")
            raise pending_errors.pop()(description, request=request)

    return world.client(
        service, event_hooks={"response" if served else "request": [raise_error_once]}
    )
