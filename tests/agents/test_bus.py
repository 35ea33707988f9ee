"""Tests for `Bus`. Tests that use the `db` fixture run on fakeredis and on redis-server."""

import asyncio
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
from redis import ResponseError

import retrylab
from retrylab.agents.bus import Bus, DelegationFailed, Entry

STREAM = "bus:topic:jobs"
JOBS = ["a", "b"]


@asynccontextmanager
async def run_consumer(bus, handle_entry, group="g", worker="w", lease=0.05, **options):
    consume = bus.consume("jobs", handle_entry, group=group, worker=worker, lease=lease, **options)
    task = asyncio.create_task(consume)
    try:
        async with asyncio.timeout(60):
            yield
        assert not task.done()
    finally:
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=0.007)


async def is_stream_drained(redis):
    """Return whether all groups in `redis` have read the last entry and "g" has none pending."""
    last_id = (await redis.xrevrange(STREAM, count=1))[0][0]
    groups = await redis.xinfo_groups(STREAM)
    if not groups or any(group["last-delivered-id"] != last_id for group in groups):
        return False
    return not (await redis.xpending(STREAM, "g"))["pending"]


async def wait_for_drained_stream(redis):
    while not await is_stream_drained(redis):
        await asyncio.sleep(0.005)


async def double_body(entry):
    return entry.body * 2


async def raise_order_error(entry):
    raise ValueError("No such order")


async def test_publish_deduplicates_by_key_not_by_body(db):
    bus = Bus(db)
    first = await bus.publish("jobs", {"x": 1, "y": "€"}, key="a")
    assert await bus.publish("jobs", {"y": "€", "x": 1}, key="a") == first
    second = await bus.publish("jobs", {"x": 1, "y": "€"}, key="b")
    assert [entry.key for entry in await bus.read("jobs")] == ["a", "b"]
    assert await bus.read("jobs", after=first) == [Entry(second, "b", {"x": 1, "y": "€"})]
    assert 0 < await db.ttl("bus:sent:jobs:a") <= 86_400
    with pytest.raises(ValueError, match="different entry"):
        await bus.publish("jobs", {"x": 2}, key="a")


@pytest.mark.parametrize("options", [{}, {"protocol": 2}, {"protocol": 3}])
async def test_delegate_runs_task_once_per_key(db, connect_client, options):
    bus = Bus(connect_client(**options))
    with pytest.raises(TimeoutError):
        await bus.delegate("jobs", 21, key="a", timeout=0.05)
    async with run_consumer(bus, double_body):
        assert await bus.delegate("jobs", 21, key="a") == 42
    assert await bus.delegate("jobs", 21, key="a") == 42
    assert len(await bus.read("jobs")) == 1
    assert await db.ttl("bus:reply:jobs:a") > 0


async def test_failing_entry_is_dead_lettered_and_can_be_redriven(db):
    bus, received = Bus(db), []

    async def handle_entry(entry):
        received.append(entry.key)
        return await (raise_order_error if entry.key == "bad" else double_body)(entry)

    async with run_consumer(bus, handle_entry, max_deliveries=3):
        with pytest.raises(DelegationFailed, match="No such order"):
            await bus.delegate("jobs", 1, key="bad")
        assert await bus.delegate("jobs", 2, key="good") == 4
    assert received == ["bad", "bad", "bad", "good"]
    (letter,) = await bus.dead_letters("jobs")
    assert (letter.group, letter.reason) == ("g", "ValueError: No such order")
    assert [await bus.redrive("jobs", letter) for _ in range(2)] == [True, False]
    async with run_consumer(bus, double_body):
        assert await bus.delegate("jobs", 1, key="bad") == 2
    assert await bus.dead_letters("jobs") == []


async def test_consume_starts_new_group_from_first_entry(db):
    bus, received = Bus(db), asyncio.Queue()
    for key in JOBS:
        await bus.publish("jobs", None, key=key)
    for group in ("g", "audit"):
        async with run_consumer(bus, received.put, group, lease=30):
            assert [(await received.get()).key for _ in JOBS] == JOBS


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"v": "2", "key": "a"}, "format 2"), ({"v": "1", "key": "a", "body": "{"}, "JSON body")],
)
async def test_consume_dead_letters_unreadable_entry(db, fields, reason):
    await db.xadd(STREAM, fields)
    async with run_consumer(Bus(db), raise_order_error):
        await wait_for_drained_stream(db)
    (letter,) = await Bus(db).dead_letters("jobs")
    assert reason in letter.reason and letter.fields == fields


async def test_lease_renewal_does_not_increment_delivery_count(db):
    async def handle_entry(entry):
        start_time = asyncio.get_running_loop().time()
        while True:
            await asyncio.sleep(0.02)
            elapsed_ms = 1000 * (asyncio.get_running_loop().time() - start_time)
            (pending_entry,) = await db.xpending_range(STREAM, "g", "-", "+", 1)
            if pending_entry["time_since_delivered"] < elapsed_ms - 50:
                return pending_entry["times_delivered"]

    async with run_consumer(Bus(db), handle_entry):
        assert await Bus(db).delegate("jobs", 1, key="a") == 1


async def test_bus_rejects_invalid_arguments(db, connect_client):
    with pytest.raises(ValueError, match="decode_responses"):
        Bus(connect_client(decode_responses=False))
    with pytest.raises(ValueError, match="ttl"):
        Bus(db, ttl=0)
    with pytest.raises(ValueError, match="colon"):
        await Bus(db).publish("a:b", 1, key="a")
    with pytest.raises(ValueError, match="key"):
        await Bus(db).publish("jobs", 1, key="")
    with pytest.raises(ValueError, match="lease"):
        await Bus(db).consume("jobs", double_body, group="g", worker="w", lease=0)


# These workers are tested in the simulator, on fakeredis and on redis-server.


async def consume_with_bus(process, lease, keyed=True):
    async def handle_entry(entry):
        await process.effect("call", job=entry.key, keyed=keyed)

    bus = Bus(process.redis)
    await bus.consume("jobs", handle_entry, group="g", worker=process.name, lease=lease)


async def consume_with_early_ack(process, lease):
    redis = process.redis
    with suppress(ResponseError):
        await redis.xgroup_create(STREAM, "g", id="0")
    while True:
        block = round(lease * 1000)
        for _, entries in await redis.xreadgroup("g", "w", {STREAM: ">"}, 1, block, noack=True):
            await process.effect("call", job=entries[0][1]["key"], keyed=True)


def classify_calls(calls):
    """Classify `calls` as "lost", "repeated" or "once", with keyed calls deduplicated."""
    keyed_jobs = {call["job"] for call in calls if call["keyed"]}
    unkeyed_jobs = [call["job"] for call in calls if not call["keyed"]]
    completed_jobs = [*keyed_jobs, *unkeyed_jobs]
    if set(completed_jobs) != set(JOBS):
        return "lost"
    return "repeated" if len(completed_jobs) > len(JOBS) else "once"


async def publish_jobs(redis):
    for key in JOBS:
        await Bus(redis).publish("jobs", {"cents": 500}, key=key)


WORKERS = [
    (consume_with_bus, None),
    (partial(consume_with_bus, keyed=False), "repeated"),
    (consume_with_early_ack, "lost"),
]


@pytest.mark.parametrize(("worker", "expected_failure"), WORKERS)
def test_explore_passes_keyed_consumer_and_fails_naive_consumers(worker, expected_failure):
    async def run_consumer_scenario(world):
        await publish_jobs(world.redis)
        world.spawn("worker", partial(worker, lease=1))
        await asyncio.sleep(3.5)
        await world.settle()
        assert classify_calls(world.effects()) == "once", classify_calls(world.effects())
        assert await is_stream_drained(world.redis) and not await Bus(world.redis).dead_letters(
            "jobs"
        )

    result = retrylab.explore(run_consumer_scenario, max_faults=2, faults=["crash"])
    if expected_failure:
        assert expected_failure in result.message and len(result.counterexample.plan) == 1
    else:
        assert result.ok and result.schedules > 100, result.message


@pytest.mark.parametrize(("worker", "expected_failure"), WORKERS)
async def test_crash_at_any_step_affects_only_naive_consumers(
    db, crash_at_each_step, worker, expected_failure
):
    outcomes = []
    step_count = 5 if worker is consume_with_early_ack else 9
    main, prepare = partial(worker, lease=0.05), partial(publish_jobs, db)
    async for calls in crash_at_each_step(main, prepare, partial(is_stream_drained, db)):
        outcomes.append(classify_calls(calls))
        if len(outcomes) == step_count:
            break
    assert len(outcomes) == step_count and set(outcomes) == {"once", expected_failure or "once"}


def test_delegate_tolerates_any_caller_or_worker_fault():
    async def run_delegation_scenario(world):
        fault_kinds = ["crash", "stall", "drop-store-reply"]

        async def run_worker(process):
            async def handle_entry(entry):
                await process.step("think")
                return process.name

            await Bus(process.redis).consume(
                "jobs", handle_entry, group="g", worker=process.name, lease=3
            )

        for name in ("one", "two"):
            world.spawn(name, run_worker, faults=fault_kinds)
        answer = await world.spawn(
            "caller", lambda process: Bus(process.redis).delegate("jobs", 1, key="a")
        )
        await world.settle()
        assert await Bus(world.redis).delegate("jobs", 1, key="a") == answer
        assert await world.redis.xlen(STREAM) == await world.redis.xlen("bus:reply:jobs:a") == 1

    result = retrylab.explore(run_delegation_scenario, max_faults=1)
    assert result.ok, result.message


def test_slow_entry_is_reclaimed_only_after_its_worker_is_killed():
    async def run_slow_entry_scenario(world):
        async def run_worker(process):
            async def handle_entry(entry):
                await process.effect("begin")
                await asyncio.sleep(20)

            await Bus(process.redis).consume(
                "jobs", handle_entry, group="g", worker=process.name, lease=3
            )

        await Bus(world.redis).publish("jobs", 1, key="a")
        jobs = {name: world.spawn(name, run_worker) for name in ("one", "two")}
        await asyncio.sleep(15)
        (first_effect,) = world.effects()
        jobs[first_effect.lane].kill(restart=False)
        await asyncio.sleep(30)
        assert {effect.lane for effect in world.effects()} == set(jobs)
        assert await is_stream_drained(world.redis)

    assert retrylab.run(run_slow_entry_scenario).message == ""


def test_entry_that_crashes_every_delivery_is_dead_lettered():
    async def run_crashing_entry_scenario(world):
        await publish_jobs(world.redis)
        world.spawn("worker", partial(consume_with_bus, lease=1))
        await asyncio.sleep(20)
        return await Bus(world.redis).dead_letters("jobs")

    plan = "; ".join(f"crash at worker effect call #{n}" for n in (1, 3, 4, 5, 6))
    run = retrylab.run(run_crashing_entry_scenario, plan)
    assert [letter.reason for letter in run.value] == ["No worker finished it in 5 deliveries."]
    assert [effect["job"] for effect in run.effects()] == ["b"]


def test_failed_entry_is_redelivered_if_renewal_swallows_cancellation():
    async def run_redelivery_scenario(world):
        async def run_worker(process):
            execute = process.redis.execute_command

            async def swallow_cancellation(*arguments, **options):
                if "-- renew" in str(arguments[1]):
                    with suppress(asyncio.CancelledError):
                        await asyncio.sleep(0.5)
                return await execute(*arguments, **options)

            async def handle_entry(entry):
                if await process.effect("begin") == 1:
                    await asyncio.sleep(1.2)
                    raise RuntimeError

            process.redis.execute_command = swallow_cancellation
            await Bus(process.redis).consume("jobs", handle_entry, group="g", worker="w", lease=3)

        await Bus(world.redis).publish("jobs", 1, key="a")
        world.spawn("worker", run_worker)
        await asyncio.sleep(20)

    assert len(retrylab.run(run_redelivery_scenario).effects("begin")) == 2
