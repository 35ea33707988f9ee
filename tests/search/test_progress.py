import io
import re
import runpy
import sys
from contextlib import redirect_stderr

import nbformat
import pytest
from nbclient import NotebookClient

import retrylab
from retrylab import views
from retrylab.search import progress

SEARCH_CELL = """
import retrylab
from retrylab.search import progress

async def scenario(world):
    await world.spawn("agent", lambda process: process.step("work"))

progress.INITIAL_DELAY_SECONDS = 0
assert retrylab.explore(scenario, 1)
"""


async def scenario(world):
    await world.spawn("agent", lambda process: process.step("work"))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_line_is_drawn_and_cleared_only_in_terminal(monkeypatch, terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    monkeypatch.delenv("RETRYLAB_PROGRESS", raising=False)
    assert retrylab.explore(scenario, 1)
    assert stderr.getvalue().startswith("\rSchedule 1 of the 1 with up to 0 faults") == terminal
    assert stderr.getvalue().endswith(" \r") == terminal


def test_progress_line_in_notebook_uses_display_and_clears_it(monkeypatch):
    monkeypatch.delenv("RETRYLAB_PROGRESS", raising=False)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SEARCH_CELL)])
    (output,) = NotebookClient(notebook, timeout=120).execute().cells[0].outputs
    assert (output.output_type, output.data) == ("display_data", {"text/plain": ""})


@pytest.fixture
def terminal_stderr(monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: True
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    monkeypatch.delenv("RETRYLAB_PROGRESS", raising=False)
    return stderr


def test_track_progress_yields_items_and_shows_total(terminal_stderr):
    with redirect_stderr(terminal_stderr):
        assert list(progress.track_progress("ab", "Cell")) == ["a", "b"]
    assert terminal_stderr.getvalue() == f"\rCell 1 of 2\rCell 2 of 2\r{' ' * 11}\r"


def test_table_shows_progress_and_clears_it_if_a_row_raises(terminal_stderr):
    with redirect_stderr(terminal_stderr), pytest.raises(ZeroDivisionError):
        views.table({"inverse": 1 / number} for number in (2, 1, 0))
    assert terminal_stderr.getvalue() == f"\rRow 1\rRow 2\r{' ' * 5}\r"


def test_check_shows_elapsed_time_and_clears_it(terminal_stderr, tmp_path):
    script = tmp_path / "answer.py"
    script.write_text(
        "import retrylab\n"
        "def pick_instance(session, instances):\n    return instances[0]\n"
        "retrylab.check(pick_instance)"
    )
    with redirect_stderr(terminal_stderr):
        runpy.run_path(str(script))
    assert re.fullmatch(r"(\rChecking pick_instance: \d+ s)+\r +\r", terminal_stderr.getvalue())
