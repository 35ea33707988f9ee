import asyncio

import pytest

import retrylab
from retrylab.agents.approvals import Approvals, Waiting
from retrylab.agents.loop import ToolError
from retrylab.agents.model import ToolCall
from retrylab.agents.scripted import Call, scripted
from retrylab.agents.threads import Conflict, Thread


def make_refund_call(id="1", cents=500):
    return ToolCall(id=id, name="refund", arguments={"cents": cents})


async def raise_unexpected_call(key):
    pytest.fail("perform was called without a valid approval")


async def request_approval(db, approve=None, **options):
    approvals = Approvals(db, **options)
    with pytest.raises(Waiting, match="cents=500"):
        await approvals.spend("A17", make_refund_call(), raise_unexpected_call)
    assert await approvals.pending() == {"A17": make_refund_call()}
    if approve is not None:
        assert await approvals.decide("A17", approve=approve, by="Grace") is approve
        assert await approvals.pending() == {}
    return approvals


async def test_spend_returns_stored_result_for_new_call_id(db):
    approvals = await request_approval(db, True)
    assert await approvals.spend("A17", make_refund_call(), lambda key: asyncio.sleep(0, [1])) == [
        1
    ]
    await approvals.decide("A17", approve=True, by="Grace")
    assert await Approvals(db).spend("A17", make_refund_call("2"), raise_unexpected_call) == [1]
    with pytest.raises(Waiting):
        await approvals.spend("A18", make_refund_call("3"), raise_unexpected_call)


async def test_spend_rejects_second_call_id_while_running(db):
    approvals = await request_approval(db, True)

    async def perform_payment(key):
        with pytest.raises(ToolError, match="Another call"):
            await approvals.spend("A17", make_refund_call("2"), raise_unexpected_call)
        return "paid"

    assert await approvals.spend("A17", make_refund_call(), perform_payment) == "paid"


async def test_spend_rejects_different_arguments(db):
    approvals = await request_approval(db, True)
    with pytest.raises(ToolError, match=r"does not cover refund\(cents=5000\)"):
        await approvals.spend("A17", make_refund_call(cents=5000), raise_unexpected_call)


async def test_decide_cannot_override_denial(db):
    approvals = await request_approval(db, False)
    assert await approvals.decide("A17", approve=True, by="Ada") is False
    with pytest.raises(ToolError, match="Grace denied"):
        await approvals.spend("A17", make_refund_call("2"), raise_unexpected_call)


async def test_spend_stores_and_replays_tool_error(db):
    async def decline_payment(key):
        raise ToolError("Card closed")

    approvals = await request_approval(db, True)
    for perform_payment in (decline_payment, raise_unexpected_call):
        with pytest.raises(ToolError, match="Card closed"):
            await approvals.spend("A17", make_refund_call(), perform_payment)


async def test_unused_approval_expires_and_returns_to_pending(db):
    await request_approval(db, True, valid_for=0.001)
    await asyncio.sleep(0.01)
    await request_approval(db)


async def test_spend_retries_unknown_outcome_with_same_key_after_expiry(db):
    approvals, keys = await request_approval(db, True), []

    async def raise_timeout(key):
        keys.append(key)
        raise TimeoutError

    for _ in range(2):
        with pytest.raises(TimeoutError):
            await approvals.spend("A17", make_refund_call(), raise_timeout)
        await db.hset("approval:intent:A17", "lapses", 0)
    assert keys[0] == keys[1]


async def test_decide_rejects_unrequested_intent_and_non_boolean_approve(db):
    with pytest.raises(LookupError, match="A17"):
        await Approvals(db).decide("A17", approve=True, by="Grace")
    with pytest.raises(TypeError, match="True or False"):
        await (await request_approval(db)).decide("A17", approve="no", by="Grace")


async def test_spend_rejects_newer_format_without_modifying_record(db):
    approvals = await request_approval(db, True)
    await db.hset("approval:intent:A17", "v", "2")
    with pytest.raises(ValueError, match="format 2"):
        await approvals.spend("A17", make_refund_call(), raise_unexpected_call)
    assert await db.hget("approval:intent:A17", "status") == "approved"


async def run_worker(process):
    """Run a model that issues the refund twice, and approve every approval request."""
    approvals = Approvals(process.redis)

    async def call_tool(call):
        return await approvals.spend("A17", call, lambda key: process.effect("pay", key=key))

    while True:
        try:
            thread = await Thread.load(process.redis, "t")
            await thread.say("Refund me", key="m1")
            return await thread.run(scripted(Call("refund", repeats=1, retries=0)), call_tool)
        except Waiting as waiting:
            await approvals.decide(waiting.intent, approve=True, by="Grace")
        except Conflict:
            await asyncio.sleep(0.1)


async def test_approval_is_spent_once_after_crash_at_any_step(db, crash_at_each_step):
    crash_count = 0
    async for calls in crash_at_each_step(run_worker, db.ping):
        assert len({call["key"] for call in calls}) == 1
        assert (await Thread.load(db, "t")).messages[-1].content == "Done."
        crash_count += 1
    assert crash_count == 14


def test_approval_is_spent_once_by_two_workers_under_crashes_and_stalls():
    async def run_two_workers(world):
        answers = await asyncio.gather(
            world.spawn("one", run_worker), world.spawn("two", run_worker)
        )
        assert answers == ["Done.", "Done."]
        assert len({effect["key"] for effect in world.effects()}) == 1

    result = retrylab.explore(run_two_workers, max_faults=1)
    assert result.ok and result.schedules > 30, result.message
