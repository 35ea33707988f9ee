"""The values that an instructor enters for a student: override, comment and added columns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from retrylab.grading.results import Submission, round_points
from retrylab.grading.submissions.table import parse_number

__all__ = ["EXCUSED", "WITHDRAW", "get_inputs", "parse_input", "set_inputs"]

EXCUSED = "EX"
WITHDRAW = "none"
"""Removes an override or a comment. An empty cell does not, because it may only be outdated."""


def parse_input(heading: str, text: str) -> str:
    """Return the canonical form of `text` in the column `heading`, or "" if it is withdrawn.

    Raise `ValueError` if an override is not a number, "EX" or "none".
    """
    if heading in ("override", "comment") and text.strip().lower() == WITHDRAW:
        return ""
    if heading != "override":
        return text
    if text.strip().upper() == EXCUSED:
        return EXCUSED
    number = parse_number(text)
    if number is None:
        raise ValueError(f"override must be a number, {EXCUSED} or {WITHDRAW}, got {text!r:.40}")
    return str(round_points(number))


def get_inputs(row: Submission) -> dict[str, str]:
    """Return the instructor's inputs in `row`, by heading.

    A withdrawn input is "", and an input that was never set is omitted.
    """
    inputs = {**row.columns, **dict.fromkeys(row.withdrawn, "")}
    if row.excused:
        inputs["override"] = EXCUSED
    elif row.override is not None:
        inputs["override"] = str(row.override)
    if row.comment:
        inputs["comment"] = row.comment
    return inputs


def set_inputs(row: Submission, inputs: Mapping[str, str]) -> Submission:
    """Return `row` with its inputs replaced by `inputs`, in the format of `get_inputs`."""
    columns = dict(inputs)
    override = columns.pop("override", "")
    comment = columns.pop("comment", "")
    return replace(
        row,
        override=None if override in ("", EXCUSED) else round_points(float(override)),
        excused=override == EXCUSED,
        comment=comment,
        withdrawn=tuple(name for name in ("override", "comment") if inputs.get(name) == ""),
        columns=columns,
    )
