"""The `check` function, which grades a learner's answer from a notebook or a script."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from types import FrameType

from retrylab.core.execution.debug_info import ANSWER_MARKER
from retrylab.course import catalog
from retrylab.course.progress import progress
from retrylab.grading.execution.evaluator import Evaluator, build_verdict, get_static_verdict
from retrylab.grading.execution.replays import CaseReplayer
from retrylab.grading.execution.supervisor import GradingWorker, Limits
from retrylab.grading.execution.worker import GradingTask, WorkerResult
from retrylab.grading.exercises.catalog import CatalogEntry, CatalogError, select_entries
from retrylab.grading.loading.mistake_hints import suggest_rename
from retrylab.grading.loading.source_locations import register_cell_sources
from retrylab.grading.loading.stale_cells import describe_stale_cells, list_relevant_cells
from retrylab.grading.loading.statements import Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.loading.text_cells import describe_text_cells
from retrylab.grading.reports.check_result import CheckResult
from retrylab.grading.submissions.kernel import KernelTracker
from retrylab.grading.submissions.notebook import Document, UnreadableFileError, read_document
from retrylab.search.progress import ProgressLine

__all__ = ["catalog", "check", "progress"]

ExerciseFiles = str | PathLike[str] | Iterable[str | PathLike[str]]


def check(
    answer: object,
    *,
    hint: int = 0,
    plan: object = None,
    case: str | int | None = None,
    exercises: ExerciseFiles = (),
) -> CheckResult:
    """Grade `answer`, given as an object or by name, as `retrylab grade` would.

    `hint=N` adds the first N hints. `case` (a number or a title) and `plan` run one schedule
    instead of all of them. `exercises` is the path of an instructor's exercise file.
    """
    caller = sys._getframe(1)
    if ANSWER_MARKER in caller.f_globals:
        raise RuntimeError(
            "check() must not be called from inside an answer. Call it in a separate cell."
        )
    if not isinstance(hint, int) or hint < 0:
        raise ValueError(f"hint must be a non-negative integer, such as hint=1, got {hint!r}.")
    files = [exercises] if isinstance(exercises, str | PathLike) else list(exercises)
    entries = catalog(map(Path, files))
    exercise_names = {entry.name for entry in entries}
    name = _get_exercise_name(answer, caller, exercise_names)
    entry = _select_entry(entries, name, answer)
    exercise = entry.load_exercise()
    if isinstance(answer, str) and answer == name:
        answer = caller.f_locals.get(name, caller.f_globals.get(name))

    document, notebook = _read_defining_file(answer, caller), None
    kernel = KernelTracker.get_current_tracker()
    if document is None and kernel:
        notebook = kernel.get_notebook_state()
        document = notebook.executed
    selection = StaticSlice(Outline(document or Document("", ())), name)
    location = (
        selection.outline.format_short_location(selection.definition)
        if selection.definition
        else ""
    )
    task = GradingTask(entry, selection.outline.document, location, with_run=True, case=case)
    task = replace(task, plan=None if plan is None else str(plan))
    stale_message, stale_warnings = (
        describe_stale_cells(notebook, selection) if notebook else ("", [])
    )
    is_local_variable = caller.f_locals is not caller.f_globals and name in caller.f_locals
    is_in_notebook_cell = notebook and notebook.running.id
    is_object_without_source = answer is not None and not selection.definition
    replay = None
    graded_cells = []
    if is_local_variable or (is_object_without_source and not is_in_notebook_cell):
        outcome = _grade_object_in_process(answer, task)
    elif stale_message:
        outcome = WorkerResult(
            build_verdict(exercise, "error" if location else "not_attempted", stale_message)
        )
    elif verdict := get_static_verdict(exercise, selection):
        advice = "" if location else suggest_rename(exercise, selection.outline, exercise_names)
        outcome = WorkerResult(replace(verdict, message=f"{verdict.message} {advice}".strip()))
    else:
        limits = Limits()
        graded_cells = list_relevant_cells(selection) if notebook else []
        outcome = _grade_in_worker(task, limits)
        verdict = replace(outcome.verdict, warnings=(*outcome.verdict.warnings, *stale_warnings))
        outcome = outcome._replace(verdict=verdict)
        if outcome.case is not None:
            replay = CaseReplayer(
                replace(task, case=outcome.case_number, serves_replays=True), limits
            )
    if notebook:
        warnings = (
            *outcome.verdict.warnings,
            *describe_text_cells(notebook.saved, name, selection),
        )
        outcome = outcome._replace(verdict=replace(outcome.verdict, warnings=warnings))
    extra_arguments = f", exercises={[str(f) for f in files]!r}" if files else ""
    is_replay = plan is not None or case is not None
    return CheckResult(
        outcome.verdict,
        outcome.run,
        exercise,
        outcome.case_number,
        hint,
        extra_arguments,
        is_replay,
        case=outcome.case,
        replay=replay,
        searched_run=outcome.searched_run,
        graded_cells=tuple(graded_cells),
    )


def _select_entry(entries: list[CatalogEntry], name: str, answer: object) -> CatalogEntry:
    try:
        return select_entries(entries, (), [name])[0]
    except CatalogError as error:
        if isinstance(answer, str):
            raise
        raise CatalogError(f"An answer must have the name of its exercise. {error}") from None


def _grade_in_worker(task: GradingTask, limits: Limits) -> WorkerResult:
    """Grade `task` under `limits` in a worker process, leaving the kernel and files unchanged."""
    progress_line, start_time = ProgressLine(None), time.monotonic()

    def show_elapsed_time() -> None:
        seconds = time.monotonic() - start_time
        progress_line.redraw_line(f"Checking {task.entry.name}: {seconds:.0f} s")

    worker = GradingWorker(task, limits)
    try:
        outcome: WorkerResult = worker.wait_for_result(show_elapsed_time)
    finally:
        worker.close()
        progress_line.clear_line()
    register_cell_sources(task.document)
    return outcome


def _grade_object_in_process(answer: object, task: GradingTask) -> WorkerResult:
    """Grade `answer` without reloading it from source, and add a warning to the verdict.

    The warning states that the answer's global variables were not reset.
    """
    evaluator = Evaluator(task.entry.load_exercise(), plan=task.plan, case=task.case)
    warning = (
        f"{task.entry.name} is not defined at the top level of a cell or file, where `retrylab "
        "grade` looks. The object was checked directly, so its global variables were never reset."
    )
    verdict = evaluator.grade_object(answer)
    verdict = replace(verdict, warnings=(*verdict.warnings, warning))
    return WorkerResult(
        verdict, evaluator.displayed_run, evaluator.displayed_case, evaluator.case_number
    )


def _get_exercise_name(answer: object, caller: FrameType, exercise_names: set[str]) -> str:
    """Return the exercise name of `answer`, preferring a variable of `caller` that is bound to it.

    A value such as a tuple has no `__name__`, so only its variable identifies the exercise.
    """
    if isinstance(answer, str) and answer in exercise_names:
        return answer
    variables = {**caller.f_globals, **caller.f_locals}
    names = [
        name for name in sorted(exercise_names) if name in variables and variables[name] is answer
    ]
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
    if names:
        return next((name for name in names if re.search(rf"\b{name}\b", line)), names[0])
    if inspect.iscoroutine(answer):
        answer.close()
        raise TypeError(
            "answer must be a function, got a coroutine. Pass the function without calling it: "
            f"check({answer.__name__})."
        )
    name = answer if isinstance(answer, str) else getattr(answer, "__name__", None)
    if name is None:
        raise TypeError(
            f"answer must be a named object or an exercise name, got {answer!r:.60}. Pass the "
            'answer or its name, as in check("charge_once").'
        )
    return str(name)


def _read_defining_file(answer: object, caller: FrameType) -> Document | None:
    """Return the source file that defines `answer`, or None for a notebook cell or no file."""
    kernel = KernelTracker.get_current_tracker()
    if kernel and caller.f_globals is kernel.shell.user_ns:
        return None
    answer_globals = getattr(inspect.unwrap(answer), "__globals__", {})  # type: ignore[arg-type]
    if kernel and answer_globals is kernel.shell.user_ns:
        return None
    is_from_retrylab = answer_globals.get("__name__", "").startswith("retrylab.")
    if is_from_retrylab or not answer_globals:
        filename = caller.f_globals.get("__file__")
    else:
        filename = answer_globals.get("__file__")
    try:
        return read_document(Path(filename)) if filename else None
    except UnreadableFileError:
        return Document("", ())
