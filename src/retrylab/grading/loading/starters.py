"""Distinguish unedited starter code from an attempted answer."""

from __future__ import annotations

import ast

from retrylab.grading.loading.ast_utils import FUNCTION_NODES, get_dotted_name, walk_executed_nodes

__all__ = ["has_unimplemented_function", "is_blank_definition"]


def has_unimplemented_function(node: ast.AST) -> bool:
    """Return whether `node` defines a function that raises `NotImplementedError`."""
    return isinstance(node, (*FUNCTION_NODES, ast.ClassDef)) and any(
        isinstance(inner, FUNCTION_NODES) and _raises_not_implemented(inner)
        for inner in ast.walk(node)
    )


def is_blank_definition(node: ast.AST | None) -> bool:
    """Return whether `node` is `name = ...`, or a definition with no implementation."""
    match node:
        case ast.Assign(value=value) | ast.AnnAssign(value=value):
            return is_blank_definition(value)
        case ast.Constant(value):
            return value is ...
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(values=parts):
            return bool(parts) and all(map(is_blank_definition, parts))
        case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body):
            return _raises_not_implemented(node) or all(map(_is_no_op, body))
        case ast.ClassDef(body=body, bases=[]):
            return all(_is_no_op(part) or is_blank_definition(part) for part in body)
    return False


def _is_no_op(node: ast.stmt) -> bool:
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()) | ast.Return(None):
            return True
        case ast.Return(ast.Constant(value)):
            return value is None or value is ...
    return False


def _raises_not_implemented(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Return whether `function` reaches `raise NotImplementedError` before any return or yield."""
    for part in function.body:
        if (
            isinstance(part, ast.Raise)
            and part.exc
            and get_dotted_name(part.exc) == "NotImplementedError"
        ):
            return True
        if any(isinstance(node, ast.Return | ast.Yield) for node in walk_executed_nodes(part)):
            return False
    return False
