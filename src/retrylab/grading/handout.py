"""Generate the students' version of a solution notebook."""

from __future__ import annotations

import ast
import copy
import json
import re
from collections.abc import Collection
from typing import Any

from retrylab.grading.exercises.hidden_checks import MarkerError, strip_hidden_parts
from retrylab.grading.loading.ast_utils import FUNCTION_NODES
from retrylab.grading.submissions.names import fold_name

__all__ = ["AuthoringError", "serialize_notebook", "build_student_notebook"]

Notebook = dict[str, Any]

_MARKER = re.compile(r"\s*#+\s*(?P<edge>BEGIN|END) SOLUTION\s*", re.IGNORECASE)
_TAGS = {"solutiononly", "hidden", "hiddentest", "hiddentests"}
_HIDDEN_CELL = re.compile(r"#+\s*HIDDEN( TESTS?)?\s*#*\s*", re.IGNORECASE)
_PLACEHOLDER = "raise NotImplementedError"


class AuthoringError(ValueError):
    """Raised when a solution notebook cannot be converted to a student version."""


def build_student_notebook(solution: Notebook, answers: Collection[str]) -> Notebook:
    """Return `solution` without its outputs, its hidden parts and its marked code.

    Inside a function, code between `### BEGIN SOLUTION` and `### END SOLUTION` becomes `raise
    NotImplementedError`. At the top level it is removed, leaving a stub for each name in `answers`
    that it defined: `name = ...`, or a function's signature.
    """
    notebook = copy.deepcopy(solution)
    notebook.get("metadata", {}).pop("widgets", None)
    cells = []
    for number, cell in enumerate(notebook["cells"], start=1):
        first = "".join(cell["source"]).lstrip().partition("\n")[0]
        tags = cell.get("metadata", {}).get("tags", [])
        if _HIDDEN_CELL.fullmatch(first) or _TAGS & set(map(fold_name, tags)):
            continue
        is_code = cell["cell_type"] == "code"
        source = "".join(cell["source"]).replace("\r\n", "\n")
        try:
            if (visible := strip_hidden_parts(source)) != source:
                visible = visible.strip("\n")
            starter_source = (
                _replace_solution_code(visible, answers)
                if is_code
                else _remove_solution_text(visible)
            )
            if is_code and visible != source:
                _parse_cell(starter_source)
        except (AuthoringError, MarkerError) as error:
            raise AuthoringError(f"cell {number}: {error}") from None
        if source and not starter_source.strip():
            continue
        cell["source"] = starter_source.splitlines(keepends=True)
        if is_code:
            cell.update(outputs=[], execution_count=None)
            cell.get("metadata", {}).pop("execution", None)
        cells.append(cell)
    notebook["cells"] = cells
    return notebook


def serialize_notebook(notebook: Notebook) -> str:
    """Serialize `notebook` in Jupyter's formatting, so that saving it in Jupyter makes no diff."""
    return json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n"


def _find_solution_regions(lines: list[str]) -> list[tuple[int, int]]:
    """Return the indexes of each pair of solution markers in `lines`, last pair first."""
    regions: list[tuple[int, int]] = []
    begin = None
    for index, line in enumerate(lines):
        if not (marker := _MARKER.fullmatch(line)):
            continue
        if marker["edge"].upper() == "END":
            if begin is None:
                raise AuthoringError(f"END SOLUTION on line {index + 1} has no BEGIN SOLUTION")
            regions.insert(0, (begin, index))
            begin = None
        elif begin is None:
            begin = index
        else:
            break
    if begin is not None:
        raise AuthoringError(f"BEGIN SOLUTION on line {begin + 1} has no END SOLUTION")
    return regions


def _remove_solution_text(text: str) -> str:
    lines = text.split("\n")
    for begin, end in _find_solution_regions(lines):
        del lines[begin : end + 1]
    return "\n".join(lines)


def _replace_solution_code(source: str, answers: Collection[str]) -> str:
    lines = source.split("\n")
    regions = _find_solution_regions(lines)
    if not regions:
        return source
    tree = _parse_cell(source)
    functions = [node for node in ast.walk(tree) if isinstance(node, FUNCTION_NODES)]
    for begin, end in regions:
        statements = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt) and begin < node.lineno <= end
        ]
        if not statements:
            raise AuthoringError(
                f"the solution markers at line {begin + 1} must enclose a whole statement"
            )
        first = min(statements, key=lambda node: (node.lineno, node.col_offset))
        indent = lines[first.lineno - 1][: first.col_offset]
        if not indent:
            replacement = [
                line
                for node in tree.body
                if node in statements
                for line in _build_stub(node, lines, answers)
            ]
        elif any(f is not first and first in ast.walk(f) for f in functions):
            replacement = [indent + _PLACEHOLDER]
        else:
            replacement = [indent + "..."]
        lines[begin : end + 1] = replacement
    starter = re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines)).strip("\n")
    _parse_cell(starter)
    return starter


def _build_stub(node: ast.stmt, lines: list[str], answers: Collection[str]) -> list[str]:
    """Return the stub lines that replace the top-level solution statement `node`."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return [f"{name} = ..."] if name in answers else []
        case ast.ClassDef(name=name) if name in answers:
            return [f"class {name}: ..."]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) if name in answers:
            keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
            returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            signature = f"{keyword} {name}({ast.unparse(node.args)}){returns}:"
            first = node.body[0]
            docstring = (
                lines[first.lineno - 1 : first.end_lineno] if ast.get_docstring(node) else []
            )
            indent = " " * first.col_offset if docstring else "    "
            return [signature, *docstring, indent + _PLACEHOLDER]
    return []


def _parse_cell(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        pass
    try:
        return ast.parse(re.sub(r"(?m)^([ \t]*)[%!].*", r"\1pass", source))
    except SyntaxError as error:
        raise AuthoringError(
            f"line {error.lineno} is not valid Python, with or without the solution: {error.msg}"
        ) from None
