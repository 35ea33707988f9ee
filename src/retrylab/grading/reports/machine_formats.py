"""Machine-readable reports: JUnit XML and Gradescope's results.json."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from retrylab.grading.atomic import write_file_atomically
from retrylab.grading.exercises.hidden_checks import HIDDEN_FAILURE_MESSAGE, redact_submission
from retrylab.grading.reports.labels import LABELS, UNFINISHED, escape_unprintable, format_details
from retrylab.grading.results import Results, Submission

_WITHHELD = "Submitted. Your score is shown when grades are published."

_JUNIT_TAGS = {
    "failed": "failure",
    "not_attempted": "failure",
    "error": "error",
    "timeout": "error",
    "unavailable": "skipped",
}


def write_junit(results: Results, path: Path) -> None:
    """Write `results` to `path` as JUnit XML: a suite per submission and a case per exercise."""

    def generate_chunks() -> Iterator[bytes]:
        yield b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="retrylab">\n'
        for suite in chain(
            map(_build_suite, results.submissions), map(_build_unfinished_suite, results.unfinished)
        ):
            outcomes = Counter(child.tag for case in suite.iter("testcase") for child in case)
            suite.set("tests", str(len(suite.findall("testcase"))))
            suite.set("failures", str(outcomes["failure"]))
            suite.set("errors", str(outcomes["error"]))
            suite.set("skipped", str(outcomes["skipped"]))
            indent(suite)
            yield tostring(suite, encoding="unicode").encode() + b"\n"
        yield b"</testsuites>\n"

    write_file_atomically(path, generate_chunks())


def _build_suite(submission: Submission) -> Element:
    name = escape_unprintable(submission.name)
    suite = Element("testsuite", name=name)
    properties = SubElement(suite, "properties")
    for key in ("path", "score", "max_score"):
        SubElement(
            properties,
            "property",
            name=key,
            value=escape_unprintable(str(getattr(submission, key))),
        )
    for verdict in submission.exercises:
        case = SubElement(suite, "testcase", classname=name, name=escape_unprintable(verdict.name))
        if tag := _JUNIT_TAGS.get(verdict.status):
            message = escape_unprintable(f"{LABELS[verdict.status]}: {verdict.message}")
            SubElement(case, tag, type=verdict.status, message=message).text = format_details(
                verdict
            )
        if verdict.output:
            SubElement(case, "system-out").text = escape_unprintable(verdict.output)
        if verdict.passed and verdict.warnings:
            SubElement(case, "system-err").text = escape_unprintable("\n".join(verdict.warnings))
    if submission.warnings:
        SubElement(suite, "system-err").text = escape_unprintable("\n".join(submission.warnings))
    return suite


def _build_unfinished_suite(path: str) -> Element:
    suite = Element("testsuite", name=escape_unprintable(path))
    case = SubElement(suite, "testcase", classname=escape_unprintable(path), name="grading")
    SubElement(case, "error", type="interrupted", message=UNFINISHED)
    return suite


def write_gradescope(results: Results, path: Path) -> None:
    """Write `results` to `path` in Gradescope's results.json format.

    Scores of hidden checks are visible only after grades are published.
    """
    [graded] = results.submissions
    redacted = redact_submission(graded)
    tests: list[dict[str, object]] = []
    for verdict, redacted_verdict in zip(graded.exercises, redacted.exercises, strict=True):
        if verdict.status == "unavailable":
            continue
        test: dict[str, object] = {"name": verdict.name}
        if verdict.is_graded or verdict.score:  # Gradescope shows a test without these as unscored.
            test |= {"score": verdict.score, "max_score": verdict.max_score}
        label = LABELS[redacted_verdict.status].capitalize()
        test["output"] = f"{label}. {format_details(redacted_verdict)}"
        if public := verdict.public:
            # The message is the same whether the hidden checks passed or failed.
            is_withheld = public.passed or public.message == HIDDEN_FAILURE_MESSAGE
            output = _WITHHELD if is_withheld else format_details(replace(public, traceback=""))
            tests.append({"name": f"{verdict.name}, before grading", "output": output})
            test["visibility"] = "after_published"
        tests.append(test)
    report = {
        "score": graded.score,
        "output": escape_unprintable(
            "\n".join(filter(None, [redacted.comment, *redacted.warnings]))
        ),
        **dict.fromkeys(["output_format", "test_output_format", "test_name_format"], "text"),
        "stdout_visibility": "hidden",
        "tests": [{"visibility": "visible"} | test for test in tests],
    }
    write_file_atomically(path, [json.dumps(report, indent=2).encode()])
