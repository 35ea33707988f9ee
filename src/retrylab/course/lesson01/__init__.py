"""Lesson 01: classifying the outcome of a failed request.

Defines the scenario that a `double_charge_plan` answer injects faults into.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress

import httpx

from retrylab.core.world import World
from retrylab.course.kit.providers import open_shop


async def two_customers(world: World) -> None:
    """Charge Ada, then Grace, with up to three attempts each and no idempotency key."""
    open_shop(world)
    client = world.client("shop")
    for customer in ("Ada", "Grace"):
        for _ in range(3):
            with suppress(httpx.TransportError):
                response = await client.post("/charges", json={"customer": customer, "cents": 5000})
                if response.is_success:
                    break
            await asyncio.sleep(1)
    await world.settle()
