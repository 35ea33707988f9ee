import asyncio
import itertools
import math
from contextlib import suppress

import pytest
from pydantic import BaseModel
from redis.asyncio import Redis
from redis.exceptions import ConnectionError

import retrylab
from retrylab.agents.guardrails import audited, rate_limited, stop_repeats, validated
from retrylab.agents.loop import ToolError, run_agent
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.scripted import Call, scripted
from retrylab.tools import tool

CALL = ToolCall(id="1", name="refund", arguments={"cents": "900"})


class Receipt(BaseModel):
    number: int


@tool(kind="stateless-write")
async def refund(context, cents: int, currency: str = "EUR") -> Receipt: ...


class ToolSpy(list):
    """A `CallTool` that records its calls, and cycles through `results`, raising exceptions."""

    def __init__(self, *results):
        self.results = itertools.cycle(results or [None])

    async def __call__(self, call):
        self.append(call)
        result = next(self.results)
        if isinstance(result, Exception):
            raise result
        return result


async def test_validated_coerces_arguments_and_drops_undeclared_result_fields():
    spy = ToolSpy({"number": "7", "card": "4000"})
    assert await validated(spy, [refund])(CALL) == {"number": 7}
    assert (spy[0].id, spy[0].arguments) == ("1", {"cents": 900, "currency": "EUR"})


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"name": "wipe"}, "no tool 'wipe', only refund"),
        ({"arguments": {"cents": "lots"}}, "cents"),
        ({"arguments": {"cents": 1, "force": True}}, "force"),
    ],
)
async def test_validated_rejects_invalid_call_before_running_tool(overrides, expected_message):
    spy = ToolSpy()
    with pytest.raises(ToolError, match=expected_message):
        await validated(spy, [refund])(CALL.model_copy(update=overrides))
    assert not spy


async def test_validated_withholds_malformed_result_and_reports_that_tool_ran():
    with pytest.raises(ToolError, match="refund ran") as raised:
        await validated(ToolSpy({"number": "secret"}), [refund])(CALL)
    assert "secret" not in str(raised.value)


def test_rate_limited_slides_window_and_ignores_rejected_calls():
    async def run_sliding_window_scenario(world):
        admitted_times = []
        for call_time in (0, 50, 55, 59, 61, 62, 111):
            await asyncio.sleep(call_time - world.now)
            with suppress(ToolError):
                await rate_limited(ToolSpy(), world.redis, who="ada", calls=2, per=60)(CALL)
                admitted_times.append(call_time)
        await asyncio.sleep(61)
        return admitted_times, await world.redis.keys()

    assert retrylab.run(run_sliding_window_scenario).value == ([0, 50, 61, 111], [])


def test_effects_are_rate_limited_and_audited_under_crashes():
    async def run_guarded_agent(world):
        async def run_agent_process(process):
            call_tool = audited(lambda call: process.effect("x"), process.redis, stream="a", who="")
            call_tool = rate_limited(call_tool, process.redis, who="ada", calls=2, per=60)
            await run_agent(scripted(Call("x", repeats=3, retries=0)), call_tool, "Go.")

        await world.spawn("agent", run_agent_process)
        events = [entry["event"] for _, entry in await world.redis.xrange("a")]
        assert events.count("finished") <= len(world.effects()) <= events.count("started") <= 2
        return len(world.effects())

    assert retrylab.run(run_guarded_agent).value == 2
    result = retrylab.explore(run_guarded_agent, faults=["crash"])
    assert result.ok and result.schedules > 20, result.message


@pytest.mark.parametrize(
    "guard",
    [
        lambda spy, redis: audited(spy, redis, stream="a", who="ada"),
        lambda spy, redis: rate_limited(spy, redis, who="ada", calls=1, per=1),
    ],
)
def test_guardrail_does_not_call_tool_if_redis_fails(guard):
    spy = ToolSpy()

    async def run_redis_failure_scenario(world):
        async def run_agent_process(process):
            with pytest.raises(ConnectionError):
                await guard(spy, process.redis)(CALL)

        await world.spawn("agent", run_agent_process)

    assert (
        retrylab.run(run_redis_failure_scenario, "drop-store-reply at agent redis EVAL").ok
        and not spy
    )


async def test_rate_limited_and_audited_support_redis_server(redis_url):
    async with Redis.from_url(redis_url, decode_responses=True) as redis:
        spy = ToolSpy("ok")
        ada, grace = (rate_limited(spy, redis, who=who, calls=3, per=600) for who in "ag")
        results = await asyncio.gather(*(ada(CALL) for _ in range(8)), return_exceptions=True)
        assert results.count("ok") == len(spy) == 3
        assert await audited(grace, redis, stream="audit", who="grace")(CALL) == "ok"
        with pytest.raises(ToolError, match=r"room again in \d+ s"):
            await audited(ada, redis, stream="audit", who="ada")(CALL)
        audit_entries = [entry for _, entry in await redis.xrange("audit")]
    assert [entry["event"] for entry in audit_entries] == [
        "started",
        "finished",
        "started",
        "error",
    ]
    assert audit_entries[0]["run"] == audit_entries[1]["run"] != audit_entries[2]["run"]
    assert (audit_entries[0]["detail"], audit_entries[1]["detail"]) == ('{"cents":"900"}', '"ok"')


@pytest.mark.parametrize(("calls", "per"), [(0, 1), (1, 0), (1, math.nan), (1, math.inf)])
def test_rate_limited_rejects_invalid_limit(calls, per):
    with pytest.raises(ValueError, match="calls must be at least 1"):
        rate_limited(ToolSpy(), None, who="ada", calls=calls, per=per)


@pytest.mark.parametrize(
    ("results", "options", "calls"),
    [
        (["pending"], {}, 2),
        (["pending"], {"times": 4}, 4),
        ([ToolError("no")], {}, 2),
        (["queued", "busy"], {}, 3),
        (range(9), {"writes": ["refund"]}, 2),
    ],
)
async def test_stop_repeats_ends_loop_with_final_answer(results, options, calls):
    spy = ToolSpy(*results)
    model = stop_repeats(scripted(Call("refund", repeats=math.inf, retries=9)), **options)
    log = await run_agent(model, spy, "Go.")
    assert len(spy) == calls and "repeating refund" in log[-1].content


async def test_stop_repeats_allows_changed_results_arguments_or_request():
    polling_model = stop_repeats(scripted(Call("poll", repeats=6)))
    assert (await run_agent(polling_model, ToolSpy(*range(9)), "Go."))[-1].content == "Done."
    varying_model = stop_repeats(scripted(*(Call("refund", {"n": n}, repeats=1) for n in range(4))))
    log = await run_agent(varying_model, ToolSpy(), "Go.")
    log = await run_agent(varying_model, ToolSpy(), [*log, Message(role="user", content="Again.")])
    assert [message.content for message in log].count("Done.") == 2


def test_rate_limited_counts_stacked_limits_separately():
    async def run_stacked_limits_scenario(world):
        per_second = rate_limited(ToolSpy(), world.redis, who="ada", calls=1, per=1)
        call_tool = rate_limited(per_second, world.redis, who="ada", calls=3, per=3600)
        for _ in range(3):
            await call_tool(CALL)
            await asyncio.sleep(2)
        with pytest.raises(ToolError, match="3 calls in 3600 s"):
            await call_tool(CALL)

    run = retrylab.run(run_stacked_limits_scenario)
    assert run.ok, run.message


async def test_rate_limited_counts_version_0_1_entries(db):
    seconds, _ = await db.time()
    await db.zadd("rate:ada", {"earlier call": seconds * 1000})
    call_tool = rate_limited(ToolSpy(), db, who="ada", calls=2, per=600)
    await call_tool(CALL)
    with pytest.raises(ToolError, match="limit"):
        await call_tool(CALL)
