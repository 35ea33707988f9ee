"""The methods that a child process calls by name in its parent, in both modes."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from retrylab.core.execution.frames import register_user_paths
from retrylab.core.execution.termination import Cause
from retrylab.core.http.call import Headers, HttpCall
from retrylab.core.http.upstream import UpstreamRequest
from retrylab.core.processes.serialization import (
    PackedError,
    PackedValue,
    unpack_error,
    unpack_fields,
)
from retrylab.core.processes.supervisor import FAILED_STARTUP_TEXT, ProcessInstance

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ProcessMethods:
    """The methods that every child process calls."""

    def __init__(self, instance: ProcessInstance) -> None:
        self.instance, self._schedule = instance, instance.schedule
        self.exit_text = "exits"
        """The text of the trace event for an exit that a fault caused."""
        self.restarts_failed_startup = True
        self._is_interrupted = False

    async def perform_effect(self, name: str, packed_data: dict[str, PackedValue]) -> int:
        return await self.instance.perform_effect(name, unpack_fields(packed_data))

    async def take_step(self, name: str) -> None:
        await self.instance.take_step(name)

    def record_note(self, text: str) -> None:
        self.instance.record_note(text)

    def record_exception(self, text: str, data: dict[str, Any]) -> None:
        self.instance.record_exception(text, data)

    def mark_imported(self) -> None:
        """Do nothing. Live mode pauses its clock until it receives this or another request."""

    def register_user_paths(self, *prefixes: str) -> None:
        register_user_paths(*prefixes)

    async def halt_run(self, cause: Cause, message: str) -> None:
        """Halt the run with `cause` and `message`, unless a fault made the startup fail.

        In that case, the process exits and is restarted.
        """
        has_new_fault = bool(self.instance.faults_since_start)
        if cause == "exception" and has_new_fault and self.restarts_failed_startup:
            self.instance.stop_process(FAILED_STARTUP_TEXT)
            await self._schedule.wait_forever()
        self._schedule.termination.halt_run(cause, message)

    async def handle_exit(self, status: object) -> None:
        """Restart the process if a fault made it exit with `status`, or else halt the run."""
        if not (self._is_interrupted or self.instance.stopping):
            self._schedule.termination.halt_run(
                "exception", f"{self.instance.name} exited unexpectedly with code {status}."
            )
        self.instance.stop_process(self.exit_text)
        await self._schedule.wait_forever()


class JobMethods(ProcessMethods):
    """The methods that a job calls. An interrupted job continues, to finish its work and exit."""

    def __init__(self, instance: ProcessInstance, result_future: asyncio.Future[Any]) -> None:
        super().__init__(instance)
        self._result_future = result_future

    async def set_result(self, packed_result: dict[str, PackedValue]) -> None:
        await self.instance.reach_step("return")
        if not self.instance.is_interrupted():
            self._result_future.set_result(unpack_fields(packed_result)["result"])
            self.instance.mark_exited()

    def set_exception(self, packed_error: PackedError) -> None:
        error = unpack_error(packed_error)
        self._is_interrupted = self.instance.is_interrupted(error)
        if not self._is_interrupted:
            self._result_future.set_exception(error)
            self.instance.mark_exited()


class ServerMethods(ProcessMethods):
    """The methods that a service instance calls, and the requests that it is handling."""

    def __init__(self, instance: ProcessInstance) -> None:
        super().__init__(instance)
        self.is_listening = False
        self.upstreams: dict[int, UpstreamRequest] = {}
        self._request_ids = itertools.count()
        self._startup_ended = asyncio.Event()
        instance.exit_callbacks.append(self._handle_process_exit)

    @property
    def is_busy(self) -> bool:
        return bool(self.upstreams) and not self.instance.dead

    def forward_call(
        self, call: HttpCall, connect: Callable[[UpstreamRequest], Awaitable[Streams]]
    ) -> Coroutine[Any, Any, None]:
        """Return a coroutine that sends `call` to the process, on the streams from `connect`."""
        request_id = next(self._request_ids)
        upstream = self.upstreams[request_id] = UpstreamRequest(
            call, self.instance.name, request_id
        )

        async def forward_when_listening() -> None:
            await self._startup_ended.wait()
            try:
                if self.instance.dead:
                    raise ConnectionResetError
                streams = await connect(upstream)
            except OSError:
                call.reset_connection(upstream)
            else:
                await upstream.forward_request(*streams)
            if not call.client_disconnected and not upstream.handler_started.is_set():
                del self.upstreams[request_id]

        return forward_when_listening()

    def _handle_process_exit(self) -> None:
        self._startup_ended.set()
        for upstream in self.upstreams.values():
            upstream.mark_finished()

    def mark_listening(self) -> None:
        self.is_listening = True
        self._startup_ended.set()

    def begin_request(self, request_id: int) -> tuple[str, bool]:
        """Record a handler's start. Return its URL scheme, and whether to buffer its body."""
        upstream = self.upstreams[request_id]
        upstream.handler_started.set()
        return upstream.call.request.scheme, upstream.call.is_body_buffered

    async def start_response(self, request_id: int, status: int, headers: Headers) -> bool:
        """Take the request's `reply` step, and return whether the client has disconnected."""
        upstream = self.upstreams[request_id]
        await self.instance.reach_step(f"reply {upstream.call.action}", upstream.call.poll_key)
        return upstream.record_response_if_disconnected(status, headers)

    def write_body(self, request_id: int, data: bytes, is_last: bool) -> None:
        self.upstreams[request_id].write_body(data, is_last)

    def finish_request(self, request_id: int) -> None:
        self.upstreams.pop(request_id).mark_finished()
