"""Tests of the class report and the feedback pages, from grading through the stored record."""

import re
from pathlib import Path

import pytest

from retrylab.grading.exercises.hidden_checks import HIDDEN_FAILURE_MESSAGE, redact_check_text
from retrylab.grading.results import Verdict

from .classroom import (
    CHECKS,
    CHECKS_WITH_HIDDEN_CASE,
    INCORRECT,
    POSITIVE,
    run_grade,
    write_files,
)

pytestmark = pytest.mark.usefixtures("course_directory")

FAILS_TWO_CASES = "def double(n):\n    return 4"
CHECKS_WITH_CLAUSES = (
    CHECKS.replace("points=4,", 'points=4, clauses=("Positive.", "Negative."),')
    .replace('    yield Case("two"', '    yield "Positive."\n    yield Case("two"')
    .replace('    yield Case("a n', '    yield "Negative."\n    yield Case("a n')
)


def write_reports(files, checks=CHECKS, options=""):
    """Grade `files` on `checks`, then write the reports from the record with `options`."""
    write_files(files)
    Path("twice_checks.py").write_text(checks)
    run_grade("--class class --json marks.json")
    run_grade(f"--update marks.json --html report.html --feedback pages {options}")


def test_chart_counts_every_failed_case_under_its_clause():
    files = {"ada.py": FAILS_TWO_CASES, "bob.py": POSITIVE, "eve.py": POSITIVE, "kim.py": INCORRECT}
    write_reports(files, CHECKS_WITH_CLAUSES)
    html = Path("report.html").read_text("utf-8")
    assert re.findall(r"(?s)<summary><span>(.*?)</span>.*?(\d) of 4", html) == [
        ("<code>double</code> Negative.", "3"),
        ("<code>double</code> Positive.", "2"),
        ("three", "1"),
        ("two", "1"),
    ]


@pytest.mark.parametrize(
    ("checks", "files"),
    [
        (CHECKS_WITH_HIDDEN_CASE, {}),
        (CHECKS, {"ada/twice_checks.py": CHECKS.rpartition("    yield")[0]}),
    ],
    ids=["markers", "shorter student copy"],
)
def test_feedback_omits_hidden_case_that_fails_after_a_public_one(checks, files):
    write_reports({"ada/a.py": FAILS_TWO_CASES, "bob/a.py": INCORRECT} | files, checks)
    page = Path("pages/ada.html").read_text("utf-8")
    assert "Twice 3 is 6." in page
    assert "a negative" not in page and "-77" not in page
    assert "Twice -77" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "expected_grade"), [("", "62.5%"), ("--max-points 10", "6.25 / 10 (62.5%)")]
)
def test_feedback_shows_scaled_grade(options, expected_grade):
    checks = CHECKS.replace("of(2))", "of(2), points=1)")
    write_reports({"ada.py": POSITIVE, "bob.py": INCORRECT}, checks, options)
    assert f"Grade: <b>{expected_grade}</b>" in Path("pages/ada.html").read_text("utf-8")


def test_load_error_stays_visible_when_checks_are_hidden_after_grading():
    write_reports({"ada.py": "@undefined_decorator\n" + INCORRECT, "bob.py": INCORRECT})
    Path("twice_checks.py").write_text(CHECKS_WITH_HIDDEN_CASE)
    run_grade("--update marks.json --feedback pages")
    assert "double could not be loaded" in Path("pages/ada.html").read_text("utf-8")
    assert "Twice 2" not in Path("pages/bob.html").read_text("utf-8")


def test_redaction_does_not_depend_on_message_text():
    verdict = Verdict("double", "hw1", "error", 4, "double could not be loaded: -77", where="a.py")
    assert redact_check_text(verdict).message == HIDDEN_FAILURE_MESSAGE
