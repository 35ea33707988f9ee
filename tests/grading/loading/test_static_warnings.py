import pytest

from retrylab.grading.loading.statements import Outline
from retrylab.grading.submissions.notebook import Document


@pytest.mark.parametrize(
    ("source", "expected"),
    [("x = 1 / 0", "ZeroDivisionError"), ("print(totl)", "totl is not defined")],
)
def test_find_warnings_reports_statically_detectable_exception_with_line(source, expected):
    (warning,) = Outline(Document.from_sources(f"total = 1\n{source}")).find_warnings()
    assert expected in warning and "line 2" in warning


@pytest.mark.parametrize(
    "source",
    [
        "print(later)\nlater = 1",
        "from math import *\nprint(pi)",
        "display([n / 2 for n in range(3)])",
        "try:\n    1 / 0\nexcept ZeroDivisionError:\n    pass",
    ],
)
def test_find_warnings_is_empty_for_valid_code(source):
    assert not list(Outline(Document.from_sources(source)).find_warnings())
