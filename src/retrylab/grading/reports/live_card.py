"""A result card with an embedded viewer that reruns the learner's answer on each click."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as w

from retrylab.core.faults.plan import Plan, parse_fault_selection
from retrylab.core.results import Run
from retrylab.grading.exercises.exercise import Case
from retrylab.views.fault_options import FaultOptions
from retrylab.views.layout import View
from retrylab.views.result_summary import DisplayStatus
from retrylab.views.stepper_data import Json
from retrylab.views.viewer import Viewer

_OUT_OF_BOUNDS_MESSAGE = (
    "This case does not try that plan, and the contract may not ask you to survive it."
)
_SINGLE_PLAN_MESSAGE = "This case tries only one plan, and the contract may not cover all these."


class LiveCard(Viewer):
    def __init__(
        self,
        name: str,
        case: Case,
        run: Run,
        replay: Callable[[Plan], Run],
        *,
        top: str,
        bottom: str,
        snapshot: View,
    ) -> None:
        self._case, self._checked_run, self._snapshot = case, run, snapshot
        self._initial_plan = Plan((*run.plan, *run.unreached), run.plan.seed)
        self._top, self._bottom = w.HTML(top), w.HTML(bottom)
        kinds = parse_fault_selection(case.faults or "basic")
        max_faults = max(case.max_faults or 2, len(self._initial_plan))
        options = FaultOptions(kinds, max_faults, {"delay": case.delay, "stall": case.stall})

        def run_plan(plan: Plan) -> Run:
            return run if plan == self._initial_plan else replay(plan)

        super().__init__(name, run_plan, self._initial_plan, options)

    def _get_output_widgets(self) -> list[w.Widget]:
        return [self._top, *super()._get_output_widgets(), self._bottom]

    def render_snapshot(self) -> View:
        return self._snapshot

    def _build_frame(self, kind: DisplayStatus, message: str) -> Json:
        """Build a viewer frame whose `message` describes the displayed run, not the whole check."""
        if self.run is self._checked_run and kind == "broke":
            message = "This is the run that broke it."
        elif self.run is self._checked_run and kind == "held" and self._case.max_faults:
            message = f"Held in this run of the case: {self._case.title}."
        elif kind == "held":
            message = "Held in this one run."
        elif kind == "broke" and not self._is_plan_in_case(self.run.plan):
            message = f"{message}\n{_OUT_OF_BOUNDS_MESSAGE}"
        caveat = "" if self._case.max_faults else _SINGLE_PLAN_MESSAGE
        return super()._build_frame(kind, message) | {
            "opening": str(self._initial_plan),
            "caveat": caveat,
        }

    def _is_plan_in_case(self, plan: Plan) -> bool:
        offered = self._options.get_kinds_by_step(self.run)
        return 0 < self._case.max_faults >= len(plan) and all(
            fault.kind in offered.get(fault.step, ())
            and fault.seconds == self._options.create_fault(fault.kind, fault.step).seconds
            for fault in plan
        )
