"""Tests of `open_challenge`. tests/browser/test_incidents_page.py tests it in JupyterLab."""

import asyncio

import pytest

from retrylab import views
from retrylab.views import challenge

CRASH_PLAN = "crash at agent redis SET #1"


async def send_mail_once(process):
    if not await process.redis.get("sent"):
        await process.effect("mail")
        await process.redis.set("sent", 1)


def create_scenario(min_count=1, max_count=1):
    async def check_mail(world):
        await world.spawn("agent", send_mail_once)
        assert min_count <= len(world.effects("mail")) <= max_count, "Wrong mail count."

    return check_mail


def get_verdict(viewer):
    return viewer.render_snapshot().text.splitlines()[0]


@pytest.fixture(autouse=True)
def _reset_last_plans(monkeypatch):
    monkeypatch.setattr(challenge, "_last_plan_by_name", {})


def test_failing_challenge_hides_counterexample_until_checkbox_is_set():
    viewer = views.open_challenge(create_scenario())
    assert get_verdict(viewer).startswith("Not fixed: 1 fault can break this code.")
    assert "crash" not in str(viewer._repr_mimebundle_())
    assert (viewer.state.scene["searches"], viewer.state.scene["isMapHidden"]) == (False, True)
    viewer.reveal_checkbox.value = True
    assert (viewer.state.scene["searches"], viewer.state.scene["isMapHidden"]) == (True, False)
    viewer.handle_request({"do": "search"})
    assert str(viewer.plan) == CRASH_PLAN


def test_fixed_challenge_keeps_last_plan_and_shows_fault_map():
    views.open_challenge(create_scenario()).handle_request({"do": "plan", "text": CRASH_PLAN})
    viewer = views.open_challenge(create_scenario(max_count=2))
    assert get_verdict(viewer).startswith("Fixed. Held in all")
    assert str(viewer.plan) == CRASH_PLAN
    assert not viewer.state.scene["isMapHidden"]


def test_challenge_that_breaks_without_faults_discards_last_plan():
    views.open_challenge(create_scenario()).handle_request({"do": "plan", "text": CRASH_PLAN})
    viewer = views.open_challenge(create_scenario(min_count=2, max_count=2))
    assert get_verdict(viewer) == "Not fixed: this code breaks the rule with no faults."
    assert (len(viewer.plan), viewer.run.message) == (0, "Wrong mail count.")


def test_verdict_mentions_edit_if_counterexample_needs_longer_stall():
    async def use_lease(process):
        await process.redis.set("lease", 1, ex=30)
        return await process.redis.get("lease")

    async def check_lease(world):
        assert await world.spawn("agent", use_lease, faults=["stall"])

    assert "Press Edit to set a duration" in get_verdict(views.open_challenge(check_lease))


def test_search_without_verdict_is_not_reported_as_fixed():
    async def start_subprocess(world):
        await asyncio.create_subprocess_exec("true")

    assert "no verdict" in get_verdict(views.open_challenge(start_subprocess)).lower()


def test_max_faults_below_one_is_rejected():
    with pytest.raises(ValueError, match="max_faults must be at least 1, got 0"):
        views.open_challenge(create_scenario(), max_faults=0)
