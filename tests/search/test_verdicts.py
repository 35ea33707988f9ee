"""Tests that a search skips no step silently, and gives no verdict at a limit of retrylab."""

import asyncio
import contextlib
import time
import uuid

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import retrylab


def make_app_factory(handler):
    return lambda process: Starlette(routes=[Route("/", handler, methods=["GET", "POST"])])


async def return_ok(request):
    return Response()


def list_injectable_steps(scenario):
    """Return the steps at which a search with `repeats=3` injects faults."""
    run = retrylab.run(scenario)
    return [
        str(site.step) for site in run.sites if site.repeat_count <= 3 and site.step in run.steps
    ]


@pytest.mark.parametrize(
    "make_request_options",
    [
        lambda id: {"json": {"order": id}},
        lambda id: {"headers": {"X-Order": id}},
        lambda id: {"params": {"order": id}},
        lambda id: {"content": "x" * 5000 + id},
    ],
    ids=["body", "header", "query", "long body"],
)
def test_poll_detection_treats_requests_with_different_random_ids_as_distinct(make_request_options):
    async def scenario(world):
        world.serve("shop", make_app_factory(return_ok))
        client = world.client("shop")
        for _ in range(5):
            with contextlib.suppress(httpx.ConnectError):
                await client.post("/", **make_request_options(str(uuid.uuid4())))
        assert not world.requests()[-1].error

    result = retrylab.explore(scenario, 1, faults=["refuse"])
    assert str(result.counterexample.plan) == "refuse at shop POST / #5"


CLAIM = "if redis.call('SET', KEYS[1], ARGV[1], 'NX') then return 1 end return 0"


@pytest.mark.parametrize(
    ("command", "is_poll"),
    [
        (lambda redis, id: redis.sadd("seen", id), False),
        (lambda redis, id: redis.hget("orders", id), False),
        (lambda redis, id: redis.set("latest", id), False),
        (lambda redis, id: redis.eval("return redis.call('SADD', 's', ARGV[1])", 0, id), False),
        (lambda redis, id: redis.eval("return redis.call('GET', KEYS[2])", 2, "a", id), False),
        (lambda redis, id: redis.set("lock", id, nx=True), True),
        (lambda redis, id: redis.eval(CLAIM, 1, "lock", id), True),
    ],
)
def test_poll_detection_treats_new_token_as_poll_only_if_redis_rejects_write(command, is_poll):
    async def main(process):
        for _ in range(6):
            await command(process.redis, uuid.uuid4().hex)

    async def scenario(world):
        await world.redis.set("lock", "taken")
        await world.spawn("agent", main)

    assert len(list_injectable_steps(scenario)) == (3 if is_poll else 6) + 1


def test_poll_detection_treats_score_range_up_to_current_time_as_poll():
    async def main(process):
        for _ in range(6):
            await process.redis.zrangebyscore("due", "-inf", time.time())

    async def scenario(world):
        await world.spawn("agent", main)

    assert len(list_injectable_steps(scenario)) == 3 + 1


def test_poll_detection_ignores_identical_requests_that_have_effects():
    def make_app(process):
        async def handle_charge(request):
            await process.effect("charge")
            return Response()

        return make_app_factory(handle_charge)(process)

    async def scenario(world):
        world.serve("shop", make_app)
        for _ in range(6):
            await world.client("shop").post("/")

    assert len(list_injectable_steps(scenario)) == 6 * 3


def test_poll_detection_keeps_all_steps_of_poll_with_changed_response():
    async def scenario(world):
        responses = iter(["wait"] * 7 + ["done"])
        world.serve("shop", make_app_factory(lambda request: JSONResponse(next(responses))))

        async def main(process):
            while (await process.client("shop").get("/")).json() == "wait":
                pass

        await world.spawn("agent", main)

    steps = list_injectable_steps(scenario)
    assert {"agent call shop GET / #8", "shop GET / #8", "shop reply GET / #8"} <= set(steps)
    assert not [step for step in steps if step.endswith("#5")]


def test_verdict_reports_default_durations_and_failing_handlers():
    async def raise_key_error(request):
        raise KeyError("cents")

    async def scenario(world):
        world.serve("shop", make_app_factory(raise_key_error), instances=2)
        world.serve("bank", make_app_factory(return_ok))
        for service in ("shop", "bank"):
            with contextlib.suppress(httpx.TransportError):
                await world.client(service).post("/")
        await world.settle()

    result = retrylab.explore(scenario, 1)
    assert result.status == "held"
    assert "a delay lasts 10 s; a stall lasts 2.2 s or 10 s; no run called" in result.message
    assert "every handler of shop raised, the first with KeyError: 'cents' (in" in result.message
    assert "bank" not in result.message


def test_explore_has_no_verdict_when_fault_leads_to_unsupported_call():
    async def scenario(world):
        world.serve("shop", make_app_factory(return_ok))
        try:
            await world.client("shop").get("/")
        except httpx.ConnectError:
            await asyncio.create_subprocess_exec("page-someone")

    result = retrylab.explore(scenario)
    assert (result.status, result.ok, result.counterexample) == ("no verdict", False, None)
    assert "refuse at shop GET / #1" in result.message and "(in scenario" in result.message


def test_nondeterminism_verdict_names_the_diverging_step():
    runs = []

    async def scenario(world):
        runs.append(world)
        await world.spawn("agent", lambda process: process.step(f"load {len(runs)}"))

    result = retrylab.explore(scenario)
    assert result.status == "no verdict"
    assert "`agent step load 2 #1` instead of `agent step load 1 #1`" in result.message


def test_assert_without_message_marks_first_duplicate_effect():
    async def main(process):
        for _ in range(3):
            await process.effect("charge")

    async def scenario(world):
        await world.spawn("agent", main)
        assert len(world.effects()) == 1

    run = retrylab.run(scenario)
    assert run.status == "broke"
    assert [effect.broke for effect in run.effects()] == [False, True, False]
