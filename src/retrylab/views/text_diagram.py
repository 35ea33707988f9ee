"""The sequence diagram as plain text, for terminals and test reports."""

from __future__ import annotations

from retrylab.core.results import Run
from retrylab.core.trace import (
    CancelEvent,
    CrashEvent,
    CutEvent,
    EffectEvent,
    ErrorEvent,
    Event,
    ExceptionEvent,
    ReplyEvent,
    RequestEvent,
    SkewEvent,
    SlowEvent,
    StallEvent,
    StoreEvent,
    TerminateEvent,
)
from retrylab.views.trace_rows import (
    GapEvent,
    Row,
    build_run_rows,
    format_timestamp,
    get_annotation,
    get_lanes,
    is_gateway_response,
    replace_unprintable,
)

_EVENT_SYMBOLS: dict[type[Event], str] = {
    EffectEvent: "*",
    CrashEvent: "X",
    StallEvent: "z",
    SlowEvent: "~",
    CancelEvent: "!",
    TerminateEvent: "T",
    SkewEvent: "+",
    ErrorEvent: "!",
    ExceptionEvent: "!",
}
_MAX_DETAIL_LENGTH = 60


def format_diagram(run: Run) -> str:
    """Return the sequence diagram of `run` as text, or "" if its trace is empty."""
    rows = build_run_rows(run)
    if not rows:
        return ""
    lanes = get_lanes(rows)
    lane_width = max([8, *(len(lane) + 2 for lane in lanes)])
    columns = {lane: lane_width * index + lane_width // 2 for index, lane in enumerate(lanes)}
    lines = [
        " " * 11 + "".join(replace_unprintable(lane).center(lane_width) for lane in lanes).rstrip()
    ]
    previous_time = None
    for row in rows:
        time = format_timestamp(row.event.time)
        drawing = _draw_lanes(row, columns, lane_width * len(lanes))
        lines.append(
            f"{time if time != previous_time else '':>10} {drawing}{_format_row_text(row)}"
        )
        previous_time = time
    return "\n".join(lines)


def _draw_lanes(row: Row, columns: dict[str, int], width: int) -> str:
    """Return the lifelines of `row`, with its event's arrow or symbol, in `width` characters."""
    event = row.event
    cells = [" "] * width
    for column in columns.values():
        cells[column] = ":" if isinstance(event, GapEvent) else "|"
    if event.to and event.to != event.lane:
        start, end = columns[event.lane], columns[event.to]
        direction = 1 if end > start else -1
        path = range(start + direction, end, direction)
        tip = ">" if direction > 0 else "<"
        if event.fault == "delay" and isinstance(event, RequestEvent):
            path, tip = path[: len(path) // 2 + 1], "~"
        elif event.fault and isinstance(event, RequestEvent | ReplyEvent | CutEvent):
            path, tip = path[: len(path) // 2 + 1], "x"
        elif isinstance(event, StoreEvent) and event.is_request_lost:
            tip = "x"
        elif is_gateway_response(event):
            path = path[len(path) // 2 :]
        for column in path:
            cells[column] = "-"
        cells[path[-1]] = tip
    elif event.lane:
        cells[columns[event.lane]] = _EVENT_SYMBOLS.get(type(event), "o")
    return "".join(cells)


def _format_row_text(row: Row) -> str:
    event = row.event
    detail = row.detail
    if len(detail) > _MAX_DETAIL_LENGTH:
        detail = detail[: _MAX_DETAIL_LENGTH - 3] + "..."
    if isinstance(event, EffectEvent):
        parts = [f"effect {row.label}"]
    else:
        parts = [row.label[: 2 * _MAX_DETAIL_LENGTH]]
    if row.key:
        parts.append(f"({row.key.label})")
    if detail:
        parts.append(f"-> {detail}" if isinstance(event, StoreEvent) else detail)
    annotation = get_annotation(event)
    if event.to and annotation:
        parts.append(f"[{annotation}]")
    if event.broke:
        parts.append("<== the rule broke here")
    return "  ".join(parts)
