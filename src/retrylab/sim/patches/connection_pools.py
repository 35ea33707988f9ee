"""Make blocking SQL connection pools wait in virtual time instead of on real locks.

psycopg_pool's background tasks run inline instead of on its worker threads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.sim.connections import get_connections
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls
from retrylab.sim.patches.thread_state import current
from retrylab.sim.sql import scratch

_POLL_SECONDS = 0.02


def _wait_for_connection(
    loop: VirtualLoop, is_available: Callable[[], object], timeout: float | None
) -> float | None:
    """Wait in virtual time until `is_available()` is true or `timeout` seconds have elapsed.

    Return the timeout in seconds to pass to the real wait.
    """
    if not (current.loop and scratch.get_databases()):
        return timeout
    if not is_available():
        connections = get_connections(loop)
        connections.greenlet_bridge.wait_until(
            is_available,
            timeout,
            lambda elapsed, remaining: connections.schedule.sleep_without_owner(_POLL_SECONDS),
        )
    return 0


def _create_sqlalchemy_patches(queues: ModuleType) -> Iterator[Patch]:
    def get_connection(
        loop: VirtualLoop, original: Function, queue: Any, block: bool = True, timeout: Any = None
    ) -> Any:
        if block:
            timeout = _wait_for_connection(loop, queue.qsize, timeout)
        return original(queue, block, timeout)

    yield intercept_calls(queues.Queue, "get", get_connection)


def _create_psycopg_patches(pools: ModuleType) -> Iterator[Patch]:
    def wait_for_client(loop: VirtualLoop, original: Function, client: Any, timeout: float) -> Any:
        real_timeout = _wait_for_connection(loop, lambda: client.conn or client.error, timeout)
        return original(client, real_timeout)

    def run_task(loop: VirtualLoop, original: Function, pool: Any, task: Any) -> None:
        if pool._workers:  # The pool was opened before the run.
            original(pool, task)
        else:
            task.run()

    yield intercept_calls(pools.ConnectionPool, "_start_workers", lambda loop, original, pool: None)
    yield intercept_calls(pools.ConnectionPool, "run_task", run_task)
    yield intercept_calls(pools.WaitingClient, "wait", wait_for_client)


PATCHES = [
    patch_on_import("sqlalchemy.util.queue", _create_sqlalchemy_patches),
    patch_on_import("psycopg_pool.pool", _create_psycopg_patches),
]
