"""Start a Python interpreter as a child process, with a message channel to it."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any, BinaryIO

from retrylab.core.processes.messages import MessageChannel
from retrylab.core.processes.process_tree import NEW_PROCESS_GROUP

_BOOTSTRAP = """\
import gc, sys
sys.path[:] = sys.argv[1:]
sys.modules["httpx._main"] = None  # httpx's optional command line imports rich and click.
__name__ = "retrylab"  # This frame, which is in every stack, is not the user's code.
gc.disable()  # The imports create almost no garbage.
from {module} import main
gc.freeze()
gc.enable()
main()
"""


class ChildChannel(MessageChannel):
    """The parent's end of a channel. A child exits when its parent closes the channel."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, sock: socket.socket | None) -> None:
        super().__init__(reader, writer)
        self.socket = sock
        """The Unix socket under the streams, or None on Windows, where they are pipes."""

    def close(self, wait_for_exit: bool = False) -> None:
        """Close the channel. With `wait_for_exit`, wait until the child has closed its files."""
        with suppress(OSError, ValueError):
            self.writer.close()
            if wait_for_exit:
                if self.socket:
                    self.socket.shutdown(socket.SHUT_WR)
                self.reader.read()
        self.reader.close()
        if self.socket:
            self.socket.close()


def create_channel() -> tuple[ChildChannel, socket.socket]:
    """Return a new channel, and the socket to pass to the child."""
    parent_end, child_end = socket.socketpair()
    streams: Any = parent_end.makefile("rb"), parent_end.makefile("wb")
    return ChildChannel(streams[0], streams[1], parent_end), child_end


def start_interpreter(
    module: str, environment: Mapping[str, str], stderr: IO[Any] | None = None
) -> tuple[subprocess.Popen[bytes], ChildChannel]:
    """Run `main()` of `module` in a new interpreter, which must call `open_parent_channel`.

    `environment` is added to that of this process.
    """

    def open_process(stream: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOTSTRAP.format(module=module), *sys.path],
            stdin=stream,
            stdout=stream,
            stderr=stderr,
            env={**os.environ, **environment},
            **NEW_PROCESS_GROUP,
        )

    if sys.platform == "win32":
        process = open_process(subprocess.PIPE)
        pipes: Any = process.stdout, process.stdin
        return process, ChildChannel(pipes[0], pipes[1], None)
    channel, child_end = create_channel()
    with child_end:
        return open_process(child_end), channel


def open_parent_channel() -> MessageChannel:
    """Return this process's channel to its parent, and detach stdin and stdout from it."""
    read_descriptor = os.dup(0)
    write_descriptor = os.dup(1) if sys.platform == "win32" else read_descriptor
    with open(os.devnull, "r+b") as null_device:
        os.dup2(null_device.fileno(), 0)
        os.dup2(null_device.fileno(), 1)
    return MessageChannel(
        os.fdopen(read_descriptor, "rb", closefd=False),
        os.fdopen(write_descriptor, "wb", closefd=False),
    )
