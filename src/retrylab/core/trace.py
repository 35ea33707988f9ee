"""The event types of a trace, and helpers that filter and format them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from retrylab.core.faults.plan import Step

T = TypeVar("T")
E = TypeVar("E", bound="Event")


class SourceLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class RedisWrite(NamedTuple):
    """The state of one Redis key from the event at the trace index `position` onward."""

    position: int
    """The trace index of the first event at which the key has this state."""
    time: float
    key: str
    type: str
    value: str | None
    """A text preview of the value, or None if the key was deleted."""
    expires: float | None


@dataclass
class Event:
    """One entry of a trace. Each kind is a subclass that declares the fields of its `data`."""

    KIND: ClassVar[str]

    time: float
    """Virtual seconds since the start of the run."""
    kind: str
    lane: str
    """The client or process at which the event occurred."""
    text: str
    to: str | None = None
    """The destination lane of a message."""
    fault: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    broke: bool = False
    """Whether the violation occurred at this event."""
    where: SourceLocation | None = field(default=None, compare=False)
    """The line of user code that took this step, if any."""
    steps: tuple[Step, ...] = field(default=(), compare=False)
    """The steps that the event belongs to. A response also belongs to its request's step."""

    def __getitem__(self, name: str) -> Any:
        return self.data[name]


class DataField(Generic[T]):
    """A descriptor that exposes an item of `Event.data` as a typed attribute.

    For example, `event.status` returns `event["status"]`.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, event: Event | None, owner: type) -> T:
        value: Any = self if event is None else event.data.get(self._name)
        return value  # type: ignore[no-any-return]

    def __set__(self, event: Event, value: T) -> None:
        event.data[self._name] = value


class RequestEvent(Event):
    KIND = "request"
    service = DataField[str]()
    method = DataField[str]()
    path = DataField[str]()
    key = DataField[str | None]()
    body = DataField[str]()
    subject = DataField[str | None]()
    """The subject of an SMTP request's message, or None for an HTTP request."""
    status = DataField[int | None]()
    error = DataField[str | None]()
    ended = DataField[float | None]()


class ArrivalEvent(Event):
    """A delayed or duplicated request arrives at its instance."""

    KIND = "arrival"
    key = DataField[str | None]()
    sent = DataField[float]()


class ReplyEvent(Event):
    KIND = "reply"
    status = DataField[int]()
    headers = DataField[dict[str, str]]()
    body = DataField[str]()
    heard = DataField[bool]()
    gateway = DataField[bool]()
    request: RequestEvent | None = None
    """The request that this event responds to."""


class StoreEvent(Event):
    """One round trip to Redis or to a database."""

    answer = DataField[str | None]()

    @property
    def is_request_lost(self) -> bool:
        """Return whether a fault closed the connection before the store ran the command."""
        return self.fault in ("drop-store-request", "restart-store")


class RedisEvent(StoreEvent):
    KIND = "redis"


class SqlEvent(StoreEvent):
    KIND = "sql"
    LOCK_WAIT = "waits for a lock"
    """The `answer` of a blocked statement, whose result is a later event."""
    committed = DataField[bool]()
    """True on the last write of a transaction, once the transaction has been committed."""


class EffectEvent(Event):
    """An effect. `data` holds the keyword arguments of `process.effect`."""

    KIND = "effect"


class ExceptionEvent(Event):
    KIND = "exception"
    message = DataField[str]()
    traceback = DataField[str]()


class ErrorEvent(Event):
    """A client's request attempt fails with an exception."""

    KIND = "error"


class StepEvent(Event):
    KIND = "step"


class StallEvent(Event):
    KIND = "stall"


class SlowEvent(Event):
    KIND = "slow"


class CancelEvent(Event):
    KIND = "cancel"


class TerminateEvent(Event):
    KIND = "terminate"


class SkewEvent(Event):
    KIND = "skew"


class CutEvent(Event):
    """A response is truncated by a `cut-response` fault."""

    KIND = "cut"


class WakeEvent(Event):
    KIND = "wake"


class CrashEvent(Event):
    KIND = "crash"


class RestartEvent(Event):
    KIND = "restart"


class NoteEvent(Event):
    KIND = "note"
    ends_call = DataField[bool]()
    """Whether a check recorded this note when the answer returned or raised."""


class Violation(AssertionError):
    """An `AssertionError` that also identifies the event `at` which the invariant was violated."""

    def __init__(self, message: str, at: Event | None = None) -> None:
        super().__init__(message)
        self.at = at


def filter_events(trace: Iterable[Event], event_class: type[E]) -> list[E]:
    return [event for event in trace if isinstance(event, event_class)]


def filter_effects(trace: Iterable[Event], name: str | None) -> list[Event]:
    return [event for event in filter_events(trace, EffectEvent) if name in (None, event.text)]


def filter_requests(trace: Iterable[Event], service: str | None) -> list[RequestEvent]:
    return [
        event for event in filter_events(trace, RequestEvent) if service in (None, event.service)
    ]


def format_duration(seconds: float) -> str:
    """Format `seconds` in a readable unit, such as "0.5 s", "3 min" or "2 days"."""
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{round(seconds, 3):g} s"


def format_count(number: int, noun: str) -> str:
    """Format `number` with the singular or plural of `noun`, such as "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
