"""Invariants of the committed lesson, exercise and solution notebooks."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from retrylab.course import LESSONS
from retrylab.grading.handout import build_student_notebook
from retrylab.workspace import create_or_upgrade_workspace

ROOT = Path(__file__).resolve().parent.parent
GRADED_LESSONS = [lesson for lesson in LESSONS if lesson.exercises]
LESSON_NOTEBOOKS = [f"notebooks/{lesson.notebook}.ipynb" for lesson in LESSONS]
APPENDICES = [f"notebooks/appendix/{p.name}" for p in ROOT.glob("notebooks/appendix/*.ipynb")]
SOLUTIONS = [f"solutions/{lesson.notebook}.ipynb" for lesson in GRADED_LESSONS]
STARTERS = [f"exercises/{lesson.notebook}.ipynb" for lesson in GRADED_LESSONS]
MACHINE_PATH = re.compile(r"/(?:root|Users)/|\.venv|site-packages|ipykernel_\d|/tmp/tmp|[A-Z]:\\Us")

for_each_graded_lesson = pytest.mark.parametrize(
    "lesson", GRADED_LESSONS, ids=lambda lesson: lesson.number
)


def read_notebook(name):
    return json.loads((ROOT / name).read_bytes())


def get_cells(name, kind):
    return [cell for cell in read_notebook(name)["cells"] if cell["cell_type"] == kind]


def get_output_text(name):
    """Return the text and markup of every saved output in the notebook `name`."""
    outputs = [output for cell in get_cells(name, "code") for output in cell["outputs"]]
    parts = [output.get("text", output.get("traceback", "")) for output in outputs]
    parts += [v for o in outputs for k, v in o.get("data", {}).items() if k.startswith("text/")]
    return "\n".join(map("".join, parts))


def test_notebook_files_match_lesson_list():
    directories = ("notebooks", "solutions", "exercises")
    notebook_paths = {
        f"{directory}/{p.name}"
        for directory in directories
        for p in (ROOT / directory).glob("*.ipynb")
    }
    assert notebook_paths == {*LESSON_NOTEBOOKS, *SOLUTIONS, *STARTERS}


@pytest.mark.parametrize("name", LESSON_NOTEBOOKS + sorted(APPENDICES) + SOLUTIONS)
def test_notebook_has_static_outputs_from_one_clean_run(name):
    code = get_cells(name, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert get_output_text(name), "nbval would pass a notebook that has no outputs to compare"
    assert "widgets" not in read_notebook(name)["metadata"]
    for cell in code:
        expects_error = "raises-exception" in cell["metadata"].get("tags", [])
        for output in cell["outputs"]:
            assert expects_error or output["output_type"] != "error"
            assert output.get("name") != "stderr"
            assert "application/vnd.jupyter.widget-view+json" not in output.get("data", {})
    assert not MACHINE_PATH.findall(get_output_text(name))
    assert f"{ROOT}{os.sep}src" not in get_output_text(name)


@pytest.mark.parametrize("name", LESSON_NOTEBOOKS)
def test_lesson_notebook_has_widget(name):
    has_widget = "This is a saved picture" in get_output_text(name)
    assert has_widget


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace")
    create_or_upgrade_workspace(directory)
    return directory


@pytest.mark.parametrize("name", LESSON_NOTEBOOKS + sorted(APPENDICES) + STARTERS)
def test_relative_links_resolve_in_a_workspace(name, workspace):
    prose = "\n".join("".join(cell["source"]) for cell in get_cells(name, "markdown"))
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", prose)
    links = re.findall(r"\]\(([^)\s]+)", prose)
    links += re.findall(r'(?:href|src)="([^"]+)"', prose + get_output_text(name))
    paths = [unquote(link.split("#")[0]) for link in links if not re.match(r"\w+:", link)]
    assert not [path for path in paths if not ((workspace / name).parent / path).exists()]


@for_each_graded_lesson
def test_exercise_notebook_matches_version_generated_from_solution(lesson):
    generated = build_student_notebook(
        read_notebook(f"solutions/{lesson.notebook}.ipynb"), lesson.exercises
    )
    message = "Run: python scripts/notebooks.py exercises"
    assert read_notebook(f"exercises/{lesson.notebook}.ipynb") == generated, message


@pytest.mark.parametrize("name", STARTERS)
def test_exercise_notebook_ends_with_link_to_another_lesson(name):
    last = read_notebook(name)["cells"][-1]
    next_links = re.findall(r"\]\(\.\./(notebooks/[^)#]+)", "".join(last["source"]))
    assert set(next_links) - {name.replace("exercises", "notebooks")}


@pytest.mark.parametrize("name", LESSON_NOTEBOOKS + sorted(APPENDICES))
def test_prediction_output_is_collapsed(name):
    after_prediction_prompt = False
    for cell in read_notebook(name)["cells"]:
        if cell["cell_type"] == "markdown":
            after_prediction_prompt |= "**Predict" in "".join(cell["source"])
        elif after_prediction_prompt and cell["outputs"]:
            assert "prediction" in cell["metadata"].get("tags", []), cell["source"][0]
            assert "Predict first" in json.dumps(cell["outputs"])
            after_prediction_prompt = False


@for_each_graded_lesson
def test_exercise_has_hints_points_and_lesson_number(lesson):
    for name, exercise in zip(lesson.exercises, lesson.load_exercises(), strict=True):
        assert (exercise.name, exercise.lesson) == (name, lesson.number)
        assert exercise.hints and exercise.points > 0


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """Return the verdicts of `retrylab grade` for each solution and starter notebook, by path."""
    report = tmp_path_factory.mktemp("report") / "report.json"
    present = [name for name in SOLUTIONS + STARTERS if (ROOT / name).exists()]
    command = [sys.executable, "-m", "retrylab", "grade", *present, "--json", str(report)]
    environment = os.environ | {"GITHUB_STEP_SUMMARY": ""}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
    assert process.returncode == 1, process.stderr
    submissions = json.loads(report.read_bytes())["submissions"]
    return {name: s["exercises"] for name, s in zip(present, submissions, strict=True)}


@for_each_graded_lesson
@pytest.mark.parametrize(
    ("directory", "status"), [("exercises", "not_attempted"), ("solutions", "passed")]
)
def test_starters_score_zero_and_solutions_score_maximum(
    lesson, directory, status, verdicts, require_dependency
):
    for module in (module for exercise in lesson.load_exercises() for module in exercise.needs):
        require_dependency(module=module)
    graded = verdicts[f"{directory}/{lesson.notebook}.ipynb"]
    assert [verdict["name"] for verdict in graded] == list(lesson.exercises)
    for verdict in graded:
        assert (verdict["status"], verdict["warnings"]) == (status, []), verdict["message"]
        assert verdict["score"] == (verdict["max_score"] if directory == "solutions" else 0)
        assert verdict["where"], "no cell of the notebook defines this answer"
