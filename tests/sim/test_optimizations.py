"""Tests that the simulator's performance optimizations do not change behaviour."""

import asyncio
import gc
import socket
import traceback
import weakref
from contextlib import suppress

import httpx
import pytest
from greenlet import getcurrent
from starlette.responses import Response

import retrylab


class ReferenceCycle:
    def __init__(self):
        self.self_reference = self


def count_allocations_until_collection():
    gc.collect()
    first = weakref.ref(ReferenceCycle())
    return next(count for count in range(100_000) if ReferenceCycle() and first() is None)


def test_gc_collects_during_run_and_restores_threshold():
    async def scenario(world):
        return count_allocations_until_collection()

    before = count_allocations_until_collection()
    assert retrylab.run(scenario).ok
    assert count_allocations_until_collection() < 2 * before


def test_format_exc_returns_traceback_in_scenario():
    async def scenario(world):
        try:
            raise KeyError("id")
        except KeyError:
            return traceback.format_exc()

    assert "KeyError: 'id'" in retrylab.run(scenario).value


def test_client_stores_response_cookies():
    response = Response()
    response.set_cookie("session", "7")

    async def scenario(world):
        world.serve("shop", lambda process: response)
        client = world.client("shop")
        await client.get("/")
        return client.cookies["session"]

    assert retrylab.run(scenario).value == "7"


def test_finalizer_runs_between_runs_without_output_or_network_access(capsys):
    running_at_finalization = []

    class Client(ReferenceCycle):
        def __del__(self):
            running_at_finalization.append(running)
            print("goodbye")
            with socket.socket() as sock:
                sock.connect(server.getsockname())

    async def scenario(world):
        nonlocal running
        running = True
        world.serve("shop", lambda process: Response())
        client = Client()
        with suppress(httpx.TransportError):
            await world.client("shop").get("/")
        [ReferenceCycle() for _ in range(5000)]
        running = False
        return bool(client)

    running = False
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = retrylab.explore(scenario, 1)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert result.ok and running_at_finalization == [False] * (result.schedules + 1)
    assert capsys.readouterr() == ("", "")


def test_non_terminating_finalizer_is_aborted_and_reported_as_spin(monkeypatch):
    monkeypatch.setattr("retrylab.core.execution.watchdog.CPU_TIMEOUT_SECONDS", 0.3)

    class NonTerminatingFinalizer(ReferenceCycle):
        def __del__(self):
            while True:
                pass

    async def scenario(world):
        NonTerminatingFinalizer()

    result = retrylab.explore(scenario)
    assert result.counterexample.cause == "spin" and "__del__" in result.message


def test_greenlets_are_reused_within_a_run_and_end_with_it():
    greenlets = []

    async def scenario(world):
        world.database("")
        for _ in range(20):
            asyncio.get_running_loop().call_soon(lambda: greenlets.append(getcurrent()))
        await asyncio.sleep(1)

    assert retrylab.run(scenario).ok
    assert len(greenlets) == 20
    (callback_greenlet,) = set(greenlets)
    assert callback_greenlet.dead
