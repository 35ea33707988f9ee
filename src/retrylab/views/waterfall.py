"""A waterfall chart of OpenTelemetry spans, with one row per span below its parent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from retrylab.core.trace import format_count, format_duration
from retrylab.views import svg
from retrylab.views.layout import View, convert_to_view
from retrylab.views.palette import (
    BACKGROUND,
    BLUE,
    BORDER,
    FOREGROUND,
    GREEN,
    MUTED,
    PURPLE,
    RED,
    TINTS,
)
from retrylab.views.trace_rows import replace_unprintable

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

__all__ = ["waterfall"]

# The layout, in pixels.
_WIDTH = 680
_BARS_LEFT = 220
_BARS_RIGHT = 400
_DURATION_RIGHT = 458
_NOTES_LEFT = 470
_TOP = 54
_ROW_HEIGHT = 20

_MAX_SPANS = 150
_NOTE_ATTRIBUTES = ("gen_ai.tool.call.result", "retrylab.decision", "http.response.status_code")


@dataclass(frozen=True)
class _SpanRow:
    name: str
    depth: int
    start: float
    end: float
    colour: str
    note: str


def waterfall(spans: Iterable[ReadableSpan], title: str = "") -> View:
    """Return a waterfall of the finished `spans`. A span with a missing parent is labelled."""
    rows = list(_iter_span_rows([span for span in spans if span.end_time is not None]))
    if not rows:
        return convert_to_view("No span has ended, so there is nothing to draw.")
    total_seconds = max(row.end for row in rows)
    title = title or f"{format_count(len(rows), 'span')} in {format_duration(total_seconds)}"
    if len(rows) > _MAX_SPANS:
        title = f"{title} (the first {_MAX_SPANS} spans)"
        rows = rows[:_MAX_SPANS]
    lines = (
        f"{row.start:7.3f} s  {'  ' * row.depth + row.name:32}"
        f"{format_duration(row.end - row.start):>9}  {row.note}".rstrip()
        for row in rows
    )
    text = "\n".join(map(replace_unprintable, [title, *lines]))
    document = _render_waterfall(rows, total_seconds or 1, title)
    return View(svg.render_image(document, _WIDTH, f"Span waterfall. {title}"), text)


def _iter_span_rows(spans: list[ReadableSpan]) -> Iterator[_SpanRow]:
    """Yield a row for each of `spans`, depth-first, with times in seconds from the first span."""
    spans = sorted(spans, key=lambda span: span.start_time or 0)
    ids = {span.context.span_id for span in spans if span.context}
    children: dict[int | None, list[ReadableSpan]] = defaultdict(list)
    for span in spans:
        parent = span.parent.span_id if span.parent else None
        children[parent if parent in ids else None].append(span)
    stack = [(span, 0) for span in reversed(children[None])]
    while stack:
        span, depth = stack.pop()
        origin_ns = spans[0].start_time or 0
        start = ((span.start_time or 0) - origin_ns) / 1e9
        end = ((span.end_time or 0) - origin_ns) / 1e9
        attributes = span.attributes or {}
        note = next((str(attributes[name]) for name in _NOTE_ATTRIBUTES if name in attributes), "")
        colour = {"CLIENT": MUTED, "SERVER": GREEN}.get(span.kind.name, BLUE)
        if attributes.get("gen_ai.operation.name") == "chat":
            colour = PURPLE
        if not span.status.is_ok:
            reason = span.status.description or attributes.get("error.type", "error")
            colour, note = RED, f"✗ {reason}".rstrip(": ")
        if span.parent and not depth:
            note = f"(parent missing) {note}".rstrip()
        name = f"{span.name} (server)" if span.kind.name == "SERVER" else span.name
        yield _SpanRow(name, depth, start, end, colour, note)
        child_spans = children.pop(span.context.span_id, []) if span.context else []
        stack += [(child, depth + 1) for child in reversed(child_spans)]


def _render_waterfall(rows: list[_SpanRow], total_seconds: float, title: str) -> str:
    def get_x_coordinate(seconds: float) -> float:
        return _BARS_LEFT + (_BARS_RIGHT - _BARS_LEFT) * seconds / total_seconds

    bottom = _TOP + _ROW_HEIGHT * len(rows)
    shapes = [
        svg.render_label(
            14, 24, svg.truncate_text(title, _WIDTH - 28, 13, True), size=13, bold=True
        )
    ]
    for index in range(len(rows)):
        shade = BACKGROUND if index % 2 else TINTS[MUTED]
        shapes.append(
            svg.render_box(8, _TOP + _ROW_HEIGHT * index, _WIDTH - 16, _ROW_HEIGHT, shade, radius=0)
        )
    steps = (digit * 10.0**power for power in range(-3, 12) for digit in (1, 2, 5))
    step = next(step for step in steps if total_seconds / step < 4)
    for tick in (step * n for n in range(int(total_seconds / step) + 1)):
        shapes.append(
            svg.render_line(
                get_x_coordinate(tick), _TOP - 4, get_x_coordinate(tick), bottom, BORDER, 1
            )
        )
        shapes.append(
            svg.render_label(
                get_x_coordinate(tick), _TOP - 9, f"{tick:g} s", MUTED, anchor="middle"
            )
        )
    shapes.append(svg.render_label(_DURATION_RIGHT, _TOP - 9, "took", MUTED, anchor="end"))
    for index, row in enumerate(rows):
        top = _TOP + _ROW_HEIGHT * index
        left = 14 + 10 * min(row.depth, 8)
        text_colour = RED if row.colour == RED else FOREGROUND
        width = max(3, get_x_coordinate(row.end) - get_x_coordinate(row.start))
        shapes += [
            svg.render_label(
                left, top + 14, svg.truncate_text(row.name, _BARS_LEFT - left - 8), text_colour
            ),
            svg.render_box(
                get_x_coordinate(row.start), top + 4, width, _ROW_HEIGHT - 8, row.colour, radius=2
            ),
            svg.render_label(
                _DURATION_RIGHT, top + 14, format_duration(row.end - row.start), MUTED, anchor="end"
            ),
            svg.render_label(
                _NOTES_LEFT,
                top + 14,
                svg.truncate_text(row.note, _WIDTH - _NOTES_LEFT - 14),
                text_colour,
            ),
        ]
    return svg.render_document(_WIDTH, bottom + 12, title, shapes)
