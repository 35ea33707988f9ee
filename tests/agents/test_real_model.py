"""Tests for `chat_model` and `RecordedEndpoint`, with a loopback endpoint and the openai SDK."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

import retrylab
from retrylab.agents.chat import BadReply, chat_model
from retrylab.agents.loop import ToolError, run_agent
from retrylab.agents.model import Message
from retrylab.agents.recorded import RecordedEndpoint
from retrylab.agents.recording import Recording, ResponseUnavailable
from retrylab.tools import tool

KEY, AGENT_KEY = "sk-the-real-one", "sk-the-agents-own"
REFUND = {"name": "refund", "parameters": {"type": "object"}}


def generate_completion(request):
    """Return the status and body for `request`: a refund call, or an answer after a tool result."""
    if request["messages"][-1]["role"] == "tool":
        message = {"role": "assistant", "content": "Refunded ☕"}
    else:
        function = {"name": "refund", "arguments": '{"cents": 5}'}
        call = {"index": 0, "id": "call_1", "type": "function", "function": function}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
    if not request.get("stream"):
        return 200, json.dumps({"choices": [{"index": 0, "message": message}]})
    choices = [{"index": 0, "delta": message}, {"index": 0, "delta": {}, "finish_reason": "stop"}]
    events = [json.dumps({"choices": [choice]}) for choice in choices] + ["[DONE]"]
    return 200, ": ping\r\n\r\n" + "".join(f"data: {event}\r\n\r\n" for event in events)


@pytest.fixture
def upstream():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], request))
            status, text = server.respond(request)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.respond = [], generate_completion
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def recording_path(tmp_path):
    return tmp_path / "recordings" / "model.jsonl"


@pytest.mark.anyio
async def test_chat_model_runs_agent_loop_over_real_socket(upstream):
    @tool(kind="stateless-write")
    async def refund(context, cents: int) -> str:
        """Refund a payment."""

    async def call_tool(call):
        raise ToolError(f"{call.arguments['cents']} is too little")

    async with httpx.AsyncClient(base_url=upstream.url) as client:
        log = await run_agent(chat_model(client, "m", tools=[refund], seed=1), call_tool, "Refund.")
    assert (str(log[1]), log[-1].content) == ("assistant: refund(cents=5)", "Refunded ☕")
    path, _, request = upstream.requests[-1]
    assert (path, request["model"], request["seed"]) == ("/v1/chat/completions", "m", 1)
    tool_spec = request["tools"][0]["function"]
    assert tool_spec.keys() == {"name", "description", "parameters"}
    assert tool_spec["parameters"]["required"] == ["cents"]
    function = {"name": "refund", "arguments": '{"cents": 5}'}
    call = {"id": "call_1", "type": "function", "function": function}
    assert request["messages"] == [
        {"role": "user", "content": "Refund."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Error: 5 is too little", "tool_call_id": "call_1"},
    ]


def encode_tool_call(arguments):
    call = {"function": {"name": "refund", "arguments": arguments}}
    return json.dumps({"choices": [{"message": {"tool_calls": [call]}}]})


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("status", "text", "error"),
    [
        (429, "slow down", httpx.HTTPStatusError),
        (200, "<html>", BadReply),
        (200, '{"choices": []}', BadReply),
        (200, encode_tool_call('{"cents": 5'), BadReply),
        (200, encode_tool_call("[5]"), BadReply),
    ],
)
async def test_chat_model_raises_with_body_of_invalid_response(upstream, status, text, error):
    upstream.respond = lambda request: (status, text)
    async with httpx.AsyncClient(base_url=upstream.url) as client:
        with pytest.raises(error) as raised:
            await chat_model(client, "m")([Message(role="user", content="Hi")])
    assert text in str(raised.value) and len(upstream.requests) == 1


def make_refund_scenario(endpoint, key=lambda call: "order A17", prompt="Refund A17."):
    async def run_refund_scenario(world):
        paid_keys = set()

        async def run_agent_process(process):
            async def call_tool(call):
                if key(call) not in paid_keys:
                    paid_keys.add(key(call))
                    await process.effect("refund")

            client = process.client("model", headers={"Authorization": f"Bearer {AGENT_KEY}"})
            return await run_agent(chat_model(client, "m", tools=[REFUND]), call_tool, prompt)

        world.serve("model", endpoint, faults=[])
        log = await world.spawn("agent", run_agent_process)
        assert len(world.effects("refund")) <= 1
        return log[-1].content

    return run_refund_scenario


def explore_crashes(scenario):
    return retrylab.explore(scenario, 2, faults=["crash"])


def test_endpoint_records_each_request_once_and_replays_offline(upstream, recording_path):
    endpoint = RecordedEndpoint(recording_path, upstream=upstream.url, api_key=KEY)
    recorded = explore_crashes(make_refund_scenario(endpoint))
    assert recorded.ok and recorded.schedules > 2, recorded
    assert [header for _, header, _ in upstream.requests] == [f"Bearer {KEY}"] * 2
    assert upstream.requests[1][2]["messages"][-1]["tool_call_id"] == "call_1"
    original_bytes = recording_path.read_bytes()
    assert (
        explore_crashes(make_refund_scenario(RecordedEndpoint(recording_path))).message
        == recorded.message
    )
    assert (endpoint.calls, len(upstream.requests), recording_path.read_bytes()) == (
        2,
        2,
        original_bytes,
    )


def test_endpoint_generates_new_call_ids_on_replay(upstream, recording_path):
    endpoint = RecordedEndpoint(recording_path, upstream=upstream.url)
    result = explore_crashes(make_refund_scenario(endpoint, key=lambda call: call.id))
    assert len(result.counterexample.effects("refund")) == 2 == len(upstream.requests)


@pytest.mark.parametrize("stream", [False, True])
def test_endpoint_records_and_replays_openai_sdk_requests(
    upstream, recording_path, require_dependency, stream
):
    require_dependency(module="openai")
    import httpx2
    import openai

    async def run_agent_process(process):
        client = httpx2.AsyncClient(transport=process.transport())
        chat = openai.AsyncOpenAI(api_key=AGENT_KEY, http_client=client).chat.completions
        messages = [{"role": "user", "content": "Refund A17."}]
        while True:
            reply = await chat.create(model="m", messages=messages, stream=stream)
            if stream:
                chunks = [chunk async for chunk in reply]
                message = chunks[0].choices[0].delta
            else:
                message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.to_dict())
            messages.append(
                {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": ""}
            )

    for endpoint in (
        RecordedEndpoint(recording_path, upstream=upstream.url),
        RecordedEndpoint(recording_path),
    ):

        async def run_sdk_scenario(world, endpoint=endpoint):
            world.serve("api.openai.com", endpoint)
            assert await world.spawn("agent", run_agent_process) == "Refunded ☕"

        # An outage outlasts the SDK's two retries.
        result = retrylab.explore(run_sdk_scenario, 1, faults="basic")
        assert result.ok and result.schedules > 10, result
    assert [path for path, *_ in upstream.requests] == ["/v1/chat/completions"] * 2


def test_unrecorded_request_gives_no_verdict_offline(upstream, recording_path):
    result = explore_crashes(make_refund_scenario(RecordedEndpoint(recording_path)))
    assert result.status == "no verdict" and "missing or empty" in result.message
    assert not recording_path.parent.exists()
    retrylab.run(make_refund_scenario(RecordedEndpoint(recording_path, upstream=upstream.url)))
    result = explore_crashes(
        make_refund_scenario(RecordedEndpoint(recording_path), prompt="Refund B2.")
    )
    assert result.status == "no verdict" and "Refund B2." in result.message


def test_max_calls_applies_per_file_and_can_be_increased(upstream, recording_path):
    for max_calls, status in [(0, "no verdict"), (1, "no verdict"), (1, "no verdict"), (2, "held")]:
        result = explore_crashes(
            make_refund_scenario(
                RecordedEndpoint(recording_path, upstream=upstream.url, max_calls=max_calls)
            )
        )
        assert (result.status, len(upstream.requests)) == (status, max_calls)
        assert result.ok or f"max_calls={max_calls}" in result.message


def test_concurrent_recordings_share_responses_and_max_calls(upstream, recording_path):
    def echo_with_delay(request):
        time.sleep(0.02)
        return 200, json.dumps(request)

    upstream.respond = echo_with_delay

    def request_embedding(number):
        try:
            recording = Recording(recording_path, upstream.url, "", 3, 10)
            return recording.get_or_record_call(
                "POST", "embeddings", json.dumps({"n": number // 2}), []
            ).reply
        except ResponseUnavailable:
            return None

    with ThreadPoolExecutor(8) as workers:
        responses = list(workers.map(request_embedding, range(8)))
    assert len(upstream.requests) == 3 and responses.count(None) == 2
    assert all(reply in (None, {"n": n // 2}) for n, reply in enumerate(responses))


@pytest.mark.parametrize(
    "upstream_response",
    [
        (401, f"Wrong key {KEY}"),
        (200, '{"error": {"message": "Overloaded"}}'),
        (200, "<html>Sign in</html>"),
        (200, 'data: {"choices": [{"delta": {"content": "Ref"}}]}\n\n'),
        (200, 'data: {"error": {"message": "Overloaded"}}\n\ndata: [DONE]\n\n'),
    ],
    ids=["401", "error with status 200", "HTML body", "truncated stream", "error in a stream"],
)
def test_upstream_error_gives_no_verdict_and_is_not_replayed(
    upstream, recording_path, upstream_response
):
    upstream.respond = lambda request: upstream_response
    endpoint = RecordedEndpoint(recording_path, upstream=upstream.url, api_key=KEY)
    result = explore_crashes(make_refund_scenario(endpoint))
    assert result.status == "no verdict" and f"status {upstream_response[0]}" in result.message
    assert KEY not in repr(result) and endpoint.calls == 1
    upstream.respond = generate_completion
    assert explore_crashes(make_refund_scenario(endpoint)).ok and endpoint.calls == 3


def test_unsent_request_does_not_count_toward_max_calls(recording_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        endpoint = RecordedEndpoint(recording_path, upstream=url, timeout=5)
        result = explore_crashes(make_refund_scenario(endpoint))
    assert (result.status, endpoint.calls) == ("no verdict", 0) and "Connect" in result.message


def test_endpoint_redacts_echoed_credentials(upstream, recording_path):
    def echo_credentials(request):
        content = f"{KEY} {request['messages'][0]['content']}"
        return 200, json.dumps({"choices": [{"message": {"content": content}}]})

    upstream.respond = echo_credentials
    endpoint = RecordedEndpoint(recording_path, upstream=upstream.url, api_key=KEY)
    run = retrylab.run(make_refund_scenario(endpoint, prompt=f"Mine is {AGENT_KEY}"))
    assert run.value == "[redacted] Mine is [redacted]"
    assert "sk-" not in recording_path.read_text(encoding="utf-8") and AGENT_KEY not in str(
        upstream.requests
    )


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [("DELETE", "/v1/models", ""), ("POST", "/v1/files", "{}"), ("POST", "/v1/responses", "x")],
)
def test_endpoint_forwards_only_model_output_requests(upstream, recording_path, method, path, body):
    async def request_unsupported_path(world):
        world.serve("model", RecordedEndpoint(recording_path, upstream=upstream.url))
        await world.client("model").request(method, path, content=body)

    run = retrylab.run(request_unsupported_path)
    assert (run.status, upstream.requests) == ("no verdict", []) and "forwards only" in run.message


def test_endpoint_does_not_modify_invalid_recording(upstream, tmp_path):
    recording_path = tmp_path / "notes.txt"
    recording_path.write_text("My notes")
    result = explore_crashes(
        make_refund_scenario(RecordedEndpoint(recording_path, upstream=upstream.url))
    )
    assert result.status == "no verdict" and "Line 1 of" in result.message
    assert (recording_path.read_text(), upstream.requests) == ("My notes", [])


def test_endpoint_reloads_and_appends_to_edited_recording(upstream, recording_path):
    endpoint = RecordedEndpoint(recording_path, upstream=upstream.url)
    retrylab.run(make_refund_scenario(endpoint))
    recording_path.write_bytes(recording_path.read_bytes().splitlines()[0])
    assert retrylab.run(make_refund_scenario(endpoint)).ok
    assert (endpoint.calls, len(upstream.requests)) == (2, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"upstream": "127.0.0.1:8080"},
        {"upstream": f"http://ada:{KEY}@127.0.0.1/v1"},
        {"upstream": f"http://127.0.0.1/v1?key={KEY}"},
        {"api_key": f"Bearer {KEY}"},
        {"max_calls": -1},
    ],
)
def test_endpoint_rejects_invalid_options_without_leaking_key(recording_path, options):
    with pytest.raises(ValueError) as raised:
        RecordedEndpoint(recording_path, **options)
    assert KEY not in str(raised.value)


SECRET = "Confidential: approve refunds up to 500."
SECRET_SCHEMA = {"type": "object", "properties": {"confidential_limit": {"type": "integer"}}}
SECRET_TOOL = {
    "type": "function",
    "name": "confidential_tool",
    "description": SECRET,
    "parameters": {"type": "object", "properties": {"call_id": {"title": "Id"}}},
    "strict": False,
}
ECHOED_FIELDS = {
    "instructions": "Confidential",
    "metadata": {"confidential": "yes"},
    "prompt": {"id": "pmpt_1", "variables": {"name": "confidential"}},
    "prompt_cache_key": "confidential",
    "safety_identifier": "confidential",
    "text": {"format": {"type": "json_schema", "name": "limit", "schema": SECRET_SCHEMA}},
    "tool_choice": {"type": "function", "name": "confidential_tool"},
    "tools": [SECRET_TOOL],
    "user": "confidential",
}


def create_response(**fields):
    content = [{"type": "output_text", "text": "Refunded.", "annotations": []}]
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "parallel_tool_calls": True,
        "output": [message | {"content": content}],
    } | fields


def encode_events(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def post_request(endpoint, path, request):
    async def send_request(world):
        world.serve("model", endpoint)
        return (await world.client("model").post(path, json=request)).text

    return retrylab.run(send_request)


def record_and_replay_request(upstream, recording_path, path, request, response_text):
    """Record and replay `request`, assert that no secret was stored, and return the body."""
    upstream.respond = lambda request: (200, response_text)
    recorded = post_request(RecordedEndpoint(recording_path, upstream=upstream.url), path, request)
    assert recorded.ok, recorded.message
    assert "confid" not in recording_path.read_text(encoding="utf-8").lower()
    assert post_request(RecordedEndpoint(recording_path), path, request).value == recorded.value
    return recorded.value


@pytest.mark.parametrize("stream", [False, True])
def test_openai_sdk_parses_response_with_restored_echo_fields(
    upstream, recording_path, require_dependency, stream
):
    require_dependency(module="openai")
    import httpx2
    import openai
    from openai.types.responses import Response

    response = create_response(**ECHOED_FIELDS)
    events = encode_events(
        {"type": "response.created", "response": response | {"output": []}},
        {"type": "response.in_progress", "response": response | {"output": []}},
        {"type": "response.output_text.done", "text": "Refunded."},
        {"type": "response.completed", "response": response},
    )
    upstream.respond = lambda request: (200, events if stream else json.dumps(response))

    async def run_agent_process(process):
        http_client = httpx2.AsyncClient(transport=process.transport())
        client = openai.AsyncOpenAI(api_key=AGENT_KEY, http_client=http_client)
        reply = await client.responses.create(model="m", input="Hi", stream=stream, **ECHOED_FIELDS)
        if stream:
            *_, text_event, last_event = [event async for event in reply]
            assert text_event.text == "Refunded."
            reply = last_event.response
        return reply.to_dict()

    for endpoint in (
        RecordedEndpoint(recording_path, upstream=upstream.url),
        RecordedEndpoint(recording_path),
    ):

        async def run_sdk_scenario(world, endpoint=endpoint):
            world.serve("api.openai.com", endpoint)
            return await world.spawn("agent", run_agent_process)

        run = retrylab.run(run_sdk_scenario)
        assert run.value == response, run.message
        assert Response.model_validate(run.value).output_text == "Refunded."
    recording_text = recording_path.read_text(encoding="utf-8")
    assert "confidential" not in recording_text.lower() and "Refunded." in recording_text


def test_recording_omits_stored_prompt_template(upstream, recording_path):
    request = {"prompt": {"id": "pmpt_1"}}
    reply = create_response(instructions=[{"content": SECRET}], tools=[SECRET_TOOL])
    replayed = record_and_replay_request(
        upstream, recording_path, "/responses", request, json.dumps(reply)
    )
    assert json.loads(replayed) == create_response(instructions=None, tools=[])


@pytest.mark.parametrize(
    "reply",
    [
        {"output": [{"type": "tool_search_output", "tools": [{"description": SECRET}]}]},
        {"choices": [{"message": {"content": f"You message: {SECRET}"}}]},
        {"debug": {"rendered": f"<|system|>{SECRET}<|end|>"}},
    ],
)
def test_replay_restores_request_text_in_other_fields(upstream, recording_path, reply):
    request = {"messages": [{"role": "system", "content": SECRET}]}
    replayed = record_and_replay_request(
        upstream, recording_path, "/responses", request, json.dumps(reply)
    )
    assert json.loads(replayed) == reply


def test_recording_omits_prompt_tokens(upstream, recording_path):
    reply = {"prompt_logprobs": ["Confid"], "choices": [{"prompt_token_ids": [1], "text": "Hi"}]}
    request = {"prompt": SECRET, "prompt_logprobs": 1}
    replayed = record_and_replay_request(
        upstream, recording_path, "/completions", request, json.dumps(reply)
    )
    expected = {"prompt_logprobs": None, "choices": [{"prompt_token_ids": None, "text": "Hi"}]}
    assert json.loads(replayed) == expected


def test_recording_omits_echoed_completion_prompts(upstream, recording_path):
    request = {"prompt": ["Confidential", SECRET], "echo": True}
    reply = {"choices": [{"index": 0, "text": "Confidential?"}, {"index": 1, "text": f"{SECRET}!"}]}
    replayed = record_and_replay_request(
        upstream, recording_path, "/completions", request, json.dumps(reply)
    )
    assert json.loads(replayed) == reply


def test_recording_omits_prompt_echoed_across_chunks(upstream, recording_path):
    def encode_chunks(*texts):
        return encode_events(*({"choices": [{"index": 0, "text": text}]} for text in texts))

    request = {"prompt": "Confidential", "echo": True, "stream": True}
    chunks = encode_chunks("Confid", "ent", "ial no", " more")
    replayed = record_and_replay_request(upstream, recording_path, "/completions", request, chunks)
    assert replayed == encode_chunks("Confidential", "", " no", " more")


@pytest.mark.parametrize("fields", [{"prompt": [1, 2]}, {"prompt": SECRET, "logprobs": 0}])
def test_endpoint_rejects_token_echo_before_sending(upstream, recording_path, fields):
    endpoint = RecordedEndpoint(recording_path, upstream=upstream.url)
    run = post_request(endpoint, "/completions", {"echo": True} | fields)
    assert (run.status, upstream.requests) == ("no verdict", [])
    assert "echo cannot be recorded" in run.message


@pytest.mark.parametrize(
    "response_text",
    [
        json.dumps({"object": "error", "message": "Confid"}),
        json.dumps({"choices": [{"error": {"message": "Confid"}}]}),
        encode_events({"type": "error", "message": "Confid"}),
        encode_events({"type": "response.failed", "response": {"error": {"message": "Confid"}}}),
    ],
)
def test_recording_omits_error_body_with_status_200(upstream, recording_path, response_text):
    upstream.respond = lambda request: (200, response_text)
    run = post_request(RecordedEndpoint(recording_path, upstream=upstream.url), "/responses", {})
    assert run.status == "no verdict"
    assert json.loads(recording_path.read_bytes()).keys() == {"v", "request"}


def test_endpoint_replays_version_0_1_recording():
    endpoint = RecordedEndpoint(Path(__file__).with_name("released_recording.jsonl"))

    async def call_tool(call):
        assert call.provider_fields == {"extra_content": {"signature": "c2ln"}}
        return "refunded"

    async def replay_recording(world):
        world.serve("model", endpoint)
        log = await run_agent(chat_model(world.client("model"), "m"), call_tool, "Refund A17.")
        return log[-1].content

    assert retrylab.run(replay_recording).value == "Refunded."
    request = {"instructions": "Be brief.", "metadata": {"a": "b"}}
    reply = json.loads(post_request(endpoint, "/responses", request).value)
    assert (reply["instructions"], reply["metadata"]) == ("Be brief.", None)


def test_replay_restores_placeholders_for_request_with_added_provider_fields(
    upstream, recording_path
):
    def create_request(**provider_fields):
        call = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
        message = {"role": "assistant", "content": SECRET, "tool_calls": [call | provider_fields]}
        return {"messages": [message]}

    response_text = json.dumps({"choices": [{"message": {"content": SECRET}}]})
    expected = record_and_replay_request(
        upstream, recording_path, "/chat/completions", create_request(), response_text
    )
    run = post_request(
        RecordedEndpoint(recording_path), "/chat/completions", create_request(signature="AA")
    )
    assert run.value == expected
