"""Checker for the `consume_safely` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from retrylab.core.trace import RedisEvent, Violation, filter_events, format_duration
from retrylab.core.world import Scenario, World
from retrylab.course.kit.rules import format_times
from retrylab.course.kit.waits import MINUTE, sleep_until
from retrylab.course.lesson10.worker_pool import (
    CRASH_LOOP_ORDER,
    FAILING_ORDER,
    FLAKY_ORDER,
    PERMANENT_CRASH_ORDER,
    WorkerPool,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise

_COMPLETION_CLAUSE = "Each job takes effect, under a key of its own, and is acknowledged"
_IDLE_CLAUSE = "An idle worker is quiet, and does a new job within a minute"
_ONCE_CLAUSE = "While nothing fails, no job goes to handle twice"
_TAKEOVER_CLAUSE = "A dead worker's job is begun again within 60 s"
_DEAD_LETTER_CLAUSE = "A bad job gets 3 to 5 tries and one dead letter, and the others get done"
_CRASH_CLAUSE = "A bad job gets one dead letter under a crash too"
_FAULTS_CLAUSE = "A job takes effect once under a long stall, or two crashes"


async def _process_jobs(pool: WorkerPool, worker_count: int, *orders: str) -> None:
    await pool.add_jobs(*orders)
    pool.start_workers(worker_count)
    await pool.wait_and_check_jobs()


def _assert_jobs_handled_once(pool: WorkerPool, *orders: str) -> None:
    for order in orders:
        attempts = pool.attempts[order]
        if len(attempts) > 1:
            raise Violation(
                f"Nothing failed, but job {order} was passed to handle "
                f"{format_times(len(attempts))}. The job was reclaimed from a live worker: check "
                "the minimum idle time, and how many jobs a worker reads at once.",
                at=attempts[1].delivery,
            )


async def _process_backlog(pool: WorkerPool) -> None:
    orders = [f"A{number}" for number in range(14)]
    await _process_jobs(pool, 3, *orders)
    _assert_jobs_handled_once(pool, *orders)


async def _start_worker_during_job(pool: WorkerPool) -> None:
    await pool.add_jobs("A17")
    pool.start_workers()
    attempts = pool.attempts["A17"]
    while not attempts and pool.world.now < MINUTE:
        await asyncio.sleep(1)
    await sleep_until(pool.world, (attempts[0].time if attempts else 0) + 4.8)
    pool.start_workers()
    await pool.wait_and_check_jobs()
    _assert_jobs_handled_once(pool, "A17")


async def _assert_low_poll_rate(world: World, seconds: float) -> None:
    start_time = world.now
    await asyncio.sleep(seconds)
    commands = [
        event for event in filter_events(world.trace, RedisEvent) if event.time >= start_time
    ]
    # The extra second allows for a polling iteration that overlaps either end of the interval.
    if len(commands) > 5 * (seconds + 1):
        reads = [command for command in commands if command.text.startswith("XREADGROUP")]
        raise Violation(
            f"An idle worker made {len(commands)} round trips in {format_duration(seconds)}, "
            "which is more than five per second. Pass block= to xreadgroup.",
            at=(reads or commands)[-1],
        )


async def _add_jobs_after_idle_periods(pool: WorkerPool) -> None:
    pool.start_workers()
    for seconds in (4, 126):
        await _assert_low_poll_rate(pool.world, seconds)
    for order in ("A17", "B52"):
        await pool.add_jobs(order)
        deadline = pool.world.now + MINUTE
        while not pool.get_refunds(order):
            if pool.world.now >= deadline:
                raise Violation(
                    f"Job {order} waited over a minute although a worker was idle. An idle worker "
                    "must start a new job within 60 s."
                )
            await asyncio.sleep(min(1, deadline - pool.world.now))
        await asyncio.sleep(1)
    await _assert_low_poll_rate(pool.world, 4)
    await pool.wait_and_check_jobs()


async def _kill_worker_permanently(pool: WorkerPool, delay: float, backlog: int) -> None:
    pool.start_workers(2)
    await asyncio.sleep(delay)
    await pool.add_jobs(PERMANENT_CRASH_ORDER, *(f"A{number}" for number in range(backlog)))
    await pool.wait_and_check_jobs()
    fatal_attempt, takeover, *_ = pool.attempts[PERMANENT_CRASH_ORDER]
    backlog_advice = " This also applies while new jobs are waiting." if backlog else ""
    waited_seconds = takeover.time - fatal_attempt.time
    if waited_seconds > MINUTE:
        raise Violation(
            f"A dead worker's job waited {round(waited_seconds, 3):g} s. "
            f"Reclaim it within 60 s.{backlog_advice}",
            at=takeover.delivery,
        )


async def _process_failing_jobs(
    pool: WorkerPool, worker_count: int, order: str, copies: int = 1
) -> None:
    await _process_jobs(pool, worker_count, *[order] * copies, "A17", "B52")
    attempt_count = len(pool.attempts[order])
    if copies == 1:
        subject, expected_text = f"The {order} job was", "3 to 5 times"
    else:
        subject, expected_text = f"{copies} equal {order} jobs were", "3 to 5 times each"
    if not 3 * copies <= attempt_count <= 5 * copies:
        raise Violation(
            f"{subject} passed to handle {format_times(attempt_count)}, not {expected_text}.",
            at=pool.get_last_delivery(order),
        )


@exercise(
    lesson="10",
    points=3,
    signature="async def consume_safely(redis, worker, handle)",
    clauses=(
        _COMPLETION_CLAUSE,
        _IDLE_CLAUSE,
        _ONCE_CLAUSE,
        _TAKEOVER_CLAUSE,
        _DEAD_LETTER_CLAUSE,
        _CRASH_CLAUSE,
        _FAULTS_CLAUSE,
    ),
    hints=(
        "Determine when a job stops being pending, which worker reclaims a job that stays "
        "pending, and which identifier of a job is the same on every delivery.",
        "A job that kills its worker never reaches your except clause, so count deliveries in "
        "Redis and check the count before calling handle. Adding a dead letter and "
        "acknowledging the job must be one atomic step.",
        "In a loop: XAUTOCLAIM one job idle for 15 s, or else XREADGROUP one with block=. Get "
        "times_delivered from xpending_range (empty means that it is done). Above 3, XADD and "
        "XACK in one MULTI. Otherwise handle(id, fields), and XACK only if that did not raise.",
    ),
)
def consume_safely(load: Load) -> Iterator[Case | str]:
    def make_scenario(
        script: Callable[..., Awaitable[None]], *arguments: Any, seconds: float = 0
    ) -> Scenario:
        async def run_pool_scenario(world: World) -> None:
            pool = WorkerPool(world, load, seconds)
            await pool.create_provider_and_group()
            await pool.monitor.run_scenario(script(pool, *arguments))

        return run_pool_scenario

    yield _COMPLETION_CLAUSE
    yield Case("two jobs", make_scenario(_process_jobs, 1, "A17", "B52"))
    yield Case(
        "equal jobs, added in one millisecond", make_scenario(_process_jobs, 1, "A17", "A17")
    )
    yield _IDLE_CLAUSE
    yield Case(
        "a job after two quiet minutes, and then another",
        make_scenario(_add_jobs_after_idle_periods),
        extra_seeds=20,
    )
    yield _ONCE_CLAUSE
    yield Case("a backlog of slow jobs", make_scenario(_process_backlog, seconds=5))
    yield Case(
        "a worker starts while another is at work",
        make_scenario(_start_worker_during_job, seconds=5),
    )
    yield _TAKEOVER_CLAUSE
    for delay in (0, 21, 43):
        yield Case(
            f"a worker dies for good after {delay} s",
            make_scenario(_kill_worker_permanently, delay, 0, seconds=5),
            extra_seeds=20 if delay == 21 else 0,
        )
    yield Case(
        "a worker dies for good, with a backlog",
        make_scenario(_kill_worker_permanently, 0, 16, seconds=5),
    )
    yield _DEAD_LETTER_CLAUSE
    yield Case(
        "a job that fails twice, then works", make_scenario(_process_failing_jobs, 1, FLAKY_ORDER)
    )
    yield Case("a job that always fails", make_scenario(_process_failing_jobs, 1, FAILING_ORDER))
    yield Case(
        "a job that kills its worker", make_scenario(_process_failing_jobs, 1, CRASH_LOOP_ORDER)
    )
    yield Case(
        "a job that fails twice, behind one that kills",
        make_scenario(_process_jobs, 1, CRASH_LOOP_ORDER, FLAKY_ORDER),
    )
    yield Case(
        "two equal jobs that always fail", make_scenario(_process_failing_jobs, 1, FAILING_ORDER, 2)
    )
    yield Case(
        "a job that fails slowly, and two workers",
        make_scenario(_process_failing_jobs, 2, FAILING_ORDER, seconds=5),
    )
    yield _CRASH_CLAUSE
    for order in (FAILING_ORDER, CRASH_LOOP_ORDER):
        single_job_scenario = make_scenario(_process_jobs, 1, order)
        yield Case(
            f"a {order} job and a crash", single_job_scenario, max_faults=1, faults=["crash"]
        )
    yield _FAULTS_CLAUSE
    yield Case(
        "a stall", make_scenario(_process_jobs, 2, "A17"), max_faults=1, faults=["stall"], stall=70
    )
    yield Case(
        "up to two crashes", make_scenario(_process_jobs, 1, "A17"), max_faults=2, faults=["crash"]
    )
