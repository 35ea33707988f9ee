"""Tests that answer code in a Markdown or raw cell causes a warning, unlike handout prose."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from retrylab.course import catalog
from retrylab.grading.execution.batch import Batch, select_default_entries
from retrylab.grading.loading.answers import AnswerFinder
from retrylab.grading.submissions.submission_files import collect_files

ANSWER = "def double(n):\n    return 2 * n"
STARTER = "def double(n):\n    raise NotImplementedError"


@pytest.fixture
def create_submission(tmp_path):
    def create_submission(cell_type, text, *code):
        cells = [{"cell_type": "code", "source": source} for source in code]
        cells.insert(0, {"cell_type": cell_type, "source": text})
        (tmp_path / "a.ipynb").write_text(json.dumps({"cells": cells}))
        return collect_files(tmp_path / "a.ipynb")

    return create_submission


@pytest.mark.parametrize(("cell_type", "label"), [("markdown", "Markdown"), ("raw", "raw")])
@pytest.mark.parametrize("code", [[], [STARTER]], ids=["no starter", "starter"])
def test_batch_warning_includes_text_cell_location_and_type(
    cell_type, label, code, create_submission, shop_entries
):
    batch = Batch([(create_submission(cell_type, ANSWER, *code), [shop_entries["double"]])])
    batch.grade_submissions()
    (verdict,) = batch.get_results().submissions[0].exercises
    assert verdict.status == "not_attempted"
    assert f"a.ipynb, cell 1 defines double, but is a {label} cell" in verdict.warnings[0]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (f"%%time\n!ls\n{ANSWER}\nretrylab.check(double)", []),
        (f"# {ANSWER}", []),
        (f"Here's my answer:\n\n{ANSWER}", []),
        (f"```python\n{ANSWER}\n```", [STARTER]),
        ("def double(n):\n    return 2 *", []),
        ("double = lambda n: 2 * n", []),
        (ANSWER, ["def double(n):\n    return n"]),
        ("FACTOR = 2", ["def double(n):\n    return FACTOR * n"]),
        ("import operator", ["def double(n):\n    return operator.mul(2, n)"]),
    ],
)
def test_describe_text_cells_warns_about_required_code(text, code, create_submission, shop_entries):
    answers = AnswerFinder(create_submission("markdown", text, *code), shop_entries.values())
    (warning,) = answers.describe_text_cells(shop_entries["double"])
    assert "cell 1" in warning and "Markdown" in warning


@pytest.mark.parametrize("code", [[], [STARTER], [ANSWER]], ids=["absent", "starter", "answered"])
@pytest.mark.parametrize(
    "text",
    [
        "Write `def double(n):`, which returns twice `n`.",
        "def double(n):",
        "def double(n)\n\nReturn twice the number.",
        "## def double(n):\n\nReturn twice the number.",
        "# double",
        STARTER,
        f"```python\n{STARTER}\n```",
        f"For example:\n\n```python\n{ANSWER}\n```",
        f"# Example\n~~~\n{ANSWER}\n~~~",
        f"```python\n{ANSWER}\n```\nis one way.",
        "For example:\n\n    def double(n):\n        return 2 * n",
        "## Example\n\n    def double(n):\n        return 2 * n",
        f"For example:\n<pre>\n{ANSWER}\n</pre>",
        "Write your answer like this:\n\ndouble = 3",
        "double: returns twice the number",
    ],
)
def test_describe_text_cells_ignores_handout_prose(text, code, create_submission, shop_entries):
    answers = AnswerFinder(create_submission("markdown", text, *code), shop_entries.values())
    assert answers.describe_text_cells(shop_entries["double"]) == []


@pytest.mark.parametrize("directory", ["exercises", "solutions", "notebooks"])
def test_describe_text_cells_ignores_course_notebooks(directory):
    entries = catalog()
    answers = AnswerFinder(collect_files(Path(__file__).parents[3] / directory), entries)
    assert [warning for entry in entries for warning in answers.describe_text_cells(entry)] == []


def test_select_default_entries_includes_lesson_answered_in_text_cell(
    create_submission, shop_entries
):
    elective = replace(shop_entries["q_shop"], is_core=False)
    submission = create_submission("raw", "q_shop = 'a1'")
    assert select_default_entries([submission], [shop_entries["double"], elective]) == [elective]
    assert elective in select_default_entries(
        [collect_files(submission.path.parent)], [shop_entries["double"], elective]
    )
