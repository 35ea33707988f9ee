"""Checker for the `submit_expense_once` exercise."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from functools import partial

import httpx

from retrylab.core.execution.diagnosis import describe_error
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.trace import Event, RequestEvent, Violation
from retrylab.core.world import World
from retrylab.course.kit.clients import BROKEN_CONNECTION_ERRORS, make_client_failing_once
from retrylab.course.kit.inputs import generate_strings
from retrylab.course.kit.rules import at_most_once
from retrylab.course.kit.waits import HOUR, CallResult, wait_and_record_result
from retrylab.course.lesson04 import open_expenses
from retrylab.grading.exercises.exercise import Case, Load, exercise

_EXERCISE_NAME = "submit_expense_once"
_CENTS = 8900


def _assert_at_most_one_report(reports: Sequence[Event]) -> None:
    at_most_once(
        reports,
        "The report was filed",
        "it was sent again while an earlier attempt could have arrived, or still could. "
        "Resubmit only after 'not sent'",
    )


def _assert_correct_result(
    reference: str, result: CallResult, attempts: Sequence[RequestEvent], report_id: str | None
) -> None:
    """Check a call's `result`. `report_id` is the ID of a report filed before the call returned."""
    if not attempts and result.error:
        raise Violation(
            f"{_EXERCISE_NAME} failed before it sent anything. {describe_error(result.error)}"
        )
    if rejected_attempts := [attempt for attempt in attempts if attempt.status in (400, 404, 405)]:
        raise Violation(
            f"The service returned {rejected_attempts[0]['status']}. It accepts POST /reports "
            'with `json={"reference": ..., "cents": ...}`, and GET /reports.',
            at=rejected_attempts[0],
        )
    if report_id and result.value == report_id:
        return
    posts = [attempt for attempt in attempts if attempt.method == "POST"]
    sent_posts = [post for post in posts if post.error != "ConnectError"]
    gave_up_message = result.describe_giving_up(_EXERCISE_NAME, len(attempts))
    if not sent_posts:
        assert posts or (attempts and result.error), (
            f"No report was ever sent, but {_EXERCISE_NAME} returned {result.value!r:.60}."
        )
        raise Violation(f"{gave_up_message} No report was ever sent, so it is safe to retry.")
    lookups = [a for a in attempts if a.method == "GET" and a.status == 200]
    received_id = sent_posts[-1].status == 201
    assert received_id or (lookups and lookups[-1].time > sent_posts[-1].time), (
        f"{gave_up_message} It has no id, and no look-up has succeeded since the report was sent. "
        "A look-up is a read: retry it until it succeeds."
    )
    assert not result.error, (
        f"{_EXERCISE_NAME} must return an id or 'unknown'. It raised {describe_error(result.error)}"
    )
    assert not received_id, (
        f"The report's id is {report_id!r}, but {_EXERCISE_NAME} returned {result.value!r:.60}."
    )
    assert not str(result.value).startswith("old_"), (
        f"{result.value!r} is the id of another report. Look up exactly {reference!r:.60}: "
        "`params=` encodes it."
    )
    assert not report_id, (
        f"Report {report_id!r} for {reference!r:.60} had been filed, but the result was "
        f"{result.value!r:.60}. Look up exactly that reference: `params=` encodes it."
    )
    assert result.value == "unknown", (
        f"No report can be found yet, so the result must be 'unknown', not {result.value!r:.60}."
    )


async def _check_submissions(load: Load, references: Sequence[str], world: World) -> None:
    def get_reports(reference: str) -> list[Event]:
        return [report for report in world.effects() if report["reference"] == reference]

    last_reference = references[-1]
    similar = (
        last_reference + "1",
        last_reference[:-1],
        last_reference.swapcase(),
        last_reference.strip(),
        last_reference.partition("&")[0],
    )
    open_expenses(world, filed=[other for other in similar if other not in references])
    answer, client = load(), world.client("expenses")
    calls = []
    for reference in references:
        first_request_index = len(world.requests())
        result = await wait_and_record_result(world, answer(client, reference, _CENTS))
        numbered = enumerate(world.effects(), 1)
        report_id = next((f"rep_{n}" for n, e in numbered if e["reference"] == reference), None)
        calls.append((reference, result, world.requests()[first_request_index:], report_id))
    await world.settle()
    for report in world.effects():
        if report["reference"] not in references or report["cents"] != _CENTS:
            raise Violation(
                f"Expected a report for {last_reference!r:.60} and {_CENTS} cents, got "
                f"{report.data}.",
                at=report,
            )
    for reference in references:
        _assert_at_most_one_report(get_reports(reference))
    for call in calls:
        _assert_correct_result(*call)


async def _check_broken_connection(
    load: Load, error: type[httpx.TransportError], world: World
) -> None:
    open_expenses(world)
    client = make_client_failing_once(world, "expenses", error, served=True)
    await wait_and_record_result(world, load()(client, "trip-42", _CENTS))
    await world.settle()
    _assert_at_most_one_report(world.effects())


async def _check_connection_timeout(
    load: Load, error: type[httpx.TransportError], unretried_errors: set[str], world: World
) -> None:
    """Add the name of `error` to `unretried_errors` if the answer does not resubmit after it.

    No network fault raises this error, so the omission is reported but does not affect the score.
    """
    open_expenses(world)
    client = make_client_failing_once(world, "expenses", error, served=False)
    await wait_and_record_result(world, load()(client, "trip-42", _CENTS))
    await world.settle()
    _assert_at_most_one_report(world.effects())
    if not world.effects():
        unretried_errors.add(error.__name__)


_CLAUSES = (
    "With no fault, the report is filed and its id returned",
    "Under any one fault: one report at most, and its id or a true 'unknown'",
    "The reference can be any string",
    "The same holds under any two faults",
)


@exercise(
    lesson="04",
    points=2,
    signature="async def submit_expense_once(client, reference, cents)",
    hints=(
        "Only one kind of failure makes it safe to POST again. Lesson 01 describes it.",
        (
            "After any other failure, never POST again. Look the report up, and remember that the "
            "look-up crosses the same network."
        ),
        "Write two loops. The first posts, and retries only on `httpx.ConnectError`, "
        "`ConnectTimeout` or `PoolTimeout`. The second gets `/reports` until it has a 200, then "
        "returns the id or 'unknown'.",
    ),
    clauses=_CLAUSES,
)
def submit_expense_once(load: Load) -> Generator[Case | str, None, Warning | None]:
    no_fault_clause, one_fault_clause, any_reference_clause, two_faults_clause = _CLAUSES
    faults = [kind for kind in NETWORK_FAULTS if kind != "duplicate"]
    make_search_case = partial(Case, max_faults=1, faults=faults, delay=HOUR)
    one_report = partial(_check_submissions, load, ["trip-42"])

    yield no_fault_clause
    yield Case("one report", one_report)

    yield one_fault_clause
    yield make_search_case("one report, one fault", one_report)
    yield make_search_case(
        "two reports, one fault", partial(_check_submissions, load, ["trip-42", "trip-4"])
    )
    for error in BROKEN_CONNECTION_ERRORS:
        yield Case(
            f"a {error.__name__} after the report", partial(_check_broken_connection, load, error)
        )
    unretried_errors: set[str] = set()
    for timeout in (httpx.ConnectTimeout, httpx.PoolTimeout):
        yield Case(
            f"a {timeout.__name__}",
            partial(_check_connection_timeout, load, timeout, unretried_errors),
        )

    yield any_reference_clause
    for reference in ("R&D #7 + café", " 100%25 ", "", "0", *generate_strings(6)):
        for fault in ("drop-response", "drop-request"):
            yield Case(
                f"the reference {reference!r:.24}, and a {fault}",
                partial(_check_submissions, load, [reference]),
                plan=f"{fault} at expenses POST /reports #1",
            )

    yield two_faults_clause
    yield make_search_case("one report, two faults", one_report, max_faults=2, extra_seeds=150)
    if unretried_errors:
        return Warning(
            f"Not scored: after a {' or a '.join(sorted(unretried_errors))} nothing was sent "
            "either, and submit_expense_once did not submit again."
        )
    return None
