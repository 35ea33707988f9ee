"""Checker for the `retry_budget` exercise."""

from __future__ import annotations

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import cycle
from types import FrameType
from typing import Any

import httpx

from retrylab.core.trace import SourceLocation, Violation, format_count
from retrylab.core.world import World
from retrylab.course.kit.inputs import FALSY_VALUES, list_error_classes
from retrylab.course.kit.rules import get_exit_location, record_located_note
from retrylab.course.kit.waits import HOUR
from retrylab.grading.exercises.exercise import Case, Load, exercise

_SINGLE_CALL_CLAUSE = (
    "A call returns what `send` returns, or raises its last error after 4 attempts"
)
_RETRYABLE_ERRORS_CLAUSE = "It retries every httpx.TransportError, and nothing else"
_REFILL_CLAUSE = "A new budget pays for `burst` retries, and successful calls fill it again"
_LIMIT_CLAUSE = "Any sequence of calls retries at most `burst + ratio * calls` times"
_CONCURRENCY_CLAUSE = "The limit and the refill also hold for concurrent calls"
_ISOLATION_CLAUSE = "Two budgets share nothing"

_MAX_ATTEMPTS = 4
_ALWAYS_FAIL = 100
_RATIOS_AND_BURSTS = ((0.1, 5), (0.5, 2), (0.25, 12), (0.3, 3), (1.0, 1), (0.2, 0))
_REQUEST = httpx.Request("GET", "http://search/search")


class BudgetCaller:
    """Makes calls through one budget, and checks the retry limit over every window of calls."""

    def __init__(self, world: World, answer: Any, ratio: float, burst: int) -> None:
        self.world, self.ratio, self.burst = world, Fraction(str(ratio)), burst
        self._call = answer(ratio, burst)
        assert callable(self._call), (
            f"retry_budget must return the function `call`, not {self._call!r:.60}."
        )
        self._errors = cycle([httpx.ConnectError, httpx.ReadTimeout, httpx.ReadError])
        self._has_called = False
        self._worst_window = (0, 0)
        """(calls, retries) of the window that ends now and is closest to the retry limit."""
        self._last_call_end: tuple[str, SourceLocation | None] = ("calls the budget", None)
        """The text and the source line of the note for the end of the latest call."""
        self._last_attempt_location: SourceLocation | None = None

    @property
    def calls_to_refill(self) -> int:
        """The number of successful calls after which the budget must be full."""
        return self.burst // self.ratio + 1

    async def count_attempts(self, *script: Any, seconds: float = 0.02) -> int:
        """Make one call, check its result, and return its attempt count.

        Each attempt takes `seconds`, and raises or returns the next item of `script`.
        """
        outcomes: list[Any] = []
        frame: FrameType | None = None

        async def send_attempt() -> Any:
            outcome = script[min(len(outcomes), len(script) - 1)]
            outcomes.append(outcome)
            self._last_attempt_location = get_exit_location(frame)
            await asyncio.sleep(seconds)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        try:
            awaitable = self._call(send_attempt)
            assert inspect.isawaitable(awaitable), "`call` must be an `async def`."
            frame = getattr(awaitable, "cr_frame", None)
            actual, raised = await awaitable, False
        except Exception as error:
            # Let a bug in the answer propagate, unless it rejected a later call without sending it,
            # which has its own message below.
            has_scripted_cause = error.__cause__ is not None and error.__cause__ in outcomes
            is_scripted_error = error in outcomes or has_scripted_cause
            if not is_scripted_error and (outcomes or not self._has_called):
                raise
            actual, raised = error, True
        self._has_called = True
        result_text = f"raises {type(actual).__name__}" if raised else f"returns {actual!r:.60}"
        text = f"{result_text} after {format_count(len(outcomes), 'attempt')}"
        self._last_call_end = text, get_exit_location(frame)
        self._assert_retries_allowed(outcomes)
        with self.locate_assertions():
            _assert_call_result(outcomes, actual, raised)
        return len(outcomes)

    @contextmanager
    def locate_assertions(self) -> Iterator[None]:
        """Convert a failed `assert` in the block to a `Violation` at the end of the latest call."""
        try:
            yield
        except Violation:
            raise
        except AssertionError as error:
            note = record_located_note(self.world, *self._last_call_end)
            raise Violation(str(error), note) from None

    def _make_retry_violation(self, message: str, note_text: str) -> Violation:
        """Return a `Violation` at a new note, located at the line that made the latest attempt."""
        note = record_located_note(self.world, note_text, self._last_attempt_location)
        return Violation(message, note)

    def _assert_retries_allowed(self, outcomes: list[Any]) -> None:
        if len(outcomes) > _MAX_ATTEMPTS:
            message = f"One call made {len(outcomes)} attempts, but the maximum is 4."
            raise self._make_retry_violation(message, f"attempt {len(outcomes)}")
        for outcome in outcomes[:-1]:
            if not isinstance(outcome, Exception):
                raise self._make_retry_violation(
                    f"`send()` returned {outcome!r}, but it was called again. A success must not "
                    "be retried.",
                    "retries after a success",
                )
            if not isinstance(outcome, httpx.TransportError):
                error_name = type(outcome).__name__
                raise self._make_retry_violation(
                    f"{error_name} was retried. Retry only httpx.TransportError.",
                    f"retries after {error_name}",
                )

    async def count_retries(self, failures: int, seconds: float = 0.02) -> int:
        """Make one call whose first `failures` attempts fail, and return its retry count."""
        errors = [next(self._errors)(f"attempt {n + 1}") for n in range(min(failures, 8))]
        return await self.count_attempts(*errors, ["a hit"], seconds=seconds) - 1

    async def make_sequential_calls(self, calls: int, failures: int) -> int:
        """Make `calls` calls with `failures` failing attempts each. Return the retry total."""
        retries = 0
        for number in range(1, calls + 1):
            call_retries = await self.count_retries(failures)
            retries += call_retries
            phase = "outage" if failures else "healthy"
            summary = f"{phase}: {format_count(number, 'call')}, {_format_retries(retries)}"
            self._record_and_check_limit(1, call_retries, summary)
            if number == calls:
                self.world.note(summary)
        return retries

    async def make_concurrent_calls(self, failing: int, healthy: int = 0) -> int:
        """Start `healthy` slow calls, then `failing` failing calls. Return the retry total."""
        calls = [self.count_retries(0, seconds=60) for _ in range(healthy)]
        calls += [self.count_retries(_ALWAYS_FAIL) for _ in range(failing)]
        retries = sum(await asyncio.gather(*calls))
        summary = f"at once: {failing} failing and {healthy} healthy, {_format_retries(retries)}"
        self._record_and_check_limit(failing + healthy, retries, summary)
        self.world.note(summary)
        return retries

    def _record_and_check_limit(self, calls: int, retries: int, summary: str) -> None:
        """Add `calls` and `retries` to the window. Over the limit, fail at the note `summary`."""
        previous_calls, previous_retries = self._worst_window
        if previous_retries > self.ratio * previous_calls:
            calls, retries = calls + previous_calls, retries + previous_retries
        self._worst_window = calls, retries
        allowed = math.floor(self.burst + self.ratio * calls)
        if retries > allowed:
            raise self._make_retry_violation(
                f"The last {format_count(calls, 'call')} made {_format_retries(retries)}, where "
                f"ratio {float(self.ratio)} and burst {self.burst} allow {allowed}.",
                summary,
            )

    async def assert_budget_full(self, when: str) -> None:
        retries = await self.make_sequential_calls(
            math.ceil(self.burst / (_MAX_ATTEMPTS - 1)), _ALWAYS_FAIL
        )
        with self.locate_assertions():
            assert retries >= self.burst, (
                f"{when} the budget must allow {_format_retries(self.burst)}, but it allowed "
                f"{retries}."
            )


BudgetScenario = Callable[[BudgetCaller], Awaitable[None]]


def _format_retries(number: int) -> str:
    return "1 retry" if number == 1 else f"{number} retries"


def _assert_call_result(outcomes: list[Any], actual: Any, raised: bool) -> None:
    """Check that `actual`, which a call returned or `raised`, is the last of `outcomes`."""
    assert outcomes, (
        "A call never awaited `send()`. The first attempt must run regardless of the budget."
    )
    last = outcomes[-1]
    if isinstance(last, Exception):
        assert raised and actual is last, (
            f"Every attempt failed, so raise the last attempt's error, {last!r}. The call "
            f"{'raised' if raised else 'returned'} {actual!r:.60}."
        )
    else:
        assert actual is last, f"Return what `send()` returned, {last!r}, not {actual!r:.60}."


async def _check_single_calls(caller: BudgetCaller) -> None:
    for failures in (0, 1, 3, _ALWAYS_FAIL):
        attempt_count = await caller.count_retries(failures) + 1
        assert attempt_count == min(_MAX_ATTEMPTS, failures + 1), (
            f"A call gave up too soon, after {format_count(attempt_count, 'attempt')} of 4. A new "
            "budget must start with `burst` tokens."
        )
    for value in (None, *FALSY_VALUES, httpx.Response(503, request=_REQUEST)):
        await caller.count_attempts(value)


async def _check_retryable_errors(caller: BudgetCaller) -> None:
    for error_class in list_error_classes(httpx.TransportError):
        attempt_count = await caller.count_attempts(error_class("It failed."), "a hit")
        assert attempt_count == 2, (
            f"{error_class.__name__} was not retried. Every httpx.TransportError must be retried."
        )
    response = httpx.Response(503, request=_REQUEST)
    for error in (
        ValueError("a bug"),
        httpx.HTTPStatusError("503", request=_REQUEST, response=response),
        httpx.DecodingError("bad gzip"),
        httpx.TooManyRedirects("a loop"),
        TimeoutError("a deadline"),
        ConnectionError("not from httpx"),
    ):
        await caller.count_attempts(error, "a hit")
        await caller.count_attempts(httpx.ReadTimeout(""), error, "a hit")


async def _check_refill_after_outages(caller: BudgetCaller) -> None:
    await caller.assert_budget_full("At the start")
    for outage in (0, 40):
        await caller.make_sequential_calls(outage, _ALWAYS_FAIL)
        await caller.make_sequential_calls(caller.calls_to_refill, 0)
        await caller.assert_budget_full(f"After {caller.calls_to_refill} successful calls")


async def _check_idle_time_adds_no_tokens(caller: BudgetCaller) -> None:
    await caller.make_sequential_calls(100, _ALWAYS_FAIL)
    await asyncio.sleep(HOUR)
    caller.world.note("an hour with no calls")
    await caller.make_sequential_calls(caller.burst + 1, _ALWAYS_FAIL)


async def _check_balance_is_capped(caller: BudgetCaller) -> None:
    await caller.make_sequential_calls(4 * caller.calls_to_refill, 0)
    await caller.make_sequential_calls(2 * caller.burst + 1, _ALWAYS_FAIL)
    for _ in range(caller.burst):
        await caller.make_sequential_calls(math.ceil(1 / caller.ratio), 0)
        await caller.make_sequential_calls(1, _ALWAYS_FAIL)


async def _check_successful_retries_are_charged(caller: BudgetCaller) -> None:
    await caller.make_sequential_calls(3 * caller.burst + 20, 1)
    await caller.make_sequential_calls(20, 2)


async def _check_concurrent_failures(caller: BudgetCaller) -> None:
    retries = await caller.make_concurrent_calls(failing=50)
    assert retries >= caller.burst, (
        f"A new budget must allow {_format_retries(caller.burst)}, but it allowed {retries}."
    )
    await caller.make_concurrent_calls(failing=0, healthy=caller.calls_to_refill)
    await caller.assert_budget_full(f"After {caller.calls_to_refill} successful calls at once")


async def _check_slow_successes(caller: BudgetCaller) -> None:
    for _ in range(3):
        await caller.make_concurrent_calls(failing=caller.burst, healthy=1)


async def _check_budgets_are_isolated(load: Load, ratio: float, burst: int, world: World) -> None:
    answer = load()
    search, weather = BudgetCaller(world, answer, 0.1, 5), BudgetCaller(world, answer, ratio, burst)
    world.note("through the first budget")
    await search.make_sequential_calls(10, _ALWAYS_FAIL)
    world.note("through the second")
    await weather.assert_budget_full("Another service's outage must not affect it, so")
    await weather.make_sequential_calls(60, 0)
    BudgetCaller(world, answer, ratio, burst)
    world.note("a third is made; through the first again")
    await search.make_sequential_calls(10, _ALWAYS_FAIL)


async def _run_with_budget(
    load: Load, budget_scenario: BudgetScenario, ratio: float, burst: int, world: World
) -> None:
    caller = BudgetCaller(world, load(), ratio, burst)
    with caller.locate_assertions():
        await budget_scenario(caller)


@exercise(
    lesson="03",
    points=2,
    signature="def retry_budget(ratio, burst)",
    hints=[
        "Keep one number, the remaining token count, in `retry_budget`. Inside `call`, declare it "
        "`nonlocal`, so that all calls share it.",
        "Add `ratio` once per call, outside the loop of attempts, and never go above `burst`. "
        "Only a retry costs a token.",
        "In `except httpx.TransportError:`, re-raise if this was attempt 4 or fewer than 1 token "
        "is left. Otherwise take the token immediately, before any `await` lets another call see "
        "it.",
    ],
    clauses=(
        _SINGLE_CALL_CLAUSE,
        _RETRYABLE_ERRORS_CLAUSE,
        _LIMIT_CLAUSE,
        _REFILL_CLAUSE,
        _CONCURRENCY_CLAUSE,
        _ISOLATION_CLAUSE,
    ),
)
def retry_budget(load: Load) -> Iterator[Case | str]:
    def make_cases(title: str, budget_scenario: BudgetScenario) -> Iterator[Case]:
        for ratio, burst in _RATIOS_AND_BURSTS:
            scenario = partial(_run_with_budget, load, budget_scenario, ratio, burst)
            yield Case(f"{title} (ratio {ratio}, burst {burst})", scenario)

    yield _SINGLE_CALL_CLAUSE
    yield Case(
        "single calls with a full budget",
        partial(_run_with_budget, load, _check_single_calls, 0.1, 20),
    )
    yield _RETRYABLE_ERRORS_CLAUSE
    yield Case(
        "each kind of error", partial(_run_with_budget, load, _check_retryable_errors, 0.1, 50)
    )
    yield _LIMIT_CLAUSE
    yield from make_cases(
        "an outage, an idle hour, and more of it", _check_idle_time_adds_no_tokens
    )
    yield from make_cases("an outage after a long healthy spell", _check_balance_is_capped)
    yield from make_cases(
        "calls that succeed only when they are retried", _check_successful_retries_are_charged
    )
    yield _REFILL_CLAUSE
    yield from make_cases("outages with recoveries in between", _check_refill_after_outages)
    yield _CONCURRENCY_CLAUSE
    yield from make_cases("50 calls failing at the same time", _check_concurrent_failures)
    yield from make_cases("slow successes during an outage", _check_slow_successes)
    yield _ISOLATION_CLAUSE
    yield Case(
        "two services with equal budgets", partial(_check_budgets_are_isolated, load, 0.1, 5)
    )
    yield Case(
        "two services with unequal budgets", partial(_check_budgets_are_isolated, load, 0.5, 12)
    )
