"""Parallel grading of submissions, each of which is read when a worker becomes available."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from retrylab.grading.execution.evaluator import (
    build_verdict,
    find_missing_modules,
    get_static_verdict,
)
from retrylab.grading.execution.inspection import (
    Inspection,
    find_attempted_lessons,
    find_named_lessons,
    inspect_submission,
)
from retrylab.grading.execution.processes import Limits, SupervisedProcess, wait_for_any_process
from retrylab.grading.execution.reader import ReaderProcess, ReadFailure
from retrylab.grading.execution.supervisor import GradingWorker
from retrylab.grading.execution.worker import GradingTask
from retrylab.grading.exercises.catalog import CatalogEntry, load_entries
from retrylab.grading.exercises.hidden_checks import is_in_public_checks, redact_check_text
from retrylab.grading.results import INTERRUPTED, Results, Submission, Verdict
from retrylab.grading.submissions.submission_files import SubmissionFiles, collect_files

__all__ = ["Batch", "grade_file", "select_default_entries"]


def select_default_entries(
    submissions: Sequence[SubmissionFiles],
    entries: Sequence[CatalogEntry],
    limits: Limits | None = None,
) -> list[CatalogEntry]:
    """Return the `entries` on which to grade `submissions` when the caller selects none.

    A single file is graded on the lessons that it names. Otherwise, the lessons are the core
    lessons and each elective that any submission attempts.
    """
    lessons: set[str] = set()
    if len(submissions) == 1 and submissions[0].is_single_file:
        lessons = _read_lessons(partial(find_named_lessons, submissions[0], entries), limits) or {
            entry.lesson
            for entry in entries
            if entry.notebook and entry.notebook in submissions[0].name
        }
    if not lessons:
        lessons = {entry.lesson for entry in entries if entry.is_core}
        for submission in submissions:
            if electives := [entry for entry in entries if entry.lesson not in lessons]:
                find_lessons = partial(find_attempted_lessons, submission, electives)
                lessons |= _read_lessons(find_lessons, limits)
    return [entry for entry in entries if entry.lesson in lessons]


def _read_lessons(find_lessons: Callable[[], set[str]], limits: Limits | None) -> set[str]:
    """Call `find_lessons` in a child process under `limits`, and return its lessons.

    An unreadable submission yields no lessons. `Batch` reports the failure later, in the
    submission's row.
    """
    reader = ReaderProcess(find_lessons, limits or Limits())
    try:
        result: set[str] | ReadFailure = reader.wait_for_result()
    finally:
        reader.close()
    return set() if isinstance(result, ReadFailure) else result


def grade_file(path: Path, exercise_file: Path, *, public: bool = False) -> Submission:
    """Grade the file at `path` on every exercise of `exercise_file`.

    If `public` is true, use only the checks that students receive.
    """
    entries = load_entries([exercise_file])
    if public:
        public_entries = [entry.get_public_entry() for entry in entries]
        entries = [entry for entry in public_entries if entry]
    batch = Batch([(collect_files(path), entries)])
    batch.grade_submissions()
    return next(iter(batch.get_results().submissions), collect_files(path).row)


@dataclass
class _SubmissionState:
    """The accumulated verdicts and warnings of one submission."""

    files: SubmissionFiles
    entries: Sequence[CatalogEntry]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    exercise_warnings: dict[str, list[str]] = field(default_factory=dict)
    hidden_verdicts: dict[str, Verdict] = field(default_factory=dict)
    """Verdicts of hidden checks, kept while the answer is graded again on the public checks."""

    @property
    def is_done(self) -> bool:
        return len(self.verdicts) == len(self.entries)

    def build_submission(self, publish: Callable[[CatalogEntry, Verdict], Verdict]) -> Submission:
        verdicts = tuple(
            publish(entry, self.verdicts[entry.name])
            if entry.name in self.verdicts
            else build_verdict(entry.load_exercise(), "error", INTERRUPTED)
            for entry in self.entries
        )
        row, digest = self.files.row, self.files.digest
        return replace(row, exercises=verdicts, warnings=self.warnings, digest=digest)


class Batch:
    """Grades submissions in parallel worker processes.

    `get_results` may be called at any time, also after `grade_submissions` was interrupted.
    """

    def __init__(
        self,
        work: Sequence[tuple[SubmissionFiles, Sequence[CatalogEntry]]],
        limits: Limits | None = None,
        *,
        catalog: Sequence[CatalogEntry] = (),
        with_diagrams: bool = False,
    ) -> None:
        self._states = [_SubmissionState(*item) for item in work]
        self._limits = limits or Limits()
        self._catalog = catalog
        self._with_diagrams = with_diagrams
        self.exercise_count = sum(len(state.entries) for state in self._states)
        self.graded_count = 0
        self._checks_sources: set[str] = set()
        self._checks_filenames: set[str] = set()
        """The names of the checks files that the submissions pass to `check`."""

    def grade_submissions(self, on_poll: Callable[[], object] = lambda: None) -> None:
        """Grade every submission, calling `on_poll` on each iteration of the polling loop."""
        unread = deque(self._states)
        queued: deque[tuple[_SubmissionState, GradingTask]] = deque()
        running: dict[SupervisedProcess, tuple[_SubmissionState, GradingTask | None]] = {}
        # Forked workers inherit sys.modules, so all imports, including those of `on_poll`, must
        # precede the first fork.
        self._import_dependencies()
        on_poll()
        try:
            while unread or queued or running:
                while len(running) < self._limits.jobs and (queued or unread):
                    if queued:
                        state, next_task = queued.popleft()
                        running[GradingWorker(next_task, self._limits)] = state, next_task
                    else:
                        state = unread.popleft()
                        read = partial(
                            inspect_submission, state.files, state.entries, self._catalog
                        )
                        running[ReaderProcess(read, self._limits)] = state, None
                on_poll()
                wait_for_any_process(running)
                for process, (state, task) in list(running.items()):
                    result = process.poll_result()
                    if result is None:
                        continue
                    if task:
                        queued.extendleft(self._handle_verdict(state, task, result.verdict))
                    elif isinstance(result, ReadFailure):
                        self._record_read_failure(state, result)
                    else:
                        queued.extend(self._record_inspection(state, result))
                    process.close()
                    del running[process]
        finally:
            for process in running:
                process.close()

    def get_results(self) -> Results:
        return Results(
            tuple(
                state.build_submission(self._attach_public_verdict)
                for state in self._states
                if state.verdicts
            ),
            interrupted=not all(state.is_done for state in self._states),
            unfinished=tuple(state.files.row.path for state in self._states if not state.verdicts),
        )

    def _handle_verdict(
        self, state: _SubmissionState, task: GradingTask, verdict: Verdict
    ) -> list[tuple[_SubmissionState, GradingTask]]:
        """Record `verdict` in `state`, or return a task that regrades on the public checks.

        A student's feedback must come from a run in which the hidden checks do not exist.
        """
        entry = task.entry
        if entry.name in state.hidden_verdicts:
            public = replace(
                verdict, warnings=(*state.exercise_warnings[entry.name], *verdict.warnings)
            )
            verdict = replace(state.hidden_verdicts.pop(entry.name), public=public)
        elif (
            entry.has_hidden_parts
            and not (entry.is_public_version or verdict.passed)
            and (public_entry := entry.get_public_entry())
        ):
            state.hidden_verdicts[entry.name] = verdict
            return [(state, replace(task, entry=public_entry))]
        self._record_verdict(state, entry.name, verdict)
        return []

    def _attach_public_verdict(self, entry: CatalogEntry, verdict: Verdict) -> Verdict:
        """Return `verdict`, with a redacted copy attached if the check of `entry` is hidden.

        If the checks file has no hidden-test markers, a check counts as public only if a submission
        contains it.
        """
        if verdict.public or not isinstance(entry.origin, Path):
            return verdict
        matching_sources = [source for source in self._checks_sources if entry.name in source]
        if entry.has_hidden_parts or entry.is_fully_hidden:
            is_public = False
        elif entry.source in matching_sources:
            is_public = True
        elif matching_sources:
            failures = verdict.case_failures
            is_public = is_in_public_checks(verdict, matching_sources)
            if is_public and not all(is_in_public_checks(f, matching_sources) for f in failures):
                # `verdict.message` lists the titles of all failed cases, including hidden ones.
                public = replace(verdict, message=failures[0].message, case_failures=())
                return replace(verdict, public=public)
        else:
            is_public = not self._checks_filenames or entry.origin.name in self._checks_filenames
        return verdict if is_public else replace(verdict, public=redact_check_text(verdict))

    def _record_inspection(
        self, state: _SubmissionState, inspection: Inspection
    ) -> list[tuple[_SubmissionState, GradingTask]]:
        """Record the static verdicts of `inspection` in `state`, and return the remaining tasks."""
        state.warnings = inspection.warnings
        state.exercise_warnings = inspection.exercise_warnings
        self._checks_sources |= inspection.checks_sources
        self._checks_filenames |= inspection.checks_filenames
        for verdict in inspection.verdicts:
            self._record_verdict(state, verdict.name, verdict)
        return [
            (state, replace(task, with_diagrams=self._with_diagrams)) for task in inspection.tasks
        ]

    def _record_read_failure(self, state: _SubmissionState, failure: ReadFailure) -> None:
        state.warnings = (failure.message,)
        for entry in state.entries:
            exercise = entry.load_exercise()
            unavailable = (
                get_static_verdict(exercise, None) if find_missing_modules(exercise) else None
            )
            verdict = unavailable or build_verdict(exercise, "error", failure.message)
            self._record_verdict(state, entry.name, verdict)

    def _record_verdict(self, state: _SubmissionState, name: str, verdict: Verdict) -> None:
        # Many students get the same messages, so interning them keeps memory use flat.
        texts = {
            key: sys.intern(value.encode(errors="replace").decode())
            for key, value in vars(verdict).items()
            if isinstance(value, str)
        }
        warnings = (*state.exercise_warnings.pop(name, ()), *verdict.warnings)
        state.verdicts[name] = replace(verdict, warnings=warnings, **texts)  # type: ignore[arg-type]
        self.graded_count += 1

    def _import_dependencies(self) -> None:
        """Import the exercises' dependencies once, so that forked workers inherit them."""
        if self._limits.start_method != "fork":
            return
        entries = {entry for state in self._states for entry in state.entries}
        for module in sorted(
            {module for entry in entries for module in entry.load_exercise().needs}
        ):
            with contextlib.suppress(Exception):
                import_module(module)
