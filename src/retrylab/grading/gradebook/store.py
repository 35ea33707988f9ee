"""Updates of the record, the worksheet and the export that preserve concurrent changes.

Data that was read before grading is never written back. Each save acquires a lock, rereads the
files, and merges the run's rows into them.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from retrylab.grading.atomic import write_file_atomically
from retrylab.grading.gradebook.edits import apply_edits
from retrylab.grading.gradebook.grade_column import select_column
from retrylab.grading.gradebook.inputs import get_inputs
from retrylab.grading.gradebook.matching import list_dropped_students
from retrylab.grading.gradebook.merge import apply_roster, merge_rows
from retrylab.grading.gradebook.platform_export import render_export
from retrylab.grading.gradebook.reader import RecordReader, has_content
from retrylab.grading.gradebook.record import Record, write_record
from retrylab.grading.gradebook.worksheet import Worksheet, render_worksheet
from retrylab.grading.reports.labels import join_names
from retrylab.grading.results import Submission
from retrylab.grading.submissions.class_directory import AmbiguousInputError
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.roster import Roster

__all__ = ["Gradebook", "Options"]


@dataclass(frozen=True)
class Options:
    """The gradebook's command-line options."""

    record_path: Path | None = None
    worksheet_path: Path | None = None
    export_path: Path | None = None
    update_paths: Sequence[Path] = ()
    roster_path: Path | None = None
    header_line: int | None = None
    column: str | None = None
    max_points: float | None = None
    force_export: bool = False
    is_class: bool = False
    force_regrade: bool = False
    """The submissions were named one by one, so each replaces even a later attempt."""


class Gradebook:
    """The record, worksheet and export files of one grading run.

    The constructor and `preview_record` raise `UnreadableFileError` or `AmbiguousInputError` for
    invalid or conflicting files.
    """

    def __init__(self, options: Options, reader: RecordReader) -> None:
        self._options, self._reader = options, reader
        self._record_path = options.record_path
        self.worksheet_path = options.worksheet_path
        self.written_paths: list[Path] = []
        self._titles: Sequence[str] = ()
        self._replaces_files = not options.is_class
        self._had_files = has_content(self._record_path) or has_content(self.worksheet_path)
        self.roster = None
        if options.roster_path:
            self.roster = Roster(options.roster_path, header_line=options.header_line)

        stored = Record()
        if self._record_path and has_content(self._record_path):
            stored = reader.read_record(self._record_path)
            if options.is_class and not self.worksheet_path:
                self.worksheet_path = self._find_worksheet_path(self._record_path, stored)
        own_path = self._record_path or self.worksheet_path
        self._sources = []
        for path in options.update_paths:
            source = reader.read_source(path, self.worksheet_path)
            if not (own_path and path.resolve() == own_path.resolve()):
                self._sources.append(source)
        self._original_rows = stored.rows or (self._sources[0].rows if self._sources else ())
        self._worksheet = self._read_worksheet()
        self.record = self._load_record()
        """The stored record, and after `save_rows` the updated one."""

    def preview_record(self, rows: Sequence[Submission], titles: Sequence[str]) -> Record:
        """Validate that `rows` can be saved, and return the merged record without writing it.

        `titles` are the assignment's names.
        """
        self._titles = titles
        if not self._options.update_paths:
            self._check_replacement(self.record, rows)
        record = self._merge_into_record(self.record, rows)
        if not self._replaces_files:
            record = self._apply_worksheet(record)
        if self._options.export_path:
            select_column(record, self.roster, titles)
            self._check_export_path(self._options.export_path)
        return record

    def save_checkpoint(self, rows: Sequence[Submission]) -> None:
        """Save the `rows` of an unfinished run, ignoring errors, which `save_rows` reports."""
        with contextlib.suppress(OSError, UnreadableFileError, AmbiguousInputError):
            if not self._record_path or self._replaces_files:
                self.save_rows(rows, interrupted=True)
                return
            # The instructor may have the worksheet open, so only the record is updated.
            with self._lock_files():
                self._write_record(
                    self._merge_into_record(self._load_record(), rows), interrupted=True
                )

    def save_rows(self, rows: Sequence[Submission], *, interrupted: bool) -> None:
        """Merge `rows` into the files. `interrupted` is true if the run has not finished.

        Raise `OSError`, `UnreadableFileError` or `AmbiguousInputError` if they cannot be saved.
        """
        self.record = self._merge_into_record(self.record, rows)
        self.written_paths = []
        if interrupted and self._replaces_files and self._had_files:
            return
        with self._lock_files():
            while not self._try_save_rows(rows, interrupted):
                self._reader.warn(
                    f"{self.worksheet_path} was modified during grading, and was read again."
                )

    def find_max_points(self) -> float | None:
        """Return the maximum to which grades are scaled, or None if it is unknown or ambiguous."""
        if not (self.roster and self.roster.platform):
            return self.record.max_points
        try:
            return select_column(self.record, self.roster, self._titles).max_points
        except AmbiguousInputError:
            return None

    def _try_save_rows(self, rows: Sequence[Submission], interrupted: bool) -> bool:
        """Save `rows`. Return False if the worksheet was modified concurrently.

        Spreadsheet applications do not take the lock.
        """
        worksheet_bytes = self._read_worksheet_bytes()
        if self._replaces_files:
            self._worksheet = self._read_worksheet()
            self._check_replacement(self._load_record(), rows)
        else:
            try:
                self._worksheet = self._read_worksheet()
                self.record = self._apply_worksheet(
                    self._merge_into_record(self._load_record(), rows)
                )
            except (UnreadableFileError, AmbiguousInputError):
                # The verdicts are stored, whatever is wrong with the worksheet.
                self._write_record(self._merge_into_record(self._load_record(), rows), interrupted)
                raise
        export_content = (
            self._render_export() if self._options.export_path and not interrupted else None
        )
        # The record goes first, so that an edit is stored before its worksheet is replaced.
        self._write_record(self.record, interrupted)
        if self.worksheet_path:
            content = render_worksheet(self.record, self.roster)
            if self._read_worksheet_bytes() != worksheet_bytes:
                return False
            write_file_atomically(self.worksheet_path, [content])
            self.written_paths.append(self.worksheet_path)
        if self._options.export_path and export_content:
            write_file_atomically(self._options.export_path, [export_content])
            self.written_paths.append(self._options.export_path)
        return True

    def _check_export_path(self, path: Path) -> None:
        """Reject an export `path` that is a worksheet or a record, since exports overwrite it."""
        head = path.read_bytes()[:10_000] if has_content(path) else b""
        if re.search(rb'[,;\t]"?override"?[,;\t\r\n]|"submissions"|"format"', head):
            raise AmbiguousInputError(
                f"{path} is a worksheet or a record, and may have overrides. Pass it to --csv or "
                "--update, and pass another path to --export."
            )

    def _render_export(self) -> bytes:
        warn = self._reader.warn
        column = select_column(self.record, self.roster, self._titles)
        content, record = render_export(self.record, column, self._options.force_export, warn)
        self.record = replace(record, column=column.title)
        kind = "a new column" if column.is_new else "the column"
        warn(
            f"The export has the grades in {kind} {column.heading!r}, out of {column.max_points:g}."
        )
        return content

    def _check_replacement(self, stored: Record, rows: Sequence[Submission]) -> None:
        """Reject a run without --update if `stored` has a student or exercise that `rows` lack."""
        dropped = list_dropped_students(stored.rows, rows)
        exercise_names = {verdict.name for row in rows for verdict in row.exercises}
        dropped += [name for name in stored.exercise_names if name not in exercise_names]
        if not (dropped or self._replaces_files):
            return  # The same class and exercises again, which is merged like an update.
        path = self._record_path if has_content(self._record_path) else self.worksheet_path
        advice = f"Add --update {path}, or write to another file."
        if dropped and len(stored.rows) > 1:
            raise AmbiguousInputError(
                f"This run would drop {join_names(dropped)} from {path}. {advice}"
            )
        stored = self._apply_worksheet(stored)
        if stored.added_rows or any(any(get_inputs(row).values()) for row in stored.rows):
            raise AmbiguousInputError(
                f"Cannot overwrite {path}: it has overrides, comments or other edits. {advice}"
            )
        self._replaces_files = True

    def _load_record(self) -> Record:
        """Read the current record from disk, and merge the other --update files into it."""
        records = list(self._sources)
        if self._record_path and has_content(self._record_path):
            records.insert(0, self._reader.read_source(self._record_path, self.worksheet_path))
        elif self._worksheet and not (records and self._record_path):
            records.insert(0, self._reader.recover_record(self._worksheet))
        if not self._options.roster_path:
            self.roster = self._find_stored_roster(records)
        record = self._reader.join_records(records, self.roster)
        if self._options.column not in (None, record.column):
            record = replace(record, max_points=None)
        migrated_column = self._worksheet.column if self._worksheet else ""
        return replace(
            record,
            roster=self.roster.text if self.roster else "",
            header_line=self.roster.header_line if self.roster else None,
            column=self._options.column or record.column or migrated_column,
            max_points=self._options.max_points or record.max_points,
            tracks_exports=record.tracks_exports and bool(self._record_path),
        )

    def _find_stored_roster(self, records: Sequence[Record]) -> Roster | None:
        rosters = {(record.roster, record.header_line) for record in records if record.roster}
        if len(rosters) == 1:
            return Roster(Path("the stored roster"), *rosters.pop())
        if rosters:
            self._reader.warn("The records have different rosters. Pass the class's with --roster.")
        return self._worksheet.roster if self._worksheet else None

    def _find_worksheet_path(self, record_path: Path, record: Record) -> Path | None:
        worksheet = self._reader.find_worksheet(record_path, record)
        if worksheet:
            return worksheet.path
        if record.worksheet:
            self._reader.warn(
                f"The worksheet {record.worksheet} is missing or is another record's, so no edits "
                "were read. Pass the worksheet's path to --csv."
            )
        sibling_path = record_path.with_suffix(".csv")
        if not record.tracks_exports and has_content(sibling_path):
            # A record of version 0.1 does not name its worksheet.
            message = f"{sibling_path} may have overrides. Pass --csv {sibling_path} to read them."
            if self._options.export_path:
                raise AmbiguousInputError(message)
            self._reader.warn(message)
        return None

    def _merge_into_record(self, record: Record, rows: Sequence[Submission]) -> Record:
        if not self._options.is_class:
            return Record(tuple(rows), tracks_exports=True)
        old_rows = () if self._replaces_files else record.rows
        merged = merge_rows(old_rows, rows, force=self._options.force_regrade)
        if self.roster:
            merged = apply_roster(merged, self.roster, self._reader.identifier)
        return replace(record, rows=merged)

    def _apply_worksheet(self, record: Record) -> Record:
        if not self._worksheet:
            return record
        for name in set(self._worksheet.exercise_names) - set(record.exercise_names):
            raise AmbiguousInputError(
                f"{self.worksheet_path} has the exercise {name}, so it is another record's "
                "worksheet. Pass another path to --csv."
            )
        return apply_edits(record, self._worksheet, self._reader.prefer, self._reader.warn)

    def _read_worksheet(self) -> Worksheet | None:
        if not (self.worksheet_path and has_content(self.worksheet_path)):
            return None
        return self._reader.read_worksheet(self.worksheet_path, self._original_rows)

    def _read_worksheet_bytes(self) -> bytes:
        path = self.worksheet_path
        return path.read_bytes() if path and has_content(path) else b""

    def _write_record(self, record: Record, interrupted: bool) -> None:
        if not self._record_path:
            return
        if self.worksheet_path:
            relative_path = os.path.relpath(self.worksheet_path, self._record_path.parent)
            record = replace(record, worksheet=Path(relative_path).as_posix())
        write_record(record, self._record_path, interrupted=interrupted)
        self.written_paths = [self._record_path]
        self._sources = []  # They are part of the record now.

    @contextlib.contextmanager
    def _lock_files(self) -> Iterator[None]:
        """Serialize the saves of concurrent runs. A killed process releases its lock."""
        with contextlib.ExitStack() as locks:
            for path in (self._record_path, self.worksheet_path):
                if path and self._options.is_class and (path.is_file() or not path.exists()):
                    from filelock import FileLock

                    locks.enter_context(FileLock(path.resolve().with_name(f".{path.name}.lock")))
            yield
