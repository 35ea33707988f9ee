"""Run an exercise's cases against an answer in the current process, and build the verdict."""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from retrylab.core.execution import watchdog
from retrylab.core.execution.debug_info import ANSWER_MARKER
from retrylab.core.execution.frames import Frames
from retrylab.core.execution.schedule import MAX_STEPS
from retrylab.core.faults.plan import Plan, PlanError, parse_fault_selection
from retrylab.core.results import Run
from retrylab.core.scenario import coerce_plan, require_faults_reached, validate_scenario
from retrylab.core.world import make_graded_scenario
from retrylab.grading.execution.seeds import find_failing_seed
from retrylab.grading.exercises.exercise import Case, Exercise, Load
from retrylab.grading.loading.loader import AnswerUndefinedError, Loader, LoadError
from retrylab.grading.loading.mistake_hints import describe_reference_reuse
from retrylab.grading.loading.source_locations import (
    describe_exception,
    find_innermost_location,
)
from retrylab.grading.loading.statements import Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.results import ClauseStatus, Status, Verdict, round_points
from retrylab.grading.submissions.notebook import Document
from retrylab.search.executors import InProcessExecutor
from retrylab.search.explorer import explore, run
from retrylab.sim.runner import Runner, TruncatedOutput
from retrylab.sim.state_tracking import disable_state_tracking
from retrylab.views.diagram import render_diagram_svg
from retrylab.views.expiries import describe_expired_keys
from retrylab.views.stepper_data import serialize_stepper_data
from retrylab.views.text_diagram import format_diagram

__all__ = [
    "Evaluator",
    "UnknownCaseError",
    "build_verdict",
    "find_missing_modules",
    "get_static_verdict",
    "grade_document",
]

_MAX_MESSAGE_CHARACTERS = 4000
# Each search of a course check tries one extra seed per this many schedules, and at least the
# minimum, so that the seeds cost a fraction of the search.
_SCHEDULES_PER_EXTRA_SEED = 3
_MIN_EXTRA_SEEDS = 4
# Each case has its own range of seeds, so that similar cases sample different waits.
_SEEDS_PER_CASE = 1000


class UnknownCaseError(ValueError):
    """A replay requested a case that the exercise does not have, or an invalid plan."""


class InvalidCheckError(Exception):
    """An error in the check rather than in the answer, such as clauses out of order."""


class _FailedCase(NamedTuple):
    """A failed case that has `points` set, and therefore did not abort the check."""

    verdict: Verdict
    run: Run | None
    case: Case
    number: int
    clause: int


class _AnswerWatchdog(watchdog.Watchdog):
    """Limits the CPU time of each call of an answer, also outside the simulator."""

    def get_activity(self, frames: Frames) -> object:
        return next((frame for frame, _ in frames if ANSWER_MARKER in frame.f_globals), None)


def grade_document(
    exercise: Exercise, document: Document, *, with_diagrams: bool = False
) -> Verdict:
    """Grade the answer to `exercise` in `document`, in the current process."""
    loader = Loader(StaticSlice(Outline(document), exercise.name))
    return Evaluator(exercise, with_diagrams=with_diagrams).grade_source(loader)


def build_verdict(exercise: Exercise, status: Status, message: str) -> Verdict:
    return Verdict(exercise.name, exercise.lesson, status, exercise.points, message)


def find_missing_modules(exercise: Exercise) -> list[str]:
    return [name for name in exercise.needs if not importlib.util.find_spec(name.split(".")[0])]


def get_static_verdict(exercise: Exercise, selection: StaticSlice | None) -> Verdict | None:
    """Return the verdict on `exercise` if `selection` determines it statically, or else None."""
    name = exercise.name
    if missing := find_missing_modules(exercise):
        message = f"{name} needs {', '.join(missing)}, which is not installed."
        return build_verdict(exercise, "unavailable", message)
    if selection is None or selection.definition is None:
        message = f"Nothing named {name} is defined at the top level."
        if exercise.signature:
            message += f" Its first line is `{exercise.signature}:`."
        return build_verdict(exercise, "not_attempted", message)
    if selection.is_blank:
        where = selection.outline.format_short_location(selection.definition)
        return replace(
            build_verdict(exercise, "not_attempted", _describe_blank_answer(exercise)), where=where
        )
    return None


def _describe_blank_answer(exercise: Exercise) -> str:
    if exercise.signature is None:
        return f"{exercise.name} is still blank. Put your answer in place of the `...`."
    return (
        f"{exercise.name} is still blank. Write its body, leave no `raise NotImplementedError` "
        "in it, and run the cell."
    )


@dataclass
class Evaluator:
    """A single-use runner of an exercise's cases against one answer.

    If `plan` or `case` is set, only that run is executed.
    """

    exercise: Exercise
    with_diagrams: bool = False
    plan: str | None = None
    case: str | int | None = None
    serve_replays: Callable[[Callable[[str], Run]], object] | None = None
    """Called, while the answer is loaded, with a function that runs `case` under a plan."""
    with_searched_run: bool = False
    searched_run: Run | None = None
    """The fault-free run of `searched_case`, if `with_searched_run` is true."""
    displayed_run: Run | None = None
    """The run that the verdict describes."""
    displayed_case: Case | None = None
    case_number: int = 0
    searched_case: tuple[int, Case] | None = None
    """The number of the first case whose search held, and that case."""
    _case_title: str = ""
    _schedule_count: int = 0
    _started_clause_count: int = 0
    """The number of the exercise's clauses that the check has started."""
    _returned_awaitable: bool | None = None
    _offered_points: float = 0
    _earned_points: float = 0
    _failed_cases: list[_FailedCase] = field(default_factory=list)

    def grade_source(self, loader: Loader) -> Verdict:
        """Grade the answer that `loader` builds, with new globals for each simulated process."""
        selection = loader.selection
        if verdict := get_static_verdict(self.exercise, selection):
            return verdict
        assert selection.definition
        with loader.activate_environment():
            verdict = self._grade_with_watchdog(loader.prepare_answer, loader)
        is_unimplemented = verdict.schedules <= 1 and "NotImplementedError" in verdict.message
        if verdict.status == "failed" and (selection.is_unfinished or is_unimplemented):
            verdict = build_verdict(
                self.exercise, "not_attempted", _describe_blank_answer(self.exercise)
            )
        if verdict.status not in ("passed", "not_attempted"):
            verdict = _apply_divergence(verdict, loader.describe_divergence())
        notes = [*verdict.warnings, *selection.warnings, *loader.warnings]
        notes += [describe_reference_reuse(selection)] if verdict.passed else loader.failure_hints
        where = selection.outline.format_short_location(selection.definition)
        return replace(verdict, where=where, warnings=tuple(filter(None, notes)))

    def grade_object(self, answer: object) -> Verdict:
        """Grade an `answer` whose source is unavailable. Its state is not reset between runs."""
        if find_missing_modules(self.exercise):
            verdict = get_static_verdict(self.exercise, None)
            assert verdict
            return verdict
        return self._grade_with_watchdog(lambda: answer, lambda: answer)

    def _grade_with_watchdog(self, prepare: Load, load: Load) -> Verdict:
        answer, guard, output = None, _AnswerWatchdog(), TruncatedOutput()
        try:
            # The loader gives each process its own globals, and a check defines all of its steps.
            with guard, redirect_stdout(output), redirect_stderr(output), disable_state_tracking():
                answer = prepare()
                verdict = self._run_cases(
                    self._track_awaitable_results(load), is_value=not callable(answer)
                )
        except UnknownCaseError:
            raise
        except AnswerUndefinedError:
            message = f"{self.exercise.name} is undefined after all cells have run."
            verdict = self._build_verdict("not_attempted", message)
        except InvalidCheckError as error:
            verdict = self._build_verdict("error", str(error))
        except LoadError as error:
            message = f"{self.exercise.name} could not be loaded: {error}"
            verdict = self._build_verdict("error", message, error=error.__cause__)
            verdict = replace(verdict, is_load_error=True)
        except (Exception, SystemExit) as error:
            verdict = self._build_verdict("failed", self._describe_check_error(error), error=error)
        if guard.frames:
            location = find_innermost_location(reversed(guard.frames))
            verdict = self._build_verdict(
                "timeout",
                f"An endless loop ({location}): it was stopped "
                f"after {guard.seconds:g} s of CPU time. Give the loop an exit condition.",
            )
        clause_statuses = self._get_clause_statuses(verdict)
        if self._failed_cases and verdict.is_graded:
            verdict = self._summarize_failures(verdict)
        if self._earned_points and not verdict.passed:
            verdict = replace(verdict, earned=self._earned_points)
        if verdict.status == "failed" and (advice := self._describe_signature_mismatch(answer)):
            verdict = replace(verdict, message=advice)
        return replace(verdict, output=verdict.output or output.getvalue(), clauses=clause_statuses)

    def _summarize_failures(self, last_verdict: Verdict) -> Verdict:
        """Return the verdict of the first failed case, listing the titles of later failed cases."""
        first = self._failed_cases[0]
        self.displayed_run, self.displayed_case, self.case_number = (
            first.run,
            first.case,
            first.number,
        )
        failures = [self._attach_clause(case.verdict, case.clause) for case in self._failed_cases]
        if not last_verdict.passed:
            failures.append(self._attach_clause(last_verdict, self._started_clause_count))
        titles = [failure.case for failure in failures[1:]]
        message = first.verdict.message
        if any(titles):
            message += f"\nIt also fails in: {'; '.join(filter(None, titles))}."
        return replace(
            first.verdict,
            message=message,
            schedules=self._schedule_count,
            case_failures=tuple(failures) if len(failures) > 1 else (),
        )

    def _attach_clause(self, failure: Verdict, clause_number: int) -> Verdict:
        """Return `failure` with the status "broken" for the 1-based `clause_number`.

        If `clause_number` is 0, return `failure` unchanged.
        """
        if not clause_number:
            return failure
        return replace(failure, clauses=((self.exercise.clauses[clause_number - 1], "broken"),))

    @property
    def _is_replay(self) -> bool:
        return self.plan is not None or self.case is not None

    def _get_clause_statuses(self, verdict: Verdict) -> tuple[tuple[str, ClauseStatus], ...]:
        def get_status(number: int) -> ClauseStatus:
            if any(failed_case.clause == number for failed_case in self._failed_cases):
                return "broken"
            if verdict.passed or number < self._started_clause_count:
                return "held"
            broken = number == self._started_clause_count and verdict.status == "failed"
            return "broken" if broken else "not yet tried"

        clauses = () if self._is_replay else self.exercise.clauses
        return tuple((clause, get_status(number)) for number, clause in enumerate(clauses, 1))

    def _start_clause(self, clause: str) -> None:
        if list(self.exercise.clauses[self._started_clause_count :][:1]) != [clause]:
            raise InvalidCheckError(
                f"The check of {self.exercise.name} must yield its `clauses` in declaration "
                f"order, got {clause!r}."
            )
        self._started_clause_count += 1

    def _run_cases(self, load: Load, is_value: bool) -> Verdict:
        """Run the cases that the check yields for `load`, and return the verdict.

        `is_value` is true if the answer is not callable.
        """
        return_values: list[object] = []

        def iterate_check() -> Iterator[Case | str]:
            return_values.append((yield from self.exercise.check(load) or ()))  # type: ignore[func-returns-value]

        def iterate_cases() -> Iterator[Case]:
            for item in iterate_check():
                if isinstance(item, str):
                    self._start_clause(item)
                elif is_value:
                    # The answer may be the plan, so an invalid plan is its failure.
                    yield _apply_grading_defaults(item)
                else:
                    yield _apply_grading_defaults(_validate_case(item))
            if skipped := self.exercise.clauses[self._started_clause_count :]:
                raise InvalidCheckError(
                    f"The check of {self.exercise.name} declares the clause {skipped[0]!r} "
                    "in `clauses`, but never yields it."
                )

        titles, displayed_example = [], None
        bounds: list[str] = []
        for self.case_number, case in enumerate(iterate_cases(), 1):
            self._case_title, self.displayed_case = case.title, case
            titles.append(case.title)
            if self._is_replay:
                if self.case in (case.title, self.case_number) or (
                    self.case is None and case.max_faults
                ):
                    return self._replay_case(case)
                continue
            self._offered_points += case.points
            if round_points(self._offered_points) > self.exercise.points:
                raise InvalidCheckError(
                    f"The total case points of {self.exercise.name} must not exceed the "
                    f"exercise's points={self.exercise.points}."
                )
            failure, case_run = self._run_case(case, bounds)
            if failure is None:
                self._earned_points += case.points
                if case.max_faults and not self.searched_case:
                    self.searched_case = (self.case_number, case)
                    if self.with_searched_run:
                        self.searched_run = _run_case_with_debug_info(case, "", strict=False)
                if case.show:
                    displayed_example = (self.case_number, case, case_run)
            elif case.points and failure.status == "failed":
                self._failed_cases.append(
                    _FailedCase(
                        failure,
                        self.displayed_run,
                        case,
                        self.case_number,
                        self._started_clause_count,
                    )
                )
                self.displayed_run = None
            else:
                return failure
            self._case_title = ""
        if self._is_replay:
            case_list = (
                "".join(f"\n  {number}: {title}" for number, title in enumerate(titles, 1))
                or " none"
            )
            raise UnknownCaseError(
                f"`case` must be one of the cases of {self.exercise.name}:{case_list}"
            )
        if displayed_example:
            self.case_number, self.displayed_case, self.displayed_run = displayed_example
            self._case_title = self.displayed_case.title
        cases_held = f"all {len(titles)} cases" if len(titles) > 1 else "its case"
        lines = [f"Held in {cases_held}." if titles else "", *map(_capitalize_first_letter, bounds)]
        lines += [text for text in return_values if isinstance(text, str)]
        verdict = self._build_verdict("passed", "\n".join(filter(None, lines)) or "Right.")
        warnings = [str(value) for value in return_values if isinstance(value, Warning)]
        return replace(verdict, warnings=tuple(warnings))

    def _run_case(self, case: Case, bounds: list[str]) -> tuple[Verdict | None, Run | None]:
        """Run `case`, and return `(verdict, None)` if it fails or `(None, run)` if it passes.

        `run` is None if the case was only explored. The summary of a search that found no violation
        is appended to `bounds`.
        """
        if case.max_faults:
            search = explore(
                case.scenario,
                case.max_faults,
                faults=case.faults,
                seed=case.seed,
                delay=case.delay,
                stall=case.stall,
                echo=False,
            )
            self._schedule_count += search.schedules
            if search.counterexample is not None:
                return self._build_failure_verdict(search.counterexample), None
            if not search.ok:
                return self._build_verdict("error", search.message), None
            # In the course, effects may be in Redis, and the checks already fail an answer that
            # does nothing.
            is_course_check = self.exercise.check.__module__.startswith("retrylab.")
            assert search.coverage is not None
            seed_count = case.extra_seeds
            if is_course_check and not seed_count:
                seed_count = max(_MIN_EXTRA_SEEDS, search.schedules // _SCHEDULES_PER_EXTRA_SEED)
            if failure := self._run_extra_seeds(case, search.coverage.longest_plan, seed_count):
                return failure, None
            summary = search.coverage.format_summary(report_missing_effects=not is_course_check)
            bounds.append(f"{case.title}: Held in {summary}.")
        if case.show or not case.max_faults:
            if not case.max_faults:
                self._schedule_count += 1
            try:
                if case.show:
                    case_run = _run_case_with_debug_info(case, case.plan, case.strict)
                else:
                    case_run = _run_case_with_debug_info_on_failure(case)
            except PlanError as error:
                return self._build_verdict("failed", str(error)), None
            if not case_run.ok:
                return self._build_failure_verdict(case_run), None
            if case.extra_seeds and not case.max_faults:
                failure = self._run_extra_seeds(case, coerce_plan(case.plan), case.extra_seeds)
                if failure:
                    return failure, None
            return None, case_run
        return None, None

    def _run_extra_seeds(self, case: Case, plan: Plan, seed_count: int) -> Verdict | None:
        """Run `case` under `plan` with `seed_count` more seeds, and return a failure or None."""
        if not seed_count:
            return None
        first_seed = case.seed + _SEEDS_PER_CASE * self.case_number
        seeds = range(first_seed, first_seed + seed_count)
        failed_run = find_failing_seed(case.scenario, plan, seeds)
        if failed_run is None:
            return None
        verdict = self._build_failure_verdict(failed_run)
        note = (
            f"This depends on chance: the case held with other random numbers, and failed with "
            f"seed {failed_run.plan.seed}. It must hold for every value that your jitter can draw."
        )
        return replace(verdict, message=f"{verdict.message}\n{note}")

    def _replay_case(self, case: Case) -> Verdict:
        try:
            if self.serve_replays:
                self.serve_replays(lambda plan: _run_case_with_debug_info(case, plan, strict=False))
            case_run = _run_case_with_debug_info(
                case, case.plan if self.plan is None else self.plan, strict=False
            )
        except PlanError as error:
            raise UnknownCaseError(str(error)) from None
        self._schedule_count = 1
        if not case_run.ok:
            return self._build_failure_verdict(case_run)
        self.displayed_run = case_run
        unreached = "".join(f" It never reached '{fault}'." for fault in case_run.unreached)
        return self._build_verdict("passed", f"Held in this one schedule.{unreached}")

    def _build_failure_verdict(self, case_run: Run) -> Verdict:
        self.displayed_run = case_run
        status: Status = "failed" if case_run.status == "broke" else "error"
        if case_run.cause == "spin":
            status = "timeout"
        message = f"{case_run.message} {describe_expired_keys(case_run)}".rstrip(" ")
        return replace(self._build_verdict(status, message), plan=str(case_run.plan))

    def _build_verdict(
        self, status: Status, message: str, error: BaseException | None = None
    ) -> Verdict:
        verdict = replace(
            build_verdict(self.exercise, status, message[:_MAX_MESSAGE_CHARACTERS]),
            schedules=self._schedule_count,
            case=self._case_title,
            traceback=_format_answer_traceback(error) if error else "",
        )
        if self.displayed_run is None:
            return verdict
        return replace(
            verdict,
            output=self.displayed_run.output,
            traceback=self.displayed_run.traceback,
            diagram_text=format_diagram(self.displayed_run),
            diagram_svg=render_diagram_svg(self.displayed_run) if self.with_diagrams else "",
            steps=serialize_stepper_data(self.displayed_run)
            if self.with_diagrams and not self.displayed_run.ok
            else "",
        )

    def _describe_check_error(self, error: BaseException) -> str:
        """Describe an `error` raised outside any run, by the check or by its call of the answer."""
        location = find_innermost_location(reversed(list(traceback.walk_tb(error.__traceback__))))
        if location:
            return f"{self.exercise.name} ({location}) {describe_exception(error)}"
        if isinstance(error, AssertionError | PlanError):
            source = traceback.extract_tb(error.__traceback__)[-1].line
            return str(error) or f"`{source}` failed."
        return (
            f"The check could not use the result of {self.exercise.name}, and "
            f"{describe_exception(error)}"
        )

    def _track_awaitable_results(self, load: Load) -> Load:
        """Wrap `load` to record whether a plain `def` answer returns an awaitable.

        Such a function is accepted where the signature has `async def`.
        """
        if not (self.exercise.signature or "").startswith("async "):
            return load

        def load_tracked_answer() -> Any:
            answer = load()
            if not inspect.isfunction(answer) or inspect.iscoroutinefunction(answer):
                return answer

            @functools.wraps(answer)
            def call_and_record_awaitable(*args: Any, **kwargs: Any) -> Any:
                self._returned_awaitable = bool(self._returned_awaitable)
                result = answer(*args, **kwargs)
                self._returned_awaitable |= inspect.isawaitable(result)
                return result

            return call_and_record_awaitable

        return load_tracked_answer

    def _describe_signature_mismatch(self, answer: object) -> str:
        """Return a hint if `answer` does not match the exercise's signature, or "".

        The hint replaces any other failure message.
        """
        name, signature = self.exercise.name, self.exercise.signature
        if signature is None:
            return ""
        signature_hint = f"Its first line has to be `{signature.rstrip(':')}:`"
        if not callable(answer):
            return f"{name} is a {type(answer).__name__}, which cannot be called. {signature_hint}."
        if not _accepts_arguments(answer, signature):
            return f"{name} does not take the arguments that it is called with. {signature_hint}."
        if inspect.isasyncgenfunction(answer) and self._returned_awaitable is False:
            return f"{name} uses `yield`, so it cannot be awaited. Use `return`."
        if self._returned_awaitable is False:
            return (
                f"{name} is a plain `def`, and has to be an `async def`. {signature_hint}, "
                "with `await` before each call that waits."
            )
        if signature.startswith("def ") and inspect.iscoroutinefunction(answer):
            return f"{name} is an `async def`, but is called without `await`. {signature_hint}."
        return ""


def _apply_divergence(verdict: Verdict, divergence: str) -> Verdict:
    """Change `verdict` to status "error" if `divergence` names a dependency that grading lacks."""
    if not divergence or divergence in verdict.message:
        return verdict
    clauses = tuple(
        (clause, "not yet tried" if status == "broken" else status)
        for clause, status in verdict.clauses
    )
    message = f"{verdict.name} could not be graded: {divergence}\nWithout it: {verdict.message}"
    return replace(verdict, status="error", message=message, clauses=clauses)


def _validate_case(case: Case) -> Case:
    try:
        coerce_plan(case.plan)
        return replace(case, faults=parse_fault_selection(case.faults))
    except PlanError as error:
        raise InvalidCheckError(
            f"The check defines an invalid case {case.title!r}. {error}"
        ) from None


def _apply_grading_defaults(case: Case) -> Case:
    """Return `case` with a graded scenario, and with "basic" faults if `faults` is None."""
    validate_scenario(case.scenario)
    faults = "basic" if case.faults is None else case.faults
    return replace(case, scenario=make_graded_scenario(case.scenario), faults=faults)


def _run_case_with_debug_info(case: Case, plan: str, strict: bool) -> Run:
    seed = coerce_plan(plan).seed or case.seed
    return run(case.scenario, plan, strict=strict, seed=seed, echo=False)


def _run_case_with_debug_info_on_failure(case: Case) -> Run:
    """Run the plan of `case`, and rerun it with debug info only if it fails, as a search does.

    Collecting debug info makes a run a third slower.
    """
    plan = coerce_plan(case.plan)
    with Runner(case.scenario, MAX_STEPS).activate_simulator() as runner:
        case_run = runner.run_plan(replace(plan, seed=plan.seed or case.seed))
        debug_run = case_run
        if not case_run.ok:
            debug_run = InProcessExecutor(runner).rerun_with_debug_info(case_run)
    runner.show_warnings()
    if case.strict:
        require_faults_reached(case_run)
    return case_run if debug_run.ok else debug_run


def _capitalize_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]


def _accepts_arguments(answer: Callable[..., object], signature: str) -> bool:
    try:
        (definition,) = ast.parse(f"{signature.rstrip(':')}: ...").body
        declared = inspect.signature(answer, follow_wrapped=False)
    except (SyntaxError, ValueError):
        return True
    if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        arguments = definition.args
        try:
            keywords = {argument.arg: None for argument in arguments.kwonlyargs}
            declared.bind(*arguments.posonlyargs, *arguments.args, **keywords)
        except TypeError:
            return False
    return True


def _format_answer_traceback(error: BaseException) -> str:
    """Format the traceback of `error` with only the answer's frames, or "" if there are none."""
    walked = traceback.walk_tb(error.__traceback__)
    answer_frames = [(frame, line) for frame, line in walked if ANSWER_MARKER in frame.f_globals]
    lines = [
        f"  {frame.filename.strip('<>')}, line {frame.lineno}, in {frame.name}\n    {frame.line}"
        for frame in traceback.StackSummary.extract(iter(answer_frames[-20:]))
    ]
    last = f"{type(error).__name__}: {error}"[:2000]
    return "\n".join(["Traceback (most recent call last):", *lines, last]) if answer_frames else ""
