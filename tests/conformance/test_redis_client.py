"""Compare redis-py's default retries, timeout and pool size with the clients a world provides."""

import asyncio
from collections import Counter
from functools import partial

import pytest
from redis import VERSION
from redis import Redis as BlockingRedis
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.client import Pipeline
from redis.retry import Retry as BlockingRetry

import retrylab
from retrylab import live
from retrylab.core.clients.redis_options import make_resend_options

from .redis_rows import capture_reply


async def increment_key(redis):
    return await capture_reply(redis.incr("k"))


async def claim_key(redis):
    return await capture_reply(redis.set("k", "mine", nx=True))


async def claim_and_get_key(redis):
    return await capture_reply(redis.set("k", "mine", nx=True, get=True))


async def increment_in_script(redis):
    return await capture_reply(redis.eval("return redis.call('INCR', KEYS[1])", 1, "k"))


async def increment_in_transaction(redis):
    return await capture_reply(redis.pipeline().incr("k").execute())


async def increment_with_watch(redis):
    async with redis.pipeline() as pipeline:
        await pipeline.watch("k")
        pipeline.multi()
        return await capture_reply(pipeline.incr("k").execute())


# Rows in which the reply to the last round trip is lost. Each value has the command in the step
# name, then the expected `(reply, value of k)` for a client that resends and for a client that does
# not.
LOST_REPLY_ROWS = {
    increment_key: ("INCRBY", (2, "2"), ("ConnectionError", "1")),
    claim_key: ("SET", (None, "mine"), ("ConnectionError", "mine")),
    claim_and_get_key: ("SET", ("mine", "mine"), ("ConnectionError", "mine")),
    increment_in_script: ("EVAL", (2, "2"), ("ConnectionError", "1")),
    increment_in_transaction: ("MULTI", ([2], "2"), ("ConnectionError", "1")),
    increment_with_watch: ("MULTI", ("WatchError A", "1"), ("WatchError A", "1")),
}
if VERSION < (5, 0, 2):  # These versions never resend a pipeline.
    del LOST_REPLY_ROWS[increment_in_transaction]
CASES = [(row, resend) for row in LOST_REPLY_ROWS for resend in (True, False)]


def get_expected_result(row, resend):
    _, with_resend, without_resend = LOST_REPLY_ROWS[row]
    return with_resend if resend else without_resend


def get_last_round_trip(row):
    """Return the 1-based number of the last round trip of `row`. WATCH takes an extra one."""
    return 2 if row is increment_with_watch else 1


@pytest.mark.parametrize(("row", "resend"), CASES)
async def test_default_client_resends_after_lost_reply_and_from_url_client_does_not(
    row, resend, default_client_factory
):
    async with default_client_factory(drop_at=get_last_round_trip(row)) as (default_client, proxy):
        async with Redis.from_url(
            f"redis://127.0.0.1:{proxy.port}", decode_responses=True
        ) as url_client:
            reply = await row(default_client if resend else url_client)
        assert (reply, await default_client.get("k")) == get_expected_result(row, resend)


async def test_default_client_raises_after_exhausting_retries(default_client_factory, redis_url):
    async with default_client_factory(drop_at=1, stays_down=True) as (redis, proxy):
        reply = await increment_key(redis)
    async with Redis.from_url(redis_url, decode_responses=True) as direct_client:
        assert (reply, await direct_client.get("k")) == get_expected_result(
            increment_key, resend=False
        )
    assert proxy.connection_count == 11


@pytest.mark.parametrize("run_scenario", [retrylab.run, live.run], ids=["simulator", "live"])
def test_drop_store_reply_raises_unless_resend_is_enabled(run_scenario):
    async def main(process):
        results = []
        for row, resend in CASES:
            await process.redis.delete("k")
            redis = process.connect_redis(resend=True) if resend else process.redis
            results.append((await row(redis), await process.redis.get("k")))
        return results

    async def scenario(world):
        return await world.spawn("agent", main)

    plan = []
    send_counts = Counter()
    for row, resend in CASES:
        command = LOST_REPLY_ROWS[row][0]
        plan.append(f"drop-store-reply at agent redis {command} #{send_counts[command] + 1}")
        is_resent = resend and row is not increment_with_watch
        send_counts[command] += 2 if is_resent else 1
    expected = [get_expected_result(row, resend) for row, resend in CASES]
    assert run_scenario(scenario, ";".join(plan)).value == expected


class AsyncFacade:
    """Wraps a blocking Redis client or pipeline in the async interface that the rows use."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        def call_method(*args, **options):
            result = getattr(self.wrapped, name)(*args, **options)
            return AsyncFacade(result) if isinstance(result, Pipeline) else result

        async def call_method_async(*args, **options):
            return call_method(*args, **options)

        is_queued = isinstance(self.wrapped, Pipeline) and name not in ("watch", "execute")
        return call_method if is_queued or name == "pipeline" else call_method_async

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        self.wrapped.close()


def make_client(client_class, resend, port):
    options = {"decode_responses": True}
    if resend:
        if VERSION < (8,):  # These options are the defaults only since redis-py 8.
            options |= make_resend_options(Retry if client_class is Redis else BlockingRetry)
        client = client_class(host="127.0.0.1", port=port, **options)
    else:
        client = client_class.from_url(f"redis://127.0.0.1:{port}", **options)
    return client if client_class is Redis else AsyncFacade(client)


@pytest.mark.parametrize(("row", "resend"), CASES)
async def test_blocking_client_matches_async_client_after_lost_reply(
    row, resend, default_client_factory
):
    async with default_client_factory(drop_at=get_last_round_trip(row)) as (default_client, proxy):
        reply = await asyncio.to_thread(
            asyncio.run, row(make_client(BlockingRedis, resend, proxy.port))
        )
        assert (reply, await default_client.get("k")) == get_expected_result(row, resend)


@pytest.mark.parametrize("client_class", [Redis, BlockingRedis])
@pytest.mark.parametrize(("row", "resend"), CASES)
def test_redis_py_client_in_simulator_matches_real_socket_after_lost_reply(
    row, resend, client_class
):
    async def scenario(world):
        reply = await world.spawn(
            "agent", lambda process: row(make_client(client_class, resend, 6379))
        )
        return reply, await world.redis.get("k")

    run = retrylab.run(scenario, f"drop-store-reply at agent redis {LOST_REPLY_ROWS[row][0]}")
    assert run.value == get_expected_result(row, resend), run


@pytest.mark.parametrize("kind", ["drop-store-request", "restart-store"])
@pytest.mark.parametrize("resend", [True, False])
@pytest.mark.parametrize("row", [increment_key, increment_with_watch])
async def test_clients_in_simulator_match_real_socket_after_lost_request(
    row, resend, kind, default_client_factory
):
    drop_at = get_last_round_trip(row)
    async with (
        default_client_factory(drop_at, drops_request=True) as (observer, proxy),
        make_client(Redis, resend, proxy.port) as client,
    ):
        expected = await row(client), await observer.get("k")

    async def scenario(world, create_client):
        reply = await world.spawn("agent", lambda process: row(create_client(process)))
        return reply, await world.redis.get("k")

    for create_client in (
        lambda process: process.connect_redis(resend=resend),
        lambda process: make_client(Redis, resend, 6379),
        lambda process: make_client(BlockingRedis, resend, 6379),
    ):
        plan = f"{kind} at agent redis {LOST_REPLY_ROWS[row][0]}"
        run = retrylab.run(partial(scenario, create_client=create_client), plan)
        assert run.value == expected, run


def test_blocking_redis_resends_when_resend_is_enabled():
    async def scenario(world):
        def main(process):
            return asyncio.to_thread(process.blocking_redis(resend=True).incr, "k")

        return await world.spawn("agent", main)

    assert retrylab.run(scenario, "drop-store-reply at agent redis INCRBY").value == 2


async def count_pool_errors(redis):
    """Run 101 commands concurrently, and return how many fail to get a connection."""
    replies = await asyncio.gather(*(capture_reply(redis.blpop("none", 4)) for _ in range(101)))
    return replies.count("MaxConnectionsError") + replies.count("ConnectionError")


async def count_blocking_read_sends(redis):
    """Return how many times the client sends a read that blocks for 6 s."""
    await redis.delete("jobs")
    execution = redis.pipeline(transaction=False).incr("sent").blpop("jobs", 0).execute()
    read_task = asyncio.ensure_future(execution)
    for _ in range(60):
        await asyncio.sleep(0.1)
    await redis.rpush("jobs", "job")
    await read_task
    return int(await redis.get("sent"))


async def measure_limits(redis):
    """Return the pool error count, and whether a read that blocks for 6 s is resent."""
    return await count_pool_errors(redis), await count_blocking_read_sends(redis) > 1


@pytest.mark.skipif(VERSION < (8,), reason="These defaults require redis-py 8 or later.")
async def test_default_client_has_100_connections_and_resends_after_5_seconds(
    default_client_factory,
):
    async with default_client_factory() as (redis, _):
        assert await measure_limits(redis) == (1, True)


@pytest.mark.skipif(VERSION < (5, 0, 2), reason="redis-py before 5.0.2 never resends a pipeline.")
@pytest.mark.parametrize(
    ("run_scenario", "resend", "expected"),
    [
        (live.run, False, (1, True)),
        (retrylab.run, True, (0, True)),
        (retrylab.run, False, (0, False)),
    ],
    ids=["live", "simulator, resend", "simulator"],
)
def test_connect_redis_pool_size_and_timeout_depend_on_mode_and_resend(
    run_scenario, resend, expected
):
    async def scenario(world):
        return await world.spawn(
            "agent", lambda process: measure_limits(process.connect_redis(resend=resend))
        )

    assert run_scenario(scenario).value == expected
