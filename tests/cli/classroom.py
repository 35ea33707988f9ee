"""Helpers that run `retrylab grade` on a class in the working directory."""

import csv
import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from click.testing import CliRunner

from retrylab.cli import app
from retrylab.grading.execution.batch import Batch

CHECKS = """\
from retrylab import Case, exercise

@exercise(lesson="hw1", points=4, signature="def double(n)")
def double(load):
    def of(n):
        async def scenario(world):
            assert load()(n) == 2 * n, f"Twice {n} is {2 * n}."
        return scenario

    yield Case("two", of(2))
    yield Case("three", of(3), points=1.5)
    yield Case("a negative", of(-77), points=1)
"""
CHECKS_WITH_HIDDEN_CASE = CHECKS.replace(
    '    yield Case("a n', '    ### BEGIN HIDDEN TESTS\n    yield Case("a n'
)
CHECKS_WITH_HIDDEN_CASE += "    ### END HIDDEN TESTS\n"
CORRECT = "def double(n):\n    return 2 * n"
INCORRECT = "def double(n):\n    return n"
POSITIVE = "def double(n):\n    print('got', n)\n    return abs(2 * n)"
BLANK = "def double(n):\n    raise NotImplementedError"
DATA = Path(__file__).parent / "data"
FIRST_RUN = "--class class --json marks.json --csv marks.csv"
UPDATE = "--update marks.json --csv marks.csv"
NOT_GRADED = "could not grade"


def write_files(files, directory="class"):
    for name, text in files.items():
        if name.endswith(".ipynb") and not text.startswith("{"):
            text = json.dumps({"cells": [{"cell_type": "code", "source": text}]})
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text, encoding="utf-8")


def run_grade(command, *arguments, codes=(0, 1), checks="twice_checks.py"):
    """Run `retrylab grade` with `command`, assert an exit code in `codes`, and return output."""
    arguments = ["grade", *command.split(), *arguments, "--exercises", checks]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code in codes, result.output
    return result.output


def read_rows(path="marks.csv"):
    with open(path, encoding="utf-8-sig", newline="") as stream:
        header = stream.readline()
        stream.seek(0)
        return list(csv.DictReader(stream, delimiter=";" if ";" in header else ","))


def read_scores(path="marks.csv"):
    return {row["student"]: row["score"] for row in read_rows(path)}


def write_rows(rows, path="marks.csv"):
    """Write `rows` to `path` in the CSV dialect of a spreadsheet with a decimal-comma locale."""
    with open(path, "w", encoding="utf-8", newline="") as stream:
        headings = dict.fromkeys(heading for row in rows for heading in row)
        writer = csv.DictWriter(stream, headings, delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def edit_row(name, key="student", path="marks.csv", **cells):
    rows = read_rows(path)
    assert name in [row[key] for row in rows]
    write_rows([row | cells if row[key] == name else row for row in rows], path)


def raise_interrupt():
    raise KeyboardInterrupt


@contextmanager
def call_during_grading(action, verdict_count=1):
    """Call `action` once, when the next run has recorded `verdict_count` verdicts."""
    record_verdict = Batch._record_verdict
    pending_actions = [action]

    def record_verdict_and_call_action(batch, *arguments):
        record_verdict(batch, *arguments)
        if pending_actions and batch.graded_count == verdict_count:
            pending_actions.pop()()

    with patch.object(Batch, "_record_verdict", record_verdict_and_call_action):
        yield
