"""A shopping-cart workload that measures the cost of each state placement."""

from __future__ import annotations

import asyncio
import json
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from retrylab.core.processes.process import Process
from retrylab.core.trace import RedisEvent, StepEvent, filter_events
from retrylab.core.world import Scenario, World

INSTANCES = 3
SHOPPERS = {"ada": 2, "grace": 1, "kim": 0.5, "noor": 0.5}
"""Each shopper's session length, as a multiple of the mean."""


@dataclass
class AddItemCall:
    """A request to add one item, with the resources of the instance that handles it."""

    process: Process
    memory: dict[str, Any]
    setup_seconds: float
    session: str
    position: int
    item: str
    cart: list[str] = field(default_factory=list)
    """The current cart, if `Placement.caller_carries_cart` is true."""

    async def set_up(self) -> dict[str, int]:
        """Compute this shopper's prices, which takes `setup_seconds`."""
        await self.process.step("set up", seconds=self.setup_seconds)
        return {"each": 10 * len(self.session)}

    async def add(self, prices: dict[str, int], cart: list[str]) -> list[str]:
        """Return `cart` with the item appended, or unchanged if earlier items are missing."""
        if len(cart) != self.position:
            return cart
        await self.process.step("add", seconds=0.01)
        return [*cart, f"{self.item} {prices['each']}"]


@dataclass(frozen=True)
class Placement:
    """A storage strategy for a tool's state: a request handler and its routing policy."""

    handler: Callable[[AddItemCall], Awaitable[list[str]]]
    sticky: bool = False
    """Whether all calls of a session are routed to one instance, instead of round-robin."""
    caller_carries_cart: bool = False


def _route_by_session(request: httpx.Request, instances: list[str]) -> str:
    """Route `request` to its session's instance, assigning `instances` round-robin.

    The assignment ignores session length, which is not available to a load balancer.
    """
    session = json.loads(request.content)["session"]
    session_index = list(SHOPPERS).index(session)
    return instances[session_index % len(instances)]


def workload(placement: Placement, setup: float, calls: int, crash_rate: float) -> Scenario:
    """Return a scenario in which four shoppers each fill a cart, with `calls` items on average.

    `setup` is the set-up time in seconds. Between calls an instance is killed and restarted,
    `crash_rate` times per item. The crashes are evenly spaced, and identical for every placement.
    The scenario returns a dict of metrics.
    """
    if setup < 0 or calls < 1 or not 0 <= crash_rate <= 1:
        raise ValueError(
            "setup must be >= 0 seconds, calls >= 1 and crash_rate between 0 and 1, "
            f"got {setup=}, {calls=}, {crash_rate=}."
        )
    sizes = {name: math.ceil(share * calls) for name, share in SHOPPERS.items()}
    turns = [name for name, size in sizes.items() for _ in range(size)]
    random.Random(0).shuffle(turns)

    def make_app(process: Process) -> ASGIApp:
        memory: dict[str, Any] = {}

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                call = AddItemCall(process, memory, setup, **await Request(scope, receive).json())
                await JSONResponse(await placement.handler(call))(scope, receive, send)

        return handle_request

    async def run_workload(world: World) -> dict[str, Any]:
        route = _route_by_session if placement.sticky else None
        shop = world.serve("shop", make_app, instances=INSTANCES, route=route)
        client, names = world.client("shop", timeout=None), shop.instances
        carts: dict[str, list[str]] = {name: [] for name in sizes}
        latencies, crashes = [], 0
        for turn, name in enumerate(turns):
            if crashes < int(turn * crash_rate + 0.5):
                shop.kill(names[crashes % INSTANCES])
                crashes += 1
                await asyncio.sleep(1)
            start_time, expected_length = world.now, len(carts[name]) + 1
            # If the returned cart is missing items, the caller adds them again.
            while len(carts[name]) < expected_length:
                position = len(carts[name])
                body: dict[str, Any] = {"session": name, "position": position}
                body["item"] = f"item-{position}"
                if placement.caller_carries_cart:
                    body["cart"] = carts[name]
                response = await client.post("/add", json=body)
                carts[name] = response.raise_for_status().json()
            latencies.append(world.now - start_time)
        for name, size in sizes.items():
            expected_cart = [f"item-{position} {10 * len(name)}" for position in range(size)]
            assert carts[name] == expected_cart, (
                f"{name}'s cart must be {expected_cart}, got {carts[name]}."
            )
        return _collect_metrics(world, latencies, names)

    return run_workload


def _collect_metrics(world: World, latencies: list[float], instances: list[str]) -> dict[str, Any]:
    trace, requests = world.trace, world.requests()
    steps = Counter(event.text for event in filter_events(trace, StepEvent))
    load = Counter(request.to for request in requests)
    return {
        "mean ms": round(1000 * sum(latencies) / len(latencies), 1),
        "worst ms": round(1000 * max(latencies)),
        "HTTP trips": len(requests),
        "Redis trips": len(filter_events(trace, RedisEvent)),
        "bytes sent": sum(len(request.body) for request in requests),
        "load": "/".join(str(load[name]) for name in instances),
        "set-ups": steps["set up"],
        "items redone": steps["add"] - len(latencies),
    }
