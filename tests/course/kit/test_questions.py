import pytest

from retrylab.course.kit.questions import once_answered


@pytest.mark.parametrize("blank", [..., None, ("a", ...), {"x": ("a", 1), "y": (..., ...)}])
def test_once_answered_skips_experiment_while_answer_is_blank(blank, capsys):
    assert once_answered(blank, pytest.fail) is None
    assert "Choose first" in capsys.readouterr().out
    assert once_answered({"x": ("a", 1)}, lambda: "ran") == "ran"
