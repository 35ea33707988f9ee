"""Tests of redis-py's locks, transactions, scripts and blocking reads in virtual time."""

import asyncio

import pytest
from redis.exceptions import LockNotOwnedError, WatchError

import retrylab


def run_job(main):
    """Run `main` as a job without faults, assert that the scenario held and return the run."""

    async def scenario(world):
        return await world.spawn("worker", main)

    run = retrylab.run(scenario)
    assert run.ok, run
    return run


def test_redis_lock_expires_in_virtual_time():
    async def main(process):
        with pytest.raises(LockNotOwnedError):
            async with process.redis.lock("job", timeout=5) as lock:
                assert not await process.redis.lock("job").acquire(blocking_timeout=1)
                await lock.extend(5)
                await asyncio.sleep(8)
                assert await lock.owned()
                await asyncio.sleep(2)

    run_job(main)


def test_transaction_raises_watch_error_after_concurrent_write():
    async def main(process):
        async with process.redis.pipeline() as pipeline:
            await pipeline.watch("n")
            await process.redis.set("n", 1)
            pipeline.multi()
            with pytest.raises(WatchError):
                await pipeline.incr("n").execute()

    run_job(main)


def test_registered_script_runs_on_binary_client_and_in_pipeline():
    async def main(process):
        async with process.connect_redis(decode_responses=False) as redis:
            await redis.set(b"\xff", b"\x80\r\n")
            script = redis.register_script("return redis.call('GET', KEYS[1])")
            pipeline = redis.pipeline(transaction=False)
            await script([b"\xff"], client=pipeline)
            return [*await pipeline.execute(), await script([b"\xff"])]

    assert run_job(main).value == [b"\x80\r\n"] * 2


@pytest.mark.parametrize("read_method", ["listen", "get_message", "blpop", "xread"])
def test_blocking_read_returns_when_another_process_writes(read_method):
    async def read_message(process):
        redis = process.redis
        if read_method == "blpop":
            return (await redis.blpop(["news"], timeout=0))[1]
        if read_method == "xread":
            streams = await redis.xread({"news": "$"}, block=0)
            _stream_name, entries = streams[0]
            _entry_id, fields = entries[0]
            return fields["text"]
        async with redis.pubsub(ignore_subscribe_messages=True) as pubsub:
            await pubsub.subscribe("news")
            if read_method == "listen":
                return (await anext(pubsub.listen()))["data"]
            message = None
            while not message:
                message = await pubsub.get_message(timeout=1)
            return message["data"]

    async def scenario(world):
        job = world.spawn("reader", read_message)
        await asyncio.sleep(600)
        if read_method == "blpop":
            await world.redis.rpush("news", "paid")
        elif read_method == "xread":
            await world.redis.xadd("news", {"text": "paid"})
        else:
            await world.redis.publish("news", "paid")
        return await job, round(world.now)

    run = retrylab.run(scenario)
    assert run.value == ("paid", 600), run


def test_blpop_returns_none_after_timeout():
    async def main(process):
        start_time = asyncio.get_running_loop().time()
        assert await process.redis.blpop(["empty"], timeout=30) is None
        return round(asyncio.get_running_loop().time() - start_time)

    assert run_job(main).value == 30


def test_blpop_of_killed_process_consumes_no_item():
    async def read_message(process):
        await process.redis.blpop(["jobs"])

    async def scenario(world):
        job = world.spawn("reader", read_message)
        await asyncio.sleep(1)
        job.kill(restart=False)
        await world.redis.rpush("jobs", "pay")
        await asyncio.sleep(1)
        return await world.redis.llen("jobs")

    assert retrylab.run(scenario).value == 1


def test_pubsub_polling_without_timeout_advances_virtual_time():
    async def main(process):
        pubsub = process.redis.pubsub(ignore_subscribe_messages=True)
        await pubsub.subscribe("news")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(3):
                while not await pubsub.get_message():
                    await asyncio.sleep(0.01)

    run_job(main)
