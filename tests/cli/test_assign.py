"""Tests of `retrylab assign`, using the example in the instructor guide."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .classroom import edit_row, read_rows, read_scores

SOLUTION = Path("unsubscribe_solution.ipynb")
STUDENT = Path("handout/unsubscribe.ipynb")
HIDDEN = "forbidden|subscribers/admin|did not raise"


@pytest.fixture(autouse=True)
def example_directory(tmp_path, monkeypatch, pytestconfig):
    shutil.copytree(pytestconfig.rootpath / "examples/instructor", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def run_cli(*arguments):
    command = [sys.executable, "-m", "retrylab", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def run_assign(out=STUDENT):
    return run_cli("assign", "unsubscribe_checks.py", SOLUTION, "--out", out)


def edit_solution(old, new):
    SOLUTION.write_bytes(re.sub(old.encode(), new.encode(), SOLUTION.read_bytes()))


def test_instructor_guide_commands_succeed_from_assign_to_export(pytestconfig):
    guide = (pytestconfig.rootpath / "docs/instructors.md").read_text(encoding="utf-8")
    lines = re.findall(r"(?m)^((?:retrylab|python) .*)", guide.replace("\\\n", ""))
    make, mock, grade, late, final = [shlex.split(line)[1:] for line in lines]
    for _ in range(2):
        assignment = run_cli(*make)
        assert assignment.returncode == 0, assignment.stdout + assignment.stderr
    handout = "".join(path.read_text(encoding="utf-8") for path in STUDENT.parent.iterdir())
    assert "raise NotImplementedError" in handout and "client.delete" not in handout
    assert "a bad network" in handout and not re.search(HIDDEN, handout)

    subprocess.run([sys.executable, *mock], check=True)
    assert run_cli(*grade).returncode == 1
    assert list(read_scores().values()) == ["3", "nothing handed in", "1", "4", "could not grade"]
    assert re.search(HIDDEN, Path("report.html").read_text(encoding="utf-8"))

    edit_row("Hopper, Grace (1102)", override="2", comment="Close!")
    assert run_cli(*late).returncode == run_cli(*final).returncode == 0
    grades = {row["ID"]: row["Unsubscribe (502)"] for row in read_rows("canvas.csv")[1:]}
    assert grades == {"1101": "20", "1102": "10", "1103": "15", "1104": "20"}

    pages = {
        p.name.split("_")[0]: p.read_text(encoding="utf-8") for p in Path("feedback").iterdir()
    }
    for name, page in pages.items():
        assert [other for other in pages if other.lower() in page.lower()] == [name]
        assert not re.search(HIDDEN, page)
    assert all(s in pages["Hopper"] for s in ("Close!", "drop-response", "svg+xml", "data-steps"))
    assert "10 / 20 (50%)" in pages["Hopper"] and "15 / 20 (75%)" in pages["Babbage"]
    assert "Grade:" not in pages["Dijkstra"]
    assert "fails a hidden one" in pages["Babbage"] and "nothing handed in" in pages["Dijkstra"]


def test_guide_autograder_script_redacts_hidden_checks(pytestconfig, require_dependency):
    guide = (pytestconfig.rootpath / "docs/instructors.md").read_text(encoding="utf-8")
    [script] = re.findall(r"(?s)# run_autograder\n(.*?)```", guide)
    script = script.replace("/opt/retrylab/bin/", f"{shlex.quote(sys.executable)} -m ")
    for directory_name in ("source", "submission"):
        Path(directory_name).mkdir()
    shutil.copy("unsubscribe_checks.py", "source")

    def run_autograder():
        shutil.copy(SOLUTION, "submission/unsubscribe.ipynb")
        subprocess.run(
            [require_dependency(program="bash"), "-ec", script], check=True, capture_output=True
        )
        text = Path("results/results.json").read_text(encoding="utf-8")
        assert not re.search(HIDDEN, text)
        return json.loads(text)

    correct_results = run_autograder()
    edit_solution(r"response.raise_for_status\(\)", "return")
    incorrect_results = run_autograder()
    assert (correct_results["score"], incorrect_results["score"]) == (4, 3)
    assert [test["visibility"] for test in incorrect_results["tests"]] == [
        "visible",
        "after_published",
    ]
    assert correct_results["tests"][0] == incorrect_results["tests"][0]
    assert incorrect_results["tests"][1]["score"] == 3
    Path("source/unsubscribe_checks.py").unlink()
    assert "Not graded" in run_autograder()["output"]


def test_assign_rejects_hidden_checks_in_handout_directory():
    assert "its own directory" in run_assign(Path("unsubscribe.ipynb")).stderr
    STUDENT.parent.mkdir()
    shutil.copy("unsubscribe_checks.py", STUDENT.parent)
    assert run_assign().returncode == 2 and not STUDENT.exists()


@pytest.mark.parametrize(
    ("old", "new", "code", "cause"),
    [
        (r"\(204, 404\)", "(204,)", 1, "The solution must pass"),
        ("### (BEGIN|END) SOLUTION", "", 1, "The starter must fail"),
        ("### END SOLUTION", "", 2, "cell 3: BEGIN SOLUTION on line 3 has no END"),
        ('"cells"', "", 2, "is not a Jupyter notebook"),
    ],
)
def test_assign_reports_invalid_assignment_and_writes_nothing(old, new, code, cause):
    edit_solution(old, new)
    before = os.listdir()
    result = run_assign()
    assert result.returncode == code and cause in result.stdout + result.stderr
    assert os.listdir() == before


@pytest.mark.parametrize("out", [Path("mine.ipynb"), SOLUTION])
def test_assign_does_not_overwrite_existing_file(out):
    Path("mine.ipynb").write_text("mine")
    before = out.read_bytes()
    result = run_assign(out)
    assert result.returncode == 2 and "would be overwritten" in result.stderr
    assert out.read_bytes() == before


def test_instructor_guide_snippet_matches_checks_file(pytestconfig):
    guide = (pytestconfig.rootpath / "docs/instructors.md").read_text(encoding="utf-8")
    [quoted] = re.findall(r"(?s)```python\n(.*?)```", guide)
    assert Path("unsubscribe_checks.py").read_text(encoding="utf-8").endswith(quoted)
