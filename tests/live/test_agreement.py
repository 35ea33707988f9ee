"""Check that a plan gives the same effects and verdict in the simulator and in live mode."""

import asyncio
import signal
import smtplib
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

import cloudpickle
import httpx
import pytest
from redis.exceptions import ConnectionError
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab import live
from retrylab.core.faults.plan import FAULTS

# The timeout is long, so that only a fault can exceed it. Every delay and stall is longer.
TIMEOUT = 3
STREAM_OUTLIVES_SIGTERM = version("sse-starlette").startswith("3.0.")
CREDIT_SCRIPT = """-- credit
if redis.call('SET', KEYS[1], 1, 'NX') then redis.call('INCRBY', 'balance', 5) end
"""


def make_shop(process):
    async def charge_unconditionally(request):
        await process.effect("charge")
        return JSONResponse({}, 201)

    async def claim_then_charge(request):
        if await process.redis.set("claim", 1, nx=True):
            await process.effect("charge")
        return JSONResponse({}, 201)

    async def check_then_charge(request):
        if not await process.redis.get("done"):
            await process.effect("charge")
            await process.redis.set("done", 1)
        return JSONResponse({}, 201)

    async def deduplicate_in_memory(request):
        if not seen:
            seen.append(True)
            await process.effect("charge")
        return JSONResponse({}, 201)

    async def defer_charge(request):
        seen.append(asyncio.get_running_loop().call_later(0.8, charge_later))
        return JSONResponse({}, 201)

    def charge_later():
        seen.append(asyncio.create_task(process.effect("charge")))

    @asynccontextmanager
    async def lifespan(app):
        yield
        await process.effect("shutdown")

    seen = []
    handlers = {
        "/plain": charge_unconditionally,
        "/claimed": claim_then_charge,
        "/checked": check_then_charge,
        "/remembered": deduplicate_in_memory,
        "/deferred": defer_charge,
    }
    routes = [Route(path, handler, methods=["POST"]) for path, handler in handlers.items()]
    return Starlette(routes=routes, lifespan=lifespan)


async def post_with_retries(client, path):
    for _ in range(4):
        try:
            if (await client.post(path)).status_code == 201:
                return
        except httpx.TransportError:
            pass
        await asyncio.sleep(0.3)


def make_checkout_scenario(path, instances=1, agent=False):
    async def scenario(world):
        world.serve("shop", make_shop, instances=instances)
        if agent:
            await world.spawn(
                "agent", lambda p: post_with_retries(p.client("shop", timeout=TIMEOUT), path)
            )
        else:
            await post_with_retries(world.client("shop", timeout=TIMEOUT), path)
        await world.settle()
        assert len(world.effects("charge")) == 1

    return scenario


async def credit_with_transaction(redis):
    async with redis.pipeline() as pipe:
        await pipe.incrby("balance", 5).set("credited", 1).execute()


async def credit_with_script(redis):
    await redis.eval(CREDIT_SCRIPT, 1, "credited")


def make_credit_scenario(credit):
    async def main(process):
        try:
            await credit(process.redis)
        except ConnectionError:
            await credit(process.redis)
        await process.effect("receipt")

    async def scenario(world):
        await world.spawn("worker", main)
        assert await world.redis.get("balance") == "5"

    return scenario


async def work_under_lease(process):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if float(await process.redis.set("until", time.time() + 30, get=True) or 0) < time.time():
        try:
            await process.effect("work")
        except BaseException:
            await process.redis.delete("until")
            raise


async def run_two_workers(world):
    await world.spawn("a", work_under_lease)
    await world.spawn("b", work_under_lease)
    assert len(world.effects("work")) == 1


def make_streaming_shop(process):
    async def generate_events():
        await process.effect("charge")
        yield "charged"
        await asyncio.sleep(2)
        await process.effect("ship")

    async def stream_order(request):
        return EventSourceResponse(generate_events())

    return Starlette(routes=[Route("/stream", stream_order, methods=["POST"])])


async def read_order_stream(world):
    world.serve("shop", make_streaming_shop)
    await world.client("shop", timeout=TIMEOUT).post("/stream")
    assert len(world.effects("ship")) == 1


async def send_receipt_with_retry(process):
    for _ in range(2):
        with suppress(OSError), smtplib.SMTP("smtp.shop.test", timeout=TIMEOUT) as client:
            return client.sendmail("shop@shop.test", ["ada@shop.test"], "Subject: receipt\r\n")


async def send_one_receipt(world):
    world.serve_smtp("mail")
    await world.spawn("job", send_receipt_with_retry)
    assert len(world.effects("email")) == 1


PLAIN, CLAIMED, CHECKED = (
    make_checkout_scenario("/plain"),
    make_checkout_scenario("/claimed"),
    make_checkout_scenario("/checked"),
)
CASES = [
    (PLAIN, "refuse at shop POST /plain", True),
    (PLAIN, "drop-request at shop POST /plain", True),
    (PLAIN, "drop-response at shop POST /plain", False),
    (PLAIN, "error-before at shop POST /plain", True),
    (PLAIN, "error-after at shop POST /plain; error-after at shop POST /plain #2", False),
    (PLAIN, "delay for 4.5s at shop POST /plain", False),
    (PLAIN, "stall for 4.5s at shop effect charge", False),
    (PLAIN, "crash at shop effect charge", True),
    (PLAIN, "crash at shop reply POST /plain", False),
    (make_checkout_scenario("/plain", 2), "duplicate at shop POST /plain", False),
    (make_checkout_scenario("/claimed", 2), "duplicate at shop POST /claimed", True),
    (CLAIMED, "drop-response at shop POST /claimed; refuse at shop POST /claimed #2", True),
    (CLAIMED, "delay for 4.5s at shop POST /claimed", True),
    (CLAIMED, "crash at shop effect charge", False),
    (CLAIMED, "drop-store-reply at shop redis SET", False),
    (CHECKED, "error-after at shop POST /checked", True),
    (CHECKED, "crash at shop redis SET", False),
    (make_checkout_scenario("/checked", 2), "stall for 6s at shop effect charge", False),
    (make_checkout_scenario("/claimed", 2), "stall for 6s at shop effect charge", True),
    (make_checkout_scenario("/remembered"), "crash at shop reply POST /remembered", False),
    (make_checkout_scenario("/plain", agent=True), "crash at agent return", False),
    (
        make_credit_scenario(credit_with_transaction),
        "drop-store-reply at worker redis MULTI",
        False,
    ),
    (
        make_credit_scenario(credit_with_script),
        "drop-store-reply at worker redis EVAL; crash at worker return",
        True,
    ),
    (PLAIN, "throttle at shop POST /plain", True),
    (PLAIN, "outage for 3s at shop POST /plain", False),
    (
        make_credit_scenario(credit_with_transaction),
        "drop-store-request at worker redis MULTI",
        True,
    ),
    (CHECKED, "restart-store at shop redis SET", False),
    (PLAIN, "cut-response at shop POST /plain", False),
    (PLAIN, "terminate at shop effect charge", True),
    (read_order_stream, "terminate at shop effect charge #1", STREAM_OUTLIVES_SIGTERM),
    (make_checkout_scenario("/deferred"), "terminate at shop reply POST /deferred", False),
    (
        make_checkout_scenario("/plain", agent=True),
        "cancel midway at agent call shop POST /plain",
        False,
    ),
    (CHECKED, "slow for 6s at shop effect charge", False),
    (CLAIMED, "cancel midway at shop redis SET", False),
    (
        make_credit_scenario(credit_with_transaction),
        "lose-write at worker redis MULTI; terminate at worker return",
        True,
    ),
    (send_one_receipt, "drop-response at mail DATA", False),
    (run_two_workers, "skew at b start", False),
    (run_two_workers, "cancel at a effect work; terminate at a effect work #2", True),
    (run_two_workers, "cancel midway at a effect work", False),
]


@pytest.fixture(scope="module")
def live_runs():
    """Run every case in live mode, four at a time, because a live run mostly waits."""
    # A process that imported this module would also import pytest and every case's libraries.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(live.run, scenario, plan) for scenario, plan, _ in CASES]
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    return futures


@pytest.mark.parametrize("case_index", range(len(CASES)), ids=[plan for _, plan, _ in CASES])
def test_live_run_matches_simulator_effects_and_verdict(case_index, live_runs):
    scenario, plan, expected_ok = CASES[case_index]
    real, simulated = live_runs[case_index].result(), retrylab.run(scenario, plan)

    def summarize_run(run):
        return run.ok, run.cause, run.plan, Counter(effect.text for effect in run.effects())

    assert summarize_run(real) == summarize_run(simulated), f"{real}\n{simulated}"
    assert real.ok == expected_ok


def test_cases_cover_every_fault_kind_and_both_verdicts():
    kinds = {fault.kind for _, plan, _ in CASES for fault in retrylab.Plan.parse(plan)}
    assert kinds == set(FAULTS)
    assert {expected_ok for *_, expected_ok in CASES} == {True, False}
    assert len(CASES) >= 20
