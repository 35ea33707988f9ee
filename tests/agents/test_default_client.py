"""Tests on redis-server with redis-py's defaults: ten resends, and an error on a full pool."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
from redis.exceptions import ResponseError

from retrylab.agents.approvals import Approvals, Waiting
from retrylab.agents.bus import Bus, DelegationFailed
from retrylab.agents.guardrails import audited, rate_limited
from retrylab.agents.loop import ToolError
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.notes import Notes
from retrylab.agents.threads import Thread

CALL = ToolCall(id="c1", name="refund", arguments={"cents": 900})


async def echo_body(value):
    return getattr(value, "body", "ran")


@asynccontextmanager
async def run_consumer(db, handle_entry=echo_body, **options):
    """Run a consumer with `handle_entry` for the block. Assert that one cancellation stops it."""
    options = {"group": "g", "worker": "w", "lease": 0.3} | options
    task = asyncio.create_task(Bus(db).consume("jobs", handle_entry, **options))
    try:
        async with asyncio.timeout(60):
            yield task
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=30)
    assert task.cancelled()


@pytest.fixture
async def db_with_0_1_records(make_default_redis):
    """Provide a Redis client whose server has records written by retrylab 0.1."""
    db = make_default_redis()
    stored = json.loads(Path(__file__).with_name("released_records.json").read_bytes())
    for name, record in stored.items():
        if isinstance(record, dict):
            await db.hset(name, mapping=record)
        else:
            for id, fields in record:
                await db.xadd(name, fields, id)
    await db.xgroup_create("bus:topic:jobs", "g", "$")
    return db


async def test_stores_read_version_0_1_records(db_with_0_1_records):
    bus, approvals = Bus(db_with_0_1_records), Approvals(db_with_0_1_records)
    assert await bus.delegate("jobs", {"n": 21}, key="good") == 42
    with pytest.raises(DelegationFailed, match="No such order"):
        await bus.delegate("jobs", {"n": 1}, key="bad")
    assert [entry.body for entry in await bus.read("jobs")] == [{"n": 21}, {"n": 1}]
    thread = await Thread.load(db_with_0_1_records, "ada")
    await thread.say("Refund A17.", key="m1")
    assert [message.calls for message in thread.messages] == [(), (CALL,)]
    assert await approvals.spend("paid", CALL, echo_body) == "re_1"
    assert await approvals.pending() == {"waiting": CALL}
    assert await Notes(db_with_0_1_records, "ada").read() == {"receipt": {"id": "re_1"}}


async def test_redrive_returns_true_when_resent(db_with_0_1_records, redis_proxy):
    bus = Bus(redis_proxy.redis)
    (letter,) = await bus.dead_letters("jobs")
    redis_proxy.drop_reply_to = "-- redrive"
    assert [await bus.redrive("jobs", letter) for _ in range(2)] == [True, False]
    async with run_consumer(db_with_0_1_records):
        assert await bus.delegate("jobs", {"n": 1}, key="bad") == {"n": 1}


@pytest.mark.parametrize("command", ["-- publish", "XGROUP", "XREADGROUP", "-- finish"])
async def test_bus_runs_task_once_when_command_is_resent(redis_proxy, command):
    bus, received, redis_proxy.drop_reply_to = Bus(redis_proxy.redis), asyncio.Queue(), command
    with pytest.raises(TimeoutError):
        await bus.delegate("jobs", 1, key="a", timeout=0.1)
    async with run_consumer(redis_proxy.redis, received.put):
        await bus.delegate("jobs", 1, key="a")
    assert received.qsize() == await redis_proxy.redis.xlen("bus:reply:jobs:a") == 1


@pytest.mark.parametrize("command_fragment", ["-- admit", "started", "finished"])
async def test_guardrails_count_and_audit_once_when_command_is_resent(
    redis_proxy, command_fragment
):
    db, redis_proxy.drop_reply_to = redis_proxy.redis, command_fragment
    limited_tool = rate_limited(echo_body, db, who="ada", calls=1, per=600)
    assert await audited(limited_tool, db, stream="audit", who="ada")(CALL) == "ran"
    assert [entry["event"] for _, entry in await db.xrange("audit")] == ["started", "finished"]
    with pytest.raises(ToolError, match="limit"):
        await limited_tool(CALL)


@pytest.mark.parametrize("command_fragment", ["-- decide", "-- spend", "-- record", "XADD"])
async def test_approvals_and_threads_tolerate_resent_commands(redis_proxy, command_fragment):
    approvals = Approvals(redis_proxy.redis)
    with pytest.raises(Waiting):
        await approvals.spend("refund", CALL, echo_body)
    redis_proxy.drop_reply_to = command_fragment
    assert await approvals.decide("refund", approve=True, by="Grace")
    assert await approvals.spend("refund", CALL, echo_body) == "ran"
    await Thread(redis_proxy.redis, "ada").say("Hello.", key="m1")
    assert len((await Thread.load(redis_proxy.redis, "ada")).messages) == 1


async def test_stores_wait_for_connection_when_pool_is_full(make_default_redis):
    db = make_default_redis(max_connections=2)

    async def use_all_stores(name):
        await Bus(db).publish("jobs", name, key=name)
        await (await Thread.load(db, name)).append(Message(role="user"))
        await Notes(db, "case").write(name, 1)
        with suppress(Waiting):
            await Approvals(db).spend(name, CALL, echo_body)
        limited_tool = rate_limited(echo_body, db, who=name, calls=1, per=60)
        await audited(limited_tool, db, stream="audit", who=name)(CALL)

    await asyncio.gather(*(use_all_stores(str(n)) for n in range(20)))
    stored_items = (
        await Bus(db).read("jobs"),
        await Notes(db, "case").read(),
        await Approvals(db).pending(),
    )
    assert [*map(len, stored_items), await db.xlen("audit")] == [20, 20, 20, 40]


async def test_delegate_callers_do_not_exhaust_pool_shared_with_worker(
    make_default_redis,
):
    db = make_default_redis()
    async with run_consumer(db):
        delegations = (Bus(db).delegate("jobs", n, key=str(n)) for n in range(150))
        assert await asyncio.gather(*delegations) == list(range(150))


async def test_blocking_read_is_shorter_than_socket_timeout(make_default_redis):
    db, block_times = make_default_redis(socket_timeout=1), asyncio.Queue()
    xread = db.xread

    def record_block_time(*args, **options):
        block_times.put_nowait(options["block"])
        return xread(*args, **options)

    db.xread = record_block_time
    async with run_consumer(db):
        await Bus(db).delegate("jobs", 1, key="a")
    assert await block_times.get() == 500


@pytest.mark.parametrize("worker_state", ["idle", "busy"])
@pytest.mark.parametrize("delete_command", ["FLUSHALL", "XGROUP DESTROY bus:topic:jobs g"])
async def test_consume_recreates_deleted_group(make_default_redis, delete_command, worker_state):
    db, group_deleted = make_default_redis(), asyncio.Event()

    async def delete_group():
        await db.execute_command(*delete_command.split())
        group_deleted.set()

    async def handle_entry(entry):
        if worker_state == "busy" and not group_deleted.is_set():
            await delete_group()
            await asyncio.sleep(0.15)  # Long enough for a renewal.
        return entry.body

    async with run_consumer(db, handle_entry):
        await Bus(db).publish("jobs", 1, key="before")
        while worker_state == "idle" and not (await db.info("clients"))["blocked_clients"]:
            await asyncio.sleep(0.01)
        await (delete_group() if worker_state == "idle" else group_deleted.wait())
        assert await Bus(db).delegate("jobs", 2, key="after") == 2


async def test_consume_raises_non_transient_redis_error(make_default_redis):
    db = make_default_redis()
    await db.set("bus:topic:jobs", "no stream")
    with pytest.raises(ResponseError, match="WRONGTYPE"):
        await Bus(db).consume("jobs", echo_body, group="g", worker="w")


@pytest.mark.parametrize("loop_iterations", range(1, 13))
async def test_single_cancellation_stops_consume_and_delegate(make_default_redis, loop_iterations):
    db = make_default_redis()
    await asyncio.gather(db.ping(), db.ping())
    async with run_consumer(db, lease=0.01):
        caller = asyncio.create_task(Bus(db).delegate("nobody", 1, key="a"))
        for _ in range(loop_iterations):
            await asyncio.sleep(0)
        caller.cancel()
    await asyncio.wait([caller], timeout=30)
    assert caller.cancelled()


async def test_consume_stops_if_handler_swallows_cancellation(make_default_redis):
    db, handler_started = make_default_redis(), asyncio.Event()

    async def swallow_cancellation(entry):
        handler_started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Future()

    await Bus(db).publish("jobs", 1, key="a")
    async with run_consumer(db, swallow_cancellation):
        await handler_started.wait()


async def test_consume_continues_after_task_group_error_in_handler(make_default_redis):
    async def handle_entry(entry):
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.to_thread(int, entry.body))
        return "ran"

    db = make_default_redis()
    async with run_consumer(db, handle_entry, max_deliveries=1):
        with pytest.raises(DelegationFailed):
            await Bus(db).delegate("jobs", "no number", key="a")
        assert await Bus(db).delegate("jobs", "1", key="b") == "ran"
