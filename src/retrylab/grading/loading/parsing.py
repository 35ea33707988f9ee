"""Parse a cell into statements, translating IPython syntax and recovering from syntax errors."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

__all__ = ["InvalidSyntax", "compile_statement", "parse_cell"]

# IPython's own transformer takes longer to import than an exercise takes to grade.
_BODY_EXECUTING_MAGICS = ("time", "capture", "prun")
_TIME_MAGIC = re.compile(r"(\s*)%time\s+(.*)")
_SUPPORTED_MAGIC = re.compile(r"(\s*)%?(run|cd|env|set_env) +([^=(\s].*)")
_MAGIC = re.compile(
    r"(\s*)(?:[%!?]|[\w, ]+=\s*[%!]|[\w.*]+\?{1,2}\s*$|(?:pip|conda|ls|cat) +[^=(\s])"
)
_STATEMENT_START = re.compile(r"(?!(?:else|elif|except|finally)\b)[^\s#)\]}]")
_DEFINITION = re.compile(
    r"^(?:[ \t]?(?:async\s+)?(?:def|class)\s+(\w+)|async\s+(\w+)\s*\(|(\w+)\s*(?::[^=\n]+)?=(?!=))",
    re.MULTILINE,
)
_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class InvalidSyntax:
    """Lines that do not parse, and the names that they appear to define."""

    line: int
    reason: str
    names: frozenset[str]
    is_blank: bool = False
    """Whether the lines are a block header whose body has only comments."""


def compile_statement(node: ast.stmt, filename: str, flags: int = 0) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(ast.Module([node], []), filename, "exec", flags, True, 0)
    return code


def parse_cell(source: str) -> tuple[list[ast.stmt | InvalidSyntax], bool]:
    """Return the top-level statements of `source`, and whether a magic was dropped.

    The statements keep their line numbers.
    """
    if magic := re.match(r"\s*%%(\w+)(.*)", source):
        if magic[1] in ("writefile", "file"):
            body = source[magic.end() + 1 :].removesuffix("\n") + "\n"
            call = f"get_ipython().run_cell_magic('writefile', {magic[2]!r}, {body!r})"
            return [*ast.parse(call).body], False
        if magic[1] not in _BODY_EXECUTING_MAGICS:
            return [], True
        source = "\n" * magic[0].count("\n") + source[magic.end() :]
    original = (textwrap.dedent(source) if re.match(r"\n*[ \t]", source) else source).split("\n")
    lines = list(original)
    try:
        nodes: list[ast.stmt | InvalidSyntax] = [*_parse_lines(lines, 0, len(lines))]
    except _PARSE_ERRORS:
        nodes = list(_parse_with_recovery(lines))
    has_dropped_magic = any(
        new != old and new.strip() == "pass" for new, old in zip(lines, original, strict=True)
    )
    return [inner for node in nodes for inner in _unwrap_exported_magic(node)], has_dropped_magic


def _unwrap_exported_magic(node: ast.stmt | InvalidSyntax) -> list[ast.stmt | InvalidSyntax]:
    """Return the statements inside `node` if it is an exported `%%time` magic, or `[node]`.

    Exporting a notebook as a script converts the body of such a magic to a string argument.
    """
    match node:
        case ast.Expr(
            ast.Call(
                ast.Attribute(attr="run_cell_magic" | "run_line_magic"),
                [ast.Constant(magic), *_, ast.Constant(str(code))],
            )
        ) if magic in _BODY_EXECUTING_MAGICS:
            return parse_cell("\n" * (node.lineno - 1) + code)[0]
    return [node]


def _parse_lines(lines: list[str], start: int, end: int) -> list[ast.stmt]:
    """Parse `lines[start:end]`, translating magics in place.

    A line is treated as a magic only if Python rejects it.
    """
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse("\n" * start + "\n".join(lines[start:end])).body
        except SyntaxError as error:
            if not _translate_magic(lines, min(error.lineno or 1, end) - 1):
                raise
        else:
            for node in body:
                compile_statement(node, "")  # Only compilation rejects `await` in a plain def.
            return body


def _translate_magic(lines: list[str], index: int) -> bool:
    """Replace the magic at `lines[index]` with Python, and return whether there was one."""
    if timed := _TIME_MAGIC.match(lines[index]):
        lines[index] = timed[1] + timed[2]
        return True
    if supported := _SUPPORTED_MAGIC.match(lines[index]):
        lines[index] = (
            f"{supported[1]}get_ipython().run_line_magic({supported[2]!r}, {supported[3]!r})"
        )
        return True
    magic = _MAGIC.match(lines[index])
    if not magic:
        return False
    last = index
    while lines[last].endswith("\\") and last + 1 < len(lines):
        last += 1
    lines[index : last + 1] = [magic[1] + "pass", *[""] * (last - index)]
    return True


def _parse_with_recovery(lines: list[str]) -> Iterator[ast.stmt | InvalidSyntax]:
    """Parse each statement separately, so that a syntax error affects only its statement."""
    starts = [0]
    decorated = False
    for line_index, line in enumerate(lines):
        if _STATEMENT_START.match(line):
            # A line that lost its indent is still part of the function around it.
            is_dedented = re.match(r"return\b", line) or _is_followed_by_indent(lines, line_index)
            if line_index and not decorated and not is_dedented:
                starts.append(line_index)
            decorated = line.startswith("@")
    starts.append(len(lines))
    index = 0
    while index < len(starts) - 1:
        end = index + 1
        while True:
            try:
                yield from _parse_lines(lines, starts[index], starts[end])
            except _PARSE_ERRORS as error:
                # An open string or bracket may span lines that only look like statements.
                unclosed = re.search("never closed|unterminated triple", str(error))
                if end == index + 1:
                    invalid_syntax = _build_invalid_syntax(lines, starts[index], starts[end], error)
                if unclosed and end + 1 < len(starts) and end - index < 100:
                    end += 1
                    continue
                yield invalid_syntax
                end = index + 1
            break
        index = end


def _is_followed_by_indent(lines: list[str], index: int) -> bool:
    """Return whether an indented line follows `lines[index]` although it opens no block."""
    if re.match(
        r"(async|def|class|if|for|while|with|try)\b|.*[:(\[{,\\\"']\s*(#.*)?$", lines[index]
    ):
        return False
    code = (line for line in lines[index + 1 : index + 5] if line.strip()[:1] not in ("", "#"))
    balanced = sum(map(lines[index].count, "([{")) == sum(map(lines[index].count, ")]}"))
    return balanced and '"""' not in lines[index] and next(code, "x")[0] in " \t"


def _build_invalid_syntax(
    lines: list[str], start: int, end: int, error: BaseException
) -> InvalidSyntax:
    names = frozenset(
        "".join(groups) for groups in _DEFINITION.findall("\n".join(lines[start:end]))
    )
    if not isinstance(error, SyntaxError):
        return InvalidSyntax(start + 1, "Python cannot parse this code", names)
    reason = error.msg
    if re.search("outside (of an )?async", reason):
        reason += "; write `async def` in place of `def`"
    code = [line for line in lines[start:end] if line.strip()[:1] not in ("", "#")]
    is_blank = len(code) == 1 and reason.startswith("expected an indented block")
    return InvalidSyntax(error.lineno or start + 1, reason, names, is_blank)
