"""Test every solution that uses Redis on a real server, through `Redis(host, port)`.

`check_<exercise>` runs once without a fault, and then once per round trip with that round trip's
reply dropped, which makes the default client resend the command.
"""

import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from redis.exceptions import ResponseError

from retrylab.agents.loop import ToolError
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.scripted import Call, scripted
from retrylab.tools import lab, tool_app

SOLUTIONS_DIRECTORY = Path(__file__).parents[2] / "solutions"


def load_redis_solutions():
    """Return the source of each solution that has a `redis` parameter, by exercise name.

    The source is the notebook's import cell followed by the solution's cell.
    """
    sources = {}
    for path in sorted(SOLUTIONS_DIRECTORY.glob("*.ipynb")):
        cells = json.loads(path.read_bytes())["cells"]
        code_cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        for source in code_cells:
            for name in re.findall(r'(?m)^retrylab\.check\("(\w+)"\)', source):
                if re.search(rf"def {name}\([^)]*\bredis\b", source):
                    sources[name] = code_cells[0] + "\n" + source.rpartition("retrylab.check(")[0]
    return sources


def make_recording_stub(calls, result):
    """Return an async function that appends its arguments to `calls` and returns `result`."""

    async def record_call(*args, **kwargs):
        calls.append((*args, *kwargs.values()))
        return result

    return record_call


async def check_handle_once(answer, redis):
    calls = []
    perform = make_recording_stub(calls, {"id": 1})
    for _ in range(2):
        assert await answer(redis, "acme", "k", {"cents": 5}, perform) == (200, {"id": 1})
    assert await answer(redis, "acme", "k", {"cents": 6}, perform) == (422, {})
    assert len(calls) == 1


async def check_credit_once(answer, redis):
    assert [await answer(redis, key, "ada", 10**15) for key in "aba"] == [1e15, 2e15, 1e15]
    assert await redis.get("balance:ada") == str(2 * 10**15)


async def check_pay_through_once(answer, redis):
    posts = []
    provider = SimpleNamespace(post=make_recording_stub(posts, httpx.Response(201, json={"id": 1})))
    for _ in range(2):
        assert await answer(redis, provider, "k", 5) == (200, {"id": 1})
    assert len(posts) == 1


async def check_externalize_cart(answer, redis):
    assert await answer(redis, "open", "c", None, None) == []
    assert await answer(redis, "add", "c", 10, "tea") == ["tea"]
    assert await answer(redis, "add", "c", 9, "jam") == ["jam", "tea"]
    assert 0 < await redis.ttl("cart:c") <= 1800
    await answer(redis, "close", "c", None, None)
    assert await answer(redis, "add", "c", 1, "tea") is None


async def check_cached_setup(answer, redis):
    build_calls = []
    build = make_recording_stub(build_calls, {})
    # The timeout is below the lock's TTL, so an answer that waits for its own lock fails.
    async with asyncio.timeout(8):
        for _ in range(2):
            assert await answer(redis, "acme", "prices", "1", build) == {}
    assert len(build_calls) == 1


async def check_consume_safely(answer, redis):
    """Check that a crashed worker's job is claimed from beyond the scan limit of one XAUTOCLAIM."""
    setup = redis.pipeline().xgroup_create("jobs", "workers", "0", mkstream=True)
    for n in range(1, 15):
        setup.xadd("jobs", {"n": n}, f"{n}-0")
    setup.xreadgroup("workers", "other", {"jobs": ">"})
    setup.xclaim("jobs", "workers", "dead", 0, ["13-0"], idle=60_000, retrycount=3)
    setup.xclaim("jobs", "workers", "dead", 0, ["14-0"], idle=60_000, retrycount=1)
    await setup.execute()

    handled_jobs = asyncio.Queue()
    worker = asyncio.create_task(answer(redis, "w", lambda key, fields: handled_jobs.put(fields)))
    try:
        assert await asyncio.wait_for(handled_jobs.get(), 30) == {"n": "14"}
        assert [fields for _, fields in await redis.xrange("jobs:dead")] == [{"n": "13"}]
    finally:
        worker.cancel()
        await asyncio.wait([worker])


async def check_resume_from_log(answer, redis):
    with suppress(ResponseError):
        await redis.xadd("log", {"message": Message(role="user").model_dump_json()}, "1-0")
    calls = []
    args = redis, "log", scripted(Call("pay"), "Paid."), make_recording_stub(calls, "ok"), {"pay"}
    # A resent XADD makes this worker raise. The next worker resumes from the log.
    with suppress(ResponseError):
        await answer(*args)
    assert await answer(*args) == "Paid."
    assert (len(calls), await redis.xlen("log")) == (1, 4)


async def check_durable_refund(answer, redis):
    propose_calls, pay_calls = [], []
    desk = SimpleNamespace(
        propose=make_recording_stub(propose_calls, 70),
        ask=make_recording_stub([], 0),
        pay=make_recording_stub(pay_calls, "R1"),
    )
    assert await answer(redis, "t", desk) == "waiting"
    await redis.set("decision:t", "approved")
    assert [await answer(redis, "t", desk) for _ in range(2)] == ["R1", "R1"]
    assert (len(propose_calls), [cents for cents, _ in pay_calls]) == (1, [70])


async def check_guard_tool_call(answer, redis):
    calls, tools = [], {"search_docs": lab.search_docs}
    call = ToolCall(id="1", name="search_docs", arguments={"query": "taxi"})
    for _ in range(4):
        with suppress(ToolError):
            await answer(call, "ada", tools, redis, None, make_recording_stub(calls, []))
    assert len(calls) in (2, 3)  # A resent increment overcounts, so the limit is never exceeded.
    assert 0 < await redis.ttl("calls:ada") <= 60


async def check_expense_agent(answer, redis):
    effects = []
    server = SimpleNamespace(name="tools", redis=redis, effect=make_recording_stub(effects, 1))
    app = tool_app([lab.submit_expense_report])(server)
    submit = Call("submit_expense_report", {"reference": "trip", "cents": 900}, repeats=1)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as tools:
        for _ in range(2):
            assert (
                await answer(redis, tools, scripted(submit, "Filed."), "trip", "File") == "Filed."
            )
    assert effects == [("report", "trip", 900)]


SOLUTION_SOURCES = load_redis_solutions()


@pytest.mark.parametrize("name", SOLUTION_SOURCES)
async def test_solution_satisfies_contract_on_real_redis(name, default_client_factory):
    check_answer = globals()[f"check_{name}"]
    namespace = {}
    exec(SOLUTION_SOURCES[name], namespace)
    async with default_client_factory() as (redis, proxy):
        await check_answer(namespace[name], redis)
    assert proxy.round_trip_count > 1
    if check_answer is check_consume_safely:
        return  # Each lost claim would leave its job idle for 15 real seconds.
    for drop_at in range(1, proxy.round_trip_count + 1):
        async with default_client_factory(drop_at) as (redis, _):
            await check_answer(namespace[name], redis)
