"""The parent's handles for live processes.

A crash or a stall is injected while the process waits for the parent's response.
"""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, cast

import psutil

from retrylab.core.faults.plan import STORE_CONNECTION_FAULTS
from retrylab.core.files.steps import FileTracker
from retrylab.core.http.call import HttpCall
from retrylab.core.http.upstream import UpstreamRequest
from retrylab.core.processes.dispatcher import CURRENT_REQUEST, RequestDispatcher
from retrylab.core.processes.messages import ChildRequest, ParentEvent
from retrylab.core.processes.process_tree import kill_tree
from retrylab.core.processes.remote_methods import ProcessMethods, ServerMethods, Streams
from retrylab.core.processes.supervisor import CURRENT_INSTANCE, ProcessInstance
from retrylab.live.connections import RedirectedConnections
from retrylab.live.launcher import ChildProcess
from retrylab.live.loop import RealLoop
from retrylab.live.reaper import HOST
from retrylab.sim.children.files import FileMethods
from retrylab.sim.children.sqlite import SqliteMethods
from retrylab.sim.loop import VirtualLoop

_CHILD_REACTION_SECONDS = 0.05


class StandbyProcess(NamedTuple):
    """A process that has imported its code, and waits for the message to run it."""

    child: ChildProcess
    process: psutil.Process


class LiveProcess:
    """One lifetime of a live process, which calls `methods` and `connections` in the parent."""

    is_server = False

    def __init__(
        self,
        loop: RealLoop,
        standby: StandbyProcess,
        methods: ProcessMethods,
        connections: RedirectedConnections,
    ) -> None:
        self.instance, self._loop = methods.instance, loop
        self._child, self._process = standby
        self._methods, self._connections = methods, connections
        self.paused = False
        self._context = Context()
        self._context.run(CURRENT_INSTANCE.set, self.instance)
        self._dispatcher = RequestDispatcher(loop.termination, self._start_task, self._send_event)
        sqlite_methods = SqliteMethods(cast(VirtualLoop, loop))
        self._dispatcher.method_providers += [self, methods, connections, sqlite_methods]
        self._signal_delivered = asyncio.Event()

    def run_process(self, file_tracker: FileTracker | None) -> None:
        """Send the run message to the standby process. File steps require `file_tracker`."""

        def forward_to_loop(request: ChildRequest | None) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._handle_request, request)

        self._start_task(self._connections.accept_connections())
        self._child.on_message = forward_to_loop
        instance = self.instance
        raises_store_errors = any(
            fault.kind in STORE_CONNECTION_FAULTS and fault.step.who == instance.plan_name
            for fault in instance.schedule.injector.plan
        )
        skew = instance.supervisor.skew
        self._dispatcher.method_providers.append(FileMethods(file_tracker, instance))
        has_file_steps = file_tracker is not None
        self._child.send_message(
            (self.is_server, skew, instance.name, raises_store_errors, has_file_steps)
        )

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._context.run(self._loop.start_task, coroutine)

    def _send_event(self, name: str, *args: Any) -> None:
        self._child.send_message(ParentEvent(name, args))

    def _handle_request(self, request: ChildRequest | None) -> None:
        """Dispatch `request`, which is None after the process has exited."""
        if self.instance.dead or self.instance.schedule.finished:
            return
        exit_request = ChildRequest(None, "handle_exit", (self._child.popen.returncode,), ())
        self._dispatcher.dispatch_request(request or exit_request)

    def mark_signal_delivered(self) -> None:
        self._signal_delivered.set()

    # The `ProcessHandle` interface.

    @property
    def is_task_cancellable(self) -> bool:
        return CURRENT_REQUEST.get().is_cancellable

    async def cancel_task(self, midway: bool) -> None:
        request = CURRENT_REQUEST.get()
        if midway and request.method == "open_http_call":  # The client has sent nothing yet.
            send_cancel = partial(self._send_event, "cancel_task", request.request_id)
            self._connections.after_next_request = send_cancel
            return
        wait_for_child = partial(asyncio.sleep, _CHILD_REACTION_SECONDS)
        await self._dispatcher.cancel_child_task(wait_for_child)
        if not midway:
            raise asyncio.CancelledError  # The step is not taken.
        if request.blocks_loop:  # The cancellation must arrive before the reply.
            await wait_for_child()

    async def delay_task(self, seconds: float) -> None:
        self._dispatcher.unblock_child_loop()
        await asyncio.sleep(seconds)

    async def deliver_sigterm(self) -> None:
        self._send_event("deliver_signal", signal.SIGTERM, CURRENT_REQUEST.get().request_id)
        await self._signal_delivered.wait()

    def pause_process(self) -> None:
        self.paused = True
        with suppress(psutil.NoSuchProcess):
            self._process.suspend()

    def resume_process(self) -> None:
        self.paused = False
        with suppress(psutil.NoSuchProcess):
            self._process.resume()

    def kill_process(self) -> None:
        kill_tree(self._process)
        self.instance.exit_callbacks.append(self._connections.close_all_connections)


class LiveServer(LiveProcess):
    """A live process that serves one instance of a service."""

    is_server = True
    _methods: ServerMethods
    _port = 0
    instances: dict[str, LiveServer]
    """The latest process of each instance of the service, by name."""

    @property
    def is_busy(self) -> bool:
        return self._methods.is_busy or not (self.instance.dead or self._port)

    @property
    def is_task_cancellable(self) -> bool:
        return bool(self._port) and super().is_task_cancellable

    def is_starting(self, caller: ProcessInstance | None) -> bool:
        """Return whether a request from `caller` must wait for this instance to start.

        A request does not wait if a fault is delaying the start-up.
        """
        if self.instance.dead:
            all_down = all(server.instance.dead for server in self.instances.values())
            return all_down and self.instance.supervisor.restart_at is not None
        return not self._port and not self.paused and self.instance is not caller

    def accept_call(self, call: HttpCall) -> None:
        self._loop.start_task(self._methods.forward_call(call, self._connect_to_server))

    async def _connect_to_server(self, upstream: UpstreamRequest) -> Streams:
        return await asyncio.open_connection(HOST, self._port)

    # The child process calls the following methods, which extend those of `ServerMethods`.

    def mark_listening(self, port: int) -> None:
        self._port = port
        self._methods.mark_listening()

    async def begin_request(self, request_id: int) -> tuple[str, bool]:
        """Wait up to 1 s for each duplicate of `request_id` to start on another instance.

        The handlers then overlap, even if the operating system is slow to schedule one process.
        """
        result = self._methods.begin_request(request_id)
        call = self._methods.upstreams[request_id].call
        for server in list(self.instances.values()):
            if server is self or server.paused or server.instance.dead:
                continue
            for candidate in list(server._methods.upstreams.values()):
                if candidate.call is call:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(candidate.handler_started.wait(), 1)
        return result
