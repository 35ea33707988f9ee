"""Merge newly graded rows, or the rows of another record, into a class's rows.

Merging is idempotent, so a run can merge its results at every checkpoint.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from retrylab.grading.gradebook.inputs import get_inputs, set_inputs
from retrylab.grading.gradebook.matching import assign_to_roster, find_row_indexes
from retrylab.grading.results import NOT_IN_ANY_RUN, Submission, Verdict
from retrylab.grading.submissions.class_directory import AmbiguousInputError, SubmissionIdentifier
from retrylab.grading.submissions.roster import Roster

__all__ = ["apply_roster", "merge_rows"]

_Rows = tuple[Submission, ...]


def merge_rows(old: Sequence[Submission], new: Sequence[Submission], *, force: bool) -> _Rows:
    """Return one row for each student in `old` or `new`.

    Unless `force` is true, an older attempt never replaces a newer attempt. Raise
    `AmbiguousInputError` if rows cannot be matched one to one.
    """
    rows = list(old)
    old_names = {row.name for row in old}
    merged_rows: dict[int, Submission] = {}
    for row, index in zip(new, find_row_indexes(old, new), strict=True):
        if index is None:
            if row.name in old_names and row.student:
                row = replace(row, name=f"{row.name} ({row.student.id})")
            rows.append(row)
        elif merged_rows.setdefault(index, row) is row:
            rows[index] = _merge_row(rows[index], row, force)
        else:
            raise AmbiguousInputError(
                f"{merged_rows[index].path} and {row.path} both match the row of "
                f"{old[index].name}. If both belong to that student, move them to one "
                "directory. Otherwise, rename one of them."
            )
    return _align_exercises(rows)


def apply_roster(
    rows: Sequence[Submission], roster: Roster, identifier: SubmissionIdentifier
) -> _Rows:
    """Return a row for each person in `roster`, in order, followed by the unmatched `rows`."""
    assigned = [row for copies in assign_to_roster(rows, roster, identifier) for row in copies]
    listed: dict[str, Submission] = {}
    unlisted = []
    for row in assigned:
        if not roster.list_people_by_label(row.name):
            unlisted.append(replace(row, unlisted=True))
        elif row.name in listed:  # The roster has matched work to a student who had none.
            listed[row.name] = _merge_row(listed[row.name], row, force=False)
        else:
            listed[row.name] = row
    ordered = []
    for person in roster.people:
        label = person.student.label
        row = listed.get(label) or Submission("", label, (), student=person.student, missing=True)
        statuses = person.cells.get("Status", "").split(" - ")  # Moodle: "2 hours 5 mins late"
        late = next((status for status in statuses if status.endswith(" late")), row.late)
        ordered.append(replace(row, late=late, unlisted=False))
    return _align_exercises([*ordered, *unlisted])


def _align_exercises(rows: Sequence[Submission]) -> _Rows:
    """Return `rows` with a verdict for every exercise, in the same order in each row."""
    exercises = {verdict.name: verdict for row in rows for verdict in row.exercises}
    no_submission, not_run = [], []
    for name, example in exercises.items():
        placeholder = Verdict(name, example.lesson, "error", example.max_score, NOT_IN_ANY_RUN)
        not_run.append(placeholder)
        no_submission.append(
            replace(placeholder, status="not_attempted", message="Nothing was handed in.")
        )
    aligned = []
    for row in rows:
        own_verdicts = {verdict.name: verdict for verdict in row.exercises}
        verdicts = [own_verdicts.get(placeholder.name, placeholder) for placeholder in not_run]
        aligned.append(replace(row, exercises=tuple(no_submission if row.missing else verdicts)))
    return tuple(aligned)


def _merge_row(old: Submission, new: Submission, force: bool) -> Submission:
    """Merge the rows `old` and `new` of one student.

    If their instructor inputs conflict, `old` takes precedence and a note records the conflict.
    """
    old_inputs, new_inputs = get_inputs(old), get_inputs(new)
    conflicts = [
        f"A joined record had the {heading} {value!r}."
        for heading, value in new_inputs.items()
        if value not in ("", old_inputs.get(heading, value))
    ]
    row = _merge_verdicts(old, new, force)
    row = replace(
        row,
        name=old.name,
        notes=_remove_duplicates([*old.notes, *new.notes, *row.notes, *conflicts]),
        exports=tuple(dict.fromkeys(old.exports + new.exports)),
    )
    return set_inputs(row, new_inputs | old_inputs)


def _merge_verdicts(old: Submission, new: Submission, force: bool) -> Submission:
    if new.missing:
        return old
    if old.missing:
        return new

    def keep_stored_row(reason: str) -> Submission:
        return replace(old, not_regraded=f"Not regraded from {_get_filename(new)}. {reason}")

    is_previous_attempt = bool(new.attempt) and new.attempt < old.attempt
    if not force and (is_previous_attempt or _is_superseded_version(new, old.replaced)):
        return keep_stored_row(f"{old.path} has replaced it.")
    if all(verdict.is_placeholder for verdict in old.exercises):
        return replace(new, replaced=old.replaced)
    if old.digest:
        is_same_work = old.digest == new.digest
    else:
        is_same_work = _get_filename(old) == _get_filename(new)
    if new.is_pending or (new.is_interrupted and not is_same_work):
        return keep_stored_row("The run was interrupted.")
    updates = _select_updates(old, new)
    if not updates:
        return keep_stored_row(new.warnings[0] if new.warnings else "It holds no answer.")

    verdicts = {verdict.name: verdict for verdict in old.exercises}
    retained_names = sorted(verdicts.keys() - updates.keys())
    replaced = [*old.replaced, *new.replaced]
    notes = []
    if not is_same_work:
        previous = "an earlier version" if old.path == new.path else old.path
        notes.append(f"Regraded from {new.path}, in place of {previous}.")
        if retained_names:
            notes.append(f"Kept from {_get_filename(old)}: {', '.join(retained_names)}.")
        if force:
            replaced.append(_get_version_key(old))
    return replace(
        new,
        exercises=tuple((verdicts | updates).values()),
        warnings=_remove_duplicates(new.warnings + old.warnings)
        if retained_names
        else new.warnings,
        attempt=new.attempt or old.attempt,
        late=old.late if is_same_work and not (new.late or new.attempt) else new.late,
        replaced=_remove_duplicates(
            key for key in replaced if not _is_superseded_version(new, [key])
        ),
        notes=tuple(notes),
    )


def _get_version_key(row: Submission) -> str:
    """Return the digest and attempt of `row`, since two attempts can have the same digest."""
    return f"{row.digest} {row.attempt}".strip() if row.digest else row.path


def _is_superseded_version(row: Submission, version_keys: Sequence[str]) -> bool:
    if not row.attempt:
        version_keys = [*version_keys, *(key.partition(" ")[0] for key in version_keys)]
    return any(key in version_keys for key in (_get_version_key(row), row.digest, row.path))


def _select_updates(old: Submission, new: Submission) -> dict[str, Verdict]:
    """Return the verdicts of `new` that replace those of `old`, by exercise.

    A submission that is unreadable, or has no answer in a lesson, leaves that lesson unchanged.
    """
    old_names = {verdict.name for verdict in old.exercises}
    old_lessons = {verdict.lesson for verdict in old.exercises if verdict.where or verdict.score}
    new_lessons = {verdict.lesson for verdict in new.exercises if verdict.where or verdict.score}
    unchanged_lessons = old_lessons - new_lessons
    return {
        verdict.name: verdict
        for verdict in new.exercises
        if verdict.name not in old_names
        or not (verdict.is_placeholder or verdict.lesson in unchanged_lessons)
    }


def _get_filename(row: Submission) -> str:
    return os.path.basename(row.path)


def _remove_duplicates(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
