"""Read a submission in a child process, so that no file can crash or block the supervisor.

Parsing JSON or Python takes up to hundreds of times the input's size in memory. Parsing in the
supervisor would also suspend limit enforcement for the running workers.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from retrylab.grading.execution.processes import Limits, Ready, SupervisedProcess, initialize_child

__all__ = ["ReadFailure", "ReaderProcess"]

_MIN_TIMEOUT_SECONDS = 10
"""A `--timeout` that suits one small exercise can be too short to read a whole submission."""
_MAX_RESULT_MB = 10


@dataclass(frozen=True)
class ReadFailure:
    cause: str

    @property
    def message(self) -> str:
        return (
            f"The submission could not be read: {self.cause}. Clear the notebook's outputs, "
            "remove very large or deeply nested code, and submit it again."
        )


class ReaderProcess(SupervisedProcess):
    """A child process that calls `read`, which must be picklable.

    The result is the return value of `read`, or a `ReadFailure`.
    """

    def __init__(self, read: Callable[[], object], limits: Limits) -> None:
        super().__init__(replace(limits, seconds=max(limits.seconds, _MIN_TIMEOUT_SECONDS)))
        self._start_process(_run_reader, read)

    def poll_result(self) -> Any:
        self._measure_usage()
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if not isinstance(message, Ready):
                    return message
                self._record_ready(message)
        except (EOFError, OSError):
            self._process.join(1)
            return ReadFailure(f"the parser crashed (exit code {self._process.exitcode})")
        if self._exceeds_memory_limit():
            return ReadFailure(f"parsing used over {self._limits.megabytes} MB of memory")
        if overrun := self._find_overrun():
            return ReadFailure(f"parsing took over {overrun}")
        return None


def _run_reader(read: Callable[[], object], pipe: Connection, temporary_directory: str) -> NoReturn:
    initialize_child()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe.send(Ready.measure_memory())
    try:
        payload = pickle.dumps(read())
    except Exception as error:
        payload = pickle.dumps(ReadFailure(f"parsing raised {error!r:.200}"))
    if len(payload) > _MAX_RESULT_MB * 10**6:
        payload = pickle.dumps(ReadFailure(f"its code cells total over {_MAX_RESULT_MB} MB"))
    pipe.send_bytes(payload)
    _exit_with_parent()


def _exit_with_parent() -> NoReturn:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
