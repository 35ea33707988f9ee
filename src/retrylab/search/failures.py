"""Groups failing runs into distinct failures, and matches them against `allow`.

A trace does not show which runs share a root cause, so the grouping is conservative: it may list
one bug twice rather than merge two distinct bugs. docs/failures.md specifies the rule.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

from retrylab.core.faults.injector import mask_random_tokens
from retrylab.core.faults.plan import DEFAULT_SECONDS, REQUEST_FAULTS, Fault, Plan, Step
from retrylab.core.results import Counterexample, Run

# Kinds that a service cannot distinguish: it never got the request, or its response was lost.
_EQUIVALENT_KINDS = {
    "drop-request": "refuse",
    "error-before": "refuse",
    "throttle": "refuse",
    "outage": "refuse",
    "error-after": "drop-response",
    "cut-response": "drop-response",
    # These also end the work at their step. If the code handles them, the symptom differs.
    "terminate": "crash",
    "drop-store-request": "crash",
}


class _Symptom(NamedTuple):
    """The observable result of a failing run."""

    rule: Hashable
    """The cause, exception class, source location and normalized message of the failure."""
    effects: frozenset[tuple[str, bool]]
    """Each effect whose count is higher (True) or lower (False) than in the fault-free run."""


class _Trigger(NamedTuple):
    """A fault without the fields that depend on the rest of its run, such as its step number."""

    kind: str
    who: str
    location: Hashable
    seconds: float


_Triggers = tuple[_Trigger, ...]


@dataclass
class _Failure:
    """One distinct failure: its first run, and every set of triggers known to cause it."""

    run: Counterexample
    symptom: _Symptom
    trigger_sets: list[_Triggers]
    equivalent_sets: list[_Triggers]
    """The trigger sets with a crash replaced by a lost store reply at the previous step."""

    def is_triggered_by(self, triggers: _Triggers) -> bool:
        """Return whether `triggers` includes one of this failure's trigger sets."""
        known_sets = self.trigger_sets + self.equivalent_sets
        return any(_includes_triggers(triggers, trigger_set) for trigger_set in known_sets)

    def has_adjacent_triggers(self, triggers: _Triggers, shifted_sets: list[_Triggers]) -> bool:
        """Return whether one of this failure's trigger sets is adjacent to `triggers`.

        It is adjacent if it differs in one request fault, or matches one of `shifted_sets`: faults
        at consecutive steps of the same vulnerable code range count as one failure.
        """
        for trigger_set in self.trigger_sets:
            if len(trigger_set) != len(triggers):
                continue
            if any(_includes_triggers(shifted, trigger_set) for shifted in shifted_sets):
                return True
            if _differs_in_one_request_fault(triggers, trigger_set):
                return True
        return False


class FailureSet:
    """The distinct failures of a search. Effect counts are compared with `fault_free_run`."""

    def __init__(self, fault_free_run: Run) -> None:
        self._baseline_counts = _count_effects(fault_free_run)
        self._failures: list[_Failure] = []
        self._symptoms: dict[tuple[Fault, ...], _Symptom] = {}
        self._allowed: dict[Plan, tuple[_Symptom, _Triggers]] = {}

    def has_parent_symptom(self, run: Run) -> bool:
        """Record the symptom of `run`, and return whether it also occurred without the last fault.

        Unlike `add_run`, this method does not need debug info.
        """
        symptom = self._symptoms[run.plan.faults] = self._get_symptom(run)
        return bool(run.plan) and self._symptoms.get(run.plan.faults[:-1]) == symptom

    def add_run(self, run: Run, min_seconds: float = 0) -> None:
        """Add `run` to the failure that it matches, or record it as a new failure.

        Runs must be added in search order, so that the first run of each failure is minimal. A
        fault shorter than `min_seconds` is grouped as if it lasted that long.
        """
        symptom = self._get_symptom(run)
        triggers = tuple(
            trigger._replace(seconds=max(trigger.seconds, min_seconds))
            for trigger in _list_triggers(run)
        )
        subsumed = [failure for failure in self._failures if failure.is_triggered_by(triggers)]
        same_rule = [failure for failure in subsumed if failure.symptom.rule == symptom.rule]
        known_effects = {effect for failure in subsumed for effect in failure.symptom.effects}
        # A run that combines known failures is not a new failure.
        if same_rule and symptom.effects <= known_effects:
            if len(run.plan) == len(same_rule[0].run.plan):
                same_rule[0].run.also.append(run.plan)
            return
        shifted_sets = list(_shift_triggers_to_previous_step(run))
        equivalent_sets = list(_replace_crash_with_lost_reply(run))
        for failure in self._failures:
            if failure.symptom == symptom and failure.has_adjacent_triggers(triggers, shifted_sets):
                failure.trigger_sets.append(triggers)
                failure.equivalent_sets += equivalent_sets
                failure.run.also.append(run.plan)
                return
        self._failures.append(
            _Failure(Counterexample(**vars(run)), symptom, [triggers], equivalent_sets)
        )

    def allow_failure(self, entry: Plan, run: Run) -> None:
        """Allow the failure of `run` under `entry`, but not one with fewer or shorter faults."""
        self._allowed[entry] = self._get_symptom(run), _list_triggers(run)

    def list_runs(self, *, allowed: bool) -> list[Run]:
        """Return the first run of each allowed failure if `allowed` is true, else of each other
        one.
        """
        return [
            failure.run
            for failure in self._failures
            if bool(self._find_matching_entries(failure)) == allowed
        ]

    def get_matched_entries(self) -> set[Plan]:
        """Return the entries of `allow` that match at least one failure."""
        return {
            entry for failure in self._failures for entry in self._find_matching_entries(failure)
        }

    def _find_matching_entries(self, failure: _Failure) -> list[Plan]:
        return [
            entry
            for entry, (symptom, triggers) in self._allowed.items()
            if symptom == failure.symptom
            and any(
                len(known_triggers) == len(triggers)
                and _includes_triggers(known_triggers, triggers)
                for known_triggers in failure.trigger_sets
            )
        ]

    def _get_symptom(self, run: Run) -> _Symptom:
        # For other causes retrylab generates the message, which varies with durations and counts.
        message = run.message if run.cause in ("violation", "exception") else ""
        tokens = re.findall(r"\w+", mask_random_tokens(message))
        rule = (run.cause, run.error, run.where, frozenset(map(_mask_numbers, tokens)))
        if run.cause != "violation":
            # Any other cause ends the run early, so its effect counts are incomplete.
            return _Symptom(rule, frozenset())
        counts = _count_effects(run)
        baseline = self._baseline_counts
        effects = frozenset(
            (name, counts[name] > baseline[name])
            for name in counts | baseline
            if counts[name] != baseline[name]
        )
        return _Symptom(rule, effects)


def _count_effects(run: Run) -> Counter[str]:
    return Counter(mask_random_tokens(effect.text) for effect in run.effects())


def _mask_numbers(text: str) -> str:
    return re.sub(r"\d+", "0", text)


def _includes_triggers(triggers: _Triggers, required: _Triggers) -> bool:
    """Return whether each trigger in `required` is covered by a different one in `triggers`."""
    return any(
        all(map(_covers_trigger, candidates, required))
        for candidates in permutations(triggers, len(required))
    )


def _covers_trigger(trigger: _Trigger, required: _Trigger) -> bool:
    """Return whether `trigger` is the same fault as `required`, and lasts at least as long."""
    return (
        trigger.kind == required.kind
        and trigger.who == required.who
        and trigger.location == required.location
        and trigger.seconds >= required.seconds
    )


def _differs_in_one_request_fault(triggers: _Triggers, known_triggers: _Triggers) -> bool:
    """Return whether `triggers` and `known_triggers` differ only in one request fault.

    Both faults must be on a request to the same service.

    Without this rule, a client that exhausts its retries would be listed once for each combination
    of request faults.
    """
    return len(known_triggers) > 1 and any(
        old.kind in REQUEST_FAULTS
        and old.who == new.who
        and _includes_triggers(
            triggers[:index] + triggers[index + 1 :],
            known_triggers[:index] + known_triggers[index + 1 :],
        )
        for index, (old, new) in enumerate(zip(known_triggers, triggers, strict=True))
    )


def _make_trigger(run: Run, fault: Fault, step: Step) -> _Trigger:
    """Return the trigger for `fault` injected at `step`.

    The location of a process fault is the whole call stack, because a helper that sends every
    command has the same innermost line for all of them.
    """
    stack = run.stacks.get(step, ())
    lines = stack[-1:] if fault.kind in REQUEST_FAULTS else stack
    command = next(site.command_name for site in run.sites if site.step == step)
    location = (_mask_numbers(command), lines)
    seconds = fault.seconds
    if fault.kind in ("throttle", "outage"):
        # These rank as longer than one refusal, so allowing them does not allow a refusal.
        seconds += DEFAULT_SECONDS
    return _Trigger(_EQUIVALENT_KINDS.get(fault.kind, fault.kind), step.who, location, seconds)


def _list_triggers(run: Run) -> _Triggers:
    return tuple(_make_trigger(run, fault, fault.step) for fault in run.plan)


def _iter_previous_steps(run: Run) -> Iterator[tuple[int, Fault, Step]]:
    """Yield each process fault of `run` with its index, and with its process's previous step."""
    lanes = {step: event.lane for event in reversed(run.trace) for step in event.steps}
    steps = [site.step for site in run.sites]
    for index, fault in enumerate(run.plan):
        if fault.kind not in REQUEST_FAULTS:
            for step in reversed(steps[: steps.index(fault.step)]):
                if step.who == fault.step.who and lanes.get(step) == lanes.get(fault.step):
                    yield index, fault, step
                    break


def _replace_trigger(run: Run, index: int, fault: Fault, step: Step) -> _Triggers:
    """Return the triggers of `run`, with `fault` at `step` instead of the one at `index`."""
    triggers = list(_list_triggers(run))
    triggers[index] = _make_trigger(run, fault, step)
    return tuple(triggers)


def _shift_triggers_to_previous_step(run: Run) -> Iterator[_Triggers]:
    """Yield the triggers of `run` with one process fault moved to its process's previous step."""
    for index, fault, step in _iter_previous_steps(run):
        yield _replace_trigger(run, index, fault, step)


def _replace_crash_with_lost_reply(run: Run) -> Iterator[_Triggers]:
    """Yield the triggers of `run` with one crash replaced by the previous step's lost reply.

    In both cases the previous command has been executed, and code that propagates the error
    executes no later step.
    """
    for index, fault, step in _iter_previous_steps(run):
        if fault.kind == "crash":
            yield _replace_trigger(run, index, replace(fault, kind="drop-store-reply"), step)
