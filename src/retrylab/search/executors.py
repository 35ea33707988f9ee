"""Implementations of `PlanExecutor`: in the calling thread, or on a user's `Executor`."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from itertools import chain, islice

from retrylab.core.execution.debug_info import DebugInfo
from retrylab.core.faults.plan import Plan
from retrylab.core.results import Run
from retrylab.search.breadth_first import NON_TERMINATING_CAUSES
from retrylab.sim.runner import Runner
from retrylab.sim.sql.scratch import Templates

_BATCH_SECONDS = 0.7
"""The target duration of a batch, long enough to amortize the fault-free rerun after it."""
_BATCHES_PER_JOB = 3


class InProcessExecutor:
    """Runs plans in the calling thread, on a runner that is already activated."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def describe_nondeterminism_causes(self) -> str:
        names = ", ".join(f"`{name}`" for name in sorted(self.runner.variables.opaque_names))
        if not names:
            return ""
        return f" These module-level variables may hold such state: {names}."

    def run_plans(self, plans: Iterable[Plan]) -> Generator[Run]:
        yield from map(self.run_plan, plans)

    def run_plan(self, plan: Plan, debug_info: DebugInfo | None = None) -> Run:
        return self.runner.run_plan(plan, None, debug_info)

    def rerun_fault_free(self, plan: Plan) -> Iterable[Run]:
        return [self.run_plan(plan)]

    def rerun_with_debug_info(self, run: Run) -> Run:
        if run.cause in NON_TERMINATING_CAUSES and not run.trace:
            return run
        if run.cause != "spin":
            return self.run_plan(run.plan, DebugInfo())
        # Stop the rerun before the busy loop, to avoid waiting for the watchdog again.
        rerun = self.run_plan(run.plan, DebugInfo(max_events=len(run.trace)))
        run.site_positions = rerun.site_positions
        run.writes = rerun.writes
        run.database_states = rerun.database_states
        run.stacks = rerun.stacks
        for event, rerun_event in zip(run.trace, rerun.trace, strict=False):
            event.where = rerun_event.where
            event.steps = rerun_event.steps
            event.data = event.data or rerun_event.data
        return run


class ParallelExecutor(InProcessExecutor):
    """Submits plans to `executor` in batches, and yields their runs in order.

    Reruns are executed in the calling process. All remaining plans are also executed there once a
    run has tried to change a file outside its own temporary directories, because the workers share
    the file system.
    """

    def __init__(
        self,
        runner: Runner,
        executor: Executor,
        jobs: int,
        run_batch: Callable[[list[Plan]], bytes],
        has_persistent_workers: bool,
    ) -> None:
        super().__init__(runner)
        self._executor, self._jobs, self._run_batch = executor, jobs, run_batch
        self._has_persistent_workers = has_persistent_workers
        self._batch_size = 1
        self._is_serial = self._is_runner_active = False
        self._fault_free_runs: dict[str, Run] = {}
        """Each distinct result of the fault-free reruns that follow the batches."""
        self.abandoned: list[Future[bytes]] = []
        """Batches whose results are no longer needed, but which had already started."""

    def describe_nondeterminism_causes(self) -> str:
        return super().describe_nondeterminism_causes() + (
            " A worker may also reimport your modules, with a different set iteration order and "
            "without this process's monkeypatches: try without jobs or executor."
        )

    def run_plan(self, plan: Plan, debug_info: DebugInfo | None = None) -> Run:
        if self._is_runner_active:
            return super().run_plan(plan, debug_info)
        # Activated per run: a runner that stayed active would block the executor's threads.
        with self.runner.activate_simulator():
            return super().run_plan(plan, debug_info)

    def rerun_fault_free(self, plan: Plan) -> Iterable[Run]:
        return [*self._fault_free_runs.values(), self.run_plan(plan)]

    def _register_templates(self, templates: Templates, plan: Plan) -> None:
        """Pass the `templates` that a worker created for `plan` to all later batches."""
        self.runner.database_templates.update(templates)
        if not self._has_persistent_workers:
            # That worker has dropped its PostgreSQL templates, so create them in this process.
            self.run_plan(plan)

    def _iter_batches(self, plans: Iterator[Plan]) -> Iterator[list[Plan]]:
        """Yield `plans` in batches of up to `_batch_size`.

        The last batches are smaller, to balance the load across the workers.
        """
        buffered: list[Plan] = []
        while True:
            missing_count = max(0, self._batch_size * self._jobs - len(buffered))
            buffered += islice(plans, missing_count)
            if not buffered:
                return
            size_per_job = max(len(buffered) // self._jobs, self._batch_size // 4, 1)
            size = min(self._batch_size, size_per_job)
            yield buffered[:size]
            del buffered[:size]

    def run_plans(self, plans: Iterable[Plan]) -> Generator[Run]:
        if not self._is_serial:
            plans = yield from self._run_on_workers(plans)
        if self._is_serial:
            wait(self.abandoned)
            with self.runner.activate_simulator():
                self._is_runner_active = True
                try:
                    yield from super().run_plans(plans)
                finally:
                    self._is_runner_active = False

    def _run_on_workers(self, plans: Iterable[Plan]) -> Generator[Run, None, Iterable[Plan]]:
        """Yield the runs of `plans` until one changes a shared file. Return the remaining plans."""
        batches = self._iter_batches(iter(plans))
        pending: deque[tuple[list[Plan], Future[bytes]]] = deque()
        try:
            while True:
                free_slots = self._jobs * _BATCHES_PER_JOB - len(pending)
                for batch in islice(batches, free_slots):
                    pending.append((batch, self._executor.submit(self._run_batch, batch)))
                if not pending:
                    return []
                batch, future = pending[0]
                result = pickle.loads(future.result())
                runs, rerun, seconds_per_run, recorded_warnings, templates, self._is_serial = result
                if self._is_serial:
                    return chain(*(batch for batch, _ in pending), chain.from_iterable(batches))
                pending.popleft()
                if templates and not self.runner.database_templates:
                    self._register_templates(templates, batch[0])
                if rerun is not None:
                    effects = [effect.text for effect in rerun.effects()]
                    self._fault_free_runs[repr((rerun.cause, rerun.steps, effects))] = rerun
                remaining = batch[len(runs) :]
                if remaining:
                    future = self._executor.submit(self._run_batch, remaining)
                    pending.appendleft((remaining, future))
                self._batch_size = max(1, int(_BATCH_SECONDS / max(seconds_per_run, 0.001)))
                self.runner.recorded_warnings = recorded_warnings | self.runner.recorded_warnings
                yield from runs
        finally:
            self.abandoned += [future for _, future in pending if not future.cancel()]
