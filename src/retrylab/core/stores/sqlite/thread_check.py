"""The thread identity for `check_same_thread`, where code runs on a substitute thread."""

from __future__ import annotations

import threading
from contextvars import ContextVar

_ALIAS: ContextVar[tuple[int, int] | None] = ContextVar("thread_alias", default=None)
"""The identifier of a real thread, and the identifier that it reports in this context."""


def set_thread_alias(real_thread_id: int, reported_thread_id: int) -> None:
    """Make the thread `real_thread_id` report `reported_thread_id` in the current context."""
    _ALIAS.set((real_thread_id, reported_thread_id))


def get_thread_id() -> int:
    """Return the identifier of the thread that would run the calling code in production."""
    thread_id, alias = threading.get_ident(), _ALIAS.get()
    return alias[1] if alias and alias[0] == thread_id else thread_id
