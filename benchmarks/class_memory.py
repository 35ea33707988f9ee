"""Measure the grader's peak memory at two class sizes."""

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
from answers import IMPORTS, NEW_KEY_PER_ATTEMPT, make_correct_answer
from measuring import Row, measure_grading, print_table, write_notebook

SMALL_CLASS, LARGE_CLASS = 30, 300


def measure_peak_megabytes(student_count: int) -> float:
    """Return the peak total RSS of the grader and its workers. Shared pages count per process."""
    with tempfile.TemporaryDirectory() as temp_directory, ThreadPoolExecutor(1) as thread:
        class_directory = Path(temp_directory, "class")
        for student in range(student_count):
            # Wrong answers use the most memory, because each adds a diagram to the report.
            wrong = NEW_KEY_PER_ATTEMPT.replace("40, 0.5", f"40, {0.5 + student / 100}")
            source = wrong if student % 5 else make_correct_answer(student)
            write_notebook(class_directory / f"s{student}" / "04.ipynb", IMPORTS, source)
        options = ("--only", "charge_once", "--jobs", "2", "--min-score", "0")
        report = ("--html", Path(temp_directory, "report.html"))
        grading = thread.submit(measure_grading, "--class", class_directory, *options, *report)
        peak = 0
        while wait([grading], timeout=0.05).not_done:
            with contextlib.suppress(psutil.Error):
                # The first child is the wrapper process of `measure_command`.
                descendants = psutil.Process().children(recursive=True)[1:]
                peak = max(peak, sum(process.memory_info().rss for process in descendants))
        grading.result()
    return peak / 2**20


def run_benchmark() -> Iterator[Row]:
    small_mb = measure_peak_megabytes(SMALL_CLASS)
    large_mb = measure_peak_megabytes(LARGE_CLASS)
    yield Row(
        f"Peak memory of all processes, {SMALL_CLASS} → {LARGE_CLASS} submissions",
        f"{small_mb:.0f} → {large_mb:.0f} MB: {large_mb / small_mb:.2f}×",
    )


if __name__ == "__main__":
    print_table(run_benchmark())
