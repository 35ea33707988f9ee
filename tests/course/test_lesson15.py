import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from retrylab.course.lesson15.node import NoNode, install

from .sources import replace_in_source

PROJECT = Path(__file__).parents[2] / "notebooks" / "15_vercel"

THREE_NODES = """
import time, uuid
from typing import TypedDict
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
class State(TypedDict, total=False):
    order: str
    cents: int
    decision: str
    receipt: str | None
def langgraph_charge_once(checkpointer, quote, pay):
    async def price(state):
        return {"cents": await quote(state["order"]), "receipt": None}
    def ask(state):
        return {"decision": interrupt({"order": state["order"], "cents": state["cents"]})}
    async def charge(state, config):
        if state["decision"] == "approve":
            key = state["order"]
            return {"receipt": await pay(state["cents"], key)}
    builder = StateGraph(State).add_sequence([price, ask, charge]).add_edge(START, "price")
    return builder.compile(checkpointer=checkpointer)
"""

FUNCTIONAL = """
import uuid
from langgraph.func import entrypoint, task
from langgraph.types import interrupt
def langgraph_charge_once(checkpointer, quote, pay):
    @task
    async def prepare(order):
        return await quote(order), str(uuid.uuid4())
    @entrypoint(checkpointer=checkpointer)
    async def flow(request):
        cents, key = await prepare(request["order"])
        if interrupt({"order": request["order"], "cents": cents}) == "deny":
            return {"receipt": None}
        return {"receipt": await pay(cents, key=key)}
    return flow
"""


def mutate_answer(*replacements):
    """Return THREE_NODES with `replacements` applied, given as old, new, old, new, ..."""
    source = THREE_NODES
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        source = replace_in_source(source, old, new)
    return source


def replace_key(expression):
    return mutate_answer('key = state["order"]', f"key = {expression}")


WRONG_ANSWERS = {
    "does nothing": (mutate_answer("price, ask, charge", "price"), "without asking Grace"),
    "never pays": (mutate_answer("price, ask, charge", "price, ask"), "never charged"),
    "pays before the interrupt": (
        mutate_answer(
            "price, ask, charge", "price, charge, ask", 'state["decision"] == "approve"', "1"
        ),
        "before Grace answered",
    ),
    "quotes in the node that asks": (
        mutate_answer(
            "    def ask(state):",
            '    async def ask(state):\n        state["cents"] = await quote(state["order"])',
            '{"decision":',
            '{"cents": state["cents"], "decision":',
        ),
        "a separate node",
    ),
    "shows no amount": (mutate_answer(', "cents": state["cents"]})', "})"), "Grace was shown"),
    "treats any answer as approval": (mutate_answer(' == "approve"', ""), 'Grace answered "deny"'),
    "keeps an old receipt": (mutate_answer(', "receipt": None', ""), "set it to None"),
    "drops the receipt": (
        mutate_answer('{"receipt": await', '{"decision": await'),
        "final state has None",
    ),
    "ignores the checkpointer": (
        mutate_answer("=checkpointer", "=InMemorySaver()"),
        "outlives a worker",
    ),
    "no key": (replace_key("None"), "must be a non-empty string"),
    "a key per run of the node": (replace_key("str(uuid.uuid4())"), "charged twice"),
    "the thread for a key": (
        replace_key('config["configurable"]["thread_id"]'),
        "an earlier order",
    ),
    "the amount for a key": (replace_key('str(state["cents"])'), "an earlier order"),
    "the date in the key": (
        replace_key('state["order"] + str(time.time() // 86400)'),
        "charged twice",
    ),
    "an uppercased key": (replace_key('state["order"].upper()'), "an earlier order"),
    "pays nothing for 0": (
        mutate_answer('== "approve"', '== "approve" and state["cents"]'),
        "never charged",
    ),
    "the task for a key": (
        replace_key('config["metadata"]["langgraph_checkpoint_ns"]'),
        "charged twice",
    ),
}


@pytest.mark.parametrize("source", [THREE_NODES, FUNCTIONAL], ids=["graph", "functional"])
def test_langgraph_charge_once_check_accepts_correct_answers(
    source, grade_source, require_dependency
):
    require_dependency(module="langgraph")
    verdict = grade_source("langgraph_charge_once", source)
    assert verdict.passed, verdict.message


@pytest.mark.parametrize("mistake", WRONG_ANSWERS)
def test_langgraph_charge_once_check_rejects_incorrect_answer_with_reason(
    mistake, grade_source, require_dependency
):
    require_dependency(module="langgraph")
    source, expected = WRONG_ANSWERS[mistake]
    verdict = grade_source("langgraph_charge_once", source)
    assert verdict.status == "failed"
    assert expected in verdict.message


def test_npm_lockfile_pins_versions_and_omits_registry_urls():
    dependencies = json.loads((PROJECT / "package.json").read_bytes())["dependencies"]
    locked = json.loads((PROJECT / "package-lock.json").read_bytes())["packages"]
    assert locked.pop("")["dependencies"] == dependencies
    for name, version in dependencies.items():
        assert re.fullmatch(r"\d+\.\d+\.\d+", version)
        assert locked[f"node_modules/{name}"]["version"] == version
    assert all("integrity" in entry and "resolved" not in entry for entry in locked.values())


class FakeExecutables:
    """Fakes node and npm, and records the npm commands that were run."""

    def __init__(self):
        self.version, self.npm_fails, self.installs = "v20.1.0\n", False, []

    def run_command(self, command, cwd=None, **options):
        if command[0] == "node":
            return subprocess.CompletedProcess(command, 0, self.version)
        self.installs.append(command)
        (cwd / "node_modules").mkdir()
        return subprocess.CompletedProcess(command, self.npm_fails, b"", b"npm error offline")


@pytest.fixture
def fake_executables(monkeypatch, tmp_path):
    fake_executables = FakeExecutables()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", fake_executables.run_command)
    return fake_executables


def test_install_caches_packages_and_copies_edited_scripts(fake_executables, tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    install(project)
    (project / "agent.mjs").write_text("// edited")
    directory = install(project).directory
    assert (directory / "agent.mjs").read_text() == "// edited"
    assert (directory.parent / "node_modules").is_dir() and not (project / "node_modules").exists()
    (command,) = fake_executables.installs
    assert command[:3] == ["npm", "ci", "--ignore-scripts"]


def test_install_reports_npm_error_and_caches_nothing(fake_executables):
    fake_executables.npm_fails = True
    with pytest.raises(NoNode, match="npm error offline"):
        install(PROJECT)
    fake_executables.npm_fails = False
    install(PROJECT)
    assert len(fake_executables.installs) == 2


def test_install_rejects_old_node_version(fake_executables):
    fake_executables.version = "v16.20.2\n"
    with pytest.raises(NoNode, match="v16.20.2 is too old"):
        install(PROJECT)


def test_install_reports_missing_node(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoNode, match="node is not on PATH"):
        install(PROJECT)
