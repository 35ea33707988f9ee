"""A flag for the tracking of files and module-level variables, which grading disables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

IS_STATE_TRACKED: ContextVar[bool] = ContextVar("is_state_tracked", default=True)


@contextmanager
def disable_state_tracking() -> Iterator[None]:
    """Make the searches that start in the block ignore files and module-level variables."""
    token = IS_STATE_TRACKED.set(False)
    try:
        yield
    finally:
        IS_STATE_TRACKED.reset(token)
