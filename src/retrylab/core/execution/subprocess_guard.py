"""Rejection of subprocesses.

A subprocess, such as `psql`, would bypass every guard and run once per schedule.
"""

from __future__ import annotations

import traceback
from typing import NoReturn

from retrylab.core.execution.frames import is_user_file
from retrylab.core.execution.termination import Termination

_WRAPPER_PACKAGES = ("retrylab", "subprocess", "os")


def reject_process_start(termination: Termination, /, *args: object, **kwargs: object) -> NoReturn:
    """Halt the run through `termination`, because the code is about to start a process."""
    termination.halt_run(
        "unsupported",
        "This code starts another process, which the simulator cannot observe. It was not "
        "started. Do the work in this process, or start it with world.spawn.",
    )


def reject_user_subprocess(termination: Termination, /, *args: object, **kwargs: object) -> None:
    """Halt the run through `termination` if user code is about to start a subprocess.

    Libraries are exempt, because they may start a subprocess to query the host.
    """
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _WRAPPER_PACKAGES:
            if is_user_file(frame.f_code.co_filename):
                reject_process_start(termination)
            return
