"""Execute one schedule, determine its verdict, and clean up afterwards."""

from __future__ import annotations

import asyncio
import io
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import (
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from functools import partial
from types import FrameType
from typing import Any

from retrylab.core.cpython import leak_reference
from retrylab.core.execution.debug_info import DebugInfo
from retrylab.core.execution.diagnosis import describe_endless_run, describe_error
from retrylab.core.execution.frames import (
    Frames,
    filter_user_frames,
    format_user_location,
    get_coroutine_stack,
)
from retrylab.core.execution.schedule import Schedule, reject_inside_simulation
from retrylab.core.execution.termination import RunAborted
from retrylab.core.execution.watchdog import Watchdog, WatchedThread
from retrylab.core.faults.injector import Injector
from retrylab.core.faults.plan import Plan
from retrylab.core.files.steps import FileTracker
from retrylab.core.network import Network
from retrylab.core.results import Run
from retrylab.core.scenario import (
    build_run,
    call_scenario,
    get_run_error,
    run_until_terminated,
    validate_scenario,
)
from retrylab.core.trace import ExceptionEvent, filter_events
from retrylab.core.world import Scenario, World
from retrylab.sim import clients, diagnosis, gc_control, patches
from retrylab.sim.children.process import ChildProcess
from retrylab.sim.children.snapshots import SnapshotCache
from retrylab.sim.connections import get_connections
from retrylab.sim.loop import REAL_THREAD_MESSAGE, VirtualLoop
from retrylab.sim.module_state.monitor import VariableCache
from retrylab.sim.patches.files import InProcessFiles
from retrylab.sim.postgres import drivers as postgres_drivers
from retrylab.sim.runtime import VirtualRuntime
from retrylab.sim.sql import scratch
from retrylab.sim.state_tracking import IS_STATE_TRACKED
from retrylab.sim.threads import THREAD_SCHEDULING_HINT

_MAX_OUTPUT_CHARS = 20_000
_MAX_CANCELLATION_ROUNDS = 5
# Code that only sleeps takes no steps, so the number of callbacks between steps is also limited.
_CALLBACKS_PER_STEP = 20

Warnings = dict[tuple[str, str, int], type[Warning]]
"""Maps the text, filename and line number of each warning to its category."""

# Only one simulation can be active at a time, because the patches are process-wide.
_simulation_lock = threading.Lock()


class TruncatedOutput(io.StringIO):
    """A text stream that keeps only the first `_MAX_OUTPUT_CHARS` characters."""

    def write(self, text: str) -> int:
        remaining_chars = _MAX_OUTPUT_CHARS - self.tell()
        if len(text) < remaining_chars:
            super().write(text)
        elif remaining_chars > 0:
            super().write(text[:remaining_chars] + "\n[output truncated]\n")
        return len(text)


class _LoopWatchdog(Watchdog):
    """A watchdog that aborts a callback that never returns control to the loop."""

    loop: VirtualLoop

    def get_watched_thread(self) -> WatchedThread:
        return self.loop.worker.thread if self.loop.worker else super().get_watched_thread()

    def get_activity(self, frames: Frames) -> object:
        return None if self.loop.is_waiting_for_user else self.loop.callback_count

    def should_abort_thread(self, cpu_seconds: float, frames: Frames) -> bool:
        loop = self.loop
        location = format_user_location(frames)
        is_spinning = super().should_abort_thread(cpu_seconds, frames)
        if is_spinning and loop.worker and loop.worker.pending_sleep_seconds:
            loop.termination.request_stop(
                "unsupported", f"A worker thread is polling{location}. {THREAD_SCHEDULING_HINT}"
            )
        elif is_spinning:
            loop.termination.request_stop(
                "spin",
                f"An endless loop{location}: it ran for {self.seconds:g} s without an `await`. "
                "Add an exit condition, and wait with `await asyncio.sleep(...)`, because "
                "virtual time advances only during an `await`.",
            )
        return is_spinning or (bool(loop.termination.reason) and not loop.cleaning_up)


class Runner:
    """Runs plans of one simulated scenario. Call `run_plan` inside `activate_simulator()`.

    `is_parallel` means that other runners execute plans of the same search at the same time.
    """

    def __init__(self, scenario: Scenario, max_steps: int, *, is_parallel: bool = False) -> None:
        validate_scenario(scenario)
        self.scenario, self.max_steps = scenario, max_steps
        self._watchdog = _LoopWatchdog()
        self._idle_loop = self._watchdog.loop = VirtualLoop()  # type: ignore[abstract]
        self._idle_loop.cleaning_up = True
        self._idle_loop.close()
        self._interrupted = False
        self.variables = VariableCache(scenario)
        self._tracks_files = IS_STATE_TRACKED.get()
        self.file_tracker = FileTracker(is_parallel)
        self._files = InProcessFiles(self.file_tracker)
        self.recorded_warnings: Warnings = {}
        self.database_templates: scratch.Templates = {}

    @contextmanager
    def activate_simulator(self) -> Iterator[Runner]:
        """Install the patches, the watchdog and a SIGINT handler for the duration of the block."""
        reject_inside_simulation("run() and explore()")
        with (
            _simulation_lock,
            gc_control.raise_gc_threshold(),
            # After an interrupt, files are restored once every child process has exited.
            self._files.track_files() if self._tracks_files else nullcontext(),
            patches.install_patches(*clients.PATCHES, *postgres_drivers.PATCHES),
            self._watchdog.keep_monitor_running(),
            ExitStack() as undo,
        ):
            undo.enter_context(scratch.retain_search_resources())
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and callable(signal.getsignal(signal.SIGINT)):
                previous = signal.signal(signal.SIGINT, self._handle_sigint)
                undo.callback(signal.signal, signal.SIGINT, previous)
            yield self

    def show_warnings(self) -> None:
        """Display each distinct warning that the runs emitted."""
        for (text, file, line), category in self.recorded_warnings.items():
            warnings.showwarning(text, category, file, line)

    def _handle_sigint(self, signal_number: int, frame: FrameType | None) -> None:
        # A bare `except:` can swallow the KeyboardInterrupt, but not this flag.
        self._interrupted = True
        self._watchdog.loop.termination.request_stop("budget", "Interrupted.")
        raise KeyboardInterrupt

    def run_plan(
        self,
        plan: Plan,
        rates: Mapping[str, float] | None = None,
        debug_info: DebugInfo | None = None,
    ) -> Run:
        """Run the scenario under `plan`, then collect its garbage, and return the result."""
        run = self._execute_plan(plan, rates, debug_info)
        if not debug_info:
            # This run is never displayed, and its value could keep the whole world in memory.
            run.value = None
        closed_loop = self._watchdog.loop = self._idle_loop
        closed_loop.termination.reason = None
        with self._watchdog:
            gc_control.collect_garbage(closed_loop)
        if self._watchdog.frames and run.ok and closed_loop.termination.reason:
            run.cause, run.message = closed_loop.termination.reason
        if self._interrupted:
            raise KeyboardInterrupt
        if message := self._files.restore_files():
            run.cause, run.message = "unsupported", message
        return run

    def _execute_plan(
        self, plan: Plan, rates: Mapping[str, float] | None, debug_info: DebugInfo | None
    ) -> Run:
        loop = VirtualLoop()  # type: ignore[abstract]  # It implements no socket methods.
        output = TruncatedOutput()
        self._watchdog.loop = loop
        schedule = Schedule(loop, Injector(plan, rates), self.max_steps, debug_info)
        network = Network(schedule)
        snapshots = scratch.get_search_resource("snapshots", id(self.scenario), SnapshotCache)
        world = World(network, VirtualRuntime(loop, network, snapshots, self.variables))
        if self._tracks_files:
            get_connections(loop).file_tracker = self.file_tracker
        with (
            scratch.close_databases_on_exit(
                (id(self.scenario), plan.seed), self.database_templates
            ),
            patches.redirect_log_handlers(output),
            redirect_stdout(output),
            redirect_stderr(output),
            patches.activate_loop(loop, plan.seed),
            warnings.catch_warnings(record=True) as caught_warnings,
        ):
            warnings.filterwarnings("always", diagnosis.NEVER_AWAITED.pattern)
            main = loop.start_internal_task(
                call_scenario(self.scenario, world), loop.unowned_context.copy()
            )
            loop.run_nested = partial(_run_loop, loop, schedule, world, main)
            try:
                with self._watchdog:
                    run_until_terminated(
                        lambda: _run_loop(loop, schedule, world, main), loop.termination
                    )
                schedule.mark_finished()
                error = get_run_error(main, world)
                run = build_run(self.scenario, schedule, main, error)
                _invalidate_for_real_threads(run, loop)
                _add_hints(run, loop, error, caught_warnings)
                run.output = output.getvalue()
                self._record_warnings(caught_warnings)
            finally:
                schedule.mark_finished()
                loop.cleaning_up = True
                with self._watchdog:
                    _cancel_tasks(loop)
                for task in loop.tasks:
                    if not task.done():
                        leak_reference(task)
                get_connections(loop).close()
                loop.close()
        return run

    def _record_warnings(self, caught_warnings: list[warnings.WarningMessage]) -> None:
        for warning in caught_warnings:
            text = str(warning.message)
            if not diagnosis.NEVER_AWAITED.match(text):
                key = (text, warning.filename, warning.lineno)
                self.recorded_warnings.setdefault(key, warning.category)


def _run_loop(
    loop: VirtualLoop,
    schedule: Schedule,
    world: World,
    main: asyncio.Task[Any],
    is_resumed: Callable[[], bool] | None = None,
) -> bool:
    """Run `loop` until the run ends or `is_resumed()` is true. Return False if the run ended."""
    if schedule.finished:
        return False
    is_done: Callable[[], bool] = (lambda: is_resumed() or main.done()) if is_resumed else main.done
    if not loop.run_until(
        is_done, lambda: schedule.step_count, schedule.max_steps * _CALLBACKS_PER_STEP
    ):
        message = describe_endless_run(
            schedule.trace, schedule.step_count, schedule.now, get_coroutine_stack(main.get_coro())
        )
        loop.termination.request_stop("endless", message)
    elif not is_done() and not loop.termination.reason:
        loop.termination.request_stop("deadlock", diagnosis.describe_deadlock(world, main))
    if main.done() or loop.termination.reason:
        schedule.mark_finished()
    return not schedule.finished


def _invalidate_for_real_threads(run: Run, loop: VirtualLoop) -> None:
    """Set `run.cause` to "unsupported" (no verdict) if the code left a real thread running.

    Virtual time advances independently of such a thread, so the result is unreliable.
    """
    children = [owner for owner in loop.owners if isinstance(owner, ChildProcess)]
    if run.cause == "deadlock" and any(child.has_native_threads for child in children):
        run.cause = "unsupported"
        run.message += " A thread that native code started may still be working: no verdict."
    for thread, frames in loop.real_threads.items():
        if thread not in loop.unjoined_threads and not thread.is_alive():
            continue
        # Code rarely waits for a library's daemon thread, such as that of a progress bar.
        if thread.daemon and not filter_user_frames(frames[-1:]) and run.cause != "deadlock":
            continue
        message = REAL_THREAD_MESSAGE + format_user_location(frames)
        if run.ok or run.cause == "deadlock":
            run.cause, run.message = "unsupported", message
        elif run.cause in ("violation", "exception", "endless"):
            run.cause, run.message = "unsupported", f"{message} The run ended with: {run.message}"


def _add_hints(
    run: Run,
    loop: VirtualLoop,
    error: BaseException | None,
    caught_warnings: list[warnings.WarningMessage],
) -> None:
    """Add unretrieved task exceptions and `await` hints to the output or message of `run`."""
    for task in loop.tasks:
        task_error = patches.get_unretrieved_error(task)
        if task_error and not isinstance(task_error, RunAborted | SystemExit | KeyboardInterrupt):
            print(f"A task that was never awaited failed: {describe_error(task_error)}")
    if error:
        # Release any coroutine that was never awaited, so that it emits its warning now.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, AttributeError):
            error.obj = None
    exception_messages = [event.message for event in filter_events(run.trace, ExceptionEvent)]
    hint = diagnosis.describe_missing_await(
        caught_warnings, " ".join([run.message, *exception_messages])
    )
    if hint and run.ok:
        print(hint, file=sys.stderr)
    elif hint and run.cause not in ("misuse", "unsupported"):
        run.message = f"{hint} {run.message}"


def _cancel_tasks(loop: VirtualLoop) -> None:
    """Cancel all tasks of `loop`, so that the garbage collector does not finalize them later."""
    for owner in loop.owners:
        owner.resume_process()
    for _ in range(_MAX_CANCELLATION_ROUNDS):
        pending = [task for task in loop.tasks if not task.done()]
        if not pending:
            break
        for task in pending:
            task.cancel()
        with suppress(RunAborted, SystemExit):
            loop.run_ready_callbacks(max_callbacks=100 * len(pending) + 1000)
