"""Run a grading batch with a progress bar and periodic checkpoints."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from importlib import import_module

from retrylab.grading.execution.batch import Batch

__all__ = ["run_batch"]

_CHECKPOINT_SECONDS = 5
_REDRAW_SECONDS = 0.1


def run_batch(batch: Batch, save_checkpoint: Callable[[], None]) -> None:
    """Run `batch` until it finishes or receives SIGINT or SIGTERM, with periodic checkpoints.

    `save_checkpoint` is called to write each checkpoint.
    """
    next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS

    def handle_tick() -> None:
        nonlocal next_checkpoint
        import_module("retrylab.grading.reports.terminal")  # While the workers are busy.
        show_progress(batch.graded_count)
        start = time.monotonic()
        if start > next_checkpoint:
            save_checkpoint()
            end = time.monotonic()
            # However large the record is, saving takes at most a tenth of the time.
            next_checkpoint = end + max(_CHECKPOINT_SECONDS, 10 * (end - start))

    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            contextlib.suppress(KeyboardInterrupt),
            _open_progress_bar(batch.exercise_count) as show_progress,
        ):
            batch.grade_submissions(handle_tick)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextlib.contextmanager
def _open_progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda finished_count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    bar = Progress(
        *("Grading", BarColumn(), MofNCompleteColumn(), "exercises", TimeElapsedColumn()),
        console=Console(stderr=True),
        auto_refresh=False,  # It starts a thread, which is unsafe in a process that forks.
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)
    last_redraw = time.monotonic()

    def show_progress(finished_count: int) -> None:
        nonlocal last_redraw
        if time.monotonic() > last_redraw + _REDRAW_SECONDS:
            bar.update(task, completed=finished_count, refresh=True)
            last_redraw = time.monotonic()

    with bar:
        yield show_progress
