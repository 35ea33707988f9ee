"""An asyncio event loop without sockets, whose clock advances directly to the next timer."""

# The standard library's stubs type callbacks in a way that no override matches.
# mypy: disable-error-code="override"

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from functools import partialmethod
from itertools import islice
from typing import Any, NoReturn, Protocol

from retrylab.core.execution.frames import (
    Frames,
    filter_user_frames,
    get_coroutine_stack,
    get_thread_stack,
    walk_stack_across_greenlets,
)
from retrylab.core.execution.remote_frames import REMOTE_STACK
from retrylab.core.execution.termination import RunAborted, Termination
from retrylab.core.execution.watchdog import WatchedThread
from retrylab.core.patching.wall_clock import INITIAL_CLOCK_SECONDS

# The clock advances after this many loop iterations even if callbacks are still ready, because
# `while not done: await asyncio.sleep(0)` takes time on a real machine.
_MAX_ITERATIONS_PER_INSTANT = 1_000

REAL_THREAD_MESSAGE = (
    "This code depends on a real thread, which virtual time does not wait for. Use "
    "asyncio.to_thread or run_in_executor, or start the process from an import string."
)

_SLEEP_CALLBACK = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]

ScheduledCall = tuple[asyncio.Handle, Callable[..., object], tuple[Any, ...], Context]


class Environment(Protocol):
    """The environment variables of a process, which are swapped in while the process runs."""

    def install_variables(self) -> None: ...

    def restore_variables(self) -> None: ...


class Owner:
    """The process that a callback belongs to. Its callbacks are deferred while it is paused."""

    name = ""

    def __init__(self, loop: VirtualLoop) -> None:
        self.loop = loop
        self.paused = False
        self.environment: Environment | None = None
        self.deferred_calls: list[ScheduledCall] = []
        self.tasks: list[asyncio.Task[Any]] = []
        self.skew = 0.0
        """Offset of the process's wall clock, in seconds. Positive means ahead."""
        self.sigterm_handler: Any = signal.SIG_DFL
        self.context = Context()
        self.context.run(OWNER.set, self)
        loop.owners.append(self)

    def pause_process(self) -> None:
        self.paused = True

    def resume_process(self) -> None:
        self.paused = False
        self.loop.ready.extend(self.deferred_calls)
        self.deferred_calls.clear()

    def handle_exit_request(self) -> bool:
        """Handle `SystemExit` or `KeyboardInterrupt`, and return whether the run may continue.

        The run continues only if termination of the process had been requested.
        """
        return False


# Tasks and timers inherit their creator's context, and with it their owner.
OWNER: ContextVar[Owner] = ContextVar("owner")


WAITING_TASK: ContextVar[asyncio.Task[Any] | None] = ContextVar("waiting_task")
"""The task that awaits a step, when a different task executes that step. None in a thread or a
blocking call, which cannot be cancelled.
"""

IN_THREAD_TASK: ContextVar[bool] = ContextVar("in_thread_task", default=False)
"""True in a task that represents a thread. Its blocking calls do not freeze its process, and it
keeps running while its process is frozen.
"""

THREAD_LOOP_TASKS: ContextVar[list[asyncio.Task[Any]] | None] = ContextVar(
    "thread_loop_tasks", default=None
)
"""The tasks that belong to the current thread's emulated event loop, if it has one."""


def get_current_owner() -> Owner | None:
    """Return the process whose code is running, or None for the scenario."""
    return OWNER.get(None)


class WorkerThread(Protocol):
    """The attributes of a worker thread that the loop uses."""

    thread: WatchedThread
    pending_sleep_seconds: float
    task: asyncio.Task[Any] | None


class VirtualLoop(asyncio.AbstractEventLoop):
    """The event loop of one run. It executes the callbacks of all simulated processes."""

    virtual = True

    def __init__(self) -> None:
        self.termination = Termination(self.get_stack)
        self.clock = INITIAL_CLOCK_SECONDS
        self.callback_count = 0
        """Number of callbacks executed so far."""
        self.tasks: dict[asyncio.Task[Any], asyncio.Task[Any] | WorkerThread | None] = {}
        """Maps each task to the task or worker thread that created it."""
        self.thread_tasks: set[asyncio.Task[Any]] = set()
        """The tasks that represent a worker thread or belong to a thread's event loop."""
        self.owners: list[Owner] = []
        self.ready: deque[ScheduledCall] = deque()
        self.cleaning_up = False
        self.on_owner_switch: Callable[[Owner | None], None] | None = None
        """Called with the owner of each callback, before that callback runs."""
        self.is_waiting_for_user = False
        """Whether the code is at a prompt of the debugger or of `input`."""
        self.unowned_context = Context()
        self.run_in_worker: Callable[..., Coroutine[Any, Any, Any]]
        self.run_nested: Callable[[Callable[[], bool]], bool]
        """Runs the loop from inside a callback until a predicate is true. Returns False if the run
        ends first.
        """
        self.blocking_tasks: dict[asyncio.Task[Any], Callable[[Coroutine[Any, Any, Any]], Any]] = {}
        """Maps each task that has made a blocking call to the function that blocks it."""
        self.extensions: dict[type, object] = {}
        """Per-run objects of the modules that depend on this one, by type."""
        self.worker: WorkerThread | None = None
        """The worker thread that is running, or None while the loop thread is running."""
        self.real_threads: dict[threading.Thread, Frames] = {}
        """Maps each real thread that the code started to the stack that started it."""
        self.unjoined_threads: set[threading.Thread] = set()
        """The real threads that were still alive when the loop resumed."""
        self.deadlines: set[float] = set()
        """The duration in seconds of every timeout and expiry that has been set."""
        self._environment: Environment | None = None
        self._thread_id = threading.get_ident()
        self._timers: list[tuple[float, int, ScheduledCall]] = []
        self._timer_sequence = itertools.count()
        self._task_factories: dict[Owner | None, Any] = {}
        self._exception_handlers: dict[Owner | None, Any] = {}
        self._closed = False

    def run_until(
        self, is_done: Callable[[], bool], get_progress: Callable[[], int], max_callbacks: int
    ) -> bool:
        """Run callbacks until `is_done()` is true, none remain, or the run is halted.

        Return False if `get_progress()` does not change for more than `max_callbacks` callbacks,
        and True otherwise.
        """
        ready, termination = self.ready, self.termination
        iteration_count = 0
        last_progress = get_progress()
        callbacks_at_last_progress = 0
        while ready or self._timers:
            iteration_count += 1
            if not ready or iteration_count > _MAX_ITERATIONS_PER_INSTANT:
                self._advance_clock()
                iteration_count = 0
                progress = get_progress()
                if progress != last_progress:
                    last_progress = progress
                    callbacks_at_last_progress = self.callback_count
                elif self.callback_count - callbacks_at_last_progress > max_callbacks:
                    return False
            for _ in range(len(ready)):
                self._run_callback(ready.popleft())
                if is_done() or termination.reason:
                    return True
                if not ready:  # A blocking call has already run the remaining callbacks.
                    break
        return True

    def run_ready_callbacks(self, max_callbacks: int) -> None:
        """Run up to `max_callbacks` ready callbacks without advancing the clock."""
        while self.ready and max_callbacks:
            self._run_callback(self.ready.popleft())
            max_callbacks -= 1

    def _advance_clock(self) -> None:
        timers = self._timers
        while timers and timers[0][2][0].cancelled():
            heapq.heappop(timers)
        if timers:
            self.clock = max(self.clock, timers[0][0])
        while timers and timers[0][0] <= self.clock:
            self.ready.append(heapq.heappop(timers)[2])

    def _run_callback(self, call: ScheduledCall) -> None:
        handle, callback, args, context = call
        if handle.cancelled():
            return
        owner = context.get(OWNER)
        if owner is not None and owner.paused:
            owner.deferred_calls.append(call)
            return
        self.switch_owner(owner)
        try:
            context.run(callback, *args)
        except (Exception, asyncio.CancelledError) as error:
            details = {"message": "Error in a callback", "exception": error}
            context.run(self.call_exception_handler, details)
        except (SystemExit, KeyboardInterrupt):
            if not (owner and owner.handle_exit_request()):
                raise

    def switch_owner(self, owner: Owner | None) -> None:
        """Count a callback, and install the environment of `owner` before its code runs."""
        self.callback_count += 1
        if self.on_owner_switch:
            self.on_owner_switch(owner)
        environment = owner.environment if owner else None
        if environment is not self._environment:
            previous_environment, self._environment = self._environment, None
            if previous_environment:
                previous_environment.restore_variables()
            if environment:
                environment.install_variables()
                self._environment = environment

    def schedule_at(self, when: float, callback: Callable[..., object], *args: Any) -> None:
        """Call `callback` at loop time `when`, on an uncancellable timer that has no owner."""
        if when < math.inf:
            call = (_NEVER_CANCELLED, callback, args, self.unowned_context)
            heapq.heappush(self._timers, (when, next(self._timer_sequence), call))

    def start_internal_task(
        self, coroutine: Coroutine[Any, Any, Any], context: Context
    ) -> asyncio.Task[Any]:
        """Run `coroutine` as an internal task in `context`, bypassing any task factory."""
        task = asyncio.Task(coroutine, loop=self, context=context)
        self.tasks[task] = None
        return task

    def get_stack(self) -> Frames:
        """Return the current stack, outermost frame first.

        If the stack has no user frame, as in a library's task, prepend the stack of the task's
        creator.
        """
        remote_stack = REMOTE_STACK.get()
        if remote_stack is not None:
            return remote_stack
        frames: Frames = []
        # This frame would form a cycle with `frames`, which keeps every caller's variables alive.
        for frame, line in islice(walk_stack_across_greenlets(), 1, None):
            if frame.f_code is VirtualLoop._run_callback.__code__:
                break  # The outer frames belong to the caller of the run.
            frames.append((frame, line))
        frames.reverse()
        task = self.worker.task if self.worker else asyncio.current_task(self)
        while task and not filter_user_frames(frames) and (creator := self.tasks.get(task)):
            if not isinstance(creator, asyncio.Task):
                return get_thread_stack(creator.thread.ident) + frames
            task, frames = creator, get_coroutine_stack(creator.get_coro()) + frames
        return frames

    # The `asyncio.AbstractEventLoop` interface.

    def time(self) -> float:
        return self.clock

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        context = copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self.ready.append((handle, callback, args, context))
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:
        if threading.get_ident() != (self.worker.thread.ident if self.worker else self._thread_id):
            start_frames = self.real_threads.get(threading.current_thread(), [])
            self.termination.request_stop(
                "unsupported", REAL_THREAD_MESSAGE, start_frames + get_thread_stack()
            )
            context = self.unowned_context if context is None else context
        return self.call_soon(callback, *args, context=context)

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        return self.call_at(self.clock + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        context = copy_context() if context is None else context
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        if when < math.inf:
            call = (handle, callback, args, context)
            heapq.heappush(self._timers, (when, next(self._timer_sequence), call))
            if context is not self.unowned_context and callback is not _SLEEP_CALLBACK:
                self.deadlines.add(round(when - self.clock, 3))
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, *, name: Any = None, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any]
        # A worker thread is being aborted.
        if self._closed and threading.get_ident() != self._thread_id:
            coro.close()
            raise RunAborted
        if self._task_factories and (factory := self.get_task_factory()):
            factory_options = {key: value for key, value in options.items() if value is not None}
            task = factory(self, coro, **factory_options)
            task.set_name(name or task.get_name())
        else:
            task = asyncio.Task(coro, loop=self, name=name, **options)
        self.tasks[task] = self.worker or asyncio.current_task(self)
        context = options.get("context")
        owner = get_current_owner() if context is None else context.get(OWNER)
        if owner:
            owner.tasks.append(task)
        if (tasks := THREAD_LOOP_TASKS.get()) is not None:
            tasks.append(task)
            self.thread_tasks.add(task)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        context = copy_context()
        context.run(THREAD_LOOP_TASKS.set, None)
        task = context.run(self.create_task, self.run_in_worker(executor, func, *args))
        self.thread_tasks.add(task)
        # A thread keeps running when its caller is cancelled.
        return asyncio.shield(task)

    # These settings are stored per owner, because each real process would have a separate loop.

    def set_task_factory(self, factory: Any) -> None:
        self._task_factories[get_current_owner()] = factory

    def get_task_factory(self) -> Any:
        return self._task_factories.get(get_current_owner())

    def set_exception_handler(self, handler: Any) -> None:
        self._exception_handlers[get_current_owner()] = handler

    def get_exception_handler(self) -> Any:
        return self._exception_handlers.get(get_current_owner())

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._closed:
            handler = self.get_exception_handler() or VirtualLoop.default_exception_handler
            handler(self, context)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        print(f"{context['message']}: {context.get('exception')!r}", file=sys.stderr)

    def add_signal_handler(self, sig: int, callback: Any, *args: Any) -> None:
        """Register `callback` if `sig` is SIGTERM. Other signals are not simulated, and are
        ignored.
        """
        if sig == signal.SIGTERM and (owner := get_current_owner()):
            context = copy_context()
            owner.sigterm_handler = lambda *_: self.call_soon(callback, *args, context=context)

    def remove_signal_handler(self, sig: int) -> bool:
        if sig == signal.SIGTERM and (owner := get_current_owner()):
            owner.sigterm_handler = signal.SIG_DFL
        return True

    def _ignore_setting(self, *args: Any, **kwargs: Any) -> Any:
        """Ignore a loop setting that an app may apply at startup. The simulator manages threads."""

    set_default_executor = set_debug = _ignore_setting

    async def shutdown_asyncgens(self, *args: Any) -> None:
        """Do nothing: async generators and executors are shut down when the run ends."""

    shutdown_default_executor = shutdown_asyncgens

    def run_forever(self, *args: Any) -> NoReturn:
        raise RuntimeError("This event loop is already running")

    run_until_complete = run_forever  # type: ignore[assignment]

    get_debug = staticmethod(bool)  # Returns False, cheaply: every future and timer calls it.

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        self._closed = True
        self.on_owner_switch = None
        self.thread_tasks.clear()
        self.switch_owner(None)
        for collection in (self.ready, self._timers, self.tasks, self.owners, self.blocking_tasks):
            collection.clear()

    def reject_network_access(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Halt the run as unsupported, because the code tried to use the real network."""
        self.termination.halt_run(
            "unsupported",
            "This code tried to use the real network, which a simulated run does not have. Only "
            "httpx, httpx2, requests, urllib3, aiohttp, urllib.request, http.client, redis-py and "
            "smtplib (with world.serve_smtp) are simulated. Replace this call with a stub.",
        )

    create_connection = create_unix_connection = create_server = reject_network_access
    create_datagram_endpoint = getaddrinfo = sock_connect = reject_network_access

    def _reject_method(self, method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        self.termination.halt_run(
            "unsupported",
            f"The simulator's event loop does not support `{method}`. Replace the call "
            "with a stub, or run the scenario with retrylab.live.run.",
        )


# Reject the remaining loop methods, such as those for subprocesses and pipes. The inherited
# NotImplementedError would be reported as a bug in the user's code.
for _name in vars(asyncio.AbstractEventLoop).keys() - vars(VirtualLoop).keys():
    if not _name.startswith("_"):
        setattr(VirtualLoop, _name, partialmethod(VirtualLoop._reject_method, _name))

_NEVER_CANCELLED = asyncio.Handle(bool, (), VirtualLoop(), Context())  # type: ignore[abstract]
