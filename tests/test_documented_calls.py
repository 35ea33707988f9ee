"""Tests that the manual lists each export of a module and shows only valid call arguments."""

import ast
import inspect
import pkgutil
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest

import retrylab

AGENTS = ["approvals", "bus", "loop", "model", "notes", "replay", "scripted", "threads"]
PAGES = {
    "agents.md": [f"agents.{name}" for name in AGENTS],
    "idempotency.md": ["idempotency"],
    "tools.md": ["tools", "tools.lab"],
}


def find_mismatches(text, exported):
    code = re.findall(r"(?s)```.*?```|`[^`]+`", text)
    named = set(re.findall(r"\w+", " ".join(code)))
    found = [f"{name} is not shown" for name in exported if name not in named]
    for call in extract_calls(code):
        if (name := ast.unparse(call.func)) in exported:
            arguments = [a for a in call.args if not isinstance(a, ast.Starred)]
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            try:
                inspect.signature(exported[name]).bind_partial(*arguments, **keywords)
            except TypeError as error:
                found.append(f"{name}: {error}")
    return found


def extract_calls(code):
    """Yield the calls in `code`. An argument value may be omitted, as in `f(a, *, key=, ...)`."""
    for span in code:
        if not span.startswith("```"):
            head, _, keywords = span.replace(", ...", "").partition("*, ")
            span = head + re.sub(r"(?<!\S)(\w+)(?=[,)])", r"\1=", keywords)
            span = re.sub(r"=(?=[,)])", "=0", span)
        with suppress(SyntaxError):
            tree = ast.parse(span.strip("`").removeprefix("python"))
            yield from (node for node in ast.walk(tree) if isinstance(node, ast.Call))


@pytest.mark.parametrize("page", PAGES)
def test_page_shows_each_export_with_valid_arguments(page):
    modules = [import_module(f"retrylab.{name}") for name in PAGES[page]]
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    assert find_mismatches(text, exported) == []


def test_checker_detects_renamed_parameter_and_undocumented_export():
    exported = {"send": lambda to, *, key: None, "wait": lambda: None}
    assert find_mismatches("`send(to, key=)`, `send(to, *, id, ...)` and wait", exported) == [
        "wait is not shown",
        "send: got an unexpected keyword argument 'id'",
    ]


def test_api_page_lists_exactly_each_modules_exports():
    text = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"(?m)^\| \[`(retrylab[\w.]+)`\]\S+ \| (.*) \|$", text))
    for package in map(import_module, ("retrylab.agents", "retrylab.tools")):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            rows.setdefault(module.name, "")
    for module, names in rows.items():
        assert re.findall(r"\w+", names) == getattr(import_module(module), "__all__", []), module
    for name in [*retrylab.__all__, *retrylab.views.__all__]:
        assert re.search(rf"`{name}\b", text), name
