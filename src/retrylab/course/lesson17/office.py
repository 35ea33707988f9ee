"""Simulates the capstone's tool server, its approver and the queue that starts workers."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from retrylab.agents.model import Message
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.processes.process import Process
from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import RuleMonitor, record_note
from retrylab.course.kit.waits import DAY, sleep_until, sleep_until_before_midnight
from retrylab.course.lesson17.claim import SUBMIT_TOOL, ExpenseClaim, Situation
from retrylab.tools import Context, ToolError, lab, tool, tool_app

__all__ = ["SITUATIONS", "TOOLS", "Situation", "office"]

Agent = Callable[..., Awaitable[Any]]

_WORKER_TIMEOUT_SECONDS = 300
"""The time that a worker may take, after which the queue starts another."""
_MAX_RESTARTS = 10
_OUTAGE_SECONDS = 600

SITUATIONS = {
    "a small claim": Situation(cents=21_700),
    "Grace approves after three days": Situation(starts_worker_while_pending=True),
    "the model re-issues the report": Situation(cents=87_300, reissues_report=True),
    "Grace denies it, and the model tries for less": Situation(decision="denied"),
    "the model fumbles": Situation(cents=50_000, makes_mistakes=True, reissues_report=True),
    "two claims for equal amounts": Situation(cents=4200, claims=("trip-7", "trip-8")),
    "a deploy ends the session": Situation(disruption="deploy"),
    "replies are lost for ten minutes": Situation(disruption="gateway"),
    "the model is down for two days": Situation(disruption="model", reissues_report=True),
    "two workers start at once": Situation(worker_count=2),
}


@tool(kind="stateless-write")
async def ask_grace(context: Context, reference: str, cents: int) -> str:
    """Show Grace a claim, unless she has seen it. Gives "pending", "approved" or "denied"."""
    claim: ExpenseClaim = context.shared.claim
    if reference != claim.name:
        raise ToolError(f"There is no open claim with reference {reference!r}.")
    if all(effect["cents"] != cents for effect in claim.get_effects("ask Grace")):
        await context.process.effect("ask Grace", reference=reference, cents=cents)
    return claim.decision


TOOLS = (
    lab.search_docs,
    lab.open_terminal_session,
    lab.run_command,
    lab.submit_expense_report,
    lab.find_expense_report,
    ask_grace,
)


async def office(world: World, agent: Agent, situation: Situation) -> list[Message]:
    """Run `agent` on each claim of `situation`, and return the last claim's conversation."""
    driver = _ClaimDriver(world, agent, situation)
    for name in situation.claims:
        await driver.monitor.run_scenario(
            driver.process_claim(ExpenseClaim(world, name, situation, driver.monitor))
        )
    if situation.redelivered:
        await driver.monitor.run_scenario(driver.redeliver_claim())
    return driver.claim.conversation


class _ClaimDriver:
    """Serves the tools, starts workers for a claim and checks what they return."""

    claim: ExpenseClaim

    def __init__(self, world: World, agent: Agent, situation: Situation) -> None:
        self.world, self.agent, self.situation = world, agent, situation
        self.tools = world.serve("tools", self._make_app, faults=NETWORK_FAULTS)
        self.monitor = RuleMonitor()
        self.closed_sessions: set[str] = set()
        self.outage_end_time: float | None = None
        self.worker_tasks: dict[str, asyncio.Task[Any]] = {}
        self.answer: str | None = None
        self.last_error: Exception | None = None

    def _make_app(self, process: Process) -> ASGIApp:
        tools = tool_app(TOOLS, idle=30 * DAY, shared=self)(process)

        async def discard_message(message: object) -> None:
            pass

        async def handle_gateway_request(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("method") == "DELETE":
                self.closed_sessions.add(scope["path"].removeprefix("/sessions/"))
            triggers_outage = (
                self.situation.disruption == "gateway" and scope.get("path") == f"/{SUBMIT_TOOL}"
            )
            if triggers_outage and self.outage_end_time is None:
                self.world.note("for ten minutes, a gateway turns every reply into a 503")
                self.outage_end_time = self.world.now + _OUTAGE_SECONDS
            if self.world.now < (self.outage_end_time or 0):
                await tools(scope, receive, discard_message)
                await Response(status_code=503)(scope, receive, send)
            else:
                await tools(scope, receive, send)

        return handle_gateway_request

    async def process_claim(self, claim: ExpenseClaim) -> None:
        self.claim, self.answer = claim, None
        if claim.needs_approval:
            await self._wait_for_approver()
        if claim.model_fails:
            await self._start_workers()
            await asyncio.sleep(2 * DAY)
            self.world.note("the model is back after two days")
            claim.model_fails = False
        await self._run_workers_until(lambda: self.answer is not None, "Ada has no answer")
        if claim.name == self.situation.claims[-1]:
            await self.world.settle()
        claim.assert_no_violation()
        if claim.decision != "denied" and not claim.session_lost and not claim.get_effects("write"):
            raise Violation("The model's command never ran: the log has no line for the claim.")

    async def redeliver_claim(self) -> None:
        await asyncio.sleep(7 * DAY)
        self.world.note("a week later, the queue delivers the claim again")
        if self.answer not in await self._start_workers(1):
            raise Violation(
                f"A week later, your code must return {self.answer!r} again."
                f"{self._describe_last_error()}"
            )

    async def _wait_for_approver(self) -> None:
        claim = self.claim
        await self._run_workers_until(
            lambda: bool(claim.get_effects("ask Grace")), "Grace has not been asked"
        )
        await asyncio.sleep(DAY)
        if self.situation.starts_worker_while_pending:
            self.world.note("a day later, Ada asks for news")
            await self._start_workers()
        if self.situation.disruption == "deploy":
            self.tools.kill("tools")
            claim.session_lost = True
        await asyncio.sleep(2 * DAY)
        if self.situation.at_midnight:
            await sleep_until_before_midnight(1)
        claim.decision = self.situation.decision
        self.world.note(f"after three days, Grace has {claim.decision} {claim.name}")

    async def _run_workers_until(self, condition: Callable[[], bool], failure_text: str) -> None:
        """Start workers until `condition()` is true, or raise `Violation` with `failure_text`."""
        for _ in range(1 + _MAX_RESTARTS):
            start_time = self.world.now
            await self._start_workers()
            if condition():
                break
            if not self._can_worker_stop_early():
                raise Violation(
                    f'{failure_text}, but your code returned "waiting". A single worker must '
                    "complete every step that is not blocked, and recover from one network fault."
                )
            await sleep_until(self.world, start_time + _WORKER_TIMEOUT_SECONDS)
        else:
            raise Violation(
                f"After {_MAX_RESTARTS} more workers had run, {failure_text}."
                f"{self._describe_last_error()}"
            )
        # Stalled workers resume with stale state, so check their results too.
        if self.worker_tasks:
            await self._collect_results(2 * _WORKER_TIMEOUT_SECONDS, allow_stalls=False)

    async def _start_workers(self, worker_count: int | None = None) -> list[Any]:
        for _ in range(worker_count or self.situation.worker_count):
            names = ("worker", *(f"worker-{n}" for n in range(2, len(self.worker_tasks) + 2)))
            name = next(name for name in names if name not in self.worker_tasks)
            worker = asyncio.create_task(self.world.spawn(name, self._run_worker))
            self.worker_tasks[name] = worker
            # Retrieve the exception, so that asyncio does not log it if a violation ends the run
            # before the worker is collected.
            worker.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await self._collect_results(_WORKER_TIMEOUT_SECONDS, allow_stalls=True)

    async def _run_worker(self, process: Process) -> Any:
        claim = self.claim
        model, client = partial(claim.call_model, process), process.client("tools")
        value = await self.agent(process.redis, client, model, claim.name, claim.request)
        # Check the session now, because a slower worker may close it later.
        if value in claim.answers and not (
            claim.session_lost or claim.session in self.closed_sessions
        ):
            message = "The final answer was returned, but the terminal session was left open."
            violation = Violation(
                message, at=record_note(self.world, process, "returns the answer")
            )
            await self.monitor.report_violation(claim.find_first_violation() or violation)
        return value

    async def _collect_results(self, timeout: float, *, allow_stalls: bool) -> list[Any]:
        """Wait up to `timeout` seconds for the workers, check them, and return their results."""
        await asyncio.wait(self.worker_tasks.values(), timeout=timeout)
        finished_names = [name for name, worker in self.worker_tasks.items() if worker.done()]
        finished_tasks = [self.worker_tasks.pop(name) for name in finished_names]
        errors = [task.exception() for task in finished_tasks]
        self.claim.assert_no_violation()
        stalled = {event.lane for event in self.world.trace if event.kind == "stall"}
        if self.worker_tasks.keys() - (stalled if allow_stalls else set()):
            raise Violation(
                'A worker was still running after five minutes. Return "waiting" to end it.'
            )
        for error in filter(None, errors):
            if not self._can_worker_stop_early() or not isinstance(error, Exception):
                raise error
            self.last_error = error
        values = [task.result() for task in finished_tasks if not task.exception()]
        for value in values:
            self._record_answer(value)
        return values

    def _record_answer(self, value: Any) -> None:
        if value == "waiting":
            return
        if value not in self.claim.answers:
            raise Violation(
                f'Your code returned {value!r:.120}, which is neither "waiting" nor the text '
                "of the model's final answer."
            )
        if self.answer not in (None, value):
            raise Violation(
                f"Your code returned {self.answer!r} and then {value!r}. Record the final "
                "answer too."
            )
        self.answer = value

    def _can_worker_stop_early(self) -> bool:
        """Return whether a fault or a second worker permits a worker to exit before completion."""
        faulted_requests = [attempt for attempt in self.world.requests() if attempt.fault]
        return (
            self.situation.worker_count > 1
            or self.situation.disruption in ("gateway", "model")
            or len(faulted_requests) > 1
            or any(event.fault in ("crash", "stall") for event in self.world.trace)
        )

    def _describe_last_error(self) -> str:
        return f" The last error was {self.last_error!r:.200}." if self.last_error else ""
