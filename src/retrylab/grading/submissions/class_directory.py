"""Assign the files of a class's directory to students."""

from __future__ import annotations

import calendar
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from retrylab.grading.results import Student, Submission
from retrylab.grading.submissions.archives import list_members, open_zip
from retrylab.grading.submissions.names import (
    extract_name_words,
    fold_name,
    is_generic_word,
    normalize_text,
    split_words,
    strip_copy_number,
    strip_extensions,
)
from retrylab.grading.submissions.notebook import UnreadableFileError, read_document
from retrylab.grading.submissions.platforms import PLATFORMS
from retrylab.grading.submissions.submission_files import (
    SubmissionFiles,
    Upload,
    is_checks_file,
    is_ignored_path,
    may_contain_code,
)

__all__ = ["AmbiguousInputError", "SubmissionIdentifier"]

_GRADESCOPE = "submission_metadata.yml"
# A number of four digits or more that is neither a year nor a date.
_ID = re.compile(r"(?<![^\W_])(?!20\d\d(?:[01]\d[0-3]\d)?(?!\d))[A-Za-z]{0,3}\d{4,}(?![^\W_])")
_COPY = re.compile(r"^Copy of |(-Copy\d+| - Copy| copy)(?=\.)")
_VERSION = re.compile(r"(?i)([-_. ]*(\(\d+\)|\.new\d*|(?<![^\W_])(v\d+|final|old|copy\d*)))+$")
_PRIMARY_SUFFIXES = (".ipynb", ".zip")
_AMBIGUITY_ADVICE = (
    "Pass --student-id with a regex for the student ID, or use a directory per student."
)


class AmbiguousInputError(Exception):
    """The input has several interpretations. The message explains how to disambiguate it."""


@dataclass
class _Entry:
    """A top-level file or directory in a class directory."""

    upload: Upload
    owner: Student | None = None
    late: str = ""
    prefix: str = ""
    """Blackboard's prefix: the assignment's title and the username, joined by an underscore."""


@dataclass(frozen=True)
class SubmissionIdentifier:
    """A parser that identifies students by filename.

    An entry whose name matches no known pattern is treated as a separate student.
    """

    notebooks: Collection[str] = ()
    """The course's notebook names. A prefix or suffix on one of them identifies a student."""
    titles: Collection[str] = ()
    """The names of the assignment and of its files."""
    pattern: re.Pattern[str] | None = None
    canvas_ids: Collection[str] = ()
    """The roster's Canvas IDs, which confirm a filename whose name part looks like no person's."""

    def find_root(self, directory: Path, *, zipped: bool = False) -> Path:
        """Return the directory of the submissions, skipping wrapper directories in `directory`."""
        children_found = [
            c for c in _list_directory(directory) if c.is_dir() or may_contain_code(c)
        ]
        if (
            len(children_found) != 1
            or not children_found[0].is_dir()
            or _parse_filename(children_found[0]).owner
        ):
            return directory
        if (directory / _GRADESCOPE).exists():
            return directory
        grandchildren = _list_directory(subdirectory := children_found[0])
        is_platform_download = any(
            c.name == _GRADESCOPE or _parse_filename(c).owner for c in grandchildren
        )
        work = [
            c
            for c in grandchildren
            if c.is_dir() or (may_contain_code(c) and not _is_checks_path(c))
        ]
        named = [c for c in work if self._contains_name(c.name)]
        is_single_student = len(named) < 2 and any(c.is_file() and c not in named for c in work)
        is_single_student |= (subdirectory / "exercises").is_dir()
        if (
            is_platform_download
            or subdirectory.name.endswith("-submissions")
            or (zipped and not is_single_student)
        ):
            return self.find_root(subdirectory, zipped=zipped)
        return directory

    def extract_owner_name(self, name: str) -> str:
        return extract_name_words(name, [*self.titles, *self.notebooks])

    def _contains_name(self, name: str) -> bool:
        return bool(self.extract_owner_name(name)) or strip_extensions(name).isdecimal()

    def list_class_submissions(
        self, directory: Path, excluded: Collection[Path] = ()
    ) -> tuple[list[SubmissionFiles], list[str]]:
        """Return each student's submission in `directory`, and the names of unassigned files."""
        paths = [
            p
            for p in _list_directory(directory)
            if p.resolve() not in excluded and p.name != _GRADESCOPE
        ]
        children = [_parse_filename(path) for path in paths]
        self._assign_owners(children)
        work, unowned = [], []
        for child in children:
            path = child.upload.path
            document = path.suffix.lower() in (".pdf", ".doc", ".docx") and self.extract_owner_name(
                path.name
            )
            is_unowned = not (child.owner or path.is_dir() or may_contain_code(path) or document)
            if not child.owner and len(self.list_owners(path)) > 1:
                if path.is_dir() or not any(other.owner for other in children):
                    self.reject_class_directory(path)
                is_unowned = True  # The other entries were unpacked from this zip.
            if is_unowned or (not (child.owner and child.owner.platform) and _is_checks_path(path)):
                unowned.append(path)
            else:
                work.append(child)
        shared = tuple(path for path in unowned if not may_contain_code(path))
        found = self._group_entries_by_student(
            work, shared, _read_gradescope_groups(directory / _GRADESCOPE)
        )
        most_common = Counter(
            name for submission in found for name in _get_notebook_names(submission)
        ).most_common(1)
        if most_common and most_common[0][1] > max(1, len(found) / 2):
            found = [
                replace(submission, common_notebook_name=most_common[0][0]) for submission in found
            ]
        return found, [normalize_text(path.name) for path in unowned]

    def list_path_submissions(self, paths: Sequence[Path]) -> list[SubmissionFiles]:
        """Return the submissions at the command-line `paths`, to be merged into a class record."""
        children = [_parse_filename(path) for path in paths]
        self._assign_owners(children, together=False)
        found = self._group_entries_by_student([child for child in children if child.owner], (), {})
        for child in children:
            if not child.owner:
                path = child.upload.path
                label_text = path.resolve().name if path.is_dir() else strip_extensions(path.name)
                # In late/ada/homework.ipynb, the directory identifies the student.
                if not (self._contains_name(label_text) or path.is_dir()):
                    label_text = (
                        path.parent.name
                        if self.extract_owner_name(path.parent.name)
                        else label_text
                    )
                submission = _build_submission_files(
                    [child], Student(normalize_text(label_text)), ()
                )
                found.append(replace(submission, shared_files=None))
        return found

    def identify_row(self, row: Submission) -> Submission:
        """Return `row`, which has only a path and a name, with its student and attempt added."""
        if not row.path:
            return replace(row, student=Student(row.name))
        [found] = (work.row for work in self.list_path_submissions([Path(row.path)]))
        assert found.student
        label = found.name if row.name == Path(row.path).name else row.name
        student = replace(found.student, label=label)
        return replace(row, student=student, attempt=found.attempt, late=row.late or found.late)

    def reject_class_directory(self, path: Path) -> None:
        if len(self.list_owners(path)) > 1:
            raise AmbiguousInputError(
                f"{path} contains several students' submissions. Pass it alone to --class."
            )

    def list_owners(self, path: Path) -> set[str]:
        """Return the students named by platform filenames in the directory or zip at `path`."""
        children_found: list[Path] = []
        with suppress(UnreadableFileError, OSError):
            if path.is_dir():
                children_found = _list_directory(path)
            elif path.suffix.lower() == ".zip":
                with open_zip(path) as archive:
                    children_found = [
                        path / name.parts[0] for name in list_members(archive) if name.parts
                    ]
        children = [
            _parse_filename(child)
            for child in set(children_found)
            if may_contain_code(child) or not child.suffix
        ]
        return {c.prefix or self.extract_owner_name(c.owner.name) for c in children if c.owner} - {
            ""
        }

    def _assign_owners(self, children: list[_Entry], together: bool = True) -> None:
        self._assign_blackboard_usernames([child for child in children if child.prefix])
        self._reject_false_canvas_names(
            [c for c in children if c.owner and c.owner.platform == "Canvas"]
        )
        for child in children:
            name = _get_original_name(child.upload.path)
            if self.pattern and (match := self.pattern.search(name)):
                label = "".join(filter(None, match.groups())) or match[0]
                rest = (name[: match.start()] + name[match.end() :]).lstrip(" ._-")
                if not child.owner and "." in rest:
                    child.upload = child.upload._replace(original_name=rest)
                child.owner = Student(label)
            elif not (child.owner or self.pattern) and (
                label := self._extract_notebook_affix(name)
            ):
                child.owner = Student(label)
        if together and not self.pattern:
            self._assign_numeric_ids(
                [c for c in children if not (c.owner or c.upload.path.is_dir())]
            )

    def _assign_blackboard_usernames(self, children: list[_Entry]) -> None:
        """Split the filename prefix of each of `children` into assignment title and username.

        Either part may contain underscores.
        """
        prefixes = [prefix.split("_") for prefix in {child.prefix for child in children}]
        common_prefix = os.path.commonprefix(prefixes) if len(prefixes) > 1 else None
        receipts = {c.prefix: c.upload.path for c in children if not c.upload.original_name}
        for child in children:
            segments, split_index = child.prefix.split("_"), 1
            while split_index < len(segments) - 1 and (
                all(
                    is_generic_word(word, self.titles)
                    for word in split_words(segments[split_index])
                )
                if common_prefix is None
                else split_index < len(common_prefix)
                and not re.fullmatch("[a-z]", segments[split_index])
            ):
                split_index += 1
            name, username = _read_receipt(receipts.get(child.prefix))
            if not child.prefix.endswith(f"_{username}"):
                name, username = "", "_".join(segments[split_index:])
            child.owner = Student(username, "Blackboard", username, name, (child.prefix,))

    def _reject_false_canvas_names(self, children: list[_Entry]) -> None:
        """Clear the owner of `children` that are false positives for Canvas's filename pattern.

        An example is `lab_4_2026_ada.ipynb`.
        """
        by_owner = _group_entries_by_owner(children)
        for owner, entries in by_owner.items():
            if not owner.name or any(child.late for child in entries):
                continue
            uploads = {child.upload.upload_id for child in entries}
            # If the ID is too long to be an assignment number, 20260102 is an upload ID and not a
            # date.
            is_short_id = len(owner.id) < 4
            date = r"20\d\d([01]\d[0-3]\d)?" if is_short_id else r"20\d\d"
            is_dated = all(re.fullmatch(date, str(n)) for n in uploads)
            differently_named = self._find_differently_named_files(entries)
            # In cs_101_100234_work.ipynb, 101 may be the course and 100234 the student.
            if max(Counter(child.upload.original_name for child in entries).values()) > (
                1 if is_short_id else 2
            ):
                differently_named = entries
            is_name = re.search(r"[^\W\d_]", self.extract_owner_name(owner.name))
            if (
                not (is_name or owner.id in self.canvas_ids)
                or is_dated
                or (differently_named and len(uploads) == 1)
            ):
                for child in entries:
                    child.owner, child.upload = (
                        None,
                        Upload(child.upload.path, child.upload.path.name),
                    )
            elif (
                differently_named
                and all(other.name == owner.name for other in by_owner)
                and not self.pattern
            ):
                raise AmbiguousInputError(_describe_ambiguous_owner(owner, differently_named))

    def _assign_numeric_ids(self, children: list[_Entry]) -> None:
        """Assign student IDs to `children` whose filenames differ only in a number.

        A number that is the same in all filenames, such as a course number, is not an ID.
        """
        found = [(c, m) for c in children if (m := _ID.search(_get_original_name(c.upload.path)))]
        ids = defaultdict(set)
        for _, match in found:
            ids[
                fold_name(strip_extensions(match.string[match.end() :]))
                or match.string[: match.start()]
            ].add(match[0])
        if all(len(numbers) == 1 for numbers in ids.values()):
            return
        for child, match in found:
            after = match.string[match.end() :].lstrip(" _-")
            before = match.string[: match.start()].rstrip(" _-")
            original = before + after if after.startswith(".") else after
            child.owner, child.upload = (
                Student(match[0]),
                child.upload._replace(original_name=original),
            )
        by_owner = _group_entries_by_owner([child for child, _ in found])
        for owner, entries in by_owner.items():
            differently_named = self._find_differently_named_files(entries)
            if any(
                len(ids[fold_name(strip_extensions(c.upload.original_name))]) < len(by_owner)
                for c in differently_named
            ):
                raise AmbiguousInputError(_describe_ambiguous_owner(owner, differently_named))

    def _find_differently_named_files(self, entries: list[_Entry]) -> list[_Entry]:
        """Return one of `entries` per distinct owner name, or [] if there are fewer than two names.

        Names are extracted from the filenames of one file type: the first of .ipynb, .zip and .py
        that occurs in `entries`.
        """
        for suffix in (".ipynb", ".zip", ".py"):
            if same_type := [child for child in entries if child.upload.path.suffix == suffix]:
                named = {
                    self.extract_owner_name(strip_copy_number(child.upload.original_name)): child
                    for child in same_type
                }
                named.pop("", None)
                return list(named.values()) if len(named) > 1 else []
        return []

    def _extract_notebook_affix(self, name: str) -> str:
        for notebook in self.notebooks:
            if notebook and notebook in name:
                before, _, after = name.removeprefix("Copy of ").partition(notebook)
                sides = (before, _VERSION.sub("", strip_extensions(after)))
                return "_".join(filter(None, (side.strip(" ._-") for side in sides)))
        return ""

    def _group_entries_by_student(
        self, children: list[_Entry], shared: tuple[Path, ...], groups: dict[str, list[Student]]
    ) -> list[SubmissionFiles]:
        entries_by_label: dict[str, list[_Entry]] = defaultdict(list)
        students: dict[str, Student] = {}
        for child in children:
            name = _get_original_name(child.upload.path)
            label_text = Student(name if child.upload.path.is_dir() else strip_extensions(name))
            for student in groups.get(name) or [child.owner or label_text]:
                students.setdefault(student.label, student)
                entries_by_label[student.label].append(child)
        return [
            _build_submission_files(entries_by_label[label], students[label], shared)
            for label in sorted(entries_by_label)
        ]


def _build_submission_files(
    children: list[_Entry], student: Student, shared: tuple[Path, ...]
) -> SubmissionFiles:
    children = sorted(children, key=lambda child: not may_contain_code(child.upload.path))
    last = max(children, key=lambda child: (child.upload.timestamp, child.upload.upload_id))
    attempt = last.upload.timestamp or (
        f"upload {last.upload.upload_id:020}" if last.upload.upload_id else ""
    )
    main = max(
        children,
        key=lambda c: (
            c.upload.timestamp,
            c.upload.path.suffix in _PRIMARY_SUFFIXES,
            c.upload.upload_id,
        ),
    )
    path = str(main.upload.path).encode(errors="replace").decode()
    row = Submission(path, student.label, (), student=student, attempt=attempt, late=last.late)
    return SubmissionFiles(row, tuple(child.upload for child in children), shared_files=shared)


def _list_directory(directory: Path) -> list[Path]:
    return [child for child in sorted(directory.iterdir()) if not is_ignored_path(child)]


def _parse_filename(path: Path) -> _Entry:
    """Parse the student, timestamp and original name that a platform encodes in `path`'s name."""
    name = _get_original_name(path)
    for platform in PLATFORMS:
        if match := re.fullmatch(platform.filename_pattern, name, re.DOTALL):
            groups = defaultdict(str, match.groupdict(""))
            label = platform.label_template.format_map(groups).strip("_")
            owner = Student(label, platform.name, groups["id"], groups["name"])
            part = Upload(
                path,
                groups["original"],
                _parse_timestamp(groups["when"], name),
                int(groups["upload"] or 0),
            )
            return _Entry(part, owner, groups["late"].lower(), groups["prefix"])
    return _Entry(Upload(path, normalize_text(path.name)))


def _parse_timestamp(text: str, name: str) -> str:
    """Convert `text` ("2026-01-02-09-05-00" or "Jan 2, 2026 905 AM") to a sortable timestamp."""
    if not text or re.fullmatch(r"[\d-]{19}", text):
        return text and f"{text[:10]} {text[11:].replace('-', ':')}"
    months = [month.lower() for month in calendar.month_abbr]
    month = next((months.index(word[:3]) for word in split_words(text) if word[:3] in months), 0)
    match = re.match(r"\D*(\d\d?)\D+(\d{4})\D+(\d\d?)\D?(\d\d)\s*(?:([ap])\.?m)?", text, re.I)
    if not (month and match):
        raise AmbiguousInputError(
            f"The date in {name!r} cannot be parsed, so the attempts cannot be ordered. "
            "Download the export in English."
        )
    day, year, hour, minute, meridiem = match.groups()
    hours = int(hour)
    if meridiem:
        hours = hours % 12 + (12 if meridiem.lower() == "p" else 0)
    return f"{year}-{month:02}-{int(day):02} {hours:02}:{minute}:00"


def _read_receipt(path: Path | None) -> tuple[str, str]:
    """Return the name and username in the Blackboard receipt at `path`.

    The expected format is "Name: Ada Lovelace (a_lovelace)".
    """
    if path and path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as receipt:
            if match := re.fullmatch(r"[^:]+: (.*) \((.+)\)\s*", receipt.readline(1000)):
                return match[1], match[2]
    return "", ""


def _read_gradescope_groups(path: Path) -> dict[str, list[Student]]:
    """Return the submitters of each directory, from the Gradescope metadata at `path`."""
    if not path.is_file():
        return {}
    import yaml

    try:
        # Long exports have a stray end-of-document line between two submissions.
        text = re.sub(r"(?m)^(\.\.\.|---)\s*$", "", path.read_text(encoding="utf-8"))
        listed = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)) or {}
        people = {
            directory: list(_parse_submitters(entry[":submitters"]))
            for directory, entry in listed.items()
        }
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableFileError(
            f"{path.name} is not valid Gradescope metadata: {error!s:.200}"
        ) from None
    namesakes = Counter(label for label, _ in {(p.label, p.id) for g in people.values() for p in g})
    return {
        directory: [
            replace(p, label=f"{p.label} ({p.id})") if namesakes[p.label] > 1 else p for p in group
        ]
        for directory, group in people.items()
    }


def _parse_submitters(submitters: list[dict[str, str]]) -> Iterator[Student]:
    for person in submitters:
        name, *ids = (person.get(key, "").strip() for key in (":name", ":email", ":sid"))
        ids = [identifier for identifier in ids if identifier not in ("", "~", "null")]
        if name or ids:
            yield Student(name or ids[0], "Gradescope", "".join(ids[:1]), name, tuple(ids[1:]))


def _group_entries_by_owner(children: list[_Entry]) -> dict[Student, list[_Entry]]:
    found = defaultdict(list)
    for child in children:
        assert child.owner
        found[child.owner].append(child)
    return found


def _get_notebook_names(submission: SubmissionFiles) -> set[str]:
    originals = {part.path: part.original_name for part in submission.uploads}
    names = (originals.get(file, file.name) for file in submission.files)
    return {strip_extensions(strip_copy_number(name)) for name in names if name.endswith(".ipynb")}


def _describe_ambiguous_owner(owner: Student, differently_named: list[_Entry]) -> str:
    first, second = (normalize_text(child.upload.path.name) for child in differently_named[:2])
    return (
        f"{first} and {second} may belong to {owner.label} or to two different students. "
        f"{_AMBIGUITY_ADVICE}"
    )


def _get_original_name(path: Path) -> str:
    """Return the filename, or the original's if `path` is a copy in the same directory."""
    original = _COPY.sub("", path.name)
    return normalize_text(original if os.path.exists(path.parent / original) else path.name)


def _is_checks_path(path: Path) -> bool:
    with suppress(UnreadableFileError):
        return path.suffix == ".py" and is_checks_file(read_document(path))
    return False
