"""Rules that the checks of several lessons apply, and their violation messages."""

from __future__ import annotations

import asyncio
import re
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any, NoReturn, TypeVar, cast

from retrylab.core.execution.debug_info import get_last_user_line
from retrylab.core.processes.process import Process
from retrylab.core.results import Run
from retrylab.core.trace import (
    Event,
    NoteEvent,
    SourceLocation,
    StoreEvent,
    Violation,
    filter_events,
)
from retrylab.core.world import World

T = TypeVar("T")


def format_times(number: int) -> str:
    """Format `number` as "once", "twice" or, for example, "3 times"."""
    return {1: "once", 2: "twice"}.get(number, f"{number:,} times")


def at_most_once(
    effects: Sequence[Event], what: str, why: str | Callable[[], str] = "", *, intents: int = 1
) -> None:
    """Raise `Violation` at the first excess effect if there are more `effects` than `intents`.

    The message is "`what` 3 times: `why`." `why` may be a function, which is called only if the
    rule is violated.
    """
    if len(effects) <= intents:
        return
    reason = why if isinstance(why, str) else why()
    expected_text = f", not {format_times(intents)}" if intents > 1 else ""
    reason_text = f": {reason.removesuffix('.')}" if reason else ""
    raise Violation(
        f"{what} {format_times(len(effects))}{expected_text}{reason_text}.", at=effects[intents]
    )


def explain_duplicate(
    keys: Sequence[str | None], attempt: str = "attempt", carrier: str = "Idempotency-Key header"
) -> str:
    """Return the reason why one intent's attempts, sent with `keys`, were not deduplicated."""
    if not any(keys):
        return f"no {attempt} carried the {carrier}"
    for number, key in enumerate(keys, 1):
        if not key:
            return f"{attempt} {number} carried no key"
        if key != keys[0]:
            return f"{attempt} {number} carried a new key"
    return "the key was the same, but it had expired by then"


def explain_stale_read(
    trace: Sequence[Event], subject: str, read_pattern: str, write_pattern: str
) -> str:
    """Return a sentence about the first write in `trace` that followed a stale read, or "".

    The patterns match the reads and the successful writes of `subject`, as "COMMAND -> ANSWER".
    """
    writer_by_reader: dict[str, str | None] = {}
    for event in filter_events(trace, StoreEvent):
        text, lane = f"{event.text} -> {event.answer}", event.lane
        if re.search(write_pattern, text):
            if writer := writer_by_reader.pop(lane, None):
                return (
                    f"A read was stale: {lane} read {subject}, {writer} changed it, and {lane} "
                    "then wrote it without reading it again."
                )
            writer_by_reader = dict.fromkeys(writer_by_reader, lane)
        elif re.search(read_pattern, text):
            writer_by_reader[lane] = None
    return ""


def assert_no_new_session(world: World) -> None:
    """Raise `Violation` if the lane "client" opened a session instead of using the provided one."""
    for request in world.requests():
        if request.lane == "client" and request.path.startswith("/open_"):
            raise Violation(
                "Your code opened a new session, which has none of the previous session's state. "
                "Raise an exception to report the lost session to the caller.",
                at=request,
            )


def record_note(world: World, source: Process | World, text: str) -> NoteEvent:
    """Call `source.note(text)`, and return the note's event to locate a violation.

    After the run has finished, the returned event is not in the trace.
    """
    event_count = len(world.trace)
    source.note(text)
    if new_events := world.trace[event_count:]:
        return cast(NoteEvent, new_events[-1])
    return NoteEvent(world.now, NoteEvent.KIND, "", text)


def record_located_note(world: World, text: str, where: SourceLocation | None) -> NoteEvent:
    """Add the note `text` at the source line `where`, and return it."""
    note = record_note(world, world, text)
    note.where = where
    return note


def record_exception_note(world: World, process: Process, error: Exception) -> Event:
    """Add a note that `process` raised `error`, located at the answer's line, and return it."""
    event = record_note(world, process, f"raises {type(error).__name__}")
    event.where = get_last_user_line(traceback.walk_tb(error.__traceback__))
    return event


def get_last_event(world: World, process: Process) -> Event:
    return next(event for event in reversed(world.trace) if event.lane == process.name)


def find_redis_write(key: str, run: Run, index: int = -1) -> Event | None:
    """Return the event of the write to `key` in `run` that has the negative `index`, or None."""
    positions = [
        write.position
        for write in run.writes or ()
        if write.key == key and write.position < len(run.trace)
    ]
    return run.trace[positions[index]] if len(positions) >= -index else None


def get_exit_location(frame: FrameType | None) -> SourceLocation | None:
    """Return the line at which `frame` returned or raised, or None if it is not the answer's."""
    return get_last_user_line([(frame, frame.f_lineno)] if frame else [])


class RuleMonitor:
    """Ends the run when a fake service or a stub detects a violation.

    A `Violation` raised in a request handler would become a 500, and one raised in a callback could
    be caught by the answer. Create the monitor inside the scenario, and pass the rest of the
    scenario to `run_scenario`.
    """

    def __init__(self) -> None:
        self._violation: asyncio.Future[AssertionError] = asyncio.get_running_loop().create_future()

    async def run_scenario(self, scenario: Awaitable[T]) -> T:
        """Return the result of `scenario`, or raise the first violation reported while it runs."""
        task = asyncio.ensure_future(scenario)
        futures: list[asyncio.Future[Any]] = [task, self._violation]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if self._violation.done():
            raise self._violation.result()
        return task.result()

    async def report_violation(self, violation: AssertionError) -> NoReturn:
        """Record `violation` unless one is already recorded, and block the calling task forever."""
        if not self._violation.done():
            self._violation.set_result(violation)
        while True:
            await asyncio.Future()

    @asynccontextmanager
    async def catch_violations(
        self, record_call: Callable[[], Event] | None = None
    ) -> AsyncIterator[None]:
        """Report a `Violation` or a failed `assert` that is raised inside the `with` block.

        A violation that names no event is located at the event that `record_call` returns.
        """
        try:
            yield
        except AssertionError as violation:
            if record_call and not getattr(violation, "at", None):
                await self.report_violation(Violation(str(violation), record_call()))
            await self.report_violation(violation)
