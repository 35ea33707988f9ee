"""Hints for common mistakes and for reuse of reference code, from an answer's source."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Collection

from retrylab.grading.exercises.exercise import Exercise
from retrylab.grading.loading.ast_utils import FUNCTION_NODES, get_dotted_name
from retrylab.grading.loading.statements import Outline
from retrylab.grading.loading.static_slice import StaticSlice

__all__ = ["describe_reference_reuse", "suggest_quotes", "suggest_rename"]

_REFERENCE_PACKAGES = (
    "retrylab.retry.",
    "retrylab.idempotency.",
    "retrylab.agents.",
    "retrylab.tools.",
)
_CONTROL_FLOW_NODES = (
    ast.If,
    ast.IfExp,
    ast.For,
    ast.AsyncFor,
    ast.While,
    ast.Match,
    ast.comprehension,
)


def suggest_quotes(node: object, error: NameError) -> str:
    """Return a hint if `error` comes from an unquoted option, as in `q = (c, 2)`, or ""."""
    name = error.name or ""
    if not isinstance(node, ast.Assign):
        return ""
    literal_nodes = (ast.Tuple, ast.List, ast.Dict, ast.Constant, ast.Name, ast.Load)
    parts = list(ast.walk(node.value))
    is_option_label = re.fullmatch(r"[A-Za-z]\d?", name) and not isinstance(node.value, ast.Name)
    is_question = get_dotted_name(node.targets[0]).startswith("q_")
    if (is_option_label or is_question) and all(isinstance(part, literal_nodes) for part in parts):
        return f'{name} has no quotes, so Python takes it for a variable. Write "{name}".'
    return ""


def suggest_rename(exercise: Exercise, outline: Outline, exercise_names: Collection[str]) -> str:
    """Return a hint if `outline` may define the answer to `exercise` under another name, or "".

    A definition matches if it has a similar name, or the parameters of `exercise.signature`.
    Definitions of `exercise_names` are never suggested.
    """
    candidates = {
        name: statement
        for statement in outline.statements
        for name in statement.binds
        if name not in exercise_names and not statement.import_path
    }
    parameter_names = re.findall(r"[(,]\s*(\w+)", exercise.signature or "")

    def is_similar_definition(name: str) -> bool:
        if exercise.name in name.lower():
            return True
        node = candidates[name].node
        if not parameter_names or not isinstance(node, FUNCTION_NODES):
            return False
        return [argument.arg for argument in node.args.args] == parameter_names

    similar_names = difflib.get_close_matches(exercise.name, candidates, n=1, cutoff=0.75)
    if not similar_names:
        similar_names = [name for name in candidates if is_similar_definition(name)]
    if not similar_names:
        return ""
    location = outline.format_short_location(candidates[similar_names[-1]])
    return (
        f"If `{similar_names[-1]}` in {location} is your answer, rename it: "
        f"it has to be called {exercise.name}."
    )


def describe_reference_reuse(selection: StaticSlice) -> str:
    """Return a warning if the answer has no control flow and calls the reference code, or ""."""
    nodes: list[ast.AST] = []
    for statement in selection.outline.statements:
        if statement.binds & selection.required_names and isinstance(statement.node, ast.stmt):
            nodes += ast.walk(statement.node)
    if any(isinstance(node, _CONTROL_FLOW_NODES) for node in nodes):
        return ""
    annotation_nodes: set[ast.AST] = set()
    for node in nodes:
        for field_name in ("annotation", "returns"):
            if annotation := getattr(node, field_name, None):
                annotation_nodes.update(ast.walk(annotation))
    used_names = [
        get_dotted_name(node)
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and node not in annotation_nodes
    ]
    for path in map(selection.resolve_import_path, [selection.name, *used_names]):
        if path.startswith(_REFERENCE_PACKAGES) and not path.startswith("retrylab.agents.model."):
            return (
                f"{selection.name} only calls the reference implementation `{path}`. That tests "
                "retrylab's code, not yours: write it yourself to get the practice."
            )
    return ""
