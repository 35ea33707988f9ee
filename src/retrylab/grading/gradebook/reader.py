"""Read records and worksheets of any version, and join them into one record."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from retrylab.grading.exercises.catalog import CatalogEntry
from retrylab.grading.gradebook.edits import Preference, apply_edits
from retrylab.grading.gradebook.merge import apply_roster, merge_rows
from retrylab.grading.gradebook.migration import (
    migrate_native_layout,
    migrate_notes,
    migrate_platform_layout,
)
from retrylab.grading.gradebook.record import Record, parse_record
from retrylab.grading.gradebook.recovery import recover_rows
from retrylab.grading.gradebook.worksheet import Worksheet, parse_worksheet
from retrylab.grading.reports.labels import join_names
from retrylab.grading.results import Submission
from retrylab.grading.submissions.class_directory import SubmissionIdentifier
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.roster import Roster
from retrylab.grading.submissions.table import read_text

__all__ = ["RecordReader", "has_content"]


def has_content(path: Path | None) -> bool:
    return path is not None and path.is_file() and path.stat().st_size > 0


@dataclass(frozen=True)
class RecordReader:
    """A reader of gradebook records and worksheets.

    Its methods raise `UnreadableFileError` or `AmbiguousInputError` if a grade could be lost or
    misassigned.
    """

    entries: Mapping[str, CatalogEntry]
    identifier: SubmissionIdentifier
    prefer: Preference
    warn: Callable[[str], None]
    _parsed_records: dict[Path, tuple[bytes, Record]] = field(default_factory=dict, init=False)
    """The digest and record that each path had when it was last read."""

    def read_record(self, path: Path) -> Record:
        """Read the record at `path`. It is parsed again only if its content has changed."""
        text = read_text(path)
        digest = sha256(text.encode()).digest()
        cached = self._parsed_records.get(path)
        if cached and cached[0] == digest:
            return cached[1]
        record = parse_record(path, text, self.entries)
        rows = self._identify_students(list(map(migrate_notes, record.rows)))
        record = replace(record, rows=rows)
        self._parsed_records[path] = digest, record
        return record

    def read_worksheet(self, path: Path, rows: Sequence[Submission] = ()) -> Worksheet:
        """Read the worksheet at `path`, comparing a format 1 file with the record's `rows`."""
        text = read_text(path)
        exercise_names = {*self.entries, *(v.name for row in rows for v in row.exercises)}
        worksheet = parse_worksheet(path, text, exercise_names)
        if worksheet and "checksum" not in worksheet.headings:
            worksheet = migrate_native_layout(worksheet, rows, exercise_names)
        worksheet = worksheet or migrate_platform_layout(path, text, rows)
        if not worksheet:
            raise UnreadableFileError(
                f"{path} is not a worksheet that --csv wrote, and was left unchanged. Pass another "
                "path to --csv."
            )
        return worksheet

    def recover_record(self, worksheet: Worksheet) -> Record:
        rows = self._identify_students(recover_rows(worksheet, self.entries))
        return Record(rows, worksheet.roster.text if worksheet.roster else "")

    def find_worksheet(self, record_path: Path, record: Record) -> Worksheet | None:
        """Return the worksheet last written from `record` at `record_path`, if it still exists."""
        path = record_path.parent / record.worksheet
        if not (record.worksheet and has_content(path)):
            return None
        worksheet = self.read_worksheet(path, record.rows)
        return worksheet if set(worksheet.exercise_names) <= set(record.exercise_names) else None

    def read_source(self, path: Path, own_worksheet_path: Path | None) -> Record:
        """Read the --update file at `path`, and apply the edits in its worksheet.

        The edits are not applied if that worksheet is `own_worksheet_path`, which this run writes.
        """
        worksheet: Worksheet | None
        if path.suffix.lower() == ".csv":
            worksheet = self.read_worksheet(path)
            record = self.recover_record(worksheet)
            if worksheet.roster:
                raise UnreadableFileError(
                    f"{path.name} has no verdicts. Pass its JSON record to --update."
                )
            if not self.entries.keys() >= set(worksheet.exercise_names):
                raise UnreadableFileError(
                    f"{path.name} has exercises with unknown points. Pass --exercises."
                )
        else:
            record = self.read_record(path)
            worksheet = self.find_worksheet(path, record)
        if (
            own_worksheet_path
            and worksheet
            and worksheet.path.resolve() == own_worksheet_path.resolve()
        ):
            return record
        if not worksheet:
            return record
        return apply_edits(record, worksheet, self.prefer, self.warn)

    def join_records(self, records: Sequence[Record], roster: Roster | None) -> Record:
        """Merge `records` into the first record, using the student labels of `roster`."""
        joined = Record(tracks_exports=True)
        for record in records:
            rows = apply_roster(record.rows, roster, self.identifier) if roster else record.rows
            digests = {row.name: row.digest for row in joined.rows if not row.missing}
            repeated_names = [
                row.name
                for row in rows
                if not row.missing and digests.get(row.name, row.digest) != row.digest
            ]
            if repeated_names:
                self.warn(
                    f"Treated as one student in several records: {join_names(repeated_names)}"
                )
            new_rows = [row for row in record.added_rows if row not in joined.added_rows]
            joined = Record(
                rows=merge_rows(joined.rows, rows, force=False),
                column=joined.column or record.column,
                max_points=joined.max_points or record.max_points,
                added_headings=tuple(dict.fromkeys(joined.added_headings + record.added_headings)),
                added_rows=(*joined.added_rows, *new_rows),
                tracks_exports=joined.tracks_exports and record.tracks_exports,
            )
        return joined

    def _identify_students(self, rows: Sequence[Submission]) -> tuple[Submission, ...]:
        return tuple(row if row.student else self.identifier.identify_row(row) for row in rows)
