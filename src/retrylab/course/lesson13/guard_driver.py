"""Calls `guard_tool_call` with fake tools and a fake approver, and records what it runs."""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field

from retrylab.agents.loop import ToolError
from retrylab.agents.model import ToolCall
from retrylab.core.processes.process import Process
from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import RuleMonitor
from retrylab.course.kit.waits import MINUTE, record_call_end
from retrylab.grading.exercises.exercise import Load
from retrylab.tools.declaration import Context, tool

Json = dict[str, Any]


class _Order(BaseModel):
    cents: int


class _Address(BaseModel):
    city: str
    floor: int = 0


@tool(kind="stateless-read")
async def _read_total(context: Context, order: str) -> _Order:
    return _Order(cents=5000)


@tool(kind="stateless-read")
async def _list_orders(context: Context, page: int = 0) -> list[int]:
    return []


@tool(kind="stateless-write")
async def _pay_amount(
    context: Context, order: str, cents: Annotated[int, Field(gt=0)], currency: str = "EUR"
) -> _Order:
    return _Order(cents=cents)


@tool(kind="stateless-write", keyed=True)
async def _ship_parcel(context: Context, to: _Address, note: str | None = None) -> int:
    return 0


@tool(kind="stateful", opens_session=True)
async def _open_till(context: Context) -> None:
    return None


_TOOLS = {
    name: declared.model_copy(update={"name": name})
    for name, declared in {
        "get_order": _read_total,
        "invoice": _read_total,
        "list_orders": _list_orders,
        "refund": _pay_amount,
        "credit": _pay_amount,
        "get_it_shipped": _ship_parcel,
        "open_till": _open_till,
    }.items()
}


class GuardDriver:
    """Calls the answer from a new process each time, and records approvals and tool runs."""

    def __init__(self, load: Load, world: World) -> None:
        self.world, self._load = world, load
        self.monitor = RuleMonitor()
        self.approval: bool | Exception = True
        """The value that `approve` returns, or the exception that it raises."""
        self.approval_seconds = 0.5
        self.tool_result: Any = {"cents": 900}
        """The value that every tool returns, or the exception that it raises."""
        self.approval_requests: list[tuple[str, Json]] = []
        self.performed: list[tuple[str, Json]] = []
        self._processes, self._ids = itertools.count(1), itertools.count(1)

    async def call_answer(
        self,
        name: str,
        arguments: Json,
        user: str = "ada",
        faults: Sequence[str] = (),
        retry_after_crash: bool = True,
    ) -> Any:
        """Call the answer for tool `name`, and return its result or the `ToolError` it raised.

        If `approval` or `tool_result` is an exception, any exception from the answer is returned.
        After a crash, the call is repeated only if `retry_after_crash` is true.
        """

        async def main(process: Process) -> Any:
            if job.starts > 1 and not retry_after_crash:
                return None
            approved = False

            async def approve_call(name: str, arguments: Json) -> bool:
                nonlocal approved
                self.approval_requests.append((name, copy.deepcopy(arguments)))
                await asyncio.sleep(self.approval_seconds)
                if isinstance(self.approval, Exception):
                    process.note(f"approve raises {type(self.approval).__name__}")
                    raise self.approval
                process.note(f"Grace says {'yes' if self.approval else 'no'}")
                approved = self.approval
                return approved

            async def perform_call(name: str, arguments: Json) -> Any:
                allowed = approved or name not in _TOOLS or _TOOLS[name].kind == "stateless-read"
                number = await process.effect(str(name), user=user)
                self.performed.append((name, arguments))
                if not allowed:
                    effect = self.world.effects(name)[number - 1]
                    message = f"{name} ran although Grace had not approved it."
                    await self.monitor.report_violation(Violation(message, at=effect))
                if isinstance(self.tool_result, Exception):
                    raise self.tool_result
                return copy.deepcopy(self.tool_result)

            arguments_copy = copy.deepcopy(arguments)
            call = ToolCall(id=f"call_{next(self._ids)}", name=name, arguments=arguments_copy)
            try:
                answer_call = self._load()(
                    call, user, dict(_TOOLS), process.redis, approve_call, perform_call
                )
                return await record_call_end(self.world, answer_call, process.name)
            except Exception as error:
                stub_values = (self.approval, self.tool_result)
                error_was_injected = any(isinstance(value, Exception) for value in stub_values)
                if not (error_was_injected or isinstance(error, ToolError)):
                    raise
                return error

        job = self.world.spawn(f"agent{next(self._processes)}", main, faults=faults)
        return await job

    async def call_as_new_user(self, name: str, arguments: Json) -> Any:
        """Clear the records, then call the answer as a new user who is within the rate limit."""
        await asyncio.sleep(2 * MINUTE)
        self.approval_requests, self.performed = [], []
        return await self.call_answer(name, arguments, f"user{next(self._ids)}")

    async def send_reads(self, read_count: int, user: str = "ada") -> int:
        """Make `read_count` sequential read calls as `user`, and return how many ran."""
        total_run_count = 0
        for name in itertools.islice(itertools.cycle(["get_order", "invoice"]), read_count):
            prior_run_count = self.count_runs(user)
            outcome = await self.call_answer(name, {"order": f"A{prior_run_count}"}, user)
            assert (self.count_runs(user) == prior_run_count) == isinstance(outcome, ToolError), (
                "A call must raise ToolError if and only if the tool does not run, but your "
                f"call's outcome was {outcome!r:.80}."
            )
            total_run_count += self.count_runs(user) - prior_run_count
        return total_run_count

    def count_runs(self, user: str = "ada") -> int:
        return sum(effect["user"] == user for effect in self.world.effects())
