"""Run the function that was passed to `world.database` outside the simulation."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import wraps

from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.thread_state import suspend_patches

_HEARTBEAT_SECONDS = 0.5


def wrap_migration(migrate: Callable[[str], object]) -> Callable[[str], None]:
    """Return a function that calls `migrate(url)` on a real thread, and waits in real time.

    That thread has no patches and no running event loop. `migrate` may be an `async def`.
    """

    async def await_result(result: Awaitable[object]) -> None:
        await result

    def call_migrate(url: str, outcome: Future[None]) -> None:
        try:
            result = migrate(url)
            if inspect.isawaitable(result):
                asyncio.run(await_result(result))
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    @wraps(migrate)
    def run_migration(url: str) -> None:
        loop = asyncio._get_running_loop()
        with suspend_patches():
            outcome: Future[None] = Future()
            threading.Thread(target=call_migrate, args=(url, outcome), daemon=True).start()
            while not wait([outcome], _HEARTBEAT_SECONDS).done:
                if isinstance(loop, VirtualLoop):
                    loop.callback_count += 1  # Reset the watchdog's CPU time count.
            outcome.result()

    return run_migration
