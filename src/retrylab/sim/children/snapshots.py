"""The snapshots of one search, from which its child processes are forked.

`retrylab.child.virtual.snapshots` describes when a process becomes a snapshot.
"""

from __future__ import annotations

import socket
import subprocess
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import psutil

from retrylab.core.execution.frames import clear_user_paths
from retrylab.core.processes import process_tree
from retrylab.core.processes.file_signatures import get_file_signature
from retrylab.core.processes.launcher import ChildChannel, create_channel, start_interpreter
from retrylab.core.processes.messages import (
    Identity,
    IdleMessage,
    Program,
    SnapshotMessage,
    StartClock,
    StartMessage,
)
from retrylab.core.processes.serialization import ModuleLocations, locate_user_modules

_MAX_SNAPSHOTS = 32
_EXIT_TIMEOUT_SECONDS = 2
_INPUT_NAMES = frozenset({"program", "identity", "clock", "preload", "files"})


class _Snapshot(NamedTuple):
    channel: ChildChannel
    inputs: dict[str, Any]
    """The value of each input that the snapshot has read."""
    file_signatures: dict[tuple[str, str], object]
    depth: int


class SnapshotCache:
    """Starts child processes, each from the deepest snapshot that is valid for its inputs."""

    def __init__(self) -> None:
        self._snapshots: list[_Snapshot] = []
        """The snapshots, least recently used first."""
        self._interpreters: list[subprocess.Popen[bytes]] = []
        self._first_clocks: dict[tuple[str, Identity], StartClock] = {}
        self._lazy_imports: dict[str, dict[str, None]] = {}

    @cached_property
    def module_locations(self) -> ModuleLocations:
        return locate_user_modules()

    def record_imports(self, program: Program, module_names: list[str]) -> None:
        """Make later processes of `program` import `module_names` before they serve requests."""
        known_names = self._lazy_imports.setdefault(program.import_string, {})
        if known_names.keys() >= set(module_names):
            return
        known_names.update(dict.fromkeys(module_names))
        for snapshot in list(self._snapshots):
            if "preload" in snapshot.inputs and snapshot.inputs["program"] == program:
                self._snapshots.remove(snapshot)
                snapshot.channel.close()

    def start_process(
        self, program: Program, identity: Identity, clock: StartClock
    ) -> tuple[ChildChannel, IdleMessage]:
        """Start `program`, and wait until it is first idle. Raise `EOFError` if it exits first."""
        preload = tuple(self._lazy_imports.get(program.import_string, ()))
        inputs = {"program": program, "identity": identity, "clock": clock, "preload": preload}
        snapshot_inputs: frozenset[str] | None = _INPUT_NAMES
        if process_tree.START_METHOD != "fork":
            snapshot_inputs = None
        elif self._first_clocks.setdefault((program.import_string, identity), clock) != clock:
            # The time of a restart differs in most schedules, so its snapshot would not be reused.
            snapshot_inputs = _INPUT_NAMES - {"clock"}
        snapshot = self._find_snapshot(inputs)
        while True:
            channel = _fork_snapshot(snapshot) if snapshot else self._start_interpreter()
            try:
                channel.send_message(StartMessage(inputs, snapshot_inputs))
                message = channel.receive_message()
            except BaseException:
                channel.close()
                raise
            if not isinstance(message, SnapshotMessage):
                return channel, message
            read_inputs = {name: inputs.get(name) for name in message.input_names}
            snapshot = _Snapshot(channel, read_inputs, message.file_signatures, message.depth)
            self._snapshots.append(snapshot)
            if len(self._snapshots) > _MAX_SNAPSHOTS:
                self._snapshots.pop(0).channel.close()

    def _find_snapshot(self, inputs: dict[str, Any]) -> _Snapshot | None:
        """Return the deepest snapshot that is valid for `inputs` and the current files, or None."""
        get_signature = cache(get_file_signature)
        valid, invalid = [], []
        for snapshot in self._snapshots:
            has_same_inputs = all(
                inputs.get(name) == value for name, value in snapshot.inputs.items()
            )
            signatures = snapshot.file_signatures.items()
            if has_same_inputs and all(get_signature(*key) == value for key, value in signatures):
                valid.append(snapshot)
            else:
                invalid.append(snapshot)
        self._snapshots = invalid + valid
        return max(valid, key=lambda snapshot: snapshot.depth, default=None)

    def _start_interpreter(self) -> ChildChannel:
        self._interpreters = [process for process in self._interpreters if process.poll() is None]
        # A fixed hash seed makes the order of sets the same in every search.
        environment = {"PYTHONHASHSEED": "0"}
        process, channel = start_interpreter("retrylab.child.virtual.main", environment)
        self._interpreters.append(process)
        return channel

    def close(self) -> None:
        """Terminate every snapshot process, and wait until all child processes have exited."""
        while self._snapshots:
            self._snapshots.pop().channel.close()
        while self._interpreters:
            process = self._interpreters.pop()
            try:
                process.wait(_EXIT_TIMEOUT_SECONDS)  # A snapshot waits for its forks.
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error):
                    process_tree.kill_tree(psutil.Process(process.pid))
                process.wait()
        clear_user_paths()


def _fork_snapshot(snapshot: _Snapshot) -> ChildChannel:
    channel, child_end = create_channel()
    assert snapshot.channel.socket
    with child_end:
        socket.send_fds(snapshot.channel.socket, [b"\0"], [child_end.fileno()])
    return channel
