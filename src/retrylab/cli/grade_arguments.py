"""The parsed command line of `retrylab grade`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

__all__ = ["GradeArguments"]


@dataclass
class GradeArguments:
    """The parsed options of `retrylab grade`, with one field per option."""

    paths: Sequence[Path]
    class_path: Path | None
    roster: Path | None
    header_line: int | None
    update: Sequence[Path]
    prefer: Literal["worksheet", "record"] | None
    lesson: Sequence[str]
    only: Sequence[str]
    exercises: Sequence[Path]
    student_id: str | None
    min_score: float | None
    jobs: int | None
    timeout: float
    memory: int
    json: Path | None
    csv: Path | None
    export: Path | None
    column: str | None
    max_points: float | None
    force_export: bool
    junit: Path | None
    html: Path | None
    feedback: Path | None
    gradescope: Path | None

    @property
    def is_class(self) -> bool:
        return bool(self.class_path or self.roster or self.update)

    def get_paths(self, *options: str) -> dict[str, Path]:
        """Return the path of each of the named options that was passed on the command line."""
        return {option: getattr(self, option) for option in options if getattr(self, option)}
