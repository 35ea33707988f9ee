"""Run the threads of a child process under its scheduler.

Python implements events, conditions, semaphores, queues and futures with locks, so patching the two
lock types makes all of them wait in virtual time.
"""

from __future__ import annotations

import _thread
import queue
import threading
from typing import Any

from retrylab.child.origins import SUBMITTER_STACK, get_user_stack
from retrylab.child.patching import apply_patches, route_calls
from retrylab.child.virtual.scheduler import acquire_real_lock, scheduler
from retrylab.child.virtual.snapshots import inputs
from retrylab.core.patching.attributes import Function, set_attribute

_RLock: Any = _thread.RLock
_acquire_real_rlock = _RLock.acquire
_join_real_thread = threading.Thread.join
_running_threads = {threading.main_thread()}


def _acquire_lock(lock: Any, blocking: bool = True, timeout: float = -1) -> bool:
    if acquire_real_lock(lock, False):
        return True
    if not blocking or not scheduler.is_current_thread_scheduled:
        return acquire_real_lock(lock, blocking, timeout)
    scheduler.wait_until(lambda: not lock.locked(), None if timeout < 0 else timeout)
    return acquire_real_lock(lock, False)


def _is_rlock_free(lock: Any) -> bool:
    if lock._is_owned() or not _acquire_real_rlock(lock, False):
        return False
    lock.release()
    return True


def _acquire_rlock(lock: Any, blocking: bool = True, timeout: float = -1) -> Any:
    if _acquire_real_rlock(lock, False):
        return True
    if not blocking or not scheduler.is_current_thread_scheduled:
        return _acquire_real_rlock(lock, blocking, timeout)
    scheduler.wait_until(lambda: _is_rlock_free(lock), None if timeout < 0 else timeout)
    return _acquire_real_rlock(lock, False)


def _reacquire_rlock(original: Function, lock: Any, state: object) -> None:
    if scheduler.is_current_thread_scheduled:
        scheduler.wait_until(lambda: _is_rlock_free(lock))
    original(lock, state)


def _put_queue_item(
    original: Function, simple_queue: Any, item: Any, block: bool = True, timeout: Any = None
) -> None:
    """Put `item` in `simple_queue`, together with the current user stack.

    The stack is the source location for the steps of the consumer thread, which may have no user
    frame, as in aiosqlite.
    """
    original(simple_queue, (item, get_user_stack()))


def _get_queue_item(
    original: Function, simple_queue: Any, block: bool = True, timeout: Any = None
) -> Any:
    if block and scheduler.is_current_thread_scheduled:
        scheduler.wait_until(simple_queue.qsize, timeout)
        block = False
    item, stack = original(simple_queue, block, timeout)
    SUBMITTER_STACK.set(stack)
    return item


def _start_thread(original: Function, thread: Any) -> None:
    if thread in _running_threads or getattr(thread, "_ident", True) is not None:
        original(thread)  # This raises the error for a thread that cannot be started.
    inputs.take_last_snapshot()
    scheduler.run_deferred_call()
    # Since Python 3.13, a fork marks the handle of a thread that has not started as done.
    for name in vars(thread).keys() & {"_handle", "_os_thread_handle"}:
        if type(getattr(thread, name)) is getattr(_thread, "_ThreadHandle", None):
            setattr(thread, name, type(getattr(thread, name))())
    waiter = scheduler.add_thread()

    def run_scheduled_thread() -> None:
        scheduler.enter_thread(waiter)
        del thread._bootstrap
        try:
            thread._bootstrap()
        finally:
            scheduler.run_deferred_call()
            _running_threads.remove(thread)
            scheduler.exit_thread(lambda: _join_real_thread(thread))

    thread._bootstrap = run_scheduled_thread
    _running_threads.add(thread)
    original(thread)


def _start_raw_thread(function: Function, args: Any, kwargs: Any = None) -> int | None:
    thread = threading.Thread(target=function, args=args, kwargs=kwargs, daemon=True)
    thread.start()
    return thread.ident


def _join_thread(thread: threading.Thread, timeout: float | None = None) -> None:
    if thread in _running_threads and thread is not threading.current_thread():
        scheduler.wait_until(lambda: thread not in _running_threads, timeout)
    else:
        _join_real_thread(thread, timeout)


def install_threads() -> None:
    simple_queue = queue.SimpleQueue
    apply_patches(
        set_attribute(_thread.LockType, "acquire", _acquire_lock),
        set_attribute(_thread.LockType, "__enter__", _acquire_lock),
        set_attribute(_RLock, "acquire", _acquire_rlock),
        set_attribute(_RLock, "__enter__", _acquire_rlock),
        route_calls(_RLock, "_acquire_restore", _reacquire_rlock),
        route_calls(simple_queue, "put", _put_queue_item),
        route_calls(simple_queue, "get", _get_queue_item),
        set_attribute(simple_queue, "put_nowait", lambda self, item: simple_queue.put(self, item)),
        set_attribute(simple_queue, "get_nowait", lambda self: simple_queue.get(self, False)),
        route_calls(threading.Thread, "start", _start_thread),
        set_attribute(threading.Thread, "join", _join_thread),
        set_attribute(_thread, "start_new_thread", _start_raw_thread),
    )
