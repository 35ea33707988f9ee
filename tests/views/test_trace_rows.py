import asyncio
import json

import pytest
from starlette.applications import Starlette

import retrylab
from retrylab.agents.model import Message, ToolCall
from retrylab.agents.threads import Thread
from retrylab.core.trace import ReplyEvent, RequestEvent, filter_events
from retrylab.views.trace_rows import build_rows, get_annotation

RPC_PARAMS = {"_meta": {"version": "2026-07-28"}, "name": "charge", "arguments": {"cents": 5}}
RPC_CONTENT = [{"type": "text", "text": "declined"}]


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    ("values", "read", "detail"),
    [
        ([], lambda r: r.xrange("s"), "no entries"),
        (["a", "b"], lambda r: r.xrange("s"), "entries 1-0, 2-0"),
        (["a" * 400, "b"], lambda r: r.xrange("s"), "entries from 1-0 on"),
        (["['7-0', ['a']]"], lambda r: r.xrange("s"), "entry 1-0"),
        ([], lambda r: r.xreadgroup("g", "me", {"s": ">"}), "no entries"),
        (["a"], lambda r: r.xreadgroup("g", "me", {"s": ">"}), "entry 1-0"),
        (["a"], lambda r: r.xautoclaim("s", "g", "me", 0), "no entries"),
        (["a"], lambda r: r.lrange("list", 0, -1), "[]"),
    ],
)
def test_build_rows_formats_stream_reply_as_entry_ids(values, read, detail, decode):
    async def read_stream(world):
        await world.redis.xgroup_create("s", "g", id="0", mkstream=True)
        for number, value in enumerate(values, 1):
            await world.redis.xadd("s", {"field": value}, f"{number}-0")
        await world.spawn("worker", lambda p: read(p.connect_redis(decode_responses=decode)))

    run = retrylab.run(read_stream)
    assert run.ok
    assert [row.detail for row in build_rows(run.trace) if row.event.kind == "redis"] == [detail]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (Message(role="user", content='Say "hi".'), 'user: Say "hi".'),
        (Message(role="assistant", calls=[ToolCall(id="1", name="pay")]), "assistant: call pay"),
    ],
)
def test_build_rows_formats_chat_message_as_role_and_content(message, expected):
    async def main(process):
        await (await Thread.load(process.redis, "ada")).append(message)
        await process.redis.xadd("log", {"message": message.model_dump_json()})
        await process.redis.xadd("log", {"message": "hello"})

    async def run_chat_scenario(world):
        await world.spawn("worker", main)

    labels = [row.label for row in build_rows(retrylab.run(run_chat_scenario).trace)]
    assert [label for label in labels if label.startswith("XADD")] == [
        f"XADD thread:ada 1-0 ({expected})",
        f"XADD log * ({expected})",
        "XADD log * message hello",
    ]


@pytest.mark.parametrize(
    ("message", "detail"),
    [
        ({"id": 2, "method": "tools/call", "params": RPC_PARAMS}, "id 2 charge(cents=5)"),
        ({"method": "notifications/initialized"}, "notifications/initialized"),
        ({"id": 2, "result": {"content": RPC_CONTENT, "isError": True}}, "id 2 error: declined"),
        ({"id": 3, "result": {"tools": []}}, "id 3 tools=[]"),
        ({"id": None, "error": {"code": 1, "message": "Session not found"}}, "Session not found"),
        ({"id": 4, "result": 7}, "jsonrpc=2.0, id=4, result=7"),
    ],
)
def test_build_rows_omits_json_rpc_envelope(message, detail):
    body = json.dumps({"jsonrpc": "2.0", **message})
    (row,) = build_rows(
        [RequestEvent(0, "request", "client", "POST /mcp", "shop", data={"body": body})]
    )
    assert row.detail == detail


@pytest.mark.parametrize(("timeout", "expected"), [(2, ""), (0.015, "nobody is waiting for it")])
def test_get_annotation_marks_unread_response_only_if_caller_stopped_waiting(timeout, expected):
    async def end_run_with_response_in_flight(world):
        world.serve("shop", lambda process: Starlette())
        task = asyncio.create_task(world.client("shop").get("/", timeout=timeout))
        await asyncio.wait([task], timeout=0.018)
        raise AssertionError("The run ends before the response arrives.")

    run = retrylab.run(end_run_with_response_in_flight)
    (response,) = filter_events(run.trace, ReplyEvent)
    assert not response.heard
    assert get_annotation(response) == expected
