"""Parse a roster, and match submissions to its entries."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from retrylab.grading.results import Student
from retrylab.grading.submissions.class_directory import AmbiguousInputError
from retrylab.grading.submissions.names import fold_name, normalize_text, split_words
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.platforms import PLATFORMS, Platform
from retrylab.grading.submissions.roster_header import get_role, parse_roster_table
from retrylab.grading.submissions.table import Row, parse_number, read_text

__all__ = ["Person", "Roster"]

_PRIVATE_ID_PLATFORMS = {platform.name for platform in PLATFORMS if platform.has_private_ids}
_GRADE_PLACEHOLDERS = {"", "na", "needsgrading", "inprogress"}
"""Cells that hold no grade, without case, spaces or punctuation."""


@dataclass(frozen=True, eq=False)
class Person:
    student: Student
    cells: dict[str, str]
    line: int
    group: str = ""

    def get_grade(self, heading: str) -> str:
        """Return the grade under `heading`, or "" for a placeholder like "-" or "Needs Grading"."""
        cell = self.cells.get(heading, "")
        return "" if fold_name(cell) in _GRADE_PLACEHOLDERS else cell


class Roster:
    """The students in a platform's gradebook or in a plain list.

    The constructor raises `UnreadableFileError` if the file is malformed.
    """

    def __init__(self, path: Path, text: str = "", header_line: int | None = None) -> None:
        """Parse the roster `text`, or the file at `path` if `text` is empty.

        `header_line` is the line number of the header, 0 if there is none, or None to detect it.
        """
        self.path, self.text, self.header_line = path, text or read_text(path), header_line
        self.headings, rows = parse_roster_table(path, self.text, header_line)
        self.platform = next((p for p in PLATFORMS if _is_gradebook(p, self.headings)), None)
        self.points_possible: dict[str, str] = {}
        """Canvas's Points Possible row, by heading."""
        self.other_rows: list[dict[str, str]] = []
        """The rows of a Canvas gradebook that have no ID."""
        self.people = self._parse_people(rows)
        if not self.people:
            raise UnreadableFileError(
                f"The roster {path.name} must list at least one student, but has none."
            )
        heading_pattern = self.platform.grade_heading if self.platform else "(?!)"
        self.assignments = {
            heading: match["title"]
            for heading in self.headings
            if (match := re.fullmatch(heading_pattern, heading))
            and "read only" not in self.points_possible.get(heading, "")
        }
        """Maps the heading of each column of grades to the assignment's title."""
        self._index: dict[tuple[str, str], list[Person]] = defaultdict(list)
        for person in self.people:
            for key in set(_get_index_keys(person)):
                self._index[key].append(person)

    def get_max_points(self, heading: str) -> float | None:
        """Return the maximum grade that the gradebook states for the column `heading`.

        Raise `AmbiguousInputError` if the stated value is not a plain number.
        """
        match = self.platform and re.fullmatch(self.platform.grade_heading, heading)
        first_cells = {fold_name(name): cell for name, cell in self.people[0].cells.items()}
        text = match.groupdict().get("points") if match else None
        text = text or self.points_possible.get(heading) or first_cells.get("maximumgrade", "")
        if text and parse_number(text) is None:
            raise AmbiguousInputError(
                f"{self.path.name}: the maximum points of {heading} must be a plain number, "
                f"got {text!r:.40}."
            )
        return parse_number(text)

    def list_people_by_label(self, label: str) -> list[Person]:
        return self._index.get(("label", label), [])

    def find_owners(self, student: Student, name_words: Iterable[str]) -> list[Person]:
        """Return the people who match `student`: an empty list, one person, or a group's members.

        `name_words` are the words of the student's label, excluding the assignment's name. Raise
        `AmbiguousInputError` if the match is ambiguous.
        """
        # Without its receipt, a Blackboard group's name is parsed as a username.
        group_name = student.id if student.platform == "Blackboard" else ""
        members = self._find_people("group", fold_name(student.name), fold_name(group_name))
        if student.platform and members:
            return members
        matches = (
            self._match_platform_id(student)
            if student.platform
            else self._match_label(student, name_words)
        )
        if len(matches) > 1:
            lines = " and ".join(f"{p.student.label} (line {p.line})" for p in matches[:5])
            raise AmbiguousInputError(
                f"{student.label} matches several people in {self.path.name}: {lines}. "
                "Use a roster that has the export's IDs (for Moodle, the grading worksheet), "
                "or rename the submission to an ID or an email address in the roster."
            )
        return matches or ([] if student.platform else self._match_group(student, name_words))

    def _find_people(self, kind: str, *values: str) -> list[Person]:
        matches = (person for v in values if v for person in self._index.get((kind, v), []))
        return list(dict.fromkeys(matches))

    def _match_platform_id(self, student: Student) -> list[Person]:
        if self.platform and self.platform.name == student.platform and self.platform.id_column:
            # Without Blackboard's receipt, the assignment's title shows where a username begins.
            usernames = [
                _normalize_id(prefix[len(title) + 1 :])
                for title in self.assignments.values()
                for prefix in student.others
                if not student.name and prefix.startswith(f"{title}_")
            ]
            return self._find_people("key", *usernames or [_normalize_id(student.id)])
        name = fold_name(student.name)
        name_matches = self._find_people("name", name) or self._find_people("folded", name)
        ids = self._find_people("id", *map(_normalize_id, (student.id, *student.others)))
        if confirmed := [person for person in ids if person in name_matches]:
            return confirmed
        if student.platform not in (*_PRIVATE_ID_PLATFORMS, "Canvas") or not name:
            return ids or name_matches
        # The ID may come from another roster, so it matches only if no name contradicts it.
        compatible = [
            person
            for person in ids
            if not person.student.name
            or any(len(word) > 3 and word in name for word in split_words(person.student.name))
            and student.platform == "Canvas"
        ]
        embedded = self._find_people(
            "id", *(w for w in student.name.casefold().split() if _is_id(w))
        )
        return name_matches or embedded or compatible

    def _match_label(self, student: Student, name_words: Iterable[str]) -> list[Person]:
        if exact := self._find_people("id", _normalize_id(student.label)):
            return exact
        for run in _list_name_candidates(student.label, set(name_words)):
            if matches := self._find_people("folded", run) or self._find_people("name", run):
                return matches
        return self._find_people(
            "id", *(_normalize_id(word) for word in split_words(student.label) if _is_id(word))
        )

    def _match_group(self, student: Student, name_words: Iterable[str]) -> list[Person]:
        groups = (
            self._find_people("group", run)
            for run in _list_name_candidates(student.label, set(name_words))
        )
        return next(filter(None, groups), [])

    def _parse_people(self, rows: Sequence[Row]) -> list[Person]:
        people: dict[Student, Person] = {}
        roles = [get_role(heading) for heading in self.headings]
        for row in rows:
            cells = dict(zip(self.headings, row.cells, strict=False))
            if "pointspossible" in map(fold_name, row.cells):
                self.points_possible = cells
                continue
            if self.platform and self.platform.name == "Canvas" and not cells["ID"]:
                self.other_rows.append(cells)
                continue
            values_by_role: dict[str, list[str]] = defaultdict(list)
            for role, cell in zip(roles, row.cells, strict=False):
                values_by_role[role] += [normalize_text(cell)] if cell else []
            if len(self.headings) < 2 or not any(roles):
                values_by_role = _parse_unlabeled_row(row)
            student = self._build_student(values_by_role, cells)
            if student in people and " " in student.name and not student.others and not student.id:
                raise UnreadableFileError(
                    f"{self.path.name} lists {student.label} twice, on lines "
                    f"{people[student].line} and {row.line}. Delete the duplicate, or add an "
                    "ID column if they are different students."
                )
            if fold_name(student.label):
                people.setdefault(
                    student, Person(student, cells, row.line, "".join(values_by_role["group"]))
                )
        counts = Counter(student.label for student in people)
        for student, person in people.items():
            if counts[student.label] > 1:
                details = [
                    x for x in (*student.others, student.name) if x not in ("", student.label)
                ]
                label = f"{student.label} ({', '.join(details)})"
                people[student] = replace(person, student=replace(student, label=label))
        return list(people.values())

    def _build_student(
        self, values_by_role: dict[str, list[str]], cells: dict[str, str]
    ) -> Student:
        name = " ".join(
            [*values_by_role["first"], *values_by_role["last"]] or values_by_role["name"][:1]
        )
        ids = tuple(identifier.removeprefix("#") for identifier in values_by_role["id"])
        if not self.platform:
            first = next(
                (get_role(h) for h in self.headings if get_role(h) not in ("", "group")), "id"
            )
            label = ids[0] if ids and (first == "id" or not name) else name
            return Student(label, "", "", name, ids)
        key = cells.get(self.platform.id_column, "")
        key = key.split()[-1] if key and self.platform.has_private_ids else key  # "Participant 7"
        display_id = key or "".join(ids[:1])
        label = f"{name} ({display_id})" if name and display_id else name or display_id
        return Student(label, self.platform.name, key, name, ids)


def _is_gradebook(platform: Platform, headings: list[str]) -> bool:
    return all(
        any(re.fullmatch(pattern, h) for h in headings) for pattern in platform.required_headings
    )


def _parse_unlabeled_row(row: Row) -> dict[str, list[str]]:
    """Parse a `row` without headings, such as "ada", "Lovelace, Ada" or "Ada L <ada@x.edu>"."""
    cells = [normalize_text(part.strip()) for cell in row.cells for part in re.split("[<>]", cell)]
    cells = list(filter(None, cells))
    ids = [cell for cell in cells if " " not in cell and re.search(r"[@\d]|^[a-z_.-]+$", cell)]
    name = ", ".join(cell for cell in cells if cell not in ids)
    return defaultdict(list, {"id": ids, "name": [name]})


def _normalize_id(text: str) -> str:
    """Normalize the ID `text`, since a spreadsheet drops leading zeros and may append ".0"."""
    digits = re.fullmatch(r"0*(\d+)(\.0+)?", text)
    return digits[1] if digits else text.casefold()


def _is_id(word: str) -> bool:
    """Return whether `word` is an ID, not a name: over 4 characters, with 2 consecutive digits."""
    return len(word) > 4 and bool(re.search(r"\d\d", word))


def _get_index_keys(person: Person) -> Iterator[tuple[str, str]]:
    student = person.student
    yield from (
        ("label", student.label),
        ("key", _normalize_id(student.id)),
        ("group", fold_name(person.group)),
    )
    for identifier in (student.id, *student.others):
        for variant in (
            _normalize_id(identifier),
            _normalize_id(identifier.partition("@")[0]),
        ):
            yield from (("id", variant), ("folded", fold_name(variant)))
    if " " not in student.name:
        yield "id", _normalize_id(student.name)
    parts = split_words(student.name)
    for rotation in range(len(parts)):  # "Lovelace, Ada" and Canvas's "lovelaceada"
        yield "name", "".join(parts[rotation:] + parts[:rotation])


def _list_name_candidates(label: str, name_words: set[str]) -> list[str]:
    """Return the word sequences of `label` that contain all of `name_words`, longest first."""
    parts = split_words(label)
    spans = [(a, b) for a in range(len(parts)) for b in range(a + 1, len(parts) + 1)]
    spans = [(a, b) for a, b in spans if name_words.isdisjoint(parts[:a] + parts[b:])]
    spans = [(a, b) for a, b in spans if name_words or b - a == len(parts)]
    return ["".join(parts[a:b]) for a, b in sorted(spans, key=lambda span: span[0] - span[1])]
