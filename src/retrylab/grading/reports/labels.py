"""The labels and text formats that all reports share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from retrylab.grading.results import Results, Status, Submission, Verdict, round_points

NO_SUBMISSION = "nothing handed in"
UNGRADED = "could not grade"
UNFINISHED = "Grading was interrupted before it reached this submission."
LABELS: dict[Status, str] = {
    "passed": "passed",
    "failed": "failed",
    "not_attempted": "not attempted",
    "error": f"{UNGRADED} (error)",
    "timeout": f"{UNGRADED} (timeout)",
    "unavailable": "unavailable",
}

# Characters that XML or UTF-8 cannot encode, terminal controls, and bidirectional overrides.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character in `text` with its Python escape, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def format_status_labels(submission: Submission) -> str:
    """Return the status labels of `submission`, such as "(late, overridden)"."""
    labels = [NO_SUBMISSION] if submission.missing else []
    if submission.late:
        labels.append(submission.late)
    if submission.excused:
        labels.append("excused")
    if submission.override is not None:
        labels.append("overridden")
    return f"({', '.join(labels)})" if labels else ""


def describe_missing_score(submission: Submission) -> str:
    """Return the text that replaces the score of `submission`, or "" if it has a numeric score."""
    if submission.excused:
        return "excused"
    if submission.has_grade or submission.earned_points:
        return ""
    return NO_SUBMISSION if submission.missing else UNGRADED


def format_score(submission: Submission) -> str:
    """Return the score of `submission` as text, such as "3 / 5 (could not grade 1)"."""
    score = f"{submission.score} / {submission.max_score}"
    if not submission.has_grade:
        score += f" ({UNGRADED} {len(submission.ungraded_verdicts)})"
    return describe_missing_score(submission) or score


def format_grade(submission: Submission, max_points: float | None) -> str:
    """Return the grade of `submission` out of `max_points`, such as "15 / 20 (75%)".

    If `max_points` is None, return only the percentage.
    """
    percent = f"{submission.scale_score(100)}%"
    if max_points is None:
        return percent
    return f"{submission.scale_score(max_points)} / {round_points(max_points)} ({percent})"


def join_names(names: Sequence[str], limit: int = 8) -> str:
    """Join the first `limit` items of `names`, and append the count of the remaining items."""
    joined = ", ".join(names[:limit])
    return f"{joined} and {len(names) - limit} more" if len(names) > limit else joined


def list_exercise_names(results: Results) -> list[str]:
    """Return the union of the exercise names of all submissions in `results`."""
    return list(dict.fromkeys(v.name for s in results.submissions for v in s.exercises))


def format_details(verdict: Verdict) -> str:
    """Return the message, location, plan, warnings, diagram and traceback of `verdict` as text."""
    parts = [
        verdict.message,
        verdict.where and f"Where: {verdict.where}",
        verdict.case and f"Case: {verdict.case}",
        verdict.plan and f"Plan: {verdict.plan}",
        *(f"Warning: {warning}" for warning in verdict.warnings),
        verdict.diagram_text,
        verdict.traceback,
    ]
    return escape_unprintable("\n".join(filter(None, parts)))
