"""Convert a trace to the lanes and rows that the SVG and text diagrams share."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from retrylab.core.faults.injector import mask_random_tokens
from retrylab.core.results import Run
from retrylab.core.trace import (
    ArrivalEvent,
    CrashEvent,
    EffectEvent,
    Event,
    ExceptionEvent,
    RedisEvent,
    ReplyEvent,
    RequestEvent,
    RestartEvent,
    SqlEvent,
    StallEvent,
    StoreEvent,
    WakeEvent,
    format_count,
    format_duration,
)
from retrylab.views.expiries import Expiry, iter_expiries

MAX_ROWS = 90
_MAX_CYCLE_LENGTH = 14
_MIN_REPEATS_TO_COLLAPSE = 5
_STATE_AFTER_EVENT = {
    StallEvent: "stalled",
    CrashEvent: "down",
    WakeEvent: "up",
    RestartEvent: "up",
}
_TOKEN = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?=[a-f]*\d)[0-9a-f]{16,}")
_STREAM_READS = ("XRANGE", "XREVRANGE", "XREAD", "XREADGROUP", "XAUTOCLAIM")
_STREAM_ENTRY_ID = re.compile(r"""(?:(?<=\[)|(?<=\]\], ))\[b?'(\d+-\d+)', \[b?['"]""")
_SAVED_MESSAGE = re.compile(
    r'(?P<command>XADD \S+ \S+) (?:.* )?message \{"role":"(?P<role>\w+)",'
    r'"content":"(?P<content>(?:\\.|[^"\\])*)(?:","calls":\[\{"id":"[^"]*","name":"(?P<tool>\w+))?'
)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class GapEvent(Event):
    """A placeholder for omitted rows."""

    KIND = "gap"


class ExpiryEvent(Event):
    """The expiry of a Redis key."""

    KIND = "expiry"


class KeyLabel(NamedTuple):
    """The display form of an idempotency key."""

    number: int
    """The zero-based order in which the key first appears in the run."""
    label: str


@dataclass
class Row:
    """One diagram row: an event and its display text."""

    event: Event
    label: str
    detail: str = ""
    key: KeyLabel | None = None
    """The idempotency key of the request, if it has one."""
    position: int = 0
    """The event's index in the full trace. For a gap, the index of the last omitted event."""
    states: Mapping[str, str] = field(default_factory=dict)
    """The current state ("stalled", "down" or "up") of each lane that has stalled or crashed."""


class FilteredTrace(list[Event]):
    """A subset of a trace that references the full trace, to keep effect and key numbering."""

    def __init__(self, events: Iterable[Event], source: list[Event]) -> None:
        super().__init__(events)
        self.full_trace = get_full_trace(source)


def get_full_trace(trace: list[Event]) -> list[Event]:
    return trace.full_trace if isinstance(trace, FilteredTrace) else trace


def replace_unprintable(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)


def abbreviate_text(text: str) -> str:
    """Truncate `text` to 400 characters, and shorten UUIDs and long hexadecimal tokens."""
    return replace_unprintable(_TOKEN.sub(lambda match: match[0][:4] + "…", text[:400]))


def _format_fields(data: dict[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in data.items())


def _format_body(text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not isinstance(value, dict):
        return "" if value is None else text
    return _format_json_rpc(value) if "jsonrpc" in value else _format_fields(value)


def _format_json_rpc(message: dict[str, Any]) -> str:
    """Format the JSON-RPC `message`, such as an MCP call, without its envelope."""
    try:
        if "error" in message:
            text = message["error"]["message"]
        elif message.get("method") == "tools/call":
            params = message["params"]
            text = f"{params['name']}({_format_fields(params.get('arguments') or {})})"
        elif "content" in message.get("result", ()):
            text = "error: " if message["result"].get("isError") else ""
            text += " ".join(part["text"] for part in message["result"]["content"])
        else:
            text = message.get("method") or _format_fields(message["result"])
    except (AttributeError, KeyError, TypeError):
        return _format_fields(message)
    return str(text) if message.get("id") is None else f"id {message['id']} {text}"


def _format_redis_command(text: str) -> str:
    """Format the Redis command `text`. An XADD of a chat message shows its role and content."""
    match = _SAVED_MESSAGE.match(text)
    if not match:
        return text
    content = f"call {match['tool']}" if match["tool"] else match["content"].replace('\\"', '"')
    return f"{match['command']} ({match['role']}: {content})"


def _format_redis_reply(command: str, reply: str) -> str:
    """Format the Redis `reply` to `command`. A stream read is reduced to its entry IDs."""
    if command.partition(" ")[0] not in _STREAM_READS or not reply.startswith(("[", "nil")):
        return reply
    ids = _STREAM_ENTRY_ID.findall(reply)
    if not reply.endswith(("]]", "[]", "nil")):  # The trace truncated the reply.
        return f"entries from {ids[0]} on" if ids else reply
    if len(ids) > 1:
        return f"entries {', '.join(ids)}"
    return f"entry {ids[0]}" if ids else "no entries"


def _strip_instance_number(lane: str) -> str:
    return re.sub(r"-\d+$", "", lane)


def format_timestamp(seconds: float) -> str:
    return f"{seconds:.3f} s" if seconds < 1000 else format_duration(seconds)


def get_lanes(rows: list[Row]) -> list[str]:
    """Return the lanes of `rows` in display order: callers, services, then stores.

    The instances of a service are adjacent.
    """
    events = [row.event for row in rows]
    lanes = list(dict.fromkeys(lane for e in events for lane in (e.lane, e.to) if lane))
    groups = list(dict.fromkeys(map(_strip_instance_number, lanes)))
    services = {
        _strip_instance_number(e.to) for e in events if isinstance(e, RequestEvent) and e.to
    }
    stores = {e.to for e in events if isinstance(e, StoreEvent)}

    def get_sort_key(lane: str) -> tuple[bool, bool, int, int, str]:
        group = _strip_instance_number(lane)
        return lane in stores, group in services, groups.index(group), len(lane), lane

    return sorted(lanes, key=get_sort_key)


def build_rows(trace: list[Event], max_rows: int = MAX_ROWS) -> list[Row]:
    """Return the rows of `trace`, with gaps for repetitions and for rows beyond `max_rows`."""
    visible_ids = set(map(id, trace))
    rows = [row for row in build_all_rows(get_full_trace(trace)) if id(row.event) in visible_ids]
    return _limit_rows(_collapse_repeats(rows), max_rows)


def build_run_rows(run: Run, max_rows: int = MAX_ROWS) -> list[Row]:
    """Return `build_rows` of the trace of `run`, with rows for the Redis keys that expire in it."""
    rows = build_rows(run.trace, max_rows)
    lane = next((row.event.to for row in rows if isinstance(row.event, RedisEvent)), None)
    if lane is None:
        return rows
    expiries_by_index: dict[int, list[Expiry]] = {}
    for expiry in sorted(iter_expiries(run), key=lambda expiry: expiry.time):
        index = bisect_right(rows, expiry.time, key=lambda row: row.event.time)
        if 0 < index < len(rows) and not isinstance(rows[index].event, GapEvent):
            expiries_by_index.setdefault(index, []).append(expiry)
    for index, expiries in reversed(expiries_by_index.items()):
        text = f"{abbreviate_text(expiries[-1].write.key)} expires"
        if len(expiries) > 1:
            text += f", after {format_count(len(expiries) - 1, 'other key')}"
        # A key still exists at exactly its expiry time.
        event = ExpiryEvent(expiries[-1].time + 1e-6, ExpiryEvent.KIND, lane, text)
        previous = rows[index - 1]
        rows.insert(index, Row(event, text, position=previous.position, states=previous.states))
    return rows


def build_all_rows(trace: list[Event]) -> list[Row]:
    """Return one row for every event of `trace`."""
    states: dict[str, str] = {}
    keys: dict[str, KeyLabel] = {}
    effect_counts: Counter[str] = Counter()
    rows = []
    for position, event in enumerate(trace):
        if type(event) in _STATE_AFTER_EVENT:
            states = states | {event.lane: _STATE_AFTER_EVENT[type(event)]}
        row = Row(event, abbreviate_text(event.text), position=position, states=states)
        if isinstance(event, EffectEvent):
            effect_counts[event.text] += 1
            row.label += f" #{effect_counts[event.text]}"
            row.detail = abbreviate_text(_format_fields(event.data))
        elif isinstance(event, RedisEvent):
            row.label = abbreviate_text(_format_redis_command(event.text))
            row.detail = abbreviate_text(_format_redis_reply(event.text, event.answer or ""))
        elif isinstance(event, SqlEvent):
            row.detail = abbreviate_text(event.answer or "")
        elif isinstance(event, ExceptionEvent):
            row.detail = abbreviate_text(event.message.partition(": ")[2])
        elif isinstance(event, RequestEvent) and event.subject is not None:
            row.detail = abbreviate_text(event.subject)
        elif isinstance(event, RequestEvent | ArrivalEvent | ReplyEvent):
            if not isinstance(event, ArrivalEvent) and not is_gateway_response(event):
                row.detail = abbreviate_text(_format_body(event.body or ""))
            if isinstance(event, ReplyEvent) and row.detail == row.label.partition(" ")[2]:
                row.detail = ""  # The body only repeats the HTTP reason phrase.
            key = _get_idempotency_key(event)
            if key is not None:
                label = _format_key_label(key.strip('"'), len(keys))
                row.key = keys.setdefault(key, KeyLabel(len(keys), label))
        rows.append(row)
    return rows


def is_gateway_response(event: Event) -> bool:
    return isinstance(event, ReplyEvent) and event.gateway


def is_unreceived_response(event: Event) -> bool:
    """Return whether `event` is a response that arrived after its caller stopped waiting."""
    if not isinstance(event, ReplyEvent) or event.fault or event.heard:
        return False
    # If the run ended while the response was in flight, its caller was still waiting.
    return event.request is None or event.request.ended is not None


def _get_idempotency_key(event: Event) -> str | None:
    return event.key if isinstance(event, RequestEvent | ArrivalEvent) else None


def _format_key_label(key: str, index: int) -> str:
    """Return the label of `key`, or the letter at `index` if `key` is long or generated."""
    if len(key) <= 14 and mask_random_tokens(key) == key:
        return f"key {replace_unprintable(key)}"
    return f"key {chr(ord('A') + index) if index < 26 else index + 1}"


def _create_gap_row(omitted: list[Row], text: str) -> Row:
    last = omitted[-1]
    event = GapEvent(last.event.time, GapEvent.KIND, "", text)
    return Row(event, text, position=last.position, states=last.states)


def _collapse_repeats(rows: list[Row]) -> list[Row]:
    """Collapse each repeated sequence in `rows` to its first two iterations, a gap and its last."""
    signatures = [
        (r.event.kind, _strip_instance_number(r.event.lane), r.event.fault, r.event.broke)
        + (
            mask_random_tokens(r.event.text),
            mask_random_tokens(r.detail),
            mask_random_tokens(_get_idempotency_key(r.event) or ""),
        )
        for r in rows
    ]
    output_rows: list[Row] = []
    start = 0
    while start < len(rows):
        for size in range(1, _MAX_CYCLE_LENGTH + 1):
            end = start + size
            cycle = signatures[start:end]
            while signatures[end : end + size] == cycle:
                end += size
            repeat_count = (end - start) // size
            if repeat_count >= _MIN_REPEATS_TO_COLLAPSE:
                middle = rows[start + 2 * size : end - size]
                output_rows += [
                    *rows[start : start + 2 * size],
                    _create_gap_row(middle, f"the same {repeat_count - 3:,} times more"),
                ]
                output_rows += rows[end - size : end]
                start = end
                break
        else:
            output_rows.append(rows[start])
            start += 1
    return output_rows


def _limit_rows(rows: list[Row], max_rows: int) -> list[Row]:
    """Truncate `rows` if their count exceeds `max_rows`.

    The leading and trailing rows, the first four faults and any violation are retained.
    """
    if len(rows) <= max_rows:
        return rows
    anchors = [i for i, row in enumerate(rows) if row.event.fault][:4]
    anchors += [i for i, row in enumerate(rows) if row.event.broke]
    visible_indexes = {*range(max_rows // 3), *range(len(rows) - max_rows // 6, len(rows))}
    for anchor in anchors:
        visible_indexes.update(range(max(0, anchor - 4), min(len(rows), anchor + 5)))
    output_rows: list[Row] = []
    previous = -1
    for index in sorted(visible_indexes):
        omitted = rows[previous + 1 : index]
        if omitted:
            output_rows.append(
                _create_gap_row(omitted, f"{format_count(len(omitted), 'row')} left out")
            )
        output_rows.append(rows[index])
        previous = index
    return output_rows


def get_annotation(event: Event) -> str:
    """Return how the message of `event` was delayed, duplicated or lost, or "" if it was not."""
    if isinstance(event, ArrivalEvent):
        delay = format_duration(round(event.time - event.sent, 1))
        return "duplicate: a second copy" if event.fault == "duplicate" else f"arrives {delay} late"
    if is_gateway_response(event):
        return "from the gateway"
    if is_unreceived_response(event):
        return "nobody is waiting for it"
    return event.fault or ""
