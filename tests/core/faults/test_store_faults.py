"""Faults that close Redis connections, and the restart of a process that they make fail."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from redis import VERSION
from redis.asyncio import Redis
from redis.exceptions import ConnectionError, NoScriptError
from starlette.applications import Starlette

import retrylab

with_each_client = pytest.mark.parametrize(
    "create_client",
    [
        lambda process: process.redis,
        lambda process: Redis(host="localhost", decode_responses=True, retry=None),
    ],
    ids=["provided", "own"],
)


@with_each_client
def test_dropped_request_does_not_execute(create_client):
    async def main(process):
        redis = create_client(process)
        await redis.incr("count")
        with pytest.raises(ConnectionError):
            await redis.incr("count")
        return await redis.get("count")

    run = retrylab.run(
        lambda world: world.spawn("job", main), "drop-store-request at job redis INCRBY #2"
    )
    assert run.value == "1"
    assert "-x|" in repr(run)


@with_each_client
def test_restart_deletes_keys_and_scripts(create_client):
    async def main(process):
        redis = create_client(process)
        await redis.set("key", 1)
        digest = await redis.script_load("return 1")
        with pytest.raises(ConnectionError):
            await redis.set("other", 1)
        with pytest.raises(NoScriptError):
            await redis.evalsha(digest, 0)
        return await redis.keys()

    run = retrylab.run(lambda world: world.spawn("job", main), "restart-store at job redis SET #2")
    assert run.value == []
    assert [write.value for write in run.writes] == ["1", None]


@pytest.mark.skipif(VERSION < (5, 0, 1), reason="redis-py 5.0.0 reuses a closed idle connection.")
@with_each_client
def test_restart_closes_connections_of_other_processes(create_client):
    async def wait_for_item(process):
        with pytest.raises(ConnectionError):
            await create_client(process).blpop("queue", 4)

    async def wait_for_message(process):
        subscription = create_client(process).pubsub()
        await subscription.subscribe("channel")
        with pytest.raises(ConnectionError):
            async for _ in subscription.listen():
                pass

    async def reuse_idle_connection(process):
        redis = create_client(process)
        await redis.set("key", 1)
        await asyncio.sleep(2)
        return await redis.get("key")

    async def read_key(process):
        await process.redis.get("key")

    async def scenario(world):
        functions = (wait_for_item, wait_for_message, reuse_idle_connection)
        jobs = [world.spawn(function.__name__, function) for function in functions]
        scenario_read = asyncio.create_task(world.redis.blpop("results", 2))
        await asyncio.sleep(1)
        await world.spawn("job", read_key)
        return await asyncio.gather(*jobs, scenario_read)

    run = retrylab.run(scenario, "restart-store at job redis GET")
    assert run.value == [None] * 4, run
    assert [event.lane for event in run.trace if event.kind == "restart"] == ["job"]


@pytest.mark.parametrize(
    ("kind", "expected_count"),
    [("drop-store-request", 1), ("drop-store-reply", 2), ("restart-store", 1)],
)
def test_job_that_dies_of_store_error_is_restarted(kind, expected_count):
    async def main(process):
        try:
            return await process.redis.incr("count")
        except ConnectionError as error:
            raise RuntimeError("The store is unavailable.") from error

    run = retrylab.run(lambda world: world.spawn("job", main), f"{kind} at job redis INCRBY")
    assert run.value == expected_count


def test_unrelated_error_after_store_fault_fails_job():
    async def main(process):
        results = await asyncio.gather(process.redis.incr("count"), return_exceptions=True)
        return results[0] + 1

    run = retrylab.run(
        lambda world: world.spawn("job", main), "drop-store-request at job redis INCRBY"
    )
    assert run.error == "TypeError"


def test_connection_error_without_fault_fails_job():
    async def main(process):
        raise ConnectionError("Not injected.")

    assert retrylab.run(lambda world: world.spawn("job", main)).error == "ConnectionError"


@pytest.mark.parametrize("step", ["SET", "GET"])
def test_service_is_restarted_after_store_error_during_startup(step):
    async def make_app(process):
        @asynccontextmanager
        async def run_lifespan(app):
            await process.redis.get("ready")
            yield

        await process.redis.set("ready", 1)
        return Starlette(lifespan=run_lifespan)

    async def scenario(world):
        world.serve("shop", make_app)
        await asyncio.sleep(1)
        return (await world.client("shop").get("/")).status_code

    assert retrylab.run(scenario, f"drop-store-request at shop redis {step}").value == 404


def test_exception_that_is_unwrapped_from_its_group_fails_the_job():
    async def main(process):
        try:
            raise ExceptionGroup("tasks", [ValueError("invalid order")])
        except ExceptionGroup as group:
            raise group.exceptions[0]  # noqa: B904

    run = retrylab.run(lambda world: world.spawn("job", main))
    assert (run.cause, run.error) == ("exception", "ValueError")
