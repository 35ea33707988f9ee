"""Redirect the clocks, timers and random functions in SQL to those of `functions.sql`.

Definitions are rewritten too, so this also applies to column defaults, views, triggers and
functions.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from retrylab.sim.postgres import timers
from retrylab.sim.postgres.tokens import Token, iter_tokens, quote_string

RELATIVE_TIME = re.compile(
    r"\s*(?:(?P<before>\d[\d:.]*)\s+)?(?P<word>now|today|tomorrow|yesterday)"
    r"(?P<after>\s*\(\)|\s+\d[\w:.+ -]*|\s+(?:allballs|utc|gmt|z))?\s*",
    re.IGNORECASE,
)
"""Matches the date and time input that the server resolves with its real clock."""

_RELATIVE_TIME_ELEMENT = re.compile(rf'[\[({{,]"?{RELATIVE_TIME.pattern}"?[,\])}}]', re.IGNORECASE)
_BOUND = r"""\s*(?:"?\d[^,]*|now|today[^,]*|tomorrow[^,]*|yesterday[^,]*|-?infinity)?\s*"""
_TIME_RANGE = re.compile(rf"\s*[\[(]{_BOUND},{_BOUND}[\])]\s*", re.IGNORECASE)

_CLOCK_KEYWORDS = {"current_date", "current_time", "current_timestamp"}
_CLOCK_KEYWORDS |= {"localtime", "localtimestamp"}
_CATALOG_FUNCTIONS = {"now", "transaction_timestamp", "statement_timestamp", "clock_timestamp"}
_CATALOG_FUNCTIONS |= {"timeofday", "age", "set_config", "pg_sleep", "pg_sleep_for"}
_CATALOG_FUNCTIONS |= {"pg_sleep_until"}
# An extension can install these in any schema.
_EXTENSION_FUNCTIONS = {"gen_random_uuid", "gen_random_bytes", "uuid_generate_v4"}
_UNSUPPORTED_FUNCTION = re.compile(
    r"uuid_generate_v1(mc)?|uuidv[47]|gen_salt|pgp_(sym|pub)_encrypt(_bytea)?|normal_rand"
    r"|array_shuffle|array_sample|moddatetime|pg_postmaster_start_time|pg_conf_load_time"
    r"|pg_xact_commit_timestamp\w*|pg_last_committed_xact"
)
_ACTIVITY_TIME_COLUMNS = {"backend_start", "xact_start", "query_start", "state_change", "waitstart"}
# After these words, a name and a parenthesis are not a function call.
_DEFINITION_KEYWORDS = {"function", "procedure", "table", "into", "references", "exists", "view"}
_DEFINITION_KEYWORDS |= {"with", "copy", "index"}
_TIME_TYPES = {"date", "time", "timetz", "timestamp", "timestamptz", "zone"}
_TIME_RANGE_TYPES = {"daterange", "tsrange", "tstzrange"}
_TIME_RANGE_TYPES |= {"datemultirange", "tsmultirange", "tstzmultirange"}
_LANGUAGES = {"sql", "plpgsql", "c", "internal"}
_BLOCK_KEYWORDS = {";", "begin", "then", "else", "loop"}
_IMMEDIATE_COMMANDS = {";", "set", "reset", "show", "begin", "start", "rollback", "savepoint"}
_TIMER_GUARD = (
    "EXCEPTION WHEN query_canceled THEN IF retrylab.raise_timer_error() THEN RAISE; END IF; END; "
)
_NO_TOKEN = Token("symbol", "", 0, 0)

Mode = Literal["statement", "sql", "plpgsql", "dynamic"]
"""What is being rewritten: a client's query, a function body, or a string for `EXECUTE`."""


class UnsupportedSqlError(Exception):
    """The SQL uses real time or unseeded randomness in a way that cannot be redirected."""

    def __init__(self, feature: str, advice: str = "") -> None:
        super().__init__(
            f"This SQL uses {feature}, which cannot follow virtual time and the seed, so it was "
            f"not sent. {advice}".strip()
        )


class TimeLiteral(NamedTuple):
    """A string that matches `RELATIVE_TIME`."""

    value: str
    has_time_type: bool
    """Whether the SQL states a date or time type. Otherwise only the server knows the type."""


class TimerAssignment(NamedTuple):
    """A SET or RESET that precedes every statement of its query that can wait."""

    name: str
    milliseconds: int | None
    """The new value, or None for the session's initial value."""


class RewrittenSql(NamedTuple):
    fragments: tuple[str | TimeLiteral, ...]
    timer_assignments: tuple[TimerAssignment, ...]

    def render_sql(self, render_literal: Callable[[TimeLiteral], str]) -> str:
        """Return the SQL, with the text that `render_literal` returns for each time literal."""
        return "".join(
            fragment if isinstance(fragment, str) else render_literal(fragment)
            for fragment in self.fragments
        )


@lru_cache(maxsize=512)
def rewrite_sql(sql: str, is_superuser: bool) -> RewrittenSql:
    """Rewrite `sql`, or raise `UnsupportedSqlError`.

    `sql` may set deadlock_timeout only if `is_superuser` is true.
    """
    return _Rewriter(sql, "statement", is_superuser).rewrite_tokens()


@lru_cache(maxsize=512)
def has_real_clock_call(code: str) -> bool:
    """Return whether the function body `code` reads the clock or sleeps without being rewritten."""
    tokens = [_NO_TOKEN, *iter_tokens(code), _NO_TOKEN]
    for previous, token, following in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_call = token.keyword in _CATALOG_FUNCTIONS - {"age"} and following.keyword == "("
        is_use = previous.keyword not in (".", "as", *_DEFINITION_KEYWORDS)
        if is_use and (is_call or token.keyword in _CLOCK_KEYWORDS):
            return True
    return False


def _has_relative_time_element(value: str) -> bool:
    """Return whether `value` has array or range syntax, with an element such as "now"."""
    return value.lstrip().startswith(("[", "(", "{")) and bool(_RELATIVE_TIME_ELEMENT.search(value))


class _Rewriter:
    def __init__(self, sql: str, mode: Mode, is_superuser: bool) -> None:
        self._sql, self._mode, self._is_superuser = sql, mode, is_superuser
        self._tokens = list(iter_tokens(sql))
        self._names = {token.identifier for token in self._tokens}
        self._edits: list[tuple[int, int, str | TimeLiteral]] = []
        """The start offset, end offset and replacement of each change."""
        self._assignments: list[TimerAssignment] = []
        self._may_have_waited = False
        self._statement_start = 0
        self._open_blocks: list[Token] = []
        """The BEGIN and CASE tokens that have no END yet."""

    def rewrite_tokens(self) -> RewrittenSql:
        for index, token in enumerate(self._tokens):
            if token.keyword == ";":
                if self._get_keyword(self._statement_start) not in _IMMEDIATE_COMMANDS:
                    self._may_have_waited = True
                self._statement_start = index + 1
            elif token.kind == "string":
                self._rewrite_string(index)
            elif token.identifier:
                self._reject_unsupported_name(index)
                self._rewrite_name(index)
                if self._mode == "plpgsql":
                    self._guard_exception_handlers(index)
        fragments: list[str | TimeLiteral] = []
        offset = 0
        for start, end, replacement in sorted(self._edits, key=lambda edit: edit[:2]):
            fragments += [self._sql[offset:start], replacement]
            offset = end
        return RewrittenSql((*fragments, self._sql[offset:]), tuple(self._assignments))

    def _get_token(self, index: int) -> Token:
        return self._tokens[index] if 0 <= index < len(self._tokens) else _NO_TOKEN

    def _get_keyword(self, index: int) -> str:
        return self._get_token(index).keyword

    def _replace_tokens(self, first: int, last: int, replacement: str | TimeLiteral) -> None:
        self._edits.append((self._tokens[first].start, self._tokens[last].end, replacement))

    def _list_statement_keywords(self, count: int) -> list[str]:
        return [self._get_keyword(self._statement_start + offset) for offset in range(count)]

    def _is_routine_definition(self) -> bool:
        first, *others = self._list_statement_keywords(4)
        is_routine = not {"function", "procedure", "routine"}.isdisjoint(others)
        return first in ("create", "alter") and is_routine

    def _reject_unsupported_name(self, index: int) -> None:
        name = self._tokens[index].identifier
        if self._get_keyword(index + 1) == "(" and _UNSUPPORTED_FUNCTION.fullmatch(name):
            raise UnsupportedSqlError(f"{name}()")
        if name in _ACTIVITY_TIME_COLUMNS and self._names & {"pg_stat_activity", "pg_locks"}:
            raise UnsupportedSqlError(f"the server's real time in the column {name}")
        if name == "tablesample" and "repeatable" not in self._names:
            raise UnsupportedSqlError("TABLESAMPLE", "Add REPEATABLE (seed).")

    def _rewrite_name(self, index: int) -> None:
        token = self._tokens[index]
        name, previous = token.identifier, self._get_keyword(index - 1)
        is_call = self._get_keyword(index + 1) == "("
        if token.keyword in _CLOCK_KEYWORDS and previous not in (".", "as"):
            self._replace_tokens(index, index, f"retrylab.{name}{'' if is_call else '()'}")
        elif name in timers.NAMES:
            self._rewrite_timer_command(index)
        elif is_call and (name in _CATALOG_FUNCTIONS or name in _EXTENSION_FUNCTIONS):
            first = index - 2 if previous == "." and index > 1 else index
            schema = self._tokens[first].identifier if first < index else "pg_catalog"
            if (
                (schema == "pg_catalog" or name in _EXTENSION_FUNCTIONS)
                and self._get_keyword(first - 1) not in _DEFINITION_KEYWORDS
                and not (name == "age" and self._has_several_arguments(index + 1))
            ):
                self._replace_tokens(first, index, f"retrylab.{name}")

    def _has_several_arguments(self, opening_index: int) -> bool:
        depth = 0
        for token in self._tokens[opening_index:]:
            depth += {"(": 1, "[": 1, ")": -1, "]": -1}.get(token.keyword, 0)
            if depth == 0 or (depth == 1 and token.keyword == ","):
                break
        return depth == 1

    def _rewrite_timer_command(self, index: int) -> None:
        """Rewrite the SET, RESET or SHOW command, if any, for the timer at `index`."""
        name, scope = self._tokens[index].identifier, self._get_keyword(index - 1)
        first = index - 2 if scope in ("local", "session") else index - 1
        command = self._get_keyword(first)
        if command == "set" and self._is_routine_definition():
            raise UnsupportedSqlError(f"{name} in a SET clause", "Use SET LOCAL in the body.")
        if command not in ("set", "reset", "show"):
            return
        if first > 0 and self._get_keyword(first - 1) not in _BLOCK_KEYWORDS:
            return  # It is a column of an UPDATE.
        if name == timers.DEADLOCK and command != "show" and not self._is_superuser:
            return
        last = index
        while self._get_token(last + 1) is not _NO_TOKEN and self._get_keyword(last + 1) != ";":
            last += 1
        value = "".join(token.value for token in self._tokens[index + 2 : last + 1])
        is_reset = command == "reset" or value == "default"
        if self._mode == "dynamic" or (self._mode != "statement" and command == "show"):
            raise UnsupportedSqlError(
                f"{command.upper()} {name} in a function", "Use set_config or current_setting."
            )
        # The server reports no progress within a query, but `set_config` sends a notice.
        if self._mode != "statement" or (self._may_have_waited and command != "show"):
            argument = "NULL" if is_reset else quote_string(value)
            call = f"retrylab.set_config('{name}', {argument}, {scope == 'local'})"
            do_block = f"DO {quote_string(f'BEGIN PERFORM {call}; END')}"
            commands = {"sql": f"SELECT {call}", "plpgsql": f"PERFORM {call}"}
            self._replace_tokens(first, last, commands.get(self._mode, do_block))
        elif is_reset or command == "show":
            self._replace_tokens(index, index, f"retrylab.{name}")
            if is_reset:
                self._assignments.append(TimerAssignment(name, None))
        elif (milliseconds := timers.parse_milliseconds(value)) is not None:
            normalized = timers.format_milliseconds(milliseconds)
            self._replace_tokens(index, last, f"retrylab.{name} = '{normalized}'")
            self._assignments.append(TimerAssignment(name, milliseconds))

    def _guard_exception_handlers(self, index: int) -> None:
        """Track the open PL/pgSQL blocks, and nest the current one if `index` starts its handlers.

        The handlers then catch a timer's error instead of a cancellation.
        """
        token = self._tokens[index]
        previous, following = self._get_keyword(index - 1), self._get_keyword(index + 1)
        if previous in (".", "as"):
            return
        if token.keyword == "begin" or (token.keyword == "case" and previous != "end"):
            self._open_blocks.append(token)
        elif not self._open_blocks:
            return
        elif token.keyword == "end" and not (
            following in ("if", "loop") and previous in _BLOCK_KEYWORDS
        ):
            self._open_blocks.pop()
        elif token.keyword == "exception" and following == "when":
            block_start = self._open_blocks[-1].end
            self._edits.append((block_start, block_start, " BEGIN"))
            self._edits.append((token.start, token.start, _TIMER_GUARD))

    def _rewrite_string(self, index: int) -> None:
        value, previous = self._tokens[index].value, self._get_keyword(index - 1)
        is_do_block = self._get_keyword(self._statement_start) == "do" or previous == "do"
        is_query_argument = self._get_keyword(index - 2).startswith("query_to_xml")
        if _has_relative_time_element(value):
            self._check_compound_literal(index)
        if value.lower() in timers.NAMES:
            if self._get_keyword(index - 2) == "current_setting":
                self._replace_tokens(index, index, f"'retrylab.{value}'")
            elif "pg_settings" in self._names:
                raise UnsupportedSqlError(f"{value} in pg_settings", "Use SET or SHOW.")
        elif RELATIVE_TIME.fullmatch(value):
            self._rewrite_time_literal(index)
        elif previous == "language":
            return
        elif is_do_block or (previous == "as" and self._is_routine_definition()):
            language = self._find_language("plpgsql" if is_do_block else "sql")
            if language in ("sql", "plpgsql"):
                self._rewrite_code(index, "sql" if language == "sql" else "plpgsql")
        elif is_query_argument or (
            self._mode in ("plpgsql", "dynamic") and "execute" in self._names
        ):
            self._rewrite_code(index, "dynamic")

    def _find_language(self, default: str) -> str:
        for index in range(self._statement_start, len(self._tokens)):
            if self._get_keyword(index) == ";":
                break
            is_parameter = self._get_keyword(index - 1) in ("(", ",", "in", "out")
            if self._get_keyword(index) == "language" and not is_parameter:
                language = self._get_token(index + 1).value.lower()
                if language not in _LANGUAGES:
                    raise UnsupportedSqlError(f"a function in the language {language}")
                return language
        return default

    def _rewrite_code(self, index: int, mode: Mode) -> None:
        """Rewrite the content of the string at `index`, which is SQL or PL/pgSQL."""
        code = self._tokens[index].value
        rewritten = _Rewriter(code, mode, self._is_superuser).rewrite_tokens()
        if len(rewritten.fragments) > 1:
            text = rewritten.render_sql(lambda literal: quote_string(literal.value))
            self._replace_tokens(index, index, f" {quote_string(text)}")

    def _find_cast_types(self, index: int) -> list[str]:
        """Return the types that the token at `index` is cast to, innermost first."""
        type_names = []
        while self._get_keyword(index + 1) in ("::", "as"):
            index += 4 if self._get_keyword(index + 3) == "." else 2
            type_names.append(self._get_token(index).identifier)
            if self._get_keyword(index + 1) == ")":
                index += 1
        return type_names

    def _check_compound_literal(self, index: int) -> None:
        """Reject the array or range at `index` if its elements are times, as in '[now,)'."""
        value = self._tokens[index].value
        type_names = [*self._find_cast_types(index), self._get_keyword(index - 1)]
        if not (_TIME_TYPES | _TIME_RANGE_TYPES).isdisjoint(type_names):
            raise make_time_literal_error(value)
        is_text = not {"text", "varchar", "json", "jsonb"}.isdisjoint(type_names)
        if _TIME_RANGE.fullmatch(value) and not is_text:
            raise make_time_literal_error(value)

    def _rewrite_time_literal(self, index: int) -> None:
        value, previous = self._tokens[index].value, self._get_keyword(index - 1)
        is_aliased = self._get_keyword(index + 1) == "as" and self._get_keyword(index - 2) != "cast"
        cast_types = [] if is_aliased else self._find_cast_types(index)
        has_time_cast = not _TIME_TYPES.isdisjoint(cast_types)
        is_text = cast_types[:1] in (["text"], ["varchar"], ["character"])
        if "enum" in self._names or (is_text and not has_time_cast):
            return
        if self._mode == "statement" and not is_text:
            # The server evaluates such a literal once, when it parses the statement.
            literal = TimeLiteral(value, has_time_cast or previous in _TIME_TYPES)
            self._replace_tokens(index, index, literal)
        elif has_time_cast and value.strip().lower() == "now":
            self._replace_tokens(index, index, " retrylab.now()")
        else:
            raise make_time_literal_error(value)


def make_time_literal_error(value: str) -> UnsupportedSqlError:
    return UnsupportedSqlError(
        f"the string {value!r} where it may be a date or a time",
        "Use now() or current_date, or cast the string to text.",
    )
