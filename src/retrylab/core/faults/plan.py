"""Fault kinds, steps and plans, and the parser for the text form of a plan."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

NETWORK_FAULTS = (
    "refuse",
    "drop-request",
    "drop-response",
    "error-before",
    "error-after",
    "delay",
    "duplicate",
)
PROCESS_FAULTS = ("stall", "crash")
STORE_FAULTS = (*PROCESS_FAULTS, "drop-store-reply")
STORE_CONNECTION_FAULTS = ("drop-store-reply", "drop-store-request", "restart-store")
"""The kinds that close a client's connection to a store."""
BASIC_FAULTS = (*NETWORK_FAULTS, *PROCESS_FAULTS)
"""The kinds of `faults="basic"`, which the default search combines with each other."""
SINGLE_FAULTS = (
    *("drop-store-reply", "cut-response", "terminate"),
    *("throttle", "outage", "drop-store-request"),
)
"""The kinds that the default search injects only as the sole fault of a schedule."""
DEFAULT_FAULTS = (*BASIC_FAULTS, *SINGLE_FAULTS)
REQUEST_FAULTS = (*NETWORK_FAULTS, "cut-response", "throttle", "outage")
FAULTS = (
    *NETWORK_FAULTS,
    *STORE_FAULTS,
    *("cut-response", "slow", "cancel", "terminate", "skew", "lose-write"),
    *("throttle", "outage", "drop-store-request", "restart-store"),
)
DURATION_FAULTS = ("delay", "stall", "slow", "outage")
DEFAULT_SECONDS = 10.0
DEFAULT_SKEW = 60.0
DEFAULT_RETRY_AFTER = 1.0
START_STEP = "start"
"""The name of the step at which a process starts. Only `skew` can be injected there."""

FaultSelection = tuple[str, ...] | Literal["basic"] | None
"""The parsed `faults` argument of a search or a viewer. None selects the default search."""

_KINDS_WITH_SECONDS = (*DURATION_FAULTS, "throttle", "skew")
_DEFAULT_SECONDS_BY_KIND = {"skew": DEFAULT_SKEW, "throttle": DEFAULT_RETRY_AFTER}
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_FAULT_PATTERN = re.compile(
    r"(?P<kind>\S+)(?:"
    r" (?:for|by) (?P<amount>\d+(?:\.\d+)?(?:e[+-]?\d+)?) ?(?P<unit>ms|s|min|m|h|d)"
    r"| after (?P<chunks>\d+) chunks?"
    r"| (?P<midway>midway)"
    r")? at (?P<who>\S+) (?P<what>[^#]+?)(?: ?# ?(?P<nth>[1-9]\d*))?"
)
_QUALIFIER_RULES = {
    "amount": (
        _KINDS_WITH_SECONDS,
        "only delay, stall, slow, outage, throttle and skew accept a duration",
    ),
    "chunks": (("cut-response",), "only cut-response accepts a chunk count"),
    "midway": (("cancel",), "only cancel accepts 'midway'"),
}


class PlanError(ValueError):
    """Raised for a plan that cannot be parsed, or whose fault is never reached."""


def parse_fault_kinds(names: Iterable[str] | None) -> tuple[str, ...] | None:
    """Validate the fault kinds in `names`, expand "all" and "basic", and sort them."""
    if names is None:
        return None
    requested = [names] if isinstance(names, str) else list(names)
    for name in requested:
        if name not in (*FAULTS, "all", "basic"):
            close_matches = difflib.get_close_matches(str(name), FAULTS, n=1)
            suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
            raise PlanError(
                f"Unknown fault kind {name!r}.{suggestion} Valid kinds: {', '.join(FAULTS)}."
            )
    if "all" in requested:
        return FAULTS
    if "basic" in requested:
        requested += BASIC_FAULTS
    return tuple(kind for kind in FAULTS if kind in requested)


def validate_plan_name(name: str) -> None:
    """Raise `ValueError` unless a plan can contain `name` as the name of a process or service."""
    if not name or any(character.isspace() or character in ";#" for character in name):
        raise ValueError(
            "A process or service name must be non-empty and contain no whitespace, ';' or '#', "
            f"because plans refer to it, got {name!r}."
        )


def parse_fault_selection(names: Iterable[str] | None) -> FaultSelection:
    """Parse `names` like `parse_fault_kinds`, but do not expand a sole "basic"."""
    if names is None:
        return None
    requested = [names] if isinstance(names, str) else list(names)
    return "basic" if requested == ["basic"] else parse_fault_kinds(requested)


def get_default_seconds(kind: str) -> float:
    return _DEFAULT_SECONDS_BY_KIND.get(kind, DEFAULT_SECONDS)


@cache
def filter_kinds(kinds: tuple[str, ...], allowed: tuple[str, ...] | None) -> tuple[str, ...]:
    """Return the `kinds` that are in `allowed`, or all of them if `allowed` is None."""
    return kinds if allowed is None else tuple(kind for kind in kinds if kind in allowed)


class Step(NamedTuple):
    """An operation with external I/O: the `nth` time that the process `who` performs `what`."""

    who: str
    what: str
    nth: int = 1

    def __str__(self) -> str:
        return f"{self.who} {self.what} #{self.nth}"


@dataclass(frozen=True, slots=True)
class Fault:
    """One fault of the given `kind`, to be injected at `step`."""

    kind: str
    step: Step
    seconds: float = DEFAULT_SECONDS
    """The fault's duration, the `Retry-After` of a `throttle`, or the clock offset of a `skew`."""
    chunks: int = 0
    """The number of body chunks that are delivered before a `cut-response` fault."""
    midway: bool = False
    """Whether a `cancel` fault is injected during its step instead of just before it."""

    def __str__(self) -> str:
        qualifier = " midway" if self.midway else ""
        if self.chunks:
            noun = "chunks" if self.chunks > 1 else "chunk"
            qualifier = f" after {self.chunks} {noun}"
        elif self.kind in _KINDS_WITH_SECONDS and self.seconds != get_default_seconds(self.kind):
            preposition = "by" if self.kind == "skew" else "for"
            qualifier = f" {preposition} {float(self.seconds)!r}".removesuffix(".0") + "s"
        return f"{self.kind}{qualifier} at {self.step}"

    @classmethod
    def parse(cls, text: str) -> Fault:
        """Parse `text` as one fault, such as "crash at shop effect charge #1", or raise
        `PlanError`.
        """
        match = _FAULT_PATTERN.fullmatch(text)
        if not match:
            raise PlanError(
                f"Cannot parse the fault {text!r}: expected FAULT at WHO WHAT #N, with N from 1, "
                "as in 'drop-response at shop POST /charges #1', 'skew by 5m at shop start #1' or "
                "'stall for 30s at shop effect charge #2'. Separate faults with ';'."
            )
        kind = match["kind"]
        if kind in ("all", "basic"):
            raise PlanError(f"A fault must have a specific kind, not {kind!r}, got {text!r}.")
        parse_fault_kinds(kind)
        for group, (kinds, rule) in _QUALIFIER_RULES.items():
            if match[group] and kind not in kinds:
                raise PlanError(f"Invalid fault {text!r}: {rule}, but its kind is {kind!r}.")
        amount = match["amount"]
        seconds = (
            float(amount) * _UNIT_SECONDS[match["unit"]] if amount else get_default_seconds(kind)
        )
        if seconds == float("inf"):
            raise PlanError(f"The duration of a fault must be finite, got {text!r}.")
        step = Step(match["who"], match["what"], int(match["nth"] or 1))
        return cls(kind, step, seconds, int(match["chunks"] or 0), bool(match["midway"]))


@dataclass(frozen=True, slots=True, repr=False)
class Plan:
    """The faults to inject in a run, and its seed. `Plan.parse(str(plan))` equals `plan`."""

    faults: tuple[Fault, ...] = ()
    seed: int = 0

    def __str__(self) -> str:
        parts = [str(fault) for fault in self.faults] or ["no faults"]
        if self.seed:
            parts.append(f"seed {self.seed}")
        return "; ".join(parts)

    def __repr__(self) -> str:
        return f"Plan.parse({str(self)!r})"

    def __len__(self) -> int:
        return len(self.faults)

    def __iter__(self) -> Iterator[Fault]:
        return iter(self.faults)

    @classmethod
    def parse(cls, text: str) -> Plan:
        """Parse `text` as faults separated by ";" or newlines, with an optional "seed N".

        Raise `PlanError` if `text` is invalid.
        """
        if not isinstance(text, str):
            raise PlanError(
                f"A plan must be a string such as 'crash at shop effect charge #1', got {text!r}."
            )
        faults: dict[Step, Fault] = {}
        seed = 0
        for segment in re.split(r"[;\n]", text):
            part = " ".join(segment.split())
            if re.fullmatch(r"seed -?\d+", part):
                seed = int(part.split()[1])
            elif part not in ("", "no faults"):
                fault = Fault.parse(part)
                if fault.step in faults:
                    raise PlanError(
                        f"A plan must have at most one fault per step, got two at '{fault.step}'."
                    )
                faults[fault.step] = fault
        return cls(tuple(faults.values()), seed)
