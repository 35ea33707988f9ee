"""Connect every socket of a child process to the parent, regardless of the destination address.

Each socket object keeps a real file descriptor, which only identifies its endpoint.
"""

from __future__ import annotations

import errno
import itertools
import socket
from functools import partial
from typing import Any

from retrylab.child.connecting import create_socket_patches, describe_destination, is_udp_socket
from retrylab.child.patching import apply_patches, route_calls
from retrylab.child.virtual.endpoints import (
    LOCAL_ADDRESS,
    DatagramEndpoint,
    Endpoint,
    Listener,
    PairEndpoint,
    RemoteEndpoint,
    endpoints,
)
from retrylab.child.virtual.kernel_objects import local_pipes
from retrylab.child.virtual.lock_step import link
from retrylab.child.virtual.scheduler import scheduler
from retrylab.core.patching.attributes import Function, set_attribute

_real_socketpair = socket.socketpair
_connection_ids = itertools.count()
_MSG_DONTWAIT = getattr(socket, "MSG_DONTWAIT", 0)


def _connect_socket(sock: socket.socket, address: Any) -> None:
    if is_udp_socket(sock):
        endpoints[sock.fileno()] = DatagramEndpoint(address)
        return
    destination = describe_destination(link, sock, address)
    connection_id = next(_connection_ids)
    endpoints[sock.fileno()] = RemoteEndpoint(connection_id, address)
    try:
        link.call_parent("open_connection", connection_id, destination)
    except OSError:
        endpoints.pop(sock.fileno()).close()
        raise


def _create_socket_pair(*args: Any, **kwargs: Any) -> tuple[socket.socket, socket.socket]:
    # Windows has no socket pairs: Python emulates them with `connect`, which is replaced.
    has_real_pairs = hasattr(socket, "AF_UNIX")
    sockets = (
        _real_socketpair(*args, **kwargs) if has_real_pairs else (socket.socket(), socket.socket())
    )
    first, second = PairEndpoint(""), PairEndpoint("")
    first.peer, second.peer = second, first
    endpoints[sockets[0].fileno()], endpoints[sockets[1].fileno()] = first, second
    return sockets


def _listen_on_socket(sock: socket.socket, backlog: int = 0) -> None:
    endpoints.setdefault(sock.fileno(), Listener())


def _wait_until_readable(endpoint: Endpoint, timeout: float | None) -> None:
    """Wait up to `timeout` seconds, or indefinitely if None, until `endpoint` is readable.

    Like a real socket, raise `BlockingIOError` if `timeout` is 0 and `endpoint` is not readable,
    and `TimeoutError` if a positive `timeout` expires.
    """
    if timeout == 0 and not endpoint.is_readable:
        scheduler.run_deferred_call()
        if not endpoint.is_readable:
            raise BlockingIOError(errno.EWOULDBLOCK, "Resource temporarily unavailable")
    elif timeout != 0:
        if timeout:
            scheduler.timeouts.add(timeout)
        if not scheduler.wait_until(lambda: endpoint.is_readable, timeout):
            raise TimeoutError("timed out")


def _accept_connection(listener: Listener, sock: socket.socket) -> tuple[socket.socket, Any]:
    _wait_until_readable(listener, sock.gettimeout())
    if not listener.backlog:
        raise OSError(errno.EBADF, "Bad file descriptor")
    connection = socket.socket(sock.family, sock.type)
    endpoints[connection.fileno()] = listener.backlog.popleft()
    return connection, LOCAL_ADDRESS


def _receive_bytes(endpoint: Endpoint, sock: socket.socket, size: int, flags: int = 0) -> bytes:
    _wait_until_readable(endpoint, 0 if flags & _MSG_DONTWAIT else sock.gettimeout())
    if endpoint.error and not endpoint.receive_buffer:
        error, endpoint.error = endpoint.error, None
        raise error
    data = bytes(endpoint.receive_buffer[:size])
    if not flags & socket.MSG_PEEK:
        del endpoint.receive_buffer[:size]
    return data


def _receive_into_buffer(
    endpoint: Endpoint, sock: socket.socket, buffer: Any, nbytes: int = 0, flags: int = 0
) -> int:
    with memoryview(buffer).cast("B") as view:
        data = _receive_bytes(endpoint, sock, nbytes or len(view), flags)
        view[: len(data)] = data
    return len(data)


def _send_bytes(endpoint: Endpoint, sock: socket.socket, data: Any, flags: int = 0) -> int:
    if not scheduler.is_current_thread_scheduled:
        link.abort_process(
            "unsupported",
            "This code depends on a thread that native code started, which virtual time does "
            "not wait for. Replace that library with a stub.",
        )
    payload = bytes(data)
    endpoint.write_data(payload, is_blocking=sock.gettimeout() != 0)
    return len(payload)


def _send_all_bytes(endpoint: Endpoint, sock: socket.socket, data: Any, flags: int = 0) -> None:
    _send_bytes(endpoint, sock, data)


def _send_buffers(endpoint: Endpoint, sock: socket.socket, buffers: Any, *args: Any) -> int:
    return _send_bytes(endpoint, sock, b"".join(buffers))


def _shut_down_socket(endpoint: Endpoint, sock: socket.socket, how: int) -> None:
    if how != socket.SHUT_WR:
        endpoint.close(sock.gettimeout())
    elif isinstance(endpoint, PairEndpoint):
        endpoint.peer.is_at_eof = True


def _close_socket(original: Function, sock: socket.socket) -> None:
    if endpoint := endpoints.pop(sock.fileno(), None):
        endpoint.close(sock.gettimeout())
    original(sock)


def _detach_socket(original: Function, sock: socket.socket) -> Any:
    """Detach `sock`. If it belongs to a socket pair, remove its simulated endpoint.

    The detached descriptor will be used with `os.read` and `os.write`, which do real I/O.
    """
    if isinstance(endpoints.get(sock.fileno()), PairEndpoint):
        del endpoints[sock.fileno()]
        local_pipes.add(sock.fileno())
    return original(sock)


def _dispatch_to_endpoint(
    handler: Function, original: Function, sock: socket.socket, /, *args: Any, **kwargs: Any
) -> Any:
    endpoint = endpoints.get(sock.fileno())
    if endpoint:
        return handler(endpoint, sock, *args, **kwargs)
    return original(sock, *args, **kwargs)


def open_server_socket() -> socket.socket:
    """Return a listening socket that accepts the parent's connections."""
    sock = socket.socket()
    listener = endpoints[sock.fileno()] = Listener()
    link.event_handlers["accept_connection"] = lambda connection_id: listener.backlog.append(
        RemoteEndpoint(connection_id)
    )
    return sock


def install_sockets() -> None:
    endpoint_methods: dict[str, Function] = {
        "accept": _accept_connection,
        "recv": _receive_bytes,
        "recv_into": _receive_into_buffer,
        "send": _send_bytes,
        "sendall": _send_all_bytes,
        "sendmsg": _send_buffers,
        "shutdown": _shut_down_socket,
        "getpeername": lambda endpoint, sock: endpoint.peer_address,
        "getsockname": lambda endpoint, sock: LOCAL_ADDRESS,
    }
    for name, handler in endpoint_methods.items():
        if hasattr(socket.socket, name):
            apply_patches(route_calls(socket.socket, name, partial(_dispatch_to_endpoint, handler)))
    apply_patches(
        set_attribute(socket, "socketpair", _create_socket_pair),
        set_attribute(socket.socket, "bind", lambda sock, address: None),
        set_attribute(socket.socket, "listen", _listen_on_socket),
        route_calls(socket.socket, "_real_close", _close_socket),
        route_calls(socket.socket, "detach", _detach_socket),
        *create_socket_patches(link, _connect_socket),
    )
