"""Tool declarations: a handler, its argument and result types, and its retry safety."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, get_type_hints

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
    model_validator,
)

if TYPE_CHECKING:
    from retrylab.core.processes.process import Process

Kind = Literal["stateless-read", "stateless-write", "stateful"]
Handler = Callable[..., Awaitable[Any]]


class Policy(StrEnum):
    """The recovery strategy after an attempt with an unknown outcome."""

    RETRY = "retry freely"
    KEY = "retry under one key"
    LOOK = "look before resubmitting"
    INSPECT = "inspect the state first"
    STOP = "stop and report unknown"


class ToolError(Exception):
    """Raised by a tool to reject a call. The tool must not have had any effect.

    `status` is the HTTP status code. A 429 marks the rejection as temporary and retryable.

    Models read the message, so recordings of their requests depend on its exact text.
    """

    def __init__(self, message: str, *, code: str = "refused", status: int = 400) -> None:
        if not 400 <= status < 499:
            raise ValueError(f"status must be from 400 to 498, got {status}.")
        super().__init__(message)
        self.code, self.status = code, status


@dataclass(frozen=True)
class Context:
    """The per-call context that a tool's handler receives as its first argument."""

    process: Process
    state: Any = None
    """In a session, the value that the session's opener returned."""
    key: str | None = None
    """In a keyed tool, the idempotency key for the downstream service that performs the effect."""
    shared: Any = None
    """The `shared` argument of `tool_app`, such as a database. All instances get the same value."""


class Tool(BaseModel):
    """A tool declaration. Create one with `@tool`, which documents the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    description: str = ""
    kind: Kind
    arguments: type[BaseModel]
    returns: Any
    handler: Handler
    keyed: bool = False
    lookup: Tool | None = None
    settles_within: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    opens_session: bool = False
    session: Tool | None = None

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if (self.keyed or self.lookup) and self.kind != "stateless-write":
            raise ValueError(f'keyed and lookup require kind="stateless-write", got {self.kind!r}')
        if self.settles_within is not None and not self.lookup:
            raise ValueError(
                f"settles_within={self.settles_within!r} requires a lookup tool, got lookup=None"
            )
        if self.lookup:
            lookup_fields = self.lookup.arguments.model_fields.keys()
            if self.lookup.kind != "stateless-read":
                raise ValueError(f"lookup must be a stateless-read tool, got {self.lookup.kind!r}")
            if not lookup_fields or not lookup_fields <= self.arguments.model_fields.keys():
                raise ValueError(
                    f"lookup must take a non-empty subset of the arguments of {self.name}, "
                    f"got {sorted(lookup_fields)}"
                )
        session_option_count = [self.opens_session, self.session is not None].count(True)
        if session_option_count != (1 if self.kind == "stateful" else 0):
            raise ValueError(
                "a stateful tool requires exactly one of opens_session=True or session=<opener>, "
                f"and other kinds accept neither, got {session_option_count} for kind={self.kind!r}"
            )
        if self.session and not self.session.opens_session:
            raise ValueError(
                f"session must be a tool with opens_session=True, got {self.session.name!r}"
            )
        return self

    @property
    def policy(self) -> Policy:
        """Return the most permissive retry policy that is safe for this tool."""
        if self.kind == "stateless-read":
            return Policy.RETRY
        if self.keyed or self.opens_session:
            return Policy.KEY
        if self.session:
            return Policy.INSPECT
        return Policy.LOOK if self.lookup else Policy.STOP

    def spec(self) -> dict[str, Any]:
        """Return the model-facing spec: name, description, kind and the arguments' JSON Schema."""
        return {
            "name": self.name,
            "description": self.description,
            "kind": self.kind,
            "parameters": self.arguments.model_json_schema(),
        }

    def parse(self, arguments: Any) -> BaseModel:
        """Return the validated `arguments`, or raise a `ToolError` that lists each invalid
        argument.
        """
        try:
            return self.arguments.model_validate(arguments)
        except ValidationError as error:
            problems = []
            for detail in error.errors():
                location = ".".join(map(str, detail["loc"])) or "arguments"
                problems.append(f"{location}: {detail['msg']}")
            message = f"Bad arguments for {self.name}. {'; '.join(problems)}."
            raise ToolError(message, code="bad-arguments") from None

    def dump(self, value: Any) -> Any:
        """Validate `value` against the handler's return annotation, and return it as JSON data."""
        return self._result_adapter.dump_python(
            self._result_adapter.validate_python(value), mode="json"
        )

    @cached_property
    def _result_adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.returns)

    def __repr__(self) -> str:
        return f"<{self.kind} tool {self.name}: {self.policy}>"

    __str__ = __repr__


def tool(
    *,
    kind: Kind,
    name: str | None = None,
    keyed: bool = False,
    lookup: Tool | None = None,
    settles_within: float | None = None,
    opens_session: bool = False,
    session: Tool | None = None,
) -> Callable[[Handler], Tool]:
    """Return a decorator that turns `async def handler(context, name: type, ...)` into a `Tool`.

    The handler's docstring becomes the description that is sent to the model.

    Args:
        kind: Whether the tool is a stateless read, a stateless write, or uses a session.
        name: The tool's name. The default is the handler's name.
        keyed: Whether the server deduplicates this stateless write by its `Idempotency-Key`.
        lookup: A read that takes some of this write's arguments and returns its result, or None.
        settles_within: The maximum time in seconds from sending a request to its effect.
        opens_session: Whether the handler returns a new session's state. The caller gets an id.
        session: The tool that opens this tool's session. The caller passes the id as `session`.
    """

    def create_tool(handler: Handler) -> Tool:
        parameters = list(inspect.signature(handler).parameters.values())
        if not inspect.iscoroutinefunction(handler) or not parameters:
            raise TypeError(
                f"handler must be declared as `async def {handler.__name__}(context, ...)`."
            )
        hints = get_type_hints(handler, include_extras=True)
        fields: dict[str, Any] = {}
        if session:
            fields["session"] = (str, Field(description=f"The id from {session.name}."))
        for parameter in parameters[1:]:
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not is_named or parameter.name in fields:
                raise TypeError(
                    f"Parameter `{parameter}` of {handler.__name__} must be passable by keyword, "
                    "and must not be named `session` if the tool uses a session."
                )
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[parameter.name] = (hints.get(parameter.name, Any), default)
        config = ConfigDict(extra="forbid", allow_inf_nan=False)
        return Tool(
            name=name or handler.__name__,
            description=inspect.getdoc(handler) or "",
            kind=kind,
            arguments=create_model(name or handler.__name__, __config__=config, **fields),
            returns=str if opens_session else hints.get("return", Any),
            handler=handler,
            keyed=keyed,
            lookup=lookup,
            settles_within=settles_within,
            opens_session=opens_session,
            session=session,
        )

    return create_tool


def index_tools_by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Return `tools` by name, including the lookups and session openers that they refer to."""
    tools_by_name: dict[str, Tool] = {}
    for declared_tool in tools:
        if not isinstance(declared_tool, Tool):
            raise TypeError(
                f"Each of tools must be declared with @tool(kind=...), got {declared_tool!r}."
            )
        for related_tool in filter(
            None, (declared_tool.session, declared_tool, declared_tool.lookup)
        ):
            if tools_by_name.setdefault(related_tool.name, related_tool) is not related_tool:
                raise ValueError(
                    f"Tool names must be unique, got two tools named {related_tool.name}."
                )
    return tools_by_name
