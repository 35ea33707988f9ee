"""Tests of the class report and the feedback pages in Chromium."""

import io
import re
from dataclasses import replace
from itertools import product

import pytest
from lab_driver import open_browser
from PIL import Image
from playwright.sync_api import expect

from retrylab.course import catalog
from retrylab.grading.execution.evaluator import grade_document
from retrylab.grading.reports.html import write_feedback, write_html
from retrylab.grading.results import Results, Submission
from retrylab.grading.submissions.notebook import Document
from retrylab.views.assets import bundle_styles
from retrylab.views.palette import build_theme_css

WCAG_AA_RATIO = 4.5
FUTURE_STEPS_OVERLAY = '<div class="rl-future"></div>'
ANSWER = """\
import httpx

async def charge_once(client, customer, cents):
    for _ in range(3):
        try:  # No key is sent.
            reply = await client.post("/charges", json={"customer": customer, "cents": cents})  # 1
            return reply.json()["id"] if reply else None
        except httpx.TransportError:
            pass
"""
# Returns each visible HTML text with its sRGB colour and background, composited on a canvas.
LIST_TEXT_COLOURS = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const paintColour = (colour, opacity) => {
        Object.assign(context, { fillStyle: colour, globalAlpha: opacity }).fillRect(0, 0, 1, 1);
        return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    };
    const hasText = element => [...element.childNodes].some(
        node => node.nodeType === Node.TEXT_NODE && node.data.trim());
    return [...document.querySelectorAll("body *:not(svg *, [aria-disabled=true])")]
        .filter(element => hasText(element) && element.checkVisibility())
        .map(element => {
            const styles = [];
            for (let node = element; node; node = node.parentElement)
                styles.unshift(getComputedStyle(node));
            let opacity = 1, background = paintColour("white", 1);
            for (const style of styles) {
                opacity *= style.opacity;
                background = paintColour(style.backgroundColor, opacity);
            }
            return [element.textContent, paintColour(styles.at(-1).color, opacity), background];
        });
}"""


def compute_luminance(colour):
    channels = [value / 255 for value in colour]
    red, green, blue = (
        value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4
        for value in channels
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def compute_contrast_ratio(*colours):
    darker, lighter = sorted(map(compute_luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    [entry] = [entry for entry in catalog() if entry.name == "charge_once"]
    document = Document.from_sources(ANSWER)
    failed = grade_document(entry.load_exercise(), document, with_diagrams=True)
    verdicts = {
        "ada": replace(failed, warnings=("Call `uuid4`.",), output="printed"),
        "bob": replace(failed, case="another case"),
        "eve": replace(failed, status="passed"),
        "kim": replace(failed, status="error"),
    }
    rows = [Submission("a.py", name, (v,), comment="See `key`.") for name, v in verdicts.items()]
    directory = tmp_path_factory.mktemp("reports")
    write_html(Results(tuple(rows)), directory / "report.html")
    write_feedback(Results(tuple(rows)), directory, max_points=20)
    return directory


@pytest.fixture(scope="module")
def page():
    with open_browser() as browser:
        yield browser.new_page()


def test_contrast_ratio_matches_wcag_reference_values():
    assert compute_contrast_ratio([0] * 3, [255] * 3) == pytest.approx(21)
    assert compute_contrast_ratio([0x77] * 3, [255] * 3) == pytest.approx(4.48, abs=0.01)


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("filename", ["report.html", "ada.html"])
def test_text_meets_wcag_aa_contrast(page, report_directory, filename, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto((report_directory / filename).as_uri())
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    expect(page.locator("[data-steps]")).to_have_count(0)
    colours = page.evaluate(LIST_TEXT_COLOURS)
    page.locator(".rl-row[aria-current=true]").first.press("Home")
    expect(page.locator(".rl-here").first).to_contain_text("client.post")
    expect(page.locator(".rl-future").first).to_be_visible()
    colours += page.evaluate(LIST_TEXT_COLOURS)
    ratios = [(text, compute_contrast_ratio(*pair)) for text, *pair in colours]
    assert len(ratios) > 50
    assert {(text, ratio) for text, ratio in ratios if ratio < WCAG_AA_RATIO} == set()


def capture_theme_colours(page, scheme, overlay_html):
    """Return each theme colour of `scheme` by name, as it is painted under `overlay_html`."""
    names = re.findall(r"--rl-([\w-]+): light-dark", build_theme_css())
    swatches = "".join(
        f'<div style="height:10px;background:var(--rl-{name})"></div>' for name in names
    )
    page.goto("about:blank")
    page.set_content(
        f"<style>{bundle_styles('stepper.css')}</style>"
        f'<div class="rl rl-sheet" style="color-scheme:{scheme}">{swatches}{overlay_html}</div>'
    )
    image = Image.open(io.BytesIO(page.locator(".rl-sheet").screenshot())).convert("RGB")
    return {name: image.getpixel((5, 10 * index + 5)) for index, name in enumerate(names)}


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("overlay_html", ["", FUTURE_STEPS_OVERLAY], ids=["past", "future"])
def test_diagram_colours_meet_wcag_aa_contrast_on_every_background(page, scheme, overlay_html):
    # A diagram is SVG, and draws its text in any of these colours over any of the tints.
    colours = capture_theme_colours(page, scheme, overlay_html)
    assert (max(colours["red"]) - min(colours["red"]) < 10) == bool(overlay_html)
    backgrounds = [name for name in colours if name == "paper" or name.endswith("-tint")]
    foregrounds = [name for name in colours if name not in (*backgrounds, "rule")]
    assert foregrounds and backgrounds
    for foreground, background in product(foregrounds, backgrounds):
        ratio = compute_contrast_ratio(colours[foreground], colours[background])
        assert ratio >= WCAG_AA_RATIO, f"{foreground} on {background}"


def test_bar_opens_one_counterexample(page, report_directory):
    page.goto((report_directory / "report.html").as_uri())
    expect(page.locator(".rl-frame")).to_have_count(0)
    page.locator(".bar > summary").first.click()
    expect(page.locator(".rl-frame")).to_have_count(1)
    expect(page.locator(".rl-frame")).to_be_visible()


@pytest.mark.parametrize("filename", ["report.html", "ada.html"])
@pytest.mark.parametrize(("sandbox", "notice_count"), [("", 1), ("allow-scripts", 0)])
def test_trust_notice_shows_only_without_scripts(
    page, report_directory, filename, sandbox, notice_count
):
    page.goto("about:blank")
    page.set_content(f'<iframe sandbox="allow-same-origin {sandbox}"></iframe>')
    html = (report_directory / filename).read_text("utf-8")
    page.locator("iframe").evaluate("(frame, html) => frame.srcdoc = html", html)
    frame = page.frame_locator("iframe")
    expect(frame.locator("h2").first).to_be_visible()
    expect(frame.locator(".notice:visible")).to_have_count(notice_count)
