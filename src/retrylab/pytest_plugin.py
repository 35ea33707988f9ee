"""A pytest plugin that adds a failed run's diagram and replay command to the test report.

pytest loads it for every project in the environment, so it must not import the simulator.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Generator, Iterator
from typing import Any

import pytest

__all__: list[str] = []

# The prefix of the temporary variables in pytest's rewritten `assert` statements.
_ASSERT_VARIABLE_PREFIX = "@py_assert"
_MAX_DIAGRAMS = 10
_MAX_RESULTS = 3


def _find_failed_results(error: BaseException, result_types: tuple[type, ...]) -> list[Any]:
    """Return the failed results in the innermost traceback frame of `error` that has any.

    If the failing line of that frame references some of them, return only those.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    lines = traceback.extract_tb(error.__traceback__)
    for frame, line in reversed(list(zip(frames, lines, strict=False))):
        identifiers = set(re.findall(r"\w+", line.line or ""))
        variables = {name: frame.f_globals[name] for name in identifiers if name in frame.f_globals}
        variables.update(frame.f_locals)
        failed_by_name = {}
        for name, value in variables.items():
            items = _unpack_container(value)
            failed = [item for item in items if type(item) in result_types and not item.ok]
            if failed:
                failed_by_name[name] = failed
        if not failed_by_name:
            continue
        referenced_names = [
            name
            for name in failed_by_name
            if name in identifiers or name.startswith(_ASSERT_VARIABLE_PREFIX)
        ]
        names = referenced_names or list(failed_by_name)
        results = {id(result): result for name in names for result in failed_by_name[name]}
        # A search result already displays its counterexamples.
        counterexample_ids = {
            id(run) for result in results.values() for run in getattr(result, "counterexamples", ())
        }
        return [result for result in results.values() if id(result) not in counterexample_ids]
    return []


def _unpack_container(value: Any) -> Any:
    """Return the items of `value` if it is a dict, list or tuple, and otherwise `[value]`."""
    if type(value) is dict:
        return value.values()
    return value if type(value) in (list, tuple) else [value]


def _iter_report_sections(result: Any) -> Iterator[tuple[str, str]]:
    """Yield the `(title, text)` report sections for `result`.

    The summary is last, so that it stays visible in a terminal.
    """
    if getattr(result, "display_as_list", False):
        for index, run in enumerate(result.counterexamples[:_MAX_DIAGRAMS]):
            yield f"retrylab: failure [{index}]", repr(run)
    yield "retrylab: no verdict" if result.status == "no verdict" else "retrylab", repr(result)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    results = sys.modules.get("retrylab.core.results")
    if results and call.excinfo and report.failed:
        result_types = (results.Run, results.Counterexample, results.Exploration)
        for result in _find_failed_results(call.excinfo.value, result_types)[:_MAX_RESULTS]:
            for title, text in _iter_report_sections(result):
                # Sections of `longrepr` are kept by `--show-capture=no` and in JUnit XML.
                if hasattr(report.longrepr, "addsection"):
                    report.longrepr.addsection(title, text)
                else:
                    report.sections.append((title, text))
    return report
