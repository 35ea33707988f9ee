"""Measure a search of an app given as an import string, on one core and on two."""

import asyncio
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from statistics import median

import httpx
from measuring import ROOT, Row, print_table
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import retrylab

ROUNDS, SEARCH_SECONDS = 5, 10


def make_stub_service(process):
    async def handle_request(request):
        await process.effect("call")
        return Response(status_code=201)

    return Starlette(routes=[Route("/{path}", handle_request, methods=["POST"])])


async def request_refund(world):
    world.serve("bank.test", make_stub_service)
    world.serve("mail.test", make_stub_service)
    world.serve("api", "refunds:app", instances=2)
    for _ in range(9):
        with suppress(httpx.TransportError):
            response = await world.client("api").post("/refunds", headers={"Idempotency-Key": "k"})
            if response.is_success:
                break
        await asyncio.sleep(1)
    await world.settle()


def time_search(schedules: int, jobs: int) -> float:
    start_time = time.perf_counter()
    result = retrylab.explore(request_refund, 3, max_schedules=schedules, jobs=jobs, progress=False)
    assert result.schedules == schedules, result.message
    return time.perf_counter() - start_time


def prepare_process() -> None:
    sys.path.append(str(ROOT / "notebooks" / "16_app"))
    time_search(5, 1)  # Import the libraries before any measurement.


def run_benchmark() -> Iterator[Row]:
    prepare_process()
    schedules = round(SEARCH_SECONDS / time_search(300, 1) * 300)
    serial_times, speedups, max_speedups = [], [], []
    with ProcessPoolExecutor(2, initializer=prepare_process) as pool:
        for _ in range(ROUNDS):
            parallel_seconds = time_search(schedules, 2)
            serial_seconds = time_search(schedules, 1)
            concurrent_seconds = max(pool.map(time_search, [schedules] * 2, [1, 1]))
            serial_times.append(serial_seconds)
            speedups.append(serial_seconds / parallel_seconds)
            max_speedups.append(2 * serial_seconds / concurrent_seconds)
    schedule_ms = median(serial_times) / schedules * 1000
    yield Row("A schedule of an app from an import string", f"{schedule_ms:.1f} ms")
    yield Row(
        "`explore(jobs=2)` against one core",
        f"{median(speedups):.2f}× faster (range: {min(speedups):.2f} to {max(speedups):.2f})",
    )
    yield Row(
        "Two independent searches at once (the upper bound for two cores)",
        f"{median(max_speedups):.2f}×",
    )


if __name__ == "__main__":
    print_table(run_benchmark())
