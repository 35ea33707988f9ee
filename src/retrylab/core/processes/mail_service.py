"""A mail service, which accepts every message and records it as an effect."""

from __future__ import annotations

from collections.abc import Collection
from email import message_from_bytes
from email.message import EmailMessage

from retrylab.core.execution.schedule import Schedule
from retrylab.core.faults.plan import parse_fault_kinds, validate_plan_name


def parse_message(content: bytes) -> EmailMessage:
    """Parse `content`, the headers and body of a message, and decode its encoded headers."""
    from email import policy  # Imported lazily: few scenarios send mail.

    return message_from_bytes(content, policy=policy.default)


def get_subject(message: EmailMessage) -> str:
    """Return the subject of `message`, or "" if it has none."""
    return str(message.get("Subject", ""))


class MailService:
    """A handle for reading the messages of an SMTP server. `world.serve_smtp` returns it."""

    def __init__(self, schedule: Schedule, name: str, faults: Collection[str] | None) -> None:
        validate_plan_name(name)
        self.schedule, self.name, self.faults = schedule, name, parse_fault_kinds(faults)
        self.messages: list[EmailMessage] = []
        """The accepted messages, oldest first."""

    def accept_message(self, sender: str, recipients: list[str], content: bytes) -> None:
        """Store `content`, and record an effect with the envelope's `sender` and `recipients`."""
        message = parse_message(content)
        self.messages.append(message)
        data = {"sender": sender, "recipients": list(recipients), "subject": get_subject(message)}
        self.schedule.record_effect(self.name, "email", data)
