"""The available exercises, by name and lesson. Each is loaded only when it is needed."""

from __future__ import annotations

import difflib
import hashlib
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from retrylab.grading.exercises.exercise import Exercise
from retrylab.grading.exercises.hidden_checks import MarkerError, strip_hidden_parts
from retrylab.grading.submissions.names import split_words

__all__ = [
    "CatalogError",
    "CatalogEntry",
    "load_entries",
    "read_public_source",
    "read_exercises",
    "select_entries",
]

_CHECKS_FILENAME_WORD = re.compile(r"checks?|tests?|exercises?|hidden|public|full|v\d+")


class CatalogError(ValueError):
    """A requested exercise is unknown, or cannot be loaded."""


@dataclass(frozen=True)
class CatalogEntry:
    """A picklable reference to an exercise, which a worker process can load."""

    name: str
    lesson: str
    origin: str | Path
    """The name of the module that defines the exercise, or the path of an instructor's file."""
    is_core: bool = True
    notebook: str = ""
    """The name, without its suffix, of the notebook in which learners answer it."""
    is_public_version: bool = False
    """Whether it is loaded as students receive it, without its file's hidden parts."""
    has_hidden_parts: bool = False
    """Whether its file has hidden-test markers."""

    @property
    def handout_name(self) -> str:
        """Return the probable filename of the notebook that students received."""
        if not isinstance(self.origin, Path):
            return self.notebook
        return "_".join(
            w for w in split_words(self.origin.stem) if not _CHECKS_FILENAME_WORD.fullmatch(w)
        )

    @property
    def is_fully_hidden(self) -> bool:
        """Return whether the checks file or its directory is named "hidden", and so is private."""
        path = self.origin
        return isinstance(path, Path) and "hidden" in (*split_words(path.stem), path.parent.name)

    @property
    def source(self) -> str:
        assert isinstance(self.origin, Path)
        return _read_source(self.origin)

    def get_public_entry(self) -> CatalogEntry | None:
        """Return this entry without its hidden tests, or None if the whole exercise is hidden."""
        assert isinstance(self.origin, Path)
        is_public = any(e.name == self.name for e in read_exercises(self.origin, public=True))
        return replace(self, is_public_version=True) if is_public else None

    def load_exercise(self) -> Exercise:
        if isinstance(self.origin, Path):
            exercises = read_exercises(self.origin, public=self.is_public_version)
            return next(e for e in exercises if e.name == self.name)
        exercise: Exercise = getattr(import_module(self.origin), self.name)
        return exercise


def read_exercises(path: Path, *, public: bool = False) -> list[Exercise]:
    """Return the exercises that the Python file at `path` defines or imports.

    If `public` is true, the file's hidden tests are removed first.
    """
    if not public:
        if found := _execute_file(path.resolve(), _read_source(path)):
            return list(found)
        raise CatalogError(f"{path.name} defines no exercise. Use @retrylab.exercise(lesson=...).")
    try:
        return list(_execute_file(path.resolve(), read_public_source(path, keep_lines=True)))
    except CatalogError as error:
        raise CatalogError(
            f"The checks file is invalid after its hidden tests are removed: {error}"
        ) from error


def read_public_source(path: Path, *, keep_lines: bool = False) -> str:
    """Return the source of the file at `path` without its hidden tests.

    If `keep_lines` is true, line numbers are preserved.
    """
    try:
        return strip_hidden_parts(_read_source(path), keep_lines=keep_lines)
    except MarkerError as error:
        raise CatalogError(f"{path.name} has an unmatched hidden-test marker: {error}.") from None


def _read_source(path: Path) -> str:
    try:
        return decode_source(path.read_bytes())
    except OSError as error:
        raise CatalogError(f"{path} could not be opened: {error.strerror}.") from None
    except (SyntaxError, UnicodeError) as error:
        raise CatalogError(f"{path.name} is not Python source in UTF-8: {error}.") from None


@cache
def _execute_file(path: Path, source: str) -> tuple[Exercise, ...]:
    digest = hashlib.sha256(bytes(path) + source.encode()).hexdigest()
    module = ModuleType(f"_exercises_{digest[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    added = [] if str(path.parent) in sys.path else [str(path.parent)]
    sys.path += added
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = "".join([f", line {f.lineno}" for f in frames if f.filename == str(path)][-1:])
        raise CatalogError(
            f"Cannot load the checks file {path.name}{line}: {type(error).__name__}: {error}"
        ) from error
    finally:
        for directory in added:
            sys.path.remove(directory)
    return tuple({e.name: e for e in vars(module).values() if isinstance(e, Exercise)}.values())


def load_entries(files: Iterable[Path]) -> list[CatalogEntry]:
    entries: dict[str, CatalogEntry] = {}
    for path in dict.fromkeys(path.resolve() for path in files):
        exercises, marked = read_exercises(path), read_public_source(path) != _read_source(path)
        if marked:
            # Report an error in the public version now, before any grading.
            read_exercises(path, public=True)
        for exercise in exercises:
            if exercise.name in entries:
                raise CatalogError(
                    f"Exercise names must be unique, but two exercise files define {exercise.name}."
                )
            entries[exercise.name] = CatalogEntry(
                exercise.name, exercise.lesson, path, has_hidden_parts=marked
            )
    return list(entries.values())


def select_entries(
    entries: Sequence[CatalogEntry], lessons: Iterable[str], names: Iterable[str]
) -> list[CatalogEntry]:
    """Return the `entries` in `lessons` ("4", "01-05,07" or a file), filtered by `names`."""
    known_names = [entry.name for entry in entries]
    in_lessons: set[str] = set()
    for lesson in _split_options(lessons):
        found = {entry.name for entry in entries if _matches_lesson(lesson, entry)}
        if not found:
            lesson_list = ", ".join(dict.fromkeys(entry.lesson for entry in entries))
            raise CatalogError(
                f"Lesson {lesson!r} has no exercises. Lessons with exercises: {lesson_list}."
            )
        in_lessons |= found
    named = _split_options(names)
    for name in named:
        if name not in known_names:
            suggestions = difflib.get_close_matches(name, known_names, 1)
            advice = (
                f"Did you mean {suggestions[0]}?"
                if suggestions
                else f"There are: {', '.join(known_names)}."
            )
            raise CatalogError(f"There is no exercise named {name!r}. {advice}")
        if in_lessons and name not in in_lessons:
            lesson = entries[known_names.index(name)].lesson
            raise CatalogError(f"{name} is in lesson {lesson}, which --lesson does not select.")
    return [entry for entry in entries if entry.name in (named or in_lessons)]


def _split_options(options: Iterable[str]) -> list[str]:
    return [part.strip() for option in options for part in option.split(",")]


def _matches_lesson(lesson: str, entry: CatalogEntry) -> bool:
    if isinstance(entry.origin, Path) and Path(lesson).resolve() == entry.origin:
        return True
    span = re.fullmatch(r"(\d+)(?:\s*[-–]\s*(\d+))?", lesson)
    if span and entry.lesson.isdecimal():
        return int(span[1]) <= int(entry.lesson) <= int(span[2] or span[1])
    return bool(lesson) and lesson in (entry.lesson, entry.notebook)
