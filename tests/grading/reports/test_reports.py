import base64
import csv
import json
import os
import re
import tracemalloc
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import retrylab
from retrylab.grading.atomic import write_file_atomically
from retrylab.grading.gradebook.record import Record, write_record
from retrylab.grading.gradebook.worksheet import render_worksheet
from retrylab.grading.reports.html import write_github_summary, write_html
from retrylab.grading.reports.machine_formats import write_junit
from retrylab.grading.results import Results, Submission, Verdict

SVG = '<svg xmlns="http://www.w3.org/2000/svg"><text>lost</text></svg>'
PASSED = Verdict("search", "03", "passed", 3, "Held.", schedules=218)
FAILED = Verdict(
    "charge",
    "04",
    "failed",
    2,
    "Ada was charged 2 times.",
    schedules=4,
    case="a lost reply",
    plan="drop-response at shop POST /charges #1",
    diagram_svg=SVG,
)
BROKEN = Verdict("charge", "04", "error", 2, "Cell 3 has a syntax error.")
HOSTILE_TEXT = '</pre></code>\n\n<script>1</script> [a](b) **b** "q" ]]> Zoë \x00\x1b[2J\udc80'
ESCAPED_TEXT = HOSTILE_TEXT.replace("\x00\x1b", r"\x00\x1b").replace("\udc80", r"\udc80")


def build_submission(name, *verdicts, **more):
    return Submission(f"class/{name}", name, verdicts, **more)


CLASS = Results(
    (
        build_submission("ada", PASSED, FAILED),
        build_submission("grace", PASSED, BROKEN),
        build_submission(
            "empty", replace(BROKEN, name="search", status="timeout", max_score=3), BROKEN
        ),
        build_submission(
            "late",
            replace(PASSED, status="not_attempted"),
            replace(BROKEN, status="unavailable"),
        ),
    ),
    interrupted=True,
    unfinished=("class/last",),
)
TEXTS = ("message", "case", "plan", "where", "output", "traceback", "diagram_text")
HOSTILE_VERDICT = replace(
    FAILED, diagram_svg="", warnings=(HOSTILE_TEXT,), **dict.fromkeys(TEXTS, HOSTILE_TEXT)
)
HOSTILE_CLASS = Results(
    (build_submission(HOSTILE_TEXT, HOSTILE_VERDICT, warnings=(HOSTILE_TEXT,)),) * 2,
    True,
    (HOSTILE_TEXT,),
)


def build_record(results):
    pending_rows = [Submission(path, os.path.basename(path), ()) for path in results.unfinished]
    return Record((*results.submissions, *pending_rows))


def write_json(results, path):
    write_record(build_record(results), path)


def write_csv(results, path):
    path.write_bytes(render_worksheet(build_record(results)))


@pytest.fixture
def render_report(tmp_path):
    def render_report(writer, results):
        writer(results, tmp_path / "report")
        return (tmp_path / "report").read_text(encoding="utf-8-sig")

    return render_report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_json_has_documented_fields(render_report):
    report = json.loads(render_report(write_json, CLASS))
    assert (report["format"], report["version"]) == (1, retrylab.__version__)
    assert (report["interrupted"], report["unfinished"]) == (True, ["class/last"])
    ada = report["submissions"][0]
    assert (ada["path"], ada["score"], ada["max_score"]) == ("class/ada", 3, 5)
    expected = {"name": "charge", "status": "failed", "score": 0, "max_score": 2, "schedules": 4}
    expected |= {"message": FAILED.message, "plan": FAILED.plan}
    assert expected.items() <= ada["exercises"][1].items()


def test_json_preserves_text_except_lone_surrogates(render_report):
    report = json.loads(render_report(write_json, HOSTILE_CLASS))
    assert report["submissions"][0]["name"] == HOSTILE_TEXT.replace("\udc80", "?")


def test_junit_distinguishes_failures_from_errors(render_report):
    suites = ElementTree.fromstring(render_report(write_junit, CLASS))
    keys = ("name", "tests", "failures", "errors", "skipped")
    assert [[suite.get(key) for key in keys] for suite in suites] == [
        ["ada", "2", "1", "0", "0"],
        ["grace", "2", "0", "1", "0"],
        ["empty", "2", "0", "2", "0"],
        ["late", "2", "1", "0", "1"],
        ["class/last", "1", "0", "1", "0"],
    ]
    assert FAILED.plan in suites.find(".//failure").text


def test_junit_is_well_formed_for_any_text(render_report):
    suites = ElementTree.fromstring(render_report(write_junit, HOSTILE_CLASS))
    assert suites[0].get("name") == suites.find(".//system-out").text == ESCAPED_TEXT


def test_worksheet_does_not_render_ungraded_submission_as_zero(render_report):
    rows = csv.DictReader(render_report(write_csv, CLASS).splitlines())
    assert [[row[key] for key in ("student", "score", "ungraded", "charge")] for row in rows] == [
        ["ada", "3", "0", "0"],
        ["grace", "3", "1", "could not grade (error)"],
        ["empty", "could not grade", "2", "could not grade (error)"],
        ["late", "0", "0", "unavailable"],
        ["last", "could not grade", "0", ""],
    ]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\n=1", "＝1"])
def test_worksheet_escapes_formulas_in_names(render_report, name):
    results = Results((build_submission(name, PASSED, warnings=(name,)),))
    [row] = csv.DictReader(render_report(write_csv, results).splitlines())
    assert row["student"][0] == row["notes"][0] == "'"
    assert name.strip() in row["student"]


def test_html_embeds_diagrams_and_has_no_external_links(render_report):
    page = Page(render_report(write_html, CLASS))
    links = [value for _, tag in page.tags for key, value in tag.items() if key in ("src", "href")]
    assert all(link.startswith(("#", "data:")) for link in links)
    images = {base64.b64decode(link.split(",")[1]).decode() for link in links if link[0] != "#"}
    assert images == {SVG}
    for text in (
        "empty: could not grade",
        "grace: 3 / 5 (could not grade 1)",
        "Not graded: class/last",
        FAILED.plan,
    ):
        assert text in page.text


@pytest.mark.parametrize("writer", [write_html, write_github_summary])
def test_html_and_summary_escape_learner_text(render_report, writer):
    html = render_report(writer, HOSTILE_CLASS)
    if writer is write_github_summary:
        html = MarkdownIt().render(html)
    page = Page(html)
    assert ESCAPED_TEXT in page.text
    assert not [
        tag for tag, attributes in page.tags if tag == "script" or "b" in attributes.values()
    ]


def test_html_renders_backticks_in_messages_but_not_in_names_or_output(render_report):
    verdict = replace(FAILED, message="Use `<b>key</b>`.", output="`printed`")
    html = render_report(write_html, Results((build_submission("`ada`", verdict),) * 2))
    assert html.count("Use <code>&lt;b&gt;key&lt;/b&gt;</code>.") == 3
    assert "<pre>`printed`</pre>" in html and ">`ada`</a>" in html


def test_html_chart_includes_rare_mistakes(render_report):
    rows = [build_submission(str(n), replace(FAILED, case=f"case {n}")) for n in range(12)]
    page = Page(render_report(write_html, Results(tuple(rows))))
    assert page.tags.count(("details", {"class": "bar"})) == 12
    assert "2 more" in page.text


def test_summary_is_appended_within_github_size_limit(tmp_path):
    path = tmp_path / "summary"
    path.write_text("An earlier command's words.")
    wordy = build_submission("ada", replace(FAILED, message="x" * 4000))
    write_github_summary(Results((wordy,) * 300), path)
    text = path.read_text(encoding="utf-8")
    assert re.fullmatch(r"An earlier .* 0 / 2.*See the HTML report\.\n", text, re.DOTALL)
    assert path.stat().st_size < 2**20


def test_html_is_streamed(tmp_path):
    big = Results((build_submission("ada", replace(FAILED, diagram_svg=SVG * 500)),) * 300)
    write_html(CLASS, tmp_path / "warm.html")
    tracemalloc.start()
    try:
        write_html(big, tmp_path / "report.html")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "report.html").stat().st_size / 5


def test_interrupted_write_keeps_previous_file(tmp_path):
    def generate_chunks():
        yield b"half"
        raise KeyboardInterrupt

    (tmp_path / "report").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_file_atomically(tmp_path / "report", generate_chunks())
    assert os.listdir(tmp_path) == ["report"]
    assert (tmp_path / "report").read_text() == "old"
