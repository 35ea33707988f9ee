import asyncio
import itertools

import fakeredis
import pytest
import redis.asyncio


@pytest.fixture(params=["fakeredis", "redis-server"])
async def db(request, connect_client):
    return connect_client()


@pytest.fixture
def _server_url(request):
    is_real = request.node.callspec.params["db"] == "redis-server"
    return request.getfixturevalue("redis_url") if is_real else None


@pytest.fixture
async def connect_client(_server_url):
    """Provide a factory for additional clients of the Redis server that `db` uses."""
    server, clients = fakeredis.FakeServer(), []

    def connect_client(**options):
        options = {"decode_responses": True} | options
        if _server_url:
            clients.append(redis.asyncio.from_url(_server_url, **options))
        else:
            clients.append(fakeredis.FakeAsyncRedis(server=server, **options))
        return clients[-1]

    yield connect_client
    for client in clients:
        await client.connection_pool.disconnect()


class CrashingProcess:
    """A fake `Process` that blocks forever just before step number `crash_step`."""

    def __init__(self, client, effects, crash_step=None):
        self.name = f"worker-{crash_step}"
        self.redis = client
        self.effects = effects
        self.crash_step = crash_step
        self.crashed = asyncio.Event()
        self.step_count = 0
        self.read_count = 0
        execute_command = client.execute_command

        async def execute_as_step(*arguments, **options):
            await self.step()
            if arguments[0] == "XREADGROUP":
                self.read_count += 1
            return await execute_command(*arguments, **options)

        client.execute_command = execute_as_step

    async def step(self):
        self.step_count += 1
        if self.step_count == self.crash_step:
            self.crashed.set()
        if self.crashed.is_set():
            await asyncio.Future()

    async def effect(self, name, **data):
        await self.step()
        self.effects.append(data)


@pytest.fixture
def crash_at_each_step(db, connect_client):
    """Return a generator function that crashes `main(process)` at each step, restarts it and yields
    the effects.

    `prepare()` sets up an empty Redis. `main` runs until it returns or `is_finished()` is true.
    """

    async def run_until_done(main, process, is_finished):
        task = asyncio.create_task(main(process))
        async with asyncio.timeout(60):
            while not (
                task.done() or process.crashed.is_set() or (is_finished and await is_finished())
            ):
                await asyncio.sleep(0.002)
            if task.done():
                return task.result()
            # An acknowledged entry may still be in progress until the worker's next read.
            read_count = process.read_count
            while process.read_count == read_count and not process.crashed.is_set():
                await asyncio.sleep(0.002)
            # On Python 3.11 redis-py can swallow a cancellation that comes during a send. Redis
            # ends blocking reads every 0.1 s, so at that pace every one would come during a send.
            while not task.done():
                task.cancel()
                await asyncio.wait([task], timeout=0.007)

    async def crash_at_each_step(main, prepare, is_finished=None):
        for step in itertools.count(1):
            await db.flushall()
            await prepare()
            effects = []
            first = CrashingProcess(connect_client(), effects, step)
            await run_until_done(main, first, is_finished)
            if not first.crashed.is_set():
                return
            await run_until_done(main, CrashingProcess(connect_client(), effects), is_finished)
            yield effects

    return crash_at_each_step
