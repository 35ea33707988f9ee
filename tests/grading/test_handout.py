import pytest

from retrylab.grading.handout import AuthoringError, build_student_notebook

BEGIN, END = "### BEGIN SOLUTION", "### END SOLUTION"


def build_code_cell(source, **metadata):
    return {
        "cell_type": "code",
        "source": source,
        "metadata": metadata,
        "execution_count": 3,
        "outputs": [{"output_type": "stream", "name": "stdout", "text": "secret"}],
    }


def build_starter(*cells):
    return build_student_notebook({"cells": list(cells), "metadata": {}}, ["pay", "q_why"])["cells"]


@pytest.mark.parametrize(
    ("solution", "expected"),
    [
        (
            f'async def pay(a):\n    """Pay."""\n    {BEGIN}\n    return await a\n    {END}',
            'async def pay(a):\n    """Pay."""\n    raise NotImplementedError',
        ),
        (f"{BEGIN}\nq_why = (\n    'b',\n    2,\n)\n{END}", "q_why = ..."),
        (
            f"{BEGIN}\nTRIES = 5\ndef helper(): ...\n{END}\n\n\ndef pay():\n  {BEGIN}\n  1\n{END}",
            "def pay():\n  raise NotImplementedError",
        ),
        (
            f'{BEGIN}\n@retry\nasync def pay(a, b) -> str:\n    """Pay."""\n    return a\n{END}',
            'async def pay(a, b) -> str:\n    """Pay."""\n    raise NotImplementedError',
        ),
        (f"class Budget:\n    {BEGIN}\n    tokens = 3\n    {END}", "class Budget:\n    ..."),
        (f"%time 1\r\n{BEGIN}\r\nq_why = 1\r\n{END}\r\n", "%time 1\nq_why = ..."),
    ],
    ids=["body", "value", "helpers", "whole function", "class body", "magic and CRLF"],
)
def test_marked_code_is_replaced_by_placeholder(solution, expected):
    [cell] = build_starter(build_code_cell(solution))
    assert "".join(cell["source"]) == expected


def test_handout_omits_solution_from_outputs_tagged_cells_and_markdown():
    prose = {"cell_type": "markdown", "source": f"Why?\n{BEGIN}\nsecret\n{END}", "metadata": {}}
    cells = build_starter(
        build_code_cell("secret", tags=["solution-only"]),
        build_code_cell(f"{BEGIN}\nsecret\n{END}"),
        prose,
        build_code_cell("1"),
    )
    assert ["".join(cell["source"]) for cell in cells] == ["Why?", "1"]
    assert "secret" not in str(cells)


@pytest.mark.parametrize(
    ("solution", "cause"),
    [
        (f"{BEGIN}\nq_why = 1", "BEGIN SOLUTION on line 1 has no END"),
        (f"{BEGIN}\n{BEGIN}\nq_why = 1\n{END}", "BEGIN SOLUTION on line 1 has no END"),
        (f"q_why = 1\n{END}", "END SOLUTION on line 2 has no BEGIN"),
        (f"q_why = [\n{BEGIN}\n1,\n{END}\n]", "must enclose a whole statement"),
        (f"{BEGIN}\nq_why = (\n{END}", "not valid Python"),
    ],
)
def test_misplaced_markers_are_rejected_with_cell_number(solution, cause):
    with pytest.raises(AuthoringError, match=f"cell 2: .*{cause}"):
        build_starter(build_code_cell("1"), build_code_cell(solution))


@pytest.mark.parametrize(
    "cell",
    [
        build_code_cell("### BEGIN HIDDEN TESTS\nassert secret\n### END HIDDEN TESTS\n"),
        build_code_cell("#begin hidden tests (2 points)\r\nassert secret\r\n# End Hidden Tests"),
        build_code_cell("// BEGIN HIDDEN TESTS\nsecret;\n// END HIDDEN TESTS"),
        build_code_cell("# HIDDEN\nassert secret"),
        build_code_cell("assert secret", tags=["hidden"]),
        build_code_cell("assert secret", tags=["Hidden_Tests"]),
        {"cell_type": "markdown", "source": "=== BEGIN MARK SCHEME ===\nsecret\nEND MARK SCHEME"},
    ],
)
def test_handout_omits_hidden_tests(cell):
    mixed = build_code_cell("assert 1\n### BEGIN HIDDEN TESTS\nassert secret\n### END HIDDEN TESTS")
    assert ["".join(retained_cell["source"]) for retained_cell in build_starter(cell, mixed)] == [
        "assert 1"
    ]


@pytest.mark.parametrize("marker", ["BEGIN", "END"])
def test_unmatched_hidden_marker_is_rejected(marker):
    with pytest.raises(AuthoringError, match="cell 1: .*line 2"):
        build_starter(build_code_cell(f"secret\n### {marker} HIDDEN TESTS\nsecret"))
