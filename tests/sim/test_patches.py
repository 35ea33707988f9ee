"""Tests that fail if a library changes the internals that `sim/patches/` depends on."""

import asyncio
import dataclasses
import datetime
import functools
import os
import pickle
import queue
import random
import secrets
import socket
import subprocess
import sys
import threading
import time
import uuid
from asyncio import run as run_coroutine
from time import monotonic

import anyio.to_thread
import httpx
import pytest

import retrylab


def test_all_clocks_follow_virtual_time():
    def read_clocks():
        return [time.time(), time.monotonic(), monotonic(), datetime.datetime.now().timestamp()]

    async def scenario(world):
        await world.redis.set("k", "v", ex=3599)
        first = await world.redis.xadd("s", {"a": 1})
        before = read_clocks()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(3600):
                await asyncio.sleep(10**6)
        elapsed = [b - a for a, b in zip(before, read_clocks(), strict=True)]
        second = await world.redis.xadd("s", {"a": 1})
        return elapsed, await world.redis.get("k"), int(second[:-2]) - int(first[:-2])

    elapsed, value, milliseconds = retrylab.run(scenario).value
    assert elapsed == pytest.approx([3600] * 4)
    assert value is None
    assert milliseconds == pytest.approx(3_600_002, abs=1)


@dataclasses.dataclass
class Timestamp:
    at: float = dataclasses.field(default_factory=time.monotonic)
    clock = time.perf_counter


CAPTURED_CLOCKS = {
    "default argument": lambda clock=time.monotonic: clock(),
    "dataclass field": lambda: Timestamp().at,
    "class attribute": lambda: Timestamp().clock(),
    "partial": functools.partial(time.monotonic),
    "itself": time.monotonic,
    "nanoseconds": lambda clock=time.monotonic_ns: clock() / 1e9,
    "wall clock": lambda clock=time.time: clock(),
}
if hasattr(time, "clock_gettime"):
    CAPTURED_CLOCKS["by id"] = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    CAPTURED_CLOCKS["wall clock by id"] = functools.partial(time.clock_gettime, time.CLOCK_REALTIME)


@pytest.mark.parametrize("clock", CAPTURED_CLOCKS.values(), ids=CAPTURED_CLOCKS)
def test_clock_captured_before_run_follows_virtual_time_only_during_run(clock):
    async def scenario(world):
        start_time = clock()
        await asyncio.sleep(3600)
        return clock() - start_time

    before = clock()
    assert retrylab.run(scenario).value == pytest.approx(3600)
    assert 0 <= clock() - before < 1800


def test_functions_captured_before_run_are_simulated():
    def sleep_and_read_entropy(sleep=time.sleep, entropy=os.urandom):
        sleep(30)
        run_coroutine(asyncio.sleep(30))
        return entropy(8)

    async def scenario(world):
        return await asyncio.to_thread(sleep_and_read_entropy), world.now

    assert retrylab.run(scenario).value == (retrylab.run(scenario).value[0], 60)


def test_patched_clock_pickles_by_name():
    async def scenario(world):
        return pickle.dumps(time.monotonic)

    assert pickle.loads(retrylab.run(scenario).value) is time.monotonic


def test_real_queue_wait_times_out_in_worker_thread():
    async def scenario(world):
        await asyncio.to_thread(queue.Queue().get, timeout=0.01)

    assert retrylab.run(scenario).error == "Empty"


def test_random_seed_accepts_keyword_arguments():
    async def scenario(world):
        random.seed(a=1, version=2)
        return random.random()

    assert retrylab.run(scenario).value == random.Random(1).random()


def test_first_import_of_library_does_not_change_random_values():
    program = """
import uuid, retrylab

async def scenario(world):
    import numpy.random  # It seeds itself from os.urandom.
    return uuid.uuid4()

print(len({retrylab.run(scenario).value for _ in range(2)}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"


def test_random_sources_depend_only_on_the_seed():
    async def scenario(world):
        return random.random(), uuid.uuid4(), secrets.token_hex(), random.Random().random()

    first, second, other = (retrylab.run(scenario, seed=seed).value for seed in (0, 0, 1))
    assert first == second
    assert all(a != b for a, b in zip(first, other, strict=True))


def test_patches_are_reverted_after_failed_search():
    def get_global_state():
        patched = monotonic.__self__, asyncio.run.__code__, random.seed, socket.socket.connect
        return patched, random.getstate(), sys.stdout, threading.active_count()

    async def scenario(world):
        raise RuntimeError(random.random())

    before, now = get_global_state(), time.time()
    assert not retrylab.explore(scenario).ok
    assert get_global_state() == before
    assert time.time() >= now


def test_real_threads_use_the_real_clock():
    now, timestamps = time.time(), []

    async def scenario(world):
        await asyncio.sleep(10**9)
        thread = threading.Thread(target=lambda: timestamps.append(time.time()))
        thread.start()
        thread.join()

    assert retrylab.run(scenario).ok
    assert now <= timestamps[0] <= time.time()


@pytest.mark.parametrize("in_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
def test_worker_thread_sleep_advances_virtual_time(in_thread):
    async def scenario(world):
        await in_thread(time.sleep, 30)
        return world.now, await in_thread(sum, [1, 2])

    assert retrylab.run(scenario).value == (30, 3)


def test_time_sleep_in_coroutine_reports_misuse_even_if_caught():
    async def scenario(world):
        try:
            time.sleep(1)
        except BaseException:
            return

    run = retrylab.run(scenario)
    assert run.status == "broke" and "await asyncio.sleep" in run.message


@pytest.mark.parametrize("blocking", [True, False])
def test_socket_guard_rejects_real_connections(blocking):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"

        async def scenario(world):
            if blocking:
                httpx.get(url, trust_env=False)
            await httpx.AsyncClient(trust_env=False).get(url)

        assert "real network" in retrylab.run(scenario).message
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_run_output_includes_exception_of_unawaited_task():
    async def scenario(world):
        async def raise_key_error():
            raise KeyError("lost")

        asyncio.create_task(raise_key_error())
        await asyncio.sleep(1)

    assert "KeyError: 'lost'" in retrylab.run(scenario).output


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("retrylab.retry, retrylab.idempotency", "retrylab.sim"),
        ("retrylab.search.explorer", "pytest"),
        ("retrylab.search.explorer", "redis"),
    ],
)
def test_import_does_not_load_unneeded_modules(module, absent):
    program = f"import sys, {module}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
