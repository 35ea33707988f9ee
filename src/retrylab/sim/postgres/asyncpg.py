"""Connect asyncpg, in the simulator's own process, to a `PostgresPipe`, regardless of the host."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextvars import copy_context
from types import SimpleNamespace
from typing import Any

from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.pipe import intercept_client
from retrylab.sim.connections import Connections
from retrylab.sim.loop import WAITING_TASK, VirtualLoop
from retrylab.sim.postgres.pipe import PostgresPipe
from retrylab.sim.sql import scratch

# asyncpg sets options on a transport's socket, unless it is a Unix socket.
_SOCKET_STUB = SimpleNamespace(family=getattr(socket, "AF_UNIX", None), setsockopt=lambda *_: None)


class _Transport(asyncio.Transport, asyncio.Protocol):
    """The transport of an asyncpg protocol, and the protocol of its pipe.

    The client's callbacks run in the process that wrote last, so a stall or a crash stops them.
    """

    def __init__(self, connections: Connections, protocol: asyncio.Protocol) -> None:
        super().__init__({"socket": _SOCKET_STUB})
        self._loop, self._protocol = connections.loop, protocol
        self._context = copy_context()
        self._is_closing = False
        self._pipe = PostgresPipe(connections, self)
        protocol.connection_made(self)

    def set_protocol(self, protocol: Any) -> None:
        self._protocol = protocol

    def write(self, data: Any) -> None:
        if self._loop.is_closed():
            return
        self._pipe.write(data)
        self._context = copy_context()
        flush_context = copy_context()
        flush_context.run(WAITING_TASK.set, WAITING_TASK.get(asyncio.current_task(self._loop)))
        flush_context.run(self._loop.create_task, self._pipe.flush_writes())

    def data_received(self, data: bytes) -> None:
        self._loop.call_soon(self._pass_data_to_client, data, context=self._context)

    def _pass_data_to_client(self, data: bytes) -> None:
        if not self._is_closing:
            self._protocol.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._loop.call_soon(self._protocol.connection_lost, exc, context=self._context)

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True
        self._pipe.close()

    abort = close

    def pause_reading(self) -> None:
        """Do nothing, because a pipe has no flow control."""

    resume_reading = pause_reading


async def _create_connection(
    connections: Connections,
    original: Function,
    loop: VirtualLoop,
    protocol_factory: Callable[[], Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    protocol = protocol_factory()
    if type(protocol).__module__.partition(".")[0] != "asyncpg":
        return await original(loop, lambda: protocol, *args, **kwargs)
    return _Transport(connections, protocol), protocol


async def _start_tls(
    _: Connections, original: Function, loop: VirtualLoop, transport: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(transport, _Transport):
        return transport
    return await original(loop, transport, *args, **kwargs)


def _reject_stale_connection(connections: Connections, original: Function, client: Any) -> Any:
    if client._loop is not connections.loop:
        scratch.reject_stale_connection(connections.loop)
    return original(client)


def create_patches(asyncpg: Any) -> Iterator[Patch]:
    yield intercept_client(VirtualLoop, "create_connection", _create_connection)
    yield intercept_client(VirtualLoop, "create_unix_connection", _create_connection)
    yield intercept_client(VirtualLoop, "start_tls", _start_tls)
    yield intercept_client(asyncpg.Connection, "_check_open", _reject_stale_connection)
    yield intercept_client(asyncpg.Pool, "_check_init", _reject_stale_connection)
