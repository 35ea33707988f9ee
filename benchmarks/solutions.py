"""Measure the time and memory of grading the core course, and the most expensive exercises."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from answers import BLOCKING_LOCK, IMPORTS
from measuring import ROOT, CommandResult, Row, measure_grading, print_table, write_notebook

from retrylab.course import LESSONS


def format_usage(label: str, result: CommandResult) -> Row:
    return Row(label, f"{result.seconds:.1f} s, {result.megabytes:.0f} MB")


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temp_directory:
        report = Path(temp_directory, "report.json")
        core = measure_grading(
            ROOT / "solutions", "--lesson", "01-09", "--jobs", "2", "--json", report
        )
        graded = json.loads(report.read_text(encoding="utf-8"))["submissions"][0]["exercises"]
        schedules = sum(exercise["schedules"] for exercise in graded)
        label = f"The core course's {len(graded)} solutions ({schedules:,} schedules), two cores"
        yield Row(label, f"{core.seconds:.1f} s")

        results = {
            name: measure_grading(ROOT / "solutions" / f"{lesson.notebook}.ipynb", "--only", name)
            for lesson in LESSONS
            for name in lesson.exercises
            if not name.startswith("q_")
        }
        slowest = max(results, key=lambda name: results[name].seconds)
        largest = max(results, key=lambda name: results[name].megabytes)
        for adjective, name in (("slowest", slowest), ("largest", largest)):
            label = f"The {adjective} of {len(results)} solutions: `{name}`"
            yield format_usage(label, results[name])
        core_exercises = {name for lesson in LESSONS if lesson.core for name in lesson.exercises}
        name = max(core_exercises & results.keys(), key=lambda name: results[name].seconds)
        yield format_usage(f"The slowest core solution: `{name}`", results[name])

        for name, source in BLOCKING_LOCK.items():
            notebook = Path(temp_directory, f"{name}.ipynb")
            write_notebook(notebook, IMPORTS, source)
            result = measure_grading(notebook, "--only", name)
            yield format_usage(f"`{name}` built on a blocking Redis lock", result)


if __name__ == "__main__":
    print_table(run_benchmark())
