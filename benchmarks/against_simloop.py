"""Compare retrylab's search to simloop's seeds, by the cost of finding each of three bugs.

Set SIMLOOP to the Python, 3.12 or newer, of an environment that has simloop and retrylab.
"""

import asyncio
import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import median

import httpx
from measuring import Row, measure_command, print_table
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import retrylab

ROUNDS, SEEDS = 25, 2000
NETWORK_FAULTS = ["refuse", "drop-request", "drop-response", "delay", "duplicate"]


# The code under test, shared by both tools.


async def charge_without_key(store, charge):
    await charge()
    return True


async def check_then_set(store, charge):
    if not await store.get("k1"):
        await store.set("k1", "taken")
        await charge()
    return True


async def charge_under_lease(store, charge):
    if not await store.set("k1", "held", nx=True, ex=5):
        return await store.get("k1") == "done"
    await charge()
    return await store.set("k1", "done")


async def claim_then_charge(store, charge):
    """Charge at most once. This is the control: a failure indicates a bug in the harness."""
    if await store.set("k1", "taken", nx=True):
        await charge()
    return True


async def retry_purchase(send_purchase):
    for _ in range(8):
        with suppress(httpx.TransportError, TimeoutError, OSError):
            if await send_purchase():
                return
        await asyncio.sleep(1)


BUGS = {
    "A retry with no key": (charge_without_key, False),
    "Check, then set": (check_then_set, False),
    "A crash between effect and record": (charge_under_lease, True),
}


async def run_in_retrylab(world, handle):
    def make_app(process):
        async def handle_request(request):
            done = await handle(process.redis, partial(process.effect, "charge"))
            return Response(status_code=201 if done else 409)

        return Starlette(routes=[Route("/", handle_request, methods=["POST"])])

    async def send_purchase():
        return (await client.post("/")).is_success

    world.serve("shop", make_app, instances=2)
    client = world.client("shop", timeout=2)
    await retry_purchase(send_purchase)
    await world.settle()
    assert len(world.effects("charge")) <= 1


# simloop provides only hosts and streams, so the protocol, store and faults are defined here.


async def send_line(host, line):
    reader, writer = await asyncio.open_connection(host, 80)
    try:
        writer.write(f"{line}\n".encode())
        return (await reader.readline()).decode().strip()
    finally:
        writer.close()


async def serve_lines(handle_line):
    async def handle_connection(reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            if line := await reader.readline():
                writer.write(f"{await handle_line(*line.decode().split())}\n".encode())
            writer.close()

    await (await asyncio.start_server(handle_connection, port=80)).serve_forever()


class Store:
    async def get(self, name):
        return await send_line("store", f"get {name}")

    async def set(self, name, value, nx=False, ex=1e9):
        return await send_line("store", f"{'add' if nx else 'set'} {name} {value} {ex}")


async def run_in_simloop(handle, crashes):
    from simloop import sim

    loop, entries, charges = asyncio.get_running_loop(), {}, []
    net, shops = loop.net, ["shop-1", "shop-2"]

    async def handle_store_command(verb, name, value=None, ex=None):
        stored, expires_at = entries.get(name, ("", 0))
        if expires_at <= loop.time():
            stored = ""
        if verb == "get":
            return stored
        if verb == "add" and stored:
            return ""
        entries[name] = (value, loop.time() + float(ex))
        return "OK"

    async def record_charge():
        charges.append(loop.time())
        await asyncio.sleep(0.02)

    async def handle_purchase(verb):
        return "paid" if await handle(Store(), record_charge) else ""

    async def send_purchase():
        shops.reverse()
        async with asyncio.timeout(2):
            return await send_line(shops[1], "buy")

    async def inject_fault(host):
        await asyncio.sleep(sim.random.uniform(0, 0.2))
        if crashes:
            net.crash(host)
            await asyncio.sleep(0.1)
            net.restart(host)
            net.host(host).create_task(serve_lines(handle_purchase))
        else:
            net.partition([host], {"ada", "store", *shops} - {host})
            loop.call_later(10, net.heal)

    net.set_defaults(latency=(0.001, 0.02))
    for host, handle_line in (
        ("store", handle_store_command),
        ("shop-1", handle_purchase),
        ("shop-2", handle_purchase),
    ):
        net.host(host).create_task(serve_lines(handle_line))
    await asyncio.sleep(1)
    await asyncio.gather(
        net.host("ada").create_task(retry_purchase(send_purchase)), inject_fault("shop-1")
    )
    await asyncio.sleep(30)
    assert len(charges) <= 1


def compare_searches() -> Iterator[Row]:
    import simloop

    def search_with_retrylab(handle, crashes):
        faults = ["crash"] if crashes else [*NETWORK_FAULTS, "stall"]
        result = retrylab.explore(partial(run_in_retrylab, handle=handle), 1, faults=faults)
        assert result.ok or result.counterexample.cause == "violation", result
        return None if result.ok else result.schedules

    def search_with_simloop(handle, crashes, round_index, seeds=SEEDS):
        first = round_index * SEEDS
        result = simloop.explore(
            partial(run_in_simloop, handle, crashes), range(first, first + seeds)
        )
        assert not result or type(result.exception) is AssertionError, result.render()
        return result.seeds_passed + 1 if result else None

    def time_search(search):
        start_time = time.process_time()
        runs = search()
        assert runs, "The bug was not found."
        return runs, (time.process_time() - start_time) * 1000

    for label, (handle, crashes) in BUGS.items():
        assert search_with_retrylab(claim_then_charge, crashes) is None
        # simloop collects garbage after each seed. Exclude retrylab's imports from that cost.
        gc.freeze()
        assert search_with_simloop(claim_then_charge, crashes, 0, 200) is None
        retrylab_samples = [
            time_search(partial(search_with_retrylab, handle, crashes)) for _ in range(ROUNDS)
        ]
        runs, retrylab_ms = zip(*retrylab_samples, strict=True)
        simloop_samples = [
            time_search(partial(search_with_simloop, handle, crashes, round_index))
            for round_index in range(ROUNDS)
        ]
        seeds, simloop_ms = zip(*simloop_samples, strict=True)
        yield Row(
            f"{label}, against simloop",
            f"{runs[0]} runs and {median(retrylab_ms):.0f} ms, against {median(seeds):.0f} "
            f"(at worst {max(seeds)}) and {median(simloop_ms):.0f} ms",
        )


def run_benchmark() -> Iterator[Row]:
    if not (python := os.environ.get("SIMLOOP")):
        yield Row("Against simloop", "not run: SIMLOOP is not set")
        return
    for line in measure_command(os.path.abspath(python), __file__, "measure").output.splitlines():
        yield Row(*line.split("\t"))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*(f"{row.label}\t{row.measurement}" for row in compare_searches()), sep="\n", end="")
    else:
        print_table(run_benchmark())
