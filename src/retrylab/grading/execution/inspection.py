"""Extract what the supervisor needs from a submission, inside a `ReaderProcess`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from retrylab.grading.execution.evaluator import get_static_verdict
from retrylab.grading.execution.worker import GradingTask
from retrylab.grading.exercises.catalog import CatalogEntry
from retrylab.grading.loading.answers import AnswerFinder
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.results import Verdict
from retrylab.grading.submissions.submission_files import SubmissionFiles

__all__ = ["Inspection", "find_attempted_lessons", "find_named_lessons", "inspect_submission"]


@dataclass
class Inspection:
    """The result of reading a submission: a static verdict or a worker task per exercise."""

    warnings: tuple[str, ...]
    checks_sources: set[str] = field(default_factory=set)
    checks_filenames: set[str] = field(default_factory=set)
    exercise_warnings: dict[str, list[str]] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    tasks: list[GradingTask] = field(default_factory=list)


def find_named_lessons(submission: SubmissionFiles, entries: Sequence[CatalogEntry]) -> set[str]:
    """Return the lessons whose exercises the submission defines or checks."""
    answers = AnswerFinder(submission, entries)
    return {
        entry.lesson
        for entry in entries
        if answers.has_reference(entry) or answers.describe_text_cells(entry)
    }


def find_attempted_lessons(
    submission: SubmissionFiles, entries: Sequence[CatalogEntry]
) -> set[str]:
    answers = AnswerFinder(submission, entries)
    return {
        entry.lesson
        for entry in entries
        if answers.has_attempt(entry) or answers.describe_text_cells(entry)
    }


def inspect_submission(
    submission: SubmissionFiles, entries: Sequence[CatalogEntry], catalog: Sequence[CatalogEntry]
) -> Inspection:
    """Locate the answer to each of `entries` in `submission`. `catalog` lists all exercises."""
    answers = AnswerFinder(submission, entries)
    inspection = Inspection(
        answers.list_warnings(), answers.checks_sources, answers.checks_filenames
    )
    if not (submission.files or answers.unreadable):
        inspection.warnings += ("There is no notebook or Python file in this directory.",)
    # If the only file is unreadable, it explains every missing answer, whatever its name.
    catalog = () if submission.is_single_file else catalog
    # The exercises with the most points take longest, so they start first to keep all cores busy.
    for entry in sorted(entries, key=lambda entry: -entry.load_exercise().points):
        outline, warnings = answers.find_outline(entry)
        inspection.exercise_warnings[entry.name] = [*warnings, *answers.describe_text_cells(entry)]
        selection = StaticSlice(outline, entry.name) if outline else None
        if verdict := get_static_verdict(entry.load_exercise(), selection):
            unreadable_reason = answers.get_unreadable_reason(entry, catalog)
            if unreadable_reason and verdict.status == "not_attempted":
                verdict = replace(verdict, status="error", message=unreadable_reason)
            elif not selection and (advice := answers.suggest_rename(entry, [*catalog, *entries])):
                verdict = replace(verdict, message=f"{verdict.message} {advice}")
            inspection.verdicts.append(verdict)
        elif selection and selection.definition:
            # Markdown can hold megabytes of embedded images, which the worker does not need.
            document = replace(selection.outline.document, text_cells=())
            inspection.tasks.append(
                GradingTask(
                    entry, document, selection.outline.format_short_location(selection.definition)
                )
            )
    return inspection
