"""The mutable state of a run in progress: its clock, step count and trace."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

from retrylab.core.execution.debug_info import DebugInfo
from retrylab.core.execution.diagnosis import diagnose_step_limit
from retrylab.core.execution.termination import Termination
from retrylab.core.faults.injector import Injector
from retrylab.core.faults.plan import Step
from retrylab.core.trace import E, EffectEvent, Event

MAX_STEPS = 10_000


@runtime_checkable
class RunLoop(Protocol):
    """The event loop interface that a run requires."""

    virtual: bool
    termination: Termination

    def time(self) -> float: ...

    def schedule_at(self, when: float, callback: Callable[..., object], *args: Any) -> None:
        """Call `callback` at loop time `when`. No process owns the timer, so a crash or a stall
        does not affect it.
        """

    def create_future(self) -> asyncio.Future[Any]: ...


def reject_inside_simulation(function_name: str) -> None:
    """Halt the enclosing simulated run, if there is one, because it called `function_name`."""
    with suppress(RuntimeError):
        loop = asyncio.get_running_loop()
        if isinstance(loop, RunLoop) and loop.virtual:
            loop.termination.halt_run(
                "unsupported", f"{function_name} cannot be called inside a scenario."
            )


class Schedule:
    """One run in progress: records events, counts steps and schedules timers."""

    def __init__(
        self, loop: RunLoop, injector: Injector, max_steps: int, debug_info: DebugInfo | None = None
    ) -> None:
        self.loop, self.termination, self.injector = loop, loop.termination, injector
        self.trace: list[Event] = []
        self.step_count, self.max_steps = 0, max_steps
        self.finished = False
        self.debug_info = debug_info
        if debug_info:
            injector.on_reach = self._record_site
        self._start_time = loop.time()
        self.faults_end_at = self._start_time
        """The loop time at which the last delayed request arrives or the last process recovers."""
        self._untraced_commands: list[object] = []
        self._effect_counts: Counter[str] = Counter()

    @property
    def now(self) -> float:
        """Return the seconds since the start of the run, rounded to microseconds."""
        # Faster than round(x, 6), which converts through a decimal string.
        return round((self.loop.time() - self._start_time) * 1e6) / 1e6

    def record_event(
        self,
        event_class: type[E],
        lane: str,
        text: str,
        to: str | None = None,
        fault: str | None = None,
        data: dict[str, Any] | None = None,
    ) -> E:
        """Create and return an `event_class` event. Append it to the trace unless the run has
        finished.
        """
        event = event_class(self.now, event_class.KIND, lane, text, to, fault, data or {})
        if not self.finished:
            self.trace.append(event)
            if self.debug_info:
                self.debug_info.annotate_last_event(self.trace, self.termination)
        return event

    def _record_site(self, step: Step) -> None:
        if self.debug_info:
            self.debug_info.site_positions.append((len(self.trace), self.now))
            self.debug_info.pending_steps += (step,)

    def set_pending_steps(self, steps: tuple[Step, ...]) -> None:
        """Assign `steps` to the next event, replacing the most recently reached steps."""
        if self.debug_info:
            self.debug_info.pending_steps = steps

    def record_effect(self, lane: str, name: str, data: dict[str, Any]) -> int:
        """Record the effect `name` with `data` on `lane`, and return the run's count for `name`."""
        self.record_event(EffectEvent, lane, name, data=data)
        self.injector.reset_repeat_counts()
        self._effect_counts[name] += 1
        return self._effect_counts[name]

    def call_later(self, seconds: float, callback: Callable[..., object], *args: Any) -> None:
        """Call `callback` after `seconds`, on a timer that no process owns."""
        self.loop.schedule_at(self.loop.time() + seconds, callback, *args)

    async def sleep_without_owner(self, seconds: float) -> None:
        """Sleep for `seconds` on an unowned timer, since a blocking call suspends its process's
        timers.
        """
        timer_done = self.loop.create_future()

        def wake_sleeper() -> None:
            if not timer_done.done():
                timer_done.set_result(None)

        self.call_later(seconds, wake_sleeper)
        await timer_done

    def call_later_before_settle(
        self, seconds: float, callback: Callable[..., object], *args: Any
    ) -> float:
        """Call `callback` after `seconds`, make `settle` wait for it, and return its due time."""
        due = self.loop.time() + seconds
        self.faults_end_at = max(self.faults_end_at, due)
        self.loop.schedule_at(due, callback, *args)
        return due

    async def count_step(self, untraced_command: bytes = b"") -> None:
        """Count one step. Never return if the run has finished or has reached `max_steps`.

        `untraced_command` is a Redis command of the scenario itself, which produces no event.
        """
        if untraced_command:
            self._untraced_commands.append(hash(untraced_command))
        if self.step_count < self.max_steps and not self.finished:
            self.step_count += 1
            return
        if not self.finished:
            stack = self.termination.get_stack()
            self.termination.request_stop(
                *diagnose_step_limit(
                    self.trace, self._untraced_commands, self.step_count, self.now, stack
                )
            )
        await self.wait_forever()

    def wait_forever(self) -> asyncio.Future[None]:
        return self.loop.create_future()

    def mark_finished(self) -> None:
        """Mark the run as finished. Later activity is cleanup and is not recorded."""
        self.finished = True
