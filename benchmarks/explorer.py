"""Measure the explorer's cost per schedule, against the same calls without the simulator."""

import asyncio
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

import httpx
from fakeredis import FakeAsyncRedis, FakeServer
from measuring import Row, measure_command, print_table
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import retrylab

ROUNDS = 9
SHORT_SEARCH, LONG_SEARCH = 200, 3000


@dataclass
class RecordedCalls:
    """The app constructions, HTTP attempts and Redis commands of one schedule."""

    app_count: int = 0
    attempts: list[tuple[str, list[list[tuple]]]] = field(default_factory=list)
    """Each attempt's key, and the Redis commands of each of its deliveries to a handler."""


def build_app(handle) -> Starlette:
    async def handle_request(request):
        order = await request.json()
        return JSONResponse({"cents": order["cents"], "first": await handle(request)}, 201)

    return Starlette(routes=[Route("/charges", handle_request, methods=["POST"])])


def post_charge(client: httpx.AsyncClient, key: str, attempt: int):
    headers = {"Idempotency-Key": key, "Attempt": str(attempt)}
    return client.post("/charges", json={"customer": "Ada", "cents": 5000}, headers=headers)


def make_scenario(
    purchase_count: int, use_redis: bool, recordings: list[RecordedCalls] | None = None
):
    """Return a scenario that retries each purchase until it succeeds, at a two-instance shop."""

    async def scenario(world):
        calls = RecordedCalls()
        if recordings is not None:
            recordings.append(calls)

        def make_app(process):
            calls.app_count += 1

            async def handle_charge(request):
                key, commands = request.headers["Idempotency-Key"], []
                calls.attempts[int(request.headers["Attempt"])][1].append(commands)

                async def send_command(*command):
                    reply = await process.redis.execute_command(*command)
                    commands.append(command)
                    return reply

                if not use_redis:
                    return True
                if not await send_command("SET", key, "claimed", "NX", "EX", 60):
                    return await send_command("GET", key) is None
                await send_command("INCRBY", "revenue", 5000)
                return await send_command("SET", key, "done", "EX", 60)

            return build_app(handle_charge)

        world.serve("shop", make_app, instances=2)
        client = world.client("shop")
        for key in map(str, range(purchase_count)):
            while True:
                calls.attempts.append((key, []))
                with contextlib.suppress(httpx.TransportError):
                    if (await post_charge(client, key, len(calls.attempts) - 1)).status_code == 201:
                        break
                await asyncio.sleep(1)
        await world.settle()

    return scenario


class ReplayTransport(httpx.ASGITransport):
    """Delivers each attempt to the app as many times as in the recorded schedule, possibly zero."""

    arrivals: list[list[tuple]]

    async def handle_async_request(self, request):
        response = None
        for commands in self.arrivals:
            self.commands = commands
            response = await super().handle_async_request(request)
        if response is None:
            raise httpx.ConnectError("The request was not delivered in the recorded schedule.")
        return response


async def replay_without_simulator(calls: RecordedCalls, use_redis: bool) -> None:
    # One connection with no handshake, so that it sends nothing that the schedule did not.
    options = {"decode_responses": True, "protocol": 2, "driver_info": None}
    store = FakeAsyncRedis(server=FakeServer(), **options) if use_redis else None

    async def replay_commands(request):
        for command in transport.commands:
            await store.execute_command(*command)
        return True

    # Build as many apps as the schedule did, so that both pay the same construction cost.
    apps = [build_app(replay_commands) for _ in range(calls.app_count)]
    transport = ReplayTransport(apps[-1])
    client = httpx.AsyncClient(transport=transport, base_url="http://shop", trust_env=False)
    for attempt, (key, arrivals) in enumerate(calls.attempts):
        transport.arrivals = arrivals
        with contextlib.suppress(httpx.ConnectError):
            await post_charge(client, key, attempt)


def run_search(
    purchase_count: int,
    use_redis: bool,
    max_schedules: int,
    recordings: list[RecordedCalls] | None = None,
) -> int:
    scenario = make_scenario(purchase_count, use_redis, recordings)
    result = retrylab.explore(scenario, 2, max_schedules=max_schedules, progress=False)
    assert result.ok or result.schedules == max_schedules, result.message
    return result.schedules


def compare_with_baseline(use_redis: bool) -> tuple[float, float]:
    """Return the CPU milliseconds per schedule in the explorer, and without the simulator."""
    recordings: list[RecordedCalls] = []
    run_search(1, use_redis, LONG_SEARCH, recordings)

    async def replay_recordings():
        for calls in recordings:
            await replay_without_simulator(calls, use_redis)

    def time_per_schedule(work) -> float:
        start_time = time.process_time()
        work()
        return (time.process_time() - start_time) * 1000 / len(recordings)

    pairs = [
        (
            time_per_schedule(lambda: run_search(1, use_redis, LONG_SEARCH)),
            time_per_schedule(lambda: asyncio.run(replay_recordings())),
        )
        for _ in range(ROUNDS)
    ]
    return tuple(map(median, zip(*pairs, strict=True)))


def measure_schedule_ms(max_schedules: int, search_count: int) -> float:
    start_time = time.process_time()
    for _ in range(search_count):
        assert run_search(5, True, max_schedules) == max_schedules
    return (time.process_time() - start_time) * 1000 / max_schedules / search_count


def measure_interrupt() -> Row:
    """Interrupt a long search, as Ctrl-C and the kernel's stop button do."""
    interrupt_times = []

    def send_interrupt() -> None:
        interrupt_times.append(time.perf_counter())
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, send_interrupt).start()
    with contextlib.suppress(KeyboardInterrupt):
        run_search(5, True, LONG_SEARCH)
    ms = (time.perf_counter() - interrupt_times[0]) * 1000
    return Row("Stopping a long search", f"{ms:.0f} ms")


def run_benchmark() -> Iterator[Row]:
    for workload, use_redis in (("HTTP and Redis", True), ("HTTP alone", False)):
        explorer_ms, baseline_ms = compare_with_baseline(use_redis)
        yield Row(
            f"A schedule against the same calls, {workload}",
            f"{explorer_ms:.2f} ms against {baseline_ms:.2f} ms: {explorer_ms / baseline_ms:.2f}×",
        )

    # Alternate short and long searches, so that drift in the machine's speed affects both.
    before_ms = measure_schedule_ms(SHORT_SEARCH, 3)
    long_ms = measure_schedule_ms(LONG_SEARCH, 1)
    after_ms = measure_schedule_ms(SHORT_SEARCH, 3)
    short_ms = (before_ms + after_ms) / 2
    sizes = f"{SHORT_SEARCH} → {LONG_SEARCH:,} schedules"
    yield Row(
        f"Cost per schedule, {sizes}",
        f"{short_ms:.2f} → {long_ms:.2f} ms: {long_ms / short_ms:.2f}×",
    )

    short_mb = measure_command(sys.executable, __file__, str(SHORT_SEARCH)).megabytes
    long_mb = measure_command(sys.executable, __file__, str(LONG_SEARCH)).megabytes
    yield Row(
        f"Peak memory, {sizes}", f"{short_mb:.0f} → {long_mb:.0f} MB: {long_mb / short_mb:.2f}×"
    )
    yield measure_interrupt()


if __name__ == "__main__":
    if sys.argv[1:]:
        run_search(5, True, int(sys.argv[1]))
    else:
        print_table(run_benchmark())
