"""Listing and reading of the files of one submission."""

from __future__ import annotations

import ast
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

from retrylab.core.ignored_files import IGNORED_NAMES
from retrylab.grading.results import Submission
from retrylab.grading.submissions.archives import list_members, open_zip
from retrylab.grading.submissions.names import normalize_text, strip_copy_number
from retrylab.grading.submissions.notebook import (
    MAX_FILE_MB,
    Document,
    UnreadableFileError,
    check_file_size,
    decode_document,
    is_code_file,
    read_document,
)

__all__ = [
    "SubmissionFiles",
    "Upload",
    "collect_files",
    "may_contain_code",
    "is_checks_file",
    "is_ignored_path",
]

_NON_SUBMISSION_NAMES = IGNORED_NAMES | {"__init__.py"}
"""An `__init__.py` is not an answer file, although it is copied with its package."""
_COURSE_DIRECTORIES = ("notebooks", "solutions")
_CHUNK_BYTES = 2**20
_MAX_PARSED_CHARACTERS = 100_000
"""`is_checks_file` runs in the supervisor, and a syntax tree takes up to 1 KB per character."""


class Upload(NamedTuple):
    """A file or a directory that a student submitted."""

    path: Path
    original_name: str
    """The name before the platform renamed it. Empty for a platform's receipt."""
    timestamp: str = ""
    """The time of the attempt, if the platform provides one."""
    upload_id: int = 0
    """Canvas's upload ID, which increases with each file."""


class SubmittedFile(NamedTuple):
    """One file of a submission, after reading."""

    name: str
    """The path relative to the submission."""
    content: Document | UnreadableFileError | None
    """None unless the filename is that of a notebook or a Python file."""
    upload: Upload
    """The upload that contains the file, with the file's own `original_name`."""


@dataclass(frozen=True)
class SubmissionFiles:
    """A submission's uploads, before they are read."""

    row: Submission
    """The student's row, without verdicts."""
    uploads: tuple[Upload, ...]
    is_single_file: bool = False
    """Whether one file was named on the command line, so that it is graded whatever its suffix."""
    shared_files: tuple[Path, ...] | None = None
    """In a class, the files that belong to no student, such as the instructor's data."""
    common_notebook_name: str = ""
    """The notebook name that most of the class use."""

    @property
    def path(self) -> Path:
        return self.uploads[0].path

    @property
    def name(self) -> str:
        return self.row.name

    @cached_property
    def files(self) -> tuple[Path, ...]:
        """Return the paths of the files that may contain an answer."""
        found = (file for upload in self.uploads for file in _walk_files(upload.path))
        return tuple(file for file in found if self.is_single_file or may_contain_code(file))

    @cached_property
    def digest(self) -> str:
        """Return a truncated SHA-256 hash of the contents of `files`."""
        hasher = hashlib.sha256()
        for path in self.files:
            with suppress(OSError):
                if path.is_file() and path.stat().st_size <= MAX_FILE_MB * 10**6:
                    with path.open("rb") as file:
                        while chunk := file.read(_CHUNK_BYTES):
                            hasher.update(chunk)
        return hasher.hexdigest()[:16]

    def read_files(self) -> Iterator[SubmittedFile]:
        """Read every file of the submission, including those inside a zip."""
        for upload in self.uploads:
            root = (
                upload.path.parent
                if len(self.uploads) > 1 or not upload.path.is_dir()
                else upload.path
            )
            for path in _walk_files(upload.path):
                name = normalize_text(path.relative_to(root).as_posix())
                file_upload = (
                    upload
                    if path == upload.path
                    else upload._replace(original_name=normalize_text(path.name))
                )
                try:
                    if path.suffix.lower() == ".zip":
                        yield from self._read_zip(path, name, file_upload)
                    elif self.is_single_file or is_code_file(path):
                        yield SubmittedFile(
                            name,
                            self._attach_siblings(read_document(path), name, upload),
                            file_upload,
                        )
                    else:
                        yield SubmittedFile(name, None, file_upload)
                except UnreadableFileError as error:
                    yield SubmittedFile(name, type(error)(normalize_text(str(error))), file_upload)

    def _attach_siblings(self, document: Document, name: str, upload: Upload) -> Document:
        """Return `document` with the student's other uploads, under their original names."""
        if self.shared_files is None:
            return replace(document, name=name)
        paths_by_name = {path.name: path for path in self.shared_files}
        for other in sorted(self.uploads, key=lambda other: (other.timestamp, other.upload_id)):
            if other.original_name and other.path.is_file():
                names = (other.original_name, other.path.name)
                paths_by_name |= dict.fromkeys([*names, *map(strip_copy_number, names)], other.path)
        files = tuple(
            (filename, path.absolute()) for filename, path in reversed(paths_by_name.items())
        )
        return replace(document, name=name, root=upload.path.resolve(), sibling_files=files)

    def _read_zip(self, path: Path, name: str, upload: Upload) -> Iterator[SubmittedFile]:
        """Read the zip at `path` in memory, with the same exclusion rules as for a directory."""
        with open_zip(path) as archive:
            index = list_members(archive)
            directories = {directory for member in index for directory in member.parents}
            excluded = {
                f.with_name(n)
                for f in directories
                if f.name == "exercises"
                for n in _COURSE_DIRECTORIES
            }
            code_bytes = 0
            for member, info in index.items():
                is_excluded = any(
                    step.startswith(".") or step in _NON_SUBMISSION_NAMES for step in member.parts
                )
                if is_excluded or info.is_dir() or not excluded.isdisjoint(member.parents):
                    continue
                display_name = f"{name}/{member}" if len(self.files) > 1 else str(member)
                content: Document | UnreadableFileError | None = None
                if is_code_file(member):
                    check_file_size(
                        f"The code in {path.name}", code_bytes := code_bytes + info.file_size
                    )
                    try:
                        content = self._attach_siblings(
                            decode_document(display_name, archive.read(info)), display_name, upload
                        )
                        content = replace(content, archive=path.resolve(), member=str(member))
                    except UnreadableFileError as error:
                        content = error
                yield SubmittedFile(
                    display_name, content, upload._replace(original_name=member.name)
                )


def collect_files(path: Path) -> SubmissionFiles:
    """Return the submission that consists of the file or directory at `path`."""
    name = normalize_text(path.resolve().name)
    row = Submission(str(path).encode(errors="replace").decode(), name, ())
    return SubmissionFiles(
        row, (Upload(path, name),), is_single_file=not path.is_dir() and not _is_archive(path)
    )


def may_contain_code(path: PurePath) -> bool:
    return is_code_file(path) or _is_archive(path)


def is_checks_file(document: Document) -> bool:
    """Return whether `document` is a Python file that defines exercises, and so has no answer."""
    if [cell.label for cell in document.cells] != [""] or "lesson" not in document.cells[0].source:
        return False
    source = document.cells[0].source
    nodes: list[ast.AST] = []
    if len(source) <= _MAX_PARSED_CHARACTERS:
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            nodes = list(ast.walk(ast.parse(source)))
    if not nodes:
        return "@exercise(" in source.replace("retrylab.", "")
    decorator_names = {"exercise", "question"}
    decorator_names |= {
        n.asname
        for n in nodes
        if isinstance(n, ast.alias) and n.name in decorator_names and n.asname
    }
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "attr", getattr(node.func, "id", "")) in decorator_names
        and any(keyword.arg == "lesson" for keyword in node.keywords)
        for node in nodes
    )


def is_ignored_path(path: Path) -> bool:
    return (
        path.name.startswith(".")
        or path.name in _NON_SUBMISSION_NAMES
        or os.path.exists(path / "pyvenv.cfg")
        or os.path.exists(path / "conda-meta")
    )


def _is_archive(path: PurePath) -> bool:
    return path.suffix.lower() in (".zip", ".rar", ".7z", ".gz", ".tgz", ".tar")


def _walk_files(path: Path) -> Iterator[Path]:
    """Yield the files under `path`, except the lesson and solution siblings of `exercises`."""
    if not path.is_dir():
        yield path
    pending = [path]
    while pending:
        directory = pending.pop()
        # One level at a time: before Python 3.12, os.walk recurses and can exceed the limit.
        _, subdirectories, files = next(os.walk(directory), ("", [], []))
        yield from (
            directory / n for n in sorted(files) if n[0] != "." and n not in _NON_SUBMISSION_NAMES
        )
        excluded = _COURSE_DIRECTORIES if "exercises" in subdirectories else ()
        for name in sorted(subdirectories, reverse=True):
            child = directory / name
            if not (name in excluded or os.path.islink(child) or is_ignored_path(child)):
                pending.append(child)
