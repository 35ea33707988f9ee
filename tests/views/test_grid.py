import ipywidgets as w
import pytest

from retrylab.views.grid import Cell, grid

CELLS = {
    (page, row, column): Cell(page == "one", "label", f"trace of {page} {row} {column}")
    for page in ("one", "two")
    for row in ("<r1>", "r2")
    for column in ("c1", "c2")
}


def test_grid_displays_clicked_cell_of_selected_page():
    panel = grid(CELLS, menu="tool")
    (menu,), box = panel.children[0].children, panel.children[1]
    buttons = [child for child in box.children if isinstance(child, w.Button)]
    buttons[3].click()
    assert "trace of one r2 c2" in panel.output.value
    menu.value = "two"
    assert "trace of two r2 c2" in panel.output.value
    assert {button.description for button in buttons} == {"✗ label"}


def test_grid_snapshot_contains_table_and_initial_cell():
    html = grid(CELLS, menu="tool", opening=("two", "<r1>", "c2"))._repr_mimebundle_()["text/html"]
    assert "<table" in html and "trace of two &lt;r1&gt; c2" in html
    assert "<r1>" not in html


def test_grid_rejects_missing_cell():
    with pytest.raises(ValueError, match="every page, row and column"):
        grid(dict(list(CELLS.items())[1:]), menu="tool")
