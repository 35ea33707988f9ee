"""Format a search's distinct counterexamples, each with its relevant source lines."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from typing import NamedTuple

from retrylab.core.execution.frames import get_display_filename
from retrylab.core.results import Counterexample, Run
from retrylab.core.trace import SourceLocation

_MAX_OTHER_PLANS = 3
_MAX_LINE_LENGTH = 100


class SourceLine(NamedTuple):
    role: str
    location: str
    code: str


def group_by_message(runs: list[Run]) -> dict[str, list[tuple[int, Run]]]:
    """Group the `(index, run)` pairs of `runs` by failure message."""
    groups: dict[str, list[tuple[int, Run]]] = {}
    for index, run in enumerate(runs):
        groups.setdefault(run.message, []).append((index, run))
    return groups


def iter_source_lines(run: Run) -> Iterator[SourceLine]:
    """Yield the source lines of each injected fault, the violation, and the raised error."""
    locations: list[tuple[str, SourceLocation | None]] = [
        (fault.kind, where) for fault in run.plan for where in run.stacks.get(fault.step, ())[-1:]
    ]
    locations += [("broke", event.where) for event in run.trace if event.broke]
    locations.append(("rule" if run.cause == "violation" else "raised", run.where))
    for role, where in locations:
        if where:
            code = linecache.getline(*where).strip()
            if len(code) > _MAX_LINE_LENGTH:
                code = code[: _MAX_LINE_LENGTH - 3] + "..."
            yield SourceLine(role, f"{get_display_filename(where.file)}, line {where.line}", code)


def describe_other_plans(run: Run) -> str:
    """Return a sentence that lists other plans with the same failure as `run`, or ""."""
    plans = run.also if isinstance(run, Counterexample) else []
    if not plans:
        return ""
    plan_list = ", ".join(f"`{plan}`" for plan in plans[:_MAX_OTHER_PLANS])
    if len(plans) > _MAX_OTHER_PLANS:
        plan_list += f", and {len(plans) - _MAX_OTHER_PLANS:,} more"
    return f"Also under {plan_list}."


def format_counterexamples(runs: list[Run]) -> str:
    text = []
    for message, group in group_by_message(runs).items():
        text += ["", message]
        for index, run in group:
            lines = list(iter_source_lines(run))
            role_width = max((len(line.role) for line in lines), default=0)
            location_width = max((len(line.location) for line in lines), default=0)
            rows = [
                f"{role:{role_width}}  {location:{location_width}}  {code}"
                for role, location, code in lines
            ]
            text.append(f"  [{index}] {run.pinned}")
            text += [f"      {row}".rstrip() for row in (*rows, describe_other_plans(run)) if row]
    return "\n".join(text)
