import uuid

import pytest

import retrylab
from retrylab import Plan, PlanError


def make_mail_scenario(preceding_keys=(), key="sent:ada"):
    async def main(process):
        for preceding_key in preceding_keys:
            await process.redis.set(preceding_key, 1)
        if not await process.redis.get(key):
            await process.effect("mail")
            await process.redis.set(key, 1)

    async def scenario(world):
        await world.spawn("agent", main)
        assert len(world.effects("mail")) == 1

    return scenario


def test_pinned_plan_reproduces_failure_after_unrelated_command_is_added():
    counterexample = retrylab.explore(make_mail_scenario(), 1).counterexample
    assert str(counterexample.plan) == "crash at agent redis SET #1"
    assert str(counterexample.pinned) == "crash at agent redis SET sent:ada #1"
    changed = make_mail_scenario(preceding_keys=["metrics"])
    assert retrylab.run(changed, counterexample.plan).ok
    rerun = retrylab.run(changed, str(counterexample.pinned))
    assert not rerun.ok
    assert rerun.plan == rerun.pinned == counterexample.pinned


@pytest.mark.parametrize(
    "key", ["a b", "a;b#2", "[x]?", "{tag}:*", "é\n", f"k:{uuid.UUID(int=7)}", "k" * 5000, " ", "7"]
)
def test_pinned_plan_round_trips_with_special_characters_in_key(key):
    scenario = make_mail_scenario(["other", "other"], key)
    counterexample = retrylab.explore(scenario, 1, faults=["crash"]).counterexample
    assert Plan.parse(str(counterexample.pinned)) == counterexample.pinned
    assert retrylab.run(scenario, str(counterexample.pinned)).trace == counterexample.trace


def test_key_wildcard_counts_only_matching_keys():
    scenario = make_mail_scenario(["sent:bob", "metrics"])
    assert retrylab.run(scenario, "crash at agent redis SET sent:* #1").ok
    assert not retrylab.run(scenario, "crash at agent redis SET sent:* #2").ok


def test_pinned_plan_uses_keys_of_scripts_transactions_and_stream_reads():
    async def main(process):
        await process.redis.eval("return 1", 2, "lock", "fence", "argument")
        await process.redis.pipeline().incr("balance").set("done", 1).execute()
        await process.redis.xread({"jobs": 0}, count=1)

    async def scenario(world):
        await world.spawn("w", main)

    plan = "stall at w redis EVAL; stall at w redis MULTI; stall at w redis XREAD"
    pinned = retrylab.run(scenario, plan).pinned
    assert [fault.step.what.split()[2] for fault in pinned] == ["lock", "balance", "jobs"]
    later_keys = "stall at w redis EVAL fence; stall at w redis MULTI done"
    assert len(retrylab.run(scenario, later_keys).plan) == 2


def test_pinned_plan_raises_plan_error_when_key_is_never_accessed():
    with pytest.raises(PlanError, match=r"(?s)never reached.*redis SET #1  \(key mailed:ada\)"):
        retrylab.run(make_mail_scenario(key="mailed:ada"), "crash at agent redis SET sent:ada #1")
