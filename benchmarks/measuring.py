"""Shared benchmark helpers: the result table, and measurement of commands."""

import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
HEADER = "| Benchmark | Result |\n|---|---|"


class Row(NamedTuple):
    label: str
    measurement: str

    def __str__(self) -> str:
        return f"| {self.label} | {self.measurement} |"


def print_table(rows: Iterable[Row]) -> None:
    print(HEADER)
    for row in rows:
        print(row, flush=True)


class CommandResult(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident memory of the largest process."""
    output: str


# On Linux a child inherits its parent's peak memory, so a small wrapper process starts the command.
_WRAPPER_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", time.perf_counter() - start_time, usage.ru_maxrss)
sys.exit(status != 0)
"""


def measure_command(*command: str | Path, **options) -> CommandResult:
    """Run `command`, and return its real time, peak memory and output. Exit if it fails.

    The measurement includes the child processes that `command` waits for.
    """
    completed = subprocess.run(
        [sys.executable, "-S", "-c", _WRAPPER_SCRIPT, *command],
        capture_output=True,
        encoding="utf-8",
        **options,
    )
    if completed.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{completed.stdout}{completed.stderr}")
    output, seconds, peak = completed.stdout.rsplit(" ", 2)
    # `ru_maxrss` is in bytes on macOS, and in kilobytes on Linux.
    units_per_megabyte = 2**20 if sys.platform == "darwin" else 2**10
    return CommandResult(float(seconds), int(peak) / units_per_megabyte, output)


def measure_grading(*arguments: str | Path) -> CommandResult:
    """Measure `retrylab grade`. Exit unless every exercise passes or `--min-score` is reached."""
    return measure_command(sys.executable, "-m", "retrylab", "grade", *arguments)


def write_notebook(path: Path, *cells: str | tuple[str, dict]) -> None:
    """Write a notebook to `path`. Each cell is its source, or a (source, metadata) pair."""
    pairs = [(cell, {}) if isinstance(cell, str) else cell for cell in cells]
    cell_defaults = {"cell_type": "code", "execution_count": None, "outputs": []}
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "cells": [
            cell_defaults | {"id": f"cell-{number}", "source": source, "metadata": metadata}
            for number, (source, metadata) in enumerate(pairs)
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(notebook), encoding="utf-8")
