"""Rendering of the export, the write-only CSV file that a learning platform imports.

A platform does not update a student who has no row, so the export omits every student whose grade
on the platform must not change.
"""

from __future__ import annotations

import html
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime

from retrylab.grading.gradebook.grade_column import GradeColumn
from retrylab.grading.gradebook.inputs import EXCUSED
from retrylab.grading.gradebook.record import Record
from retrylab.grading.reports.labels import join_names
from retrylab.grading.reports.spreadsheet import encode_csv
from retrylab.grading.results import Submission, round_points
from retrylab.grading.submissions.names import fold_name, split_words
from retrylab.grading.submissions.roster import Person
from retrylab.grading.submissions.table import parse_number

__all__ = ["render_export"]

_MODIFIED = "Last modified (grade)"
_Grade = float | str
"""A number out of the column's maximum, or "EX"."""


def render_export(
    record: Record, column: GradeColumn, force: bool, warn: Callable[[str], None]
) -> tuple[bytes, Record]:
    """Return the export for `column`, and `record` with the exported grades added to its rows."""
    roster, platform = column.roster, column.platform
    rows = {row.name: row for row in record.rows}
    students = {person: rows[person.student.label] for person in roster.people}
    grades = _select_grades(students, column, force, warn)

    headings = [h for h in roster.headings if re.fullmatch(platform.import_columns, h)]
    headings = list(dict.fromkeys([*headings, column.heading]))
    if platform.name == "Moodle":
        headings.append(_MODIFIED)
        if any(students[person].comment for person in grades):
            headings.append(platform.feedback_column)
    if platform.last_column:
        headings.append(platform.last_column)
    table: list[Mapping[str, object]] = [{heading: heading for heading in headings}]
    # Canvas sets the assignment's points from this row, so --max-points must not change them.
    if platform.name == "Canvas" and (column.is_new or roster.get_max_points(column.heading)):
        table.append(
            {headings[0]: "Points Possible", column.heading: round_points(column.max_points)}
        )
    for person, grade in grades.items():
        row = students[person]
        exports = [*row.exports, (str(grade), row.comment)]
        if _has_foreign_grade(person, row, grade, column):
            exports.append((person.get_grade(column.heading), ""))
        row = rows[row.name] = replace(row, exports=tuple(dict.fromkeys(exports)))
        cells = dict(person.cells)
        if platform.name == "Moodle":
            cells |= _render_moodle_cells(
                person, row, platform.feedback_column, record.tracks_exports
            )
        if platform.escapes_with_backslash:
            # PHP's parser reads \" as an escaped quote, which misaligns the row.
            cells = {name: re.sub(r'\\(?="|\Z)', "&#92;", text) for name, text in cells.items()}
        table.append({**cells, column.heading: grade, platform.last_column: "#"})

    lines = [[cells.get(heading, "") for heading in headings] for cells in table]
    # Canvas accepts a byte order mark only before the heading "Student".
    encoding = "utf-8" if headings[0] == "LastName" else "utf-8-sig"
    content = encode_csv(lines, quoting=platform.quoting, encoding=encoding)
    exported_rows = tuple(row if row.unlisted else rows[row.name] for row in record.rows)
    return content, replace(record, rows=exported_rows)


def _select_grades(
    students: Mapping[Person, Submission],
    column: GradeColumn,
    force: bool,
    warn: Callable[[str], None],
) -> dict[Person, _Grade]:
    """Return the grades of `students` to export, and call `warn` about omitted students."""
    is_canvas = column.platform.name == "Canvas"
    grades: dict[Person, _Grade] = {}
    omitted = defaultdict(list)
    for person, row in students.items():
        if row.excused and is_canvas:
            grades[person] = EXCUSED
        elif row.excused:
            omitted["they are excused, which you must enter on the platform"].append(row.name)
        elif row.has_grade:
            grades[person] = row.scale_score(column.max_points)
        elif row.exports:
            omitted["they no longer have a grade. The platform keeps the last one"].append(row.name)
        elif not row.missing:
            omitted["their work could not be fully graded. Enter an override"].append(row.name)
    if not force:
        for person, grade in list(grades.items()):
            row = students[person]
            is_new_override = (row.excused or row.override is not None) and not any(
                str(grade) == exported for exported, _ in row.exports
            )
            if _has_foreign_grade(person, row, grade, column) and not is_new_override:
                reason = "the roster has a grade that retrylab did not give. To replace it, "
                omitted[reason + "enter an override or pass --force-export"].append(row.name)
                del grades[person]
    if is_canvas:
        for group, members in _find_canvas_groups(students).items():
            warn(f"Canvas gives the grade of the group {group!r} to all of its members.")
            if not force and len(set(_list_group_grades(members, grades, column))) > 1:
                reason = "their group's members have different grades. Set the assignment to "
                reason += "assign grades individually, and pass --force-export"
                for person in members:
                    if grades.get(person, EXCUSED) != EXCUSED:
                        omitted[reason].append(person.student.label)
                        del grades[person]
    for reason, names in omitted.items():
        warn(f"Not exported: {join_names(names)}, because {reason}.")
    return grades


def _has_foreign_grade(person: Person, row: Submission, grade: _Grade, column: GradeColumn) -> bool:
    """Return whether `person` has a roster grade in `column` that conflicts with `grade`.

    A grade that a previous export of `row` wrote or replaced is not a conflict.
    """
    current = person.get_grade(column.heading)
    own_grades = [str(grade), *(exported for exported, _ in row.exports)]
    return bool(current) and _normalize_grade(current) not in map(_normalize_grade, own_grades)


def _normalize_grade(text: str) -> _Grade:
    number = parse_number(text.removesuffix("%"))
    return text.upper() if number is None else round(number, 2)


def _find_canvas_groups(students: Mapping[Person, Submission]) -> dict[str, list[Person]]:
    """Return the Canvas groups among `students`, detected from their filenames.

    Canvas names a group's file after the group, and an individual's file after the student.
    """
    groups = defaultdict(list)
    for person, row in students.items():
        if (
            row.student
            and row.student.platform == "Canvas"
            and row.student.name
            and not row.missing
        ):
            uploader = fold_name(row.student.name)
            name_words = split_words(person.student.name)
            is_own_name = all(word in uploader for word in name_words) or any(
                word in uploader for word in name_words if len(word) > 2
            )
            if not is_own_name or uploader == fold_name(person.group):
                groups[row.student.name].append(person)
    return groups


def _list_group_grades(
    members: list[Person], grades: Mapping[Person, _Grade], column: GradeColumn
) -> Iterator[_Grade]:
    """Yield the intended grade of each of `members`, except excusals, which are individual."""
    for person in members:
        grade = grades.get(person, _normalize_grade(person.get_grade(column.heading)))
        if grade not in ("", EXCUSED):
            yield grade


def _render_moodle_cells(
    person: Person, row: Submission, feedback_heading: str, tracks_exports: bool
) -> dict[str, str]:
    cells = {_MODIFIED: person.cells.get(_MODIFIED, "-")}
    # Moodle skips a row whose grade changed after this time. That protects a manual change, but
    # our own import is a change too, so a row that differs from an earlier export gets a new time.
    if len(row.exports) > 1 or not tracks_exports:
        cells[_MODIFIED] = datetime.now(UTC).isoformat(timespec="seconds")
    if row.comment and row.comment != person.cells.get(feedback_heading):
        # Moodle stores feedback as HTML. An entity also keeps a leading "=" from being a formula.
        feedback = html.escape(row.comment.strip(), quote=False).replace("\n", "<br>")
        cells[feedback_heading] = re.sub(r"^[=+@-]", lambda sign: f"&#{ord(sign[0])};", feedback)
    return cells
