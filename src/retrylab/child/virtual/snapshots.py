"""Snapshots of a starting process, from which the parent forks later starts.

A start is deterministic, so its state depends only on the inputs that it has read. Before it reads
another input, and before its first external side effect, the process becomes a snapshot and a fork
of it continues. A later start is forked from the deepest snapshot whose inputs it shares.
"""

from __future__ import annotations

import _socket
import gc
import os
import select
import signal
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from retrylab.child.virtual.asyncio_state import preserve_asyncio_state
from retrylab.core.patching.attributes import get_original
from retrylab.core.processes.messages import MessageChannel, SnapshotMessage, StartMessage

exit_process: Callable[[int], NoReturn] = get_original(os._exit)
get_real_process_id: Callable[[], int] = get_original(os.getpid)
_fork_process = get_original(os.fork) if hasattr(os, "fork") else None
_create_real_poller = getattr(select, "poll", None)


class StartInputs:
    """The inputs of this process's start, and the record of which ones it has read."""

    channel: MessageChannel

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.read_names: set[str] = set()
        self.file_signatures: dict[tuple[str, str], object] = {}
        self.can_snapshot = True
        self.is_snapshot = False
        self.before_snapshot: list[Callable[[], object]] = []
        self.after_start: list[Callable[[], object]] = []
        """Functions to call when `values` has been received, which is also after each fork."""
        self.count_open_files: Callable[[], int] = int
        """Returns the number of open files whose offsets or locks all forks would share."""
        self._snapshot_inputs: frozenset[str] | None = None
        self._depth = 0

    def receive_inputs(self) -> None:
        try:
            message: StartMessage = self.channel.receive_message()
        except EOFError:
            exit_process(0)
        self.values, self._snapshot_inputs = message
        for callback in self.after_start:
            callback()

    def read_input(self, name: str) -> Any:
        """Return the input `name`, or None if it has no value. The first read takes a snapshot."""
        if name not in self.read_names:
            self._take_snapshot()
            self.read_names.add(name)
        return self.values.get(name)

    def take_last_snapshot(self) -> None:
        """Take a snapshot, and disable further snapshots.

        Call this method before a side effect that a fork would not repeat.
        """
        self._take_snapshot()
        self.can_snapshot = False

    def _take_snapshot(self) -> None:
        if not self.can_snapshot or self._snapshot_inputs is None:
            return
        with self.suspend_snapshots():
            self._depth += 1
            for callback in self.before_snapshot:
                callback()
            input_names = frozenset(self.read_names)
            if input_names <= self._snapshot_inputs and not self.count_open_files():
                message = SnapshotMessage(input_names, self.file_signatures, self._depth)
                self.is_snapshot = True
                self.channel.send_message(message)
                with preserve_asyncio_state():
                    self._serve_fork_requests()
                self.is_snapshot = False
                self.receive_inputs()

    @contextmanager
    def suspend_snapshots(self) -> Iterator[None]:
        """Disable snapshots and file tracking inside the block, which must not run user code."""
        could_snapshot, self.can_snapshot = self.can_snapshot, False
        try:
            yield
        finally:
            self.can_snapshot = could_snapshot

    def has_parent_disconnected(self) -> bool:
        """Return whether the parent has closed the channel. Always False on Windows."""
        if not _create_real_poller:
            return False
        poller = _create_real_poller()
        poller.register(self.channel.reader, select.POLLHUP)
        return bool(poller.poll(0))

    def _serve_fork_requests(self) -> None:
        """Fork for each socket that the parent sends, and return in the fork with that channel."""
        assert _fork_process
        channel_fd = self.channel.reader.fileno()
        control: Any = _socket.socket(fileno=os.dup(channel_fd))
        gc.freeze()  # A collection in a fork would write to, and so copy, every page.
        child_handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the forks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            while True:
                descriptors = socket.recv_fds(control, 1, 1)[1]
                if not descriptors:
                    with suppress(ChildProcessError):
                        os.wait()  # While SIGCHLD is ignored, this waits for every fork.
                    exit_process(0)
                if _fork_process() == 0:
                    break
                os.close(descriptors[0])
        control.close()
        os.dup2(descriptors[0], channel_fd, inheritable=False)
        os.close(descriptors[0])
        signal.signal(signal.SIGCHLD, child_handler)


inputs = StartInputs()
