"""Tests of `urllib.request` and `http.client`. tests/conformance compares them with sockets."""

import asyncio
import http.client
import urllib.request
from contextlib import suppress

import pytest
import urllib3
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

import retrylab


def make_bank(process):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            await process.effect("charge", body=await request.body(), url=str(request.url))
            await Response(b"charged")(scope, receive, send)

    return app


def make_scenario(main):
    async def scenario(world):
        world.serve("bank", make_bank)
        result = await world.spawn("job", main)
        await world.settle()
        return result

    return scenario


async def charge_with_retries(process):
    for _ in range(3):
        with suppress(OSError, http.client.HTTPException):
            return urllib.request.urlopen("https://bank/charges", b"5", timeout=2).read()


@pytest.mark.parametrize(
    ("kind", "expected_count", "expected_error"),
    [
        ("refuse", 1, "ConnectionRefusedError"),
        ("drop-request", 1, "TimeoutError"),
        ("drop-response", 2, "TimeoutError"),
        ("error-after", 2, None),
        ("cut-response", 2, "IncompleteRead"),
    ],
)
def test_network_faults_apply_to_urlopen(kind, expected_count, expected_error):
    run = retrylab.run(make_scenario(charge_with_retries), f"{kind} at bank POST /charges")
    assert run.value == b"charged"
    expected_data = {"body": b"5", "url": "https://bank/charges"}
    assert [effect.data for effect in run.effects("charge")] == [expected_data] * expected_count
    assert run.requests()[0].error == expected_error


def test_connection_is_reusable_after_a_refusal_and_a_close():
    async def main(process):
        connection = http.client.HTTPConnection("bank", 8080)
        with pytest.raises(ConnectionRefusedError):
            connection.request("POST", "/refused")
        connection.close()
        connection.request("POST", "/charges", b"5")
        return connection.getresponse().read()

    run = retrylab.run(make_scenario(main), "refuse at bank POST /refused")
    assert run.value == b"charged"
    assert [effect["url"] for effect in run.effects()] == ["http://bank:8080/charges"]


def test_module_level_connection_reconnects_in_each_schedule():
    connection = http.client.HTTPSConnection("bank")

    async def main(process):
        connection.request("GET", "/")
        return connection.getresponse().read()

    assert [retrylab.run(make_scenario(main)).value for _ in range(2)] == [b"charged"] * 2


@pytest.mark.parametrize("uses_tunnel", [True, False])
def test_proxy_gives_no_verdict(uses_tunnel):
    async def main(process):
        connection = http.client.HTTPConnection("proxy")
        if uses_tunnel:
            connection.set_tunnel("bank")
        connection.request("GET", "/" if uses_tunnel else "http://bank/")

    run = retrylab.run(make_scenario(main))
    assert run.status == "no verdict"
    assert "uses a proxy" in run.message


def read_with_http_client():
    connection = http.client.HTTPConnection("feed")
    connection.request("GET", "/")
    connection.getresponse().read()


def read_with_urllib3():
    urllib3.PoolManager().request("GET", "http://feed/")


@pytest.mark.parametrize("read_feed", [read_with_http_client, read_with_urllib3])
def test_run_ends_while_a_thread_reads_a_body(read_feed):
    async def generate_chunks():
        yield b"first"
        await asyncio.sleep(60)

    async def stream_feed(scope, receive, send):
        if scope["type"] == "http":
            await StreamingResponse(generate_chunks())(scope, receive, send)

    async def scenario(world):
        world.serve("feed", lambda process: stream_feed)
        world.spawn("job", lambda process: asyncio.to_thread(read_feed))
        await asyncio.sleep(1)

    run = retrylab.run(scenario)
    assert run.ok, run.message
    assert [request.status for request in run.requests()] == [200]
