import pytest

from retrylab.agents.loop import ToolError, run_agent
from retrylab.agents.model import Message
from retrylab.agents.replay import Diverged, replay_model, replay_tools
from retrylab.agents.scripted import Call, scripted

MODEL = scripted(Call("rate", {"to": "EUR"}, bad_arguments={}), Call("pay"), "Paid")


def make_call_tool(rate):
    async def call_tool(call):
        if call.name == "rate" and not call.arguments:
            raise ToolError("The currency argument is required.")
        return {"rate": rate, "sign": "€"}

    return call_tool


@pytest.fixture
async def recording():
    log = await run_agent(MODEL, make_call_tool(0.9), "Pay")
    return [Message.model_validate_json(message.model_dump_json()) for message in log]


async def test_replay_reproduces_stored_recording(recording):
    assert await run_agent(replay_model(recording), replay_tools(recording), "Pay") == recording


async def test_replay_tools_accepts_new_call_ids(recording):
    log = await run_agent(MODEL, replay_tools(recording), "Pay")
    assert log != recording and list(map(str, log)) == list(map(str, recording))


async def test_replay_model_reports_first_differing_message(recording):
    with pytest.raises(Diverged, match=r"Message 5 .* expected .*0\.9.* got .*0\.8"):
        await run_agent(replay_model(recording), make_call_tool(0.8), "Pay")


async def test_replay_tools_raises_on_different_call(recording):
    with pytest.raises(Diverged, match=r"expected rate\(\), got pay"):
        await run_agent(scripted(Call("pay")), replay_tools(recording), "Pay")


async def test_replay_raises_at_end_of_recording(recording):
    with pytest.raises(Diverged, match="no assistant message after message 3"):
        await run_agent(replay_model(recording[:3]), make_call_tool(0.9), "Pay")
    with pytest.raises(Diverged, match="no remaining tool result"):
        await run_agent(MODEL, replay_tools(recording[:3]), "Pay")
