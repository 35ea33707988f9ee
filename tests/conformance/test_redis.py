"""Each row of `redis_rows` gives the same result on redis-server, in the simulator and in live
mode.

The remaining differences must match the list in docs/conformance.md.
"""

import asyncio
import re
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis
from fakeredis._commands import SUPPORTED_COMMANDS
from redis.asyncio import Redis

import retrylab
from retrylab import live

from .redis_rows import (
    DIFFERENCES,
    ROWS,
    UNSUPPORTED_ROWS,
    make_command_row,
    make_lua_row,
    run_rows,
    wait_until_blocked,
)

DOCS_PATH = Path(__file__).parents[2] / "docs" / "conformance.md"


def run_on_redis(url, row):
    async def main():
        async with Redis(
            host="127.0.0.1", port=urlsplit(url).port, decode_responses=True
        ) as client:
            return await row(client)

    return asyncio.run(main())


def run_in_simulator(row):
    async def scenario(world):
        return await world.spawn("agent", lambda process: row(process.redis))

    return retrylab.run(scenario)


@pytest.fixture(scope="module")
def live_results(require_dependency):
    require_dependency(program="redis-server")

    async def scenario(world):
        return await world.spawn("agent", lambda process: run_rows(process.redis, ROWS))

    run = live.run(scenario)
    assert run.ok, run.message
    return run.value


@pytest.mark.parametrize("name", ROWS)
def test_simulator_and_live_mode_match_redis(name, redis_url, live_results):
    expected = run_on_redis(redis_url, ROWS[name])
    simulated = run_in_simulator(ROWS[name])
    assert simulated.ok, simulated.message
    assert simulated.value == expected
    assert live_results[name] == expected


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py_client_in_simulator_matches_redis(name, protocol, redis_url):
    async def main(_=None):
        async with Redis.from_url(redis_url, decode_responses=True, protocol=protocol) as client:
            return await ROWS[name](client)

    expected = asyncio.run(main())
    simulated = retrylab.run(lambda world: world.spawn("agent", main))
    assert simulated.ok, simulated.message
    assert simulated.value == expected


@pytest.fixture(scope="module")
def fake_server_results():
    async def scenario(world):
        return await world.spawn("agent", lambda process: run_rows(process.redis, ROWS))

    run = live.run(scenario, fake_redis=True)
    assert run.ok, run.message
    return run.value


@pytest.mark.parametrize("name", ROWS)
def test_fake_server_in_live_mode_matches_redis(name, redis_url, fake_server_results):
    assert fake_server_results[name] == run_on_redis(redis_url, ROWS[name])


def test_fake_server_gives_no_verdict_for_unsupported_command():
    run = live.run(lambda world: UNSUPPORTED_ROWS["WAIT"](world.redis), fake_redis=True)
    assert run.status == "no verdict" and "WAIT" in run.message


@pytest.mark.parametrize("has_own_client", [False, True])
def test_crash_removes_subscriptions_of_process(has_own_client):
    async def subscribe_to_news(process):
        client = Redis() if has_own_client else process.redis
        subscription = client.pubsub()
        await subscription.subscribe("news")
        await subscription.psubscribe("n*")
        await asyncio.sleep(60)

    async def scenario(world):
        job = world.spawn("reader", subscribe_to_news)
        await asyncio.sleep(1)
        count_before = await world.redis.publish("news", "hello")
        job.kill(restart=False)
        await asyncio.sleep(1)
        return count_before, await world.redis.publish("news", "hello")

    assert retrylab.run(scenario).value == (2, 0)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_simulator_differs_from_redis_as_documented(name, redis_url):
    row, expected_on_redis, expected_in_simulator = DIFFERENCES[name]
    assert run_in_simulator(row).value == expected_in_simulator
    version = run_on_redis(redis_url, lambda client: client.info())["redis_version"]
    if not version.startswith("7.0."):
        pytest.skip(f"DIFFERENCES applies to Redis 7.0, but the server version is {version}.")
    assert run_on_redis(redis_url, row) == expected_on_redis


def test_docs_list_exactly_the_known_differences():
    section = DOCS_PATH.read_text(encoding="utf-8").partition("### Differences that remain")[2]
    table = section.partition("\n#")[0]
    assert re.findall(r"^\| (.+?) \|", table, re.MULTILINE)[1:] == list(DIFFERENCES)


@pytest.mark.parametrize("name", UNSUPPORTED_ROWS)
def test_unsupported_feature_gives_no_verdict_even_if_error_is_caught(name, redis_url):
    assert "Error" not in str(run_on_redis(redis_url, UNSUPPORTED_ROWS[name]))
    run = run_in_simulator(UNSUPPORTED_ROWS[name])
    assert run.status == "no verdict"
    assert name in run.message and "live" in run.message


@pytest.mark.parametrize(
    "row", [make_command_row("FT.SEARCH index word"), make_lua_row("return redis.call()")]
)
def test_module_command_or_fakeredis_internal_error_gives_no_verdict(row):
    assert run_in_simulator(row).status == "no verdict"


def test_simulator_gives_no_verdict_for_every_unsupported_redis_command(redis_url):
    """Send the commands only to the simulator, because some would shut down a real server."""
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        if not client.info()["redis_version"].startswith("7.0."):
            pytest.skip("The simulator's list of command names requires a Redis 7.0 server.")
        names = {name.replace("|", " ") for name in client.command_list()}
    container_commands = {name.partition(" ")[0] for name in names if " " in name}
    unsupported = names - container_commands - SUPPORTED_COMMANDS.keys() - {"info"}
    assert len(unsupported) > 50

    async def scenario(world, name):
        await world.redis.execute_command(*name.split())

    statuses = {name: retrylab.run(partial(scenario, name=name)).status for name in unsupported}
    assert statuses == dict.fromkeys(unsupported, "no verdict")


@pytest.mark.parametrize(("fault", "expected_jobs"), [("crash", ["job"]), ("stall", [])])
def test_blocked_read_is_cancelled_by_crash_but_served_during_stall(
    fault, expected_jobs, redis_url
):
    """A crash closes the connection to Redis. A stall leaves it open and only delays the read."""

    async def run_reference(client):
        _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(redis_url).port)
        writer.write(b"BLPOP jobs 0\r\n")
        await wait_until_blocked(client)
        if fault == "crash":
            writer.close()
            await wait_until_blocked(client, 0)
        await client.rpush("jobs", "job")
        writer.close()
        return await client.lrange("jobs", 0, -1)

    async def scenario(world):
        async def main(process):
            if worker.starts == 1:
                await asyncio.gather(process.redis.blpop("jobs"), run_step(process))

        async def run_step(process):
            await asyncio.sleep(1)
            await process.step("work")

        worker = world.spawn("worker", main)
        await asyncio.sleep(2)
        await world.redis.rpush("jobs", "job")
        return await world.redis.lrange("jobs", 0, -1)

    assert run_on_redis(redis_url, run_reference) == expected_jobs
    assert retrylab.run(scenario, f"{fault} at worker step work").value == expected_jobs


def test_publish_delivers_to_subscribers_in_deterministic_order():
    """Redis guarantees no delivery order, but a simulated run must be deterministic."""

    async def scenario(world):
        delivery_order = []

        async def receive_message(number, process):
            async with process.redis.pubsub() as channel:
                await channel.subscribe("news")
                async for message in channel.listen():
                    if message["type"] == "message":
                        return delivery_order.append(number)

        jobs = [world.spawn(f"reader{n}", partial(receive_message, n)) for n in range(6)]
        await asyncio.sleep(1)
        await world.redis.publish("news", "hello")
        await asyncio.gather(*jobs)
        return tuple(delivery_order)

    (order,) = {retrylab.run(scenario).value for _ in range(8)}
    assert sorted(order) == list(range(6))
