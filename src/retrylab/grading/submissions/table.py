"""Parsing of the CSV dialects that learning platforms and spreadsheets write."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from retrylab.grading.submissions.notebook import UnreadableFileError

__all__ = ["Row", "parse_number", "parse_rows", "read_text", "unescape_cell"]

_SAVE_ADVICE = 'Save it as "CSV UTF-8".'
_TITLE_LINES = 20


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > 10**9:  # Reports hold diagrams.
            raise UnreadableFileError(
                f"{path.name} is over 1 GB, too large for a roster or a report."
            )
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableFileError(f"{path} could not be opened: {error.strerror}.") from None
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise UnreadableFileError(
            f"{path.name} must be CSV text, but is a workbook or a zip. {_SAVE_ADVICE}"
        )
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len(data[: error.start + 1].splitlines())
        raise UnreadableFileError(
            f"{path.name}, line {line}, is not in UTF-8. Save it as UTF-8."
        ) from None


def parse_rows(
    path: Path, text: str, count_headings: Callable[[Sequence[str]], int], *, strict: bool = False
) -> list[Row]:
    """Parse the CSV `text`, and return its non-empty rows.

    The delimiter is the candidate that maximizes `count_headings` in a leading line, or else the
    candidate that most lines contain. Raise `UnreadableFileError`, naming `path`, for invalid CSV,
    which includes an unclosed quote if `strict` is true.
    """
    lines = io.StringIO(text, newline="").readlines()

    def rank_delimiter(delimiter: str) -> tuple[int, int, bool]:
        early_rows = [
            next(csv.reader([line], delimiter=delimiter)) for line in lines[:_TITLE_LINES]
        ]
        heading_counts = [count_headings(cells) for cells in early_rows if len(cells) > 1]
        line_count = sum(delimiter in line for line in lines)
        return max(heading_counts, default=0), line_count, delimiter != ","

    try:
        delimiter = max(",;\t|", key=rank_delimiter)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        rows = [Row(reader.line_num, list(map(unescape_cell, cells))) for cells in reader]
    except csv.Error as error:
        raise UnreadableFileError(
            f"{path.name} is not valid CSV: {error}. {_SAVE_ADVICE}"
        ) from None
    return [row for row in rows if any(row.cells) and not row.cells[0].startswith("sep=")]


def parse_number(text: str) -> float | None:
    """Parse `text` as a number with a decimal point or comma. Return None for ambiguous "1,234"."""
    is_number = re.fullmatch(r"-?(\d+(\.\d*|,\d\d?|,\d{4,})?|\.\d+)", text.strip())
    return float(text.replace(",", ".")) if is_number else None


def unescape_cell(text: str) -> str:
    """Return `text` without the apostrophe or ="..." that disables spreadsheet type conversion."""
    unescaped = re.sub(r"""^'(?=\s*[-=+@\d])|^="(.*)"$""", r"\1", text.strip())
    return unescaped.strip()
