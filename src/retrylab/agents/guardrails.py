"""Wrappers that validate, rate-limit and audit tool calls, and stop a looping model.

Each wrapper runs its check before the tool is called. No wrapper has in-process state, so all work
across crashes and instances.
"""

from __future__ import annotations

import math
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from retrylab.agents.loop import CallTool, ToolError, get_current_request
from retrylab.agents.model import Message, Model, ToolCall
from retrylab.agents.redis_support import FORMAT_VERSION, canonicalize_call, dump_json, send_command
from retrylab.tools.declaration import Tool

if TYPE_CHECKING:
    from redis.asyncio import Redis

__all__ = ["audited", "rate_limited", "stop_repeats", "validated"]

# Reserves a slot in the sliding window and returns 0, or returns the milliseconds until a slot is
# free. A resend finds its existing slot. Migration: a new window starts from the entries of
# KEYS[2], which is not specific to a limit.
_ADMIT_SCRIPT = """-- admit
if redis.call('ZSCORE', KEYS[1], ARGV[3]) then return 0 end
if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('COPY', KEYS[2], KEYS[1]) end
local time = redis.call('TIME')
local now, window = time[1] * 1000 + math.floor(time[2] / 1000), tonumber(ARGV[2])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - window)
if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then
  return redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')[2] + window - now
end
redis.call('ZADD', KEYS[1], now, ARGV[3])
redis.call('PEXPIRE', KEYS[1], window)
return 0
"""

# A bare XADD would append again when redis-py resends it, which it does for about a minute.
_AUDIT_SCRIPT = """-- audit
if redis.call('EXISTS', KEYS[2]) == 1 then return end
redis.call('XADD', KEYS[1], '*', unpack(ARGV))
redis.call('SET', KEYS[2], '', 'EX', 600)
"""


def validated(call_tool: CallTool, tools: Iterable[Tool]) -> CallTool:
    """Wrap `call_tool` to allow only `tools`, and validate their arguments and results."""
    tools_by_name = {tool.name: tool for tool in tools}

    async def call_with_validation(call: ToolCall) -> Any:
        tool = tools_by_name.get(call.name)
        if tool is None:
            raise ToolError(f"There is no tool {call.name!r:.80}, only {', '.join(tools_by_name)}.")
        arguments = tool.parse(call.arguments).model_dump(mode="json")
        result = await call_tool(call.model_copy(update={"arguments": arguments}))
        try:
            return tool.dump(result)
        except ValueError as error:
            # Pydantic's message is omitted, because it quotes the withheld value.
            raise ToolError(
                f"{tool.name} ran, but its result is malformed and was withheld. Do not repeat it."
            ) from error

    return call_with_validation


def rate_limited(
    call_tool: CallTool, redis: Redis, *, who: str, calls: int, per: float
) -> CallTool:
    """Wrap `call_tool` to allow the caller `who` at most `calls` calls in any `per` seconds.

    If Redis fails, the tool is not called.
    """
    if not (calls >= 1 and 0.001 <= per < math.inf):
        raise ValueError(
            "calls must be at least 1, and per must be finite and at least 0.001 seconds, "
            f"got {calls=} and {per=}."
        )

    async def call_with_rate_limit(call: ToolCall) -> Any:
        # call.id is not used, because calls that reused an id would not be counted.
        slot_id, window_ms = uuid.uuid4().hex, round(per * 1000)
        # One key per limit: in a shared key, a short window would trim a long window's entries.
        keys = f"rate-limit:{calls}:{window_ms}:{who}", f"rate:{who}"
        wait_ms = await send_command(redis.eval, _ADMIT_SCRIPT, 2, *keys, calls, window_ms, slot_id)
        if wait_ms:
            raise ToolError(
                f"{call.name} did not run: the limit is {calls} calls in {per:g} s. "
                f"There is room again in {math.ceil(wait_ms / 1000)} s."
            )
        return await call_tool(call)

    return call_with_rate_limit


def audited(call_tool: CallTool, redis: Redis, *, stream: str, who: str) -> CallTool:
    """Wrap `call_tool` to append an entry to the Redis `stream` before and after each call.

    If the first append fails, the tool is not called. A "started" entry with no later entry for the
    same `run` means that the outcome is unknown.
    """

    async def call_with_audit(call: ToolCall) -> Any:
        run_id = uuid.uuid4().hex

        async def append_entry(event: str, detail: str) -> None:
            call_fields = {"who": who, "run": run_id, "call_id": call.id, "tool": call.name}
            entry = {"v": FORMAT_VERSION, **call_fields, "event": event, "detail": detail}
            keys = stream, f"{stream}:written:{run_id}:{event}"
            await send_command(redis.eval, _AUDIT_SCRIPT, 2, *keys, *chain(*entry.items()))

        await append_entry("started", dump_json(call.arguments))
        try:
            result = await call_tool(call)
        except Exception as error:
            await append_entry("error", f"{type(error).__name__}: {error}")
            raise
        await append_entry("finished", dump_json(result))
        return result

    return call_with_audit


def stop_repeats(model: Model, *, times: int = 2, writes: Collection[str] = ()) -> Model:
    """Wrap `model` to end the run if it repeats a call that had the same result `times` times.

    Only calls since the last user message count, and polling continues while its result changes.
    For the tools named in `writes`, all results count as equal, because a write can return a new
    receipt each time. This limits the cost of a loop, but writes still need an idempotency key,
    because repeated calls below the limit are executed.
    """
    if times < 1:
        raise ValueError(f"times must be at least 1, got {times}.")

    async def call_with_repeat_limit(messages: Sequence[Message]) -> Message:
        calls_by_id: dict[str | None, ToolCall] = {}
        result_counts: Counter[tuple[str, str]] = Counter()
        for message in get_current_request(messages):
            calls_by_id.update((call.id, call) for call in message.calls)
            answered_call = calls_by_id.get(message.call_id)
            if answered_call:
                result = "" if answered_call.name in writes else message.content
                result_counts[canonicalize_call(answered_call), result] += 1
        repeated_calls = {call for (call, _), count in result_counts.items() if count >= times}
        decision = await model(messages)
        for call in decision.calls:
            if canonicalize_call(call) in repeated_calls:
                text = f"I stopped: I keep repeating {call.name}. Please look into it."
                return Message(role="assistant", content=text)
        return decision

    return call_with_repeat_limit
