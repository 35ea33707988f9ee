"""Compare `retrylab grade`, with its full search, to `nbgrader autograde` with one test.

Set NBGRADER to the `nbgrader` program of a separate environment that also has httpx.
"""

import csv
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from answers import IMPORTS, make_correct_answer
from measuring import Row, measure_command, measure_grading, print_table, write_notebook

ROUNDS, STUDENT_COUNT = 7, 30

# No request fails in this test, so nbgrader spends no real time on the answer's backoff.
EXAMPLE_TEST = """
shop = httpx.MockTransport(lambda request: httpx.Response(201, json={"id": "ch_1"}))
client = httpx.AsyncClient(transport=shop, base_url="http://shop")
assert await charge_once(client, "Ada", 5000) == "ch_1"
"""


def write_submission(path: Path, student: int) -> None:
    cell = {"schema_version": 3, "grade": False, "solution": False, "locked": False}
    answer = {"nbgrader": cell | {"grade_id": "answer", "solution": True}}
    test = {"nbgrader": cell | {"grade_id": "test", "grade": True, "locked": True, "points": 2}}
    write_notebook(path, IMPORTS, (make_correct_answer(student), answer), (EXAMPLE_TEST, test))


def format_comparison(label: str, retrylab_seconds: float, nbgrader_seconds: float) -> Row:
    speedup = nbgrader_seconds / retrylab_seconds
    times = f"{retrylab_seconds:.2f} s against {nbgrader_seconds:.2f} s"
    return Row(label, f"{times}: {speedup:.1f}× faster")


def run_benchmark() -> Iterator[Row]:
    if not (program := os.environ.get("NBGRADER")):
        yield Row("Against nbgrader", "not run: NBGRADER is not set")
        return
    program = Path(program).absolute()
    environment = os.environ | {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as temp_directory:
        course = Path(temp_directory)

        def time_nbgrader(*arguments: str) -> float:
            return measure_command(program, *arguments, cwd=course, env=environment).seconds

        write_submission(course / "source/lab/charge.ipynb", 0)
        time_nbgrader("generate_assignment", "lab")
        for student in range(STUDENT_COUNT):
            write_submission(course / f"submitted/s{student}/lab/charge.ipynb", student)

        notebook = course / "submitted/s0/lab/charge.ipynb"
        only_option = ("--only", "charge_once")
        retrylab_times, nbgrader_times = [], []
        for _ in range(ROUNDS):
            retrylab_times.append(measure_grading(notebook, *only_option).seconds)
            nbgrader_times.append(time_nbgrader("autograde", "lab", "--student=s0", "--force"))
        yield format_comparison(
            "One notebook, against nbgrader", median(retrylab_times), median(nbgrader_times)
        )

        nbgrader_seconds = time_nbgrader("autograde", "lab", "--force")
        time_nbgrader("export")
        with (course / "grades.csv").open(encoding="utf-8") as grades_file:
            if [float(row["score"]) for row in csv.DictReader(grades_file)] != [2] * STUDENT_COUNT:
                sys.exit("Expected nbgrader to score every answer 2. Check that it has httpx.")
        for jobs, cores in (("2", "two cores"), ("1", "one core, like nbgrader")):
            result = measure_grading("--class", course / "submitted", *only_option, "--jobs", jobs)
            yield format_comparison(
                f"Per submission in a class of {STUDENT_COUNT}, {cores}",
                result.seconds / STUDENT_COUNT,
                nbgrader_seconds / STUDENT_COUNT,
            )


if __name__ == "__main__":
    print_table(run_benchmark())
