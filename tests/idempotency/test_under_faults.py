"""Tests for the middleware under fault injection: its guarantees, then its documented limits."""

import asyncio
from contextlib import suppress

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab.idempotency import IdempotencyMiddleware, KeyStore

NETWORK_FAULTS = ["drop-request", "drop-response", "error-after", "delay", "duplicate"]


def create_protected_app(process, handler, **options):
    app = Starlette(routes=[Route("/charges", handler, methods=["POST"])])
    return IdempotencyMiddleware(app, KeyStore(process.redis, **options), tenant=lambda _: "ada")


def create_shop_factory(seconds=0, **options):
    def make_app(process):
        async def create_charge(request):
            await asyncio.sleep(seconds)
            return JSONResponse({"id": await process.effect("charge")}, 201)

        return create_protected_app(process, create_charge, **options)

    return make_app


def create_reseller_app(process):
    async def create_charge(request):
        headers = {"Idempotency-Key": request.state.idempotency.downstream_key}
        return JSONResponse(await post_until_success(process.client("provider"), headers), 201)

    return create_protected_app(process, create_charge)


async def post_until_success(client, headers=None):
    for _ in range(20):
        with suppress(httpx.TransportError):
            response = await client.post("/charges", headers=headers or {"Idempotency-Key": "k"})
            if response.is_success:
                return response.json()
        await asyncio.sleep(9)
    raise AssertionError("No POST attempt returned a successful response.")


def make_checkout_scenario(make_app, repeat_after=0):
    async def run_checkout_scenario(world):
        world.serve("shop", make_app, instances=2)
        world.serve("provider", create_shop_factory(), faults=[])
        client = world.client("shop")
        first = await post_until_success(client)
        await world.settle()
        await asyncio.sleep(repeat_after)
        repeat = await post_until_success(client)
        assert len(world.effects("charge")) == 1, "The charge count must be 1."
        assert first == repeat == {"id": 1}

    return run_checkout_scenario


def test_middleware_charges_once_under_network_faults_stalls_and_lost_store_replies():
    result = retrylab.explore(
        make_checkout_scenario(create_shop_factory()),
        faults=[*NETWORK_FAULTS, "stall", "drop-store-reply"],
    )
    assert result.ok, result


def test_downstream_key_prevents_duplicates_under_crashes_and_long_stalls():
    result = retrylab.explore(
        make_checkout_scenario(create_reseller_app),
        faults=[*NETWORK_FAULTS, "stall", "crash"],
        stall=45,
    )
    assert result.ok, result


def test_renewal_keeps_key_while_handler_runs_longer_than_lease():
    scenario = make_checkout_scenario(create_shop_factory(seconds=20, lease=6))
    result = retrylab.explore(scenario, max_faults=1, faults=[*NETWORK_FAULTS, "drop-store-reply"])
    assert result.ok, result


def test_key_is_taken_over_after_crash_before_effect():
    assert retrylab.run(
        make_checkout_scenario(create_shop_factory()), "crash at shop effect charge #1"
    ).ok


def test_first_request_uses_two_redis_commands_and_repeat_uses_one():
    run = retrylab.run(make_checkout_scenario(create_shop_factory()))
    assert sum(event.kind == "redis" for event in run.trace) == 2 + 1


def test_superseded_holder_responds_with_stored_result():
    run = retrylab.run(
        make_checkout_scenario(create_shop_factory()), "stall for 45s at shop effect charge #1"
    )
    replies = [event for event in run.trace if event.kind == "reply"]
    assert len(run.effects("charge")) == 2
    assert {reply["body"] for reply in replies if reply["status"] == 201} == {'{"id":1}'}


@pytest.mark.parametrize(
    "plan", ["crash at shop redis EVAL #2", "stall for 45s at shop effect charge #1"]
)
def test_expired_lease_repeats_effect_without_downstream_deduplication(plan):
    assert (
        "charge count must be 1"
        in retrylab.run(make_checkout_scenario(create_shop_factory()), plan).message
    )


def test_long_lease_blocks_key_after_crash_without_duplicate():
    run = retrylab.run(
        make_checkout_scenario(create_shop_factory(lease=3600, ttl=3600)),
        "crash at shop redis EVAL #2",
    )
    assert "No POST attempt" in run.message
    assert len(run.effects("charge")) == 1


def test_repeat_after_ttl_runs_handler_again():
    assert retrylab.run(make_checkout_scenario(create_shop_factory(), repeat_after=23.9 * 3600)).ok
    assert (
        "charge count must be 1"
        in retrylab.run(
            make_checkout_scenario(create_shop_factory(), repeat_after=24.1 * 3600)
        ).message
    )


def test_repeat_after_redis_data_loss_runs_handler_again():
    async def run_data_loss_scenario(world):
        world.serve("shop", create_shop_factory())
        await post_until_success(world.client("shop"))
        await world.redis.flushall()
        await post_until_success(world.client("shop"))

    assert len(retrylab.run(run_data_loss_scenario).effects("charge")) == 2
