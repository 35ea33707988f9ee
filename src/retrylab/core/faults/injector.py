"""Names each step that a run reaches, and decides which fault to inject there."""

from __future__ import annotations

import random
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from retrylab.core.faults.plan import (
    BASIC_FAULTS,
    DEFAULT_FAULTS,
    START_STEP,
    Fault,
    FaultSelection,
    Plan,
    Step,
    filter_kinds,
    get_default_seconds,
)

# UUIDs, hex digests, timestamps, and long tokens that mix letters with digits.
_RANDOM_TOKEN = re.compile(
    r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
    r"|\d{9,}(?:\.\d+)?(?![0-9a-f])"
    r"|(?<![A-Za-z0-9])(?=[a-f]*\d)[0-9a-f]{8,}(?![A-Za-z0-9])"
    r"|(?<![A-Za-z0-9])(?=[A-Za-z]*\d)[A-Za-z0-9]{16,}"
)
# Other kinds are excluded, because a longer `settle` would change the runs of stored plans.
_RECOVERY_FAULTS = ("throttle", "outage", "drop-store-request", "restart-store")


def mask_random_tokens(text: str) -> str:
    """Replace each UUID, digest, timestamp and long random token in `text` with `*`."""
    return _RANDOM_TOKEN.sub("*", text)


@lru_cache(maxsize=256)
def make_step_name(text: str) -> str:
    """Return `text` as a step name that is independent of the seed and valid inside a plan."""
    return _strip_plan_syntax(mask_random_tokens(text))


def _strip_plan_syntax(text: str) -> str:
    return " ".join(text.replace(";", ",").replace("#", "").split())


def _matches_any_key(pattern: str, keys: Iterable[str]) -> bool:
    """Return whether `pattern` matches one of `keys`. `*` is the only wildcard."""
    pattern = re.sub(r"[?[]", r"[\g<0>]", pattern)
    return any(fnmatchcase(_strip_plan_syntax(key), pattern) for key in keys)


@dataclass(slots=True)
class Site:
    """A step that a run reached while fault injection was active."""

    step: Step
    kinds: tuple[str, ...]
    """The fault kinds that can be injected at this step."""
    explicit: bool
    """Whether `kinds` came from a `faults=` argument, which enables non-default kinds too."""
    repeat_count: int = field(compare=False)
    """The number of identical repeats of this step since the last new result or effect."""
    keys: tuple[str, ...] = field(default=(), compare=False)
    """The Redis keys that the step accesses."""
    deadlines: set[float] = field(default_factory=set, compare=False, repr=False)
    """The duration in seconds of every expiry and timeout in the run."""
    chunk_count: int = field(default=0, compare=False)
    """The number of chunks after which the step's HTTP response was still incomplete."""
    lane: str | None = field(default=None, compare=False)
    """The instance name of a start step, which has no event that would record it."""
    is_during_settle: bool = field(default=False, compare=False)
    """Whether the run reached the step after it called `World.settle`."""
    follows_fault: bool = field(default=False, compare=False)
    """Whether a fault was injected at an earlier step of the run."""

    def list_variants(self, fault: Fault) -> list[Fault]:
        """Return every variant of `fault` that can be injected at this site."""
        if fault.kind == "cut-response":
            return [replace(fault, chunks=chunks) for chunks in range(self.chunk_count + 1)]
        if fault.kind == "cancel":
            return [fault, replace(fault, midway=True)]
        return [fault]

    def get_enabled_kinds(self, requested: FaultSelection) -> tuple[str, ...]:
        """Return the fault kinds enabled at this site for a search or viewer with
        `faults=requested`.
        """
        if requested == "basic":
            if self.is_during_settle:
                return ()
            requested = None if self.explicit else BASIC_FAULTS
        elif requested is None and not self.explicit:
            requested = DEFAULT_FAULTS
        return filter_kinds(self.kinds, requested)

    @property
    def command_name(self) -> str:
        """Return the step's name without the Redis key that a plan may have appended to it."""
        return " ".join(self.step.what.split()[:2]) if self.keys else self.step.what


def _name_step_by_key(sites: list[Site], pattern: str) -> Step | None:
    """Return the step of the last of `sites`, numbered among those whose keys match `pattern`.

    Return None if no key of the last site matches.
    """
    who, command = sites[-1].step.who, sites[-1].command_name
    if not _matches_any_key(pattern, sites[-1].keys):
        return None
    same_command = [site for site in sites if site.step.who == who and site.command_name == command]
    match_count = sum(_matches_any_key(pattern, site.keys) for site in same_command)
    return Step(who, f"{command} {pattern}", match_count)


def pin_plan(plan: Plan, sites: list[Site]) -> Plan:
    """Return `plan` with each Redis step identified by its first key."""
    planned_steps = {fault.step for fault in plan}
    keyed_steps = {}
    for index, site in enumerate(sites):
        if site.step in planned_steps and site.keys and site.step.what == site.command_name:
            pattern = make_step_name(site.keys[0])
            keyed_steps[site.step] = _name_step_by_key(sites[: index + 1], pattern)
    faults = [replace(fault, step=keyed_steps.get(fault.step) or fault.step) for fault in plan]
    return Plan(tuple(faults), plan.seed)


class Injector:
    """Records the steps of one run, and injects the faults of `plan` or at random by `rates`."""

    def __init__(self, plan: Plan, rates: Mapping[str, float] | None = None) -> None:
        self.plan = plan
        self.active = True
        self.is_settling = False
        self.is_graded = False
        """Whether the run belongs to a `Case`, whose grades must be stable across releases.

        Faults then end when `settle` is called, and a store error does not restart a job.
        """
        self.requires_recovery = False
        """Whether `settle` must wait for retries and lease expiries after the last fault."""
        self.on_reach: Callable[[Step], None] | None = None
        self.sites: list[Site] = []
        self.injected: list[Fault] = []
        self.deadlines: set[float] = set()
        self._planned = {fault.step: fault for fault in plan}
        self._rates = rates
        self._random = random.Random(f"faults {plan.seed}") if rates else None
        self._step_counts: Counter[tuple[str, str]] = Counter()
        self._latest_sites: dict[Hashable, dict[tuple[str, str, bool], Site]] = {}
        self._last_results: dict[Hashable, object] = {}

    def reach_step(
        self,
        who: str,
        what: str,
        kinds: tuple[str, ...],
        poll_key: Hashable,
        explicit: bool = False,
        keys: tuple[str, ...] = (),
    ) -> Fault | None:
        """Record the step `what` of the process `who`, and return the fault to inject there, or
        None.

        `poll_key` is equal for all repeats of one poll, and None for a step that is never a poll.
        """
        if not self.active:
            return None
        self._step_counts[who, what] += 1
        step = Step(who, what, self._step_counts[who, what])
        latest = {} if poll_key is None else self._latest_sites.setdefault(poll_key, {})
        # The last repeat before `settle` has its own entry, so that progress resets its count too.
        previous = latest.get((who, what, True)) or latest.get((who, what, False))
        repeat_count = previous.repeat_count + 1 if previous else 1
        site = Site(step, kinds, explicit, repeat_count, keys, self.deadlines)
        site.is_during_settle = self.is_settling
        site.follows_fault = bool(self.injected)
        latest[who, what, self.is_settling] = site
        self.sites.append(site)
        if keys and step not in self._planned:
            step = site.step = self._resolve_keyed_step(step)
        if self.on_reach:
            self.on_reach(step)
        fault = self._planned.get(step) or self._draw_random_fault(step, kinds)
        if fault is None or fault.kind not in kinds:
            return None
        self.injected.append(fault)
        if self.is_settling or fault.kind in _RECOVERY_FAULTS:
            self.requires_recovery = True
        return fault

    def begin_settling(self) -> None:
        """Mark all later steps as reached during `settle`. A graded run injects no more faults."""
        self.is_settling = True
        if self.is_graded:
            self.active = False

    def _resolve_keyed_step(self, step: Step) -> Step:
        """Return the planned step that identifies `step` by Redis key, or else `step` itself."""
        for planned in self._planned:
            pattern = planned.what.removeprefix(f"{step.what} ")
            if pattern != planned.what and planned == _name_step_by_key(self.sites, pattern):
                return planned
        return step

    def record_result(self, poll_key: Hashable, result: object) -> None:
        """Record the `result` of a step. If it changed, reset the repeat counts of `poll_key`."""
        if self._last_results.setdefault(poll_key, result) != result:
            self._last_results[poll_key] = result
            for site in self._latest_sites.get(poll_key, {}).values():
                site.repeat_count = 1

    def reset_repeat_counts(self) -> None:
        """Reset all repeat counts, because steps that precede an effect are not classified as
        polling.
        """
        while self._latest_sites:
            for site in self._latest_sites.popitem()[1].values():
                site.repeat_count = 1

    def _draw_random_fault(self, step: Step, kinds: tuple[str, ...]) -> Fault | None:
        # Each fault extends `settle`, so random faults could prevent it from ever returning.
        if self.is_settling:
            return None
        # Draw no random number at a start step unless `skew` has a rate: the draw would shift all
        # later ones.
        if self._rates and self._random and (step.what != START_STEP or "skew" in self._rates):
            sample = self._random.random()
            for kind in kinds:
                sample -= self._rates.get(kind, 0)
                if sample < 0:
                    return Fault(kind, step, get_default_seconds(kind))
        return None
