import asyncio
import linecache

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab


def make_job_scenario(main, *effects):
    async def scenario(world):
        await world.spawn("agent", main)
        for name in effects:
            assert len(world.effects(name)) == 1, f"{len(world.effects(name))} of {name}."

    return scenario


def make_shop_scenario(handle, attempts=8):
    def make_app(process):
        async def handle_request(request):
            return JSONResponse({}, await handle(process) or 200)

        return Starlette(routes=[Route("/", handle_request, methods=["POST"])])

    async def scenario(world):
        world.serve("shop", make_app, instances=2)
        for remaining_attempts in reversed(range(attempts)):
            try:
                (await world.client("shop").post("/")).raise_for_status()
                break
            except httpx.HTTPError:
                if not remaining_attempts:
                    raise
                await asyncio.sleep(1)
        await world.settle()
        assert len(world.effects("charge")) == 1

    return scenario


async def set_marker(process, key):
    await process.redis.set(key, 1)


async def charge_and_mail(process):
    if not await process.redis.exists("charged"):
        await process.effect("charge")
        await process.redis.incr("takings")
        await set_marker(process, "charged")
    if not await process.redis.exists("mailed"):
        await process.effect("mail")
        await set_marker(process, "mailed")


TWO_BUG_SCENARIO = make_job_scenario(charge_and_mail, "charge", "mail")
CHARGE_PLAN, MAIL_PLAN = "crash at agent redis INCRBY #1", "crash at agent redis SET #2"


def list_plan_texts(runs):
    return [str(run.plan) for run in runs]


def test_keep_going_lists_each_crash_window_once():
    result = retrylab.explore(TWO_BUG_SCENARIO, keep_going=True)

    assert (result.status, list_plan_texts(result.counterexamples)) == (
        "broke",
        [CHARGE_PLAN, MAIL_PLAN],
    )
    assert result.counterexample is result.counterexamples[0]
    assert list(map(str, result.counterexample.also)) == [
        "crash at agent redis SET #1",
        "drop-store-reply at agent redis INCRBY #1",
        "terminate at agent redis INCRBY #1",
        "drop-store-request at agent redis INCRBY #1",
        "terminate at agent redis SET #1",
        "drop-store-request at agent redis SET #1",
    ]
    assert result.message.startswith(f"Found 2 distinct failures in all {result.schedules} sch")
    for run in result.counterexamples:
        assert run and retrylab.run(TWO_BUG_SCENARIO, run.plan).trace == run.trace
        assert linecache.getline(*run.where).strip().startswith("assert len(")


def test_failure_list_shows_source_in_text_and_escapes_html():
    async def scenario(world):
        await world.spawn("agent", charge_and_mail)
        assert len(world.effects()) == 2, "<b>Twice</b>"

    result = retrylab.explore(scenario, 1, keep_going=True)
    text, html = repr(result), result._repr_html_()
    for expected_text in ("at agent redis SET mailed #1", "redis.incr(", "test_failures.py, line "):
        assert expected_text in text and expected_text in html
    assert html.count("<img") == 2 and "<b>" not in html


def test_counterexamples_has_only_first_failure_by_default_and_is_empty_when_held():
    assert list_plan_texts(retrylab.explore(TWO_BUG_SCENARIO).counterexamples) == [CHARGE_PLAN]
    held = retrylab.explore(TWO_BUG_SCENARIO, faults=["stall"], keep_going=True)
    assert held.counterexamples == []
    assert held.message == retrylab.explore(TWO_BUG_SCENARIO, faults=["stall"]).message


def test_grouping_separates_failures_with_different_callers_of_one_helper():
    async def main(process):
        if not await process.redis.exists("deposit"):
            await process.effect("charge")
            await set_marker(process, "deposit")
        if not await process.redis.exists("balance"):
            await process.effect("charge")
            await set_marker(process, "balance")

    async def scenario(world):
        await world.spawn("agent", main)
        assert len(world.effects()) == 2

    result = retrylab.explore(scenario, allow="crash at agent redis SET #1")
    assert list_plan_texts(result.counterexamples) == ["crash at agent redis SET #2"]


def test_grouping_merges_failures_from_iterations_of_one_loop():
    async def main(process):
        for order in range(3):
            if not await process.redis.exists(order):
                await process.effect("charge", order=order)
                await set_marker(process, order)

    async def scenario(world):
        await world.spawn("agent", main)
        assert len(world.effects()) == 3, [effect["order"] for effect in world.effects()]

    assert len(retrylab.explore(scenario, keep_going=True).counterexamples) == 1


def test_grouping_separates_race_from_crash_for_same_assertion():
    result = retrylab.explore(
        make_shop_scenario(charge_and_mail), 1, allow=["crash at shop redis SET"], keep_going=True
    )
    assert list_plan_texts(result.counterexamples) == [
        "duplicate at shop POST / #1",
        "stall at shop effect charge #1",
        "outage at shop POST / #1",
    ]


def test_grouping_lists_retry_exhaustion_once_per_exception_class():
    async def charge_once(process):
        if await process.redis.set("key", 1, nx=True):
            await process.effect("charge")

    result = retrylab.explore(
        make_shop_scenario(charge_once, attempts=2), faults="basic", keep_going=True
    )
    errors = [run.error for run in result.counterexamples]
    assert len(errors) == len(set(errors)) == 5


def test_explore_returns_held_and_lists_failures_when_all_are_allowed():
    result = retrylab.explore(TWO_BUG_SCENARIO, allow=[CHARGE_PLAN, retrylab.Plan.parse(MAIL_PLAN)])
    assert result.ok and result.counterexample is None and not result.unmatched
    assert list_plan_texts(result.allowed) == [CHARGE_PLAN, MAIL_PLAN]
    assert "but for 2 allowed failures.\n" in repr(result)
    assert "Allowed, under `crash at agent redis SET mailed #1`: 2 of mail." in repr(result)


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize("entry", [CHARGE_PLAN, "crash at agent redis SET charged"])
def test_allow_entry_matches_only_its_failure_group(entry, keep_going):
    result = retrylab.explore(TWO_BUG_SCENARIO, allow=[entry], keep_going=keep_going)
    assert (list_plan_texts(result.allowed), list_plan_texts(result.counterexamples)) == (
        [CHARGE_PLAN],
        [MAIL_PLAN],
    )


def test_explore_extends_allowed_failure_to_find_new_failure():
    async def main(process):
        if await process.redis.set("begun", 1, nx=True):
            await process.effect("charge")
        elif not await process.redis.exists("alerted"):
            await process.effect("alert")
            await set_marker(process, "alerted")

    async def scenario(world):
        await world.spawn("agent", main, faults=["crash"])
        assert world.effects("charge") or len(world.effects("alert")) == 1, "Alerted twice."
        assert world.effects("charge"), "Never charged."

    result = retrylab.explore(scenario, allow=["crash at agent effect charge"])
    assert list_plan_texts(result.allowed) == ["crash at agent effect charge #1"]
    assert result.counterexample.message == "Alerted twice."


@pytest.mark.parametrize(
    "entry", ["stall for 1min at agent effect a", "stall at agent effect a; stall at agent return"]
)
def test_allow_does_not_cover_failure_with_fewer_or_shorter_faults(entry):
    async def scenario(world):
        await world.spawn("agent", lambda process: process.effect("a"))
        assert world.now < 5

    assert not retrylab.run(scenario, entry).ok
    assert len(retrylab.explore(scenario, allow=[entry]).counterexample.plan) == 1


def test_allow_dict_requires_text_in_failure_message():
    assert retrylab.explore(
        TWO_BUG_SCENARIO, 1, allow={CHARGE_PLAN: "of charge", MAIL_PLAN: "of mail"}
    ).ok
    result = retrylab.explore(
        TWO_BUG_SCENARIO, 1, allow={CHARGE_PLAN: "of charge", MAIL_PLAN: "of charge"}
    )
    assert list_plan_texts(result.counterexamples) == [MAIL_PLAN]


@pytest.mark.parametrize("stale", ["crash at agent effect mail #1", "crash at agent redis DEL #1"])
def test_allow_warns_about_unmatched_entry(stale):
    with pytest.warns(UserWarning, match="matches no failure") as recorded_warnings:
        result = retrylab.explore(TWO_BUG_SCENARIO, 1, allow=[CHARGE_PLAN, MAIL_PLAN, stale])
    assert result.ok and list(map(str, result.unmatched)) == [stale]
    assert f"`{stale}` is in `allow`, but matches no failure." in result.message
    assert recorded_warnings[0].filename == __file__


def test_allow_rejects_invalid_plan_text():
    with pytest.raises(retrylab.PlanError, match="Cannot parse"):
        retrylab.explore(TWO_BUG_SCENARIO, allow=["the known one"])


def test_max_schedules_marks_failure_list_incomplete_and_prevents_held_verdict():
    result = retrylab.explore(TWO_BUG_SCENARIO, keep_going=True, max_schedules=10)
    assert list_plan_texts(result.counterexamples) == [CHARGE_PLAN]
    assert "there may be more. Stopped at the budget" in result.message
    assert "None had failed" not in result.message
    assert (
        retrylab.explore(TWO_BUG_SCENARIO, allow=[CHARGE_PLAN], max_schedules=10).status
        == "no verdict"
    )


def test_keep_going_continues_after_unsupported_run_without_held_status():
    async def scenario(world):
        await TWO_BUG_SCENARIO(world)
        if world.now > 5:
            await world.client("nowhere").get("/")

    result = retrylab.explore(scenario, 1, keep_going=True)
    assert list_plan_texts(result.counterexamples) == [CHARGE_PLAN, MAIL_PLAN]
    assert "No verdict in schedule 2" in result.message
    limited = retrylab.explore(scenario, 1, keep_going=True, allow=[CHARGE_PLAN, MAIL_PLAN])
    assert limited.status == "no verdict"


def test_keep_going_returns_no_counterexamples_on_leaked_state():
    runs = []

    async def scenario(world):
        runs.append(await world.spawn("agent", charge_and_mail))
        assert len(runs) < 4

    result = retrylab.explore(scenario, 1, keep_going=True)
    assert (result.status, result.counterexamples) == ("no verdict", [])
