import asyncio
import sqlite3
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

import retrylab
from retrylab.search.fault_space import compute_auto_lengths


async def acquire_with_expiry(process, db):
    return await process.redis.set("lease", 1, nx=True, ex=15)


async def acquire_with_script(process, db):
    script = "return redis.call('SET', KEYS[1], 1, 'NX', 'PX', 5000 * 3)"
    return await process.redis.eval(script, 1, "lease")


async def acquire_with_timestamp(process, db):
    if float(await process.redis.get("lease") or 0) < time.time():
        return await process.redis.set("lease", time.time() + 15)


async def acquire_with_sql_row(process, db):
    now = datetime.now(UTC)
    with closing(sqlite3.connect(db.path, isolation_level=None)) as connection:
        times = (now + timedelta(seconds=15)).isoformat(), now.isoformat()
        return connection.execute("UPDATE lease SET until = ? WHERE until < ?", times).rowcount


def make_lease_scenario(acquire, poll_seconds=2.0, done_ttl=None):
    async def run_worker(process, db):
        while not await process.redis.get("done"):
            if await acquire(process, db) and not await process.redis.get("done"):
                await process.effect("work")
                await process.redis.set("done", 1, ex=done_ttl)
            else:
                await asyncio.sleep(poll_seconds)

    async def scenario(world):
        db = None
        if acquire is acquire_with_sql_row:
            db = world.database("CREATE TABLE lease (until); INSERT INTO lease VALUES ('')")
        first = world.spawn("a", partial(run_worker, db=db))
        await asyncio.sleep(0.5)
        await world.spawn("b", partial(run_worker, db=db), faults=[])
        await first
        assert len(world.effects()) == 1

    return scenario


@pytest.mark.parametrize(
    "acquire",
    [acquire_with_expiry, acquire_with_script, acquire_with_timestamp, acquire_with_sql_row],
)
def test_auto_stall_expires_lease_longer_than_default_stall(acquire):
    counterexample = retrylab.explore(
        make_lease_scenario(acquire), 1, faults="stall", stall="auto"
    ).counterexample
    (fault,) = counterexample.plan
    if acquire is not acquire_with_timestamp:  # That function has a check-then-act race.
        assert retrylab.explore(make_lease_scenario(acquire), 1, faults="stall").ok
    assert 15 in {round(seconds) for seconds in counterexample.sites[0].deadlines}
    assert fault.seconds <= 30
    assert not retrylab.run(make_lease_scenario(acquire), str(counterexample.plan)).ok


def test_auto_stall_reports_shortest_failing_duration():
    scenario = make_lease_scenario(acquire_with_expiry, poll_seconds=0.25, done_ttl=86400)
    result = retrylab.explore(scenario, 1, faults="stall", stall="auto")
    assert str(result.counterexample.plan) == "stall for 16s at a effect work #1"


def test_auto_stall_derives_durations_from_timeout_and_lists_them_in_verdict():
    async def main(process):
        with suppress(TimeoutError):
            async with asyncio.timeout(45):
                await process.effect("work")
        await asyncio.sleep(3)

    async def scenario(world):
        await world.spawn("w", main)

    result = retrylab.explore(scenario, 1, faults="stall", stall="auto")
    assert "a stall lasts 10 s, 46 s or 90 s" in result.message


def test_auto_stall_has_no_verdict_when_max_steps_is_reached_during_stall():
    async def main(process):
        await process.redis.set("done", 1, ex=86400)

    async def scenario(world):
        world.spawn("w", main)
        while not await world.redis.get("done"):
            await asyncio.sleep(1)

    result = retrylab.explore(scenario, 1, faults="stall", stall="auto", max_steps=100)
    assert result.status == "no verdict"
    assert "a stall of 24 h or more" in result.message
    parallel_result = retrylab.explore(
        scenario, 1, faults="stall", stall="auto", max_steps=100, jobs=2
    )
    assert (parallel_result.schedules, parallel_result.message) == (
        result.schedules,
        result.message,
    )


def test_compute_auto_lengths_merges_adjacent_deadlines_and_exceeds_every_deadline():
    deadlines = [60 + n / 10 for n in range(600)]
    lengths = compute_auto_lengths(deadlines, 10)
    assert len(lengths) < 20
    assert all(
        any(deadline < length < 1.15 * deadline for length in lengths) for deadline in deadlines
    )


@pytest.mark.parametrize("length", ["10", "Auto", -1, float("nan"), float("inf")])
def test_explore_rejects_invalid_fault_duration(length):
    with pytest.raises(ValueError, match='stall must be "auto" or a finite'):
        retrylab.explore(make_lease_scenario(acquire_with_expiry), stall=length)
