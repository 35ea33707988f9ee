"""Truncate a conversation to a token budget without separating tool calls from results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from retrylab.agents.model import Message

__all__ = ["fit", "tokens"]


def tokens(message: Message) -> int:
    """Estimate the token count of `message` at four characters per token.

    For an exact count, use the model's tokenizer.
    """
    reasoning_length = sum(len(str(value)) for value in message.provider_fields.values())
    return math.ceil((len(str(message)) + reasoning_length) / 4)


def fit(
    messages: Sequence[Message],
    budget: int,
    *,
    count: Callable[[Message], int] = tokens,
    summarize: Callable[[list[Message]], Message] | None = None,
) -> list[Message]:
    """Return the system messages of `messages` and as many of the newest exchanges as fit in
    `budget` tokens.

    An exchange is a user message and the messages that follow it. The last exchange is never
    dropped, because a model that receives no result repeats the call. `summarize(dropped)` replaces
    the dropped messages if its result fits, and is called once per candidate truncation index.
    """
    counts = [count(message) for message in messages]
    if sum(counts) <= budget:
        return list(messages)
    # System messages are never dropped, so a cut saves only the other messages' tokens.
    droppable_counts = [
        0 if message.role == "system" else message_count
        for message, message_count in zip(messages, counts, strict=True)
    ]
    counts_by_cut_index = list(accumulate(droppable_counts, operator.sub, initial=sum(counts)))
    for cut_index in _iter_truncation_boundaries(messages):
        token_count = counts_by_cut_index[cut_index]
        if token_count > budget:
            continue
        older, newer = messages[:cut_index], messages[cut_index:]
        system_messages = [message for message in older if message.role == "system"]
        retained = [*system_messages, *newer]
        if summarize is None:
            return retained
        summary = summarize([message for message in older if message.role != "system"])
        if count(summary) <= budget - token_count:
            return [*system_messages, summary, *newer]
    if token_count > budget:
        raise ValueError(
            f"budget must be at least {token_count} tokens to fit the system messages and the "
            f"last exchange, got {budget}. Shorten the tool results, or delegate the task."
        )
    return retained


def _iter_truncation_boundaries(messages: Sequence[Message]) -> Iterator[int]:
    """Yield the indexes at which `messages` can be truncated, in ascending order.

    Valid indexes are 0 and those of user messages that are not between a call and its result.
    """
    yield 0
    last_result_indexes = {message.call_id: index for index, message in enumerate(messages)}
    pending_call_ids: set[str | None] = set()  # The calls whose result is still to come.
    for index, message in enumerate(messages):
        if index > 0 and message.role == "user" and not pending_call_ids:
            yield index
        pending_call_ids.discard(message.call_id)
        for call in message.calls:
            if last_result_indexes.get(call.id, -1) > index:
                pending_call_ids.add(call.id)
