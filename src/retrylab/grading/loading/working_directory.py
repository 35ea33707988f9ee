"""Copy an answer's directory, so that loading never modifies the user's files."""

from __future__ import annotations

import os
import re
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.resources.abc import Traversable
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from retrylab.core.audit import install_audit_hook
from retrylab.core.ignored_files import IGNORED_NAMES
from retrylab.grading.submissions.archives import MAX_DEPTH
from retrylab.grading.submissions.notebook import MAX_FILE_MB, Document

__all__ = ["OmittedFiles", "copy_working_directory"]


@dataclass
class _CopyBudget:
    file_count: int
    byte_count: int

    @property
    def is_exhausted(self) -> bool:
        return self.file_count <= 0 or self.byte_count <= 0


_REFERENCED_LIMITS = _CopyBudget(file_count=5000, byte_count=MAX_FILE_MB * 10**6)
"""The limits for the files and directories that the code names, and for their contents."""
_UNREFERENCED_LIMITS = _CopyBudget(file_count=100, byte_count=10**7)
_FILE_STEM = re.compile(r"[\w-]+")
_PARENT_PATH = re.compile(
    r"(?:(?<![\w.])\.\.(?![\w.])\W{0,6}|\.parent\b|\bdirname\((?:os\.path\.)?)+"
)


class OmittedFiles:
    """The files and directories that exceeded the copy's limits, and whether one was opened."""

    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self._accessed: Path | None = None
        self._is_recording = False

    @contextmanager
    def record_access(self) -> Iterator[None]:
        if self.paths:  # An audit hook cannot be removed, and slows every later event.
            install_audit_hook(self._handle_audit_event)
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def describe_access(self) -> str:
        if self._accessed is None:
            return ""
        return (
            f"It opens {self._accessed.name}, which exceeds the limit on the files that are copied "
            "for grading. Keep fewer or smaller files beside the notebook."
        )

    def _handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_recording or event not in ("open", "sqlite3.connect"):
            return
        if isinstance(arguments[0], str | bytes | os.PathLike):
            path = Path(os.path.abspath(os.fsdecode(arguments[0])))
            if not self.paths.isdisjoint([path, *path.parents]) and not os.path.exists(path):
                self._accessed = path


def copy_working_directory(document: Document, destination: Path, omitted: OmittedFiles) -> Path:
    """Copy the directory of `document`, and the parents that its code uses, to `destination`.

    The directory may be a user's home directory, so the files that the code references are copied
    first, and the other files have lower limits. Paths that exceed a limit are added to `omitted`.
    Return the copy of the document's directory.
    """
    source_text = "\n".join(cell.source for cell in document.cells)
    with ExitStack() as stack:
        source_root: Traversable
        directory: PurePath
        if document.archive:
            source_root = zipfile.Path(stack.enter_context(zipfile.ZipFile(document.archive)))
            directory = PurePosixPath(document.member).parent
        elif directories := _list_submission_directories(document):
            source_root = directories[: _count_parent_levels(source_text) + 1][-1]
            directory = directories[0].relative_to(source_root)
        else:
            omitted.paths.update(_copy_sibling_files(document, destination, source_text))
            return destination
        safe_parts = [part for part in directory.parts if part not in ("..", directory.anchor)]
        directory = PurePath(*safe_parts)
        (destination / directory).mkdir(parents=True, exist_ok=True)
        omitted.paths.update(_copy_sibling_files(document, destination / directory, source_text))
        omitted.paths.update(_copy_tree(source_root, destination, directory, source_text))
    return destination / directory


def _count_parent_levels(source_text: str) -> int:
    """Return the maximum number of parent directories that a path in `source_text` ascends."""
    paths = _PARENT_PATH.findall(source_text)
    return max((len(re.findall(r"\.\.|parent|dirname", path)) for path in paths), default=0)


def _list_submission_directories(document: Document) -> list[Path]:
    """Return the directory of `document` and its parents, up to the submission's root.

    A file of a flat export has none, because its directory holds other students' files.
    """
    directories = [document.directory, *document.directory.parents] if document.directory else []
    return [path for path in directories if not document.root or path.is_relative_to(document.root)]


def _copy_sibling_files(
    document: Document, document_directory: Path, source_text: str
) -> list[Path]:
    """Copy `document.sibling_files`, and return the destinations of those not copied."""
    remaining_bytes = _REFERENCED_LIMITS.byte_count
    for name, path in document.sibling_files[: _REFERENCED_LIMITS.file_count]:
        with suppress(OSError):
            max_bytes = remaining_bytes
            if name.partition(".")[0] not in source_text:
                max_bytes = min(max_bytes, _UNREFERENCED_LIMITS.byte_count // 10)
            if path.is_file() and (size := path.stat().st_size) <= max_bytes:
                remaining_bytes -= size
                document_directory.mkdir(parents=True, exist_ok=True)
                (document_directory / name).write_bytes(path.read_bytes())
    return [
        document_directory / name
        for name, _ in document.sibling_files
        if not os.path.exists(document_directory / name)
    ]


def _copy_tree(
    source_root: Traversable, destination: Path, document_directory: PurePath, source_text: str
) -> list[Path]:
    """Copy `source_root`, and return the destinations of the paths that exceeded a limit."""
    omitted = []
    referenced_names = set(_FILE_STEM.findall(source_text))
    ancestors = {document_directory, *document_directory.parents}
    referenced_budget = replace(_REFERENCED_LIMITS)
    unreferenced_budget = replace(_UNREFERENCED_LIMITS)

    def is_path_referenced(path: Traversable) -> bool:
        return path.name.partition(".")[0] in referenced_names

    pending = deque([(source_root, PurePath(), True)])
    while pending:
        source, relative_path, has_priority = pending.popleft()
        # A module that was copied after `source` was queued may have added a reference to it.
        budget = (
            referenced_budget if has_priority or is_path_referenced(source) else unreferenced_budget
        )
        is_ancestor = relative_path in ancestors
        if not is_ancestor and (budget.is_exhausted or len(relative_path.parts) > MAX_DEPTH):
            omitted.append(destination / relative_path)
            continue
        budget.file_count -= 1
        with suppress(OSError, zipfile.BadZipFile, RuntimeError):
            if source.is_dir():
                (destination / relative_path).mkdir(exist_ok=True)
                inherits_priority = has_priority and not is_ancestor
                for child in sorted(source.iterdir(), key=lambda child: child.name, reverse=True):
                    if not _should_copy_path(child, source_text):
                        continue
                    child_path = relative_path / child.name
                    if inherits_priority or child_path in ancestors or is_path_referenced(child):
                        pending.appendleft((child, child_path, True))
                    else:
                        pending.append((child, child_path, False))
            elif source.is_file():
                with source.open("rb") as stream:
                    content = stream.read(budget.byte_count + 1)
                if len(content) > budget.byte_count:
                    omitted.append(destination / relative_path)
                    continue
                budget.byte_count -= len(content)
                (destination / relative_path).write_bytes(content)
                if relative_path.suffix == ".py" and budget is referenced_budget:
                    referenced_names.update(_FILE_STEM.findall(content.decode(errors="replace")))
    return omitted


def _should_copy_path(child: Traversable, source_text: str) -> bool:
    """Return whether to copy `child`. A dotfile or a notebook must be named in `source_text`."""
    name = child.name
    if name.startswith(".") or name.endswith(".ipynb"):
        return name.strip(".") != "" and bool(
            re.search(rf"(?<![\w)\]]){re.escape(name)}\b", source_text)
        )
    return name not in IGNORED_NAMES and not child.joinpath("pyvenv.cfg").is_file()
