"""Tests that every lesson package has the layout described in docs/contributing.md."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from retrylab import course
from retrylab.course import LESSONS
from retrylab.grading.exercises.question import Question

COURSE = Path(course.__file__).parent
GRADED_LESSONS = [lesson for lesson in LESSONS if lesson.exercises]


@pytest.mark.parametrize("lesson", GRADED_LESSONS, ids=lambda lesson: lesson.number)
def test_lesson_init_does_not_re_export_its_submodules(lesson):
    init_path = COURSE / f"lesson{lesson.number}" / "__init__.py"
    tree = ast.parse(init_path.read_bytes())
    assert ast.get_docstring(tree)
    modules = [node.module for node in tree.body if isinstance(node, ast.ImportFrom)]
    assert not [module for module in modules if f"lesson{lesson.number}" in module]


@pytest.mark.parametrize("lesson", GRADED_LESSONS, ids=lambda lesson: lesson.number)
def test_lesson_defines_one_module_per_exercise(lesson):
    package = f"retrylab.course.lesson{lesson.number}"
    check_modules = set()
    for exercise in lesson.load_exercises():
        module_name = lesson.get_module_name(exercise.name)
        if isinstance(exercise, Question):
            assert module_name == f"{package}.questions"
        else:
            assert module_name == f"{package}.check_{exercise.name}"
            assert exercise.check.__module__ == module_name
            check_modules.add(f"check_{exercise.name}")
    directory = COURSE / f"lesson{lesson.number}"
    assert {path.stem for path in directory.glob("check_*.py")} == check_modules


def test_catalog_entry_load_imports_single_exercise_module():
    script = """
import sys
from retrylab.course import catalog
next(entry for entry in catalog() if entry.name == "pick_instance").load_exercise()
print(*sorted(name for name in sys.modules if name.startswith("retrylab.course.lesson")))
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert imported == ["retrylab.course.lesson02", "retrylab.course.lesson02.check_pick_instance"]


@pytest.mark.parametrize("lesson", GRADED_LESSONS, ids=lambda lesson: lesson.number)
def test_coding_exercise_has_3_to_7_clauses(lesson):
    for exercise in lesson.load_exercises():
        if exercise.signature:
            assert 3 <= len(exercise.clauses) <= 7, exercise.name


def test_independence_contract_covers_every_lesson():
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    contracts = {entry["name"]: entry for entry in settings["tool"]["importlinter"]["contracts"]}
    contract = contracts["No lesson imports another"]
    assert contract["modules"] == ["retrylab.course.*"]
    exempt_targets = {rule.partition(" -> ")[2] for rule in contract["ignored_imports"]}
    assert exempt_targets == {"retrylab.course.kit.*", "retrylab.course.progress"}
