"""Serialization of the JSON record, the source of the worksheet, the export and all reports."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from retrylab import __version__
from retrylab.grading.atomic import write_file_atomically
from retrylab.grading.exercises.catalog import CatalogEntry
from retrylab.grading.exercises.hidden_checks import redact_check_text
from retrylab.grading.gradebook.inputs import get_inputs, parse_input, set_inputs
from retrylab.grading.results import Results, Submission, Verdict, round_points
from retrylab.grading.submissions.notebook import UnreadableFileError

__all__ = ["Record", "parse_record", "write_record"]

# These are written even if they are empty.
_REQUIRED_FIELDS: dict[type, tuple[str, ...]] = {
    Submission: ("path", "name", "score", "max_score", "override", "comment", "warnings"),
    Verdict: (
        *("name", "lesson", "status", "score", "max_score", "schedules"),
        *("message", "plan", "case", "where", "warnings", "public"),
    ),
}
_COMPUTED_FIELDS = {"score", "max_score", "ungraded"}
_ROW_FIELDS = {field.name for field in fields(Submission)} | _COMPUTED_FIELDS
_VERDICT_FIELDS = {field.name for field in fields(Verdict)} | _COMPUTED_FIELDS


@dataclass(frozen=True)
class Record:
    """The persistent grading state of one assignment for one class."""

    rows: tuple[Submission, ...] = ()
    """One for each student, including those whom an interrupted run did not reach."""
    roster: str = ""
    """The text of the --roster file."""
    header_line: int | None = None
    column: str = ""
    max_points: float | None = None
    worksheet: str = ""
    """The path of the worksheet, relative to the record's directory."""
    added_headings: tuple[str, ...] = ()
    """The headings of the instructor's worksheet columns, in order."""
    added_rows: tuple[Mapping[str, str], ...] = ()
    """The worksheet rows that belong to no student, by heading."""
    tracks_exports: bool = False
    """Whether `Submission.exports` is complete. Version 0.1 did not store it."""

    @property
    def exercise_names(self) -> list[str]:
        return list(dict.fromkeys(verdict.name for row in self.rows for verdict in row.exercises))

    def build_results(self) -> Results:
        return Results(
            tuple(row for row in self.rows if not row.is_pending),
            interrupted=any(row.is_interrupted for row in self.rows),
            unfinished=tuple(dict.fromkeys(row.path for row in self.rows if row.is_pending)),
        )


def write_record(record: Record, path: Path, *, interrupted: bool = False) -> None:
    """Write `record` to `path` in report JSON format 1.

    `interrupted` is true if the current run has not finished.
    """
    results = record.build_results()
    optional_fields = vars(record) | {"rows": None}
    optional_fields["pending"] = [row for row in record.rows if row.is_pending]
    report = {
        "format": 1,
        "version": __version__,
        "interrupted": interrupted or results.interrupted,
        "unfinished": results.unfinished,
        **{name: value for name, value in optional_fields.items() if value or value == 0},
        "submissions": results.submissions,
    }
    encoder = json.JSONEncoder(indent=2, default=_serialize_dataclass, ensure_ascii=False)
    chunks = chain(encoder.iterencode(report), "\n")
    # Strict parsers reject a lone surrogate, even an escaped one, so it becomes "?".
    write_file_atomically(path, (chunk.encode(errors="replace") for chunk in chunks))


def _serialize_dataclass(value: object) -> dict[str, object]:
    serialized = {name: getattr(value, name) for name in _REQUIRED_FIELDS.get(type(value), ())}
    serialized |= {name: field for name, field in vars(value).items() if field}
    if isinstance(value, Submission):
        serialized.pop("exercises", None)
        serialized |= {"ungraded": len(value.ungraded_verdicts), "exercises": value.exercises}
    return serialized


def parse_record(path: Path, text: str, entries: Mapping[str, CatalogEntry]) -> Record:
    """Parse `text`, the record at `path`, including manual edits to its JSON.

    Raise `UnreadableFileError` if the file is not a valid record.
    """
    from pydantic import TypeAdapter, ValidationError

    try:
        report = json.loads(text)
        if report["format"] != 1:
            raise ValueError(f"format must be 1, got {report['format']!r:.20}")
        stored_rows = report["submissions"] + report.get("pending", [])
        if "pending" not in report:  # Version 0.1 stored only the paths of these rows.
            for unfinished_path in report.get("unfinished", []):
                name = Path(unfinished_path).name
                stored_rows.append({"path": unfinished_path, "name": name, "exercises": []})
        plain_rows = [stored | {"override": None, "comment": ""} for stored in stored_rows]
        record = TypeAdapter(Record).validate_python(report | {"rows": plain_rows})
        rows = [
            _read_inputs(_redact_hidden_checks(row, stored, entries), stored)
            for row, stored in zip(record.rows, stored_rows, strict=True)
        ]
        return replace(record, rows=tuple(rows))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except KeyError as error:
        cause = f"the field {error} is missing"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error)
    raise UnreadableFileError(
        f"{path.name} is not a valid --json record, and was left unchanged: {cause}."
    )


def _redact_hidden_checks(
    row: Submission, stored: dict[str, Any], entries: Mapping[str, CatalogEntry]
) -> Submission:
    """Redact the verdicts of `row` that were stored before their checks were marked as hidden."""
    verdicts = []
    for verdict, stored_verdict in zip(row.exercises, stored["exercises"], strict=True):
        entry = entries.get(verdict.name)
        is_hidden = (
            (entry.has_hidden_parts or entry.is_fully_hidden)
            if entry
            else "public" not in stored_verdict
        )
        if is_hidden and not verdict.public:
            verdict = replace(verdict, public=redact_check_text(verdict))
        verdicts.append(verdict)
    return replace(row, exercises=tuple(verdicts))


def _read_inputs(row: Submission, stored: dict[str, Any]) -> Submission:
    """Return `row` with the override, comment and unknown fields (as added columns) of `stored`."""
    for stored_verdict in stored["exercises"]:
        for name in stored_verdict.keys() - _VERDICT_FIELDS:
            raise ValueError(
                f"{row.name}'s {stored_verdict['name']} has the unknown field {name!r}. "
                '"override" and "comment" belong to the submission, beside its "name"'
            )
    columns = {
        f"{name} (2)" if name in ("override", "comment") else name: value  # A roster's columns
        for name, value in row.columns.items()
    }
    entered = {name: value for name, value in stored.items() if name not in _ROW_FIELDS}
    # A stored score that is not the sum of the verdicts is an override too.
    exercise_total = round_points(sum(verdict["score"] for verdict in stored["exercises"]))
    for score in (exercise_total, stored.get("score", row.earned_points)):
        if score != row.earned_points and not row.excused:
            entered["override"] = score
    for name in ("override", "comment"):
        if stored.get(name) not in (None, ""):
            entered[name] = stored[name]
    inputs = {name: parse_input(name, str(value)) for name, value in entered.items()}
    return set_inputs(row, get_inputs(replace(row, columns=columns)) | inputs)
