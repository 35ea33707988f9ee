"""The fake "desk" booking service that the agents of lesson 12 call."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.processes.process import Process
from retrylab.core.world import World
from retrylab.course.kit.providers import (
    ProviderKeyStore,
    ProviderRequest,
    StatusAndBody,
    make_idempotent_route,
)
from retrylab.course.kit.waits import DAY

__all__ = ["DAY", "Desk"]


@dataclass
class Booking:
    key: str
    arguments: Any
    state: str = "booked"


class Desk:
    """The "desk" service. Idempotency keys have a one-day TTL, and booking records have none."""

    def __init__(self, world: World, **facts: Any) -> None:
        self.facts = facts
        self.bookings: list[Booking] = []
        self.failing_lookups: dict[str, int | None] = {}
        """The HTTP status of each key whose lookup fails, or None if the lookup hangs."""
        self._key_store: ProviderKeyStore[StatusAndBody] = ProviderKeyStore(
            ttl=DAY, wait_for_in_flight=True, compare_requests=False
        )
        world.serve("desk", self._make_app, faults=NETWORK_FAULTS)

    def _make_app(self, process: Process) -> Starlette:
        return Starlette(
            routes=[
                make_idempotent_route(process, "/bookings", self._key_store, self._create_booking),
                Route("/bookings/{key}", self._get_booking),
                Route("/facts/{name}", self._get_fact),
            ]
        )

    async def _create_booking(self, request: ProviderRequest) -> StatusAndBody:
        if not isinstance(request.body, dict):
            return 400, {"error": "send a JSON object"}
        self.bookings.append(Booking(request.key, request.body))
        await request.process.effect("book", **request.body)
        return 201, {"state": "booked"}

    async def _get_booking(self, request: Request) -> JSONResponse:
        key = request.path_params["key"]
        if key in self.failing_lookups:
            status = self.failing_lookups[key]
            if status is None:
                status = await asyncio.Future[int]()  # Never completes, so the client times out.
            return JSONResponse({"error": "try later"}, status)
        for booking in reversed(self.bookings):
            if booking.key == key:
                return JSONResponse({"state": booking.state})
        return JSONResponse({"error": "no such booking"}, 404)

    async def _get_fact(self, request: Request) -> JSONResponse:
        name = request.path_params["name"]
        if name not in self.facts:
            return JSONResponse({"error": "no such fact"}, 404)
        return JSONResponse({"value": self.facts[name]})
