"""A message bus on Redis Streams, with at-least-once delivery and a key for deduplication."""

import asyncio
import hashlib
import json
import logging
import math
import random
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from redis import exceptions
from redis.asyncio import Redis

from retrylab.agents.redis_support import (
    FORMAT_VERSION,
    check_format_version,
    dump_json,
    get_cancel_count,
    raise_if_cancelled,
    require_text_client,
    send_command,
)

__all__ = ["Bus", "DeadLetter", "DelegationFailed", "Entry"]

_logger = logging.getLogger(__name__)

_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
    exceptions.OutOfMemoryError,
)
# NOGROUP and UNBLOCKED: the group or stream was deleted before or during a read. BUSY: a long
# script is running.
_TRANSIENT_ERROR_PREFIXES = ("NOGROUP", "UNBLOCKED", "BUSY ")

# The number of blocking reads in progress, by connection pool.
_blocking_read_counts: WeakKeyDictionary[object, int] = WeakKeyDictionary()

_PUBLISH_SCRIPT = """-- publish
local first = redis.call('HMGET', KEYS[2], 'id', 'digest')
if first[1] then return first end
local id = redis.call('XADD', KEYS[1], '*', unpack(ARGV, 3))
redis.call('HSET', KEYS[2], 'id', id, 'digest', ARGV[1])
redis.call('PEXPIRE', KEYS[2], ARGV[2])
return {id, ARGV[1]}
"""

_RENEW_SCRIPT = """-- renew
if #redis.call('XPENDING', KEYS[1], ARGV[1], ARGV[3], ARGV[3], 1, ARGV[2]) == 1 then
  redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, ARGV[3], 'JUSTID')
end
"""

# XACK returns 1 only once per entry, so only one worker writes the reply or the dead letter.
_FINISH_SCRIPT = """-- finish
if redis.call('XACK', KEYS[1], ARGV[1], ARGV[2]) == 0 then return 0 end
if #ARGV > 6 then redis.call('XADD', KEYS[2], '*', unpack(ARGV, 7)) end
if KEYS[3] then
  redis.call('XADD', KEYS[3], '*', 'v', ARGV[4], ARGV[5], ARGV[6])
  redis.call('PEXPIRE', KEYS[3], ARGV[3])
end
return 1
"""

# KEYS[4] stores the caller's token, so that a resend of a successful redrive also returns 1.
_REDRIVE_SCRIPT = """-- redrive
if redis.call('GET', KEYS[4]) == ARGV[4] then return 1 end
if #redis.call('XRANGE', KEYS[2], ARGV[3], ARGV[3]) == 0 then return 0 end
if #redis.call('XRANGE', KEYS[1], ARGV[2], ARGV[2]) == 0 then return 0 end
redis.call('XCLAIM', KEYS[1], ARGV[1], 'redrive', 0, ARGV[2],
           'TIME', 1, 'RETRYCOUNT', 0, 'FORCE', 'JUSTID')
redis.call('DEL', KEYS[3])
redis.call('SET', KEYS[4], ARGV[4], 'EX', 600)
return redis.call('XDEL', KEYS[2], ARGV[3])
"""


@dataclass(frozen=True)
class Entry:
    """A message that was published to a topic."""

    id: str
    """The Redis stream id."""
    key: str
    """The publisher's idempotency key. Use it to deduplicate every effect."""
    body: Any


@dataclass(frozen=True)
class DeadLetter:
    """An entry that could not be parsed, or that reached `max_deliveries` without success."""

    id: str
    group: str
    reason: str
    entry_id: str
    fields: dict[str, str]
    """The entry's raw fields, which may not be a valid `Entry`."""


class DelegationFailed(Exception):
    """Raised when a delegated task becomes a dead letter. It may have had partial effects."""


EntryHandler = Callable[[Entry], Awaitable[Any]]


class Bus:
    """A set of topics in Redis. Keys and delegated results expire after `ttl` seconds."""

    def __init__(self, redis: Redis, *, prefix: str = "bus", ttl: float = 86_400) -> None:
        if not ttl >= 0.001:
            raise ValueError(f"ttl must be at least 0.001 seconds, got {ttl!r}.")
        self._redis = require_text_client(redis)
        self._prefix, self._ttl_ms = prefix, round(ttl * 1000)

    async def publish(self, topic: str, body: Any, *, key: str) -> str:
        """Append an entry with `body` to `topic`, at most once per `key`, and return its id."""
        return await self._publish_entry(topic, body, key)

    async def delegate(self, topic: str, body: Any, *, key: str, timeout: float = 300) -> Any:
        """Publish `body` to `topic` as a task and return its handler's result, waiting up to
        `timeout` seconds.

        After a `TimeoutError` the outcome is unknown, because the task is still on the bus. After a
        timeout or a crash, call again with the same `key` to get the same result.
        """
        async with asyncio.timeout(timeout):
            await self._publish_entry(topic, body, key, "reply", "1")
            streams = {self._build_key("reply", topic, key): "0"}
            read_result = None
            while not read_result:
                read_result = await self._wait_for_entry(self._redis.xread, streams)
        _, reply = _get_first_entry(read_result)
        check_format_version(reply, f"The reply to {key!r}")
        if "error" in reply:
            raise DelegationFailed(f"The task {key!r} on {topic!r} failed: {reply['error']}")
        return json.loads(reply["result"])

    async def read(self, topic: str, *, after: str = "0", count: int | None = None) -> list[Entry]:
        """Return up to `count` entries of `topic` after the id `after`, without consuming them.

        Handled entries are included, for audit and replay.
        """
        stream = self._build_key("topic", topic)
        raw_entries = await send_command(self._redis.xrange, stream, f"({after}", count=count)
        return [_parse_entry(*pair) for pair in raw_entries]

    async def dead_letters(self, topic: str) -> list[DeadLetter]:
        """Return the dead letters of `topic`, oldest first."""
        stream = self._build_key("dead", topic)
        letters = []
        for letter_id, record in await send_command(self._redis.xrange, stream):
            check_format_version(record, f"Dead letter {letter_id}")
            fields = json.loads(record["fields"])
            letters.append(
                DeadLetter(letter_id, record["group"], record["reason"], record["entry_id"], fields)
            )
        return letters

    async def redrive(self, topic: str, letter: DeadLetter) -> bool:
        """Redeliver the dead letter `letter` of `topic` to its consumer group only.

        Return False if `letter` or its original entry was deleted.
        """
        reply_key = self._build_key("reply", topic, letter.fields.get("key", ""))
        token_key = self._build_key("redriven", topic, letter.id)
        keys = self._build_key("topic", topic), self._build_key("dead", topic), reply_key, token_key
        arguments = letter.group, letter.entry_id, letter.id, uuid.uuid4().hex
        return bool(await send_command(self._redis.eval, _REDRIVE_SCRIPT, 4, *keys, *arguments))

    async def consume(
        self,
        topic: str,
        handle: EntryHandler,
        *,
        group: str,
        worker: str,
        lease: float = 30,
        max_deliveries: int = 5,
    ) -> NoReturn:
        """Call `handle` on each entry of `topic` sequentially until cancelled.

        A new `group` starts from the first entry, and a group that is missing from Redis is
        recreated. If the handler raises or the worker stops renewing its lease, the entry is
        redelivered after `lease` seconds. After `max_deliveries` deliveries it becomes a dead
        letter.
        """
        if not lease >= 0.001 or max_deliveries < 1:
            raise ValueError(
                "lease must be at least 0.001 seconds and max_deliveries at least 1, "
                f"got {lease=} and {max_deliveries=}."
            )
        consumer = _Consumer(self, topic, group, worker, round(lease * 1000), max_deliveries)
        initial_cancel_count = get_cancel_count()
        while True:
            try:
                await consumer.create_group()
                while True:
                    # A handler may have swallowed the cancellation.
                    raise_if_cancelled(initial_cancel_count)
                    delivery = await consumer.claim_entry()
                    if delivery:
                        await consumer.process_entry(handle, *delivery)
            except exceptions.RedisError as error:
                if not (
                    isinstance(error, _TRANSIENT_ERRORS)
                    or str(error).startswith(_TRANSIENT_ERROR_PREFIXES)
                ):
                    raise
                raise_if_cancelled(initial_cancel_count)
                _logger.warning(
                    "Worker %s got a transient Redis error and will retry: %s", worker, error
                )
                await asyncio.sleep(1)

    async def _wait_for_entry(
        self, read_command: Callable[..., Any], *arguments: Any, block_ms: int = 2000
    ) -> Any:
        """Read one stream entry with `read_command`, blocking for up to `block_ms` milliseconds.

        The result is empty if no entry arrives.
        """
        pool = self._redis.connection_pool
        # Poll once half of the pool is in blocking reads. If they filled the pool, the writes that
        # they are waiting for could not get a connection.
        if _blocking_read_counts.setdefault(pool, 0) >= pool.max_connections // 2:
            read_result = await send_command(read_command, *arguments, count=1)
            if not read_result:
                await asyncio.sleep(random.uniform(0, block_ms / 1000))
            return read_result
        # redis-py fails a read that blocks for longer than its socket timeout, 5 s by default.
        socket_timeout = pool.connection_kwargs.get("socket_timeout")
        if socket_timeout:
            block_ms = min(block_ms, math.ceil(socket_timeout * 1000 / 2))
        _blocking_read_counts[pool] += 1
        try:
            return await send_command(read_command, *arguments, count=1, block=block_ms)
        finally:
            _blocking_read_counts[pool] -= 1

    def _build_key(self, kind: str, topic: str, *key: str) -> str:
        if not topic or ":" in topic:
            raise ValueError(f"topic must be non-empty and contain no colon, got {topic!r}.")
        return ":".join([self._prefix, kind, topic, *key])

    async def _publish_entry(self, topic: str, body: Any, key: str, *extra_fields: str) -> str:
        if not isinstance(key, str) or not key:
            raise ValueError(f"key must be a non-empty string, got {key!r}.")
        body_json = dump_json(body)
        fields = "v", FORMAT_VERSION, "key", key, "body", body_json, *extra_fields
        canonical_json = json.dumps([json.loads(body_json), extra_fields], sort_keys=True)
        digest = hashlib.sha256(canonical_json.encode()).hexdigest()
        keys = self._build_key("topic", topic), self._build_key("sent", topic, key)
        entry_id, stored_digest = await send_command(
            self._redis.eval, _PUBLISH_SCRIPT, 2, *keys, digest, self._ttl_ms, *fields
        )
        if stored_digest != digest:
            raise ValueError(
                f"key {key!r} was already used on topic {topic!r} for a different entry."
            )
        return str(entry_id)


class _Consumer:
    """A worker's consumer in a Redis Streams consumer group."""

    def __init__(
        self, bus: Bus, topic: str, group: str, worker: str, lease_ms: int, max_deliveries: int
    ) -> None:
        self.bus, self.redis, self.stream = bus, bus._redis, bus._build_key("topic", topic)
        self.topic, self.group, self.worker = topic, group, worker
        self.lease_ms, self.max_deliveries = lease_ms, max_deliveries

    async def create_group(self) -> None:
        try:
            await send_command(
                self.redis.xgroup_create, self.stream, self.group, id="0", mkstream=True
            )
        except exceptions.ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

    async def claim_entry(self) -> tuple[str, dict[str, str], int] | None:
        """Claim an entry whose lease expired, or else a new one.

        Return its id, fields and delivery count, or None if there is no entry to claim.
        """
        # XAUTOCLAIM would save a round trip, but does not return the delivery count.
        expired_entries = await send_command(
            self.redis.xpending_range, self.stream, self.group, "-", "+", 1, idle=self.lease_ms
        )
        if expired_entries:
            expired = expired_entries[0]
            entry_ids = [expired["message_id"]]
            claimed = await send_command(
                self.redis.xclaim, self.stream, self.group, self.worker, self.lease_ms, entry_ids
            )
            return (*claimed[0], expired["times_delivered"] + 1) if claimed else None
        read_result = await self.bus._wait_for_entry(
            self.redis.xreadgroup,
            self.group,
            self.worker,
            {self.stream: ">"},
            block_ms=min(self.lease_ms, 2000),
        )
        return (*_get_first_entry(read_result), 1) if read_result else None

    async def process_entry(
        self, handle: EntryHandler, id: str, fields: dict[str, str], delivery_count: int
    ) -> None:
        try:
            entry = _parse_entry(id, fields)
        except ValueError as error:
            return await self.finish_entry(id, fields, "error", str(error))
        if delivery_count > self.max_deliveries:
            reason = f"No worker finished it in {self.max_deliveries} deliveries."
            return await self.finish_entry(id, fields, "error", reason)
        renewal_task = asyncio.create_task(self.renew_lease(id))
        try:
            # The handler gets its own task, because a failed TaskGroup can leave its task marked as
            # cancelled.
            result = await asyncio.ensure_future(handle(entry))
            outcome = "result", dump_json(result) if "reply" in fields else ""
        except Exception as error:
            _logger.warning("Delivery %d of %r failed.", delivery_count, entry.key, exc_info=True)
            if delivery_count < self.max_deliveries:
                return
            outcome = "error", f"{type(error).__name__}: {error}"
        finally:
            renewal_task.cancel()
        await self.finish_entry(id, fields, *outcome)

    async def renew_lease(self, id: str) -> None:
        while True:
            await asyncio.sleep(self.lease_ms / 3000)
            with suppress(exceptions.RedisError):  # The next renewal may succeed.
                await send_command(
                    self.redis.eval, _RENEW_SCRIPT, 1, self.stream, self.group, self.worker, id
                )

    async def finish_entry(self, id: str, fields: dict[str, str], kind: str, text: str) -> None:
        """Atomically acknowledge the entry `id`, write its reply, and dead-letter it on an error.

        `kind` is "result" or "error", and `text` is the JSON result or the error message.
        """
        keys = [self.stream, self.bus._build_key("dead", self.topic)]
        if "reply" in fields:
            keys.append(self.bus._build_key("reply", self.topic, fields.get("key", "")))
        arguments = [self.group, id, self.bus._ttl_ms, FORMAT_VERSION, kind, text]
        if kind == "error":
            arguments += ["v", FORMAT_VERSION, "group", self.group, "reason", text]
            arguments += ["entry_id", id, "fields", dump_json(fields)]
        await send_command(self.redis.eval, _FINISH_SCRIPT, len(keys), *keys, *arguments)


def _get_first_entry(response: Any) -> tuple[str, dict[str, str]]:
    """Return the id and fields of the first entry in `response`, an XREAD or XREADGROUP reply.

    The structure that redis-py returns depends on the protocol version.
    """
    entries = next(iter(response.values())) if isinstance(response, dict) else response[0][1]
    id, fields = entries[0][0] if isinstance(entries[0], list) else entries[0]
    return id, fields


def _parse_entry(id: str, fields: dict[str, str]) -> Entry:
    check_format_version(fields, f"Entry {id}")
    try:
        return Entry(id, fields["key"], json.loads(fields["body"]))
    except (KeyError, ValueError) as error:
        raise ValueError(f"Entry {id} must have a key and a JSON body: {error!r}.") from error
