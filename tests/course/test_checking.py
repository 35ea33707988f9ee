import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import retrylab
from retrylab.course.checking import progress
from retrylab.grading.execution.batch import grade_file

DATA = Path(__file__).parents[1] / "grading" / "data"
SHOP = DATA / "shop_exercises.py"
CORRECT = (DATA / "shop_answers.py").read_text(encoding="utf-8")
WRONG = CORRECT.replace(", headers=headers", "")


@pytest.fixture
def check_in_script(tmp_path):
    """Return a function that runs `source` and `check(arguments)` as a script to get a card."""

    def run_script(source, arguments):
        call = f"result = retrylab.check({arguments}, exercises={str(SHOP)!r})"
        (tmp_path / "a.py").write_text(f"import retrylab\n{source}\n{call}")
        return runpy.run_path(str(tmp_path / "a.py"))["result"]

    return run_script


@pytest.mark.parametrize("source", [CORRECT, WRONG], ids=["correct", "wrong"])
def test_check_returns_same_verdict_as_grade_command(source, check_in_script, tmp_path):
    assert (
        check_in_script(source, "order").verdict == grade_file(tmp_path / "a.py", SHOP).exercises[0]
    )


@pytest.mark.parametrize("argument", ["order", "'order'", "q_shop", "'q_shop'"])
def test_check_accepts_answer_object_or_name(argument, check_in_script):
    assert check_in_script(CORRECT, argument)


def test_check_failure_prints_working_replay_call(check_in_script):
    text = repr(check_in_script(WRONG, "order"))
    line = next(line for line in text.splitlines() if line.startswith("Replay: "))
    arguments = line.partition("check(")[2].partition(", exercises")[0]
    assert check_in_script(WRONG, arguments).message == "Ada got two orders."
    fixed = check_in_script(CORRECT, arguments)
    assert fixed.ok and "survived this replay" in repr(fixed) and fixed.run.plan


def test_check_shows_requested_number_of_hints(check_in_script):
    no_hints, one_hint, all_hints = (
        repr(check_in_script(WRONG, f"order, hint={n}")) for n in (0, 1, 9)
    )
    assert "hint=1" in no_hints and "Think of" not in no_hints
    assert "Think of" in one_hint and "Send one key" not in one_hint and "hint=2" in one_hint
    assert "Send one key" in all_hints and "hint=" not in all_hints


def test_card_escapes_html_in_answer_output(check_in_script):
    html = check_in_script("def double(n):\n    print('<b>hi')\n    raise OSError('<i>')", "double")
    assert "&lt;b&gt;hi" in html._repr_html_() and "<i>" not in html._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "error", "advice"),
    [
        ("'ordr'", ValueError, "Did you mean order"),
        ("order(None)", TypeError, "without calling it"),
        ("3", TypeError, "the answer or its name"),
        ("order, case=9", ValueError, "2: a lost reply"),
        ("order, plan='explode'", ValueError, "explode"),
        ("order, hint='yes'", ValueError, "hint must be a non-negative integer"),
    ],
)
def test_check_rejects_invalid_arguments_with_advice(arguments, error, advice, check_in_script):
    with pytest.raises(error, match=advice):
        check_in_script(CORRECT, arguments)


def test_check_grades_local_function_with_warning():
    def double(n):
        return 2 * n

    result = retrylab.check(double, exercises=SHOP)
    assert result.ok and "not defined at the top level" in repr(result)


@pytest.mark.parametrize("history", [True, False], ids=["in Jupyter", "under nbval"])
def test_check_in_kernel_reloads_latest_cells(history, tmp_path):
    check = f"print(retrylab.check(double, exercises={str(SHOP)!r}).status)"
    cells = [
        "import retrylab\ndef double(n):\n    raise NotImplementedError",
        check,
        "%time calls = []\ndef double(n):\n    calls.append(n)\n    return 2 * n * len(calls)",
        "double(1)",
        check + "  # again",
        "def double(n):\n    return n",
        check + "  # once more",
    ]
    printed = []
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)
    try:
        for cell in cells:
            messages = []
            client.execute_interactive(
                cell, store_history=history, timeout=120, output_hook=messages.append
            )
            if "check(" in cell:
                printed += "".join(m["content"].get("text", "") for m in messages).split()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert printed == ["not_attempted", "passed", "failed"]


def test_progress_counts_attempts_and_grades_on_request(tmp_path):
    cells = ["q_exactly_once = ('z', 0)", "double_charge_plan = ...", "charge_once = ..."]
    notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells]}
    (tmp_path / "work.ipynb").write_text(json.dumps(notebook))
    assert [row.status for row in progress(tmp_path)[:2]] == ["1 of 3 attempted", "not begun"]
    assert progress(tmp_path, grade=True)[0].status == "0 of 3 passed"


def test_card_replays_case_with_different_plan(check_in_script):
    card = check_in_script(WRONG, "order")
    assert card.case.faults == ("drop-response",) and card.run.message == card.message
    assert [card.replay(plan).ok for plan in ("", card.plan, "")] == [True, False, True]
    assert check_in_script(CORRECT, f"order, plan={card.plan!r}").replay(card.plan).ok
    assert not card.replay(card.plan).ok


def test_check_does_not_rerun_calling_script_in_spawned_worker(tmp_path):
    source = f"""import retrylab
from retrylab.grading.execution import supervisor
supervisor.Limits.__init__.__defaults__ = (60, 1024, 1, "spawn")
print(retrylab.check("q_shop", exercises={str(SHOP)!r}).status)
"""
    (tmp_path / "a.py").write_text(f"q_shop = 'b2'\n{source}")
    process = subprocess.run([sys.executable, tmp_path / "a.py"], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("passed\n", "")
