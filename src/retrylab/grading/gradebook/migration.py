"""Migration of the gradebook files that version 0.1 wrote.

A version 0.1 CSV file has no checksums. Its original values are recovered from redundant cells: the
percentage in retrylab's layout, and the first note in a platform's layout. No other module reads
those cells.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from retrylab.grading.gradebook.edits import match_worksheet_rows
from retrylab.grading.gradebook.inputs import EXCUSED, WITHDRAW, get_inputs
from retrylab.grading.gradebook.worksheet import (
    FIXED_HEADINGS,
    Worksheet,
    format_notes,
    hash_cell,
    hash_score,
)
from retrylab.grading.reports.labels import NO_SUBMISSION, UNFINISHED
from retrylab.grading.reports.spreadsheet import encode_csv
from retrylab.grading.results import UNLISTED, Submission, round_points
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.roster import Roster
from retrylab.grading.submissions.table import parse_number

__all__ = ["migrate_notes", "migrate_native_layout", "migrate_platform_layout"]

_ROUNDING_TOLERANCE = 0.02
_OVERRIDE_NOTE = "Overridden. The checks give"
_GRADE_NOTE = re.compile(r"Mark (?P<grade>\S+) (?:for (?P<score>\S+) )?[^|]*?of (?P<max>\d+)")
_GENERATED_NOTE = re.compile(rf"{_GRADE_NOTE.pattern}|{_OVERRIDE_NOTE} \S+")


def migrate_notes(row: Submission) -> Submission:
    """Return `row` with the two states that version 0.1 stored as notes moved to their fields."""
    reasons = [note for note in row.notes if note.startswith("Not regraded")]
    return replace(
        row,
        notes=tuple(note for note in row.notes if note not in (UNLISTED, *reasons)),
        not_regraded=row.not_regraded or " ".join(reasons),
        unlisted=row.unlisted or UNLISTED in row.notes,
    )


def migrate_native_layout(
    worksheet: Worksheet, rows: Sequence[Submission], known_exercises: Collection[str]
) -> Worksheet:
    """Add checksums to `worksheet`, and move each manually edited score to `override`."""
    headings = list(worksheet.headings)
    first_index = headings.index("ungraded") if "ungraded" in headings else 0
    last_index = headings.index("path") if "path" in headings else 0
    exercise_names = [heading for heading in headings if heading in known_exercises]
    if not (exercise_names or rows):  # The file that defines them was not given.
        exercise_names = [h for h in headings[first_index:last_index] if h not in FIXED_HEADINGS]
    worksheet = replace(worksheet, exercise_names=exercise_names)
    migrated = []
    for cells, index in zip(
        worksheet.rows, match_worksheet_rows(rows, worksheet.rows), strict=True
    ):
        if index is not None or cells.get("path") or NO_SUBMISSION in cells.get("notes", ""):
            cells = _migrate_row(cells, None if index is None else rows[index], worksheet)
        migrated.append(cells)
    return replace(worksheet, rows=migrated)


def _migrate_row(
    cells: Mapping[str, str], row: Submission | None, worksheet: Worksheet
) -> dict[str, str]:
    max_score = parse_number(cells.get("max_score", ""))
    percent = parse_number(cells.get("percent", "").removesuffix("%"))

    def matches_percent(value: float | None) -> bool:
        if value is None or percent is None or not max_score:
            return False
        return abs(100 * value / max_score - percent) < 0.06

    score = parse_number(cells.get("score", ""))
    total = round_points(sum(parse_number(cells[name]) or 0 for name in worksheet.exercise_names))
    override = cells.get("override", "")
    notes = cells.get("notes", "").split(" | ")
    was_overridden = any(note.startswith(_OVERRIDE_NOTE) for note in notes)
    is_override_unedited = was_overridden and matches_percent(parse_number(override))
    score_headings = ["score", "max_score", "percent", *worksheet.exercise_names]
    if was_overridden and not override:
        override = WITHDRAW
    elif not override or is_override_unedited:
        if score is not None and not matches_percent(score):
            override = cells["score"]
        elif not override and worksheet.exercise_names and total != (score or 0):
            if row and total == row.earned_points:
                override = cells["score"]
            elif total > (score or 0) or cells.get("ungraded") == "0":
                override = str(total)
        elif not override and row and score not in (None, row.score, row.earned_points):
            score_headings.remove("score")  # Edited in every cell, or outdated: the merge asks.

    migrated = {**cells, "override": override, "notes": _remove_generated_notes(cells, row)}
    hashes = [hash_score(heading, cells.get(heading, "")) for heading in score_headings]
    hashes.append(hash_cell("late", row.late if row else cells.get("late", "")))
    if not row:  # `recover_rows` stores these notes.
        hashes.append(hash_cell("notes", migrated["notes"]))
    if is_override_unedited:
        hashes.append(hash_cell("override", cells["override"]))
    if row and was_overridden and matches_percent(row.override):
        hashes.append(hash_cell("override", row.override))
    if row:  # In format 1, the CSV's added columns always won.
        inputs = get_inputs(row)
        hashes += [hash_cell(name, inputs[name]) for name in row.columns if cells.get(name)]
    return migrated | {"checksum": " ".join(["v2", *hashes])}


def _remove_generated_notes(cells: Mapping[str, str], row: Submission | None) -> str:
    """Return the `notes` value in `cells` without the text generated from the record's `row`."""
    generated = {NO_SUBMISSION, UNFINISHED}
    if row:
        generated.update([row.late, *format_notes(row).replace("\t", " ").split(" | ")])
    return " | ".join(
        note
        for note in cells.get("notes", "").split(" | ")
        if note not in generated and not _GENERATED_NOTE.fullmatch(note)
    )


def migrate_platform_layout(
    path: Path, text: str, stored_rows: Sequence[Submission]
) -> Worksheet | None:
    """Split the CSV `text` of `path` into a roster and a worksheet.

    Return None if version 0.1 did not write the file.
    """
    try:
        source = Roster(path, text)
    except UnreadableFileError:
        return None
    platform = source.platform
    if not (platform and "override" in source.headings):
        return None
    column = next(iter(source.assignments), source.headings[source.headings.index("override") - 1])
    roster_headings = [
        heading
        for heading in source.headings
        if re.fullmatch(platform.own_columns, heading) or heading in (column, platform.last_column)
    ]
    own_headings = {*roster_headings, "override", "comment", "notes"}
    added_headings = [heading for heading in source.headings if heading not in own_headings]
    rows, exported_grades = [], {}
    stored_rows_by_name = {row.name: row for row in stored_rows}
    for person in source.people:
        cells = person.cells
        stored_row = stored_rows_by_name.get(person.student.label)
        row = {heading or "column": cells[heading] for heading in added_headings}
        row |= {"student": person.student.label, "override": cells["override"]}
        row["comment"] = cells.get(platform.feedback_column) or cells.get("comment", "")
        row["notes"] = _remove_generated_notes(cells, stored_row)
        hashes = ["v2"]
        if NO_SUBMISSION in cells.get("notes", ""):
            row["score"] = NO_SUBMISSION
            hashes.append(hash_score("score", NO_SUBMISSION))
        written = _GRADE_NOTE.match(cells.get("notes", ""))
        written_override = ""
        if written and written["score"]:
            exported_grades[person.student.label] = [written["grade"]]
            if _OVERRIDE_NOTE in cells["notes"]:
                written_override = written["score"]
                hashes.append(hash_cell("override", written_override))
                row["override"] = row["override"] or WITHDRAW
        grade = cells[column]
        is_override_edited = hash_cell("", cells["override"]) not in (
            hash_cell("", ""),
            hash_cell("", written_override),
        )
        if grade.upper() == EXCUSED:
            row["override"] = EXCUSED
        elif written and grade and hash_cell("", grade) != hash_cell("", written["grade"]):
            exported_grades.setdefault(person.student.label, []).append(grade)
            if not is_override_edited:
                row["override"] = _convert_grade_to_score(
                    grade, int(written["max"]), source.get_max_points(column)
                )
        elif stored_row and grade and not (written or cells["override"]):
            # The note was overwritten, so the record is the only source of the written grade.
            score = _convert_grade_to_score(
                grade, stored_row.max_score, source.get_max_points(column)
            )
            number = parse_number(score)
            if number is None or abs(number - stored_row.score) > _ROUNDING_TOLERANCE:
                row["override"] = score
        rows.append(row | {"checksum": " ".join(hashes)})

    table = [source.points_possible] if source.points_possible else []
    table += [person.cells for person in source.people]
    lines = [[cells[heading] for heading in roster_headings] for cells in table]
    roster_text = encode_csv([roster_headings, *lines], quoting=csv.QUOTE_MINIMAL, encoding="utf-8")
    for cells in source.other_rows:
        filled = {heading: cell for heading, cell in cells.items() if heading != source.headings[0]}
        rows.append(filled | {"student": cells[source.headings[0]]})
    roster = Roster(path, roster_text.decode())
    return Worksheet(path, added_headings, rows, [], roster, column, exported_grades)


def _convert_grade_to_score(grade: str, max_score: int, max_points: float | None) -> str:
    """Rescale `grade` from `max_points` to `max_score`.

    Non-numeric text is left for the merge to validate.
    """
    number = parse_number(grade)
    if number is None:
        return grade
    return str(round_points(number * max_score / (max_points or max_score)))
