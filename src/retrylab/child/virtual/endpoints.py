"""The state that the kernel would keep for each socket of a child process."""

from __future__ import annotations

from collections import deque
from typing import Any

from retrylab.child.connecting import reject_datagram
from retrylab.child.origins import get_user_stack
from retrylab.child.virtual.lock_step import link
from retrylab.child.virtual.scheduler import scheduler
from retrylab.core.execution.remote_frames import PackedFrames

LOCAL_ADDRESS = ("127.0.0.1", 50000)


class Endpoint:
    """One end of a stream. Its send buffer is unlimited, so it is always writable."""

    def __init__(self, peer_address: Any = LOCAL_ADDRESS) -> None:
        self.peer_address = peer_address
        self.receive_buffer = bytearray()
        self.is_at_eof = False
        self.error: OSError | None = None

    @property
    def is_readable(self) -> bool:
        return bool(self.receive_buffer) or self.is_at_eof

    def write_data(self, data: bytes, is_blocking: bool) -> None:
        """Send `data` to the peer. `is_blocking` is the mode of the socket."""
        raise NotImplementedError

    def close(self, timeout: float | None = None) -> None:
        """Close the stream. `timeout` is that of the socket, in seconds."""
        self.is_at_eof = True


class PairEndpoint(Endpoint):
    """An end of a socket pair, such as the one that wakes an event loop."""

    peer: PairEndpoint

    def write_data(self, data: bytes, is_blocking: bool) -> None:
        self.peer.receive_buffer += data

    def close(self, timeout: float | None = None) -> None:
        self.is_at_eof = self.peer.is_at_eof = True


class DatagramEndpoint(Endpoint):
    """A connected datagram socket. A write halts the run.

    Applications connect such a socket to determine their local IP address.
    """

    def write_data(self, data: bytes, is_blocking: bool) -> None:
        reject_datagram(link)


class RemoteEndpoint(Endpoint):
    """The child's end of a connection whose other end is in the parent."""

    def __init__(self, connection_id: int, peer_address: Any = LOCAL_ADDRESS) -> None:
        super().__init__(peer_address)
        self._connection_id = connection_id
        self._send_buffer = bytearray()
        self._write_stack: PackedFrames = ()
        remote_endpoints[connection_id] = self

    def write_data(self, data: bytes, is_blocking: bool) -> None:
        """Send `data` to the parent. Unless `is_blocking`, return after its steps are executed.

        If `is_blocking` is true, writes are buffered until the thread waits, because a client may
        send one pipeline in several writes.
        """
        if not is_blocking:
            link.call_parent("write_to_connection", self._connection_id, data, blocks_loop=True)
            return
        if not self._send_buffer:
            scheduler.run_deferred_call()
            scheduler.before_next_wait = self._flush_writes
            self._write_stack = get_user_stack()
        self._send_buffer += data

    def _flush_writes(self) -> None:
        data, self._send_buffer = bytes(self._send_buffer), bytearray()
        if data:
            link.call_parent(
                "write_to_connection", self._connection_id, data, stack=self._write_stack
            )

    def close(self, timeout: float | None = None) -> None:
        super().close()
        if remote_endpoints.pop(self._connection_id, None):
            data, self._send_buffer = bytes(self._send_buffer), bytearray()
            if data:
                link.notify_parent(
                    "write_to_connection", self._connection_id, data, stack=self._write_stack
                )
            link.notify_parent("close_connection", self._connection_id, timeout)


class Listener(Endpoint):
    """A listening socket."""

    def __init__(self) -> None:
        super().__init__()
        self.backlog: deque[Endpoint] = deque()

    @property
    def is_readable(self) -> bool:
        return bool(self.backlog) or self.is_at_eof


def _receive_data(connection_id: int, data: bytes) -> None:
    if endpoint := remote_endpoints.get(connection_id):
        endpoint.receive_buffer += data


def _receive_eof(connection_id: int, error: OSError | None) -> None:
    if endpoint := remote_endpoints.get(connection_id):
        endpoint.is_at_eof, endpoint.error = True, error


endpoints: dict[int, Endpoint] = {}
"""Maps the file descriptor of each connected or listening socket to its endpoint."""
remote_endpoints: dict[int, RemoteEndpoint] = {}
"""Maps the ID of each open connection to its endpoint."""

link.event_handlers.update(receive_data=_receive_data, receive_eof=_receive_eof)
