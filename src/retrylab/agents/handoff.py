"""Handoff notes for a partly completed task, and their verification by the receiving agent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, JsonValue, model_validator

__all__ = ["Action", "Decision", "Handoff", "Review", "review"]

ActionState = Literal["done", "absent", "undone"]


class _StoredModel(BaseModel):
    # Forbid extra fields, so that a misspelled "remaining" is not parsed as an empty list.
    model_config = ConfigDict(extra="forbid", frozen=True)


class Action(_StoredModel):
    """An intended operation. Every attempt, by any agent, uses `key` as its idempotency key."""

    key: str = Field(min_length=1)
    arguments: dict[str, JsonValue] = {}


class Decision(_StoredModel):
    """A decision, described by `text`. `assumes` has the values of its facts at decision time."""

    text: str
    assumes: dict[str, JsonValue] = {}


class Handoff(_StoredModel):
    format: Literal[1] = 1
    task: str
    written_at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    decided: list[Decision] = []
    done: list[Action] = []
    unsure: list[Action] = []
    remaining: list[Action] = []

    @property
    def actions(self) -> list[Action]:
        return [*self.done, *self.unsure, *self.remaining]

    @model_validator(mode="after")
    def _check_unique_keys(self) -> Self:
        for key, count in Counter(action.key for action in self.actions).items():
            if count > 1:
                raise ValueError(f"actions must have unique keys, got key {key!r} {count} times")
        return self


@dataclass
class Review:
    """The verified state of a handoff. `conflicts` require human approval before `to_do` runs."""

    done: list[Action] = field(default_factory=list)
    to_do: list[Action] = field(default_factory=list)
    """Actions that were not found. Use each one's key, because a delayed request may still arrive.
    """
    conflicts: list[str] = field(default_factory=list)


async def review(
    note: Handoff,
    *,
    look: Callable[[Action], Awaitable[ActionState]],
    read: Callable[[str], Awaitable[JsonValue]],
    max_age: timedelta = timedelta(days=7),
) -> Review:
    """Verify the assumptions and actions in `note` against the current state.

    This function has no side effects. `look(action)` returns "done", "absent", or "undone" if the
    action was reversed. `read(name)` returns a fact's current value. Exceptions from `look` and
    `read` propagate, because a failed lookup does not show that an action is absent. A note older
    than `max_age` is a conflict.
    """
    result = Review()
    if datetime.now(UTC) - note.written_at > max_age:
        result.conflicts.append(f"The note dates from {note.written_at:%Y-%m-%d} and is too old.")
    for decision in note.decided:
        for name, assumed_value in decision.assumes.items():
            current_value = await read(name)
            if current_value != assumed_value:
                result.conflicts.append(
                    f"{decision.text!r} assumed that {name} is {assumed_value!r}. "
                    f"It is now {current_value!r}."
                )
    for action in note.actions:
        match await look(action):
            case "done":
                result.done.append(action)
            case "absent":
                result.to_do.append(action)
            case "undone":
                result.conflicts.append(f"{action.key} was done, and somebody has undone it.")
            case invalid_state:
                raise ValueError(
                    f'look must return "done", "absent" or "undone", got {invalid_state!r}.'
                )
    return result
