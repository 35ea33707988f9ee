import asyncio

import pytest

import retrylab
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.scripted import Call, scripted
from retrylab.agents.threads import Conflict, Thread

MODEL = scripted(Call("refund", {"cents": 500}), Call("email"), "Refunded")


async def run_worker(process):
    async def call_tool(call):
        await process.effect("call", tool=call.name, key=call.id)

    while True:
        try:
            thread = await Thread.load(process.redis, "t")
            await thread.say("Refund me", key="m1")
            return await thread.run(MODEL, call_tool)
        except Conflict:
            await asyncio.sleep(0.1)


async def assert_thread_completed(redis, calls):
    assert sorted(tool for tool, _ in {(call["tool"], call["key"]) for call in calls}) == [
        "email",
        "refund",
    ]
    messages = (await Thread.load(redis, "t")).messages
    assert len(messages) == 6 and messages[-1].content == "Refunded"


async def test_thread_resumes_after_crash_at_any_step(db, crash_at_each_step):
    crash_count = 0
    async for calls in crash_at_each_step(run_worker, db.ping):
        await assert_thread_completed(db, calls)
        crash_count += 1
    assert crash_count == 9


def test_concurrent_workers_produce_one_history_and_one_key_per_call():
    async def run_concurrent_workers(world):
        answers = await asyncio.gather(
            world.spawn("one", run_worker), world.spawn("two", run_worker)
        )
        assert answers == ["Refunded", "Refunded"]
        await assert_thread_completed(world.redis, world.effects())

    result = retrylab.explore(run_concurrent_workers, max_faults=2)
    assert result.ok and result.schedules > 100, result.message


async def test_say_raises_conflict_for_stale_writer(db):
    first, second = await Thread.load(db, "t"), await Thread.load(db, "t")
    await first.say("Yes", key="m1")
    with pytest.raises(Conflict, match="message 1 of thread 't'"):
        await second.say("Yes", key="m2")
    assert (second.messages, await db.xlen("thread:t")) == ([], 1)
    assert (await Thread.load(db, "u")).messages == []


async def test_append_tolerates_resent_command(db):
    xadd = db.xadd

    async def send_xadd_twice(*arguments, **options):
        await xadd(*arguments, **options)
        await xadd(*arguments, **options)

    db.xadd = send_xadd_twice
    await (await Thread.load(db, "t")).append(Message(role="system", content="Be brief"))
    assert await db.xlen("thread:t") == 1


async def test_say_deduplicates_by_key(db):
    for key in ("m1", "m1", "m2"):
        thread = await Thread.load(db, "t")
        await thread.say("Yes", key=key)
    assert len(thread.messages) == 2
    with pytest.raises(ValueError, match="different message"):
        await thread.say("No", key="m1")


async def test_say_raises_conflict_while_call_is_unanswered(db):
    thread = await Thread.load(db, "t")
    await thread.append(Message(role="assistant", calls=(ToolCall(id="1", name="refund"),)))
    with pytest.raises(Conflict, match=r"refund\(\) has no result"):
        await thread.say("Hello?", key="m2")
    await thread.append(Message(role="tool", call_id="1", content="unknown", error=True))
    await thread.say("Hello?", key="m2")


async def test_load_rejects_trimmed_or_newer_thread(db):
    thread = await Thread.load(db, "t")
    for key in "ab":
        await thread.say("Yes", key=key)
    await db.xdel("thread:t", "1-0")
    with pytest.raises(ValueError, match="message 1 is missing"):
        await Thread.load(db, "t")
    await db.xadd("thread:u", {"v": "2"}, id="1-0")
    with pytest.raises(ValueError, match="format 2"):
        await Thread.load(db, "u")
