"""A process that runs one function, and reruns it from the beginning after each crash."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Coroutine, Generator
from functools import cached_property
from typing import Any, TypeVar

from retrylab.core.execution.schedule import Schedule
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.process import Main
from retrylab.core.processes.runtime import Runtime
from retrylab.core.processes.supervisor import ProcessHandle, Supervisor

T = TypeVar("T")


class Job(Supervisor[ProcessHandle], Coroutine[Any, Any, T]):
    """A spawned process, which starts immediately. Await it to get the result or exception of
    `main`.
    """

    def __init__(
        self,
        schedule: Schedule,
        runtime: Runtime,
        name: str,
        main: Main | ImportString,
        faults: Collection[str] | None,
        env: dict[str, str],
    ) -> None:
        self._result: asyncio.Future[T] = schedule.loop.create_future()
        self._result_retrieved, self._waiter_count = False, 0
        launch = runtime.prepare_job(name, main, self._result, env)
        super().__init__(schedule, name, name, faults, launch)

    @property
    def unretrieved_error(self) -> BaseException | None:
        """Return the exception that `main` raised if the job was never awaited, or else None."""
        return (
            self._result.exception() if self._result.done() and not self._result_retrieved else None
        )

    @property
    def has_waiter_after_exit(self) -> bool:
        """Return whether a task is awaiting this job although it exited and will not restart."""
        return bool(self._waiter_count) and self.current.dead and self.restart_at is None

    async def _wait_for_result(self) -> T:
        self._waiter_count += 1
        try:
            await asyncio.wait([self._result])
        finally:
            self._waiter_count -= 1
        self._result_retrieved = True
        return self._result.result()

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait_for_result().__await__()

    # These methods complete the coroutine protocol, for `asyncio.create_task(world.spawn(...))`.

    @cached_property
    def _result_coroutine(self) -> Coroutine[Any, Any, T]:
        return self._wait_for_result()

    def send(self, value: Any, /) -> Any:
        return self._result_coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._result_coroutine.throw(*error)

    def close(self) -> None:
        self._result_coroutine.close()
