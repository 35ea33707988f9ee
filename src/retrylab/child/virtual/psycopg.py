"""Connect psycopg to the parent, through a `LibpqRelay` and a simulated socket.

psycopg's generators yield the socket events that they wait for, and these patches replace the
functions that drive them.
"""

from __future__ import annotations

import asyncio
import math
import socket
import threading
import weakref
from collections.abc import Generator, Iterator
from selectors import EVENT_READ, EVENT_WRITE
from types import ModuleType
from typing import Any

from retrylab.child.libpq import Operation, connect_to_parent, create_shared_patches, wrap_as_async
from retrylab.child.patching import replace_function, route_calls
from retrylab.child.virtual.endpoints import Endpoint, endpoints
from retrylab.child.virtual.lock_step import termination
from retrylab.child.virtual.scheduler import scheduler
from retrylab.child.virtual.snapshots import inputs
from retrylab.core.clients.libpq_relay import LibpqRelay
from retrylab.core.patching.attributes import Function, Patch

_connecting = threading.local()


class _LibpqEndpoint(Endpoint):
    """The endpoint of libpq's socket, so that an application can also poll `fileno()` itself."""

    def __init__(self) -> None:
        super().__init__()
        inputs.take_last_snapshot()  # Forks must not share the relay's sockets.
        self.relay = LibpqRelay()
        self._fileno = -1
        self._socket: socket.socket | None = None
        self._input_waiter: asyncio.Future[None] | None = None

    @property
    def is_readable(self) -> bool:
        if self._socket is None:
            return self.is_at_eof
        remote = endpoints[self._socket.fileno()]
        self.relay.send_data(bytes(remote.receive_buffer))
        remote.receive_buffer.clear()
        if remote.is_at_eof:
            self.relay.send_eof()
        return self.relay.is_client_readable(self._fileno)

    def _get_ready_events(self) -> int:
        return EVENT_WRITE | (EVENT_READ if self.is_readable else 0)

    def _forward_output(self) -> None:
        data = self.relay.receive_data()
        if data and not self.is_at_eof:
            if self._socket is None:
                self._socket = connect_to_parent()
                self._socket.setblocking(False)
            self._socket.send(data)
        if self.relay.is_client_closed:
            self.close()

    def iter_waits(
        self, operation: Operation, timeout: float | None
    ) -> Generator[float | None, None, Any]:
        """Run `operation`, and yield the remaining `timeout` whenever it must wait for input."""
        from psycopg import errors

        deadline = math.inf if timeout is None else scheduler.get_time() + timeout
        ready_events = None
        while True:
            try:
                awaited = operation.send(ready_events)
            except StopIteration as stop:
                self._forward_output()
                return stop.value
            if isinstance(awaited, tuple):  # A connection attempt also yields its socket.
                self._fileno, awaited = awaited
                endpoints[self._fileno] = self
            self._forward_output()
            while not (ready_events := awaited & self._get_ready_events()):
                if scheduler.now >= deadline:
                    raise errors._WaitTimeout("wait timeout expired")
                yield None if timeout is None else deadline - scheduler.now

    def run_operation(self, operation: Operation, timeout: float | None = None) -> Any:
        waits = self.iter_waits(operation, timeout)
        while True:
            try:
                remaining_seconds = next(waits)
            except StopIteration as stop:
                return stop.value
            scheduler.wait_until(lambda: self.is_readable, remaining_seconds)

    async def run_operation_async(self, operation: Operation, timeout: float | None) -> Any:
        loop, waits = asyncio.get_running_loop(), self.iter_waits(operation, timeout)
        while True:
            try:
                remaining_seconds = next(waits)
            except StopIteration as stop:
                return stop.value
            readable = self._input_waiter = loop.create_future()
            loop.add_reader(self._fileno, readable.cancel)
            try:
                await asyncio.wait([readable], timeout=remaining_seconds)
            finally:
                self._input_waiter = None
                loop.remove_reader(self._fileno)

    def close(self, timeout: float | None = None) -> None:
        super().close()
        if self._input_waiter and not self._input_waiter.get_loop().is_closed():
            self._input_waiter.cancel()
        if endpoints.get(self._fileno) is self:
            del endpoints[self._fileno]
        self.relay.close()
        if self._socket:
            self._socket.close()
            self._socket = None


def _get_endpoint(fileno: int) -> _LibpqEndpoint:
    endpoint = endpoints.get(fileno)
    if not isinstance(endpoint, _LibpqEndpoint):
        termination.halt_run(
            "unsupported", "This code used a libpq connection that psycopg.connect did not open."
        )
    return endpoint


def _wait_blocking(
    operation: Operation, fileno: int, interval: float = 0, timeout: float | None = None
) -> Any:
    return _get_endpoint(fileno).run_operation(operation, timeout)


async def _wait_async(
    operation: Operation, fileno: int, interval: float = 0, timeout: float | None = None
) -> Any:
    return await _get_endpoint(fileno).run_operation_async(operation, timeout)


def _get_connection_params(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Return connection parameters for a new relay, ignoring the host in `args` or `kwargs`."""
    from psycopg.conninfo import conninfo_to_dict

    parameters = conninfo_to_dict(*args, **kwargs)
    _connecting.endpoint = _LibpqEndpoint()
    return _connecting.endpoint.relay.redirect_parameters(parameters)


def _wait_for_connect_generator(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    """Complete a connection attempt. It takes no virtual time, so it may block an event loop."""
    try:
        return _connecting.endpoint.run_operation(operation)
    except BaseException:
        _connecting.endpoint.close()
        raise


def _wait_for_connect(pgconn: Any, *args: Any, encoding: str = "utf-8", **kwargs: Any) -> Any:
    from psycopg.generators import connect_poll

    return _wait_for_connect_generator(connect_poll(pgconn, encoding))


_client_endpoints: weakref.WeakKeyDictionary[Any, _LibpqEndpoint] = weakref.WeakKeyDictionary()


def _register_client(original: Function, client: Any, pgconn: Any) -> None:
    original(client, pgconn)
    endpoint = _client_endpoints[client] = _get_endpoint(pgconn.socket)
    # An unreferenced connection closes and releases its locks.
    weakref.finalize(client, endpoint.close).atexit = False


def _close_finished_endpoint(client: Any) -> None:
    if client.closed:  # A pool may have taken it back instead.
        _client_endpoints[client].close()


def _close_client(original: Function, client: Any) -> None:
    original(client)
    _close_finished_endpoint(client)


async def _close_async_client(original: Function, client: Any) -> None:
    await original(client)
    _close_finished_endpoint(client)


def create_psycopg_patches(psycopg: ModuleType) -> Iterator[Patch]:
    waiting = psycopg.waiting
    name = "_get_connection_params"
    yield replace_function(psycopg.Connection, name, _get_connection_params)
    yield replace_function(psycopg.AsyncConnection, name, wrap_as_async(_get_connection_params))
    waits: dict[str, Function] = {
        "wait_conn": _wait_for_connect_generator,
        "wait_connect": _wait_for_connect,
    }
    for name, wait in waits.items():
        if hasattr(waiting, name):
            yield replace_function(waiting, name, wait)
            yield replace_function(waiting, f"{name}_async", wrap_as_async(wait))
    yield route_calls(psycopg.BaseConnection, "__init__", _register_client)
    yield replace_function(waiting, "wait", _wait_blocking)
    yield replace_function(waiting, "wait_async", _wait_async)
    yield route_calls(psycopg.Connection, "close", _close_client)
    yield route_calls(psycopg.AsyncConnection, "close", _close_async_client)
    yield from create_shared_patches(psycopg, termination)
