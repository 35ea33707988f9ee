"""Helpers that inspect syntax trees and code objects."""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator
from types import CodeType

__all__ = [
    "FUNCTION_NODES",
    "REFLECTIVE_NAMES",
    "find_global_names",
    "find_reflective_names",
    "get_dotted_name",
    "walk_executed_nodes",
    "walk_nested_code",
]

FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
REFLECTIVE_NAMES = frozenset(
    {"globals", "locals", "vars", "exec", "eval", "modules", "__main__", "run_line_magic"}
)
"""Code that uses one of these names can read or bind a global that its source does not name."""


def walk_executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants, except for the bodies of functions and lambdas."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, FUNCTION_NODES):
            pending += [*node.decorator_list, node.args]
        elif not isinstance(node, ast.Lambda):
            pending += ast.iter_child_nodes(node)


def get_dotted_name(node: ast.AST) -> str:
    """Return the dotted name of an expression, such as "a.b" for `a[0].b()`, or ""."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(value, attribute):
            return f"{get_dotted_name(value)}.{attribute}"
        case ast.Subscript(value) | ast.Call(value):
            return get_dotted_name(value)
    return ""


def walk_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code objects of the functions, classes and comprehensions nested in `code`."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from walk_nested_code(inner)


def find_global_names(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that `code` reads, and the globals that it binds.

    The bytecode is inspected because the compiler has already resolved the scopes in it.
    """
    reads, binds = set(), set()
    for instruction in dis.get_instructions(code):
        operation, _, scope = instruction.opname.partition("_")
        if scope in ("GLOBAL", "NAME", "FROM_DICT_OR_GLOBALS") and operation != "IMPORT":
            if operation != "STORE":
                reads.add(instruction.argval)
            if operation != "LOAD" and (scope == "GLOBAL" or code.co_name == "<module>"):
                binds.add(instruction.argval)
    return reads, binds


def find_reflective_names(code: CodeType) -> frozenset[str]:
    """Return the `REFLECTIVE_NAMES` that `code` uses, not counting a method like `redis.eval`."""
    names = REFLECTIVE_NAMES.intersection(code.co_names)
    if "eval" not in names or {"builtins", "__builtins__"}.intersection(code.co_names):
        return names
    global_reads, _ = find_global_names(code)
    return names if "eval" in global_reads else names - {"eval"}
