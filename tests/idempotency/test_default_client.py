"""Tests for the store and the middleware on redis-server, with redis-py's defaults."""

import asyncio

import httpx
import pytest
import redis.exceptions
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab.idempotency import IdempotencyMiddleware, KeyStore
from retrylab.retry import Backoff, Breaker, GaveUp, Outcome, retry

GET_CONNECTION_ARGUMENTS = ["PING"] if redis.VERSION < (5, 3) else []


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.02)


async def test_store_records_burst_larger_than_pool_without_exhausting_it(
    make_default_redis,
):
    db = make_default_redis()
    store, keys = KeyStore(db, lease=600), [str(n) for n in range(1500)]
    claims = await asyncio.gather(*(store.claim("ada", key, "f") for key in keys))
    burst = asyncio.gather(*(store.complete(claim, b"done") for claim in claims))
    while not burst.done():
        await db.ping()
    await burst
    assert set(await asyncio.gather(*(store.claim("ada", k, "f") for k in keys))) == {b"done"}


@pytest.mark.parametrize("interruption", ["timeout", "cancellation"])
async def test_complete_retries_in_background_while_pool_is_full(make_default_redis, interruption):
    db = make_default_redis(max_connections=1)
    claim = await KeyStore(db).claim("ada", "k", "f")
    held_connection = await db.connection_pool.get_connection(*GET_CONNECTION_ARGUMENTS)
    with pytest.raises(
        redis.exceptions.TimeoutError if interruption == "timeout" else TimeoutError
    ):
        complete = KeyStore(db, lease=1).complete(claim, b"done")
        await asyncio.wait_for(complete, 60 if interruption == "timeout" else 0.01)
    await db.connection_pool.release(held_connection)
    observer = make_default_redis()
    await wait_until(lambda: observer.hexists(claim.record, "result"))


async def test_timed_out_claim_is_not_executed_later(make_default_redis):
    db = make_default_redis(max_connections=1)
    held_connection = await db.connection_pool.get_connection(*GET_CONNECTION_ARGUMENTS)
    with pytest.raises(redis.exceptions.TimeoutError):
        await KeyStore(db, lease=1).claim("ada", "k", "f")
    await db.connection_pool.release(held_connection)
    await asyncio.sleep(0.1)
    assert await db.keys() == []


async def test_store_operations_tolerate_resent_commands(redis_proxy):
    store = KeyStore(redis_proxy.redis)

    def drop_next_reply(script):
        assert redis_proxy.drop_reply_to is None
        redis_proxy.drop_reply_to = f"-- {script}"
        return store

    claim = await drop_next_reply("claim").claim("ada", "k", "f")
    assert claim.attempt == 1 and await drop_next_reply("renew").renew(claim)
    await drop_next_reply("release").release(claim)
    claim = await store.claim("ada", "k", "other")
    assert await drop_next_reply("complete").complete(claim, b"done") == b"done"


async def test_claim_times_out_if_redis_is_unresponsive(redis_proxy):
    redis_proxy.is_unresponsive = True
    store = KeyStore(redis_proxy.redis, lease=1)
    calls = (store.claim("ada", str(n), "f") for n in range(200))
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {str(error) for error in errors} == {"Redis call timed out after 0.5 s."}


async def test_store_does_not_retry_if_client_already_retries(make_default_redis):
    db, calls = make_default_redis(), []

    async def raise_connection_error(*arguments):
        calls.append(arguments)
        raise redis.exceptions.ConnectionError

    db.eval = raise_connection_error
    with pytest.raises(redis.exceptions.ConnectionError):
        await KeyStore(db).claim("ada", "k", "f")
    # redis-py 5 does not expose whether the client retries.
    assert len(calls) == (1 if redis.VERSION >= (6,) else 3)


@pytest.mark.parametrize("loop_iterations", range(8))
async def test_renewing_stops_on_block_exit_during_renewal(make_default_redis, loop_iterations):
    store, renewal_started = KeyStore(make_default_redis(), lease=0.06), asyncio.Event()
    renew = store.renew

    def signal_and_renew_claim(claim):
        renewal_started.set()
        return renew(claim)

    store.renew = signal_and_renew_claim
    with store.renewing(await KeyStore(make_default_redis()).claim("ada", "k", "f")):
        await renewal_started.wait()
        for _ in range(loop_iterations):
            await asyncio.sleep(0)
    await asyncio.sleep(0.01)
    renewal_started.clear()
    await asyncio.sleep(0.1)
    assert not renewal_started.is_set()


def test_process_stall_does_not_trigger_redis_timeout():
    async def run_stall_scenario(world):
        async def main(process):
            store = KeyStore(process.redis)
            return await store.complete(await store.claim("ada", "k", "f"), b"done")

        return await world.spawn("shop", main)

    assert retrylab.run(run_stall_scenario, "stall for 45s at shop redis EVAL #2").value == b"done"


@pytest.fixture
async def shop(make_default_redis, serve_http):
    async def create_charge(request):
        cents = await request.json()
        client.charged.append(cents)
        return JSONResponse(100 // cents, 409 if cents < 0 else 201)

    app = Starlette(routes=[Route("/charges", create_charge, methods=["POST"])])
    app.add_middleware(
        IdempotencyMiddleware, KeyStore(make_default_redis()), tenant=lambda _: "ada"
    )
    async with (
        serve_http(app) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client,
    ):
        client.charged = []
        yield client


def send_payment(shop, cents, path="/charges", breaker=None, **options):
    headers = {"Idempotency-Key": str(cents), "Connection": "close"}
    return retry(
        lambda: shop.post(path, json=cents, headers=headers, **options),
        kind="idempotent-write",
        backoff=Backoff(first=0),
        breaker=breaker,
    )


async def test_starlette_redirect_raises_if_unfollowed_and_charges_once_if_followed(shop):
    with pytest.raises(httpx.HTTPStatusError, match="307"):
        await send_payment(shop, 50, "/charges/")
    for _ in range(2):
        assert (await send_payment(shop, 50, "/charges/", follow_redirects=True)).status_code == 201
    assert shop.charged == [50]


async def test_replayed_errors_do_not_open_breaker(shop):
    breaker = Breaker(threshold=2)
    for cents, outcome in (-1, Outcome.REJECTED), (0, Outcome.UNKNOWN):
        with pytest.raises(GaveUp) as raised:
            await send_payment(shop, cents, breaker=breaker)
        assert (raised.value.outcome, raised.value.attempts) == (outcome, 2)
    assert (await send_payment(shop, 50, breaker=breaker)).status_code == 201
