"""Checker for the `cached_setup` exercise. Each call runs in a separate process."""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from redis import exceptions

from retrylab.core.processes.process import Process
from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.inputs import (
    generate_json_values,
    make_ambiguous_pairs,
    make_similar_strings,
)
from retrylab.course.kit.redis_expiry import assert_redis_empty_after
from retrylab.course.kit.rules import at_most_once, get_last_event
from retrylab.course.kit.waits import (
    DAY,
    MINUTE,
    CallResult,
    record_call_end,
    sleep_until_before_midnight,
    wait_for_result,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise

_REUSE_CLAUSE = "Every process reuses a result for 10 minutes, and a day later Redis is empty"
_ISOLATION_CLAUSE = "Each tenant, name and version gets its own result"
_FAILED_BUILD_CLAUSE = "The error of a build gets through, and the next call builds again"
_SINGLE_BUILD_CLAUSE = "When callers miss together, only one builds"
_OUTAGE_CLAUSE = "It returns the result even when Redis raises"
_FAULT_CLAUSE = "It survives a stall or a crash, within 90 s"

_BUILD_SECONDS = 3
_TIMEOUT_ADVICE = (
    "The lock holder may have crashed, or Redis may be down. Give the lock an expiry, and build "
    "without a lock if necessary."
)

Inputs = tuple[str, str, str]
_DOCS: Inputs = ("ada", "docs", "v1")
_EMPTY: Inputs = ("ada", "empty", "v1")
_NESTED: Inputs = ("ada", "odd", "v1")


class BuildFailed(Exception):
    """Raised by the `build` callback in the cases that test a failing build."""


def _make_build_result(inputs: Inputs) -> dict[str, Any]:
    if inputs == _NESTED:
        return {
            "error": None,
            "status": "building",
            "": 2**53 + 1,
            "values": generate_json_values(12),
        }
    return {} if inputs == _EMPTY else {"index": list(inputs), "pages": 3}


@dataclass(frozen=True)
class Outage:
    """A Redis failure that raises `error` at a process's command `command_number`, counting from 1.

    If `persistent` is true, all later commands raise too.
    """

    error: type[Exception]
    command_number: int
    persistent: bool

    def inject_into_process(self, process: Process) -> None:
        # Every command and pipeline begins by taking a connection from the pool.
        pool, numbers = process.redis.connection_pool, itertools.count(1)
        connect: Callable[..., Awaitable[Any]] = pool.get_connection

        async def get_connection_or_raise(*arguments: Any, **options: Any) -> Any:
            number = next(numbers)
            if number == self.command_number or (self.persistent and number > self.command_number):
                process.note(f"Redis raises {self.error.__name__}")
                raise self.error(f"Simulated Redis outage at command {number}.")
            return await connect(*arguments, **options)

        pool.get_connection = get_connection_or_raise  # type: ignore[method-assign]


class Cache:
    """Calls the answer in new processes, and checks its results and its build count."""

    def __init__(self, world: World, load: Load) -> None:
        self.world, self._load = world, load
        self._lanes = itertools.cycle(["tool-1", "tool-2"])
        self.build_started = asyncio.Event()

    async def call_answer(
        self,
        inputs: Inputs = _DOCS,
        *,
        delay: float = 0,
        lane: str = "",
        build_errors: list[Exception] | None = None,
        outage: Outage | None = None,
        retry_after_crash: bool = True,
    ) -> None:
        """Call the answer in a new process after `delay` seconds, and check the outcome.

        Successive builds raise the exceptions in `build_errors`, in order. If `retry_after_crash`
        is false, a restarted process does not repeat the call.
        """
        await asyncio.sleep(delay)
        expected = _make_build_result(inputs)
        restart_counts = itertools.count()
        raised_errors: list[Exception] = []

        async def main(process: Process) -> tuple[Process, CallResult | Violation | None]:
            async def build_result() -> Any:
                self.build_started.set()
                build_timer = asyncio.create_task(asyncio.sleep(_BUILD_SECONDS))
                await process.effect("build", of=f"{inputs!r:.80}")
                await build_timer
                if build_errors:
                    error = build_errors.pop(0)
                    raised_errors.append(error)
                    process.note(f"build raises {type(error).__name__}")
                    raise error
                return copy.deepcopy(expected)

            if next(restart_counts) and not retry_after_crash:
                return process, None
            if outage:
                outage.inject_into_process(process)
            call = self._load()(process.redis, *inputs, build_result)
            call = record_call_end(self.world, call, process.name)
            try:
                return process, await wait_for_result(
                    self.world, call, timeout=90, advice=_TIMEOUT_ADVICE
                )
            except Violation as violation:
                return process, violation

        process, outcome = await self.world.spawn(lane or next(self._lanes), main)
        if isinstance(outcome, Violation):
            raise outcome
        if outcome is None:
            return
        message = _describe_wrong_outcome(outcome, inputs, raised_errors)
        if message:
            raise Violation(message, at=get_last_event(self.world, process))

    def assert_max_builds(self, max_builds: int, situation: str, advice: str) -> None:
        builds = self.world.effects("build")
        at_most_once(builds, f"{situation}, `build` ran", advice, intents=max_builds)


def _describe_wrong_outcome(
    outcome: CallResult, inputs: Inputs, build_errors: list[Exception]
) -> str:
    """Return the message for an incorrect `outcome`, or an empty string for a correct one."""
    if outcome.error:
        outcome_text = f"raised {outcome.error!r:.120}"
    else:
        outcome_text = f"returned {outcome.value!r:.120}"
    if build_errors:
        if outcome.error in build_errors:
            return ""
        return f"The build raised, but your code {outcome_text}. Let the exception propagate."
    if isinstance(outcome.error, exceptions.RedisError):
        return (
            f"Redis raised {type(outcome.error).__name__}, and so did your code. A cache must not "
            "fail the call: continue without the cache."
        )
    expected = _make_build_result(inputs)
    if outcome.error or outcome.value != expected:
        return (
            f"For {inputs!r:.120} return what `build` returns, {expected!r:.160}. "
            f"Your code {outcome_text}."
        )
    return ""


Script = Callable[[Cache], Awaitable[None]]


async def _run_scenario(load: Load, script: Script, world: World) -> None:
    await script(Cache(world, load))
    await assert_redis_empty_after(world, DAY, "A day")


async def _reuse_result(inputs: Inputs, cache: Cache) -> None:
    await sleep_until_before_midnight(MINUTE)
    await cache.call_answer(inputs)
    await cache.call_answer(inputs, delay=10 * MINUTE - 1)
    noun = "empty result" if inputs == _EMPTY else "result"
    situation = f"For one {noun}, within 10 minutes"
    cache.assert_max_builds(1, situation, "cache the result in Redis, which all processes share")


async def _call_after_eviction(cache: Cache) -> None:
    await cache.call_answer()
    await cache.world.redis.flushall()
    cache.world.note("Redis is emptied")
    await cache.call_answer()
    await cache.call_answer()
    cache.assert_max_builds(2, "With Redis emptied once", "cache the new result too")


async def _call_with_distinct_inputs(all_inputs: list[Inputs], cache: Cache) -> None:
    for inputs in all_inputs * 2:
        await cache.call_answer(inputs)
    cache.assert_max_builds(len(all_inputs), f"For {len(all_inputs)} results", "cache each result")


async def _call_after_failed_build(
    make_errors: Callable[[], list[Exception]], cache: Cache
) -> None:
    await cache.call_answer(build_errors=make_errors())
    await cache.call_answer()
    build_count = len(cache.world.effects("build"))
    await cache.call_answer()
    cache.assert_max_builds(
        build_count, "After a failed build and a successful one", "cache the successful result"
    )


async def _run_single_failing_build(cache: Cache) -> None:
    await cache.call_answer(build_errors=[BuildFailed()])


async def _wait_for_failed_build(cache: Cache) -> None:
    await asyncio.gather(
        cache.call_answer(build_errors=[BuildFailed()]), cache.call_answer(delay=1)
    )


async def _run_concurrent_callers(all_inputs: list[Inputs], cache: Cache) -> None:
    delays = (0, 1) if len(all_inputs) > 1 else (0, 0, 0, 1, 2.9)
    callers = itertools.product(all_inputs, delays)
    await asyncio.gather(
        *(
            cache.call_answer(inputs, delay=delay, lane=f"tool-{number}")
            for number, (inputs, delay) in enumerate(callers, 1)
        )
    )
    cache.assert_max_builds(
        len(all_inputs), "For concurrent cache misses", "let one caller build while the others wait"
    )


async def _call_at_end_of_build(lag: float, cache: Cache) -> None:
    """Start a second caller `lag` seconds after the first caller's build ends."""

    async def run_second_caller() -> None:
        await cache.build_started.wait()
        await cache.call_answer(delay=_BUILD_SECONDS + lag)

    await asyncio.gather(cache.call_answer(), run_second_caller())
    advice = (
        "the first can finish between any two steps of the second, such as its miss and its lock"
    )
    cache.assert_max_builds(1, "For two callers", advice)


async def _call_during_outage(outage: Outage, state: str, cache: Cache) -> None:
    if state == "a hit":
        await cache.call_answer()
    if state == "a wait for another's build":
        await asyncio.gather(cache.call_answer(), cache.call_answer(delay=2.9, outage=outage))
    else:
        build_errors: list[Exception] = [BuildFailed()] if state == "a failed build" else []
        await cache.call_answer(outage=outage, build_errors=build_errors)
    await cache.call_answer()


async def _run_two_callers(retry_after_crash: bool, cache: Cache) -> None:
    await asyncio.gather(
        cache.call_answer(retry_after_crash=retry_after_crash),
        cache.call_answer(delay=1, retry_after_crash=retry_after_crash),
    )
    await cache.world.settle()
    await cache.call_answer()


async def _run_single_caller(cache: Cache) -> None:
    await cache.call_answer(retry_after_crash=False)


@exercise(
    lesson="09",
    points=3,
    signature="async def cached_setup(redis, tenant, name, version, build)",
    hints=(
        "A cache must never make a call return a wrong result, hang or fail. Decide which inputs "
        "determine the result, and how to handle a failure of Redis or of a building process.",
        "Put tenant, name and version in the key, by json.dumps. To build once, take a lock with "
        "SET NX and an expiry of some seconds, while the others poll the cache.",
        "Loop: GET, and return json.loads if it is not None; if SET lock NX EX 10 succeeds, leave "
        "the loop; else sleep. With the lock, GET once more: another may have just finished. Put "
        "all of that in one `with suppress(RedisError):`. Then build, and SET with ex= in another.",
    ),
    clauses=(
        _REUSE_CLAUSE,
        _ISOLATION_CLAUSE,
        _FAILED_BUILD_CLAUSE,
        _SINGLE_BUILD_CLAUSE,
        _OUTAGE_CLAUSE,
        _FAULT_CLAUSE,
    ),
)
def cached_setup(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, script: Script, **options: Any) -> Case:
        return Case(title, partial(_run_scenario, load, script), **options)

    yield _REUSE_CLAUSE
    for title, inputs in (("a result", _DOCS), ("an empty one", _EMPTY), ("a nested one", _NESTED)):
        yield make_case(
            f"{title}, asked for again by another process",
            partial(_reuse_result, inputs),
            extra_seeds=20,
        )
    yield make_case("a cache that has been emptied", _call_after_eviction)

    yield _ISOLATION_CLAUSE
    distinct_inputs = [_DOCS, ("grace", "docs", "v1"), ("ada", "code", "v1"), ("ada", "docs", "v2")]
    distinct_inputs += [
        ("docs", "ada", "v1"),
        ("", "", ""),
        ("Zoë", "東京 *", "v1 "),
        ("Zoë", "東京 *", "v1"),
    ]
    yield make_case(
        "other tenants, names and versions", partial(_call_with_distinct_inputs, distinct_inputs)
    )
    for first, second in make_ambiguous_pairs():
        similar_inputs = [(*first, "v1"), (*second, "v1"), ("ada", *first), ("ada", *second)]
        yield make_case(
            "inputs that read the same when they are joined",
            partial(_call_with_distinct_inputs, similar_inputs),
        )
    similar_inputs = [(text, text, text) for text in make_similar_strings()]
    yield make_case("inputs that look alike", partial(_call_with_distinct_inputs, similar_inputs))

    yield _FAILED_BUILD_CLAUSE
    yield make_case(
        "a build that fails", partial(_call_after_failed_build, lambda: [BuildFailed()])
    )
    connection_error = exceptions.ConnectionError
    title = "a build that keeps failing with a RedisError of its own"
    yield make_case(
        title,
        partial(
            _call_after_failed_build,
            lambda: [connection_error("Raised by build.") for _ in range(9)],
        ),
    )
    yield make_case("a build that fails, and no later call", _run_single_failing_build)
    yield make_case("a build that fails while another caller waits", _wait_for_failed_build)

    yield _SINGLE_BUILD_CLAUSE
    yield make_case("five callers at once", partial(_run_concurrent_callers, [_DOCS]))
    yield make_case(
        "five callers at once, for an empty result", partial(_run_concurrent_callers, [_EMPTY])
    )
    yield make_case(
        "callers at once, for two results", partial(_run_concurrent_callers, distinct_inputs[:2])
    )
    title = "a second caller, just as the first one's build ends"
    for milliseconds in range(-5, 6):
        yield make_case(title, partial(_call_at_end_of_build, milliseconds / 1000))
    short_stall = {"max_faults": 1, "faults": ["stall"], "stall": 0.03}
    yield make_case(
        f"{title}, and one step 30 ms slower", partial(_call_at_end_of_build, -0.005), **short_stall
    )

    yield _OUTAGE_CLAUSE
    for error in (connection_error, exceptions.TimeoutError, exceptions.OutOfMemoryError):
        yield make_case(
            f"{error.__name__} every time",
            partial(_call_during_outage, Outage(error, 1, True), "a miss"),
        )
    states = {"a miss": 8, "a hit": 2, "a failed build": 6, "a wait for another's build": 5}
    for state, commands in states.items():
        for command_number, persistent in itertools.product(range(1, commands + 1), (False, True)):
            # An answer that catches the base class also catches every subclass.
            outage = Outage(exceptions.RedisError, command_number, persistent)
            when = (
                f"from command {command_number} on"
                if persistent
                else f"at command {command_number}"
            )
            yield make_case(
                f"{state}, with a RedisError {when}", partial(_call_during_outage, outage, state)
            )

    yield _FAULT_CLAUSE
    faults = ["crash", "stall", "drop-store-reply"]
    yield make_case(
        "two callers and a fault", partial(_run_two_callers, True), max_faults=1, faults=faults
    )
    crash = {"max_faults": 1, "faults": ["crash"]}
    yield make_case("a lone caller who crashes for good", _run_single_caller, **crash)
    yield make_case(
        "two callers, one of whom crashes for good", partial(_run_two_callers, False), **crash
    )
