"""Patch the network backends of httpcore, so that httpx and httpx2 clients use pipes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from retrylab.core.http.client_libraries import HTTPCORE_ERROR_NAMES, convert_httpcore_request
from retrylab.core.patching.attributes import Function, Patch
from retrylab.sim.clients.http_pipe import HttpPipe, RequestAttempt, reject_proxy
from retrylab.sim.clients.pipe import intercept_client, wait_for_pool
from retrylab.sim.connections import Connections


class _PendingRequest:
    """A request that a pool is handling. With `retries=`, it may take several attempts."""

    def __init__(self, connections: Connections, httpcore: ModuleType, request: Any) -> None:
        self.connections, self.httpcore, self._request = connections, httpcore, request
        self.attempt: RequestAttempt | None = None

    async def get_attempt(self) -> RequestAttempt:
        """Return the current attempt, and start one if there is none."""
        if not self.attempt:
            converted = convert_httpcore_request(self._request)
            self.attempt = await RequestAttempt(self.connections, HTTPCORE_ERROR_NAMES).open_call(
                converted
            )
        return self.attempt

    async def open_stream(self, host: str) -> _Stream:
        if host != self._request.url.host.decode():
            reject_proxy(self.connections)
        try:
            attempt = await self.get_attempt()
            await attempt.check_connection()
        except ConnectionRefusedError as error:
            self.attempt = None
            raise self.httpcore.ConnectError(error) from error
        return _Stream(HttpPipe(self.connections), self.httpcore)


_PENDING_REQUEST: ContextVar[_PendingRequest] = ContextVar("pending_request")


class _Stream:
    """An implementation of httpcore's `AsyncNetworkStream` over a pipe."""

    def __init__(self, pipe: HttpPipe, httpcore: ModuleType) -> None:
        self.pipe, self._httpcore = pipe, httpcore
        self._last_request: _PendingRequest | None = None

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        pending_request = _PENDING_REQUEST.get()
        if pending_request is not self._last_request:
            self._last_request = pending_request
            attempt = await pending_request.get_attempt()
            if attempt.call.connection_refused:
                # A server that refuses connections has also closed its keep-alive connections.
                raise self._httpcore.ConnectionNotAvailable
            self.pipe.attach_attempt(attempt)
        self.pipe.write(buffer)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return await self.pipe.read_bytes(max_bytes, timeout)
        except (TimeoutError, BlockingIOError) as error:
            raise self._httpcore.ReadTimeout(error) from error
        except OSError as error:
            raise self._httpcore.ReadError(error) from error

    async def aclose(self) -> None:
        self.pipe.close()

    async def start_tls(self, *args: Any, **options: Any) -> _Stream:
        return self

    def get_extra_info(self, info: str) -> object:
        return self.pipe.is_readable if info == "is_readable" else None


class _BlockingStream:
    """An implementation of httpcore's `NetworkStream` that delegates to a `_Stream`."""

    def __init__(self, async_stream: _Stream) -> None:
        self._async_stream = async_stream
        self._run_blocking = async_stream.pipe.connections.greenlet_bridge.run_coroutine
        self.close = async_stream.pipe.close
        self.get_extra_info = async_stream.get_extra_info

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._run_blocking(self._async_stream.write(buffer))

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._run_blocking(self._async_stream.read(max_bytes, timeout))

    def start_tls(self, *args: Any, **options: Any) -> _BlockingStream:
        return self


def create_patches(httpcore: ModuleType) -> Iterator[Patch]:
    @contextmanager
    def track_request(connections: Connections, request: Any) -> Iterator[None]:
        token = _PENDING_REQUEST.set(_PendingRequest(connections, httpcore, request))
        try:
            yield
        finally:
            _PENDING_REQUEST.reset(token)

    async def handle_request_async(
        connections: Connections, original: Function, pool: Any, request: Any
    ) -> Any:
        with track_request(connections, request):
            return await original(pool, request)

    def handle_request_blocking(
        connections: Connections, original: Function, pool: Any, request: Any
    ) -> Any:
        with track_request(connections, request):
            return original(pool, request)

    def open_async_stream(
        connections: Connections, _: Any, backend: Any, host: str, *args: Any, **kwargs: Any
    ) -> Any:
        pending_request = _PENDING_REQUEST.get(None) or connections.loop.reject_network_access()
        return pending_request.open_stream(host)

    def open_blocking_stream(connections: Connections, *args: Any, **options: Any) -> Any:
        return _BlockingStream(
            connections.greenlet_bridge.run_coroutine(
                open_async_stream(connections, *args, **options)
            )
        )

    def wait_for_event(
        connections: Connections, _: Any, event: Any, timeout: float | None = None
    ) -> None:
        if not wait_for_pool(connections, event._event.is_set, timeout):
            raise httpcore.PoolTimeout

    yield intercept_client(
        httpcore.AsyncConnectionPool, "handle_async_request", handle_request_async
    )
    yield intercept_client(httpcore.ConnectionPool, "handle_request", handle_request_blocking)
    yield intercept_client(httpcore._backends.auto.AutoBackend, "connect_tcp", open_async_stream)
    yield intercept_client(httpcore.AnyIOBackend, "connect_tcp", open_async_stream)
    yield intercept_client(httpcore.SyncBackend, "connect_tcp", open_blocking_stream)
    yield intercept_client(httpcore._synchronization.Event, "wait", wait_for_event)
