"""Group a client's messages into requests, and describe each statement for the trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from retrylab.core.stores.sql_statement import MAX_TRACED_ROWS, format_rows
from retrylab.core.trace import format_count
from retrylab.sim.postgres import wire
from retrylab.sim.postgres.wire import Backend, Bind, BodyReader, Frontend, Message, Parse

if TYPE_CHECKING:
    from psycopg.abc import Transformer

    from retrylab.sim.sql.session import StatementExecution

SYNCHRONIZING_KINDS = (Frontend.QUERY, Frontend.FUNCTION_CALL, Frontend.SYNC)
"""The types of the messages that the server answers with ReadyForQuery."""
COPY_END_KINDS = (Frontend.COPY_DONE, Frontend.COPY_FAIL)
_FINAL_KINDS = (*SYNCHRONIZING_KINDS, *COPY_END_KINDS, Frontend.FLUSH, Frontend.TERMINATE)
_INTEGER_TYPES = (20, 21, 23)


@dataclass
class PreparedStatement:
    sql: str
    parameter_types: Sequence[int] = ()
    column_types: Sequence[int] = ()


@dataclass
class Portal:
    """A statement with its parameter values."""

    statement: PreparedStatement
    bind: Bind = Bind("", "")

    def decode_parameters(self) -> list[object]:
        return _decode_values(
            self.bind.values, self.statement.parameter_types, self.bind.parameter_formats
        )


@dataclass
class Request:
    """Consecutive messages of a client, of which at most one executes a statement."""

    messages: list[Message] = field(default_factory=list)
    described: list[PreparedStatement] = field(default_factory=list)
    """The statement of each Describe message that has no reply yet."""
    portal: Portal | None = None
    execution: StatementExecution | None = None
    error: dict[str, str] | None = None
    command_tags: list[str] = field(default_factory=list)
    _rows: list[bytes] = field(default_factory=list)
    _row_count = 0
    _result: tuple[str, bool] | None = None

    @property
    def is_synchronizing(self) -> bool:
        return self.messages[-1].kind in SYNCHRONIZING_KINDS

    def observe_reply(self, reply: Message) -> None:
        """Collect the types and the result that `reply` reports."""
        match reply.kind:
            case Backend.DATA_ROW:
                self._row_count += 1
                if self._row_count <= MAX_TRACED_ROWS:
                    self._rows.append(reply.body)
            case Backend.PARAMETER_DESCRIPTION if self.described:
                self.described[0].parameter_types = BodyReader(reply.body).read_integers(4)
            case Backend.ROW_DESCRIPTION if self.described:
                self.described.pop(0).column_types = wire.parse_column_types(reply.body)
            case Backend.ROW_DESCRIPTION if self.portal:
                self.portal.statement.column_types = wire.parse_column_types(reply.body)
            case Backend.NO_DATA if self.described:
                self.described.pop(0)
            case Backend.COMMAND_COMPLETE | Backend.PORTAL_SUSPENDED:
                self.command_tags.append(wire.decode_text(reply.body[:-1]))
                self._result = self._result or self._format_result(self.command_tags[0])
            case Backend.ERROR:
                self.error = wire.parse_error_fields(reply.body)

    def describe_result(self) -> tuple[str, bool]:
        """Return the trace text of the result, and whether the statement may have changed a row.

        A query with several statements is described by its first.
        """
        if self.error:
            text = wire.encode_text(self.error.get("M", "")).decode(errors="replace")
            return "error: " + text.partition("\n")[0], False
        return self._result or ("done", True)

    def _format_result(self, tag: str) -> tuple[str, bool]:
        if self.portal and self.portal.statement.column_types:
            types, formats = self.portal.statement.column_types, self.portal.bind.result_formats
            rows = [_decode_row(body, types, formats) for body in self._rows]
            return format_rows(rows, self._row_count), bool(rows)
        count = tag.rpartition(" ")[2]
        if count.isdigit():
            return format_count(int(count), "row"), bool(int(count))
        return "rolled back" if tag == "ROLLBACK" else "done", True


class RequestParser:
    """Splits the messages of one connection into requests."""

    def __init__(self) -> None:
        self._statements: dict[str, PreparedStatement] = {}
        self._portals: dict[str, Portal] = {}
        self._request = Request()

    def pop_request(self, buffer: bytearray) -> Request | None:
        """Consume messages from `buffer`, and return the next request once it is complete."""
        while message := wire.pop_message(buffer):
            self._add_message(message)
            is_execute = message.kind == Frontend.EXECUTE
            # The Sync commits an implicit transaction, so it is part of the statement's result.
            if is_execute and buffer.startswith(wire.SYNC.encode_frame()):
                continue
            if is_execute or message.kind in _FINAL_KINDS:
                request, self._request = self._request, Request()
                return request
        return None

    def _add_message(self, message: Message) -> None:
        request = self._request
        request.messages.append(message)
        match message.kind:
            case Frontend.QUERY:
                request.portal = Portal(PreparedStatement(wire.decode_text(message.body[:-1])))
            case Frontend.PARSE:
                name, sql, parameter_types = Parse.decode_body(message.body)
                self._statements[name] = PreparedStatement(sql, parameter_types)
            case Frontend.BIND:
                bind = Bind.decode_body(message.body)
                statement = self._get_statement(bind.statement_name)
                self._portals[bind.portal_name] = Portal(statement, bind)
            case Frontend.DESCRIBE:
                name = wire.decode_text(message.body[1:-1])
                is_portal = message.body.startswith(b"P")
                statement = (
                    self._get_portal(name).statement if is_portal else self._get_statement(name)
                )
                request.described.append(statement)
            case Frontend.EXECUTE:
                request.portal = self._get_portal(BodyReader(message.body).read_string())

    # SQL can create a statement or a portal too, with PREPARE or DECLARE.

    def _get_statement(self, name: str) -> PreparedStatement:
        return self._statements.get(name) or PreparedStatement(f"EXECUTE {name}")

    def _get_portal(self, name: str) -> Portal:
        return self._portals.get(name) or Portal(PreparedStatement(f"FETCH FROM {name}"))


@cache
def _create_transformer() -> Transformer:
    from psycopg.adapt import Transformer

    return Transformer()


def _decode_values(
    values: Sequence[bytes | None], types: Sequence[int], formats: Sequence[int]
) -> list[object]:
    """Return `values` as Python objects, given their type OIDs and their format codes."""
    from psycopg.pq import Format

    decoded: list[object] = []
    for index, value in enumerate(values):
        oid = types[index] if index < len(types) else 0
        wire_format = Format(wire.is_binary_format(formats, index))
        try:
            loader = _create_transformer().get_loader(oid, wire_format)
            decoded.append(None if value is None else loader.load(value))
        except Exception:  # A value can be invalid for its type, or outside Python's range.
            decoded.append(value and value.decode(errors="replace"))
    return decoded


def _decode_row(body: bytes, types: Sequence[int], formats: Sequence[int]) -> list[object]:
    """Return the values of a data row as integers and text, whatever their wire format."""
    values = BodyReader(body).read_values()
    row: list[object] = []
    for index, (value, oid) in enumerate(zip(values, types, strict=False)):
        if value is None:
            row.append(None)
            continue
        text = value.decode(errors="replace")
        if wire.is_binary_format(formats, index):
            [decoded] = _decode_values([value], [oid], [1])
            if isinstance(decoded, bool):
                text = "t" if decoded else "f"
            elif not isinstance(decoded, bytes):
                text = str(decoded)
        row.append(int(text) if oid in _INTEGER_TYPES else text)
    return row
