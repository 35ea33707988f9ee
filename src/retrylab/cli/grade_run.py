"""One run of `retrylab grade`: find the submissions, grade them, save and report."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from retrylab.cli.grade_arguments import GradeArguments
from retrylab.cli.outputs import OutputPathError, check_output_paths, write_report
from retrylab.cli.progress import run_batch
from retrylab.cli.submissions import SubmissionFinder, select_default_exercises
from retrylab.course import catalog
from retrylab.grading.execution.batch import Batch, select_default_entries
from retrylab.grading.execution.evaluator import build_verdict, find_missing_modules
from retrylab.grading.execution.supervisor import Limits
from retrylab.grading.exercises.catalog import CatalogEntry, CatalogError, select_entries
from retrylab.grading.gradebook.reader import RecordReader
from retrylab.grading.gradebook.store import Gradebook, Options
from retrylab.grading.results import INTERRUPTED, Results, Submission
from retrylab.grading.submissions.class_directory import AmbiguousInputError, SubmissionIdentifier
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.submission_files import SubmissionFiles

__all__ = ["USAGE_ERRORS", "GradeRun"]

USAGE_ERRORS = (CatalogError, UnreadableFileError, AmbiguousInputError, OutputPathError)
_STUDENT_REPORTS = ("feedback", "gradescope")
_REPORTS = ("junit", "html", *_STUDENT_REPORTS)
_Work = list[tuple[SubmissionFiles, Sequence[CatalogEntry]]]


class GradeRun:
    """One invocation of `retrylab grade`.

    The constructor and `grade_and_report` raise one of `USAGE_ERRORS` for exit status 2.
    """

    def __init__(self, arguments: GradeArguments) -> None:
        self._arguments = arguments
        self._notes: list[str] = []
        self._limits = Limits(arguments.timeout, arguments.memory, arguments.jobs or Limits.jobs)
        self._entries = catalog(arguments.exercises)
        self._custom_entries = [entry for entry in self._entries if isinstance(entry.origin, Path)]
        self._output_paths = arguments.get_paths("json", "csv", "export", *_REPORTS)
        self._input_paths = [
            *arguments.exercises,
            *arguments.get_paths("roster", "class_path").values(),
        ]
        check_output_paths(self._output_paths, self._input_paths)
        self._identifier = SubmissionIdentifier(
            {entry.notebook for entry in self._entries},
            {title for e in self._custom_entries for title in (e.handout_name, e.lesson, e.name)},
            re.compile(arguments.student_id) if arguments.student_id else None,
        )
        options = Options(
            record_path=arguments.json,
            worksheet_path=arguments.csv,
            export_path=arguments.export,
            update_paths=arguments.update,
            roster_path=arguments.roster,
            header_line=arguments.header_line,
            column=arguments.column,
            max_points=arguments.max_points,
            force_export=arguments.force_export,
            is_class=arguments.is_class,
            force_regrade=bool(arguments.paths),
        )
        entries_by_name = {entry.name: entry for entry in self._entries}
        reader = RecordReader(
            entries_by_name, self._identifier, arguments.prefer, self._notes.append
        )
        self._gradebook = Gradebook(options, reader)

    def grade_and_report(self) -> int:
        """Grade the submissions, write the outputs, and return the exit status."""
        arguments, gradebook = self._arguments, self._gradebook
        with tempfile.TemporaryDirectory(prefix="retrylab-", ignore_cleanup_errors=True) as scratch:
            work = self._find_submissions(Path(scratch))
            pending_rows = [_build_pending_row(submission, entries) for submission, entries in work]
            self._check_plan(work, pending_rows)
            needs_pictures = bool(arguments.html or arguments.feedback)
            batch = Batch(work, self._limits, catalog=self._entries, with_diagrams=needs_pictures)
            run_batch(
                batch,
                lambda: gradebook.save_checkpoint(_get_rows(batch.get_results(), pending_rows)),
            )
            graded = batch.get_results()

        errors = []
        try:
            gradebook.save_rows(_get_rows(graded, pending_rows), interrupted=graded.interrupted)
        except (UnreadableFileError, AmbiguousInputError) as error:
            errors.append(str(error))
        except OSError as error:
            errors.append(
                f"{error.filename2 or error.filename} could not be written: {error.strerror}."
            )
        results = gradebook.record.build_results()
        if graded.interrupted:  # Merged with earlier verdicts, the class may look complete.
            results = replace(results, interrupted=True, unfinished=graded.unfinished)
        written_paths = list(gradebook.written_paths)
        # After an error, the results may lack the worksheet's overrides.
        for option, path in self._select_reports(is_complete=not (errors or graded.interrupted)):
            try:
                write_report(option, results, path, gradebook.find_max_points())
                written_paths.append(path)
            except OSError as error:
                errors.append(f"{path} could not be written: {error.strerror}.")
        self._add_final_notes(work, graded, results)
        self._print_summary(results, written_paths, errors)
        if errors:
            raise OutputPathError(" ".join(errors))
        if graded.interrupted:
            return 130
        return 0 if _is_passing_result(graded, arguments.min_score) else 1

    def _find_submissions(self, scratch: Path) -> _Work:
        """Return each submission with the exercises to grade it on."""
        arguments, record = self._arguments, self._gradebook.record
        roster = self._gradebook.roster if arguments.is_class else None
        stored_rows = record.rows if arguments.update else ()
        finder = SubmissionFinder(self._identifier, roster, stored_rows, self._notes.append)
        if arguments.class_path:
            excluded = [*self._input_paths, *arguments.update, *self._output_paths.values()]
            submissions = finder.find_class_submissions(arguments.class_path, scratch, excluded)
        else:
            submissions = finder.find_path_submissions(arguments.paths)
        entries = select_entries(self._entries, arguments.lesson, arguments.only)
        if submissions and not entries:
            stored_names = record.exercise_names if arguments.update else []
            entries = select_default_exercises(self._entries, stored_names, self._notes.append)
        if submissions and arguments.is_class:
            entries = entries or select_default_entries(submissions, self._entries, self._limits)
            _require_extras(entries)
        return [
            (
                submission,
                entries or select_default_entries([submission], self._entries, self._limits),
            )
            for submission in submissions
        ]

    def _check_plan(self, work: _Work, pending_rows: Sequence[Submission]) -> None:
        submitted_paths = [path for submission, _ in work for path in submission.files]
        check_output_paths(self._output_paths, submitted_paths)
        rows = [*self._gradebook.record.rows, *pending_rows]
        lessons = ", ".join(dict.fromkeys(v.lesson for row in rows for v in row.exercises))
        title = lessons if self._custom_entries else f"retrylab {lessons}"
        titles = [title, *(entry.handout_name for entry in self._custom_entries)]
        planned = self._gradebook.preview_record(pending_rows, titles)
        if self._arguments.gradescope and len(planned.rows) != 1:
            raise OutputPathError(
                "--gradescope requires exactly one submission, such as /autograder/submission, "
                f"got {len(planned.rows)}."
            )

    def _select_reports(self, *, is_complete: bool) -> list[tuple[str, Path]]:
        """Return the reports to write.

        If `is_complete` is false, exclude student-facing reports and reports that already exist.
        """
        return [
            (option, path)
            for option, path in self._arguments.get_paths(*_REPORTS).items()
            if is_complete or not (option in _STUDENT_REPORTS or path.is_file())
        ]

    def _add_final_notes(self, work: _Work, graded: Results, results: Results) -> None:
        arguments, roster = self._arguments, self._gradebook.roster
        for row in results.submissions:
            if row.override is not None and not 0 <= row.override <= row.max_score:
                self._notes.append(
                    f"{row.name}'s override is {row.override}, out of {row.max_score}."
                )
        if roster and roster.platform and arguments.is_class and not arguments.export:
            self._notes.append(
                f"Add --export FILE to write the file to import into {roster.platform.name}. "
                "--csv is your worksheet, which must not be imported."
            )
        if graded.interrupted and arguments.is_class and self._gradebook.written_paths:
            self._notes.append("The grades are incomplete. Repeat the command to finish them.")
        if work and (arguments.feedback or arguments.gradescope):
            self._notes += _describe_hidden_checks(work[0][1], graded)

    def _print_summary(self, results: Results, paths: Sequence[Path], errors: list[str]) -> None:
        from rich.console import Console

        from retrylab.grading.reports.terminal import print_results, sanitize_text

        summary_path = os.environ.get("GITHUB_STEP_SUMMARY")
        if summary_path:
            from retrylab.grading.reports.html import write_github_summary

            try:
                write_github_summary(results, Path(summary_path))
            except OSError as error:
                errors.append(f"{summary_path} could not be written: {error.strerror}.")
        print_results(Console(highlight=False), results, as_class=self._arguments.is_class)
        for note in dict.fromkeys(self._notes):
            click.echo(sanitize_text(f"Note: {note}").plain, err=True)
        for path in paths:
            click.echo(f"Wrote {path.absolute()}")


def _build_pending_row(submission: SubmissionFiles, entries: Sequence[CatalogEntry]) -> Submission:
    verdicts = tuple(
        build_verdict(entry.load_exercise(), "error", INTERRUPTED) for entry in entries
    )
    return replace(submission.row, exercises=verdicts)


def _get_rows(graded: Results, pending_rows: Sequence[Submission]) -> list[Submission]:
    """Return a row for every submission: from `graded` if present, or else from `pending_rows`."""
    graded_rows = {(row.name, row.path): row for row in graded.submissions}
    return [graded_rows.get((row.name, row.path), row) for row in pending_rows]


def _require_extras(entries: Sequence[CatalogEntry]) -> None:
    for entry in entries:
        modules = find_missing_modules(entry.load_exercise())
        if modules:
            raise CatalogError(
                f"{entry.name} needs {', '.join(modules)}, which is not installed. Install it, "
                f"or exclude lesson {entry.lesson} with --lesson."
            )


def _describe_hidden_checks(entries: Sequence[CatalogEntry], graded: Results) -> list[str]:
    """Describe which checks were treated as hidden, for each file of `entries` without markers."""
    hidden_names = {v.name for row in graded.submissions for v in row.exercises if v.public}
    notes = {}
    for entry in entries:
        if not isinstance(entry.origin, Path) or entry.has_hidden_parts:
            continue
        if entry.name in hidden_names:
            notes[entry.origin] = (
                f"Students do not seem to have all of {entry.origin.name}, so they are not "
                "told why they failed the rest."
            )
        elif entry.origin not in notes:
            notes[entry.origin] = (
                f"Nothing in {entry.origin.name} is hidden: students read each failure in full."
            )
    return [f"{note} ### BEGIN HIDDEN TESTS marks what is hidden." for note in notes.values()]


def _is_passing_result(results: Results, min_score: float | None) -> bool:
    if min_score is not None:
        # In floating point, 4.6 of 5 is slightly under 92%.
        return all(round(row.percent - min_score, 9) >= 0 for row in results.submissions)
    return all(
        any(verdict.passed for verdict in row.exercises)
        and all(verdict.status in ("passed", "unavailable") for verdict in row.exercises)
        for row in results.submissions
    )
