"""Widget tests in JupyterLab and Chromium. They share one notebook, and must run in order."""

import json
import re

import pytest
from lab_driver import NOTEBOOK_PANEL, open_lab, write_notebook
from playwright.sync_api import expect

from retrylab.workspace import create_or_upgrade_workspace

SHOP = """\
import asyncio, contextlib, pathlib, time
import httpx, retrylab
from retrylab import views
from starlette.responses import JSONResponse


def create_shop(process):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            if await process.redis.set("claim", "<b>mine</b>", nx=True, ex=5):
                await process.effect("charge", cents=17500)
            await JSONResponse("ok")(scope, receive, send)

    return app


async def checkout(world, pause=6):
    world.serve("shop", create_shop)
    for _ in range(2):
        with contextlib.suppress(httpx.TransportError):
            await world.client("shop").post("/charges")
            break
        await asyncio.sleep(pause)
    await world.settle()
    assert len(world.effects()) <= 1, "Ada was charged <i>twice</i>."


def draw_blocking(wait=False):
    while wait:
        pathlib.Path("waiting").touch()
        time.sleep(0.05)
    return "The first verdict."


async def long_scenario(world):
    async def main(process):
        for number in range(100):
            await process.effect("mail", number=number)

    await world.spawn("agent", main)
"""
WRONG_ANSWER = """\
async def charge_once(client, customer, cents):
    for _ in range(3):
        try:
            order = {"customer": customer, "cents": cents}
            reply = await client.post("/charges", json=order)  # with no key
            return reply.json()["id"]
        except httpx.TransportError:
            await asyncio.sleep(1)
"""
CELLS = {
    "picker": "views.fault_picker(checkout, pause=[6, 1])",
    "playground": "views.playground(draw_blocking, wait=False)",
    "long": "views.fault_picker(long_scenario)",
    "check": 'retrylab.check("charge_once")',
}
SQUARE_PLAYGROUND = """\
from retrylab import views

print("Sends deletedCells:", "deletedCells" in get_ipython().parent_header["metadata"])
views.playground(lambda side: f"The square is {side * side}.", side=[2, 3])
"""
# A console has no notebook. It sends a cell's metadata with the cell's execute request.
RUN_IN_CONSOLE = """async source => {
    const panel = await window.jupyterapp.commands.execute("console:create", {
        kernelPreference: {name: "python3"},
    });
    await panel.sessionContext.ready;
    await panel.sessionContext.session.kernel.info;
    panel.console.promptCell.model.setMetadata("deletedCells", []);
    panel.console.promptCell.model.sharedModel.setSource(source);
    await panel.console.execute(true);
}"""
COUNT_PARSED_DIAGRAMS = """() => {
    window.diagramCount = 0;
    window.parseFromString ??= DOMParser.prototype.parseFromString;
    DOMParser.prototype.parseFromString = function (text, type) {
        if (type === "image/svg+xml" && text.includes("Sequence diagram")) window.diagramCount++;
        return window.parseFromString.call(this, text, type);
    };
}"""
DROP_RESPONSE_PLAN = "drop-response at shop POST /charges #1"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace")
    create_or_upgrade_workspace(directory)
    write_notebook(directory / "mine.ipynb", SHOP, WRONG_ANSWER, *CELLS.values())
    return directory


@pytest.fixture(scope="module")
def lab(workspace):
    with open_lab(workspace) as lab:
        lab.open_notebook("mine.ipynb")
        lab.run_all_cells()
        assert len(lab.wait_for_widgets()) == len(CELLS), lab.get_errors()
        yield lab


def find_widget(lab, name):
    return lab.page.locator(".retrylab-widget").nth(list(CELLS).index(name))


def find_row(viewer, label):
    return viewer.locator(f".rl-row[aria-label*='{label}']").first


def set_plan(viewer, text):
    viewer.get_by_role("button", name="Edit").click()
    viewer.get_by_label("The plan's text").fill(text)
    viewer.get_by_label("The plan's text").press("Enter")


def test_viewer_adds_and_removes_fault_on_click(lab):
    viewer = find_widget(lab, "picker")
    expect(viewer.locator(".rl-top")).to_contain_text("Held.")
    find_row(viewer, "200 OK").click()
    expect(viewer.locator(".rl-item b")).to_have_text(
        ["stall", "crash", "terminate", "drop-response", "error-after", "cut-response"]
    )
    viewer.locator(".rl-item", has_text="its response is lost").click()
    expect(viewer.locator(".rl-top")).to_contain_text("Ada was charged <i>twice</i>.")
    expect(viewer.locator(".rl-chip")).to_have_text([DROP_RESPONSE_PLAN])

    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    viewer.get_by_role("button", name="Copy").click()
    expect(viewer.locator(".rl-plan")).to_contain_text("Copied")
    assert lab.page.evaluate("navigator.clipboard.readText()") == DROP_RESPONSE_PLAN

    viewer.locator(".rl-fault").click()
    expect(viewer.locator(".rl-plan")).to_contain_text("no faults")
    expect(viewer.locator(".rl-top")).to_contain_text("Held.")


@pytest.mark.parametrize("name", ["picker", "long", "check"])
def test_viewer_has_no_hidden_second_view_that_redraws(lab, name):
    viewer = find_widget(lab, name)
    lab.page.evaluate(COUNT_PARSED_DIAGRAMS)
    viewer.get_by_role("button", name="Edit").click()
    viewer.get_by_label("The plan's text").press("Enter")
    expect(viewer.get_by_role("button", name="Edit")).to_be_visible()
    assert lab.page.evaluate("window.diagramCount") == 1


def test_viewer_adds_and_removes_fault_by_keyboard_without_changing_active_cell(lab):
    viewer, keys = find_widget(lab, "picker"), lab.page.keyboard
    viewer.locator(".rl-row[aria-current=true]").focus()
    active = lab.page.evaluate(f"{NOTEBOOK_PANEL}.content.activeCellIndex")
    for key in ("Home", "ArrowDown", "ArrowDown", "Enter", "ArrowDown", "Enter"):
        keys.press(key)
    expect(viewer.locator(".rl-chip")).to_have_text(["crash at shop effect charge #1"])
    for key in ("Home", "ArrowDown", "ArrowDown", "Delete"):
        keys.press(key)
    expect(viewer.locator(".rl-plan")).to_contain_text("no faults")
    assert lab.page.evaluate(f"{NOTEBOOK_PANEL}.content.activeCellIndex") == active


def get_notebook_layout(lab):
    """Return each cell's ID, type and visibility."""
    return lab.page.evaluate(
        f"{NOTEBOOK_PANEL}.content.widgets.map(c => [c.model.id, c.model.type, c.isHidden])"
    )


def test_keys_pressed_in_widget_do_not_change_notebook(lab):
    viewer, expected_layout = find_widget(lab, "picker"), get_notebook_layout(lab)
    keys = ("d", "d", "x", "m", "a", "Shift+M", "Control+Backspace", "ArrowLeft", "ArrowLeft")
    for focus_target in (
        viewer.locator(".rl-row[aria-current=true]").focus,
        viewer.locator("select").focus,
        viewer.locator(".rl-top").click,
        find_widget(lab, "check").get_by_text("The code that was graded").focus,
        viewer.get_by_role("slider", name="Step").focus,
    ):
        focus_target()
        for key in keys:
            lab.page.keyboard.press(key)
        assert get_notebook_layout(lab) == expected_layout
    lab.page.keyboard.press("Home")
    lab.page.keyboard.press("ArrowRight")
    expect(viewer.locator(".rl-counter")).to_contain_text("2 of")


def test_dropdown_change_shows_busy_notice_while_kernel_is_busy(lab, workspace):
    viewer = find_widget(lab, "picker")
    code = "while not pathlib.Path('resume').exists(): time.sleep(0.05)"
    lab.page.evaluate(
        f"code => void {NOTEBOOK_PANEL}.sessionContext.session.kernel"
        ".requestExecute({code, silent: true})",
        code,
    )
    try:
        viewer.locator("select").select_option(label="1")
        expect(viewer.locator(".rl-working")).to_be_visible()
        expect(viewer).to_have_attribute("data-stale", "")
    finally:
        (workspace / "resume").touch()
    expect(viewer.locator(".rl-working")).to_have_count(0)
    viewer.locator("select").select_option(label="6")
    lab.wait_until_idle()


def test_stepper_shows_source_redis_keys_and_effects(lab):
    viewer = find_widget(lab, "picker")
    set_plan(viewer, DROP_RESPONSE_PLAN)
    expect(viewer.locator(".rl-effect")).to_have_count(2)
    viewer.get_by_role("slider", name="Step").fill("0")
    details, forward = viewer.locator(".rl-moment"), viewer.get_by_label("Step forward")
    expect(details.locator(".rl-here")).to_contain_text('post("/charges")')
    expect(details.locator(".rl-entry")).to_have_count(0)
    forward.click()
    expect(details).to_contain_text("cell [1], line 10")
    expect(details.locator(".rl-key")).to_have_text("claim5 s left<b>mine</b>")
    forward.click()
    expect(details.locator(".rl-effect")).to_contain_text("cents=17500")
    for _ in range(2):
        forward.click()
    expect(details.locator(".rl-key")).to_contain_text("3.01 s left")
    forward.click()
    expect(details.locator(".rl-says")).to_contain_text("claim expires")
    forward.click()
    expect(details.locator(".rl-key")).to_contain_text("expired 2.99 s ago")


def test_viewer_reports_invalid_and_unreached_plans(lab):
    viewer = find_widget(lab, "picker")
    set_plan(viewer, "crush at shop effect charge")
    expect(viewer.get_by_role("alert")).to_contain_text("Did you mean 'crash'?")
    viewer.get_by_role("button", name="Cancel").click()
    set_plan(viewer, "crash at shop effect refund")
    expect(viewer.locator(".rl-top [data-ending=unreached]")).to_contain_text("never reached")
    viewer.get_by_role("button", name="Find a smallest plan").click()
    expect(viewer.locator(".rl-chip")).to_have_text([DROP_RESPONSE_PLAN])


def test_fault_map_opens_clicked_run_and_updates_on_control_change(lab):
    viewer = find_widget(lab, "picker")
    viewer.get_by_role("tab", name="Fault map").click()
    expect(viewer.locator(".rl-map-status")).to_contain_text(re.compile(r"\d broke\d+ held"))
    viewer.get_by_label(re.compile("^crash at shop reply.*twice")).click()
    expect(viewer.locator(".rl-chip")).to_have_text(["crash at shop reply POST /charges #1"])
    drop_response_cell = viewer.locator(f".rl-cell[aria-label^='{DROP_RESPONSE_PLAN}']")
    expect(drop_response_cell).to_have_attribute("data-ending", "broke")
    viewer.locator("select").select_option(label="1")
    expect(drop_response_cell).to_have_attribute("data-ending", "held")


def test_comparison_marks_first_difference_and_follows_the_plan(lab):
    viewer = find_widget(lab, "picker")
    viewer.get_by_role("tab", name="Compare").click()
    expect(viewer.locator(".rl-comparison")).to_contain_text("Without crash at shop reply")
    set_plan(viewer, DROP_RESPONSE_PLAN)
    expect(viewer.locator(".rl-diff[data-first]")).to_contain_text("ReadTimeout")
    expect(viewer.locator(".rl-row[data-first]")).to_have_attribute("aria-current", "true")
    viewer.get_by_role("tab", name="Fault map").click()


def test_fault_map_and_search_show_progress_and_can_be_stopped(lab):
    viewer = find_widget(lab, "long")
    status = viewer.locator(".rl-map-status")
    # Click twice in one script, so that the map cannot complete between the clicks.
    status_text = viewer.evaluate("""viewer => {
        viewer.querySelectorAll(".rl-tab")[1].click();
        const status_text = viewer.querySelector(".rl-map-status").innerText;
        viewer.querySelector(".rl-map-status button").click();
        return status_text;
    }""")
    assert "Working" in status_text
    expect(status).to_contain_text(re.compile(r"Stopped. \d+ of 303 were run"))

    viewer.get_by_role("button", name="Find a smallest plan").click()
    viewer.locator(".rl-working").get_by_role("button", name="Stop").click()
    expect(viewer.locator(".rl-top")).to_contain_text("Stopped before it finished")
    viewer.get_by_role("button", name="Run this plan").click()
    expect(viewer.locator(".rl-top")).to_contain_text("Held.")


def test_playground_clears_previous_verdict_on_interrupt(lab, workspace):
    panel = find_widget(lab, "playground")
    expect(panel).to_contain_text("The first verdict.")
    panel.locator("input").click()
    expect(panel.locator(".rl-working")).to_be_visible()
    while not (workspace / "waiting").exists():
        lab.page.wait_for_timeout(50)
    lab.page.evaluate("window.jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(panel).to_contain_text("Stopped before it finished")
    expect(panel).not_to_contain_text(re.compile("The first verdict|Working"))


def test_failed_check_card_replays_answer_with_edited_plan(lab):
    card = find_widget(lab, "check")
    expect(card).to_contain_text("charge_once failed")
    find_row(card, "POST /charges").click()
    expect(card.locator(".rl-here")).to_contain_text("# with no key")
    lab.page.keyboard.press("Escape")
    initial_plan = card.locator(".rl-plan").inner_text()
    set_plan(card, "refuse at shop POST /charges")
    expect(find_row(card, "ConnectError")).to_be_attached()
    card.get_by_role("button", name="Back to the check's run").click()
    expect(card.locator(".rl-plan")).to_have_text(initial_plan, use_inner_text=True)


def test_check_card_shows_graded_code_and_is_stale_while_answer_differs(lab):
    expect(find_widget(lab, "check").locator("details").last).to_contain_text("# with no key")
    stale_notice = lab.page.locator(".retrylab-stale")
    expect(stale_notice).to_have_count(0)
    lab.page.locator(".jp-Cell .cm-content").nth(1).click()
    lab.page.keyboard.press("x")
    expect(stale_notice).to_contain_text("Out of date")
    lab.page.keyboard.press("Backspace")
    expect(stale_notice).to_have_count(0)
    expect(find_widget(lab, "check").locator(".rl-plan")).to_be_visible()


def test_verdict_diagram_and_source_line_fit_in_1280_by_800_window(lab):
    lab.page.set_viewport_size({"width": 1280, "height": 800})
    lab.page.evaluate("window.jupyterapp.shell.expandLeft()")
    lab.wait_until_idle()
    card = find_widget(lab, "check")
    card.evaluate("card => card.scrollIntoView({block: 'start'})")
    for selector in (".rl-top", ".rl-row[aria-current=true]", ".rl-here"):
        expect(card.locator(selector)).to_be_in_viewport(ratio=0.99)


def test_diagram_fits_and_is_legible_in_1024_pixel_window(lab):
    lab.page.set_viewport_size({"width": 1024, "height": 768})
    lab.page.evaluate("window.jupyterapp.shell.expandLeft()")
    lab.wait_until_idle()
    scale, hidden = find_widget(lab, "picker").evaluate("""viewer => {
        const scroller = viewer.querySelector(".rl-scroller");
        const scale = viewer.querySelector(".rl-sheet svg").getScreenCTM().a;
        return [scale, scroller.scrollWidth - scroller.clientWidth];
    }""")
    assert round(12 * scale) >= 11 and hidden == 0


def test_widgets_remain_interactive_after_page_reload(lab):
    lab.save_notebook()
    lab.open_notebook("mine.ipynb")
    assert len(lab.wait_for_widgets()) == len(CELLS)
    assert lab.exercise_widget(find_widget(lab, "picker"))[0]


def test_widgets_show_disconnected_notice_after_kernel_restart(lab):
    lab.restart_kernel()
    for name in CELLS:
        expect(find_widget(lab, name)).to_contain_text(re.compile("disconnected.*Run All Cells"))
    viewer = find_widget(lab, "picker")
    assert viewer.locator("select").evaluate("menu => Boolean(menu.closest('[inert]'))")
    expect(viewer.get_by_role("button", name="Find a smallest plan")).to_be_disabled()
    viewer.get_by_role("slider", name="Step").fill("0")
    expect(viewer.locator(".rl-counter")).to_contain_text("1 of")


def test_saved_notebook_shows_snapshots_in_new_kernel(lab, workspace):
    lab.close_notebook()
    saved = (workspace / "mine.ipynb").read_text(encoding="utf-8")
    assert json.loads(saved)["cells"][-1]["outputs"] and "widget-view" not in saved
    lab.open_notebook("mine.ipynb")
    snapshots = lab.page.locator(".retrylab-slot")
    expect(snapshots).to_contain_text(["Run All Cells"] * len(CELLS))
    expect(snapshots.locator("img")).to_have_count(len(CELLS) - 1)
    expect(lab.page.locator(".jp-Notebook")).not_to_contain_text("model not found")
    lab.close_notebook()


def test_lesson_runs_without_errors_and_every_widget_responds(lab):
    lab.open_notebook("notebooks/04_idempotency_keys.ipynb")
    lab.run_all_cells()
    assert lab.wait_for_widgets()
    for panel in lab.wait_for_widgets():
        changed, actions = lab.exercise_widget(panel)
        assert changed, f"the output did not change after: {actions}"
        assert panel.locator("img, .rl-row").count(), (
            "the widget shows an error instead of a diagram"
        )
    assert lab.get_errors() == []
    lab.close_notebook()


def test_front_end_without_widget_support_shows_snapshot(lab, workspace):
    write_notebook(workspace / "square.ipynb", SQUARE_PLAYGROUND)
    with lab.page.route("**/extensions/@jupyter-widgets/**", lambda route: route.abort()):
        lab.open_notebook("square.ipynb")
        lab.run_all_cells()
    expect(lab.page.locator(".jp-Notebook")).to_contain_text("Sends deletedCells: True")
    expect(lab.page.locator(".retrylab-slot")).to_contain_text("The square is 4.")
    expect(lab.page.locator(".retrylab-widget")).to_have_count(0)
    assert lab.get_errors() == []


def test_client_that_sends_deleted_cells_but_has_no_notebook_shows_live_widget(lab):
    lab.open_notebook("square.ipynb")
    lab.page.evaluate(RUN_IN_CONSOLE, SQUARE_PLAYGROUND)
    console = lab.page.locator(".jp-CodeConsole")
    expect(console).to_contain_text("Sends deletedCells: True")
    console.locator(".retrylab-widget select").select_option(label="3")
    expect(console.locator(".retrylab-widget")).to_contain_text("The square is 9.")
    expect(console.locator(".retrylab-slot")).to_have_count(0)
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.dispose()")


def test_widget_shows_disconnected_notice_after_server_stops(lab):
    lab.page.locator(".jp-Notebook .cm-content").first.click()
    lab.run_all_cells()
    [panel] = lab.wait_for_widgets()
    expect(panel.locator(".rl-dead")).to_have_count(0)
    lab.server.process.terminate()
    expect(panel.locator(".rl-dead")).to_contain_text("the Jupyter server is not responding")
    assert panel.locator("select").evaluate("menu => Boolean(menu.closest('[inert]'))")
