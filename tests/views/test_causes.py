"""Tests of the views that explain a failure: expiries, comparisons and lists of failures."""

import asyncio
import pickle
from contextlib import suppress

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab import views
from retrylab.views.failure_viewer import FailureViewer

DROP_RESPONSE = "drop-response at shop POST /charges #1"


def create_shop(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            if await process.redis.set("claim", "mine", nx=True, ex=5):
                await process.effect("charge")
            await JSONResponse("ok")(scope, receive, send)

    return handle_request


async def run_checkout_scenario(world, pause=6):
    world.serve("shop", create_shop)
    for _ in range(2):
        with suppress(httpx.TransportError):
            await world.client("shop", timeout=1).post("/charges")
            break
        await asyncio.sleep(pause)
    assert world.effects(), "Never."
    assert len(world.effects()) == 1, "Twice."


def list_row_labels(viewer):
    return [row["says"]["what"] for row in viewer.state.scene["diagram"]["rows"]]


def test_expiry_is_drawn_before_the_next_event():
    labels = list_row_labels(views.fault_picker(run_checkout_scenario, plan=DROP_RESPONSE))
    assert labels[labels.index("claim expires") + 1] == "POST /charges"
    assert "claim expires" in repr(retrylab.run(run_checkout_scenario, DROP_RESPONSE))


def test_expiry_is_not_drawn_for_renewed_key():
    async def renew_claim(process):
        for _ in range(3):
            await process.redis.set("claim", "mine", ex=5)
            await asyncio.sleep(4)

    assert "expires" not in repr(retrylab.run(lambda world: world.spawn("agent", renew_claim)))


def test_comparison_marks_first_consequence_of_last_fault():
    viewer = views.fault_picker(run_checkout_scenario, plan=DROP_RESPONSE)
    assert "comparison" not in viewer.state.scene
    viewer.handle_request({"do": "again", "compare": True})
    comparison = viewer.state.scene["comparison"]
    assert (comparison["fault"], comparison["verdict"]["ending"]) == (DROP_RESPONSE, "held")
    assert "ReadTimeout" in viewer.run.trace[comparison["position"]].text
    inserted = [line["text"] for line in comparison["lines"] if line["change"] == "insert"]
    assert "shop: charge #2" in inserted and "shop: charge #1" not in inserted


async def raise_key_error(*arguments):
    raise KeyError("cents")


@pytest.mark.parametrize("app", [raise_key_error, Starlette(routes=[Route("/", raise_key_error)])])
def test_handler_exception_precedes_error_that_it_caused(app):
    async def run_request_scenario(world):
        world.serve("shop", lambda process: app)
        (await world.client("shop").get("/")).json()

    viewer = views.fault_picker(run_request_scenario)
    assert viewer.run.message.index("KeyError") < viewer.run.message.index("JSONDecodeError")
    assert "KeyError" in list_row_labels(viewer)[viewer.state.scene["diagram"]["opening"]]


def test_every_listed_failure_opens_in_viewer():
    result = retrylab.explore(lambda world: run_checkout_scenario(world), keep_going=True)
    assert len(result.counterexamples) > 1
    viewer = FailureViewer(result)
    for index, run in enumerate(result.counterexamples):
        viewer._selector.index = index
        assert viewer.state.scene["plan"] == str(run.plan)
        assert viewer.state.scene["verdict"]["html"] == run.message
    viewer.handle_request({"do": "plan", "text": "no faults"})
    assert viewer.run.ok
    assert pickle.loads(pickle.dumps(result)).message == result.message
