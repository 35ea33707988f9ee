"""`retrylab assign`, which generates a handout from a solution notebook and validates it."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import click

from retrylab.grading.handout import AuthoringError, build_student_notebook, serialize_notebook

__all__ = ["assign"]

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(short_help="Generate the student version of a notebook.")
@click.argument("exercises", type=_FILE)
@click.argument("solution", type=_FILE)
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE.ipynb",
    help="The notebook to write for students.",
)
def assign(exercises: Path, solution: Path, out: Path) -> None:
    """Generate the student version of a notebook, if its starters fail and its solutions pass.

    EXERCISES is the Python file with your checks, and SOLUTION the notebook with your answers.
    """
    from retrylab.grading.exercises.catalog import CatalogError

    try:
        written_paths = _write_handout(exercises, solution, out)
    except (AuthoringError, CatalogError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    print("\n".join(f"Wrote {path}" for path in written_paths) or f"{out} was not written.")
    sys.exit(0 if written_paths else 1)


def _write_handout(exercises: Path, solution: Path, out: Path) -> list[Path]:
    from retrylab.grading.atomic import write_file_atomically
    from retrylab.grading.exercises.catalog import load_entries, read_public_source

    if out.suffix != ".ipynb":
        raise AuthoringError(f"--out must end in .ipynb, got {out}.")
    entries = load_entries([exercises])
    files = {out: (starter := _build_starter(solution, [entry.name for entry in entries]))}
    # A file with no markers may be entirely hidden, so it is never copied.
    has_hidden_parts, checks = entries[0].has_hidden_parts, out.with_name(exercises.name)
    if has_hidden_parts and checks.resolve() != exercises.resolve():
        files[checks] = read_public_source(exercises).encode()
    for path, content in files.items():
        if os.path.lexists(path) and (
            path.resolve() == solution.resolve() or path.read_bytes() != content
        ):
            raise AuthoringError(
                f"{path} exists and would be overwritten. Delete it or choose another --out."
            )
    if has_hidden_parts and checks not in files:
        raise AuthoringError(
            f"{exercises} has hidden checks, so the handout needs its own directory, as in "
            f"--out handout/{out.name}."
        )
    # The starter is graded beside the solution, where the modules that both import are.
    temporary_path = solution.with_name(f"starter-{os.getpid()}-{out.name}")
    try:
        write_file_atomically(temporary_path, [starter])
        is_valid = _validate_solution_and_starter(exercises, solution, temporary_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if not is_valid or (has_hidden_parts and not _passes_public_checks(exercises, solution)):
        return []
    for path, content in files.items():
        write_file_atomically(path, [content])
    return list(files)


def _passes_public_checks(exercises: Path, solution: Path) -> bool:
    """Return whether `solution` passes the checks in `exercises` without their hidden tests."""
    from retrylab.grading.execution.batch import grade_file
    from retrylab.grading.reports.labels import format_details

    failed_verdicts = [
        v for v in grade_file(solution, exercises, public=True).exercises if not v.passed
    ]
    for verdict in failed_verdicts:
        print(f"The solution must pass without the hidden checks too.\n{format_details(verdict)}")
    return not failed_verdicts


def _build_starter(solution: Path, answers: list[str]) -> bytes:
    try:
        notebook = build_student_notebook(json.loads(solution.read_bytes()), answers)
        return serialize_notebook(notebook).encode()
    except AuthoringError as error:
        raise AuthoringError(f"Cannot generate the handout from {solution}, {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise AuthoringError(
            f"{solution} is not a Jupyter notebook of format 4. Open it in Jupyter and save it."
        ) from None


def _validate_solution_and_starter(exercises: Path, solution: Path, starter: Path) -> bool:
    from retrylab.grading.execution.batch import grade_file
    from retrylab.grading.reports.labels import LABELS, format_details

    is_valid = True
    solved, started = grade_file(solution, exercises), grade_file(starter, exercises)
    for answer, blank in zip(solved.exercises, started.exercises, strict=True):
        print(f"{answer.name}: solution {LABELS[answer.status]}, starter {LABELS[blank.status]}")
        problems = [] if answer.passed else [f"The solution must pass.\n{format_details(answer)}"]
        if blank.passed:
            problems.append(
                "The starter must fail. Put the answer between `### BEGIN SOLUTION` and "
                "`### END SOLUTION`, and make sure that the check can fail."
            )
        elif not blank.is_graded and answer.passed:
            problems.append(f"The starter must load without the solution.\n{format_details(blank)}")
        for problem in problems:
            print(problem)
        is_valid &= not problems
    return is_valid
