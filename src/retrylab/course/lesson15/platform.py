"""Runs a learner's graph, and resumes it after interrupts. Requires the frameworks extra."""

from __future__ import annotations

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
import langgraph.graph  # noqa: F401  Otherwise an answer imports it during a run.
from langgraph.types import Command

from retrylab.core.processes.process import Process
from retrylab.core.trace import Event, Violation
from retrylab.core.world import World
from retrylab.course.kit.providers import make_key_header
from retrylab.course.kit.rules import RuleMonitor, at_most_once, record_note
from retrylab.course.kit.waits import sleep_until_before_midnight
from retrylab.course.lesson15.checkpoints import CheckpointDatabase
from retrylab.course.lesson15.scaffold import open_provider
from retrylab.grading.exercises.exercise import Load


@dataclass(frozen=True)
class Order:
    id: str
    decision: str = "approve"
    faults: Collection[str] | None = None
    """The fault kinds that can be injected while this order is processed, or None for all."""


class Platform:
    """Runs a graph up to its interrupt on one worker, and resumes it on a new worker."""

    def __init__(
        self, world: World, load: Load, durability: str = "sync", price: int | None = None
    ) -> None:
        self._world, self._load, self._durability, self._price = world, load, durability, price
        self.monitor = RuleMonitor()
        self._database = CheckpointDatabase()
        self._quotes: list[tuple[str, int]] = []
        self._order_ids_by_key: dict[str, str] = {}
        """The ID of the order that first used each idempotency key."""
        open_provider(world)

    async def process_orders(self, thread: str, orders: Sequence[Order]) -> None:
        for order in orders:
            await self._process_order(thread, order)

    def _build_graph(self, process: Process, current_order: Order) -> Any:
        async def quote_order(order: str) -> int:
            await process.step("quote")
            cents = 1000 * (len(self._quotes) + 1) + random.randrange(1000)
            self._quotes.append((order, cents if self._price is None else self._price))
            return self._quotes[-1][1]

        async def pay_order(cents: int, key: str) -> str:
            record_call = partial(record_note, self._world, process, f"calls pay(…, {key!r:.40})")
            async with self.monitor.catch_violations(record_call):
                assert isinstance(key, str) and key, (
                    f"The key passed to pay must be a non-empty string, got {key!r:.80}."
                )
                first_order_id = self._order_ids_by_key.setdefault(key, current_order.id)
                assert first_order_id == current_order.id, (
                    f"Order {current_order.id:.20} reused the key of an earlier order, so it "
                    "would never be charged. A thread holds many orders, and amounts repeat: the "
                    "key must identify this order."
                )
            client = process.client("provider", faults=current_order.faults)
            body = {"order": current_order.id, "cents": cents}
            response = await client.post("/charges", json=body, headers=make_key_header(key))
            return str(response.raise_for_status().json()["receipt"])

        saver = self._database.saver(process)
        graph = self._load()(saver, quote_order, pay_order)
        assert hasattr(graph, "aget_state") and graph.checkpointer is saver, (
            "Return `builder.compile(checkpointer=checkpointer)`. Only the checkpointer that "
            "you are given outlives a worker."
        )
        return graph

    async def _run_graph(self, thread: str, order: Order, first_input: Any) -> Any:
        """Run the graph on a new worker until it pauses or ends, and return its state.

        After an error or a crash, `first_input` is sent again only if no new checkpoint was saved.
        """
        config = {"configurable": {"thread_id": thread}}
        checkpoint_configs: list[Any] = []

        async def run_worker(process: Process) -> Any:
            graph = self._build_graph(process, order)
            while True:
                state = await graph.aget_state(config)
                checkpoint_configs.append(state.config)
                graph_input = first_input if state.config == checkpoint_configs[0] else None
                try:
                    await graph.ainvoke(graph_input, config, durability=self._durability)
                except httpx.HTTPError:
                    continue
                return await graph.aget_state(config)

        return await self._world.spawn(
            thread.replace("thread", "worker"), run_worker, faults=order.faults
        )

    def _get_charges(self, order: Order) -> list[Event]:
        return [charge for charge in self._world.effects("charge") if charge["order"] == order.id]

    async def _process_order(self, thread: str, order: Order) -> None:
        state = await self._run_graph(thread, order, {"order": order.id})
        if early_charges := self._get_charges(order):
            raise Violation(
                f"Order {order.id} was charged before Grace answered. Call pay only after "
                "approval.",
                at=early_charges[0],
            )
        assert state.interrupts, "The graph ended without asking Grace. Call `interrupt(...)`."
        assert len(state.interrupts) == 1, (
            "Several parallel nodes called `interrupt`. Call it once."
        )
        payload = state.interrupts[0].value
        displayed = (
            (payload.get("order"), payload.get("cents")) if isinstance(payload, Mapping) else None
        )
        assert displayed in self._quotes and displayed[0] == order.id, (
            f"Grace was shown {payload!r:.80}. The interrupt payload must hold this order and a "
            'quote for it, as `{"order": ..., "cents": ...}`.'
        )
        await sleep_until_before_midnight(0.05)
        self._world.note(
            f"Grace sees {displayed[1]} cents for {order.id} and answers {order.decision!r}"
        )
        state = await self._run_graph(thread, order, Command(resume=order.decision))
        assert not state.interrupts, (
            "Grace answered, and the graph paused again. Call `interrupt` once per order."
        )
        receipt = state.values.get("receipt") if isinstance(state.values, Mapping) else None
        if order.decision == "deny":
            self._assert_order_denied(order, receipt)
        else:
            self._assert_single_charge(order, receipt, displayed[1])

    def _assert_order_denied(self, order: Order, receipt: object) -> None:
        if charges := self._get_charges(order):
            raise Violation(
                f'Grace answered "deny", but order {order.id} was charged.', at=charges[0]
            )
        message = f"Order {order.id} was denied, but the state's receipt is {receipt!r:.80}."
        if str(receipt).startswith("ch_"):
            message += " A thread keeps its values from one order to the next: set it to None."
        assert receipt is None, message

    def _assert_single_charge(self, order: Order, receipt: object, cents: int) -> None:
        charges = self._get_charges(order)
        assert charges, f"Grace approved order {order.id}, and it was never charged."
        at_most_once(
            charges,
            f"Order {order.id} was charged",
            "pay was called again, with a new key. Take the key from a value that was saved "
            "before the pause",
        )
        if charges[0]["cents"] != cents:
            raise Violation(
                f"Grace approved {cents} cents, but {charges[0]['cents']!r} were charged. A node "
                "restarts from its first line when it is resumed: quote in a separate node.",
                at=charges[0],
            )
        expected_receipt = f"ch_{self._world.effects('charge').index(charges[0]) + 1}"
        assert receipt == expected_receipt, (
            f"The receipt is {expected_receipt!r}, but the final state has {receipt!r:.80}."
        )
