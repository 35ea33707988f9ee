"""Apply a worksheet's edits to the record, as a three-way merge against each row's checksum."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from retrylab.grading.gradebook.inputs import WITHDRAW, get_inputs, parse_input, set_inputs
from retrylab.grading.gradebook.record import Record
from retrylab.grading.gradebook.worksheet import (
    FIXED_HEADINGS,
    Worksheet,
    hash_cell,
    hash_roster_cell,
    hash_score,
)
from retrylab.grading.results import Submission
from retrylab.grading.submissions.class_directory import AmbiguousInputError
from retrylab.grading.submissions.notebook import UnreadableFileError

__all__ = ["Preference", "apply_edits", "match_worksheet_rows"]

Preference = Literal["worksheet", "record"] | None
"""The value of --prefer: which side wins where both have changed."""
_Cells = Mapping[str, str]


def apply_edits(
    record: Record, worksheet: Worksheet, prefer: Preference, warn: Callable[[str], None]
) -> Record:
    """Return `record` with the edits in `worksheet` applied, reporting warnings to `warn`.

    `prefer` selects the side that takes precedence in a conflict. Raise `AmbiguousInputError` for
    an unresolved conflict, and `UnreadableFileError` for an invalid cell.
    """
    filename = worksheet.path.name
    worksheet_rows = list(_restore_added_rows(worksheet.rows, record.added_rows))
    rows = list(record.rows)
    added_rows = []
    for cells, index in zip(
        worksheet_rows, match_worksheet_rows(rows, worksheet_rows), strict=True
    ):
        if index is not None:
            editor = _RowEditor(rows[index], cells, filename, prefer, warn)
            rows[index] = editor.apply_row_edits(record.exercise_names)
        elif cells.get("override", "").lower() != WITHDRAW:
            added_rows.append({heading: value for heading, value in cells.items() if value})
            if cells.get("override"):
                warn(
                    f"The row {cells.get('student', '')!r} of {filename} has an override but "
                    "matches no student. It is kept, and is not exported."
                )
    for index, row in enumerate(rows):
        grades = worksheet.exported_grades.get(row.name, ())
        exports = dict.fromkeys([*row.exports, *((grade, "") for grade in grades)])
        rows[index] = replace(row, exports=tuple(exports))
    return replace(
        record,
        rows=tuple(rows),
        added_rows=tuple(added_rows),
        added_headings=tuple(worksheet.added_headings),
    )


def _restore_added_rows(current: Sequence[_Cells], stored: Sequence[_Cells]) -> Iterator[_Cells]:
    """Yield all rows in `current`, and then the added rows in `stored` that `current` lacks."""
    yield from current
    remaining = Counter((cells["student"], bool(cells.get("checksum"))) for cells in current)
    for cells in stored:
        key = cells.get("student", ""), bool(cells.get("checksum"))
        if remaining[key]:
            remaining[key] -= 1
        else:
            yield cells


def match_worksheet_rows(
    rows: Sequence[Submission], worksheet_rows: Sequence[_Cells]
) -> list[int | None]:
    """Return, for each of `worksheet_rows`, the index of its student in `rows`, or None.

    The matching keys are tried in order. The fallback keys match a row that a roster or a
    spreadsheet renamed.
    """

    def get_keys(name: str, label: str, path: str) -> tuple[object, ...]:
        return (name, path), name, hash_cell("student", name), label, path

    row_keys = [
        get_keys(row.name, row.student.label if row.student else "", row.path) for row in rows
    ]
    worksheet_keys = [
        get_keys(cells.get("student", ""), cells.get("student", ""), cells.get("path", ""))
        for cells in worksheet_rows
    ]
    matches: list[int | None] = [None] * len(worksheet_rows)
    for rank in range(len(get_keys("", "", ""))):
        matched = set(matches)
        candidates = defaultdict(list)
        for index, keys in enumerate(row_keys):
            if keys[rank] and index not in matched:
                candidates[keys[rank]].append(index)
        for position, keys in enumerate(worksheet_keys):
            if matches[position] is None and len(candidates[keys[rank]]) == 1:
                [matches[position]] = candidates[keys[rank]]
    return matches


class _RowEditor:
    """Merges one worksheet row into its student's row of the record."""

    def __init__(
        self,
        row: Submission,
        cells: _Cells,
        filename: str,
        prefer: Preference,
        warn: Callable[[str], None],
    ) -> None:
        self._row = row
        self._cells = dict(cells)
        self._hashes = set(cells.get("checksum", "").split())
        self._location = f"{filename}, row {row.name}"
        self._prefer = prefer
        self._warn = warn

    def apply_row_edits(self, exercise_names: Sequence[str]) -> Submission:
        self._reject_edited_scores(["score", "max_score", "percent", *exercise_names])
        for heading in filter(self._is_cell_edited, ("notes", "late")):
            destination = f"instructor_{heading}"
            texts = [self._cells.get(destination), self._cells[heading]]
            self._cells[destination] = " | ".join(filter(None, texts))
            self._warn(f"{self._location}: the text in {heading} was moved to {destination}.")
        computed_headings = {*FIXED_HEADINGS, *exercise_names} - {"override", "comment"}
        inputs = get_inputs(self._row)
        for heading, text in self._cells.items():
            is_from_roster = hash_roster_cell(heading, text) in self._hashes
            if heading not in computed_headings and not is_from_roster:
                value = self._merge_cell(heading, inputs.get(heading))
                if value is not None:
                    inputs[heading] = value
        return set_inputs(self._row, inputs)

    def _has_matching_checksum(self, heading: str, value: str) -> bool:
        return hash_cell(heading, value) in self._hashes

    def _is_cell_edited(self, heading: str) -> bool:
        text = self._cells.get(heading, "")
        return bool(text) and not self._has_matching_checksum(heading, text)

    def _reject_edited_scores(self, headings: Sequence[str]) -> None:
        if self._prefer == "record" or self._is_cell_edited("override"):
            return
        for heading in headings:
            text = self._cells.get(heading, "")
            if text and hash_score(heading, text) not in self._hashes:
                raise AmbiguousInputError(
                    f"{self._location}: {heading} is computed, and was changed to {text!r:.40}. "
                    "Enter the grade in the override column, or pass --prefer record to discard "
                    "the change."
                )

    def _merge_cell(self, heading: str, stored: str | None) -> str | None:
        """Return the three-way merge of the worksheet cell under `heading` with `stored`.

        `stored` is the value in the record, or None if it was never set.
        """
        text = self._cells[heading]
        is_record_unchanged = not stored or self._has_matching_checksum(heading, stored)
        if not text:
            if not (stored and is_record_unchanged):
                return stored
            if heading not in FIXED_HEADINGS:
                return ""
            self._warn(f"{self._location}: the {heading} was kept. To remove it, enter {WITHDRAW}.")
            return stored
        try:
            value = parse_input(heading, text)
        except ValueError as error:
            raise UnreadableFileError(f"{self._location}: invalid cell: {error}.") from None
        if stored is None:
            return value
        if hash_cell(heading, value) == hash_cell(heading, stored):
            return stored
        if not self._is_cell_edited(heading):
            self._warn(f"{self._location}: {heading} {text!r} is outdated. It is now {stored!r}.")
            return stored
        if is_record_unchanged or self._prefer == "worksheet":
            return value
        if self._prefer == "record":
            return stored
        raise AmbiguousInputError(
            f"{self._location}: conflicting values for {heading}: {text!r} in the worksheet and "
            f"{stored!r} in the record. Pass --prefer worksheet or --prefer record."
        )
