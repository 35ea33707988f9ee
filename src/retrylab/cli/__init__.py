"""The `retrylab` command."""

from __future__ import annotations

import atexit
import gc
import io
import sys

import click

from retrylab import __version__
from retrylab.cli.assign import assign
from retrylab.cli.grade import grade
from retrylab.cli.start import start

__all__ = ["main"]


@click.group(commands=[start, grade, assign], context_settings={"show_default": True})
@click.version_option(__version__, message="retrylab %(version)s", help="Show the version.")
def app() -> None:
    """Break agent tool calls on purpose, then write the code that survives."""


def main() -> None:
    gc.set_threshold(100_000)  # Startup is mostly imports, which create no garbage.
    atexit.register(gc.freeze)  # Skip the collection at exit, too.
    # Skip httpx's own command line and its dependencies, which are slow to import.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal's encoding lacks must not end the run.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="retrylab")
