"""Supervision of processes: applies process faults, and restarts a process after a crash."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Collection, Hashable
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, Protocol, TypeVar

from retrylab.core.execution.schedule import Schedule
from retrylab.core.faults.injector import make_step_name
from retrylab.core.faults.plan import (
    FAULTS,
    PROCESS_FAULTS,
    START_STEP,
    STORE_CONNECTION_FAULTS,
    Fault,
    filter_kinds,
    parse_fault_kinds,
    validate_plan_name,
)
from retrylab.core.faults.store_errors import is_connection_error
from retrylab.core.trace import (
    CancelEvent,
    CrashEvent,
    Event,
    ExceptionEvent,
    NoteEvent,
    RestartEvent,
    SkewEvent,
    SlowEvent,
    StallEvent,
    StepEvent,
    TerminateEvent,
    WakeEvent,
    format_duration,
)

RESTART_SECONDS = 0.1
GRACE_SECONDS = 10.0
"""The time between SIGTERM and SIGKILL, as with `docker stop`."""
MIDWAY_SECONDS = 0.001
"""The delay of a `cancel midway` fault, which is shorter than any step."""
FAILED_STARTUP_TEXT = "exits: startup failed"
UNHANDLED_SIGTERM_TEXT = "exits: no SIGTERM handler"


CURRENT_INSTANCE: ContextVar[ProcessInstance | None] = ContextVar("current_instance", default=None)
"""The process instance whose code or request is running, or None for the scenario."""


class ProcessHandle(Protocol):
    """The interface for pausing, resuming and terminating a process that a runtime has started."""

    def pause_process(self) -> None: ...

    def resume_process(self) -> None: ...

    def kill_process(self) -> None: ...

    # The following members act on the task that has reached a step. That task takes the step when
    # the method returns.

    @property
    def is_task_cancellable(self) -> bool: ...

    async def cancel_task(self, midway: bool) -> None: ...

    async def delay_task(self, seconds: float) -> None: ...

    async def deliver_sigterm(self) -> None:
        """Deliver SIGTERM to the process.

        The runtime calls `ProcessInstance.stop_process` once the process has exited.
        """


H = TypeVar("H", bound=ProcessHandle)


class Supervisor(Generic[H]):
    """Starts a process, and restarts it after each crash."""

    def __init__(
        self,
        schedule: Schedule,
        plan_name: str,
        name: str,
        faults: Collection[str] | None,
        launch: Callable[[ProcessInstance], H],
    ) -> None:
        validate_plan_name(plan_name)
        self.schedule, self.faults, self._launch = schedule, parse_fault_kinds(faults), launch
        self.plan_name = plan_name
        """The name of the process in a plan, such as "shop"."""
        self.name = name
        """The lane of the process, such as "shop-2"."""
        self.starts = 0
        self.restart_at: float | None = None
        self.skew = 0.0
        """The offset of the process's wall clock in seconds. It persists across restarts."""
        self._start_process()

    def _start_process(self) -> None:
        self.starts += 1
        self.restart_at = None
        if not self.skew:
            self._inject_clock_skew()
        self.current = ProcessInstance(self)
        self.handle = self._launch(self.current)

    def _inject_clock_skew(self) -> None:
        kinds, explicit = filter_kinds(("skew",), self.faults), self.faults is not None
        if fault := self.schedule.injector.reach_step(
            self.plan_name, START_STEP, kinds, None, explicit
        ):
            self.skew = fault.seconds
            text = f"starts with its clock {format_duration(self.skew)} ahead"
            self.schedule.record_event(SkewEvent, self.name, text, fault="skew")
        if self.schedule.injector.active:
            self.schedule.injector.sites[-1].lane = self.name
        self.schedule.set_pending_steps(())

    def crash_process(self, text: str, fault: str | None, restart: bool) -> None:
        """Record a crash event, end the current instance, and schedule a restart if `restart`."""
        self.schedule.record_event(CrashEvent, self.name, text, fault=fault)
        self.current.mark_exited()
        for release in self.current.crash_callbacks:
            release()
        if restart:
            self.restart_at = self.schedule.call_later_before_settle(
                RESTART_SECONDS, self._restart_process_if_due
            )

    def _restart_process_if_due(self) -> None:
        if self.restart_at is not None and self.restart_at <= self.schedule.loop.time():
            self.schedule.record_event(RestartEvent, self.name, "restarts, memory empty")
            self._start_process()

    def kill(self, *, restart: bool = True) -> None:
        """Kill the process immediately, as SIGKILL does, and schedule a restart if `restart` is
        true.
        """
        if not self.current.dead:
            self.crash_process("is killed", None, restart)
        elif not restart:
            self.restart_at = None


class ProcessInstance:
    """One lifetime of a process, from its start to its exit, and the steps that it takes."""

    def __init__(self, supervisor: Supervisor[Any]) -> None:
        self.supervisor, self.schedule = supervisor, supervisor.schedule
        self.plan_name, self.name = supervisor.plan_name, supervisor.name
        self.dead = False
        self.stopping = False
        """Whether the process has received SIGTERM."""
        self._cancelled = False
        self._has_lost_store_connection = False
        self._initial_fault_count = len(self.schedule.injector.injected)
        self.crash_callbacks: list[Callable[[], object]] = []
        self.exit_callbacks: list[Callable[[], object]] = []

    @property
    def _handle(self) -> ProcessHandle:
        handle: ProcessHandle = self.supervisor.handle
        return handle

    @property
    def faults_since_start(self) -> list[Fault]:
        """The faults that have been injected into any process since this one started."""
        return self.schedule.injector.injected[self._initial_fault_count :]

    async def reach_step(
        self,
        action: str,
        poll_key: Hashable = None,
        kinds: tuple[str, ...] = PROCESS_FAULTS,
        keys: tuple[str, ...] = (),
    ) -> Fault | None:
        """Record the step `action`, apply the fault planned for it, and return that fault or None.

        This method never returns if the process has exited or crashes at this step.
        """
        schedule, allowed = self.schedule, self.supervisor.faults
        await schedule.count_step()
        if self.dead:
            await schedule.wait_forever()
        # Reply and return steps await nothing, so they cannot be cancelled.
        cancellable = (
            not action.startswith(("reply ", "return")) and self._handle.is_task_cancellable
        )
        kinds = filter_kinds(_list_possible_faults(kinds, cancellable, self.stopping), allowed)
        fault = schedule.injector.reach_step(
            self.plan_name, action, kinds, poll_key, allowed is not None, keys
        )
        if fault:
            await self._apply_fault(fault, action)
            if self.dead:
                await schedule.wait_forever()
            schedule.set_pending_steps((fault.step,))
        return fault

    async def _apply_fault(self, fault: Fault, action: str) -> None:
        schedule, length = self.schedule, format_duration(fault.seconds)

        def record_fault(event_class: type[Event], text: str) -> None:
            schedule.set_pending_steps((fault.step,))
            schedule.record_event(event_class, self.name, text, fault=fault.kind)

        if fault.kind in STORE_CONNECTION_FAULTS:
            self._has_lost_store_connection = True
        match fault.kind:
            case "crash":
                self.supervisor.crash_process(f"crashes before {action}", "crash", restart=True)
            case "stall":
                record_fault(StallEvent, f"stalls {length} before {action}")
                self._handle.pause_process()
                resumed = schedule.loop.create_future()
                schedule.call_later_before_settle(fault.seconds, self._end_stall, resumed)
                await resumed
            case "slow":
                record_fault(SlowEvent, f"one task waits {length} before {action}")
                schedule.call_later_before_settle(fault.seconds, lambda: None)
                await self._handle.delay_task(fault.seconds)
            case "cancel":
                self._cancelled = True
                if fault.midway:
                    text = f"one task is cancelled during {action}"
                    schedule.call_later(MIDWAY_SECONDS, record_fault, CancelEvent, text)
                else:
                    record_fault(CancelEvent, f"one task is cancelled at {action}")
                await self._handle.cancel_task(fault.midway)
            case "terminate":
                record_fault(TerminateEvent, f"gets SIGTERM before {action}")
                self.stopping = True
                kill_text = f"is killed, {format_duration(GRACE_SECONDS)} after SIGTERM"
                schedule.call_later_before_settle(GRACE_SECONDS, self.stop_process, kill_text)
                await self._handle.deliver_sigterm()

    def is_interrupted(self, error: BaseException | None = None) -> bool:
        """Return whether the process received SIGTERM, or `error` results from an injected fault.

        The fault must be a `cancel` or a closed store connection. An interrupted job is rerun.
        """
        if self.stopping or (self._cancelled and isinstance(error, asyncio.CancelledError)):
            return True
        return error is not None and self.is_injected_store_error(error)

    def is_injected_store_error(self, error: BaseException) -> bool:
        """Return whether `error` results from a store connection that a fault closed."""
        if self.schedule.injector.is_graded or not is_connection_error(error):
            return False
        has_store_restarted = any(
            fault.kind == "restart-store" for fault in self.faults_since_start
        )
        return self._has_lost_store_connection or has_store_restarted

    def stop_process(self, text: str = "exits") -> None:
        """End the process after a shutdown request, and schedule its restart."""
        if not self.dead and not self.schedule.finished:
            self.supervisor.crash_process(text, None, restart=True)

    def _end_stall(self, resumed: asyncio.Future[None]) -> None:
        if not self.dead:
            self.schedule.record_event(WakeEvent, self.name, "wakes")
            # Resume the step before overdue timers: a stalled process could not have run them.
            if not resumed.done():
                resumed.set_result(None)
            self._handle.resume_process()

    async def perform_effect(self, name: str, data: dict[str, Any]) -> int:
        await self.reach_step(f"effect {make_step_name(name)}")
        return self.schedule.record_effect(self.name, name, _copy_effect_data(data))

    async def take_step(self, name: str) -> None:
        await self.reach_step(f"step {make_step_name(name)}")
        self.schedule.record_event(StepEvent, self.name, name)

    def record_note(self, text: str) -> None:
        self.schedule.record_event(NoteEvent, self.name, text)

    def record_exception(self, text: str, data: dict[str, Any]) -> None:
        self.schedule.record_event(ExceptionEvent, self.name, text, data=data)

    def mark_exited(self) -> None:
        """Mark the process as exited, kill its remaining tasks, and run `exit_callbacks`."""
        self.dead = True
        self.schedule.set_pending_steps(())  # A return step has no event to consume them.
        self._handle.kill_process()
        for close in self.exit_callbacks:
            close()


@cache
def _list_possible_faults(
    step_kinds: tuple[str, ...], cancellable: bool, stopping: bool
) -> tuple[str, ...]:
    """Return `step_kinds` plus the kinds that apply to any step, in search order."""
    possible = {*step_kinds, "slow"}
    if cancellable:
        possible.add("cancel")
    if not stopping:
        possible.add("terminate")
    return tuple(kind for kind in FAULTS if kind in possible)


def _copy_effect_data(data: dict[str, Any]) -> dict[str, Any]:
    """Deep-copy the containers in `data`, so that later mutation cannot change the trace."""
    return {
        name: copy.deepcopy(value) if isinstance(value, dict | list | set) else value
        for name, value in data.items()
    }
