"""Tests of workspace upgrades. data/first_release.zip is part of a first-release workspace."""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from itertools import count
from pathlib import Path

import nbformat
import pytest
from click.testing import CliRunner

from retrylab.cli import app
from retrylab.course import catalog
from retrylab.grading.loading.answers import AnswerFinder
from retrylab.grading.submissions.submission_files import collect_files
from retrylab.workspace import create_or_upgrade_workspace
from retrylab.workspace.upgrade import upgrade_files

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "8c33cd5"
PAGE = Path("exercises/page.ipynb")
NEW_FILE = Path("exercises/page.new.ipynb")
WORKFLOW = Path(".github/workflows/grade.yml")


def build_course(version, output="ours"):
    saved = nbformat.v4.new_output("stream", text=output)
    cell = nbformat.v4.new_code_cell(f"version = {version}\nanswer = ...", id="a", outputs=[saved])
    return {PAGE: nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode()}


def edit_notebook(path, change):
    notebook = nbformat.read(path, as_version=4)
    change(notebook)
    nbformat.write(notebook, path)
    return path.read_bytes()


def simulate_execution(notebook):
    """Modify `notebook` as JupyterLab does after Shift+Enter on every cell."""
    notebook.metadata["language_info"] = {"name": "python", "version": "3.11.2"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(execution_count=7, outputs=[nbformat.v4.new_output("stream", text="mine")])
    notebook.cells.append(nbformat.v4.new_code_cell(""))


def append_note(notebook):
    notebook.cells.append(nbformat.v4.new_markdown_cell("Ask about leases."))


def make_cell_appender(source):
    return lambda notebook: notebook.cells.append(nbformat.v4.new_code_cell(source))


def read_files(workspace):
    return {p.relative_to(workspace): p.read_bytes() for p in workspace.rglob("*") if p.is_file()}


def read_exercises(workspace):
    return {
        path: data for path, data in read_files(workspace).items() if path.parts[0] == "exercises"
    }


@pytest.fixture
def workspace(tmp_path):
    upgrade_files(tmp_path, build_course(1))
    return tmp_path


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
def test_upgrade_updates_unmodified_file_to_newer_and_older_versions(tmp_path, line_ending):
    for n, version in enumerate([1, 2, 3, 1]):
        files = build_course(version) | {WORKFLOW: b"name: Grade\nversion: %d\n" % version}
        result = upgrade_files(tmp_path, files)
        assert (len(result.updated), result.kept, result.backed_up) == (2 if n else 0, [], [])
        for path, content in files.items():
            assert (tmp_path / path).read_bytes() == content
            (tmp_path / path).write_bytes(content.replace(b"\n", line_ending))
        assert not upgrade_files(tmp_path, files).updated


@pytest.mark.parametrize(
    "new", [build_course(2), build_course(1, output="folded")], ids=["text", "outputs"]
)
def test_upgrade_updates_executed_notebook_and_backs_up_outputs(workspace, new):
    modified = edit_notebook(workspace / PAGE, simulate_execution)
    upgrade_files(workspace, build_course(1))
    assert read_exercises(workspace) == {PAGE: modified}
    [backup] = upgrade_files(workspace, new).backed_up
    assert read_exercises(workspace) == new and (workspace / backup).read_bytes() == modified


@pytest.mark.parametrize(
    "change",
    [
        append_note,
        make_cell_appender("answer = 42"),
        lambda notebook: notebook.cells.clear(),
        lambda notebook: notebook.cells[0].update(source=notebook.cells[0].source + "  # why?"),
    ],
)
def test_upgrade_keeps_modified_notebook_and_writes_one_new_file(workspace, change):
    modified = edit_notebook(workspace / PAGE, change)
    for version in (1, 2, 2, 3, 1):
        result = upgrade_files(workspace, build_course(version))
        new_file = {NEW_FILE: build_course(version)[PAGE]} if version > 1 else {}
        assert read_exercises(workspace) == {PAGE: modified} | new_file
        assert (result.kept, list(result.new_versions.values())) == ([PAGE], list(new_file))


@pytest.mark.parametrize(
    "invalid_content", [b"", b"<<<<<<< HEAD\n{", b"[]", b'{"cells": [1]}', b"\xff\xfe{"]
)
def test_upgrade_keeps_invalid_notebook(workspace, invalid_content):
    (workspace / PAGE).write_bytes(invalid_content)
    assert (
        upgrade_files(workspace, build_course(2)).kept == [PAGE]
        and (workspace / PAGE).read_bytes() == invalid_content
    )


def test_upgrade_recreates_deleted_new_file_only_for_next_version(workspace):
    modified = edit_notebook(workspace / PAGE, append_note)
    upgrade_files(workspace, build_course(2))
    (workspace / NEW_FILE).unlink()
    assert not upgrade_files(workspace, build_course(2)).new_versions and read_exercises(
        workspace
    ) == {PAGE: modified}
    assert upgrade_files(workspace, build_course(3)).new_versions == {PAGE: NEW_FILE}


@pytest.mark.parametrize("change", [append_note, simulate_execution])
def test_upgrade_keeps_new_file_renamed_over_original(workspace, change):
    edit_notebook(workspace / PAGE, append_note)
    upgrade_files(workspace, build_course(2))
    modified = edit_notebook(workspace / NEW_FILE, change)
    (workspace / NEW_FILE).replace(workspace / PAGE)
    upgrade_files(workspace, build_course(2))
    assert read_exercises(workspace) == {PAGE: modified}


def test_upgrade_keeps_modified_new_file(workspace):
    modified = {PAGE: edit_notebook(workspace / PAGE, append_note)}
    upgrade_files(workspace, build_course(2))
    modified[NEW_FILE] = edit_notebook(workspace / NEW_FILE, make_cell_appender("answer = 42"))
    for version in (3, 4):
        upgrade_files(workspace, build_course(version))
        assert read_exercises(workspace) == modified | {
            Path("exercises/page.new2.ipynb"): build_course(version)[PAGE]
        }


def test_upgrade_keeps_renamed_notebook_and_restores_original_path(workspace):
    modified, renamed = edit_notebook(workspace / PAGE, append_note), Path("exercises/mine.ipynb")
    upgrade_files(workspace, build_course(2))
    (workspace / PAGE).rename(workspace / renamed)
    assert upgrade_files(workspace, build_course(2)).added == [PAGE]
    assert read_exercises(workspace) == build_course(2) | {renamed: modified}


def test_upgrade_removes_obsolete_file_only_if_unmodified(workspace):
    assert upgrade_files(workspace, {}).removed == [PAGE] and not read_exercises(workspace)
    upgrade_files(workspace, build_course(1))
    modified = edit_notebook(workspace / PAGE, append_note)
    upgrade_files(workspace, build_course(2))
    assert not upgrade_files(workspace, {}).removed and read_exercises(workspace) == {
        PAGE: modified
    }


def test_upgrade_does_not_overwrite_symlink_target(workspace):
    (workspace / PAGE).rename(workspace / "shared")
    (workspace / PAGE).symlink_to(workspace / "shared")
    assert upgrade_files(workspace, build_course(2)).kept == [PAGE]
    assert (workspace / "shared").read_bytes() == build_course(1)[PAGE]


def test_upgrade_writes_new_workflow_without_yml_extension(tmp_path):
    upgrade_files(tmp_path, {WORKFLOW: b"one"})
    (tmp_path / WORKFLOW).write_bytes(b"mine")
    upgrade_files(tmp_path, {WORKFLOW: b"two"})
    assert read_files(tmp_path / WORKFLOW.parent) == {
        Path("grade.yml"): b"mine",
        Path("grade.yml.new"): b"two",
    }


def test_upgrade_keeps_edits_when_history_file_is_invalid(workspace):
    modified = edit_notebook(workspace / PAGE, append_note)
    next(workspace.rglob("versions.json")).write_text("<<<<<<< HEAD")
    upgrade_files(workspace, build_course(2))
    assert read_exercises(workspace) == {PAGE: modified, NEW_FILE: build_course(2)[PAGE]}


@pytest.mark.parametrize("next_version", [2, 3])
def test_upgrade_recovers_from_interruption_at_any_write(tmp_path, monkeypatch, next_version):
    def build_files(version):
        return {Path(f"exercises/{name}.ipynb"): build_course(version)[PAGE] for name in "abc"}

    replace = os.replace
    for writes in count():
        workspace, remaining_writes = tmp_path / str(writes), iter(range(writes))
        upgrade_files(workspace, build_files(1))
        executed = edit_notebook(workspace / "exercises/a.ipynb", simulate_execution)
        modified = edit_notebook(workspace / "exercises/b.ipynb", append_note)

        def replace_or_interrupt(source, target, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                raise KeyboardInterrupt
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_interrupt)
            try:
                upgrade_files(workspace, build_files(2))
                break
            except KeyboardInterrupt:
                pass
        upgrade_files(workspace, build_files(next_version))
        assert read_exercises(workspace) == build_files(next_version) | {
            Path("exercises/b.ipynb"): modified,
            Path("exercises/b.new.ipynb"): build_course(next_version)[PAGE],
        }
        assert list(read_files(workspace / ".backup").values()) == [executed]
    assert writes == 6


# The following tests upgrade a first-release workspace to the real course.

EXERCISE = Path("exercises/01_lossy_network.ipynb")


@pytest.fixture
def revised_course(tmp_path, monkeypatch):
    """Provide a copy of the current course with one cell appended to every exercise."""
    for name in ("notebooks", "exercises"):
        shutil.copytree(ROOT / name, tmp_path / "course" / name)
    shutil.copy(ROOT / "constraints.txt", tmp_path / "course")
    for path in tmp_path.glob("course/exercises/*.ipynb"):
        edit_notebook(path, make_cell_appender("# Revised."))
    monkeypatch.setattr("retrylab.workspace._find_course_directory", lambda: tmp_path / "course")
    return tmp_path / "course"


@pytest.fixture
def first_release_workspace(tmp_path, revised_course):
    zipfile.ZipFile(Path(__file__).parent / "data/first_release.zip").extractall(tmp_path / "old")
    return tmp_path / "old"


def test_start_upgrades_first_release_workspace_and_lists_kept_files(
    first_release_workspace, revised_course
):
    blank, constraints = (
        Path("exercises/04_idempotency_keys.ipynb"),
        ".github/retrylab/constraints.txt",
    )
    executed = edit_notebook(first_release_workspace / blank, simulate_execution)
    modified = edit_notebook(
        first_release_workspace / EXERCISE, make_cell_appender("q_exactly_once = ('a', 1)")
    )
    workflow = (first_release_workspace / WORKFLOW).read_text().replace('"01-09"', '"04"')
    (first_release_workspace / WORKFLOW).write_text(workflow)
    (first_release_workspace / constraints).write_bytes(b"httpx==0.1")

    output = CliRunner().invoke(app, ["start", "--no-launch", str(first_release_workspace)]).output
    assert f"{EXERCISE}  (the new version is beside it: 01_lossy_network.new.ipynb)" in output
    assert "kept as you have them: 2" in output and str(WORKFLOW) in output and ".backup" in output
    upgraded_files = read_files(first_release_workspace)
    assert (
        upgraded_files[EXERCISE] == modified
        and (first_release_workspace / WORKFLOW).read_text() == workflow
    )
    for path in (blank, Path("notebooks/00_start.ipynb")):
        assert upgraded_files[path] == (revised_course / path).read_bytes()
    assert upgraded_files[Path(constraints)] == (ROOT / "constraints.txt").read_bytes()
    assert set(read_files(first_release_workspace / ".backup").values()) == {
        executed,
        b"httpx==0.1",
    }
    create_or_upgrade_workspace(first_release_workspace)
    assert read_files(first_release_workspace) == upgraded_files


def test_grader_prefers_learner_notebook_over_new_file(first_release_workspace):
    entry = next(entry for entry in catalog() if entry.name == "q_exactly_once")
    learner_file, new_file = (
        first_release_workspace / EXERCISE,
        first_release_workspace / "exercises/01_lossy_network.new.ipynb",
    )

    def find_graded_file():
        outline, warnings = AnswerFinder(
            collect_files(first_release_workspace / "exercises"), [entry]
        ).find_outline(entry)
        return outline and outline.document.name, len(warnings)

    edit_notebook(learner_file, append_note)
    create_or_upgrade_workspace(first_release_workspace)
    assert find_graded_file() == (learner_file.name, 0)
    saved = learner_file.read_bytes()
    # The verdict must report the truncated file, not "not attempted".
    learner_file.write_bytes(saved[:100])
    assert find_graded_file() == (None, 0)
    learner_file.write_bytes(saved)
    edit_notebook(new_file, make_cell_appender("q_exactly_once = ('b', 2)"))
    assert find_graded_file() == (new_file.name, 0)
    edit_notebook(learner_file, make_cell_appender("q_exactly_once = ('a', 1)"))
    assert find_graded_file() == (learner_file.name, 1)


def test_upgrade_updates_every_file_created_by_first_release(
    tmp_path, revised_course, require_dependency
):
    command = [require_dependency(program="git"), "archive", "--format=zip", FIRST_RELEASE]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this clone has no history")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(tmp_path / "release")
    old, new = tmp_path / "old", tmp_path / "new"
    create_or_upgrade_workspace(new)
    for _ in ("upgrade", "downgrade, and upgrade again"):
        subprocess.run(
            [sys.executable, "-m", "retrylab", "start", "--no-launch", old],
            env=os.environ | {"PYTHONPATH": str(tmp_path / "release/src")},
            check=True,
        )
        result = create_or_upgrade_workspace(old)
        assert result.updated and not result.kept and not result.backed_up
        assert read_files(old) == read_files(new)
        (old / "README.md").unlink()
