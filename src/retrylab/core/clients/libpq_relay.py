"""A relay between libpq, which does its I/O in C, and Python code, over a real socket.

This module uses `_socket`, so that neither the simulator's nor a child's patches of `socket` apply.
"""

from __future__ import annotations

import _socket
import itertools
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NoReturn

from retrylab.core.execution.termination import Termination
from retrylab.core.patching.attributes import AddGuard, Patch

_MAX_PARENT_CHARS = 60
"""The path of a Unix socket is limited to about 100 bytes."""
_BLOCKING_METHODS = ("connect", "reset", "exec_", "exec_params", "exec_prepared", "prepare", "ping")
_RECEIVE_BYTES = 65536
_CANCEL_REQUEST_HEADER = struct.pack("!ii", 16, 80877102)
_SECURITY_OPTION_PREFIXES = ("ssl", "channel_binding", "require", "load_balance_hosts")
_directory_numbers = itertools.count()


def _create_private_directory() -> str:
    """Create a temporary directory with mode 0o700, and return its path.

    `tempfile` is not used, because it would consume the run's seeded random numbers.
    """
    parent = os.environ.get("TMPDIR", "")
    if len(parent) > _MAX_PARENT_CHARS or not os.path.isabs(parent) or not os.path.isdir(parent):
        parent = "/tmp"
    while True:
        name = f"retrylab-{os.getpid()}-{next(_directory_numbers)}"
        path = os.path.join(parent, name)
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
            return path


def make_cancel_request(pid: int) -> bytes:
    """Return the packet that cancels the statement of the session `pid`. No key is checked."""
    return _CANCEL_REQUEST_HEADER + struct.pack("!ii", pid, 0)


def create_libpq_guards(psycopg: ModuleType, add_guard: AddGuard) -> Iterator[Patch]:
    """Yield guards, created by `add_guard`, that reject the blocking methods of `psycopg.pq`.

    These methods block inside libpq, which prevents the relay from sending a reply.
    """

    def reject_call(termination: Termination, /, *args: Any, **kwargs: Any) -> NoReturn:
        termination.halt_run(
            "unsupported",
            "This code calls a blocking method of psycopg.pq, which the simulator does not "
            "support. Nothing was sent. Use psycopg.connect and Connection.execute.",
        )

    for name in _BLOCKING_METHODS:
        yield add_guard(psycopg.pq.PGconn, name, reject_call)


class LibpqRelay:
    """The server end of one libpq connection. No method blocks.

    Start the connection with `connection_options`, and then exchange data.
    """

    def __init__(self, *, use_tcp: bool = not hasattr(_socket, "AF_UNIX")) -> None:
        self.is_client_closed = False
        self._directory: str | None = None
        self._connection: _socket.socket | None = None
        self._output = bytearray()
        self._is_output_finished = False
        self._listener = _socket.socket(_socket.AF_INET if use_tcp else _socket.AF_UNIX)
        if use_tcp:
            self._listener.bind(("127.0.0.1", 0))
            port = self._listener.getsockname()[1]
            address = {"host": "127.0.0.1", "hostaddr": "127.0.0.1", "port": str(port)}
        else:
            self._directory = _create_private_directory()
            self._listener.bind(f"{self._directory}/.s.PGSQL.5432")
            address = {"host": self._directory, "hostaddr": "", "port": "5432"}
        self._listener.listen(1)
        self._listener.setblocking(False)
        self.connection_options = address | {"sslmode": "disable", "gssencmode": "disable"}

    def redirect_parameters(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return the libpq `parameters` with the relay's address and security options."""
        names = [name for name in parameters if not name.startswith(_SECURITY_OPTION_PREFIXES)]
        return {name: parameters[name] for name in names} | self.connection_options

    def fileno(self) -> int:
        """Return the descriptor that is readable when a connection, data or EOF is pending.

        `receive_data` handles all three.
        """
        return (self._connection or self._listener).fileno()

    @property
    def has_unsent_data(self) -> bool:
        return bool(self._output)

    def _accept_client(self) -> _socket.socket | None:
        if self._connection is None and not self.is_client_closed:
            with suppress(BlockingIOError):
                descriptor, _ = self._listener._accept()  # type: ignore[attr-defined]
                self._connection = _socket.socket(fileno=descriptor)
                self._connection.setblocking(False)
                if self._directory is None:
                    self._connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
                self._close_listener()
        return self._connection

    def _close_listener(self) -> None:
        self._listener.close()
        if self._directory:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._directory}/.s.PGSQL.5432")
                os.rmdir(self._directory)
            self._directory = None

    def receive_data(self) -> bytes:
        """Return the bytes that libpq sent since the last call, and update `is_client_closed`."""
        connection = self._accept_client()
        chunks = []
        try:
            while connection and not self.is_client_closed:
                chunks.append(connection.recv(_RECEIVE_BYTES))
                self.is_client_closed = not chunks[-1]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.is_client_closed = True
        return b"".join(chunks)

    def send_data(self, data: bytes) -> None:
        """Send `data` to libpq. If the socket buffer is full, later calls send the remainder."""
        self._output += data
        connection = self._accept_client()
        if connection:
            with suppress(OSError):  # The socket is full, or libpq has closed it.
                while self._output:
                    del self._output[: connection.send(self._output[:_RECEIVE_BYTES])]
                if self._is_output_finished:
                    connection.shutdown(_socket.SHUT_WR)

    def send_eof(self) -> None:
        self._is_output_finished = True
        self.send_data(b"")

    def is_client_readable(self, client_fileno: int) -> bool:
        """Return whether libpq's socket, `client_fileno`, has unread data or EOF."""
        if self.is_client_closed:
            return True
        self.send_data(b"")
        with _borrow_socket(client_fileno) as client:
            try:
                client.recv(1, _socket.MSG_PEEK)
            except BlockingIOError:
                return False
            except ConnectionError:
                pass
        return True

    def close(self) -> None:
        self.is_client_closed = True
        self._close_listener()
        if self._connection:
            self._connection.close()


@contextmanager
def _borrow_socket(fileno: int) -> Iterator[_socket.socket]:
    sock = _socket.socket(fileno=fileno)
    try:
        sock.setblocking(False)
        yield sock
    finally:
        sock.detach()
