"""Measure input-to-repaint latency of the lessons' widgets, in JupyterLab in Chromium."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from measuring import ROOT, Row, print_table
from playwright.sync_api import Locator

sys.path.append(str(ROOT / "scripts"))
from lab_driver import Lab, open_lab, write_notebook

ROUNDS = 7
WRONG_ANSWER = """import asyncio, httpx, retrylab

async def charge_once(client, customer, cents):
    for _ in range(5):
        try:
            response = await client.post("/charges", json={"customer": customer, "cents": cents})
            return response.json()["id"]
        except httpx.TransportError:
            await asyncio.sleep(1)

retrylab.check(charge_once)"""

# All times come from the page's clock. Frame callbacks run before the paint, and a timer after it.
OBSERVER_SCRIPT = """widget => {
    const timings = window.timings = {inputs: [], paints: []};
    window.repaintObserver?.disconnect();
    window.repaintObserver = new MutationObserver(async () => {
        await Promise.allSettled([...widget.querySelectorAll("img")].map(img => img.decode()));
        requestAnimationFrame(() => setTimeout(() => timings.paints.push(performance.now())));
    });
    const picture = widget.querySelector(".rl-top") ?? widget.querySelector(".retrylab-picture");
    window.repaintObserver.observe(picture, {childList: true, subtree: true});
    for (const kind of ["change", "keydown", "click"])
        widget.addEventListener(kind, event => timings.inputs.push(event.timeStamp), true);
}"""


def open_widgets(lab: Lab, lesson: str) -> list[Locator]:
    lab.open_notebook(f"notebooks/{next((ROOT / 'notebooks').glob(f'{lesson}_*.ipynb')).name}")
    lab.run_all_cells()
    assert not lab.get_errors(), lab.get_errors()
    return lab.wait_for_widgets()


def measure_repaint(lab: Lab, widget: Locator, trigger: Callable[[], object]) -> float:
    """Return the milliseconds from the input event of `trigger` until the widget is repainted."""
    widget.evaluate(OBSERVER_SCRIPT)
    trigger()
    lab.page.wait_for_function("timings.paints.length", polling=100, timeout=30_000)
    lab.page.wait_for_timeout(200)
    return lab.page.evaluate("timings.paints.at(-1) - timings.inputs[0]")


def summarize_repaints(label: str, times: list[float]) -> Row:
    return Row(f"Repaint: {label}", f"{median(times):.0f} ms (worst {max(times):.0f})")


def select_option(widget: Locator, index: int) -> None:
    first = widget.locator("select").first
    first.select_option(index=index % first.locator("option").count())


def measure_dropdown(lab: Lab, widget: Locator) -> list[float]:
    """Time switching the widget's first dropdown between its first and last options."""
    return [
        measure_repaint(lab, widget, partial(select_option, widget, -(round_index % 2)))
        for round_index in range(ROUNDS)
    ]


def measure_clicks(lab: Lab, widget: Locator) -> list[float]:
    """Time selecting successive faults, or removing the only one, at the diagram's first arrow."""
    times = []
    for _ in range(ROUNDS):
        widget.locator(".rl-row[aria-haspopup]").first.click(position={"x": 14, "y": 14})
        unchecked_items = widget.locator(".rl-item[aria-checked=false]")
        items = unchecked_items if unchecked_items.count() else widget.locator(".rl-item")
        times.append(measure_repaint(lab, widget, items.first.click))
    return times


def measure_slider(lab: Lab, widget: Locator, *keys: str) -> list[float]:
    """Time moving the widget's first slider, cycling through the arrow keys in `keys`."""
    handle, key_presses = widget.locator(".noUi-handle").first, islice(cycle(keys), ROUNDS)
    return [
        measure_repaint(lab, widget, partial(handle.press, f"Arrow{key}")) for key in key_presses
    ]


def measure_search(lab: Lab, widget: Locator) -> list[float]:
    """Time searching the strategy that holds, so that every schedule runs."""
    times = []
    for _ in range(ROUNDS):
        for index in (0, -1):  # Changing the selection clears the previous verdict.
            select_option(widget, index)
            lab.wait_until_idle()
        times.append(measure_repaint(lab, widget, widget.locator(".rl-foot button").click))
        assert "Held in all" in lab.get_output_html(widget)
    return times


def measure_drag(lab: Lab, widget: Locator) -> Row:
    """Count the repaints of a drag across every slider value, faster than the widget repaints."""
    handle, mouse = widget.locator(".noUi-handle").first, lab.page.mouse
    handle.press("End")
    lab.wait_until_idle()
    expected_html = lab.get_output_html(widget)
    handle.press("Home")
    lab.wait_until_idle()
    start, track = handle.bounding_box(), widget.locator(".noUi-base").first.bounding_box()
    value_count = int(float(handle.get_attribute("aria-valuemax")))
    x, y = start["x"] + start["width"] / 2, start["y"] + start["height"] / 2
    widget.evaluate(OBSERVER_SCRIPT)
    mouse.move(x, y)
    mouse.down()
    for value in range(1, value_count + 1):
        mouse.move(x + track["width"] * value / value_count, y)
    stopped = lab.page.evaluate("performance.now()")
    mouse.up()
    lab.wait_until_idle()
    paints = lab.page.evaluate("timings.paints")
    late = [time - stopped for time in paints if time > stopped]
    assert lab.get_output_html(widget) == expected_html, (
        "The final output does not match the slider's last value."
    )
    return Row(
        f"Dragging the storm's slider over {value_count} values",
        f"{len(paints)} redraws, {len(late)} after it stopped, "
        f"the last {max(late, default=0):.0f} ms after",
    )


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temp_directory:
        ignore = shutil.ignore_patterns("node_modules")
        shutil.copytree(ROOT / "notebooks", Path(temp_directory, "notebooks"), ignore=ignore)
        with open_lab(Path(temp_directory)) as lab:
            picker, sweep, *_ = open_widgets(lab, "04")
            yield summarize_repaints(
                "a click in the diagram (lesson 04)", measure_clicks(lab, picker)
            )
            yield summarize_repaints("a single run (lesson 04)", measure_dropdown(lab, picker))
            yield summarize_repaints("a whole search (lesson 04)", measure_search(lab, picker))
            yield summarize_repaints(
                "a sweep (lesson 04)", measure_slider(lab, sweep, "Right", "Left")
            )
            lab.close_notebook()

            picker = open_widgets(lab, "18")[0]
            yield summarize_repaints(
                "a click in the diagram, with SQL tables (lesson 18)", measure_clicks(lab, picker)
            )
            lab.close_notebook()

            write_notebook(Path(temp_directory, "answer.ipynb"), WRONG_ANSWER)
            lab.open_notebook("answer.ipynb")
            lab.run_all_cells()
            yield summarize_repaints(
                "a click in a failed check", measure_clicks(lab, lab.wait_for_widgets()[0])
            )
            lab.close_notebook()

            storm = open_widgets(lab, "03")[0]
            times = measure_slider(lab, storm, "Right", "Left")
            yield summarize_repaints("the storm, 1,000 clients (lesson 03)", times)
            yield measure_drag(lab, storm)
            lab.close_notebook()

            sweep = open_widgets(lab, "09")[0]
            # Use a new value each time, because the notebook may cache a repeated value.
            yield summarize_repaints(
                "a sweep of 20 runs (lesson 09)", measure_slider(lab, sweep, "Right")
            )
            lab.close_notebook()


if __name__ == "__main__":
    print_table(run_benchmark())
