"""Message types, and `Model`: an async function from a conversation to its next message."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

__all__ = ["Message", "Model", "ToolCall"]


class _ProviderRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    provider_fields: dict[str, Any] = Field(default={}, repr=False)
    """Opaque fields that the provider expects in later requests, such as a thought signature."""

    # No return annotation: pydantic would use it as the model's serialization schema.
    @model_serializer(mode="wrap")
    def _omit_empty_provider_fields(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        fields = serialize(self)
        if not self.provider_fields:
            fields.pop("provider_fields", None)
        return fields


class ToolCall(_ProviderRecord):
    id: str
    """Identifies this request, not the intent: a model generates a new id each time it is called.
    """
    name: str
    arguments: dict[str, Any] = {}

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.name}({arguments})"


class Message(_ProviderRecord):
    """One message of a conversation. An assistant message with no `calls` is a final answer."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    """The text. In a tool message, the result as JSON or the error message."""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    """In a tool message, the id of the call that produced the result."""
    error: bool = False

    def __str__(self) -> str:
        label = f"{self.role} (error):" if self.error else f"{self.role}:"
        parts = [label, self.content, *map(str, self.calls)]
        return " ".join(part for part in parts if part)


Model = Callable[[Sequence[Message]], Awaitable[Message]]
