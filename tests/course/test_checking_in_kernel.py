"""Tests of `check` in a real kernel that receives the same requests as from JupyterLab."""

import json
import os
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from retrylab.grading.execution.batch import grade_file

SHOP = Path(__file__).parents[1] / "grading" / "data" / "shop_exercises.py"
CORRECT = "def double(number):\n    return 2 * number"
WRONG = "def double(number):\n    return number"
CHECK = f"retrylab.check('double', exercises={str(SHOP)!r})"


class Notebook:
    def __init__(self, client, path):
        self._client, self.path, self.cells, self._deleted = client, path, {}, []

    def run_cell(self, cell, source=None):
        """Execute `cell`, with `source` as its new content if given, and return its output text."""
        self.cells[cell] = self.cells[cell] if source is None else source
        metadata = {"cellId": cell, "deletedCells": self._deleted}
        content = {"code": self.cells[cell], "silent": False, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata=metadata)
        self._client.shell_channel.send(request)
        self._deleted, output = [], ""
        while True:
            message = self._client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") == request["msg_id"]:
                content = message["content"]
                if content.get("execution_state") == "idle":
                    return output
                output += content.get("text") or content.get("data", {}).get("text/plain", "")
                output += f"Traceback: {content['ename']}" if "traceback" in content else ""

    def delete_cell(self, cell):
        del self.cells[cell]
        self._deleted.append(cell)

    def save_notebook(self, **cell_types):
        cells = [
            {"cell_type": cell_types.get(cell_id, "code"), "id": cell_id, "source": source}
            for cell_id, source in self.cells.items()
        ]
        before = self.path.stat().st_mtime if self.path.exists() else 0
        self.path.write_text(json.dumps({"cells": cells}))
        os.utime(self.path, (before + 1, before + 1))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    path = tmp_path_factory.mktemp("screen") / "work.ipynb"
    environment = os.environ | {"JPY_SESSION_NAME": str(path)}
    manager, client = start_new_kernel(cwd=str(path.parent), env=environment, startup_timeout=120)
    yield Notebook(client, path)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(kernel):
    for cell in list(kernel.cells):
        kernel.delete_cell(cell)
    kernel.save_notebook()
    kernel.run_cell("imports", "import retrylab")
    return kernel


def test_check_ignores_definition_removed_from_its_cell(notebook):
    notebook.run_cell("answer", CORRECT)
    assert notebook.run_cell("check", CHECK).startswith("double passed")
    notebook.run_cell("answer", CORRECT.replace("double", "twice"))
    for check in (CHECK, CHECK.replace("'double'", "double")):
        output = notebook.run_cell("check", check)
        assert output.startswith("double is not attempted") and "If `twice` in cell [" in output


def test_check_ignores_deleted_cell_until_it_is_rerun(notebook):
    notebook.run_cell("answer", WRONG)
    notebook.run_cell("better", CORRECT)
    notebook.save_notebook()
    assert notebook.run_cell("check", CHECK).startswith("double passed")
    notebook.delete_cell("better")
    assert notebook.run_cell("check").startswith("double failed")
    notebook.run_cell("better", CORRECT)
    assert notebook.run_cell("check").startswith("double passed")


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(("cell", "name"), [("answer", "double"), ("helper", "TWO")])
def test_check_reports_cut_and_restored_cell_as_not_run(notebook, cell, name, is_saved):
    notebook.run_cell("helper", "TWO = 2")
    notebook.run_cell("answer", "def double(n):\n    return TWO * n")
    if is_saved:
        notebook.save_notebook()
    source = notebook.cells[cell]
    notebook.delete_cell(cell)
    notebook.cells[cell] = source
    assert f"defines {name}, and has not been run since it was cut" in notebook.run_cell(
        "check", CHECK
    )
    notebook.run_cell(cell)
    assert notebook.run_cell("check").startswith("double passed")


@pytest.mark.parametrize(("cell_type", "label"), [("markdown", "Markdown"), ("raw", "raw")])
def test_check_reports_cell_type_of_answer_in_text_cell(notebook, cell_type, label):
    expected = f"cell 2 defines double, but is a {label} cell"
    notebook.run_cell("answer", CORRECT)
    notebook.save_notebook(answer=cell_type)
    assert expected in notebook.run_cell("check", CHECK)
    notebook.run_cell("reset", "del double")
    notebook.delete_cell("reset")
    assert expected in notebook.run_cell("check", CHECK.replace("'double'", "double"))


def test_check_raises_name_error_for_deleted_helper(notebook):
    notebook.run_cell("helper", "TWO = 2")
    assert "passed" in notebook.run_cell("answer", f"def double(n):\n    return TWO * n\n{CHECK}")
    notebook.cells["helper"] = ""
    notebook.save_notebook()
    assert "name 'TWO' is not defined" in notebook.run_cell("answer")


def test_check_reports_edit_that_was_not_executed(notebook):
    notebook.run_cell("answer", CORRECT)
    notebook.cells["answer"] = WRONG
    assert "as last run. An edit counts once you run its cell" in notebook.run_cell("check", CHECK)
    notebook.save_notebook()
    output = notebook.run_cell("check")
    assert "passed" not in output and "`def double(number):` was edited after it was run" in output
    assert notebook.run_cell("answer", f"{CORRECT}\n{CHECK}") == "double passed\nRight."


def test_check_ignores_unrelated_edits_and_stale_saves(notebook):
    notebook.run_cell("other", "x = 1")
    notebook.cells |= {"other": "x = 2", "answer": WRONG, "unrun": "print(double(1))"}
    notebook.save_notebook()
    assert notebook.run_cell("answer", f"{CORRECT}\n{CHECK}") == "double passed\nRight."


def test_check_reports_required_cell_that_was_not_executed(notebook):
    notebook.cells |= {"more": "import fractions", "answer": CORRECT}
    notebook.save_notebook()
    assert "`def double(number):` defines double, and has not been" in notebook.run_cell(
        "check", CHECK
    )
    output = notebook.run_cell("answer", "def double(n=fractions.Fraction()):\n    return 2 * n")
    assert output.startswith("The cell that begins `import fractions` defines fractions")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("q_create_ticket = (c, 2)", "c has no quotes"),
        ("q_classify_tools = {'search': (b, 1)}", "b has no quotes"),
        (
            "async def charge1(client, customer, cents): 1\nretrylab.check(charge_once)",
            "If `charge1`",
        ),
        ("retrylab.check(pick_instance)", "Nothing named pick_instance has been defined"),
        ("def chargeonce(): 1\nretrylab.check(chargeonce)", "Did you mean charge_once?"),
    ],
)
def test_exception_handler_explains_common_mistake_without_traceback(cell, expected, notebook):
    output = notebook.run_cell("mistake", cell)
    assert expected in output and "Traceback" not in output


def test_exception_handler_keeps_traceback_of_other_errors(notebook):
    assert notebook.run_cell("mistake", "point = (x9, 2)") == "Traceback: NameError"


def test_check_matches_grade_command_without_side_effects(notebook):
    cells = {
        "module": "%%writefile mine.py\nTABLE = []",
        "effects": "import os, random, sys, mine\nrandom.seed(1)\nsys.path.append('nowhere')\n"
        "os.environ['N'] = os.getenv('N', '') + 'x'\nprint('ran', file=open('log', 'a'))",
        "table": "mine.TABLE.append(1)",
        "answer": "def double(n):\n    return sum(mine.TABLE) * n",
        "loop": "for n in (0, 1):\n    mine.TABLE.append(n)",
    }
    for cell, source in cells.items():
        notebook.run_cell(cell, source)
    notebook.run_cell("table")  # Run All would not run it twice.
    state = "print(random.getstate(), sys.path, os.environ['N'], os.getcwd(), mine.TABLE)"
    before = notebook.run_cell("state", state)
    assert notebook.run_cell("check", CHECK).startswith("double passed")
    assert notebook.run_cell("state") == before
    notebook.save_notebook()
    assert grade_file(notebook.path, SHOP).exercises[1].passed
    assert notebook.path.with_name("log").read_text() == "ran\n"
