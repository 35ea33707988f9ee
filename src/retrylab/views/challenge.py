"""`open_challenge`: a viewer that checks a scenario without displaying the counterexample."""

from __future__ import annotations

from functools import partial

import ipywidgets as w

from retrylab.core.faults.injector import Site
from retrylab.core.faults.plan import Fault, Plan, get_default_seconds
from retrylab.core.results import Exploration
from retrylab.core.trace import format_count
from retrylab.core.world import Scenario
from retrylab.search.explorer import explore, run
from retrylab.views.cards import render_card
from retrylab.views.fault_options import FaultOptions
from retrylab.views.layout import View, convert_to_view
from retrylab.views.result_summary import DisplayStatus, ResultSummary, summarize_result
from retrylab.views.stepper_data import Json
from retrylab.views.viewer import Viewer
from retrylab.views.widgets import COMPACT_STYLE, create_control_row

_last_plan_by_name: dict[str, Plan] = {}
"""The plan that each scenario's viewer last showed, which a rerun of its cell restores."""


def open_challenge(scenario: Scenario, /, *, max_faults: int = 1) -> ChallengeViewer:
    """Search `scenario` with up to `max_faults` faults, and return a viewer with the verdict.

    The verdict omits the counterexample. Unless the search passes, a checkbox controls the
    visibility of the search button and the fault map, which are initially hidden.
    """
    if max_faults < 1:
        raise ValueError(f"max_faults must be at least 1, got {max_faults!r}.")
    return ChallengeViewer(scenario, max_faults)


class ChallengeViewer(Viewer):
    children: tuple[w.Widget, ...]

    def __init__(self, scenario: Scenario, max_faults: int) -> None:
        name = getattr(scenario, "__name__", "scenario")
        run_search = partial(explore, scenario, max_faults, echo=False, progress=False)
        self.result = run_search()
        status, message = _summarize_without_plan(self.result)
        self._verdict_view = View(render_card(status, message), message)
        self.reveal_checkbox = w.Checkbox(
            self.result.ok,
            description="Show the search button and the fault map",
            indent=False,
            **COMPACT_STYLE,
        )
        breaks_without_faults = self.result.counterexample and not self.result.counterexample.plan
        super().__init__(
            name,
            partial(run, scenario, strict=False, echo=False),
            Plan() if breaks_without_faults else _last_plan_by_name.get(name, Plan()),
            FaultOptions(None, max_faults),
            search=run_search,
            controls=[self.reveal_checkbox],
            control_rows=[create_control_row([self.reveal_checkbox])],
        )
        self.children = (w.HTML(self._verdict_view.html), *self.children)

    def render_snapshot(self) -> View:
        return convert_to_view((self._verdict_view, super().render_snapshot()))

    def _create_fault(self, kind: str, site: Site) -> Fault:
        """Return the fault of `kind` at `site`. For `cut-response`, use the middle chunk."""
        fault = super()._create_fault(kind, site)
        if kind != "cut-response":
            return fault
        return site.list_variants(fault)[site.chunk_count // 2]

    def _build_frame(self, status: DisplayStatus, message: str) -> Json:
        _last_plan_by_name[self._name] = self.plan
        frame = super()._build_frame(status, message)
        frame["meanings"]["cut-response"] = "The response is cut off before the end of its body."
        is_revealed = self.reveal_checkbox.value
        return frame | {"searches": is_revealed, "isMapHidden": not is_revealed}


def _summarize_without_plan(result: Exploration) -> ResultSummary:
    """Return the verdict of `result`, with only the fault count of its counterexample."""
    if result.ok and result.coverage:
        summary = result.coverage.format_summary(report_missing_effects=False)
        return ResultSummary("held", f"Fixed. Held in {summary}.")
    if not result.counterexample:
        return summarize_result(result)
    plan = result.counterexample.plan
    if not plan:
        return ResultSummary("broke", "Not fixed: this code breaks the rule with no faults.")
    instruction = "Find such a plan in the diagram below."
    if any(fault.seconds != get_default_seconds(fault.kind) for fault in plan):
        instruction += " Press Edit to set a duration, as in `stall for 45s at …`."
    return ResultSummary(
        "broke", f"Not fixed: {format_count(len(plan), 'fault')} can break this code. {instruction}"
    )
