"""The tools that `mixed_tool_policy` is tested against.

The tool names are deliberately misleading: only the declaration determines what is safe.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from retrylab.tools import Context, Tool, ToolError, tool

SETUP_TEXT = "set-up"
"""An argument that makes a tool a no-op, used to consume a session's sequence numbers."""


@dataclass
class Backend:
    """The state that all tools share."""

    results: dict[str, Any] = field(default_factory=dict)
    """Results by argument text, which override the default "did <text>"."""
    rejection_statuses: dict[str, int] = field(default_factory=dict)
    """The error status that each component ("tool" or "lookup") responds with."""
    written: list[str] = field(default_factory=list)

    def get_result(self, text: str) -> Any:
        return self.results.get(text, f"did {text}")

    def raise_configured_rejection(self, component: str) -> None:
        if component in self.rejection_statuses:
            raise ToolError(
                f"The call was rejected: {component!r} is configured to fail.",
                status=self.rejection_statuses[component],
            )


async def _read_text(context: Context, text: str) -> Any:
    context.shared.raise_configured_rejection("tool")
    return context.shared.get_result(text)


async def _write_text(context: Context, text: str) -> Any:
    if text == SETUP_TEXT:
        return None
    context.shared.raise_configured_rejection("tool")
    await context.process.effect("change", text=text)
    context.shared.written.append(text)
    return context.shared.get_result(text)


@tool(kind="stateless-read", name="booking_status")
async def _look_up_text(context: Context, text: str) -> Any:
    context.shared.raise_configured_rejection("lookup")
    return context.shared.get_result(text) if text in context.shared.written else None


@tool(kind="stateful", name="open_notebook", opens_session=True)
async def _open_session(context: Context, text: str) -> None:
    if text != SETUP_TEXT:
        context.shared.raise_configured_rejection("tool")
        await context.process.effect("session", text=text)


TOOLS = {
    "a read": tool(kind="stateless-read", name="post_count")(_read_text),
    "a keyed write": tool(kind="stateless-write", name="check_out", keyed=True)(_write_text),
    "a write with a lookup": tool(kind="stateless-write", name="book", lookup=_look_up_text)(
        _write_text
    ),
    "an unprotected write": tool(kind="stateless-write", name="get_quote")(_write_text),
    "opening a session": _open_session,
    "a call in a session": tool(kind="stateful", name="evaluate", session=_open_session)(
        _write_text
    ),
    "a keyed write that has a lookup too": tool(
        kind="stateless-write", name="list_rooms", keyed=True, lookup=_look_up_text
    )(_write_text),
}


def make_declaration(declared_tool: Tool) -> dict[str, Any]:
    """Return the answer's `tool` argument, its only information about `declared_tool`."""
    return {
        "name": declared_tool.name,
        "kind": declared_tool.kind,
        "keyed": declared_tool.keyed,
        "lookup": declared_tool.lookup and declared_tool.lookup.name,
        "opens_session": declared_tool.opens_session,
    }
