"""A timeline chart of the jobs that each worker processed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from retrylab.views.charts import Chart
from retrylab.views.palette import MUTED

__all__ = ["deliveries"]

_BAR_STYLES = {"done": ("#b5d0f0", ""), "killed": ("#f09a9a", "xx"), "redone": ("#ffc978", "//")}


Span = Mapping[str, Any]


def deliveries(title: str, spans: Iterable[Span], killed_at: float, jobs: int = 0) -> Chart:
    """Return a chart with one bar per item of `spans`, grouped by worker.

    A span has the keys "by" (worker), "job", "from" and "to" (seconds). A span without "to" ends at
    `killed_at`. If `jobs`, the initial job count, is given, a second panel shows the queue depth.
    """
    spans = list(spans)
    chart = Chart(
        title, x="seconds", y=["", "jobs waiting"] if jobs else "", height=4.2 if jobs else 3
    )
    started_jobs: set[str] = set()
    labelled_kinds: set[str] = set()
    for span in spans:
        if "to" not in span:
            kind = "killed"
        elif span["job"] in started_jobs:
            kind = "redone"
        else:
            kind = "done"
        colour, hatch = _BAR_STYLES[kind]
        bar = chart.ax.barh(
            span["by"],
            span.get("to", killed_at) - span["from"],
            left=span["from"],
            label=None if kind in labelled_kinds else kind,
            color=colour,
            hatch=hatch,
            edgecolor="white",
        )
        chart.ax.bar_label(bar, [span["job"]], label_type="center")
        started_jobs.add(span["job"])
        labelled_kinds.add(kind)
    if jobs:
        _draw_waiting_jobs(chart, spans, killed_at, jobs)
    chart.ax.set_xlim(left=0)
    chart.ax.grid(False)
    chart.ax.invert_yaxis()
    return chart


def _draw_waiting_jobs(chart: Chart, spans: Sequence[Span], killed_at: float, jobs: int) -> None:
    """Draw on `chart` the queue depth, and each job pending from `killed_at` until redelivery."""
    end = max((span.get("to", killed_at) for span in spans), default=killed_at)
    if sum("to" in span for span in spans) < jobs:
        end += 3
    pending_ends = []
    for index, span in enumerate(spans):
        if "to" not in span:
            redelivery_times = (
                later["from"] for later in spans[index + 1 :] if later["job"] == span["job"]
            )
            until = next(redelivery_times, end)
            pending_ends.append(until)
            bar = chart.ax.barh(
                span["by"],
                until - killed_at,
                left=killed_at,
                label="pending" if len(pending_ends) == 1 else None,
                fill=False,
                edgecolor=MUTED,
                linestyle=":",
            )
            chart.ax.bar_label(bar, [span["job"]], label_type="center", color=MUTED)
    first_delivery_times = {span["job"]: span["from"] for span in reversed(spans)}.values()
    times = sorted({0, killed_at, end, *first_delivery_times, *pending_ends})
    unread_counts = [
        jobs - sum(delivery_time <= now for delivery_time in first_delivery_times) for now in times
    ]
    pending_counts = [sum(killed_at <= now < until for until in pending_ends) for now in times]
    _draw_queue_depth(chart.axes[1], times, unread_counts, pending_counts)
    chart.ax.set_xlim(right=end)


def _draw_queue_depth(
    axes: Axes, times: list[float], unread_counts: list[int], pending_counts: list[int]
) -> None:
    _, pending_layer = axes.stackplot(
        times,
        unread_counts,
        pending_counts,
        labels=["unread", "pending"],
        colors=["#d5d9df", "none"],
        step="post",
    )
    pending_layer.set(hatch="....", edgecolor=MUTED, linewidth=0)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    if grid := axes.get_gridspec():
        grid.set_height_ratios([2, 1])
