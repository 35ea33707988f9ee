"""An in-memory SMTP connection, which applies network faults between a client and aiosmtpd."""

from __future__ import annotations

import asyncio
import errno
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

from aiosmtpd.smtp import Envelope

from retrylab.core.http.call import LATENCY
from retrylab.core.processes.mail_service import MailService
from retrylab.core.trace import ReplyEvent, format_duration
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.clients.smtp_call import SmtpCall
from retrylab.sim.clients.smtp_server import ServerSession
from retrylab.sim.connections import Connections

IDLE_TIMEOUT_SECONDS = 300.0
"""The time after which the server closes an idle connection, as in RFC 5321, section 4.5.3.2.7."""

# The server processes the data that precedes a close in this time.
_CLOSE_LAG_SECONDS = 0.001
_END_OF_DATA = b".\r\n"
_DISCONNECT_ERROR = "SMTPServerDisconnected"


async def open_smtp_pipe(
    service: MailService, connections: Connections, protocol: asyncio.Protocol | None
) -> SmtpPipe:
    """Take the steps of a connection to `service`, or raise `ConnectionRefusedError`."""
    call = SmtpCall(service, connections.get_current_instance(), "CONNECT")
    await call.take_caller_step()
    await call.take_network_step()
    if call.fault_kind == "refuse":
        call.record_failure("ConnectionRefusedError")
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    return SmtpPipe(connections, protocol, service, call)


class SmtpPipe(Pipe):
    """A pipe whose server end is an aiosmtpd session of a mail service.

    Every command takes one round trip. Only the connection and each message are steps.
    """

    _session: ServerSession

    def __init__(
        self,
        connections: Connections,
        protocol: asyncio.Protocol | None,
        service: MailService,
        connect_call: SmtpCall,
    ) -> None:
        super().__init__(connections, protocol)
        self._service = service
        self._send_buffer = bytearray()
        self._is_sending_message = False
        self._unanswered: deque[SmtpCall | Literal["DATA", "other"]] = deque([connect_call])
        """The steps and commands to which the server has not replied yet, oldest first."""
        self._pending_calls = [connect_call]
        """The calls whose reply the client has not received."""
        self._drops_requests = self._drops_replies = False
        """Whether data was lost in that direction. TCP delivers nothing that follows a gap."""
        self._last_arrival_time = 0.0
        if connect_call.caller:
            connect_call.caller.exit_callbacks.append(self.close)
        self._send_call(connect_call, self._start_session)

    # From the client to the server

    def write(self, data: Any) -> None:
        self._send_buffer += data

    async def flush_writes(self) -> None:
        """Send each complete command or message in the buffer, and take the steps of a message."""
        while not self.is_closing() and (data := self._pop_complete_data()):
            if self._is_sending_message:
                self._is_sending_message = False
                await self._send_message(data)
            elif not self._drops_requests:
                self._is_sending_message = data.strip().upper() == b"DATA"
                self._unanswered.append("DATA" if self._is_sending_message else "other")
                self._send_to_server(0, self._pass_to_session, data)

    def _pop_complete_data(self) -> bytes:
        """Remove and return the first command line or message, or b"" if it is incomplete."""
        buffer = self._send_buffer
        if self._is_sending_message and not buffer.startswith(_END_OF_DATA):
            terminator = b"\r\n" + _END_OF_DATA
        else:
            terminator = b"\n"
        index = buffer.find(terminator)
        if index < 0:
            return b""
        data = bytes(buffer[: index + len(terminator)])
        del buffer[: len(data)]
        return data

    async def _send_message(self, data: bytes) -> None:
        caller = self.connections.get_current_instance()
        call = SmtpCall(self._service, caller, "DATA", data.removesuffix(_END_OF_DATA))
        await call.take_caller_step()
        if self.is_closing():  # The connection timed out during a stall.
            self.schedule.set_pending_steps(())
            return
        await call.take_network_step()
        self._pending_calls.append(call)
        if call.fault_kind == "drop-request":
            self._drops_requests = True
        else:
            self._unanswered.append(call)
            self._send_call(call, self._pass_to_session, data)

    def _send_call(self, call: SmtpCall, callback: Callable[..., None], *args: Any) -> None:
        if call.fault_kind == "delay":
            self._send_to_server(call.delay_seconds, call.record_arrival)
        self._send_to_server(0, callback, *args)

    def _send_to_server(
        self, delay_seconds: float, callback: Callable[..., None], *args: Any
    ) -> None:
        """Call `callback` after the latency plus `delay_seconds`, and after all earlier data."""
        arrival_time = max(self.loop.time() + LATENCY + delay_seconds, self._last_arrival_time)
        self._last_arrival_time = arrival_time
        self.loop.schedule_at(arrival_time, callback, *args)
        self.loop.schedule_at(
            arrival_time + IDLE_TIMEOUT_SECONDS, self._close_session_if_idle, arrival_time
        )
        self.schedule.faults_end_at = max(self.schedule.faults_end_at, arrival_time)

    def close(self) -> None:
        """Close the pipe. The server still receives the data that is in transit."""
        if self.is_closing():
            return
        if self.expired_timeout:
            text = f"{_DISCONNECT_ERROR} after {format_duration(self.expired_timeout)}"
            self._fail_pending_calls(_DISCONNECT_ERROR, text)
        else:
            self._fail_pending_calls("CancelledError", "stops waiting")
        self._send_to_server(0, self.schedule.call_later, _CLOSE_LAG_SECONDS, self._close_session)
        super().close()

    def _fail_pending_calls(self, error: str, text: str = "") -> None:
        while self._pending_calls:
            self._pending_calls.pop(0).record_failure(error, text)

    # The server

    def _start_session(self) -> None:
        self._session = ServerSession(
            self.loop,
            self._service.name,
            self._send_reply,
            self._accept_message,
            self._send_close,
        )

    def _pass_to_session(self, data: bytes) -> None:
        self._session.receive_data(data)

    def _close_session(self) -> None:
        self._session.close()

    def _close_session_if_idle(self, arrival_time: float) -> None:
        if arrival_time == self._last_arrival_time:
            self._close_session()

    def _accept_message(self, envelope: Envelope) -> None:
        """Record the message of `envelope` zero, one or two times, according to its fault."""
        call = self._unanswered[0]
        assert isinstance(call, SmtpCall)
        if call.fault_kind == "error-before":
            return
        message = (envelope.mail_from or "", envelope.rcpt_tos, envelope.original_content or b"")
        self._service.accept_message(*message)
        if call.fault_kind == "duplicate":
            call.record_arrival()
            self._service.accept_message(*message)

    # From the server to the client

    def _send_reply(self, line: bytes) -> None:
        """Send one `line` of a reply to the client, and apply the fault of its call."""
        is_last_line = line[3:4] != b"-"
        request = self._unanswered.popleft() if is_last_line and self._unanswered else None
        if isinstance(request, SmtpCall):
            self._send_call_reply(request, line)
            return
        if request == "DATA" and not line.startswith(b"354"):
            self._is_sending_message = False
        if not self._drops_replies:
            self.schedule.call_later(LATENCY, self.deliver_data, line)

    def _send_call_reply(self, call: SmtpCall, line: bytes) -> None:
        reply = call.apply_reply_fault(line)
        if reply is None:
            self._drops_replies = True
        elif not self._drops_replies:
            self.schedule.call_later(LATENCY, self._complete_call, call, *reply)
        is_rejected = call.action == "CONNECT" and call.fault_kind == "error-before"
        if is_rejected or call.fault_kind == "cut-response":
            self._close_session()

    def _complete_call(self, call: SmtpCall, line: bytes, reply_event: ReplyEvent) -> None:
        if call in self._pending_calls:
            self._pending_calls.remove(call)
            call.record_completion(reply_event)
            self.deliver_data(line)

    def _send_close(self) -> None:
        self.schedule.call_later(LATENCY, self._fail_pending_calls, _DISCONNECT_ERROR)
        self.schedule.call_later(LATENCY, self.close_from_server)
