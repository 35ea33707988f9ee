"""A lexer for PostgreSQL's SQL and PL/pgSQL."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_TOKEN = re.compile(
    r"""(?P<space>\s+|--[^\n]*)
    |(?P<comment>/\*)
    |(?P<escaped>[eE]'(?:[^'\\]++|\\.|'')*+')
    |'(?P<plain>(?:[^']++|'')*+)'
    |(?P<tag>\$(?:[^\W\d]\w*)?\$)(?P<dollar>.*?)(?P=tag)
    |"(?P<quoted>(?:[^"]++|"")*+)"
    |(?P<word>[^\W\d][\w$]*)
    |(?P<symbol>::|\$\d+|\d+(?:\.\d*)?|.)""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_DELIMITER = re.compile(r"/\*|\*/")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|[0-7]{1,3}|u\w{4}|U\w{8}|.)|'(')", re.DOTALL)
_CONTROL_CHARACTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


class Token(NamedTuple):
    kind: Literal["word", "quoted", "string", "symbol"]
    value: str
    """The lowercase text of a word, or the content of a string or a quoted identifier."""
    start: int
    end: int

    @property
    def keyword(self) -> str:
        """Return the text of a word or a symbol, or "" for any other token."""
        return self.value if self.kind in ("word", "symbol") else ""

    @property
    def identifier(self) -> str:
        """Return the value of a word or a quoted identifier, or "" for a string or a symbol."""
        return self.value if self.kind in ("word", "quoted") else ""


def iter_tokens(sql: str) -> Iterator[Token]:
    """Yield the tokens of `sql`, without whitespace and comments."""
    offset = 0
    while match := _TOKEN.match(sql, offset):
        start, offset = match.span()
        match match.lastgroup:
            case "comment":
                offset = _find_comment_end(sql, start)
            case "escaped":
                yield Token("string", _ESCAPE.sub(_decode_escape, match[0][2:-1]), start, offset)
            case "plain":
                yield Token("string", match["plain"].replace("''", "'"), start, offset)
            case "dollar":
                yield Token("string", match["dollar"], start, offset)
            case "quoted":
                yield Token("quoted", match["quoted"], start, offset)
            case "word":
                yield Token("word", match[0].lower(), start, offset)
            case "symbol":
                yield Token("symbol", match[0], start, offset)


def _find_comment_end(sql: str, start: int) -> int:
    """Return the end offset of the block comment at `start`. Block comments nest."""
    depth = 0
    for delimiter in _COMMENT_DELIMITER.finditer(sql, start):
        depth += 1 if delimiter[0] == "/*" else -1
        if not depth:
            return delimiter.end()
    return len(sql)


def _decode_escape(match: re.Match[str]) -> str:
    escape = match[1] or match[2]
    if escape[0] in "01234567":
        return chr(int(escape, 8))
    if re.fullmatch(r"[xuU]0*[0-9a-fA-F]{1,5}", escape):
        return chr(int(escape[1:], 16))
    return _CONTROL_CHARACTERS.get(escape, escape)


def quote_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
