"""Rebuild a record's rows from a worksheet, for a class that was graded without --json."""

from __future__ import annotations

from collections.abc import Mapping

from retrylab.grading.exercises.catalog import CatalogEntry
from retrylab.grading.gradebook.worksheet import Worksheet
from retrylab.grading.reports.labels import LABELS, NO_SUBMISSION
from retrylab.grading.results import INTERRUPTED, Submission, Verdict
from retrylab.grading.submissions.table import parse_number

__all__ = ["recover_rows"]

_STATUSES_BY_LABEL = {label: status for status, label in LABELS.items()}


def recover_rows(
    worksheet: Worksheet, entries: Mapping[str, CatalogEntry]
) -> tuple[Submission, ...]:
    """Return rows with only the scores in `worksheet`. `apply_edits` adds instructor inputs."""
    rows = []
    for cells in worksheet.rows:
        if not cells.get("checksum"):
            continue
        notes = tuple(filter(None, cells.get("notes", "").split(" | ")))
        verdicts = [
            _recover_verdict(name, cells[name], entries.get(name), INTERRUPTED in notes)
            for name in worksheet.exercise_names
            if cells[name]
        ]
        # A platform's layout has no paths.
        is_missing = not cells["path"] if "path" in cells else cells.get("score") == NO_SUBMISSION
        row = Submission(
            cells.get("path", ""),
            cells["student"],
            tuple(verdicts),
            warnings=notes,
            late=cells.get("late", ""),
            missing=is_missing,
        )
        rows.append(row)
    return tuple(rows)


def _recover_verdict(
    name: str, cell: str, entry: CatalogEntry | None, is_interrupted: bool
) -> Verdict:
    lesson = entry.lesson if entry else ""
    max_score = entry.load_exercise().points if entry else 0
    message = "The result is from the worksheet, which does not store its details."
    score = parse_number(cell)
    if score is not None:
        status = _STATUSES_BY_LABEL["passed" if score == max_score else "failed"]
        return Verdict(name, lesson, status, max_score, message, earned=score)
    status = _STATUSES_BY_LABEL.get(cell, "error")
    return Verdict(name, lesson, status, max_score, INTERRUPTED if is_interrupted else message)
