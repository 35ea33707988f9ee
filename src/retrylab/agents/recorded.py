"""A fake model endpoint that records each real response once and then replays it."""

import asyncio
import json
import os
import re
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from retrylab.agents.recording import RecordedCall, Recording, ResponseUnavailable
from retrylab.core.processes.process import Process

__all__ = ["RecordedEndpoint"]

# Operations that modify the user's account, such as an upload or a deletion, are not forwarded.
_OPERATION_PATTERN = re.compile(
    r"POST .*?/(chat/completions|completions|responses|embeddings|moderations)|GET .*/(models)"
)
_CALL_ID_SUFFIX_PATTERN = re.compile(r"_rl[0-9a-f]{8}")


class RecordedEndpoint:
    """An app factory for `world.serve` that replays model responses from the file at `path`.

    Example: `world.serve("api.openai.com", RecordedEndpoint("model.jsonl", upstream=...))`.

    An unrecorded request is forwarded to the base URL `upstream` with `api_key`. Without
    `upstream`, nothing is sent. `max_calls` limits the real calls for the file, across all
    searches. Each response takes `seconds` of virtual time, and a real call times out after
    `timeout` real seconds.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        upstream: str | None = None,
        api_key: str | None = None,
        max_calls: int = 50,
        seconds: float = 0.0,
        timeout: float = 120.0,
    ) -> None:
        if not (max_calls >= 0 and seconds >= 0 and timeout > 0):
            raise ValueError(
                "max_calls and seconds must be >= 0 and timeout must be > 0, "
                f"got {max_calls=}, {seconds=} and {timeout=}."
            )
        api_key = (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", api_key):
            raise ValueError(
                "api_key must contain only printable ASCII characters, with no spaces."
            )
        upstream = _parse_base_url(upstream) if upstream else None
        self._recording = Recording(Path(path).resolve(), upstream, api_key, max_calls, timeout)
        self._seconds = seconds

    @property
    def calls(self) -> int:
        """Return the number of upstream calls that the recording file contains."""
        return len(self._recording.read_calls())

    def __call__(self, process: Process) -> ASGIApp:
        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return
            request = Request(scope, receive)
            # Restore the recorded call ids, so that a new suffix does not change the request's
            # digest.
            body = _CALL_ID_SUFFIX_PATTERN.sub("", (await request.body()).decode(errors="replace"))
            try:
                recorded_call = self._get_recorded_call(request, body)
            except ResponseUnavailable as error:
                request_summary = (
                    f"{request.method} {request.url.path}{_describe_last_message(body)}"
                )
                process._backend.halt_run(
                    "unsupported", f"{error} The request was {request_summary}."
                )
            await asyncio.sleep(self._seconds)
            await _build_response(recorded_call, f"_rl{uuid.uuid4().hex[:8]}")(scope, receive, send)

        return handle_request

    def _get_recorded_call(self, request: Request, body: str) -> RecordedCall:
        match = _OPERATION_PATTERN.fullmatch(f"{request.method} {request.url.path}")
        if not match:
            raise ResponseUnavailable(
                "RecordedEndpoint forwards only requests for model output, and "
                f"{request.method} {request.url.path:.100} is not a supported operation."
            )
        operation = match[1] or match[2]
        header_names = "authorization", "api-key", "x-api-key"
        secrets = [request.headers.get(name, "").rpartition(" ")[2] for name in header_names]
        try:
            return self._recording.get_or_record_call(request.method, operation, body, secrets)
        except json.JSONDecodeError as error:
            raise ResponseUnavailable(
                f"RecordedEndpoint forwards only JSON bodies, got invalid JSON: {error}."
            ) from None


def _parse_base_url(upstream: str) -> str:
    url = httpx.URL(upstream)
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise ValueError(
            "upstream must be a base URL such as http://127.0.0.1:8080/v1, with no credentials or "
            "query. Pass a key as api_key."
        )
    return str(url).rstrip("/")


def _describe_last_message(body: str) -> str:
    try:
        last_message = json.loads(body)["messages"][-1]
        return f", ending with the {last_message['role']}'s {str(last_message['content'])[:80]!r}"
    except (ValueError, LookupError, TypeError):
        return ""


def _build_response(recorded_call: RecordedCall, suffix: str) -> Response:
    async def iter_events() -> AsyncIterator[str]:
        for name, data in recorded_call.events or ():
            text = data if isinstance(data, str) else json.dumps(_add_call_id_suffix(data, suffix))
            event_field = f"event: {name}\n" if name else ""
            yield f"{event_field}data: {text}\n\n"

    if recorded_call.events:
        return StreamingResponse(iter_events(), media_type="text/event-stream")
    return JSONResponse(_add_call_id_suffix(recorded_call.reply, suffix))


def _add_call_id_suffix(value: Any, suffix: str, parent_key: str = "") -> Any:
    """Return a copy of the JSON `value` with `suffix` appended to each tool call id.

    A real model generates new call ids for a repeated request. If replays kept the recorded ids,
    an agent that wrongly uses a call id as its idempotency key would pass.
    """
    if isinstance(value, list):
        return [_add_call_id_suffix(item, suffix, parent_key) for item in value]
    if not isinstance(value, dict):
        return value
    id_field = "id" if parent_key == "tool_calls" else "call_id"
    result = {}
    for key, item in value.items():
        if key == id_field and item and not isinstance(item, dict | list):
            result[key] = f"{item}{suffix}"
        else:
            result[key] = _add_call_id_suffix(item, suffix, key)
    return result
