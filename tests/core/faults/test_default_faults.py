import asyncio
import gc
import uuid

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab import Plan, PlanError
from retrylab.core.faults.injector import make_step_name
from retrylab.core.faults.plan import DURATION_FAULTS, FAULTS, Fault, Step


def make_shop(process):
    async def handle_charge(request):
        await process.effect("charge")
        return JSONResponse({}, 201)

    return Starlette(routes=[Route("/{path:path}", handle_charge, methods=["POST"])])


async def single_attempt_scenario(world):
    world.serve("shop", make_shop, instances=2)
    try:
        response = await world.client("shop").post("/charges")
        client_result = response.status_code
    except httpx.TransportError as error:
        client_result = type(error).__name__
    effects_before_settle = len(world.effects())
    await world.settle()
    return client_result, effects_before_settle, len(world.effects())


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ("", (201, 1, 1)),
        ("refuse at shop POST /charges", ("ConnectError", 0, 0)),
        ("drop-request at shop POST /charges", ("ReadTimeout", 0, 0)),
        ("drop-response at shop POST /charges", ("ReadTimeout", 1, 1)),
        ("error-before at shop POST /charges", (503, 0, 0)),
        ("error-after at shop POST /charges", (503, 1, 1)),
        ("delay at shop POST /charges", ("ReadTimeout", 0, 1)),
        ("delay for 1h at shop POST /charges", ("ReadTimeout", 0, 1)),
        ("delay for 500ms at shop POST /charges", (201, 1, 1)),
        ("duplicate at shop POST /charges", (201, 2, 2)),
        ("stall at shop effect charge", ("ReadTimeout", 0, 1)),
        ("crash at shop effect charge", ("RemoteProtocolError", 0, 0)),
        ("crash at shop reply POST /charges", ("RemoteProtocolError", 1, 1)),
    ],
)
def test_run_applies_each_fault_to_client_result_and_effect_count(plan, expected):
    assert retrylab.run(single_attempt_scenario, plan).value == expected


def test_duplicate_fault_runs_handlers_concurrently_on_two_instances():
    run = retrylab.run(single_attempt_scenario, "duplicate at shop POST /charges")
    first_response = next(event for event in run.trace if event.kind == "reply")
    assert [effect.lane for effect in run.effects()] == ["shop-1", "shop-2"]
    assert run.effects()[1].time < first_response.time


def test_stall_pauses_every_task_and_timer_of_the_process():
    async def scenario(world):
        heartbeat_times = []

        async def main(process):
            async def send_heartbeats():
                while True:
                    await asyncio.sleep(1)
                    heartbeat_times.append(world.now)

            task = asyncio.create_task(send_heartbeats())
            await asyncio.sleep(1.5)
            await process.effect("work")
            task.cancel()

        await world.spawn("agent", main)
        return heartbeat_times

    assert retrylab.run(scenario, "stall at agent effect work").value == [1, 11.5]


def test_crash_prevents_steps_in_except_and_finally_blocks():
    async def scenario(world):
        world.serve("shop", make_shop)
        process_instances, released = [], []

        async def main(process):
            process_instances.append(process)
            if len(process_instances) > 1:
                return "restarted"
            process.on_crash(lambda: released.append(world.now))
            try:
                await process.effect("work")
            except BaseException:
                await process.effect("except")
            finally:
                await process.redis.set("finally", "1")
                await process.client("shop").post("/finally")

        result = await world.spawn("agent", main)
        gc.collect()
        await world.settle()
        return result, released, await world.redis.keys()

    for _ in range(2):
        run = retrylab.run(scenario, "crash at agent effect work")
        gc.collect()
        assert run.value == ("restarted", [0], [])
        assert [event.kind for event in run.trace] == ["crash", "restart"]


def test_restart_does_not_reset_the_random_stream():
    async def scenario(world):
        async def main(process):
            await process.effect("id", value=uuid.uuid4())

        await asyncio.create_task(world.spawn("agent", main))

    first, second = retrylab.run(scenario, "crash at agent return").effects()
    assert first["value"] != second["value"]


def test_drop_store_reply_executes_the_command_once_without_client_retry():
    async def scenario(world):
        async def main(process):
            with pytest.raises(Exception, match="Connection closed"):
                await process.redis.incr("n")
            return await process.redis.mget("n")

        return await world.spawn("agent", main)

    assert retrylab.run(scenario, "drop-store-reply at agent redis INCRBY").value == ["1"]


def test_redis_round_trip_is_one_step_that_advances_time():
    async def scenario(world):
        async def main(process):
            await process.redis.pipeline().incr("a").incr("b").execute()
            await process.redis.pipeline(transaction=False).get("a").get("b").execute()
            await process.redis.eval("return redis.call('GET', KEYS[1])", 1, "a")

        await world.spawn("agent", main)
        return world.now

    run = retrylab.run(scenario)
    step_names = [step.what for step in run.steps]
    assert step_names == ["redis MULTI", "redis pipeline", "redis EVAL", "return"]
    assert run.value == 0.006


def test_step_names_mask_random_tokens():
    async def scenario(world):
        world.serve("shop", make_shop)
        for token in (uuid.uuid4(), uuid.uuid4().hex, uuid.uuid4().hex[:8]):
            await world.client("shop").post(f"/orders/{token}/pay")

    steps = [retrylab.run(scenario, seed=seed).steps for seed in range(3)]
    assert steps[0] == steps[1] == steps[2]
    assert str(steps[0][0]) == "shop POST /orders/*/pay #1"


def test_settle_returns_despite_infinite_worker():
    async def scenario(world):
        async def run_worker(process):
            while True:
                await process.effect("beat")
                await asyncio.sleep(0.5)

        world.spawn("worker", run_worker)
        await world.settle()
        return world.now

    assert retrylab.run(scenario).value <= 6
    assert retrylab.run(scenario, "crash at worker effect beat #3").value <= 21


def test_run_raises_plan_error_listing_steps_for_unreached_fault():
    plan = "crash at shop effect refund #1"
    with pytest.raises(PlanError, match=r"(?s)never reached.*shop effect charge #1"):
        retrylab.run(single_attempt_scenario, plan)
    assert "never reached" in repr(retrylab.run(single_attempt_scenario, plan, strict=False))
    with pytest.raises(PlanError, match="crash cannot be injected at shop POST /charges #1"):
        retrylab.run(single_attempt_scenario, "crash at shop POST /charges")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("drop-reponse at shop POST /c", "Did you mean 'drop-response'"),
        ("crash shop effect charge", "FAULT at WHO WHAT"),
        ("crash at shop effect charge #0", "N from 1"),
        (
            "crash for 3s at shop effect charge",
            "only delay, stall, slow, outage, throttle and skew",
        ),
        ("crash at a return; stall at a return #1", "one fault"),
        (["crash"], "A plan must be a string"),
    ],
)
def test_plan_parse_raises_specific_error_for_invalid_text(text, expected_message):
    with pytest.raises(PlanError, match=expected_message):
        Plan.parse(text)


def test_plan_parse_normalizes_whitespace_and_units():
    plan = Plan.parse("  stall for 2 min at  shop effect charge # 2 ;\n refuse at shop GET /a;")
    assert str(plan) == "stall for 120s at shop effect charge #2; refuse at shop GET /a #1"


@st.composite
def generate_fault(draw):
    kind = draw(st.sampled_from(FAULTS))
    step = Step("shop", make_step_name("effect " + draw(st.text())), draw(st.integers(1, 99)))
    return Fault(kind, step, draw(st.floats(0, 1e9)) if kind in DURATION_FAULTS else 10)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(generate_fault(), max_size=3, unique_by=lambda fault: fault.step), st.integers())
def test_plan_parse_round_trips_str_output(fault_list, seed):
    plan = Plan(tuple(fault_list), seed)
    assert Plan.parse(str(plan)) == plan
