"""Tests of the report sections that the pytest plugin adds to failed tests."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import retrylab

SCENARIO_SOURCE = """
async def checkout_scenario(world):
    await world.spawn("worker", lambda process: process.effect("charge"))
    assert len(world.effects("charge")) == 1
"""
ASSERTION_STYLES = {
    "attribute": "result = retrylab.explore(checkout_scenario); assert result.ok",
    "truthiness": "result = retrylab.explore(checkout_scenario); assert result",
    "inline": "assert retrylab.explore(checkout_scenario).ok",
    "inline_truthiness": "assert retrylab.explore(checkout_scenario)",
    "message": "result = retrylab.explore(checkout_scenario); assert result.ok, result.message",
    "no_counterexample": "assert retrylab.explore(checkout_scenario).counterexample is None",
    "run": "assert retrylab.run(checkout_scenario, 'crash at worker return').ok",
    "result_list": "results = [retrylab.explore(checkout_scenario)]; assert all(results)",
    "second_result": (
        "other_run = retrylab.run(lambda world: 0)\n"
        "    assert retrylab.explore(checkout_scenario).ok"
    ),
}


@pytest.fixture(scope="module")
def failure_reports(tmp_path_factory):
    """Provide the failure text of each generated test, by name, from a project with no pytest
    config.
    """
    directory = tmp_path_factory.mktemp("project")
    test_bodies = ASSERTION_STYLES | {
        "unrelated": "result = retrylab.run(checkout_scenario); assert not result.ok",
        "limit": "assert retrylab.explore(checkout_scenario, max_schedules=1).ok",
        "keep_going": "assert retrylab.explore(checkout_scenario, keep_going=True).ok",
    }
    source = "".join(f"def test_{name}():\n    {body}\n" for name, body in test_bodies.items())
    (directory / "test_shop.py").write_text(f"import retrylab\n{SCENARIO_SOURCE}\n{source}")
    command = [sys.executable, "-m", "pytest", "--show-capture=no", "--junitxml=report.xml"]
    environment = {
        name: value for name, value in os.environ.items() if name not in ("CI", "BUILD_NUMBER")
    }
    completed = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    assert completed.stdout.count(b"- retrylab -") == len(ASSERTION_STYLES) + 1, completed.stdout
    cases = ElementTree.parse(directory / "report.xml").iter("testcase")
    return {case.get("name").removeprefix("test_"): case.find("failure").text for case in cases}


@pytest.mark.parametrize("style", ASSERTION_STYLES)
def test_plugin_reports_full_diagram_and_replay_expression(failure_reports, style):
    (section,) = re.split(r"-+ retrylab -+\n", failure_reports[style])[1:]
    namespace = {"retrylab": retrylab}
    exec(SCENARIO_SOURCE, namespace)
    replayed_run = eval(section.partition("Replay: ")[2], namespace)
    assert len(replayed_run.effects()) == 2
    assert repr(replayed_run).partition("\n")[2] in section


def test_plugin_reports_diagrams_then_source_lines_with_keep_going(failure_reports):
    diagram, failure_list = re.split(
        r"-+ retrylab(?:: failure \[0\])? -+\n", failure_reports["keep_going"]
    )[1:]
    assert 'Replay: retrylab.run(checkout_scenario, plan="crash at worker return #1")' in diagram
    assert 'test_shop.py, line 5  assert len(world.effects("charge")) == 1' in failure_list


def test_plugin_adds_no_section_without_failed_run(failure_reports):
    assert "- retrylab -" not in failure_reports["unrelated"]


def test_plugin_titles_section_no_verdict_when_schedule_limit_is_reached(failure_reports):
    assert "- retrylab: no verdict -" in failure_reports["limit"]


def test_plugin_does_not_import_simulator():
    code = "import sys, retrylab.pytest_plugin; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"retrylab.sim", "httpx", "redis"} & set(loaded_modules)
