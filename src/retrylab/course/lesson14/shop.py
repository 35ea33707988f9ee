"""Provides the MCP server that `mcp_charge_once` calls. Requires the frameworks extra."""

import asyncio
from functools import partial
from typing import Any

import httpx2
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from retrylab.core.patching.iri_parser import import_jsonschema
from retrylab.core.processes.process import Process
from retrylab.core.world import World
from retrylab.course.kit.providers import InFlight, ProviderKeyStore

__all__ = ["Shop"]

import_jsonschema()  # The MCP client imports it to validate its first tool result.


class Shop:
    """An MCP server with one instance if `sessions` is true, else two.

    Its idempotency keys persist across crashes. `outage` is "" (none), "refusals", "503s" or
    "timeouts". Timeouts affect only the tool call.
    """

    KEY = "com.example/idempotency-key"

    def __init__(self, world: World, *, sessions: bool, declines: bool, outage: str) -> None:
        self._world, self._sessions, self._declines = world, sessions, declines
        self.outage = outage
        self._key_store: ProviderKeyStore[int] = ProviderKeyStore(compare_requests=False)
        self.keys: list[str | None] = []
        """The key of each call that reached the tool."""
        self.last_response: str | None = None
        self.service = world.serve("shop", self._make_app, instances=1 if sessions else 2)
        if outage == "refusals":
            for instance in self.service.instances:
                self.service.kill(instance, restart=False)

    def create_client(self) -> Client:
        http = httpx2.AsyncClient(transport=self._world.transport("shop"), timeout=2)
        transport = streamable_http_client(
            "http://shop/mcp", http_client=http, keep_open_on_network_error=True
        )
        mode = "legacy" if self._sessions else "2026-07-28"
        # read_timeout_seconds is not set: a response that arrives exactly at that timeout breaks
        # the client.
        return Client(transport, mode=mode, validate_tool_results=False)

    @staticmethod
    def is_mcp_error(error: BaseException) -> bool:
        return isinstance(error, MCPError)

    def _make_app(self, process: Process) -> ASGIApp:
        server: MCPServer[Any] = MCPServer("shop", log_level=None)

        @server.tool()
        async def charge(customer: str, cents: int, ctx: Context[Any, Any]) -> str:
            key = (ctx.request_context.meta or {}).get(self.KEY)
            key = str(key) if key else None
            self.keys.append(key)
            response = await self._charge_once(process, key, customer, cents)
            self.last_response = response
            if not response.startswith("ch_"):
                raise ToolError(response)
            return response

        security = TransportSecuritySettings(allowed_hosts=["shop"])
        app = server.streamable_http_app(json_response=True, transport_security=security)

        async def handle_gateway_request(scope: Scope, receive: Receive, send: Send) -> None:
            is_down = self.outage == "503s" and scope["type"] == "http"
            handler = Response(status_code=503) if is_down else app
            await handler(scope, receive, send)

        return handle_gateway_request

    async def _charge_once(
        self, process: Process, key: str | None, customer: str, cents: int
    ) -> str:
        if self._declines:
            return "card declined"
        if self.outage == "timeouts":
            await asyncio.Future()
        charge = partial(process.effect, "charge", customer=customer, cents=cents)
        try:
            return f"ch_{await self._key_store.run_once(process, key, None, charge)}"
        except InFlight:
            return "in progress"
