"""The result types of `run` and `explore`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from retrylab.core.execution.sql_tables import DatabaseState
from retrylab.core.execution.termination import NO_VERDICT_CAUSES, Cause, Status
from retrylab.core.faults.injector import Site, pin_plan
from retrylab.core.faults.plan import START_STEP, Fault, Plan, Step
from retrylab.core.trace import (
    Event,
    RedisWrite,
    RequestEvent,
    SourceLocation,
    Violation,
    filter_effects,
    filter_requests,
    format_count,
)


def _import_cards() -> ModuleType:
    # An import from a higher layer is lazy, and only lets a result display itself.
    from retrylab.views import cards

    return cards


class _Displayable:
    """A mixin that renders a result as text, and as HTML in a notebook."""

    def __repr__(self) -> str:
        return str(_import_cards().format_result(self))

    def _repr_html_(self) -> str:
        return str(_import_cards().render_result(self))


@dataclass(repr=False)
class Run(_Displayable):
    """The result of running one schedule. It displays as a sequence diagram."""

    plan: Plan
    """The faults that were injected. Pass it to `run` to reproduce this run."""
    trace: list[Event]
    cause: Cause | None = None
    """The reason that the run did not hold, or None if it held."""
    message: str = ""
    value: Any = None
    """The scenario's return value."""
    output: str = ""
    """The text that the code printed."""
    error: str | None = None
    """The class name of the exception that ended the scenario."""
    traceback: str = ""
    unreached: tuple[Fault, ...] = ()
    """The planned faults that were never injected. Possible only with `strict=False`."""
    sites: list[Site] = field(default_factory=list)
    scenario: str = "scenario"
    live: str = ""
    """The Redis server of a live run: "redis-server 7.0.15" or "fakeredis's TCP server"."""
    site_positions: list[tuple[int, float]] = field(default_factory=list)
    """The trace length and the virtual time at which each site was reached."""
    writes: list[RedisWrite] | None = None
    """The changes to Redis, or None if none were being recorded."""
    where: SourceLocation | None = None
    """The line of user code at which the assertion failed or the exception was raised."""
    stacks: dict[Step, tuple[SourceLocation, ...]] = field(default_factory=dict)
    """The user's call stack at each step, outermost frame first."""
    duration: float = 0
    """The time in seconds at which the run ended."""
    database_states: list[DatabaseState] = field(default_factory=list)
    """The rows of the SQL databases after each change, if they were being recorded."""

    @property
    def ok(self) -> bool:
        return self.cause is None

    @property
    def status(self) -> Status:
        if self.ok:
            return "held"
        return "no verdict" if self.cause in NO_VERDICT_CAUSES else "broke"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def steps(self) -> list[Step]:
        """Return the steps where a fault could be injected, in order, except process starts."""
        return [site.step for site in self.sites if site.kinds and site.step.what != START_STEP]

    @property
    def pinned(self) -> Plan:
        """Return `plan` with each Redis step identified by its key, for use in a regression test.

        Each fault then targets the same command even if the code adds a command on another key.
        """
        return pin_plan(self.plan, self.sites)

    def effects(self, name: str | None = None) -> list[Event]:
        """Return the effects called `name`, or all effects, oldest first."""
        return filter_effects(self.trace, name)

    def requests(self, service: str | None = None) -> list[RequestEvent]:
        """Return the requests to `service`, or all requests, oldest first."""
        return filter_requests(self.trace, service)


class DeferredViolation(Violation):
    """A `Violation` whose event `find_event` finds in the debug info of the finished run."""

    def __init__(self, message: str, find_event: Callable[[Run], Event | None]) -> None:
        super().__init__(message)
        self.find_event = find_event


def get_index_after_last_fault(run: Run) -> int:
    """Return the index of the first site in `run.sites` after the last injected fault."""
    steps = [site.step for site in run.sites]
    return steps.index(run.plan.faults[-1].step) + 1 if run.plan else 0


@dataclass(repr=False)
class Counterexample(Run):
    """A failing run that a search found.

    Unlike other failing runs it is truthy, so that `if result.counterexample:` tests for its
    presence.
    """

    also: list[Plan] = field(default_factory=list)
    """The other plans with the same number of faults that caused the same failure."""

    def __bool__(self) -> bool:
        return True


@dataclass(frozen=True)
class Coverage:
    """The schedules that a search ran, and the limitations of its verdict."""

    schedule_count: int
    max_faults: int
    bounds: tuple[str, ...]
    """A description of each bound on the faults, such as "a stall lasts 10 s"."""
    has_effects: bool
    """Whether any run recorded an effect or committed an SQL transaction."""
    handler_errors: dict[str, str]
    """The first exception of each service in which every handler raised."""
    longest_plan: Plan
    """The plan of the run with the most requests, and of those the most events."""

    def format_summary(self, *, report_missing_effects: bool = True) -> str:
        """Return text such as "all 11 schedules of up to 1 fault (a stall lasts 10 s)".

        If `report_missing_effects` is false, omit the note that no run had an effect.
        """
        if self.schedule_count == 1:
            schedules = "the 1 schedule"
        else:
            schedules = f"all {self.schedule_count:,} schedules"
        summary = f"{schedules} of up to {format_count(self.max_faults, 'fault')}"
        notes = list(self.bounds)
        if report_missing_effects and not self.has_effects:
            notes.append("no run called process.effect or committed SQL")
        notes += [
            f"every handler of {service} raised, the first with {error}"
            for service, error in self.handler_errors.items()
        ]
        return f"{summary} ({'; '.join(notes)})" if notes else summary


@dataclass(repr=False)
class Exploration(_Displayable):
    """The result of `explore`: the verdict of a search and its counterexamples."""

    ok: bool
    """True only if every schedule within the bounds was run, and held or was allowed."""
    schedules: int
    message: str
    counterexample: Run | None = None
    """A failing run with the fewest faults, or None if the search held or has no verdict."""
    counterexamples: list[Run] = field(default_factory=list)
    """With `keep_going`, a minimal run for each distinct failure. Otherwise only the first."""
    allowed: list[Run] = field(default_factory=list)
    """A minimal run for each failure that `allow` accepted."""
    unmatched: list[Plan] = field(default_factory=list)
    """The entries of `allow` that matched no failure."""
    coverage: Coverage | None = field(default=None, kw_only=True)
    """The schedules that were run, or None if the scenario is nondeterministic."""
    display_as_list: bool = False
    """Whether the result is displayed as a list of failures."""
    replay: Callable[[Plan], Run] | None = field(default=None, kw_only=True, compare=False)
    """Runs the scenario under a plan, for the viewer of a list of failures."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"replay": None}  # The scenario may not be picklable.

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Return a MIME bundle that adds the viewer to a list of failures in a notebook."""
        if not (self.replay and "ipykernel" in sys.modules):
            return {}
        from retrylab.views.failure_viewer import FailureViewer  # It loads the widget libraries.

        return FailureViewer(self)._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    @property
    def status(self) -> Status:
        if self.ok:
            return "held"
        return "broke" if self.counterexample else "no verdict"

    def __bool__(self) -> bool:
        return self.ok
