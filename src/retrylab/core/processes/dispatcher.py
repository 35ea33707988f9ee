"""Handling of the requests of a child process, each in a task of the parent."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from retrylab.core.execution.remote_frames import REMOTE_STACK, unpack_frames
from retrylab.core.execution.termination import RunAborted, Termination
from retrylab.core.processes.messages import ChildRequest

CURRENT_REQUEST: ContextVar[ChildRequest] = ContextVar("current_request")
"""The request that the current task handles."""

SendEvent = Callable[..., None]
"""Sends an event to a child process, given its name and arguments."""


class RequestDispatcher:
    """Calls the method that each request names, and returns its result through `send_event`."""

    def __init__(
        self,
        termination: Termination,
        start_task: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        send_event: SendEvent,
    ) -> None:
        self._termination, self._start_task, self._send_event = termination, start_task, send_event
        self.method_providers: list[object] = [self]
        """The objects whose methods the child may call. The first that has a method is used."""
        self._request_tasks: dict[int, asyncio.Task[None]] = {}
        """The task of each request whose result the child is waiting for."""

    def dispatch_request(self, request: ChildRequest) -> None:
        task = self._start_task(self._handle_request(request))
        if request.request_id is not None:
            self._request_tasks[request.request_id] = task

    def abandon_request(self, request_id: int) -> None:
        """Cancel the request `request_id`, whose caller in the child was interrupted."""
        if task := self._request_tasks.pop(request_id, None):
            task.cancel()

    def unblock_child_loop(self) -> None:
        """Return early from the current request if it blocks an event loop in the child."""
        if CURRENT_REQUEST.get().blocks_loop:
            self._send_result(None, None)

    async def cancel_child_task(self, wait_for_child: Callable[[], Awaitable[object]]) -> None:
        """Cancel the child's task that made the current request.

        If the request blocks the child's event loop, first unblock the loop and await
        `wait_for_child()`, so that the task runs until it awaits a reply. In Python 3.11,
        `asyncio.wait_for` would suppress an earlier cancellation.
        """
        request = CURRENT_REQUEST.get()
        if request.blocks_loop:
            self.unblock_child_loop()
            await wait_for_child()
        self._send_event("cancel_task", request.request_id)

    async def _handle_request(self, request: ChildRequest) -> None:
        CURRENT_REQUEST.set(request)
        REMOTE_STACK.set(unpack_frames(request.stack))
        try:
            provider = next(item for item in self.method_providers if hasattr(item, request.method))
            result = getattr(provider, request.method)(*request.args)
            if inspect.isawaitable(result):
                result = await result
        except RunAborted:
            pass
        except OSError as error:
            self._send_result(None, error)
        except Exception as error:
            message = f"retrylab failed while it handled {request.method}: {error!r}"
            self._termination.request_stop("unsupported", message)
        else:
            self._send_result(result, None)

    def _send_result(self, result: object, error: OSError | None) -> None:
        request_id = CURRENT_REQUEST.get().request_id
        if request_id in self._request_tasks:
            del self._request_tasks[request_id]
            self._send_event("set_result", request_id, result, error)
