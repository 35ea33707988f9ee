import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest
from redis.asyncio import Redis

HANDSHAKE_COMMANDS = (b"\r\nHELLO\r\n", b"\r\nCLIENT\r\n")


class RedisProxy:
    """A TCP proxy in front of Redis that drops one reply.

    Redis executes round trip number `drop_at` (1-based), and the proxy then closes the connection
    without forwarding the reply. With `stays_down`, it also closes every later connection at once.
    With `drops_request`, it closes the connection without forwarding that round trip.
    """

    def __init__(self, redis_port, drop_at, stays_down, drops_request):
        self.redis_port = redis_port
        self.drop_at = drop_at
        self.stays_down = stays_down
        self.drops_request = drops_request
        self.round_trip_count = 0
        self.connection_count = 0

    async def relay_connection(self, client_reader, client_writer):
        self.connection_count += 1
        if self.stays_down and self.round_trip_count >= self.drop_at:
            client_writer.close()
            return
        redis_reader, redis_writer = await asyncio.open_connection("127.0.0.1", self.redis_port)
        should_drop_reply = False

        async def forward_commands():
            nonlocal should_drop_reply
            with suppress(OSError):
                while data := await client_reader.read(1 << 20):
                    if not any(command in data for command in HANDSHAKE_COMMANDS):
                        self.round_trip_count += 1
                        should_drop_reply = self.round_trip_count == self.drop_at
                    if should_drop_reply and self.drops_request:
                        break
                    redis_writer.write(data)
            redis_writer.close()

        forward_task = asyncio.ensure_future(forward_commands())
        try:
            with suppress(OSError, asyncio.CancelledError):
                while data := await redis_reader.read(1 << 20):
                    if should_drop_reply:
                        break
                    client_writer.write(data)
        finally:
            forward_task.cancel()
            client_writer.close()
            redis_writer.close()


@pytest.fixture
def default_client_factory(redis_url, redis_8_options):
    """Provide a factory of async context managers that each yield `(client, proxy)`.

    `client` is a `Redis(host, port)`, connected through a `RedisProxy` to a flushed real server.
    """

    @asynccontextmanager
    async def connect_client(drop_at=None, stays_down=False, drops_request=False):
        async with Redis.from_url(redis_url) as direct_client:
            await direct_client.flushall()
        proxy = RedisProxy(urlsplit(redis_url).port, drop_at, stays_down, drops_request)
        server = await asyncio.start_server(proxy.relay_connection, "127.0.0.1", 0)
        proxy.port = server.sockets[0].getsockname()[1]
        try:
            async with Redis(
                host="127.0.0.1", port=proxy.port, decode_responses=True, **redis_8_options
            ) as redis:
                yield redis, proxy
        finally:
            server.close()

    return connect_client
