"""A `Model` for any endpoint that implements OpenAI's chat completions API."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import httpx

from retrylab.agents.model import Message, Model, ToolCall
from retrylab.tools import Tool

__all__ = ["BadReply", "chat_model"]

# An allowlist, because providers have many names for a truncated, filtered or aborted response.
_COMPLETE_FINISH_REASONS = {
    "complete",
    "completed",
    "end_turn",
    "eos",
    "eos_token",
    "function_call",
    "stop",
    "stop_sequence",
    "tool_call",
    "tool_calls",
    "tool_use",
}
# Fields in which providers return the reasoning behind a message's tool calls.
_REASONING_FIELDS = ("extra_content", "reasoning_content", "reasoning_details")


class BadReply(Exception):
    """Raised when a successful HTTP response has no complete, valid assistant message."""


def chat_model(
    client: httpx.AsyncClient,
    name: str,
    *,
    tools: Iterable[Tool | Mapping[str, Any]] = (),
    **options: Any,
) -> Model:
    """Return a `Model` that calls the model `name` at `client.base_url`, without retries.

    Each of `tools` is a `Tool`, or a mapping with a name, description and parameters. `options`,
    such as `temperature`, are added to each request unchanged.
    """
    reserved_options = sorted(options.keys() & {"model", "messages", "stream"})
    if reserved_options:
        raise TypeError(f"options must not include {reserved_options}, which chat_model controls.")
    tool_specs = [_serialize_tool(tool) for tool in tools]
    if tool_specs:
        options["tools"] = tool_specs

    async def call_model(messages: Sequence[Message]) -> Message:
        payloads = [_serialize_message(message) for message in messages]
        request = {"model": name, "messages": payloads, **options}
        response = await client.post("chat/completions", json=request)
        if not response.is_success:
            error_message = f"{name} returned status {response.status_code}: {response.text[:500]}"
            raise httpx.HTTPStatusError(error_message, request=response.request, response=response)
        try:
            choice = response.json()["choices"][0]
            finish_reason = choice.get("finish_reason")
            if finish_reason and finish_reason.lower() not in _COMPLETE_FINISH_REASONS:
                raise BadReply(
                    f"{name} returned an incomplete response with finish_reason={finish_reason!r}: "
                    f"{response.text[:500]}"
                )
            return _parse_message(choice["message"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadReply(
                f"{name} returned no valid assistant message: {response.text[:500]}"
            ) from error

    return call_model


def _serialize_tool(tool: Tool | Mapping[str, Any]) -> dict[str, Any]:
    spec = tool.spec() if isinstance(tool, Tool) else tool
    if not isinstance(spec, Mapping) or "name" not in spec.get("function", spec):
        raise TypeError(f"Each tool must be a Tool or a mapping with a name, got {tool!r}.")
    function = _omit_fields(spec.get("function", spec), "kind")
    return {"type": "function", "function": function}


def _serialize_message(message: Message) -> dict[str, Any]:
    # The API has no error flag for a tool result, so the content gets a prefix.
    content = f"Error: {message.content}" if message.error else message.content
    payload: dict[str, Any] = {**message.provider_fields, "role": message.role, "content": content}
    if message.role == "tool":
        payload["tool_call_id"] = message.call_id
    if message.calls:
        payload["content"] = content or None
        payload["tool_calls"] = [_serialize_call(call) for call in message.calls]
    return payload


def _serialize_call(call: ToolCall) -> dict[str, Any]:
    function = {
        **call.provider_fields.get("function", {}),
        "name": call.name,
        "arguments": json.dumps(call.arguments),
    }
    return {**call.provider_fields, "id": call.id, "type": "function", "function": function}


def _parse_message(payload: dict[str, Any]) -> Message:
    content = payload.get("content") or payload.get("refusal") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    calls = tuple(_parse_call(call) for call in payload.get("tool_calls") or ())
    reasoning = {name: payload[name] for name in _REASONING_FIELDS if payload.get(name) is not None}
    return Message(
        role="assistant", content=content, calls=calls, provider_fields=reasoning if calls else {}
    )


def _parse_call(payload: dict[str, Any]) -> ToolCall:
    function = payload["function"]
    arguments = function.get("arguments") or {}
    # `index` is the call's position in a stream, and is not a request field.
    provider_fields = _omit_fields(payload, "id", "type", "function", "index")
    function_fields = _omit_fields(function, "name", "arguments")
    if function_fields:
        provider_fields["function"] = function_fields
    return ToolCall(
        id=payload.get("id") or f"call_{uuid.uuid4().hex[:16]}",
        name=function["name"],
        arguments=json.loads(arguments) if isinstance(arguments, str) else arguments,
        provider_fields=provider_fields,
    )


def _omit_fields(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
