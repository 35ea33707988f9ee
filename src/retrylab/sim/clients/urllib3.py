"""Patch urllib3, and thereby requests, to use pipes below its connection pool and `Retry`."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any, cast

from retrylab.core.http.client_libraries import URLLIB3_ERROR_NAMES, convert_connection_request
from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.http_pipe import HttpPipe, RequestAttempt, reject_proxy
from retrylab.sim.clients.pipe import Socket, intercept_client, wait_for_pool, wait_for_socket
from retrylab.sim.connections import Connections


def create_patches(urllib3: ModuleType) -> Iterator[Patch]:
    def make_request(
        connections: Connections,
        original: Function,
        pool: Any,
        conn: Any,
        method: str,
        url: str,
        **options: Any,
    ) -> Any:
        if pool.proxy:
            reject_proxy(connections)
        request = convert_connection_request(
            conn, method, url, options.get("body"), options.get("headers")
        )
        attempt = connections.greenlet_bridge.run_coroutine(
            RequestAttempt(connections, URLLIB3_ERROR_NAMES).open_call(request)
        )
        try:
            connections.greenlet_bridge.run_coroutine(attempt.check_connection())
        except ConnectionRefusedError as error:
            message = f"Failed to establish a new connection: {error}"
            raise urllib3.exceptions.NewConnectionError(conn, message) from error
        if not isinstance(conn.sock, Socket) or conn.sock.pipe.is_readable:
            conn.close()
            conn.sock = Socket(HttpPipe(connections))
            conn.is_verified = True
            connections.cleanup_callbacks.append(conn.close)
        cast(HttpPipe, conn.sock.pipe).attach_attempt(attempt)
        return original(pool, conn, method, url, **options)

    def get_connection(
        connections: Connections, original: Function, pool: Any, timeout: Any = None
    ) -> Any:
        if pool.block and pool.pool:
            wait_for_pool(connections, pool.pool.qsize, timeout)
        return original(pool, 0)

    yield intercept_client(urllib3.HTTPConnectionPool, "_make_request", make_request)
    yield intercept_client(urllib3.HTTPConnectionPool, "_get_conn", get_connection)
    yield intercept_client(urllib3.util.wait, "wait_for_read", wait_for_socket)
