"""Checker for the `mcp_charge_once` exercise."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

from retrylab.core.execution.diagnosis import unwrap_exception_group
from retrylab.core.trace import Violation, format_count, format_duration
from retrylab.core.world import Scenario, World
from retrylab.course.kit.rules import at_most_once, explain_duplicate
from retrylab.course.kit.waits import (
    MIN_RETRY_SECONDS,
    CallResult,
    sleep_until_before_midnight,
    wait_and_record_result,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise

if TYPE_CHECKING:
    from retrylab.course.lesson14.shop import Shop

_SHOP_MODULE = "retrylab.course.lesson14.shop"
_MCP_REQUEST = "shop POST /mcp"

_ONE_FAULT_CLAUSE = "With no sessions, it charges once and returns the id under any one fault"
_SEPARATE_CHARGES_CLAUSE = "Equal purchases are charged separately"
_DECLINED_CLAUSE = "A declined card raises at once"
_SESSIONS_CLAUSE = "With sessions too, it charges once under any one fault"
_TWO_FAULTS_CLAUSE = "It recovers from a lost response followed by a 503"
_OUTAGE_CLAUSE = "In an outage it keeps trying for 30 s, and raises within 5 minutes"


def _open_shop(
    world: World, *, sessions: bool = False, declines: bool = False, outage: str = ""
) -> Shop:
    shop: Shop = import_module(_SHOP_MODULE).Shop(
        world, sessions=sessions, declines=declines, outage=outage
    )
    return shop


def _make_early_error_violation(shop: Shop, result: CallResult) -> Violation:
    """Return a `Violation` for the exception in `result`, with advice for its type."""
    assert result.error
    error = unwrap_exception_group(result.error)
    error_type = type(error).__name__
    if isinstance(error, AttributeError | LookupError | NameError | TypeError):
        return Violation(f"mcp_charge_once raised {error_type}: {error}")
    if error_type == "SessionNotFoundError":
        advice = "The session was lost with the server's process: call `connect()` again."
    elif error is not result.error and shop.is_mcp_error(error):
        advice = "`async with` wrapped the error in an ExceptionGroup: use `except* MCPError`."
    elif shop.is_mcp_error(error):
        advice = "That error is transient, and the outcome is unknown: retry with the same key."
    elif shop.last_response == "in progress":
        advice = '"in progress" can last for 10 s: wait, and retry with the same key.'
    elif shop.last_response is None:
        advice = f"The tool `charge(customer, cents)` never ran. The error says: {error}"
    else:
        advice = f"The shop's last response was {shop.last_response!r}. The error says: {error}"
    elapsed = format_duration(round(result.seconds, 1))
    return Violation(
        f"mcp_charge_once gave up too soon: it raised {error_type} after {elapsed}. {advice}"
    )


def _assert_charge_id(world: World, result: CallResult, charge_number: int) -> None:
    assert "in progress" not in str(result.value), (
        'mcp_charge_once returned "in progress" as if it were an id. A tool\'s error is a result '
        "with `is_error` set, not an exception: wait, and retry."
    )
    if result.value is None and any(request.fault for request in world.requests()):
        raise Violation(result.describe_giving_up("mcp_charge_once", len(world.requests())))
    assert world.effects("charge"), (
        f"No charge was made, but mcp_charge_once returned {result.value!r:.80}."
    )
    assert result.value == f"ch_{charge_number}", (
        f"The charge's id is 'ch_{charge_number}', but mcp_charge_once returned "
        f"{result.value!r:.80}."
    )


def _make_purchase_scenario(
    load: Load, customer: str, cents: int, *, sessions: bool = False
) -> Scenario:
    async def run_purchases(world: World) -> None:
        shop = _open_shop(world, sessions=sessions)
        await sleep_until_before_midnight(0.5)
        result = await wait_and_record_result(world, load()(shop.create_client, customer, cents))
        if result.error:
            raise _make_early_error_violation(shop, result)
        await world.settle()
        charges, key_location = world.effects("charge"), f"key {shop.KEY!r} in `meta=`"
        at_most_once(
            charges,
            f"{customer} was charged",
            lambda: explain_duplicate(shop.keys, "call", key_location),
        )
        _assert_charge_id(world, result, 1)
        charged = (charges[0]["customer"], charges[0]["cents"])
        if charged != (customer, cents):
            message = (
                "The charge must match the purchase (customer, cents): expected "
                f"{(customer, cents)}, got {charged}."
            )
            raise Violation(message, at=charges[0])

    return run_purchases


def _make_equal_purchases_scenario(load: Load) -> Scenario:
    async def run_equal_purchases(world: World) -> None:
        shop = _open_shop(world)
        answer = load()
        for number in (1, 2, 3):
            if number == 3:
                world.note("your program is started again")
                answer = load()
            prior_keys = list(shop.keys)
            result = await wait_and_record_result(world, answer(shop.create_client, "Ada", 350))
            assert not any(key in prior_keys for key in shop.keys[len(prior_keys) :] if key), (
                f"Purchase {number} reused the key of an earlier purchase, so it was never "
                "charged. A key must identify one intent: generate a new random key in each call."
            )
            if result.error:
                raise _make_early_error_violation(shop, result)
            _assert_charge_id(world, result, number)

    return run_equal_purchases


def _make_concurrent_scenario(load: Load, purchase_count: int) -> Scenario:
    async def run_concurrent_purchases(world: World) -> None:
        shop, answer = _open_shop(world), load()
        calls = (
            wait_and_record_result(world, answer(shop.create_client, "Ada", 350))
            for _ in range(purchase_count)
        )
        results = await asyncio.gather(*calls)
        await world.settle()
        charges = world.effects("charge")
        at_most_once(
            charges, "Ada was charged", "a purchase changed its key", intents=purchase_count
        )
        assert len(charges) == purchase_count, (
            f"{purchase_count} equal purchases began in one millisecond, and made "
            f"{format_count(len(charges), 'charge')}. Each needs a unique key, such as one from "
            "`uuid.uuid4()`."
        )
        for result in results:
            if result.error:
                raise _make_early_error_violation(shop, result)
        assert len({str(result.value) for result in results}) == purchase_count, (
            "Two purchases returned the same charge id."
        )

    return run_concurrent_purchases


def _make_declined_scenario(load: Load, *, sessions: bool = False) -> Scenario:
    async def run_declined_purchase(world: World) -> None:
        shop = _open_shop(world, sessions=sessions, declines=True)
        result = await wait_and_record_result(world, load()(shop.create_client, "Grace", 990))
        assert result.error, (
            f"Grace's card was declined, but mcp_charge_once returned {result.value!r:.80}. A "
            "tool's error is a result with `is_error` set: check that field, and raise."
        )
        calls = [
            request
            for request in world.requests()
            if "tools/call" in request["body"] and not request.fault
        ]
        if not calls:
            raise _make_early_error_violation(shop, result)
        waited = world.now - calls[0].time
        assert len(calls) == 1 and waited <= 1, (
            "Grace's card was declined, and mcp_charge_once raised only after "
            f"{format_count(len(calls), 'call')} and {format_duration(round(waited, 1))}. A "
            "decline is a permanent error: raise immediately."
        )

    return run_declined_purchase


def _make_outage_scenario(load: Load, kind: str, *, sessions: bool) -> Scenario:
    async def run_purchase_in_outage(world: World) -> None:
        shop = _open_shop(world, sessions=sessions, outage=kind)
        result = await wait_and_record_result(world, load()(shop.create_client, "Ada", 5000))
        assert result.error, (
            f"The shop never recovered, but mcp_charge_once returned {result.value!r:.80}. Raise "
            "an exception when you stop retrying."
        )
        last_attempt_time = max((attempt.time for attempt in world.requests()), default=0)
        connect_advice = ""
        if sessions and last_attempt_time < 1:
            connect_advice = (
                ", also when `connect()` fails: that raises an ExceptionGroup, which "
                "`except* MCPError` catches"
            )
        assert result.has_retried_long_enough(last_attempt_time), (
            "In an outage, mcp_charge_once gave up too soon: it last tried after "
            f"{format_duration(round(last_attempt_time, 1))}, and raised after "
            f"{format_duration(round(result.seconds, 1))}. Keep retrying for at least "
            f"{MIN_RETRY_SECONDS} s{connect_advice}."
        )

    return run_purchase_in_outage


@exercise(
    lesson="14",
    points=2,
    signature="async def mcp_charge_once(connect, customer, cents)",
    needs=("mcp",),
    clauses=(
        _ONE_FAULT_CLAUSE,
        _SEPARATE_CHARGES_CLAUSE,
        _DECLINED_CLAUSE,
        _SESSIONS_CLAUSE,
        _TWO_FAULTS_CLAUSE,
        _OUTAGE_CLAUSE,
    ),
    hints=(
        "A request id identifies one attempt, and a session may be lost between attempts. Find "
        "the value that must be created before both, so that it outlives them.",
        "Failures are reported in two ways. Transport and protocol errors are raised as "
        "`MCPError`, from `connect()` too. Tool errors are returned as a result with `is_error` "
        "set.",
        "Make the key and a deadline first. In the loop, put `async with connect() as client:` and "
        "`call_tool(..., meta={KEY: key})` in one `try`, with `except* MCPError`. After it, return "
        'the text of a good result, raise on "declined" or past the deadline, or else sleep.',
    ),
)
def mcp_charge_once(load: Load) -> Iterator[Case | str]:
    # Import here because the SDK is optional, and so that the import is not part of a run.
    import_module(_SHOP_MODULE)
    # The SDK logs a traceback for many faults, which the diagram already shows.
    logger = logging.getLogger("mcp")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield from _generate_cases(load)
    finally:
        logger.setLevel(level)


def _generate_cases(load: Load) -> Iterator[Case | str]:
    stateless = _make_purchase_scenario(load, "Ada", 5000)
    in_session = _make_purchase_scenario(load, "Zoë O'Neill", 1, sessions=True)
    yield _ONE_FAULT_CLAUSE
    yield Case("no sessions, one fault", stateless, max_faults=1)
    yield _SEPARATE_CHARGES_CLAUSE
    yield Case("equal purchases, and a restart", _make_equal_purchases_scenario(load))
    yield Case("equal purchases at once", _make_concurrent_scenario(load, 3))
    yield _DECLINED_CLAUSE
    yield Case("a declined card", _make_declined_scenario(load))
    yield Case("a declined card, with sessions", _make_declined_scenario(load, sessions=True))
    yield Case(
        "a lost request, then a declined card",
        _make_declined_scenario(load),
        plan=f"drop-request at {_MCP_REQUEST}",
    )
    yield _SESSIONS_CLAUSE
    yield Case("a crash ends the session", in_session, plan="crash at shop reply POST /mcp #3")
    yield Case("sessions, one fault", in_session, max_faults=1)
    yield _TWO_FAULTS_CLAUSE
    for error in ("error-before", "error-after"):
        plan = f"drop-response at {_MCP_REQUEST} #1; {error} at {_MCP_REQUEST} #2"
        yield Case(f"no sessions, a lost reply and then {error}", stateless, plan=plan)
    plan = f"drop-response at {_MCP_REQUEST} #3; error-before at {_MCP_REQUEST} #4"
    yield Case("sessions, a lost reply and then a 503", in_session, plan=plan)
    yield _OUTAGE_CLAUSE
    # Refusals fail fastest, so they test the lower bound. Timeouts test the upper bound.
    for kind, extra_seeds in (("refusals", 24), ("503s", 0), ("timeouts", 4)):
        scenario = _make_outage_scenario(load, kind, sessions=False)
        yield Case(f"lasting {kind}", scenario, extra_seeds=extra_seeds)
        yield Case(
            f"lasting {kind}, with sessions", _make_outage_scenario(load, kind, sessions=True)
        )
