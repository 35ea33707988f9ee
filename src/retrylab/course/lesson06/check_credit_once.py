"""Checker for the `credit_once` exercise."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from retrylab.core.processes.process import Process
from retrylab.core.results import DeferredViolation, Run
from retrylab.core.trace import Event, RedisEvent, Violation, filter_events
from retrylab.core.world import World
from retrylab.course.kit.answer_server import DISTINCT_FAULTS, AnswerServer
from retrylab.course.kit.inputs import generate_strings, make_similar_strings
from retrylab.course.kit.rules import explain_stale_read
from retrylab.course.kit.waits import (
    DAY,
    HOUR,
    MINUTE,
    sleep_until,
    sleep_until_before_midnight,
    wait_for_result,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise

_Json = dict[str, Any]

_DEADLINE = 5 * MINUTE


def _make_credit(key: str, cents: int, account: str = "ada") -> _Json:
    return {"key": key, "account": account, "cents": cents}


_FIRST, _SECOND = _make_credit("k1", 500), _make_credit("k2", 30)


class _Bank:
    """A service that credits accounts through the answer and validates each result."""

    def __init__(
        self, world: World, load: Load, opening_balance: int | None, **options: Any
    ) -> None:
        self.world, self.load, self.opening_balance = world, load, opening_balance
        self.results_by_key: dict[str, tuple[_Json, int]] = {}
        """The credit and the first balance returned for each idempotency key."""
        self._last_commands: dict[str, Event | None] = {}
        """The last Redis command of the first call that returned, for each idempotency key."""
        self.server = AnswerServer(world, load, self._handle_credit, "bank", "/credits", **options)
        self.send_until_final_status = self.server.send_until_final_status

    async def _handle_credit(self, process: Process, answer: Any, credit: _Json) -> tuple[int, Any]:
        key = credit["key"]
        balance = await answer(process.redis, key, credit["account"], credit["cents"])
        make_violation = partial(self.server.make_return_violation, process, balance)
        if type(balance) is not int:
            raise make_violation(
                f"Return the balance as an int. Your code returned {balance!r:.80}."
            )
        if key not in self._last_commands:
            commands = reversed(filter_events(self.world.trace, RedisEvent))
            self._last_commands[key] = next((e for e in commands if e.lane == process.name), None)
        _, first_balance = self.results_by_key.setdefault(key, (credit, balance))
        if balance != first_balance:
            raise make_violation(
                f"The credit of {credit['cents']} with key {key!r:.60} returned {first_balance}, "
                f"and its repeat returned {balance}. A repeat must leave the balance unchanged "
                "and return the same value."
            )
        return 200, {"balance": balance}

    async def assert_balances(self) -> None:
        """Await `World.settle`, then check the balance of every credited account."""
        await self.world.settle()
        results_by_account: dict[str, list[tuple[_Json, int]]] = {}
        for credit, balance in self.results_by_key.values():
            results_by_account.setdefault(credit["account"], []).append((credit, balance))
        for account, results in results_by_account.items():
            await self._assert_account_balance(account, results)

    async def _assert_account_balance(self, account: str, results: list[tuple[_Json, int]]) -> None:
        """Check the stored balance of `account`, and the balance returned for each credit."""
        balance = (self.opening_balance or 0) if account == "ada" else 0
        amounts = [credit["cents"] for credit, _ in results]
        expected_balance = balance + sum(amounts)
        key = f"balance:{account}"
        stored_balance = await self.world.redis.get(key)
        # A new account that has only been credited 0 may still have no balance key.
        if (stored_balance or "0") != str(expected_balance):
            if len(amounts) < 4:
                amounts_text = " and ".join(map(str, amounts))
            else:
                amounts_text = f"{sum(amounts)} in {len(amounts)} credits"
            message = (
                f"{key} began at {balance} and was credited {amounts_text}, so it must hold "
                f"{expected_balance}. It holds {stored_balance or 'nothing'!s}. "
                f"{_explain_lost_credit(self.world.trace, key)}"
            )
            find_event = partial(_find_wrong_write, key, balance, amounts)
            raise DeferredViolation(message.rstrip(), find_event)
        # No credit is negative, so sorting by the returned balance gives the order of the credits.
        ordered_results = sorted(results, key=lambda result: (result[1], -result[0]["cents"]))
        for credit, returned_balance in ordered_results:
            balance += credit["cents"]
            if returned_balance != balance:
                raise Violation(
                    f"The credit of {credit['cents']} with key {credit['key']!r:.60} returned "
                    f"{returned_balance}, which was not the balance right after that credit.",
                    self._last_commands[credit["key"]],
                )


def _explain_lost_credit(trace: Sequence[Event], key: str) -> str:
    arguments = rf"(?:.* )?{re.escape(key)}[ ;]"
    return explain_stale_read(trace, key, f"^M?GET {arguments}", rf"\bM?SET {arguments}.*-> .*OK")


def _find_wrong_write(key: str, balance: int, amounts: list[int], run: Run) -> Event | None:
    """Return the first write in `run` that did not add one of `amounts` to the `balance` at `key`.

    If every write did, return the last one, or else the last command.
    """
    remaining_amounts = Counter(amounts)
    commands = filter_events(run.trace, RedisEvent)
    event: Event | None = commands[-1] if commands else None
    for write in run.writes or ():
        if write.key != key or write.position >= len(run.trace):
            continue
        if write.value == str(balance) and write.expires is None:
            continue
        event = run.trace[write.position]
        matching_amounts = [n for n in +remaining_amounts if write.value == str(balance + n)]
        if not matching_amounts:
            break
        remaining_amounts[matching_amounts[0]] -= 1
        balance += matching_amounts[0]
    return event


_Script = Callable[[_Bank], Awaitable[None]]


async def _run_scenario(
    load: Load, opening_balance: int | None, script: _Script, world: World, **options: Any
) -> None:
    if opening_balance is not None:
        await world.redis.set("balance:ada", opening_balance)
    bank = _Bank(world, load, opening_balance, **options)
    await bank.server.monitor.run_scenario(script(bank))
    await bank.server.monitor.run_scenario(bank.assert_balances())


async def _send_sequential_credits(credits: Sequence[_Json], bank: _Bank) -> None:
    for credit in credits:
        await bank.send_until_final_status(credit)


async def _send_concurrent_credits(credits: Sequence[_Json], bank: _Bank) -> None:
    await asyncio.gather(*map(bank.send_until_final_status, credits))
    await bank.assert_balances()
    await _send_sequential_credits(credits, bank)


async def _repeat_credit_then_wait_a_year(bank: _Bank) -> None:
    half_hour = HOUR / 2
    for time, credit in [(0, _FIRST), (5, _FIRST), (half_hour, _SECOND), (HOUR - 1, _FIRST)]:
        await sleep_until(bank.world, time)
        await bank.send_until_final_status(credit)
    await sleep_until(bank.world, half_hour + HOUR - 1)
    await bank.send_until_final_status(_SECOND)
    await bank.assert_balances()
    await asyncio.sleep(400 * DAY)
    bank.world.note("a year passes: a record may expire, but a balance may not")


async def _repeat_credit_across_midnight(bank: _Bank) -> None:
    await sleep_until_before_midnight(1)
    await bank.send_until_final_status(_FIRST)
    await asyncio.sleep(2)
    bank.world.note("midnight has passed")
    await bank.send_until_final_status(_FIRST)


async def _send_with_concurrent_credit(bank: _Bank, *, repeat_immediately: bool = False) -> None:
    """Send a credit while another process sends a second one, and repeat the first an hour later.

    `repeat_immediately` adds a repeat of the completed credit, so that faults can be injected into
    that repeat too.
    """
    world, server = bank.world, bank.server

    async def send_second_credit(process: Process) -> None:
        # 5 s is halfway through a stall, and between a lost response and its retry.
        await asyncio.sleep(5)
        await server.wait_after_crash()
        call = server.call_answer(process, bank.load(), _SECOND)
        advice = "Every credit must finish within that time, even if a lock holder has crashed."
        async with server.monitor.catch_violations():
            await wait_for_result(world, call, timeout=_DEADLINE, advice=advice)

    other_job = world.spawn("other", send_second_credit, faults=[])
    await bank.send_until_final_status(_FIRST)
    await other_job
    if repeat_immediately:
        await bank.send_until_final_status(_FIRST)
    await bank.assert_balances()
    await sleep_until(world, HOUR - 1)
    await bank.send_until_final_status(_FIRST)


_CLAUSES = (
    "A credit is added once, and every repeat returns the same balance",
    "That holds for any balance, amount, key and account",
    "Records last for an hour, and balances for ever",
    "No credit is lost or fails when many come at once",
    "All of that holds under any one fault",
    "And under any two",
)


@exercise(
    lesson="06",
    points=3,
    signature="async def credit_once(redis, key, account, cents)",
    hints=(
        "Count your round trips to Redis. A crash, a stall or another credit can occur between "
        "any two.",
        "The effect and its record are both in Redis, so one atomic step can write both. Then no "
        "claim or lease is needed. The record must store the balance that you returned.",
        "One Lua script: GET the record and return it if it is there; otherwise INCRBY the "
        "balance, SET the record to the new balance and return that. Wrap the reply in int(). "
        "With WATCH and MULTI, watch both keys and start again on WatchError.",
    ),
    clauses=_CLAUSES,
)
def credit_once(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, script: _Script, opening_balance: int | None = 1000) -> Case:
        return Case(title, partial(_run_scenario, load, opening_balance, script, round_robin=True))

    def make_sequential_case(title: str, opening_balance: int | None, *credits: _Json) -> Case:
        return make_case(title, partial(_send_sequential_credits, credits), opening_balance)

    once, any_input, expiry, concurrency, one_fault, two_faults = _CLAUSES
    first, second, zero = _FIRST, _SECOND, _make_credit("k0", 0)

    yield once
    yield make_sequential_case("a credit and its repeats", 1000, first, first, first)
    yield make_sequential_case("a repeat after another credit", 1000, first, second, first)
    yield make_sequential_case(
        "equal credits under two keys", 1000, first, _make_credit("k2", 500), first
    )

    yield any_input
    yield make_sequential_case("a new account", None, first, second, first)
    yield make_sequential_case(
        "a credit that brings the balance to 0", -500, first, first, second, first
    )
    yield make_sequential_case("a balance that stays negative", -9000, first, first, second, first)
    yield make_sequential_case("a credit of 0 to a new account", None, zero, second, zero)
    large = _make_credit("k3", 5_000_000_001)
    yield make_sequential_case("billions", 987_654_321_987, zero, large, second, zero, large)
    accounts = [
        _make_credit(f"k{n}", n, name) for n, name in enumerate(["Ada", *generate_strings(4)], 2)
    ]
    yield make_sequential_case("several accounts", 1000, first, *accounts, first, *accounts)
    unusual_credits = [
        _make_credit(key, 7) for key in (*make_similar_strings(), "it's", *generate_strings(6))
    ]
    yield make_sequential_case(
        "unusual keys, some nearly alike", 1000, *unusual_credits, *unusual_credits
    )

    yield expiry
    retention_case = make_case(
        "two credits, each repeated an hour later", _repeat_credit_then_wait_a_year
    )
    yield replace(retention_case, extra_seeds=20)
    yield make_case("a repeat just after midnight", _repeat_credit_across_midnight)

    yield concurrency
    yield make_case("four copies at once", partial(_send_concurrent_credits, [first] * 4))
    for credit_count, opening_balance in ((4, None), (24, 1000)):
        credits = [_make_credit(f"k{n}", n) for n in range(1, credit_count + 1)]
        yield make_case(
            f"{credit_count} credits at once",
            partial(_send_concurrent_credits, credits),
            opening_balance,
        )

    # An answer may poll until a crashed holder's lock expires, and each waiting request adds its
    # steps to the schedule. To bound the search, after a crash the caller sends one request with a
    # long timeout, or in the larger searches pauses for a minute.
    def make_fault_case(
        title: str, script: _Script, opening_balance: int | None, max_faults: int, **options: Any
    ) -> Case:
        faults = options.pop("faults", [*DISTINCT_FAULTS, "crash"])
        scenario = partial(_run_scenario, load, opening_balance, script, **options)
        return Case(title, scenario, max_faults=max_faults, faults=faults)

    yield one_fault
    title_suffix = "and another credit meanwhile"
    yield make_fault_case(
        f"one fault, {title_suffix}",
        partial(_send_with_concurrent_credit, repeat_immediately=True),
        1000,
        1,
        pause_after_crash=61,
    )
    yield make_fault_case(
        f"a crash, {title_suffix}",
        _send_with_concurrent_credit,
        1000,
        1,
        faults=["crash"],
        timeout=_DEADLINE,
    )
    yield make_fault_case(
        "a new account, and one fault", _send_with_concurrent_credit, None, 1, pause_after_crash=61
    )
    yield make_fault_case(
        "a balance that reaches 0, and one fault",
        _send_with_concurrent_credit,
        -500,
        1,
        pause_after_crash=61,
    )
    race = partial(_send_concurrent_credits, [first, second])
    yield make_fault_case(
        "two credits at once, and a stall", race, 1000, 1, faults=["stall"], round_robin=True
    )

    yield two_faults
    yield make_fault_case(
        f"two faults, {title_suffix}", _send_with_concurrent_credit, 1000, 2, pause_after_crash=61
    )
