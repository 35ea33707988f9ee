import pytest

import retrylab
from retrylab.agents.loop import OutOfTurns, ToolError, run_agent, unanswered
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.scripted import Call, scripted
from retrylab.tools import Harness, lab, tool_app

USER_MESSAGE = Message(role="user", content="Go")
A, B = ToolCall(id="1", name="a"), ToolCall(id="2", name="b", arguments={"n": 2})
TWO_CALLS = Message(role="assistant", calls=(A, B))


async def echo_tool_name(call):
    return {"ran": call.name}


async def test_run_agent_runs_until_final_answer():
    log = await run_agent(scripted(Call("a", {"n": 1}), "Bye"), echo_tool_name, "Go")
    assert list(map(str, log)) == [
        "user: Go",
        "assistant: a(n=1)",
        'tool: {"ran":"a"}',
        "assistant: Bye",
    ]


async def test_run_agent_saves_decision_before_calling_tool():
    saved = []

    async def save_message(message):
        saved.append(message)

    async def call_tool(call):
        assert saved[-1].calls == (call,)

    log = await run_agent(
        scripted(Call("a"), Call("b")), call_tool, [USER_MESSAGE], save=save_message
    )
    assert log == [USER_MESSAGE, *saved]


async def test_run_agent_resumes_only_unanswered_call_with_original_id():
    calls = []

    async def call_tool(call):
        calls.append(call)

    saved_messages = [USER_MESSAGE, TWO_CALLS, Message(role="tool", call_id="1")]
    log = await run_agent(scripted("Bye"), call_tool, saved_messages)
    assert (calls, len(saved_messages), unanswered(log)) == ([B], 3, [])


async def test_run_agent_returns_finished_conversation_unchanged():
    log = [USER_MESSAGE, Message(role="assistant", content="Bye")]
    assert await run_agent(None, None, log) == log


def test_unanswered_treats_reused_id_as_new_call():
    decision = Message(role="assistant", calls=(A,))
    assert unanswered([USER_MESSAGE, decision, Message(role="tool", call_id="1"), decision]) == [A]


async def test_run_agent_passes_tool_error_to_model_and_propagates_other_errors():
    async def call_tool(call):
        raise ToolError("No such order") if call.name == "a" else TimeoutError()

    log = await run_agent(scripted(Call("a", retries=0)), call_tool, "Go")
    assert (log[2].error, log[2].content) == (True, "No such order")
    with pytest.raises(TimeoutError):
        await run_agent(scripted(Call("b")), call_tool, "Go")


async def test_max_turns_persists_across_resumes_and_resets_per_request():
    model = scripted(Call("a", repeats=float("inf")))
    with pytest.raises(OutOfTurns, match="3 turns") as first:
        await run_agent(model, echo_tool_name, "Go", max_turns=3)
    with pytest.raises(OutOfTurns) as resumed:
        await run_agent(model, echo_tool_name, first.value.messages, max_turns=3)
    with pytest.raises(OutOfTurns) as new_request:
        await run_agent(model, echo_tool_name, [*first.value.messages, USER_MESSAGE], max_turns=3)
    assert [len(raised.value.messages) for raised in (first, resumed, new_request)] == [7, 7, 14]


@pytest.mark.parametrize(
    ("decision", "expected_message"),
    [
        ("Bye", 'role="assistant"'),
        (USER_MESSAGE, 'role="assistant"'),
        (Message(role="assistant", calls=(A, A)), "id"),
    ],
)
async def test_run_agent_rejects_invalid_decision(decision, expected_message):
    async def return_decision(messages):
        return decision

    with pytest.raises((TypeError, ValueError), match=expected_message):
        await run_agent(return_decision, echo_tool_name, "Go")


async def test_run_agent_rejects_empty_messages():
    with pytest.raises(ValueError, match="must not be empty"):
        await run_agent(scripted(), echo_tool_name, [])


def test_run_agent_calls_harness_with_call_id_as_key():
    async def run_harness_scenario(world):
        tools = [lab.submit_expense_report, lab.find_expense_report]
        world.serve("tools", tool_app(tools))
        harness = Harness(world.client("tools"), tools)
        model = scripted(Call("submit_expense_report", {"reference": "trip", "cents": 5}))
        return await run_agent(
            model, lambda call: harness.call(call.name, call.arguments, key=call.id), "Go"
        )

    run = retrylab.run(run_harness_scenario, "drop-response at tools POST /submit_expense_report")
    assert '"status":"done"' in run.value[2].content and len(run.effects("report")) == 1
