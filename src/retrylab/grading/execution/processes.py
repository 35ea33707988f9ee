"""Child processes with time and memory limits, which are killed with their descendants."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from retrylab.core.processes.process_tree import (
    START_METHOD,
    count_cpus,
    defer_interrupts,
    hide_main_module,
    kill_tree,
)

__all__ = [
    "Limits",
    "Ready",
    "SupervisedProcess",
    "Usage",
    "initialize_child",
    "wait_for_any_process",
]

_POLL_SECONDS = 0.05
_START_SECONDS = 120


@dataclass(frozen=True)
class Limits:
    """The resource limits of each child process, and the maximum number of concurrent children."""

    seconds: float = 60
    """The limit on CPU time, and separately on time spent blocked. System load affects neither."""
    megabytes: int = 1024
    """The limit on resident memory above what the process used when it sent `Ready`."""
    jobs: int = count_cpus()
    start_method: str = START_METHOD


class Overrun(NamedTuple):
    """An exceeded time limit."""

    limit_seconds: float
    is_cpu_time: bool
    """True for the limit on CPU time, and False for the limit on time spent blocked."""

    def __str__(self) -> str:
        counter_name = "CPU time" if self.is_cpu_time else "waiting"
        return f"{self.limit_seconds:g} s of {counter_name}"


class Usage(NamedTuple):
    cpu_seconds: float = 0
    wait_seconds: float = 0

    def find_overrun(self, start: Usage, seconds: float) -> Overrun | None:
        """Return an `Overrun` if CPU or wait time since `start` exceeds `seconds`, else None."""
        if self.cpu_seconds - start.cpu_seconds > seconds:
            return Overrun(seconds, is_cpu_time=True)
        if self.wait_seconds - start.wait_seconds > seconds:
            return Overrun(seconds, is_cpu_time=False)
        return None


class Ready(NamedTuple):
    """The message that a child sends after importing the grader, which starts limit enforcement."""

    resident_bytes: int

    @classmethod
    def measure_memory(cls) -> Ready:
        return cls(psutil.Process().memory_info().rss)


def initialize_child() -> None:
    """Reset the inherited garbage collector and signal settings, and discard standard streams."""
    gc.freeze()  # Otherwise a collection in a forked child copies every page.
    gc.set_threshold(10_000)  # A fixed threshold makes memory use independent of the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    null_device = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null_device, stream)


class SupervisedProcess:
    """The supervisor's handle on a child process. Subclasses start it and read its messages."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._usage = Usage()
        self._usage_at_ready: Usage | None = None
        self._cpu_by_process: dict[psutil.Process, float] = {}

    def poll_result(self) -> Any:
        """Return the result, or None while the child is running within its limits."""
        raise NotImplementedError

    def wait_for_result(self, on_poll: Callable[[], object] = lambda: None) -> Any:
        """Block until the result is available and return it, calling `on_poll` between polls."""
        while (result := self.poll_result()) is None:
            on_poll()
            wait_for_any_process([self])
        return result

    def close(self) -> None:
        """Kill the process and its descendants, and remove its temporary directory."""
        if not self._cpu_by_process:
            return
        child, *descendants = self._cpu_by_process
        killed = kill_tree(child, *descendants, *self._find_orphans())
        self._process.join()
        psutil.wait_procs([process for process in killed if process != child], timeout=1)
        self._cpu_by_process = {}
        self._process.close()
        self.pipe.close()
        with contextlib.suppress(RecursionError):  # rmtree is recursive before Python 3.13.
            self._temporary_directory.cleanup()

    def _start_process(self, target: Callable[[Any, Connection, str], object], job: object) -> None:
        """Call `target(job, pipe, temporary_directory)` in a new process."""
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix="retrylab-", ignore_cleanup_errors=True
        )
        self._existing_pids = set(psutil.pids())
        self._baseline_bytes: int | None = None
        self._resident_bytes = 0
        context: Any = multiprocessing.get_context(self._limits.start_method)
        self.pipe, child_pipe = context.Pipe()
        arguments = (job, child_pipe, self._temporary_directory.name)
        self._process = context.Process(target=target, args=arguments, daemon=True)
        try:
            with defer_interrupts(), hide_main_module(), child_pipe:
                self._process.start()
                self._cpu_by_process = {psutil.Process(self._process.pid): 0.0}
        except KeyboardInterrupt:
            self.close()
            raise
        self._listed_at = self._measured_at = time.monotonic()

    def _record_ready(self, message: Ready) -> None:
        """Record the time usage and the memory in `message` as the baselines for the limits.

        A forked child starts with the supervisor's memory, which grows with the number of
        submissions.
        """
        self._baseline_bytes = message.resident_bytes
        self._usage_at_ready = self._usage_at_ready or self._usage

    def _exceeds_memory_limit(self) -> bool:
        if self._baseline_bytes is None:
            return False
        return self._resident_bytes - self._baseline_bytes > self._limits.megabytes * 2**20

    def _find_overrun(self) -> Overrun | None:
        """Return the child's time limit that was exceeded, or None."""
        if self._usage_at_ready is None:
            return self._usage.find_overrun(Usage(), _START_SECONDS)
        return self._usage.find_overrun(self._usage_at_ready, self._limits.seconds)

    def _measure_usage(self) -> None:
        """Accumulate CPU and wait time since the previous call, and sample the resident memory."""
        now = time.monotonic()
        if now > self._listed_at + 0.5:
            self._listed_at = now
            with contextlib.suppress(psutil.Error):
                for descendant in next(iter(self._cpu_by_process)).children(recursive=True):
                    self._cpu_by_process.setdefault(descendant, 0.0)
        self._resident_bytes, cpu_seconds, is_active = 0, 0.0, False
        for process, previous in self._cpu_by_process.items():
            with contextlib.suppress(psutil.Error):
                self._resident_bytes += process.memory_info().rss
                self._cpu_by_process[process] = sum(process.cpu_times()[:2])
                cpu_seconds += self._cpu_by_process[process] - previous
                is_active = is_active or cpu_seconds > 0 or _has_runnable_thread(process)
        # A longer interval means that the supervisor was descheduled, and did not observe it.
        wait_seconds = 0 if is_active else min(now - self._measured_at, 4 * _POLL_SECONDS)
        self._usage = Usage(
            self._usage.cpu_seconds + cpu_seconds, self._usage.wait_seconds + wait_seconds
        )
        self._measured_at = now

    def _find_orphans(self) -> list[psutil.Process]:
        """Return the new processes whose working directory is in the temporary directory.

        A shell's background job is reparented, so it is no longer a descendant of the child.
        """
        directory, orphans = Path(self._temporary_directory.name).resolve(), []
        for pid in set(psutil.pids()) - self._existing_pids:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.cwd().startswith(str(directory)):
                    orphans.append(process)
        return orphans


def wait_for_any_process(processes: Iterable[SupervisedProcess]) -> None:
    wait([process.pipe for process in processes], _POLL_SECONDS)


def _has_runnable_thread(process: psutil.Process) -> bool:
    """Return whether a thread of `process` is runnable. Only Linux reports thread states."""
    return psutil.LINUX and any(
        psutil.Process(thread.id).status() != psutil.STATUS_SLEEPING for thread in process.threads()
    )
