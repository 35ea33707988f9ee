"""An assertion that every Redis key expires."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from retrylab.core.results import DeferredViolation
from retrylab.core.world import World
from retrylab.course.kit.rules import find_redis_write


async def assert_redis_empty_after(world: World, seconds: float, duration_text: str) -> None:
    """Await `world.settle()`, sleep for `seconds`, and raise `Violation` if any Redis key remains.

    `duration_text`, such as "Seven days", is the prefix of the message.
    """
    await world.settle()
    await asyncio.sleep(seconds)
    # Responses are not decoded, because a key may be binary.
    remaining_keys: Any = await world.connect_redis(decode_responses=False).keys()
    if not remaining_keys:
        return
    key = min(remaining_keys)
    if await world.redis.ttl(key) >= 0:
        advice = "The key's expiry is too long."
    else:
        advice = (
            "The key has no expiry. Set the expiry in the command that writes the key: a plain "
            "SET removes it."
        )
    key_text = repr(key).removeprefix("b")
    raise DeferredViolation(
        f"{duration_text} after the last call, Redis still holds {key_text:.80}. {advice}",
        partial(find_redis_write, key.decode(errors="replace")),
    )
