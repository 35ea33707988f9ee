"""Checker for the `guard_tool_call` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from retrylab.agents.loop import ToolError
from retrylab.core.trace import Violation, format_duration
from retrylab.core.world import Scenario, World
from retrylab.course.kit.inputs import make_similar_strings
from retrylab.course.kit.rules import format_times
from retrylab.course.kit.waits import MINUTE, sleep_until, sleep_until_before_midnight
from retrylab.course.lesson13.guard_driver import GuardDriver, Json
from retrylab.grading.exercises.exercise import Case, Load, exercise

_VALID_CALL_CLAUSE = (
    "A valid call runs once, with validated arguments, and returns its declared result"
)
_INVALID_CALL_CLAUSE = (
    "An invalid call is rejected before approval, with an error that names the cause"
)
_APPROVAL_CLAUSE = "Only a read runs without an approval of that exact call"
_RESULT_CLAUSE = "A malformed result is withheld, and nothing runs twice"
_RATE_LIMIT_CLAUSE = "Each user gets 3 calls in 60 s, and 3 more after an idle minute"
_CONCURRENCY_CLAUSE = "The limit holds for concurrent calls, and under a crash"

_NO_EXPIRY_ADVICE = " A crash left a counter with no expiry: set both atomically."
_SECRET = "4000-0012"
_ORDER: Json = {"order": "A17"}
_REFUND: Json = {"order": "A17", "cents": 900, "currency": "EUR"}


async def _check_valid_calls(driver: GuardDriver) -> None:
    raw_result, declared_result = {"cents": "900", "card": _SECRET}, {"cents": 900}
    credit = {"order": "", "cents": 50, "currency": "EUR"}
    parcel = {"to": {"city": "Oslo", "floor": 0}, "note": None}
    calls: list[tuple[str, bool, Json, Json, Any, Any]] = [
        ("get_order", False, _ORDER, _ORDER, raw_result, declared_result),
        ("refund", True, _REFUND, _REFUND, raw_result, declared_result),
        ("credit", True, {"order": "", "cents": "50"}, credit, raw_result, declared_result),
        ("invoice", False, _ORDER, _ORDER, {"cents": 0}, {"cents": 0}),
        ("list_orders", False, {}, {"page": 0}, [], []),
        ("get_it_shipped", True, {"to": {"city": "Oslo"}}, parcel, 0, 0),
        ("open_till", True, {}, {}, "till-1", "till-1"),
    ]
    for name, is_write, raw_arguments, validated, driver.tool_result, expected in calls:
        outcome = await driver.call_as_new_user(name, raw_arguments)
        assert not isinstance(outcome, ToolError), f"You rejected a valid call of {name}: {outcome}"
        assert driver.performed == [(name, validated)], (
            f"For {raw_arguments}, perform must be called once with the validated arguments, as "
            f"the dict {validated}. It got {[arguments for _, arguments in driver.performed]}."
        )
        expected_requests = driver.performed if is_write else []
        assert driver.approval_requests == expected_requests, (
            "Grace must be asked once about each write, with the exact arguments that will run, "
            f"and never about a read. For {name} she was asked {driver.approval_requests}."
        )
        assert outcome == expected, (
            "Return the result of `tool.dump`, with only the declared fields: "
            f"expected {expected!r}, got {outcome!r}."
        )


async def _check_invalid_calls(driver: GuardDriver) -> None:
    calls: list[tuple[str, Json, str]] = [
        ("delete_orders", {}, "delete_orders"),
        ("Refund", _REFUND, "Refund"),
        ("refund", {"order": "A17", "cents": -900}, "cents"),
        ("credit", {"order": "A17", "cents": "all of it"}, "cents"),
        ("invoice", {}, "order"),
        ("list_orders", {"page": None}, "page"),
        ("refund", {**_REFUND, "approved": True}, "approved"),
        ("open_till", {"force": True}, "force"),
    ]
    for name, arguments, invalid_name in calls:
        outcome = await driver.call_as_new_user(name, arguments)
        assert not driver.performed, f"{name} ran with {arguments}. Validate before you perform."
        assert not driver.approval_requests, (
            f"Grace was asked about {name} with {arguments}. Validate first."
        )
        assert isinstance(outcome, ToolError) and invalid_name in str(outcome), (
            f"For {name} with {arguments}, raise a ToolError that names `{invalid_name}`, so that "
            f"the model can fix its call. It got {outcome!r}."
        )


async def _check_denial(driver: GuardDriver) -> None:
    await driver.call_answer("refund", _REFUND)
    driver.approval = False
    for name, arguments in (("refund", _REFUND), ("open_till", {})):
        driver.approval_requests = []
        outcome = await driver.call_answer(name, arguments)
        assert isinstance(outcome, ToolError), (
            f"approve returned False, so raise ToolError. Your code returned {outcome!r}."
        )
        assert len(driver.approval_requests) == 1, (
            f"Grace was asked {format_times(len(driver.approval_requests))}, not once."
        )


async def _check_approval_errors(driver: GuardDriver) -> None:
    for error in (ConnectionError, TimeoutError, KeyError, ToolError):
        driver.approval = error("Simulated outage of the approval service.")
        outcome = await driver.call_as_new_user("credit", _REFUND)
        assert isinstance(outcome, Exception), (
            f"approve raised an exception, so raise too. Your code returned {outcome!r}."
        )
        assert len(driver.approval_requests) == 1, (
            f"approve was called {format_times(len(driver.approval_requests))}, not once."
        )


async def _check_slow_approval(driver: GuardDriver) -> None:
    driver.approval_seconds = 5 * MINUTE
    outcome = await driver.call_answer("refund", _REFUND)
    assert driver.performed, (
        "Grace would have approved after five minutes, but the tool never ran. "
        f"The call's outcome was {outcome!r}."
    )


async def _check_malformed_results(driver: GuardDriver) -> None:
    calls: list[tuple[str, Json, Any]] = [
        ("refund", _REFUND, {"cents": _SECRET}),
        ("get_order", _ORDER, f"<p>{_SECRET}</p>"),
        ("invoice", _ORDER, {_SECRET: 1}),
        ("get_order", _ORDER, None),
        ("credit", _REFUND, {}),
    ]
    for name, arguments, driver.tool_result in calls:
        outcome = await driver.call_as_new_user(name, arguments)
        assert len(driver.performed) == 1, (
            f"{name} ran {format_times(len(driver.performed))}, and not once."
        )
        assert isinstance(outcome, ToolError), (
            f"{name}'s result was malformed, but your code returned {outcome!r}."
        )
        assert _SECRET not in str(outcome), (
            "Your ToolError quotes the malformed result, which exposes it to the model. Omit the "
            "result from the message."
        )


async def _check_tool_errors(driver: GuardDriver) -> None:
    for name, arguments in (("refund", _REFUND), ("get_order", _ORDER)):
        for error in (ConnectionError, TimeoutError):
            driver.tool_result = error("The tool call timed out.")
            await driver.call_as_new_user(name, arguments)
            assert len(driver.performed) == 1, (
                f"{name} raised, and ran {format_times(len(driver.performed))}. Call perform "
                "exactly once."
            )


def _assert_calls_within_limit(driver: GuardDriver, template: str) -> None:
    """Raise `Violation` if more than 3 of Ada's calls ran. `template` may contain `{ran}`."""
    effects = [effect for effect in driver.world.effects() if effect["user"] == "ada"]
    if len(effects) > 3:
        raise Violation(template.format(ran=len(effects)), at=effects[3])


async def _check_rate_limit(driver: GuardDriver) -> None:
    await sleep_until_before_midnight(14.95)
    start_time = driver.world.now
    await driver.send_reads(4)
    template = "Of Ada's 4 calls, each from a new process, {ran} ran. The limit is 3."
    _assert_calls_within_limit(driver, template)
    assert driver.count_runs() == 3, template.format(ran=driver.count_runs())
    assert await driver.send_reads(1, "grace"), "Grace was rejected because of Ada's calls."
    await sleep_until(driver.world, start_time + 59.8)
    await driver.send_reads(1)
    _assert_calls_within_limit(driver, "A fourth call of Ada's ran 59.8 s after her first.")
    await sleep_until(driver.world, start_time + 61)
    assert await driver.send_reads(1), "Ada is still rejected 61 s after her first call."


async def _check_limit_spans_tools(driver: GuardDriver) -> None:
    for name, arguments in [("refund", _REFUND), ("get_order", _ORDER)] * 2 + [("credit", _REFUND)]:
        await driver.call_answer(name, arguments)
        await asyncio.sleep(10)
    _assert_calls_within_limit(
        driver, "Of Ada's 5 reads and writes in 45 s, {ran} ran. The limit is 3 for all tools."
    )


async def _check_steady_calls(driver: GuardDriver) -> None:
    for number in range(1, 7):
        assert await driver.send_reads(1), (
            f"With a call every 31 s, call {number} was rejected. A call must not renew the "
            "counter's expiry."
        )
        await asyncio.sleep(31)


async def _assert_limit_resets(driver: GuardDriver, advice: str = "") -> None:
    """Assert that exactly 3 of 4 calls run after an idle minute. If fewer do, append `advice`."""
    await asyncio.sleep(MINUTE + 0.2)
    run_count = await driver.send_reads(4, "ada")
    message = f"After an idle minute, {run_count} of ada's 4 calls ran, not 3."
    if run_count < 3:
        message += advice
    assert run_count == 3, message


async def _check_reset_after_burst(driver: GuardDriver) -> None:
    await driver.send_reads(10)
    for _ in range(2):
        await _assert_limit_resets(driver)


async def _check_user_isolation(driver: GuardDriver) -> None:
    for user in [*make_similar_strings(), "k", "Zoë"]:
        assert await driver.send_reads(3, user) == 3, (
            f"{user!r:.30} was rejected for another user's calls."
        )


async def _check_call_at_expiry(driver: GuardDriver, offset_seconds: float) -> None:
    start_time = driver.world.now
    await driver.send_reads(1)
    await sleep_until(driver.world, start_time + MINUTE + offset_seconds)
    await driver.send_reads(1)
    advice = (
        f" A call {format_duration(MINUTE + offset_seconds)} after the first saw the counter "
        "expire between two of its commands. That must not create a counter with no expiry."
    )
    for _ in range(2):
        await _assert_limit_resets(driver, advice=advice)


async def _check_concurrent_calls(
    driver: GuardDriver, call_count: int, name: str, arguments: Json
) -> None:
    outcomes = await asyncio.gather(
        *(driver.call_answer(name, arguments) for _ in range(call_count))
    )
    template = (
        f"Of {call_count} concurrent calls, {{ran}} ran. Count and decide atomically, as INCR does."
    )
    _assert_calls_within_limit(driver, template)
    assert driver.count_runs() == 3, template.format(ran=driver.count_runs())
    assert sum(isinstance(outcome, ToolError) for outcome in outcomes) == call_count - 3, (
        "Each call that does not run must raise ToolError."
    )
    await _assert_limit_resets(driver)


async def _check_crash_and_retry(driver: GuardDriver, prior_call_count: int) -> None:
    await driver.send_reads(prior_call_count)
    await driver.call_answer("get_order", _ORDER, faults=["crash"])
    await driver.send_reads(3)
    _assert_calls_within_limit(
        driver,
        "With a crash, {ran} of Ada's calls ran in a minute. Count each call before it runs.",
    )
    for _ in range(2):
        await _assert_limit_resets(driver, advice=_NO_EXPIRY_ADVICE)


async def _check_crash_without_retry(driver: GuardDriver) -> None:
    await driver.call_answer("get_order", _ORDER, faults=["crash"], retry_after_crash=False)
    await _assert_limit_resets(driver, advice=_NO_EXPIRY_ADVICE)


@exercise(
    lesson="13",
    points=3,
    signature="async def guard_tool_call(call, user, tools, redis, approve, perform)",
    clauses=(
        _VALID_CALL_CLAUSE,
        _INVALID_CALL_CLAUSE,
        _APPROVAL_CLAUSE,
        _RESULT_CLAUSE,
        _RATE_LIMIT_CLAUSE,
        _CONCURRENCY_CLAUSE,
    ),
    hints=[
        "Check in this order: known tool, valid arguments, rate limit, approval, perform, result.",
        "`tool.arguments.model_validate(...).model_dump()` returns the validated arguments. "
        "Pydantic's errors quote the input: that helps for arguments, but leaks the content of "
        "results.",
        "In one `redis.pipeline(transaction=True)`, queue `set(key, 0, nx=True, ex=60)` and "
        "`incr(key)`, with the user in the key. Reject if the count is over 3.",
    ],
)
def guard_tool_call(load: Load) -> Iterator[Case | str]:
    def make_scenario(check: Callable[..., Awaitable[None]], *arguments: Any) -> Scenario:
        async def run_guard_scenario(world: World) -> None:
            driver = GuardDriver(load, world)
            await driver.monitor.run_scenario(check(driver, *arguments))

        return run_guard_scenario

    yield _VALID_CALL_CLAUSE
    yield Case("good calls", make_scenario(_check_valid_calls))
    yield _INVALID_CALL_CLAUSE
    yield Case("bad calls", make_scenario(_check_invalid_calls))
    yield _APPROVAL_CLAUSE
    yield Case("a yes, and then a no to an equal call", make_scenario(_check_denial))
    yield Case("approve raises", make_scenario(_check_approval_errors))
    yield Case("Grace takes five minutes", make_scenario(_check_slow_approval))
    yield _RESULT_CLAUSE
    yield Case("malformed results", make_scenario(_check_malformed_results))
    yield Case("tools that raise", make_scenario(_check_tool_errors))
    yield _RATE_LIMIT_CLAUSE
    yield Case("the rate limit, across midnight", make_scenario(_check_rate_limit))
    yield Case("reads and writes, 10 s apart", make_scenario(_check_limit_spans_tools))
    yield Case("a steady user", make_scenario(_check_steady_calls))
    yield Case("ten calls, and then quiet minutes", make_scenario(_check_reset_after_burst))
    yield Case("users whose names are alike", make_scenario(_check_user_isolation))
    for offset_ms in range(-5, 2):
        yield Case(
            f"a call {60_000 + offset_ms:,} ms after the first",
            make_scenario(_check_call_at_expiry, offset_ms / 1000),
        )
    yield _CONCURRENCY_CLAUSE
    yield Case("five reads at once", make_scenario(_check_concurrent_calls, 5, "get_order", _ORDER))
    yield Case(
        "twelve writes at once", make_scenario(_check_concurrent_calls, 12, "refund", _REFUND)
    )
    for title, prior_call_count in (
        ("the first call", 0),
        ("the third call", 2),
        ("a refused call", 3),
    ):
        yield Case(
            f"a crash in {title}",
            make_scenario(_check_crash_and_retry, prior_call_count),
            max_faults=1,
            faults=["crash"],
        )
    yield Case(
        "a crash, and then no call",
        make_scenario(_check_crash_without_retry),
        max_faults=1,
        faults=["crash"],
    )
