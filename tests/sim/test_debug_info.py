"""Tests of `event.where`, `event.steps` and `run.writes`."""

import asyncio
import linecache
import pickle
from contextlib import suppress

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab
from retrylab.core.execution import watchdog
from retrylab.course.lesson04 import open_shop


def get_line_comments(run, kind):
    """Return the trailing comment on the source line of each event of type `kind`."""
    return [
        event.where and linecache.getline(*event.where).partition("# ")[2].strip()
        for event in run.trace
        if event.kind == kind
    ]


def make_shop_app(process):
    redis = process.blocking_redis()

    def count_visit(request):
        redis.incr("visits")  # in a thread
        raise ValueError  # raises

    async def create_charge(request):
        await process.redis.set("claim", 1)  # claims
        await process.effect("charge")  # charges
        return JSONResponse("ok")

    return Starlette(routes=[Route("/charges", create_charge), Route("/count", count_visit)])


async def checkout_scenario(world):
    world.serve("shop", make_shop_app)
    client = world.client("shop")
    for _ in range(2):
        with suppress(httpx.TransportError):
            await client.get("/charges")  # requests
            break
    await asyncio.gather(client.get("/count"))  # in a child task
    assert len(world.effects()) == 1


def test_event_where_is_the_user_source_line():
    run = retrylab.run(checkout_scenario, "crash at shop effect charge")
    assert get_line_comments(run, "request") == ["requests", "requests", "in a child task"]
    assert get_line_comments(run, "redis") == ["claims", "claims", "in a thread"]
    assert get_line_comments(run, "crash") == get_line_comments(run, "effect") == ["charges"]
    assert get_line_comments(run, "error") == ["requests"] and get_line_comments(
        run, "exception"
    ) == ["raises"]
    assert get_line_comments(run, "restart") == [None]
    assert str(run.trace[0].where) == f"{__file__}:{run.trace[0].where.line}"


def test_counterexample_has_same_debug_info_as_single_run():
    counterexample = pickle.loads(pickle.dumps(retrylab.explore(checkout_scenario).counterexample))
    single_run = retrylab.run(checkout_scenario, counterexample.plan)
    assert [(e.where, e.steps) for e in counterexample.trace] == [
        (e.where, e.steps) for e in single_run.trace
    ]
    assert (
        get_line_comments(counterexample, "effect") == ["charges"] * 2
        and counterexample.writes == single_run.writes != []
    )


@pytest.mark.parametrize("cause", ["spin", "endless"])
def test_non_terminating_counterexample_has_source_locations(cause, monkeypatch):
    monkeypatch.setattr(watchdog, "CPU_TIMEOUT_SECONDS", 0.3)
    spins = []

    async def main(process):
        await process.effect("mail")  # mails
        spins.append(cause)
        while True:
            if cause == "endless":
                await asyncio.sleep(1)

    result = retrylab.explore(lambda world: world.spawn("agent", main), max_steps=20)
    assert result.counterexample.cause == cause
    assert (
        get_line_comments(result.counterexample, "effect") == ["mails"] and spins.count("spin") <= 1
    )


def test_event_where_is_none_inside_retrylab_fakes():
    async def scenario(world):
        open_shop(world)
        await world.client("shop").post("/charges", json={"customer": "Ada", "cents": 1})

    assert get_line_comments(retrylab.run(scenario), "effect") == [None]


def test_event_where_includes_only_answer_code_during_grading(tmp_path):
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks" / "mail.py").write_text(
        "import retrylab\n"
        "@retrylab.exercise(lesson='1')\n"
        "def notify(load):\n"
        "    async def main(process):\n"
        "        async def send():\n"
        "            await process.effect('mail')\n"
        "        await load()(send)\n"
        "        await send()\n"
        "        assert False\n"
        "    yield retrylab.Case('one', lambda world: world.spawn('agent', main))\n"
    )
    answer = tmp_path / "answer.py"
    answer.write_text("async def notify(send):\n    await send()  # mine\n")
    names = {"__file__": str(answer)}
    exec(compile(answer.read_text(), str(answer), "exec"), names)
    checked = retrylab.check(names["notify"], exercises=tmp_path / "checks" / "mail.py")
    assert get_line_comments(checked.run, "effect") == ["mine", None]


def test_event_steps_lists_originating_steps():
    async def scenario(world):
        world.serve("shop", make_shop_app)
        await world.spawn("agent", lambda process: process.client("shop").get("/charges"))
        world.note("done")

    run = retrylab.run(scenario, "stall for 1s at shop effect charge")
    assert [(event.kind, [step.what for step in event.steps]) for event in run.trace] == [
        ("request", ["call shop GET /charges", "GET /charges"]),
        ("redis", ["redis SET"]),
        ("stall", ["effect charge"]),
        ("wake", []),
        ("effect", ["effect charge"]),
        ("reply", ["reply GET /charges", "GET /charges"]),
        ("note", []),
    ]


def test_run_writes_records_each_redis_change_at_its_event():
    async def main(process):
        redis = process.redis
        await redis.set("lease", "mine", ex=5)
        await redis.get("lease")
        await redis.expire("lease", 60)
        await redis.eval("redis.call('HSET', 'undeclared', 'a', 1)", 0)
        await redis.rpush("list", *range(10))
        await redis.delete("list")
        await redis.xadd("jobs", {"job": 7})
        await redis.xgroup_create("jobs", "crew", 0)
        await redis.xreadgroup("crew", "me", {"jobs": ">"})
        await redis.pipeline().sadd("set", "x").zadd("zset", {"y": 1.5}).execute()
        await asyncio.sleep(100)
        await redis.get("lease")

    async def scenario(world):
        await world.redis.json().set("seeded", "$", {"a": [1]})
        await world.spawn("agent", main)

    writes = retrylab.run(scenario).writes
    assert [(write.position, write.key, write.type, write.value) for write in writes] == [
        (0, "seeded", "JSON", '{"a": [1]}'),
        (0, "lease", "string", "mine"),
        (2, "lease", "string", "mine"),
        (3, "undeclared", "hash", "a=1"),
        (4, "list", "list", "0, 1, 2, 3, 4, 5, and 4 more"),
        (5, "list", "list", None),
        (6, "jobs", "stream", "1 entry; last: job 7"),
        (7, "jobs", "stream", "1 entry; crew has 0 pending; last: job 7"),
        (8, "jobs", "stream", "1 entry; crew has 1 pending; last: job 7"),
        (9, "set", "set", "x"),
        (9, "zset", "zset", "y=1.5"),
    ]
    ttls = [write.expires - write.time for write in writes if write.expires]
    assert ttls == pytest.approx([5, 60], abs=0.002)
