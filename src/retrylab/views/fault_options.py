"""The fault kinds that a viewer offers at each step, and their descriptions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from retrylab.core.faults.plan import (
    REQUEST_FAULTS,
    Fault,
    FaultSelection,
    Plan,
    Step,
    filter_kinds,
    get_default_seconds,
)
from retrylab.core.processes.supervisor import GRACE_SECONDS
from retrylab.core.results import Run, get_index_after_last_fault
from retrylab.core.trace import Event, ReplyEvent, format_duration

_DESCRIPTIONS = {
    "refuse": "The connection is refused. Nothing was sent.",
    "drop-request": "The request never arrives. The caller times out.",
    "drop-response": "The handler runs, but its response is lost.",
    "error-before": "A gateway returns 503. The handler never ran.",
    "error-after": "The handler runs, but a gateway returns 503.",
    "delay": "The request arrives {length} late.",
    "duplicate": "The request arrives twice, at once.",
    "stall": "Before this step, the process freezes for {length}.",
    "crash": "Before this step, the process crashes. It restarts with empty memory.",
    "drop-store-reply": "Redis or the database executes the command, but its reply is lost.",
    "cut-response": "The response is cut off after its headers.",
    "slow": "This step is {length} late. The process's other tasks continue.",
    "cancel": "Before this step, its task is cancelled. Its clean-up runs.",
    "terminate": (
        f"SIGTERM, then SIGKILL if it is still running after {format_duration(GRACE_SECONDS)}."
    ),
    "skew": "This process's wall clock is {length} ahead.",
    "lose-write": "Redis acknowledges this write, and then loses it.",
    "throttle": "A gateway returns 429, with a Retry-After of {length}. The handler never ran.",
    "outage": "From this request on, a gateway returns 503 for {length}.",
    "drop-store-request": (
        "The connection closes before the command runs. An open transaction rolls back."
    ),
    "restart-store": "Before this command, Redis restarts empty and closes every connection.",
}
# The descriptions that differ at the steps of a mail service, by step name.
_SMTP_DESCRIPTIONS = {
    "CONNECT": {
        "drop-response": "The server's greeting is lost. The caller times out.",
        "error-before": "A gateway replies 421, and closes the connection.",
        "delay": "The server's greeting is {length} late.",
    },
    "DATA": {
        "drop-request": "The message never arrives. The caller times out.",
        "drop-response": "The message is accepted, but the reply is lost.",
        "error-before": "A gateway replies 451. The message was not accepted.",
        "error-after": "The message is accepted, but a gateway replies 451.",
        "delay": "The message arrives {length} late.",
        "duplicate": "A relay delivers the message twice.",
        "cut-response": "The message is accepted, but the connection closes before the reply.",
    },
}
_RESPONSE_FAULTS = ("drop-response", "error-after", "cut-response")


@dataclass(frozen=True)
class FaultOptions:
    """The limits and durations of the faults that a user can add in a viewer."""

    kinds: FaultSelection = None
    """The available fault kinds. None selects the default kinds of a search."""
    max_faults: int = 2
    """The maximum number of faults in a plan."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The duration in seconds by fault kind, where it overrides the default."""

    def create_fault(self, kind: str, step: Step) -> Fault:
        return Fault(kind, step, self.seconds.get(kind, get_default_seconds(kind)))

    def describe_kinds(self) -> dict[str, str]:
        """Return the description of each fault kind, for the viewer's context menu."""
        return self._format_descriptions(_DESCRIPTIONS)

    def describe_step_kinds(self, step: Step) -> dict[str, str]:
        """Return the menu descriptions that replace those of `describe_kinds` at `step`."""
        return self._format_descriptions(_SMTP_DESCRIPTIONS.get(step.what, {}))

    def _format_descriptions(self, descriptions: Mapping[str, str]) -> dict[str, str]:
        return {
            kind: description.format(
                length=format_duration(self.seconds.get(kind, get_default_seconds(kind)))
            )
            for kind, description in descriptions.items()
        }

    def get_kinds_by_step(self, run: Run) -> dict[Step, tuple[str, ...]]:
        """Return the available fault kinds for each step of `run` that has at least one."""
        kinds_by_step = {site.step: site.get_enabled_kinds(self.kinds) for site in run.sites}
        return {step: kinds for step, kinds in kinds_by_step.items() if kinds}

    def get_replaced_faults(self, run: Run) -> dict[Step, Fault | None]:
        """Map each step of `run` that accepts a new fault to the fault that it would replace, or
        None.

        If the plan has `max_faults` faults, a new fault replaces the last fault. Steps after the
        last fault are then excluded, because they may not occur without it.
        """
        is_full = len(run.plan) >= self.max_faults
        sites = run.sites[: get_index_after_last_fault(run)] if is_full else run.sites
        last_fault = run.plan.faults[-1] if is_full and run.plan else None
        return {site.step: last_fault for site in sites} | {fault.step: fault for fault in run.plan}

    def add_fault(self, run: Run, fault: Fault) -> Plan:
        """Return the plan of `run` with `fault` added, and without any fault that it replaces."""
        replaced = self.get_replaced_faults(run).get(fault.step)
        return Plan(
            (*(existing for existing in run.plan if existing != replaced), fault), run.plan.seed
        )


def filter_kinds_for_event(event: Event, kinds: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `kinds` to offer at `event`. A response row offers only response faults."""
    if isinstance(event, ReplyEvent) and set(kinds) <= set(REQUEST_FAULTS):
        return filter_kinds(kinds, _RESPONSE_FAULTS)
    return kinds
