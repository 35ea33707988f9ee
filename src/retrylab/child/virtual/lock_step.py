"""The link to the parent of a simulated process, which communicates only while it is idle."""

from __future__ import annotations

import io
import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from retrylab.child.link import Action, Link, RemoteTermination
from retrylab.child.virtual.scheduler import scheduler
from retrylab.child.virtual.snapshots import exit_process, get_real_process_id, inputs
from retrylab.core.execution.termination import Cause
from retrylab.core.processes.messages import ChildRequest, IdleMessage, ResumeMessage

_MAX_OUTPUT_BYTES = 2**17
"""Bounds the output buffer of a busy loop that prints. A run's own output limit is lower."""


class LockStepLink(Link):
    """A `Link` that queues requests, and sends them when every thread is waiting."""

    def __init__(self) -> None:
        super().__init__()
        self.output = bytearray()
        self.before_idle: Callable[[], None] | None = None
        self.is_idle = False
        self.resume_count = 0
        self._requests: list[ChildRequest] = []

    def send_request(self, request: ChildRequest) -> None:
        if request.request_id is not None:
            scheduler.run_deferred_call()
        self._requests.append(request)

    def create_action_queue(self) -> tuple[Callable[[Action], object], Callable[[], Action]]:
        actions: deque[Action] = deque()

        def take_action() -> Action:
            scheduler.wait_until(actions.__len__)
            return actions.popleft()

        return actions.append, take_action

    def abort_process(self, cause: Cause, message: str) -> NoReturn:
        """Halt the run with `cause` and `message`, and exit. Any thread may call this method."""
        request = ChildRequest(None, "halt_run", (cause, message), ())
        with suppress(OSError):
            inputs.channel.send_message(IdleMessage([request], math.inf, bytes(self.output)))
        exit_process(1)

    def wait_for_parent(self, deadline: float) -> None:
        """Report that the process is idle until `deadline`, and handle the events that resume it.

        Exit immediately, running no cleanup code, if the parent has closed the channel.
        """
        inputs.take_last_snapshot()
        if self.before_idle:
            self.before_idle()
        message = IdleMessage(
            self._requests,
            deadline,
            bytes(self.output),
            frozenset(scheduler.timeouts),
            scheduler.yield_count,
            threading.active_count() + 1,  # The monitor is not a `Thread`.
            get_real_process_id(),
        )
        self._requests = []
        self.output.clear()
        scheduler.timeouts.clear()
        scheduler.yield_count = 0
        self.is_idle = True
        try:
            inputs.channel.send_message(message)
            response: ResumeMessage = inputs.channel.receive_message()
        except (EOFError, OSError):
            exit_process(0)
        self.is_idle = False
        self.resume_count += 1
        scheduler.now = response.monotonic_seconds
        for name, args in response.events:
            self.event_handlers[name](*args)


class _OutputStream(io.RawIOBase):
    """The raw stream of stdout or stderr, whose data is sent to the parent."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if len(link.output) < _MAX_OUTPUT_BYTES:
            link.output += data
        return len(data)


def _open_output_stream(descriptor: int) -> Any:
    raw_stream: Any = _OutputStream(descriptor)
    return io.TextIOWrapper(raw_stream, "utf-8", "backslashreplace", "\n", write_through=True)


def install_link() -> None:
    scheduler.wait_for_parent = link.wait_for_parent
    vars(sys)["__stdout__"] = sys.stdout = _open_output_stream(1)
    vars(sys)["__stderr__"] = sys.stderr = _open_output_stream(2)


link = LockStepLink()
termination = RemoteTermination(link)
