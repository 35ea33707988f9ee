"""The interface between the SQLite driver and the run."""

from __future__ import annotations

from typing import Any, Literal, Protocol

FileKind = Literal["world", "scratch", "real"]
"""A database of the world, another file that a run may change, or a file that it must not."""


class Link(Protocol):
    """Invokes the run's methods by name. All arguments and results are picklable."""

    def call_method(self, method: str, /, *args: Any) -> Any:
        """Block in virtual time until `method(*args)` returns, and return its result."""

    def notify_method(self, method: str, /, *args: Any) -> None:
        """Invoke `method(*args)` without waiting for it. This is safe in a finalizer."""
