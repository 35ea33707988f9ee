"""Detection of a roster's header row, which never misclassifies a student row as the header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from retrylab.grading.submissions.names import fold_name
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.table import Row, parse_rows

__all__ = ["get_role", "parse_roster_table"]

# The pattern of each kind of heading, without case, spaces or punctuation.
_ROLES = {
    "first": "(first|given|fore)names?|first",
    "last": "(last|family|sur)names?|last",
    "name": "(student|full|display|sortable)?names?|students?",
    "group": "(group|team)(name)?",
    "id": "(student|sisuser|sislogin|user|login|net|uni|orgdefined|canvas|s|u)?id(number|entifier)?"
    "|(student|matriculation)(number|no)|(github)?(username|login)|user|github"
    "|(student)?e?mail(address)?",
}
_NAME_LIKE_HEADINGS = {"sid", "uid", "first", "last"}
"""Headings that are also names or usernames."""


def get_role(heading: str) -> str:
    """Return the role of the column `heading`, such as "id", or "" if it is unrecognized."""
    return next(
        (role for role, form in _ROLES.items() if re.fullmatch(form, fold_name(heading))), ""
    )


def parse_roster_table(
    path: Path, text: str, header_line: int | None
) -> tuple[list[str], list[Row]]:
    """Parse the roster `text`, and return its headings (possibly empty) and its data rows.

    Raise `UnreadableFileError`, naming `path`, if the table or `header_line` is invalid.
    """
    rows = parse_rows(path, text, lambda cells: len(_find_headings(cells)))
    rows = [row for row in rows if not row.cells[0].startswith("# ")]
    if header_line is None:
        header_line = _detect_header_line(path, rows)
    if not header_line:
        if len(rows) == 1 and len(rows[0].cells) > 1:
            raise UnreadableFileError(
                f"The roster {path.name} has only one line. Put each student on a separate line."
            )
        return [], rows
    rows = [row for row in rows if row.line >= header_line]
    if not rows or rows[0].line != header_line:
        raise UnreadableFileError(
            f"--header-line must be the line number of a row in {path.name}, got {header_line}."
        )
    headings = rows[0].cells
    if len(headings) == 1:
        return headings, rows[1:]
    body = [row for row in rows if row.cells != headings]
    for row in body:
        if any(row.cells[len(headings) :]):
            raise UnreadableFileError(
                f"{path.name}, line {row.line}, has more cells than the header. Put quotes around "
                "text that contains the delimiter."
            )
        row.cells.extend([""] * (len(headings) - len(row.cells)))
    return headings, body


def _find_headings(cells: Sequence[str]) -> set[str]:
    return {fold_name(cell) for cell in cells if get_role(cell)}


def _detect_header_line(path: Path, rows: Sequence[Row]) -> int:
    """Return the line number of the header in `rows`, or 0 if all rows are student rows."""
    for index, row in enumerate(rows):
        headings = _find_headings(row.cells)
        if len(headings) < 2 and not headings - _NAME_LIKE_HEADINGS:
            if index == 0 and headings and _is_heading_of_numeric_column(rows):
                return row.line
            continue
        is_below_title = all(_count_cells(above) < _count_cells(row) for above in rows[:index])
        if index == 0 or (len(headings) > 1 and is_below_title):
            return row.line
        raise _build_ambiguity_error(path, row)
    # Unknown headings would be the only row with no digit and no email address.
    has_id = [bool(re.search(r"[@\d]", "".join(row.cells))) for row in rows]
    if len(rows) > 2 and len(rows[0].cells) > 1 and not has_id[0] and all(has_id[1:]):
        raise _build_ambiguity_error(path, rows[0])
    return 0


def _is_heading_of_numeric_column(rows: Sequence[Row]) -> bool:
    """Return whether `rows` start with a recognized heading above only numeric student IDs."""
    index = next(index for index, cell in enumerate(rows[0].cells) if get_role(cell))
    cells = ["".join(row.cells[index : index + 1]) for row in rows[1:]]
    return bool(cells) and all(re.fullmatch(r"\D?\d+", cell) for cell in cells)


def _count_cells(row: Row) -> int:
    return sum(map(bool, row.cells))


def _build_ambiguity_error(path: Path, row: Row) -> UnreadableFileError:
    text = ", ".join(row.cells)
    return UnreadableFileError(
        f"{path.name}, line {row.line}, may be a header or a student: {text!r:.60}. "
        f"Pass --header-line {row.line} if it is the header, or --header-line 0 if there is none."
    )
