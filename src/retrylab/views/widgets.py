"""`playground`, and the construction of ipywidgets controls from short specifications."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ipywidgets as w

from retrylab.views.panel import Panel

# Size each control to its content, so that its label is never clipped.
COMPACT_STYLE = {
    "style": {"description_width": "initial"},
    "layout": {"width": "auto", "max_width": "100%"},
}


def create_control_row(controls: Iterable[w.Widget]) -> w.Box:
    layout = {"flex_flow": "row wrap", "grid_gap": "2px 18px", "align_items": "center"}
    return w.Box(list(controls), layout=layout)


def create_controls(function: Callable[..., Any], specs: Mapping[str, Any]) -> dict[str, w.Widget]:
    """Create a control per item of `specs`, set to that parameter's default in `function`."""
    parameters = inspect.signature(function).parameters
    controls = {}
    for name, spec in specs.items():
        control = controls[name] = _create_control(name.replace("_", " "), spec)
        if name in parameters and parameters[name].default is not inspect.Parameter.empty:
            control.value = parameters[name].default
    return controls


def _create_control(label: str, spec: Any) -> w.Widget:
    if isinstance(spec, w.Widget):
        return spec
    if isinstance(spec, bool):
        return w.Checkbox(spec, description=label, indent=False, **COMPACT_STYLE)
    if isinstance(spec, str):
        wide = COMPACT_STYLE | {"layout": {"width": "98%"}}
        return w.Text(spec, description=label, continuous_update=False, **wide)
    if isinstance(spec, tuple):
        low, high, step = spec
        slider = w.IntSlider if all(isinstance(n, int) for n in spec) else w.FloatSlider
        wide = COMPACT_STYLE | {"layout": {"width": f"{260 + 7 * len(label)}px"}}
        return slider(low, min=low, max=high, step=step, description=label, **wide)
    options = list(spec.items()) if isinstance(spec, Mapping) else list(spec)
    return w.Dropdown(options=options, description=label, **COMPACT_STYLE)


def get_control_values(controls: Mapping[str, w.Widget]) -> dict[str, Any]:
    return {name: control.value for name, control in controls.items()}


def playground(draw: Callable[..., Any], /, **specs: Any) -> Panel:
    """Return a widget that displays `draw(**values)`, and redraws when a control changes.

    `draw` may return a run, search result, table, chart or string, or a tuple of these. In `specs`,
    a list or dict creates a dropdown, a bool a checkbox, a (low, high, step) tuple a slider, and a
    string a text box. An ipywidgets control is used unchanged.
    """
    controls = create_controls(draw, specs)
    widgets = list(controls.values())
    return Panel(
        lambda: draw(**get_control_values(controls)), widgets, [create_control_row(widgets)]
    )
