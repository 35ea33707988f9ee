"""The process that grades one answer, and the messages that it sends to its supervisor."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import psutil

from retrylab.core.execution.frames import get_thread_stack
from retrylab.core.processes.process_tree import kill_tree
from retrylab.core.results import Run
from retrylab.grading.execution.evaluator import Evaluator, UnknownCaseError, build_verdict
from retrylab.grading.execution.processes import Ready, initialize_child
from retrylab.grading.exercises.catalog import CatalogEntry
from retrylab.grading.exercises.exercise import Case
from retrylab.grading.loading.loader import Loader
from retrylab.grading.loading.source_locations import find_innermost_location
from retrylab.grading.loading.statements import CellStatement, Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.results import Verdict
from retrylab.grading.submissions.notebook import Document

__all__ = ["GradingTask", "LocationUpdate", "StatementStarted", "WorkerResult", "run_worker"]


@dataclass(frozen=True)
class GradingTask:
    """A request to grade the answer to `entry`, which is at `location` in `document`."""

    entry: CatalogEntry
    document: Document
    location: str
    with_diagrams: bool = False
    with_run: bool = False
    plan: str | None = None
    case: str | int | None = None
    serves_replays: bool = False
    """Whether the worker responds to each plan with a run of `case`, instead of grading."""
    excluded_statements: Mapping[int, str] = field(default_factory=dict)
    """The statements to skip: the reason for each, by index."""


class LocationUpdate(NamedTuple):
    """A worker message with the currently executing line of the answer."""

    location: str
    is_exiting: bool = False


class StatementStarted(NamedTuple):
    """A worker message with the index of the executing optional statement, or None."""

    statement_index: int | None = None
    can_affect_answer: bool = False


class WorkerResult(NamedTuple):
    """A verdict and, if the task sets `with_run`, the run and the case that it describes."""

    verdict: Verdict
    run: Run | None = None
    case: Case | None = None
    case_number: int = 0
    searched_run: Run | None = None
    """For a passed verdict without `run`, the fault-free run of `case`, whose search held."""


def run_worker(task: GradingTask, pipe: Connection, temporary_directory: str) -> NoReturn:
    """Execute `task`, and send the result through `pipe`. Standard streams are discarded."""
    initialize_child()
    sys.path[:] = map(os.path.abspath, sys.path)
    os.chdir(temporary_directory)
    tempfile.tempdir = temporary_directory
    # A worker forked from a kernel would otherwise write progress to the kernel's cell.
    os.environ["RETRYLAB_PROGRESS"] = "0"
    exit_process, send_lock, main_thread_id = os._exit, threading.Lock(), threading.get_ident()

    def send_message(message: object) -> None:
        buffer = io.BytesIO()
        _ReprPickler(buffer).dump(message)
        with send_lock, contextlib.suppress(OSError):
            pipe.send_bytes(buffer.getvalue())

    def get_location() -> str:
        return find_innermost_location(reversed(get_thread_stack(main_thread_id)))

    def report_exit(status: int = 0) -> NoReturn:
        send_message(LocationUpdate(get_location(), is_exiting=True))
        exit_process(status)

    def report_locations() -> None:
        """Send the answer's location until the supervisor exits, then kill this process tree.

        The supervisor reports the last location if it has to kill the worker.
        """
        supervisor = multiprocessing.parent_process()
        last_location = ""
        timer = threading.Event()
        while supervisor and supervisor.is_alive():
            location = get_location()
            if location and location != last_location:
                last_location = location
                send_message(LocationUpdate(location))
            timer.wait(0.1)
        kill_tree(psutil.Process())

    def serve_replays(run_plan: Callable[[str], Run]) -> None:
        while True:
            send_message(run_plan(pipe.recv()))

    def report_statement(statement: CellStatement | None) -> None:
        if statement is None or selection.is_required_statement(statement):
            send_message(StatementStarted())
        else:
            send_message(StatementStarted(statement.index, selection.can_affect_answer(statement)))

    watcher = threading.Thread(target=report_locations, daemon=True)
    watcher.start()
    exercise = task.entry.load_exercise()
    os._exit = report_exit
    send_message(Ready.measure_memory())
    try:
        selection = StaticSlice(Outline(task.document), exercise.name)
        evaluator = Evaluator(
            exercise,
            task.with_diagrams,
            task.plan,
            task.case,
            serve_replays if task.serves_replays else None,
            with_searched_run=task.with_run,
        )
        result = WorkerResult(
            evaluator.grade_source(Loader(selection, task.excluded_statements, report_statement))
        )
        if task.with_run and evaluator.displayed_run is not None and evaluator.displayed_case:
            case = replace(evaluator.displayed_case, scenario=None)  # type: ignore[arg-type]
            result = result._replace(
                run=evaluator.displayed_run, case=case, case_number=evaluator.case_number
            )
        elif result.verdict.passed and evaluator.searched_run is not None:
            assert evaluator.searched_case
            number, case = evaluator.searched_case
            case = replace(case, scenario=None)  # type: ignore[arg-type]
            result = result._replace(
                searched_run=evaluator.searched_run, case=case, case_number=number
            )
        send_message(result)
    except UnknownCaseError as error:
        send_message(error)
    except BaseException as error:
        message = f"Grading {exercise.name} ({task.location}) ended with {error!r:.300}."
        send_message(
            WorkerResult(replace(build_verdict(exercise, "error", message), where=task.location))
        )
    # Stay until killed, so that the supervisor can still find this process's children.
    watcher.join()
    exit_process(0)


class _ReprPickler(pickle.Pickler):
    """Pickles a user-defined object, such as one in an effect's data, as its `repr`."""

    def reducer_override(self, value: Any) -> Any:
        is_global = isinstance(value, type | FunctionType)
        module_name = (value if is_global else type(value)).__module__ or ""
        is_builtin = is_global and module_name in ("builtins", "copyreg")
        if is_builtin or module_name.startswith("retrylab."):
            return NotImplemented
        return str, (repr(value),)
