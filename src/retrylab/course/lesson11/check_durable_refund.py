"""Checker for the `durable_refund` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from retrylab.core.world import Scenario, World
from retrylab.course.kit.inputs import make_similar_strings
from retrylab.course.kit.providers import open_provider
from retrylab.course.kit.rules import RuleMonitor
from retrylab.course.kit.waits import DAY, MINUTE, sleep_until_before_midnight
from retrylab.course.lesson11.ticket import Ticket
from retrylab.grading.exercises.exercise import Case, Load, exercise

_FAULT_FREE_CLAUSE = (
    "Grace sees one amount, her decision is applied, and the result is the same a week later"
)
_ISOLATION_CLAUSE = "Tickets with equal amounts are refunded independently"
_TIMEOUT_CLAUSE = "A payment that times out is made once"
_TWO_WORKERS_CLAUSE = "All of that holds with two workers at once, under a crash or a long stall"
_TWO_CRASHES_CLAUSE = "All of that holds under two crashes"


async def _process_tickets(
    tickets: list[Ticket], decisions: Mapping[str, str], world: World
) -> None:
    """Run `tickets`, record `decisions` after three days, and rerun each ticket a week later."""
    for ticket in tickets:
        await ticket.advance_workflow()
    await asyncio.sleep(2 * DAY)
    for ticket in tickets:
        if ticket.starts_worker_while_pending:
            await ticket.advance_workflow()
    await asyncio.sleep(DAY)
    await sleep_until_before_midnight(0.5)
    for ticket in tickets:
        await ticket.record_decision(decisions[ticket.name])
        await ticket.advance_workflow()
    await world.settle()
    await asyncio.sleep(7 * DAY)
    world.note("a week later")
    for ticket in tickets:
        ticket.worker_count = 1
        (result,) = await ticket.start_workers()
        assert result == ticket.expected_result, (
            f"A week after the ticket was finished, your code returned {result!r}, "
            f"expected {ticket.expected_result!r}."
        )


async def _run_refunds(
    load: Load, decisions: Mapping[str, str], world: World, **ticket_options: Any
) -> None:
    open_provider(world)
    monitor = RuleMonitor()
    tickets = [Ticket(world, load, monitor, name, **ticket_options) for name in decisions]
    await monitor.run_scenario(_process_tickets(tickets, decisions, world))


async def _check_late_approval(load: Load, world: World) -> None:
    """Approve a ticket after 400 days without a worker, which exceeds any plausible TTL."""

    async def process_ticket() -> None:
        ticket = Ticket(world, load, monitor, "A17")
        await ticket.advance_workflow()
        await asyncio.sleep(400 * DAY)
        await ticket.record_decision("approved")
        await ticket.advance_workflow()

    open_provider(world)
    monitor = RuleMonitor()
    await monitor.run_scenario(process_ticket())


async def _decide_while_worker_runs(load: Load, decision: str, world: World) -> None:
    """Record `decision` for ticket n during the worker's nth Redis round trip, for n up to 8."""

    async def process_tickets() -> None:
        for round_trips in range(1, 9):
            ticket = Ticket(world, load, monitor, f"A{round_trips}")
            await ticket.advance_workflow()
            await asyncio.sleep(3 * DAY)
            worker_task = asyncio.create_task(ticket.start_workers())
            await asyncio.sleep(0.002 * round_trips - 0.001)
            await ticket.record_decision(decision)
            await worker_task
            await ticket.advance_workflow()

    open_provider(world)
    monitor = RuleMonitor()
    await monitor.run_scenario(process_tickets())


@exercise(
    lesson="11",
    points=3,
    signature="async def durable_refund(redis, ticket, desk)",
    clauses=(
        _FAULT_FREE_CLAUSE,
        _ISOLATION_CLAUSE,
        _TIMEOUT_CLAUSE,
        _TWO_WORKERS_CLAUSE,
        _TWO_CRASHES_CLAUSE,
    ),
    hints=(
        "Each call starts with no state. Find the values that would differ if you computed them "
        "again, and store them in Redis before any worker acts on them.",
        (
            "Two workers may both get a proposal. Only one may be stored, and both workers must "
            "use that one. Grace may be asked more than once, but must be asked at least once. "
            "The provider's keys expire after a day, so store the receipt yourself, with no "
            "expiry."
        ),
        "Return a stored receipt if there is one. If no amount is stored, propose one, SET it "
        "with nx=True and GET the stored amount. With no decision, ask and return 'waiting'. If "
        "approved, pay with a key derived from the ticket, store the receipt and return it.",
    ),
)
def durable_refund(load: Load) -> Iterator[Case | str]:
    def make_approval_scenario(**ticket_options: Any) -> Scenario:
        return partial(_run_refunds, load, {"A17": "approved"}, **ticket_options)

    def make_denial_scenario(**ticket_options: Any) -> Scenario:
        return partial(_run_refunds, load, {"B52": "denied"}, **ticket_options)

    yield _FAULT_FREE_CLAUSE
    yield Case(
        "an approval after three days, and a repeat a week later",
        make_approval_scenario(starts_worker_while_pending=True),
    )
    yield Case("a denial", make_denial_scenario(starts_worker_while_pending=True))
    yield Case(
        "a proposal of 0 cents", make_approval_scenario(cents=0, starts_worker_while_pending=True)
    )
    for decision in ("denied", "approved"):
        scenario = partial(_decide_while_worker_runs, load, decision)
        yield Case(f"tickets that are {decision} while a worker is at work", scenario)
    yield Case("an approval after 400 days", partial(_check_late_approval, load))
    yield _ISOLATION_CLAUSE
    three_tickets = {"A17": "approved", "order 9": "denied", "C3": "approved"}
    yield Case("three tickets for equal amounts", partial(_run_refunds, load, three_tickets))
    similar_tickets = dict.fromkeys([*make_similar_strings(), "eu:k1", "Zoë"], "approved")
    yield Case("tickets whose names are alike", partial(_run_refunds, load, similar_tickets))
    yield _TIMEOUT_CLAUSE
    yield Case(
        "a reply that is lost just before midnight", make_approval_scenario(timeouts=["reply"])
    )
    yield Case("payments that time out", make_approval_scenario(timeouts=["request", "reply"]))
    yield Case(
        "replies that are lost for three minutes", make_approval_scenario(outage_seconds=3 * MINUTE)
    )
    yield _TWO_WORKERS_CLAUSE
    yield Case("two workers at once, and a denial", make_denial_scenario(worker_count=2))
    yield Case(
        "two workers at once, and a lost reply",
        make_approval_scenario(worker_count=2, timeouts=["reply"]),
    )
    two_workers = make_approval_scenario(worker_count=2)
    yield Case("two workers at once, and a crash or a stall", two_workers, max_faults=1, stall=400)
    yield _TWO_CRASHES_CLAUSE
    yield Case("a denial and a crash", make_denial_scenario(), max_faults=1, faults=["crash"])
    lost_response = make_approval_scenario(timeouts=["reply"])
    yield Case("a lost reply and a crash", lost_response, max_faults=1, faults=["crash"])
    yield Case("up to two crashes", make_approval_scenario(), max_faults=2, faults=["crash"])
