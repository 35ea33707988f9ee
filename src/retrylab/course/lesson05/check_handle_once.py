"""Checker for the `handle_once` exercise."""

from __future__ import annotations

import asyncio
import copy
import json
import re
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations
from typing import Any

from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.processes.process import Process
from retrylab.core.trace import Violation, format_duration
from retrylab.core.world import World
from retrylab.course.kit.answer_server import (
    DEFAULT_SEND_TIMES,
    DISTINCT_FAULTS,
    EARLY_RETRY_SEND_TIMES,
    AnswerServer,
)
from retrylab.course.kit.inputs import generate_json_values, generate_strings, make_similar_strings
from retrylab.course.kit.redis_expiry import assert_redis_empty_after
from retrylab.course.kit.rules import at_most_once, record_note
from retrylab.course.kit.waits import DAY, HOUR, sleep_until
from retrylab.grading.exercises.exercise import Case, Load, exercise

_Json = dict[str, Any]

_ORDER = {"customer": "Ada", "cents": 5000}
_RESULTS: list[_Json] = [
    {},
    {"status": "pending", "state": "in_flight", "result": None, "error": False},
    {"id": "Zoë|1:2", "lines": [], "tax": {"rate": 0.2, "cents": 0}},
    {"big": 2**53 + 1, "values": generate_json_values(14)},
]
_REORDERED_BODIES: list[tuple[_Json, _Json]] = [
    (_ORDER, {"cents": 5000, "customer": "Ada"}),
    ({"to": {"city": "Oslo", "zip": "0150"}}, {"to": {"zip": "0150", "city": "Oslo"}}),
    ({"lines": [{"sku": "é|:", "count": 2}]}, {"lines": [{"count": 2, "sku": "é|:"}]}),
    ({}, {}),
]
_DIFFERENT_BODIES: list[tuple[_Json, _Json]] = [
    (_ORDER, {**_ORDER, "cents": 9000}),
    (_ORDER, {**_ORDER, "note": "gift"}),
    ({**_ORDER, "note": "gift"}, _ORDER),
    (_ORDER, {**_ORDER, "tip": 0}),
    (_ORDER, {**_ORDER, "tip": None}),
    (_ORDER, {**_ORDER, "customer": "ada"}),
    (_ORDER, {**_ORDER, "customer": "A da"}),
    ({"from": "Ada", "to": "Grace"}, {"from": "Grace", "to": "Ada"}),
    ({"credit": 500}, {"debit": 500}),
    ({"to": {"zip": "150"}}, {"to": {"zip": 150}}),
    ({"cents": "150"}, {"cents": 150}),
    ({"cents": 2**53}, {"cents": 2**53 + 1}),
    ({"note": ""}, {"note": None}),
    ({"cents": 120}, {"cents": 210}),
    ({"stops": ["Oslo", "Rome"]}, {"stops": ["Rome", "Oslo"]}),
    ({"stops": []}, {"stops": {}}),
    ({"to": "Zoë"}, {"to": "Zoé"}),
    ({"note": "n" * 1100 + "1"}, {"note": "n" * 1100 + "2"}),
    ({}, _ORDER),
    (_ORDER, {}),
]
_UNUSUAL_KEYS = [
    *make_similar_strings(),
    "",
    " ",
    "k1 ",
    "k 1",
    "k*",
    "é",
    "e\u0301",
    "è",
    "e",
    *generate_strings(6),
]


def _make_request(key: str = "k1", body: _Json = _ORDER, tenant: str = "acme") -> _Json:
    return {"tenant": tenant, "key": key, "body": body}


def _is_same_json(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` are equal as JSON, where 0 and false differ."""
    try:
        return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    except TypeError:
        return False


@dataclass
class _Intent:
    """The observed state of one (tenant, key) pair."""

    bodies: list[_Json] = field(default_factory=list)
    """The body of each request that reached the answer."""
    performed_body: _Json | None = None
    """The body with which `perform` was first called."""
    result: _Json | None = None
    finished: bool = False
    """Whether the answer has returned for the request that called `perform`."""


class _Shop:
    """Serves the answer, and validates each status that it returns against the request history."""

    def __init__(self, world: World, load: Load, round_robin: bool) -> None:
        self.world = world
        self.result: _Json | None = None
        """The value that `perform` returns. None means a new charge ID for each call."""
        self.ignore_wrong_status = False
        self.last_status = 0
        self.intents: dict[tuple[str, str], _Intent] = {}
        self.server = AnswerServer(
            world, load, self._handle_request, "shop", "/charges", round_robin=round_robin
        )
        self.send_until_final_status = self.server.send_until_final_status

    async def _handle_request(
        self, process: Process, answer: Any, request: _Json
    ) -> tuple[int, Any]:
        tenant, key, body = request["tenant"], request["key"], request["body"]
        intent = self.intents.setdefault((tenant, key), _Intent())
        intent.bodies.append(body)
        on_arrival, performed = copy.copy(intent), []

        async def perform_request(given_body: _Json) -> _Json:
            async with self.server.monitor.catch_violations():
                performed.append(given_body)
                return await self._perform_charge(process, request, given_body)

        returned = await answer(process.redis, tenant, key, copy.deepcopy(body), perform_request)
        status, result = self.server.parse_status_and_body(process, returned, (200, 409, 422))
        if status == 200:
            error_message = self._validate_200_response(request, result)
        elif status == 409:
            error_message = _validate_409_response(request, on_arrival)
        else:
            error_message = _validate_422_response(request, intent)
        self.last_status = status
        if error_message and not self.ignore_wrong_status:
            raise self.server.make_return_violation(process, returned, error_message)
        intent.finished |= bool(performed)
        return status, result if status == 200 else {}

    async def _perform_charge(self, process: Process, request: _Json, given_body: _Json) -> _Json:
        tenant, key, body = request["tenant"], request["key"], request["body"]
        intent = self.intents[tenant, key]
        if given_body != body:
            raise Violation(
                f"perform must be called with the request's body {body!r:.120}, got "
                f"{given_body!r:.120}.",
                record_note(self.world, process, "calls perform"),
            )
        if intent.performed_body is None:
            intent.performed_body = body
        await asyncio.sleep(0.3)
        number = await process.effect("charge", tenant=tenant, key=key)
        charges = [e for e in self.world.effects() if (e["tenant"], e["key"]) == (tenant, key)]

        def describe_duplicate() -> str:
            first, second = charges[:2]
            interval = format_duration(second.time - first.time)
            return f"first on {first.lane}, and {interval} later on {second.lane}"

        at_most_once(charges, f"For key {key!r:.60}, perform ran", describe_duplicate)
        intent.result = {"id": f"ch_{number}"} if self.result is None else self.result
        return copy.deepcopy(intent.result)

    def _validate_200_response(self, request: _Json, result: Any) -> str:
        """Return an error message if 200 with `result` is wrong for `request`, else ""."""
        tenant, key, body = request["tenant"], request["key"], request["body"]
        intent = self.intents[tenant, key]
        if intent.result is None:
            prefix = f"Tenant {tenant!r} with key {key!r:.60} got 200 and {result!r:.120}"
            for (owner, other), other_intent in self.intents.items():
                if other_intent.result is not None and other_intent.result == result:
                    return f"{prefix}, the result of tenant {owner!r} with key {other!r:.60}."
            return f"{prefix}, but perform had not finished for that request."
        if not _is_same_json(body, intent.performed_body):
            return (
                f"Key {key!r} was used for {intent.performed_body!r:.80}, so {body!r:.80} needs "
                "422. It got 200."
            )
        if result != intent.result:
            return f"perform returned {intent.result!r:.200}, but you returned {result!r:.200}."
        return ""

    async def assert_records_expire(self) -> None:
        await assert_redis_empty_after(self.world, 7 * DAY + 1, "Seven days")


def _validate_409_response(request: _Json, on_arrival: _Intent) -> str:
    """Return an error message if 409 is the wrong status for `request`, else ""."""
    prefix = f"A request of {request['tenant']!r} with key {request['key']!r:.60} got 409"
    if len(on_arrival.bodies) == 1:  # The list is shared, so this counts later arrivals too.
        return f"{prefix}, though it was the first with that key."
    if on_arrival.performed_body is not None and not _is_same_json(
        request["body"], on_arrival.performed_body
    ):
        return (
            f"{prefix}, but it has a different body. That needs 422, even while the first is in "
            "flight."
        )
    if on_arrival.finished:
        return f"{prefix}, though the first request with that key had finished."
    return ""


def _validate_422_response(request: _Json, intent: _Intent) -> str:
    """Return an error message if 422 is the wrong status for `request`, else ""."""
    body = request["body"]
    previous_bodies = intent.bodies if intent.performed_body is None else [intent.performed_body]
    if not all(_is_same_json(body, other) for other in previous_bodies):
        return ""
    prefix = (
        f"You returned 422 for {body!r:.120}, but {request['tenant']}'s key {request['key']!r:.60}"
    )
    if len(intent.bodies) == 1:
        return f"{prefix} had never been used."
    return f"{prefix} was first used for the same body, {previous_bodies[0]!r:.120}."


_ShopScenario = Callable[[_Shop], Awaitable[None]]


async def _run_shop_scenario(
    load: Load, shop_scenario: _ShopScenario, world: World, *, round_robin: bool = True
) -> None:
    shop = _Shop(world, load, round_robin)
    await shop.server.monitor.run_scenario(shop_scenario(shop))
    await shop.server.monitor.run_scenario(world.settle())


async def _send_sequential_requests(
    requests: Sequence[_Json], shop: _Shop, result: _Json | None = None
) -> None:
    shop.result = result
    for request in requests:
        await shop.send_until_final_status(request)


async def _send_concurrent_requests(requests: Sequence[_Json], shop: _Shop) -> None:
    for _ in range(2):
        await asyncio.gather(*map(shop.send_until_final_status, requests))
        await shop.world.settle()


async def _send_different_body_in_flight(shop: _Shop) -> None:
    first = asyncio.create_task(shop.send_until_final_status(_make_request()))
    await asyncio.sleep(0.15)
    await shop.send_until_final_status(_make_request(body={"cents": 1}))
    await first
    await shop.send_until_final_status(_make_request())


async def _send_int_then_bool_body(treated_as_equal: list[bool], shop: _Shop) -> None:
    """Append to `treated_as_equal` whether the answer treats 1 and true in a body as equal.

    They are equal in Python and distinct in JSON. Neither behaviour affects the score.
    """
    await shop.send_until_final_status(_make_request(body={"gift": 1}))
    shop.ignore_wrong_status = True
    await shop.send_until_final_status(_make_request(body={"gift": True}))
    treated_as_equal.append(shop.last_status == 200)


async def _send_colliding_keys(shop: _Shop) -> None:
    """Infer the answer's Redis key format, and send a tenant and key that collide with it."""
    first = asyncio.create_task(shop.send_until_final_status(_make_request()))
    await asyncio.sleep(0.15)
    redis = shop.world.connect_redis(decode_responses=False)  # A Redis key may be binary.
    names: set[Any] = set(await redis.keys())
    await first
    names.update(await redis.keys())
    for name, other in permutations(sorted(name.decode(errors="replace") for name in names), 2):
        pattern = re.escape(other).replace("acme", "(?P<tenant>[A-Za-z0-9]+)", 1)
        match = re.fullmatch(pattern.replace("k1", "(?P<key>.*)", 1), name)
        if match and len(match.groups()) == 2:
            colliding_request = _make_request(match["key"], tenant=match["tenant"])
            await _send_sequential_requests(
                [colliding_request, _make_request(), colliding_request], shop
            )


async def _send_requests_over_two_days(shop: _Shop) -> None:
    early, late = _make_request(), _make_request("k2")
    for time, request in [
        (0, early),
        (5, _make_request(body={"cents": 1})),
        (10, early),
        (DAY / 2, late),
        (DAY - 2, _make_request(body={"cents": 1})),
        (DAY - 1, early),
        (DAY / 2 + DAY - 1, late),
    ]:
        await sleep_until(shop.world, time)
        await shop.send_until_final_status(request)


async def _send_request_with_retries(
    send_times: Sequence[float], shop: _Shop, *, repeat_after_hour: bool = False
) -> None:
    """Send a request with retries at `send_times`, and repeat it 1 s before its key expires.

    `repeat_after_hour` adds an earlier repeat, so that faults can also be injected into a repeat of
    the completed request.
    """
    await shop.send_until_final_status(_make_request(), send_times)
    if repeat_after_hour:
        await sleep_until(shop.world, HOUR)
        await shop.send_until_final_status(_make_request(), send_times)
    await shop.world.settle()
    await sleep_until(shop.world, DAY - 1)
    await shop.send_until_final_status(_make_request())


def _add_expiry_check(shop_scenario: _ShopScenario) -> _ShopScenario:
    async def run_and_check_expiry(shop: _Shop) -> None:
        await shop_scenario(shop)
        await shop.assert_records_expire()

    return run_and_check_expiry


_CLAUSES = (
    "A repeat gets the first request's result, whatever that is",
    "A different body gets 422, and the order of fields does not matter",
    "Each (tenant, key) pair is independent",
    "Concurrent duplicates call perform once",
    "Records last for 24 hours, and are gone after seven days",
    "All of that holds under any one fault",
    "All of that holds under any two faults",
)


@exercise(
    lesson="05",
    points=3,
    signature="async def handle_once(redis, tenant, key, body, perform)",
    hints=(
        "Find the last request in the diagram. Read Redis's reply, and follow the branch that "
        "your code took for it.",
        "Claim before you perform, in one command: SET with nx=True, get=True and an expiry. Keep "
        "the body's fingerprint in the claim, and name the record so that no two (tenant, key) "
        "pairs collide.",
        "name = json.dumps([tenant, key]) and json.dumps(body, sort_keys=True) give the key name "
        "and the fingerprint. `old = await redis.set(name, claim, nx=True, get=True, ex=...)` is "
        "None for the request that gets the claim, which performs and then stores the result, "
        "again with ex=. Every other request reads `old`: a different fingerprint is 422, no "
        "result yet is 409.",
    ),
    clauses=_CLAUSES,
)
def handle_once(load: Load) -> Generator[Case | str, None, Warning | None]:
    def make_case(title: str, shop_scenario: _ShopScenario) -> Case:
        return Case(title, partial(_run_shop_scenario, load, shop_scenario))

    def make_sequential_case(title: str, *requests: _Json) -> Case:
        return make_case(title, partial(_send_sequential_requests, requests))

    def make_search_case(
        title: str, shop_scenario: _ShopScenario, max_faults: int, faults: Sequence[str]
    ) -> Case:
        scenario = partial(
            _run_shop_scenario, load, _add_expiry_check(shop_scenario), round_robin=False
        )
        return Case(title, scenario, max_faults=max_faults, faults=faults)

    (
        repeats_clause,
        bodies_clause,
        keys_clause,
        copies_clause,
        expiry_clause,
        one_fault_clause,
        two_faults_clause,
    ) = _CLAUSES
    request, conflicting_request = _make_request(), _make_request(body={"cents": 1})

    yield repeats_clause
    yield make_sequential_case("a request and two repeats", request, request, request)
    for result in _RESULTS:
        yield make_case(
            f"perform returns {result!r:.40}",
            partial(_send_sequential_requests, [request] * 3, result=result),
        )

    yield bodies_clause
    for body, reordered_body in _REORDERED_BODIES:
        yield make_sequential_case(
            "the same fields in another order",
            _make_request(body=body),
            _make_request(body=reordered_body),
        )
    for body, different_body in _DIFFERENT_BODIES:
        first, second = _make_request(body=body), _make_request(body=different_body)
        yield make_sequential_case("the same key with another body", first, second, first)
    yield make_case("another body while the first is in flight", _send_different_body_in_flight)
    treated_as_equal: list[bool] = []
    yield make_case(
        "1 in one body, and true in the next", partial(_send_int_then_bool_body, treated_as_equal)
    )

    yield keys_clause
    yield make_sequential_case(
        "equal bodies under different keys", request, _make_request("k2"), request
    )
    yield make_sequential_case(
        "two tenants pick the same key", request, _make_request(tenant="zoë"), request
    )
    yield make_sequential_case(
        "tenants that are nearly alike", request, _make_request(tenant="Acme"), request
    )
    joined = (
        _make_request("k1", tenant="acmeeu"),
        _make_request("euk1"),
        _make_request("k1ac", tenant="me"),
        request,
    )
    yield make_sequential_case("tenants and keys that read alike when joined", *joined)
    yield make_sequential_case(
        "unusual keys, some nearly alike", *map(_make_request, _UNUSUAL_KEYS * 2)
    )
    yield make_case("a key that makes the name of another key's record", _send_colliding_keys)
    unrelated = [_make_request(tenant="zoë"), *(_make_request(f"k{n}") for n in range(1, 12))]
    yield make_case("unrelated requests at once", partial(_send_concurrent_requests, unrelated))

    yield copies_clause
    yield make_case("four copies at once", partial(_send_concurrent_requests, [request] * 4))
    yield make_case(
        "two bodies race for one key",
        partial(_send_concurrent_requests, [request, conflicting_request]),
    )

    yield expiry_clause
    for title, shop_scenario in {
        "a request that is never repeated": partial(_send_sequential_requests, [request]),
        "a last request that is a repeat": partial(_send_sequential_requests, [request, request]),
        "a last request that gets 422": partial(
            _send_sequential_requests, [request, conflicting_request]
        ),
        "copies at once, and then nothing": partial(_send_concurrent_requests, [request] * 3),
    }.items():
        yield make_case(title, _add_expiry_check(shop_scenario))
    two_days = _add_expiry_check(_send_requests_over_two_days)
    retention_case = make_case("two keys, each repeated a day after its first use", two_days)
    yield replace(retention_case, extra_seeds=20)

    yield one_fault_clause
    retries_and_repeat = partial(
        _send_request_with_retries, DEFAULT_SEND_TIMES, repeat_after_hour=True
    )
    yield make_search_case(
        "one fault, and repeats for a day", retries_and_repeat, 1, [*NETWORK_FAULTS, "stall"]
    )
    yield make_search_case(
        "two bodies race, and a stall",
        partial(_send_concurrent_requests, [request, conflicting_request]),
        1,
        ["stall"],
    )
    yield make_search_case(
        "unrelated requests, and a stall",
        partial(_send_concurrent_requests, unrelated[:3]),
        1,
        ["stall"],
    )

    yield two_faults_clause
    yield make_search_case(
        "an impatient caller and two stalls",
        partial(_send_request_with_retries, EARLY_RETRY_SEND_TIMES),
        2,
        ["stall"],
    )
    default_retries = partial(_send_request_with_retries, DEFAULT_SEND_TIMES)
    yield make_search_case(
        "two faults, and a repeat a day later", default_retries, 2, DISTINCT_FAULTS
    )
    if any(treated_as_equal):
        return Warning("Not scored: handle_once treats 1 and true as equal. In JSON they differ.")
    return None
