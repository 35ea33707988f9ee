"""Durable, single-use approvals for tool calls, stored in Redis.

An approval covers one tool name and set of arguments, and outlives the worker that requested it.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

from redis.asyncio import Redis

from retrylab.agents.loop import ToolError
from retrylab.agents.model import ToolCall
from retrylab.agents.redis_support import (
    FORMAT_VERSION,
    canonicalize_call,
    check_format_version,
    dump_json,
    require_text_client,
    send_command,
)

__all__ = ["Approvals", "Waiting"]

_CURRENT_TIME_SNIPPET = (
    "local time = redis.call('TIME'); local now = time[1] * 1000 + math.floor(time[2] / 1000)"
)

# Status transitions: pending -> approved -> running -> spent, or pending -> denied. An approval
# that expires unused returns to pending. The `lapses` field is its expiry time, in Unix
# milliseconds.
_SPEND_SCRIPT = f"""-- spend
{_CURRENT_TIME_SNIPPET}
local v, status, digest, lapses = unpack(
  redis.call('HMGET', KEYS[1], 'v', 'status', 'digest', 'lapses'))
local usable = v == ARGV[1] and status == 'approved' and digest == ARGV[2]
if not status or (usable and now >= tonumber(lapses)) then
  redis.call('HSET', KEYS[1], 'v', ARGV[1], 'status', 'pending', 'digest', ARGV[2])
  redis.call('HSET', KEYS[1], 'call', ARGV[3])
  redis.call('HSET', KEYS[2], ARGV[5], ARGV[3])
elseif usable then
  redis.call('HSET', KEYS[1], 'status', 'running', 'spender', ARGV[4])
end
return redis.call('HGETALL', KEYS[1])
"""

_DECIDE_SCRIPT = f"""-- decide
{_CURRENT_TIME_SNIPPET}
local v, status = unpack(redis.call('HMGET', KEYS[1], 'v', 'status'))
if v == ARGV[1] and status == 'pending' then
  redis.call('HSET', KEYS[1], 'status', ARGV[2], 'by', ARGV[3], 'lapses', now + ARGV[4])
  redis.call('HDEL', KEYS[2], ARGV[5])
end
return redis.call('HGETALL', KEYS[1])
"""

_RECORD_SCRIPT = """-- record
if redis.call('HGET', KEYS[1], 'status') == 'running' then
  redis.call('HSET', KEYS[1], 'status', 'spent', ARGV[1], ARGV[2])
end
return redis.call('HGETALL', KEYS[1])
"""


class Waiting(Exception):
    """Raised while an approval is pending. End the run, and resume it after the decision."""

    def __init__(self, intent: str, call: ToolCall) -> None:
        super().__init__(f"{call} is waiting for approval as {intent!r}.")
        self.intent, self.call = intent, call


class Approvals:
    """A store of approvals. An approval expires if it is unused for `valid_for` seconds."""

    def __init__(self, redis: Redis, *, prefix: str = "approval", valid_for: float = 86_400):
        if not valid_for >= 0.001:
            raise ValueError(f"valid_for must be at least 0.001 seconds, got {valid_for!r}.")
        self._redis, self._prefix = require_text_client(redis), prefix
        self._valid_ms = round(valid_for * 1000)

    async def spend(
        self, intent: str, call: ToolCall, perform: Callable[[str], Awaitable[Any]]
    ) -> Any:
        """Request approval for `call`. Once approved, await `perform(key)` and store its result.

        `intent` identifies the business action, such as "refund:A17", across repeated requests from
        the model. After a crash, the call that started `perform` may run it again with the same
        key. A call with another id never runs `perform`, and receives the stored result or a
        `ToolError`.

        Raises `Waiting` while the decision is pending.
        """
        digest = _hash_text(canonicalize_call(call))
        record = await self._run_script(
            _SPEND_SCRIPT, intent, FORMAT_VERSION, digest, dump_json(call), call.id, intent
        )
        if record["digest"] != digest:
            requested_call = ToolCall.model_validate_json(record["call"])
            raise ToolError(f"Approval was asked for {requested_call}. It does not cover {call}.")
        if record["status"] == "pending":
            raise Waiting(intent, call)
        if record["status"] == "denied":
            raise ToolError(f"{record['by']} denied {call}.")
        if record["status"] == "running":
            if record["spender"] != call.id:
                raise ToolError(f"Another call is already carrying out {call}.")
            try:
                result = await perform(_hash_text(f"{self._prefix}:{intent}"))
                outcome = "result", dump_json(result)
            except ToolError as error:
                outcome = "error", str(error)
            record = await self._run_script(_RECORD_SCRIPT, intent, *outcome)
        if "error" in record:
            raise ToolError(record["error"])
        return json.loads(record["result"])

    async def pending(self) -> dict[str, ToolCall]:
        """Return the calls that are waiting for a decision, keyed by intent."""
        calls_by_intent = await send_command(self._redis.hgetall, f"{self._prefix}:pending")
        return {
            intent: ToolCall.model_validate_json(calls_by_intent[intent])
            for intent in sorted(calls_by_intent)
        }

    async def decide(self, intent: str, *, approve: bool, by: str) -> bool:
        """Record the decision `approve` for `intent`, made by the approver `by`, unless one exists.

        Return whether the first recorded decision is an approval.
        """
        if not isinstance(approve, bool):
            raise TypeError(f"approve must be True or False, got {approve!r}.")
        status = "approved" if approve else "denied"
        record = await self._run_script(
            _DECIDE_SCRIPT, intent, FORMAT_VERSION, status, by, self._valid_ms, intent
        )
        return record["status"] != "denied"

    async def _run_script(self, script: str, intent: str, *arguments: str | int) -> dict[str, str]:
        """Run the Lua `script` on the record of `intent`, and return the record's fields."""
        if not isinstance(intent, str) or not intent:
            raise ValueError(f"intent must be a non-empty string, got {intent!r}.")
        keys = f"{self._prefix}:intent:{intent}", f"{self._prefix}:pending"
        flat_fields = await send_command(self._redis.eval, script, 2, *keys, *arguments)
        if not flat_fields:
            raise LookupError(
                f"intent must have an approval request, but none exists for {intent!r}."
            )
        record = dict(zip(flat_fields[::2], flat_fields[1::2], strict=True))
        check_format_version(record, f"The approval {intent!r}")
        return record


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
