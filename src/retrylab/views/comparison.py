"""Compare a run with the same run without its last fault, for static/comparison.js."""

from __future__ import annotations

from difflib import SequenceMatcher
from typing import Any

from retrylab.core.faults.injector import mask_random_tokens
from retrylab.core.results import Run
from retrylab.core.trace import WakeEvent
from retrylab.views.trace_rows import Row, build_all_rows, format_timestamp, get_annotation

_CONTEXT_ROWS = 2
_MAX_COMPARED_ROWS = 200


def compare_runs(run: Run, baseline: Run) -> dict[str, Any]:
    """Return the diff from `baseline` to `run`, and the trace index of its first changed step.

    Times and generated tokens are ignored. The fault itself is the first changed step only if no
    other step differs.
    """
    rows, baseline_rows = build_all_rows(run.trace), build_all_rows(baseline.trace)
    common_count = 0
    for row, baseline_row in zip(rows, baseline_rows, strict=False):
        if _get_signature(row) != _get_signature(baseline_row):
            break
        common_count += 1
    start = max(0, common_count - _CONTEXT_ROWS)
    end = start + _MAX_COMPARED_ROWS
    is_truncated = max(len(rows), len(baseline_rows)) > end
    rows, baseline_rows = rows[start:end], baseline_rows[start:end]
    signatures = list(map(_get_signature, rows))
    baseline_signatures = list(map(_get_signature, baseline_rows))
    opcodes = SequenceMatcher(None, baseline_signatures, signatures, autojunk=False).get_opcodes()
    diff: list[tuple[str, Row]] = []
    for tag, baseline_start, baseline_end, run_start, run_end in opcodes:
        if tag != "equal":
            diff += [("delete", row) for row in baseline_rows[baseline_start:baseline_end]]
        diff += [("" if tag == "equal" else "insert", row) for row in rows[run_start:run_end]]
    inserted = [row for change, row in diff if change == "insert"]
    consequences = [
        row for row in inserted if not row.event.fault and not isinstance(row.event, WakeEvent)
    ]
    first_row = next(iter(consequences or inserted), None)
    return {
        "position": first_row.position if first_row else None,
        "skippedCount": start,
        "truncated": is_truncated,
        "lines": [
            {
                "change": change,
                "first": row is first_row,
                "clock": format_timestamp(row.event.time),
                "text": _format_row(row),
            }
            for change, row in diff
        ],
    }


def _get_signature(row: Row) -> str:
    return mask_random_tokens(_format_row(row))


def _format_row(row: Row) -> str:
    event = row.event
    annotation = get_annotation(event) if event.to else ""
    parts = [
        event.lane and f"{event.lane}:",
        row.label,
        row.key and f"({row.key.label})",
        row.detail and f"· {row.detail}",
        annotation and f"[{annotation}]",
    ]
    return " ".join(filter(None, parts))
