"""Patch async and blocking redis-py, so that every address connects to the world's Redis."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.pipe import Socket, intercept_client, wait_for_pool, wait_for_socket
from retrylab.sim.connections import Connections

if TYPE_CHECKING:
    from retrylab.sim.clients.redis_pipe import RedisPipe


async def _create_pipe(
    connections: Connections, connection: Any, protocol: asyncio.Protocol | None = None
) -> RedisPipe:
    # Imported lazily: redis may be imported by fakeredis, which is then only partially initialized.
    from retrylab.sim.clients.redis_pipe import RedisPipe

    # Reset a deadline that may come from the clock of an earlier schedule.
    connection.next_health_check = 0
    return RedisPipe(connections, protocol)


async def _open_async_connection(
    connections: Connections, original: Function, connection: Any
) -> None:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    pipe = await _create_pipe(connections, connection, protocol)
    connection._reader = reader
    connection._writer = asyncio.StreamWriter(pipe, protocol, reader, connections.loop)
    connections.cleanup_callbacks.append(partial(_detach_streams, connection))


def _detach_streams(connection: Any) -> None:
    if connection._writer:
        connection._writer.close()
    connection._reader = connection._writer = None


def _open_blocking_connection(
    connections: Connections, original: Function, connection: Any
) -> Socket:
    connections.cleanup_callbacks.append(connection.disconnect)
    pipe = connections.greenlet_bridge.run_coroutine(_create_pipe(connections, connection))
    return Socket(pipe, connection.socket_timeout)


async def _send_async_command(
    _: Connections, original: Function, connection: Any, *args: Any, **options: Any
) -> None:
    """Send a command on `connection`, and flush it as one round trip if it uses a `RedisPipe`."""
    await original(connection, *args, **options)
    transport = connection._writer.transport if connection._writer else None
    if flush := getattr(transport, "flush_writes", None):
        try:
            await flush()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise


def _send_blocking_command(
    _: Connections, original: Function, connection: Any, *args: Any, **kwargs: Any
) -> None:
    original(connection, *args, **kwargs)
    if isinstance(socket := connection._sock, Socket):
        socket.run_blocking(socket.pipe.flush_writes())


def _is_closed(_: Connections, original: Function, socket: Any) -> Any:
    return socket.pipe.is_closing() if isinstance(socket, Socket) else original(socket)


def create_patches(redis: ModuleType) -> Iterator[Patch]:
    def get_connection(
        connections: Connections, original: Function, pool: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not wait_for_pool(connections, pool.pool.qsize, pool.timeout):
            raise redis.ConnectionError("No connection available.")
        return original(pool, *args, **kwargs)

    sync_module, async_module = redis.connection, redis.asyncio.connection
    for connection_class in (async_module.Connection, async_module.UnixDomainSocketConnection):
        yield intercept_client(connection_class, "_connect", _open_async_connection)
    for connection_class in (
        sync_module.Connection,
        sync_module.SSLConnection,
        sync_module.UnixDomainSocketConnection,
    ):
        yield intercept_client(connection_class, "_connect", _open_blocking_connection)
    # Each call of `send_packed_command` is one round trip, regardless of its number of writes.
    yield intercept_client(
        async_module.AbstractConnection, "send_packed_command", _send_async_command
    )
    yield intercept_client(
        sync_module.AbstractConnection, "send_packed_command", _send_blocking_command
    )
    yield intercept_client(sync_module.BlockingConnectionPool, "get_connection", get_connection)
    # Newer hiredis parsers poll a file descriptor, which a pipe does not have.
    handlers: dict[str, Function] = {
        "_socket_can_read": wait_for_socket,
        "_socket_is_closed": _is_closed,
    }
    for name, handler in handlers.items():
        if hasattr(redis._parsers.hiredis, name):
            yield intercept_client(redis._parsers.hiredis, name, handler)
