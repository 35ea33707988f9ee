"""Lookup of each exercise's answer among the files of a submission."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from retrylab.grading.exercises.catalog import CatalogEntry
from retrylab.grading.loading.mistake_hints import suggest_rename
from retrylab.grading.loading.statements import Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.loading.text_cells import describe_text_cells
from retrylab.grading.submissions.names import (
    fold_name,
    split_words,
    strip_copy_number,
    strip_extensions,
)
from retrylab.grading.submissions.notebook import (
    Cell,
    Document,
    EmptyFileError,
    UnreadableFileError,
)
from retrylab.grading.submissions.submission_files import SubmissionFiles, Upload, is_checks_file

__all__ = ["AnswerFinder"]

_COPY_MARKER = re.compile(r"^copy of |[- ]copy ?\d*\.|\(\d+\)\.", re.I)
_SCRATCH_WORD = re.compile(
    r"(tests?|testing|scratch\w*|untitled|draft|te?mp|try|play(ground)?|sandbox|debug"
    r"|experiments?|backup|bak|old|checkpoint)\d*"
)
_UPDATED_NOTEBOOK = re.compile(r"\.new\d*\.ipynb$")
"""Matches the new version that `retrylab start` writes beside a notebook with local edits."""
_CHECKS_FILE = re.compile(r"""\bexercises\s*=[^)]*?([^/\\"']+\.py)["']""")
_MAX_WARNINGS = 20


class AnswerFinder:
    """Parses the files of `submission` that mention any of `entries`, and locates each answer."""

    def __init__(self, submission: SubmissionFiles, entries: Collection[CatalogEntry]) -> None:
        self.outlines: list[Outline] = []
        self.unreadable: dict[str, str] = {}
        self.checks_sources: set[str] = set()
        """The source of each checks file in the submission."""
        self.checks_filenames: set[str] = set()
        """The filenames that the submission passes to `check` as `exercises=`."""
        self._submission, self._entries = submission, entries
        self._empty_filenames: set[str] = set()
        self._uploads_by_name: dict[str, Upload] = {}
        self._skipped_lesson_warnings: list[str] = []
        self._documents: list[Document] = []
        """The documents that may contain an answer, in a cell of any type."""
        other_names = []
        has_notebook = False
        for name, document, upload in submission.read_files():
            self._uploads_by_name[name] = upload
            if document is None:
                other_names.append(name)
            elif isinstance(document, UnreadableFileError):
                self.unreadable[name] = str(document)
                if isinstance(document, EmptyFileError):
                    self._empty_filenames.add(name)
            elif is_checks_file(document):
                self.checks_sources.add(document.cells[0].source)
                other_names.append(name)
            else:
                has_notebook |= ".ipynb" in name.lower()
                self._add_document(document)
        if other_names and not (has_notebook or self.outlines or self.unreadable):
            self.unreadable[""] = self._describe_missing_answer_file(other_names)

    def _describe_missing_answer_file(self, names: list[str]) -> str:
        names = [name for name in names if self._uploads_by_name[name].original_name] or names
        name_list = ", ".join(names[:3])
        if len(names) > 3:
            name_list += ", ..."
        return f"No notebook or Python file of answers was submitted: {name_list}."

    def _add_document(self, document: Document) -> None:
        is_single_file = self._submission.is_single_file
        if not self._mentions_exercise(document.cells):
            is_lesson = document.links_to_exercises and not is_single_file
            if not is_lesson and self._mentions_exercise(document.text_cells):
                self._documents.append(document)
            return
        for cell in document.cells:
            self.checks_filenames.update(_CHECKS_FILE.findall(cell.source))
        outline = Outline(document)
        is_attempted = any(outline.has_attempt(entry.name) for entry in self._entries)
        if _UPDATED_NOTEBOOK.search(document.name) and not is_attempted and not is_single_file:
            return
        if document.links_to_exercises and not outline.checked_names and not is_single_file:
            self._skipped_lesson_warnings.append(
                f"{document.name} is a lesson, so no answer was taken from it."
            )
        else:
            self.outlines.append(outline)
            self._documents.append(document)

    def _mentions_exercise(self, cells: Sequence[Cell]) -> bool:
        return any(entry.name in cell.source for cell in cells for entry in self._entries)

    def describe_text_cells(self, entry: CatalogEntry) -> list[str]:
        """Return a warning for each Markdown or raw cell that contains code of the answer to
        `entry`.
        """
        outline, _ = self.find_outline(entry)
        selection = StaticSlice(outline, entry.name) if outline else None
        is_attempted = outline and outline.has_attempt(entry.name)
        documents = [outline.document] if outline and is_attempted else self._documents
        return [
            warning
            for document in documents
            for warning in describe_text_cells(document, entry.name, selection)
        ]

    def has_reference(self, entry: CatalogEntry) -> bool:
        """Return whether the latest attempt defines or checks the answer to `entry`."""
        return any(
            _defines_or_checks_answer(outline, entry)
            for outline in self._get_latest_outlines(entry)
        )

    def has_attempt(self, entry: CatalogEntry) -> bool:
        return any(outline.has_attempt(entry.name) for outline in self.outlines)

    def find_outline(self, entry: CatalogEntry) -> tuple[Outline | None, list[str]]:
        """Return the outline to grade for `entry`, and a warning if another file has an answer."""
        candidates = self._find_candidates(entry, self._get_latest_outlines(entry))
        best = max(candidates, key=lambda outline: self._rank_outline(outline, entry), default=None)
        other_filenames = ", ".join(
            outline.document.name
            for outline in self._find_candidates(entry, self.outlines)
            if outline is not best and all(self._rank_outline(outline, entry)[:2])
        )
        if not other_filenames:
            return best, []
        if best is None:
            return None, [
                f"{entry.name} is in {other_filenames}, but only the latest attempt counts."
            ]
        name = best.document.name
        return best, [f"{entry.name} is also in {other_filenames}. The one in {name} was graded."]

    def _rank_outline(self, outline: Outline, entry: CatalogEntry) -> tuple[object, ...]:
        """Return a sort key that is highest for the `outline` most likely to answer `entry`."""
        path, upload = outline.document.name, self._uploads_by_name[outline.document.name]
        name = upload.original_name
        titles = [
            entry.handout_name,
            entry.lesson if isinstance(entry.origin, Path) else "",
            self._submission.common_notebook_name,
        ]
        title_words = {word for title in titles[:2] for word in split_words(title)}
        is_scratch = any(
            _SCRATCH_WORD.fullmatch(word) for word in split_words(name) if word not in title_words
        )
        return (
            outline.has_attempt(entry.name),
            not all(
                statement.import_path for statement in outline.get_binding_statements(entry.name)
            ),
            not (is_scratch or _UPDATED_NOTEBOOK.search(name)),
            upload.upload_id,
            [
                bool(title) and fold_name(title) in fold_name(strip_extensions(name))
                for title in titles
            ],
            not _COPY_MARKER.search(name),
            entry.name in outline.checked_names,
            outline.document.markdown_cell_count,
            sum(bool(outline.get_binding_statements(other.name)) for other in self._entries),
            -path.count("/"),
            # Students number their resubmissions, so the last name in natural order is the latest.
            [_pad_numbers(strip_extensions(name)), _pad_numbers(strip_extensions(path))],
        )

    def _find_candidates(self, entry: CatalogEntry, outlines: list[Outline]) -> list[Outline]:
        """Return the `outlines` that define the answer to `entry`.

        A module that a notebook imports the answer from is excluded: the notebook is graded.
        """
        candidates = [outline for outline in outlines if outline.get_binding_statements(entry.name)]
        imported = _find_imported_modules(candidates, [entry])
        return [outline for outline in candidates if self._get_module_name(outline) not in imported]

    def _get_latest_outlines(self, entry: CatalogEntry) -> list[Outline]:
        """Return the outlines of the latest attempt at the lesson of `entry`.

        An upload of only a comment or a PDF is not an attempt.
        """
        if not any(upload.timestamp for upload in self._submission.uploads):
            return self.outlines
        lesson = [other for other in self._entries if other.lesson == entry.lesson]
        imported = _find_imported_modules(self.outlines, lesson)
        files = [
            outline.document.name
            for outline in self.outlines
            if any(_defines_or_checks_answer(outline, other) for other in lesson)
            and self._get_module_name(outline) not in imported
        ]
        other_notebooks = {other.notebook for other in self._entries} - {"", entry.notebook}
        files += [
            name
            for name in self.unreadable
            if name
            and not name.endswith(".py")
            and not any(notebook in name for notebook in other_notebooks)
        ]
        latest_timestamp = max(
            (self._uploads_by_name[name].timestamp for name in files), default=""
        )
        return [
            outline
            for outline in self.outlines
            if self._uploads_by_name[outline.document.name].timestamp == latest_timestamp
        ]

    def _get_module_name(self, outline: Outline) -> str | None:
        original = PurePosixPath(self._uploads_by_name[outline.document.name].original_name)
        alias = (
            strip_copy_number(original.name) if outline.document.sibling_files else original.name
        )
        return PurePosixPath(alias).stem if original.suffix == ".py" else None

    def suggest_rename(self, entry: CatalogEntry, entries: Sequence[CatalogEntry]) -> str:
        """Return a hint if a definition is similar to the missing answer to `entry`, or "".

        Definitions with the name of one of `entries` are never suggested.
        """
        exercise_names = {other.name for other in entries}
        checking_outlines = [
            outline for outline in self.outlines if entry.name in outline.checked_names
        ]
        for outline in checking_outlines or self.outlines:
            if hint := suggest_rename(entry.load_exercise(), outline, exercise_names):
                return hint
        return ""

    def get_unreadable_reason(self, entry: CatalogEntry, entries: Sequence[CatalogEntry]) -> str:
        """Return the error of an unreadable file that may contain the answer to `entry`, or ""."""
        for name, reason in self.unreadable.items():
            is_empty_module = name in self._empty_filenames and name.lower().endswith(".py")
            if is_empty_module and self.outlines:
                continue
            matching_notebooks = {
                other.notebook for other in entries if other.notebook and other.notebook in name
            }
            if entry.notebook in matching_notebooks or not (
                matching_notebooks or self.has_reference(entry)
            ):
                return reason
        return ""

    def list_warnings(self) -> tuple[str, ...]:
        """Return the warnings about the whole submission, truncated to `_MAX_WARNINGS`."""
        warnings = [
            *self.unreadable.values(),
            *self._skipped_lesson_warnings,
            *dict.fromkeys(self._describe_file_choices()),
        ]
        for outline in self.outlines:
            warnings += outline.find_warnings()
        if len(warnings) > _MAX_WARNINGS:
            warnings[_MAX_WARNINGS:] = [f"And {len(warnings) - _MAX_WARNINGS} more warnings."]
        return tuple(warnings)

    def _describe_file_choices(self) -> Iterator[str]:
        """Yield a warning for each file selection that `find_outline` does not report."""
        timestamps = sorted({upload.timestamp for upload in self._submission.uploads})
        for entry in self._entries:
            best, _ = self.find_outline(entry)
            if not best:
                continue
            name = best.document.name
            if len(timestamps) > 1:
                timestamp = self._uploads_by_name[name].timestamp
                warning = f"Of {len(timestamps)} attempts, that of {timestamp} was graded."
                if timestamp != timestamps[-1]:
                    warning += f" That of {timestamps[-1]} does not replace it."
                yield warning
            for other in self._find_candidates(entry, self.outlines):
                if best.has_attempt(entry.name) and not other.has_attempt(entry.name):
                    yield f"{name} was graded where {other.document.name} is blank."
        modules = defaultdict(list)
        for upload in sorted(
            self._submission.uploads, key=lambda upload: (upload.timestamp, upload.upload_id)
        ):
            if upload.original_name.endswith(".py") and self._submission.shared_files is not None:
                modules[strip_copy_number(upload.original_name)].append(upload.path.name)
        for module, (*previous, last) in modules.items():
            if previous:
                yield f"{module} is taken from {last}, and not from {', '.join(previous)}."


def _defines_or_checks_answer(outline: Outline, entry: CatalogEntry) -> bool:
    return bool(outline.get_binding_statements(entry.name)) or entry.name in outline.checked_names


def _pad_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _find_imported_modules(outlines: list[Outline], entries: list[CatalogEntry]) -> set[str]:
    """Return the modules from which `outlines` may import or `%run` the answers to `entries`."""
    statements = (
        statement.node
        for outline in outlines
        if not outline.document.name.endswith(".py")
        for entry in entries
        if outline.has_attempt(entry.name)
        for statement in outline.get_binding_statements(entry.name)
        if statement.import_path or statement.is_dynamic
    )
    texts = (ast.unparse(node) for node in statements if isinstance(node, ast.stmt))
    return {word for text in texts for word in re.findall(r"[\w-]+", text)}
