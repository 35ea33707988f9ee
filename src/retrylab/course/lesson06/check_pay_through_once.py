"""Checker for the `pay_through_once` exercise: a shop that calls an idempotent provider."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.routing import Router

from retrylab.core.processes.process import Process
from retrylab.core.trace import Event, RequestEvent, Violation, format_duration
from retrylab.core.world import World
from retrylab.course.kit.answer_server import AnswerServer
from retrylab.course.kit.inputs import make_similar_strings
from retrylab.course.kit.providers import (
    ProviderKeyStore,
    ProviderRequest,
    StatusAndBody,
    make_idempotent_route,
)
from retrylab.course.kit.rules import at_most_once
from retrylab.course.kit.waits import DAY, HOUR, sleep_until, sleep_until_before_midnight
from retrylab.grading.exercises.exercise import Case, Load, exercise

_Json = dict[str, Any]

# Seconds after the first attempt. The attempt at 445 s allows for two consecutive leases that add
# up to the 15-minute deadline.
_SEND_TIMES = (0, 5, 65, 130, 260, 445, 600, 900)


def _make_order(key: str = "order-1", cents: int = 5000) -> _Json:
    return {"key": key, "cents": cents}


class _Shop:
    """A shop that pays for orders through the answer, and a fake payment provider.

    The provider takes `provider_seconds` per payment, and declines the card if `declines` is true.
    """

    def __init__(self, world: World, load: Load, provider_seconds: float, declines: bool) -> None:
        self.world, self.provider_seconds, self.declines = world, provider_seconds, declines
        self.declined = False
        self.keys_by_amount: defaultdict[int, list[str]] = defaultdict(list)
        """The order keys for each amount. Orders of equal amount are sent sequentially."""
        self.server = AnswerServer(
            world, load, self._handle_order, "shop", "/orders", network_faults=[]
        )
        keys: ProviderKeyStore[StatusAndBody] = ProviderKeyStore(ttl=HOUR, compare_requests=False)

        def make_provider_app(process: Process) -> Router:
            route = make_idempotent_route(
                process, "/payments", keys, self._process_payment, fields=["cents"]
            )
            return Router([route])

        provider_faults = ["refuse", "drop-response", "error-after", "delay"]
        world.serve("provider", make_provider_app, faults=provider_faults)

    async def send_order(self, order: _Json) -> None:
        keys = self.keys_by_amount[order["cents"]]
        if order["key"] not in keys:
            keys.append(order["key"])
        await self.server.send_until_final_status(order, _SEND_TIMES)

    def _list_payments(self, cents: int) -> list[tuple[str, Event]]:
        """Return the ID and the effect of each payment of `cents`, oldest first."""
        numbered = enumerate(self.world.effects("payment"), 1)
        return [(f"pay_{n}", payment) for n, payment in numbered if payment["cents"] == cents]

    async def _process_payment(self, order: ProviderRequest) -> StatusAndBody:
        await asyncio.sleep(self.provider_seconds)
        if self.declines:
            self.declined = True
            return 402, {"error": "card declined"}
        cents = order.body["cents"]
        number = await order.process.effect("payment", cents=cents, key=order.key)
        payment = self.world.effects("payment")[number - 1]
        async with self.server.monitor.catch_violations():
            if cents not in list(self.keys_by_amount):
                raise Violation(f"You paid {cents!r:.40}, but no order has that amount.", payment)
            if self.declined:
                raise Violation(
                    "The card was declined, but a retry of the same order made a payment. Store a "
                    "decline as a final outcome, for as long as callers retry the order.",
                    payment,
                )
            payments = [event for _, event in self._list_payments(cents)]
            order_count = len(self.keys_by_amount[cents])
            if order_count == 1:
                description = "One order was paid"
            else:
                description = f"{order_count} equal orders were paid"
            at_most_once(
                payments,
                description,
                lambda: _explain_duplicate_payment(payments[: order_count + 1]),
                intents=order_count,
            )
        return 201, {"id": f"pay_{number}"}

    async def _handle_order(self, process: Process, answer: Any, order: _Json) -> tuple[int, Any]:
        key, cents = order["key"], order["cents"]
        returned = await answer(process.redis, process.client("provider"), key, cents)
        status, body = self.server.parse_status_and_body(process, returned, (200, 402, 409, 503))
        make_violation = partial(self.server.make_return_violation, process, returned)
        if status == 402 and not self.declined:
            requests = [r for r in self.world.requests("provider") if r.lane == process.name]
            raise make_violation(_explain_false_decline(requests))
        if status != 200:
            return status, {}
        order_payments = self._list_payments(cents)[self.keys_by_amount[cents].index(key) :]
        if not order_payments:
            raise make_violation(
                f"You returned 200 and {body!r:.80}, but order {key!r:.60} has not been paid."
            )
        expected_body = {"id": order_payments[0][0]}
        if body != expected_body:
            raise make_violation(
                f"The provider's response was {expected_body}, but you returned {body!r:.80}."
            )
        return status, body


def _explain_false_decline(requests: Sequence[RequestEvent]) -> str:
    """Return the message for a 402 that followed `requests`, none of which was declined."""
    cause = ""
    finished = [request for request in requests if request.status or request.error]
    if finished:
        last = max(finished, key=lambda request: request.ended or 0)
        if last.status == 409:
            cause = (
                " Its 409 was read as a decline, but means that an earlier attempt is still in "
                "flight."
            )
        elif last.status != 201:
            cause = f" Your last call to it ended with a {last.status or last.error}."
    return (
        f"You returned 402, but the provider never declined.{cause} Return 503 when the outcome "
        "is unknown."
    )


def _explain_duplicate_payment(payments: Sequence[Event]) -> str:
    """Return the reason why the provider did not deduplicate the last of `payments`."""
    *previous_payments, last = payments
    if not last["key"]:
        return "the provider was sent no Idempotency-Key"
    for payment in previous_payments:
        if payment["key"] == last["key"]:
            return (
                f"{format_duration(last.time - payment.time)} later the provider's key had "
                "expired, and your record of the payment was missing or had never been written"
            )
    return "a later call to the provider carried a new key"


_Script = Callable[[_Shop], Awaitable[None]]


async def _run_scenario(
    load: Load,
    script: _Script,
    world: World,
    *,
    provider_seconds: float = 0,
    declines: bool = False,
) -> None:
    shop = _Shop(world, load, provider_seconds, declines)
    await shop.server.monitor.run_scenario(script(shop))
    await shop.server.monitor.run_scenario(world.settle())


async def _send_sequential_orders(orders: Sequence[_Json], shop: _Shop) -> None:
    for order in orders:
        await shop.send_order(order)


async def _send_concurrent_orders(orders: Sequence[_Json], shop: _Shop) -> None:
    await asyncio.gather(*map(shop.send_order, orders))
    await shop.world.settle()
    await sleep_until(shop.world, DAY - 10)
    await _send_sequential_orders(orders, shop)


async def _repeat_order_for_a_day(shop: _Shop, *, repeat_after_key_expiry: bool = False) -> None:
    """Send an order to `shop`, and repeat it `DAY - 1` seconds after the first request.

    `repeat_after_key_expiry` adds a repeat after the provider's key has expired, so that faults can
    be injected into that repeat too.
    """
    world = shop.world
    start_time = world.now
    await shop.send_order(_make_order())
    if repeat_after_key_expiry:
        await sleep_until(world, start_time + 2 * HOUR)
        shop.declines = False
        await shop.send_order(_make_order())
    await world.settle()
    shop.declines = False
    await sleep_until(world, start_time + DAY - 1)
    await shop.send_order(_make_order())


async def _repeat_two_orders_a_day_later(shop: _Shop) -> None:
    early, late = _make_order(), _make_order("order-2", 700)
    for time, order in [(0, early), (DAY / 2, late), (DAY - 1, early), (1.5 * DAY - 1, late)]:
        await sleep_until(shop.world, time)
        await shop.send_order(order)


async def _send_order_before_midnight(shop: _Shop) -> None:
    await sleep_until_before_midnight(1)
    shop.world.note("it is a second to midnight")
    await _repeat_order_for_a_day(shop)


_CLAUSES = (
    "Each order is paid once, and every repeat gets the provider's JSON",
    "A payment or a decline is repeated for 24 hours",
    "That holds with a slow provider, and for requests that come at once",
    "Every order finishes, paid once at most, under any one fault",
    "And under any two",
)


@exercise(
    lesson="06",
    points=3,
    signature="async def pay_through_once(redis, provider, key, cents)",
    hints=(
        "Only the provider can detect that a payment was already made. Decide what every attempt "
        "must send for that to work, and where to store the outcome after the provider's key "
        "expires.",
        (
            "Send a key that is the same for every holder, and record 201 and 402 for a day. Any "
            "other outcome is unknown: return 503 and record nothing. If you claim the key, let "
            "the claim expire, and check that you still own it before you delete or overwrite it."
        ),
        (
            "GET your record and return it if there is one. Otherwise POST with "
            "headers={'Idempotency-Key': key}, catching httpx.TransportError. On 201 or 402, SET "
            "the outcome with ex= and return it. The provider deduplicates concurrent holders by "
            "that key, so a claim is optional."
        ),
    ),
    clauses=_CLAUSES,
)
def pay_through_once(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, script: _Script, max_faults: int = 0, **options: Any) -> Case:
        return Case(
            title, partial(_run_scenario, load, script, **options), max_faults=max_faults, stall=180
        )

    once, retention, overlapping, one_fault, two_faults = _CLAUSES
    order, repeat_twice = (
        _make_order(),
        partial(_repeat_order_for_a_day, repeat_after_key_expiry=True),
    )
    three_orders = [order, _make_order("order-2"), _make_order("order-3", 1250)]

    yield once
    yield make_case("an order and its repeat", partial(_send_sequential_orders, [order, order]))
    yield make_case(
        "three orders, two of them equal", partial(_send_sequential_orders, three_orders * 2)
    )
    yield make_case(
        "keys that are nearly alike",
        partial(_send_sequential_orders, [*map(_make_order, make_similar_strings())] * 2),
    )

    yield retention
    yield make_case("repeats for a day", repeat_twice)
    yield make_case("a declined card that works later", repeat_twice, declines=True)
    retention_case = make_case(
        "two orders, each repeated a day later", _repeat_two_orders_a_day_later
    )
    yield replace(retention_case, extra_seeds=20)

    yield overlapping
    yield make_case("a provider that takes 8 s", _repeat_order_for_a_day, provider_seconds=8)
    yield make_case(
        "a decline that takes 8 s", _repeat_order_for_a_day, provider_seconds=8, declines=True
    )
    yield make_case("three copies at once", partial(_send_concurrent_orders, [order] * 3))
    yield make_case("two orders at once", partial(_send_concurrent_orders, three_orders[1:]))

    yield one_fault
    yield make_case("one fault, and repeats for a day", repeat_twice, 1)
    yield make_case("a declined card, and one fault", repeat_twice, 1, declines=True)
    yield make_case("an order just before midnight, and one fault", _send_order_before_midnight, 1)
    yield make_case(
        "a provider that takes 8 s, and one fault", _repeat_order_for_a_day, 1, provider_seconds=8
    )
    yield make_case(
        "two copies at once, and one fault", partial(_send_concurrent_orders, [order] * 2), 1
    )

    yield two_faults
    yield make_case("two faults, and a repeat a day later", _repeat_order_for_a_day, 2)
    yield make_case("a declined card, and two faults", _repeat_order_for_a_day, 2, declines=True)
