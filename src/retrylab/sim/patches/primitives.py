"""Patches that apply only to the threads of a run: `intercept_calls` and `add_guard`."""

from __future__ import annotations

import threading
from typing import Any

from retrylab.core.patching.attributes import Function, Patch, wrap_function
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.thread_state import current, real_thread_loops


def intercept_calls(
    target: object,
    name: str,
    handler: Function,
    *,
    real_threads: bool = True,
    in_place: bool = False,
) -> Patch:
    """Return a patch that routes calls of `target.name` to `handler(loop, original, *args)`.

    `handler` is called on the loop thread and the worker threads of a run. With `real_threads`,
    it is also called on real threads that a run started, because a driver may connect on such a
    thread. All other threads call the original function.

    `in_place` is passed to `wrap_function`.
    """

    def create_wrapper(original: Function) -> Function:
        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            loop = current.loop
            if loop is None and real_threads:
                loop = real_thread_loops.get(threading.current_thread())
            if loop is None:
                return original(*args, **kwargs)
            return handler(loop, original, *args, **kwargs)

        return dispatch_call

    return wrap_function(target, name, create_wrapper, in_place=in_place)


def add_guard(target: object, name: str, check: Function) -> Patch:
    """Return a patch that calls `check(loop, *args)` before `target.name` during a run.

    `check` halts the run, raises, or returns to let the call proceed.
    """

    def call_with_check(loop: VirtualLoop, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        check(loop, *args, **kwargs)
        return original(*args, **kwargs)

    return intercept_calls(target, name, call_with_check)


def add_termination_guard(target: object, name: str, check: Function) -> Patch:
    """Return a patch like `add_guard`'s, whose `check` receives the run's `Termination`."""

    def call_check(loop: VirtualLoop, /, *args: Any, **kwargs: Any) -> None:
        check(loop.termination, *args, **kwargs)

    return add_guard(target, name, call_check)
