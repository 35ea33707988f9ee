"""A child process that runs in lock step with the parent's virtual loop.

The child runs only while the loop waits for it, until all of its threads are waiting. It then
reports its requests and its next deadline. Each request is handled by a task that the process owns,
so a stall defers it and a crash discards it.
"""

from __future__ import annotations

import asyncio
import signal
import sys
from functools import partial
from typing import Any

import psutil

from retrylab.core.http.call import HttpCall
from retrylab.core.processes.dispatcher import CURRENT_REQUEST, RequestDispatcher
from retrylab.core.processes.launcher import ChildChannel
from retrylab.core.processes.messages import (
    Identity,
    IdleMessage,
    ParentEvent,
    Program,
    ResumeMessage,
    StartClock,
)
from retrylab.core.processes.remote_methods import ProcessMethods, ServerMethods
from retrylab.core.processes.supervisor import MIDWAY_SECONDS, UNHANDLED_SIGTERM_TEXT
from retrylab.sim.children.files import FileMethods
from retrylab.sim.children.snapshots import SnapshotCache
from retrylab.sim.children.sockets import SocketMethods
from retrylab.sim.children.sqlite import SqliteMethods
from retrylab.sim.connections import Connections
from retrylab.sim.patches.thread_state import suspend_patches
from retrylab.sim.process import VirtualProcess


class ChildProcess(VirtualProcess):
    """One lifetime of a process that is started from an import string."""

    def __init__(
        self,
        connections: Connections,
        snapshots: SnapshotCache,
        program: Program,
        identity: Identity,
        methods: ProcessMethods,
    ) -> None:
        super().__init__(connections.loop, methods.instance)
        self._snapshots, self._program, self._identity = snapshots, program, identity
        self._methods = methods
        self._instances_by_process_id = connections.instances_by_process_id
        self._sockets = SocketMethods(connections, self._send_event)
        self._dispatcher = RequestDispatcher(
            self.loop.termination, self.start_task, self._send_event
        )
        self._dispatcher.method_providers += [
            methods,
            self._sockets,
            FileMethods(connections.file_tracker, methods.instance),
            self,
            SqliteMethods(self.loop),
        ]
        self._channel: ChildChannel | None = None
        self._events: list[ParentEvent] = []
        self._last_message: IdleMessage | None = None
        self._is_resume_scheduled = False
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._idle_futures: list[asyncio.Future[None]] = []
        # Windows cannot delete or restore a file that the child still has open.
        close_channel = partial(self._close_channel, wait_for_exit=sys.platform == "win32")
        connections.cleanup_callbacks.append(close_channel)
        self._schedule_resume()

    def _send_event(self, name: str, *args: Any) -> None:
        self._events.append(ParentEvent(name, args))
        self._schedule_resume()

    def _schedule_resume(self) -> None:
        if not self._is_resume_scheduled:
            self._is_resume_scheduled = True
            self.loop.call_soon(self._run_until_idle, context=self.context.copy())

    def _run_until_idle(self) -> None:
        """Resume the child until it is idle, and start a task for each request that it reports."""
        self._is_resume_scheduled = False
        schedule = self.instance.schedule
        if schedule.finished:
            return
        try:
            with suspend_patches():
                message = self._last_message = self._exchange_messages()
        except (EOFError, OSError):
            text = f"The process of {self.name} died, as after a crash in native code."
            return schedule.termination.request_stop("unsupported", text)
        sys.stdout.write(message.output.decode(errors="replace"))
        schedule.injector.deadlines.update(message.timeouts)
        self.loop.callback_count += message.yield_count
        for request in message.requests:
            self._dispatcher.dispatch_request(request)
        if not message.requests:
            self._sockets.reject_silent_connections()
        if self._deadline_timer:
            self._deadline_timer.cancel()
        self._deadline_timer = self.loop.call_at(
            message.deadline, self._schedule_resume, context=self.loop.unowned_context
        )
        while self._idle_futures:
            self._idle_futures.pop().set_result(None)

    async def _wait_until_idle(self) -> None:
        """Wait until the child has handled its pending events."""
        is_idle = self.loop.create_future()
        self._idle_futures.append(is_idle)
        await asyncio.shield(is_idle)

    def _exchange_messages(self) -> IdleMessage:
        message: IdleMessage
        if self._channel:
            events, self._events = self._events, []
            self._channel.send_message(ResumeMessage(self.loop.clock, events))
            message = self._channel.receive_message()
        else:
            clock = StartClock(self.loop.clock, self.skew)
            self._channel, message = self._snapshots.start_process(
                self._program, self._identity, clock
            )
        return message

    @property
    def has_native_threads(self) -> bool:
        """Whether the child has threads that native code started, which its scheduler ignores."""
        message = self._last_message
        if self.instance.dead or not message:
            return False
        with suspend_patches():
            return psutil.Process(message.process_id).num_threads() > message.python_thread_count

    def record_imports(self, module_names: list[str]) -> None:
        self._snapshots.record_imports(self._program, module_names)

    def record_process_id(self, process_id: int) -> None:
        self._instances_by_process_id[process_id] = self.instance

    def is_process_running(self, process_id: int) -> bool:
        instance = self._instances_by_process_id.get(process_id)
        return instance is not None and not instance.dead

    def _close_channel(self, wait_for_exit: bool) -> None:
        if self._channel:
            with suspend_patches():
                self._channel.close(wait_for_exit)

    # The `ProcessHandle` interface.

    def kill_process(self) -> None:
        """Terminate the child without cleanup, and wait until its file locks are released."""
        super().kill_process()
        self._close_channel(wait_for_exit=True)
        if self._deadline_timer:
            self._deadline_timer.cancel()
        self.instance.exit_callbacks.append(self._sockets.close_all_connections)

    @property
    def is_task_cancellable(self) -> bool:
        return CURRENT_REQUEST.get().is_cancellable

    async def cancel_task(self, midway: bool) -> None:
        if not midway:
            await self._dispatcher.cancel_child_task(self._wait_until_idle)
            raise asyncio.CancelledError  # The step is not taken.
        cancel_time, request_id = (
            self.loop.time() + MIDWAY_SECONDS,
            CURRENT_REQUEST.get().request_id,
        )
        self.loop.schedule_at(cancel_time, self._send_event, "cancel_task", request_id)

    async def delay_task(self, seconds: float) -> None:
        self._dispatcher.unblock_child_loop()  # A write returns, and its data is delayed.
        await super().delay_task(seconds)

    async def deliver_sigterm(self) -> None:
        """Send SIGTERM, and wait until the child has handled it."""
        self._send_event("deliver_signal", signal.SIGTERM)
        self._methods.exit_text = UNHANDLED_SIGTERM_TEXT
        await self._wait_until_idle()
        self._methods.exit_text = "exits"


class ChildServer(ChildProcess):
    """A child process that serves one instance of a service."""

    _methods: ServerMethods

    @property
    def is_task_cancellable(self) -> bool:
        """Whether the current task can be cancelled. False during the lifespan's startup."""
        return self._methods.is_listening and super().is_task_cancellable

    @property
    def is_busy(self) -> bool:
        return self._methods.is_busy

    def accept_call(self, call: HttpCall) -> None:
        coroutine = self._methods.forward_call(call, self._sockets.connect_to_child)
        self.loop.start_internal_task(coroutine, self.loop.unowned_context.copy())
