"""Patch smtplib to use a pipe to the world's mail service, without TLS."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.pipe import Socket, intercept_client, resolve_timeout
from retrylab.sim.connections import Connections


class _PlainTextContext:
    """A replacement for `ssl.SSLContext` that performs no handshake."""

    def wrap_socket(self, sock: Socket, server_hostname: str) -> Socket:
        return sock


def _open_socket(
    connections: Connections, original: Function, client: Any, host: str, port: int, timeout: Any
) -> Socket:
    if timeout == 0:
        raise ValueError("Non-blocking socket (timeout=0) is not supported")
    open_pipe = connections.get_listener(host)
    pipe = connections.greenlet_bridge.run_coroutine(open_pipe(connections, None))
    connections.cleanup_callbacks.append(client.close)
    return Socket(pipe, resolve_timeout(timeout))


def _send_data(connections: Connections, original: Function, client: Any, s: Any) -> None:
    """Write `s` as `SMTP.send` does, and then take its steps."""
    original(client, s)
    if isinstance(client.sock, Socket):
        client.sock.run_blocking(client.sock.pipe.flush_writes())


def _start_tls(
    connections: Connections, original: Function, client: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(client, context=_PlainTextContext())


def create_patches(smtplib: ModuleType) -> Iterator[Patch]:
    # `_get_socket` is the only method that connects. In `SMTP_SSL`, it also starts TLS.
    yield intercept_client(smtplib.SMTP, "_get_socket", _open_socket)
    yield intercept_client(smtplib.SMTP_SSL, "_get_socket", _open_socket)
    yield intercept_client(smtplib.SMTP, "send", _send_data)
    yield intercept_client(smtplib.SMTP, "starttls", _start_tls)
