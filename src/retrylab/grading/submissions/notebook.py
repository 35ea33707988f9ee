"""Read a notebook or a Python file as cells of code. Nothing is executed."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

__all__ = [
    "Cell",
    "Document",
    "EmptyFileError",
    "UnreadableFileError",
    "decode_document",
    "is_code_file",
    "read_document",
    "check_file_size",
]

MAX_FILE_MB = 100
MAX_CODE_CHARACTERS = 1_000_000
MAX_SCRIPT_MB = 4
"""The size limit of a `.py` file: `MAX_CODE_CHARACTERS` at four bytes each."""

# Browsers and mail programs append a suffix to unknown file types.
_CODE_FILE = re.compile(r"\.(ipynb|py)(\.(json|txt))?$", re.IGNORECASE)
_OUT_OF_MEMORY = "does not fit in memory. Clear the notebook's outputs and save it again."


class UnreadableFileError(Exception):
    """A file cannot be read or parsed. The message names the file and the cause."""


class EmptyFileError(UnreadableFileError):
    """A file contains only whitespace, which is valid for a module such as `__init__.py`."""


@dataclass(frozen=True)
class Cell:
    label: str
    """A label such as "cell 3", counting every cell from the top. Empty for a Python file."""
    source: str
    exception_name: str = ""
    """The class name of the exception in the cell's saved outputs, if any."""
    id: str = ""
    cell_type: str = "code"


@dataclass(frozen=True)
class Document:
    """A notebook or a Python file, as a sequence of code cells."""

    name: str
    cells: tuple[Cell, ...]
    directory: Path | None = None
    """The directory that holds the learner's modules and data files."""
    archive: Path | None = None
    """The zip file that contains the document, if it has no directory."""
    member: str = ""
    """The document's path inside `archive`."""
    root: Path | None = None
    """The top directory of the learner's submission. Other students' files are above it."""
    sibling_files: tuple[tuple[str, Path], ...] = ()
    """The submission's other uploads, by their original names."""
    is_history: bool = False
    """Whether the cells are a kernel's execution history, in which redefinitions are normal."""
    markdown_cell_count: int = 0
    """A handout has more Markdown cells than a scratch notebook."""
    links_to_exercises: bool = False
    """Whether a Markdown cell links to ../exercises, as in a lesson."""
    text_cells: tuple[Cell, ...] = ()
    """The Markdown and raw cells, which are never run."""

    @classmethod
    def from_sources(cls, *sources: str) -> Document:
        """Return a document with one code cell for each of `sources`."""
        return cls("answer", tuple(Cell(f"cell {n}", text) for n, text in enumerate(sources, 1)))

    def format_location(self, cell: Cell, line: int | None = None) -> str:
        """Format `cell` and `line` as a location such as "04_keys.ipynb, cell 3, line 2"."""
        return ", ".join(filter(None, [self.name, cell.label, line and f"line {line}"]))  # type: ignore[list-item]

    def get_traceback_filename(self, cell: Cell) -> str:
        """Return the filename under which tracebacks show `cell`."""
        return f"<{self.format_location(cell)}>"


def is_code_file(path: PurePath) -> bool:
    return bool(_CODE_FILE.search(path.name))


def read_document(path: Path) -> Document:
    """Read the notebook (format 3 or 4) or Python file at `path`.

    Raise `UnreadableFileError` if it is missing, empty, oversized or malformed.
    """
    try:
        size = path.stat().st_size
        check_file_size(path.name, size)
        # The supervisor reads each loose .py file of a class, to recognize checks files.
        if path.suffix == ".py" and size > MAX_SCRIPT_MB * 10**6:
            raise UnreadableFileError(
                f"{path.name} is {size / 1e6:.1f} MB, and the limit for a .py file is "
                f"{MAX_SCRIPT_MB} MB. If it is a notebook, rename it to .ipynb."
            )
        if not path.is_file():
            raise UnreadableFileError(f"{path.name} is not a regular file.")
        return replace(
            decode_document(path.name, path.read_bytes()), directory=path.resolve().parent
        )
    except OSError as error:
        raise UnreadableFileError(f"{path.name} could not be opened: {error.strerror}.") from None
    except MemoryError:
        raise UnreadableFileError(f"{path.name} {_OUT_OF_MEMORY}") from None


def check_file_size(name: str, size: int) -> None:
    if size > MAX_FILE_MB * 10**6:
        raise UnreadableFileError(
            f"{name} is too large ({size / 1e6:,.1f} MB): the limit is {MAX_FILE_MB} MB. "
            "Clear the notebook's outputs and save it again."
        )


def decode_document(name: str, data: bytes) -> Document:
    try:
        document = _parse_document(name, data)
    except MemoryError:
        raise UnreadableFileError(f"{name} {_OUT_OF_MEMORY}") from None
    if sum(len(cell.source) for cell in document.cells) > MAX_CODE_CHARACTERS:
        raise UnreadableFileError(
            f"{name} exceeds the limit of {MAX_CODE_CHARACTERS:,} characters of code."
        )
    return document


def _parse_document(name: str, data: bytes) -> Document:
    suffix = _CODE_FILE.search(name)
    is_python = bool(suffix and suffix[1].lower() == "py")
    # An invalid byte is nearly always in a comment or in prose, so it must not fail the file.
    text = data.decode(json.detect_encoding(data), "replace")
    if not text or text.isspace():
        raise EmptyFileError(f"{name} is empty.")
    if is_python and not re.match(r'\s*\{\s*"', text):
        return Document(name, (Cell("", _normalize_newlines(text)),))
    try:
        cells = _get_cells(json.loads(text))
        code = tuple(
            Cell(f"cell {n}", _get_source(cell), _get_exception_name(cell), str(cell.get("id", "")))
            for n, cell in enumerate(cells, 1)
            if cell.get("cell_type", "code") == "code"
        )
        text_cells = tuple(
            Cell(f"cell {n}", _get_source(cell), cell_type=cell["cell_type"])
            for n, cell in enumerate(cells, 1)
            if cell.get("cell_type") in ("markdown", "heading", "raw")
        )
        prose = [cell.source for cell in text_cells if cell.cell_type == "markdown"]
        links = any("](../exercises/" in paragraph for paragraph in prose)
    except json.JSONDecodeError as error:
        raise UnreadableFileError(f"{name} {_describe_parse_error(text, error)}") from None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise UnreadableFileError(
            f"{name} is JSON, but not a notebook: it has no valid list of cells."
        ) from None
    return Document(
        name, code, markdown_cell_count=len(prose), links_to_exercises=links, text_cells=text_cells
    )


def _describe_parse_error(text: str, error: json.JSONDecodeError) -> str:
    if re.search(r"^<{7} ", text, re.MULTILINE):
        return "has unresolved git conflict markers. Resolve them and save it again."
    if re.match(r"\s*<", text):
        return "is a web page, not a notebook. Download the .ipynb file itself."
    if not re.match(r"\s*\{", text):
        return "is neither a notebook nor named as a Python file (.py)."
    return (
        f"is damaged or truncated: its JSON is invalid at line {error.lineno}. "
        "Save or download it again."
    )


def _get_cells(notebook: Any) -> list[Any]:
    if "worksheets" in notebook:
        return [cell for sheet in notebook["worksheets"] for cell in sheet["cells"]]
    return list(notebook["cells"])


def _get_source(cell: Any) -> str:
    return _normalize_newlines("".join(cell.get("source") or cell.get("input") or ""))


def _normalize_newlines(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text.removeprefix("\ufeff"))


def _get_exception_name(cell: Any) -> str:
    outputs = [output for output in cell.get("outputs") or () if isinstance(output, dict)]
    return next((str(output["ename"])[:80] for output in outputs if "ename" in output), "")
