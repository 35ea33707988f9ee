"""Matplotlib charts with the course's shared style."""

from __future__ import annotations

import io
import textwrap
from base64 import b64encode
from html import escape

from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from retrylab.views.palette import BACKGROUND, BORDER, FOREGROUND, MUTED, SERIES

# Each colour has a distinct dash pattern, so that colour is never the only signal.
_LINE_STYLES = cycler(color=SERIES) + cycler(
    linestyle=["-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3))]
)
# In a 1024 px window the chart scales to 570 px, where this font size is about 11 px.
_WIDTH_INCHES = 7.0
_FONT_SIZE = 9.5


class Chart:
    """A Matplotlib figure that renders as HTML. Draw on `ax`, or on `axes` for several panels.

    `title` states the finding and is also the alt text. It may be assigned after plotting. `x` and
    `y` are the axis labels, with units. A list for `y` creates vertically stacked panels. `height`
    is in inches. Every artist that has a `label` appears in the legend.
    """

    def __init__(self, title: str = "", *, x: str, y: str | list[str], height: float = 3) -> None:
        self.title = title
        y_labels = [y] if isinstance(y, str) else y
        self._figure = Figure((_WIDTH_INCHES, height), facecolor=BACKGROUND, layout="constrained")
        grid = self._figure.subplots(len(y_labels), sharex=True, squeeze=False)
        self.axes: list[Axes] = list(grid[:, 0])
        self.ax = self.axes[0]
        for axes, y_label in zip(self.axes, y_labels, strict=True):
            axes.set_prop_cycle(_LINE_STYLES)
            axes.set_ylabel(y_label, color=FOREGROUND, fontsize=_FONT_SIZE)
            axes.set_facecolor(BACKGROUND)
            axes.set_axisbelow(True)
            axes.grid(axis="y", color=BORDER, linewidth=0.6)
            axes.tick_params(colors=MUTED, labelcolor=FOREGROUND, labelsize=_FONT_SIZE)
            axes.spines[["top", "right"]].set_visible(False)
            axes.spines[["left", "bottom"]].set_color(MUTED)
        self.axes[-1].set_xlabel(x, color=FOREGROUND, fontsize=_FONT_SIZE)

    def __repr__(self) -> str:
        return f"Chart: {self.title}"

    def _repr_html_(self) -> str:
        title = textwrap.fill(self.title, 77).replace("$", r"\$")
        self._figure.suptitle(title, x=0.012, ha="left", color=FOREGROUND, size=10.5, weight="bold")
        for axes in self.axes:
            if axes.get_legend_handles_labels()[1]:
                axes.legend(
                    loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=_FONT_SIZE
                )
        png = io.BytesIO()
        self._figure.savefig(png, format="png", dpi=140, metadata={"Software": None})
        return (
            f'<img src="data:image/png;base64,{b64encode(png.getvalue()).decode()}" '
            f'alt="{escape(self.title)}" style="width:{_WIDTH_INCHES * 100:.0f}px;max-width:100%;'
            'height:auto;display:block;border-radius:8px;margin:6px 0">'
        )
