"""Tests for Redis outages and server crashes, in virtual time with default settings."""

import asyncio
from contextlib import suppress

import pytest
import redis.exceptions
from starlette.responses import Response

import retrylab
from retrylab.idempotency import Claim, IdempotencyMiddleware, KeyStore
from retrylab.retry import retry

HEADERS = {"Idempotency-Key": "k"}


class UnreliableRedis:
    """A client whose commands raise `error` from `start` to `end`, or hang if `error` is None."""

    def __init__(self, client, world, start, end, error=redis.exceptions.ConnectionError):
        self.client = client
        self.world = world
        self.start = start
        self.end = end
        self.error = error

    async def eval(self, *arguments):
        if self.start <= self.world.now < self.end:
            if self.error is None:
                await asyncio.sleep(1000)
            raise self.error
        return await self.client.eval(*arguments)


def run_scenario(scenario, plan="", **options):
    run = retrylab.run(scenario, plan, **options)
    assert run.ok, run
    return run


@pytest.mark.parametrize(
    "error", [redis.exceptions.ConnectionError, redis.exceptions.ReadOnlyError, None]
)
@pytest.mark.parametrize(
    ("handler_seconds", "outage_start", "outage_seconds"),
    [(1, 0.5, 3), (1, 0.5, 29), (9.5, 9, 29), (60, 9, 29)],
)
def test_outage_shorter_than_lease_does_not_repeat_effect(
    error, handler_seconds, outage_start, outage_seconds
):
    async def run_outage_scenario(world):
        def make_app(process):
            async def handle_request(scope, receive, send):
                if scope["type"] == "http":
                    await process.effect("charge")
                    await asyncio.sleep(handler_seconds)
                    await Response("paid", 201)(scope, receive, send)

            outage_end = outage_start + outage_seconds
            client = UnreliableRedis(process.redis, world, outage_start, outage_end, error)
            return IdempotencyMiddleware(
                handle_request, KeyStore(client), tenant=lambda scope: "ada"
            )

        world.serve("shop", make_app, instances=2)
        client = world.client("shop", timeout=None)
        requests = []
        while world.now < 70:
            requests.append(asyncio.create_task(client.post("/charges", headers=HEADERS)))
            await asyncio.sleep(0.5)
        responses = await asyncio.gather(*requests)
        return responses[0].text, responses[-1].text

    run = run_scenario(run_outage_scenario, max_steps=10_000)
    assert (run.value, len(run.effects("charge"))) == (("paid", "paid"), 1)


def test_release_is_retried_after_outage():
    async def run_release_scenario(world):
        store = KeyStore(UnreliableRedis(world.redis, world, 1, 5))
        claim = await store.claim("ada", "k", "f")
        await asyncio.sleep(2)
        with pytest.raises(redis.exceptions.ConnectionError):
            await store.release(claim)
        await asyncio.sleep(5)
        return await store.claim("ada", "k", "other")

    assert isinstance(run_scenario(run_release_scenario).value, Claim)


def test_background_retries_stop_after_two_leases(caplog):
    async def run_background_retry_scenario(world):
        store = KeyStore(UnreliableRedis(world.redis, world, 1, 70))
        claim = await store.claim("ada", "k", "f")
        await asyncio.sleep(2)
        with suppress(redis.exceptions.ConnectionError):
            await store.complete(claim, b"done")
        await asyncio.sleep(100)
        return await world.redis.hexists(claim.record, "result")

    assert not run_scenario(run_background_retry_scenario).value
    assert "Stopped retrying" in caplog.text


@pytest.mark.parametrize("seed", range(30))
def test_default_retry_continues_past_default_lease_after_crash(seed):
    def make_app(process):
        async def handle_request(scope, receive, send):
            if scope["type"] == "http":
                await process.effect("charge")
                await Response(status_code=201)(scope, receive, send)

        return IdempotencyMiddleware(
            handle_request, KeyStore(process.redis), tenant=lambda scope: "ada"
        )

    async def run_crash_scenario(world):
        world.serve("shop", make_app)
        client = world.client("shop", headers=HEADERS)
        return (await retry(lambda: client.post("/charges"), kind="idempotent-write")).status_code

    run = run_scenario(run_crash_scenario, "crash at shop effect charge #1", seed=seed)
    assert (run.value, len(run.effects("charge"))) == (201, 1)
