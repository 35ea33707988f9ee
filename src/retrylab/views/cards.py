"""Render a run or a search result as HTML or text: verdict, diagram and replay command."""

from __future__ import annotations

import re
from html import escape

from retrylab.core.results import Exploration, Run
from retrylab.core.trace import ExceptionEvent, filter_events
from retrylab.views.diagram import SequenceDiagram, build_alt_text
from retrylab.views.failures import (
    describe_other_plans,
    format_counterexamples,
    group_by_message,
    iter_source_lines,
)
from retrylab.views.result_summary import (
    STATUS_STYLES,
    DisplayStatus,
    describe_unreached_faults,
    summarize_result,
)
from retrylab.views.svg import render_image
from retrylab.views.text_diagram import format_diagram
from retrylab.views.trace_rows import build_run_rows

_PRE_STYLE = "white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0;font-size:12px"
_MAX_TRACEBACKS = 3


def render_text(text: str) -> str:
    """Escape `text` as HTML, and wrap each backtick-delimited span in `<code>`."""
    html = re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(text)).replace("\n", "<br>")
    # Prevent JupyterLab from typesetting "$5 or $10" as LaTeX.
    return html.replace("$", "<span>$</span>")


def render_card(status: DisplayStatus, headline: str, body_html: str = "") -> str:
    """Render a verdict card with `headline` and `body_html`, styled for `status`.

    Only the border and icon are coloured, so that the card is legible in light and dark themes.
    """
    symbol, colour = STATUS_STYLES[status]
    return (
        f'<div style="border-left:4px solid {colour};padding:2px 0 2px 12px;margin:6px 0;'
        'line-height:1.5;max-width:920px"><div style="font-weight:600;margin-bottom:4px">'
        f'<span style="background:{colour};color:#fff;border-radius:4px;padding:1px 6px;'
        f'margin-right:8px">{symbol}</span>{render_text(headline)}</div>{body_html}</div>'
    )


def render_details(summary: str, text: str, *, is_open: bool = False) -> str:
    """Render `text` as preformatted text in a collapsible `<details>` element."""
    return (
        f"<details{' open' if is_open else ''}><summary>{escape(summary)}</summary>"
        f'<pre style="{_PRE_STYLE}">{escape(text)}</pre></details>'
    )


def _collect_tracebacks(run: Run) -> dict[str, str]:
    """Map the first `_MAX_TRACEBACKS` distinct tracebacks of `run` to their lanes."""
    lane_by_traceback = {e.traceback: e.lane for e in filter_events(run.trace, ExceptionEvent)}
    traceback_bodies = tuple(traceback.partition("\n")[2] for traceback in lane_by_traceback)
    if run.traceback and not run.traceback.endswith(traceback_bodies):
        lane_by_traceback[run.traceback] = "the scenario"
    return dict(list(lane_by_traceback.items())[:_MAX_TRACEBACKS])


def format_unreached_note(run: Run) -> str:
    """Return a sentence that lists the unreached faults of `run`, or "" if there are none."""
    return f"Of the plan, {describe_unreached_faults(run)}." if run.unreached else ""


def render_run(run: Run, *, show_unreached: bool = True) -> str:
    """Render the plan, diagram and tracebacks of `run` as HTML, without the verdict."""
    parts = []
    if run.trace or run.plan:
        parts.append(f'<div style="margin:4px 0">Plan: <code>{escape(str(run.plan))}</code></div>')
    if run.unreached and show_unreached:
        parts.append(f"<div>{render_text(format_unreached_note(run))}</div>")
    return "".join(parts) + _render_diagram(run)


def _render_diagram(run: Run) -> str:
    if not run.trace:
        return render_tracebacks(run)
    diagram = SequenceDiagram(build_run_rows(run))
    alt_text = build_alt_text(run)
    image = render_image(diagram.render_svg(alt_text), diagram.width, alt_text)
    return image + render_tracebacks(run)


def render_tracebacks(run: Run) -> str:
    return "".join(
        render_details(f"Traceback in {lane}", text)
        for text, lane in _collect_tracebacks(run).items()
    )


def render_counterexamples(runs: list[Run]) -> str:
    open_attribute = " open" if len(runs) == 1 else ""
    code_style = f"{_PRE_STYLE};margin:0;padding:0;background:none"
    parts = []
    for message, group in group_by_message(runs).items():
        parts.append(f'<div style="font-weight:600;margin:10px 0 2px">{render_text(message)}</div>')
        for index, run in group:
            lines = "".join(
                f'<span style="opacity:.75">{escape(role)}</span>'
                f'<span style="opacity:.75">{escape(location)}</span>'
                f'<code style="{code_style}">{escape(code)}</code>'
                for role, location, code in iter_source_lines(run)
            )
            parts.append(
                f'<div style="margin:6px 0 10px">[{index}] <code>{escape(str(run.pinned))}</code>'
                '<div style="margin-left:24px;font-size:12px"><div style="display:grid;gap:0 12px;'
                f'grid-template-columns:auto auto 1fr;align-items:baseline;margin:2px 0">{lines}'
                f"</div>{render_text(describe_other_plans(run))}<details{open_attribute}>"
                f"<summary>Diagram</summary>{_render_diagram(run)}</details></div></div>"
            )
    return "".join(parts)


def render_result(result: Run | Exploration) -> str:
    """Return the HTML representation of `result`, a run or a search result."""
    status, message = summarize_result(result)
    if isinstance(result, Exploration) and result.display_as_list:
        return render_card(status, message, render_counterexamples(result.counterexamples))
    run = result if isinstance(result, Run) else result.counterexample
    if run is None:
        return render_card(status, message)
    return render_card(status, message, render_run(run, show_unreached=not run.ok))


def format_result(result: Run | Exploration) -> str:
    """Return the plain-text representation of `result`, a run or a search result."""
    if isinstance(result, Exploration) and result.display_as_list:
        hint = "Print `.counterexamples[0]` for a diagram, and the line that replays it."
        return f"{result.message}\n{format_counterexamples(result.counterexamples)}\n\n{hint}"
    run = result if isinstance(result, Run) else result.counterexample
    parts = [summarize_result(result).message]
    if run is not None:
        parts += [format_diagram(run), "" if run.ok else format_unreached_note(run)]
        parts += [f"In {lane}: {text}" for text, lane in _collect_tracebacks(run).items()]
        if not run.ok:
            function = "retrylab.live.run" if run.live else "retrylab.run"
            parts.append(f'Replay: {function}({run.scenario}, plan="{run.plan}")')
    return "\n".join(part for part in parts if part)
