"""A one-line progress display, shown once an operation has run for `INITIAL_DELAY_SECONDS`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from retrylab.core.trace import format_count

T = TypeVar("T")

INITIAL_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.25


class ProgressLine:
    """Writes progress to stderr in a terminal, and to a display object in a notebook.

    A notebook would style stderr as an error.
    """

    def __init__(self, enabled: bool | None) -> None:
        self._ipython: Any = sys.modules.get("IPython")
        self._in_notebook = hasattr(self._ipython and self._ipython.get_ipython(), "kernel")
        if enabled is None:
            interactive = self._in_notebook or (sys.stderr and sys.stderr.isatty())
            enabled = bool(interactive) and os.environ.get("RETRYLAB_PROGRESS") != "0"
        self._next_draw_at = time.monotonic() + INITIAL_DELAY_SECONDS if enabled else float("inf")
        self._display: Any = None
        self._width = 0

    def show_schedule_count(self, schedule_count: int, total: int, fault_count: int) -> None:
        """Display `schedule_count` out of the `total` with up to `fault_count` faults."""
        faults = format_count(fault_count, "fault")
        self.redraw_line(f"Schedule {schedule_count:,} of the {total:,} with up to {faults}")

    def redraw_line(self, line: str) -> None:
        """Display `line`, at most once every `_REDRAW_SECONDS`."""
        if time.monotonic() < self._next_draw_at:
            return
        self._next_draw_at = time.monotonic() + _REDRAW_SECONDS
        if self._display:
            self._display.update({"text/plain": line}, raw=True)
        elif self._in_notebook:
            display = self._ipython.display.display
            self._display = display({"text/plain": line}, raw=True, display_id=True)
        else:
            self._width = len(line)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def clear_line(self) -> None:
        if self._display:
            self._display.update({"text/plain": ""}, raw=True)
        elif self._width:
            print(f"\r{' ' * self._width}\r", end="", file=sys.stderr, flush=True)


def track_progress(items: Iterable[T], label: str) -> Iterator[T]:
    """Yield `items`, and display a line such as "Row 3 of 8", where `label` is "Row".

    The total is omitted if `items` has no length.
    """
    total = f" of {len(items):,}" if isinstance(items, Sized) else ""
    progress_line = ProgressLine(None)
    try:
        for number, item in enumerate(items, 1):
            progress_line.redraw_line(f"{label} {number:,}{total}")
            yield item
    finally:
        progress_line.clear_line()
