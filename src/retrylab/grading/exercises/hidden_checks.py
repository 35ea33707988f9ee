"""Removal of an instructor's hidden checks from student-visible sources and verdicts."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from retrylab.grading.results import Submission, Verdict

__all__ = [
    "HIDDEN_FAILURE_MESSAGE",
    "MarkerError",
    "redact_check_text",
    "redact_submission",
    "is_in_public_checks",
    "strip_hidden_parts",
]

# As in nbgrader, a marker may be anywhere in its line. Close variants match too.
_MARKER = re.compile(
    r"\b(?P<edge>BEGIN|END)[ _]+(?:HIDDEN[ _]+TESTS?|MARK[ _]+SCHEME)\b"
    r"|^\s*#+\s*(?P<other>BEGIN|END)[ _]+HIDDEN\b",
    re.IGNORECASE,
)
HIDDEN_FAILURE_MESSAGE = "It did not pass. The checks that it was graded by are hidden."


class MarkerError(ValueError):
    """A hidden-test region lacks its BEGIN or END marker."""


def strip_hidden_parts(text: str, *, keep_lines: bool = False) -> str:
    """Return `text` without the lines from `### BEGIN HIDDEN TESTS` to `### END HIDDEN TESTS`.

    If `keep_lines` is true, line numbers are preserved.
    """
    public_lines, begin_line = [], 0
    for number, line in enumerate(text.split("\n"), 1):
        marker = _MARKER.search(line)
        if marker and (marker["edge"] or marker["other"]).upper() == "END":
            if not begin_line:
                raise MarkerError(f"{marker[0].strip('# ')} on line {number} has no BEGIN marker")
            begin_line = 0
        elif marker and begin_line:
            break
        elif marker:
            begin_line = number
        if not (marker or begin_line):
            public_lines.append(line)
        elif keep_lines:
            public_lines.append("")
    if begin_line:
        raise MarkerError(f"BEGIN HIDDEN TESTS on line {begin_line} has no END marker")
    return "\n".join(public_lines)


def redact_check_text(verdict: Verdict, message: str = HIDDEN_FAILURE_MESSAGE) -> Verdict:
    """Return a copy of `verdict` with `message`, omitting all text from the checks.

    The status and the warnings about the student's files are retained.
    """
    is_about_own_files = verdict.status in ("not_attempted", "unavailable") or not verdict.where
    is_about_own_files |= verdict.is_load_error
    public_message = (
        "Passed." if verdict.passed else verdict.message if is_about_own_files else message
    )
    minimal = Verdict(
        verdict.name, verdict.lesson, verdict.status, verdict.max_score, public_message
    )
    return replace(
        minimal, where=verdict.where, warnings=verdict.warnings, is_load_error=verdict.is_load_error
    )


def is_in_public_checks(verdict: Verdict, copies: Collection[str]) -> bool:
    """Return whether a checks file in `copies` contains the case title or message of `verdict`."""
    text = verdict.case or verdict.message
    return any(f"{quote}{text}{quote}" in copy for copy in copies for quote in "'\"")


def redact_submission(submission: Submission) -> Submission:
    """Return `submission` with scores, but without hidden checks, tracebacks or private notes."""

    def redact_verdict(verdict: Verdict) -> Verdict:
        public = verdict.public or verdict
        if public.passed and not verdict.passed:
            how = "fails" if verdict.is_graded else "could not be graded by"
            public = redact_check_text(verdict, f"It passes your checks, but {how} a hidden one.")
        status, earned = verdict.status, verdict.earned
        return replace(
            public, status=status, earned=earned, traceback="", public=None, case_failures=()
        )

    exercises = tuple(map(redact_verdict, submission.exercises))
    return replace(
        submission,
        exercises=exercises,
        path="",
        notes=(),
        columns={},
        unlisted=False,
        not_regraded="",
    )
