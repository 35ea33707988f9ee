"""The matrix of steps and fault kinds, computed in batches to keep the kernel responsive."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter

from retrylab.core.faults.plan import FAULTS, Plan, Step
from retrylab.core.results import Run, get_index_after_last_fault
from retrylab.views.fault_options import FaultOptions
from retrylab.views.result_summary import STATUS_STYLES, ResultSummary, summarize_result
from retrylab.views.stepper_data import Json
from retrylab.views.trace_rows import replace_unprintable

MAX_STEPS = 120
BATCH_SECONDS = 0.05
"""A batch ends with the first cell that completes after this many seconds."""
PAUSE_AFTER_SECONDS = 15.0
"""Seconds of computation after which the map pauses until the user resumes it."""


class FaultMap:
    """A matrix in which each cell is a run of the plan `base` plus one fault at a later step."""

    def __init__(self, run_plan: Callable[[Plan], Run], base: Plan, options: FaultOptions) -> None:
        self.base = base
        self._run_plan = run_plan
        self._options = options
        base_run = run_plan(base)
        kinds_by_step = options.get_kinds_by_step(base_run)
        later_steps = [
            s.step
            for s in base_run.sites[get_index_after_last_fault(base_run) :]
            if s.step in kinds_by_step
        ]
        self._kinds_by_step = {step: kinds_by_step[step] for step in later_steps[:MAX_STEPS]}
        self._sites = {site.step: site for site in base_run.sites}
        self._omitted_step_count = len(later_steps) - len(self._kinds_by_step)
        self._base_failed = not base_run.ok
        self._pending_cells = deque(
            (step, kind) for step, kinds in self._kinds_by_step.items() for kind in kinds
        )
        self._cells: dict[tuple[Step, str], Json] = {}
        self._elapsed_seconds = 0.0
        self.paused = False

    def run_batch(self) -> None:
        """Compute pending cells until `BATCH_SECONDS` has elapsed, resuming a paused map."""
        if self.paused:
            self.paused = False
            self._elapsed_seconds = 0.0
        started = perf_counter()
        while self._pending_cells:
            step, kind = self._pending_cells[0]
            for fault in self._sites[step].list_variants(self._options.create_fault(kind, step)):
                plan = Plan((*self.base, fault), self.base.seed)
                status, message = self._evaluate_plan(plan)
                if status != "held":
                    break
            self._cells[self._pending_cells.popleft()] = {
                "ending": status,
                "mark": STATUS_STYLES[status][0],
                "words": replace_unprintable(message[:160]),
                "plan": str(plan),
            }
            if perf_counter() - started > BATCH_SECONDS:
                break
        self._elapsed_seconds += perf_counter() - started
        self.paused = bool(self._pending_cells) and self._elapsed_seconds > PAUSE_AFTER_SECONDS

    def _evaluate_plan(self, plan: Plan) -> ResultSummary:
        try:
            return summarize_result(self._run_plan(plan))
        except Exception as error:  # For example, the worker process of a check timed out.
            return ResultSummary("no verdict", str(error))

    def serialize_cells(self) -> Json:
        """Serialize the map for static/map.js.

        Inapplicable cells are omitted, and pending cells are None.
        """
        return {
            "base": str(self.base) if self.base else "",
            "broken": self._base_failed,
            "kinds": [
                k for k in FAULTS if any(k in kinds for kinds in self._kinds_by_step.values())
            ],
            "steps": [
                {"name": str(step), "cells": {k: self._cells.get((step, k)) for k in kinds}}
                for step, kinds in self._kinds_by_step.items()
            ],
            "leftOut": self._omitted_step_count,
            "due": len(self._pending_cells),
            "paused": self.paused,
        }
