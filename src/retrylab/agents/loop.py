"""The agent loop. Its only state is the list of messages, so any process can resume it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_core import to_json

from retrylab.agents.model import Message, Model, ToolCall
from retrylab.tools import ToolError

__all__ = ["CallTool", "OutOfTurns", "ToolError", "run_agent", "unanswered"]

CallTool = Callable[[ToolCall], Awaitable[Any]]
"""Executes a tool call. A `ToolError` is shown to the model; any other exception ends the run."""


class OutOfTurns(Exception):
    """Raised when the model has no final answer after `max_turns`. `messages` is the history."""

    def __init__(self, turns: int, messages: list[Message]) -> None:
        super().__init__(f"The model returned no final answer within max_turns ({turns} turns).")
        self.messages = messages


def unanswered(messages: Sequence[Message]) -> list[ToolCall]:
    """Return the tool calls in `messages` that have no result, and whose outcome is unknown."""
    calls: dict[str | None, ToolCall] = {}
    for message in messages:
        calls.pop(message.call_id, None)
        for call in message.calls:
            calls[call.id] = call
    return list(calls.values())


async def run_agent(
    model: Model,
    call_tool: CallTool,
    messages: str | Sequence[Message],
    *,
    save: Callable[[Message], Awaitable[object]] | None = None,
    max_turns: int = 20,
) -> list[Message]:
    """Continue `messages` until `model` returns a final answer, and return all messages.

    `save` is awaited with each new message before the loop acts on it. When resumed from saved
    messages, the loop repeats each unanswered call with its original id, and requests only new
    decisions from the model. `max_turns` counts from the last user message, across resumes.
    """
    history = [Message(role="user", content=messages)] if isinstance(messages, str) else [*messages]
    if not history:
        raise ValueError("messages must not be empty: start with a user message.")
    while True:
        pending_calls = unanswered(history)
        if pending_calls:
            message = await _execute_call(call_tool, pending_calls[0])
        elif history[-1].role == "assistant":
            return history
        elif _count_turns(history) >= max_turns:
            raise OutOfTurns(max_turns, history)
        else:
            message = await model(tuple(history))
            _validate_decision(message)
        if save:
            await save(message)
        history.append(message)


def get_current_request(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the items of `messages` that follow the last user message."""
    start_index = len(messages)
    while start_index > 0 and messages[start_index - 1].role != "user":
        start_index -= 1
    return messages[start_index:]


def _count_turns(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in get_current_request(messages))


def _validate_decision(message: object) -> None:
    if not isinstance(message, Message) or message.role != "assistant":
        raise TypeError(f'model must return a Message with role="assistant", got {message!r}.')
    if len({call.id for call in message.calls}) < len(message.calls):
        raise ValueError(f"model must return unique call ids, got {message.calls!r}.")


async def _execute_call(call_tool: CallTool, call: ToolCall) -> Message:
    try:
        result = await call_tool(call)
    except ToolError as error:
        return Message(role="tool", call_id=call.id, content=str(error), error=True)
    return Message(role="tool", call_id=call.id, content=to_json(result).decode())
