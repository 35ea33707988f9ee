"""Shared notes, stored as a Redis JSON document, or as a hash if the server lacks JSON."""

import json
import re
import uuid
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from retrylab.agents.redis_support import (
    FORMAT_VERSION,
    dump_json,
    require_text_client,
    send_command,
)

__all__ = ["Notes"]

# redis-py resends a command whose reply was lost. KEYS[2] marks this write as applied, so that a
# resend cannot overwrite a value that another agent wrote in between.
_WRITE_SCRIPT = """-- write
if redis.call('EXISTS', KEYS[2]) == 1 then return end
if ARGV[1] == 'json' then
  redis.call('JSON.SET', KEYS[1], '$', '{}', 'NX')
  redis.call('JSON.SET', KEYS[1], "$['" .. ARGV[2] .. "']", ARGV[3])
else
  redis.call('HSET', KEYS[1], ARGV[2], ARGV[3])
end
redis.call('SET', KEYS[2], '', 'EX', 600)
"""


class Notes:
    """A shared document. Concurrent writes to different fields do not conflict."""

    def __init__(self, redis: Redis, name: str, *, prefix: str = "notes") -> None:
        self._redis, self._key = require_text_client(redis), f"{prefix}:v{FORMAT_VERSION}:{name}"
        self._prefix = prefix
        self._uses_json: bool | None = None

    async def write(self, field: str, value: Any) -> None:
        """Set `field` to `value`, overwriting any previous value (last-write-wins)."""
        if not re.fullmatch(r"[A-Za-z0-9_-]+", field):
            raise ValueError(f"field must match [A-Za-z0-9_-]+, got {field!r}.")
        storage_type = "json" if await self._is_json() else "hash"
        keys = self._key, f"{self._prefix}:written:{uuid.uuid4().hex}"
        await send_command(
            self._redis.eval, _WRITE_SCRIPT, 2, *keys, storage_type, field, dump_json(value)
        )

    async def read(self) -> dict[str, Any]:
        """Return all fields of the document and their values."""
        if await self._is_json():
            return dict(await send_command(self._redis.json().get, self._key) or {})
        stored = await send_command(self._redis.hgetall, self._key)
        return {field: json.loads(value) for field, value in stored.items()}

    async def _is_json(self) -> bool:
        if self._uses_json is None:
            json_type_reply, hash_length = await send_command(self._probe_storage_type)
            # Notes that were created as a hash, before the server had JSON, remain a hash.
            is_hash = isinstance(hash_length, int) and hash_length > 0
            self._uses_json = not is_hash and not isinstance(json_type_reply, ResponseError)
        return self._uses_json

    async def _probe_storage_type(self) -> Any:
        """Return the replies to JSON.TYPE and HLEN, with the exception for a command that fails."""
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.execute_command("JSON.TYPE", self._key)
        pipeline.execute_command("HLEN", self._key)
        return await pipeline.execute(raise_on_error=False)
