"""Tests for `chat_model`: finish reasons and provider fields."""

import json

import httpx
import pytest

from retrylab.agents.chat import BadReply, chat_model
from retrylab.agents.context import fit, tokens
from retrylab.agents.loop import run_agent
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.replay import replay_model, replay_tools
from retrylab.agents.threads import Thread

CALL = {"id": "call_1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
SIGNED_CALL = CALL | {
    "extra_content": {"google": {"thought_signature": "c2ln"}},
    "function": CALL["function"] | {"thought_signature": "c2ln"},
}
SIGNED_MESSAGE = {
    "role": "assistant",
    "content": None,
    "reasoning_content": "The order is refundable.",
    "reasoning_details": [{"type": "reasoning.encrypted", "data": "ZGF0YQ=="}],
    "tool_calls": [SIGNED_CALL],
}


def create_model(choice, requests=None):
    def handle_request(request):
        if requests is not None:
            requests.append(json.loads(request.content))
        return httpx.Response(200, json={"choices": [choice]})

    transport = httpx.MockTransport(handle_request)
    return chat_model(httpx.AsyncClient(transport=transport, base_url="http://model"), "m")


@pytest.mark.parametrize("message", [{"content": "Refund"}, {"tool_calls": [CALL]}, None])
@pytest.mark.parametrize(
    "finish_reason",
    ["length", "content_filter", "content_filter: OTHER", "model_length", "MAX_TOKENS", "error"],
)
async def test_chat_model_raises_on_incomplete_response_before_save_or_tool_call(
    finish_reason, message
):
    actions = []

    async def record_action(action):
        actions.append(action)

    model = create_model({"message": message, "finish_reason": finish_reason})
    with pytest.raises(BadReply, match=f"finish_reason='{finish_reason}'"):
        await run_agent(model, record_action, "Refund A17.", save=record_action)
    assert actions == []


@pytest.mark.parametrize("finish_reason", ["stop", "STOP", "tool_calls", "eos", "", None])
async def test_chat_model_returns_complete_response(finish_reason):
    model = create_model({"message": {"content": "Done."}, "finish_reason": finish_reason})
    assert await model([Message(role="user")]) == Message(role="assistant", content="Done.")


async def test_provider_fields_are_resent_after_storage_replay_and_truncation(db):
    async def call_tool(call):
        return "refunded"

    thread = await Thread.load(db, "ada")
    await thread.say("Refund A17.", key="m1")
    await thread.append(await create_model({"message": SIGNED_MESSAGE})(thread.messages))
    thread = await Thread.load(db, "ada")
    await thread.run(create_model({"message": {"content": "Done."}}), call_tool)
    log = await run_agent(
        replay_model(thread.messages), replay_tools(thread.messages), "Refund A17."
    )
    older_message = Message(role="user", content="Hello. " * 100)
    requests = []
    await create_model({"message": {}}, requests)(fit([older_message, *log], budget=100))
    assert requests[0]["messages"][1] == SIGNED_MESSAGE


def test_message_serialization_omits_empty_provider_fields():
    message = Message(role="assistant", calls=[ToolCall(id="1", name="refund")])
    assert json.loads(message.model_dump_json()) == {
        "role": "assistant",
        "content": "",
        "calls": [{"id": "1", "name": "refund", "arguments": {}}],
        "call_id": None,
        "error": False,
    }


def test_tokens_counts_provider_fields():
    message = Message(role="assistant", provider_fields={"reasoning_content": "x" * 400})
    assert tokens(message) == tokens(Message(role="assistant")) + 100
