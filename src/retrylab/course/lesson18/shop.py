"""Runs `place_order_once` in a shop with two instances, and checks the shop's tables."""

from __future__ import annotations

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from retrylab.core.processes.process import Process
from retrylab.core.results import DeferredViolation
from retrylab.core.trace import Event, Violation, format_count
from retrylab.core.world import World
from retrylab.course.kit.answer_server import AnswerServer
from retrylab.course.kit.rules import explain_stale_read, format_times, record_note
from retrylab.course.lesson18.locations import RowsByTable, find_violating_write, list_statements
from retrylab.grading.exercises.exercise import Load

TABLES = """
CREATE TABLE stock (item TEXT PRIMARY KEY, units INTEGER NOT NULL);
CREATE TABLE orders (
    id INTEGER PRIMARY KEY,
    customer TEXT NOT NULL,
    key TEXT NOT NULL,
    item TEXT NOT NULL,
    quantity INTEGER NOT NULL,
    UNIQUE (customer, key)
);
CREATE TABLE outbox (id INTEGER PRIMARY KEY, order_id INTEGER NOT NULL);
"""

_COLUMNS = {
    "orders": "id, customer, key, item, quantity",
    "stock": "item, units",
    "outbox": "id, order_id",
}
# A preexisting order makes a new order's ID differ from the ID of its outbox row.
_EXISTING_ORDER_ID = 40
_TRANSIENT_ERROR_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR)
_STOCK_READ = r"(?is)^SELECT\b.*\bFROM\s+stock\b"
_STOCK_WRITE = r"(?is)^UPDATE\s+stock\b.* -> 1 row$"


class Order(NamedTuple):
    customer: str = "ada"
    key: str = "k1"
    item: str = "lamp"
    quantity: int = 2

    def __str__(self) -> str:
        return f"order of {self.customer!r:.40} with key {self.key!r:.40}"


def _get_placed_orders(tables: RowsByTable) -> dict[Order, int]:
    return {Order(*row): order_id for order_id, *row in tables["orders"]}


def _assert_table_rule(
    assert_rule: Callable[[RowsByTable], None], table: str, tables: RowsByTable
) -> None:
    """Call `assert_rule` on `tables`, and locate its failure at a write to `table`."""
    try:
        assert_rule(tables)
    except AssertionError as error:
        find_event = partial(find_violating_write, assert_rule, table)
        raise DeferredViolation(str(error), find_event) from None


class Shop:
    """The shop's database and server, and a record of what callers requested and received."""

    def __init__(self, world: World, load: Load, stock: dict[str, int], is_new: bool) -> None:
        # Every schedule creates these tables and rows, so they share one commit.
        self.world, self.db = world, world.database(f"BEGIN; {TABLES}")
        self.server = AnswerServer(
            world, load, self._handle_request, "shop", "/orders", round_robin=True
        )
        self._delivered: Counter[str] = Counter()
        self._requested_orders: set[Order] = set()
        self._returned_ids: dict[Order, int] = {}
        self._return_events: dict[Order, Event] = {}
        self._rejections: dict[Order, Event] = {}
        self._relayed_ids: list[int] = []
        if not is_new:
            existing_order = Order("grace", "k0", "desk", 1)
            self.db.query(
                "INSERT INTO orders VALUES (?, ?, ?, ?, ?)", (_EXISTING_ORDER_ID, *existing_order)
            )
            self.add_stock("desk", 5)
            self._delivered["desk"] += 1
            self._requested_orders.add(existing_order)
            self._returned_ids[existing_order] = _EXISTING_ORDER_ID
            self._relayed_ids.append(_EXISTING_ORDER_ID)
        for item, units in stock.items():
            self.add_stock(item, units)
        self.db.query("COMMIT")

    def add_stock(self, item: str, units: int) -> None:
        """Add `units` of `item`. An order that was rejected earlier may succeed afterwards."""
        self._delivered[item] += units
        self._rejections.clear()
        self.db.query(
            "INSERT INTO stock VALUES (:item, :units) "
            "ON CONFLICT (item) DO UPDATE SET units = units + :units",
            {"item": item, "units": units},
        )

    def relay_outbox(self) -> None:
        self._relayed_ids += [
            order_id for (order_id,) in self.db.query("SELECT order_id FROM outbox")
        ]
        self.db.query("DELETE FROM outbox")
        self.world.note("the relay sends what is in the outbox, and empties it")

    async def _handle_request(self, process: Process, answer: Any, request: Any) -> tuple[int, Any]:
        order = Order(**request)
        self._requested_orders.add(order)

        def call_answer() -> Any:
            with closing(sqlite3.connect(self.db.path)) as sql:
                return answer(sql, *order)

        try:
            order_id = await asyncio.to_thread(call_answer)
        except sqlite3.OperationalError as error:
            if getattr(error, "sqlite_errorcode", None) not in _TRANSIENT_ERROR_CODES:
                raise
            return 503, {}
        statements = list_statements(self.world.trace, process.name)
        event = record_note(self.world, process, f"returns {order_id!r:.120}")
        # The result of the last statement decides what the answer returns.
        event.where = statements[-1].where if statements else None
        if order_id is not None and type(order_id) is not int:
            message = (
                f"Return the order's id as an int, or None. Your code returned {order_id!r:.80}."
            )
            raise Violation(message, event)
        previous_id = self._returned_ids.get(order, order_id)
        if previous_id != order_id:
            message = f"The {order} returned {previous_id}, and its repeat returned {order_id}."
            raise Violation(message, event)
        if order_id is None:
            self._rejections.setdefault(order, event)
        else:
            self._returned_ids[order] = order_id
            self._return_events.setdefault(order, event)
        return 200, {"id": order_id}

    async def assert_tables_consistent(self) -> None:
        """Await `World.settle`, then compare the tables with the requests and responses."""
        await self.world.settle()
        tables: RowsByTable = {
            name: self.db.query(f"SELECT {columns} FROM {name}")
            for name, columns in _COLUMNS.items()
        }
        _assert_table_rule(self._assert_orders_requested, "orders", tables)
        self._assert_returned_ids_match(_get_placed_orders(tables))
        _assert_table_rule(self._assert_stock_matches, "stock", tables)
        _assert_table_rule(self._assert_outbox_matches, "outbox", tables)
        units: dict[str, int] = dict(tables["stock"])
        for order, event in self._rejections.items():
            remaining = units.get(order.item, 0)
            if remaining >= order.quantity:
                raise Violation(
                    f"The {order} returned None, but its quantity is {order.quantity} and the "
                    f"stock is {remaining}. Return None only if there is too little stock.",
                    event,
                )

    def _assert_orders_requested(self, tables: RowsByTable) -> None:
        for order, order_id in _get_placed_orders(tables).items():
            assert order in self._requested_orders, (
                f"Order {order_id} is {tuple(order)}, which no caller requested."
            )

    def _assert_returned_ids_match(self, placed: dict[Order, int]) -> None:
        for order, event in self._rejections.items():
            if order in placed:
                raise Violation(
                    f"The {order} returned None, but it is in orders, as {placed[order]}. Return "
                    "None only if there is too little stock, and leave no row behind.",
                    event,
                )
        orders_by_id = {order_id: order for order, order_id in placed.items()}
        for order, order_id in self._returned_ids.items():
            if orders_by_id.get(order_id, order) != order:
                reason = f"which is the id of the {orders_by_id[order_id]}"
            elif order not in placed:
                reason = "but it is not in orders. The row must be inserted and committed"
            elif placed[order] != order_id:
                reason = f"but its id is {placed[order]}"
            else:
                continue
            message = f"The {order} returned {order_id}, {reason}."
            raise Violation(message, self._return_events.get(order))

    def _assert_stock_matches(self, tables: RowsByTable) -> None:
        placed = _get_placed_orders(tables)
        units: dict[str, int] = dict(tables["stock"])
        for item in dict.fromkeys([*self._delivered, *units, *(order.item for order in placed)]):
            delivered, remaining = self._delivered[item], units.get(item, 0)
            sold = sum(order.quantity for order in placed if order.item == item)
            summary = (
                f"The shop had {delivered} of {item!r:.40}, and the rows in orders total {sold}"
            )
            assert sold <= delivered, self._add_cause(f"{summary}. The item is oversold.")
            assert remaining == delivered - sold, self._add_cause(
                f"{summary}, so the stock must be {delivered - sold}. It is {remaining}."
            )

    def _add_cause(self, message: str) -> str:
        """Return `message`, followed by the stale read of the stock if the trace has one."""
        cause = explain_stale_read(self.world.trace, "the stock", _STOCK_READ, _STOCK_WRITE)
        return f"{message} {cause}".rstrip()

    def _assert_outbox_matches(self, tables: RowsByTable) -> None:
        placed = _get_placed_orders(tables)
        pending_ids = [order_id for _, order_id in tables["outbox"]]
        message_counts = Counter([*self._relayed_ids, *pending_ids])
        for order_id in message_counts:
            assert order_id in placed.values(), (
                f"The outbox names order {order_id}, which is not among the "
                f"{format_count(len(placed), 'order')} that exist."
            )
        for order_id in placed.values():
            assert message_counts[order_id], (
                f"Order {order_id} is not in the outbox, so it will never ship."
            )
            assert message_counts[order_id] == 1, (
                f"Order {order_id} was put in the outbox {format_times(message_counts[order_id])}."
            )
