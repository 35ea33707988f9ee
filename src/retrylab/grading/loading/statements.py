"""A document's top-level statements, and the globals that each reads and binds.

Nothing is executed.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from retrylab.grading.loading.ast_utils import (
    FUNCTION_NODES,
    find_global_names,
    find_reflective_names,
    get_dotted_name,
    walk_executed_nodes,
    walk_nested_code,
)
from retrylab.grading.loading.parsing import InvalidSyntax, compile_statement, parse_cell
from retrylab.grading.loading.skipped_calls import SKIPPED_GLOBAL
from retrylab.grading.loading.starters import has_unimplemented_function, is_blank_definition
from retrylab.grading.submissions.notebook import Cell, Document

__all__ = ["PREDEFINED_NAMES", "CellStatement", "Outline"]

_HALTING_CALLS = {"input", "exit", "quit", "sys.exit", "os._exit", "os.abort", "breakpoint"}
PREDEFINED_NAMES = {
    *dir(builtins),
    "display",
    "get_ipython",
    "In",
    "Out",
    "_",
    "__file__",
    SKIPPED_GLOBAL,
}
_CHECK_CALL = re.compile(r"\bcheck\(\s*[\"']?(\w+)")


@dataclass(eq=False)
class CellStatement:
    """One top-level statement. `index` is its position among the document's statements."""

    index: int
    cell: Cell
    line: int
    node: ast.stmt | InvalidSyntax
    code: CodeType | None = None
    binds: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)
    """The globals that the statement reads, and those that its function bodies read or bind."""
    is_dynamic: bool = False
    """Whether it can read or bind globals that it does not name, like `%run` or `import *`."""

    @classmethod
    def from_node(
        cls, index: int, cell: Cell, node: ast.stmt, file: str, flags: int
    ) -> CellStatement:
        code = compile_statement(node, file, flags & __future__.annotations.compiler_flag)
        uses, binds = find_global_names(code)
        for inner in walk_nested_code(code):
            uses.update(*find_global_names(inner))
        is_dynamic = any(find_reflective_names(part) for part in (code, *walk_nested_code(code)))
        for part in ast.walk(node):
            match part:
                case ast.AnnAssign(annotation=text) | ast.arg(annotation=ast.AST() as text):
                    # Libraries such as Pydantic resolve string annotations at run time.
                    uses.update(re.findall(r"\w+", ast.unparse(text)))
                case ast.NamedExpr(ast.Name(name)) if name in uses:  # in a comprehension
                    binds.add(name)
                case ast.alias("*"):
                    is_dynamic = True
        return cls(index, cell, node.lineno, node, code, binds, uses, is_dynamic)

    @property
    def names(self) -> set[str]:
        return self.binds | self.uses

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, (*FUNCTION_NODES, ast.ClassDef))

    @property
    def import_path(self) -> str:
        """Return the imported path, such as "a.b" for `from a import b`, or "" for a non-import."""
        match self.node:
            case ast.Import([alias]):
                return alias.name
            case ast.ImportFrom(module, [alias]):
                return f"{module}.{alias.name}"
        return ""

    @property
    def is_assignment(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign)

    @property
    def is_inspection(self) -> bool:
        """Return whether the statement is an `assert`, or a call of `print` or `display`."""
        match self.node:
            case ast.Assert() | ast.Expr(ast.Call(ast.Name("print" | "display"))):
                return True
        return False

    @property
    def is_blank_starter(self) -> bool:
        return (
            self.node.is_blank
            if isinstance(self.node, InvalidSyntax)
            else is_blank_definition(self.node)
        )

    @property
    def is_unfinished(self) -> bool:
        return self.is_blank_starter or (
            not isinstance(self.node, InvalidSyntax) and has_unimplemented_function(self.node)
        )

    @property
    def is_infinite_loop(self) -> bool:
        match self.node:
            case ast.While(ast.Constant(always)) if always:
                return not any(isinstance(node, ast.Break) for node in ast.walk(self.node))
        return False

    def walk_executed_nodes(self) -> Iterator[ast.AST]:
        return iter(()) if isinstance(self.node, InvalidSyntax) else walk_executed_nodes(self.node)


class Outline:
    """The top-level statements of a document, in order, and indexed by the names they bind."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.statements: list[CellStatement] = []
        self.checked_names: set[str] = set()
        """The names that the document passes to `check`."""
        self.cells_with_magics: list[Cell] = []
        """The cells from which a magic or a shell command was dropped."""
        self.binders: dict[str, list[CellStatement]] = defaultdict(list)
        flags = 0
        for cell in document.cells:
            nodes, has_dropped_magic = parse_cell(cell.source)
            if has_dropped_magic:
                self.cells_with_magics.append(cell)
            self.checked_names.update(_CHECK_CALL.findall(cell.source))
            for node in _split_imports(nodes):
                index = len(self.statements)
                if isinstance(node, InvalidSyntax):
                    statement = CellStatement(index, cell, node.line, node, binds=set(node.names))
                else:
                    statement = CellStatement.from_node(
                        index, cell, node, document.get_traceback_filename(cell), flags
                    )
                    flags |= statement.code.co_flags if statement.code else 0
                self.statements.append(statement)
                for name in statement.binds:
                    self.binders[name].append(statement)

    def get_binding_statements(self, name: str) -> list[CellStatement]:
        """Return the statements that bind `name`.

        If there are none and the document checks `name`, return the dynamic statements that could
        bind it.
        """
        return self.binders[name] or [
            statement
            for statement in self.statements
            if statement.is_dynamic and name in self.checked_names and name not in statement.uses
        ]

    def has_attempt(self, name: str) -> bool:
        """Return whether the document defines `name` with code other than starter code."""
        binders = self.get_binding_statements(name)
        for statement in binders:
            is_standalone = statement.is_definition or name not in statement.uses
            if is_standalone and not statement.is_unfinished:
                return True
        if all(statement.is_definition for statement in binders):
            return False
        # A later statement may fill in a blank dict.
        return any(
            isinstance(node, ast.Attribute | ast.Subscript) and get_dotted_name(node.value) == name
            for statement in self.statements
            if name in statement.uses
            for node in statement.walk_executed_nodes()
        )

    def format_location(self, statement: CellStatement) -> str:
        return self.document.format_location(statement.cell, statement.line)

    def format_short_location(self, statement: CellStatement) -> str:
        """Return the cell of `statement` in a notebook, or its line in a Python file."""
        if statement.cell.label:
            return self.document.format_location(statement.cell)
        return self.format_location(statement)

    def find_warnings(self) -> Iterator[str]:
        """Yield a warning for each problem in the document, even if no answer is affected."""
        suffix = "Answers that do not need it are graded without it."
        defined_names = set(PREDEFINED_NAMES)
        for statement in self.statements:
            defined_names |= statement.names if statement.is_definition else statement.binds
        has_dynamic_statement = any(statement.is_dynamic for statement in self.statements)
        are_names_static = not self.cells_with_magics and not has_dynamic_statement
        for statement in self.statements:
            location = self.format_location(statement)
            if isinstance(statement.node, InvalidSyntax):
                yield f"{location}: syntax error ({statement.node.reason}). {suffix}"
            elif hazard := _describe_hazard(statement):
                yield f"{location}: {hazard}. {suffix}"
            elif are_names_static and isinstance(statement.node, ast.Expr | ast.Assign):
                undefined_names = statement.uses - defined_names
                if undefined_names:
                    yield f"{location}: NameError, {min(undefined_names)} is not defined. {suffix}"
        for cell in self.document.cells:
            if cell.exception_name not in ("", "SyntaxError", "NotImplementedError"):
                location = self.document.format_location(cell)
                yield f"{location}: raised {cell.exception_name} when last run. {suffix}"
        for cell in self.cells_with_magics:
            location = self.document.format_location(cell)
            yield f"{location}: ! commands and most magics are not run in grading."


def _split_imports(nodes: list[ast.stmt | InvalidSyntax]) -> Iterator[ast.stmt | InvalidSyntax]:
    """Split each multi-module import in `nodes`, so that each module can be loaded separately."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([name]), node) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in node.names:
                yield ast.copy_location(ast.ImportFrom(node.module, [name], node.level), node)
        elif not (isinstance(node, ast.AnnAssign) and node.value is None):
            yield node


def _describe_hazard(statement: CellStatement) -> str:
    """Return the statically detected reason that Run All would stop at `statement`, or ""."""
    if statement.is_infinite_loop:
        return "an endless loop at the top level"
    root = statement.node
    if isinstance(root, ast.Raise):
        return f"raises {get_dotted_name(root.exc) if root.exc else 'an error'}"
    for node in statement.walk_executed_nodes():
        match node:
            case ast.Call(function) if get_dotted_name(function) in _HALTING_CALLS:
                return f"{get_dotted_name(function)}() at the top level"
            case ast.BinOp(op=ast.Div() | ast.FloorDiv(), right=ast.Constant(0)):
                if isinstance(root, ast.Expr | ast.Assign):
                    return "raises ZeroDivisionError"
    return ""
