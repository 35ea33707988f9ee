"""Tests that an answer that needs a Jupyter-only feature has status `error`, not `failed`."""

from dataclasses import replace

import pytest

from retrylab.grading.execution.evaluator import grade_document
from retrylab.grading.loading import working_directory
from retrylab.grading.submissions.notebook import Document


@pytest.fixture
def grade_cells(shop_entries):
    def grade_cells(*cells, directory=None):
        return grade_document(
            shop_entries["double"].load_exercise(),
            replace(Document.from_sources(*cells), directory=directory),
        )

    return grade_cells


@pytest.mark.parametrize(
    "name", ["Out", "In", "_", "__", "___", "_1", "_i", "_ii", "_i12", "_ih", "_oh", "_dh"]
)
def test_grading_reports_history_variable_read_in_function_body(name, grade_cells):
    verdict = grade_cells("2", f"def double(n):\n    return n * {name}")
    assert verdict.status == "error" and f"cell 2, line 1 reads `{name}`" in verdict.message


@pytest.mark.parametrize(
    "source",
    [
        "def get_factor():\n    return Out[1]\ndef double(n):\n    return n * get_factor()",
        "class Config:\n    def get(self):\n        return _\ndouble = lambda n: Config().get()",
        "def double(n):\n    try:\n        return n * Out[1]\n    except Exception:\n        pass",
        "def double(n):\n    return sum(Out[1] for i in range(n))",
        "def double(n):\n    return n * globals()['Out'][1]",
        "def double(n):\n    return n * globals().get('_', 0)",
        "def double(n):\n    return n * eval('Out[1]')",
        "def double(n):\n    return n * get_ipython().user_ns['_']",
        "FACTOR = 1\nFACTOR = _\ndef double(n):\n    return n * FACTOR",
        "FACTOR = Out[1]\ndef double(n):\n    return n * FACTOR",
    ],
)
def test_grading_returns_error_for_indirect_history_read(source, grade_cells):
    verdict = grade_cells("2", source)
    assert verdict.status == "error" and "history" in verdict.message


@pytest.mark.parametrize("magic", ["lines = !echo 2", "%store -r lines"])
def test_grading_reports_variable_set_by_dropped_magic(magic, grade_cells):
    verdict = grade_cells(magic, "def double(n):\n    return n * int(lines[0])")
    assert verdict.status == "error" and "`lines`, which is set by a magic" in verdict.message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def double(n):\n    for _ in range(2):\n        n += _\n    return n", "failed"),
        ("Out = 3\ndef double(n):\n    return n * Out", "failed"),
        ("def unused():\n    return Out[1]\ndef double(n):\n    return n", "failed"),
        ("FACTOR = 3\nprint(FACTOR, _)\ndef double(n):\n    return n * FACTOR", "failed"),
        ("def double(n):\n    return n * misspelled", "failed"),
        ("def double(n):\n    return 2 * n if n else Out[1]", "passed"),
    ],
)
def test_grading_keeps_status_when_answer_reads_no_history(source, expected, grade_cells):
    assert grade_cells(source).status == expected


@pytest.mark.parametrize(
    "statement",
    ["FACTORS.append(open(PATH, 'w').write('ab'))", "FACTORS = [open(PATH, 'w').write('ab')]"],
)
def test_grading_blocks_write_outside_copy_and_returns_error(statement, grade_cells, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("original")
    setup = f"PATH = {str(path)!r}\nFACTORS = [1]"
    verdict = grade_cells(setup, statement, "def double(n):\n    return n * FACTORS[-1]")
    assert verdict.status == "error" and "would change notes.txt" in verdict.message
    assert path.read_text() == "original"


@pytest.mark.parametrize(("filename", "expected"), [("large", "error"), ("absent", "failed")])
def test_grading_returns_error_when_opened_file_exceeds_copy_limit(
    filename, expected, grade_cells, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        working_directory, "_REFERENCED_LIMITS", working_directory._CopyBudget(10, 10)
    )
    monkeypatch.setattr(
        working_directory, "_UNREFERENCED_LIMITS", working_directory._CopyBudget(10, 10)
    )
    (tmp_path / "large").write_text("2" + " " * 10)
    source = f"def double(n):\n    return n * int(open({filename!r}).read())"
    verdict = grade_cells(source, directory=tmp_path)
    assert verdict.status == expected
    assert ("exceeds the limit" in verdict.message) == (expected == "error")
