"""Detection of variables that exist in a Jupyter kernel but are undefined during grading."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from retrylab.grading.loading.ast_utils import get_dotted_name
from retrylab.grading.loading.statements import CellStatement, Outline

__all__ = ["describe_kernel_name", "find_dynamic_reads"]

# The input and output caches of IPython's reference manual, and `_dh` and `_exit_code`.
_HISTORY_NAME = re.compile(r"In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code")
_MAGIC_TARGETS = re.compile(r"^[ \t]*(?:([\w, ]+)=[ \t]*[%!]|%store +-r +(.*))", re.MULTILINE)
_NAMESPACES = ("globals", "user_ns", "__main__")


def describe_kernel_name(name: str, outline: Outline) -> str:
    """Return why the undefined `name` would exist in a kernel, or "" if it would not."""
    if _HISTORY_NAME.fullmatch(name):
        return (
            f"reads `{name}`, a variable of Jupyter's input and output history, which grading "
            "does not keep. Assign the value to a variable of your own."
        )
    for cell in outline.cells_with_magics:
        for assigned, restored in _MAGIC_TARGETS.findall(cell.source):
            if name in re.findall(r"\w+", assigned + restored):
                return (
                    f"reads `{name}`, which is set by a magic or a ! command that grading does "
                    "not run. Assign it in plain Python."
                )
    return ""


def find_dynamic_reads(statement: CellStatement) -> Iterator[str]:
    """Yield the globals that `statement` reads indirectly, as in `globals()["Out"]`."""
    if not isinstance(statement.node, ast.stmt):
        return
    for node in ast.walk(statement.node):
        match node:
            case ast.Call(ast.Name("eval" | "exec"), [ast.Constant(str(code)), *_]):
                yield from re.findall(r"\w+", code)
            case (
                ast.Subscript(namespace, ast.Constant(str(name)))
                | ast.Call(ast.Attribute(namespace, "get"), [ast.Constant(str(name)), *_])
                | ast.Attribute(namespace, name)
            ) if get_dotted_name(namespace).endswith(_NAMESPACES):
                yield name
