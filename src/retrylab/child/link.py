"""The link through which a child process calls the methods of its parent by name."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from retrylab.child.origins import get_calling_task, get_user_stack
from retrylab.core.execution.remote_frames import PackedFrames
from retrylab.core.execution.termination import Cause, RunAborted, Termination
from retrylab.core.processes.messages import ChildRequest

Action = Callable[[], object]


class PendingCall:
    """A request whose caller waits for its result."""

    def __init__(self, run_in_caller: Callable[[Action], object]) -> None:
        self.run_in_caller = run_in_caller
        """Makes the caller's thread run an action while it waits."""
        self.on_result: Callable[[Any, OSError | None], object]


class Link:
    """Calls the parent's methods, with picklable arguments. A subclass implements the transport."""

    def __init__(self) -> None:
        self.event_handlers: dict[str, Callable[..., object]] = {
            "set_result": self._set_result,
            "cancel_task": self._cancel_task,
        }
        """Maps the name of each event that the parent sends to its handler."""
        self.pending_calls: dict[int, PendingCall] = {}
        self._request_ids = itertools.count()
        self._calling_tasks: WeakValueDictionary[int, asyncio.Task[Any]] = WeakValueDictionary()

    def send_request(self, request: ChildRequest) -> None:
        raise NotImplementedError

    def create_action_queue(self) -> tuple[Callable[[Action], object], Callable[[], Action]]:
        """Create a queue of actions, and return its enqueue and blocking dequeue functions."""
        raise NotImplementedError

    def call_parent(
        self, method: str, *args: Any, stack: PackedFrames | None = None, blocks_loop: bool = False
    ) -> Any:
        """Block this thread until `method(*args)` returns in the parent, and return its result.

        `stack` replaces the caller's stack. `blocks_loop` marks a call that the caller expects to
        return immediately, such as a write to a non-blocking socket.
        """
        outcomes: list[tuple[Any, OSError | None]] = []
        add_action, take_action = self.create_action_queue()
        call = PendingCall(add_action)
        call.on_result = lambda *outcome: outcomes.append(outcome)
        request = ChildRequest(None, method, args, stack or get_user_stack(), False, blocks_loop)
        request_id = self._start_call(request, call, get_calling_task() if blocks_loop else None)
        try:
            while not outcomes:
                take_action()()
        finally:
            self._abandon_call(request_id)
        result, error = outcomes[0]
        if error:
            raise error
        return result

    async def call_parent_async(self, method: str, *args: Any) -> Any:
        """Await `method(*args)` in the parent, and return its result."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def resolve_future(result: Any, error: OSError | None) -> None:
            if future.done():
                return
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)

        call = PendingCall(partial(_call_on_loop, loop))
        call.on_result = resolve_future
        request = ChildRequest(None, method, args, get_user_stack())
        request_id = self._start_call(request, call, get_calling_task())
        try:
            return await future
        finally:
            self._abandon_call(request_id)

    def notify_parent(self, method: str, *args: Any, stack: PackedFrames | None = None) -> None:
        """Call `method(*args)` in the parent without waiting. A finalizer may use this method.

        `stack` replaces the caller's stack.
        """
        self.send_request(ChildRequest(None, method, args, stack or get_user_stack()))

    def _start_call(
        self, request: ChildRequest, call: PendingCall, task: asyncio.Task[Any] | None
    ) -> int:
        """Send `request` under a new ID, and return that ID. A fault may cancel `task`."""
        request_id = next(self._request_ids)
        self.pending_calls[request_id] = call
        if task:
            self._calling_tasks[request_id] = task
        self.send_request(request._replace(request_id=request_id, is_cancellable=bool(task)))
        return request_id

    def _abandon_call(self, request_id: int) -> None:
        """Cancel the request `request_id` if its caller was interrupted while it was pending."""
        if self.pending_calls.pop(request_id, None):
            self.notify_parent("abandon_request", request_id)

    def _set_result(self, request_id: int, result: Any, error: OSError | None) -> None:
        if call := self.pending_calls.pop(request_id, None):
            call.run_in_caller(partial(call.on_result, result, error))

    def _cancel_task(self, request_id: int) -> None:
        if task := self._calling_tasks.get(request_id):
            _call_on_loop(task.get_loop(), task.cancel)


def _call_on_loop(loop: asyncio.AbstractEventLoop, action: Action) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(action)


class RemoteTermination(Termination):
    """A `Termination` that halts the parent's run."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def halt_run(self, cause: Cause, message: str) -> NoReturn:
        """Halt the run with `cause` and `message`. The parent kills this process."""
        self._link.call_parent("halt_run", cause, message)
        raise RunAborted(message)
