"""The two SMTP exchanges that are steps: a connection's greeting, and the transfer of a message."""

from __future__ import annotations

from typing import Literal

from retrylab.core.faults.plan import NETWORK_FAULTS, Fault, filter_kinds
from retrylab.core.processes.mail_service import MailService, get_subject, parse_message
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.core.trace import ArrivalEvent, ErrorEvent, ReplyEvent, RequestEvent

Action = Literal["CONNECT", "DATA"]

_FAULT_KINDS = {
    "CONNECT": ("refuse", "drop-response", "error-before", "delay"),
    "DATA": (*(kind for kind in NETWORK_FAULTS if kind != "refuse"), "cut-response"),
}
# The transient failures of RFC 5321, section 4.2.3.
_GATEWAY_REPLIES = {
    "CONNECT": b"421 Service not available\r\n",
    "DATA": b"451 Local error in processing\r\n",
}
_IN_TRANSIT_FAULTS = ("refuse", "drop-request", "error-before", "delay")
_REPLY_FAULTS = ("drop-response", "error-after", "cut-response")
_MAX_TRACED_BYTES = 4096


class SmtpCall:
    """One exchange with a mail service. It selects the fault, and records the trace events."""

    _request_event: RequestEvent

    def __init__(
        self,
        service: MailService,
        caller: ProcessInstance | None,
        action: Action,
        content: bytes = b"",
    ) -> None:
        self._service, self._schedule = service, service.schedule
        self.caller, self.action, self._content = caller, action, content
        self._lane = caller.name if caller else "client"
        self._poll_key = (service.name, action, content)
        self._fault: Fault | None = None

    @property
    def fault_kind(self) -> str | None:
        return self._fault.kind if self._fault else None

    @property
    def delay_seconds(self) -> float:
        return self._fault.seconds if self._fault and self._fault.kind == "delay" else 0

    async def take_caller_step(self) -> None:
        """Take the caller's step that precedes the request, and apply its process fault."""
        if self.caller:
            await self.caller.reach_step(f"call {self._service.name} {self.action}", self._poll_key)

    async def take_network_step(self) -> None:
        """Select the network fault of this exchange, and record its request."""
        schedule, service = self._schedule, self._service
        await schedule.count_step()
        kinds = filter_kinds(_FAULT_KINDS[self.action], service.faults)
        self._fault = schedule.injector.reach_step(
            service.name, self.action, kinds, self._poll_key, service.faults is not None
        )
        data = {
            "service": service.name,
            "method": self.action,
            "path": "",
            "key": None,
            "body": self._content[:_MAX_TRACED_BYTES].decode(errors="replace"),
            "subject": get_subject(parse_message(self._content)),
            "status": None,
            "error": None,
            "ended": None,
        }
        fault = self.fault_kind if self.fault_kind in _IN_TRANSIT_FAULTS else None
        self._request_event = schedule.record_event(
            RequestEvent, self._lane, self.action, service.name, fault, data
        )

    def record_arrival(self) -> None:
        """Record that the delayed request, or the second copy of a duplicated one, arrives."""
        data = {"key": None, "sent": self._request_event.time}
        self._schedule.set_pending_steps(self._request_event.steps[-1:])
        self._schedule.record_event(
            ArrivalEvent, self._lane, self.action, self._service.name, self.fault_kind, data
        )

    def apply_reply_fault(self, reply: bytes) -> tuple[bytes, ReplyEvent] | None:
        """Record the server's `reply`, and return the reply for the client with its event.

        Return None if the fault discards the reply.
        """
        kind = self.fault_kind
        if kind != "error-before":
            event = self._record_reply(reply, kind if kind in _REPLY_FAULTS else None)
            if kind != "error-after":
                return None if event.fault else (reply, event)
        gateway_reply = _GATEWAY_REPLIES[self.action]
        event = self._record_reply(gateway_reply, None)
        event.gateway = True
        return gateway_reply, event

    def _record_reply(self, reply: bytes, fault: str | None) -> ReplyEvent:
        text = reply.decode(errors="replace").strip()
        data = {
            "status": int(reply[:3]),
            "headers": {},
            "body": "",
            "heard": False,
            "gateway": False,
        }
        self._schedule.set_pending_steps(self._request_event.steps[-1:])
        event = self._schedule.record_event(
            ReplyEvent, self._service.name, text, self._lane, fault, data
        )
        event.request = self._request_event
        return event

    def record_completion(self, reply_event: ReplyEvent) -> None:
        """Record that the client has received the reply of `reply_event`."""
        reply_event.heard = True
        self._request_event.status = reply_event.status
        self._request_event.ended = self._schedule.now

    def record_failure(self, error: str, text: str = "") -> None:
        """Record `error`, the class name of the client's exception, as an event with `text`."""
        if self._schedule.finished:
            return
        self._request_event.ended = self._schedule.now
        if not (self.caller and self.caller.dead):
            self._request_event.error = error
            self._schedule.record_event(ErrorEvent, self._lane, text or error)
