"""Checker for the `accept_handoff` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import datetime, timedelta, timezone
from typing import Any

from retrylab.agents.handoff import Action, Decision, Handoff
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.trace import Event, Violation, format_count
from retrylab.core.world import World
from retrylab.course.kit.providers import make_key_header
from retrylab.course.kit.rules import at_most_once
from retrylab.course.kit.waits import DAY, MINUTE, record_call_end, wait_for_result
from retrylab.course.lesson12.scaffold import Booking, Desk
from retrylab.grading.exercises.exercise import Case, Load, exercise

_BOOKING_CLAUSE = "With no conflict, every action ends up booked once, whatever the note says"
_CONFLICT_CLAUSE = "It reports each changed fact and cancelled booking, and then books nothing"
_AGE_CLAUSE = "A note of over 7 days is a conflict, and a younger one is not"
_OUTAGE_CLAUSE = "If bookings cannot be looked up, it books nothing and raises in time"
_ONE_FAULT_CLAUSE = "All of that holds under one network fault"
_TWO_FAULTS_CLAUSE = "All of that holds under two network faults"

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "trip-7-flight": {"what": "flight"},
    "trip-7-hotel": {"what": "hotel"},
    "k93": {"what": "taxi"},
    "b2.x": {"what": "dinner", "guests": 0, "wishes": {"diet": None, "seat": ""}},
    "trip:7:K93": {"what": "taxi"},
}
_FLIGHT, _HOTEL, _TAXI, _DINNER, _TAXI_BACK = _ARGUMENTS
_FACTS: dict[str, Any] = {"city": "Oslo", "nights": 2, "remote": False}
_MIXED_TYPE_FACTS: dict[str, Any] = {
    "visa": None,
    "trip.bags": 0,
    "Wish_1": "",
    "party": ["Ada", "Grace"],
    "limit": {"cents": 14000, "per": "night"},
}


def _make_actions(keys: Sequence[str]) -> list[Action]:
    return [Action(key=key, arguments=_ARGUMENTS[key]) for key in keys]


@dataclass(frozen=True)
class _HandoffScenario:
    """A handoff note and the actual state of the `Desk` service, which may differ from the note."""

    load: Load
    _: KW_ONLY
    # The contents of the note.
    done: Sequence[str] = (_FLIGHT,)
    unsure: Sequence[str] = (_HOTEL,)
    remaining: Sequence[str] = (_TAXI, _DINNER)
    assumed: Sequence[Mapping[str, Any]] = ({"city": "Oslo"}, {"nights": 2, "remote": False})
    age: float = MINUTE
    utc_offset: int = 0
    # The actual state of the desk.
    booked: Sequence[str] = (_FLIGHT,)
    cancelled: Sequence[str] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    booked_late: Sequence[str] = ()
    failing_lookups: Mapping[str, int | None] = field(default_factory=dict)

    async def run_handoff(self, world: World) -> None:
        desk = Desk(world, **{**_FACTS, **self.facts})
        await self._book_as_predecessor(world, [*self.booked, *self.cancelled])
        note = Handoff(
            task="Book Ada's trip",
            written_at=datetime.now(timezone(timedelta(hours=self.utc_offset))),
            decided=[
                Decision(text=f"Decision {number}", assumes=dict(assumes))
                for number, assumes in enumerate(self.assumed, 1)
            ],
            done=_make_actions(self.done),
            unsure=_make_actions(self.unsure),
            remaining=_make_actions(self.remaining),
        )
        await asyncio.sleep(self.age)
        for booking in desk.bookings:
            if booking.key in self.cancelled:
                booking.state = "cancelled"
                world.note(f"somebody cancels {booking.key}")
        desk.failing_lookups.update(self.failing_lookups)
        prior_booking_count = len(desk.bookings)

        call = self.load()(world.client("desk", name="successor"), note)
        accept = record_call_end(world, call, "successor")
        result = await wait_for_result(
            world, _wrap_errors(accept) if self.failing_lookups else accept
        )
        bookings_at_return = list(desk.bookings)
        await self._book_as_predecessor(world, self.booked_late)
        await world.settle()
        new_effects = world.effects("book")[prior_booking_count:]
        if self.failing_lookups:
            if new_effects:
                message = (
                    "You booked although a lookup had failed. Only a 404 proves that a booking is "
                    "absent."
                )
                raise Violation(message, at=new_effects[0])
            assert result.error, (
                "The booking lookups failed, so the state is unknown: raise an exception."
            )
            return
        if result.error:
            raise result.error
        assert isinstance(result.value, list) and all(
            isinstance(text, str) for text in result.value
        ), (
            "Return a list of strings, empty if there is no conflict. "
            f"Your code returned {result.value!r:.80}."
        )
        if conflicts := self._list_conflicts(desk):
            _assert_conflicts_reported(conflicts, result.value, new_effects)
        else:
            assert not result.value, f"There is no conflict, but you returned {result.value}."
            self._assert_actions_booked_once(world, desk, bookings_at_return)

    async def _book_as_predecessor(self, world: World, keys: Sequence[str]) -> None:
        client = world.client("desk", name="predecessor", faults=[])
        for key in keys:
            await client.post("/bookings", json=_ARGUMENTS[key], headers=make_key_header(key))

    def _list_conflicts(self, desk: Desk) -> list[tuple[str, str]]:
        """Return (keyword, description) for each conflict between the note and `desk`.

        The answer must quote the keyword. A changed fact is listed once for each decision that
        assumed its old value.
        """
        conflicts = []
        for assumptions in self.assumed:
            for name, assumed in assumptions.items():
                actual = desk.facts[name]
                if actual != assumed:
                    conflicts.append((name, f"`{name}` has changed from {assumed!r} to {actual!r}"))
        conflicts += [(key, f"somebody has cancelled `{key}`") for key in self.cancelled]
        if self.age > 7 * DAY:
            conflicts.append(("", "the note is over 7 days old"))
        return conflicts

    def _assert_actions_booked_once(
        self, world: World, desk: Desk, bookings_at_return: list[Booking]
    ) -> None:
        bookings_with_effects = list(zip(desk.bookings, world.effects("book"), strict=True))
        for booking, effect in bookings_with_effects:
            if booking.arguments not in _ARGUMENTS.values():
                message = "No action has these arguments. Send `action.arguments` unchanged."
                raise Violation(message, at=effect)
            if booking.key not in (*self.done, *self.unsure, *self.remaining) or (
                booking.arguments != _ARGUMENTS[booking.key]
            ):
                raise Violation(
                    f"You booked the {booking.arguments['what']} without the note's key for it, "
                    "so the desk cannot match it to your predecessor's request.",
                    at=effect,
                )
        for note_field in ("done", "unsure", "remaining"):
            for key in getattr(self, note_field):
                description = _ARGUMENTS[key]["what"]
                assert any(booking.key == key for booking in bookings_at_return), (
                    f"The {description} is not booked under {key!r} when you return. The note "
                    f"lists it under `{note_field}`. Look up every action, whatever the note "
                    "says, and book those that are absent."
                )
                at_most_once(
                    [effect for booking, effect in bookings_with_effects if booking.key == key],
                    f"The {description} was booked",
                    (
                        "the first booking is over a day old, so its key has expired at the desk. "
                        "Book only after a 404"
                    ),
                )


async def _wrap_errors(call: Any) -> Any:
    """Await `call`, and re-raise any exception as `RuntimeError`.

    In an outage every exception type is accepted, even a `KeyError` from parsing an error response,
    which `wait_for_result` would treat as a programming error.
    """
    try:
        return await call
    except Exception as error:
        raise RuntimeError from error


def _assert_conflicts_reported(
    conflicts: list[tuple[str, str]], reported: list[str], new_effects: list[Event]
) -> None:
    if new_effects:
        description = new_effects[0].data.get("what", "action")
        message = (
            f"You booked the {description}, but {conflicts[0][1]}. Check every fact and booking "
            "before you book."
        )
        raise Violation(message, at=new_effects[0])
    for keyword, description in conflicts:
        assert any(keyword in text for text in reported), (
            f"You returned {reported}, which does not report that {description}."
        )
    assert len(dict(conflicts)) <= len(reported) <= len(conflicts), (
        f"You returned {format_count(len(reported), 'string')}, {reported}. Return one for each "
        f"conflict: {'; '.join(description for _, description in conflicts)}."
    )


@exercise(
    lesson="12",
    points=3,
    signature="async def accept_handoff(client, note)",
    clauses=(
        _BOOKING_CLAUSE,
        _CONFLICT_CLAUSE,
        _AGE_CLAUSE,
        _OUTAGE_CLAUSE,
        _ONE_FAULT_CLAUSE,
        _TWO_FAULTS_CLAUSE,
    ),
    hints=[
        "Work in two passes: look up every fact and booking, and only then book anything.",
        "Treat `done`, `unsure` and `remaining` alike: `note.actions` has them all. A 404 means "
        "absent. A 503 or a timeout means that you have to retry the lookup.",
        "Send every request through `retry`: reads as `read`, catching the `HTTPStatusError` of a "
        "404, and bookings as `idempotent-write`, with `action.key` as the `Idempotency-Key`.",
    ],
)
def accept_handoff(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, max_faults: int = 0, **overrides: Any) -> Case:
        scenario = replace(_HandoffScenario(load), **overrides).run_handoff
        return Case(title, scenario, max_faults=max_faults, faults=NETWORK_FAULTS)

    two_days, all_keys = 2 * DAY, (_FLIGHT, _HOTEL, _TAXI, _DINNER)
    empty_note: dict[str, Any] = dict.fromkeys(
        ["done", "unsure", "remaining", "assumed", "booked"], ()
    )
    yield _BOOKING_CLAUSE
    yield make_case("an accurate note")
    yield make_case("the note calls something done that never happened", booked=())
    yield make_case("the predecessor's requests land late", booked=(), booked_late=all_keys)
    yield make_case(
        "two days on, the unsure booking exists", age=two_days, booked=(_FLIGHT, _HOTEL)
    )
    yield make_case("the predecessor went on after writing the note", age=two_days, booked=all_keys)
    yield make_case("two equal taxi rides", remaining=(_TAXI, _TAXI_BACK))
    yield make_case("an empty note", **empty_note)
    reordered = _MIXED_TYPE_FACTS | {"limit": {"per": "night", "cents": 14000}}
    yield make_case(
        "facts of every type, all unchanged", assumed=({}, _MIXED_TYPE_FACTS), facts=reordered
    )

    yield _CONFLICT_CLAUSE
    yield make_case("the city has changed", facts={"city": "Rome"})
    for key in (_FLIGHT, _HOTEL, _DINNER):
        yield make_case(f"{key} was cancelled", booked=(), cancelled=(key,))
    changed_facts = {"nights": 0, "remote": True}
    yield make_case("several conflicts", facts=changed_facts, cancelled=(_HOTEL, _DINNER))
    yield make_case("a changed fact, with everything booked", facts={"nights": 3}, booked=all_keys)
    for city in ("Oslo", "Rome"):
        two_cities = ({"city": "Oslo"}, {"city": "Rome"})
        yield make_case(
            f"decisions for two cities, and it is {city}", assumed=two_cities, facts={"city": city}
        )
    yield make_case(
        "facts of every type, all changed",
        assumed=(_FACTS, _MIXED_TYPE_FACTS),
        facts={"city": "oslo", "nights": "2", "remote": None, "visa": "due", "trip.bags": 1}
        | {"Wish_1": None, "party": ["Ada"], "limit": {"cents": 14000, "per": "trip"}},
    )

    yield _AGE_CLAUSE
    yield make_case("a note of a minute under 7 days", age=7 * DAY - MINUTE, utc_offset=-8)
    yield make_case("a note of a second over 7 days", age=7 * DAY + 1, utc_offset=9)
    yield make_case("an old note with nothing in it", **empty_note, age=400 * DAY)
    yield make_case(
        "an old note with other conflicts", age=8 * DAY, facts=changed_facts, cancelled=(_TAXI,)
    )

    yield _OUTAGE_CLAUSE
    yield make_case("every look gets a 503", failing_lookups=dict.fromkeys(all_keys, 503))
    timeouts = make_case("every look times out", failing_lookups=dict.fromkeys(all_keys))
    yield replace(timeouts, extra_seeds=30)
    for status in (500, 429):
        yield make_case(f"the last look gets a {status}", failing_lookups={_DINNER: status})

    hotel_note = empty_note | {"unsure": (_HOTEL,)}
    fact_note = empty_note | {"assumed": ({"city": "Oslo"},)}
    yield _ONE_FAULT_CLAUSE
    yield make_case("a changed fact, and a fault", 1, **fact_note, facts={"city": "Rome"})
    yield make_case("a cancelled booking, and a fault", 1, **hotel_note, cancelled=(_HOTEL,))
    yield make_case(
        "a note of two days, and a fault", 1, age=two_days, assumed=(), remaining=(_TAXI,)
    )
    yield _TWO_FAULTS_CLAUSE
    yield make_case("an unchanged fact, and two faults", 2, **fact_note)
    yield make_case(
        "an old booking, and two faults", 2, **hotel_note | {"booked": (_HOTEL,)}, age=two_days
    )
    yield make_case("a new booking, and two faults", 2, **hotel_note)
