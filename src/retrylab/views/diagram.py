"""The SVG sequence diagram. It has one row per event, and its time axis is not to scale."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from retrylab.core.results import Run
from retrylab.core.trace import (
    ArrivalEvent,
    CancelEvent,
    CrashEvent,
    CutEvent,
    EffectEvent,
    ErrorEvent,
    Event,
    ExceptionEvent,
    ReplyEvent,
    SkewEvent,
    SlowEvent,
    StallEvent,
    StepEvent,
    StoreEvent,
    TerminateEvent,
)
from retrylab.views import svg
from retrylab.views.palette import (
    BACKGROUND,
    BLUE,
    BORDER,
    FOREGROUND,
    GREEN,
    MUTED,
    OLIVE,
    ORANGE,
    PINK,
    PURPLE,
    RED,
    TEAL,
    TINTS,
)
from retrylab.views.result_summary import summarize_result
from retrylab.views.svg import measure_text, truncate_text
from retrylab.views.trace_rows import (
    ExpiryEvent,
    GapEvent,
    Row,
    build_run_rows,
    format_timestamp,
    get_annotation,
    get_lanes,
    is_gateway_response,
    is_unreceived_response,
)

HEADER_HEIGHT = 42
"""The height of the lane headers, in pixels."""

# The output width of JupyterLab in a 1024 px window with the file browser open.
_MIN_WIDTH = 600
_TIME_COLUMN_WIDTH = 84
_MARGIN = 10
_MIN_LANE_SPACING = 92
_LABEL_WIDTH = 340
_KEY_COLOURS = (BLUE, PURPLE, TEAL, PINK, OLIVE)
_BADGE_PREFIXES: dict[type[Event], str] = {EffectEvent: "◆ ", CrashEvent: "✕ "}
_BADGE_COLOURS: dict[type[Event], str] = {
    EffectEvent: GREEN,
    ErrorEvent: ORANGE,
    ExpiryEvent: ORANGE,
    StallEvent: ORANGE,
    SlowEvent: ORANGE,
    CancelEvent: ORANGE,
    TerminateEvent: ORANGE,
    SkewEvent: ORANGE,
    CrashEvent: RED,
    ExceptionEvent: RED,
    StepEvent: BLUE,
}


def build_alt_text(run: Run) -> str:
    """Return a short description of the diagram of `run`, for screen readers."""
    description = f"Sequence diagram of a run under: {run.plan}."
    status, message = summarize_result(run)
    return description if status == "held" else f"{description} {message}"


def render_diagram_svg(run: Run) -> str:
    """Return the sequence diagram of `run` as an SVG document."""
    return SequenceDiagram(build_run_rows(run)).render_svg(build_alt_text(run))


@dataclass
class RowBounds:
    """The y coordinates of a row's top edge, arrow or centre line, and bottom edge."""

    top: float
    line: float = 0
    bottom: float = 0
    fault_box: tuple[float, float, float, float] | None = None
    """The bounding box of the row's fault marker: left, top, width and height."""


class SequenceDiagram:
    """The layout and SVG shapes of `rows`. Each row-drawing method returns its line's y."""

    def __init__(self, rows: list[Row]) -> None:
        lanes = get_lanes(rows)
        header_widths = [min(170, measure_text(lane, 13, True) + 20) for lane in lanes]
        first_x = _TIME_COLUMN_WIDTH + max(header_widths[:1] + [84 if len(lanes) > 2 else 150]) / 2
        right_margin = _MARGIN + max(header_widths[-1:] + [104 if len(lanes) > 2 else 220]) / 2
        min_spacings = [(left + right) / 2 + 6 for left, right in pairwise(header_widths)]
        self._lane_spacing = max(
            _MIN_LANE_SPACING,
            (_MIN_WIDTH - first_x - right_margin) / max(1, len(min_spacings)),
            *min_spacings,
        )
        first_x = first_x if min_spacings else (_TIME_COLUMN_WIDTH + _MIN_WIDTH) / 2
        self._lane_x = {
            lane: first_x + self._lane_spacing * index for index, lane in enumerate(lanes)
        }
        self.width = max(_MIN_WIDTH, round(max(self._lane_x.values(), default=0) + right_margin))
        self.row_bounds: list[RowBounds] = []
        self._y = HEADER_HEIGHT + 2.0
        self._background: list[str] = []
        self._lifelines: list[str] = []
        self._foreground: list[str] = []
        self._lifeline_starts = dict.fromkeys(lanes, (36.0, "up"))
        self._delayed_request_y: dict[tuple[str, float], float] = {}
        self._last_time_label = ""
        for row in rows:
            self._draw_row(row)
        self._y += 4
        for lane, width in zip(lanes, header_widths, strict=True):
            self._end_lifeline_segment(lane, "", self._y)
            self._draw_lane_header(lane, width)
        self._foreground.append(
            svg.render_group(
                "heading", svg.render_label(_TIME_COLUMN_WIDTH - 6, 27, "time", MUTED, anchor="end")
            )
        )

    @property
    def height(self) -> int:
        return round(self._y + 10)

    def render_svg(self, title: str) -> str:
        shapes = [*self._background, *self._lifelines, *self._foreground]
        return svg.render_document(self.width, self.height, title, shapes)

    def _draw_lane_header(self, lane: str, width: float) -> None:
        name = truncate_text(lane, 150, 13, bold=True)
        width = max(64, width)
        x = self._lane_x[lane]
        box = svg.render_box(x - width / 2, 10, width, 26, FOREGROUND, radius=6)
        self._foreground.append(
            svg.render_group(
                "heading", box + svg.render_label(x, 28, name, BACKGROUND, 13, "middle", True)
            )
        )

    def _end_lifeline_segment(self, lane: str, state: str, y: float) -> None:
        """Draw the lifeline of `lane` down to `y`, and start a new segment in `state`."""
        top, previous_state = self._lifeline_starts[lane]
        x = self._lane_x[lane]
        self._lifeline_starts[lane] = (y, state)
        if previous_state == "stalled":
            self._lifelines.append(
                svg.render_box(x - 6, top, 12, y - top, TINTS[ORANGE], ORANGE, 0)
            )
        else:
            colour, dash = (RED, "2 5") if previous_state == "down" else (BORDER, "")
            self._lifelines.append(svg.render_line(x, top, x, y, colour, 2, dash))

    def _clamp_left(self, left: float, width: float) -> float:
        """Clamp `left` so that a shape of `width` fits between the time column and the margin."""
        return max(_TIME_COLUMN_WIDTH, min(left, self.width - _MARGIN - width))

    def _draw_text(
        self, left: float, y: float, text: str, colour: str, bold: bool = False
    ) -> float:
        left = self._clamp_left(left, measure_text(text, bold=bold))
        self._foreground.append(svg.render_label(left, y, text, colour, bold=bold, halo=True))
        return left

    def _draw_row(self, row: Row) -> None:
        event = row.event
        bounds = RowBounds(self._y)
        self.row_bounds.append(bounds)
        if isinstance(event, StoreEvent):
            y = self._draw_store_command(row, event)
        elif event.to and event.to != event.lane:
            y = self._draw_message(row)
        elif event.lane:
            y = self._draw_badge(row)
        else:
            y = self._draw_full_width_note(row)
        for lane, state in row.states.items():
            if lane in self._lifeline_starts and state != self._lifeline_starts[lane][1]:
                self._end_lifeline_segment(lane, state, y if lane == event.lane else bounds.top)
        if (
            not isinstance(event, GapEvent)
            and format_timestamp(event.time) != self._last_time_label
        ):
            self._last_time_label = format_timestamp(event.time)
            self._foreground.append(
                svg.render_label(
                    _TIME_COLUMN_WIDTH - 6, y + 4, self._last_time_label, MUTED, anchor="end"
                )
            )
        if event.broke:
            self._y += 16
            height = self._y - bounds.top
            self._background.append(
                svg.render_box(4, bounds.top, self.width - 8, height, TINTS[RED], RED)
            )
            text = "▲ the rule broke here"
            width = measure_text(text, bold=True)
            left = self._clamp_left(self._lane_x.get(event.lane, self.width / 2) - width / 2, width)
            self._foreground.append(svg.render_box(left, self._y - 18, width, 16, TINTS[RED]))
            self._foreground.append(svg.render_label(left, self._y - 6, text, RED, bold=True))
        bounds.line, bounds.bottom = y, self._y

    def _draw_message(self, row: Row) -> float:
        event = row.event
        y = self._y + 23
        is_response = isinstance(event, ReplyEvent | CutEvent)
        start, end = self._lane_x[event.lane], self._lane_x[event.to or event.lane]
        caller, server = (end, start) if is_response else (start, end)
        # Network faults are drawn midway between the caller's lane and the adjacent lane.
        network_x = caller + (1 if server > caller else -1) * self._lane_spacing * 0.5
        colour = MUTED if is_unreceived_response(event) else FOREGROUND
        self._draw_arrow(row, start, network_x, end, y, colour)
        if isinstance(event, ArrivalEvent) or is_gateway_response(event):
            start = network_x
        left, right = min(start, end) + 10, max(start, end) - 10
        max_width = max(right - left, _LABEL_WIDTH)

        def align_to_sender(width: float) -> float:
            """Return the x coordinate that aligns a label of `width` with the arrow's start."""
            return self._clamp_left(max(left, right - width) if is_response else left, width)

        key_width = measure_text(row.key.label, bold=True) + 14 if row.key else 0
        key_spacing = 6 if row.key else 0
        text = truncate_text(row.label, max_width - key_width, bold=not is_response)
        width = measure_text(text, bold=not is_response)
        x = self._draw_text(
            align_to_sender(width + key_width + key_spacing),
            y - 8,
            text,
            colour,
            not is_response,
        )
        if row.key:
            x = x + width + key_spacing
            tint = _KEY_COLOURS[row.key.number % len(_KEY_COLOURS)]
            self._foreground.append(svg.render_box(x, y - 21, key_width, 17, tint, radius=8))
            self._foreground.append(
                svg.render_label(x + 7, y - 8, row.key.label, BACKGROUND, bold=True)
            )
        annotation = get_annotation(event)
        caption = truncate_text(": ".join(filter(None, [annotation, row.detail])), max_width)
        if annotation and not is_unreceived_response(event):
            width = measure_text(annotation, bold=True)
            x = self._draw_text(network_x - width / 2, y + 20, annotation, ORANGE, True)
            self.row_bounds[-1].fault_box = (x - 6, y - 8, width + 12, 34)
            self._y = y + 27
        elif caption:
            self._draw_text(align_to_sender(measure_text(caption)), y + 15, caption, MUTED)
            self._y = y + 21
        else:
            self._y = y + 8
        return y

    def _draw_arrow(
        self, row: Row, start: float, network_x: float, end: float, y: float, colour: str
    ) -> None:
        event = row.event
        draw = self._foreground.append
        dash = "5 3" if isinstance(event, ReplyEvent | CutEvent) else ""
        if isinstance(event, ArrivalEvent):
            sent_y = self._delayed_request_y.pop((event.lane, event.sent), None)
            if sent_y and event.fault == "delay":
                self._lifelines.append(
                    svg.render_line(network_x, sent_y, network_x, y, ORANGE, 1.5, "2 3")
                )
            draw(svg.render_dot(network_x, y, ORANGE) + svg.render_arrow(network_x, end, y, ORANGE))
        elif event.fault == "delay":
            self._delayed_request_y[event.lane, event.time] = y
            draw(
                svg.render_line(start, y, network_x, y, FOREGROUND)
                + svg.render_dot(network_x, y, ORANGE)
            )
        elif event.fault:
            draw(
                svg.render_line(start, y, network_x, y, FOREGROUND, dash=dash)
                + svg.render_cross(network_x, y, ORANGE)
            )
        elif is_gateway_response(event):
            draw(
                svg.render_dot(network_x, y, ORANGE)
                + svg.render_arrow(network_x, end, y, ORANGE, dash)
            )
        else:
            draw(svg.render_arrow(start, end, y, colour, dash))

    def _draw_store_command(self, row: Row, event: StoreEvent) -> float:
        """Draw the store command of `event` above its arrow in `row`.

        The reply is drawn beside the command if it fits, and otherwise below it.
        """
        start = self._lane_x[event.lane]
        end = self._lane_x[event.to or ""]
        max_width = min(max(end - start - 20, _LABEL_WIDTH), end - _TIME_COLUMN_WIDTH - 10)
        lines = svg.wrap_text(row.label, max_width)
        left = min(start + 10, end - 10 - max(map(measure_text, lines)))
        y = self._y + 5
        for text in lines:
            y += 15
            self._draw_text(left, y - 6, text, TEAL)
        if event.is_request_lost:
            cross_x = end - 16 if end > start else end + 16
            self._foreground.append(
                svg.render_line(start, y, cross_x, y, TEAL) + svg.render_cross(cross_x, y, ORANGE)
            )
        else:
            self._foreground.append(svg.render_arrow(start, end, y, TEAL))

        reply = f"→ {row.detail}" if event.answer is not None else ""
        if event.fault == "lose-write":  # The client still receives the reply.
            reply = f"{truncate_text(reply, max_width / 2)}, then lose-write"
        elif event.fault:
            reply = event.fault
        reply = truncate_text(reply, max_width)
        has_fault = bool(event.fault)
        colour = ORANGE if has_fault else FOREGROUND
        width = measure_text(reply, bold=has_fault)
        fits_beside = not has_fault and end + 6 + width <= self.width - _MARGIN
        if reply and fits_beside:
            self._draw_text(end + 6, y + 4, reply, colour)
        elif reply:
            x = self._draw_text(end - 10 - width, y + 16, reply, colour, bold=has_fault)
            if has_fault:
                self.row_bounds[-1].fault_box = (x - 6, y + 2, width + 12, 20)
        self._y = y + (8 if fits_beside else 22)
        return y

    def _draw_badge(self, row: Row) -> float:
        event = row.event
        y = self._y + 15
        colour = RED if event.broke else _BADGE_COLOURS.get(type(event), MUTED)
        is_solid = isinstance(event, EffectEvent | CrashEvent)
        text = f"{row.label} · {row.detail}" if row.detail else row.label
        text = _BADGE_PREFIXES.get(type(event), "") + text
        text = truncate_text(text, min(460, self.width - _TIME_COLUMN_WIDTH - 40), bold=is_solid)
        width = measure_text(text, bold=is_solid) + 20
        left = self._clamp_left(self._lane_x[event.lane] - width / 2, width)
        fill, text_colour = (colour, BACKGROUND) if is_solid else (TINTS[colour], colour)
        self._foreground += [
            svg.render_box(
                left, y - 11, width, 22, fill, colour, 11 if isinstance(event, EffectEvent) else 4
            ),
            svg.render_label(left + 10, y + 4, text, text_colour, bold=is_solid),
        ]
        self.row_bounds[-1].fault_box = (left - 2, y - 13, width + 4, 26)
        self._y = y + 15
        return y

    def _draw_full_width_note(self, row: Row) -> float:
        y = self._y + 15
        max_width = self.width - _TIME_COLUMN_WIDTH - _MARGIN
        note = f"⋮  {row.label}  ⋮" if isinstance(row.event, GapEvent) else row.label
        lines = svg.wrap_text(note, max_width - 16)
        self._foreground.append(
            svg.render_box(_TIME_COLUMN_WIDTH, y - 11, max_width, 7 + 15 * len(lines), TINTS[MUTED])
        )
        for index, text in enumerate(lines):
            middle = _TIME_COLUMN_WIDTH + max_width / 2
            self._foreground.append(
                svg.render_label(middle, y + 4 + 15 * index, text, anchor="middle")
            )
        self._y = y + 15 * len(lines)
        return y
