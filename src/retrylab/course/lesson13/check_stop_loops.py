"""Checker for the `stop_loops` exercise."""

from __future__ import annotations

import asyncio
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from retrylab.agents.model import Message, ToolCall
from retrylab.core.trace import Violation
from retrylab.core.world import World
from retrylab.course.kit.rules import get_exit_location, record_located_note
from retrylab.grading.exercises.exercise import Case, Load, exercise

_PASS_THROUGH_CLAUSE = "A decision with no stuck call is returned unchanged"
_STUCK_CALL_CLAUSE = "A stuck call is stopped and named, wherever its two equal results occur"
_MULTIPLE_CALLS_CLAUSE = "That holds for each of several calls in one decision"
_THREAD_SCOPE_CLAUSE = (
    "Only this thread counts, from its last user message, and a restart changes nothing"
)
_RANDOM_CLAUSE = "All of that holds in randomly generated conversations"


@dataclass(frozen=True)
class _ScriptedCall:
    name: str
    arguments: dict[str, Any]
    result: str
    error: bool = False

    @property
    def signature(self) -> str:
        return json.dumps([self.name, self.arguments], sort_keys=True)


Turn = list[_ScriptedCall] | Message
"""The calls of one decision, or a message that comes between two decisions."""

_RETRY_REQUEST = Message(role="user", content="Please try again.")


def _make_refund_turn(
    result: str = "pending", error: bool = False, **arguments: Any
) -> list[_ScriptedCall]:
    return [_ScriptedCall("refund", arguments or {"order": "A17"}, result, error)]


def _make_poll_turn(result: str) -> list[_ScriptedCall]:
    return [_ScriptedCall("get_status", {"order": "A17"}, result)]


class _StubModel:
    """A model that returns the decision registered for a message history, in any thread."""

    def __init__(self) -> None:
        self.decisions: list[tuple[list[Message], Message]] = []

    async def __call__(self, messages: Sequence[Message]) -> Message:
        await asyncio.sleep(0.1)
        for history, decision in reversed(self.decisions):
            if list(messages) == history:
                return decision
        raise Violation(
            f"The model received a modified history, {messages!r:.80}. Pass `messages` to the "
            "model unchanged."
        )


async def _run_thread(
    world: World, model: _StubModel, guard: Any, turns: Sequence[Turn], user: str
) -> None:
    """Run `turns` through `guard`, and check each decision that it returns.

    The thread continues after `guard` blocks a decision, because a thread that was recorded without
    the guard can contain such a history.
    """
    log = [Message(role="user", content=f"This is {user}. Refund it.")]
    result_counts: Counter[tuple[str, str]] = Counter()
    for number, turn in enumerate([*turns, []], 1):
        if isinstance(turn, Message):
            log.append(turn)
            if turn.role == "user":
                result_counts.clear()
            continue
        calls = [
            ToolCall(id=f"call_{user}_{number}_{n}", name=call.name, arguments=call.arguments)
            for n, call in enumerate(turn)
        ]
        if not calls:
            text = "All done."
        elif number % 2:
            text = "One moment."
        else:
            text = ""
        decision = Message(role="assistant", content=text, calls=tuple(calls))
        repeated_results = {
            signature: result
            for (signature, result), occurrences in result_counts.items()
            if occurrences > 1
        }
        model.decisions.append((list(log), decision))
        guard_call = guard(list(log))
        frame = getattr(guard_call, "cr_frame", None)
        actual = await guard_call
        stuck_calls = [
            (call, repeated_results[call.signature])
            for call in turn
            if call.signature in repeated_results
        ]
        try:
            _assert_decision(actual, decision, stuck_calls)
        except AssertionError as error:
            for message in log:
                world.note(str(message))
            note = record_located_note(world, str(decision), get_exit_location(frame))
            raise Violation(str(error), note) from None
        results = [
            Message(role="tool", call_id=tool_call.id, content=call.result, error=call.error)
            for tool_call, call in zip(calls, turn, strict=True)
        ]
        # Concurrent calls may finish in any order.
        log += [decision, *(reversed(results) if number % 2 else results)]
        result_counts.update((call.signature, call.result) for call in turn)


def _assert_decision(
    actual: Any, decision: Message, stuck: list[tuple[_ScriptedCall, str]]
) -> None:
    assert isinstance(actual, Message), f"Your model must return a Message, got {actual!r:.80}."
    if not stuck:
        assert decision.calls or actual == decision, (
            "You replaced the model's final answer. Return it unchanged."
        )
        assert actual.calls or actual == decision, (
            "You stopped the last decision, but none of its calls had returned the same result "
            "twice since the last user message."
        )
        assert actual == decision, (
            "No call is stuck, so the model's decision must be returned unchanged."
        )
        return
    call, result = stuck[0]
    assert actual != decision, (
        f"The last decision was not stopped, although that call of {call.name} had returned the "
        f"result {result!r:.40} twice."
    )
    assert actual.role == "assistant" and not actual.calls, (
        f"{call.name} is stuck, so return an assistant's Message with no calls, not '{actual}'."
    )
    assert any(call.name in actual.content for call, _ in stuck), (
        f"The message to the user must name the stuck call, {call.name}, got "
        f"{actual.content!r:.80}."
    )


def _build_guard(load: Load, model: _StubModel) -> Any:
    async def call_model(messages: Sequence[Message]) -> Message:
        return await model(messages)

    guard = load()(call_model)
    assert callable(guard), f"Return a model (an async function), got {guard!r:.80}."
    return guard


async def _run_threads_sequentially(
    load: Load, threads: Sequence[Sequence[Turn]], world: World
) -> None:
    model = _StubModel()
    guard = _build_guard(load, model)
    for number, turns in enumerate(threads, 1):
        await _run_thread(world, model, guard, turns, f"user{number}")


async def _run_threads_concurrently(
    load: Load, threads: Sequence[Sequence[Turn]], world: World
) -> None:
    model = _StubModel()
    guard = _build_guard(load, model)
    await asyncio.gather(
        *(_run_thread(world, model, guard, turns, f"user{n}") for n, turns in enumerate(threads, 1))
    )


async def _run_with_restarts(load: Load, turns: Sequence[Turn], world: World) -> None:
    model = _StubModel()
    await _run_thread(
        world, model, lambda messages: _build_guard(load, model)(messages), turns, "Ada"
    )


def _generate_turns(rng: random.Random) -> list[Turn]:
    arguments: list[dict[str, Any]] = rng.sample(
        [{}, {"n": 1}, {"n": "1"}, {"m": 1}, {"n": None}, {"n": [1, 2]}, {"n": [2, 1]}], 2
    )

    def generate_call() -> _ScriptedCall:
        name, result = rng.choice(["refund", "get_status"]), rng.choice(["", "busy", "null"])
        return _ScriptedCall(name, rng.choice(arguments), result, rng.random() < 0.3)

    turns: list[Turn] = []
    for _ in range(10):
        if rng.random() < 0.1:
            turns.append(_RETRY_REQUEST)
        else:
            call_count = rng.choice([1, 1, 2, 3])
            turns.append([generate_call() for _ in range(call_count)])
    return turns


@exercise(
    lesson="13",
    points=2,
    signature="def stop_loops(model)",
    clauses=(
        _PASS_THROUGH_CLAUSE,
        _STUCK_CALL_CLAUSE,
        _MULTIPLE_CALLS_CLAUSE,
        _THREAD_SCOPE_CLAUSE,
        _RANDOM_CLAUSE,
    ),
    hints=[
        "Return an `async def guarded(messages)`. It needs no state other than `messages`.",
        "Go through the messages after the last user message. Pair each result with its call by "
        "`call_id`. Then ignore the id: compare calls by name and arguments.",
        "For each call in the model's decision, list the results of the earlier calls with equal "
        "name and arguments. If that list holds a duplicate, return your own message instead.",
    ],
)
def stop_loops(load: Load) -> Iterator[Case | str]:
    def make_case(title: str, *threads: Sequence[Turn]) -> Case:
        return Case(title, partial(_run_threads_sequentially, load, threads))

    def make_polls(*results: str) -> list[Turn]:
        return [_make_poll_turn(result) for result in results]

    loop, long_text = [_make_refund_turn()] * 4, "x" * 3000
    values = [1, "1", [1, 2], [2, 1], "a17", "A17", None, "", long_text + "1", long_text + "2"]
    yield _PASS_THROUGH_CLAUSE
    yield make_case("no loop", [_make_refund_turn(), _make_poll_turn("done")])
    yield make_case(
        "two equal calls, then something else",
        [_make_refund_turn(), _make_refund_turn(), _make_poll_turn("pending")],
    )
    yield make_case("five different orders", [_make_refund_turn(order=f"A{n}") for n in range(5)])
    yield make_case("a poll that makes progress", make_polls(*(f"{n}0%" for n in range(8))))
    yield make_case(
        "results that are alike",
        make_polls("ok", "OK", "ok ", long_text + "1", long_text + "2", "done"),
    )
    yield make_case(
        "arguments that are alike", [_make_refund_turn(order=v) for v in values for _ in range(2)]
    )

    original_order = _make_refund_turn(to={"name": "Ada", "bank": "N1"}, orders=["A17"])
    reordered = _make_refund_turn(orders=["A17"], to={"bank": "N1", "name": "Ada"})
    yield _STUCK_CALL_CLAUSE
    yield make_case("the same call again and again", loop)
    yield make_case(
        "the same error again and again", [_make_refund_turn("Try later.", error=True)] * 3
    )
    yield make_case(
        "an error and a result that read the same",
        [_make_refund_turn(error=True), _make_refund_turn(), _make_refund_turn()],
    )
    yield make_case("an empty result", make_polls("", "", ""))
    yield make_case("a poll that gets stuck", make_polls("10%", "20%", "30%", "30%", "30%"))
    yield make_case("a poll that goes back and forth", make_polls("queued", "busy") * 3)
    yield make_case("a new result after two equal ones", make_polls("busy", "busy", "50%", "60%"))
    yield make_case("two calls in turn", [_make_refund_turn(), _make_poll_turn("pending")] * 3)
    yield make_case(
        "a long cycle",
        [_make_refund_turn(order=f"A{n}") for n in range(30)] * 2 + [_make_refund_turn(order="A0")],
    )
    yield make_case("arguments in another order", [original_order, reordered, original_order])

    yield _MULTIPLE_CALLS_CLAUSE
    yield make_case(
        "two calls in one decision",
        [_make_poll_turn(f"{n}0%") + _make_refund_turn() for n in range(4)],
    )
    yield make_case(
        "the first of two calls",
        [_make_refund_turn() + _make_poll_turn(f"{n}0%") for n in range(4)],
    )
    yield make_case("equal calls in one decision", [_make_refund_turn() * 3, _make_refund_turn()])

    system_message, assistant_message = (
        Message(role=role, content="Hold on.") for role in ("system", "assistant")
    )
    yield _THREAD_SCOPE_CLAUSE
    yield make_case(
        "the user asks again",
        [*loop, _RETRY_REQUEST, *loop],
        [_make_refund_turn(), _RETRY_REQUEST, *loop],
    )
    yield make_case(
        "others speak, but not the user",
        [
            _make_refund_turn(),
            system_message,
            _make_refund_turn(),
            assistant_message,
            _make_refund_turn(),
        ],
    )
    yield make_case("another user's thread", loop, loop)
    yield Case(
        "two threads at once",
        partial(_run_threads_concurrently, load, [loop, [_make_poll_turn("10%"), *loop], loop]),
    )
    yield Case("a restart before every decision", partial(_run_with_restarts, load, loop))

    yield _RANDOM_CLAUSE
    rng = random.Random(13)
    yield make_case("sixty made-up conversations", *(_generate_turns(rng) for _ in range(60)))
