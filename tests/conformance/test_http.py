"""Each row of `http_rows` gives the same result on uvicorn, in the simulator and in live mode."""

import asyncio
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from starlette.responses import PlainTextResponse

import retrylab
from retrylab import live

from .http_rows import ROWS, TIMEOUT_SECONDS, make_app, make_stream_factory, run_row, upload_stream


async def wait_until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)


class UvicornServer:
    """The reference server: a uvicorn subprocess, called through unpatched httpx clients."""

    was_killed = False

    def __init__(self, rows_module="conformance.http_rows"):
        self.rows_module = rows_module

    async def __aenter__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        options = {"base_url": self.url, "timeout": TIMEOUT_SECONDS}
        self.client = httpx.AsyncClient(**options, trust_env=False, verify=False)
        self.observer = httpx.AsyncClient(**options, trust_env=False, verify=False)
        await self.start_server()
        return self

    async def __aexit__(self, *exc_info):
        await self.kill_server()
        await self.client.aclose()
        await self.observer.aclose()

    async def start_server(self):
        factory = f"{self.rows_module}:make_uvicorn_app"
        command = f"-m uvicorn --factory {factory} --port {self.port} --http h11"
        self.process = psutil.Popen(
            [sys.executable, *command.split(), "--loop", "asyncio", "--log-level", "critical"],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.DEVNULL,
        )
        await wait_until(self.is_listening)

    def is_listening(self):
        connections = self.process.net_connections()
        return any(connection.status == psutil.CONN_LISTEN for connection in connections)

    async def kill_server(self):
        self.was_killed = True
        if self.process.returncode is None:
            self.process.kill()
            self.process.wait()

    async def restart_server(self):
        await self.kill_server()
        await self.start_server()

    async def wait_until_stalled(self):
        await wait_until(lambda: self.process.status() == psutil.STATUS_STOPPED)

    async def end_stall(self):
        self.process.resume()


def make_service_app(process):
    return make_app(lambda row_index: process.step("fault-point"))


class WorldServer:
    """A service in a simulated or live world, with the interface of `UvicornServer`."""

    was_killed = False
    url = "http://shop"

    def __init__(self, world, app_factory=make_service_app):
        self.world = world
        self.service = world.serve("shop", app_factory)
        self.client = world.client("shop", timeout=TIMEOUT_SECONDS)
        self.observer = world.client("shop", timeout=TIMEOUT_SECONDS)

    async def kill_server(self):
        self.was_killed = True
        self.service.kill("shop", restart=False)

    async def restart_server(self):
        self.service.kill("shop")

    def count_events(self, kind):
        return sum(event.kind == kind for event in self.world.trace)

    async def wait_until_stalled(self):
        await wait_until(lambda: self.count_events("stall") > self.count_events("wake"))

    async def end_stall(self):
        """Wait for the stall to end. The plan sets its duration."""
        await wait_until(lambda: self.count_events("stall") == self.count_events("wake"))


def run_on_uvicorn(row_names):
    async def main():
        async with UvicornServer() as server:
            return {name: await run_row(server, name) for name in row_names}

    return asyncio.run(main())


def run_in_world(run_scenario, row_names, has_own_client=False):
    """Run rows that have the same fault in one world, and return their results by name."""
    fault = {"crash": "crash", "stall": "stall for 4s"}.get(ROWS[row_names[0]].fault)

    async def scenario(world):
        server = WorldServer(world)
        if has_own_client:
            server.client = httpx.AsyncClient(base_url=server.url, timeout=TIMEOUT_SECONDS)
        results = {}
        for name in row_names:
            results[name] = await run_row(server, name)
            if fault == "crash":
                await wait_until(lambda: server.count_events("crash") >= len(results))
        return results

    plan = []
    if fault:
        plan = [f"{fault} at shop step fault-point #{n}" for n in range(1, len(row_names) + 1)]
    run = run_scenario(scenario, ";".join(plan))
    assert run.ok, str(run)
    return run.value


def make_batched_runner(run_rows, *batched_faults):
    """Return a function that gets a row's result from `run_rows` and caches it.

    Starting a process is slow, so for each of `batched_faults` all rows share one server.
    """
    results = {}

    def get_result(row_name):
        if row_name not in results:
            fault = ROWS[row_name].fault
            if fault in batched_faults:
                batch = [name for name, row in ROWS.items() if row.fault == fault]
            else:
                batch = [row_name]
            results.update(run_rows(batch))
        return results[row_name]

    return get_result


get_uvicorn_result = make_batched_runner(run_on_uvicorn, None, "stall")
get_live_result = make_batched_runner(partial(run_in_world, live.run), None, "stall", "crash")


@pytest.mark.parametrize("has_own_client", [False, True], ids=["provided client", "httpx client"])
@pytest.mark.parametrize("name", ROWS)
def test_simulator_matches_uvicorn(name, has_own_client):
    assert run_in_world(retrylab.run, [name], has_own_client)[name] == get_uvicorn_result(name)


@pytest.mark.parametrize("name", ROWS)
def test_live_mode_matches_uvicorn(name):
    assert get_live_result(name) == get_uvicorn_result(name)


@pytest.mark.parametrize(
    ("name", "expected_error", "expected_log"),
    [
        ("a crash after the handler reads the body", "httpx.RemoteProtocolError", None),
        ("a crash before the socket is read", "httpx.ReadError", None),
        ("a timeout, with the body unread", "httpx.ReadTimeout", ["disconnect"]),
        ("a request header value ends in a space", "httpx.LocalProtocolError", None),
        ("a request shorter than its Content-Length", "h11.LocalProtocolError", ["disconnect"]),
        (
            "a response longer than its Content-Length",
            "httpx.RemoteProtocolError",
            ["LocalProtocolError"],
        ),
    ],
)
def test_uvicorn_and_httpx_raise_documented_errors(name, expected_error, expected_log):
    (*_, error_class, _), log = get_uvicorn_result(name)
    assert (error_class, log) == (expected_error, expected_log)


def make_slow_reader_app(process):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await asyncio.sleep(0.5)
            await process.effect("read", body=(await receive()).get("body"))
            await PlainTextResponse("done", 201)(scope, receive, send)

    return app


@pytest.mark.parametrize("run_scenario", [retrylab.run, live.run], ids=["simulator", "live"])
def test_request_body_is_unread_after_refuse_and_delivered_after_delay(run_scenario):
    """The trace also records the delayed request's response, which the client never receives."""

    async def scenario(world):
        world.serve("shop", make_slow_reader_app)
        shop = SimpleNamespace(client=world.client("shop", timeout=httpx.Timeout(60, read=0.2)))
        results = [await upload_stream(shop, "/") for _ in range(2)]
        await world.settle()
        return [(error_class, bytes_read) for (_, error_class, _), bytes_read in results]

    run = run_scenario(scenario, "refuse at shop POST /; delay for 1s at shop POST / #2")
    assert run.value == [("httpx.ConnectError", 0), ("httpx.ReadTimeout", 17)]
    assert [effect["body"] for effect in run.effects()] == [b"quarterly figures"]
    responses = [event for event in run.trace if event.kind == "reply"]
    assert [(event["status"], event["body"], event["heard"]) for event in responses] == [
        (201, "done", False)
    ]


def test_blocking_transport_does_not_read_stream_when_connection_is_refused():
    async def scenario(world):
        world.serve("shop", make_slow_reader_app)
        client = httpx.Client(transport=world.blocking_transport())
        chunks = iter([b"a", b"b"])
        with pytest.raises(httpx.ConnectError):
            await asyncio.to_thread(client.post, "http://shop", content=chunks)
        await asyncio.to_thread(client.post, "http://shop", content=chunks)

    assert retrylab.run(scenario, "refuse at shop POST /").effects()[0]["body"] == b"ab"


def test_explore_does_not_classify_distinct_streamed_uploads_as_polling():
    async def scenario(world):
        world.serve("shop", make_slow_reader_app, faults=["refuse"])
        for number in range(6):
            with suppress(httpx.ConnectError):
                await world.client("shop").post("/", content=make_stream_factory(b"%d" % number)())
        assert world.effects()[-1]["body"] == b"5"

    assert retrylab.explore(scenario, 1).status == "broke"
