"""Block real network access by synchronous clients, which bypass the event loop's guards."""

from __future__ import annotations

import asyncio
import socket
import ssl
import sys
import urllib.request
from typing import Any

from retrylab.core.patching.attributes import Function
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import add_guard, intercept_calls
from retrylab.sim.patches.thread_state import suspend_patches


def _reject_send(
    loop: VirtualLoop, sock: socket.socket, data: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Halt the run if `sock` is a network socket or is connected to a named Unix socket.

    A single null byte is allowed, because that is how an event loop, such as a notebook's, is woken
    through its socket pair.
    """
    if data != b"\0" and (sock.family in (socket.AF_INET, socket.AF_INET6) or sock.getpeername()):
        loop.termination.halt_run(
            "unsupported",
            "This code tried to use the real network, on a connection that was opened before the "
            "run. Nothing was sent. Create the client inside the run.",
        )


def _raise_unknown_host(loop: VirtualLoop, *args: Any) -> None:
    raise socket.herror(1, "Unknown host")


def _create_socket_pair(loop: VirtualLoop, original: Function, /, *args: Any) -> Any:
    with suspend_patches():  # Python emulates a socket pair on Windows with `connect`.
        return original(*args)


PATCHES = [
    # The originals would query a real DNS server.
    intercept_calls(socket, "gethostbyname", lambda loop, original, name: "127.0.0.1"),
    intercept_calls(
        socket, "gethostbyname_ex", lambda loop, original, name: (name, [], ["127.0.0.1"])
    ),
    add_guard(socket, "gethostbyaddr", _raise_unknown_host),
    add_guard(socket, "getnameinfo", VirtualLoop.reject_network_access),
    add_guard(socket, "getaddrinfo", VirtualLoop.reject_network_access),
    *(
        add_guard(socket.socket, name, VirtualLoop.reject_network_access)
        for name in ("connect", "connect_ex", "sendto")
    ),
    *(
        add_guard(socket.socket, name, _reject_send)
        for name in ("send", "sendall", "sendmsg", "sendfile")
        if hasattr(socket.socket, name)
    ),
    *(add_guard(ssl.SSLSocket, name, _reject_send) for name in ("send", "write")),
    # The host's proxy settings do not apply to the simulated network.
    intercept_calls(urllib.request, "getproxies", lambda loop, original: {}, real_threads=False),
    intercept_calls(
        urllib.request, "proxy_bypass", lambda *args, **kwargs: True, real_threads=False
    ),
]
if sys.platform == "win32":
    PATCHES += [
        intercept_calls(socket, "socketpair", _create_socket_pair),
        # A thread's default event loop does not call the methods of its sockets.
        add_guard(asyncio.IocpProactor, "connect", VirtualLoop.reject_network_access),
        add_guard(asyncio.IocpProactor, "sendto", VirtualLoop.reject_network_access),
    ]
