"""Run one plan on real processes, and release the run's resources on every exit path."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import Any

from retrylab.core.cpython import leak_reference
from retrylab.core.execution.frames import Frames, get_thread_stack
from retrylab.core.execution.schedule import MAX_STEPS, Schedule, reject_inside_simulation
from retrylab.core.execution.termination import RunAborted
from retrylab.core.execution.watchdog import Watchdog
from retrylab.core.faults.injector import Injector
from retrylab.core.faults.plan import DURATION_FAULTS, Plan
from retrylab.core.network import Network
from retrylab.core.results import Run
from retrylab.core.scenario import (
    build_run,
    call_scenario,
    coerce_plan,
    get_run_error,
    require_faults_reached,
    run_until_terminated,
    shorten_keyboard_interrupt,
    validate_scenario,
)
from retrylab.core.trace import NoteEvent, format_duration
from retrylab.live.launcher import IN_CHILD_VARIABLE, Launcher
from retrylab.live.loop import RealLoop
from retrylab.live.runtime import LiveRuntime
from retrylab.live.serialization import LiveError
from retrylab.live.world import World
from retrylab.sim.sql import scratch

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2.0


def run(
    scenario: Any,
    plan: Plan | str | None = None,
    *,
    strict: bool = True,
    timeout: float = 300,
    fake_redis: bool = False,
    max_steps: int = MAX_STEPS,
    echo: bool = True,
) -> Run:
    """Run `scenario` once under `plan`, like `retrylab.run`, on real processes in real time.

    Each instance is a uvicorn process on loopback, a crash is SIGKILL and a stall is SIGSTOP. Redis
    is the redis-server on PATH, or fakeredis's TCP server if there is none or `fake_redis` is true.
    After `timeout` seconds, excluding interpreter start-up, the run ends with no verdict.
    """
    validate_scenario(scenario)
    plan = coerce_plan(plan)
    _validate_run(plan, timeout)
    registry = scratch.Registry(token=os.urandom(6).hex())
    with shorten_keyboard_interrupt(), closing(registry):
        launcher, executor = Launcher(fake_redis), None
        try:
            port, redis = launcher.wait_for_redis()
            executor = _Executor(scenario, launcher, port, plan, max_steps, registry)
            executor.schedule.record_event(NoteEvent, "", f"live: real processes and {redis}")
            result = executor.run_scenario(timeout)
        finally:
            if executor:
                executor.schedule.mark_finished()
            launcher.close()
            if executor:
                executor.stop_scenario()
                executor.runtime.restore_files()
    result.live, result.output = redis, launcher.output
    if launcher.missing_redis_feature:
        result.cause = "unsupported"
        result.message = (
            f"fakeredis does not implement {launcher.missing_redis_feature}. "
            "Put redis-server on PATH, and use fake_redis=False."
        )
    if echo:
        sys.stdout.write(result.output)
    if executor.runtime.launch_error:
        raise executor.runtime.launch_error
    if strict:
        require_faults_reached(result)
    return result


def _validate_run(plan: Plan, timeout: float) -> None:
    caller_files = {frame.f_code.co_filename for frame, _ in get_thread_stack()}
    if os.environ.get(IN_CHILD_VARIABLE) or "<frozen importlib._bootstrap>" in caller_files:
        raise LiveError(
            "live.run() cannot be called during an import, which each live process would repeat. "
            'Put the call in a function, or under `if __name__ == "__main__":`.'
        )
    reject_inside_simulation("live.run()")
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}.")
    for fault in plan:
        if fault.kind in DURATION_FAULTS and fault.seconds >= timeout:
            raise LiveError(
                f"'{fault}' would take {format_duration(fault.seconds)} of real time, but "
                f"`timeout` is {format_duration(timeout)}. Shorten the fault, or raise `timeout`."
            )


class _AbortWatchdog(Watchdog):
    """Interrupts a scenario that never awaits, once `abort_requested` is set."""

    abort_requested = False

    def should_abort_thread(self, cpu_seconds: float, frames: Frames) -> bool:
        return self.abort_requested


class _Executor:
    """Runs the scenario on a dedicated thread.

    The calling thread may already have an event loop, as in a notebook, and must remain free to
    detect an interrupt or a scenario that never yields.
    """

    def __init__(
        self,
        scenario: Any,
        launcher: Launcher,
        redis_port: int,
        plan: Plan,
        max_steps: int,
        registry: scratch.Registry,
    ) -> None:
        self._registry = registry
        self._scenario = scenario
        # On Windows, a loop that is created on the main thread replaces the signal wakeup socket.
        with ThreadPoolExecutor() as executor:
            self._loop = executor.submit(RealLoop, launcher.register_process).result()
        self.schedule = Schedule(self._loop, Injector(plan), max_steps)
        network = Network(self.schedule)
        self.runtime = LiveRuntime(self._loop, network, launcher, redis_port)
        self._world = World(network, self.runtime)
        self._watchdog = _AbortWatchdog()
        self._result: Future[Run] = Future()
        self._thread = threading.Thread(
            target=self._run_event_loop, name="retrylab live", daemon=True
        )

    def run_scenario(self, timeout: float) -> Run:
        elapsed_seconds = 0.0
        self._thread.start()
        while not wait([self._result], 0.1).done:
            if not self._loop.is_clock_paused:
                elapsed_seconds += 0.1
            if elapsed_seconds > timeout:
                self._loop.termination.request_stop(
                    "budget",
                    (
                        f"The run timed out after {format_duration(timeout)} of real time. Look "
                        "for an unbounded loop or a wait with no timeout, or raise `timeout`."
                    ),
                )
            self._watchdog.abort_requested = elapsed_seconds > timeout + _GRACE_SECONDS
        return self._result.result()

    def stop_scenario(self) -> None:
        self._loop.termination.request_stop("budget", "Interrupted.")
        if self._thread.ident:
            self._thread.join(_GRACE_SECONDS)
            self._watchdog.abort_requested = True
            if self._registry.databases:  # The thread must not use them while they are closed.
                self._thread.join(_GRACE_SECONDS)

    def _run_event_loop(self) -> None:
        loop = self._loop
        scratch.set_thread_registry(self._registry)
        main = loop.create_task(call_scenario(self._scenario, self._world))
        try:
            with self._watchdog:
                run_until_terminated(
                    lambda: loop.run_until_complete(self._wait_for_termination(main)),
                    loop.termination,
                )
            self.schedule.mark_finished()
            raised = get_run_error(main, self._world)
            self._result.set_result(build_run(self._scenario, self.schedule, main, raised))
        except BaseException as error:
            self._result.set_exception(error)
        finally:
            self._watchdog.abort_requested = False
            with suppress(RunAborted, Exception), self._watchdog:
                loop.run_until_complete(self._clean_up_run())
            for listener in self.runtime.gateway.sockets:
                listener.close()
            loop.close()

    async def _wait_for_termination(self, main: asyncio.Task[Any]) -> None:
        while not (main.done() or self.schedule.finished or self._loop.termination.reason):
            await asyncio.wait([main], timeout=_POLL_SECONDS)

    async def _clean_up_run(self) -> None:
        self._loop.set_exception_handler(lambda loop, context: None)
        for _ in range(3):
            if pending := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in pending:
                    task.cancel()
                await asyncio.wait(pending, timeout=_GRACE_SECONDS / 10)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            leak_reference(task)
        await self.runtime.close()
        await self._loop.shutdown_asyncgens()
        await self._loop.close_subprocesses(_GRACE_SECONDS / 2)
