"""Replay of a result card's case under other fault plans, for the card's viewer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from retrylab.core.faults.plan import Plan
from retrylab.core.results import Run
from retrylab.grading.execution.supervisor import GradingWorker, Limits
from retrylab.grading.execution.worker import GradingTask

__all__ = ["CaseReplayer"]


@dataclass(frozen=True, eq=False)
class CaseReplayer:
    """A callable that runs the case of `task` under a plan, in a worker process.

    Only the most recently used replayer keeps its worker, with the answer loaded.
    """

    task: GradingTask
    limits: Limits
    _active_workers: ClassVar[dict[CaseReplayer, GradingWorker]] = {}

    def __call__(self, plan: Plan | str) -> Run:
        text = str(plan if isinstance(plan, Plan) else Plan.parse(plan))
        if self not in self._active_workers:
            self._close_workers()
            self._active_workers[self] = GradingWorker(self.task, self.limits)
        result = None
        try:
            result = self._active_workers[self].run_plan(text)
        finally:
            if not isinstance(result, Run):
                self._close_workers()
        if not isinstance(result, Run):
            raise RuntimeError(result.verdict.message)
        return result

    def _close_workers(self) -> None:
        while self._active_workers:
            self._active_workers.popitem()[1].close()
