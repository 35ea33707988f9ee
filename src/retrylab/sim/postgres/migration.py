"""The loopback endpoint that a schema or a migration connects to.

It runs on real threads and takes no steps. It only rewrites SQL, so that the tables, functions and
rows that a migration creates use virtual time and the seed.
"""

from __future__ import annotations

import hmac
import secrets
import selectors
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Protocol
from urllib.parse import quote

from retrylab.sim.postgres import wire
from retrylab.sim.postgres.rewrite import UnsupportedSqlError
from retrylab.sim.postgres.server import PostgresServer
from retrylab.sim.postgres.translator import (
    MAINTENANCE_DATABASES,
    REAL_DATABASE_MESSAGE,
    MessageTranslator,
    ServerWideCommandError,
    restore_column_names,
)
from retrylab.sim.postgres.upstream import UpstreamConnection
from retrylab.sim.postgres.wire import Backend, Message, ServerError

_PASSWORD_REQUEST = Message(Backend.AUTHENTICATION, (3).to_bytes(4))
_RECEIVE_BYTES = 65536
_SEND_POLL_SECONDS = 0.001


class MigrationTarget(Protocol):
    """The members of `PostgresStorage` that a migration uses."""

    name: str
    server: PostgresServer

    def open_session(
        self, parameters: Mapping[str, str], seed: str
    ) -> tuple[UpstreamConnection, dict[str, int]]: ...

    def create_translator(
        self, connection: UpstreamConnection, parameters: Mapping[str, str]
    ) -> MessageTranslator: ...


class _MigrationServer(socketserver.ThreadingTCPServer):
    def __init__(self, storage: MigrationTarget, seed: int, now: int) -> None:
        super().__init__(("127.0.0.1", 0), _MigrationHandler)
        self.storage, self.seed, self.now = storage, seed, now
        self.password = secrets.token_hex(16)
        """Other local users can connect to the port, and must not get the server's privileges."""
        self.rejections: list[Exception] = []
        self.sessions: list[UpstreamConnection] = []
        self.stop_reader, self.stop_writer = socket.socketpair()

    def accept_connections(self) -> None:
        while _wait_for_input(self.stop_reader, self.socket):
            self.handle_request()


def _wait_for_input(stop_reader: socket.socket, *sockets: socket.socket) -> list[object]:
    """Wait for input, and return the readable `sockets`, or [] if `stop_reader` is readable."""
    with selectors.DefaultSelector() as selector:
        for sock in (stop_reader, *sockets):
            selector.register(sock, selectors.EVENT_READ)
        readable: list[object] = [key.fileobj for key, _ in selector.select()]
    return [] if stop_reader in readable else readable


class _MigrationHandler(socketserver.BaseRequestHandler):
    server: _MigrationServer

    def handle(self) -> None:
        self._input = bytearray()
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            try:
                self._serve_client()
            except ServerError as error:
                self.request.sendall(error.response.encode_frame())
            except (UnsupportedSqlError, ServerWideCommandError) as error:
                self.server.rejections.append(error)
                self._send_fatal_error("0A000", str(error))

    def _send_fatal_error(self, sqlstate: str, text: str) -> None:
        error = wire.make_error({"S": "FATAL", "V": "FATAL", "C": sqlstate, "M": text})
        self.request.sendall(error.encode_frame())

    def _receive_input(self, *other_sockets: socket.socket) -> None:
        """Wait until the client or one of `other_sockets` is readable, and read from the client."""
        readable = _wait_for_input(self.server.stop_reader, self.request, *other_sockets)
        if not readable:
            raise ConnectionError("The migration has returned.")
        if self.request in readable:
            data = self.request.recv(_RECEIVE_BYTES)
            if not data:
                raise ConnectionError("The client closed the connection.")
            self._input += data

    def _receive_startup_packet(self) -> tuple[int, bytes]:
        while True:
            packet = wire.pop_startup_packet(self._input)
            if packet is None:
                self._receive_input()
            elif packet[0] in (wire.SSL_REQUEST, wire.GSS_REQUEST):
                self.request.sendall(b"N")
            else:
                return packet

    def _serve_client(self) -> None:
        server, storage = self.server, self.server.storage
        code, body = self._receive_startup_packet()
        if code == wire.CANCEL_REQUEST:
            for session in server.sessions:
                if Message(Backend.KEY_DATA, body) in session.greeting:
                    storage.server.cancel_statement(session.pid)
            return
        self.request.sendall(_PASSWORD_REQUEST.encode_frame())
        while not (response := wire.pop_message(self._input)):
            self._receive_input()
        if not hmac.compare_digest(response.body, wire.encode_strings(server.password)):
            return self._send_fatal_error("28P01", "password authentication failed")
        parameters = wire.parse_startup_parameters(body)
        if parameters.get("database") not in (storage.name, *MAINTENANCE_DATABASES):
            name = parameters.get("database")
            raise ServerWideCommandError(REAL_DATABASE_MESSAGE.format(name=name))
        seed = f"{server.seed} migration {len(server.sessions)}"
        upstream, _ = storage.open_session(parameters, seed)
        server.sessions.append(upstream)
        try:
            self._forward_messages(upstream, parameters)
        finally:
            upstream.close()

    def _forward_messages(self, upstream: UpstreamConnection, parameters: dict[str, str]) -> None:
        translator = self.server.storage.create_translator(upstream, parameters)
        self.request.sendall(b"".join(message.encode_frame() for message in upstream.greeting))
        while True:
            while message := wire.pop_message(self._input):
                upstream.send_messages(translator.translate_message(message, self.server.now))
            timeout = _SEND_POLL_SECONDS if upstream.has_unsent_data else 0
            while reply := upstream.receive_message(timeout):
                if reply.kind == Backend.ROW_DESCRIPTION:
                    reply = restore_column_names(reply)
                self.request.sendall(reply.encode_frame())
            if not upstream.has_unsent_data:
                self._receive_input(upstream.socket)


@contextmanager
def serve_migration(storage: MigrationTarget, scheme: str, seed: int, now: int) -> Iterator[str]:
    """Yield a URL with `scheme` for the database of `storage`, whose clock is fixed at `now`.

    On exit, close all connections, and raise the first rejection error if any SQL was rejected.
    """
    server = _MigrationServer(storage, seed, now)
    acceptor = threading.Thread(target=server.accept_connections, daemon=True)
    acceptor.start()
    user = quote(storage.server.endpoint.options["user"], safe="")
    port = server.server_address[1]
    try:
        yield f"{scheme}://{user}:{server.password}@127.0.0.1:{port}/{storage.name}"
    finally:
        server.stop_writer.close()
        acceptor.join()
        server.server_close()
        server.stop_reader.close()
        if server.rejections:
            raise server.rejections[0]
