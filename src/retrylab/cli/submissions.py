"""Find the submissions and the exercises that one `retrylab grade` command is to grade."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from retrylab.grading.exercises.catalog import CatalogEntry, CatalogError
from retrylab.grading.gradebook.matching import (
    assign_to_roster,
    find_row_indexes,
    reject_similar_names,
)
from retrylab.grading.reports.labels import join_names
from retrylab.grading.results import Submission
from retrylab.grading.submissions.archives import unpack_zip
from retrylab.grading.submissions.class_directory import AmbiguousInputError, SubmissionIdentifier
from retrylab.grading.submissions.names import normalize_text
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.roster import Roster
from retrylab.grading.submissions.submission_files import SubmissionFiles, collect_files

__all__ = ["SubmissionFinder", "select_default_exercises"]


@dataclass
class SubmissionFinder:
    """A resolver of command-line paths to submissions.

    Its methods raise `UnreadableFileError` or `AmbiguousInputError` if a submission's owner cannot
    be determined.
    """

    identifier: SubmissionIdentifier
    roster: Roster | None
    stored_rows: Sequence[Submission]
    """The rows of the record that --update names."""
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        if self.roster and self.roster.platform and self.roster.platform.name == "Canvas":
            ids = {person.student.id for person in self.roster.people}
            self.identifier = replace(self.identifier, canvas_ids=ids)

    def find_class_submissions(
        self, source: Path, scratch: Path, excluded: Iterable[Path]
    ) -> list[SubmissionFiles]:
        """Return the submissions in `source`: a directory, or a zip extracted to `scratch`."""
        directory = source if source.is_dir() else scratch
        if directory is scratch:
            unpack_zip(source, scratch)
        try:
            root = self.identifier.find_root(directory, zipped=directory is scratch)
            found, unowned = self.identifier.list_class_submissions(
                root, {path.resolve() for path in excluded}
            )
        except OSError as error:
            raise UnreadableFileError(f"{source} could not be listed: {error.strerror}.") from None
        if not found and not self.roster:
            raise UnreadableFileError(f"{source} contains no notebook, Python file or directory.")
        if unowned:
            self.warn(f"Skipped files that match no student: {', '.join(unowned)}")
        for index, submission in enumerate(found):
            display_path = normalize_text(
                str(source / Path(submission.row.path).relative_to(directory))
            )
            found[index] = replace(submission, row=replace(submission.row, path=display_path))
        found = self._assign_to_roster(found)
        self._check_new_students(found)
        return found

    def find_path_submissions(self, paths: Sequence[Path]) -> list[SubmissionFiles]:
        """Return the submissions at the command-line `paths`."""
        for path in paths:
            self.identifier.reject_class_directory(path)
        if not (self.roster or self.stored_rows):
            return list(map(collect_files, paths))
        rows_by_path = defaultdict(list)
        for row in self.stored_rows:
            if row.path:
                rows_by_path[Path(row.path).resolve()].append(row)
        found = []
        for submission in self.identifier.list_path_submissions(paths):
            path = submission.path.resolve()
            owners = [row for parent in (path, *path.parents) for row in rows_by_path[parent]]
            rows = [
                replace(submission.row, name=owner.name, student=owner.student) for owner in owners
            ]
            found += [replace(submission, row=row) for row in rows] or [submission]
        found = self._assign_to_roster(found)
        indexes = find_row_indexes(self.stored_rows, [submission.row for submission in found])
        for submission, index in zip(found, indexes, strict=True):
            if index is not None or (
                self.roster and self.roster.list_people_by_label(submission.name)
            ):
                continue
            if self.identifier.list_owners(submission.path):
                raise AmbiguousInputError(
                    f"{submission.path} is a platform's export. Pass it to --class."
                )
            if not self.identifier.extract_owner_name(submission.path.resolve().name):
                raise AmbiguousInputError(
                    f"{submission.path} does not identify a student. Name it after its student, "
                    "or put it in a directory of that name and pass the directory."
                )
        self._check_new_students(found)
        return found

    def _assign_to_roster(self, found: list[SubmissionFiles]) -> list[SubmissionFiles]:
        if not self.roster:
            return found
        assigned = assign_to_roster(
            [submission.row for submission in found], self.roster, self.identifier
        )
        pairs = zip(found, assigned, strict=True)
        return [replace(submission, row=row) for submission, rows in pairs for row in rows]

    def _check_new_students(self, found: Sequence[SubmissionFiles]) -> None:
        rows = [submission.row for submission in found]
        indexes = find_row_indexes(self.stored_rows, rows)
        new_rows = [row for row, index in zip(rows, indexes, strict=True) if index is None]
        if new_rows and self.stored_rows:
            if not self.roster:
                reject_similar_names(self.stored_rows, new_rows, self.identifier)
            self.warn(f"New in the record: {join_names([row.name for row in new_rows])}")


def select_default_exercises(
    entries: Sequence[CatalogEntry], stored_names: Sequence[str], warn: Callable[[str], None]
) -> list[CatalogEntry]:
    """Return the `entries` named in `stored_names`, or else the instructor's custom entries.

    `stored_names` lists the exercises in the record. The result may be empty.
    """
    entries_by_name = {entry.name: entry for entry in entries}
    custom_entries = [entry for entry in entries if isinstance(entry.origin, Path)]
    new_names = [entry.name for entry in custom_entries if entry.name not in stored_names]
    if not stored_names or (custom_entries and len(new_names) == len(custom_entries)):
        return custom_entries
    unknown_names = [name for name in stored_names if name not in entries_by_name]
    if unknown_names and not custom_entries:
        raise CatalogError(
            f"The record has the unknown exercise {unknown_names[0]}. "
            "Pass its checks file with --exercises."
        )
    if new_names:
        warn(f"Not in the record, so not graded: {', '.join(new_names)}. See --only.")
    return [entries_by_name[name] for name in stored_names if name in entries_by_name]
