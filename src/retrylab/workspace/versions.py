"""Hash course files and record their versions, to detect a learner's modifications."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from retrylab.grading.atomic import write_file_atomically

__all__ = ["History", "Version", "compute_version", "load_histories", "save_histories"]

_FIRST_RELEASE_HISTORY = Path(__file__).with_name("first_release.json")
"""The equivalent of versions.json for workspaces of the first release, which did not write one."""


class Version(NamedTuple):
    """The two hashes that identify a file version. Both ignore line endings, which git converts."""

    source_hash: str
    """The hash of the authored content. Running and saving a notebook does not change it."""
    file_hash: str
    """The hash of the entire file, including notebook outputs and metadata."""


@dataclass
class History:
    """The versions of one file delivered to a workspace. Field names are keys of versions.json."""

    known: list[Version] = field(default_factory=list)
    """Every version that the course has provided to this workspace."""
    copied: Version | None = None
    """The version on which the learner's file is based."""
    offered: Version | None = None
    """The version most recently written to a `.new` file."""


def compute_version(name: str, content: bytes) -> Version:
    """Return the hashes of `content`. The file name `name` determines whether it is a notebook."""
    source = normalized = content.replace(b"\r\n", b"\n")
    if name.endswith(".ipynb"):
        try:
            cells = [
                (cell["cell_type"], "".join(cell["source"]), cell.get("attachments") or {})
                for cell in json.loads(content)["cells"]
            ]
        except (ValueError, LookupError, TypeError, RecursionError):
            pass  # An invalid notebook matches no version, so upgrades keep it.
        else:
            # Ignore empty cells: Shift+Enter on the last cell appends one.
            source = json.dumps([cell for cell in cells if cell[1].strip() or cell[2]]).encode()
    return Version(sha256(source).hexdigest()[:16], sha256(normalized).hexdigest()[:16])


def load_histories(path: Path) -> dict[str, History]:
    """Return the history of each file, by relative path, from the JSON file at `path`.

    If that file is missing or invalid, return the first release's histories. This migrates
    workspaces of that release. In any other workspace, fewer files then count as unmodified.
    """
    try:
        return _parse_histories(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return _parse_histories(_FIRST_RELEASE_HISTORY)


def save_histories(path: Path, histories: dict[str, History]) -> None:
    """Write `histories` to `path` as JSON with one line per file, for git diffs and merges."""
    lines = [
        f"{json.dumps(name)}: {json.dumps(vars(histories[name]))}" for name in sorted(histories)
    ]
    content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if not path.is_file() or path.read_bytes() != content:
        write_file_atomically(path, [content])


def _parse_histories(path: Path) -> dict[str, History]:
    return {
        name: History(
            [Version(*version) for version in entry["known"]],
            entry["copied"] and Version(*entry["copied"]),
            entry["offered"] and Version(*entry["offered"]),
        )
        for name, entry in json.loads(path.read_bytes()).items()
    }
