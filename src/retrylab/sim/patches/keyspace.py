"""Record how each command changes fakeredis's keys, for the step-through viewer.

Querying with commands would cost several per key and would change the server's state. This module
reads fakeredis's private tables instead, and only the keys that a command accessed.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from fakeredis import FakeServer
from fakeredis.model import ExpiringMembersSet, Hash, XStream, ZSet

from retrylab.core.execution.schedule import Schedule
from retrylab.core.trace import RedisEvent, RedisWrite

_MAX_ITEMS, _MAX_CHARS = 6, 200


class _TrackedTable(dict[bytes, Any]):
    """A database's key table that reports every access.

    Reads are reported too, because fakeredis mutates values in place.
    """

    def __init__(
        self, database_index: int, on_access: Callable[[_TrackedTable, bytes], None]
    ) -> None:
        self.database_index, self._on_access = database_index, on_access

    def __getitem__(self, key: bytes) -> Any:
        item = super().__getitem__(key)
        self._on_access(self, key)
        return item

    def __setitem__(self, key: bytes, item: Any) -> None:
        self._on_access(self, key)
        super().__setitem__(key, item)

    def __delitem__(self, key: bytes) -> None:
        self._on_access(self, key)
        super().__delitem__(key)

    def clear(self) -> None:
        for key in list(self):
            del self[key]


class KeyspaceRecorder:
    """Records a `RedisWrite` for every change to a key of `server`.

    Accessed keys are read just before a later command accesses any key, and in `get_writes`.
    """

    def __init__(self, server: FakeServer, schedule: Schedule) -> None:
        self._schedule = schedule
        self._writes: list[RedisWrite] = []
        self._last_values: dict[str, tuple[str, str, float | None]] = {}
        self._accessed_keys: dict[tuple[int, bytes], _TrackedTable] = {}
        self._position, self._wall_time = (0, -1.0), 0.0
        on_access = self._record_access

        class Databases(defaultdict[int, Any]):
            def __missing__(self, database_index: int) -> Any:
                database = super().__missing__(database_index)
                database._dict = _TrackedTable(database_index, on_access)
                return database

        assert isinstance(server.dbs, defaultdict) and not server.dbs
        server.dbs = Databases(server.dbs.default_factory)

    def get_writes(self) -> list[RedisWrite]:
        self._record_changes()
        return list(self._writes)

    def _record_access(self, table: _TrackedTable, key: bytes) -> None:
        trace, now = self._schedule.trace, self._schedule.now
        # The scenario's commands have no trace event, so their writes appear at the next event.
        has_event = bool(trace) and isinstance(trace[-1], RedisEvent) and trace[-1].time == now
        event_index = len(trace) - 1 if has_event else len(trace)
        position = (event_index, now)
        if position != self._position:
            self._record_changes()
            self._position, self._wall_time = position, time.time()
        self._accessed_keys[table.database_index, key] = table

    def _record_changes(self) -> None:
        for (database_index, key), table in self._accessed_keys.items():
            name = _decode_truncated(key)
            if database_index:
                name += f" (db {database_index})"
            item = table.get(key)
            if item is None:
                self._record_deletion(name)
            else:
                self._record_value(name, item)
        self._accessed_keys.clear()

    def _record_deletion(self, name: str) -> None:
        if name not in self._last_values:
            return
        kind, _, expires_at = self._last_values[name]
        # An expiry needs no record, because the key's last write includes its expiry time.
        if expires_at is None or expires_at >= self._wall_time:
            del self._last_values[name]
            self._writes.append(RedisWrite(*self._position, name, kind, None, None))

    def _record_value(self, name: str, item: Any) -> None:
        kind, value = _describe_value(item.value)
        if self._last_values.get(name) == (kind, value, item.expireat):
            return
        self._last_values[name] = (kind, value, item.expireat)
        _, run_time = self._position
        expires = item.expireat and round(run_time + item.expireat - self._wall_time, 4)
        self._writes.append(RedisWrite(*self._position, name, kind, value, expires))


def _decode_truncated(value: bytes) -> str:
    return _truncate_text(value[: 4 * _MAX_CHARS + 1].decode(errors="replace"))


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_CHARS else text[:_MAX_CHARS] + "…"


def _format_items(items: Iterable[str], size: int) -> str:
    suffix = f", and {size - _MAX_ITEMS:,} more" if size > _MAX_ITEMS else ""
    return _truncate_text(", ".join(islice(items, _MAX_ITEMS))) + suffix


def _describe_value(value: Any) -> tuple[str, str]:
    """Return the Redis type of `value` and a truncated preview of its contents."""
    if isinstance(value, bytes):
        return "string", _decode_truncated(value)
    if isinstance(value, Hash):
        fields = (f"{_decode_truncated(name)}={_decode_truncated(value[name])}" for name in value)
        return "hash", _format_items(fields, len(value))
    if isinstance(value, ExpiringMembersSet):
        return "set", _format_items(map(_decode_truncated, value._values), len(value))
    if isinstance(value, ZSet):
        scores = (f"{_decode_truncated(member)}={value[member]:.15g}" for member in value)
        return "zset", _format_items(scores, len(value))
    if isinstance(value, XStream):
        return "stream", _describe_stream(value)
    if isinstance(value, list) and all(isinstance(item, bytes) for item in value[:1]):
        return "list", _format_items(map(_decode_truncated, value), len(value))
    if isinstance(value, dict | list | str | int | float):
        return "JSON", _truncate_text(json.dumps(value, ensure_ascii=False))
    return type(value).__name__, "…"


def _describe_stream(stream: XStream) -> str:
    noun = "entry" if len(stream) == 1 else "entries"
    parts = [f"{len(stream):,} {noun}"]
    for name, group in stream._groups.items():
        parts.append(f"{_decode_truncated(name)} has {len(group.pel):,} pending")
    if stream._ids:
        last_fields = stream._values_dict[stream._ids[-1]][: 2 * _MAX_ITEMS]
        preview = " ".join(map(_decode_truncated, last_fields))
        parts.append(f"last: {_truncate_text(preview)}")
    return "; ".join(parts)
