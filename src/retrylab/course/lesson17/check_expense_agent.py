"""Checker for the `expense_agent` exercise."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.world import Scenario
from retrylab.course.lesson17.claim import APPROVAL_LIMIT_CENTS, SUBMIT_TOOL
from retrylab.course.lesson17.office import SITUATIONS, Situation, office
from retrylab.grading.exercises.exercise import Case, Load, exercise

_FAULT_FREE_CLAUSE = (
    "A claim is filed once, with approval if it needs one, and is unchanged a week later"
)
_MODEL_CLAUSE = "The first amount is final, even if the model repeats or changes its call"
_ISOLATION_CLAUSE = "Claims for equal amounts are filed independently"
_DISRUPTION_CLAUSE = "It handles a deploy, lost responses, a model outage and a second worker"
_LOST_RESPONSE_CLAUSE = "It recovers from a lost response followed by a crash"
_ONE_FAULT_CLAUSE = "An approved claim completes under any one crash or network fault"
_STALL_CLAUSE = "It handles a stall in which another worker takes over"


@exercise(
    lesson="17",
    points=6,
    signature="async def expense_agent(redis, client, model, claim, request)",
    clauses=(
        _FAULT_FREE_CLAUSE,
        _MODEL_CLAUSE,
        _ISOLATION_CLAUSE,
        _DISRUPTION_CLAUSE,
        _LOST_RESPONSE_CLAUSE,
        _ONE_FAULT_CLAUSE,
        _STALL_CLAUSE,
    ),
    hints=(
        "Take the cases in order: each adds a requirement. Start from the lesson's second draft. "
        "For each tool, identify the intent and an identifier for it that the next worker can "
        "recover.",
        (
            "A call's id is stored before the call runs, so it can be the key of a terminal call. "
            "The report's intent is the claim: it needs a separate record, with the first amount "
            "and then the report's id. Distinguish a rejected call from one with no response."
        ),
        "Run a Thread named after the claim, and pass key=call.id to Harness.call. If the "
        "result's error is 'no-answer', return 'waiting'; raise ToolError for any other. For a "
        "report: HSETNX the amount and reject any other, return a stored id, ask Grace if it is "
        "over the limit (policy=Policy.RETRY), file it under a key made from the claim, and "
        "store the id. Close the thread's session before you return the answer.",
    ),
)
def expense_agent(load: Load) -> Iterator[Case | str]:
    def make_scenario(situation: Situation) -> Scenario:
        return partial(office, agent=lambda *arguments: load()(*arguments), situation=situation)

    def make_case(title: str, plan: str = "", **situation_fields: Any) -> Case:
        """Return a case for `Situation(**situation_fields)`, or by default `SITUATIONS[title]`."""
        situation = Situation(**situation_fields) if situation_fields else SITUATIONS[title]
        return Case(title, make_scenario(situation), plan=plan)

    yield _FAULT_FREE_CLAUSE
    yield make_case("a small claim")
    yield make_case("Grace approves after three days")
    yield make_case("a claim of one cent over the limit", cents=APPROVAL_LIMIT_CENTS + 1)
    yield _MODEL_CLAUSE
    yield make_case("the model re-issues the report")
    yield make_case("Grace denies it, and the model tries for less")
    yield make_case(
        "Grace denies it, and the model asks again", decision="denied", repeats_denied_amount=True
    )
    yield make_case("the model fumbles")
    yield make_case(
        "the model fumbles a claim that Grace approves", makes_mistakes=True, reissues_report=True
    )
    yield make_case("the model tries for less after filing", cents=4200, lowers_amount=True)
    yield _ISOLATION_CLAUSE
    yield make_case("two claims for equal amounts")
    yield make_case("three large claims with like names", claims=("trip-70", "trip-7", "TRIP-7"))
    yield _DISRUPTION_CLAUSE
    yield make_case("a deploy ends the session")
    yield make_case("replies are lost for ten minutes")
    yield make_case("replies are lost across midnight", disruption="gateway", at_midnight=True)
    yield make_case("the model is down for two days")
    yield make_case("two workers start at once")
    yield make_case("two workers start at once on a small claim", cents=4200, worker_count=2)
    yield _LOST_RESPONSE_CLAUSE
    yield make_case(
        "a small claim, a lost reply, a crash and a re-issued call",
        f"drop-response at tools POST /{SUBMIT_TOOL} #1; crash at worker step ask the model #5",
        cents=9900,
        reissues_report=True,
    )
    for tool, request_number in (
        ("open_terminal_session", 1),
        ("ask_grace", 1),
        (SUBMIT_TOOL, 1),
        ("run_command", 2),
    ):
        lost_response = f"drop-response at tools POST /{tool} #{request_number}"
        plan = f"{lost_response}; crash at worker call tools POST /{tool} #{request_number + 1}"
        yield make_case(f"a crash before {tool} is sent again", plan, at_midnight=True)
    approved = make_scenario(Situation(redelivered=False))
    yield _ONE_FAULT_CLAUSE
    yield Case("a crash at any step", approved, max_faults=1, faults=["crash"])
    yield Case("a network fault on any request", approved, max_faults=1, faults=NETWORK_FAULTS)
    yield _STALL_CLAUSE
    takeover = "a stall at any step, while another worker takes over"
    yield Case(takeover, approved, max_faults=1, faults=["stall"], stall=400)
