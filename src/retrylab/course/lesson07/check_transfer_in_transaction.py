"""Checker for the `transfer_in_transaction` exercise."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import httpx

from retrylab.core.trace import StepEvent, Violation, filter_events, format_duration
from retrylab.core.world import World
from retrylab.course.kit.rules import format_times
from retrylab.course.lesson07 import BANK
from retrylab.course.lesson07.calls import (
    IMMEDIATE_SECONDS,
    AnswerCall,
    await_answer,
    has_crashed_since,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise
from retrylab.tools import lab, tool_app

_ONCE_CLAUSE = "It moves the money once for each id, and closes its session"
_INSUFFICIENT_FUNDS_CLAUSE = "With too little money it changes nothing, and raises at once"
_CONCURRENCY_CLAUSE = "Another transfer may run at the same time"
_CRASH_CLAUSE = "It survives a crash just before its commit, and then one just after"
_ONE_FAULT_CLAUSE = (
    "It survives any one fault: in a new transfer, a repeat, a refusal, or two at once"
)

_UNUSUAL_NAME = "Zoë 100% ?"
_SETUP_SQL = (
    f"BEGIN; {BANK} INSERT INTO accounts VALUES ('{_UNUSUAL_NAME}', 0), ('Ada', 0); COMMIT;"
)

Balances = dict[str, int]


class Transfer(NamedTuple):
    id: str
    source: str
    target: str
    cents: int

    def apply_to_balances(self, balances: Balances, repeats: int = 1) -> Balances:
        """Return `balances` with this transfer applied `repeats` times. -1 reverses it."""
        moved = repeats * self.cents
        changes = {self.source: -moved, self.target: moved}
        return {name: cents + changes.get(name, 0) for name, cents in balances.items()}


class Bank:
    """The database service, its expected balances, and the responses that the answer received."""

    def __init__(self, world: World, database: lab.Database) -> None:
        self._world, self._database = world, database
        world.serve("db", tool_app([lab.execute_sql, lab.commit], shared=database, idle=30))
        self.expected_balances = self.read_balances()
        self._committed_ids: set[str] = set()
        self._sessions: dict[str, float] = {}
        """When the answer received each session ID. A session is removed after a 410."""
        self._rejection_times: list[float] = []

    def read_balances(self) -> Balances:
        return dict(self._database.query("SELECT name, cents FROM accounts"))

    async def _record_response(self, response: httpx.Response) -> None:
        await response.aread()
        if response.status_code == 200 and response.url.path == "/begin_transaction":
            self._sessions.setdefault(response.json()["result"], self._world.now)
        if response.status_code == 410:
            request_text = f"{response.url} {response.request.content!r}"
            for session in list(self._sessions):
                if session in request_text:
                    del self._sessions[session]
        if response.status_code == 400 and "CHECK constraint" in response.text:
            self._rejection_times.append(self._world.now)

    async def run_transfer(
        self, answer: Any, transfer: Transfer, lane: str = "client", *, fault_free: bool = False
    ) -> AnswerCall:
        """Call `answer`, which must raise if `transfer` has insufficient funds, and else return."""
        world, start_time = self._world, self._world.now
        hooks = {"response": [self._record_response]}
        client = world.client("db", name=lane, faults=[] if fault_free else None, event_hooks=hooks)
        world.note(f"transfer {transfer.id!r:.40}: {transfer.cents} from {transfer.source}")
        call = await await_answer(world, answer(client, *transfer), lane)
        if (
            transfer.id not in self._committed_ids
            and transfer.cents > self.expected_balances[transfer.source]
        ):
            self._assert_transfer_rejected(transfer, call, start_time)
        elif call.error:
            call.raise_if_failed("transfer_in_transaction")
        elif transfer.id not in self._committed_ids:
            self._committed_ids.add(transfer.id)
            self.expected_balances = transfer.apply_to_balances(self.expected_balances)
        return call

    def _assert_transfer_rejected(
        self, transfer: Transfer, call: AnswerCall, start_time: float
    ) -> None:
        """Check that `call` raised, and in a fault-free run that it did so without retrying."""
        if not call.error:
            raise Violation(
                f"{transfer.source} has insufficient funds, but your code returned. "
                "Raise an exception."
            )
        if any(event.fault for event in self._world.trace):
            return
        rejection_times = [time for time in self._rejection_times if time >= start_time]
        advice = "Insufficient funds is a permanent error. Raise immediately"
        if len(rejection_times) > 1:
            raise Violation(
                f"{advice}: your code tried the debit {format_times(len(rejection_times))}."
            )
        if rejection_times:
            is_too_slow = call.end_time - rejection_times[0] > IMMEDIATE_SECONDS
        else:
            # The database never rejects the debit of an answer that reads the balance first.
            is_too_slow = call.end_time - start_time > 2
        if is_too_slow:
            raise Violation(f"{advice}: your code took {format_duration(round(call.seconds, 1))}.")

    def assert_balances(self, transfers: Sequence[Transfer], call: AnswerCall) -> None:
        """Raise `Violation`, with the likely cause, if the balances differ from those expected.

        `transfers` are the transfers that have run since the balances were last correct.
        """
        actual, expected = self.read_balances(), self.expected_balances
        if actual == expected:
            return
        wrong_accounts = [name for name in expected if actual.get(name) != expected[name]]
        differences = ", ".join(
            f"{name} has {actual.get(name)}, not {expected[name]}" for name in wrong_accounts
        )
        commits = [
            step for step in filter_events(self._world.trace, StepEvent) if step.text == "COMMIT"
        ]
        for transfer in transfers:
            if actual == transfer.apply_to_balances(expected, -1):
                call.raise_if_failed("transfer_in_transaction")
                raise Violation(
                    f"Your code returned, but the money of {transfer.id!r:.40} did not move: "
                    f"{differences}. Both updates must be correct and committed."
                )
            for extra_count in range(1, 20):
                if actual == transfer.apply_to_balances(expected, extra_count):
                    raise Violation(
                        f"The money of {transfer.id!r:.40} moved {format_times(extra_count + 1)}: "
                        f"{differences}. Either a committed transfer was repeated, or a statement "
                        "was executed twice.",
                        at=commits[-min(extra_count, len(commits))],
                    )
        cause = "The wrong amounts were committed"
        if sum(actual.values()) != sum(expected.values()):
            cause = "The total balance changed, because a debit or a credit ran twice or alone"
        raise Violation(f"{cause}: {differences}.", at=commits[-1] if commits else None)

    def assert_sessions_closed(self) -> None:
        """Check that the answer sent a DELETE for each session. The request may have been lost."""
        requests = self._world.requests()
        deletions = [request for request in requests if request.method == "DELETE"]
        closed_sessions = {request.path.rpartition("/")[2] for request in deletions}
        for session, opened_at in self._sessions.items():
            if session in closed_sessions or has_crashed_since(self._world, opened_at - 0.02):
                continue
            previous_requests = [request for request in requests if request.time < opened_at]
            raise Violation(
                f"Your code left its session {session:.7}… open. Close it whether the attempt "
                "succeeds or fails: an open transaction blocks all other writers.",
                at=previous_requests[-1],
            )


async def _run_sequential_transfers(
    load: Load, transfers: Sequence[Transfer], world: World
) -> None:
    """Run each of `transfers` with a reloaded answer. Inject network faults only into the last."""
    with lab.Database(_SETUP_SQL) as database:
        bank = Bank(world, database)
        for number, transfer in enumerate(transfers, 1):
            call = await bank.run_transfer(load(), transfer, fault_free=number < len(transfers))
            bank.assert_balances([transfer], call)
        await world.settle()
        bank.assert_balances(transfers, call)
        bank.assert_sessions_closed()


async def _run_concurrent_transfers(
    load: Load, transfers: Sequence[Transfer], world: World
) -> None:
    """Run two `transfers` concurrently in one process. The funds suffice in either order."""
    with lab.Database(_SETUP_SQL) as database:
        bank, answer = Bank(world, database), load()
        first, second = transfers
        _, call = await asyncio.gather(
            bank.run_transfer(answer, first),
            bank.run_transfer(answer, second, "other", fault_free=True),
        )
        bank.assert_balances(transfers, call)
        await world.settle()
        bank.assert_balances(transfers, call)
        bank.assert_sessions_closed()


@exercise(
    lesson="07",
    points=3,
    signature="async def transfer_in_transaction(client, transfer_id, source, target, cents)",
    hints=(
        "A lost session discards its uncommitted work, so the unit of retry is the whole "
        "transaction. Also handle a commit that succeeded just before the crash.",
        "Insert transfer_id into `transfers` in the same transaction as the updates, and look for "
        "it first. Number the statements, since a duplicate would run an UPDATE twice.",
        "Loop: begin; SELECT the id, and stop if it is there; INSERT, UPDATE, UPDATE, commit, "
        "each with the next seq. In a `finally`, DELETE the session if you got one, under "
        "`with suppress(httpx.TransportError):`. After any other transport error, or a "
        "5xx, 409, 410 or 429, sleep and repeat, for longer than a leaked lock lasts.",
    ),
    clauses=(
        _ONCE_CLAUSE,
        _INSUFFICIENT_FUNDS_CLAUSE,
        _CONCURRENCY_CLAUSE,
        _CRASH_CLAUSE,
        _ONE_FAULT_CLAUSE,
    ),
)
def transfer_in_transaction(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, *transfers: Transfer, **options: Any) -> Case:
        return Case(title, partial(_run_sequential_transfers, load, transfers), **options)

    rent = Transfer("t-1", "ada", "grace", 300)
    second_transfer = Transfer("it's t-2", "grace", "ada's savings", 45)
    full_balance, overdraft = rent._replace(cents=1000), Transfer("t-4", "grace", "ada", 101)
    ids = ("t-1", "T-1", "t-10", "t_1", "t%", "7", "007", "", "für 東京", "t-1 ")

    yield _ONCE_CLAUSE
    yield make_case("one transfer", rent)
    yield make_case("the same transfer again", rent, second_transfer, rent)
    yield make_case("a repeat after the account was emptied", full_balance, full_balance)
    yield make_case(
        "equal transfers with ids that look alike", *(Transfer(i, *rent[1:3], 5) for i in ids)
    )
    yield make_case(
        "unusual names",
        rent._replace(target=_UNUSUAL_NAME),
        Transfer("t-5", _UNUSUAL_NAME, "Ada", 1),
    )
    yield make_case("the same transfer, twelve times", *[rent] * 12)

    yield _INSUFFICIENT_FUNDS_CLAUSE
    yield make_case("too little money", overdraft)
    yield make_case("too little money, and then enough", overdraft, overdraft, rent, overdraft)

    yield _CONCURRENCY_CLAUSE
    yield Case(
        "two transfers at once", partial(_run_concurrent_transfers, load, [rent, second_transfer])
    )
    yield Case(
        "the same transfer twice at once", partial(_run_concurrent_transfers, load, [rent, rent])
    )

    yield _CRASH_CLAUSE
    crash_plan = "crash at db step COMMIT #1; crash at db reply POST /commit #1"
    for transfer in (rent, full_balance):
        title = f"a crash before the commit of {transfer.cents}, then one after it"
        yield make_case(title, transfer, plan=crash_plan)

    yield _ONE_FAULT_CLAUSE
    yield make_case("any one fault", rent, max_faults=1)
    # The other initial states use one representative of each group of similar faults.
    faults = ["drop-response", "error-before", "duplicate"]
    yield make_case(
        "too little money, and one fault", overdraft, max_faults=1, faults=[*faults, "crash"]
    )
    yield make_case("a repeat, and one fault", rent, rent, max_faults=1, faults=faults)
    concurrent_scenario = partial(_run_concurrent_transfers, load, [rent, second_transfer])
    yield Case(
        "two at once, and one fault",
        concurrent_scenario,
        max_faults=1,
        faults=["drop-response", "crash"],
    )
