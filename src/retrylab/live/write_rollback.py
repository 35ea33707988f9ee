"""Implement `lose-write` on a real Redis by saving keys before a write and restoring them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable

from redis.asyncio import Redis


async def snapshot_keys(redis: Redis, keys: Iterable[str]) -> Callable[[], Awaitable[object]]:
    """Save the values and expiry times of `keys`, and return a function that restores them.

    `redis` must have `decode_responses=False`.
    """
    rollback = redis.pipeline()
    for key in keys:
        rollback.delete(key)
        snapshot = redis.pipeline()
        snapshot.dump(key)
        snapshot.pexpiretime(key)
        value, expires_at_ms = await snapshot.execute()
        if value is not None:
            rollback.restore(key, max(expires_at_ms, 0), value, absttl=expires_at_ms > 0)
    return rollback.execute
