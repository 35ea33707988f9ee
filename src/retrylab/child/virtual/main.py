"""The entry point of a simulated process."""

from __future__ import annotations

import os
import threading  # noqa: F401  # Its fork hook is the one that a snapshot needs.


def main() -> None:
    # A snapshot forks at arbitrary points, where a hook such as that of `concurrent.futures` would
    # deadlock, and a library must not notice the fork. So no other module may register one.
    if hasattr(os, "register_at_fork"):
        vars(os)["register_at_fork"] = lambda **callbacks: None
    from retrylab.child.virtual.program import run_simulated_process

    run_simulated_process()
