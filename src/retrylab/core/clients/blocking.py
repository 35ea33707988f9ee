"""Blocking HTTP and Redis clients for `def` endpoints. Each delegates to an async client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, NoReturn, TypeVar

import httpx
import redis
import redis.asyncio
from redis.retry import Retry

from retrylab.core.clients.redis_options import make_resend_options
from retrylab.core.execution.termination import Cause
from retrylab.core.http.httpx_types import get_httpx_module, make_stream_class

T = TypeVar("T")
Halt = Callable[[Cause, str], NoReturn]

_PUSH_COMMANDS = ("SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE", "MONITOR")


def _run_on_loop(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on `loop` from a worker thread, and block until its result is ready."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        coroutine.close()
        raise RuntimeError(
            "A blocking client must not be called on the event loop's thread, because it would "
            "block the loop. Call it from a `def` endpoint or through asyncio.to_thread, or use "
            "the async client."
        )
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


class BlockingTransport(httpx.BaseTransport):
    """A synchronous httpx transport that sends each request through `async_transport`."""

    def __init__(self, async_transport: httpx.AsyncBaseTransport) -> None:
        self._async_transport, self._loop = async_transport, asyncio.get_running_loop()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return _run_on_loop(self._loop, self._fetch_buffered_response(request))

    async def _fetch_buffered_response(self, request: httpx.Request) -> httpx.Response:
        """Send `request` through the async transport, and return the fully buffered response."""
        library = get_httpx_module(request)
        stream = request.stream
        if not isinstance(stream, library.ByteStream):
            assert isinstance(stream, Iterable)

            async def iter_chunks() -> AsyncIterator[bytes]:
                for chunk in await asyncio.to_thread(list, stream):
                    yield chunk

            request = library.Request(
                request.method,
                request.url,
                headers=request.headers,
                stream=make_stream_class(library)(iter_chunks, None),
                extensions=request.extensions,
            )
        response = await self._async_transport.handle_async_request(request)
        body = b"".join([chunk async for chunk in response.aiter_raw()])
        buffered_response: httpx.Response = library.Response(
            response.status_code, headers=response.headers, stream=library.ByteStream(body)
        )
        return buffered_response


def create_blocking_redis(
    async_client: redis.asyncio.Redis, decode_responses: bool, halt: Halt
) -> redis.Redis:
    """Return a `redis.Redis` whose connections delegate to those of `async_client`."""
    resend_options = make_resend_options(Retry) if async_client.get_retry() else {}
    pool = redis.ConnectionPool(
        connection_class=_BlockingConnection,
        max_connections=2**31,
        async_client=async_client,
        halt=halt,
        loop=asyncio.get_running_loop(),
        decode_responses=decode_responses,
        protocol=2,
        **resend_options,
    )
    return redis.Redis(connection_pool=pool)


class _BlockingConnection(redis.Connection):
    """A synchronous redis-py connection that delegates to an async connection."""

    def __init__(
        self,
        *,
        async_client: redis.asyncio.Redis,
        halt: Halt,
        loop: asyncio.AbstractEventLoop,
        **options: Any,
    ) -> None:
        self._pool, self._halt, self._loop = async_client.connection_pool, halt, loop
        self._async_connection: Any = None
        super().__init__(**options)  # type: ignore[no-untyped-call]

    @property
    def is_connected(self) -> bool:
        return self._async_connection is not None

    def connect(self) -> None:
        if self._async_connection is None:
            self._async_connection = self._pool.make_connection()  # type: ignore[no-untyped-call]

    def disconnect(self, *args: Any, **kwargs: Any) -> None:
        # The garbage collector also calls this method, on any thread, so it must not block.
        self._async_connection = None

    def can_read(self, timeout: float | None = 0) -> bool:
        return False

    def send_command(self, *args: Any, **options: Any) -> None:
        if args[0] in _PUSH_COMMANDS:
            self._halt(
                "unsupported",
                f"The blocking Redis client does not support {args[0]}. Use the async client.",
            )
        super().send_command(*args, **options)  # type: ignore[no-untyped-call]

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        self.connect()
        _run_on_loop(
            self._loop, self._async_connection.send_packed_command(command, check_health=False)
        )

    def read_response(self, disable_decoding: bool = False, **options: Any) -> Any:
        return _run_on_loop(
            self._loop, self._async_connection.read_response(disable_decoding=disable_decoding)
        )
