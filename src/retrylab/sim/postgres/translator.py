"""Translate a client's messages to those that the real server receives."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from retrylab.core.stores.sql_statement import parse_statement
from retrylab.sim.postgres import wire
from retrylab.sim.postgres.rewrite import (
    RELATIVE_TIME,
    TimeLiteral,
    TimerAssignment,
    UnsupportedSqlError,
    make_time_literal_error,
    rewrite_sql,
)
from retrylab.sim.postgres.tokens import iter_tokens, quote_string
from retrylab.sim.postgres.wire import Bind, Frontend, Message, Parse

REAL_DATABASE_MESSAGE = (
    "This code tried to reach a real database, {name!r}. Nothing was sent. Give psycopg or asyncpg "
    'the URL of a scratch database, from world.database(schema, server="postgresql://…").'
)
MAINTENANCE_DATABASES = ("postgres", "template1")
"""The databases to which a library connects to check that its own database exists.

The scratch database serves such a connection, but only its catalog queries.
"""
_DATABASE_LIST_QUERY = re.compile(r"SELECT .*\bFROM (?:pg_catalog\.)?pg_database\b", re.IGNORECASE)
_DAY_OFFSETS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_MAX_TIME_BYTES = 64
_TEXT_TYPES = (25, 1042, 1043)  # text, char, varchar
_RELATIVE_TIME_FIELD = re.compile(
    rb'(?:^|[\t,])"?(now|today|tomorrow|yesterday)"?(?:[\t,\r]|$)', re.IGNORECASE | re.MULTILINE
)
_TIMER_COLUMN = re.compile(rb"retrylab\.(?=\w+_timeout\0)")

TimeParameterFinder = Callable[[str, tuple[int, ...]], frozenset[int] | None]
"""Returns the indexes of a statement's date and time parameters, or None if it is invalid."""


class ServerWideCommandError(Exception):
    """The SQL would change the server outside the scratch database."""


def reject_server_wide_command(sql: str) -> None:
    if command := parse_statement(sql).server_wide_command:
        raise ServerWideCommandError(
            f"{command} would change the server outside the scratch database, so it was not sent."
        )


def _reject_maintenance_statement(sql: str, database_name: str) -> None:
    """Raise `ServerWideCommandError` if `sql` would depend on the contents of `database_name`."""
    statement = parse_statement(sql)
    is_catalog_query = statement.is_setup or _DATABASE_LIST_QUERY.match(statement.text)
    if not is_catalog_query and not statement.ends_transaction:
        raise ServerWideCommandError(REAL_DATABASE_MESSAGE.format(name=database_name))


def reject_relative_time_in_copy(messages: Sequence[Message]) -> None:
    """Raise `UnsupportedSqlError` if COPY data in `messages` has a relative time, like "now"."""
    data = b"".join(message.body for message in messages if message.kind == Frontend.COPY_DATA)
    if match := _RELATIVE_TIME_FIELD.search(data):
        raise UnsupportedSqlError(f"the value {match[1].decode()!r} in COPY data", "Use INSERT.")


def restore_column_names(row_description: Message) -> Message:
    """Return `row_description` without the prefix that `SHOW` adds to a redirected timer."""
    return row_description._replace(body=_TIMER_COLUMN.sub(b"", row_description.body))


class MessageTranslator:
    """Rewrites the SQL and the parameters that one connection sends."""

    def __init__(
        self,
        settings: dict[str, str],
        find_time_parameters: TimeParameterFinder,
        observe_sql: Callable[[str], None],
        database_name: str | None,
    ) -> None:
        self._database_name = database_name
        self._observe_sql = observe_sql
        self._settings, self._find_time_parameters = settings, find_time_parameters
        self._is_superuser = settings.get("is_superuser") == "on"
        self._statements: dict[str, Parse] = {}
        self._transaction_start = 0

    def list_timer_assignments(self, sql: str) -> Sequence[TimerAssignment]:
        return rewrite_sql(sql, self._is_superuser).timer_assignments

    def translate_message(self, message: Message, transaction_start: int) -> Message:
        """Return `message` rewritten. `transaction_start` is a Unix time in microseconds."""
        self._transaction_start = transaction_start
        if message.kind == Frontend.QUERY:
            return wire.make_query(self._translate_sql(wire.decode_text(message.body[:-1]), ()))
        if message.kind == Frontend.COPY_DATA:
            reject_relative_time_in_copy([message])
        if message.kind == Frontend.PARSE:
            parse = Parse.decode_body(message.body)
            parse = parse._replace(sql=self._translate_sql(parse.sql, parse.parameter_types))
            self._statements[parse.name] = parse
            return parse.encode_message()
        if message.kind == Frontend.BIND:
            bind = Bind.decode_body(message.body)
            if bind.statement_name in self._statements:
                values = [self._translate_value(bind, index) for index in range(len(bind.values))]
                return bind._replace(values=values).encode_message()
        return message

    def _translate_sql(self, sql: str, parameter_types: Sequence[int]) -> str:
        reject_server_wide_command(sql)
        if self._database_name in MAINTENANCE_DATABASES:
            _reject_maintenance_statement(sql, self._database_name)
        self._observe_sql(sql)
        rewritten = rewrite_sql(sql, self._is_superuser)

        def render_literal(literal: TimeLiteral) -> str:
            is_time = literal.has_time_type or has_inferred_time_type(literal)
            value = self._resolve_relative_time(literal.value) if is_time else literal.value
            return quote_string(value)

        def has_inferred_time_type(literal: TimeLiteral) -> bool:
            """Return whether the server infers a date or time type for `literal` as a parameter."""
            tokens = iter_tokens(sql)
            numbers = [token.value[1:] for token in tokens if token.keyword.startswith("$")]
            index = max([len(parameter_types), *map(int, filter(None, numbers))])
            probe_sql = rewritten.render_sql(
                lambda other: f" ${index + 1}" if other is literal else quote_string(other.value)
            )
            return self._is_time_parameter(probe_sql, parameter_types, index, literal.value)

        return rewritten.render_sql(render_literal)

    def _translate_value(self, bind: Bind, index: int) -> bytes | None:
        value, statement = bind.values[index], self._statements[bind.statement_name]
        types = statement.parameter_types
        if (
            value is None
            or len(value) > _MAX_TIME_BYTES
            or wire.is_binary_format(bind.parameter_formats, index)
            or (index < len(types) and types[index] in _TEXT_TYPES)
        ):
            return value
        text = wire.decode_text(value)
        if RELATIVE_TIME.fullmatch(text) and self._is_time_parameter(
            statement.sql, types, index, text
        ):
            return wire.encode_text(self._resolve_relative_time(text))
        return value

    def _is_time_parameter(self, sql: str, types: Sequence[int], index: int, value: str) -> bool:
        time_indexes = self._find_time_parameters(sql, tuple(types))
        if time_indexes is None:
            raise make_time_literal_error(value)
        return index in time_indexes

    def _resolve_relative_time(self, value: str) -> str:
        """Return `value`, such as "tomorrow 10:00", as an absolute time in the session's zone."""
        match = RELATIVE_TIME.fullmatch(value)
        assert match
        zone_name = self._settings["TimeZone"]
        try:
            zone = UTC if zone_name in ("UTC", "Etc/UTC", "GMT") else ZoneInfo(zone_name)
        except (ZoneInfoNotFoundError, ValueError):
            raise make_time_literal_error(value) from None
        elapsed = timedelta(microseconds=self._transaction_start)
        now = (datetime(1970, 1, 1, tzinfo=UTC) + elapsed).astimezone(zone)
        word = match["word"].lower()
        if word == "now":
            return now.isoformat(" ")
        date = now.date() + timedelta(days=_DAY_OFFSETS[word])
        return f"{date} {match['before'] or ''} {match['after'] or ''}"
