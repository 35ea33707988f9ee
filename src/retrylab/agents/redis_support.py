"""Helpers for the Redis-backed stores: sending commands, JSON encoding and format versions."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic_core import to_json
from redis.asyncio import Redis
from redis.exceptions import RedisError

from retrylab.agents.model import ToolCall
from retrylab.retry import Backoff

__all__: list[str] = []

FORMAT_VERSION = "1"
_FULL_POOL_BACKOFF = Backoff(first=0.01, cap=1)


def require_text_client(redis: Redis) -> Any:
    """Return `redis`, or raise `ValueError` if it does not have `decode_responses=True`.

    The result is untyped, because redis-py annotates each reply as a union of all protocols, bytes
    and text.
    """
    if not redis.get_encoder().decode_responses:  # type: ignore[no-untyped-call]
        raise ValueError(
            "redis must be a client with decode_responses=True, got decode_responses=False."
        )
    return redis


async def send_command(
    command: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any
) -> Any:
    """Await the redis-py `command` and return its reply. If the pool is full, wait for a
    connection.

    The command must be idempotent, because a default client resends it if its reply is lost.
    """
    delays, initial_cancel_count = _FULL_POOL_BACKOFF.waits(), get_cancel_count()
    while True:
        try:
            reply = await command(*arguments, **options)
        except RedisError as error:
            raise_if_cancelled(initial_cancel_count)
            # Older redis-py versions have no exception class for a full pool.
            if str(error) != "Too many connections":
                raise
            await asyncio.sleep(next(delays))
            continue
        raise_if_cancelled(initial_cancel_count)
        return reply


def get_cancel_count() -> int:
    """Return the number of pending cancellation requests for the current task."""
    task = asyncio.current_task()
    return task.cancelling() if task else 0


def raise_if_cancelled(initial_cancel_count: int) -> None:
    """Raise `CancelledError` if the task's cancel count exceeds `initial_cancel_count`.

    On Python 3.11, redis-py swallows a cancellation that arrives as it finishes sending.
    """
    if get_cancel_count() > initial_cancel_count:
        raise asyncio.CancelledError


def dump_json(value: Any) -> str:
    return to_json(value).decode()


def canonicalize_call(call: ToolCall) -> str:
    """Return canonical JSON for the name and arguments of `call`, ignoring its id.

    Approval records store a digest of this string, so its format must not change.
    """
    return json.dumps([call.name, json.loads(dump_json(call.arguments))], sort_keys=True)


def check_format_version(fields: Mapping[str, str], record_name: str) -> None:
    """Raise `ValueError`, naming `record_name`, unless `v` in `fields` is `FORMAT_VERSION`."""
    version = fields.get("v")
    if version != FORMAT_VERSION:
        raise ValueError(f"{record_name} has format {version}, expected format {FORMAT_VERSION}.")
