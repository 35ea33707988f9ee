"""A simulated process: the tasks and timers of one process instance."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

from retrylab.core.processes.supervisor import (
    CURRENT_INSTANCE,
    MIDWAY_SECONDS,
    UNHANDLED_SIGTERM_TEXT,
    ProcessInstance,
)
from retrylab.sim.loop import WAITING_TASK, Owner, VirtualLoop, get_current_owner


class VirtualProcess(Owner):
    def __init__(self, loop: VirtualLoop, instance: ProcessInstance) -> None:
        super().__init__(loop)
        self.instance, self.skew = instance, instance.supervisor.skew
        self.name = instance.name
        self.context.run(CURRENT_INSTANCE.set, instance)
        self._shutdown_task: asyncio.Task[None] | None = None

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` as a task of this process."""
        task = self.loop.start_internal_task(coroutine, self.context.copy())
        self.tasks.append(task)
        return task

    def kill_process(self) -> None:
        """Pause the process permanently, so that its `finally` blocks have no effects."""
        self.pause_process()

    def _get_waiting_task(self) -> asyncio.Task[Any] | None:
        if get_current_owner() is not self:
            return None
        return WAITING_TASK.get(asyncio.current_task(self.loop))

    @property
    def is_task_cancellable(self) -> bool:
        return self._get_waiting_task() is not None

    async def cancel_task(self, midway: bool) -> None:
        task = self._get_waiting_task()
        assert task
        if midway:
            self.loop.schedule_at(self.loop.time() + MIDWAY_SECONDS, task.cancel)
        else:
            task.cancel()
            await asyncio.sleep(0)

    async def delay_task(self, seconds: float) -> None:
        await self.instance.schedule.sleep_without_owner(seconds)

    async def deliver_sigterm(self) -> None:
        if callable(self.sigterm_handler):
            self.sigterm_handler(signal.SIGTERM, None)
        elif self.sigterm_handler != signal.SIG_IGN:
            self.instance.stop_process(UNHANDLED_SIGTERM_TEXT)

    def handle_exit_request(self) -> bool:
        if self.instance.stopping:
            self.shut_down_tasks()
        return self.instance.stopping

    def shut_down_tasks(self) -> None:
        """Cancel the remaining tasks, wait for them and exit, as `asyncio.run` does."""

        async def cancel_tasks_and_exit() -> None:
            pending_tasks = [task for task in self.tasks if task.cancel()]
            await asyncio.gather(*pending_tasks, return_exceptions=True)
            self.instance.stop_process()

        if self._shutdown_task is None:
            self._shutdown_task = self.loop.start_internal_task(
                cancel_tasks_and_exit(), self.context.copy()
            )

    def get_calling_instance(self) -> ProcessInstance:
        """Return the process instance that is currently using this process's clients.

        A module-level app holds the clients of the instance that started last, but the steps of a
        request belong to the instance that handles it.
        """
        owner, instance = get_current_owner(), self.instance
        if isinstance(owner, VirtualProcess) and owner.instance.plan_name == instance.plan_name:
            return owner.instance
        return instance
