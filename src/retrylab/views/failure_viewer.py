"""The list of a `keep_going` search, with a viewer that opens any of its entries."""

from __future__ import annotations

import ipywidgets as w

from retrylab.core.faults.plan import Plan
from retrylab.core.results import Exploration, Run
from retrylab.views.cards import render_card, render_counterexamples
from retrylab.views.fault_options import FaultOptions
from retrylab.views.layout import View, convert_to_view
from retrylab.views.result_summary import summarize_result
from retrylab.views.viewer import Viewer
from retrylab.views.widgets import COMPACT_STYLE, create_control_row


class FailureViewer(Viewer):
    children: tuple[w.Widget, ...]

    def __init__(self, result: Exploration) -> None:
        """Open the first counterexample of `result`, which must have `replay` set."""
        replay, runs = result.replay, result.counterexamples
        assert replay and result.coverage
        self._list_view = convert_to_view(result)
        options = [(f"[{index}] {run.pinned}", run.plan) for index, run in enumerate(runs)]
        self._selector = w.Dropdown(options=options, description="Open", **COMPACT_STYLE)

        def run_plan(plan: Plan) -> Run:
            for run in runs:
                if run.plan == plan:
                    return run
            return replay(plan)

        super().__init__(
            runs[0].scenario,
            run_plan,
            runs[0].plan,
            FaultOptions(None, max(1, result.coverage.max_faults)),
            controls=[self._selector],
            control_rows=[create_control_row([self._selector])],
        )
        verdict_card = w.HTML(render_card(*summarize_result(result)))
        self.children = (verdict_card, *self.children, w.HTML(render_counterexamples(runs)))

    def _render_with_new_settings(self) -> object:
        self.plan = self._selector.value
        return super()._render_with_new_settings()

    def render_snapshot(self) -> View:
        return self._list_view
