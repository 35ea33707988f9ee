"""Redirect every connection of a live process to its parent, over real loopback sockets."""

from __future__ import annotations

import _socket
import itertools
import socket
from typing import Any

from retrylab.child.connecting import (
    create_socket_patches,
    describe_destination,
    is_udp_socket,
    reject_datagram,
)
from retrylab.child.link import Link
from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.patching.attributes import Function, set_attribute

HOST = "127.0.0.1"
CONNECTION_ID_BYTES = 8
"""The length of the connection ID, which precedes a client's data."""

_connect_real_socket, _send_real_data = socket.socket.connect, socket.socket.sendall
_bind_real_socket = socket.socket.bind


def create_real_listener() -> socket.socket:
    """Return a socket that is bound to a free loopback port."""
    listener = socket.socket()
    _bind_real_socket(listener, (HOST, 0))
    return listener


class _Redirector:
    """Connects sockets to the parent, and reports their writes, which may be steps."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._new_ids = itertools.count()
        self._connection_ids: dict[int, int] = {}
        """Maps the file descriptor of each redirected socket to the ID of its connection."""
        self.listening_ports: set[int] = set()

    def bind_socket(self, sock: socket.socket, address: Any) -> None:
        """Bind `sock` to a free loopback port, because every instance would bind `address`."""
        if sock.family == socket.AF_INET:
            _bind_real_socket(sock, (HOST, 0))
            self.listening_ports.add(sock.getsockname()[1])
        else:
            _bind_real_socket(sock, ("::1", 0) if sock.family == socket.AF_INET6 else address)

    def connect_socket(self, sock: socket.socket, address: Any) -> None:
        self._connection_ids.pop(sock.fileno(), None)
        if is_udp_socket(sock):  # Code connects one to find its own address.
            self.bind_socket(sock, address)
            return _connect_real_socket(sock, sock.getsockname())
        destination = describe_destination(self._link, sock, address)
        if destination.host == HOST and destination.port in self.listening_ports:
            return _connect_real_socket(sock, address)  # Windows emulates socket pairs this way.
        connection_id = next(self._new_ids)
        port, is_redirected = self._link.call_parent("open_connection", connection_id, destination)
        timeout = sock.gettimeout()
        if sock.family != socket.AF_INET:  # Reopen it, because Windows has no `dup2` for sockets.
            _socket.socket.close(sock)
            _socket.socket.__init__(sock, socket.AF_INET)
        try:
            sock.setblocking(True)
            _connect_real_socket(sock, (HOST, port))
            if is_redirected:
                _send_real_data(sock, connection_id.to_bytes(CONNECTION_ID_BYTES))
                self._connection_ids[sock.fileno()] = connection_id
        finally:
            sock.settimeout(timeout)

    def send_data(self, original: Function, sock: socket.socket, data: Any, *args: Any) -> Any:
        """Send `data` on `sock` with `original`, and return its result.

        If `sock` is redirected, block until the parent has executed the steps for the sent bytes.
        """
        if is_udp_socket(sock):
            reject_datagram(self._link)
        result = original(sock, data, *args)
        connection_id = self._connection_ids.get(sock.fileno())
        if connection_id is not None:
            byte_count = memoryview(data).nbytes if result is None else result
            is_blocking = sock.gettimeout() != 0
            self._link.call_parent(
                "read_from_connection", connection_id, byte_count, blocks_loop=not is_blocking
            )
        return result

    def close_socket(self, original: Function, sock: socket.socket) -> None:
        connection_id = self._connection_ids.pop(sock.fileno(), None)
        if connection_id is not None:
            self._link.notify_parent("close_connection", connection_id, sock.gettimeout())
        original(sock)


def install_socket_redirection(link: Link) -> None:
    """Make every socket connect to the parent at the other end of `link`."""
    redirector = _Redirector(link)
    # Applied first, because the `sendmsg` patch below must wrap the one among these.
    apply_patches(*create_socket_patches(link, redirector.connect_socket))
    apply_patches(
        set_attribute(
            socket.socket, "bind", lambda sock, address: redirector.bind_socket(sock, address)
        ),
        route_calls(socket.socket, "_real_close", redirector.close_socket),
        *(
            route_calls(socket.socket, name, redirector.send_data)
            for name in ("send", "sendall", "sendmsg")
            if hasattr(socket.socket, name)
        ),
    )
