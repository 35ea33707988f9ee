"""An in-memory connection to the world's Redis, for clients that the user's code creates."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from retrylab.core.stores.redis_command import is_handshake
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.clients.redis_session import ROUND_TRIP_SECONDS, RedisSession
from retrylab.sim.connections import Connections
from retrylab.sim.patches.fakeredis import WireSocket


def _decode_reply(reply: Any) -> Any:
    """Return `reply` for the trace, with bytes and errors converted to strings."""
    if isinstance(reply, list):
        return [_decode_reply(item) for item in reply]
    if isinstance(reply, dict):
        return {_decode_reply(key): _decode_reply(value) for key, value in reply.items()}
    if isinstance(reply, Exception):
        return f"error: {reply}"
    return reply.decode(errors="replace") if isinstance(reply, bytes) else reply


class RedisPipe(Pipe):
    """A pipe whose server end executes RESP commands on the world's Redis."""

    def __init__(self, connections: Connections, protocol: asyncio.Protocol | None) -> None:
        super().__init__(connections, protocol)
        self._socket = WireSocket(connections.redis_server, self._queue_reply)
        # A process exit closes only the socket, because other processes may share the client.
        self._session = RedisSession(
            self.schedule, connections.redis_server, self._socket.close_socket
        )
        self._socket.on_server_restart = partial(
            self._session.handle_server_restart, self._drop_connection
        )
        self._send_buffer = bytearray()
        self._reply_buffer = bytearray()
        self._in_handshake = True
        self._is_dropped = False

    def write(self, data: Any) -> None:
        self._send_buffer += data

    async def flush_writes(self) -> None:
        """Send the buffered commands as one round trip."""
        packed = bytes(self._send_buffer)
        self._send_buffer.clear()
        if not packed:
            return
        sender = self.connections.get_current_instance()
        self._in_handshake = self._in_handshake and is_handshake(packed)
        if self._in_handshake:
            self._session.set_sender(sender)
        else:
            await self._session.begin_round_trip(sender, packed)
        if self._session.is_request_lost:
            self._drop_connection()
        elif self._session.is_reply_lost:
            self.schedule.call_later(ROUND_TRIP_SECONDS, self.close)
        if not (self._is_dropped or self.is_closing()):
            with self._session.track_execution(self._socket):
                self._socket.execute_commands(packed)

    def _drop_connection(self) -> None:
        """Close the server's socket now, and the client's end after any replies in transit."""
        self._is_dropped = True
        self._socket.close_socket()
        self.schedule.call_later(ROUND_TRIP_SECONDS, self.close)

    def _queue_reply(self, reply: Any, encoded: bytes) -> None:
        """Schedule the delivery of `encoded`, and record `reply` if it ends the round trip."""
        if self._in_handshake:
            self.deliver_data(encoded)
        elif not self._session.is_reply_lost:
            if not self._reply_buffer:
                self.schedule.call_later(ROUND_TRIP_SECONDS, self._deliver_replies)
            self._reply_buffer += encoded
            if round_trip := self._session.count_reply():
                self.schedule.call_later(
                    ROUND_TRIP_SECONDS, self._session.record_reply, round_trip, _decode_reply(reply)
                )

    def _deliver_replies(self) -> None:
        replies, self._reply_buffer = self._reply_buffer, bytearray()
        self.deliver_data(bytes(replies))

    def close(self) -> None:
        if not self.is_closing():
            # Deferred, because the garbage collector may call this while the server runs a command.
            self.loop.call_soon(self._socket.close_socket, context=self.loop.unowned_context)
        super().close()
