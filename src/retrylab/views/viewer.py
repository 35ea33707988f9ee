"""The viewer's Python backend, which edits and runs the plan on requests from the browser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython

from retrylab.core.faults.injector import Site
from retrylab.core.faults.plan import Fault, Plan, PlanError
from retrylab.core.results import Exploration, Run
from retrylab.views import assets
from retrylab.views.cards import render_details, render_text, render_tracebacks
from retrylab.views.comparison import compare_runs
from retrylab.views.diagram import RowBounds
from retrylab.views.fault_map import FaultMap
from retrylab.views.fault_options import FaultOptions, filter_kinds_for_event
from retrylab.views.layout import View, convert_to_view
from retrylab.views.panel import Panel, PanelState, ScriptWidget
from retrylab.views.result_summary import STATUS_STYLES, DisplayStatus, summarize_result
from retrylab.views.stepper_data import Json, build_interactive_data
from retrylab.views.trace_rows import Row, replace_unprintable


class _ViewerScript(ScriptWidget):
    _esm = assets.bundle_scripts("stepper.js", "menu.js", "map.js", "comparison.js", "viewer.js")
    _css = assets.bundle_styles("stepper.css", "viewer.css")


_GATEWAY_FAULTS = ("error-before", "error-after", "throttle", "outage")


class Viewer(Panel):
    """A widget with a run's interactive diagram, its stepper and its fault map.

    `run_plan` must not raise for an unreached fault. The first `Run` that `show` returns is drawn
    as the diagram, and any other content is displayed below it.
    """

    def __init__(
        self,
        name: str,
        run_plan: Callable[[Plan], Run],
        plan: Plan,
        options: FaultOptions,
        *,
        show: Callable[[Run], Any] = lambda run: run,
        search: Callable[[], Exploration] | None = None,
        controls: Sequence[w.Widget] = (),
        control_rows: Sequence[w.Box] = (),
    ) -> None:
        self._name = name
        self._run_plan = run_plan
        self._options = options
        self._show = show
        self._search = search
        self.plan = plan
        self._map: FaultMap | None = None
        self._map_generation = 0
        """Incremented on each change after which the same plan may produce a different run."""
        self._is_comparing = False
        self._execution_count = _get_execution_count()
        state = PanelState()
        self._script = _ViewerScript(state=state.model_id).add_class("retrylab-picture")
        state.on_msg(lambda widget, request, buffers: self.handle_request(request))
        super().__init__(self._render_with_new_settings, controls, control_rows, state)

    def _get_output_widgets(self) -> list[w.Widget]:
        return [self._script, self.output]

    def render_snapshot(self) -> View:
        plan = None if isinstance(self._content, Run) else f"Plan: `{self.plan}`"
        stdout = self.run.output
        stdout_view = View(render_details("Printed", stdout), stdout) if stdout else None
        return convert_to_view((plan, self._content, stdout_view))

    def handle_request(self, request: Json) -> None:
        """Handle `request`, a message from static/viewer.js or static/map.js."""
        if _get_execution_count() != self._execution_count:
            # Another cell ran, and may have redefined a function that the scenario calls.
            self._execution_count = _get_execution_count()
            self._invalidate_map()
        if request["do"] == "map":
            self._run_map_batch(request["turn"])
        else:
            self._is_comparing = bool(request.get("compare"))
            self.redraw_output(partial(self._apply_request, request))

    def _apply_request(self, request: Json) -> Any:
        match request:
            case {"do": "add", "kind": kind, "step": name}:
                (site,) = (site for site in self.run.sites if str(site.step) == name)
                self.plan = self._options.add_fault(self.run, self._create_fault(kind, site))
            case {"do": "remove", "fault": name}:
                self.plan = Plan(tuple(f for f in self.plan if str(f) != name), self.plan.seed)
            case {"do": "plan", "text": text}:
                try:
                    self.plan = Plan.parse(text)
                except PlanError as error:
                    return self._run_and_render_plan(refused={"text": text, "why": str(error)})
            case {"do": "search"} if self._search:
                result = self._search()
                if not result.counterexample:
                    return self._run_and_render_plan(
                        notice=_build_banner(*summarize_result(result))
                    )
                self.plan = result.counterexample.plan
                message = f"The search found this in schedule {result.schedules:,}."
                return self._run_and_render_plan(notice=_build_banner("broke", message))
        return self._run_and_render_plan()

    def _create_fault(self, kind: str, site: Site) -> Fault:
        """Return the fault that the menu item `kind` injects at `site`."""
        return self._options.create_fault(kind, site.step)

    def _render_with_new_settings(self) -> Any:
        self._invalidate_map()
        return self._run_and_render_plan()

    def _invalidate_map(self) -> None:
        self._map = None
        self._map_generation += 1

    def _run_and_render_plan(self, **notices: Json) -> Any:
        """Run the current plan, update `state.scene`, and return the content below the diagram."""
        run = self.run = self._run_plan(self.plan)
        self.plan = Plan((*run.plan, *run.unreached), run.plan.seed)
        self._content = self._show(run)
        parts = self._content if isinstance(self._content, tuple | list) else [self._content]
        diagram_run = next((part for part in parts if isinstance(part, Run)), run)
        extra_content = [part for part in parts if part is not diagram_run]
        diagram_fields = {"diagram": self._build_diagram(diagram_run), "more": bool(extra_content)}
        if self._is_comparing and run.plan:
            diagram_fields["comparison"] = self._build_comparison(run)
        self.state.scene = self._build_frame(*summarize_result(run)) | diagram_fields | notices
        print(run.output, end="")
        return [*extra_content, View(render_tracebacks(run), "")]

    def _build_comparison(self, run: Run) -> Json:
        """Compare `run` with a run of its plan without the last fault."""
        *previous_faults, last_fault = run.plan.faults
        baseline = self._run_plan(Plan(tuple(previous_faults), run.plan.seed))
        verdict = _build_banner(*summarize_result(baseline))
        return compare_runs(run, baseline) | {"fault": str(last_fault), "verdict": verdict}

    def _show_error(self, message: str, traceback: str = "") -> None:
        self.state.scene = self._build_frame("no verdict", message) | {"diagram": None}
        self._set_output(
            View(traceback and render_details("Traceback", traceback, is_open=True), traceback)
        )

    def _build_frame(self, status: DisplayStatus, message: str) -> Json:
        """Return the non-diagram fields of `state.scene` for `status` and `message`."""
        unreached = self.run.unreached
        return {
            "name": self._name,
            "verdict": _build_banner(status, message),
            "plan": str(self.plan),
            "faults": [{"text": str(f), "reached": f not in unreached} for f in self.plan],
            "seed": self.plan.seed,
            "most": self._options.max_faults,
            "meanings": self._options.describe_kinds(),
            "searches": self._search is not None,
            "map": self._get_map_id(),
        }

    def _build_diagram(self, diagram_run: Run) -> Json:
        kinds_by_step = self._options.get_kinds_by_step(self.run)
        replaced_faults = self._options.get_replaced_faults(self.run)
        injected = {fault.step: fault for fault in self.run.plan}

        def get_click_targets(row: Row, bounds: RowBounds) -> Json:
            event = row.event
            steps = []
            for step in event.steps:
                kinds = filter_kinds_for_event(event, kinds_by_step.get(step, ()))
                if kinds:
                    steps.append(
                        {
                            "name": str(step),
                            "kinds": kinds,
                            "meanings": self._options.describe_step_kinds(step),
                            "open": step in replaced_faults,
                            "chosen": injected[step].kind if step in injected else None,
                            "replaces": str(replaced_faults.get(step) or ""),
                        }
                    )
            # A gateway's response has a fault marker, although its event has no fault.
            drawn_kinds = [event.fault] if event.fault else _GATEWAY_FAULTS
            faults = [injected[step] for step in event.steps if step in injected]
            drawn_faults = [fault for fault in faults if fault.kind in drawn_kinds]
            marker = None
            if drawn_faults and bounds.fault_box:
                marker = {"text": str(drawn_faults[0]), "box": bounds.fault_box}
            return {"steps": steps, "fault": marker}

        return build_interactive_data(diagram_run, kinds_by_step, get_click_targets)

    def _get_map_base_plan(self) -> Plan:
        """Return the plan without its last fault, so that the current run is a cell of the map."""
        injected = self.run.plan.faults
        return Plan(injected if self.run.unreached else injected[:-1], self.plan.seed)

    def _get_map_id(self) -> str:
        return f"{self._map_generation} {self._get_map_base_plan()}"

    def _run_map_batch(self, request_id: str) -> None:
        error_message = ""
        if self._map and self._map.base != self._get_map_base_plan():
            self._map = None
        try:
            self._map = self._map or FaultMap(
                self._run_plan, self._get_map_base_plan(), self._options
            )
            self._map.run_batch()
        except KeyboardInterrupt:
            error_message = "Stopped."
        except Exception as error:  # Jupyter does not display exceptions from callbacks.
            error_message = replace_unprintable(
                f"The fault map failed with {type(error).__name__}: {error}"
            )
        cells = self._map.serialize_cells() if self._map else {}
        self.state.map = cells | {
            "name": self._get_map_id(),
            "turn": request_id,
            "trouble": error_message,
        }
        if self.state.scene["map"] != self._get_map_id():
            self.redraw_output(self._run_and_render_plan)


def _build_banner(status: DisplayStatus, message: str) -> Json:
    return {
        "ending": status,
        "mark": STATUS_STYLES[status][0],
        "html": render_text(message.encode(errors="replace").decode()),
    }


def _get_execution_count() -> int:
    return getattr(get_ipython(), "execution_count", 0)
