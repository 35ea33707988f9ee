"""The status, symbol, colour and message with which all views display a result."""

from __future__ import annotations

from typing import Literal, NamedTuple

from retrylab.core.results import Exploration, Run
from retrylab.views.palette import GREEN, MUTED, ORANGE, RED

DisplayStatus = Literal["held", "broke", "no verdict", "unreached"]

STATUS_STYLES: dict[DisplayStatus, tuple[str, str]] = {
    "held": ("✓", GREEN),
    "broke": ("✗", RED),
    "no verdict": ("?", ORANGE),
    "unreached": ("–", MUTED),
}
"""The symbol and colour of each status."""


class ResultSummary(NamedTuple):
    status: DisplayStatus
    message: str


def summarize_result(result: Run | Exploration) -> ResultSummary:
    """Return the display status and message of `result`.

    A run that passed without reaching all of its planned faults is "unreached", not "held".
    """
    if result.status == "no verdict" and "no verdict" not in result.message.lower():
        return ResultSummary("no verdict", f"No verdict. {result.message}")
    if not result.ok:
        return ResultSummary(result.status, result.message)
    if isinstance(result, Run) and result.unreached:
        return ResultSummary(
            "unreached", f"Not put to the test: {describe_unreached_faults(result)}."
        )
    if isinstance(result, Run):
        return ResultSummary("held", "Held.")
    return ResultSummary("held", result.message)


def describe_unreached_faults(run: Run) -> str:
    faults = " or ".join(f"`{fault}`" for fault in run.unreached)
    return f"the run never reached {faults}"
