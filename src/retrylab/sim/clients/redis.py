"""The provided Redis client: redis-py on fakeredis, where every round trip is a step."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from fakeredis import FakeServer
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.exceptions import ConnectionError, ResponseError, TimeoutError

from retrylab.core.clients.redis_options import (
    SOCKET_TIMEOUT_SECONDS,
    make_resend_options,
    skip_handshake,
)
from retrylab.core.execution.schedule import Schedule
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.sim.clients.redis_session import ROUND_TRIP_SECONDS, RedisSession
from retrylab.sim.patches.fakeredis import CorrectedConnection

_RESEND_OPTIONS = make_resend_options(Retry) | {"socket_timeout": SOCKET_TIMEOUT_SECONDS}
_CLOSED_MESSAGE = "Connection closed by server."
_END_OF_STREAM = object()
"""The last item in the reply queue of a connection that the server has closed."""


def create_client(
    server: FakeServer,
    schedule: Schedule,
    get_sender: Callable[[], ProcessInstance | None],
    decode_responses: bool,
    resend: bool,
) -> Redis:
    """Return an async client of `server` whose steps belong to `get_sender()`.

    With `resend`, the client has the retries and socket timeout of redis-py's `Redis(host, port)`.
    """
    pool = ConnectionPool(
        connection_class=ProvidedConnection,
        max_connections=2**31,
        server=server,
        schedule=schedule,
        get_sender=get_sender,
        decode_responses=decode_responses,
        **(_RESEND_OPTIONS if resend else {"socket_timeout": None}),
        protocol=2,
    )
    return Redis(connection_pool=pool)


class ProvidedConnection(CorrectedConnection):
    """A connection of a provided client. It sends no handshake, and does not encode replies."""

    def __init__(
        self,
        *,
        schedule: Schedule,
        get_sender: Callable[[], ProcessInstance | None],
        **options: Any,
    ) -> None:
        super().__init__(**options)
        skip_handshake(self)
        self._get_sender = get_sender
        self._session = RedisSession(schedule, self._server, self.close_socket)
        self._is_dropped = False

    async def _connect(self) -> None:
        await super()._connect()
        assert self._sock
        self._is_dropped = False
        self._sock.on_server_restart = partial(
            self._session.handle_server_restart, self._drop_connection
        )

    def _drop_connection(self) -> None:
        """Close the server's socket, and make the connection readable, as EOF does."""
        if self._sock:
            self._is_dropped = True
            self._sock.put_response(_END_OF_STREAM)
            self._sock.close_socket()

    async def send_packed_command(
        self, command: bytes | str | Iterable[bytes], check_health: bool = True
    ) -> None:
        if isinstance(command, str):
            command = command.encode()
        packed = command if isinstance(command, bytes) else b"".join(command)
        await self._session.begin_round_trip(self._get_sender(), packed)
        if not self.is_connected:
            await self.connect()  # type: ignore[no-untyped-call]
        assert self._sock
        is_request_lost = self._is_dropped or self._session.is_request_lost
        if is_request_lost:
            self._drop_connection()
        else:
            with self._session.track_execution(self._sock):
                await super().send_packed_command(packed, check_health=False)
        try:
            await asyncio.sleep(ROUND_TRIP_SECONDS)
            if is_request_lost or self._session.is_reply_lost:
                raise ConnectionError(_CLOSED_MESSAGE)
        except BaseException:
            # Otherwise, the next command would receive the unread reply.
            await self.disconnect(nowait=True)
            raise

    async def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            if self.socket_timeout is None or options.get("timeout") is not None:
                response = await super().read_response(*args, **options)
            else:  # fakeredis ignores the socket's timeout.
                async with asyncio.timeout(self.socket_timeout):
                    response = await super().read_response(*args, **options)
        except builtins.TimeoutError:
            raise TimeoutError(f"Timeout reading from {self.host}:{self.port}") from None
        except ResponseError as error:
            self._handle_reply(f"error: {error}")
            raise
        if response is _END_OF_STREAM:
            await self.disconnect(nowait=True)
            raise ConnectionError(_CLOSED_MESSAGE)
        self._handle_reply(response)
        return response

    def _handle_reply(self, reply: object) -> None:
        if round_trip := self._session.count_reply():
            self._session.record_reply(round_trip, reply)
