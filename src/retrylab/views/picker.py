"""`fault_picker`: the viewer for a user's scenario, with controls for its parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from retrylab.core.faults.plan import Plan, parse_fault_selection
from retrylab.core.results import Exploration, Run
from retrylab.core.world import Scenario
from retrylab.search.explorer import explore, run
from retrylab.views.fault_options import FaultOptions
from retrylab.views.viewer import Viewer
from retrylab.views.widgets import create_control_row, create_controls, get_control_values


def fault_picker(
    scenario: Callable[..., Any],
    /,
    *,
    plan: str = "",
    faults: Collection[str] | None = None,
    slots: int = 2,
    show: Callable[[Run], Any] = lambda run: run,
    **specs: Any,
) -> Viewer:
    """Return an interactive diagram in which clicking a step injects a fault there.

    `plan` is the initial plan, `faults` the available fault kinds, and `slots` the maximum fault
    count. `specs` defines controls as in `playground`, and their values are passed as
    `scenario(world, **values)`. `show` maps each run to the displayed content.
    """
    kinds = parse_fault_selection(faults)
    controls = create_controls(scenario, specs)
    initial_plan = Plan.parse(plan)

    def bind_scenario() -> Scenario:
        settings = get_control_values(controls)
        return wraps(scenario)(lambda world: scenario(world, **settings))

    def run_plan(plan: Plan) -> Run:
        return run(bind_scenario(), plan, strict=False, echo=False)

    def run_search() -> Exploration:
        return explore(
            bind_scenario(), slots, faults=kinds, seed=initial_plan.seed, echo=False, progress=False
        )

    return Viewer(
        getattr(scenario, "__name__", "scenario"),
        run_plan,
        initial_plan,
        FaultOptions(kinds, max(slots, len(initial_plan))),
        show=show,
        search=run_search,
        controls=list(controls.values()),
        control_rows=[create_control_row(controls.values())],
    )
