import pytest

from retrylab.grading.execution.evaluator import grade_document
from retrylab.grading.exercises.question import Part, question
from retrylab.grading.submissions.notebook import Document

OPTIONS = {"choices": {"a": "No", "b": "Yes"}, "reasons": {1: "Luck", 2: "A key"}}
PART = Part(**OPTIONS, answer=("b", 2), feedback={"a": "Look again.", 1: "Not luck."})
ONE = question("q", PART, lesson="01", model_answer="Keys.")
TWO = question("q", {"cart": PART, "bank": PART}, lesson="01", model_answer="Keys.")


def grade_answer(asked, value):
    return grade_document(asked, Document.from_sources(f"q = {value}"))


@pytest.mark.parametrize("value", ["('b', 2)", "['B', '2']", "'b2'", "'(b), 2'", "2, ' b '"])
def test_question_accepts_all_answer_formats_and_returns_model_answer(value):
    verdict = grade_answer(ONE, value)
    assert (verdict.status, verdict.message) == ("passed", "Keys.")


@pytest.mark.parametrize(
    ("asked", "value", "feedback"),
    [
        (ONE, "('a', 2)", "Look again."),
        (ONE, "('b', 1)", "Not luck."),
        (ONE, "'b'", "a choice and a reason"),
        (ONE, "None", "a choice and a reason"),
        (ONE, "('z', 2)", "Choose from a, b."),
        (ONE, "('b', 9)", "Choose from 1, 2."),
        (ONE, "('b', ...)", "Replace each ..."),
        (TWO, "('b', 2)", "a dict with an entry for each of cart, bank"),
        (TWO, "{'cart': ('b', 2)}", "bank: It is missing."),
        (TWO, "{'cart': ('b', 2), 'bank': ('b', 1)}", "bank: The choice is right"),
        (TWO, "{'cart': ('b', 2), 'bnak': ('b', 2)}", "'bnak' is not a part"),
    ],
)
def test_incorrect_or_malformed_value_fails_with_specific_feedback(asked, value, feedback):
    verdict = grade_answer(asked, value)
    assert verdict.status == "failed"
    assert feedback in verdict.message and "Keys." not in verdict.message


def test_question_reports_feedback_for_partially_answered_parts():
    source = "q = {'cart': ..., 'bank': ...}\nq['cart'] = ('b', 2)\nq['bank'] = 'b2'"
    assert grade_document(TWO, Document.from_sources(source)).passed


def test_incorrect_option_without_feedback_is_rejected():
    with pytest.raises(ValueError, match=r"Missing options: \[1\]"):
        Part(**OPTIONS, answer=("b", 2), feedback={"a": "Look again."})
