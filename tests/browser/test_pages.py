"""Tests of static diagrams and the HTML report, in Chromium with only the DejaVu font."""

import asyncio
import contextlib
import re
import shutil
from pathlib import Path

import httpx
import matplotlib
import pytest
from click.testing import CliRunner
from lab_driver import open_browser, write_notebook
from playwright.sync_api import expect
from starlette.responses import JSONResponse

import retrylab
from retrylab.cli import app
from retrylab.core.faults.plan import FAULTS
from retrylab.views.diagram import render_diagram_svg

# Returns each label that overflows the diagram or its own shape, or that a later shape covers.
FIND_OVERFLOWING_LABELS = """svg => {
    const labels = [], texts = [...svg.querySelectorAll("text")];
    const getBox = node => node.getBoundingClientRect();
    const isInside = (a, b) => a.left >= b.left - 1 && a.right <= b.right + 1;
    const overlaps = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
    for (const text of texts) {
        const shape = text.previousElementSibling;
        const hasShape = shape?.tagName === "rect" && overlaps(getBox(text), getBox(shape));
        if (!isInside(getBox(text), getBox(hasShape ? shape : svg))) labels.push(text.textContent);
        for (const later of svg.querySelectorAll("text, rect"))
            if (text.compareDocumentPosition(later) & 4 && overlaps(getBox(text), getBox(later)))
                labels.push(text.textContent);
    }
    return labels;
}"""
ANSWER = """\
import asyncio, httpx

async def charge_once(client, customer, cents):
    for _ in range(3):
        try:
            order = {"customer": customer, "cents": cents}
            reply = await client.post("/charges", json=order)  # </script><img src=x> "é"
            return reply.json()["id"]
        except httpx.TransportError:
            await asyncio.sleep(1)
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    fonts = tmp_path_factory.mktemp("fonts")
    for font in Path(matplotlib.get_data_path(), "fonts", "ttf").glob("DejaVuSans*.ttf"):
        if "Display" not in font.name:
            shutil.copy(font, fonts)
    config = fonts / "fonts.conf"
    config.write_text(f"<fontconfig><dir>{fonts}</dir><cachedir>{fonts}</cachedir></fontconfig>")
    with open_browser(FONTCONFIG_FILE=str(config)) as browser:
        yield browser.new_page()


def create_shop(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            await process.redis.set("idempotency:acme:order-1", "WORKING " * 12, nx=True, ex=5)
            await process.redis.get("idempotency:acme:order-1")
            await process.effect("charge", customer="Ada Lovelace", cents=17500)
            await JSONResponse({"receipt": "ch_1"})(scope, receive, send)

    return handle_request


async def run_purchase_scenario(world, instances):
    world.serve("payments-gateway", create_shop, instances=instances)
    client = world.client("payments-gateway", headers={"Idempotency-Key": "order-1"})
    for _ in range(2):
        with contextlib.suppress(httpx.TransportError):
            await client.post("/sessions/1/commands?seq=1", json={"cents": 17500})
        await asyncio.sleep(100)
    world.note("The bank's statement arrives, and Ada reads it line by line. " * 2)
    assert len(world.effects()) == 1


def iter_diagrams():
    for instances in (1, 3):

        def run_diagram_scenario(world, instances=instances):
            return run_purchase_scenario(world, instances)

        sites = retrylab.run(run_diagram_scenario).sites
        for kind in FAULTS:
            for site in [site for site in sites if kind in site.kinds][:1]:
                yield render_diagram_svg(
                    retrylab.run(run_diagram_scenario, f"{kind} at {site.step}")
                )


def test_diagram_labels_do_not_overflow_or_overlap(page):
    diagrams = "".join(iter_diagrams())

    def find_overflowing_labels(html):
        page.set_content(html)
        return [
            text
            for svg in page.locator("svg").all()
            for text in svg.evaluate(FIND_OVERFLOWING_LABELS)
        ]

    assert find_overflowing_labels(diagrams) == []
    assert find_overflowing_labels(re.sub(r'textLength="[^"]*"', "", diagrams)), (
        "the font must overflow without textLength"
    )


def test_static_diagram_stops_shrinking_at_minimum_font_size(page):
    run = retrylab.run(lambda world: run_purchase_scenario(world, 2))
    page.set_content(f'<div style="width:400px">{run._repr_html_()}</div>')
    assert round(page.locator("img").evaluate("img => 12 * img.width / img.naturalWidth")) == 11


def test_html_report_steps_through_counterexample(page, tmp_path):
    write_notebook(tmp_path / "ada.ipynb", ANSWER)
    report = tmp_path / "report.html"
    options = ["--only", "charge_once", "--html", str(report)]
    CliRunner().invoke(app, ["grade", str(tmp_path / "ada.ipynb"), *options])
    requested_urls, errors = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(report.as_uri())

    expect(page.locator(".rl-effect")).not_to_have_count(0)
    page.locator(".rl-row[aria-current=true]").press("Home")
    expect(page.locator(".rl-here")).to_contain_text('# </script><img src=x> "é"')
    expect(page.locator(".rl-moment")).to_contain_text(re.compile(r"ada.ipynb, cell 1, line 7"))
    expect(page.locator(".rl-effect")).to_have_count(0)
    page.get_by_label("Step forward").click()
    expect(page.locator(".rl-counter")).to_contain_text("2 of")
    assert [url for url in requested_urls if not url.startswith("data:")] == [report.as_uri()]
    assert errors == []
