"""Connect psycopg, in the simulator's own process, to a `PostgresPipe`.

libpq connects to a `LibpqRelay`. psycopg's generators yield the socket events that they wait for,
and these patches replace the functions that drive them.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Generator, Iterator
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any
from weakref import WeakKeyDictionary, ref

import psycopg

from retrylab.core.clients.libpq_relay import LibpqRelay, create_libpq_guards, make_cancel_request
from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.pipe import intercept_client
from retrylab.sim.connections import Connections
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import add_guard, add_termination_guard, intercept_calls
from retrylab.sim.postgres.pipe import PostgresPipe
from retrylab.sim.sql import scratch

Operation = Generator[Any, Any, Any]


class _RelayedConnection(asyncio.Protocol):
    """Copies data between libpq's socket and a pipe."""

    def __init__(self, connections: Connections) -> None:
        self.relay = LibpqRelay()
        self.pipe = PostgresPipe(connections, self)
        self._input_waiter: asyncio.Future[None] | None = None
        self.fileno = -1
        self.client_ref: ref[Any] | None = None

    def data_received(self, data: bytes) -> None:
        self.relay.send_data(data)
        self._wake_reader()

    def connection_lost(self, exc: Exception | None) -> None:
        self.relay.send_eof()
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._input_waiter and not self._input_waiter.done():
            self._input_waiter.set_result(None)

    async def run_operation(self, operation: Operation, timeout: float | None) -> Any:
        """Run the generator `operation`, and wait for its events in virtual time."""
        loop = self.pipe.loop
        deadline = float("inf") if timeout is None else loop.time() + timeout
        ready_events = None
        while True:
            try:
                awaited = operation.send(ready_events)
            except StopIteration as stop:
                await self._forward_output()
                return stop.value
            if isinstance(awaited, tuple):  # A connection attempt also yields its socket.
                self.fileno, awaited = awaited
            await self._forward_output()
            while not (ready_events := self._get_ready_events() & awaited):
                if loop.time() >= deadline:
                    raise psycopg.errors._WaitTimeout("wait timeout expired")
                self._input_waiter = loop.create_future()
                loop.schedule_at(deadline, self._wake_reader)
                await self._input_waiter

    async def _forward_output(self) -> None:
        self.pipe.write(self.relay.receive_data())
        await self.pipe.flush_writes()

    def _get_ready_events(self) -> int:
        if self.pipe.is_closing():
            self.relay.send_eof()
        return EVENT_WRITE | (EVENT_READ if self.relay.is_client_readable(self.fileno) else 0)

    def close(self) -> None:
        self.pipe.close()
        self.relay.close()


class _RunConnections:
    """The psycopg connections of one run."""

    def __init__(self, connections: Connections) -> None:
        self.opened: list[_RelayedConnection] = []
        self.by_fileno: dict[int, _RelayedConnection] = {}
        self.by_client: WeakKeyDictionary[Any, _RelayedConnection] = WeakKeyDictionary()
        connections.cleanup_callbacks.append(self._close_connections)

    def _close_connections(self) -> None:
        for client in list(self.by_client):
            client.pgconn.finish()
        for connection in self.opened:
            connection.relay.close()


def _get_run_connections(connections: Connections) -> _RunConnections:
    extensions = connections.loop.extensions
    if _RunConnections not in extensions:
        extensions[_RunConnections] = _RunConnections(connections)
    run_connections = extensions[_RunConnections]
    assert isinstance(run_connections, _RunConnections)
    return run_connections


def _find_connection(loop: VirtualLoop, client: Any) -> _RelayedConnection | None:
    run_connections = loop.extensions.get(_RunConnections)
    if isinstance(run_connections, _RunConnections):
        return run_connections.by_client.get(client)
    return None


def _run_coroutine_synchronously(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run `coroutine` and return its result, or raise `AssertionError` if it suspends.

    Connection attempts and cancel requests take no step and no virtual time.
    """
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A PostgreSQL connection attempt or cancel request was suspended.")


def _get_connection_params(
    connections: Connections, _: Function, cls: type, /, *args: Any, **kwargs: Any
) -> Any:
    """Create a relay, and return connection parameters that target it instead of the given host."""
    parameters = psycopg.conninfo.conninfo_to_dict(*args, **kwargs)
    connection = _RelayedConnection(connections)
    _get_run_connections(connections).opened.append(connection)
    return connection.relay.redirect_parameters(parameters)


def _wait_for_connect_generator(
    connections: Connections, _: Function, operation: Operation, *args: Any, **kwargs: Any
) -> Any:
    run_connections = _get_run_connections(connections)
    connection = run_connections.opened[-1]
    result = _run_coroutine_synchronously(connection.run_operation(operation, None))
    run_connections.by_fileno[connection.fileno] = connection
    return result


def _wait_for_connect(
    connections: Connections, original: Function, pgconn: Any, *args: Any, **kwargs: Any
) -> Any:
    operation = psycopg.generators.connect_poll(pgconn, kwargs.get("encoding", "utf-8"))
    return _wait_for_connect_generator(connections, original, operation)


def _register_client(
    connections: Connections, original: Function, client: Any, pgconn: Any
) -> None:
    original(client, pgconn)
    run_connections = _get_run_connections(connections)
    if connection := run_connections.by_fileno.get(pgconn.socket):
        run_connections.by_client[client] = connection
        # An unreferenced connection closes and releases its locks.
        connection.client_ref = ref(client, lambda _: connection.close())


def _reject_stale_client(
    loop: VirtualLoop, client: Any, operation: Any, *args: Any, **kwargs: Any
) -> None:
    # When an old pool is garbage-collected, it rolls back, which only raises an exception.
    is_harmless = operation.__name__ == "_rollback_gen" and client.closed
    if not is_harmless and not _find_connection(loop, client):
        scratch.reject_stale_connection(loop)


async def _wait_async(
    connections: Connections,
    _: Function,
    operation: Operation,
    fileno: int,
    interval: float = 0.0,
    timeout: float | None = None,
) -> Any:
    connection = _get_run_connections(connections).by_fileno[fileno]
    return await connection.run_operation(operation, timeout)


def _wait_blocking(connections: Connections, /, *args: Any, **kwargs: Any) -> Any:
    return connections.greenlet_bridge.run_coroutine(_wait_async(connections, *args, **kwargs))


def _cancel_statement(connections: Connections, _: Function, client: Any, **kwargs: Any) -> None:
    if not _find_connection(connections.loop, client):
        scratch.reject_stale_connection(connections.loop)
    if client._should_cancel():
        pipe = PostgresPipe(connections, None)
        pipe.write(make_cancel_request(client.pgconn.backend_pid))
        _run_coroutine_synchronously(pipe.flush_writes())


def _close_client(loop: VirtualLoop, original: Function, client: Any) -> None:
    original(client)
    _close_finished_connection(loop, client)


async def _close_async_client(loop: VirtualLoop, original: Function, client: Any) -> None:
    await original(client)
    _close_finished_connection(loop, client)


def _close_finished_connection(loop: VirtualLoop, client: Any) -> None:
    connection = _find_connection(loop, client)
    if connection and client.closed:  # A pool may have taken it back instead.
        connection.close()


def _wrap_as_async(handler: Function) -> Function:
    async def call_handler(*args: Any, **kwargs: Any) -> Any:
        return handler(*args, **kwargs)

    return call_handler


def create_patches(_: object) -> Iterator[Patch]:
    waiting, blocking_class, async_class = (
        psycopg.waiting,
        psycopg.Connection,
        psycopg.AsyncConnection,
    )
    for name, handler in (
        ("_get_connection_params", _get_connection_params),
        ("cancel_safe", _cancel_statement),
    ):
        yield intercept_client(blocking_class, name, handler)
        yield intercept_client(async_class, name, _wrap_as_async(handler))
    for name, wait in (
        ("wait_conn", _wait_for_connect_generator),
        ("wait_connect", _wait_for_connect),
    ):
        if hasattr(waiting, name):
            yield intercept_client(waiting, name, wait)
            yield intercept_client(waiting, f"{name}_async", _wrap_as_async(wait))
    yield intercept_client(psycopg.BaseConnection, "__init__", _register_client)
    yield intercept_client(psycopg.BaseConnection, "cancel", _cancel_statement)
    yield intercept_client(waiting, "wait", _wait_blocking)
    yield intercept_client(waiting, "wait_async", _wait_async)
    yield add_guard(blocking_class, "wait", _reject_stale_client)
    yield add_guard(async_class, "wait", _reject_stale_client)
    yield intercept_calls(blocking_class, "close", _close_client, real_threads=False)
    yield intercept_calls(async_class, "close", _close_async_client, real_threads=False)
    yield from create_libpq_guards(psycopg, add_termination_guard)
