"""The proxy's connections to the real server. They use real sockets and real time."""

from __future__ import annotations

import os
import selectors
import socket
import ssl
from collections.abc import Mapping
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from psycopg import pq
from psycopg.conninfo import make_conninfo

from retrylab.core.clients.libpq_relay import LibpqRelay
from retrylab.sim.patches.thread_state import suspend_patches
from retrylab.sim.postgres import wire
from retrylab.sim.postgres.wire import Backend, Frontend, Message, ServerError

CONNECT_TIMEOUT_SECONDS = 10
_LOGIN_POLL_SECONDS = 0.001
_RECEIVE_BYTES = 65536
_AUTHENTICATION_OK = Message(Backend.AUTHENTICATION, bytes(4))
_LOGIN_OPTIONS = ("user", "password", "krbsrvname", "gsslib", "channel_binding", "require_auth")


class Endpoint(NamedTuple):
    """The address and the credentials that libpq resolved from the server's URL."""

    options: dict[str, str]
    uses_tls: bool

    @classmethod
    def copy_settings(cls, connection: pq.abc.PGconn) -> Endpoint:
        """Return the endpoint of the established `connection`."""
        values = {option.keyword.decode(): option.val for option in connection.info}
        for name in ("host", "hostaddr", "port", "user", "password"):
            values[name] = getattr(connection, name)
        options = {name: value.decode() for name, value in values.items() if value}
        return cls(options, connection.ssl_in_use)

    def open_socket(self) -> socket.socket:
        host, port = self.options["host"], int(self.options["port"])
        if address := self.options.get("hostaddr"):
            sock = socket.create_connection((address, port), CONNECT_TIMEOUT_SECONDS)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            sock = socket.socket(socket.AF_UNIX)
            directory = "\0" + host[1:] if host.startswith("@") else host
            sock.connect(f"{directory}/.s.PGSQL.{port}")
        if not self.uses_tls:
            return sock
        with sock:
            sock.sendall(wire.encode_startup_packet(wire.SSL_REQUEST))
            if sock.recv(1) != b"S":
                raise ConnectionError(f"The server at {host}:{port} refused TLS.")
            return self._create_tls_context().wrap_socket(sock, server_hostname=host)

    def _create_tls_context(self) -> ssl.SSLContext:
        """Return a context that verifies the server, and presents a certificate, as libpq does."""
        options = self.options
        if os.name == "nt":
            directory = Path(os.environ["APPDATA"], "postgresql")
        else:
            directory = Path.home() / ".postgresql"
        root_path = options.get("sslrootcert", str(directory / "root.crt"))
        certificate_path = options.get("sslcert", str(directory / "postgresql.crt"))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = options.get("sslmode") == "verify-full"
        if root_path == "system":
            context.load_default_certs()
        elif os.path.exists(root_path) or options.get("sslmode", "").startswith("verify"):
            context.load_verify_locations(root_path)
        else:
            context.verify_mode = ssl.CERT_NONE
        if os.path.exists(certificate_path):
            key_path = options.get("sslkey", directory / "postgresql.key")
            context.load_cert_chain(certificate_path, key_path, options.get("sslpassword", ""))
        return context


class UpstreamConnection:
    """An authenticated connection that exchanges protocol messages."""

    def __init__(self, endpoint: Endpoint, parameters: Mapping[str, str]) -> None:
        """Log in to `endpoint` with the startup `parameters`, which must include "database"."""
        self.greeting = [_AUTHENTICATION_OK]
        """The messages of the startup, without the authentication exchange."""
        self.settings: dict[str, str] = {}
        """The latest value of each setting that the server reports, such as "TimeZone"."""
        self.was_interrupted = False
        """Whether the last exchange was aborted, so that its replies are still unread."""
        self._input, self._output = bytearray(), bytearray()
        strings = chain.from_iterable({**parameters, "user": endpoint.options["user"]}.items())
        with suspend_patches():
            self.socket = endpoint.open_socket()
            self.socket.setblocking(False)
            self._selector = selectors.DefaultSelector()
            self._selector.register(self.socket, selectors.EVENT_READ)
            try:
                body = wire.encode_strings(*strings, "")
                self._send_bytes(wire.encode_startup_packet(wire.PROTOCOL_VERSION, body))
                self._complete_startup(endpoint)
            except BaseException:
                self.close()
                raise
        key_data = next(message for message in self.greeting if message.kind == Backend.KEY_DATA)
        self.pid = int.from_bytes(key_data.body[:4])

    def _complete_startup(self, endpoint: Endpoint) -> None:
        while self.greeting[-1].kind != Backend.READY:
            message = self._receive_startup_message(None)
            if message and message.kind == Backend.AUTHENTICATION and message != _AUTHENTICATION_OK:
                self._authenticate_with_libpq(endpoint, message)

    def _receive_startup_message(self, timeout: float | None) -> Message | None:
        message = self.receive_message(timeout)
        if message and message.kind == Backend.ERROR:
            raise ServerError(message)
        if message and message.kind != Backend.AUTHENTICATION:
            self.greeting.append(message)
        return message

    def _authenticate_with_libpq(self, endpoint: Endpoint, challenge: Message) -> None:
        """Relay the authentication exchange that starts with `challenge` to libpq.

        libpq implements every authentication method.
        """
        options = {name: endpoint.options.get(name) for name in _LOGIN_OPTIONS}
        with closing(LibpqRelay(use_tcp=True)) as relay:
            address = relay.connection_options | {"host": endpoint.options["host"]}
            libpq = pq.PGconn.connect_start(make_conninfo("", **options, **address).encode())

            def poll_libpq() -> bytes:
                if libpq.connect_poll() == pq.PollingStatus.FAILED:
                    raise ConnectionError(libpq.get_error_message())
                return relay.receive_data()

            try:
                startup_packet = bytearray()
                while not wire.pop_startup_packet(startup_packet):
                    startup_packet += poll_libpq()
                # libpq rejects channel binding, because its own connection has no TLS.
                body = challenge.body.replace(b"SCRAM-SHA-256-PLUS\0", b"")
                message: Message | None = challenge._replace(body=body)
                while libpq.status != pq.ConnStatus.OK:
                    if message:
                        relay.send_data(message.encode_frame())
                    self._send_bytes(poll_libpq())
                    is_ready = self.greeting[-1].kind == Backend.READY
                    message = self._receive_startup_message(0 if is_ready else _LOGIN_POLL_SECONDS)
            finally:
                libpq.finish()

    def send_messages(self, *messages: Message) -> None:
        """Send `messages`. If the socket buffer is full, `receive_message` sends the remainder."""
        self._send_bytes(b"".join(message.encode_frame() for message in messages))

    @property
    def has_unsent_data(self) -> bool:
        return bool(self._output)

    def _send_bytes(self, data: bytes) -> None:
        self._output += data
        with suspend_patches():
            try:
                while self._output:
                    del self._output[: self.socket.send(self._output[:_RECEIVE_BYTES])]
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                pass
            except OSError:  # The next read returns the server's last error, and then EOF.
                self._output.clear()

    def receive_message(self, timeout: float | None = None) -> Message | None:
        """Return the next message, or None after `timeout` real seconds without network activity.

        Raise `ConnectionError` once the server has closed the connection.
        """
        while not (message := wire.pop_message(self._input)):
            with suspend_patches():
                write_event = selectors.EVENT_WRITE if self._output else 0
                self._selector.modify(self.socket, selectors.EVENT_READ | write_event)
                if not self._selector.select(timeout):
                    return None
                if self._output:
                    self._send_bytes(b"")
                with suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                    data = self.socket.recv(_RECEIVE_BYTES)
                    if not data:
                        raise ConnectionError("The server closed the connection.")
                    self._input += data
        if message.kind == Backend.PARAMETER_STATUS:
            name, value, _ = wire.decode_text(message.body).split("\0")
            self.settings[name] = value
        return message

    def receive_until(self, kind: bytes) -> list[Message]:
        """Return the messages up to and including the next one of type `kind`."""
        messages: list[Message] = []
        while not messages or messages[-1].kind != kind:
            message = self.receive_message()
            assert message
            messages.append(message)
        return messages

    def exchange_messages(self, *messages: Message) -> list[Message]:
        """Send `messages`, and return the replies up to ReadyForQuery. Raise on an error."""
        self.was_interrupted = True
        self.send_messages(*messages)
        replies = self.receive_until(Backend.READY)
        self.was_interrupted = False
        for reply in replies:
            if reply.kind == Backend.ERROR:
                raise ServerError(reply)
        return replies

    def fetch_rows(self, sql: str) -> list[list[str]]:
        """Execute `sql`, and return its rows as text. NULL is an empty string."""
        return decode_rows(self.exchange_messages(wire.make_query(sql)))

    def terminate_session(self) -> None:
        """End the session, and wait until its server process has released its locks and exited."""
        with suppress(OSError):
            self.send_messages(Message(Frontend.TERMINATE))
            while True:
                self.receive_message()
        self.close()

    def close(self) -> None:
        self._selector.close()
        self.socket.close()


def decode_rows(replies: list[Message]) -> list[list[str]]:
    """Return the text of each data row in `replies`. NULL is an empty string."""
    return [
        [wire.decode_text(value or b"") for value in wire.BodyReader(reply.body).read_values()]
        for reply in replies
        if reply.kind == Backend.DATA_ROW
    ]
