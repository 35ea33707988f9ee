import asyncio
import itertools
import subprocess
import sys
import textwrap
import uuid

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab.core.faults.plan import FAULTS, NETWORK_FAULTS
from retrylab.sim.runner import Runner


def make_shop_factory(claim):
    def make_app(process):
        async def handle_charge(request):
            if await claim(process.redis, request.headers["idempotency-key"]):
                await process.effect("charge")
            return JSONResponse({})

        return Starlette(routes=[Route("/charges", handle_charge, methods=["POST"])])

    return make_app


async def claim_atomically(redis, key):
    return await redis.set(key, "1", nx=True)


async def check_then_set(redis, key):
    return not await redis.get(key) and await redis.set(key, "1")


def make_checkout_scenario(claim, attempts=3):
    async def scenario(world):
        world.serve("shop", make_shop_factory(claim), instances=2)
        client, key = world.client("shop"), str(uuid.uuid4())
        for _ in range(attempts):
            try:
                if (await client.post("/charges", headers={"Idempotency-Key": key})).is_success:
                    break
            except httpx.TransportError:
                await asyncio.sleep(1)
        await world.settle()
        assert len(world.effects("charge")) <= 1

    return scenario


async def two_writes_scenario(world):
    async def main(process):
        await process.redis.incr("n")
        await process.effect("mail")

    await world.spawn("agent", main)


def enumerate_plans(scenario, steps, kinds, max_faults):
    """Return each assignment of faults to `steps` whose faults are all injected.

    This reference implementation is independent of the search.
    """
    plans = set()
    for size in range(max_faults + 1):
        for selected_steps in itertools.combinations(steps, size):
            for faults in itertools.product(kinds, repeat=size):
                plan = [
                    f"{kind} at {step}" for kind, step in zip(faults, selected_steps, strict=True)
                ]
                if not retrylab.run(scenario, "; ".join(plan), strict=False).unreached:
                    plans.add(frozenset(plan))
    return plans


@pytest.mark.parametrize(
    ("scenario", "step_names", "max_occurrences", "kinds", "max_faults"),
    [
        (make_checkout_scenario(claim_atomically), ["shop POST /charges"], 4, NETWORK_FAULTS, 2),
        (
            make_checkout_scenario(claim_atomically, attempts=2),
            [
                "shop POST /charges",
                "shop redis SET",
                "shop effect charge",
                "shop reply POST /charges",
            ],
            3,
            ["duplicate", "crash"],
            2,
        ),
        (
            two_writes_scenario,
            ["agent redis INCRBY", "agent effect mail", "agent return"],
            3,
            ["stall", "crash"],
            3,
        ),
    ],
)
def test_explore_runs_same_schedules_as_brute_force_enumeration(
    monkeypatch, scenario, step_names, max_occurrences, kinds, max_faults
):
    steps = [f"{step_name} #{n}" for step_name in step_names for n in range(1, max_occurrences + 1)]
    expected = enumerate_plans(scenario, steps, kinds, max_faults)
    executed_plans = []
    original_run_plan = Runner.run_plan

    def record_plan(self, plan, *args):
        executed_plans.append(frozenset(map(str, plan)))
        return original_run_plan(self, plan, *args)

    monkeypatch.setattr(Runner, "run_plan", record_plan)
    result = retrylab.explore(scenario, max_faults, faults=kinds, repeats=100)

    assert result.ok
    assert set(executed_plans) == expected
    assert result.schedules == len(expected) > 15


def test_explore_finds_race_with_one_fault_and_replayable_plan():
    scenario = make_checkout_scenario(check_then_set)
    result = retrylab.explore(scenario)

    assert not result and result.counterexample
    assert str(result.counterexample.plan) == "duplicate at shop POST /charges #1"
    assert "charge × 2" in result.message
    for plan in (result.counterexample.plan, str(result.counterexample.plan)):
        rerun = retrylab.run(scenario, plan=plan)
        assert not rerun and rerun.trace == result.counterexample.trace
    assert [effect.broke for effect in rerun.effects()] == [False, True]


def test_verdict_message_states_search_bounds():
    result = retrylab.explore(
        make_checkout_scenario(claim_atomically), 1, faults=[*NETWORK_FAULTS, "stall"], stall=30
    )
    assert result.message == (
        "Held in all 11 schedules of up to 1 fault "
        "(only network faults, stall; a delay lasts 10 s; a stall lasts 30 s)."
    )


def test_explore_has_no_verdict_when_max_schedules_is_reached():
    result = retrylab.explore(make_checkout_scenario(claim_atomically), max_schedules=5)
    assert (result.ok, result.schedules, result.counterexample) == (False, 5, None)
    assert result.status == "no verdict"
    assert "no verdict" in result.message


def test_counterexample_plan_includes_seed_and_duration():
    async def scenario(world):
        await two_writes_scenario(world)
        assert world.now < 20

    result = retrylab.explore(scenario, faults=["stall"], stall=25, seed=7)
    plan = str(result.counterexample.plan)
    assert plan == "stall for 25s at agent redis INCRBY #1; seed 7"
    assert not retrylab.run(scenario, plan).ok


def test_explore_reports_leaked_state_as_nondeterminism():
    seen = set()

    async def claim_in_memory(redis, key):
        return key not in seen and not seen.add(key)

    result = retrylab.explore(make_checkout_scenario(claim_in_memory))
    assert not result.ok and result.counterexample is None
    assert "does not replay the same way" in result.message


@pytest.mark.parametrize(("command", "schedules"), [("get", 1 + 3 + 1), ("incr", 1 + 8 + 1)])
def test_explore_injects_faults_only_into_first_repeats_of_poll(command, schedules):
    async def scenario(world):
        async def main(process):
            for _ in range(8):
                await getattr(process.redis, command)("flag")

        await world.spawn("agent", main)

    result = retrylab.explore(scenario, 1, faults=["stall"])
    assert result.schedules == schedules
    assert ("polling" in result.message) == (command == "get")


def test_explore_injects_drop_store_reply_only_when_enabled():
    def increment_counter(process):
        return process.redis.incr("n")

    def list_dropped_replies(world):
        return [event for event in world.trace if event.fault == "drop-store-reply"]

    def make_scenario(faults):
        async def counter_scenario(world):
            await world.spawn("agent", increment_counter, faults=faults)
            assert await world.redis.get("n") == "1" or not list_dropped_replies(world)

        return counter_scenario

    assert retrylab.explore(make_scenario(["stall"]), 1).ok
    assert retrylab.explore(make_scenario(None), 1, faults="basic").ok
    for result in (
        retrylab.explore(make_scenario(None), 1),
        retrylab.explore(make_scenario(None), 1, faults=FAULTS),
        retrylab.explore(make_scenario(["drop-store-reply"]), 1),
        retrylab.explore(make_scenario(["drop-store-reply"]), 1, faults="basic"),
    ):
        assert str(result.counterexample.plan) == "drop-store-reply at agent redis INCRBY #1"


def test_site_kinds_are_intersection_of_service_and_client_faults():
    async def scenario(world):
        world.serve(
            "shop", make_shop_factory(claim_atomically), faults=["delay", "refuse", "crash"]
        )
        client = world.client("shop", faults=["delay", "duplicate"])
        await client.post("/charges", headers={"Idempotency-Key": "k"})

    kinds = [site.kinds for site in retrylab.run(scenario).sites if site.kinds]
    assert kinds == [("delay",), ("crash",), ("crash",), ("crash",)]


def test_explore_echoes_output_of_counterexample_only(capsys):
    async def scenario(world):
        await two_writes_scenario(world)
        print("mails:", len(world.effects()))
        assert len(world.effects()) == 1

    assert retrylab.explore(scenario).schedules > 3
    assert capsys.readouterr().out == "mails: 2\n"


def test_run_with_rates_is_seeded_and_returns_replayable_plan():
    scenario, rates = (
        make_checkout_scenario(claim_atomically, attempts=30),
        {"drop-response": 0.5, "refuse": 0.3},
    )
    runs = [retrylab.run(scenario, rates=rates, seed=seed) for seed in (1, 1, 2, 3)]
    assert runs[0].trace == runs[1].trace
    assert len({run.plan.faults for run in runs}) > 1
    assert retrylab.run(scenario, str(runs[3].plan)).trace == runs[3].trace


def test_run_produces_same_trace_in_subprocess():
    program = textwrap.dedent(f"""
        import runpy, retrylab
        names = runpy.run_path({__file__!r})
        plan = "duplicate at shop POST /charges; crash at shop effect charge #2; seed 3"
        run = retrylab.run(names["make_checkout_scenario"](names["check_then_set"]), plan)
    """)
    namespace = {}
    exec(program, namespace)
    child = subprocess.run(
        [sys.executable, "-c", program + "print(ascii(run.trace))"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert len(namespace["run"].trace) > 8
    assert child.stdout.strip() == ascii(namespace["run"].trace)


async def test_run_works_inside_running_event_loop_and_in_thread():
    task = asyncio.current_task()
    assert retrylab.run(two_writes_scenario).ok
    assert (await asyncio.to_thread(retrylab.run, two_writes_scenario)).ok
    assert asyncio.current_task() is task
