"""Grade each answer in its own process, which is killed when it finishes or exceeds a limit."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from retrylab.core.results import Run
from retrylab.grading.execution.evaluator import UnknownCaseError, build_verdict
from retrylab.grading.execution.processes import Limits, Ready, SupervisedProcess
from retrylab.grading.execution.worker import (
    GradingTask,
    LocationUpdate,
    StatementStarted,
    WorkerResult,
    run_worker,
)
from retrylab.grading.results import Status

__all__ = ["GradingWorker", "Limits"]

_RELEVANT_STATEMENT_SECONDS = 3.0
"""The timeout of an optional statement that can affect the answer."""
_UNRELATED_STATEMENT_SECONDS = 1.0
"""The timeout of an optional statement that shares no names with the answer."""


class GradingWorker(SupervisedProcess):
    """The supervisor's handle on the process that grades one answer.

    If an optional statement terminates the process or exceeds a limit, the process is restarted
    without that statement.
    """

    def __init__(self, task: GradingTask, limits: Limits) -> None:
        super().__init__(limits)
        self._task = task
        self._plan: str | None = None
        self._start_task()

    def _start_task(self) -> None:
        self._location = self._task.location
        self._current_statement, self._usage_at_statement = StatementStarted(), self._usage
        self._start_process(run_worker, self._task)
        if self._plan is not None:
            self.pipe.send(self._plan)

    def run_plan(self, plan: str) -> WorkerResult | Run:
        """Execute `plan` in the worker, and return the `Run` or a `WorkerResult` with the error.

        The worker's task must have `serves_replays` set.
        """
        self._measure_usage()
        self._plan = plan
        self._usage_at_ready = self._usage_at_ready and self._usage
        with contextlib.suppress(OSError):
            self.pipe.send(plan)
        result: WorkerResult | Run = self.wait_for_result()
        return result

    def poll_result(self) -> Any:
        """Return the result once the worker finishes or exceeds a limit, and None until then.

        Raise `UnknownCaseError` if the task's case or plan is invalid.
        """
        is_alive = self._process.is_alive()
        self._measure_usage()
        try:
            while self.pipe.poll():
                match message := self.pipe.recv():
                    case WorkerResult() | Run():
                        # The limit may have been exceeded since the previous poll.
                        return self._enforce_timeout() or message
                    case UnknownCaseError():
                        raise message
                    case Ready():
                        self._record_ready(message)
                    case StatementStarted():
                        self._current_statement, self._usage_at_statement = message, self._usage
                    case LocationUpdate(location, is_exiting):
                        self._location = location or self._location
                        if is_exiting:
                            return self._handle_failure("error", "called os._exit()", " at {}")
        except (EOFError, OSError):
            self._process.join(1)
            is_alive = False
        if not is_alive:
            cause = f"ended its process (exit code {self._process.exitcode})"
            return self._handle_failure("error", cause)
        if self._exceeds_memory_limit():
            cause = f"used over {self._limits.megabytes} MB of memory"
            return self._handle_failure("error", cause, ", and was stopped near {}")
        if self._current_statement.statement_index is not None:
            seconds = self._get_statement_timeout()
            if overrun := self._usage.find_overrun(self._usage_at_statement, seconds):
                return self._handle_failure("timeout", f"was still running after {overrun}")
        return self._enforce_timeout()

    def _get_statement_timeout(self) -> float:
        if self._current_statement.can_affect_answer:
            seconds = _RELEVANT_STATEMENT_SECONDS
        else:
            seconds = _UNRELATED_STATEMENT_SECONDS
        return min(seconds, self._limits.seconds / 4)

    def _enforce_timeout(self) -> WorkerResult | None:
        overrun = self._find_overrun()
        if overrun is None:
            return None
        self._current_statement = StatementStarted()
        hint = "an endless loop" if overrun.is_cpu_time else "a sleep or a wait in real time"
        return self._handle_failure(
            "timeout", f"was still running after {overrun}", f", near {{}}. Look for {hint}"
        )

    def _handle_failure(
        self, status: Status, cause: str, location_template: str = " near {}"
    ) -> WorkerResult | None:
        """Return a result with `status` and `cause`, unless an optional statement is executing.

        In that case, restart the worker without the statement and return None. `location_template`
        formats the answer's last reported location.
        """
        task = self._task
        if self._current_statement.statement_index is not None:
            self._task = replace(
                task,
                excluded_statements={
                    **task.excluded_statements,
                    self._current_statement.statement_index: cause,
                },
            )
            self.close()
            self._start_task()
            return None
        message = f"{task.entry.name} {cause}{location_template.format(self._location)}."
        return WorkerResult(
            replace(build_verdict(task.entry.load_exercise(), status, message), where=task.location)
        )
