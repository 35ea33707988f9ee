"""A learner's progress through the exercises, for the start page."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

from retrylab.course import LESSONS, Lesson, catalog
from retrylab.grading.loading.answers import AnswerFinder
from retrylab.grading.submissions.notebook import Document
from retrylab.grading.submissions.submission_files import collect_files

__all__ = ["GRADES_METADATA_KEY", "progress", "restore_progress"]

GRADES_METADATA_KEY = "retrylab-marks"
"""The key under which the table's output metadata stores the grades."""
_EXERCISES_DIRECTORY = "../exercises"
_GRADED_LESSONS = {lesson.number: lesson for lesson in LESSONS if lesson.exercises}


@dataclass(frozen=True)
class LessonProgress:
    """Progress on one lesson's exercises. `passed_count` is None unless they were graded."""

    lesson: str
    title: str
    exercise_count: int
    attempted_count: int
    passed_count: int | None = None
    remaining: tuple[str, ...] = ()
    """The exercises that are not attempted, or were graded and did not pass."""
    filename: str = ""
    """The name of the file that holds the first remaining exercise."""

    @property
    def status(self) -> str:
        if not self.attempted_count:
            return "not begun"
        if self.passed_count is None:
            return f"{self.attempted_count} of {self.exercise_count} attempted"
        return f"{self.passed_count} of {self.exercise_count} passed"


class Progress(list[LessonProgress]):
    """The progress of each lesson, displayed as a table under a link to the next exercise."""

    def __init__(
        self,
        rows: Iterable[LessonProgress],
        exercises_url: str,
        grades: Mapping[str, list[str]],
        notes: list[str],
    ) -> None:
        super().__init__(rows)
        self._exercises_url = exercises_url
        self._grades = dict(grades)
        self._notes = notes
        self._read_at = time.strftime("%d %b %Y, %H:%M")

    @property
    def next_lesson(self) -> LessonProgress | None:
        """The first unfinished lesson at or after the last attempted one, wrapping around."""
        attempted_indexes = [index for index, row in enumerate(self) if row.attempted_count]
        start_index = max(attempted_indexes, default=0)
        rotated_rows = self[start_index:] + self[:start_index]
        return next((row for row in rotated_rows if row.remaining), None)

    def __repr__(self) -> str:
        return "\n".join(f"{row.lesson}  {row.title:34}{row.status}" for row in self)

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, str], dict[str, Any]]:
        data = {"text/plain": repr(self), "text/html": self._repr_html_()}
        return data, {GRADES_METADATA_KEY: self._grades}

    def _repr_html_(self) -> str:
        attempted_rows = [row for row in self if row.attempted_count]
        table = self._render_table(attempted_rows[-1].lesson) if attempted_rows else ""
        notes = "".join(f"<p>{escape(text)}</p>" for text in self._notes)
        has_ungraded = any(row.passed_count is None for row in attempted_rows)
        action = "grade what is attempted" if has_ungraded else "read them again"
        footer = f"From your saved exercises, as of {self._read_at}. Run this cell to {action}."
        return f"<p>{self._render_next_step()}</p>{table}{notes}<p><small>{footer}</small></p>"

    def _render_table(self, last_lesson: str) -> str:
        head = _render_row("th", "Lesson", "Your exercises", "Still to do")
        body = ""
        for row in self:
            if row.lesson <= last_lesson:
                remaining_link = self._render_remaining_link(row) if row.attempted_count else ""
                body += _render_row("td", self._render_lesson_link(row), row.status, remaining_link)
        return f'<table style="margin-left:0"><thead>{head}</thead><tbody>{body}</tbody></table>'

    def _render_next_step(self) -> str:
        row = self.next_lesson
        if row is None:
            state = "attempted" if any(row.passed_count is None for row in self) else "passed"
            return f"<b>You have {state} every exercise.</b>"
        lesson_link = self._render_lesson_link(row)
        if row.attempted_count:
            return f"<b>Go on with</b> {self._render_remaining_link(row)}, in lesson {lesson_link}."
        if any(other.attempted_count for other in self):
            return f"<b>Go on with</b> lesson {lesson_link}."
        return f"<b>No exercise begun yet.</b> Read this page, then go on to {lesson_link}."

    def _render_lesson_link(self, row: LessonProgress) -> str:
        path = f"../notebooks/{_GRADED_LESSONS[row.lesson].notebook}.ipynb"
        return _render_link(path, f"{row.lesson} · {row.title}")

    def _render_remaining_link(self, row: LessonProgress) -> str:
        if not row.remaining:
            return ""
        return _render_link(f"{self._exercises_url}/{row.filename}", ", ".join(row.remaining))


def _render_row(tag: str, *cells: str) -> str:
    cells_html = "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells)
    return f"<tr>{cells_html}</tr>"


def _render_link(path: str, text: str) -> str:
    return f'<a href="{quote(path)}">{escape(text)}</a>'


def progress(
    directory: str | PathLike[str] = _EXERCISES_DIRECTORY, *, grade: bool = False
) -> Progress:
    """Return the per-lesson progress of the saved notebooks in `directory`.

    If `grade` is false, only detect which exercises are attempted. Otherwise also run their checks.
    """
    if not Path(directory).is_dir():
        raise FileNotFoundError(
            f"The directory {str(directory)!r} does not exist. Pass the directory of your "
            "exercises."
        )
    saved_answers = _SavedAnswers(Path(directory))
    return saved_answers.build_progress(
        Path(directory).as_posix(), saved_answers.grade_answers() if grade else {}
    )


def restore_progress(directory: Path, grades: Mapping[str, list[str]]) -> Progress:
    """Return the progress in `directory` without running any code.

    The stored `grades` of an earlier table are reused for each lesson whose code is unchanged.
    """
    return _SavedAnswers(directory).build_progress(_EXERCISES_DIRECTORY, grades)


class _SavedAnswers:
    """The answers that are saved in a directory.

    Grades map the fingerprint of a lesson's code to the names of the exercises that passed.
    """

    def __init__(self, directory: Path) -> None:
        entries = catalog()
        self._submission = collect_files(directory)
        answers = AnswerFinder(self._submission, entries)
        self._attempted_entries = {
            entry.name: entry for entry in entries if answers.has_attempt(entry)
        }
        self._documents: dict[str, Document] = {}
        for entry in entries:
            outline = answers.find_outline(entry)[0]
            if outline:
                self._documents[entry.name] = outline.document
        self._notes = [f"Not counted: {reason}" for reason in answers.unreadable.values()]
        new_versions = ", ".join(sorted(path.name for path in directory.glob("*.new.ipynb")))
        if new_versions:
            self._notes.append(
                f"The course has a new version of exercises that you changed: {new_versions}. "
                "Your own notebook still counts. To switch, copy your answers into the new one "
                "and give it the name of yours."
            )
        # A verdict depends on the learner's modules and on retrylab, as well as on the notebook.
        retrylab_files = sorted(Path(__file__).parents[1].rglob("*.py"))
        self._modules_hash = sha256()
        for path in (*self._submission.files, *retrylab_files):
            if path.suffix == ".py" and path.is_file():
                self._modules_hash.update(path.read_bytes())

    def grade_answers(self) -> dict[str, list[str]]:
        """Grade the attempted exercises, and return the grades of every lesson."""
        passed: set[str] = set()
        if self._attempted_entries:
            from retrylab.grading.execution.batch import Batch
            from retrylab.grading.execution.supervisor import Limits

            # A kernel has threads, so it must not fork.
            attempted_entries = list(self._attempted_entries.values())
            batch = Batch([(self._submission, attempted_entries)], Limits(start_method="spawn"))
            batch.grade_submissions()
            passed = {v.name for v in batch.get_results().submissions[0].exercises if v.passed}
        return {
            self._compute_fingerprint(lesson): [name for name in lesson.exercises if name in passed]
            for lesson in _GRADED_LESSONS.values()
        }

    def build_progress(self, exercises_url: str, grades: Mapping[str, list[str]]) -> Progress:
        rows, current_grades = [], {}
        for lesson in _GRADED_LESSONS.values():
            attempted_names = [name for name in lesson.exercises if name in self._attempted_entries]
            fingerprint = self._compute_fingerprint(lesson)
            passed = grades.get(fingerprint)
            if passed is not None:
                current_grades[fingerprint] = passed
            finished = attempted_names if passed is None else passed
            remaining = tuple(name for name in lesson.exercises if name not in finished)
            document = self._documents.get(remaining[0]) if remaining else None
            row = LessonProgress(
                lesson.number,
                lesson.title,
                len(lesson.exercises),
                len(attempted_names),
                None if passed is None else len(passed),
                remaining,
                document.name if document else f"{lesson.notebook}.ipynb",
            )
            rows.append(row)
        return Progress(rows, exercises_url, current_grades, self._notes)

    def _compute_fingerprint(self, lesson: Lesson) -> str:
        documents = [self._documents[name] for name in lesson.exercises if name in self._documents]
        code = [
            cell.source for document in documents for cell in document.cells if cell.source.strip()
        ]
        digest = self._modules_hash.copy()
        digest.update(ascii([lesson.number, code]).encode())
        return digest.hexdigest()[:16]
