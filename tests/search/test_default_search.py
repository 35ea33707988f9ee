"""The faults that `explore` tries by default, with `faults="basic"`, and during `settle()`."""

import asyncio
from functools import partial

import httpx
import pytest
from starlette.responses import PlainTextResponse

import retrylab
from retrylab.core.faults.plan import BASIC_FAULTS, SINGLE_FAULTS
from retrylab.core.world import make_graded_scenario

explore = partial(retrylab.explore, echo=False)


def make_bank(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            await process.effect("charge")
            await PlainTextResponse("ok")(scope, receive, send)

    return handle_request


def make_sender_scenario(retried_statuses, attempt_count):
    async def send_charge(process):
        for _ in range(attempt_count):
            try:
                response = await process.client("bank").post("/")
                if response.status_code not in retried_statuses:
                    return
            except httpx.TransportError:
                pass
            await asyncio.sleep(2)

    async def scenario(world):
        world.serve("bank", make_bank)
        await world.spawn("sender", send_charge)
        await world.settle()
        assert world.effects("charge"), "The charge was lost."

    return scenario


@pytest.mark.parametrize(
    ("retried_statuses", "attempt_count", "kind"),
    [({500, 503}, 9, "throttle"), ({429, 500, 503}, 3, "outage")],
)
def test_default_search_finds_what_basic_misses(retried_statuses, attempt_count, kind):
    scenario = make_sender_scenario(retried_statuses, attempt_count)
    assert str(explore(scenario, 1).counterexample.plan) == f"{kind} at bank POST / #1"
    assert explore(scenario, 1, faults="basic").ok


def test_single_faults_are_never_combined_and_cost_at_most_half_more():
    plans = []

    async def scenario(world):
        await make_sender_scenario({429, 500, 503}, 9)(world)
        await world.spawn("audit", lambda process: process.redis.get("key"))
        plans.append([fault.kind for fault in world._schedule.injector.injected])

    async def use_redis_then_send(world):
        await world.spawn("counter", lambda process: process.redis.incr("count"))
        await scenario(world)

    result = explore(use_redis_then_send)
    assert result.ok
    assert {kinds[0] for kinds in plans if len(kinds) == 1} == {*BASIC_FAULTS, *SINGLE_FAULTS}
    assert {kind for kinds in plans if len(kinds) == 2 for kind in kinds} == set(BASIC_FAULTS)
    assert result.schedules <= 1.5 * explore(use_redis_then_send, faults="basic").schedules


def test_verdict_names_untried_kinds():
    scenario = make_sender_scenario({429, 500, 503}, 9)
    _, line = explore(scenario, 1).message.splitlines()
    assert line == "Not tried: slow, cancel, skew, lose-write, restart-store."
    assert "throttle, outage" in explore(scenario, 1, faults="basic").message
    assert "Not tried" not in explore(scenario, 1, faults="all").message


def make_lock_scenario(lease_seconds):
    async def charge_under_lock(process):
        while not await process.redis.set("lock", 1, nx=True, ex=lease_seconds):
            await asyncio.sleep(lease_seconds / 17)
        if not await process.redis.get("done"):
            await process.effect("charge")
            await process.redis.set("done", 1)
        await process.redis.delete("lock")

    async def scenario(world):
        jobs = [world.spawn(name, charge_under_lock, faults=["stall"]) for name in "ab"]
        await asyncio.gather(*jobs)
        assert len(world.effects("charge")) == 1

    return scenario


def test_default_search_stalls_beyond_leases_of_up_to_15_minutes():
    assert explore(make_lock_scenario(15), 1).counterexample.plan.faults[0].seconds == 16.5
    assert explore(make_lock_scenario(900), 1).counterexample.plan.faults[0].seconds == 990
    assert explore(make_lock_scenario(901), 1).ok
    assert explore(make_lock_scenario(15), 1, faults="basic").ok
    assert explore(make_lock_scenario(15), 1, stall=10).ok


def test_short_lease_stall_is_not_listed_again_after_default_stall():
    result = explore(make_lock_scenario(3), 1, keep_going=True)
    assert {run.plan.faults[0].seconds for run in result.counterexamples} == {10}


def test_timeout_of_scenario_is_a_bound_and_not_a_failure():
    async def scenario(world):
        await asyncio.wait_for(world.spawn("job", lambda process: process.effect("mail")), 60)

    result = explore(scenario, 1)
    assert result.ok
    assert "a stall beyond a timeout that ends the scenario" in result.message


def test_lease_stall_that_reaches_max_steps_is_a_bound():
    async def poll_queue(process):
        while True:
            await process.redis.get("queue")
            await asyncio.sleep(1)

    async def scenario(world):
        world.spawn("poller", poll_queue, faults=[])
        await world.spawn("job", lambda process: process.redis.set("key", 1, ex=600))

    result = explore(scenario, 1, max_steps=100)
    assert result.ok
    assert "a stall of 11 min or more (it reaches max_steps)" in result.message


async def acquire_lease(redis):
    return await redis.set("lease", 1, nx=True, ex=30)


def make_queue_scenario(is_reliable):
    async def run_worker(process):
        while True:
            if not is_reliable:
                await process.redis.blpop("queue", 0)
                await process.effect("mail")
            elif await process.redis.llen("queue") and await acquire_lease(process.redis):
                await process.effect("mail")
                await process.redis.lpop("queue")
            await asyncio.sleep(0.5)

    async def scenario(world):
        await world.redis.rpush("queue", "task")
        world.spawn("worker", run_worker)
        await world.settle()
        assert world.effects("mail"), "The task was lost."
        await world.spawn("audit", lambda process: process.step("audit"))

    return scenario


@pytest.mark.parametrize("faults", [None, ["crash"]])
def test_work_during_settle_is_searched(faults):
    scenario = make_queue_scenario(is_reliable=False)
    plan = explore(scenario, 1, faults=faults).counterexample.plan
    assert str(plan) == "crash at worker effect mail #1"
    assert retrylab.run(scenario, plan).status == "broke"


def test_settle_waits_for_lease_expiry_after_fault():
    assert explore(make_queue_scenario(is_reliable=True), 1).ok


def test_faults_end_when_settle_returns():
    run = retrylab.run(make_queue_scenario(is_reliable=False))
    assert {step.who for step in run.steps} == {"worker"}


def test_basic_search_and_rates_inject_nothing_during_settle():
    scenario = make_queue_scenario(is_reliable=False)
    result = explore(scenario, 1, faults="basic")
    assert (result.ok, result.schedules) == (True, 1)
    assert "faults during settle()" in result.message
    assert not retrylab.run(scenario, rates={"crash": 1}).plan


def test_graded_scenario_injects_nothing_during_settle():
    scenario = make_graded_scenario(make_queue_scenario(is_reliable=False))
    assert explore(scenario, 1, faults=["crash"]).ok
    assert retrylab.run(scenario, "crash at worker effect mail", strict=False).ok


def test_graded_job_is_not_restarted_after_store_error():
    async def scenario(world):
        await world.spawn("job", lambda process: process.redis.incr("count"))

    run = retrylab.run(make_graded_scenario(scenario), "drop-store-reply at job redis INCRBY")
    assert run.error == "ConnectionError"
