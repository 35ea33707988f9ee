"""The faults that a search injects at each step, and their durations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import inf
from typing import Literal

from retrylab.core.faults.injector import Site
from retrylab.core.faults.plan import (
    BASIC_FAULTS,
    DEFAULT_FAULTS,
    DEFAULT_SECONDS,
    DURATION_FAULTS,
    FAULTS,
    NETWORK_FAULTS,
    SINGLE_FAULTS,
    STORE_CONNECTION_FAULTS,
    Fault,
    filter_kinds,
    get_default_seconds,
    parse_fault_selection,
)
from retrylab.core.results import Run
from retrylab.core.trace import ArrivalEvent, format_duration

Length = float | Literal["auto"]

_MERGE_RATIO = 1.1
"""Among durations within this ratio of each other, only the longest is tried."""
_MAX_LISTED_LENGTHS = 6
_MAX_LEASE_SECONDS = 15 * 60
"""The longest lease or timeout that the default search exceeds with a stall."""


def compute_auto_lengths(deadlines: Iterable[float], default_seconds: float) -> list[float]:
    """Return the fault durations in seconds that "auto" tries, in ascending order.

    These are `default_seconds`, a duration just beyond each deadline, and twice each long deadline,
    which gives a competing process time to act.
    """
    deadlines = [seconds for seconds in deadlines if seconds > 0]
    candidates = [seconds + min(1, seconds / 10) for seconds in deadlines]
    candidates += [2 * seconds for seconds in deadlines if 2 * seconds > default_seconds]
    return sorted({default_seconds, *_merge_lengths(candidates)})


def compute_lease_lengths(deadlines: Iterable[float]) -> list[float]:
    """Return a duration 10% beyond each of the `deadlines` of up to 15 minutes, ascending.

    The margin is proportional, because the competitor for a longer lease polls less often.
    """
    lengths = [1.1 * seconds for seconds in deadlines if 0 < seconds <= _MAX_LEASE_SECONDS]
    return sorted(set(_merge_lengths(lengths)) - {DEFAULT_SECONDS})


def _merge_lengths(candidates: Iterable[float]) -> list[float]:
    """Return `candidates` without those that are within `_MERGE_RATIO` of a longer one."""
    lengths: list[float] = []
    for seconds in sorted(candidates, reverse=True):
        if not lengths or seconds * _MERGE_RATIO <= lengths[-1]:
            lengths.append(round(seconds, 3))
    return lengths


class FaultSpace:
    """Enumerates the faults to inject at each site, and records which of them were tried."""

    def __init__(
        self,
        kinds: Collection[str] | None,
        lengths: Mapping[str, Length],
        repeats: int,
        *,
        adds_lease_stalls: bool = False,
    ) -> None:
        for kind, length in lengths.items():
            if length != "auto" and (isinstance(length, str) or not 0 <= length < inf):
                raise ValueError(
                    f'{kind} must be "auto" or a finite, non-negative number of seconds, '
                    f"got {length!r}."
                )
        self._kinds, self._lengths, self._repeats = parse_fault_selection(kinds), lengths, repeats
        self._adds_lease_stalls = adds_lease_stalls
        self.fault_free_seconds = 0.0
        """The duration of the fault-free run."""
        self._single_faults: set[Fault] = set()
        self._skipped_settle = False
        self._exceeded_scenario_timeout = False
        auto_kinds = [kind for kind, length in lengths.items() if length == "auto"]
        self._multi_variant_kinds = {"cut-response", "cancel", *auto_kinds}
        self._tried_lengths: defaultdict[str, set[float]] = defaultdict(set)
        self._skipped_polls = False
        self._length_limits: dict[str, float] = {}

    def list_faults(self, site: Site) -> list[Fault]:
        """Return the faults to inject at `site`, and record which of them are single faults."""
        kinds = self._get_kinds(site)
        faults = [fault for kind in kinds for fault in self._list_variants(kind, site)]
        if self._has_single_kinds(site):
            self._single_faults.update(fault for fault in faults if fault.kind in SINGLE_FAULTS)
        if self._adds_lease_stalls and "stall" in kinds and not site.follows_fault:
            lengths = compute_lease_lengths(site.deadlines)
            stalls = [Fault("stall", site.step, seconds) for seconds in lengths]
            self._single_faults.update(stalls)
            faults += stalls
        return faults

    def is_single_fault(self, fault: Fault) -> bool:
        """Return whether the search combines `fault` with no other fault."""
        return fault in self._single_faults

    def _has_single_kinds(self, site: Site) -> bool:
        """Return whether `SINGLE_FAULTS` are enabled at `site` by default, not by name."""
        return self._kinds is None and not site.explicit

    def count_faults(self, site: Site) -> int:
        """Return `len(self.list_faults(site))`, without building the list where possible.

        A whole level is counted before any of its plans is run.
        """
        kinds = self._get_kinds(site)
        if site.follows_fault and self._multi_variant_kinds.isdisjoint(kinds):
            return len(kinds)
        return len(self.list_faults(site))

    def _get_kinds(self, site: Site) -> tuple[str, ...]:
        kinds = site.get_enabled_kinds(self._kinds)
        if site.follows_fault and self._has_single_kinds(site):
            kinds = filter_kinds(kinds, BASIC_FAULTS)
        if self._kinds == "basic" and site.is_during_settle and site.kinds:
            self._skipped_settle = True
        if kinds and site.repeat_count > self._repeats:
            self._skipped_polls = True
            return ()
        return kinds

    def _list_variants(self, kind: str, site: Site) -> list[Fault]:
        default_seconds = get_default_seconds(kind)
        length = self._lengths.get(kind, default_seconds)
        if length == "auto":
            deadlines = site.deadlines
            if not site.follows_fault and self.fault_free_seconds > DEFAULT_SECONDS:
                # Ensures that one length exceeds the whole fault-free run.
                deadlines = deadlines | {self.fault_free_seconds}
            lengths = compute_auto_lengths(deadlines, default_seconds)
        else:
            lengths = [float(length)]
        variants = []
        for seconds in lengths:
            variants += site.list_variants(Fault(kind, site.step, seconds))
        return variants

    def get_sort_key(self, fault: Fault) -> float:
        """Return the sort key of `fault` within a level. Faults with key 0 run first.

        Single faults follow, and then extended faults by increasing duration, so that the shortest
        failing duration is reported. With `faults="all"`, faults that close a store connection run
        last: most code propagates that error, which would hide every other failure.
        """
        if fault.kind in STORE_CONNECTION_FAULTS and self._kinds == FAULTS:
            return inf
        default_key = 1 if self.is_single_fault(fault) else 0
        return self._get_extended_seconds(fault) or default_key

    def is_lease_stall(self, fault: Fault) -> bool:
        """Return whether the default search derived `fault` from a lease or a timeout."""
        return fault.kind == "stall" and self.is_single_fault(fault)

    def _get_extended_seconds(self, fault: Fault) -> float:
        """Return the duration of `fault` if the search extended it beyond the default, else 0."""
        auto = self._lengths.get(fault.kind) == "auto" and fault.kind in DURATION_FAULTS
        is_derived = auto or self.is_lease_stall(fault)
        return (
            fault.seconds if is_derived and fault.seconds > get_default_seconds(fault.kind) else 0
        )

    def is_fault_runnable(self, fault: Fault) -> bool:
        """Return whether the duration of `fault` is below the limit for its kind.

        The limit is the shortest extended duration that exhausted `max_steps`.
        """
        return self._get_extended_seconds(fault) < self._length_limits.get(fault.kind, inf)

    def mark_fault_tried(self, fault: Fault) -> bool:
        """Record `fault` as tried and return True, or return False if it is not runnable."""
        if not self.is_fault_runnable(fault):
            return False
        self._tried_lengths[fault.kind].add(fault.seconds)
        return True

    def check_step_budget_exhausted(self, run: Run) -> bool:
        """Return whether `run` reached `max_steps` only by polling during an extended fault.

        If so, faults of that kind and at least that duration are no longer runnable.
        """
        if run.cause not in ("endless", "budget"):
            return False
        fault = max(run.plan, key=self._get_extended_seconds, default=None)
        if not fault or not self._get_extended_seconds(fault):
            return False
        fault_time = max(
            event.time for event in run.trace if event.fault and not isinstance(event, ArrivalEvent)
        )
        if run.trace[-1].time >= fault_time + fault.seconds * _MERGE_RATIO:
            return False
        limit = self._length_limits.get(fault.kind, inf)
        self._length_limits[fault.kind] = min(fault.seconds, limit)
        return True

    def check_scenario_timed_out(self, run: Run) -> bool:
        """Return whether a lease stall in `run` ended the scenario with a `TimeoutError`.

        That timeout is an overall deadline, and a stall derived from it would fail any code.
        """
        if run.error != "TimeoutError":
            return False
        if not any(
            self.is_lease_stall(fault) and fault.seconds > DEFAULT_SECONDS for fault in run.plan
        ):
            return False
        self._exceeded_scenario_timeout = True
        return True

    @property
    def incomplete_reason(self) -> str:
        """Return a description of the fault durations that could not be run, or "" if there are
        none.
        """
        return " ".join(
            f"No verdict for {_describe_kind(kind)} of {format_duration(seconds)} or more: the "
            f"run reached max_steps during the fault. Raise max_steps, or set `{kind}` to a "
            "number of seconds."
            for kind, seconds in self._length_limits.items()
            if self._lengths[kind] == "auto"
        )

    def describe_untried_faults(self) -> list[str]:
        """Return a list with the verdict's "Not tried" line, or [] if there is nothing to report.

        The result is [] for an explicit list of fault kinds, because the bounds include that list.
        """
        if isinstance(self._kinds, tuple):
            return []
        enabled = BASIC_FAULTS if self._kinds == "basic" else DEFAULT_FAULTS
        untried = [
            kind for kind in FAULTS if kind not in enabled and not self._tried_lengths.get(kind)
        ]
        if self._skipped_settle:
            untried.append("faults during settle()")
        if self._adds_lease_stalls and "stall" in self._length_limits:
            length = format_duration(self._length_limits["stall"])
            untried.append(f"a stall of {length} or more (it reaches max_steps)")
        if self._exceeded_scenario_timeout:
            untried.append("a stall beyond a timeout that ends the scenario")
        return [f"Not tried: {', '.join(untried)}."] if untried else []

    def describe_bounds(self, max_faults: int) -> list[str]:
        """Return the phrases that state the bounds of a search of up to `max_faults` faults."""
        bounds = []
        if self._kinds == FAULTS:
            bounds.append("every kind of fault")
        elif isinstance(self._kinds, tuple):
            kinds = ", ".join(self._kinds).replace(", ".join(NETWORK_FAULTS), "network faults")
            bounds.append(f"only {kinds}" if kinds else "no kind of fault")
        for kind in filter(self._tried_lengths.get, self._lengths):
            limit = self._length_limits.get(kind, inf)
            completed = {seconds for seconds in self._tried_lengths[kind] if seconds < limit}
            lengths = _describe_lengths(completed or self._tried_lengths[kind])
            if kind == "skew":
                bounds.append(f"a clock is {lengths} ahead")
            else:
                bounds.append(f"{_describe_kind(kind)} lasts {lengths}")
        if max_faults > 1 and self._single_faults:
            bounds.append("only basic faults are combined")
        if self._skipped_polls:
            bounds.append(
                f"a polling step has faults injected only in its first {self._repeats} repeats"
            )
        if max_faults and not self._tried_lengths:
            bounds.append("the scenario had no step at which to inject a fault")
        return bounds


def _describe_lengths(lengths: set[float]) -> str:
    """Format `lengths`, in seconds, as "10 s, 46 s or 90 s", or as a range if there are many."""
    *shorter, longest = map(format_duration, sorted(lengths))
    if len(lengths) > _MAX_LISTED_LENGTHS:
        return f"any of {len(lengths)} lengths from {shorter[0]} to {longest}"
    if shorter:
        return f"{', '.join(shorter)} or {longest}"
    return longest


def _describe_kind(kind: str) -> str:
    return "a slow step" if kind == "slow" else f"a {kind}"
