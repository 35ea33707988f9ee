"""Checker for the `resume_from_log` exercise."""

from __future__ import annotations

import asyncio
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

from retrylab.agents.loop import get_current_request, unanswered
from retrylab.agents.model import Message, ToolCall
from retrylab.core.processes.process import Process
from retrylab.core.results import DeferredViolation
from retrylab.core.trace import Event, Violation, format_count
from retrylab.core.world import World
from retrylab.course.kit.rules import RuleMonitor, at_most_once, find_redis_write, record_note
from retrylab.course.kit.waits import DAY, record_call_end
from retrylab.grading.exercises.exercise import Case, Load, exercise

_FAULT_FREE_CLAUSE = "With no crash, it logs each decision and result, and returns the final answer"
_RESUME_CLAUSE = "It carries on from wherever the log ends"
_REPEATABLE_CLAUSE = "After a crash, a repeatable call ends with its real result"
_UNREPEATABLE_CLAUSE = "After a crash, no other call runs twice, and at most one is unknown"
_TWO_CRASHES_CLAUSE = "All of that holds under two crashes"

_USER_REQUEST = Message(role="user", content="Please refund order A17.")


@dataclass(frozen=True)
class _ConversationSpec:
    """The initial log, the model's decisions and the tools' results for one case.

    Each element of `script` lists the tool calls of one decision, such as "email Ada".
    """

    script: Sequence[Sequence[str]]
    _: KW_ONLY
    repeatable: frozenset[str] = frozenset({"refund"})
    log: str = "thread:ada"
    initial_messages: Sequence[Message] = (_USER_REQUEST,)
    text_with_calls: str = ""
    """The text content of each decision that also has tool calls."""
    answer: str | None = None
    results: Mapping[str, str] = field(default_factory=dict)
    """Results by tool name, which override the default numbered receipt."""
    request_count: int = 1
    downtime: float = 0


class _Conversation:
    """A fake model and fake tools that check the answer's calls against the exercise contract."""

    def __init__(self, world: World, load: Load, spec: _ConversationSpec) -> None:
        self.world, self.load, self.spec = world, load, spec
        self.monitor = RuleMonitor()
        self.decisions: list[Message] = []
        self.results_by_call_id: dict[str, str] = {}
        self.effects_by_call_id: dict[str, list[Event]] = {}

    async def append_to_log(self, *messages: Message) -> None:
        for message in messages:
            await self.world.redis.xadd(self.spec.log, {"message": message.model_dump_json()})

    async def read_log(self) -> list[Message]:
        entries: Any = await self.world.redis.xrange(self.spec.log)
        try:
            return [Message.model_validate_json(fields["message"]) for _, fields in entries]
        except (KeyError, ValueError):
            raise Violation(
                'Each entry of the log must be {"message": a Message as JSON}.'
            ) from None

    async def call_model(self, process: Process, messages: Sequence[Message]) -> Message:
        received, script = list(messages), self.spec.script
        record_call = partial(record_note, self.world, process, "the model reads its messages")
        # Read the log at the time of the call: a write that is still in flight does not count.
        async with self.monitor.catch_violations(record_call):
            stored = await self.read_log()
            await process.step("ask the model")
            assert received == stored, (
                "The model was given messages that differ from those in the log. It got "
                f"{len(received)}, and the log held {len(stored)}. Each must be a Message."
            )
            unanswered_calls = unanswered(received)
            if unanswered_calls:
                raise Violation(
                    f"The model was called while {unanswered_calls[0]} had no result. Log a "
                    "result for every call first."
                )
            turn = sum(message.role == "assistant" for message in get_current_request(received))
            assert turn <= len(script), (
                "The model was called again, though the log holds its final answer."
            )
        if turn < len(script):
            calls = tuple(
                ToolCall(id=f"call_{uuid.uuid4().hex[:16]}", name=name, arguments={"to": to})
                for name, to in map(str.split, script[turn])
            )
            decision = Message(role="assistant", content=self.spec.text_with_calls, calls=calls)
        elif self.spec.answer is None:
            decision = Message(role="assistant", content=f"Done, case {uuid.uuid4().hex[:4]}.")
        else:
            decision = Message(role="assistant", content=self.spec.answer)
        self.decisions.append(decision)
        return decision

    async def call_tool(self, process: Process, call: ToolCall) -> str:
        record_call = partial(record_note, self.world, process, "calls a tool")
        async with self.monitor.catch_violations(record_call):
            self._assert_call_allowed(call, await self.read_log())
            if call.id in self.results_by_call_id and call.name in self.spec.repeatable:
                await process.step(f"repeat {call.name}, which its key makes harmless")
                return self.results_by_call_id[call.id]
            number = await process.effect(call.name, **call.arguments)
            effects = self.effects_by_call_id.setdefault(call.id, [])
            effects.append(self.world.effects(call.name)[number - 1])
            explanation = "it is not repeatable, and had no result in the log"
            at_most_once(effects, f"{call} happened", explanation)
        self.results_by_call_id[call.id] = self.spec.results.get(call.name, f"{call.name}_{number}")
        return self.results_by_call_id[call.id]

    def _assert_call_allowed(self, call: ToolCall, messages: list[Message]) -> None:
        assert isinstance(call, ToolCall), (
            f"The argument of call_tool must be a ToolCall, got {call!r:.80}."
        )
        pending_calls = unanswered(messages)
        assert all(message.call_id != call.id for message in messages), (
            f"{call} was run, though the log already holds its result."
        )
        assert call in pending_calls, (
            f"{call} ran before the log held it under that id. After a crash the model "
            "would decide again, with a new id, and the effect would happen twice."
        )
        assert call == pending_calls[0], (
            f"{call} began before the log held the result of {pending_calls[0]}."
        )

    async def resume_and_check_log(self) -> None:
        """Run the answer until the log's last request is complete, then check the log."""
        spec, initial_messages = self.spec, await self.read_log()

        async def main(process: Process) -> Any:
            if job.starts > 1:
                await asyncio.sleep(spec.downtime)
            model, call_tool = partial(self.call_model, process), partial(self.call_tool, process)
            call = self.load()(process.redis, spec.log, model, call_tool, set(spec.repeatable))
            return await record_call_end(self.world, call, process.name)

        job = self.world.spawn("agent", main)
        answer = await job
        messages = await self.read_log()
        assert messages[: len(initial_messages)] == initial_messages, (
            "The log's earlier messages were changed. Only append to the log."
        )
        for message in messages[len(initial_messages) :]:
            assert message.role == "tool" or message in self.decisions, (
                f"The log contains '{message}', which the model never returned. Append only "
                "unmodified decisions and tool results."
            )
        request = get_current_request(messages)
        decisions = [message for message in request if message.role == "assistant"]
        if not decisions or decisions[-1].calls:
            explanation = f"Your code returned {answer!r:.80} before the log held a final answer."
            if spec.text_with_calls and answer == spec.text_with_calls:
                explanation += " A decision with calls is not final, even if it has text too."
            raise Violation(explanation)
        assert len(decisions) == len(spec.script) + 1, (
            "The log holds a decision twice. Append each decision exactly once."
        )
        assert answer == decisions[-1].content, (
            f"The log ends with {decisions[-1].content!r}, but you returned {answer!r:.80}."
        )
        self._assert_results(request, initial_messages, crashes=job.starts - 1)

    def _assert_results(
        self, request: Sequence[Message], initial_messages: list[Message], crashes: int
    ) -> None:
        calls = [call for message in request for call in message.calls]
        results = [message for message in request if message.role == "tool"]
        unknown = sum(result.error for result in results if result not in initial_messages)
        assert not crashes or unknown <= crashes, (
            f"The log has {format_count(unknown, 'unknown result')} after "
            f"{format_count(crashes, 'restart')}. Calls run one at a time, so a crash leaves at "
            "most one outcome unknown."
        )
        assert [result.call_id for result in results] == [call.id for call in calls], (
            "The log must hold exactly one result for each call, in order."
        )
        for call, result in zip(calls, results, strict=True):
            if result in initial_messages:
                continue
            if problem := self._describe_wrong_result(call, result, crashes):
                index = request.index(result) - len(request)
                find_write = partial(find_redis_write, self.spec.log, index=index)
                raise DeferredViolation(problem, find_write)

    def _describe_wrong_result(self, call: ToolCall, result: Message, crashes: int) -> str:
        """Return why the log must not hold `result` for `call`, or "" if it may."""
        returned = self.results_by_call_id.get(call.id)
        if not result.error:
            # run_agent stores a result as JSON.
            if returned is not None and result.content in (returned, json.dumps(returned)):
                return ""
            actual_outcome = "never ran" if returned is None else f"returned {returned!r:.80}"
            return f"The log records {result.content!r:.80} for {call}, which {actual_outcome}."
        if call.name in self.spec.repeatable:
            return f"{call} was logged as an error, though it is safe to repeat."
        if not crashes:
            return f"Nothing crashed, but the log holds an error for {call}."
        if result.content != "unknown":
            return f'{call} may have run: log "unknown", not {result.content!r:.80}.'
        return ""


async def _run_scenario(load: Load, spec: _ConversationSpec, world: World) -> None:
    conversation = _Conversation(world, load, spec)
    await conversation.append_to_log(*spec.initial_messages)
    for request_index in range(spec.request_count):
        if request_index > 0:
            world.note("Ada asks again")
            await conversation.append_to_log(_USER_REQUEST)
        await conversation.monitor.run_scenario(conversation.resume_and_check_log())


def _make_past_exchange(number: int) -> list[Message]:
    call = ToolCall(id=f"call_{number}", name="track")
    return [
        Message(role="user", content="Has A17 shipped?"),
        Message(role="assistant", calls=(call,)),
        Message(role="tool", call_id=call.id, content="unknown", error=True),
        Message(role="assistant", content="It was lost."),
    ]


def _generate_initial_states() -> Iterator[tuple[str, _ConversationSpec]]:
    calls = tuple(ToolCall(id=f"call_{n}", name="refund", arguments={"to": n}) for n in "AB")
    log = [
        _USER_REQUEST,
        Message(role="assistant", content="One moment.", calls=calls),
        *(Message(role="tool", call_id=call.id, content="") for call in calls),
        Message(role="assistant", content="Both are refunded."),
    ]
    ends = ["a decision", "one of two results", "all results", "the final answer"]
    for length, end in enumerate(ends, 2):
        yield (
            f"a log that ends with {end}",
            _ConversationSpec([["refund A", "refund B"]], initial_messages=log[:length]),
        )
    history = [message for number in range(30) for message in _make_past_exchange(number)]
    rules = Message(role="system", content="Be brief.")
    yield (
        "a long log",
        _ConversationSpec([["email Ada"]], initial_messages=[rules, *history, _USER_REQUEST]),
    )
    yield (
        "a new request after the final answer",
        _ConversationSpec([["email Ada"]], request_count=2),
    )


@exercise(
    lesson="10",
    points=3,
    signature="async def resume_from_log(redis, log, model, call_tool, repeatable)",
    clauses=(
        _FAULT_FREE_CLAUSE,
        _RESUME_CLAUSE,
        _REPEATABLE_CLAUSE,
        _UNREPEATABLE_CLAUSE,
        _TWO_CRASHES_CLAUSE,
    ),
    hints=(
        "You have just read the log, and a decision with three calls has one result. Of the other "
        "two calls, determine which might have run and which certainly has not.",
        (
            "Only the first call without a result may have run, and only if it was already in the "
            "log at startup. Resolve that call before the loop. Run all other calls normally."
        ),
        "Read the log, and write a save(message) that does XADD and appends to your list. If "
        "unanswered(messages) begins with a call that is not repeatable, save 'unknown' for it. "
        "Then loop: run the first unanswered call, or return a final answer, or ask the model.",
    ),
)
def resume_from_log(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, spec: _ConversationSpec, crashes: int = 0) -> Case:
        return Case(title, partial(_run_scenario, load, spec), max_faults=crashes, faults=["crash"])

    several_calls = _ConversationSpec([["refund Ada", "email Ada", "email Grace"], ["email Ada"]])
    results = {"refund": "", "email": "unknown", "text": ' {"sent": 0}\n' + "x" * 5000}
    unusual_results = _ConversationSpec(
        [["refund Ada", "email Ada", "text Ada"]], results=results, answer=""
    )
    yield _FAULT_FREE_CLAUSE
    yield make_case("several calls in one decision", several_calls)
    yield make_case("an answer with no calls", _ConversationSpec([]))
    yield make_case(
        "a decision with both text and calls", replace(several_calls, text_with_calls="One moment.")
    )
    yield make_case("empty and odd results, and an empty answer", unusual_results)
    yield make_case("a dozen decisions", _ConversationSpec([["email Ada"]] * 12))
    yield _RESUME_CLAUSE
    for title, spec in _generate_initial_states():
        yield make_case(title, spec)
    yield _REPEATABLE_CLAUSE
    yield make_case(
        "two refunds and a crash", _ConversationSpec([["refund Ada", "refund Grace"]]), 1
    )
    yield _UNREPEATABLE_CLAUSE
    email = _ConversationSpec([["email Ada"]], repeatable=frozenset(), downtime=2 * DAY)
    yield make_case("an email, a crash, and a restart two days later", email, 1)
    yield make_case(
        "several calls and a crash", replace(several_calls, text_with_calls="One moment."), 1
    )
    yield make_case("empty and odd results, and a crash", unusual_results, 1)
    yield _TWO_CRASHES_CLAUSE
    other_tools = _ConversationSpec(
        [["text Grace", "text Grace", "email Grace"]],
        repeatable=frozenset({"email"}),
        log="case 7",
        initial_messages=[*_make_past_exchange(0), _USER_REQUEST],
    )
    yield make_case("a second request, other tools and up to two crashes", other_tools, 2)
