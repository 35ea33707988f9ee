"""Selection of the assignment's column and maximum grade in a platform's gradebook."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from retrylab.grading.gradebook.record import Record
from retrylab.grading.submissions.class_directory import AmbiguousInputError
from retrylab.grading.submissions.names import split_words
from retrylab.grading.submissions.platforms import Platform
from retrylab.grading.submissions.roster import Roster

__all__ = ["GradeColumn", "select_column"]


@dataclass(frozen=True)
class GradeColumn:
    roster: Roster
    platform: Platform
    title: str
    """The value of --column that selects it again."""
    heading: str
    max_points: float

    @property
    def is_new(self) -> bool:
        return self.heading not in self.roster.headings


def select_column(record: Record, roster: Roster | None, titles: Sequence[str]) -> GradeColumn:
    """Return the column of `roster` to which --export writes the grades in `record`.

    `titles` are the assignment's names, which are used if `record` names no column. Raise
    `AmbiguousInputError` if the column or its maximum grade cannot be determined.
    """
    if not (roster and roster.platform):
        raise AmbiguousInputError(
            "--export requires a platform's gradebook. Pass it with --roster."
        )
    platform = roster.platform
    heading = _find_heading(roster, platform, record.column, titles)
    title = heading or record.column or titles[0]
    heading = heading or platform.new_heading_template.format(title=title)
    if "Scale" in roster.headings:
        raise AmbiguousInputError(
            f"{roster.path.name} grades on a scale, to which --max-points cannot convert a score. "
            "Set the assignment's grade type to Point, and download the worksheet again."
        )
    stated_points = roster.get_max_points(heading)
    if stated_points and record.max_points not in (None, stated_points):
        raise AmbiguousInputError(
            f"--max-points is {record.max_points:g}, but {roster.path.name} states "
            f"{stated_points:g} for {heading!r}. Pass that value, or a newer --roster."
        )
    max_points = stated_points or record.max_points
    if not max_points and platform.name == "Canvas" and heading not in roster.headings:
        # The export creates the assignment, and states its points.
        max_points = max((row.max_score for row in record.rows), default=0)
    if not max_points:
        raise AmbiguousInputError(
            f"{roster.path.name} does not state the maximum grade of {heading!r}. Pass it with "
            "--max-points, or select another column with --column."
        )
    return GradeColumn(roster, platform, title, heading, max_points)


def _find_heading(
    roster: Roster, platform: Platform, requested: str, titles: Sequence[str]
) -> str | None:
    """Return the existing heading in `roster` for the grades, or None if a new column is needed.

    `requested` is the value of --column, and `titles` are the assignment's names.
    """
    assignments = roster.assignments
    if platform.name == "Moodle":  # Its grading worksheet is for one assignment.
        return "Grade"
    if re.fullmatch(platform.own_columns, requested):
        raise AmbiguousInputError(
            f"--column must name a grade column, but {requested!r} identifies a student."
        )
    if requested in roster.headings and requested:
        return requested
    expected_titles = set(map(_normalize_title, [requested] if requested else titles))
    matches = [h for h, title in assignments.items() if _normalize_title(title) in expected_titles]
    if len(matches) == 1:
        return matches[0]
    if requested and not matches:
        matches = [h for h in assignments if _normalize_title(requested) in _normalize_title(h)]
    if matches:
        candidates = " or ".join(map(repr, matches))
        raise AmbiguousInputError(
            f"The grade column is ambiguous: it may be {candidates}. "
            "Pass its full heading with --column."
        )
    if len(assignments) == 1 and not requested:
        [heading] = assignments
        if not any(person.get_grade(heading) for person in roster.people):
            return heading
    return None


def _normalize_title(title: str) -> str:
    """Normalize `title`, so that "Homework 01" equals "HW1" and is not a substring of "HW10"."""
    delimited = re.sub(r"0*(\d+)", r"<\1>", " ".join(split_words(title)))
    return delimited.replace(" ", "").replace("homework", "hw")
