import json
import re
import shutil
from pathlib import Path

import pytest

from retrylab.course import LESSONS
from retrylab.course.checking import progress
from retrylab.course.progress import GRADES_METADATA_KEY, restore_progress

ROOT = Path(__file__).parents[2]


def write_attempts(directory, *get_exercise_names, file="work.ipynb"):
    cells = [{"cell_type": "code", "source": f"{name} = ('z', 0)"} for name in get_exercise_names]
    (directory / file).write_text(json.dumps({"cells": cells}))


def get_headline(table):
    return re.sub("<.*?>", "", table._repr_html_().partition("</p>")[0])


def get_exercise_names(*numbers):
    return [name for number in numbers for name in LESSONS[number].exercises]


@pytest.mark.parametrize(
    ("attempted", "expected_headline"),
    [
        ([], "No exercise begun yet. Read this page, then go on to 01 · The lossy network."),
        (get_exercise_names(1)[:2], "Go on with q_exactly_once, in lesson 01 · The lossy network."),
        (get_exercise_names(1), "Go on with lesson 02 · Stateless and stateful tools."),
        (get_exercise_names(4), "Go on with lesson 05 · Idempotent servers."),
        (get_exercise_names(1, 2, 18), "Go on with lesson 03 · Retries."),
        (get_exercise_names(*range(len(LESSONS))), "You have attempted every exercise."),
    ],
)
def test_progress_headline_links_to_next_exercise(tmp_path, attempted, expected_headline):
    write_attempts(tmp_path, *attempted)
    assert get_headline(progress(tmp_path)) == expected_headline


def test_progress_links_to_answer_source_file(tmp_path):
    shutil.copy(ROOT / "exercises/01_lossy_network.ipynb", tmp_path / "my #1.ipynb")
    write_attempts(tmp_path, "q_exactly_once")
    links = re.findall('href="(.*?)"', restore_progress(tmp_path, {})._repr_html_())
    assert set(links) == {"../exercises/my%20%231.ipynb", "../notebooks/01_lossy_network.ipynb"}


def test_restore_progress_reuses_grades_until_code_changes(tmp_path):
    shutil.copy(ROOT / "solutions/01_lossy_network.ipynb", tmp_path)
    write_attempts(tmp_path, "q_classify_tools")
    graded = progress(tmp_path, grade=True)
    assert get_headline(graded).startswith("Go on with pick_instance, q_classify_tools,")
    grades = graded._repr_mimebundle_()[1][GRADES_METADATA_KEY]

    def get_statuses():
        return [row.status for row in restore_progress(tmp_path, grades)[:2]]

    assert get_statuses() == ["3 of 3 passed", "0 of 2 passed"]
    write_attempts(tmp_path, *get_exercise_names(2))
    assert get_statuses() == ["3 of 3 passed", "2 of 2 attempted"]
    (tmp_path / "helper.py").write_text("LIMIT = 3")
    assert get_statuses() == ["3 of 3 attempted", "2 of 2 attempted"]


def test_progress_reports_unreadable_notebook_and_new_version(tmp_path):
    (tmp_path / "R&D.ipynb").write_text("<<<<<<< HEAD")
    write_attempts(tmp_path, file="03_retries.new.ipynb")
    html = progress(tmp_path)._repr_html_()
    assert "Not counted: R&amp;D.ipynb has unresolved git conflict" in html
    assert "new version of exercises that you changed: 03_retries.new.ipynb" in html
