import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from retrylab.cli import app

DATA = Path(__file__).parents[1] / "grading" / "data"
SHOP = ["--exercises", str(DATA / "shop_exercises.py")]
CORRECT = (DATA / "shop_answers.py").read_text(encoding="utf-8")
INCORRECT = CORRECT.replace(", headers=headers", "")
COMMAND = [sys.executable, "-c", "from retrylab.cli import main; main()", "grade"]


@pytest.fixture(autouse=True)
def class_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    Path("class").mkdir()
    Path("class/ada.py").write_text(CORRECT)
    Path("class/grace.py").write_text(INCORRECT)


def run_grade(*arguments):
    return CliRunner().invoke(app, ["grade", *arguments], catch_exceptions=False)


def read_submissions():
    return json.loads(Path("out.json").read_text(encoding="utf-8"))["submissions"]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("class/ada.py", 0),
        ("class/grace.py", 1),
        ("class/ada.py class/grace.py", 1),
        ("class/grace.py --min-score 50", 0),
        ("class/grace.py --min-score 51", 1),
        ("class/grace.py --only double --only q_shop", 0),
        ("class/grace.py --lesson quiz", 0),
        ("class/grace.py --lesson shop --only double", 0),
        ("--class class", 1),
    ],
)
def test_exit_code_reflects_results(call, code):
    assert run_grade(*call.split(), *SHOP).exit_code == code


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("", "Pass either PATH arguments or --class"),
        ("class/ada.py --class class", "not both"),
        ("nobody.py", "does not exist"),
        ("--class class/ada.py", "must be a directory"),
        ("class --only charge_onse", "Did you mean charge_once?"),
        ("class --lesson 42", "has no exercises"),
        ("class --lesson 3 --only charge_once", "is in lesson 04"),
        ("class --timeout 0", "above 0"),
        ("class --min-score 101", "from 0 to 100"),
        ("class --exercises class/ada.py", "defines no exercise"),
        ("class --json class/ada.py", "would overwrite"),
        ("class --json class", "is a directory"),
        ("class/ada.py --export out.csv", "--export requires --class"),
        ("--class class --export out.csv", "Pass it with --roster"),
        ("--class class --max-points 0", "--max-points must be a number above 0"),
        ("--class class --header-line 1", "requires --roster"),
        ("--class class --student-id (", "not a regular expression"),
    ],
)
def test_usage_error_exits_2_with_cause(call, cause):
    result = run_grade(*call.split())
    assert result.exit_code == 2 and cause in result.output
    assert Path("class/ada.py").read_text() == CORRECT


def test_failure_and_plan_appear_in_every_report(monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "out.md")
    files = ["--json=out.json", "--junit=new/out.xml", "--csv=out.csv", "--html=out.html"]
    output = run_grade("class/grace.py", *SHOP, *files).output
    plan = "drop-response at shop POST /orders #1"
    assert "Ada got two orders." in output and plan in output and "Score: 2/4" in output
    (submission,) = read_submissions()
    assert (submission["score"], submission["max_score"]) == (2, 4)
    assert submission["exercises"][0]["plan"] == plan
    for name in ("new/out.xml", "out.csv", "out.html", "out.md"):
        assert "order" in Path(name).read_text(encoding="utf-8")


def test_class_report_has_uniform_max_score_and_marks_unreadable_file_ungraded():
    Path("class/eve.ipynb").write_text('{"cells": [')
    output = run_grade("--class", "class", *SHOP, "--json", "out.json").output
    assert [(s["score"], s["max_score"]) for s in read_submissions()] == [(4, 4), (0, 4), (2, 4)]
    assert "-/4" in output and "Could not grade eve: eve.ipynb is damaged" in output


def test_missing_extra_is_skipped_for_learner_and_rejected_for_class():
    Path("more.py").write_text(
        "from retrylab import exercise\n"
        "@exercise(lesson='x', needs=['absent'])\ndef needy(load):\n    yield from ()"
    )
    options = [*SHOP, "--exercises", "more.py", "--json", "out.json"]
    assert run_grade("class/ada.py", *options).exit_code == 0
    assert (
        read_submissions()[0]["max_score"],
        read_submissions()[0]["exercises"][-1]["status"],
    ) == (4, "unavailable")
    assert run_grade("class/ada.py", *options, "--only", "needy").exit_code == 1
    assert run_grade("--class", "class", *options).exit_code == 2


def test_terminal_output_escapes_control_sequences_and_ci_commands():
    text = r"[/bold] \x1b[2J\n::error::boo"
    Path("a.py").write_text(f"def double(n):\n    print('{text}')")
    output = run_grade("a.py", *SHOP).output
    assert "[/bold]" in output and "\x1b[2J" not in output and "::error::" not in output


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_keeps_finished_verdicts_and_kills_workers(
    name, tmp_path, terminal, default_sigint_handler
):
    if name == "SIGTERM" and sys.platform == "win32":
        pytest.skip("Windows has no SIGTERM that a process can handle.")
    started = tmp_path / "started"
    Path("class/zoe.py").write_text(
        f"import time\ndef double(n):\n    open({str(started)!r}, 'w').close()\n    time.sleep(600)"
    )
    options = ["--class", "class", *SHOP, "--only", "double", "--jobs", "1", "--json", "out.json"]
    with psutil.Popen(
        [*COMMAND, *options], stdout=subprocess.DEVNULL, **terminal.popen_options
    ) as command:
        try:
            awaited = [started, Path("out.json")] if name == "SIGKILL" else [started]
            deadline = time.monotonic() + 200
            while not all(path.exists() for path in awaited) and time.monotonic() < deadline:
                time.sleep(0.05)
            workers = command.children(recursive=True)
            terminal.send_signal(command, name)
            exit_code = command.wait(30)
            assert exit_code != 0 if name == "SIGKILL" else exit_code == 130
        finally:
            if command.is_running():
                command.kill()
    assert [submission["score"] for submission in read_submissions()] == [1, 1]
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_grade_does_not_import_unneeded_heavy_modules():
    heavy = "{'matplotlib', 'ipywidgets', 'nbformat', 'IPython', 'redis', 'pytest', 'jinja2'}"
    script = (
        f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)));"
        "from retrylab.cli import main; main()"
    )
    call = [sys.executable, "-c", script, "grade", "class/ada.py", *SHOP, "--json", "out.json"]
    assert subprocess.run(call, capture_output=True, check=True).stdout.split()[-1] == b"set()"


@pytest.mark.parametrize(("least", "code"), [("92", 0), ("92.01", 1)])
def test_fractional_score_equal_to_min_score_passes(least, code):
    Path("checks.py").write_text(
        "from retrylab import Case, exercise\n"
        "async def calm(world): pass\n"
        "@exercise(lesson='x', points=5)\n"
        "def number(load):\n"
        "    yield Case('calm', calm, points=4.6)\n"  # 100 * 4.6 is 459.99999999999994
        "    assert load() == 2\n"
    )
    Path("a.py").write_text("number = 1")
    assert run_grade("a.py", "--exercises", "checks.py", "--min-score", least).exit_code == code


def test_loading_checks_restores_sys_path(tmp_path, monkeypatch):
    Path("checks.py").write_bytes(Path(SHOP[1]).read_bytes())
    monkeypatch.syspath_prepend(tmp_path.resolve())
    before = list(sys.path)
    assert run_grade("class/ada.py", "--exercises", "checks.py", "--only", "double").exit_code == 0
    assert sys.path == before
