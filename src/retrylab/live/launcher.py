"""Start the processes of one run, exchange messages with them, and kill them when it ends."""

from __future__ import annotations

import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import psutil

from retrylab.core.processes.launcher import ChildChannel, start_interpreter
from retrylab.core.processes.messages import ChildRequest
from retrylab.core.processes.process_tree import NEW_PROCESS_GROUP, kill_tree
from retrylab.live import reaper
from retrylab.live.serialization import LiveError

IN_CHILD_VARIABLE = "RETRYLAB_LIVE_CHILD"
IMPORT_TIMEOUT_SECONDS = 120
_MAX_OUTPUT_CHARACTERS = 20_000


class ChildProcess:
    """A Python subprocess that imports its code, and then waits for the message to run it."""

    def __init__(self, popen: subprocess.Popen[bytes], channel: ChildChannel, code: bytes) -> None:
        self.popen, self._channel = popen, channel
        self.on_message: Callable[[Any], None] = lambda message: None
        """Called on the reader thread with each message, and with None after the process exits."""
        self.has_started = threading.Event()
        """Set when the process has imported its import string, has taken a step, or has exited."""
        self._import_result: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.reader = threading.Thread(target=self._read_messages, args=[code], daemon=True)
        self.reader.start()

    def _read_messages(self, code: bytes) -> None:
        self.send_message(code)
        with suppress(EOFError):
            messages = iter(self._channel.receive_message, None)
            notifications = []  # They are handled once the process runs its code.
            for message in messages:
                if not isinstance(message, ChildRequest) or message.request_id is not None:
                    break
                notifications.append(message)
            self._import_result.put(message)
            for request in messages:
                while notifications:
                    self.on_message(notifications.pop(0))
                self.on_message(request)
                if request.method != "register_user_paths":
                    self.has_started.set()
        self.popen.wait()
        self._channel.close()
        self._import_result.put(f"the process exited with code {self.popen.returncode}")
        self.on_message(None)
        self.has_started.set()

    def send_message(self, message: object) -> None:
        with suppress(OSError, ValueError):  # The reader thread reports a dead process.
            self._channel.send_message(message)

    def wait_for_import(self, process_name: str) -> psutil.Process:
        """Wait until the child has imported its code, and return its process.

        The child reports its process ID, because on Windows `popen` is only a launcher. Raise
        `LiveError` if the import fails or times out.
        """
        try:
            import_result = self._import_result.get(timeout=IMPORT_TIMEOUT_SECONDS)
        except queue.Empty:
            import_result = f"the import timed out after {IMPORT_TIMEOUT_SECONDS} s"
        if isinstance(import_result, ChildRequest):
            import_result = "its module uses the network or an SQLite file while it is imported"
        if isinstance(import_result, str):
            raise LiveError(
                f"The code of {process_name} cannot be imported in another process: {import_result}"
            )
        return psutil.Process(import_result)


class Launcher:
    def __init__(self, fake_redis: bool) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="retrylab-"))
        # The processes share one handle, and so one offset: Windows does not inherit append mode.
        self._log = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._children: list[ChildProcess] = []
        self._processes: list[psutil.Process] = []
        self._lock = threading.RLock()
        self._closed = False
        self.output = ""
        self.missing_redis_feature = ""
        redis_server = None if fake_redis else shutil.which("redis-server")
        program = os.path.abspath(redis_server) if redis_server else ""
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", "-u", reaper.__file__, str(self._directory), program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            **NEW_PROCESS_GROUP,
        )

    def wait_for_redis(self) -> tuple[int, str]:
        """Wait until Redis has started, and return its port and its description."""
        line = cast(IO[bytes], self._reaper.stdout).readline().decode().strip()
        port, _, name = line.partition(" ")
        if port in ("", "0"):
            reason = name or self._read_log()
            raise LiveError(
                f"Redis is unavailable: {reason} Pass fake_redis=True to use fakeredis instead."
            )
        return int(port), name

    def launch_child(self, code: bytes, env: dict[str, str]) -> ChildProcess:
        with self._lock:
            if self._closed:
                raise LiveError(
                    "Cannot start a child process: the live run has closed its Launcher."
                )
            environment = env | {IN_CHILD_VARIABLE: "1", "PYTHONIOENCODING": "utf-8"}
            popen, channel = start_interpreter("retrylab.live.child", environment, self._log)
            self.register_process(popen.pid)
            self._children.append(ChildProcess(popen, channel, code))
            return self._children[-1]

    def register_process(self, pid: int) -> None:
        """Register `pid` to be killed when the run ends, or kill it if the run has ended."""
        with self._lock, suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if self._closed:
                kill_tree(process)
            else:
                self._processes.append(process)
                os.write(cast(IO[bytes], self._reaper.stdin).fileno(), b"%d\n" % pid)

    def _read_log(self) -> str:
        self._log.seek(0)
        text = self._log.read(_MAX_OUTPUT_CHARACTERS)
        return f"{text}\n[output truncated]\n" if self._log.read(1) else text

    def close(self) -> None:
        with self._lock:
            self._closed = True
        try:
            kill_tree(*self._processes)
            for child in self._children:
                child.reader.join(10)
            self.output = self._read_log()
            with suppress(FileNotFoundError):
                path = self._directory / reaper.UNSUPPORTED_FILE
                self.missing_redis_feature = path.read_text(encoding="utf-8")
        finally:
            self._reaper.communicate()
            self._log.close()
