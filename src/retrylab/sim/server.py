"""A simulated ASGI server for one instance of a service, with the behaviour of uvicorn."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

from retrylab.core.http.call import HttpCall, Request
from retrylab.core.processes.process import (
    Backend,
    MakeApp,
    Message,
    check_startup,
    load_app,
    report_error,
)
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.core.trace import ReplyEvent
from retrylab.sim.http11 import BodyLength, frame_response
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.process import VirtualProcess

# uvicorn stops reading from the socket once it has buffered about this many unread bytes.
_READ_BUFFER_BYTES = 2**18
_SHUTDOWN_POLL_SECONDS = 0.1
_ERROR_HEADERS = [(b"content-type", b"text/plain; charset=utf-8"), (b"connection", b"close")]


class VirtualServer(VirtualProcess):
    def __init__(self, loop: VirtualLoop, instance: ProcessInstance) -> None:
        super().__init__(loop, instance)
        self._cycles: list[_RequestCycle] = []
        self._state: dict[str, Any] = {}
        self.should_exit = False
        """Whether shutdown has begun. As with `uvicorn.Server`, libraries read this attribute from
        `signal.getsignal(SIGTERM).__self__`.
        """
        self._ready, self._drained, self._closed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def serve_app(self, make_app: MakeApp, backend: Backend) -> None:
        """Load the app that `make_app` returns, and run its ASGI lifespan."""
        startup_sent = False

        async def receive() -> Message:
            nonlocal startup_sent
            if startup_sent:
                await self._drained.wait()
                return {"type": "lifespan.shutdown"}
            startup_sent = True
            return {"type": "lifespan.startup"}

        async def send(message: Message) -> None:
            check_startup(message, backend)
            if self._drained.is_set():
                self._closed.set()
            else:
                self._ready.set()

        self._backend, self._app = backend, await load_app(make_app, backend)
        self.sigterm_handler = self._handle_sigterm
        with suppress(Exception):  # In ASGI, an exception means that lifespan is unsupported.
            scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self._state}
            await self._app(scope, receive, send)
        self._ready.set()
        self._closed.set()

    def _handle_sigterm(self, signal_number: int, frame: object) -> None:
        self.should_exit = True
        self.loop.start_internal_task(self._shut_down_server(), self.context.copy())

    async def _shut_down_server(self) -> None:
        """Wait for open requests, run the lifespan shutdown, and stop the process.

        Remaining tasks are killed without cancellation, because uvicorn exits by re-raising the
        signal.
        """
        await self._ready.wait()
        await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
        while self._cycles:
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
        self._drained.set()
        await self._closed.wait()
        self.instance.stop_process()

    @property
    def is_task_cancellable(self) -> bool:
        """Return whether the current task can be cancelled: False during lifespan startup and
        shutdown.
        """
        return self._ready.is_set() and not self._drained.is_set() and super().is_task_cancellable

    @property
    def is_busy(self) -> bool:
        return bool(self._cycles) and not self.instance.dead

    def accept_call(self, call: HttpCall) -> None:
        cycle = _RequestCycle(self.instance, call)
        self._cycles.append(cycle)
        cycle.request_read = self._ready.is_set() and not self.paused
        self.start_task(self._handle_request(cycle))

    def kill_process(self) -> None:
        super().kill_process()
        for cycle in self._cycles:
            cycle.close()

    async def _handle_request(self, cycle: _RequestCycle) -> None:
        await self._ready.wait()
        cycle.mark_started()
        scope, returned = _build_scope(cycle.call.request, self._state), None
        try:
            returned = await self._app(scope, cycle.receive, cycle.send)
        except BaseException as error:
            if self.instance.schedule.finished:
                raise
            report_error(error, self._backend)
        # uvicorn sends no response if the app returns one instead of sending it.
        if not cycle.started and returned is None:
            start = {"type": "http.response.start", "status": 500, "headers": _ERROR_HEADERS}
            await cycle.send(start)
            await cycle.send({"type": "http.response.body", "body": b"Internal Server Error"})
        cycle.close()
        self._cycles.remove(cycle)


def _build_scope(request: Request, state: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "raw_path": request.raw_path,
        "query_string": request.target.partition(b"?")[2],
        "root_path": "",
        "headers": [(name.lower(), value) for name, value in request.headers],
        "server": (request.host, request.port or (443 if request.scheme == "https" else 80)),
        "client": ("127.0.0.1", 50000),
        "state": dict(state),
    }


class _RequestCycle:
    """The ASGI request-response cycle of one delivered copy of a request."""

    _response_event: ReplyEvent

    def __init__(self, instance: ProcessInstance, call: HttpCall) -> None:
        self._instance, self.call = instance, call
        self.request_read = False
        """Whether the process has read the request from its socket."""
        self._unread_body: bytes | None = call.request.body
        self._length = BodyLength(None)
        self.started = self._finished = self._disconnected = False
        self._delivered = False
        """Whether the complete response has been sent, which may precede the app's last message."""
        self._finished_or_disconnected = asyncio.Event()
        """Set when the app has finished its response or the client has disconnected."""
        call.watch_disconnect(self, self._finished_or_disconnected)

    def mark_started(self) -> None:
        self.request_read, self._start_time = True, self.call.schedule.loop.time()

    def close(self) -> None:
        if self._delivered:
            return
        if self.request_read and len(self._unread_body or b"") <= _READ_BUFFER_BYTES:
            self.call.close_connection(self, self._length.describe_truncation())
        else:
            self.call.reset_connection(self)

    async def receive(self) -> Message:
        call, unread = self.call, self._unread_body
        # uvicorn discards the body once it detects a disconnect, which it does after any wait.
        dropped = self._finished_or_disconnected.is_set() and (
            self._finished
            or (not call.is_body_buffered and call.schedule.loop.time() > self._start_time)
        )
        if unread is None or dropped:
            await self._finished_or_disconnected.wait()
            return {"type": "http.disconnect"}
        self._unread_body = unread[_READ_BUFFER_BYTES:] or None
        more_body = self._unread_body is not None or not call.upload_complete
        return {"type": "http.request", "body": unread[:_READ_BUFFER_BYTES], "more_body": more_body}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self.started:
            await self._instance.reach_step(f"reply {self.call.action}", self.call.poll_key)
        self._disconnected |= self._finished_or_disconnected.is_set() and not self._finished
        try:
            self._process_message(message)
        except Exception:
            # uvicorn ignores messages after a disconnect. They are processed here only for the
            # trace.
            if not self._disconnected:
                raise

    def _process_message(self, message: Message) -> None:
        kind = message["type"]
        if self._finished:
            raise RuntimeError(
                f"Unexpected ASGI message '{kind}' sent, after response already completed."
            )
        expected = "http.response.body" if self.started else "http.response.start"
        if kind != expected:
            raise RuntimeError(f"Expected ASGI message '{expected}', but got '{kind}'.")
        call = self.call
        if not self.started:
            self.started, status = True, message["status"]
            app_headers, headers, self._length = frame_response(
                call.request, status, message.get("headers", ()), time.time()
            )
            self._response_event = call.start_response(
                self, self._instance.name, status, app_headers, headers
            )
            self._write_body(b"", False)
            return
        is_last = not message.get("more_body", False)
        data = b"" if call.request.method == "HEAD" else b"".join([message.get("body", b"")])
        self._length.add_bytes(data)
        self._write_body(data, is_last and self._length.declared is None)
        if is_last:
            self._finished = True
            self._finished_or_disconnected.set()
            self._length.check_body_complete()

    def _write_body(self, data: bytes, last_chunk: bool) -> None:
        if not self._delivered:
            self._delivered = last_chunk or self._length.is_complete
            self.call.write_body(self, self._response_event, data, self._delivered)
