"""Tests of the viewer, a check and a saved notebook in Firefox and in Notebook 7.

The tests of each front end share one notebook, and must run in order.
"""

import json

import pytest
from firefox_driver import find_firefox
from lab_driver import open_lab, write_notebook

SETUP = """\
import asyncio, httpx, retrylab
from retrylab import views
from starlette.responses import JSONResponse


def create_shop(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            await process.effect("charge", cents=17500)
            await JSONResponse({"id": "ch_1"})(scope, receive, send)

    return handle_request


async def run_checkout(world, cents=17500):
    world.serve("shop", create_shop)
    await charge_once(world.client("shop"), "Ada", cents)
    assert len(world.effects()) == 1, "Ada was charged twice."
"""
WRONG_ANSWER = """\
async def charge_once(client, customer, cents):
    for _ in range(3):
        try:
            order = {"customer": customer, "cents": cents}
            response = await client.post("/charges", json=order)  # with no key
            return response.json()["id"]
        except httpx.TransportError:
            await asyncio.sleep(1)
"""
VIEWER = "views.fault_picker(run_checkout, cents=[17500, 100])"
CHECK = 'retrylab.check("charge_once")'
ANSWER_EDITOR = ".jp-Cell[data-windowed-list-index='1'] .cm-content"
VIEWER_CELL = ".jp-Cell[data-windowed-list-index='2']"
CHECK_CELL = ".jp-Cell[data-windowed-list-index='3']"


@pytest.fixture(
    scope="module", params=[("jupyterlab", "firefox"), ("notebook", "chromium")], ids="-".join
)
def lab_options(request, require_dependency):
    front_end, browser_name = request.param
    require_dependency(module=front_end)
    if browser_name == "firefox":
        require_dependency(program=find_firefox() or "firefox-esr")
    return {"front_end": front_end, "browser_name": browser_name}


@pytest.fixture(scope="module")
def notebook_path(lab_options, tmp_path_factory):
    path = tmp_path_factory.mktemp(lab_options["front_end"]) / "answer.ipynb"
    write_notebook(path, SETUP, WRONG_ANSWER, VIEWER, CHECK)
    return path


@pytest.fixture(scope="module")
def lab(lab_options, notebook_path):
    with open_lab(notebook_path.parent, **lab_options) as lab:
        lab.open_notebook(notebook_path.name)
        lab.run_all_cells()
        lab.wait_until_mounted()
        yield lab


def wait_for_text(lab, selector, expected_text):
    element = f"document.querySelector({json.dumps(selector)})"
    lab.page.wait_for_function(f"{element}?.innerText.includes({json.dumps(expected_text)})")


def count_elements(lab, selector):
    return lab.page.evaluate(f"document.querySelectorAll({json.dumps(selector)}).length")


def test_viewer_adds_fault_steps_and_fills_fault_map(lab):
    lab.page.click(f"{VIEWER_CELL} .rl-row[aria-label*='200 OK']")
    lab.page.click(f"{VIEWER_CELL} .rl-item:nth-of-type(4)")  # drop-response
    wait_for_text(lab, f"{VIEWER_CELL} .rl-top", "Ada was charged twice.")

    for key in ("d", "d", "Home", "ArrowDown"):
        lab.page.press(f"{VIEWER_CELL} .rl-row[aria-current=true]", key)
    wait_for_text(lab, f"{VIEWER_CELL} .rl-counter", "2 of 7")
    assert count_elements(lab, f"{VIEWER_CELL} .rl-effect") == 1
    assert count_elements(lab, ".jp-CodeCell") == 4

    lab.page.click(f"{VIEWER_CELL} .rl-tab[data-name=map]")
    wait_for_text(lab, f"{VIEWER_CELL} .rl-map-status", "broke")
    lab.page.click(f"{VIEWER_CELL} .rl-fault")
    wait_for_text(lab, f"{VIEWER_CELL} .rl-top", "Held.")


def test_failed_check_replays_answer_and_is_stale_while_answer_differs(lab):
    wait_for_text(lab, f"{CHECK_CELL} .retrylab-widget", "charge_once failed")
    wait_for_text(lab, f"{CHECK_CELL} .rl-here", "# with no key")
    lab.page.click(f"{CHECK_CELL} .rl-chip")
    wait_for_text(lab, f"{CHECK_CELL} .rl-top", "Held in this one run.")

    lab.page.click(ANSWER_EDITOR)
    lab.page.press(ANSWER_EDITOR, "x")
    wait_for_text(lab, CHECK_CELL, "Out of date")
    lab.page.press(ANSWER_EDITOR, "Backspace")
    lab.page.wait_for_function("!document.querySelector('.retrylab-stale')")


def test_saved_notebook_shows_snapshots_in_new_kernel(lab, notebook_path):
    lab.save_notebook()
    lab.close_notebook()
    for cell in json.loads(notebook_path.read_text(encoding="utf-8"))["cells"][2:]:
        output = cell["outputs"][-1]  # A slow check leaves an empty progress line before it.
        assert output["data"].keys() == {"text/html", "text/plain"}
    lab.open_notebook(notebook_path.name)
    for cell_selector in (VIEWER_CELL, CHECK_CELL):
        wait_for_text(lab, cell_selector, "This is a saved picture")
        assert count_elements(lab, f"{cell_selector} img") == 1
