"""A fake model that follows a script, with optional invalid arguments and repeated calls."""

import asyncio
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from retrylab.agents.loop import get_current_request
from retrylab.agents.model import Message, Model, ToolCall

__all__ = ["Call", "scripted"]

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    """A scripted tool call. `arguments` may be a function of the messages."""

    name: str
    arguments: Arguments | Callable[[Sequence[Message]], Arguments] = field(default_factory=dict)
    _: KW_ONLY
    bad_arguments: Arguments | None = None
    """Arguments to send instead of `arguments`, until the tool returns an error."""
    repeats: float = 0
    """The number of times to repeat the call after it succeeds. `math.inf` loops forever."""
    retries: float = 2
    """The maximum number of retries after errors. After that, the model reports the failure."""


def scripted(
    *script: Call | str | Callable[[Sequence[Message]], str], seconds: float = 0.0
) -> Model:
    """Return a model that issues the calls in `script`, then answers with its last item.

    Like a real model, the returned model is stateless: it derives its index in `script` from the
    messages since the last user message, and gives every call a new id. Each decision takes
    `seconds`.
    """
    calls = [item for item in script if isinstance(item, Call)]
    answer = "Done." if not script or isinstance(script[-1], Call) else script[-1]
    for index, item in enumerate(script[:-1]):
        if not isinstance(item, Call):
            raise ValueError(
                f"script[{index}] must be a Call, got {item!r}. "
                "Only the last item can be an answer."
            )

    async def follow_script(messages: Sequence[Message]) -> Message:
        await asyncio.sleep(seconds)
        results = (message for message in get_current_request(messages) if message.role == "tool")
        for call in calls:
            decision = _get_next_decision(call, results, messages)
            if decision:
                return decision
        text = answer if isinstance(answer, str) else answer(messages)
        return Message(role="assistant", content=text)

    return follow_script


def _get_next_decision(
    call: Call, results: Iterator[Message], messages: Sequence[Message]
) -> Message | None:
    """Consume the results of `call` from `results`, and return the next assistant message.

    Return None if `call` is complete. The remaining results belong to later calls.
    """
    success_count = failure_count = 0
    for result in results:
        if result.error:
            failure_count += 1
        else:
            success_count += 1
        if success_count > call.repeats:
            return None
        if failure_count > call.retries:
            return Message(role="assistant", content=f"Sorry, {call.name} failed: {result.content}")
    if call.bad_arguments is not None and failure_count == 0:
        arguments = call.bad_arguments
    else:
        arguments = call.arguments(messages) if callable(call.arguments) else call.arguments
    tool_call = ToolCall(
        id=f"call_{uuid.uuid4().hex[:16]}", name=call.name, arguments=dict(arguments)
    )
    return Message(role="assistant", calls=(tool_call,))
