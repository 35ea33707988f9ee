"""An ASGI app that serves tools over HTTP."""

from __future__ import annotations

import hashlib
import json
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from retrylab.idempotency import IdempotencyMiddleware, KeyStore, hash_credentials
from retrylab.tools.declaration import Context, Tool, ToolError, index_tools_by_name
from retrylab.tools.sessions import Caller, SessionManager, ToolResponse, get_path_template

if TYPE_CHECKING:
    from retrylab.core.processes.process import Process

_logger = logging.getLogger(__name__)
_SECONDS_PER_DAY = 24 * 3600


def tool_app(
    tools: Iterable[Tool],
    *,
    idle: float = 300,
    max_sessions: int = 1000,
    lease: float = _SECONDS_PER_DAY,
    tenant: Callable[[Scope], str] = lambda scope: "",
    shared: Any = None,
) -> Callable[[Process], ASGIApp]:
    """Return an app factory for `world.serve` that serves each of `tools` at `POST /<name>`.

    A session expires after `idle` seconds without a call. Keys are stored for a day, per `tenant`.
    A session belongs to the tenant that opened it. With the default empty tenant, each key and
    session is bound to the credentials of its first request.

    A keyed call that crashed or was cancelled is not run again for `lease` seconds. Shorten `lease`
    only if every keyed tool passes `context.key` to the service that performs its effect.
    """
    tools_by_name = index_tools_by_name(tools)
    routes = {f"/{name}" for name in (*tools_by_name, "tools", "sessions", "sessions/{session}")}

    def make_app(process: Process) -> ASGIApp:
        sessions = SessionManager(process.name, idle, max_sessions)
        server = _Server(tools_by_name, Context(process, shared=shared), sessions, tenant)
        keyed_paths = {f"/{name}" for name, tool in tools_by_name.items() if tool.keyed}
        idempotent_app: ASGIApp = server
        if keyed_paths:
            store = KeyStore(process.redis, lease=lease, ttl=_SECONDS_PER_DAY)
            idempotent_app = IdempotencyMiddleware(
                server, store, tenant=tenant, release_on=(429,), required=False
            )

        async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
            path = scope.get("path", "")
            route = get_path_template(path)
            if route in routes:
                scope["route"] = SimpleNamespace(path=route)  # `traced_app` reads this.
            selected_app = idempotent_app if path in keyed_paths else server
            await selected_app(scope, receive, send)

        return dispatch_request

    return make_app


class _Server:
    """The ASGI app of one instance, without the idempotency middleware."""

    def __init__(
        self,
        tools: dict[str, Tool],
        context: Context,
        sessions: SessionManager,
        tenant: Callable[[Scope], str],
    ) -> None:
        self.tools, self.context, self.sessions, self.tenant = tools, context, sessions, tenant

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            self.sessions.close_all_sessions()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "http":
            status, body = await _convert_errors(
                partial(self.route_request, Request(scope, receive))
            )
            await JSONResponse(body, status)(scope, receive, send)

    async def route_request(self, request: Request) -> ToolResponse:
        match request.method, request.scope["path"].split("/")[1:]:
            case "POST", [name] if name in self.tools:
                return await self.call_tool(self.tools[name], request)
            case "GET", ["tools"]:
                return 200, [tool.spec() for tool in self.tools.values()]
            case "GET", ["sessions"]:
                return 200, {"open": len(self.sessions)}
            case "GET", ["sessions", session]:
                open_session = self.sessions.get_session(session, self.identify_caller(request))
                return 200, open_session.get_status(request.query_params.get("key"))
            case "DELETE", ["sessions", session]:
                await self.sessions.close_session(session, self.identify_caller(request))
                return 200, {"closed": True}
        message = f"There is no such tool. POST to one of: {', '.join(self.tools)}."
        raise ToolError(message, code="no-such-tool", status=404)

    def identify_caller(self, request: Request) -> Caller:
        tenant = self.tenant(request.scope)
        if tenant:
            return Caller(tenant, credentials="")
        query_fields = [
            (name.encode(), value.encode())
            for name, value in request.query_params.multi_items()
            if name != "key"  # The key of a command, in GET /sessions/<id>.
        ]
        return Caller(tenant, hash_credentials([*request.headers.raw, *query_fields]))

    async def call_tool(self, tool: Tool, request: Request) -> ToolResponse:
        try:
            arguments = tool.parse(json.loads(await request.body() or b"{}"))
        except (ValueError, RecursionError):
            raise ToolError("The body is not JSON.", code="bad-arguments") from None
        key = request.headers.get("Idempotency-Key")
        if tool.opens_session:
            create_state = partial(tool.handler, self.context, **dict(arguments))
            session = await self.sessions.create_session(
                tool.name,
                self.identify_caller(request),
                key or uuid.uuid4().hex,
                _hash_call(tool, arguments),
                create_state,
            )
            return 200, {"result": session}
        if tool.session:
            return await self.call_in_session(tool, arguments, key, request)
        claim = request.scope.get("state", {}).get("idempotency")
        context = replace(self.context, key=claim.downstream_key if claim else None)
        return await _run_tool(tool, context, dict(arguments))

    async def call_in_session(
        self, tool: Tool, arguments: BaseModel, key: str | None, request: Request
    ) -> ToolResponse:
        seq = request.query_params.get("seq")
        if seq is not None and not (seq.isdecimal() and len(seq) < 19 and int(seq)):
            raise ToolError(
                f"seq must be a positive integer, got {seq!r:.40}.", code="bad-arguments"
            )
        values = dict(arguments)
        session = self.sessions.get_session(values.pop("session"), self.identify_caller(request))
        if tool.session and session.opener != tool.session.name:
            message = f"{tool.name} needs a session from {tool.session.name}, not {session.opener}."
            raise ToolError(message, code="bad-arguments")
        context = replace(self.context, state=session.state)
        run_handler = partial(_convert_errors, partial(_run_tool, tool, context, values))
        number = None if seq is None else int(seq)
        return await self.sessions.run_command(
            session, number, _hash_call(tool, arguments), key, run_handler
        )


async def _run_tool(tool: Tool, context: Context, values: dict[str, Any]) -> ToolResponse:
    return 200, {"result": tool.dump(await tool.handler(context, **values))}


async def _convert_errors(run_handler: Callable[[], Awaitable[ToolResponse]]) -> ToolResponse:
    """Return the response of `run_handler`, or an error response if it raises."""
    try:
        return await run_handler()
    except ToolError as tool_error:
        return tool_error.status, {"error": tool_error.code, "message": str(tool_error)}
    except Exception as error:
        _logger.exception("Unhandled exception in a tool handler")
        # The exception's message is only logged: it can contain secrets, and a model reads the
        # response.
        message = f"The tool raised {type(error).__name__}, and may have done part of its work."
        return 500, {"error": "tool-raised", "message": message}


def _hash_call(tool: Tool, arguments: BaseModel) -> str:
    call = json.dumps([tool.name, arguments.model_dump(mode="json")], sort_keys=True)
    return hashlib.sha256(call.encode()).hexdigest()
