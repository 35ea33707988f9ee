"""A grid of verdict buttons, each of which displays the corresponding run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from html import escape
from typing import Any, NamedTuple

import ipywidgets as w

from retrylab.views.layout import View, convert_to_view, table
from retrylab.views.palette import FOREGROUND, GREEN, ORANGE, RED, TINTS
from retrylab.views.panel import Panel
from retrylab.views.widgets import COMPACT_STYLE, create_control_row

__all__ = ["Cell", "grid"]

_CELL_STYLES = {True: ("✓", GREEN), None: ("?", ORANGE), False: ("✗", RED)}
_CellKey = tuple[str, str, str]


class Cell(NamedTuple):
    """The verdict, button label and detail view of one grid cell."""

    ok: bool | None
    """True for a pass, False for a failure, and None for a partial result."""
    label: str
    shown: Any
    """The content displayed on click: a run, a string, or a tuple of displayable objects."""

    def __str__(self) -> str:
        return f"{_CELL_STYLES[self.ok][0]} {self.label}"


class _Grid(Panel):
    def __init__(self, cells: Mapping[_CellKey, Cell], menu: str, opening: _CellKey) -> None:
        pages, self._rows, self._columns = (
            list(dict.fromkeys(names)) for names in zip(*cells, strict=True)
        )
        self._cells = cells
        self._selected = opening[1:]
        self._page_dropdown = w.Dropdown(
            options=pages, value=opening[0], description=menu, **COMPACT_STYLE
        )
        self._buttons: dict[tuple[str, str], w.Button] = {}
        children = [w.HTML(), *(_create_heading(name, "center") for name in self._columns)]
        for name in self._rows:
            children.append(_create_heading(name, "left"))
            for column in self._columns:
                layout = {"width": "auto", "margin": "0", "padding": "0"}
                button = self._buttons[name, column] = w.Button(layout=layout)
                button.on_click(partial(self._select_cell, (name, column)))
                children.append(button)
        tracks = f"minmax(96px, max-content) repeat({len(self._columns)}, minmax(68px, 84px))"
        layout = {"grid_template_columns": tracks, "grid_gap": "3px", "align_items": "center"}
        box = w.GridBox(children, layout=layout)
        super().__init__(
            self._render_selection,
            [self._page_dropdown],
            [create_control_row([self._page_dropdown]), box],
        )

    def _select_cell(self, position: tuple[str, str], button: w.Button) -> None:
        self._selected = position
        self.redraw_output()

    def _render_selection(self) -> View:
        for position, button in self._buttons.items():
            cell = self._cells[self._page_dropdown.value, *position]
            is_selected = position == self._selected
            colour = _CELL_STYLES[cell.ok][1]
            with button.hold_sync(), button.style.hold_sync():
                button.description, button.tooltip = str(cell), " · ".join(position)
                button.style.button_color = colour if is_selected else TINTS[colour]
                button.style.text_color = "#fff" if is_selected else FOREGROUND
                button.style.font_weight = "bold" if is_selected else "normal"
                button.style.font_size = "12px"
        title = " · ".join((self._page_dropdown.value, *self._selected))
        heading = View(f'<div style="font-weight:600;margin:8px 0">{escape(title)}</div>', title)
        return convert_to_view(
            (heading, self._cells[self._page_dropdown.value, *self._selected].shown)
        )

    def render_snapshot(self) -> View:
        """Render the buttons as a static table, followed by the selected cell's content."""
        page = self._page_dropdown.value
        verdicts = table(
            {"": name} | {column: str(self._cells[page, name, column]) for column in self._columns}
            for name in self._rows
        )
        return convert_to_view((verdicts, super().render_snapshot()))


def _create_heading(text: str, align: str) -> w.HTML:
    style = f"font-size:12px;font-weight:600;line-height:1.2;text-align:{align}"
    return w.HTML(f'<div style="{style}">{escape(text)}</div>')


def grid(cells: Mapping[_CellKey, Cell], *, menu: str, opening: _CellKey | None = None) -> Panel:
    """Return a widget that shows `cells[page, row, column]` as buttons.

    `menu` labels the page dropdown. `opening` is the key of the initially selected cell.
    """
    if not cells:
        raise ValueError("cells must not be empty.")
    pages, rows, columns = map(set, zip(*cells, strict=True))
    expected_count = len(pages) * len(rows) * len(columns)
    if len(cells) != expected_count:
        raise ValueError(
            "cells must have a key for every page, row and column: "
            f"expected {expected_count} keys, got {len(cells)}."
        )
    if opening is not None and opening not in cells:
        raise ValueError(f"opening must be a key of cells, got {opening!r}.")
    return _Grid(cells, menu, opening or next(iter(cells)))
