"""Detection of answer code in Markdown or raw cells, which are never executed.

A handout contains signatures and examples in code blocks within prose, whereas a cell whose type
was changed by accident contains only code.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from retrylab.grading.loading.parsing import InvalidSyntax
from retrylab.grading.loading.statements import PREDEFINED_NAMES, Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.submissions.notebook import Cell, Document

__all__ = ["describe_text_cells"]

_MAX_CELL_CHARACTERS = 50_000
_MAX_WARNINGS = 5
_CODE_BLOCK = re.compile(
    r"^ {0,3}(?P<fence>`{3,}|~{3,})[^\n]*\n(?P<code>.*?)(?:^ {0,3}(?P=fence)[`~]*|\Z)"
    r"|<(?P<tag>pre|code)\b.*?</(?P=tag)>|<!--.*?-->",
    re.MULTILINE | re.DOTALL,
)
_HEADING_PREFIX = re.compile(r"\A#{1,6} ")


def describe_text_cells(document: Document, name: str, selection: StaticSlice | None) -> list[str]:
    """Return a warning for each text cell that defines the answer `name`, or a global it needs.

    `selection` is the slice of the answer in the code cells, if there is one.
    """
    names = [name]
    is_attempted = bool(selection and not selection.is_unfinished)
    if selection and is_attempted:
        undefined = (
            candidate
            for candidate in selection.required_names - PREDEFINED_NAMES
            if not selection.outline.binders[candidate]
        )
        names += sorted(undefined)
    warnings = []
    for cell in document.text_cells:
        defined = next(
            (candidate for candidate in names if _defines_name(cell, candidate, is_attempted)), None
        )
        if defined:
            cell_type = "raw" if cell.cell_type == "raw" else "Markdown"
            warnings.append(
                f"{document.format_location(cell)} defines {defined}, but is a {cell_type} cell, "
                "so it is not run or graded. Change the cell's type to Code, run it, and save."
            )
    return warnings[:_MAX_WARNINGS]


def _defines_name(cell: Cell, name: str, is_attempted: bool) -> bool:
    if len(cell.source) > _MAX_CELL_CHARACTERS or name not in cell.source:
        return False
    return any(_is_definition(code, name) for code in _extract_code(cell.source, is_attempted))


def _extract_code(source: str, is_attempted: bool) -> Iterator[str]:
    """Yield each interpretation of the text cell's `source` as Python code."""
    yield _CODE_BLOCK.sub("(code block)", source)
    # Jupyter's keys 1 to 6 convert a cell to Markdown, and prefix its first line.
    if _HEADING_PREFIX.match(source):
        yield _CODE_BLOCK.sub("(code block)", _HEADING_PREFIX.sub("", source))
    # A code block with no prose around it counts only if no code cell has the answer.
    block = _CODE_BLOCK.match(source.strip())
    if block and block.end() == len(source.strip()) and block["code"] and not is_attempted:
        yield block["code"]


def _is_definition(code: str, name: str) -> bool:
    outline = Outline(Document.from_sources(code))
    if not outline.has_attempt(name):
        return False
    if not any(isinstance(statement.node, InvalidSyntax) for statement in outline.statements):
        return bool(outline.binders[name])
    # Among prose or syntax errors, only an unindented definition with a body counts.
    if any(statement.is_definition for statement in outline.binders[name]):
        return True
    header_and_body = rf"^(async +)?(def|class) +{name}\b[^)]*\).*\n+[ \t]+\w"
    return bool(re.search(header_and_body, code, re.MULTILINE))
