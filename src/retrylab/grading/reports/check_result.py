"""The result of `retrylab.check`, displayed as a card with the next steps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import Any

from retrylab.core.faults.plan import Plan
from retrylab.core.results import Run
from retrylab.grading.exercises.exercise import Case, Exercise
from retrylab.grading.results import Verdict
from retrylab.grading.submissions.notebook import Cell
from retrylab.views.cards import render_card, render_details, render_run, render_text
from retrylab.views.layout import View
from retrylab.views.palette import GREEN, MUTED, RED
from retrylab.views.result_summary import DisplayStatus, summarize_result

__all__ = ["CheckResult"]

_HEADLINES = {
    "passed": "passed",
    "failed": "failed",
    "not_attempted": "is not attempted yet",
    "error": "could not be graded",
    "timeout": "ran out of time",
    "unavailable": "is unavailable",
}
_DISPLAY_STATUSES: dict[str, DisplayStatus] = {
    "passed": "held",
    "failed": "broke",
    "not_attempted": "unreached",
    "error": "no verdict",
    "timeout": "no verdict",
    "unavailable": "unreached",
}
_CLAUSE_SYMBOLS = {"held": ("✓", GREEN), "broken": ("✗", RED), "not yet tried": ("○", MUTED)}


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The result of `check`. It displays as a card, and is true if the answer passed."""

    verdict: Verdict
    run: Run | None
    _exercise: Exercise
    _case_number: int
    _hint_count: int
    _options: str
    _is_replay: bool
    case: Case | None = None
    """The case that produced `run`. Its scenario may exist only in the worker process."""
    replay: Callable[[Plan | str], Run] | None = None
    """Runs `case` under another plan."""
    graded_cells: tuple[Cell, ...] = ()
    """The notebook cells that the verdict depends on, as they were last run."""
    searched_run: Run | None = None
    """The run that the viewer opens if the answer passed and `run` is None."""

    @property
    def ok(self) -> bool:
        return self.verdict.passed

    @property
    def status(self) -> str:
        return self.verdict.status

    @property
    def message(self) -> str:
        return self.verdict.message

    @property
    def plan(self) -> str | None:
        return self.verdict.plan

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = self.verdict
        clause_lines = [
            f"{_CLAUSE_SYMBOLS[clause_status][0]} {clause} ({clause_status})"
            for clause, clause_status in verdict.clauses
        ]
        parts = [
            self._format_headline(),
            *clause_lines,
            verdict.message,
            self._format_case_line(),
            verdict.diagram_text,
        ]
        parts += [verdict.traceback, verdict.output and f"Printed:\n{verdict.output.rstrip()}"]
        parts += [
            f"{label}: {text}" for label, text in self._list_notes() + self._list_next_steps()
        ]
        return "\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        verdict, evidence = self.verdict, ""
        if self.run is not None:
            evidence = render_run(self.run)
        elif verdict.traceback:
            evidence = render_details("Traceback", verdict.traceback, is_open=True)
        if verdict.output:
            evidence += render_details("What your code printed", verdict.output, is_open=True)
        return render_card(
            self._get_display_status(),
            self._format_headline(),
            self._render_clauses() + self._render_message() + evidence + self._render_advice(),
        )

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the viewer's MIME bundle, and the metadata that marks the card when stale."""
        source_by_cell_id = {cell.id: cell.source for cell in self.graded_cells if cell.id}
        if not source_by_cell_id:
            return self._build_viewer_bundle(**options), {}
        from retrylab.views.stale_outputs import watch_sources  # It loads the widget libraries.

        return self._build_viewer_bundle(**options), watch_sources(source_by_cell_id)

    def _build_viewer_bundle(self, **options: Any) -> dict[str, Any]:
        """Return a MIME bundle with the interactive viewer, which replaces the static diagram."""
        run = self.searched_run if self.run is None else self.run
        case, replay = self.case, self.replay
        if run is None or not run.trace or not (case and replay and "ipykernel" in sys.modules):
            return {}
        if self.ok and not case.max_faults:
            # The fault map would test a correct answer against faults outside the contract.
            return {}
        from retrylab.grading.reports.live_card import LiveCard  # It loads the widget libraries.

        # After a failure the clauses follow the viewer, so that it fits in the window.
        clauses_html = self._render_clauses()
        findings_html = clauses_html + self._render_message() if self.ok else self._render_message()
        return LiveCard(
            self.verdict.name,
            case,
            run,
            replay,
            top=render_card(self._get_display_status(), self._format_headline(), findings_html),
            bottom=self._render_advice() if self.ok else clauses_html + self._render_advice(),
            snapshot=View(self._repr_html_(), repr(self)),
        )._repr_mimebundle_(**options)

    def _render_clauses(self) -> str:
        return "".join(_render_clause(*clause) for clause in self.verdict.clauses)

    def _render_message(self) -> str:
        lines = filter(None, [self.verdict.message, self._format_case_line()])
        return "".join(_render_line(render_text(line)) for line in lines)

    def _render_advice(self) -> str:
        lines = [f"<b>{label}:</b> {render_text(text)}" for label, text in self._list_notes()]
        lines += [
            f"{label}: <code>{escape(call)}</code>" for label, call in self._list_next_steps()
        ]
        return "".join(map(_render_line, lines)) + self._render_graded_code()

    def _render_graded_code(self) -> str:
        # Only an interactive notebook sends cell IDs, and only there can a cell be edited.
        sources = [
            f"# {cell.label}\n{cell.source.strip()}" for cell in self.graded_cells if cell.id
        ]
        return render_details("The code that was graded", "\n\n".join(sources)) if sources else ""

    def _get_display_status(self) -> DisplayStatus:
        if self.ok and self._is_replay and self.run is not None:
            return summarize_result(self.run).status
        return _DISPLAY_STATUSES[self.status]

    def _format_headline(self) -> str:
        if self.ok and self._get_display_status() == "unreached":
            return f"{self.verdict.name} was not tested by this replay"
        if self.ok and self._is_replay:
            return f"{self.verdict.name} survived this replay"
        return f"{self.verdict.name} {_HEADLINES[self.verdict.status]}"

    def _format_case_line(self) -> str:
        return self.verdict.case and f"Case: {self.verdict.case}"

    def _list_notes(self) -> list[tuple[str, str]]:
        hints = self._exercise.hints
        notes = [("Note", warning) for warning in self.verdict.warnings]
        notes += [
            (f"Hint {n} of {len(hints)}", h) for n, h in enumerate(hints[: self._hint_count], 1)
        ]
        if self._hint_count and not hints:
            notes.append(("Hint", "This exercise has none."))
        return notes

    def _list_next_steps(self) -> list[tuple[str, str]]:
        def format_call(arguments: str) -> str:
            return f'retrylab.check("{self.verdict.name}"{arguments}{self._options})'

        steps = []
        if self.plan:
            steps.append(("Replay", format_call(f", case={self._case_number}, plan={self.plan!r}")))
        if self.ok and self._is_replay:
            steps.append(("Try every case", format_call("")))
        if not self.ok and self._hint_count < len(self._exercise.hints):
            label = "Next hint" if self._hint_count else "For a hint"
            steps.append((label, format_call(f", hint={self._hint_count + 1}")))
        return steps


def _render_line(html: str) -> str:
    return f'<div style="margin:4px 0;line-height:1.5">{html}</div>'


def _render_clause(clause: str, status: str) -> str:
    symbol, colour = _CLAUSE_SYMBOLS[status]
    return (
        f'<div><span style="background:{colour};color:#fff;border-radius:4px;display:inline-block;'
        f'width:1.3em;line-height:1.3;text-align:center;margin:0 9px 0 3px">{symbol}</span>'
        f'{render_text(clause)} <i style="opacity:.7;white-space:nowrap">{status}</i></div>'
    )
