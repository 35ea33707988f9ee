"""OpenTelemetry spans for model calls, tool calls, HTTP attempts and ASGI handlers.

Spans are exported to other systems, so without `content=True` they contain no user data: no
arguments, results, paths, keys or error messages.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPMethod
from typing import TYPE_CHECKING, Any

import httpx
from opentelemetry import propagate
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, use_span
from pydantic_core import to_json

from retrylab.agents.loop import CallTool
from retrylab.agents.model import Message, Model, ToolCall
from retrylab.tools import Result

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send
    from starlette.types import Message as Event

__all__ = ["Recorder", "TracedTransport", "traced_app", "traced_model", "traced_tools"]


class Recorder:
    """A tracer that stores its spans in memory. It exports nothing and sets no global state."""

    def __init__(self, service: str = "agent") -> None:
        self._exporter = InMemorySpanExporter()
        # Resource.create would start threads, and add host details to every span.
        resource = Resource({"service.name": service})
        provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = provider.get_tracer("retrylab")

    @property
    def spans(self) -> list[ReadableSpan]:
        """Return the finished spans. A span that is open during a process crash is omitted."""
        return list(self._exporter.get_finished_spans())


def traced_model(model: Model, tracer: Tracer, *, content: bool = False) -> Model:
    """Wrap `model` to record a span per decision, with the names of the called tools.

    If `content` is true, spans include error messages.
    """

    async def call_model_with_span(messages: Sequence[Message]) -> Message:
        span = tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat"})
        with _activate_span(span, content):
            decision = await model(messages)
            tool_names = ", ".join(map(_sanitize_tool_name, decision.calls))
            span.set_attribute(
                "retrylab.decision", f"call {tool_names}" if tool_names else "answer"
            )
            return decision

    return call_model_with_span


def traced_tools(call_tool: CallTool, tracer: Tracer, *, content: bool = False) -> CallTool:
    """Wrap `call_tool` to record a span per call.

    If `content` is true, spans include arguments, results and error messages.
    """

    async def call_tool_with_span(call: ToolCall) -> Any:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": _sanitize_tool_name(call),
            "gen_ai.tool.call.id": call.id,
        }
        if content:
            attributes["gen_ai.tool.call.arguments"] = to_json(call.arguments).decode()
        span = tracer.start_span(f"execute_tool {_sanitize_tool_name(call)}", attributes=attributes)
        with _activate_span(span, content):
            result = await call_tool(call)
            # A Harness returns failures instead of raising them.
            if isinstance(result, Result) and result.status != "done":
                _mark_error(span, result.error or result.status, result.status)
            if content:
                text = to_json(result, serialize_unknown=True).decode()
                span.set_attribute("gen_ai.tool.call.result", text)
            return result

    return call_tool_with_span


class TracedTransport(httpx.AsyncBaseTransport):
    """A transport that records a span per attempt and propagates it in the `traceparent` header.

    A request can name its span with `extensions={"url.template": "/orders/{order}"}`. If `content`
    is true, spans include the URL without its query, the idempotency key and error messages.
    """

    def __init__(
        self, transport: httpx.AsyncBaseTransport, tracer: Tracer, *, content: bool = False
    ) -> None:
        self._transport, self._tracer, self._content = transport, tracer, content

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        name, attributes = _describe_method(request.method)
        attributes["server.address"] = url.host
        attributes["server.port"] = url.port or (443 if url.scheme == "https" else 80)
        if template := request.extensions.get("url.template"):
            name, attributes["url.template"] = f"{name} {template}", template
        if self._content:
            attributes["url.full"] = str(url.copy_with(userinfo=b"", query=None, fragment=None))
            if key := request.headers.get("Idempotency-Key"):
                attributes["http.request.header.idempotency-key"] = [key]
        span = self._tracer.start_span(name, kind=SpanKind.CLIENT, attributes=attributes)
        with _activate_span(span, self._content, end=False):
            propagate.inject(request.headers)
            response = await self._transport.handle_async_request(request)
        _record_status_code(span, response.status_code, min_error_status=400)
        if response.is_closed:
            span.end()
        else:
            response.stream = _TracedBody(response.stream, span, self._content)
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()


class _TracedBody(httpx.AsyncByteStream):
    """A response stream that keeps its span open until closed, so that read errors are recorded."""

    def __init__(self, stream: Any, span: Span, content: bool) -> None:
        self._stream, self._span, self._content = stream, span, content

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        while True:
            with _activate_span(self._span, self._content, end=False):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk

    async def aclose(self) -> None:
        if self._span.is_recording():
            self._span.end()
        await self._stream.aclose()


def traced_app(app: ASGIApp, tracer: Tracer, *, content: bool = False) -> ASGIApp:
    """Wrap `app` to record a span per request, as a child of the client's span.

    The span is named by `scope["route"]`, which FastAPI and recent Starlette versions set. If
    `content` is true, spans include the path and error messages.
    """

    async def call_app_with_span(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        name, attributes = _describe_method(scope["method"])
        attributes["url.scheme"] = scope.get("scheme", "http")
        if content:
            attributes["url.path"] = scope["path"]
        span = tracer.start_span(name, propagate.extract(headers), SpanKind.SERVER, attributes)

        async def send_and_record_status(event: Event) -> None:
            if event["type"] == "http.response.start":
                # A 4xx is a client error, so it does not mark the server's span.
                _record_status_code(span, event["status"], min_error_status=500)
            await send(event)

        with _activate_span(span, content):
            try:
                await app(scope, receive, send_and_record_status)
            finally:
                if route := getattr(scope.get("route"), "path", None):
                    span.update_name(f"{name} {route}")
                    span.set_attribute("http.route", route)

    return call_app_with_span


@contextmanager
def _activate_span(span: Span, content: bool, *, end: bool = True) -> Iterator[None]:
    """Set `span` as the current span for a block.

    `span` ends on an exception, and also on success if `end` is true.
    """
    # By default the SDK exports an exception's message and traceback. It also ignores cancellation,
    # which is how a deadline ends an attempt.
    with use_span(span, end, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            class_name = type(error).__name__
            qualified_name = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix(
                "builtins."
            )
            _mark_error(span, qualified_name, f"{class_name}: {error}" if content else class_name)
            if content:
                span.record_exception(error)
            if not end:
                span.end()
            raise


def _mark_error(span: Span, error_type: str, description: str | None = None) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, description)


def _record_status_code(span: Span, status: int, *, min_error_status: int) -> None:
    span.set_attribute("http.response.status_code", status)
    if status >= min_error_status:
        _mark_error(span, str(status))


def _describe_method(method: str) -> tuple[str, dict[str, Any]]:
    """Return the span name and attributes for the HTTP `method`, masking a nonstandard method."""
    if method in HTTPMethod.__members__ or method == "QUERY":
        return method, {"http.request.method": method}
    return "HTTP", {"http.request.method": "_OTHER"}


def _sanitize_tool_name(call: ToolCall) -> str:
    """Return `call.name`, or "_OTHER" if the model generated arbitrary text as the name."""
    return call.name if re.fullmatch(r"[\w./-]{1,128}", call.name) else "_OTHER"
