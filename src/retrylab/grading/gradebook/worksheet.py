"""The worksheet's CSV format, which has one row per student and a fixed column layout.

Each row's `checksum` cell lists the hash of every cell as it was written. A cell whose hash is not
listed has been edited, regardless of the file's age or the program that saved it.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from hashlib import sha256
from itertools import count, zip_longest
from pathlib import Path

from retrylab.grading.gradebook.inputs import get_inputs
from retrylab.grading.gradebook.record import Record
from retrylab.grading.reports.labels import LABELS, UNGRADED, describe_missing_score
from retrylab.grading.reports.spreadsheet import encode_csv, escape_formula
from retrylab.grading.results import Submission
from retrylab.grading.submissions.names import fold_name
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.roster import Roster
from retrylab.grading.submissions.table import parse_number, parse_rows, unescape_cell

__all__ = [
    "FIXED_HEADINGS",
    "Worksheet",
    "format_notes",
    "hash_cell",
    "hash_roster_cell",
    "hash_score",
    "parse_worksheet",
    "render_worksheet",
]

_LEADING_HEADINGS = ("student", "score", "max_score", "percent", "ungraded")
_TRAILING_HEADINGS = ("path", "notes", "late", "handed_in", "override", "comment", "checksum")
FIXED_HEADINGS = _LEADING_HEADINGS + _TRAILING_HEADINGS
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,5})(\.\d{1,4})?", re.ASCII)
_MAX_NOTES_LENGTH = 30_000
"""Excel truncates a cell at 32,767 characters, which would read as an edit."""


@dataclass(frozen=True)
class Worksheet:
    path: Path
    headings: Sequence[str]
    rows: Sequence[Mapping[str, str]]
    exercise_names: Sequence[str]
    roster: Roster | None = None
    """Only for a file of version 0.1 in a platform's layout, like the next two fields."""
    column: str = ""
    exported_grades: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def added_headings(self) -> list[str]:
        native_headings = {*FIXED_HEADINGS, *self.exercise_names}
        return [heading for heading in self.headings if heading not in native_headings]


def hash_cell(heading: str, value: object) -> str:
    """Hash `value` under `heading`, ignoring spreadsheet reformatting such as 2.5 to "2,50"."""
    text = unescape_cell(escape_formula(str(value)))
    number = parse_number(text)
    canonical_value = text if number is None else number
    return sha256(ascii((heading, canonical_value)).encode()).hexdigest()[:7]


def hash_score(heading: str, value: object) -> str:
    """Hash the computed score `value` under `heading`.

    The hash differs from that of the same value in an added column.
    """
    return hash_cell(f"score of {heading}", str(value).removesuffix("%"))


def hash_roster_cell(heading: str, value: str) -> str:
    """Return the hash of the roster's `value` under `heading`.

    It differs from the hash of the same value entered by an instructor.
    """
    return hash_cell(f"roster's {heading}", value)


def render_worksheet(record: Record, roster: Roster | None = None) -> bytes:
    """Return the worksheet for `record`, with the columns of `roster` if it is a plain list."""
    native_headings = [*_LEADING_HEADINGS, *record.exercise_names, *_TRAILING_HEADINGS]
    rows = [_render_row(row, roster, native_headings) for row in record.rows]
    rows += [dict(cells) for cells in record.added_rows]
    filled_headings = [heading for cells in rows for heading in cells if cells[heading] != ""]
    headings = list(dict.fromkeys([*native_headings, *record.added_headings, *filled_headings]))
    table = [[cells.get(heading, "") for heading in headings] for cells in rows]
    return encode_csv([headings, *table], quoting=csv.QUOTE_NONNUMERIC)


def _render_row(
    row: Submission, roster: Roster | None, native_headings: Collection[str]
) -> dict[str, object]:
    percent = round(row.percent, 1) if row.has_grade else describe_missing_score(row) or UNGRADED
    scores: dict[str, object] = {
        "score": describe_missing_score(row) or row.score,
        "max_score": row.max_score,
        "percent": percent,
    }
    if not row.missing:
        for verdict in row.exercises:
            scores[verdict.name] = verdict.score if verdict.is_graded else LABELS[verdict.status]

    editable: dict[str, object] = {}
    for heading, value in get_inputs(row).items():
        if heading in ("override", "comment") or heading not in native_headings:
            # A number is written unquoted, and a negative one needs no formula escape.
            editable[heading] = Decimal(value) if _NUMBER.fullmatch(value) else value
    editable["notes"] = format_notes(row)
    editable["late"] = row.late
    from_roster = {}
    if roster and not roster.platform:
        for person in roster.list_people_by_label(row.name):
            from_roster = {
                heading: value
                for heading, value in person.cells.items()
                if heading and heading not in (*native_headings, *editable)
            }

    hashes = [hash_score(heading, value) for heading, value in scores.items()]
    hashes += [hash_roster_cell(heading, value) for heading, value in from_roster.items()]
    hashes += [hash_cell(heading, value) for heading, value in editable.items() if value != ""]
    return {
        "student": row.name,
        "ungraded": len(row.ungraded_verdicts),
        "path": row.path,
        "handed_in": row.attempt if row.attempt[:1].isdigit() else "",
        "checksum": " ".join(["v2", *hashes]),
        **scores,
        **from_roster,
        **editable,
    }


def format_notes(row: Submission) -> str:
    notes = [
        *row.instructor_notes,
        *(verdict.message for verdict in row.ungraded_verdicts),
        *row.warnings,
    ]
    notes += [warning for verdict in row.exercises for warning in verdict.warnings]
    return " | ".join(dict.fromkeys(notes)).replace("\n", " ")[:_MAX_NOTES_LENGTH]


def parse_worksheet(path: Path, text: str, known_exercises: Collection[str]) -> Worksheet | None:
    """Parse `text` as a worksheet that a spreadsheet may have saved, or return None if it is not.

    Rows above the header become added rows. Raise `UnreadableFileError`, naming `path`, if the
    worksheet is malformed.
    """
    fixed_names = {fold_name(heading) for heading in FIXED_HEADINGS}

    def count_headings(cells: Sequence[str]) -> int:
        return len(fixed_names.intersection(map(fold_name, cells)))

    table = parse_rows(path, text, count_headings, strict=True)
    for header in table:
        names = set(map(fold_name, header.cells))
        if "student" in names and ("checksum" in names or {"maxscore", "ungraded"} <= names):
            break
    else:
        return None
    body = [row for row in table if row.cells != header.cells]
    for row in body:
        if any(row.cells[len(header.cells) :]):
            raise UnreadableFileError(
                f"{path.name}, line {row.line}, has more cells than the header. Add a heading for "
                "each column, and put quotes around text that contains the delimiter."
            )
    headings = _make_headings_unique(header.cells, [*FIXED_HEADINGS, *known_exercises])
    rows = [dict(zip_longest(headings, row.cells[: len(headings)], fillvalue="")) for row in body]
    headings = [
        heading
        for heading, original in zip(headings, header.cells, strict=True)
        if original or any(cells[heading] for cells in rows)
    ]
    exercise_names = [
        heading
        for heading in headings
        if heading not in FIXED_HEADINGS
        and any(hash_score(heading, cells[heading]) in cells.get("checksum", "") for cells in rows)
    ]
    return Worksheet(path, headings, rows, exercise_names)


def _make_headings_unique(originals: Sequence[str], native_headings: Sequence[str]) -> list[str]:
    """Return `originals` with empty and duplicate headings numbered.

    A heading that matches one of `native_headings` after `fold_name` is normalized to it.
    """
    spellings = {
        fold_name(heading): heading for heading in native_headings if heading not in originals
    }
    headings: list[str] = []
    for number, original in enumerate(originals, 1):
        heading = spellings.pop(fold_name(original), original) or f"column {number}"
        if heading in headings:
            numbered = (f"{heading} ({suffix})" for suffix in count(2))
            heading = next(name for name in numbered if name not in (*headings, *originals))
        headings.append(heading)
    return headings
