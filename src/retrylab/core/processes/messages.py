"""The messages that a parent and its child process exchange, and the channel that carries them."""

from __future__ import annotations

import pickle
from typing import Any, BinaryIO, NamedTuple

from retrylab.core.execution.remote_frames import PackedFrames
from retrylab.core.processes.serialization import ModuleLocations


class Program(NamedTuple):
    """The code that a child process runs, and its environment."""

    import_string: str
    is_server: bool
    environment: dict[str, str]
    working_directory: str
    temporary_directory: str
    module_search_path: list[str]
    module_locations: ModuleLocations


class Identity(NamedTuple):
    """The values from which a process derives its hostname and its randomness."""

    seed: int
    name: str
    start_index: int


class StartClock(NamedTuple):
    monotonic_seconds: float
    skew_seconds: float


class StartMessage(NamedTuple):
    """The parent's first message to a child process."""

    inputs: dict[str, Any]
    """The values of "program", "identity", "clock" and "preload", a tuple of module names."""
    snapshot_inputs: frozenset[str] | None
    """The inputs that a new snapshot may depend on, or None to take no snapshot."""


class SnapshotMessage(NamedTuple):
    """A message that the child has become a snapshot, which forks on request."""

    input_names: frozenset[str]
    """The inputs that it has read. A start with equal values reaches the same state."""
    file_signatures: dict[tuple[str, str], object]
    """The result of `get_file_signature` for each operation and path that it has accessed."""
    depth: int
    """The number of earlier points at which it could have become a snapshot."""


class ChildRequest(NamedTuple):
    """A call of one of the parent's methods."""

    request_id: int | None
    """The ID under which the parent returns the result, or None if the child expects none."""
    method: str
    args: tuple[Any, ...]
    stack: PackedFrames
    """The user's frames at the call."""
    is_cancellable: bool = False
    """Whether an asyncio task made the call and is about to wait, so it can be cancelled."""
    blocks_loop: bool = False
    """Whether an event loop waits for the result, so that the call must take no virtual time."""


class Destination(NamedTuple):
    """The server to which a socket of a child process connects."""

    host: str
    port: int | None
    """The port, or None for a Unix socket, whose path is `host`."""
    http_attempt_id: int | None = None
    """The ID of the announced HTTP request that the connection is for, if any."""
    is_mail_client: bool = False


class ParentEvent(NamedTuple):
    """A call of one of a child's event handlers."""

    name: str
    args: tuple[Any, ...]


class IdleMessage(NamedTuple):
    """A message that all threads of the child are blocked."""

    requests: list[ChildRequest]
    deadline: float
    """The monotonic time at which the first wait expires."""
    output: bytes = b""
    timeouts: frozenset[float] = frozenset()
    """The duration in seconds of each timeout that was set since the previous message."""
    yield_count: int = 0
    """The number of waits with a timeout of 0 since the previous message."""
    python_thread_count: int = 1
    process_id: int = 0


class ResumeMessage(NamedTuple):
    """The message with which the parent resumes an idle child."""

    monotonic_seconds: float
    events: list[ParentEvent]
    """The events that occurred while the child was idle."""


class MessageChannel:
    """Sends and receives pickled messages over a pair of byte streams."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self.reader, self.writer = reader, writer

    def send_message(self, message: object) -> None:
        self.writer.write(pickle.dumps(message))
        self.writer.flush()

    def receive_message(self) -> Any:
        """Wait for the next message, and return it. Raise `EOFError` if the peer has exited."""
        try:
            return pickle.load(self.reader)
        except (OSError, pickle.UnpicklingError) as error:
            raise EOFError("The peer process exited while it sent a message.") from error
