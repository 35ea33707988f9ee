"""Reject the subprocesses of a simulated process."""

from __future__ import annotations

import os
import subprocess

from retrylab.core.execution.subprocess_guard import reject_user_subprocess
from retrylab.sim.loop import VirtualLoop, get_current_owner
from retrylab.sim.patches.primitives import add_guard


def _reject_subprocess(loop: VirtualLoop, /, *args: object, **kwargs: object) -> None:
    if get_current_owner():  # The scenario may run a setup program, such as a migration.
        reject_user_subprocess(loop.termination)


PATCHES = [
    add_guard(subprocess.Popen, "__init__", _reject_subprocess),
    *(
        add_guard(os, name, _reject_subprocess)
        for name in ("system", "posix_spawn", "posix_spawnp")
        if hasattr(os, name)
    ),
]
