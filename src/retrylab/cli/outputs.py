"""Validation of the output paths of `retrylab grade`, and writing of its write-only reports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from retrylab.grading.results import Results

__all__ = ["OutputPathError", "check_output_paths", "write_report"]


class OutputPathError(Exception):
    """An output option names a path that cannot, or must not, be written."""


def check_output_paths(paths_by_option: Mapping[str, Path], input_paths: Iterable[Path]) -> None:
    """Raise `OutputPathError` if a path in `paths_by_option` is unwritable or in `input_paths`.

    This runs before grading, so that an invalid path fails early.
    """
    used_paths = {path.resolve() for path in input_paths}
    for option, path in paths_by_option.items():
        argument = f"--{option} {path}"
        if path.resolve() in used_paths or path.suffix.lower() in (".ipynb", ".py"):
            raise OutputPathError(f"{argument} would overwrite an input or another report.")
        if option == "feedback" and path.is_file():
            raise OutputPathError(f"--feedback must be a directory, but {path} is a file.")
        if option != "feedback" and path.is_dir():
            raise OutputPathError(f"--{option} must be a file path, but {path} is a directory.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OutputPathError(f"{argument} cannot be written: {error.strerror}.") from None
        used_paths.add(path.resolve())


def write_report(option: str, results: Results, path: Path, max_points: float | None) -> None:
    """Write `results` to `path` for `option`. Feedback pages scale grades to `max_points`."""
    from retrylab.grading.reports import html, machine_formats

    writers: dict[str, Callable[[Results, Path], None]] = {
        "junit": machine_formats.write_junit,
        "gradescope": machine_formats.write_gradescope,
        "html": html.write_html,
        "feedback": partial(html.write_feedback, max_points=max_points),
    }
    writers[option](results, path)
