"""Checker for the `charge_once` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial

import httpx

from retrylab.core.execution.diagnosis import describe_error
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.trace import (
    EffectEvent,
    Event,
    RequestEvent,
    Violation,
    filter_events,
    format_count,
    format_duration,
)
from retrylab.core.world import World
from retrylab.course.kit.clients import make_client_failing_once
from retrylab.course.kit.inputs import generate_strings
from retrylab.course.kit.providers import open_shop, unquote_key
from retrylab.course.kit.rules import at_most_once, explain_duplicate
from retrylab.course.kit.waits import (
    MIN_RETRY_SECONDS,
    CallResult,
    sleep_until_before_midnight,
    wait_and_record_result,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise

_Order = tuple[str, int]

_ADA_ORDER, _COFFEE_ORDER = ("Ada", 5000), ("Ada", 350)
_NEW_KEY_ADVICE = "A key must identify one call, and not depend on only its arguments or time"


def _get_keys(attempts: Sequence[RequestEvent]) -> list[str]:
    return [unquote_key(attempt.key) for attempt in attempts]


def _explain_missing_charge_id(result: CallResult, attempts: Sequence[RequestEvent]) -> Violation:
    """Return a `Violation` that explains why `result` is not a charge ID."""
    if not attempts:
        if result.error:
            return Violation(
                f"charge_once failed before it sent anything. {describe_error(result.error)}"
            )
        return Violation(f"Nothing was sent, but charge_once returned {result.value!r:.80}.")
    last = attempts[-1]
    status = last.status
    if status in (400, 404, 405):
        return Violation(
            f"The shop returned {status} to {last.text}. It accepts POST /charges with "
            '`json={"customer": ..., "cents": ...}`.',
            at=last,
        )
    if status == 201 and result.error:
        return Violation(
            f"The shop returned 201, but charge_once raised {describe_error(result.error)}"
        )
    if status == 201:
        return Violation(f"Return the charge's id. charge_once returned {result.value!r:.80}.")
    advice = {
        409: "A 409 means that an earlier attempt is still in flight, which can take 20 s: wait, "
        "and retry with the same key.",
        422: "A 422 means that this key was first sent with a different order.",
        503: "A 503 can be transient and leaves the outcome unknown: retry with the same key.",
    }.get(
        status or 0,
        "That failure can be transient and leaves the outcome unknown: retry with the same key.",
    )
    return Violation(f"{result.describe_giving_up('charge_once', len(attempts))} {advice}")


def _assert_single_charge(
    order: _Order,
    result: CallResult,
    attempts: Sequence[RequestEvent],
    charges: Sequence[Event],
    number: int,
) -> None:
    """Check that the purchase made exactly charge `number` for `order`, and returned its ID."""
    at_most_once(
        charges, f"{order[0]:.40} was charged", lambda: explain_duplicate(_get_keys(attempts))
    )
    if result.error or not charges or result.value != f"ch_{number}":
        raise _explain_missing_charge_id(result, attempts)
    charged = (charges[0]["customer"], charges[0]["cents"])
    if charged != order:
        raise Violation(
            f"The charge must match the purchase (customer, cents): expected {order}, got "
            f"{charged}.",
            charges[0],
        )


def _make_reused_key_violation(number: int, attempt: RequestEvent, cause: str) -> Violation:
    return Violation(
        f"Purchase {number} reused the key of an earlier purchase, {attempt.key!r:.60}, so the "
        f"shop treated it as a retry. {cause}: generate a long random key in each call.",
        at=attempt,
    )


async def _check_sequential_purchases(
    load: Load, orders: Sequence[_Order], world: World, *, restart: bool = False
) -> None:
    open_shop(world)
    answer, client = load(), world.client("shop")
    used_keys: set[str] = set()
    for number, order in enumerate(orders, 1):
        if restart and number > 1:
            world.note("your program is started again")
            answer, client = load(), world.client("shop")
        first_event_index = len(world.trace)
        result = await wait_and_record_result(world, answer(client, *order))
        if number == len(orders):
            await world.settle()
        new_events = world.trace[first_event_index:]
        attempts = filter_events(new_events, RequestEvent)
        charges = filter_events(new_events, EffectEvent)
        if attempts and not charges and unquote_key(attempts[-1].key) in used_keys:
            cause = "A restart resets a counter or a seed" if restart else _NEW_KEY_ADVICE
            raise _make_reused_key_violation(number, attempts[-1], cause)
        used_keys.update(filter(None, _get_keys(attempts)))
        _assert_single_charge(order, result, attempts, charges, number)


async def _check_concurrent_purchases(load: Load, world: World) -> None:
    open_shop(world)
    answer = load()
    calls = [
        wait_and_record_result(world, answer(world.client("shop"), *_COFFEE_ORDER))
        for _ in range(2)
    ]
    results = await asyncio.gather(*calls)
    await world.settle()
    attempts, charges = world.requests(), world.effects("charge")
    if len(charges) < 2 <= len(attempts) and len(set(_get_keys(attempts))) == 1:
        raise _make_reused_key_violation(2, attempts[1], _NEW_KEY_ADVICE)
    at_most_once(charges, "Ada was charged", intents=2)
    returned = sorted(repr(result.error or result.value) for result in results)
    assert returned == ["'ch_1'", "'ch_2'"], (
        "Two concurrent purchases must return 'ch_1' and 'ch_2', not "
        f"{' and '.join(returned):.200}."
    )


async def _check_purchase_at_midnight(load: Load, world: World) -> None:
    await sleep_until_before_midnight(1)
    world.note("it is a second to midnight")
    await _check_sequential_purchases(load, [_ADA_ORDER], world)


async def _check_timeout_is_retried(
    load: Load, error: type[httpx.TransportError], world: World
) -> None:
    open_shop(world)
    result = await wait_and_record_result(
        world, load()(make_client_failing_once(world, "shop", error, served=False), *_ADA_ORDER)
    )
    assert not isinstance(result.error, error), (
        f"{result.describe_giving_up('charge_once', 1)} {error.__name__} is a timeout too and "
        "must be retried."
    )
    await world.settle()
    _assert_single_charge(_ADA_ORDER, result, world.requests(), world.effects("charge"), 1)


async def _check_declined_card(load: Load, world: World) -> None:
    open_shop(world, declines=True)
    result = await wait_and_record_result(world, load()(world.client("shop"), "Grace", 990))
    attempts = world.requests()
    declined_attempt = next((attempt for attempt in attempts if attempt.status == 402), None)
    if declined_attempt is None:
        raise _explain_missing_charge_id(result, attempts)
    response_time = declined_attempt.ended or world.now
    if later_attempts := [attempt for attempt in attempts if attempt.time >= response_time]:
        raise Violation(
            "Grace's card was declined with a 402, and charge_once retried. A 402 is a permanent "
            "error: raise it immediately.",
            at=later_attempts[0],
        )
    assert result.error, (
        f"Grace's card was declined with a 402, but charge_once returned {result.value!r:.80}. "
        "Raise it, as `response.raise_for_status()` does."
    )
    waited = round(world.now - response_time, 1)
    assert waited <= 1, (
        f"charge_once waited {format_duration(waited)} before it raised the 402. Raise immediately."
    )


async def _check_lasting_outage(load: Load, kind: str, purchases: int, world: World) -> None:
    open_shop(world, outage=kind)
    answer, client = load(), world.client("shop")
    for number in range(1, purchases + 1):
        start_time, previous_requests = world.now, world.requests()
        if previous_requests:
            world.note("Ada makes another purchase")
        result = await wait_and_record_result(world, answer(client, *_ADA_ORDER))
        attempts = world.requests()[len(previous_requests) :]
        assert result.error, (
            f"The shop never recovered, but charge_once returned {result.value!r:.80}. Raise an "
            "exception when you stop retrying."
        )
        if not attempts:
            raise _explain_missing_charge_id(result, attempts)
        keys = _get_keys(attempts)
        mismatches = [
            attempt
            for attempt, key in zip(attempts, keys, strict=True)
            if not key or key != keys[0]
        ]
        if mismatches:
            raise Violation(
                f"In an outage, {explain_duplicate(keys)}. Any earlier attempt may still charge "
                "Ada, so all attempts must send the same key.",
                at=mismatches[0],
            )
        if keys[0] in _get_keys(previous_requests):
            raise _make_reused_key_violation(
                number, attempts[0], "A call after a failed call must be treated as a new intent"
            )
        last_attempt_time = (attempts[-1].ended or world.now) - start_time
        assert result.has_retried_long_enough(last_attempt_time), (
            f"charge_once gave up too soon: in an outage of {kind}, the last of its "
            f"{format_count(len(attempts), 'attempt')} ended after "
            f"{format_duration(round(last_attempt_time, 1))}. Keep retrying for at least "
            f"{MIN_RETRY_SECONDS} s: a deadline guarantees that duration however quickly attempts "
            "fail."
        )


_CLAUSES = (
    "One purchase is charged once and its id returned, under any one fault",
    "Two calls with equal arguments are two purchases",
    "A declined card is raised at once",
    "An outage is retried for at least 30 s, and raised within 5 minutes",
    "Hundreds of purchases, by any customers, are each charged",
    "One purchase is charged once under any two faults",
)


@exercise(
    lesson="04",
    points=2,
    signature="async def charge_once(client, customer, cents)",
    hints=(
        "One call is one intent. Where must the key be made, so that every attempt of this call "
        "carries it and no other call does?",
        "Classify the outcomes: a transport error, a 5xx and a 409 mean 'wait and retry'. "
        "Anything else is final.",
        "Before the loop: `key = str(uuid.uuid4())` and `deadline = time.monotonic() + 60`. In it: "
        "post, return the id on a 201, and `raise_for_status()` on a final status or past the "
        "deadline. In `except httpx.TransportError:` there is no response, so just `raise` if past "
        "the deadline. Otherwise `await asyncio.sleep(...)`.",
    ),
    clauses=_CLAUSES,
)
def charge_once(load: Load) -> Iterator[Case | str]:
    (
        once_clause,
        separate_clause,
        declined_clause,
        outage_clause,
        many_purchases_clause,
        two_faults_clause,
    ) = _CLAUSES
    make_search_case = partial(Case, max_faults=1, faults=(*NETWORK_FAULTS, "stall"))
    one_purchase, two_purchases = (
        partial(_check_sequential_purchases, load, [_ADA_ORDER]),
        partial(_check_sequential_purchases, load, [_COFFEE_ORDER] * 2),
    )
    lost_response_plan = "drop-response at shop POST /charges #1"

    yield once_clause
    yield make_search_case("one purchase, one fault", one_purchase)
    yield Case(
        "a lost reply just before midnight",
        partial(_check_purchase_at_midnight, load),
        plan=lost_response_plan,
    )

    yield separate_clause
    yield Case("equal purchases, back to back", two_purchases)
    yield Case("equal purchases across a restart", partial(two_purchases, restart=True))
    yield Case("equal purchases at the same moment", partial(_check_concurrent_purchases, load))
    yield make_search_case("equal purchases and one fault", two_purchases)

    yield declined_clause
    yield make_search_case("a declined card", partial(_check_declined_card, load))

    yield outage_clause
    # Refusals fail fastest, so they test the lower bound. Timeouts test the upper bound.
    for kind, extra_seeds in (("refusals", 64), ("503s", 0), ("timeouts", 8)):
        scenario = partial(_check_lasting_outage, load, kind, 1)
        yield Case(f"a lasting outage of {kind}", scenario, extra_seeds=extra_seeds)
    yield Case("a second purchase in one outage", partial(_check_lasting_outage, load, "503s", 2))
    for error in (httpx.ConnectTimeout, httpx.PoolTimeout, httpx.WriteTimeout):
        yield Case(f"a {error.__name__}", partial(_check_timeout_is_retried, load, error))

    yield many_purchases_clause
    unusual_orders = [(name, 10**n + 1) for n, name in enumerate(["Zoë", *generate_strings(9)], 1)]
    yield Case(
        "unusual names and amounts", partial(_check_sequential_purchases, load, unusual_orders)
    )
    yield Case(
        "300 equal purchases", partial(_check_sequential_purchases, load, [_COFFEE_ORDER] * 300)
    )

    yield two_faults_clause
    yield make_search_case("one purchase, two faults", one_purchase, max_faults=2)
