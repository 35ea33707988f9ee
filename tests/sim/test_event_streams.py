"""SIGTERM ends the sse-starlette streams of the instance that receives it, and no others."""

import asyncio
from importlib.metadata import version

import pytest
from sse_starlette import EventSourceResponse

import retrylab

pytestmark = pytest.mark.skipif(
    version("sse-starlette").startswith("3.0."), reason="sse-starlette 3.0 has no shutdown watcher."
)


def make_shop(process):
    async def generate_events():
        await process.effect("charge")
        yield "charged"
        await asyncio.sleep(2)
        await process.effect("ship")
        yield "shipped"

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await EventSourceResponse(generate_events())(scope, receive, send)

    return app


@pytest.mark.parametrize(("charge_number", "expected_lane"), [(1, "shop-2"), (2, "shop-1")])
def test_terminate_ends_only_the_streams_of_its_instance(charge_number, expected_lane):
    async def scenario(world):
        world.serve("shop", make_shop, instances=2)
        client = world.client("shop", timeout=5)
        await asyncio.gather(client.post("/"), client.post("/"))

    run = retrylab.run(scenario, f"terminate at shop effect charge #{charge_number}")
    assert run.ok, run.message
    assert [effect.lane for effect in run.effects("ship")] == [expected_lane]
    assert len(retrylab.run(scenario).effects("ship")) == 2


@pytest.mark.parametrize("first_fault", ["crash", "terminate"])
def test_restarted_instance_streams_until_its_own_sigterm(first_fault):
    async def scenario(world):
        world.serve("shop", make_shop)
        client = world.client("shop", timeout=5)
        await asyncio.gather(client.post("/"), return_exceptions=True)
        return ["shipped" in (await client.post("/")).text for _ in range(2)]

    plan = f"{first_fault} at shop effect charge #1; terminate at shop effect charge #3"
    assert retrylab.run(scenario, plan).value == [True, False]
