"""Connect psycopg in a live process to the parent, through a `LibpqRelay` and a socket."""

from __future__ import annotations

import select
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from retrylab.child.libpq import Operation, connect_to_parent, create_shared_patches
from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.clients.libpq_relay import LibpqRelay
from retrylab.core.execution.termination import Termination
from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import

_RECEIVE_BYTES = 65536


class _Tunnel:
    """Copies data between one libpq connection and the parent."""

    def __init__(self, relay: LibpqRelay) -> None:
        self._relay = relay
        self._socket = connect_to_parent()
        self._socket.setblocking(False)
        self._lock = threading.Lock()

    def copy_until_closed(self) -> None:
        """Forward data between the relay and the parent until libpq closes its connection.

        This covers the parent's replies, and libpq's output outside an operation, such as the
        startup message.
        """
        relay = self._relay
        sources: list[Any] = [relay, self._socket]
        with closing(relay), self._socket:
            while not relay.is_client_closed:
                select.select(sources, [relay] if relay.has_unsent_data else [], [])
                with self._lock:
                    self._forward_output()
                    if not self._forward_input():
                        sources = [relay]

    def _forward_input(self) -> bool:
        """Forward the parent's pending data to libpq. Return False on EOF or a connection error."""
        try:
            data = self._socket.recv(_RECEIVE_BYTES)
        except BlockingIOError:
            self._relay.send_data(b"")
            return True
        except ConnectionError:
            data = b""
        if data:
            self._relay.send_data(data)
        else:
            self._relay.send_eof()
        return bool(data)

    def _forward_output(self) -> None:
        data = self._relay.receive_data()
        with suppress(ConnectionError):  # `_forward_input` reports it to libpq.
            while data:
                select.select([], [self._socket], [])
                data = data[self._socket.send(data) :]

    def wrap_operation(self, operation: Operation) -> Operation:
        """Run `operation`, and send its output from the caller's task, which owns its steps."""
        ready_events = None
        while True:
            with self._lock:
                try:
                    awaited_events = operation.send(ready_events)
                except StopIteration as stop:
                    return stop.value
                finally:
                    self._forward_output()
            ready_events = yield awaited_events


_tunnels: WeakValueDictionary[int, _Tunnel] = WeakValueDictionary()
"""Maps the file descriptor of each libpq socket to its tunnel."""


def _start_connection(original: Function, /, *args: Any) -> Any:
    """Call `original` to start a connection to a new tunnel, and return the `PGconn`.

    The last item of `args` is the conninfo string, whose host is ignored.
    """
    from psycopg import conninfo, pq

    parameters = conninfo.conninfo_to_dict(args[-1].decode())
    relay = LibpqRelay()
    redirected = conninfo.make_conninfo("", **relay.redirect_parameters(parameters))
    pgconn = original(*args[:-1], redirected.encode())
    if pgconn.status == pq.ConnStatus.BAD:
        relay.close()
    else:
        tunnel = _tunnels[pgconn.socket] = _Tunnel(relay)
        threading.Thread(target=tunnel.copy_until_closed, daemon=True).start()
    return pgconn


def _wait_for_operation(
    original: Function, operation: Operation, fileno: int, *args: Any, **kwargs: Any
) -> Any:
    return original(_tunnels[fileno].wrap_operation(operation), fileno, *args, **kwargs)


def install_psycopg_redirection(termination: Termination) -> None:
    """Patch psycopg when it is imported. A call that bypasses the patches halts `termination`."""

    def create_patches(psycopg: ModuleType) -> Iterator[Patch]:
        yield route_calls(psycopg.pq.PGconn, "connect_start", _start_connection)
        yield route_calls(psycopg.waiting, "wait", _wait_for_operation)
        yield route_calls(psycopg.waiting, "wait_async", _wait_for_operation)
        yield from create_shared_patches(psycopg, termination)

    apply_patches(patch_on_import("psycopg", create_patches))
