"""Patch aiohttp, so that its connector pools pipes instead of sockets."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from retrylab.core.http.client_libraries import AIOHTTP_ERROR_NAMES, convert_aiohttp_request
from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.http_pipe import HttpPipe, RequestAttempt, reject_proxy
from retrylab.sim.clients.pipe import intercept_client
from retrylab.sim.connections import Connections


async def _create_connection(
    connections: Connections, _: Any, connector: Any, request: Any, *args: Any
) -> Any:
    if request.proxy:
        reject_proxy(connections)
    protocol = connector._factory()
    HttpPipe(connections, protocol)  # Registers itself as the protocol's transport.
    return protocol


def _check_session_loop(
    connections: Connections, original: Function, session: Any, *args: Any, **kwargs: Any
) -> Any:
    if session._loop is not connections.loop:
        connections.loop.termination.halt_run(
            "unsupported",
            "This aiohttp session belongs to an earlier event loop, but each schedule runs on a "
            "new loop. Serve the app by its import string, so that it creates a new session.",
        )
    return original(session, *args, **kwargs)


def create_patches(aiohttp: ModuleType) -> Iterator[Patch]:
    async def acquire_connection(
        connections: Connections,
        original: Function,
        connector: Any,
        req: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        connection = await original(connector, req, *args, **kwargs)
        try:
            attempt = await RequestAttempt(connections, AIOHTTP_ERROR_NAMES).open_call(
                convert_aiohttp_request(req)
            )
            await attempt.check_connection()
        except BaseException as error:
            connection.close()
            if isinstance(error, ConnectionRefusedError):
                raise aiohttp.ClientConnectorError(req.connection_key, error) from error
            raise
        connection.transport.attach_attempt(attempt)
        return connection

    yield intercept_client(aiohttp.BaseConnector, "connect", acquire_connection)
    yield intercept_client(aiohttp.TCPConnector, "_create_connection", _create_connection)
    yield intercept_client(aiohttp.ClientSession, "_request", _check_session_loop)
