"""Derive the expiries of Redis keys from a run's writes. They are not events of its trace."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from retrylab.core.results import Run
from retrylab.core.trace import (
    Event,
    RedisEvent,
    RedisWrite,
    RequestEvent,
    filter_events,
    format_duration,
)

_MAX_CALL_SECONDS = 15 * 60
"""A key that was used longer than this before a violation is not named as its cause."""
_MAX_USE_GAP_SECONDS = 1
_MAX_NAMED_KEYS = 2


class Expiry(NamedTuple):
    time: float
    write: RedisWrite
    next_write: RedisWrite | None


def iter_expiries(run: Run) -> Iterator[Expiry]:
    """Yield each write of `run` whose key was not written again before its expiry time."""
    next_writes: dict[str, RedisWrite] = {}
    for write in reversed(run.writes or ()):
        next_write = next_writes.get(write.key)
        next_writes[write.key] = write
        if write.expires is not None and (next_write is None or next_write.time > write.expires):
            yield Expiry(write.expires, write, next_write)


def describe_expired_keys(run: Run) -> str:
    """Return a sentence that lists the expired keys used before the violation of `run`.

    A cached value and its lock expire separately, so all keys used within `_MAX_USE_GAP_SECONDS` of
    the last use are listed, up to `_MAX_NAMED_KEYS`, in order of first use. Return "" if no expired
    key was used within `_MAX_CALL_SECONDS` before the violation.
    """
    position = next((index for index, event in enumerate(run.trace) if event.broke), None)
    if position is None:
        return ""
    trace = run.trace[: position + 1]
    lane = _find_redis_lane(trace)
    uses = [
        (indexes, expiry)
        for expiry in iter_expiries(run)
        if (indexes := _find_use_indexes(trace, lane, expiry))
    ]
    if not uses:
        return ""
    last_use_time = max(trace[indexes[-1]].time for indexes, _ in uses)
    if trace[-1].time - last_use_time > _MAX_CALL_SECONDS:
        return ""
    descriptions = [
        f"{expiry.write.key!r:.80} had expired, "
        f"{format_duration(expiry.time - expiry.write.time)} after its last write"
        for indexes, expiry in sorted(uses, key=lambda use: use[0])
        if last_use_time - trace[indexes[-1]].time <= _MAX_USE_GAP_SECONDS
    ]
    keys_text = ", and the key ".join(descriptions[:_MAX_NAMED_KEYS])
    return f"Before that, {lane} found that the Redis key {keys_text}."


def _find_redis_lane(trace: list[Event]) -> str:
    """Return the lane of the last event in `trace`, or its last caller if it never used Redis."""
    lane = trace[-1].lane
    if any(command.lane == lane for command in filter_events(trace, RedisEvent)):
        return lane
    callers = [request.lane for request in filter_events(trace, RequestEvent) if request.to == lane]
    return callers[-1] if callers else lane


def _find_use_indexes(trace: list[Event], lane: str, expiry: Expiry) -> list[int]:
    """Return the indexes in `trace` of the commands of `lane` on the missing key of `expiry`."""
    rewrite_index = expiry.next_write.position if expiry.next_write else len(trace)
    key_pattern = re.compile(rf" {re.escape(expiry.write.key)}(;| |$)")
    indexes = []
    for index in range(expiry.write.position, min(rewrite_index + 1, len(trace))):
        event = trace[index]
        if not isinstance(event, RedisEvent) or event.lane != lane or event.time < expiry.time:
            continue
        # A script may write a key that is not among its arguments.
        if index == rewrite_index or key_pattern.search(event.text):
            indexes.append(index)
    return indexes
