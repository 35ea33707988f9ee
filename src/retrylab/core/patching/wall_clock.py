"""Replacement of the wall clock, through time-machine."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack

from retrylab.core.patching.attributes import Patch

# time-machine imports pytest, if it is installed, to define a fixture. That import would take a
# quarter of the startup time of `retrylab grade`.
if "pytest" in sys.modules:
    import time_machine
else:
    sys.modules["pytest"] = None  # type: ignore[assignment]
    try:
        import time_machine
    finally:
        del sys.modules["pytest"]

EPOCH = 1_767_258_000
"""The Unix time at the start of every run: 2026-01-01 09:00:00 UTC."""

INITIAL_CLOCK_SECONDS = 10_000.0
"""The monotonic time at the start of every run.

It is well above 0, as on a real machine. Code that initializes a timestamp with `last = 0` depends
on that.
"""


def convert_to_wall_time_ns(monotonic_seconds: float) -> int:
    """Return the Unix time in nanoseconds at the virtual time `monotonic_seconds`."""
    return EPOCH * 10**9 + round((monotonic_seconds - INITIAL_CLOCK_SECONDS) * 1e6) * 1000


def get_real_time_ns() -> int:
    """Return the real Unix time in nanoseconds, while the wall clock is replaced."""
    return time_machine.escape_hatch.time.time_ns()


def replace_wall_clock(get_time_ns: Callable[[], int]) -> Patch:
    """Return a patch that makes wall-clock functions call `get_time_ns`.

    These functions include `time.time` and `datetime.now`.
    """

    def apply_patch(undo: ExitStack) -> None:
        traveller = undo.enter_context(time_machine.travel(EPOCH, tick=False))
        traveller.time_ns = get_time_ns  # type: ignore[method-assign]

    return apply_patch


def reset_uuid_timestamps() -> None:
    """Clear the last timestamps that `uuid1` and `uuid7` cached in the previous run."""
    time_machine._reset_uuid_timestamps()
