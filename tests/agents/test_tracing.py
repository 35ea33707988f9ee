import asyncio
from contextlib import suppress

import httpx
import pytest
import starlette
from packaging.version import Version
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import retrylab
from retrylab.agents.loop import ToolError, run_agent
from retrylab.agents.model import ToolCall
from retrylab.agents.scripted import Call, scripted
from retrylab.agents.tracing import (
    Recorder,
    TracedTransport,
    traced_app,
    traced_model,
    traced_tools,
)
from retrylab.tools import Harness, Result, lab, tool, tool_app


@tool(kind="stateless-read")
async def find_user(context, name: str) -> str:
    return "found"


async def run_traced_agent(world):
    agent, server = Recorder("agent"), Recorder("tools")
    world.serve("tools", lambda process: traced_app(tool_app([find_user])(process), server.tracer))

    async def main(process):
        transport = TracedTransport(process.transport("tools"), agent.tracer)
        async with httpx.AsyncClient(
            transport=transport, base_url="http://tools", timeout=2
        ) as client:
            harness = Harness(client, [find_user])
            tools = traced_tools(lambda call: harness.call(call.name, call.arguments), agent.tracer)
            model = traced_model(
                scripted(Call("find_user", {"name": "Ada"}), seconds=1), agent.tracer
            )
            with agent.tracer.start_as_current_span("invoke_agent"):
                await run_agent(model, tools, "Go.")

    await world.spawn("agent", main)
    return agent.spans + server.spans


def filter_spans(spans, name, kind=None):
    return [span for span in spans if span.name == name and kind in (None, span.kind.name)]


@pytest.mark.parametrize(
    ("fault", "arrived"),
    [("drop-request", [1]), ("drop-response", [0, 1]), ("error-after", [0, 1])],
)
def test_each_attempt_has_client_span_and_server_child_if_delivered(fault, arrived):
    spans = retrylab.run(run_traced_agent, f"{fault} at tools POST /find_user").value
    (call,), attempts = (
        filter_spans(spans, "execute_tool find_user"),
        filter_spans(spans, "POST /find_user", "CLIENT"),
    )
    assert [span.status.is_ok for span in attempts] == [False, True]
    assert {span.parent.span_id for span in attempts} == {call.context.span_id}
    parents = [span.parent.span_id for span in filter_spans(spans, "POST /find_user", "SERVER")]
    assert parents == [attempts[n].context.span_id for n in arrived]
    assert len({span.context.trace_id for span in spans}) == 1


def test_traced_model_spans_use_virtual_time_and_record_decision():
    chats = filter_spans(retrylab.run(run_traced_agent).value, "chat")
    assert [span.end_time - span.start_time for span in chats] == [10**9] * 2
    assert [span.attributes["retrylab.decision"] for span in chats] == ["call find_user", "answer"]


def test_crash_loses_open_spans_and_traced_search_is_deterministic():
    spans = retrylab.run(run_traced_agent, "crash at agent call tools POST /find_user").value
    assert (len(filter_spans(spans, "chat")), len(filter_spans(spans, "invoke_agent"))) == (3, 1)
    assert retrylab.explore(run_traced_agent, max_faults=1).ok


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("content", [False, True])
async def test_traced_tools_records_user_data_only_with_content(content, fails):
    async def call_tool(call):
        if fails:
            raise ToolError("private outcome")
        return "private outcome"

    recorder = Recorder()
    call = ToolCall(id="1", name="find_user", arguments={"name": "private name"})
    with suppress(ToolError):
        await traced_tools(call_tool, recorder.tracer, content=content)(call)
    (span,) = recorder.spans
    assert ("private name" in span.to_json()) == ("private outcome" in span.to_json()) == content
    assert span.status.is_ok != fails


SECRET = "ada@example.com"


async def trace_request(serve_http, path, content=False, method="POST"):
    """Send one `method` request for `path` to a real server. Return the client and server spans."""
    recorder, arrived, may_finish = Recorder(), asyncio.Event(), asyncio.Event()

    async def fail_mid_stream():
        yield "half"
        raise ValueError(SECRET)

    async def handle_request(request):
        match request.path_params["mode"]:
            case "raises":
                raise ValueError(SECRET)
            case "breaks":
                return StreamingResponse(fail_mid_stream())
            case "hangs":
                arrived.set()
                await may_finish.wait()
                return Response()
            case status:
                return Response(status_code=int(status))

    app = Starlette(routes=[Route("/{user}/{mode}", handle_request, methods=["POST"])])
    transport = TracedTransport(httpx.AsyncHTTPTransport(), recorder.tracer, content=content)
    async with (
        serve_http(traced_app(app, recorder.tracer, content=content)) as url,
        httpx.AsyncClient(transport=transport, base_url=url, timeout=60) as client,
    ):
        headers = {"Idempotency-Key": SECRET}
        call = asyncio.create_task(client.request(method, f"/{SECRET}{path}", headers=headers))
        if path == "/hangs":
            await arrived.wait()
            call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        may_finish.set()
    return sorted(recorder.spans, key=lambda span: span.kind.name)


@pytest.mark.parametrize(
    ("path", "errors"),
    [
        ("/201", [None, None]),
        ("/404", ["404", None]),
        ("/503", ["503", "503"]),
        ("/raises", ["500", "ValueError"]),
        ("/breaks", ["httpx.RemoteProtocolError", "ValueError"]),
        ("/hangs", ["asyncio.exceptions.CancelledError", None]),
    ],
)
async def test_http_spans_record_errors_without_user_data(serve_http, path, errors):
    spans = await trace_request(serve_http, path)
    names = (
        ["POST /{user}/{mode}"] if Version(starlette.__version__) >= Version("1.7") else ["POST"]
    )
    assert [span.name for span in spans] == ["POST", *names]
    if path == "/breaks" and Version(starlette.__version__) < Version("0.46"):
        errors = [errors[0], "ExceptionGroup"]  # Older Starlette wraps a stream's exception.
    assert [span.attributes.get("error.type") for span in spans] == errors
    assert [span.status.is_ok for span in spans] == [error is None for error in errors]
    assert not any(SECRET in span.to_json() for span in spans)


async def test_span_name_omits_unknown_method_and_unmatched_path(serve_http):
    spans = await trace_request(serve_http, "/no/such/route", method="PURGE")
    assert [span.name for span in spans] == ["HTTP", "HTTP"]


async def test_http_spans_record_paths_keys_and_errors_with_content(serve_http):
    client, server = await trace_request(serve_http, "/raises", content=True)
    assert client.attributes["url.full"].endswith(f"/{SECRET}/raises")
    assert client.attributes["http.request.header.idempotency-key"] == (SECRET,)
    assert server.attributes["url.path"] == f"/{SECRET}/raises"
    assert server.status.description == f"ValueError: {SECRET}"


async def test_model_error_and_unknown_outcome_mark_spans_without_message():
    async def raise_model_error(messages):
        raise ValueError(SECRET)

    async def call_tool(call):
        return Result(status="unknown", error="no-answer", message=SECRET)

    recorder = Recorder()
    with pytest.raises(ValueError):
        await traced_model(raise_model_error, recorder.tracer)([])
    await traced_tools(call_tool, recorder.tracer)(ToolCall(id="1", name=f"mail {SECRET}"))
    assert [span.attributes["error.type"] for span in recorder.spans] == ["ValueError", "no-answer"]
    assert not any(SECRET in span.to_json() for span in recorder.spans)


def test_span_name_omits_session_id():
    async def run_session_scenario(world):
        recorder, make_app = Recorder(), tool_app([lab.run_command])
        world.serve("shell", lambda process: traced_app(make_app(process), recorder.tracer))
        transport = TracedTransport(world.transport("shell"), recorder.tracer)
        client = httpx.AsyncClient(transport=transport, base_url="http://shell")
        harness = Harness(client, [lab.run_command])
        await harness.close((await harness.call("open_terminal_session")).value)
        return [span.name for span in recorder.spans]

    assert retrylab.run(run_session_scenario).value[2:] == ["DELETE /sessions/{session}"] * 2
