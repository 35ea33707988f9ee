import json

import pytest

from retrylab.course.checking import catalog
from retrylab.grading.execution.evaluator import grade_document
from retrylab.grading.exercises.catalog import select_entries
from retrylab.grading.submissions.notebook import Document


@pytest.fixture(scope="session")
def grade_source():
    """Return a function `(name, source) -> Verdict` that grades `source` in this process.

    It also checks that the diagram of a failure has a marked row.
    """

    def grade_answer(name, source):
        (entry,) = select_entries(catalog(), (), [name])
        document = Document.from_sources(source)
        verdict = grade_document(entry.load_exercise(), document, with_diagrams=True)
        if verdict.status == "failed" and verdict.steps:
            assert any(row["broke"] for row in json.loads(verdict.steps)["rows"])
        return verdict

    return grade_answer
