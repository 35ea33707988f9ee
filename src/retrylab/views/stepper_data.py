"""Serialize a run for static/stepper.js: the coordinates of each row and the state at that row.

JSON reports store this data, so its keys must not change.
"""

from __future__ import annotations

import json
import linecache
import re
import sys
import textwrap
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from typing import Any

from retrylab.core.execution.diagnosis import find_handler_exception
from retrylab.core.execution.sql_tables import DatabaseState
from retrylab.core.faults.plan import Step
from retrylab.core.results import Run
from retrylab.core.stores.sql_statement import parse_statement
from retrylab.core.trace import (
    ArrivalEvent,
    EffectEvent,
    Event,
    NoteEvent,
    ReplyEvent,
    RequestEvent,
    SourceLocation,
    SqlEvent,
    StoreEvent,
    filter_events,
)
from retrylab.views.diagram import HEADER_HEIGHT, RowBounds, SequenceDiagram, build_alt_text
from retrylab.views.svg import FONT_SIZE, MIN_FONT_SIZE
from retrylab.views.table_data import serialize_database
from retrylab.views.trace_rows import (
    GapEvent,
    Row,
    abbreviate_text,
    build_all_rows,
    build_run_rows,
    format_timestamp,
    get_annotation,
    get_full_trace,
    replace_unprintable,
)

Json = dict[str, Any]

_MAX_ROWS = 300
_MAX_ADDED_ROWS = 20
_MAX_LISTED_ITEMS = 30
"""The maximum number of Redis keys, and of effects, listed for one row."""
_LINES_BEFORE = 4
_LINES_AFTER = 2
_MAX_LINE_LENGTH = 200


def serialize_stepper_data(run: Run) -> str:
    """Return the JSON for stepping through the SVG that `render_diagram_svg(run)` returns."""
    rows = build_run_rows(run)
    return json.dumps(_build_stepper_data(run, rows, SequenceDiagram(rows)), separators=(",", ":"))


def build_interactive_data(
    run: Run, injectable_steps: Collection[Step], get_extra_fields: Callable[[Row, RowBounds], Json]
) -> Json:
    """Return the stepper data and SVG of `run` for the viewer.

    Rows are added for `injectable_steps` that have no event. The result of `get_extra_fields` is
    merged into each row.
    """
    rows = _add_eventless_steps(run, build_run_rows(run, _MAX_ROWS), injectable_steps)
    if run.cause == "exception" and run.where and rows and rows[-1].event.where != run.where:
        # An exception of the scenario itself has no event.
        last_row, text = rows[-1], f"raises {run.error}"
        event = NoteEvent(last_row.event.time, NoteEvent.KIND, "", text, where=run.where)
        rows.append(Row(event, text, position=last_row.position, states=last_row.states))
    diagram = SequenceDiagram(rows)
    stepper_data = _build_stepper_data(run, rows, diagram)
    for row_data, row, bounds in zip(stepper_data["rows"], rows, diagram.row_bounds, strict=True):
        row_data.update(get_extra_fields(row, bounds))
    return stepper_data | {"svg": diagram.render_svg(build_alt_text(run))}


def _add_eventless_steps(
    run: Run, rows: list[Row], injectable_steps: Collection[Step]
) -> list[Row]:
    """Insert into `rows` a clickable row for each of `injectable_steps` that has no event.

    A function return is an example of such a step.
    """
    trace = get_full_trace(run.trace)
    traced_steps = {step for event in trace for step in event.steps}
    eventless = [
        (site.step, site.lane or site.step.who, *moment)
        for site, moment in zip(run.sites, run.site_positions, strict=False)
        if site.step in injectable_steps and site.step not in traced_steps
    ]
    rows = list(rows)
    for step, lane, position, time in eventless[:_MAX_ADDED_ROWS]:
        index = sum(row.position < position for row in rows)
        if index < len(rows) and isinstance(rows[index].event, GapEvent):
            continue
        text = f"{step.what}s" if step.what in ("return", "start") else step.what
        event = NoteEvent(time, "note", lane, text, steps=(step,))
        states = rows[index - 1].states if index else {}
        rows.insert(index, Row(event, text, position=position - 1, states=states))
    return rows


def _build_stepper_data(run: Run, rows: list[Row], diagram: SequenceDiagram) -> Json:
    """Return the size of `diagram`, and the source excerpt, Redis keys and effects of `rows`.

    Consecutive rows share most of these values, so rows store indexes into deduplicated tables.
    """
    trace = get_full_trace(run.trace)
    effects = [row for row in build_all_rows(trace) if isinstance(row.event, EffectEvent)]
    synthetic_events = [
        (row.position, row.event)
        for row in rows
        if row.position < 0 or trace[row.position] is not row.event
    ]
    ordered_events = sorted([*enumerate(trace), *synthetic_events], key=lambda pair: pair[0])
    locations = dict(_iter_source_locations([event for _, event in ordered_events]))
    row_locations = [locations.get(id(row.event), ("", None)) for row in rows]
    code_table = _InternTable()
    code_indexes = {
        where: code_table.intern_entry(_read_source_excerpt(where))
        for where in dict.fromkeys(where for _, where in row_locations)
        if where
    }
    key_table = _InternTable()
    effect_table = _InternTable()
    database_table = _InternTable()
    redis_entries: dict[str, Json] = {}
    writes = run.writes or []
    write_count = 0
    effect_count = 0
    row_data = []
    database_indexes = _iter_database_indexes(run, rows, database_table)
    for row, bounds, (title, where) in zip(rows, diagram.row_bounds, row_locations, strict=True):
        event = row.event
        while write_count < len(writes) and writes[write_count].position <= row.position:
            write = writes[write_count]
            redis_entries.pop(write.key, None)  # Keep the keys ordered by last write.
            if write.value is not None:
                redis_entries[write.key] = {
                    "key": abbreviate_text(write.key),
                    "type": write.type,
                    "value": abbreviate_text(write.value),
                    "written": write.time,
                    "expires": write.expires,
                    "position": write.position,
                }
            write_count += 1
        while effect_count < len(effects) and effects[effect_count].position <= row.position:
            effect_count += 1
        row_data.append(
            {
                "top": bounds.top,
                "line": bounds.line,
                "bottom": bounds.bottom,
                "time": event.time,
                "clock": format_timestamp(event.time),
                "position": row.position,
                "says": _serialize_row_text(row),
                "broke": event.broke,
                "code": code_indexes[where] if where else None,
                "codeTitle": title,
                "keys": [
                    key_table.intern_entry(entry)
                    for entry in list(redis_entries.values())[-_MAX_LISTED_ITEMS:]
                ],
                "databases": next(database_indexes),
                "moreKeys": max(0, len(redis_entries) - _MAX_LISTED_ITEMS),
                "effects": [
                    effect_table.intern_entry(_serialize_effect(effect))
                    for effect in effects[max(0, effect_count - _MAX_LISTED_ITEMS) : effect_count]
                ],
                "moreEffects": max(0, effect_count - _MAX_LISTED_ITEMS),
            }
        )
    return {
        "width": diagram.width,
        "height": diagram.height,
        "head": HEADER_HEIGHT,
        "code": code_table.entries,
        "keys": key_table.entries,
        "effects": effect_table.entries,
        "databases": database_table.entries,
        "redis": run.writes is not None,
        "opening": _find_initial_row(run, rows),
        "narrowest": diagram.width * MIN_FONT_SIZE / FONT_SIZE,
        "rows": row_data,
    }


def _iter_database_indexes(run: Run, rows: list[Row], table: _InternTable) -> Iterator[list[int]]:
    """Yield, for each of `rows`, the index in `table` of the state of each database of `run`."""
    remaining_states = deque(run.database_states)
    states: dict[str, DatabaseState] = {}
    index_cache: dict[tuple[int, int], int] = {}
    for row in rows:
        previous_states = dict(states)
        while remaining_states and remaining_states[0].position <= row.position:
            state = remaining_states.popleft()
            states[state.lane] = state
            previous_states.setdefault(state.lane, state)
        indexes = []
        for lane, state in states.items():
            cache_key = id(state), id(previous_states[lane])
            if cache_key not in index_cache:
                entry = serialize_database(state, previous_states[lane])
                index_cache[cache_key] = table.intern_entry(entry)
            indexes.append(index_cache[cache_key])
        yield indexes


def _iter_source_locations(trace: list[Event]) -> Iterator[tuple[int, tuple[str, SourceLocation]]]:
    """Yield `(id(event), (title, location))` for each event's nearest user code line in `trace`."""
    request_locations = {
        step: event.where for event in filter_events(trace, RequestEvent) for step in event.steps
    }
    last_locations: dict[str, SourceLocation] = {}
    caller_locations: dict[str, SourceLocation] = {}
    for event in trace:
        request_location = next(filter(None, map(request_locations.get, event.steps)), None)
        caller_location = event.where or request_location
        if isinstance(event, RequestEvent | ArrivalEvent) and event.to and caller_location:
            caller_locations[event.to] = caller_location
        if event.where:
            last_locations[event.lane] = event.where
            yield id(event), ("Your code", event.where)
        elif request_location and isinstance(event, ReplyEvent):
            yield id(event), ("The call that it answers", request_location)
        elif request_location:
            yield id(event), ("The call that sent it", request_location)
        elif event.lane in last_locations:
            yield id(event), ("Your last step before this", last_locations[event.lane])
        elif event.lane in caller_locations:
            yield id(event), ("Your last call to this service", caller_locations[event.lane])


def _find_initial_row(run: Run, rows: list[Row]) -> int:
    """Return the index in `rows` of the failure of `run`, or of its last fault if `run` passed."""
    if run.ok:
        return max((n for n, row in enumerate(rows) if row.event.fault), default=0)
    handler_error = find_handler_exception(run.trace) if run.cause == "exception" else None
    for index, row in enumerate(rows):
        if row.event.broke or row.event is handler_error:
            return index
    located = [n for n, row in enumerate(rows) if row.event.where and not _ends_transaction(row)]
    return located[-1] if located else len(rows) - 1


def _ends_transaction(row: Row) -> bool:
    return isinstance(row.event, SqlEvent) and parse_statement(row.event.text).ends_transaction


class _InternTable:
    """A list of unique JSON objects."""

    def __init__(self) -> None:
        self.entries: list[Json] = []
        self._indexes: dict[str, int] = {}

    def intern_entry(self, entry: Json) -> int:
        """Return the index of `entry`, appending it if it is new."""
        index = self._indexes.setdefault(repr(entry), len(self.entries))
        if index == len(self.entries):
            self.entries.append(entry)
        return index


def _serialize_effect(row: Row) -> Json:
    event = row.event
    return {
        "name": row.label,
        "detail": row.detail,
        "by": replace_unprintable(f"{event.lane} at {format_timestamp(event.time)}"),
        "broke": event.broke,
        "position": row.position,
    }


def _serialize_row_text(row: Row) -> Json:
    """Return the full text of `row`, which the diagram may have truncated."""
    event = row.event
    participants = f"{event.lane} → {event.to}" if event.to else event.lane
    label = f"{row.label} ({row.key.label})" if row.key else row.label
    detail = f"→ {row.detail}" if isinstance(event, StoreEvent) and row.detail else row.detail
    annotation = get_annotation(event) if event.to else ""
    return {
        "who": replace_unprintable(participants),
        "what": label,
        "detail": detail,
        "remark": annotation,
    }


def _read_source_excerpt(where: SourceLocation) -> Json:
    """Return the source line at `where` with its context, stopping at blank lines."""

    def read_line(number: int) -> str:
        return linecache.getline(where.file, number).rstrip().expandtabs(4)[:_MAX_LINE_LENGTH]

    first = last = where.line
    while first > where.line - _LINES_BEFORE and read_line(first - 1):
        first -= 1
    while last < where.line + _LINES_AFTER and read_line(last + 1):
        last += 1
    lines = textwrap.dedent("\n".join(map(read_line, range(first, last + 1)))).split("\n")
    return {
        "file": replace_unprintable(_get_display_name(where.file)),
        "line": where.line,
        "first": first,
        "lines": list(map(replace_unprintable, lines)) if any(lines) else [],
    }


def _get_display_name(file: str) -> str:
    """Return the base name of `file`, or "cell [N]" for an IPython cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (cell := shell.compile.format_code_name(file)):
        return re.sub(r"^In", "cell ", cell[1])
    return file.strip("<>") if file.startswith("<") else PurePath(file).name
