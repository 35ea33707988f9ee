"""Grading results, as picklable values from which every report is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

__all__ = [
    "INTERRUPTED",
    "NOT_IN_ANY_RUN",
    "UNLISTED",
    "Results",
    "ClauseStatus",
    "Status",
    "Student",
    "Submission",
    "Verdict",
    "round_points",
]

Status = Literal["passed", "failed", "not_attempted", "error", "timeout", "unavailable"]
ClauseStatus = Literal["held", "broken", "not yet tried"]
INTERRUPTED = "Not graded: the run was interrupted."
NOT_IN_ANY_RUN = "Not graded: no run so far had both this student and this exercise."
UNLISTED = "Matches nobody on the roster."


def round_points(number: float) -> float:
    """Round `number` to four decimals, and return an int if the result is integral."""
    rounded = round(number, 4)
    return int(rounded) if rounded == int(rounded) else rounded


@dataclass(frozen=True)
class Verdict:
    """The result of grading one answer to one exercise.

    Its text fields may contain learner input, and must be escaped for display.
    """

    name: str
    lesson: str
    status: Status
    max_score: int
    message: str
    schedules: int = 0
    """The number of runs, over all cases."""
    case: str = ""
    """The title of the case that failed, or of the one that is drawn after a pass."""
    plan: str | None = None
    """The plan of the failing run, which may be "no faults". None if no run failed."""
    where: str = ""
    """The answer's location, such as "04_idempotency_keys.ipynb, cell 3"."""
    warnings: tuple[str, ...] = ()
    output: str = ""
    """What the answer printed in the reported run, truncated if it is long."""
    traceback: str = ""
    diagram_text: str = ""
    diagram_svg: str = ""
    """An `<svg>` element that retrylab drew. Empty unless pictures were requested."""
    clauses: tuple[tuple[str, ClauseStatus], ...] = ()
    """The status of each clause of the contract. Empty for a replay of one schedule."""
    steps: str = ""
    """The JSON with which the HTML report steps through `diagram_svg`. Only for a failing run."""
    earned: float = 0
    """The points of the cases that held, if the answer did not pass."""
    public: Verdict | None = None
    """The verdict to show the student instead, if some checks are hidden."""
    is_load_error: bool = False
    """Whether loading the answer failed, so that `message` contains no text from the checks."""
    case_failures: tuple[Verdict, ...] = ()
    """One verdict for each failed case, with only its own clause. Empty unless several failed."""

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def score(self) -> float:
        return self.max_score if self.passed else round_points(self.earned)

    @property
    def is_graded(self) -> bool:
        """Return False if the answer could not be graded, so reports must not display a zero."""
        return self.status in ("passed", "failed", "not_attempted")

    @property
    def is_placeholder(self) -> bool:
        """Return whether the check has not been run on the answer."""
        return self.message in (INTERRUPTED, NOT_IN_ANY_RUN)


@dataclass(frozen=True)
class Student:
    """A student's identity, from a filename or a roster."""

    label: str
    platform: str = ""
    id: str = ""
    """The student's ID on `platform`."""
    name: str = ""
    others: tuple[str, ...] = ()
    """Additional IDs, such as an email address."""


@dataclass(frozen=True)
class Submission:
    """One student's verdicts in course order, with the instructor's inputs."""

    path: str
    name: str
    """The row's label: the student's ID in a class, otherwise the file's or directory's name."""
    exercises: tuple[Verdict, ...]
    warnings: tuple[str, ...] = ()
    """Warnings about files and cells. Warnings about one answer are in its verdict."""
    student: Student | None = None
    attempt: str = ""
    """The latest attempt's timestamp or upload ID. A later attempt sorts last."""
    digest: str = ""
    """A hash of the files that were graded."""
    replaced: tuple[str, ...] = ()
    """The version keys of the submissions that the instructor replaced with this one."""
    late: str = ""
    """The platform's description of the lateness, such as "2 hours late"."""
    missing: bool = False
    """Whether the student is on the roster and submitted nothing."""
    override: float | None = None
    """The instructor's score, which replaces the sum of the verdicts."""
    comment: str = ""
    """The instructor's comment, which the student reads."""
    notes: tuple[str, ...] = ()
    """Notes that only the instructor reads."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The cells of the instructor's own worksheet columns, by heading."""
    excused: bool = False
    withdrawn: tuple[str, ...] = ()
    """Which of "override" and "comment" were removed, so that no older file restores them."""
    unlisted: bool = False
    """The submission matches nobody on the roster."""
    not_regraded: str = ""
    """Why the last submission that was given did not replace these verdicts."""
    exports: tuple[tuple[str, str], ...] = ()
    """Each grade and comment that an export has given, or has replaced, on the platform."""

    @property
    def earned_points(self) -> float:
        return round_points(sum(verdict.score for verdict in self.exercises))

    @property
    def score(self) -> float:
        return self.earned_points if self.override is None else self.override

    @property
    def has_grade(self) -> bool:
        """Return whether `score` is final, so that it can be exported and included in a mean."""
        is_complete = not (self.missing or self.ungraded_verdicts)
        return (
            not self.excused and self.max_score > 0 and (is_complete or self.override is not None)
        )

    @property
    def is_pending(self) -> bool:
        """Return whether a submission exists but has neither a verdict nor an override."""
        is_settled = self.missing or self.excused or self.override is not None
        return not is_settled and all(verdict.is_placeholder for verdict in self.exercises)

    @property
    def is_interrupted(self) -> bool:
        return self.is_pending or any(verdict.message == INTERRUPTED for verdict in self.exercises)

    @property
    def instructor_notes(self) -> tuple[str, ...]:
        states = (self.not_regraded, UNLISTED if self.unlisted else "")
        return (*self.notes, *filter(None, states))

    @property
    def max_score(self) -> int:
        return sum(v.max_score for v in self.exercises if v.status != "unavailable")

    @property
    def percent(self) -> float:
        return 100 * self.score / self.max_score if self.max_score else 0.0

    def scale_score(self, max_points: float) -> float:
        """Return `score` on a scale from 0 to `max_points`, rounded to two decimals."""
        return round_points(round(self.score * max_points / self.max_score, 2))

    @property
    def ungraded_verdicts(self) -> tuple[Verdict, ...]:
        """Return the verdicts that count toward `max_score` but could not be graded."""
        return tuple(v for v in self.exercises if v.status in ("error", "timeout"))


@dataclass(frozen=True)
class Results:
    """The results of one `retrylab grade` command."""

    submissions: tuple[Submission, ...]
    interrupted: bool = False
    """Whether the run stopped early. The remaining answers of a submission have the status `error`.
    """
    unfinished: tuple[str, ...] = ()
    """Paths of the submissions of which nothing was graded before the interruption."""
