"""Fake services that honour idempotency keys, and the key store and route that they share."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router

from retrylab.core.processes.process import Process
from retrylab.core.processes.service import Service
from retrylab.core.world import World
from retrylab.course.kit.waits import DAY

T = TypeVar("T")
Json = dict[str, Any]
StatusAndBody = tuple[int, Json]


class InFlight(Exception):
    """Raised when the first request with an idempotency key is still being processed."""


class RequestMismatch(Exception):
    """Raised when an idempotency key is reused with a different request."""


@dataclass(frozen=True)
class _Record(Generic[T]):
    request: object
    created_at: float
    task: asyncio.Task[T]


class ProviderKeyStore(Generic[T]):
    """A provider's idempotency records, which its instances share and which survive crashes.

    A key expires `ttl` seconds after its first use. A duplicate of an unfinished request raises
    `InFlight` or, with `wait_for_in_flight`, shares its result. A different request with the same
    key raises `RequestMismatch` or, without `compare_requests`, gets the first request's result.
    """

    def __init__(
        self,
        *,
        ttl: float = math.inf,
        wait_for_in_flight: bool = False,
        compare_requests: bool = True,
    ) -> None:
        self._ttl = ttl
        self._wait_for_in_flight = wait_for_in_flight
        self._compare_requests = compare_requests
        self._records: dict[str, _Record[T]] = {}

    async def run_once(
        self,
        process: Process,
        key: str | None,
        request: object,
        work: Callable[[], Coroutine[Any, Any, T]],
    ) -> T:
        """Return the result stored for `key`, or else run `work()` and store its result.

        If `process` crashes before `work()` finishes, the key is released.
        """
        if not key:
            return await asyncio.shield(work())
        record = self._records.get(key)
        if record is None or time.monotonic() - record.created_at >= self._ttl:
            record = _Record(request, time.monotonic(), asyncio.create_task(work()))
            self._records[key] = record
            process.on_crash(partial(self._release_unfinished_key, key, record))
        elif self._compare_requests and record.request != request:
            raise RequestMismatch
        elif not (self._wait_for_in_flight or record.task.done()):
            raise InFlight
        return await asyncio.shield(record.task)

    def _release_unfinished_key(self, key: str, record: _Record[T]) -> None:
        if self._records.get(key) is record and not record.task.done():
            del self._records[key]


def unquote_key(key: str | None) -> str:
    """Return the header value `key` without quotes.

    The IETF draft quotes it, and Stripe does not.
    """
    return (key or "").strip('"')


def make_key_header(key: str | None) -> dict[str, str]:
    """Return the Idempotency-Key header for `key`, percent-encoded so that any string is valid."""
    return {"Idempotency-Key": quote(key, safe=":/@,=")} if key else {}


@dataclass(frozen=True)
class ProviderRequest:
    """A parsed request that a provider has to execute."""

    process: Process
    path: str
    key: str
    """The unquoted idempotency key, or "" if the request had none."""
    body: Json


def make_idempotent_route(
    process: Process,
    path: str,
    key_store: ProviderKeyStore[StatusAndBody],
    perform: Callable[[ProviderRequest], Coroutine[Any, Any, StatusAndBody]],
    *,
    fields: Sequence[str] = (),
) -> Route:
    """Return a POST route for `path` that calls `perform` once per idempotency key.

    The route responds 409 while the key is in flight, and 422 if the key is reused with a different
    body. With `fields`, it responds 400 to a body that lacks one of them, and ignores other fields.
    """

    async def handle_request(request: Request) -> JSONResponse:
        try:
            body = await request.json()
            body = {name: body[name] for name in fields} if fields else body
        except (ValueError, KeyError, TypeError):
            required_fields = f" with {' and '.join(fields)}" if fields else ""
            return JSONResponse({"error": f"send JSON{required_fields}"}, 400)
        key = unquote_key(request.headers.get("idempotency-key"))
        provider_request = ProviderRequest(process, request.scope["path"], key, body)
        try:
            status, content = await key_store.run_once(
                process, key, body, partial(perform, provider_request)
            )
        except InFlight:
            status, content = 409, {"error": "in flight"}
        except RequestMismatch:
            status, content = 422, {"error": "key already used for another order"}
        return JSONResponse(content, status)

    return Route(path, handle_request, methods=["POST"])


def open_shop(
    world: World, *, declines: bool = False, outage: str = "", faults: Collection[str] | None = None
) -> Service:
    """Serve "shop" on two instances that share one key store.

    With `declines`, the response to every charge is a 402. `outage` is "refusals", "503s" or
    "timeouts".
    """
    key_store: ProviderKeyStore[StatusAndBody] = ProviderKeyStore()

    async def charge_card(request: ProviderRequest) -> StatusAndBody:
        if declines:
            return 402, {"error": "card declined"}
        charge_number = await request.process.effect("charge", **request.body)
        return 201, {"id": f"ch_{charge_number}"}

    async def respond_unavailable(request: Request) -> JSONResponse:
        if outage == "timeouts":
            await asyncio.Event().wait()
        return JSONResponse({"error": "down for now"}, 503)

    def make_app(process: Process) -> Router:
        if outage:
            return Router([Route("/charges", respond_unavailable, methods=["POST"])])
        route = make_idempotent_route(
            process, "/charges", key_store, charge_card, fields=("customer", "cents")
        )
        return Router([route])

    shop = world.serve("shop", make_app, instances=2, faults=faults)
    if outage == "refusals":
        for instance in shop.instances:
            shop.kill(instance, restart=False)
    return shop


def open_provider(world: World, *, seconds: float = 0, at_once: int = 1000) -> None:
    """Serve "provider", which has no faults and stores each key for a day.

    Each new action takes `seconds`. At most `at_once` actions run concurrently, and the rest queue.
    """
    key_store: ProviderKeyStore[StatusAndBody] = ProviderKeyStore(
        ttl=DAY, wait_for_in_flight=True, compare_requests=False
    )
    semaphore = asyncio.Semaphore(at_once)

    async def perform_action(request: ProviderRequest) -> StatusAndBody:
        action = request.path.removeprefix("/")
        async with semaphore:
            await asyncio.sleep(seconds)
            effect_number = await request.process.effect(action, **request.body)
            return 200, {"receipt": f"{action}_{effect_number}"}

    def make_app(process: Process) -> Router:
        return Router([make_idempotent_route(process, "/{action}", key_store, perform_action)])

    world.serve("provider", make_app, faults=[])


async def act(process: Process, action: str, /, key: str | None = None, **data: Any) -> str:
    """Request `action` from the service of `open_provider`, once per `key`. Return the receipt."""
    client = process.client("provider", timeout=600)
    response = await client.post(f"/{action}", json=data, headers=make_key_header(key))
    return str(response.json()["receipt"])
