"""Replace experiments with a `SkippedResult` while an answer is loaded.

An experiment is a call of `check`, `run`, `explore` or a view. It tests or displays an answer, and
is not part of the answer.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator
from typing import Any

from retrylab.grading.loading.ast_utils import FUNCTION_NODES

__all__ = [
    "EXPERIMENT_FUNCTIONS",
    "SKIPPED_GLOBAL",
    "SkippedResult",
    "is_experiment",
    "is_view",
    "replace_statements",
]

SKIPPED_GLOBAL = "__skipped__"
"""The name of the global variable that holds a `SkippedResult`."""
EXPERIMENT_FUNCTIONS = ("check", "run", "explore")

_SIMPLE_STATEMENTS = (
    *(ast.Expr, ast.Assert, ast.Assign, ast.AnnAssign, ast.AugAssign),
    *(ast.Import, ast.ImportFrom),
)
# Live mode starts real processes, and nest_asyncio would patch the simulator's tasks.
_VIEW_PACKAGES = (
    *("retrylab.views.", "retrylab.live.", "IPython.display.", "ipywidgets."),
    *("matplotlib.", "seaborn.", "plotly.", "altair.", "nest_asyncio.", "nest_asyncio2."),
)


def is_view(path: str) -> bool:
    return f"{path}.".startswith(_VIEW_PACKAGES)


def is_experiment(path: str) -> bool:
    """Return whether calling the object at the dotted import `path` is an experiment."""
    if is_view(path):
        return True
    function_name = path.rpartition(".")[2]
    is_in_retrylab = path.startswith("retrylab.")
    return is_in_retrylab and function_name in (*EXPERIMENT_FUNCTIONS, "once_answered")


class SkippedResult:
    """A null object that accepts common operations, so that the code using it continues."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> SkippedResult:
        return self

    __getitem__ = __setitem__ = __enter__ = __add__ = __radd__ = __lt__ = __gt__ = __call__

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 1

    def __format__(self, spec: str) -> str:
        return "<an experiment that was not run>"


def replace_statements(node: ast.stmt, should_skip: Callable[[ast.stmt], bool]) -> ast.stmt:
    """Return `node` without the simple statements for which `should_skip` is true.

    A skipped statement is replaced with one that binds its names to a `SkippedResult`. `node` is
    not modified, and is returned itself if nothing is skipped.
    """
    if isinstance(node, _SIMPLE_STATEMENTS):
        if not should_skip(node):
            return node
        targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in _find_bound_names(node)]
        replacement = (
            ast.Assign(targets, ast.Name(SKIPPED_GLOBAL, ast.Load())) if targets else ast.Pass()
        )
        return ast.fix_missing_locations(ast.copy_location(replacement, node))
    if isinstance(node, (*FUNCTION_NODES, ast.ClassDef)):
        return node
    changed = node
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        children = getattr(node, block, [])
        new_children = [replace_statements(child, should_skip) for child in children]
        if new_children != children:
            changed = copy.copy(changed)
            setattr(changed, block, new_children)
    return changed


def _find_bound_names(node: ast.stmt) -> Iterator[str]:
    parts = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    for part in getattr(node, "names", parts):
        if isinstance(part, ast.alias):
            yield part.asname or part.name.partition(".")[0]
        else:
            names = (child for child in ast.walk(part) if isinstance(child, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))
