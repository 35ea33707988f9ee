"""Checker for the `fit_context` exercise."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from retrylab.agents.context import tokens
from retrylab.agents.model import Message, ToolCall
from retrylab.grading.exercises.exercise import Case, Load, exercise

_ALL_FIT_CLAUSE = "If everything fits, everything is returned"
_SUMMARY_CLAUSE = "Otherwise the most exchanges that fit are kept, after a summary of the rest"
_MINIMUM_CLAUSE = "If no summary fits, the system messages and the last exchange remain"
_RAISES_CLAUSE = "If even those do not fit, it raises ValueError"
_NO_MUTATION_CLAUSE = "The list of messages is not modified"


def _generate_conversation(
    rng: random.Random, system_count: int, exchange_count: int
) -> list[Message]:
    """Return a random conversation with duplicate messages, empty ones and unfinished exchanges."""
    messages = [Message(role="system", content=f"Rule {n % 2 + 1}.") for n in range(system_count)]
    for number in range(1, exchange_count + 1):
        request = rng.choice(
            [f"Please see to trip {number}." + " And soon." * number, "Yes, go on."]
        )
        messages.append(Message(role="user", content=request))
        for turn in range(rng.randrange(3)):
            ids = [f"call_{number}{turn}{n}" for n in range(rng.randint(1, 2))]
            calls = tuple(ToolCall(id=call_id, name="book") for call_id in ids)
            messages.append(Message(role="assistant", calls=calls))
            for call_id in ids:
                result = "booked " * rng.choice([0, 1, 2, 20])
                messages.append(Message(role="tool", call_id=call_id, content=result))
        if rng.random() < 0.7:
            messages.append(Message(role="assistant", content="That is done now."))
    return messages


def _count_words(message: Message) -> int:
    return 3 + len(str(message).split())


def _count_characters(message: Message) -> int:
    return len(message.content)


def _get_unit_size(message: Message) -> int:
    return 1


@dataclass(frozen=True)
class _Thread:
    """A conversation, with the `count` and `summarize` functions that the answer receives."""

    messages: list[Message]
    count: Callable[[Message], int]
    summary_role: Literal["user", "system", "assistant"]

    def summarize_messages(self, dropped: list[Message]) -> Message:
        """Return a summary of `dropped` with a fixed-length prefix and one word per exchange.

        Each additional exchange increases the summary's size by less than the size of that
        exchange.
        """
        dropped = list(dropped)
        exchange_count = sum(message.role == "user" for message in dropped)
        digest = zlib.crc32(" ".join(f"{m.role}{m.content}{m.call_id}" for m in dropped).encode())
        text = f"Summary of {len(dropped):03} messages, {digest:08x}:{' trip' * exchange_count}"
        return Message(role=self.summary_role, content=text)

    def measure_size(self, messages: list[Message]) -> int:
        return sum(map(self.count, messages))

    @cached_property
    def candidate_results(self) -> list[tuple[str, list[Message], int]]:
        """Every possible result as (clause, messages, size), in order of preference."""
        messages = self.messages
        first_user_index, *cuts = [
            index for index, message in enumerate(messages) if message.role == "user"
        ]
        system = messages[:first_user_index]
        candidate_results = [(_ALL_FIT_CLAUSE, messages)]
        for cut in cuts:
            summary = self.summarize_messages(messages[first_user_index:cut])
            candidate_results.append((_SUMMARY_CLAUSE, [*system, summary, *messages[cut:]]))
        candidate_results.append(
            (_MINIMUM_CLAUSE, system + messages[max(cuts, default=first_user_index) :])
        )
        return [(clause, result, self.measure_size(result)) for clause, result in candidate_results]

    def list_budgets(self) -> list[int]:
        """Return the token budgets to test, in descending order.

        They are each size in `candidate_results` with offsets -1, 0 and 1, evenly spaced samples
        below the largest size, and 10**6.
        """
        sizes = [size for *_, size in self.candidate_results]
        boundaries = {size + offset for size in sizes for offset in (-1, 0, 1)}
        samples = range(0, max(sizes), max(sizes) // 10 + 1)
        return sorted({*boundaries, *samples, 10**6}, reverse=True)

    def get_expected_result(self, budget: int) -> tuple[str, list[Message] | None]:
        """Return the clause that applies to `budget` and its result, or None if nothing fits."""
        for clause, result, size in self.candidate_results:
            if size <= budget:
                return clause, result
        return _RAISES_CLAUSE, None


def _is_summary(message: Message) -> bool:
    return message.content.startswith("Summary of ")


def _describe_difference(
    actual: list[Message], expected: list[Message], messages: list[Message]
) -> str:
    """Describe how `actual`, which is within the budget, differs from `expected`."""
    system = [message for message in messages if message.role == "system"]
    retained = [message for message in actual[len(system) :] if not _is_summary(message)]
    expected_retained = [message for message in expected[len(system) :] if not _is_summary(message)]
    last_user_index = max(index for index, message in enumerate(messages) if message.role == "user")
    calls = {call.id for message in actual for call in message.calls}
    summaries = list(filter(_is_summary, actual))
    if expected == messages:
        return "everything fits, but you did not return the messages unchanged."
    if actual[: len(system)] != system:
        return "your result does not start with all of the system messages."
    if any(message.role == "tool" and message.call_id not in calls for message in actual):
        return "you kept a tool's result without its call. Cut only just before a user's message."
    if retained[last_user_index - len(messages) :] != messages[last_user_index:]:
        return "your result does not end with the whole last exchange: the model would redo it."
    if retained != messages[-len(retained) :]:
        return "what you kept is not the newest messages, in order and without a gap."
    if retained[0].role != "user":
        return "you kept half of an exchange. Cut only just before a user's message."
    if not summaries and any(map(_is_summary, expected)):
        return "you dropped messages and added no summary, although one would fit."
    if len(retained) < len(expected_retained):
        return (
            f"you kept the newest {len(retained)} messages, but the budget allows "
            f"{len(expected_retained)}."
        )
    if len(retained) > len(expected_retained):
        return "no summary fits, so only the system messages and the last exchange must remain."
    if summaries != list(filter(_is_summary, expected)):
        return "the summary is not that of exactly the messages that you dropped, in order."
    return "the summary belongs between the system messages and the exchanges."


def _assert_context_fitted(
    answer: Any, thread: _Thread, budget: int, messages: list[Message]
) -> None:
    context = f"With {len(messages)} messages and a budget of {budget}"
    _, expected = thread.get_expected_result(budget)
    try:
        actual = answer(messages, budget, thread.count, thread.summarize_messages)
    except ValueError as error:
        assert expected is None, f"{context}, you raised {error!r}, but the last exchange fits."
        return
    assert expected is not None, (
        f"{context}, not even the system messages and the last exchange fit. Raise ValueError: a "
        "model that receives a partial exchange repeats the omitted calls."
    )
    assert isinstance(actual, list) and all(isinstance(m, Message) for m in actual), (
        f"Return a list of Message objects. Your code returned {actual!r:.80}."
    )
    size = thread.measure_size(actual)
    hint = " The summary counts toward the budget too." if any(map(_is_summary, actual)) else ""
    assert size <= budget, f"{context}, your result has size {size} by `count`.{hint}"
    assert actual == expected, (
        f"{context}, {_describe_difference(actual, expected, thread.messages)}"
    )


def _generate_threads() -> Iterator[_Thread]:
    rng = random.Random(12)
    for system_count, exchange_count in (
        (1, 4),
        (2, 6),
        (0, 5),
        (1, 1),
        (0, 1),
        (1, 2),
        (0, 2),
        (3, 3),
    ):
        messages = _generate_conversation(rng, system_count, exchange_count)
        yield _Thread(messages, tokens, "user")
        yield _Thread(messages, _count_words, "system")
        yield _Thread(messages, _count_characters, "assistant")
        yield _Thread(messages, _get_unit_size, "user")
    yield _Thread(_generate_conversation(rng, 1, 24), _count_characters, "user")


@exercise(
    lesson="12",
    points=2,
    signature="def fit_context(messages, budget, count, summarize)",
    clauses=(
        _ALL_FIT_CLAUSE,
        _SUMMARY_CLAUSE,
        _MINIMUM_CLAUSE,
        _RAISES_CLAUSE,
        _NO_MUTATION_CLAUSE,
    ),
    hints=[
        "You can only cut at the index of a user message. List those indexes, oldest first.",
        (
            "The summary depends on the cut, and counts against the budget. So build the whole "
            "result for each cut and measure that."
        ),
        "For each cut after the first user's message, try `system + [summarize(messages["
        "len(system):cut])] + messages[cut:]`, and return the first that fits. If none does, "
        "try the last cut without a summary, and otherwise raise.",
    ],
)
def fit_context(load: Load) -> Iterator[Case | str]:
    answer = load()
    was_mutated = False
    trials = [
        (thread, budget) for thread in _generate_threads() for budget in thread.list_budgets()
    ]
    for clause in (_ALL_FIT_CLAUSE, _SUMMARY_CLAUSE, _MINIMUM_CLAUSE, _RAISES_CLAUSE):
        yield clause
        for thread, budget in trials:
            applicable_clause, _ = thread.get_expected_result(budget)
            if applicable_clause == clause:
                messages = list(thread.messages)
                _assert_context_fitted(answer, thread, budget, messages)
                was_mutated |= messages != thread.messages
    yield _NO_MUTATION_CLAUSE
    assert not was_mutated, (
        "You changed the list `messages`, which is the thread's history. Return a new list."
    )
