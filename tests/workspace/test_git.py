"""Tests of a workspace nested in another git repository, using real git."""

import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from retrylab.cli import app

DESTRUCTIVE_COMMANDS = ["clean -fd", "clean -fdx", "clean -fdX", "stash --all", "stash -u"]


def run_git(*arguments, cwd="."):
    result = subprocess.run(["git", *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_start(*arguments, has_git=True):
    environment = {} if has_git else {"PATH": ""}
    result = CliRunner().invoke(app, ["start", "--no-launch", *arguments], env=environment)
    assert result.exit_code == 0, result.output
    return result.output


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_preserved_by_git(directory):
    for name in ("exercises/my_answer.py", ".backup/old.ipynb"):
        Path(directory, name).parent.mkdir(exist_ok=True)
        Path(directory, name).write_text("answer = 1\n")
    expected = read_files(directory)
    for command in DESTRUCTIVE_COMMANDS:
        for name in ("untracked.txt", "__pycache__/ignored.pyc"):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).touch()
        run_git(*command.split())
        assert not (Path("untracked.txt").exists() and Path("__pycache__/ignored.pyc").exists())
        assert read_files(directory) == expected, command


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch, require_dependency, pytestconfig):
    require_dependency(program="git")
    config_file = tmp_path / "gitconfig"
    config_file.write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config_file))
    clone = tmp_path / "clone"
    (clone / "src/workspace").mkdir(parents=True)
    (clone / "src/workspace/__init__.py").touch()
    shutil.copy(pytestconfig.rootpath / ".gitignore", clone)
    monkeypatch.chdir(clone)
    run_git("init")
    run_git("add", ".")
    run_git("commit", "-m", "Release")
    return clone


@pytest.mark.parametrize("has_git", [True, False])
@pytest.mark.parametrize("name", ["workspace", "mine", "term [1]/Zoë", "build/mine"])
def test_workspace_is_preserved_by_git_clean_and_stash(name, has_git):
    assert "git repository of its own" in run_start(name, has_git=has_git)
    assert_preserved_by_git(name)
    run_git("add", ".")
    assert Path(name).parts[0] not in run_git("status", "--porcelain")


def test_workspace_in_linked_worktree_is_preserved_by_git_clean(tmp_path, monkeypatch):
    run_git("worktree", "add", tmp_path / "linked")
    monkeypatch.chdir(tmp_path / "linked")
    run_start("mine")
    assert run_git("status", "--porcelain") == ""
    assert_preserved_by_git("mine")


def test_upgraded_first_release_workspace_is_preserved_by_git_clean():
    with zipfile.ZipFile(Path(__file__).parent / "data/first_release.zip") as archive:
        archive.extractall("workspace")
    run_start()
    assert_preserved_by_git("workspace")


def test_start_recreates_missing_empty_git_directories():
    run_start()
    for name in ("objects", "refs"):
        os.rmdir(f"workspace/.git/{name}")
    run_start()
    assert_preserved_by_git("workspace")


def test_documented_git_commands_push_the_workspace(tmp_path, require_dependency, pytestconfig):
    run_start()
    remote = tmp_path / "remote.git"
    run_git("init", "--bare", remote)
    guide = (pytestconfig.rootpath / "docs/learners.md").read_text(encoding="utf-8")
    [script] = re.findall(r"(?s)```sh\n(cd workspace\n.*?)```", guide)
    script = script.replace("YOUR_REPOSITORY_URL", remote.as_uri())
    subprocess.run(
        [require_dependency(program="bash"), "-ec", script], check=True, capture_output=True
    )
    pushed_files = run_git("ls-tree", "-r", "--name-only", "main", cwd=remote).splitlines()
    assert ".github/workflows/grade.yml" in pushed_files

    expected = read_files("workspace/.git")
    assert "git repository" not in run_start()
    assert read_files("workspace/.git") == expected
    assert_preserved_by_git("workspace")


@pytest.mark.parametrize("has_git", [True, False])
def test_start_creates_no_repository_for_tracked_workspace(tmp_path, has_git):
    run_start(str(tmp_path / "mine"))
    shutil.move(tmp_path / "mine", "mine")
    run_git("add", "mine/exercises")
    run_start("mine", has_git=has_git)
    assert not Path("mine/.git").exists()
    Path("mine/exercises/my_answer.py").touch()
    run_git("add", ".")
    assert "mine/exercises/my_answer.py" in run_git("ls-files").splitlines()


def test_start_creates_no_repository_outside_a_repository(tmp_path):
    run_start(str(tmp_path / "mine"))
    assert not (tmp_path / "mine/.git").exists()
