"""Checker for the `langgraph_charge_once` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

from retrylab.core.world import Scenario, World
from retrylab.course.kit.frameworks import disable_telemetry
from retrylab.course.kit.inputs import make_similar_strings
from retrylab.grading.exercises.exercise import Case, Load, exercise

_APPROVED_CLAUSE = "It pauses once, and after an approval charges the amount that Grace saw"
_DENIED_CLAUSE = "After a denial it charges nothing, and has no receipt"
_ISOLATION_CLAUSE = "Orders are independent, in one thread or several, even at one price"
_FAULT_CLAUSE = "All of that holds under a crash or an error of pay, with each durability"

_FAULTS = ("refuse", "drop-response", "error-before", "error-after", "crash")


@exercise(
    lesson="15",
    points=2,
    signature="def langgraph_charge_once(checkpointer, quote, pay)",
    needs=("langgraph",),
    clauses=(_APPROVED_CLAUSE, _DENIED_CLAUSE, _ISOLATION_CLAUSE, _FAULT_CLAUSE),
    hints=(
        "For each line of each node, ask what happens if it runs twice. Determine which lines run "
        "again after `interrupt`, and which after a crash.",
        "Only what a node returns is saved. Quote in one node, ask in the next. The key must be "
        "the same on every run of the paying node, and differ between the orders of one thread.",
        'One node returns `{"cents": await quote(order), "receipt": None}`. The next calls '
        '`interrupt({"order": ..., "cents": ...})` and, on "approve", returns the receipt of '
        '`await pay(cents, f"charge:{order}")`.',
    ),
)
def langgraph_charge_once(load: Load) -> Iterator[Case | str]:
    disable_telemetry()
    # Import here because LangGraph is optional, and so that the import is not part of a run.
    from retrylab.course.lesson15.platform import Order, Platform

    def make_scenario(*threads: list[Order], **platform_options: Any) -> Scenario:
        """Return a scenario whose `threads` run concurrently, each processing its orders in
        sequence.
        """

        async def run_threads(world: World) -> None:
            platform = Platform(world, load, **platform_options)
            thread_coroutines = (
                platform.process_orders(f"thread-{n}", orders)
                for n, orders in enumerate(threads, 1)
            )
            await platform.monitor.run_scenario(asyncio.gather(*thread_coroutines))

        return run_threads

    order, denied = Order("A17"), Order("C40", "deny")
    yield _APPROVED_CLAUSE
    yield Case("an approved order", make_scenario([order]))
    yield Case("a quote of 0 cents", make_scenario([order], price=0))
    yield _DENIED_CLAUSE
    yield Case("a denied order", make_scenario([denied]))
    yield _ISOLATION_CLAUSE
    yield Case(
        "several orders at one price", make_scenario([order, denied, Order("A19")], price=350)
    )
    yield Case("several orders at new prices", make_scenario([denied, order, Order("A19")]))
    yield Case(
        "two threads at once, at one price", make_scenario([order], [Order("B2")], price=350)
    )
    similar_orders = [
        Order(name) for name in (*make_similar_strings()[:4], *make_similar_strings()[-2:])
    ]
    yield Case("orders whose ids are alike", make_scenario(similar_orders, price=350))
    yield _FAULT_CLAUSE
    first_order = Order("A16", faults=())
    for durability in ("sync", "async", "exit"):
        scenario = make_scenario([order], durability=durability)
        yield Case(
            f'one fault, with durability="{durability}"', scenario, max_faults=1, faults=_FAULTS
        )
    for title, second_order in (("approved", order), ("denied", denied)):
        scenario = make_scenario([first_order, second_order], durability="async")
        yield Case(
            f"one fault in a second order, which is {title}", scenario, max_faults=1, faults=_FAULTS
        )
