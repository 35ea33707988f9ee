import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from retrylab.cli import app

EXERCISE = "exercises/04_idempotency_keys.ipynb"


def run_start(*arguments):
    return CliRunner().invoke(app, ["start", "--no-launch", *map(str, arguments)])


def read_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_workspace_has_lessons_and_exercises_but_no_solutions(tmp_path, pytestconfig):
    directory = tmp_path / "my course" / "Zoë"
    assert run_start(directory).exit_code == 0
    for name in ("notebooks/00_start.ipynb", EXERCISE):
        assert (directory / name).read_bytes() == (pytestconfig.rootpath / name).read_bytes()
    assert not any(b"BEGIN SOLUTION" in path.read_bytes() for path in directory.rglob("*.ipynb"))


def test_repeated_start_preserves_edits_and_restores_missing_files(tmp_path):
    run_start(tmp_path)
    for name in (EXERCISE, ".github/workflows/grade.yml", "notes.txt"):
        (tmp_path / name).write_text("mine")
    lesson = tmp_path / "notebooks/00_start.ipynb"
    lesson.unlink()
    before = read_files(tmp_path)
    result = run_start(tmp_path)
    assert "added: 1" in result.output and "kept as you have them: 2" in result.output
    assert read_files(tmp_path) == before | {lesson: lesson.stat().st_mtime_ns}


def test_start_replaces_older_wheel(tmp_path):
    run_start(tmp_path)
    [wheel] = tmp_path.rglob("*.whl")
    wheel.rename(wheel.with_name("retrylab-0.0.1-py3-none-any.whl"))
    run_start(tmp_path)
    assert list(tmp_path.rglob("*.whl")) == [wheel]


def test_start_inside_default_workspace_does_not_nest_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_start()
    before = read_files(tmp_path)
    monkeypatch.chdir(tmp_path / "workspace" / "exercises")
    assert run_start().exit_code == 0
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "cause"), [("file", "must be a directory"), ("file/below", "cannot create")]
)
def test_uncreatable_directory_is_usage_error(tmp_path, name, cause):
    (tmp_path / "file").write_text("mine")
    result = run_start(tmp_path / name)
    assert result.exit_code == 2 and cause in result.stderr
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("name", [".", "notebooks/mine"])
def test_start_rejects_course_source_directories(tmp_path, monkeypatch, name):
    monkeypatch.setattr("retrylab.workspace._find_course_directory", lambda: tmp_path)
    result = run_start(tmp_path / name)
    assert result.exit_code == 2 and "course's source files" in result.stderr
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("below", ["notebooks/appendix", "exercises"])
def test_grade_resolves_paths_from_workspace_root_and_prints_report_path(
    tmp_path, monkeypatch, below
):
    run_start(tmp_path)
    (tmp_path / "exercises/mine.py").write_text("q_exactly_once = ('z', 0)")
    monkeypatch.chdir(tmp_path / below)
    reports = {f"--{kind}": f"out/marks.{kind}" for kind in ("html", "json", "csv", "junit")}
    options = ["--only", "q_exactly_once", *(word for pair in reports.items() for word in pair)]
    command = [sys.executable, "-m", "retrylab", "grade"]
    done = subprocess.run([*command, "exercises", *options], capture_output=True, text=True)
    assert done.returncode == 1 and "failed" in done.stdout, done.stderr
    for name in reports.values():
        assert f"Wrote {Path.cwd() / name}\n" in done.stdout and Path(name).is_file()
    missing = CliRunner().invoke(app, ["grade", "exercise"])
    assert missing.exit_code == 2 and "exercise does not exist" in missing.stderr
