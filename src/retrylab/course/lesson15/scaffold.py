"""Provides the fake payment provider and scripted model that lesson 15's frameworks call."""

from __future__ import annotations

import json
import re
import uuid
from dataclasses import replace
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.processes.process import Process
from retrylab.core.results import Run
from retrylab.core.world import World
from retrylab.course.kit.providers import (
    ProviderKeyStore,
    ProviderRequest,
    StatusAndBody,
    make_idempotent_route,
    make_key_header,
)

__all__ = ["brief", "open_model", "open_provider", "send_refund"]

_MAX_FAILURES = 3


def open_provider(world: World) -> None:
    """Serve `POST /refunds` and `POST /charges`, once per key, with network faults only."""

    async def perform_effect(request: ProviderRequest) -> StatusAndBody:
        effect_name = request.path.strip("/").removesuffix("s")
        effect_number = await request.process.effect(effect_name, **request.body)
        return 200, {"receipt": f"{effect_name[:2]}_{effect_number}"}

    def make_app(process: Process) -> Starlette:
        return Starlette(
            routes=[
                make_idempotent_route(process, path, key_stores[path], perform_effect)
                for path in key_stores
            ]
        )

    key_stores = {
        path: ProviderKeyStore[StatusAndBody](wait_for_in_flight=True, compare_requests=False)
        for path in ("/refunds", "/charges")
    }
    world.serve("provider", make_app, faults=NETWORK_FAULTS)


async def send_refund(process: Process, order: str, key: str | None = None) -> str:
    """Send one refund request for `order` with `key`.

    Return the receipt, or raise an httpx error.
    """
    client = process.client("provider")
    response = await client.post("/refunds", json={"order": order}, headers=make_key_header(key))
    return str(response.raise_for_status().json()["receipt"])


def open_model(world: World) -> None:
    """Serve a scripted model through OpenAI's chat API, with the same script as model.mjs."""

    async def complete_chat(request: Request) -> JSONResponse:
        message = {"role": "assistant", **_choose_next_message((await request.json())["messages"])}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        return JSONResponse({"choices": [{"message": message, "finish_reason": reason}]})

    routes = [Route("/chat/completions", complete_chat, methods=["POST"])]
    world.serve("model", lambda process: Starlette(routes=routes), faults=NETWORK_FAULTS)


def _choose_next_message(messages: list[dict[str, Any]]) -> dict[str, Any]:
    results = [message["content"] for message in messages if message["role"] == "tool"]
    user_texts = [message["content"] for message in messages if message["role"] == "user"]
    receipts = [result for result in results if re.fullmatch(r"re_\d+", result)]
    if receipts:
        return {"content": f"Refunded, with receipt {receipts[0]}."}
    match = re.match(r"Refund order (\w+)", user_texts[-1])
    if not match:
        return {"content": "I know of no refund."}
    if len(results) >= _MAX_FAILURES:
        return {"content": "Sorry, that failed."}
    function = {"name": "refund", "arguments": json.dumps({"order": match[1]})}
    return {"tool_calls": [{"id": uuid.uuid4().hex, "type": "function", "function": function}]}


def brief(run: Run) -> Run:
    """Return `run` without its steps and fault-free 200 responses, with prompts shown as roles."""
    trace = []
    for event in run.trace:
        is_plain_success = event.kind == "reply" and event["status"] == 200 and not event.fault
        if (is_plain_success or event.kind == "step") and not event.broke:
            continue
        if event.kind == "request" and event.to == "model":
            roles = ", ".join(re.findall(r'"role": ?"(\w+)"', event["body"]))
            event = replace(event, data=event.data | {"body": f"prompt: {roles}"})
        trace.append(event)
    return replace(run, trace=trace)
