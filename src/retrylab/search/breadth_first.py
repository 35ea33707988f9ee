"""Breadth-first generation of plans, and aggregation of their runs into a verdict.

This module does no I/O: a `PlanExecutor` runs the plans.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice, tee, zip_longest
from typing import Protocol

from retrylab.core.faults.injector import Site
from retrylab.core.faults.plan import DEFAULT_SECONDS, Fault, Plan
from retrylab.core.results import Coverage, Exploration, Run, get_index_after_last_fault
from retrylab.core.trace import ExceptionEvent, ReplyEvent, SqlEvent, filter_events, format_count
from retrylab.search.failures import FailureSet
from retrylab.search.fault_space import FaultSpace

_Child = tuple[Plan, Fault, list[Site], int]
"""A parent plan, the fault to add, the parent's sites, and the index of that fault's site."""

NON_TERMINATING_CAUSES = ("spin", "endless")
"""The causes of runs that had to be aborted, which are too slow to rerun or extend."""
_NONE_FAILED = "None had failed, but that is no verdict. "
_MAX_RETAINED_SITES = 64
"""A longer run is rerun when it is extended. Retaining the sites of every run of a level would take
memory quadratic in the number of steps.
"""


class PlanExecutor(Protocol):
    """Runs the plans of a search."""

    def describe_nondeterminism_causes(self) -> str:
        """Return text to append to a nondeterminism verdict, which names its possible causes."""

    def run_plans(self, plans: Iterable[Plan]) -> Generator[Run]:
        """Yield the run of each of `plans`, in order. The executor may prefetch and run later
        plans.
        """

    def run_plan(self, plan: Plan) -> Run: ...

    def rerun_fault_free(self, plan: Plan) -> Iterable[Run]:
        """Rerun the fault-free `plan` in every process where a schedule may have leaked state."""

    def rerun_with_debug_info(self, run: Run) -> Run:
        """Rerun the plan of `run` with debug info enabled, and return the annotated run."""


@dataclass(slots=True)
class _Parent:
    """A plan to extend."""

    plan: Plan
    start_index: int
    """The index of the first site after the plan's last fault."""
    sites: list[Site] | None
    """The sites of the plan's run, or None if there are too many to retain."""
    child_count: int = 0
    """The number of children, if `sites` is None."""
    steps_hash: int = 0
    """The hash of the run's steps, if `sites` is None."""

    def load_sites(self, executor: PlanExecutor) -> list[Site]:
        """Return the sites of the plan's run, rerunning it on `executor` if necessary."""
        if self.sites is not None:
            return self.sites
        sites = executor.run_plan(self.plan).sites
        if _hash_steps(sites) != self.steps_hash:
            raise _make_nondeterminism_error(self.plan, [], sites)
        return sites


def _hash_steps(sites: list[Site]) -> int:
    return hash(tuple(site.step for site in sites))


class _NondeterminismError(Exception):
    """Raised when a rerun differs from the original run. Its message becomes the verdict."""


@dataclass
class BreadthFirstSearch:
    """Runs all plans with no fault, then all with one fault, and so on up to `max_faults`."""

    max_faults: int
    fault_space: FaultSpace
    seed: int
    max_schedules: int
    keep_going: bool = False
    allow: dict[Plan, str] = field(default_factory=dict)
    """Maps each plan whose failure is allowed to text that the failure's message must contain."""
    on_progress: Callable[[int, int, int], None] = lambda *progress: None
    """Called after each run with `schedule_count`, `total_schedules` and `level`."""
    schedule_count: int = 0
    level: int = 0
    """The number of faults in the plans that are currently being run."""
    total_schedules: int = 1
    """The number of schedules in all levels up to and including the current one."""
    _incomplete_reason: str = ""
    """A description of the first limit that made the search incomplete, or ""."""
    _schedule_numbers: dict[Plan, int] = field(default_factory=dict)
    """The schedule number of each failing plan."""
    _caveats: dict[str, None] = field(default_factory=dict)
    _any_effect: bool = False
    _longest_plan: Plan = field(default_factory=Plan)
    _longest_run_size: tuple[int, int] = (0, 0)
    """The request count and the event count of the run of `_longest_plan`."""
    _first_errors: dict[str, str] = field(default_factory=dict)
    """The first handler exception of each service."""
    _working_services: set[str] = field(default_factory=set)
    """The services in which at least one handler has returned."""

    def run_search(self, executor: PlanExecutor) -> Exploration:
        """Run the search on `executor`, and return its verdict."""
        try:
            return self._search_levels(executor)
        except _NondeterminismError as error:
            message = f"{error}{executor.describe_nondeterminism_causes()}"
            return Exploration(False, self.schedule_count, message)

    def _search_levels(self, executor: PlanExecutor) -> Exploration:
        parents: list[_Parent] = []
        for level in self._iter_levels(parents, executor):
            for run in self._run_level(level, executor):
                if self.schedule_count == 1:
                    fault_free_run = run
                    self.fault_space.fault_free_seconds = run.duration
                    failures = FailureSet(fault_free_run)
                    self._register_allowed_failures(failures, executor)
                if self.fault_space.check_step_budget_exhausted(run):
                    continue
                if self.fault_space.check_scenario_timed_out(run):
                    continue
                if run.status == "no verdict":
                    schedule = f"schedule {self.schedule_count:,}, under '{run.plan}'"
                    self._mark_search_incomplete(f"No verdict in {schedule}: {run.message}")
                    if self.keep_going:
                        continue
                    break
                if not run.ok and not failures.has_parent_symptom(run):
                    rerun = executor.rerun_with_debug_info(run)
                    _require_same_run(run, rerun, run.message)
                    # A short lease stall runs after the default stall, and may repeat its failure.
                    is_lease_stall = any(map(self.fault_space.is_lease_stall, run.plan))
                    failures.add_run(rerun, DEFAULT_SECONDS if is_lease_stall else 0)
                    if not self.keep_going and not self.allow:
                        break
                self._record_activity(run)
                self._update_longest_plan(run)
                if run.plan and self.fault_space.is_single_fault(run.plan.faults[-1]):
                    continue
                # Failing runs are extended too: one more fault can cause a different failure.
                if self.level < self.max_faults and run.cause in NON_TERMINATING_CAUSES:
                    self._caveats["no fault was added to a run that never ended"] = None
                elif self.level < self.max_faults:
                    parents.append(self._create_parent(run))
            # Checked per level: only a complete level shows which runs an allowed failure covers.
            should_stop = self._incomplete_reason or failures.list_runs(allowed=False)
            if should_stop and not self.keep_going:
                break
        if self.fault_space.incomplete_reason:
            self._mark_search_incomplete(_NONE_FAILED + self.fault_space.incomplete_reason)
        self._check_for_leaked_state(fault_free_run, failures, executor)
        return self._build_exploration(failures)

    def _mark_search_incomplete(self, reason: str) -> None:
        """Set the search's incompleteness reason to `reason`, unless a reason is already set."""
        self._incomplete_reason = self._incomplete_reason or reason

    def _check_for_leaked_state(
        self, fault_free_run: Run, failures: FailureSet, executor: PlanExecutor
    ) -> None:
        """Rerun the plan of `fault_free_run`, and raise `_NondeterminismError` if the runs differ.

        Rerunning only `failures` is insufficient: leaked state can reproduce the same failure.
        """
        failing_runs = failures.list_runs(allowed=False)
        has_verdict = failing_runs or not self._incomplete_reason
        if has_verdict and fault_free_run.cause not in NON_TERMINATING_CAUSES:
            failure_message = failing_runs[0].message if failing_runs else ""
            for rerun in executor.rerun_fault_free(fault_free_run.plan):
                _require_same_run(fault_free_run, rerun, failure_message)

    def _run_level(
        self, level: Iterator[tuple[Plan, list[Site]]], executor: PlanExecutor
    ) -> Iterator[Run]:
        """Run the plans of `level` within `max_schedules`, check each for determinism, and yield
        it.
        """
        expected, submitted = tee(islice(level, self.max_schedules - self.schedule_count))
        with closing(executor.run_plans(plan for plan, _ in submitted)) as runs:
            for (plan, expected_sites), run in zip(expected, runs, strict=True):
                if plan and not self.fault_space.mark_fault_tried(plan.faults[-1]):
                    # The plan was prefetched before its duration was found to exceed max_steps.
                    continue
                self.schedule_count += 1
                self.on_progress(self.schedule_count, self.total_schedules, self.level)
                if run.status == "no verdict":
                    run.plan = plan
                elif run.unreached or run.sites[: len(expected_sites)] != expected_sites:
                    raise _make_nondeterminism_error(plan, expected_sites, run.sites)
                elif not run.ok:
                    self._schedule_numbers[run.plan] = self.schedule_count
                yield run
        if next(level, None):
            budget = format_count(self.max_schedules, "schedule")
            faults = format_count(self.level, "fault")
            self._mark_search_incomplete(
                f"Stopped at the budget of {budget}, before all schedules with {faults} had run. "
                f"{_NONE_FAILED}Raise max_schedules, or make the search smaller."
            )

    def _register_allowed_failures(self, failures: FailureSet, executor: PlanExecutor) -> None:
        """Run each plan in `allow` on `executor`, and register its failure in `failures` as
        allowed.
        """
        for entry, expected_text in self.allow.items():
            run = executor.run_plan(Plan(entry.faults, self.seed))
            if run.status == "broke" and not run.unreached and expected_text in run.message:
                failures.allow_failure(entry, executor.rerun_with_debug_info(run))

    def _create_parent(self, run: Run) -> _Parent:
        parent = _Parent(run.plan, get_index_after_last_fault(run), run.sites)
        # The fault-free run is retained anyway.
        if run.plan and len(run.sites) > _MAX_RETAINED_SITES:
            parent.child_count = self._count_children(parent)
            parent.sites, parent.steps_hash = None, _hash_steps(run.sites)
        return parent

    def _count_children(self, parent: _Parent) -> int:
        if parent.sites is None:
            return parent.child_count
        return sum(map(self.fault_space.count_faults, parent.sites[parent.start_index :]))

    def _iter_levels(
        self, parents: list[_Parent], executor: PlanExecutor
    ) -> Iterator[Iterator[tuple[Plan, list[Site]]]]:
        """Yield the plans with no fault, then those with one fault, and so on.

        Each plan is paired with the sites that its run must begin with. The caller appends the
        parents of the next level to `parents`.
        """
        yield iter([(Plan((), self.seed), [])])
        while parents:
            level = parents.copy()
            parents.clear()
            self.level += 1
            level_size = sum(map(self._count_children, level))
            self.total_schedules = self.schedule_count + level_size
            yield self._extend_plans(level, executor)

    def _extend_plans(
        self, level: list[_Parent], executor: PlanExecutor
    ) -> Iterator[tuple[Plan, list[Site]]]:
        """Yield each plan of `level` extended by one fault that follows its last fault."""
        for plan, fault, sites, index in self._order_children(level, executor):
            if self.fault_space.is_fault_runnable(fault):
                yield Plan((*plan, fault), self.seed), sites[: index + 1]

    def _order_children(self, level: list[_Parent], executor: PlanExecutor) -> Iterator[_Child]:
        """Yield the children of the plans in `level`, ordered by `FaultSpace.get_sort_key`."""
        deferred_parents: defaultdict[float, list[_Parent]] = defaultdict(list)
        for parent in level:
            deferred_keys = set()
            for key, child in self._iter_children(parent, executor):
                if key:
                    deferred_keys.add(key)
                else:
                    yield child
            for key in deferred_keys:
                deferred_parents[key].append(parent)
        for deferred_key in sorted(deferred_parents):
            for parent in deferred_parents[deferred_key]:
                children = self._iter_children(parent, executor)
                yield from (child for key, child in children if key == deferred_key)

    def _iter_children(
        self, parent: _Parent, executor: PlanExecutor
    ) -> Iterator[tuple[float, _Child]]:
        """Yield each child of `parent` in the order of its sites, with its sort key."""
        if parent.sites is None and not parent.child_count:
            return
        sites = parent.load_sites(executor)
        for index in range(parent.start_index, len(sites)):
            for fault in self.fault_space.list_faults(sites[index]):
                yield self.fault_space.get_sort_key(fault), (parent.plan, fault, sites, index)

    def _update_longest_plan(self, run: Run) -> None:
        size = (len(run.requests()), len(run.trace))
        if size > self._longest_run_size:
            self._longest_plan, self._longest_run_size = run.plan, size

    def _record_activity(self, run: Run) -> None:
        """Record whether `run` had an effect, and in which services a handler returned.

        An invariant holds vacuously if no effect occurs or no handler returns, so the verdict
        reports that case.
        """
        if not self._any_effect:
            has_commit = any(event.committed for event in filter_events(run.trace, SqlEvent))
            self._any_effect = has_commit or bool(run.effects())
        service_by_lane = {
            request.to: request.service
            for request in run.requests()
            if request.service not in self._working_services
        }
        for lane, service in service_by_lane.items():
            lane_events = [event for event in run.trace if event.lane == lane]
            exceptions = filter_events(lane_events, ExceptionEvent)
            responses = filter_events(lane_events, ReplyEvent)
            handler_response_count = sum(not response.gateway for response in responses)
            if handler_response_count > len(exceptions):
                self._working_services.add(service)
            elif exceptions:
                self._first_errors.setdefault(service, exceptions[0].message)

    def _build_exploration(self, failures: FailureSet) -> Exploration:
        failing_runs = failures.list_runs(allowed=False)
        if not self.keep_going:
            failing_runs = failing_runs[:1]
        allowed = failures.list_runs(allowed=True)
        # A search that stopped early may not have reached the failure of an `allow` entry.
        is_complete = not self._incomplete_reason and (self.keep_going or not failing_runs)
        matched = failures.get_matched_entries()
        unmatched = [entry for entry in self.allow if is_complete and entry not in matched]
        lines = [self._format_verdict(failing_runs, len(allowed))]
        if is_complete and self.max_faults:
            lines += self.fault_space.describe_untried_faults()
        lines += [f"Allowed, under `{run.pinned}`: {run.message}" for run in allowed]
        lines += [f"`{entry}` is in `allow`, but matches no failure." for entry in unmatched]
        return Exploration(
            ok=not failing_runs and not self._incomplete_reason,
            schedules=self.schedule_count,
            message="\n".join(lines),
            counterexample=failing_runs[0] if failing_runs else None,
            counterexamples=failing_runs,
            allowed=allowed,
            unmatched=unmatched,
            coverage=self._build_coverage(),
            display_as_list=self.keep_going and bool(failing_runs),
        )

    def _format_verdict(self, failing_runs: list[Run], allowed_count: int) -> str:
        """Return the first line of the exploration's message."""
        coverage = self._build_coverage().format_summary()
        if failing_runs and self.keep_going:
            failures = format_count(len(failing_runs), "distinct failure")
            if not self._incomplete_reason:
                return f"Found {failures} in {coverage}."
            schedules = format_count(self.schedule_count, "schedule")
            reason = self._incomplete_reason.replace(_NONE_FAILED, "")
            return f"Found {failures} in {schedules}, and there may be more. {reason}"
        if failing_runs:
            run = failing_runs[0]
            number = self._schedule_numbers[run.plan]
            faults = format_count(len(run.plan), "fault") if run.plan else "no fault at all"
            return f"Broke in schedule {number:,}, with {faults}: {run.message}"
        if self._incomplete_reason and allowed_count:
            return self._incomplete_reason.replace("None had", "No other had")
        if self._incomplete_reason:
            return self._incomplete_reason
        if allowed_count:
            allowed = format_count(allowed_count, "allowed failure")
            return f"Held in {coverage}, but for {allowed}."
        return f"Held in {coverage}."

    def _build_coverage(self) -> Coverage:
        bounds = self.fault_space.describe_bounds(self.max_faults)
        handler_errors = {
            service: error
            for service, error in self._first_errors.items()
            if service not in self._working_services
        }
        return Coverage(
            schedule_count=self.schedule_count,
            max_faults=self.max_faults,
            bounds=(*bounds, *self._caveats),
            has_effects=self._any_effect,
            handler_errors=handler_errors,
            longest_plan=self._longest_plan,
        )


def _require_same_run(run: Run, rerun: Run, failure: str) -> None:
    """Raise `_NondeterminismError` unless `rerun` has the cause, sites and effects of `run`."""
    if rerun.cause == "unsupported":
        message = f"No verdict in a rerun, under '{run.plan}': {rerun.message}"
        raise _NondeterminismError(
            f"{message} One run failed with: {failure}" if failure else message
        )
    effects = [effect.text for effect in run.effects()]
    rerun_effects = [effect.text for effect in rerun.effects()]
    if (rerun.cause, rerun.sites, rerun_effects) != (run.cause, run.sites, effects):
        raise _make_nondeterminism_error(run.plan, run.sites, rerun.sites, failure)


def _make_nondeterminism_error(
    plan: Plan, expected_sites: list[Site], actual_sites: list[Site], failure: str = ""
) -> Exception:
    """Return an error that names the first step at which `actual_sites` diverged."""
    difference = "behaved differently from an earlier run"
    for expected, actual in zip_longest(expected_sites, actual_sites[: len(expected_sites)]):
        if not actual or actual.step != expected.step:
            reached = f"`{actual.step}`" if actual else "its end"
            difference = f"reached {reached} instead of `{expected.step}`"
            break
    message = (
        f"This code does not replay the same way, so there is no verdict: under '{plan}' it "
        f"{difference}. Look for state that outlives a run (a module-level variable, a "
        "file), a real thread, or id() and hash(). Create state inside make_app or main, or pass "
        "the code as an import string, which starts a new process each time."
    )
    if failure:
        message += f" One run failed with: {failure}"
    return _NondeterminismError(message)
