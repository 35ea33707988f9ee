"""The base widget: redrawing, the busy and disconnected indicators, and saved output.

A panel's cell output holds both a widget reference and a static snapshot, and each front end shows
the one that it supports. A saved reference shows "model not found" after its kernel exits, so
static/widget_outputs.js removes it if the front end lets it edit the notebook, and
static/widget_state.js then displays the live widget in place of the snapshot.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from html import escape
from typing import Any

import anywidget
import ipywidgets as w
import traitlets as t

from retrylab.core.execution.diagnosis import make_exception_data
from retrylab.views import assets
from retrylab.views.cards import render_card, render_details
from retrylab.views.layout import View, convert_to_view

_INTERRUPTED_MESSAGE = "Stopped before it finished, so there is no verdict for these settings."
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class PanelState(w.Widget):  # type: ignore[misc]
    """The state that the kernel synchronizes to a panel's scripts.

    This is a plain widget, because an anywidget permanently ignores kernel updates if the browser
    takes more than two seconds to load it.
    """

    panel = t.Unicode().tag(sync=True)
    controls = t.List(t.Unicode()).tag(sync=True)
    working = t.Bool().tag(sync=True)
    drawn = t.Int().tag(sync=True)
    scene: t.Dict[str, Any] = t.Dict().tag(sync=True)
    map: t.Dict[str, Any] = t.Dict().tag(sync=True)


class ScriptWidget(anywidget.AnyWidget):
    """A JavaScript widget whose `state` is the model ID of a `PanelState`."""

    state = t.Unicode().tag(sync=True)


class _StatusWidget(ScriptWidget):
    _esm = assets.bundle_scripts("widget_outputs.js", "widget_state.js")
    _css = assets.bundle_styles("widget_state.css")


class Panel(w.VBox):  # type: ignore[misc]
    """Rows of controls above an output that `draw` regenerates when a control changes.

    Drawing is deliberately synchronous. The browser buffers a control's changes until the kernel is
    idle and then sends only the latest value, so a redraw never uses a stale value.
    """

    def __init__(
        self,
        draw: Callable[[], Any],
        controls: Sequence[w.Widget],
        control_rows: Sequence[w.Box],
        state: PanelState | None = None,
    ) -> None:
        self._draw = draw
        self._controls = controls
        self._is_drawing = False
        self.state = state or PanelState()
        self.output = w.HTML().add_class("retrylab-picture")
        # Exceptions from the first draw propagate, so that an error in the cell fails the cell.
        self._set_output(self._render_output(draw))
        for box in control_rows:
            box.add_class("retrylab-controls")
        status_widget = _StatusWidget(state=self.state.model_id).add_class("retrylab-status")
        super().__init__([*control_rows, *self._get_output_widgets(), status_widget])
        self.add_class("retrylab-widget")
        with self.state.hold_sync():
            self.state.panel = self.model_id
            self.state.controls = [control.model_id for control in controls]
        for control in controls:
            # The browser waits for a redraw after each new `index`, even if the values are equal.
            trait_name = "index" if control.has_trait("index") else "value"
            control.observe(lambda change: self.redraw_output(), trait_name)

    def _get_output_widgets(self) -> list[w.Widget]:
        return [self.output]

    def redraw_output(self, draw: Callable[[], Any] | None = None) -> None:
        """Replace the output with the result of `draw`, or with the exception that it raises."""
        if self._is_drawing:
            return  # Re-entrant call: the draw function changed a control's value.
        self._is_drawing = self.state.working = True
        with self.state.hold_sync():
            try:
                self._set_output(self._render_output(draw or self._draw))
            except KeyboardInterrupt:
                self._show_error(_INTERRUPTED_MESSAGE)
            except Exception as error:  # Jupyter does not display exceptions from callbacks.
                data = make_exception_data(error)
                self._show_error(data["message"], data["traceback"])
            finally:
                self._is_drawing = self.state.working = False
                self.state.drawn += 1

    def _show_error(self, message: str, traceback: str = "") -> None:
        details = traceback and render_details("Traceback", traceback, is_open=True)
        self._set_output(View(render_card("no verdict", message, details), traceback or message))

    def _render_output(self, draw: Callable[[], Any]) -> View:
        """Call `draw`, and return its result as a View that includes any captured stdout."""
        with redirect_stdout(io.StringIO()) as stdout:
            view = convert_to_view(draw())
        text = stdout.getvalue()
        if not text:
            return view
        return View(
            view.html + render_details("Printed", text, is_open=True), f"{view.text}\n{text}"
        )

    def _set_output(self, view: View) -> None:
        self._current_view = view
        self.output.value = view.html and f'<div style="line-height:1.5">{view.html}</div>'

    def render_snapshot(self) -> View:
        """Return the static view that is displayed when no kernel is running."""
        return self._current_view

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        settings = " · ".join(
            f"{control.description}: {getattr(control, 'label', control.value)}"
            for control in self._controls
            if not control.disabled
        )
        snapshot = self.render_snapshot()
        html = (
            '<div class="retrylab-slot retrylab-for-none">'
            '<div style="border:1px dashed #888;border-radius:6px;padding:4px 10px;font-size:12px">'
            "<b>This is a saved picture. To interact with it, choose Run ▸ Run All Cells.</b> "
            f"{escape(settings)}</div>{snapshot.html}</div>"
        )
        return {
            "text/html": html,
            "text/plain": f"{settings}\n{snapshot.text}".lstrip("\n"),
            _WIDGET_VIEW: super()._repr_mimebundle_(**options)[_WIDGET_VIEW],
        }
