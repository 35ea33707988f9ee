"""Encode and decode the messages of version 3 of PostgreSQL's frontend/backend protocol."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

PROTOCOL_VERSION = 3 << 16
CANCEL_REQUEST, SSL_REQUEST, GSS_REQUEST = 80877102, 80877103, 80877104
_MAX_STARTUP_BYTES = 10_000


class Frontend:
    """The type bytes of the messages that a client sends."""

    BIND, CLOSE, DESCRIBE, EXECUTE, PARSE = b"B", b"C", b"D", b"E", b"P"
    FLUSH, FUNCTION_CALL, QUERY, SYNC, TERMINATE = b"H", b"F", b"Q", b"S", b"X"
    COPY_DATA, COPY_DONE, COPY_FAIL = b"d", b"c", b"f"


class Backend:
    """The type bytes of the messages that a server sends."""

    AUTHENTICATION, KEY_DATA, PARAMETER_STATUS, READY = b"R", b"K", b"S", b"Z"
    ERROR, NOTICE, NOTIFICATION = b"E", b"N", b"A"
    PARSE_COMPLETE, BIND_COMPLETE, CLOSE_COMPLETE = b"1", b"2", b"3"
    PARAMETER_DESCRIPTION, ROW_DESCRIPTION, NO_DATA, DATA_ROW = b"t", b"T", b"n", b"D"
    COMMAND_COMPLETE, EMPTY_QUERY, PORTAL_SUSPENDED = b"C", b"I", b"s"
    COPY_IN, COPY_DATA = b"G", b"d"


class Message(NamedTuple):
    kind: bytes
    body: bytes = b""

    def encode_frame(self) -> bytes:
        return self.kind + struct.pack("!i", len(self.body) + 4) + self.body


SYNC, FLUSH = Message(Frontend.SYNC), Message(Frontend.FLUSH)


def decode_text(data: bytes) -> str:
    """Decode `data`, so that `encode_text` restores it in any client encoding."""
    return data.decode(errors="surrogateescape")


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def encode_strings(*strings: str) -> bytes:
    return b"".join(encode_text(string) + b"\0" for string in strings)


def is_startup_packet(data: bytes) -> bool:
    """Return whether `data`, the first 8 or more bytes of a connection, are PostgreSQL's."""
    if len(data) < 8:
        return False
    length, code = struct.unpack_from("!ii", data)
    is_request = code in (CANCEL_REQUEST, SSL_REQUEST, GSS_REQUEST)
    return 8 <= length <= _MAX_STARTUP_BYTES and (is_request or code >> 16 == 3)


def pop_startup_packet(buffer: bytearray) -> tuple[int, bytes] | None:
    """Remove the first packet of `buffer`. Return its code and body, or None if incomplete."""
    if len(buffer) < 8:
        return None
    length, code = struct.unpack_from("!ii", buffer)
    if len(buffer) < length:
        return None
    body = bytes(buffer[8:length])
    del buffer[: max(length, 8)]
    return code, body


def encode_startup_packet(code: int, body: bytes = b"") -> bytes:
    return struct.pack("!ii", len(body) + 8, code) + body


def parse_startup_parameters(body: bytes) -> dict[str, str]:
    strings = decode_text(body).split("\0")[:-2]
    return dict(zip(strings[::2], strings[1::2], strict=False))


def pop_message(buffer: bytearray) -> Message | None:
    """Remove the first message of `buffer` and return it, or return None if it is incomplete."""
    if len(buffer) < 5:
        return None
    end = 1 + max(4, struct.unpack_from("!i", buffer, 1)[0])
    if len(buffer) < end:
        return None
    message = Message(bytes(buffer[:1]), bytes(buffer[5:end]))
    del buffer[:end]
    return message


class BodyReader:
    """Reads the consecutive fields of a message body."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._offset = 0

    def read_bytes(self, size: int) -> bytes:
        self._offset += size
        return self._body[self._offset - size : self._offset]

    def read_string(self) -> str:
        size = self._body.index(b"\0", self._offset) - self._offset
        return decode_text(self.read_bytes(size + 1)[:-1])

    def read_integer(self, size: int) -> int:
        return int.from_bytes(self.read_bytes(size))

    def read_integers(self, size: int) -> list[int]:
        """Read a count, and then that many unsigned integers of `size` bytes."""
        return [self.read_integer(size) for _ in range(self.read_integer(2))]

    def read_values(self) -> list[bytes | None]:
        """Read a count, and then that many length-prefixed values. NULL is None."""
        values: list[bytes | None] = []
        for _ in range(self.read_integer(2)):
            size = int.from_bytes(self.read_bytes(4), signed=True)
            values.append(None if size < 0 else self.read_bytes(size))
        return values


def _encode_integers(integers: Sequence[int], size: int) -> bytes:
    return len(integers).to_bytes(2) + b"".join(integer.to_bytes(size) for integer in integers)


class Parse(NamedTuple):
    name: str
    sql: str
    parameter_types: Sequence[int] = ()

    @classmethod
    def decode_body(cls, body: bytes) -> Parse:
        reader = BodyReader(body)
        return cls(reader.read_string(), reader.read_string(), reader.read_integers(4))

    def encode_message(self) -> Message:
        body = encode_strings(self.name, self.sql) + _encode_integers(self.parameter_types, 4)
        return Message(Frontend.PARSE, body)


class Bind(NamedTuple):
    portal_name: str
    statement_name: str
    parameter_formats: Sequence[int] = ()
    values: Sequence[bytes | None] = ()
    result_formats: Sequence[int] = ()

    @classmethod
    def decode_body(cls, body: bytes) -> Bind:
        reader = BodyReader(body)
        names = reader.read_string(), reader.read_string()
        return cls(*names, reader.read_integers(2), reader.read_values(), reader.read_integers(2))

    def encode_message(self) -> Message:
        parts = [
            encode_strings(self.portal_name, self.statement_name),
            _encode_integers(self.parameter_formats, 2),
            len(self.values).to_bytes(2),
        ]
        for value in self.values:
            parts.append(struct.pack("!i", -1 if value is None else len(value)) + (value or b""))
        parts.append(_encode_integers(self.result_formats, 2))
        return Message(Frontend.BIND, b"".join(parts))


def is_binary_format(formats: Sequence[int], index: int) -> bool:
    """Return whether value `index` is binary. A single code in `formats` applies to all values."""
    return bool(formats and formats[min(index, len(formats) - 1)])


def make_query(sql: str) -> Message:
    return Message(Frontend.QUERY, encode_strings(sql))


def make_named_query(name: str, sql: str) -> list[Message]:
    """Return the messages that execute `sql` as the statement and portal `name`, and close both.

    Unlike a simple query, they preserve the session's unnamed statement. They include no Sync.
    """
    encoded_name = encode_strings(name)
    return [
        Parse(name, sql).encode_message(),
        Bind(name, name).encode_message(),
        Message(Frontend.EXECUTE, encoded_name + bytes(4)),
        Message(Frontend.CLOSE, b"P" + encoded_name),
        Message(Frontend.CLOSE, b"S" + encoded_name),
    ]


def parse_column_types(row_description: bytes) -> list[int]:
    """Return the type OID of each column in the body `row_description`."""
    reader = BodyReader(row_description)
    column_types = []
    for _ in range(reader.read_integer(2)):
        reader.read_string()
        column_types.append(struct.unpack("!6xI8x", reader.read_bytes(18))[0])
    return column_types


def parse_error_fields(body: bytes) -> dict[str, str]:
    """Return the fields of an error or a notice by code, such as "C" for the SQLSTATE."""
    return {field[0]: field[1:] for field in decode_text(body).split("\0") if field}


def make_error(fields: Mapping[str, str]) -> Message:
    body = encode_strings(*(code + value for code, value in fields.items()), "")
    return Message(Backend.ERROR, body)


class ServerError(Exception):
    """An error response to a request of the proxy itself."""

    def __init__(self, response: Message) -> None:
        super().__init__(parse_error_fields(response.body).get("M", ""))
        self.response = response
