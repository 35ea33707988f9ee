"""Tests of the fault kinds that a search injects only when `faults=` lists them."""

import asyncio
import signal
import sqlite3
import sys
import time
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

import aiosqlite
import httpx
import pytest
import redis
import redis.asyncio
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import retrylab
from retrylab import Plan, PlanError
from retrylab.core.faults.plan import DEFAULT_FAULTS, REQUEST_FAULTS


def make_single_route_app(handle_request, **options):
    return Starlette(routes=[Route("/", handle_request, methods=["POST"])], **options)


def make_job_scenario(main):
    async def scenario(world):
        result = await world.spawn("w", main)
        await world.settle()
        return result

    return scenario


def list_effect_names(run):
    return [effect.text for effect in run.effects()]


def make_streaming_scenario(make_response, **options):
    async def handle_request(request):
        return make_response()

    async def scenario(world):
        world.serve(
            "llm", lambda process: make_single_route_app(handle_request), faults=REQUEST_FAULTS
        )
        status, text = None, ""
        try:
            async with world.client("llm", **options).stream("POST", "/") as response:
                status = response.status_code
                async for chunk in response.aiter_text():
                    text += chunk
        except httpx.RemoteProtocolError:
            return status, text
        assert status == 204 or text == "abc"

    return scenario


async def generate_letters():
    for letter in "abc":
        await asyncio.sleep(0.1)
        yield letter


RESPONSE_FACTORIES = {
    "chunked": lambda: StreamingResponse(generate_letters()),
    "sized": lambda: StreamingResponse(generate_letters(), headers={"content-length": "3"}),
    "plain": lambda: Response("abc"),
    "empty": lambda: Response(status_code=204),
}


@pytest.mark.parametrize(
    ("response_kind", "expected_results"),
    [
        ("chunked", [(200, ""), (200, "a"), (200, "ab"), (200, "abc")]),
        ("sized", [(200, ""), (200, "a"), (200, "ab")]),
        ("plain", [(200, "")]),
        ("empty", [(None, "")]),
    ],
)
def test_cut_response_truncates_at_every_chunk_boundary(response_kind, expected_results):
    scenario = make_streaming_scenario(RESPONSE_FACTORIES[response_kind])
    assert retrylab.explore(scenario, 1, faults="cut-response").schedules == 1 + len(
        expected_results
    )
    for chunks, expected in [*enumerate(expected_results), (99, expected_results[-1])]:
        plan = f"cut-response after {chunks} chunks at llm POST /"
        assert retrylab.run(scenario, plan).value == expected


@pytest.mark.parametrize("response_kind", ["chunked", "sized"])
def test_cut_response_raises_native_errors_in_user_created_clients(
    response_kind, require_dependency
):
    require_dependency(module="aiohttp")
    require_dependency(module="requests")
    import aiohttp
    import requests

    async def handle_request(request):
        return RESPONSE_FACTORIES[response_kind]()

    async def scenario(world):
        world.serve("llm", lambda process: make_single_route_app(handle_request))
        with pytest.raises(httpx.RemoteProtocolError, match="without sending complete"):
            await httpx.AsyncClient().post("http://llm/")
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            await asyncio.to_thread(requests.post, "http://llm/")
        async with aiohttp.ClientSession() as session, session.post("http://llm/") as response:
            assert await response.content.readany() == b"a"
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()

    plan = ";".join(f"cut-response after 1 chunk at llm POST / #{n}" for n in (1, 2, 3))
    run = retrylab.run(scenario, plan)
    assert run.ok, run


def test_explore_injects_cut_response_when_client_enables_it():
    assert (
        retrylab.explore(
            make_streaming_scenario(RESPONSE_FACTORIES["plain"], faults=["cut-response"]), 1
        ).schedules
        == 2
    )


def test_slow_fault_delays_only_one_task_of_process():
    async def main(process):
        async def send_heartbeats():
            for _ in range(3):
                await asyncio.sleep(4)
                await process.effect("beat")

        await asyncio.gather(send_heartbeats(), process.effect("work"))

    run = retrylab.run(make_job_scenario(main), "slow at w effect work")
    assert list_effect_names(run) == ["beat", "beat", "work", "beat"]
    assert run.effects("work")[0].time == 10


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("cancel", ["undo", "charge"]),
        ("cancel midway", ["charge", "undo", "charge"]),
        ("crash", ["charge"]),
    ],
)
def test_cancel_runs_job_cleanup_and_reruns_the_job(fault, expected):
    async def main(process):
        try:
            await process.effect("charge")
        except asyncio.CancelledError:
            await process.effect("undo")
            raise
        return "done"

    run = retrylab.run(make_job_scenario(main), f"{fault} at w effect charge")
    assert (list_effect_names(run), run.value) == (expected, "done")


def serve_shop(world, mail_delay=0.0, handler_seconds=0.0, **options):
    def make_app(process):
        @asynccontextmanager
        async def lifespan(app):
            await process.step("connect")
            yield
            await process.effect("shutdown")

        async def send_mail():
            try:
                await asyncio.sleep(mail_delay)
                await process.effect("mail")
            except asyncio.CancelledError:
                await process.effect("mail cancelled")

        async def handle_charge(request):
            await process.effect("charge")
            await asyncio.sleep(handler_seconds)
            tasks.append(asyncio.create_task(send_mail()))
            return Response(process.name, 201)

        tasks = []
        return make_single_route_app(handle_charge, lifespan=lifespan)

    world.serve("shop", make_app, **options)
    return world.client("shop", timeout=60)


def test_cancel_returns_500_from_handler_and_is_rejected_in_lifespan():
    async def scenario(world):
        return (await serve_shop(world).post("/")).status_code

    assert retrylab.run(scenario, "cancel at shop effect charge").value == 500
    with pytest.raises(PlanError, match="cancel cannot be injected at shop step connect"):
        retrylab.run(scenario, "cancel at shop step connect")


def test_cancel_is_available_only_at_awaited_steps():
    async def scenario(world):
        db = world.database("CREATE TABLE t (k)")

        async def main(process):
            sqlite3.connect(db.path).execute("SELECT k FROM t").close()
            await asyncio.to_thread(process.blocking_redis().get, "k")
            async with aiosqlite.connect(db.path, isolation_level=None) as connection:
                await connection.execute("INSERT INTO t VALUES (1)")

        await world.spawn("w", main)
        return db.query("SELECT count(*) FROM t")

    sites = retrylab.run(scenario).sites
    assert [site.step.what for site in sites if "cancel" in site.kinds] == ["sql INSERT t"]
    assert retrylab.run(scenario, "cancel midway at w sql INSERT t").value == [(2,)]
    assert retrylab.run(scenario, "slow at w sql SELECT t; slow at w redis GET").value == [(1,)]


@pytest.mark.parametrize("instances", [1, 2])
def test_terminate_drains_requests_and_discards_background_tasks(instances):
    async def scenario(world):
        client = serve_shop(world, mail_delay=1, handler_seconds=3, instances=instances)
        first = asyncio.create_task(client.post("/"))
        await asyncio.sleep(1)
        responses = await asyncio.gather(first, client.post("/"), client.post("/"))
        await world.settle()
        return [response.text for response in responses]

    run = retrylab.run(scenario, "terminate at shop effect charge")
    if instances == 1:
        assert list_effect_names(run) == ["charge", "shutdown", "charge", "charge", "mail", "mail"]
    else:
        assert run.value == ["shop-1", "shop-2", "shop-2"]
        assert list_effect_names(run) == ["charge", "charge", "charge", "shutdown", "mail", "mail"]


def test_terminate_kills_server_after_ten_second_grace_period():
    async def scenario(world):
        with pytest.raises(httpx.RemoteProtocolError):
            await serve_shop(world, handler_seconds=30).post("/")
        return world.now

    run = retrylab.run(scenario, "terminate at shop effect charge")
    assert (list_effect_names(run), round(run.value)) == (["charge"], 10)


def cancel_all_tasks():
    for task in asyncio.all_tasks():
        task.cancel()


SIGTERM_HANDLER_INSTALLERS = {
    "none": lambda: None,
    "ignored": lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "exit": lambda: signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)),
    "interrupt": lambda: signal.signal(signal.SIGTERM, signal.default_int_handler),
    "loop exit": lambda: asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sys.exit),
    "cancel": lambda: asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, cancel_all_tasks
    ),
}


@pytest.mark.parametrize(
    ("handler_name", "effects_before_restart"),
    [
        ("none", []),
        ("ignored", ["work", "more", "release"]),
        ("exit", ["release"]),
        ("interrupt", ["release"]),
        ("loop exit", ["work", "release"]),
        ("cancel", ["work", "release"]),
    ],
)
def test_terminate_invokes_the_jobs_sigterm_handler(handler_name, effects_before_restart):
    async def main(process):
        SIGTERM_HANDLER_INSTALLERS[handler_name]()
        try:
            await process.effect("work")
            await process.effect("more")
        finally:
            await process.effect("release")

    original_handler = signal.getsignal(signal.SIGTERM)
    run = retrylab.run(make_job_scenario(main), "terminate at w effect work")
    assert run.ok and list_effect_names(run) == [*effects_before_restart, "work", "more", "release"]
    assert signal.getsignal(signal.SIGTERM) is original_handler
    assert run.output == ""


def test_skew_shifts_only_the_process_wall_clock_and_persists_across_restart():
    async def main(process):
        clocks = time.time(), datetime.now(UTC).timestamp(), await asyncio.to_thread(time.time)
        redis_time = await process.redis.time()
        await process.redis.set("lease", 1, ex=30)
        return *map(int, clocks), redis_time[0], int(time.monotonic())

    async def scenario(world):
        return *await world.spawn("w", main), int(time.time()), await world.redis.ttl("lease")

    baseline = retrylab.run(scenario).value
    for plan, offset_seconds in [
        ("skew at w start; crash at w return", 60),
        ("skew by 1h at w start", 3600),
    ]:
        skewed = retrylab.run(scenario, plan).value
        assert [a - b for a, b in zip(skewed, baseline, strict=True)] == [offset_seconds] * 3 + [
            0
        ] * 4


def test_lose_write_acknowledges_command_and_keeps_previous_data():
    async def scenario(world):
        await world.redis.set("old", "kept", ex=5)
        await world.redis.hset("hash", "a", 1)

        async def main(process):
            script = "redis.call('DEL', 'old'); return redis.call('INCR', 'undeclared')"
            pipe = process.redis.pipeline().hset("hash", "b", 2).set("new", 1).eval(script, 0)
            return await pipe.execute()

        replies = await world.spawn("w", main)
        stored_data = sorted(await world.redis.keys()), await world.redis.hgetall("hash")
        await asyncio.sleep(6)
        return replies, *stored_data, await world.redis.keys()

    run = retrylab.run(scenario, "lose-write at w redis MULTI")
    assert run.value == ([1, True, 1], ["hash", "old"], {"a": "1"}, ["hash"])
    assert {write.key for write in run.writes} == {"hash", "old"}


def test_lose_write_hides_stream_entry_from_blocked_reader():
    async def main(process):
        for number in "12":
            await asyncio.sleep(1)
            await process.redis.xadd("jobs", {"n": number})

    async def scenario(world):
        await world.redis.xgroup_create("jobs", "g", mkstream=True)
        world.spawn("w", main)
        ((_, entries),) = await world.redis.xreadgroup("g", "c", {"jobs": ">"}, block=0)
        return [fields["n"] for _, fields in entries]

    assert retrylab.run(scenario, "lose-write at w redis XADD").value == ["2"]


@pytest.mark.parametrize("blocking", [False, True])
def test_lose_write_and_skew_apply_to_user_created_redis_client(blocking):
    async def main(process):
        if blocking:
            client = redis.Redis(host="cache")
            return client.set("k", 1), client.get("k"), client.time()[0] - int(time.time())
        client = redis.asyncio.Redis(host="cache")
        stored, result, now = await client.set("k", 1), await client.get("k"), await client.time()
        return stored, result, now[0] - int(time.time())

    run = retrylab.run(make_job_scenario(main), "skew at w start; lose-write at w redis SET")
    assert run.value == (True, None, -60)


def test_lose_write_is_rejected_for_read_command():
    async def main(process):
        await process.redis.get("k")

    with pytest.raises(PlanError, match="lose-write cannot be injected at w redis GET"):
        retrylab.run(make_job_scenario(main), "lose-write at w redis GET")


def test_explore_excludes_opt_in_faults_by_default():
    async def scenario(world):
        with suppress(httpx.TransportError):
            await serve_shop(world).post("/")

    baseline = retrylab.explore(scenario, 1, stall=10)
    assert baseline.schedules == retrylab.explore(scenario, 1, faults=DEFAULT_FAULTS).schedules
    assert "start" not in [step.what for step in retrylab.run(scenario).steps]
    all_faults_result = retrylab.explore(scenario, 1, faults="all")
    assert all_faults_result.ok and all_faults_result.schedules > baseline.schedules
    assert (
        "every kind of fault" in all_faults_result.message
        and "a clock is 60 s ahead" in all_faults_result.message
    )


@pytest.mark.parametrize(
    "text",
    [
        "cut-response at a GET / #1",
        "cut-response after 1 chunk at a GET / #1",
        "cut-response after 12 chunks at a GET / #2",
        "slow for 0.5s at a effect x #1",
        "cancel midway at a effect x #1",
        "skew at a start #1",
        "skew by 10s at a start #2",
    ],
)
def test_plan_parse_round_trips_opt_in_faults(text):
    assert str(Plan.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("crash midway at a effect x", "only cancel"),
        ("delay after 2 chunks at a GET /", "only cut-response"),
        ("terminate for 3s at a effect x", "accept a duration"),
        ("skew at a", "skew by 5m at shop start"),
        ("stall for 1e999s at a effect x", "must be finite"),
        ("all at a effect x", "not 'all'"),
    ],
)
def test_plan_parse_rejects_invalid_qualifier_or_kind(text, expected_message):
    with pytest.raises(PlanError, match=expected_message):
        Plan.parse(text)


def test_allow_entry_for_cut_response_does_not_match_other_request():
    async def handle_charge(request):
        await request.app.state.process.effect("charge")
        return Response("done")

    def make_app(process):
        app = Starlette(routes=[Route("/{path}", handle_charge, methods=["POST"])])
        app.state.process = process
        return app

    async def scenario(world):
        world.serve("shop", make_app)
        for path in ("/a", "/b"):
            try:
                await world.client("shop").post(path)
            except httpx.TransportError:
                await world.client("shop").post(path)
        assert len(world.effects()) == 2

    result = retrylab.explore(
        scenario, 1, faults="cut-response", allow="cut-response at shop POST /a"
    )
    assert str(result.counterexample.plan) == "cut-response at shop POST /b #1"


@pytest.mark.parametrize("use_provided_client", [True, False])
def test_server_receives_disconnect_when_client_process_is_killed(use_provided_client):
    def make_app(process):
        async def wait_for_disconnect(request):
            while (await request.receive())["type"] != "http.disconnect":
                pass
            await process.effect("left")
            return Response()

        return make_single_route_app(wait_for_disconnect)

    async def main(process):
        client = (
            process.client("shop", timeout=None)
            if use_provided_client
            else httpx.AsyncClient(timeout=None)
        )
        await client.post("http://shop/")

    async def scenario(world):
        world.serve("shop", make_app)
        caller = world.spawn("w", main)
        await asyncio.sleep(1)
        caller.kill(restart=False)
        await world.settle()

    assert list_effect_names(retrylab.run(scenario)) == ["left"]


def test_lose_write_reverts_both_keys_of_lmove_in_simulated_and_live_mode():
    async def scenario(world):
        await world.redis.rpush("todo", "x")
        await world.spawn("w", lambda process: process.redis.lmove("todo", "doing"))
        return await world.redis.llen("todo"), await world.redis.llen("doing")

    for run in (retrylab.run, retrylab.live.run):
        assert run(scenario, "lose-write at w redis LMOVE").value == (1, 0)
