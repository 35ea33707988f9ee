"""Parses one round trip to Redis into a step and a trace event."""

from __future__ import annotations

import re
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from retrylab.core.faults.injector import make_step_name, mask_random_tokens
from retrylab.core.faults.plan import STORE_CONNECTION_FAULTS, STORE_FAULTS
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.core.stores.sql_statement import MAX_TRACED_CHARS
from retrylab.core.trace import RedisEvent

REDIS_PORT = 6379

_REDIS_FAULTS = (*STORE_FAULTS, "drop-store-request", "restart-store")
_SCRIPT_COMMANDS = ("EVAL", "EVALSHA", "FCALL")
# The replies to these commands change with time alone, so a change is not progress for a poll.
_CLOCK_COMMANDS = ("TTL", "PTTL", "TIME")
_READ_COMMAND = re.compile(
    r"[MH]?GET(RANGE|BIT|ALL)?|HMGET|H?EXISTS|H?P?TTL|TYPE|.?SCAN|H?KEYS|HVALS|(STR|[HLX])LEN|.CARD"
    r"|LINDEX|.(REV)?RANGE(BY[A-Z]+)?|SM?ISMEMBER|SMEMBERS|ZM?SCORE|Z(REV)?RANK|ZCOUNT|JSON.M?GET"
    r"|XREAD|XPENDING|XINFO|(UN)?WATCH|MULTI|EXEC|DISCARD|.?(UN)?SUBSCRIBE|PUBLISH|TIME|DBSIZE"
)
_SCORE_RANGE_COMMAND = re.compile(r"Z(REV|REM)?RANGE(BYSCORE)?|ZCOUNT")
_BLOCKING_COMMAND = re.compile(r"B[LRZ]M?(POP|MOVE).*")
_MULTI_KEY_COMMANDS = ("DEL", "UNLINK", "EXISTS", "MGET", "WATCH", "RENAME", "RENAMENX")
_KEYLESS_COMMANDS = (
    "SCRIPT",
    "CLIENT",
    "CONFIG",
    "HELLO",
    "AUTH",
    "SELECT",
    "INFO",
    "SCAN",
    "KEYS",
    "PING",
)
# Handshake commands take no step and no time. Otherwise, a plan would depend on when the client's
# pool opens connections.
_HANDSHAKE_COMMANDS = (b"HELLO", b"AUTH", b"SELECT")
_HANDSHAKE_CLIENT_SUBCOMMANDS = (b"SETINFO", b"SETNAME", b"MAINT_NOTIFICATIONS")


@lru_cache(maxsize=64)
def split_commands(packed: bytes) -> tuple[tuple[bytes, ...], ...]:
    """Parse `packed`, the RESP bytes of one socket write, into one tuple of tokens per command."""
    commands, offset = [], 0

    def read_length() -> int:
        nonlocal offset
        start, offset = offset + 1, packed.index(b"\r\n", offset) + 2
        return int(packed[start : offset - 2])

    while offset < len(packed):
        tokens = []
        for _ in range(read_length()):
            size = read_length()
            tokens.append(packed[offset : offset + size])
            offset += size + 2
        commands.append(tuple(tokens))
    if offset > len(packed):
        raise ValueError(f"packed ends {offset - len(packed)} bytes before its last command does.")
    return tuple(commands)


def decode_commands(packed: bytes) -> list[list[str]]:
    """Parse the RESP bytes `packed` into a list of strings per command, with uppercase names."""
    commands = []
    for tokens in split_commands(packed):
        name, *arguments = [token.decode(errors="replace") for token in tokens]
        commands.append([name.upper(), *arguments])
    return commands


def is_handshake(packed: bytes) -> bool:
    """Return whether the RESP bytes `packed` contain only handshake commands."""
    return all(
        name in _HANDSHAKE_COMMANDS
        or (name == b"CLIENT" and b"".join(arguments[:1]) in _HANDSHAKE_CLIENT_SUBCOMMANDS)
        for name, *arguments in split_commands(packed)
    )


def get_round_trip_name(commands: list[list[str]]) -> str:
    """Return the step name for `commands`, such as "redis SET" or "redis pipeline"."""
    first = commands[0][0]
    return f"redis {first if len(commands) == 1 or first == 'MULTI' else 'pipeline'}"


def get_command_keys(tokens: list[str]) -> list[str]:
    """Return the keys in the command `tokens` that a plan can refer to, usually only the first."""
    command = tokens[0]
    upper = [token[:8].upper() for token in tokens]
    if command in _SCRIPT_COMMANDS:
        return tokens[3 : 3 + int(tokens[2])] if tokens[2:] and tokens[2].isdecimal() else []
    if command in ("XREAD", "XREADGROUP") and "STREAMS" in upper:
        streams = tokens[upper.index("STREAMS") + 1 :]
        return streams[: len(streams) // 2]
    if command in ("XGROUP", "XINFO", "OBJECT"):
        return tokens[2:3]
    if command in ("LMOVE", "BLMOVE", "RPOPLPUSH", "BRPOPLPUSH", "SMOVE", "COPY"):
        return tokens[1:3]
    if command in ("MSET", "MSETNX"):
        return tokens[1::2]
    if command in _MULTI_KEY_COMMANDS:
        return tokens[1:]
    if command in _KEYLESS_COMMANDS:
        return []
    return tokens[1:2]


def _may_modify_data(commands: list[list[str]]) -> bool:
    """Return whether `commands` may modify data.

    Return False for a blocking command outside a transaction, because it has not written yet.
    """
    if commands[0][0] != "MULTI":
        for name, *arguments in commands:
            if _BLOCKING_COMMAND.fullmatch(name):
                return False
            if name == "XREADGROUP" and "BLOCK" in map(str.upper, arguments):
                return False
    return any(
        name not in _KEYLESS_COMMANDS and not _READ_COMMAND.fullmatch(name) for name, *_ in commands
    )


def describe_commands(commands: list[list[str]]) -> str:
    """Return the text of the trace event for `commands`."""
    if len(commands) > 1:
        return "; ".join(" ".join(tokens[:2]) for tokens in commands)
    tokens = commands[0]
    if tokens[0] in _SCRIPT_COMMANDS:
        # A script that starts with a comment is labelled with that comment.
        title = re.match(r"\s*-- *(.{1,30})\n", tokens[1])
        return " ".join([tokens[0], f"({title[1] if title else 'script'})", *tokens[3:]])
    return " ".join(tokens[:2] if tokens[0] == "SCRIPT" else tokens)


def _make_poll_key(commands: list[list[str]]) -> Hashable:
    """Return a key for `commands` that is equal for all repeats of one poll.

    Random values of SET and of scripts are masked, because a poll for a lock or a claim may send a
    new token each time. The bounds of a score range are also masked, because a poll for due jobs
    sends the current time.
    """
    parts = []
    for tokens in commands:
        has_variable_arguments = tokens[0] == "SET" or _SCORE_RANGE_COMMAND.fullmatch(tokens[0])
        unmasked_count = 2 if has_variable_arguments else len(tokens)
        if tokens[0] in _SCRIPT_COMMANDS and tokens[2:] and tokens[2].isdigit():
            unmasked_count = 3 + int(tokens[2])
        parts.append(
            (*tokens[:unmasked_count], mask_random_tokens(" ".join(tokens[unmasked_count:])))
        )
    return tuple(parts)


class _ParsedRoundTrip(NamedTuple):
    commands: list[list[str]]
    action: str
    poll_key: Hashable
    text: str
    keys: tuple[str, ...]
    kinds: tuple[str, ...]


@lru_cache(maxsize=64)
def _parse_round_trip(packed: bytes) -> _ParsedRoundTrip:
    """Parse `packed`. The result is cached because polls and schedules repeat the same commands."""
    commands = decode_commands(packed)
    keys = tuple(
        key for tokens in commands for key in get_command_keys(tokens) if make_step_name(key)
    )
    kinds = (*_REDIS_FAULTS, "lose-write") if _may_modify_data(commands) else _REDIS_FAULTS
    text = describe_commands(commands)[:MAX_TRACED_CHARS]
    return _ParsedRoundTrip(
        commands, get_round_trip_name(commands), _make_poll_key(commands), text, keys, kinds
    )


class RoundTrip:
    """One command or pipeline that a process sends to Redis, and its reply."""

    def __init__(self, sender: ProcessInstance, packed: bytes) -> None:
        self._sender, self._parsed = sender, _parse_round_trip(packed)
        self.commands, self.keys = self._parsed.commands, self._parsed.keys
        self._poll_key = (sender.plan_name, self._parsed.poll_key)

    async def take_step(self) -> None:
        """Take the step for this round trip, apply its fault, and record its event."""
        sender, parsed = self._sender, self._parsed
        fault = await sender.reach_step(parsed.action, self._poll_key, parsed.kinds, parsed.keys)
        kind = fault.kind if fault else None
        self.reply_lost, self.write_lost = kind == "drop-store-reply", kind == "lose-write"
        self.restarts_store = kind == "restart-store"
        event_fault = kind if kind in STORE_CONNECTION_FAULTS or self.write_lost else None
        self._event = sender.schedule.record_event(
            RedisEvent, sender.name, parsed.text, "redis", event_fault
        )
        self.request_lost = self._event.is_request_lost

    def record_reply(self, response: object, wrote: bool = True) -> None:
        """Record `response`, the reply to the last command, in the trace and in the injector.

        If `wrote`, the recorded result includes `commands`, so storing a new token resets the
        repeat counts of the poll.
        """
        schedule, reply_text = self._sender.schedule, "nil" if response is None else str(response)
        if not schedule.finished:
            self._event.answer = reply_text[:MAX_TRACED_CHARS]
            if self.commands[0][0] not in _CLOCK_COMMANDS:
                schedule.injector.record_result(
                    self._poll_key, (reply_text, wrote and self.commands)
                )
