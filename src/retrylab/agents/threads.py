"""Conversations in Redis, checkpointed after each message so that any worker can resume them."""

import uuid
from typing import Self

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from retrylab.agents.loop import CallTool, run_agent, unanswered
from retrylab.agents.model import Message, Model
from retrylab.agents.redis_support import (
    FORMAT_VERSION,
    check_format_version,
    require_text_client,
    send_command,
)

__all__ = ["Conflict", "Thread"]


class Conflict(Exception):
    """Raised when a write conflicts with the stored thread and is rejected. Reload the thread."""


class Thread:
    """A worker's copy of a conversation stored in a Redis stream. Create it with `Thread.load`."""

    def __init__(self, redis: Redis, id: str, *, prefix: str = "thread") -> None:
        if not isinstance(id, str) or not id:
            raise ValueError(f"id must be a non-empty string, got {id!r}.")
        self.id = id
        self.messages: list[Message] = []
        self._redis, self._stream = require_text_client(redis), f"{prefix}:{id}"
        self._messages_by_key: dict[str, Message] = {}

    @classmethod
    async def load(cls, redis: Redis, id: str, *, prefix: str = "thread") -> Self:
        """Load the thread `id` from `redis`. Return an empty thread if `id` does not exist."""
        thread = cls(redis, id, prefix=prefix)
        entries = await send_command(thread._redis.xrange, thread._stream)
        for number, (entry_id, fields) in enumerate(entries, 1):
            check_format_version(fields, f"Message {number} of thread {id!r}")
            if entry_id != f"{number}-0":
                raise ValueError(
                    f"Cannot load thread {id!r}: message {number} is missing from its Redis stream."
                )
            thread.messages.append(Message.model_validate_json(fields["message"]))
            thread._messages_by_key[fields["key"]] = thread.messages[-1]
        return thread

    async def say(self, text: str, *, key: str) -> None:
        """Append `text` as a user message at most once per `key`, to deduplicate retries."""
        if not isinstance(key, str) or not key:
            raise ValueError(f"key must be a non-empty string, got {key!r}.")
        message = Message(role="user", content=text)
        if key in self._messages_by_key:
            if self._messages_by_key[key] != message:
                raise ValueError(
                    f"key {key!r} was already used in thread {self.id!r} for a different message."
                )
            return
        pending_calls = unanswered(self.messages)
        if pending_calls:
            raise Conflict(
                f"Cannot append a user message to thread {self.id!r}: the tool call "
                f"{pending_calls[0]} has no result. Call Thread.run first."
            )
        await self._write_checkpoint(message, key)

    async def append(self, message: Message) -> None:
        """Append `message`, or raise `Conflict` if another worker has written since the load."""
        await self._write_checkpoint(message, uuid.uuid4().hex)

    async def run(self, model: Model, call_tool: CallTool, *, max_turns: int = 20) -> str:
        """Resume the agent loop from the last checkpoint, and return `model`'s final answer."""
        history = await run_agent(
            model, call_tool, self.messages, save=self.append, max_turns=max_turns
        )
        return history[-1].content

    async def _write_checkpoint(self, message: Message, key: str) -> None:
        # XADD rejects an id that is not above the stream's last id, so this is a compare-and-set.
        number = len(self.messages) + 1
        entry_id = f"{number}-0"
        fields = {"v": FORMAT_VERSION, "key": key, "message": message.model_dump_json()}
        try:
            await send_command(self._redis.xadd, self._stream, fields, id=entry_id)
        except ResponseError as error:
            if "equal or smaller" not in str(error):
                raise
            # A resend after a lost reply conflicts with its own first write, which is a success.
            if await send_command(self._redis.xrange, self._stream, entry_id, entry_id) != [
                (entry_id, fields)
            ]:
                error_message = (
                    f"Another worker wrote message {number} of thread {self.id!r} first."
                )
                raise Conflict(error_message) from None
        self.messages.append(message)
        self._messages_by_key[key] = message
