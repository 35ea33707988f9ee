import re
from base64 import b64decode
from xml.etree import ElementTree

from opentelemetry.trace import StatusCode, set_span_in_context

from retrylab.agents.tracing import Recorder
from retrylab.views.waterfall import waterfall


def add_span(recorder, name, start, end, parent=None, error=None):
    context = parent and set_span_in_context(parent)
    span = recorder.tracer.start_span(name, context, start_time=(100 + start) * 10**9)
    if error:
        span.set_status(StatusCode.ERROR, error)
    if end is not None:
        span.end((100 + end) * 10**9)
    return span


def parse_shapes(view):
    return list(ElementTree.fromstring(b64decode(re.search('base64,([^"]+)', view.html)[1])))


def test_waterfall_nests_children_and_scales_bars_by_duration():
    recorder = Recorder()
    root = add_span(recorder, "root", 0, 10)
    add_span(recorder, "second", 5, 10, root)
    add_span(recorder, "late", 8, 9, add_span(recorder, "first", 0, 2, root, error="Timeout"))
    view = waterfall(recorder.spans)
    assert [" ".join(line.split()) for line in view.text.splitlines()] == [
        "4 spans in 10 s",
        "0.000 s root 10 s",
        "0.000 s first 2 s ✗ Timeout",
        "8.000 s late 1 s",
        "5.000 s second 5 s",
    ]
    bars = [
        (int(s.get("x")), int(s.get("width"))) for s in parse_shapes(view) if s.get("rx") == "2"
    ]
    (left, root_width), *_, (middle, half) = bars
    assert middle - left == half == root_width / 2


def test_waterfall_labels_span_with_missing_parent():
    recorder = Recorder()
    add_span(recorder, "child", 1, 1, add_span(recorder, "lost", 0, None))
    assert "(parent missing)" in waterfall(recorder.spans).text
    assert "nothing to draw" in waterfall([]).text


def test_waterfall_escapes_text_and_reports_truncation():
    recorder = Recorder()
    for second in range(200):
        add_span(recorder, "<script>", second, second + 1, error="a & b\0")
    view = waterfall(recorder.spans, '"><b>')
    assert "<b>" not in view.html and "the first 150 spans" in view.text
    assert [shape.text for shape in parse_shapes(view)].count("<script>") == 150
