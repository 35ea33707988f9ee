"""CSV encoding that prevents spreadsheets from evaluating text as formulas."""

from __future__ import annotations

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal

from retrylab.grading.reports.labels import escape_unprintable

__all__ = ["encode_csv", "escape_formula"]


def encode_csv(
    rows: Iterable[Sequence[object]], *, quoting: Literal[0, 1, 2], encoding: str = "utf-8-sig"
) -> bytes:
    """Encode `rows` as CSV.

    The default `encoding` adds the byte order mark that Excel needs to detect UTF-8.
    """
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=quoting)
    for row in rows:
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
    return stream.getvalue().encode(encoding)


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = escape_unprintable(text).replace("\t", " ")
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and text != "-" else text
