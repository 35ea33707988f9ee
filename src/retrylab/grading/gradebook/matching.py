"""Matching of submissions to record rows and to roster entries."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from retrylab.grading.results import Student, Submission
from retrylab.grading.submissions.class_directory import AmbiguousInputError, SubmissionIdentifier
from retrylab.grading.submissions.names import fold_name, split_words
from retrylab.grading.submissions.roster import Roster

__all__ = ["assign_to_roster", "find_row_indexes", "list_dropped_students", "reject_similar_names"]


def assign_to_roster(
    rows: Sequence[Submission], roster: Roster, identifier: SubmissionIdentifier
) -> list[list[Submission]]:
    """Return, for each of `rows`, one copy per owner in `roster`, with the owner's label.

    A group's row has several owners, and a row without an owner is returned unchanged. Raise
    `AmbiguousInputError` if two submissions have the same owner.
    """
    students = [row.student or Student(row.name) for row in rows]
    word_counts = Counter(word for student in students for word in set(split_words(student.label)))
    # A word in most labels, such as a repository prefix, names the assignment and not a person.
    common_words = {word for word, count in word_counts.items() if count > max(1, len(rows) / 2)}
    rows_by_owner: dict[str, Submission] = {}
    assigned = []
    for row, student in zip(rows, students, strict=True):
        name_words = set(identifier.extract_owner_name(student.label).split())
        is_assigned = row.name != student.label or row.missing
        owners = roster.list_people_by_label(row.name) if is_assigned else []
        owners = owners or roster.find_owners(student, name_words - common_words or name_words)
        labels = [owner.student.label for owner in owners]
        for label in labels:
            if not row.missing and rows_by_owner.setdefault(label, row) is not row:
                raise AmbiguousInputError(
                    f"{rows_by_owner[label].path} and {row.path} both match {label} in "
                    f"{roster.path.name}. If both belong to that student, move them to one "
                    "directory or pass --student-id. Otherwise, rename each to a roster ID."
                )
        assigned.append([replace(row, name=label, student=student) for label in labels] or [row])
    return assigned


def find_row_indexes(rows: Sequence[Submission], new: Sequence[Submission]) -> list[int | None]:
    """Return, for each row in `new`, the index of the same student in `rows`, or None.

    Raise `AmbiguousInputError` if a row has no unambiguous match.
    """
    indexes: list[int | None] = []
    for row, matches in zip(new, _find_matches(rows, new), strict=True):
        if len(matches) > 1:
            raise AmbiguousInputError(
                f"{row.path or row.name} matches several rows: {rows[matches[0]].name} and "
                f"{rows[matches[1]].name}. Pass --roster, or rename it to the name of one row."
            )
        indexes.append(matches[0] if matches else None)
    return indexes


def list_dropped_students(old: Sequence[Submission], new: Sequence[Submission]) -> list[str]:
    """Return the names of the students who have a submission in `old` and none in `new`."""
    return [
        row.name
        for row, matches in zip(old, _find_matches(new, old), strict=True)
        if not (row.missing or matches)
    ]


def reject_similar_names(
    old: Sequence[Submission], new: Sequence[Submission], identifier: SubmissionIdentifier
) -> None:
    """Raise `AmbiguousInputError` if a row in `new` may belong to a student in `old`.

    For example, the submission `ada_late` may belong to the student `ada`.
    """
    if any(row.missing for row in old):
        raise AmbiguousInputError(
            f"{new[0].path} matches no row of the record by name. Pass --roster again."
        )
    rows_by_owner = defaultdict(list)
    for row in old:
        rows_by_owner[identifier.extract_owner_name(row.name)].append(row)
    for row in new:
        owner = identifier.extract_owner_name(row.name)
        if not owner or (row.student and row.student.platform):
            continue
        for other in rows_by_owner[owner]:
            if set(split_words(other.name)) <= set(split_words(row.name)):
                raise AmbiguousInputError(
                    f"The owner of {row.path} is ambiguous: it may be {other.name}'s "
                    f"submission. If so, move it to a directory named {other.name}. "
                    "Otherwise, give it a distinct name."
                )


def _find_matches(rows: Sequence[Submission], targets: Sequence[Submission]) -> Iterator[list[int]]:
    """Yield, for each of `targets`, the indexes of the `rows` that share its most specific key."""
    indexes_by_key = defaultdict(list)
    for index, row in enumerate(rows):
        for key in set(_get_identity_keys(row)):
            indexes_by_key[key].append(index)
    for target in targets:
        candidates = (
            [index for index in indexes_by_key[key] if not _have_distinct_ids(rows[index], target)]
            for key in _get_identity_keys(target)
        )
        yield next(filter(None, candidates), [])


def _get_identity_keys(row: Submission) -> Iterator[tuple[str, ...]]:
    """Yield the keys that uniquely identify the student of `row`, most specific first."""
    student = row.student or Student(row.name)
    yield "row", row.name, student.label
    yield "name", row.name
    yield "name", student.label
    if student.platform and student.id:
        # Filenames that only resemble Canvas's can share a number, so the name must agree too.
        letters = sorted(fold_name(student.name)) if student.platform == "Canvas" else []
        yield student.platform, student.id.casefold(), *letters
    if student.platform == "Blackboard" and not row.missing:
        yield student.platform, *student.others
    if not student.platform and row.missing:
        yield from (("name", other) for other in student.others)
    if row.path:
        yield "path", row.path
    filename = os.path.basename(row.path)
    if not student.platform and student.label in filename:  # Such as hw1_1234.py
        yield "file", filename


def _have_distinct_ids(first: Submission, second: Submission) -> bool:
    """Return whether the rows `first` and `second` have different IDs on the same platform."""
    if not (first.student and second.student and first.student.platform):
        return False
    if first.student.platform != second.student.platform:
        return False
    if first.name == second.name and {first.student.label, second.student.label} != {first.name}:
        return False  # The roster named the row, and the submission may carry its group's ID.
    if first.student.others and first.student.others == second.student.others:
        return False
    return first.student.id.casefold() != second.student.id.casefold()
