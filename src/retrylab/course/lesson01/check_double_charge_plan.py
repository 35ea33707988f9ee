"""Checker for the `double_charge_plan` exercise."""

from __future__ import annotations

from collections.abc import Iterator

from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import format_times
from retrylab.course.lesson01 import two_customers
from retrylab.grading.exercises.exercise import Case, Load, exercise

_EXPECTED_CHARGE_COUNTS = {"Ada": 1, "Grace": 2}


def _describe_charge_count(charge_count: int) -> str:
    return format_times(charge_count) if charge_count else "not at all"


async def _assert_grace_charged_twice(world: World) -> None:
    await two_customers(world)
    duplicates = [event for event in world.trace if event.fault == "duplicate"]
    if duplicates:
        message = "With `duplicate` the network repeats the request. Make the retry loop do it."
        raise Violation(message, at=duplicates[0])
    charge_counts = {}
    excess_charges = []
    for customer, expected_count in _EXPECTED_CHARGE_COUNTS.items():
        charges = [charge for charge in world.effects("charge") if charge["customer"] == customer]
        charge_counts[customer] = len(charges)
        excess_charges += charges[expected_count:]
    if charge_counts != _EXPECTED_CHARGE_COUNTS:
        ada_text = _describe_charge_count(charge_counts["Ada"])
        grace_text = _describe_charge_count(charge_counts["Grace"])
        raise Violation(
            f"Under this plan Ada is charged {ada_text} and Grace {grace_text}. The plan must "
            "charge Ada once and Grace twice.",
            at=min(excess_charges, key=lambda charge: charge.time, default=None),
        )


@exercise(
    lesson="01",
    hints=(
        "A double charge needs an attempt that charges, but looks like a failure to the caller.",
        "Steps are counted over the whole run, not per customer. Find the step number of Grace's "
        "first request.",
        "Fill in 'drop-response at shop POST /charges #N'.",
    ),
)
def double_charge_plan(load: Load) -> Iterator[Case]:
    plan = load()
    assert isinstance(plan, str), f"The plan must be a string, got {plan!r:.60}."
    yield Case("your plan", _assert_grace_charged_twice, plan=plan, strict=True, show=True)
