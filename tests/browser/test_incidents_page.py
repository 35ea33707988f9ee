"""Tests that the first incident can be broken and fixed in JupyterLab."""

import json

from lab_driver import NOTEBOOK_PANEL, open_lab
from playwright.sync_api import expect

from retrylab.workspace import create_or_upgrade_workspace

NOTEBOOK = "notebooks/appendix/incidents.ipynb"


def test_incident_is_broken_by_click_and_fixed_by_edit(tmp_path):
    create_or_upgrade_workspace(tmp_path)
    notebook = json.loads((tmp_path / NOTEBOOK).read_bytes())
    cells = notebook["cells"]
    index = next(i for i, cell in enumerate(cells) if "open_challenge" in "".join(cell["source"]))
    del cells[index + 1 :]
    (tmp_path / NOTEBOOK).write_text(json.dumps(notebook), encoding="utf-8")
    with open_lab(tmp_path) as lab:
        lab.open_notebook(NOTEBOOK)
        lab.run_all_cells()
        (viewer,) = lab.wait_for_widgets()
        map_tab = viewer.get_by_role("tab", name="Fault map")
        search_button = viewer.get_by_role("button", name="Find a smallest plan")
        expect(viewer).to_contain_text("Not fixed")
        viewer.locator(".rl-row[aria-haspopup][aria-label*='id=2']").first.click()
        viewer.locator(".rl-item", has_text="throttle").click()
        expect(viewer.locator(".rl-top")).to_contain_text("was never delivered.")
        expect(map_tab).to_be_hidden()
        expect(search_button).to_be_hidden()

        viewer.get_by_role("checkbox").check()
        expect(search_button).to_be_visible()
        map_tab.click()
        viewer.get_by_role("checkbox").uncheck()
        expect(map_tab).to_be_hidden()
        expect(viewer.get_by_role("tab", selected=True)).to_have_text("This step")

        source = "".join(cells[index]["source"])
        lab.page.evaluate(
            f"text => {NOTEBOOK_PANEL}.content.widgets.at(-1).model.sharedModel.setSource(text)",
            source.replace("< 500", "< 500 and response.status_code != 429"),
        )
        lab.run_all_cells()
        expect(viewer).to_contain_text("Fixed. Held in all")
        expect(viewer.locator(".rl-chip")).to_have_text(["throttle at subscriber POST /hooks #2"])
        expect(map_tab).to_be_visible()
        assert not lab.get_errors()
