"""The socket patches that simulated and live processes share."""

from __future__ import annotations

import errno
import socket
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from retrylab.child.http_clients import take_http_attempt
from retrylab.child.link import Link, RemoteTermination
from retrylab.child.patching import route_calls
from retrylab.child.resolver import get_host_and_port
from retrylab.core.patching.attributes import Function, Patch, set_attribute
from retrylab.core.processes.messages import Destination


def is_udp_socket(sock: socket.socket) -> bool:
    return sock.type == socket.SOCK_DGRAM and sock.family in (socket.AF_INET, socket.AF_INET6)


def reject_datagram(link: Link) -> NoReturn:
    """Halt the run through `link`, because the code uses a datagram socket."""
    RemoteTermination(link).halt_run(
        "unsupported",
        "This code tried to use the real network through a datagram socket. Nothing was sent. "
        "Only stream connections are simulated, so disable this client or replace it with a stub.",
    )


def describe_destination(link: Link, sock: socket.socket, address: Any) -> Destination:
    """Return the `Destination` that the parent requires to connect `sock` to `address`.

    Raise `ConnectionRefusedError` if the connection for the announced HTTP request is refused.
    """
    if sock.type != socket.SOCK_STREAM:
        reject_datagram(link)
    module_names = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)]
    host, port = get_host_and_port(address)
    return Destination(host, port, take_http_attempt(link), "smtplib" in module_names)


def create_socket_patches(
    link: Link, connect_socket: Callable[[socket.socket, Any], None]
) -> Iterator[Patch]:
    """Yield patches that connect sockets with `connect_socket`.

    Sending a datagram halts the run through `link`.
    """

    def connect_with_error_code(sock: socket.socket, address: Any) -> int:
        try:
            connect_socket(sock, address)
        except OSError as error:
            return error.errno or errno.ECONNREFUSED
        return 0

    def send_message(original: Function, sock: socket.socket, /, *args: Any) -> Any:
        match args:
            case (_buffers, _ancillary_data, _flags, address) if address is not None:
                reject_datagram(link)
        return original(sock, *args)

    yield set_attribute(
        socket.socket, "connect", lambda sock, address: connect_socket(sock, address)
    )
    yield set_attribute(socket.socket, "connect_ex", connect_with_error_code)
    yield set_attribute(socket.socket, "sendto", lambda sock, *args: reject_datagram(link))
    if hasattr(socket.socket, "sendmsg"):
        yield route_calls(socket.socket, "sendmsg", send_message)
    # `os.sendfile` would write to the descriptor without calling the patched `send`.
    yield set_attribute(socket.socket, "sendfile", vars(socket.socket)["_sendfile_use_send"])
    # The C finalizer would close the descriptor without calling the patched `_real_close`.
    yield set_attribute(socket.socket, "__del__", lambda sock: sock._real_close())
