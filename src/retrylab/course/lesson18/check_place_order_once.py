"""Checker for the `place_order_once` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import httpx

from retrylab.core.world import World
from retrylab.course.kit.inputs import generate_strings, make_ambiguous_pairs, make_similar_strings
from retrylab.course.kit.waits import DAY
from retrylab.course.lesson18.shop import Order, Shop
from retrylab.grading.exercises.exercise import Case, Load, exercise

_Script = Callable[[Shop], Awaitable[None]]

_FIRST, _SECOND = Order(), Order("alan", "k2")
# In seconds. The first retry arrives during a stall, and the second waits on a lock until the stall
# ends.
_ATTEMPT_TIMES = (0, 2.1, 8, 15, 30, 45, 60, 90, 120, 180, 300)


async def _run_scenario(
    load: Load, script: _Script, stock: dict[str, int], world: World, is_new: bool
) -> None:
    shop = Shop(world, load, stock, is_new)
    await shop.server.monitor.run_scenario(script(shop))
    await shop.server.monitor.run_scenario(shop.assert_tables_consistent())


async def _send_order(shop: Shop, order: Order, delay: float = 0) -> None:
    await asyncio.sleep(delay)
    await shop.server.send_until_final_status(order._asdict(), _ATTEMPT_TIMES)


async def _send_sequential_orders(orders: Sequence[Order], shop: Shop) -> None:
    for order in orders:
        await _send_order(shop, order)


async def _send_concurrent_orders(orders: Sequence[Order], shop: Shop) -> None:
    await asyncio.gather(*(_send_order(shop, order) for order in orders))


async def _repeat_order_after_a_year(shop: Shop) -> None:
    await _send_order(shop, _FIRST)
    await shop.assert_tables_consistent()
    shop.relay_outbox()
    await asyncio.sleep(400 * DAY)
    await _send_sequential_orders([_FIRST, _SECOND, _FIRST], shop)


async def _repeat_order_after_restock(shop: Shop) -> None:
    await _send_order(shop, _FIRST)
    await shop.assert_tables_consistent()
    shop.add_stock("lamp", 1)
    shop.world.note("another lamp is delivered")
    await _send_sequential_orders([_FIRST, _FIRST], shop)


async def _send_order_without_retry(shop: Shop) -> None:
    with suppress(httpx.TransportError):
        await shop.world.client("shop").post("/orders", json=_FIRST._asdict())


async def _send_competing_orders(shop: Shop) -> None:
    await asyncio.gather(_send_order(shop, _FIRST), _send_order(shop, _SECOND, delay=1))


_CLAUSES = (
    "An order is placed once, and every repeat returns its id",
    "With too little stock it returns None, and changes nothing",
    "That holds for any customer, key, item and quantity",
    "Concurrent orders are neither duplicated nor oversold",
    "The order, its stock and its message are written atomically",
    "All of that holds under any one fault",
    "All of that holds under any two faults",
)


@exercise(
    lesson="18",
    points=3,
    signature="def place_order_once(sql, customer, key, item, quantity)",
    hints=(
        "The result of a SELECT may be stale by your next statement. Put the conditions in the "
        "write statements, and commit only once.",
        "Insert the order first: if the unique key rejects it, this is a repeat, whatever the "
        "stock is by now. Put the test of the stock into the UPDATE's own WHERE.",
        "In `with sql:`, INSERT ... ON CONFLICT DO NOTHING. If its rowcount is 0, SELECT the id "
        "and return that. Otherwise UPDATE stock ... WHERE item = ? AND units >= ?. If that "
        "rowcount is 0, call sql.rollback() and return None. Last, insert the outbox row.",
    ),
    clauses=_CLAUSES,
)
def place_order_once(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, script: _Script, stock: dict[str, int], is_new: bool = False) -> Case:
        return Case(title, partial(_run_scenario, load, script, stock, is_new=is_new))

    def make_sequential_case(title: str, lamps: int, *orders: Order, is_new: bool = False) -> Case:
        return make_case(title, partial(_send_sequential_orders, orders), {"lamp": lamps}, is_new)

    def make_fault_case(
        title: str, script: _Script, lamps: int, max_faults: int, *faults: str
    ) -> Case:
        scenario = partial(_run_scenario, load, script, {"lamp": lamps}, is_new=False)
        return Case(title, scenario, max_faults=max_faults, faults=faults)

    (
        once_clause,
        sold_out_clause,
        input_clause,
        concurrency_clause,
        atomicity_clause,
        one_fault_clause,
        two_faults_clause,
    ) = _CLAUSES
    first, second = _FIRST, _SECOND

    yield once_clause
    yield make_sequential_case("an order and its repeats", 10, first, first, first)
    yield make_sequential_case(
        "a new shop, and a repeat after another order", 10, first, second, first, is_new=True
    )
    yield make_sequential_case("equal orders under two keys", 10, first, Order(key="k2"), first)
    yield make_sequential_case(
        "one key from two customers", 10, first, Order("alan"), first, Order("alan")
    )
    yield make_case(
        "a repeat a year after the relay has run", _repeat_order_after_a_year, {"lamp": 10}
    )

    yield sold_out_clause
    yield make_sequential_case("one lamp too few", 1, first, first)
    yield make_sequential_case("no lamp at all", 0, first)
    yield make_sequential_case("an item that has no row in stock", 10, Order(item="sofa"))
    yield make_sequential_case("the last two lamps, and then a repeat", 2, first, second, first)
    yield make_case(
        "a refusal, a delivery, and the same key again", _repeat_order_after_restock, {"lamp": 1}
    )

    yield input_clause
    unusual_texts = ["", "it's", "1", "01", *generate_strings(4)]
    orders = [Order(key=key, quantity=1) for key in (*make_similar_strings(), *unusual_texts)]
    yield make_sequential_case("unusual keys, some nearly alike", 99, *orders, *orders)
    orders = [
        Order(name, item=name, quantity=n)
        for n, name in enumerate(["ada", "Ada", *unusual_texts], 1)
    ]
    stock = {order.item: 20 for order in orders}
    yield make_case(
        "unusual customers and items", partial(_send_sequential_orders, orders * 2), stock
    )
    orders = [Order(*names) for pair in make_ambiguous_pairs() for names in pair]
    yield make_sequential_case("customers and keys that read the same when joined", 99, *orders)
    large = Order(quantity=5_000_000_001)
    yield make_sequential_case("billions", 2**53 + 2, large, large)

    yield concurrency_clause
    yield make_case(
        "four copies at once", partial(_send_concurrent_orders, [first] * 4), {"lamp": 10}
    )
    yield make_case(
        "four copies at once, for the last two",
        partial(_send_concurrent_orders, [first] * 4),
        {"lamp": 2},
    )
    six_orders = partial(_send_concurrent_orders, [Order(key=f"k{n}") for n in range(6)])
    yield make_case("six orders at once", six_orders, {"lamp": 20})
    yield make_case("six orders at once, and lamps for three", six_orders, {"lamp": 7})

    yield atomicity_clause
    for title, lamps in (("an order", 10), ("a refusal", 1)):
        title += ", one fault, and a caller who never repeats"
        yield make_fault_case(
            title, _send_order_without_retry, lamps, 1, "crash", "drop-store-reply"
        )

    # The caller retries at fixed times, so the other network faults look the same to the shop.
    server_faults = ("stall", "crash", "drop-store-reply")
    faults = ("drop-response", "delay", "duplicate", *server_faults)
    single_order = partial(_send_sequential_orders, [first])

    yield one_fault_clause
    yield make_fault_case(
        "one fault, and another customer meanwhile", _send_competing_orders, 10, 1, *faults
    )
    yield make_fault_case(
        "one fault, and two who want the last lamps", _send_competing_orders, 2, 1, *faults
    )
    yield make_fault_case(
        "one fault, and one who wants the last lamps", single_order, 2, 1, *faults
    )

    yield two_faults_clause
    yield make_fault_case("two faults, and the last lamps", single_order, 2, 2, *faults)
