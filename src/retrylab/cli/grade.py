"""The `retrylab grade` command. It imports the grader lazily, to keep `--help` fast."""

import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from retrylab.cli.grade_arguments import GradeArguments

__all__ = ["grade"]

_PATH = click.Path(path_type=Path)


def _add_option(
    declaration: str, metavar: str, help: str, type: Any = None, **attributes: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(*declaration.split(), metavar=metavar, help=help, type=type, **attributes)


@click.command(short_help="Grade answers.")
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=_PATH)
@_add_option(
    "--class class_path", "DIR|ZIP", "Grade every submission in this directory or zip.", _PATH
)
@_add_option("--roster", "FILE", "The platform's gradebook, or a list of the students.", _PATH)
@_add_option(
    "--header-line", "N", "Line number of the roster's header; 0 if it has none.", click.IntRange(0)
)
@_add_option("--update", "RECORD.json", "Merge into this record. Repeatable.", _PATH, multiple=True)
@click.option(
    "--prefer",
    type=click.Choice(["worksheet", "record"]),
    help="The source to use if the worksheet and the record conflict. 'record' also discards "
    "edits to the worksheet's computed scores.",
)
@_add_option("--lesson", "RANGE", "Only these lessons: 4, 01-05 or 1,3.", multiple=True)
@_add_option("--only", "NAME", "Only this exercise. Repeatable.", multiple=True)
@_add_option(
    "--exercises", "FILE", "An instructor's exercise file. Repeatable.", _PATH, multiple=True
)
@_add_option("--student-id", "REGEX", "Regex that extracts the student ID from a filename.")
@_add_option("--min-score", "PERCENT", "Exit 0 if every submission reaches this score.", float)
@_add_option("--jobs", "N", "Answers to grade at once; one per core by default.", click.IntRange(1))
@_add_option(
    "--timeout", "SECONDS", "Limit on each exercise's CPU time and idle time.", default=60.0
)
@_add_option("--memory", "MB", "Memory limit for each exercise.", click.IntRange(128), default=1024)
@_add_option("--json", "FILE", "Write the record: every verdict, override and comment.", _PATH)
@_add_option(
    "--csv", "FILE", "Write the worksheet, in which you enter overrides and comments.", _PATH
)
@_add_option("--export", "FILE", "Write the file to import into the roster's platform.", _PATH)
@_add_option("--column", "TITLE", "The assignment's column in the platform's gradebook.")
@_add_option("--max-points", "N", "Maximum grade of --column, if the roster omits it.", float)
@click.option(
    "--force-export", is_flag=True, help="Also overwrite grades that retrylab did not export."
)
@_add_option("--junit", "FILE", "Write JUnit XML for CI.", _PATH)
@_add_option("--html", "FILE", "Write a report with diagrams.", _PATH)
@_add_option("--feedback", "DIR", "Write a page for each student.", _PATH)
@_add_option("--gradescope", "FILE", "Write Gradescope's results.json.", _PATH)
def grade(**options: Any) -> None:
    """Grade answers. Exits 0 if all passed, 1 if not, and 2 for a usage error.

    Each PATH is one submission: a notebook, a .py file or a directory.
    """
    arguments = GradeArguments(**options)
    arguments.paths = [_resolve_path(path) for path in arguments.paths]
    if arguments.update:
        _expand_update(arguments)
    _validate_arguments(arguments)

    from retrylab.cli.grade_run import USAGE_ERRORS, GradeRun

    try:
        exit_code = GradeRun(arguments).grade_and_report()
    except USAGE_ERRORS as error:
        _exit_with_error(str(error))
    sys.exit(exit_code)


def _resolve_path(path: Path) -> Path:
    """Resolve `path` against the working directory, or else against the workspace root.

    The fallback exists because JupyterLab opens a terminal in any directory.
    """
    if path.exists():
        return path
    from retrylab.workspace import find_enclosing_workspace

    root = find_enclosing_workspace()
    if not (root and (root / path).exists()):
        _exit_with_error(f"{path} does not exist.")
    return Path(os.path.relpath(root / path))


def _expand_update(arguments: GradeArguments) -> None:
    """Treat records among the paths in `arguments` as --update files, and write to the first."""
    records = [
        path
        for path in arguments.paths
        if path.suffix in (".json", ".csv") and ".ipynb" not in path.name
    ]
    arguments.paths = [path for path in arguments.paths if path not in records]
    arguments.update = [*arguments.update, *records]
    if arguments.update[0].suffix.lower() == ".csv":
        arguments.csv = arguments.csv or arguments.update[0]
    else:
        arguments.json = arguments.json or arguments.update[0]


def _validate_arguments(arguments: GradeArguments) -> None:
    class_path = arguments.class_path
    has_input = arguments.paths or class_path or arguments.update
    if (arguments.paths and class_path) or not has_input:
        _exit_with_error("Pass either PATH arguments or --class, but not both.")
    is_zip = class_path and class_path.is_file() and class_path.suffix.lower() == ".zip"
    if class_path and not (is_zip or class_path.is_dir()):
        _exit_with_error(f"--class must be a directory or a zip, got {class_path}.")
    for name in ("student_id", "export", "column", "max_points"):
        if getattr(arguments, name) is not None and not arguments.is_class:
            _exit_with_error(f"--{name.replace('_', '-')} requires --class, --roster or --update.")
    if arguments.header_line is not None and not arguments.roster:
        _exit_with_error("--header-line requires --roster.")
    try:
        re.compile(arguments.student_id or "")
    except re.error as error:
        _exit_with_error(f"--student-id is not a regular expression: {error}.")
    for flag, value in (("--timeout", arguments.timeout), ("--max-points", arguments.max_points)):
        if value is not None and not 0 < value < math.inf:
            _exit_with_error(f"{flag} must be a number above 0, got {value:g}.")
    if arguments.min_score is not None and not 0 <= arguments.min_score <= 100:
        _exit_with_error(f"--min-score must be from 0 to 100, got {arguments.min_score:g}.")


def _exit_with_error(message: str) -> NoReturn:
    from retrylab.grading.reports.terminal import sanitize_text

    click.echo(f"Error: {sanitize_text(message).plain}", err=True)
    sys.exit(2)
