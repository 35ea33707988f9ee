"""Runs the workers of one refund ticket, and fakes the `desk` object that they call."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from retrylab.core.processes.process import Process
from retrylab.core.trace import StepEvent, Violation, filter_events
from retrylab.core.world import World
from retrylab.course.kit.providers import act
from retrylab.course.kit.rules import RuleMonitor, at_most_once, record_note
from retrylab.course.kit.waits import DAY, MINUTE
from retrylab.grading.exercises.exercise import Load

_MAX_RESTARTS = 10


@dataclass
class Ticket:
    """The configuration and observed state of one refund, and the workers that process it."""

    world: World
    load: Load
    monitor: RuleMonitor
    name: str
    worker_count: int = 1
    """The number of workers that start concurrently."""
    starts_worker_while_pending: bool = False
    """Whether an extra worker starts while Grace's decision is pending."""
    cents: int = 4200
    """The amount that the model proposes first."""
    timeouts: Sequence[str] = ()
    """For each of the first payments, the message that is lost: "request" or "reply"."""
    outage_seconds: float = 0
    """The time after Grace's decision during which every payment's response is lost."""

    proposed_cents: list[int] = field(default_factory=list, init=False)
    displayed_cents: int | None = field(default=None, init=False)
    decision: str | None = field(default=None, init=False)
    decided_at: float = field(default=0, init=False)
    receipt: str | None = field(default=None, init=False)
    payment_count: int = field(default=0, init=False)
    _worker_tasks: dict[str, asyncio.Task[Any]] = field(default_factory=dict, init=False)
    _start_times: dict[str, float] = field(default_factory=dict, init=False)

    @property
    def is_fault_free(self) -> bool:
        return self.worker_count == 1 and not any(event.fault for event in self.world.trace)

    @property
    def expected_result(self) -> str | None:
        """A worker's expected result: `receipt` if approved, otherwise `decision` or "waiting"."""
        if self.decision == "approved":
            return self.receipt
        return self.decision or "waiting"

    async def record_decision(self, decision: str) -> None:
        self.world.note(f"Grace has {decision} {self.displayed_cents} cents for {self.name}")
        self.decision, self.decided_at = decision, self.world.now
        await self.world.redis.set(f"decision:{self.name}", decision)

    async def advance_workflow(self) -> None:
        """Start workers a minute apart until one returns `expected_result`."""
        for _ in range(1 + _MAX_RESTARTS):
            if (
                self.expected_result in await self.start_workers()
                and self.displayed_cents is not None
            ):
                break
            await asyncio.sleep(MINUTE)
        else:
            assert self.displayed_cents is not None, (
                f"Grace was never asked, even after {_MAX_RESTARTS} more workers had run."
            )
            raise Violation(
                f"Grace has {self.decision} the refund, but it is still unfinished after "
                f"{_MAX_RESTARTS} more workers have run."
            )
        # Stalled workers resume with stale state, so check their results too.
        while self._worker_tasks:
            await self._collect_results(allow_stalls=False)

    async def start_workers(self) -> list[Any]:
        """Start `worker_count` workers and return their results, leaving stalled ones running."""
        names = [f"worker-{number + 1}" for number in range(self.worker_count)]
        for name in names:
            if name not in self._worker_tasks:
                self._start_times[name] = self.world.now
                self._worker_tasks[name] = asyncio.create_task(
                    self.world.spawn(name, self._run_worker)
                )
        return await self._collect_results(allow_stalls=True)

    async def _collect_results(self, *, allow_stalls: bool) -> list[Any]:
        for name, task in self._worker_tasks.items():
            while not task.done():
                is_stalled, running_since = self._get_stall_state(name)
                if is_stalled and allow_stalls:
                    break
                timeout = MINUTE if is_stalled else running_since + MINUTE + 0.001 - self.world.now
                assert timeout > 0, (
                    'The worker was still running after a minute. Return "waiting" to end it.'
                )
                await asyncio.wait([task], timeout=max(timeout, 0.001))
        finished = [name for name, task in self._worker_tasks.items() if task.done()]
        return [self._worker_tasks.pop(name).result() for name in finished]

    def _get_stall_state(self, name: str) -> tuple[bool, float]:
        """Return whether worker `name` is stalled and, if not, when it last started or resumed."""
        stall_events = [
            event
            for event in self.world.trace
            if event.lane == name and event.kind in ("stall", "wake")
        ]
        if not stall_events:
            return False, self._start_times[name]
        last_event = stall_events[-1]
        return last_event.kind == "stall", max(self._start_times[name], last_event.time)

    def _describe_state(self) -> str:
        if self.receipt:
            return f"paid, as {self.receipt!r}"
        if self.decision == "approved":
            return "approved but not yet paid"
        return self.decision or "waiting"

    async def _run_worker(self, process: Process) -> Any:
        self._start_times[process.name] = self.world.now
        try:
            result = await self.load()(process.redis, self.name, _FakeDesk(self, process))
        except TimeoutError:
            return "waiting"
        if result is None or result not in ("waiting", self.expected_result):
            event = record_note(self.world, process, f"returns {result!r:.60}")
            message = (
                f"The refund is {self._describe_state()}, but your code returned {result!r:.80}."
            )
            await self.monitor.report_violation(Violation(message, at=event))
        return result


class _FakeDesk:
    """The `desk` argument of `durable_refund`. Each method also checks that its call is allowed."""

    def __init__(self, ticket: Ticket, process: Process) -> None:
        self._ticket, self._process = ticket, process

    async def propose(self) -> int:
        ticket = self._ticket
        await self._process.step("ask the model")
        if ticket.displayed_cents is not None and ticket.is_fault_free:
            await self._report_last_step(
                "The model was asked again after Grace had been shown an amount. Store the "
                "amount with no expiry: her decision can come after any number of days."
            )
        cents = ticket.cents + 150 * len(ticket.proposed_cents)
        ticket.proposed_cents.append(cents)
        self._process.note(f"the model proposes {cents}")
        return cents

    async def ask(self, cents: int) -> None:
        ticket = self._ticket
        await self._process.step(f"ask Grace about {cents}")
        if type(cents) is not int or cents not in ticket.proposed_cents:
            await self._report_last_step(
                f"Grace was shown {cents!r:.80}, not an int that the model proposed for "
                f"{ticket.name}."
            )
        if ticket.displayed_cents not in (None, cents):
            await self._report_last_step(
                f"Grace was shown {ticket.displayed_cents} and then {cents}, so her decision "
                "could apply to either amount. Save the amount before you ask, and never "
                "overwrite it."
            )
        ticket.displayed_cents = cents

    async def pay(self, cents: int, key: str) -> str:
        ticket = self._ticket
        record_call = partial(
            record_note, ticket.world, self._process, f"calls pay({cents!r:.20}, …)"
        )
        async with ticket.monitor.catch_violations(record_call):
            self._assert_payment_allowed(cents, key)
            lost_message = self._choose_lost_message()
            if lost_message != "request":
                receipt = await act(self._process, "refund", key, ticket=ticket.name, cents=cents)
                self._assert_single_payment()
                ticket.receipt = receipt
        if lost_message:
            await asyncio.sleep(1)
            self._process.note(f"pay times out: its {lost_message} was lost")
            raise TimeoutError("The pay call timed out: no response from the provider.")
        return receipt

    async def _report_last_step(self, message: str) -> None:
        """End the run with the violation `message`, located at this worker's last step."""
        steps = filter_events(self._ticket.world.trace, StepEvent)
        own_steps = [step for step in steps if step.lane == self._process.name]
        await self._ticket.monitor.report_violation(Violation(message, at=own_steps[-1]))

    def _assert_payment_allowed(self, cents: int, key: str) -> None:
        ticket = self._ticket
        if ticket.decision != "approved":
            message = "pay was called without Grace's approval."
        elif cents != ticket.displayed_cents:
            message = f"Grace approved {ticket.displayed_cents}, but pay was given {cents!r:.80}."
        elif not isinstance(key, str) or not key:
            message = f"key must be a non-empty string, got {key!r:.80}."
        else:
            return
        raise Violation(message)

    def _choose_lost_message(self) -> str | None:
        ticket = self._ticket
        ticket.payment_count += 1
        if ticket.payment_count <= len(ticket.timeouts):
            return ticket.timeouts[ticket.payment_count - 1]
        return "reply" if ticket.world.now < ticket.decided_at + ticket.outage_seconds else None

    def _assert_single_payment(self) -> None:
        name = self._ticket.name
        refunds = [effect for effect in self._ticket.world.effects() if effect["ticket"] == name]
        assert refunds, f"{name} was not refunded: it had another ticket's key."
        key_expired = refunds[-1].time - refunds[0].time >= DAY
        reason = "the provider's key had expired" if key_expired else "the key had changed"
        at_most_once(refunds, f"{name} was refunded", reason)
