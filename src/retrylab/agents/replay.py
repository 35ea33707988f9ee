"""Stubs for the model and the tools that replay a saved conversation."""

import json
from collections.abc import Sequence
from typing import Any

from retrylab.agents.loop import CallTool, ToolError
from retrylab.agents.model import Message, Model, ToolCall

__all__ = ["Diverged", "replay_model", "replay_tools"]


class Diverged(Exception):
    """Raised when a replayed run differs from the recording, or continues past its end."""


def replay_model(recording: Sequence[Message]) -> Model:
    """Return a model that replays the recorded decisions while its input matches `recording`."""
    recording = tuple(recording)

    async def replay_decision(messages: Sequence[Message]) -> Message:
        for number, (actual, expected) in enumerate(zip(messages, recording, strict=False), 1):
            if actual != expected:
                raise Diverged(
                    f"Message {number} differs from the recording: expected {expected!s}, "
                    f"got {actual!s}."
                )
        index = len(messages)
        if index >= len(recording) or recording[index].role != "assistant":
            raise Diverged(f"The recording has no assistant message after message {index}.")
        return recording[index]

    return replay_decision


def replay_tools(recording: Sequence[Message]) -> CallTool:
    """Return a single-use `CallTool` that replays the results in `recording` in order, with no
    effects.

    Calls are matched by name and arguments, so the stub also accepts a live model's new call ids.
    """
    calls: dict[str | None, ToolCall] = {}
    remaining_results = []
    for message in recording:
        calls.update((call.id, call) for call in message.calls)
        if message.role == "tool":
            if message.call_id not in calls:
                raise ValueError(f"recording has a result for unknown call id {message.call_id!r}.")
            remaining_results.append((calls[message.call_id], message))

    async def call_tool(call: ToolCall) -> Any:
        if not remaining_results:
            raise Diverged(f"The recording has no remaining tool result for the call {call}.")
        recorded, result = remaining_results[0]
        if (call.name, call.arguments) != (recorded.name, recorded.arguments):
            raise Diverged(
                f"The tool call differs from the recording: expected {recorded}, got {call}."
            )
        del remaining_results[0]
        if result.error:
            raise ToolError(result.content)
        return json.loads(result.content)

    return call_tool
