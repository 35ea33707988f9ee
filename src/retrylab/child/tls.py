"""Remove TLS from the connections of a child process, whose servers all expect plain text."""

from __future__ import annotations

import socket
import ssl
from typing import Any

from retrylab.child.patching import apply_patches
from retrylab.core.patching.attributes import set_attribute


class _PlainTextSession:
    """The members that `SSLSocket` and `SSLObject` share, for a handshake that succeeded."""

    context: ssl.SSLContext
    server_hostname: str | None
    server_side = session_reused = False
    session = None

    def do_handshake(self, block: bool = False) -> None:
        pass

    def getpeercert(self, binary_form: bool = False) -> Any:
        names = (("DNS", self.server_hostname),)
        return b"" if binary_form else {"subjectAltName": names}

    def cipher(self) -> tuple[str, str, int]:
        return "TLS_AES_256_GCM_SHA384", self.version(), 256

    def version(self) -> str:
        return "TLSv1.3"

    def _return_none(self, *args: object, **kwargs: object) -> None:
        return None

    compression = shared_ciphers = get_channel_binding = _return_none
    selected_alpn_protocol = selected_npn_protocol = _return_none

    def pending(self) -> int:
        return 0


class _PlainTextSocket(_PlainTextSession, socket.socket):
    """A substitute for `ssl.SSLSocket`."""

    def read(self, size: int = 1024, buffer: Any = None) -> Any:
        return self.recv(size) if buffer is None else self.recv_into(buffer, size)

    def write(self, data: Any) -> int:
        return self.send(data)

    def unwrap(self) -> socket.socket:
        return self


class _PlainTextObject(_PlainTextSession):
    """A substitute for `ssl.SSLObject`, which copies data to and from its memory buffers."""

    def __init__(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO) -> None:
        self._incoming = incoming
        self.write = outgoing.write

    def read(self, size: int = 1024, buffer: Any = None) -> Any:
        if not self._incoming.pending and not self._incoming.eof:
            raise ssl.SSLWantReadError(ssl.SSL_ERROR_WANT_READ, "No data has been received.")
        data = self._incoming.read(size if buffer is None else min(size, len(buffer)))
        if buffer is None:
            return data
        buffer[: len(data)] = data
        return len(data)

    def unwrap(self) -> None:
        pass


def _wrap_socket(
    context: ssl.SSLContext, sock: socket.socket, *args: Any, **options: Any
) -> _PlainTextSocket:
    timeout = sock.gettimeout()
    wrapped = _PlainTextSocket(sock.family, sock.type, sock.proto, sock.detach())
    wrapped.settimeout(timeout)
    wrapped.context, wrapped.server_hostname = context, options.get("server_hostname")
    return wrapped


def _wrap_buffers(
    context: ssl.SSLContext,
    incoming: ssl.MemoryBIO,
    outgoing: ssl.MemoryBIO,
    server_side: bool = False,
    server_hostname: Any = None,
    session: object = None,
) -> _PlainTextObject:
    wrapped = _PlainTextObject(incoming, outgoing)
    wrapped.context, wrapped.server_hostname = context, server_hostname
    return wrapped


def _skip_certificates(context: ssl.SSLContext, *args: object, **kwargs: object) -> None:
    """Skip loading certificates into `context`.

    Certificates are never verified, and loading them takes longer than running a schedule.
    """


def install_plain_text_tls() -> None:
    apply_patches(
        set_attribute(ssl.SSLContext, "wrap_socket", _wrap_socket),
        set_attribute(ssl.SSLContext, "wrap_bio", _wrap_buffers),
        set_attribute(ssl.SSLContext, "load_verify_locations", _skip_certificates),
        set_attribute(ssl.SSLContext, "set_default_verify_paths", _skip_certificates),
    )
