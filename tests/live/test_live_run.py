import asyncio
import json
import os
import sys
import threading
from contextlib import asynccontextmanager

import httpx
import psutil
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import retrylab
from retrylab import live


def make_app(process):
    @asynccontextmanager
    async def lifespan(app):
        yield {"starts": await process.redis.incr("starts")}

    async def get_identity(request):
        return JSONResponse([process.name, os.getpid(), request.state.starts])

    async def echo_request(request):
        await process.effect("echo", body=await request.body())
        return JSONResponse([request.url.query, sorted(request.headers)], 201)

    async def stream_words(request):
        async def generate_chunks():
            for word in ("a", "b"):
                await process.step("think")
                yield word

        return StreamingResponse(
            generate_chunks(), background=BackgroundTask(process.effect, "mail")
        )

    async def raise_key_error(request):
        raise KeyError("cents")

    async def wait_for_disconnect(request):
        while not await request.is_disconnected():
            await asyncio.sleep(0.02)
        await process.effect("noticed")
        return JSONResponse({})

    handlers = {
        "/identity": get_identity,
        "/echo": echo_request,
        "/stream": stream_words,
        "/error": raise_key_error,
        "/disconnect": wait_for_disconnect,
    }
    routes = [Route(path, handler, methods=["GET", "POST"]) for path, handler in handlers.items()]
    return Starlette(routes=routes, lifespan=lifespan)


@pytest.fixture(autouse=True)
def process_leak_check():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
    assert "retrylab live" not in [thread.name for thread in threading.enumerate()]


def test_live_app_matches_simulator_steps_and_responses():
    async def scenario(world):
        world.serve("shop", make_app)
        client = world.client("shop", timeout=20)
        responses = [await client.post("/echo?a=%20", content=b"x" * 200_000)]
        responses += [await client.get("/error"), await client.head("/identity")]
        with pytest.raises(httpx.ReadTimeout):
            await client.get("/disconnect", timeout=1)
        await asyncio.sleep(1)
        responses.append(await client.get("/stream"))
        await world.settle()
        return [(response.status_code, response.text) for response in responses]

    real, simulated = live.run(scenario), retrylab.run(scenario)
    assert real.ok
    assert real.value == simulated.value
    # The background task and the call to settle() race, so its effect may not be a step.
    assert real.steps[:-1] == simulated.steps[: len(real.steps) - 1]
    assert [e.text for e in real.effects()] == ["echo", "noticed", "mail"]
    assert real.effects("echo")[0]["body"] == b"x" * 200_000
    assert [r["error"] for r in real.requests()] == [r["error"] for r in simulated.requests()]
    (raised,) = [event for event in real.trace if event.kind == "exception"]
    assert 'raise KeyError("cents")' in raised["traceback"]


def test_stall_suspends_process_and_crash_kills_process():
    async def scenario(world):
        shop = world.serve("shop", make_app)
        client = world.client("shop", timeout=20)
        _, pid, _ = (await client.get("/identity")).json()
        first, stalled = psutil.Process(pid), asyncio.create_task(client.post("/echo"))
        while first.status() != psutil.STATUS_STOPPED:
            assert not stalled.done()
            await asyncio.sleep(0.01)
        await stalled
        with pytest.raises(httpx.RemoteProtocolError):
            await client.get("/stream")
        assert (await client.get("/identity")).json()[2] == 2
        assert not psutil.wait_procs([first], timeout=20)[1]
        shop.kill("shop", restart=False)
        with pytest.raises(httpx.ConnectError):
            await client.get("/identity")
        added = shop.add()
        assert (await client.get("/identity")).json()[::2] == [added, 3]

    assert live.run(scenario, "stall for 1s at shop effect echo; crash at shop step think #2")


def test_job_propagates_exception_and_output_inside_running_event_loop(require_dependency, capsys):
    httpx2 = require_dependency(module="httpx2") or __import__("httpx2")

    async def main(process):
        print("from", process.name)
        process.note("hello")
        async with httpx2.AsyncClient(transport=process.transport(), timeout=20) as client:
            with pytest.raises(httpx2.ConnectError):
                await client.get("https://shop/identity")
            (await client.get("https://shop/error")).raise_for_status()

    async def scenario(world):
        world.serve("shop", make_app)
        with pytest.raises(httpx2.HTTPStatusError) as caught:
            await world.spawn("agent", main)
        return caught.value.response.status_code

    async def run_in_event_loop():
        return live.run(scenario, "refuse at shop GET /identity")

    assert asyncio.run(run_in_event_loop()).value == 500
    assert capsys.readouterr().out == "from agent\n"


EXTERNAL_CLIENT_SCRIPT = """
import sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(3):
    try:
        print(opener.open(sys.argv[1] + "/echo", b"{}", timeout=20).status)
    except OSError as error:
        print(getattr(error, "code", 0))
"""


def test_external_program_receives_faults_and_terminates_with_run():
    async def scenario(world):
        world.serve("shop", make_app)
        start = asyncio.create_subprocess_exec
        await start(sys.executable, "-c", "import time; time.sleep(600)")
        url = world.url("shop", name="urllib")
        program = await start(
            sys.executable, "-c", EXTERNAL_CLIENT_SCRIPT, url, stdout=asyncio.subprocess.PIPE
        )
        return list(map(json.loads, (await program.communicate())[0].split()))

    run = live.run(scenario, "refuse at shop POST /echo; error-after at shop POST /echo #2")
    assert run.value == [0, 503, 201]
    assert len(run.effects("echo")) == 2
    assert {request.lane for request in run.requests()} == {"urllib"}


async def increment_in_job(world):
    async def main(process):
        await process.redis.eval("return redis.call('INCR', KEYS[1])", 1, "n")

    await world.spawn("worker", main)
    return await world.redis.get("n")


def test_run_uses_and_reports_fakeredis_when_redis_server_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    run = live.run(increment_in_job, "crash at worker return")
    assert (run.value, run.live) == ("2", "fakeredis's TCP server")
    assert "fakeredis's TCP server" in repr(run)


def test_run_uses_installed_redis_server_and_reports_replay_command(
    require_dependency,
):
    require_dependency(program="redis-server")

    async def scenario(world):
        raise retrylab.Violation(str((await world.redis.info())["redis_version"]))

    run = live.run(scenario)
    assert run.live == f"redis-server {run.message}"
    assert 'retrylab.live.run(scenario, plan="no faults")' in repr(run)


def test_run_ignores_stale_simulator_clients_in_shared_state():
    app = Starlette()
    app.state.shared = {}

    async def main(process):
        app.state.shared.update(process=process, redis=process.redis, http=process.client("shop"))
        return await app.state.shared["redis"].incr("n")

    async def scenario(world):
        return await world.spawn("worker", main)

    assert retrylab.run(scenario).value == live.run(scenario).value == 1


def test_run_rejects_function_that_captures_world():
    async def scenario(world):
        async def main(process):
            world.note("hello")

        await world.spawn("agent", main)

    with pytest.raises(live.LiveError, match="agent runs in another process, and `main` cannot"):
        live.run(scenario)


def test_run_raises_live_error_when_called_during_import(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text(
        "from retrylab import live\n"
        "async def main(process): ...\n"
        "async def scenario(world): await world.spawn('agent', main)\n"
        "live.run(scenario)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(live.LiveError, match="during an import.*__main__"):
        __import__("eager")


def test_run_reports_module_that_child_cannot_import(tmp_path, monkeypatch):
    (tmp_path / "unimportable.py").write_text("async def main(process): ...")
    monkeypatch.syspath_prepend(tmp_path)
    main = __import__("unimportable").main
    (tmp_path / "unimportable.py").write_text("import no_such_library")

    async def scenario(world):
        await world.spawn("agent", main)

    with pytest.raises(
        live.LiveError, match="agent cannot be imported.*no_such_library.*unimportable"
    ):
        live.run(scenario)


@pytest.mark.parametrize(
    ("make_failing_app", "expected_message"),
    [
        (lambda process: 1 / 0, "shop failed to start. ZeroDivisionError"),
        (lambda process: os._exit(7), "shop exited unexpectedly with code 7."),
    ],
)
def test_run_fails_when_app_does_not_start(make_failing_app, expected_message):
    async def scenario(world):
        world.serve("shop", make_failing_app)
        await world.client("shop").get("/")

    assert live.run(scenario).message.startswith(expected_message)


async def wait_forever(world):
    await asyncio.Event().wait()


async def loop_forever(world):
    while True:
        pass


@pytest.mark.parametrize("scenario", [wait_forever, loop_forever])
def test_run_stops_nonterminating_scenario_at_timeout(scenario):
    assert "timed out after 0.2 s" in live.run(scenario, timeout=0.2).message


def test_run_rejects_overlong_or_unreached_fault():
    async def do_nothing(world): ...

    with pytest.raises(live.LiveError, match="60 min of real time"):
        live.run(do_nothing, "delay for 1h at shop GET /")
    with pytest.raises(retrylab.PlanError, match="never reached"):
        live.run(do_nothing, "refuse at shop GET /")
