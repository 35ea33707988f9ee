"""A socketless aiosmtpd session that accepts any login and advertises TLS without using it."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from aiosmtpd.smtp import SMTP, AuthResult, Envelope, Session

_IN_SESSION: ContextVar[bool] = ContextVar("in_smtp_session", default=False)

# A remote server does not write to its client's log. aiosmtpd logs a warning at each login.
logging.getLogger("mail.log").addFilter(lambda record: not _IN_SESSION.get())


class ServerSession(asyncio.Transport):
    """The transport of one aiosmtpd connection. Its task belongs to no simulated process.

    It calls `on_reply` with each line that the server writes, `on_message` with the envelope of
    each complete message, and `on_close` when the connection ends.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        hostname: str,
        on_reply: Callable[[bytes], None],
        on_message: Callable[[Envelope], None],
        on_close: Callable[[], None],
    ) -> None:
        super().__init__({"peername": ("127.0.0.1", 0)})
        self._loop, self._on_reply, self._on_close = loop, on_reply, on_close
        self._closed = False
        self._context = Context()
        self._context.run(_IN_SESSION.set, True)
        self._server = self._context.run(
            _PlainTextServer,
            _Handler(on_message),
            hostname=hostname,
            ident="ESMTP",
            enable_SMTPUTF8=True,
            auth_require_tls=False,
            authenticator=lambda *args: AuthResult(success=True),
            # The pipe applies the idle timeout. A timer here would count as one of the user's
            # deadlines, from which a search derives the durations of faults.
            timeout=math.inf,
            loop=loop,
        )
        self._context.run(self._server.connection_made, self)

    def receive_data(self, data: bytes) -> None:
        """Pass `data` from the client to the server, unless the session is closed."""
        if not self._closed:
            self._server.data_received(data)

    def write(self, data: Any) -> None:
        if not self._closed:
            self._on_reply(bytes(data))

    def close(self) -> None:
        if not self.is_closing():
            self._closed = True
            self._loop.call_soon(self._server.connection_lost, None, context=self._context)
            self._on_close()

    def is_closing(self) -> bool:
        return self._closed or self._loop.is_closed()


class _PlainTextServer(SMTP):
    """A server that accepts STARTTLS without a handshake, because the client skips it too."""

    is_tls_started = False

    async def smtp_STARTTLS(self, arg: str) -> None:
        assert self.session
        self.is_tls_started = True
        # RFC 3207, section 4.2: the server discards its state, and requires a new EHLO.
        self.session, self.envelope = Session(self.loop), Envelope()
        await self.push("220 Ready to start TLS")


class _Handler:
    """The hooks that aiosmtpd calls, under the names that it requires."""

    def __init__(self, on_message: Callable[[Envelope], None]) -> None:
        self._on_message = on_message

    async def handle_EHLO(
        self,
        server: _PlainTextServer,
        session: Session,
        envelope: Envelope,
        hostname: str,
        responses: list[str],
    ) -> list[str]:
        session.host_name = hostname
        if not server.is_tls_started:
            responses.insert(-1, "250-STARTTLS")
        return responses

    async def handle_DATA(self, server: SMTP, session: Session, envelope: Envelope) -> str:
        self._on_message(envelope)
        return "250 OK"
