"""Rerun a plan under more seeds, because one seed samples each jittered wait only once."""

from __future__ import annotations

from dataclasses import replace

from retrylab.core.execution.schedule import MAX_STEPS
from retrylab.core.faults.injector import mask_random_tokens
from retrylab.core.faults.plan import Plan
from retrylab.core.results import Run
from retrylab.core.world import Scenario
from retrylab.search.executors import InProcessExecutor
from retrylab.sim.runner import Runner

__all__ = ["find_failing_seed"]

# An answer that retries very often gets fewer seeds, so that its check stays fast.
_MAX_EVENTS_PER_SEED = 100
# The fraction of the seeds after which identical runs show that the answer has no jitter.
_JITTER_DETECTION_FRACTION = 0.05


def find_failing_seed(scenario: Scenario, plan: Plan, seeds: range) -> Run | None:
    """Return the first run of `scenario` under `plan` that fails with one of `seeds`, or None.

    The remaining seeds are skipped if the first runs differ only in generated tokens.
    """
    detection_run_count = max(2, round(_JITTER_DETECTION_FRACTION * len(seeds)))
    remaining_event_count = _MAX_EVENTS_PER_SEED * len(seeds)
    timelines = set()
    with Runner(scenario, MAX_STEPS).activate_simulator() as runner:
        for run_count, seed in enumerate(seeds, 1):
            run = runner.run_plan(replace(plan, seed=seed))
            if not run.ok:
                debug_run = InProcessExecutor(runner).rerun_with_debug_info(run)
                return run if debug_run.ok else debug_run
            if run_count <= detection_run_count:
                timelines.add(_get_timeline(run))
            remaining_event_count -= len(run.trace)
            is_deterministic = run_count >= detection_run_count and len(timelines) == 1
            if is_deterministic or remaining_event_count <= 0:
                break
    return None


def _get_timeline(run: Run) -> tuple[tuple[float, str], ...]:
    """Return the time and text of each event of `run`. The text shows a jittered TTL."""
    return tuple((event.time, mask_random_tokens(event.text)) for event in run.trace)
