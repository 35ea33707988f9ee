import pytest

from retrylab.agents.context import fit
from retrylab.agents.model import Message, ToolCall

SYSTEM = Message(role="system", content="s")
CALL = Message(role="assistant", calls=[ToolCall(id="1", name="book")])
RESULT = Message(role="tool", call_id="1", content="ok")
USER_1, USER_2, USER_3 = (Message(role="user", content=text) for text in "123")
ANSWER = Message(role="assistant", content="r")
THREAD = [SYSTEM, USER_1, CALL, RESULT, ANSWER, USER_2, ANSWER, USER_3, CALL, RESULT]


def count_one_token(message):
    return 1


def summarize_dropped_messages(dropped):
    return Message(role="user", content=f"{len(dropped)} dropped")


@pytest.mark.parametrize(("budget", "start"), [(10, 1), (9, 5), (6, 5), (5, 7), (4, 7)])
def test_fit_keeps_system_messages_and_newest_exchanges(budget, start):
    assert fit(THREAD, budget, count=count_one_token) == [SYSTEM, *THREAD[start:]]


@pytest.mark.parametrize(("budget", "start"), [(9, 5), (7, 5), (6, 7), (5, 7)])
def test_fit_counts_summary_against_budget(budget, start):
    fitted = fit(THREAD, budget, count=count_one_token, summarize=summarize_dropped_messages)
    assert fitted == [SYSTEM, summarize_dropped_messages(THREAD[1:start]), *THREAD[start:]]


def test_fit_omits_summary_before_dropping_last_exchange():
    assert fit(THREAD, 4, count=count_one_token, summarize=summarize_dropped_messages) == [
        SYSTEM,
        *THREAD[7:],
    ]
    with pytest.raises(ValueError, match="budget must be at least 4 tokens .* got 3"):
        fit(THREAD, 3, count=count_one_token, summarize=summarize_dropped_messages)


def test_fit_does_not_truncate_between_call_and_result():
    assert fit([USER_1, CALL, USER_2, RESULT, USER_3], 4, count=count_one_token) == [USER_3]


def test_fit_counts_call_arguments_by_default():
    large_call = Message(
        role="assistant", calls=[ToolCall(id="1", name="f", arguments={"a": "x" * 400})]
    )
    assert fit([USER_1, large_call, RESULT, USER_2], 100) == [USER_2]
    assert fit([], 0) == []


def test_fit_counts_each_message_once():
    counted_messages = []

    def count_and_record_message(message):
        counted_messages.append(message)
        return 1

    assert fit(THREAD, 4, count=count_and_record_message) == [SYSTEM, *THREAD[7:]]
    assert counted_messages == THREAD
