"""Starts a scenario and converts its outcome to a `Run`, in both the simulator and live mode."""

from __future__ import annotations

import asyncio
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from retrylab.core.execution import diagnosis
from retrylab.core.execution.debug_info import get_last_user_line
from retrylab.core.execution.schedule import Schedule
from retrylab.core.execution.termination import RunAborted, Termination
from retrylab.core.faults.injector import make_step_name
from retrylab.core.faults.plan import Plan, PlanError
from retrylab.core.results import DeferredViolation, Run
from retrylab.core.trace import Event, NoteEvent, Violation
from retrylab.core.world import Scenario, World

_UNFINISHED_CAUSES = ("endless", "deadlock", "budget")
_MAX_LISTED_STEPS = 40


def validate_scenario(scenario: object) -> None:
    """Raise `TypeError` unless `scenario` is callable."""
    if not callable(scenario):
        if inspect.iscoroutine(scenario):
            scenario.close()
        raise TypeError(
            "scenario must be an `async def` function that takes the world, got a "
            f"{type(scenario).__name__}. Pass the scenario itself, as in run(checkout)."
        )


def coerce_plan(plan: Plan | str | None) -> Plan:
    """Return `plan` as a `Plan`. A string is parsed, and None means no faults."""
    if plan is None:
        return Plan()
    return plan if isinstance(plan, Plan) else Plan.parse(plan)


async def call_scenario(scenario: Scenario, world: World) -> Any:
    awaitable = scenario(world)
    if not inspect.isawaitable(awaitable):
        raise TypeError(
            "scenario must be an `async def` function that takes the world, but it returned a "
            f"{type(awaitable).__name__}, which is not awaitable."
        )
    return await awaitable


def run_until_terminated(run_loop: Callable[[], object], termination: Termination) -> None:
    """Call `run_loop`, and suppress the `SystemExit` or `RunAborted` that ends a run.

    The reason is recorded in `termination`.
    """
    try:
        run_loop()
    except SystemExit as error:
        termination.request_stop(
            "exception", f"The code called sys.exit. {diagnosis.describe_error(error)}"
        )
    except RunAborted:
        if not termination.reason:
            raise


def get_run_error(main: asyncio.Task[Any], world: World) -> BaseException | None:
    """Return the exception of `main`, else that of an unawaited job in `world`, or None."""
    errors = [job.unretrieved_error for job in world.jobs if job.unretrieved_error]
    if main.done():
        try:
            main.result()
        except BaseException as error:
            return error
    return errors[0] if errors else None


def build_run(
    scenario: Scenario, schedule: Schedule, main: asyncio.Task[Any], error: BaseException | None
) -> Run:
    """Build the `Run` for a finished `schedule`, including its cause and message."""
    injector, reason = schedule.injector, schedule.termination.reason
    run = Run(
        Plan(tuple(injector.injected), injector.plan.seed),
        schedule.trace,
        unreached=tuple(fault for fault in injector.plan if fault not in injector.injected),
        sites=injector.sites,
        duration=schedule.now,
        scenario=getattr(scenario, "__name__", "scenario").replace("<lambda>", "scenario"),
    )
    if schedule.debug_info:
        run.site_positions = schedule.debug_info.site_positions
        run.writes = schedule.debug_info.get_writes()
        run.database_states = schedule.debug_info.list_database_states()
        run.stacks = schedule.debug_info.stacks
    # A job's exception explains an unfinished run better than the termination reason does.
    if error and (
        not reason or (reason[0] in _UNFINISHED_CAUSES and not isinstance(error, RunAborted))
    ):
        _record_error(run, diagnosis.unwrap_exception_group(error))
    elif reason:
        run.cause, run.message = reason
    else:
        run.value = main.result()
    if injector.is_graded and run.status == "broke" and not any(event.broke for event in run.trace):
        _mark_end_of_check(run, schedule.termination)
    return run


def _mark_end_of_check(run: Run, termination: Termination) -> None:
    """End the trace of `run` with a marked note, because its failure has no event."""
    if run.cause == "violation":
        text, where = "the check fails", None
    elif run.error:
        text, where = f"raises {run.error}", run.where
    else:
        text, where = "the run is stopped", termination.location
    # On the lane of the last step, the viewer shows that step's line if `where` is None.
    lane = next((event.lane for event in reversed(run.trace) if event.where), "")
    if not run.trace or run.trace[-1].text != text:  # The check may have recorded the exception.
        run.trace.append(NoteEvent(run.duration, NoteEvent.KIND, lane, text))
    run.trace[-1].where, run.trace[-1].broke = where, True


def _record_error(run: Run, error: BaseException) -> None:
    """Set the cause, message and location of `run` from `error`."""
    run.error = type(error).__name__
    run.where = get_last_user_line(traceback.walk_tb(error.__traceback__))
    if isinstance(error, AssertionError):
        run.cause = "violation"
        run.message = diagnosis.describe_violation(error, run.trace)
        event = _find_violation_event(run, error)
        if event:
            event.broke = True
    else:
        data = diagnosis.make_exception_data(error)
        run.cause = "exception"
        run.message = data["message"]
        run.traceback = data["traceback"]
        if handler_error := diagnosis.find_handler_exception(run.trace):
            run.message = (
                f"The handler on {handler_error.lane} raised {handler_error.message}. After its "
                f"500 response, the caller raised {run.message}"
            )


def _find_violation_event(run: Run, error: AssertionError) -> Event | None:
    """Return the event of `run` that violated the assertion `error`, or None if unknown."""
    if isinstance(error, DeferredViolation):
        return error.find_event(run)
    if isinstance(error, Violation):
        return error.at or diagnosis.find_last_call_end(run.trace)
    call_end = diagnosis.find_last_call_end(run.trace)
    return call_end or diagnosis.find_first_duplicate_effect(run.trace)


def require_faults_reached(run: Run) -> None:
    """Raise `PlanError` if a planned fault was never injected, unless `run` has no verdict."""
    if not run.unreached or run.status == "no verdict":
        return
    fault = run.unreached[0]
    for site in run.sites:
        if site.step == fault.step:
            possible = ", ".join(site.kinds) or "none"
            raise PlanError(
                f"{fault.kind} cannot be injected at {fault.step}. "
                f"The step supports these fault kinds: {possible}."
            )
    outcome_line = "" if run.ok else f"\nThe run ended with: {run.message}"
    raise PlanError(
        f"The run never reached '{fault}'. Its steps were:\n"
        f"{_format_steps(run, fault.kind)}{outcome_line}\n"
        "If the code has changed, move the fault to one of these steps, or search again. "
        "With strict=False the run continues without the fault, and so does not test it."
    )


def _format_steps(run: Run, kind: str) -> str:
    """List the steps of `run`, one per line. For the `kind` "skew", list its start steps."""
    if kind == "skew":
        lines = [f"  {site.step}" for site in run.sites if "skew" in site.kinds]
    else:
        key_labels = {
            site.step: f"  (key {make_step_name(site.keys[0])})" for site in run.sites if site.keys
        }
        lines = [f"  {step}{key_labels.get(step, '')}" for step in run.steps]
    if len(lines) > _MAX_LISTED_STEPS:
        lines[_MAX_LISTED_STEPS:] = [f"  and {len(lines) - _MAX_LISTED_STEPS} more"]
    return "\n".join(lines) or "  (none)"


@contextmanager
def shorten_keyboard_interrupt(
    describe_progress: Callable[[], str] = lambda: "before the run had ended",
) -> Iterator[None]:
    """Replace a `KeyboardInterrupt` with one that prints one line and no retrylab frames."""
    try:
        yield
    except KeyboardInterrupt:
        interrupt = KeyboardInterrupt(f"Stopped {describe_progress()}: no verdict.")
        # IPython calls `_render_traceback_`, if present, to format an exception.
        vars(interrupt)["_render_traceback_"] = partial(list, interrupt.args)
        raise interrupt from None
