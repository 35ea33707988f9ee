"""Tests of retrylab installed outside the checkout, and of the workspace's CI workflow."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import PathDistribution, requires
from pathlib import Path

import pytest
import yaml

from retrylab.workspace import create_or_upgrade_workspace

LESSON = "05_idempotent_servers.ipynb"
WORKFLOW = ".github/workflows/grade.yml"


@pytest.fixture
def venv(tmp_path, venv_factory):
    return venv_factory(tmp_path / "venv")


@pytest.fixture(scope="module")
def clone(tmp_path_factory, pytestconfig):
    """Return a copy of the build inputs, with the checkpoint files of a used checkout."""
    root, clone = pytestconfig.rootpath, tmp_path_factory.mktemp("clone")
    ignore_generated = shutil.ignore_patterns("__pycache__", "node_modules", ".ipynb_checkpoints")
    for directory in ("src", "notebooks", "exercises", "solutions"):
        shutil.copytree(root / directory, clone / directory, ignore=ignore_generated)
    for file in ("pyproject.toml", "README.md", "constraints.txt", ".gitignore"):
        shutil.copy(root / file, clone)
    shutil.copytree(root / "solutions", clone / "exercises/.ipynb_checkpoints")
    return clone


def assert_starts_and_grades(venv, clone):
    package_path = venv.run_program("python", "-c", "import retrylab; print(retrylab.__file__)")
    assert Path(package_path.strip()).is_relative_to(venv.directory)
    venv.run_program("retrylab", "start", "--no-launch")
    workspace = venv.directory / "workspace"
    for directory in ("notebooks", "exercises"):
        expected = {p.name for p in (clone / directory).glob("*.ipynb")}
        assert {p.name for p in (workspace / directory).glob("*.ipynb")} == expected
    assert (workspace / WORKFLOW).is_file() and (workspace / ".gitignore").is_file()
    venv.run_program(
        "retrylab",
        "grade",
        workspace / "exercises" / LESSON,
        "--html",
        "r.html",
        expected_exit_code=1,
    )
    venv.run_program("retrylab", "grade", clone / "solutions/01_lossy_network.ipynb")


def test_wheel_built_from_sdist_runs_start_and_grade_and_excludes_solutions(venv, clone, tmp_path):
    venv.run_program(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, clone)
    [wheel], [sdist] = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as packed, tarfile.open(sdist) as source:
        names = packed.namelist() + source.getnames()
    assert not [name for name in names if "solutions/" in name or "checkpoints/" in name]
    venv.run_program("python", "-m", "pip", "install", wheel)
    assert_starts_and_grades(venv, clone)


def test_git_url_install_runs_start_and_grade(venv, clone, require_dependency):
    git = require_dependency(program="git")
    author = ("-c", "user.name=Ada", "-c", "user.email=ada@example.com", "-c", "commit.gpgsign=no")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Release"]):
        venv.run_program(git, *command, cwd=clone)
    venv.run_program(
        "python", "-m", "pip", "install", "--no-build-isolation", f"git+{clone.as_uri()}"
    )
    assert_starts_and_grades(venv, clone)


@pytest.fixture
def workspace(tmp_path):
    create_or_upgrade_workspace(tmp_path / "workspace")
    return tmp_path / "workspace"


def test_workflow_passes_actionlint(workspace, require_dependency):
    lint = subprocess.run(
        [require_dependency(program="actionlint"), WORKFLOW],
        cwd=workspace,
        capture_output=True,
        text=True,
    )
    assert lint.returncode == 0, lint.stdout + lint.stderr


def test_workspace_wheel_declares_retrylab_dependencies(workspace):
    [wheel] = workspace.rglob("*.whl")
    [info] = [p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info")]
    assert PathDistribution(info).requires == requires("retrylab")


def test_workflow_installs_retrylab_and_awards_partial_credit(
    venv, workspace, require_dependency, pytestconfig
):
    shutil.copy(pytestconfig.rootpath / "solutions/01_lossy_network.ipynb", workspace / "exercises")
    workflow = yaml.safe_load((workspace / WORKFLOW).read_text(encoding="utf-8"))
    _, python, install, grade, upload = workflow["jobs"]["grade"]["steps"]
    for key in ("python-version-file", "cache-dependency-path"):
        assert (workspace / python["with"][key]).is_file()

    def run_step(step, expected_exit_code=0):
        bash = require_dependency(program="bash")
        venv.run_program(
            bash,
            "-eo",
            "pipefail",
            "-c",
            step["run"],
            cwd=workspace,
            expected_exit_code=expected_exit_code,
        )

    venv.environment |= workflow["env"]
    run_step(install)
    assert "contains no lesson files" in venv.run_program(
        "retrylab", "start", "--no-launch", expected_exit_code=2
    )
    run_step(grade)
    report = workspace / upload["with"]["path"]
    [submission] = json.loads((report / "report.json").read_bytes())["submissions"]
    assert 0 < submission["score"] < submission["max_score"]
    assert {e["lesson"] for e in submission["exercises"] if e["status"] == "passed"} == {"01"}
    assert sorted(os.listdir(report)) == ["junit.xml", "report.html", "report.json"]
    total = f"{submission['score']} / {submission['max_score']}"
    assert total in (venv.directory / "summary.md").read_text(encoding="utf-8")

    venv.environment |= {"LESSONS": "04-05", "MIN_SCORE": "50"}
    run_step(grade, expected_exit_code=1)

    example = pytestconfig.rootpath / "examples/instructor"
    shutil.copy(example / "unsubscribe_checks.py", workspace / "exercises/my checks.py")
    shutil.copy(example / "unsubscribe_solution.ipynb", workspace / "unsubscribe.ipynb")
    venv.environment |= {"EXERCISES": "exercises/my checks.py\n", "MIN_SCORE": "100"}
    for lessons, graded in (("", {"homework"}), ("01", {"01", "homework"})):
        venv.environment["LESSONS"] = lessons
        run_step(grade)
        [submission] = json.loads((report / "report.json").read_bytes())["submissions"]
        assert {exercise["lesson"] for exercise in submission["exercises"]} == graded
