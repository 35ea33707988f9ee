"""The psycopg patches that simulated and live processes share."""

from __future__ import annotations

import socket
from collections.abc import Generator, Iterator
from contextlib import closing
from types import ModuleType
from typing import Any

from retrylab.child.guards import create_guard_factory
from retrylab.child.patching import replace_function
from retrylab.core.clients.libpq_relay import create_libpq_guards, make_cancel_request
from retrylab.core.execution.termination import Termination
from retrylab.core.patching.attributes import Function, Patch

Operation = Generator[Any, Any, Any]
"""A psycopg generator, which yields the socket events that it waits for."""

# The parent identifies the database by its name, not by the address.
_SERVER_ADDRESS = ("postgresql", 5432)


def connect_to_parent() -> socket.socket:
    sock = socket.socket()
    sock.connect(_SERVER_ADDRESS)
    return sock


def wrap_as_async(function: Function) -> Function:
    async def call_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call_function


def _cancel_statement(client: Any, **options: Any) -> None:
    if client._should_cancel():
        with closing(connect_to_parent()) as sock:
            sock.sendall(make_cancel_request(client.pgconn.backend_pid))
            sock.recv(1)


def create_shared_patches(psycopg: ModuleType, termination: Termination) -> Iterator[Patch]:
    """Yield patches that send the cancel requests of `psycopg` to the parent.

    A call to a blocking method of `psycopg.pq` halts the run through `termination`.
    """
    yield replace_function(psycopg.BaseConnection, "cancel", _cancel_statement)
    yield replace_function(psycopg.Connection, "cancel_safe", _cancel_statement)
    yield replace_function(psycopg.AsyncConnection, "cancel_safe", wrap_as_async(_cancel_statement))
    yield from create_libpq_guards(psycopg, create_guard_factory(termination))
