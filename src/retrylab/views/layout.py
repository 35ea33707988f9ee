"""Tables, and helpers that combine several views in one output."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from html import escape
from math import inf
from typing import Any

from retrylab.core.results import Exploration, Run
from retrylab.core.trace import format_count
from retrylab.search.progress import track_progress
from retrylab.views.cards import format_unreached_note, render_run, render_text
from retrylab.views.result_summary import STATUS_STYLES, summarize_result
from retrylab.views.text_diagram import format_diagram
from retrylab.views.trace_rows import FilteredTrace


@dataclass(frozen=True, repr=False)
class View:
    """Displayable content, with an HTML form for notebooks and a text form for terminals."""

    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.text


def convert_to_view(content: object) -> View:
    """Convert `content`, a string or an object with `_repr_html_`, to a `View`.

    The items of a tuple or list are stacked vertically.
    """
    if isinstance(content, tuple | list):
        parts = [convert_to_view(part) for part in content if part is not None]
        return View("".join(p.html for p in parts), "\n".join(p.text for p in parts))
    if hasattr(content, "_repr_html_"):
        return View(content._repr_html_(), repr(content))
    return View(
        f'<div style="margin:6px 0;line-height:1.5">{render_text(str(content))}</div>', str(content)
    )


def side_by_side(panels: Mapping[str, Any]) -> View:
    """Lay out `panels`, keyed by title, in a row that wraps in a narrow window."""
    parts = {title: convert_to_view(content) for title, content in panels.items()}
    html = "".join(
        f'<div style="flex:{"3 1 560px" if "<img" in part.html else "1 1 230px"};min-width:0">'
        f'<div style="font-weight:600;margin:6px 0">{render_text(title)}</div>{part.html}</div>'
        for title, part in parts.items()
    )
    text = "\n\n".join(f"{title}\n{part.text}" for title, part in parts.items())
    return View(f'<div style="display:flex;flex-wrap:wrap;gap:0 20px">{html}</div>', text)


def picture(run: Run) -> View:
    """Return the diagram of `run` without a verdict, for a scenario that has no assertions."""
    text = format_diagram(run)
    if run.unreached:
        text += f"\n{format_unreached_note(run)}"
    return View(render_run(run), text)


def trimmed(run: Run, *, hide: Collection[str] = (), start: float = 0, end: float = inf) -> Run:
    """Return a copy of `run` with a filtered trace, for a shorter diagram.

    Events are dropped if their lane or kind is in `hide`, or if their time is outside `start` to
    `end` seconds. An event that violated the invariant is always retained.
    """
    trace = [
        event
        for event in run.trace
        if event.broke
        or (start <= event.time <= end and {event.kind, event.lane, event.to}.isdisjoint(hide))
    ]
    return replace(run, trace=FilteredTrace(trace, source=run.trace))


def _format_short_verdict(result: Run | Exploration) -> str:
    status, message = summarize_result(result)
    if isinstance(result, Run):
        return {"held": "held", "unreached": "never reached"}.get(status, message)
    if status == "held":
        return f"held in {format_count(result.schedules, 'schedule')}"
    return result.counterexample.message if result.counterexample else message


def _format_cell(value: Any) -> str:
    if isinstance(value, Run | Exploration):
        return f"{STATUS_STYLES[summarize_result(value).status][0]} {_format_short_verdict(value)}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{round(value, 3):,}".removesuffix(".0")
    return "" if value is None else str(value)


def _render_cell(text: str) -> str:
    colour = {f"{symbol} ": colour for symbol, colour in STATUS_STYLES.values()}.get(text[:2])
    if not colour:
        return render_text(text)
    style = f"background:{colour};color:#fff;border-radius:4px;padding:0 5px"
    return f'<span style="{style}">{text[0]}</span>&nbsp;{render_text(text[2:])}'


def table(rows: Iterable[Mapping[str, Any]], title: str = "") -> View:
    """Return a table with one row per dict in `rows`. A run or search renders as its verdict."""
    records = list(track_progress(rows, "Row"))
    columns = list(dict.fromkeys(name for record in records for name in record))
    cells = [[_format_cell(record.get(name)) for name in columns] for record in records]
    numeric = [all(type(r.get(name)) in (int, float) for r in records) for name in columns]
    styles = [
        f'style="text-align:{"right" if is_numeric else "left"};padding:4px 12px;'
        'vertical-align:top;border-bottom:1px solid #8886"'
        for is_numeric in numeric
    ]

    def render_row(tag: str, texts: list[str]) -> str:
        row_cells = "".join(
            f"<{tag} {style}>{_render_cell(text)}</{tag}>"
            for style, text in zip(styles, texts, strict=True)
        )
        return f"<tr>{row_cells}</tr>"

    heading = f'<div style="font-weight:600;margin:6px 0">{escape(title)}</div>' if title else ""
    html = (
        f'{heading}<table style="border-collapse:collapse;margin:4px 0 8px;font-size:13px;'
        f'line-height:1.45;table-layout:auto"><thead>{render_row("th", columns)}</thead>'
        f"<tbody>{''.join(render_row('td', texts) for texts in cells)}</tbody></table>"
    )
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    lines = ["  ".join(map(str.ljust, texts, widths)).rstrip() for texts in (columns, *cells)]
    return View(html, "\n".join([title, *lines] if title else lines))
