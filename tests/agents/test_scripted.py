import pytest

from retrylab.agents.loop import ToolError, run_agent
from retrylab.agents.model import Message
from retrylab.agents.scripted import Call, scripted


async def call_refund_tool(call):
    if not isinstance(call.arguments.get("cents", 0), int):
        raise ToolError("cents must be an integer")
    return 7


async def collect_calls(model, messages="Go"):
    return [call for m in await run_agent(model, call_refund_tool, messages) for call in m.calls]


async def test_scripted_repeats_call_with_same_arguments_and_new_id():
    first, second, third = await collect_calls(
        scripted(Call("a", {"cents": 5}, repeats=1), Call("b"))
    )
    assert (str(first), str(second), third.name) == ("a(cents=5)", "a(cents=5)", "b")
    assert first.id != second.id


async def test_scripted_corrects_invalid_arguments_after_error():
    calls = await collect_calls(scripted(Call("a", {"cents": 5}, bad_arguments={"cents": "five"})))
    assert [call.arguments["cents"] for call in calls] == ["five", 5]


async def test_scripted_stops_after_retries_are_exhausted():
    log = await run_agent(
        scripted(Call("a", {"cents": "x"}, retries=1), Call("b")), call_refund_tool, "Go"
    )
    assert [call.name for m in log for call in m.calls] == ["a", "a"]
    assert log[-1].content == "Sorry, a failed: cents must be an integer"


async def test_scripted_computes_arguments_and_answer_from_messages():
    dependent_call = Call("b", lambda messages: {"cents": int(messages[-1].content)})
    log = await run_agent(
        scripted(Call("a"), dependent_call, lambda m: f"{len(m)} read"), call_refund_tool, "Go"
    )
    assert (str(log[3]), log[-1].content) == ("assistant: b(cents=7)", "5 read")


async def test_scripted_restarts_for_each_user_message():
    model = scripted(Call("a"))
    log = await run_agent(model, call_refund_tool, "Go")
    assert len(await collect_calls(model, [*log, Message(role="user", content="Again")])) == 2


def test_scripted_rejects_answer_before_last_item():
    with pytest.raises(ValueError, match="last item"):
        scripted("Bye", Call("a"))
