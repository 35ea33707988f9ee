"""A connection from a live process to the run's Redis server, where each round trip is a step."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis

from retrylab.core.stores.redis_command import RoundTrip, is_handshake, split_commands
from retrylab.live import write_rollback
from retrylab.live.loop import RealLoop
from retrylab.live.reaper import HOST
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.connections import Connections

_MAX_LINE_BYTES = 2**30


class RedisProxyPipe(Pipe):
    """A pipe whose server end is the Redis server on `port`.

    `create_client` returns a client of that server, with which faults change its data.
    `open_pipes` is shared by the pipes of a run, so that a `restart-store` fault can close them.
    """

    def __init__(
        self,
        port: int,
        create_client: Callable[[], Redis],
        open_pipes: set[RedisProxyPipe],
        connections: Connections,
        protocol: asyncio.Protocol,
    ) -> None:
        super().__init__(connections, protocol)
        self._port, self._create_client = port, create_client
        self._open_pipes = open_pipes
        open_pipes.add(self)
        self._send_buffer = bytearray()
        self._writer: asyncio.StreamWriter | None = None
        self._in_handshake = True
        self._round_trip: RoundTrip | None = None
        self._unread_reply_count = 0
        self._roll_back_write: Callable[[], Any] | None = None

    def write(self, data: Any) -> None:
        self._send_buffer += data

    async def flush_writes(self) -> None:
        """Send the buffered commands as one round trip, unless the last one is incomplete."""
        packed = bytes(self._send_buffer)
        try:
            commands = split_commands(packed)
        except ValueError:
            return
        self._send_buffer.clear()
        if not self._writer:
            reader, self._writer = await asyncio.open_connection(
                HOST, self._port, limit=_MAX_LINE_BYTES
            )
            loop = asyncio.get_running_loop()
            assert isinstance(loop, RealLoop)
            loop.start_task(self._relay_replies(reader))
        self._in_handshake = self._in_handshake and is_handshake(packed)
        if self._in_handshake:
            packed = b"".join(_encode_command(_remove_credentials(item)) for item in commands)
        else:
            await self._begin_round_trip(packed)
        if not self.is_closing():
            self._writer.write(packed)

    async def _begin_round_trip(self, packed: bytes) -> None:
        sender = self.connections.get_current_instance()
        assert sender
        round_trip = RoundTrip(sender, packed)
        await round_trip.take_step()
        if round_trip.restarts_store:
            await self._restart_server()
        if round_trip.request_lost:
            return self.close()
        if round_trip.write_lost:
            self._roll_back_write = await write_rollback.snapshot_keys(
                self._create_client(), round_trip.keys
            )
        self._round_trip, self._unread_reply_count = round_trip, len(round_trip.commands)

    async def _restart_server(self) -> None:
        """Delete the server's keys, scripts and functions, and close every process's connection."""
        transaction = self._create_client().pipeline()
        transaction.flushall()
        transaction.script_flush()
        transaction.function_flush()
        await transaction.execute()
        for pipe in list(self._open_pipes):
            pipe.close()

    async def _relay_replies(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):
            while True:
                encoded = bytearray()
                reply = await _read_reply(reader, encoded)
                self._unread_reply_count -= 1
                round_trip = self._round_trip
                if round_trip and self._unread_reply_count == 0:
                    if round_trip.reply_lost:
                        break
                    round_trip.record_reply(reply)
                    roll_back_write, self._roll_back_write = self._roll_back_write, None
                    if roll_back_write:
                        await roll_back_write()
                if not (round_trip and round_trip.reply_lost):
                    self.deliver_data(bytes(encoded))
        self.close()

    def close(self) -> None:
        self._open_pipes.discard(self)
        if self._writer:
            self._writer.close()
        super().close()


def _remove_credentials(command: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """Rewrite the handshake `command` for a server without a password, preserving its reply.

    `AUTH` becomes `SELECT 0`, and `HELLO` keeps only its protocol version.
    """
    if command[0] == b"AUTH":
        return b"SELECT", b"0"
    return command[:2] if command[0] == b"HELLO" else command


def _encode_command(command: tuple[bytes, ...]) -> bytes:
    tokens = [b"$%d\r\n%b\r\n" % (len(token), token) for token in command]
    return b"*%d\r\n%b" % (len(command), b"".join(tokens))


async def _read_reply(reader: asyncio.StreamReader, encoded: bytearray) -> Any:
    """Read one RESP value, append its bytes to `encoded`, and return it for the trace."""
    line = await reader.readuntil(b"\r\n")
    encoded += line
    kind, text = line[:1], line[1:-2].decode(errors="replace")
    if kind == b"_" or (kind in b"$*" and text == "-1"):
        return None
    if kind in b"$=!":
        data = await reader.readexactly(int(text) + 2)
        encoded += data
        return data[:-2].decode(errors="replace")
    if kind in b"*~>":
        return [await _read_reply(reader, encoded) for _ in range(int(text))]
    if kind == b"%":
        items = [await _read_reply(reader, encoded) for _ in range(2 * int(text))]
        return dict(zip(map(str, items[::2]), items[1::2], strict=True))
    if kind == b"-":
        return f"error: {text}"
    return int(text) if kind == b":" else text
