"""The workers of a parallel search: startup, shutdown, scenario transfer and batch execution."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from retrylab.core.faults.plan import Plan
from retrylab.core.processes.process_tree import START_METHOD, hide_main_module
from retrylab.core.processes.serialization import locate_user_modules
from retrylab.core.results import Run
from retrylab.core.world import Scenario
from retrylab.live.serialization import (
    LiveError,
    pack_code,
    serialize_value,
    unpack_code,
)
from retrylab.search.breadth_first import NON_TERMINATING_CAUSES
from retrylab.search.executors import ParallelExecutor
from retrylab.sim.gc_control import raise_gc_threshold
from retrylab.sim.runner import Runner, Warnings
from retrylab.sim.sql.scratch import Templates, retain_search_resources

_MAX_BATCH_SECONDS = 1.0
"""The time after which a batch returns early, so that it cannot delay a failure or a stop."""
_SHUTDOWN_GRACE_SECONDS = 2.0
"""The time that a worker gets to finish its schedule and drop any scratch database."""

_local_scenarios: dict[str, Scenario] = {}
"""The scenarios of searches started in this process. Threads and forks use them directly."""
_received_scenarios: dict[str, Scenario] = {}
_imported_sources: dict[str, bytes] = {}
"""The content of each user file when this worker first imported it."""
_deserialize_lock = threading.Lock()
_import_state = threading.local()
_is_pool_worker, _shutdown_requested = threading.Event(), threading.Event()
_worker_exit_stack = ExitStack()
_cached_runners: dict[str, Runner] = {}


class SearchPayload(NamedTuple):
    """The data that a worker needs to run a search's plans. `code` is the serialized scenario."""

    search_id: str
    code: bytes
    max_steps: int
    database_templates: Templates


class BatchResult(NamedTuple):
    runs: list[Run]
    """The runs of a prefix of the batch's plans, which is shorter if the batch returned early."""
    fault_free_rerun: Run | None
    """A run of the fault-free plan after the batch, which detects leaked state."""
    seconds_per_run: float
    recorded_warnings: Warnings
    new_templates: Templates
    changes_shared_files: bool
    """Whether a run was halted before it changed a file. The runs are then invalid."""


@contextmanager
def open_parallel_executor(
    runner: Runner, jobs: int, executor: Executor | None
) -> Iterator[ParallelExecutor]:
    """Yield a `ParallelExecutor` that runs plans on `executor`.

    If `executor` is None, start `jobs` processes, and stop them when the block exits.
    """
    # Without this check, each worker would recursively start more workers.
    if getattr(_import_state, "is_importing", False):
        raise RuntimeError(
            "explore() must not be called at import time, because each worker imports the "
            "scenario's module and would start another search. Move the call of explore() into "
            'a function, or under `if __name__ == "__main__":`.'
        )
    uses_fork = executor is None and START_METHOD == "fork"
    try:
        code = b"" if uses_fork else pack_code(runner.scenario, "A parallel search")
    except LiveError as error:
        raise TypeError(str(error)) from None
    payload = SearchPayload(uuid4().hex, code, runner.max_steps, runner.database_templates)
    _local_scenarios[payload.search_id] = runner.scenario
    try:
        with ExitStack() as stack:
            # Garbage collection in this process would leave the workers idle.
            stack.enter_context(raise_gc_threshold())
            stack.enter_context(retain_search_resources())
            backing_executor = (
                stack.enter_context(_start_pool(jobs)) if executor is None else executor
            )
            parallel_executor = ParallelExecutor(
                runner, backing_executor, jobs, partial(run_batch, payload), executor is None
            )
            try:
                yield parallel_executor
            finally:
                # A worker thread that is still running has this process's stdout redirected.
                if executor:
                    wait(parallel_executor.abandoned)
    finally:
        del _local_scenarios[payload.search_id]


def run_batch(payload: SearchPayload, plans: list[Plan]) -> bytes:
    """Run `plans` in a worker, and return a pickled `BatchResult`.

    The result is pickled here, so that the executor does not have to serialize a `Run`.
    """
    runs: list[Run] = []
    fault_free_rerun = None
    with _acquire_runner(payload) as runner:
        runner.database_templates.update(payload.database_templates)
        start_time = time.monotonic()
        for plan in plans:
            timed_out = runs and time.monotonic() > start_time + _MAX_BATCH_SECONDS
            if timed_out or _shutdown_requested.is_set():
                break
            runs.append(_strip_effect_data(runner.run_plan(plan)))
        seconds_per_run = (time.monotonic() - start_time) / max(1, len(runs))
        # A fault-free plan that does not terminate is too slow to rerun.
        can_rerun = runs and (plans[0] or runs[0].cause not in NON_TERMINATING_CAUSES)
        if can_rerun and not _shutdown_requested.is_set():
            fault_free_rerun = _strip_effect_data(runner.run_plan(Plan((), plans[0].seed)))
    new_templates = {} if payload.database_templates else runner.database_templates
    return serialize_value(
        BatchResult(
            runs,
            fault_free_rerun,
            seconds_per_run,
            runner.recorded_warnings,
            new_templates,
            runner.file_tracker.has_rejected_shared_file,
        )
    )


def _acquire_runner(payload: SearchPayload) -> AbstractContextManager[Runner]:
    """Return a context manager that yields an activated runner for `payload`.

    A worker of retrylab's process pool executes only batches, so it keeps its runner active between
    batches.
    """
    if payload.search_id not in _cached_runners:
        runner = Runner(
            _local_scenarios.get(payload.search_id) or _deserialize_scenario(payload),
            payload.max_steps,
            is_parallel=True,
        )
        if not _is_pool_worker.is_set():
            return runner.activate_simulator()
        gc.unfreeze()  # The SQLite guard searches the heap, and cannot see frozen objects.
        _cached_runners[payload.search_id] = _worker_exit_stack.enter_context(
            runner.activate_simulator()
        )
        gc.freeze()
    return nullcontext(_cached_runners[payload.search_id])


def _deserialize_scenario(payload: SearchPayload) -> Scenario:
    """Return the scenario in `payload.code`, deserializing it once per search."""
    with _deserialize_lock:
        if payload.search_id not in _received_scenarios:
            _received_scenarios.clear()
            _import_state.is_importing = True
            try:
                scenario = unpack_code(payload.code)
            finally:
                _import_state.is_importing = False
            _reject_stale_modules()
            _received_scenarios[payload.search_id] = scenario
        return _received_scenarios[payload.search_id]


def _reject_stale_modules() -> None:
    """Raise `RuntimeError` if a user file has changed since this worker imported it.

    The worker of a user's executor outlives a search, and keeps its imported modules.
    """
    for file, _ in locate_user_modules().values():
        if not file:
            continue
        with suppress(OSError):
            source = Path(file).read_bytes()
            if _imported_sources.setdefault(file, source) != source:
                raise RuntimeError(
                    f"{file} has changed since a worker imported it, so the worker would run stale "
                    "code. Restart the workers of `executor`."
                )


class _WorkerPool(ProcessPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # Any call may start a process. A fork needs the real `__main__`, and warns in a
        # multithreaded process such as a kernel.
        forking = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
        with forking if START_METHOD == "fork" else hide_main_module():
            return super().submit(function, *args, **kwargs)


@contextmanager
def _start_pool(jobs: int) -> Iterator[Executor]:
    """Start `jobs` processes that exit when the block exits or the current process terminates."""
    context = multiprocessing.get_context(START_METHOD)
    worker_end, parent_end = context.Pipe(duplex=False)
    with (
        worker_end,
        _WorkerPool(jobs, context, _initialize_worker, (worker_end, parent_end)) as executor,
        parent_end,
    ):
        # Start all workers now, instead of one at a time as the search grows.
        for _ in range(jobs):
            executor.submit(int)
        yield executor


def _initialize_worker(worker_end: Any, parent_end: Any) -> None:
    """Initialize a pool worker, so that it exits once the parent closes the pipe's `parent_end`."""

    def exit_when_parent_closes() -> None:
        with suppress(EOFError, OSError):
            worker_end.recv()
        _shutdown_requested.set()
        time.sleep(_SHUTDOWN_GRACE_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Only the parent process handles Ctrl-C.
    parent_end.close()
    _is_pool_worker.set()
    Finalize(None, _worker_exit_stack.close, exitpriority=0)  # A worker runs no `atexit` hooks.
    gc.freeze()  # Otherwise garbage collection in a fork would write to, and so copy, every page.
    threading.Thread(target=exit_when_parent_closes, daemon=True).start()


def _strip_effect_data(run: Run) -> Run:
    """Remove the data of the effects in `run`, because user objects may not be picklable.

    A run that is displayed is rerun in the parent process, which restores the data.
    """
    for effect in run.effects():
        effect.data = {}
    return run
