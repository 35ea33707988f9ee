"""Tests of the blocking Redis and httpx clients in a synchronous FastAPI endpoint."""

import asyncio
from contextlib import suppress

import httpx
import pytest
import redis
from fastapi import FastAPI

import retrylab
from retrylab import live


def make_bank(process):
    app = FastAPI()

    @app.post("/pay")
    async def create_payment(order: dict):
        return {"number": await process.effect("pay", **order)}

    return app


def check_then_set(store):
    return not store.get("paid") and store.set("paid", 1)


def claim_with_lock(store):
    with store.lock("lock", timeout=60, sleep=1):
        return check_then_set(store)


def claim_with_transaction(store):
    with store.pipeline() as pipeline, suppress(redis.WatchError):
        pipeline.watch("paid")
        if pipeline.get("paid") != "1":
            pipeline.multi()
            return pipeline.set("paid", 1).execute()


def make_checkout_scenario(claim_payment):
    def make_shop(process):
        app = FastAPI()
        store = process.blocking_redis()
        bank = httpx.Client(transport=process.blocking_transport("bank"), base_url="http://bank")

        @app.post("/orders")
        def create_order():
            if claim_payment(store):
                assert bank.post("/pay", json={"cents": 5}).json() == {"number": 1}

        return app

    async def scenario(world):
        world.serve("bank", make_bank, faults=[])
        world.serve("shop", make_shop, instances=2)
        for _ in range(3):
            with suppress(httpx.TransportError):
                if (await world.client("shop").post("/orders")).is_success:
                    break
        await world.settle()
        assert len(world.effects("pay")) == 1

    return scenario


def test_explore_finds_race_between_sync_endpoints():
    result = retrylab.explore(make_checkout_scenario(check_then_set), 1, faults=["duplicate"])
    assert "pay × 2" in result.counterexample.message


@pytest.mark.parametrize("claim_payment", [claim_with_lock, claim_with_transaction])
def test_redis_lock_or_transaction_prevents_duplicate_payment(claim_payment):
    result = retrylab.explore(
        make_checkout_scenario(claim_payment), 1, faults=["duplicate", "stall", "drop-response"]
    )
    assert result.ok and result.schedules > 6


def test_crash_is_injected_between_blocking_calls():
    run = retrylab.run(make_checkout_scenario(check_then_set), "crash at shop call bank POST /pay")
    assert "Effects: none" in run.message


def test_blocking_call_on_event_loop_fails_and_suggests_to_thread():
    async def scenario(world):
        store = world.blocking_redis()
        assert await asyncio.to_thread(store.incr, "n") == 1
        store.get("n")

    assert "asyncio.to_thread" in retrylab.run(scenario).message


def test_blocking_clients_work_in_live_mode():
    run = live.run(
        make_checkout_scenario(claim_with_transaction), "error-after at shop POST /orders"
    )
    assert run.ok, run
