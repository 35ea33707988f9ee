"""Collect a run's garbage at the end of that run.

By default, Python would collect it during later runs. That is slower, and lets a `__del__` method
affect an unrelated run.
"""

from __future__ import annotations

import gc
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches import redirect_log_handlers
from retrylab.sim.patches.thread_state import current

_YOUNG_GENERATION_THRESHOLD = 10_000
"""Allocations that trigger an automatic collection. Only a long run reaches this number."""


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Raise the garbage collector's threshold during the block, so that it runs less often."""
    young, *older = gc.get_threshold()
    if young:  # A threshold of 0 means that automatic collection is disabled.
        gc.set_threshold(max(young, _YOUNG_GENERATION_THRESHOLD), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def collect_garbage(closed_loop: VirtualLoop) -> None:
    """Collect garbage, discarding the output and errors of finalizers.

    Finalizers run with `closed_loop` as the current loop, so the guards block real I/O.
    """
    if not gc.isenabled():
        return
    generation = _select_generation()
    discarded_output, hook = io.StringIO(), sys.unraisablehook
    with (
        redirect_log_handlers(discarded_output),
        redirect_stdout(discarded_output),
        redirect_stderr(discarded_output),
        warnings.catch_warnings(record=True),
    ):
        try:
            sys.unraisablehook, current.loop = lambda error: None, closed_loop
            gc.collect(generation)
        finally:
            sys.unraisablehook, current.loop = hook, None


def _select_generation() -> int:
    """Return the oldest generation that is due for collection."""
    _, middle_count, old_count = gc.get_count()
    if old_count > 100:
        return 2
    if middle_count > 10:
        return 1
    return 0
