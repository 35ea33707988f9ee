"""In-memory connections, which a client uses as an asyncio transport, a stream or a socket."""

from __future__ import annotations

import asyncio
import errno
import io
import threading
from collections.abc import Callable
from socket import getdefaulttimeout
from typing import Any, NoReturn

from retrylab.core.execution.frames import get_thread_stack
from retrylab.core.execution.termination import RunAborted
from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.connections import Connections, get_connections
from retrylab.sim.loop import REAL_THREAD_MESSAGE, VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls
from retrylab.sim.patches.thread_state import current

_PEER_ADDRESS = ("127.0.0.1", 0)


def intercept_client(target: Any, name: str, handler: Function) -> Patch:
    """Return a patch that routes `target.name` to `handler(connections, original, *args)`.

    The patch applies only during a run. A call from a real thread ends the run as unsupported.
    """

    def call_handler(loop: VirtualLoop, /, *args: Any, **kwargs: Any) -> Any:
        if current.loop is None:
            start_stack = loop.real_threads.get(threading.current_thread(), [])
            loop.termination.request_stop(
                "unsupported", REAL_THREAD_MESSAGE, start_stack + get_thread_stack()
            )
            raise RunAborted
        return handler(get_connections(loop), *args, **kwargs)

    return intercept_calls(target, name, call_handler)


class Pipe(asyncio.Transport):
    """An in-memory connection, whose server end is implemented by a subclass.

    Like a kernel socket buffer, it receives data even while the client's process is stalled.
    """

    def __init__(self, connections: Connections, protocol: asyncio.Protocol | None = None) -> None:
        super().__init__({"peername": _PEER_ADDRESS, "sockname": _PEER_ADDRESS})
        self.connections, self.loop = connections, connections.loop
        self.schedule = connections.schedule
        self.expired_timeout: float | None = None
        """The timeout in seconds that ended the last read, or None if it did not time out."""
        self.has_pending_read = False
        """Whether the last read is still waiting, or was cancelled."""
        self._protocol = protocol
        self._receive_buffer = bytearray()
        self._closed = False
        self._error: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        if protocol is not None:
            protocol.connection_made(self)

    # Server side

    def deliver_data(self, data: bytes) -> None:
        """Pass `data` from the server to the client, unless the pipe is closed."""
        if data and not self._closed:
            if self._protocol is not None:
                self._protocol.data_received(data)
            else:
                self._receive_buffer += data
                self._wake_reader()

    def close_from_server(self, error: OSError | None = None) -> None:
        """Close the connection gracefully or, if `error` is given, reset it with that error."""
        if not self._closed:
            self._closed, self._error = True, error
            self._wake_reader()
            if self._protocol is not None and not self.loop.is_closed():
                self.loop.call_soon(
                    self._protocol.connection_lost, error, context=self.loop.unowned_context
                )

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # Client side

    async def flush_writes(self) -> None:
        """Take the steps of the buffered data, without waiting for a reply."""

    @property
    def is_readable(self) -> bool:
        return bool(self._receive_buffer) or self.is_closing()

    async def wait_until_readable(self, timeout: float | None) -> bool:
        """Wait up to `timeout` seconds for data or EOF, and return whether either arrived."""
        if not self.is_readable and timeout != 0:
            self._waiter = self.loop.create_future()
            delay = float("inf") if timeout is None else timeout
            timer = self.loop.call_later(delay, self._wake_reader)
            try:
                await self._waiter
            finally:
                timer.cancel()
        return self.is_readable

    async def read_bytes(self, size: int, timeout: float | None) -> bytes:
        """Return up to `size` bytes, like `socket.recv` with a timeout of `timeout` seconds."""
        self.has_pending_read = True
        self.expired_timeout = None if await self.wait_until_readable(timeout) else timeout
        self.has_pending_read = False
        if self.expired_timeout == 0:
            raise BlockingIOError(errno.EWOULDBLOCK, "Resource temporarily unavailable")
        if self.expired_timeout:
            raise TimeoutError("timed out")
        if self._error and not self._receive_buffer:
            raise self._error
        data = bytes(self._receive_buffer[:size])
        del self._receive_buffer[:size]
        return data

    def close(self) -> None:
        self.close_from_server()

    def abort(self) -> None:
        self.close()

    def is_closing(self) -> bool:
        return self._closed or self.loop.is_closed()

    def get_write_buffer_size(self) -> int:
        return 0

    def pause_reading(self) -> None:
        """Do nothing, because a pipe has no flow control."""

    resume_reading = pause_reading


class Socket:
    """The subset of the blocking socket API that the patched clients use, over a pipe."""

    def __init__(self, pipe: Pipe, timeout: float | None = None) -> None:
        self.pipe = pipe
        self._timeout = timeout
        self._reference_count = 1
        self.run_blocking = pipe.connections.greenlet_bridge.run_coroutine
        self.sendall = pipe.write

    def settimeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    def gettimeout(self) -> float | None:
        return self._timeout

    def getpeername(self) -> tuple[str, int]:
        return _PEER_ADDRESS

    getsockname = getpeername

    def fileno(self) -> NoReturn:
        self.pipe.loop.termination.halt_run(
            "unsupported",
            (
                "socket.fileno() is unsupported: a simulated socket has no file descriptor. "
                "The code must not poll a client's socket directly."
            ),
        )

    def recv(self, size: int) -> bytes:
        return self.run_blocking(self.pipe.read_bytes(size, self._timeout))

    def recv_into(self, buffer: Any) -> int:
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def makefile(self, mode: str) -> io.BufferedReader[Any]:
        self._reference_count += 1
        return _SocketFile(self)

    def shutdown(self, how: int) -> None:
        self.pipe.close()

    def close(self) -> None:
        """Close the pipe once this socket and every file from `makefile` are closed."""
        self._reference_count -= 1
        if not self._reference_count:
            self.pipe.close()


class _SocketFile(io.BufferedReader):
    """The buffered stream that `Socket.makefile` returns."""

    def __init__(self, socket: Socket) -> None:
        super().__init__(_SocketReader(socket))
        self._pipe = socket.pipe

    def close(self) -> None:
        """Close the stream, unless the run has ended during a read.

        The reading thread then holds the buffer's lock, and is not resumed before cleanup ends.
        """
        if not (self._pipe.schedule.finished and self._pipe.has_pending_read):
            super().close()


class _SocketReader(io.RawIOBase):
    """The raw stream behind `Socket.makefile`."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._socket.recv_into(buffer)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._socket.close()


def resolve_timeout(timeout: object) -> float | None:
    """Return `timeout` in seconds, or the global default if it is the `socket` sentinel for it."""
    return timeout if isinstance(timeout, int | float | None) else getdefaulttimeout()


def wait_for_socket(
    _: Connections, original: Function, sock: Any, timeout: float | None = None
) -> Any:
    """Wait until `sock` is readable. This replaces a library's poll of its file descriptor."""
    if isinstance(sock, Socket):
        return sock.run_blocking(sock.pipe.wait_until_readable(timeout))
    return original(sock, timeout)


def wait_for_pool(
    connections: Connections, is_available: Callable[[], object], timeout: float | None
) -> bool:
    """Block in virtual time until `is_available()` is true. Return False after `timeout` seconds.

    A real wait for a pooled connection would deadlock, because the thread that holds the connection
    would never be scheduled.
    """

    async def sleep_with_backoff(elapsed: float, remaining: float) -> None:
        await asyncio.sleep(min(0.001 + elapsed / 50, remaining))

    return connections.greenlet_bridge.wait_until(is_available, timeout, sleep_with_backoff)
