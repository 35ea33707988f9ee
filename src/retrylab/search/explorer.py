"""The entry points: `run` executes one schedule, `explore` every schedule of up to k faults."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from retrylab.core.execution.debug_info import DebugInfo
from retrylab.core.execution.schedule import MAX_STEPS, reject_inside_simulation
from retrylab.core.faults.plan import DEFAULT_SECONDS, DEFAULT_SKEW, Plan, parse_fault_kinds
from retrylab.core.processes.process_tree import count_cpus
from retrylab.core.results import Exploration, Run
from retrylab.core.scenario import coerce_plan, require_faults_reached, shorten_keyboard_interrupt
from retrylab.core.trace import format_count
from retrylab.core.world import Scenario
from retrylab.search.breadth_first import BreadthFirstSearch, PlanExecutor
from retrylab.search.executors import InProcessExecutor
from retrylab.search.fault_space import FaultSpace, Length
from retrylab.search.progress import ProgressLine
from retrylab.sim.runner import Runner

__all__ = ["explore", "run"]


def run(
    scenario: Scenario,
    plan: Plan | str | None = None,
    *,
    strict: bool = True,
    seed: int | None = None,
    rates: Mapping[str, float] | None = None,
    max_steps: int = MAX_STEPS,
    echo: bool = True,
) -> Run:
    """Run `scenario` once, injecting the faults of `plan`.

    A fault that is never reached raises `PlanError`; with `strict=False` it is only listed in
    `unreached`. `rates`, such as {"drop-response": 0.2}, injects faults at random with the given
    probability per step, seeded by `seed`. `echo` writes the code's printed output to stdout.
    """
    plan = coerce_plan(plan)
    if seed is not None:
        plan = replace(plan, seed=seed)
    parse_fault_kinds(rates)
    if rates and ("all" in rates or "basic" in rates):
        raise ValueError(
            "The keys of `rates` must be specific fault kinds, not 'all' or 'basic', "
            f"got {dict(rates)}."
        )
    if rates and not all(0 <= rate <= 1 for rate in rates.values()):
        raise ValueError(f"rates must be probabilities from 0 to 1, got {dict(rates)}.")
    with shorten_keyboard_interrupt(), Runner(scenario, max_steps).activate_simulator() as runner:
        result = runner.run_plan(plan, rates, DebugInfo())
    runner.show_warnings()
    if echo:
        sys.stdout.write(result.output)
    if strict:
        require_faults_reached(result)
    return result


def explore(
    scenario: Scenario,
    max_faults: int = 2,
    *,
    faults: Collection[str] | None = None,
    seed: int = 0,
    delay: Length = DEFAULT_SECONDS,
    stall: Length | None = None,
    slow: Length = DEFAULT_SECONDS,
    skew: Length = DEFAULT_SKEW,
    repeats: int = 3,
    max_schedules: int = 50_000,
    max_steps: int = MAX_STEPS,
    echo: bool = True,
    progress: bool | None = None,
    keep_going: bool = False,
    allow: Iterable[Plan | str] | Mapping[Any, str] | None = None,
    jobs: int | None = None,
    executor: Executor | None = None,
) -> Exploration:
    """Run `scenario` under every schedule of up to `max_faults` faults, fewest faults first.

    By default, the search combines the network faults, `stall` and `crash`. It also tries, each as
    a single fault, `throttle`, `outage`, `cut-response`, `terminate`, `drop-store-request`,
    `drop-store-reply` and, unless `stall` is given, a stall just beyond each lease or timeout of up
    to 15 minutes. `faults="basic"` omits the single faults, and the steps during `settle()`.

    `faults` can also list the fault kinds to combine, or be "all". `delay`, `stall`, `slow` and
    `skew` give the seconds of those faults; "auto" tries durations just beyond each expiry and
    timeout that a run sets. Faults are injected only into the first `repeats` repeats of a polling
    step. A search that reaches `max_schedules` has no verdict. A long search shows its progress in
    a terminal or a notebook.

    `keep_going` lists every distinct failure. `allow` accepts the failure that each of its plans
    causes; as a dict, it accepts a failure only if its message contains the plan's value.

    `jobs` runs the schedules on that many processes. `executor` runs them on its workers instead,
    using up to `jobs` of them. Neither changes the result.
    """
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise ValueError(f"jobs must be a positive integer, got {jobs!r}.")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, got a {type(executor).__name__}. "
            "With Dask, pass client.get_executor()."
        )
    if max_faults < 0:
        raise ValueError(f"max_faults must not be negative, got {max_faults!r}.")
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats!r}.")
    if max_schedules < 1:
        raise ValueError(f"max_schedules must be at least 1, got {max_schedules!r}.")
    stall_length = DEFAULT_SECONDS if stall is None else stall
    lengths = {"delay": delay, "stall": stall_length, "slow": slow, "skew": skew}
    adds_lease_stalls = faults is None and stall is None
    fault_space = FaultSpace(faults, lengths, repeats, adds_lease_stalls=adds_lease_stalls)
    search = BreadthFirstSearch(
        max_faults, fault_space, seed, max_schedules, keep_going, _parse_allowed_failures(allow)
    )
    runner = Runner(scenario, max_steps)
    progress_line = ProgressLine(progress)
    search.on_progress = progress_line.show_schedule_count
    with (
        shorten_keyboard_interrupt(
            lambda: f"after {format_count(search.schedule_count, 'schedule')}"
        ),
        _open_plan_executor(runner, jobs, executor) as plan_executor,
    ):
        try:
            result = search.run_search(plan_executor)
        finally:
            progress_line.clear_line()
    runner.show_warnings()
    if result.display_as_list:
        result.replay = partial(run, scenario, strict=False, max_steps=max_steps, echo=False)
    if echo and result.counterexample:
        sys.stdout.write(result.counterexample.output)
    # Also emit a warning, because a passing test does not print its verdict.
    for entry in result.unmatched:
        warnings.warn(f"'{entry}' is in `allow`, but matches no failure.", stacklevel=2)
    return result


def _parse_allowed_failures(
    allow: Iterable[Plan | str] | Mapping[Any, str] | None,
) -> dict[Plan, str]:
    """Return `allow` as a dict from each plan to the text that its failure message must contain."""
    if allow is None:
        return {}
    if isinstance(allow, Mapping):
        if not all(isinstance(text, str) for text in allow.values()):
            raise TypeError(
                "The values of `allow` must be strings (substrings of the failure messages), "
                f"got {list(allow.values())!r}."
            )
        return {coerce_plan(entry): text for entry, text in allow.items()}
    entries = [allow] if isinstance(allow, Plan | str) else allow
    return {coerce_plan(entry): "" for entry in entries}


@contextmanager
def _open_plan_executor(
    runner: Runner, jobs: int | None, executor: Executor | None
) -> Iterator[PlanExecutor]:
    """Yield an in-process executor for a single job, and a parallel executor otherwise."""
    if executor is None and jobs in (None, 1):
        with runner.activate_simulator():
            yield InProcessExecutor(runner)
        return
    from retrylab.search import workers  # Imported lazily, because most searches are not parallel.

    reject_inside_simulation("explore()")
    with workers.open_parallel_executor(runner, jobs or count_cpus(), executor) as plan_executor:
        yield plan_executor
