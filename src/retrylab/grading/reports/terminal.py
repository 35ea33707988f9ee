"""The summary that `retrylab grade` prints. Learner input is never parsed as markup."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from retrylab.grading.reports.labels import describe_missing_score, format_status_labels
from retrylab.grading.results import Results, Submission, Verdict

__all__ = ["sanitize_text", "print_results"]

_STATUS_STYLES = {
    "passed": ("passed", "green"),
    "failed": ("failed", "red"),
    "not_attempted": ("not attempted", "dim"),
    "error": ("could not grade", "yellow"),
    "timeout": ("timed out", "yellow"),
    "unavailable": ("unavailable", "dim"),
}


def sanitize_text(text: str, style: str = "") -> Text:
    """Return `text` without control characters or commands that a terminal or a CI runner would
    execute.
    """
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)
    return Text(re.sub(r"(?<=#)#\[|::(?=[a-z-]+[ :])", lambda m: " ".join(m[0]), text), style)


def print_results(console: Console, results: Results, *, as_class: bool) -> None:
    if as_class:
        _print_class(console, results)
    else:
        for submission in results.submissions:
            _print_submission(console, submission)
    if results.interrupted:
        left = len(results.unfinished)
        never = f" Submissions not begun: {left}." if left else ""
        console.print(
            sanitize_text(f"Interrupted. What was finished is kept.{never}", "bold yellow")
        )


def _print_submission(console: Console, submission: Submission) -> None:
    console.print(sanitize_text(submission.path, "bold"), soft_wrap=True)
    table = Table("Lesson", "Exercise", "Status", "Score", box=None, header_style="dim")
    for verdict in submission.exercises:
        label, style = _STATUS_STYLES[verdict.status]
        score = f"{verdict.score if verdict.is_graded else '-'}/{verdict.max_score}"
        table.add_row(
            sanitize_text(verdict.lesson), sanitize_text(verdict.name), Text(label, style), score
        )
    console.print(table)
    warnings: set[str] = set()
    for verdict in submission.exercises:
        blank = verdict.status == "not_attempted" and len(submission.exercises) > 1
        if not (verdict.passed or blank or verdict.message in submission.warnings):
            _print_failure(console, verdict)
        warnings.update(verdict.warnings)
    console.print()
    for warning in (*submission.warnings, *sorted(warnings)):
        console.print(Text("Note: ", "yellow") + sanitize_text(warning), soft_wrap=True)
    score = f"{submission.score}/{submission.max_score}"
    if submission.has_grade:
        score += f" ({submission.percent:.0f}%)"
    else:
        score += f", and {len(submission.ungraded_verdicts)} could not be graded"
    score = describe_missing_score(submission) or score
    console.print(Text(f"Score: {score}", "bold"), end="\n\n")


def _print_failure(console: Console, verdict: Verdict) -> None:
    label, style = _STATUS_STYLES[verdict.status]
    console.print()
    where = f" ({verdict.where})" if verdict.where else ""
    console.print(
        sanitize_text(f"{verdict.name}: {label}", f"bold {style}")
        + sanitize_text(where, "not bold")
    )
    details = [
        verdict.message,
        verdict.case and f"Case: {verdict.case}",
        verdict.plan and f"Plan: {verdict.plan}",
        _truncate_lines(verdict.diagram_text, 40),
        verdict.traceback,
        verdict.output and f"Printed:\n{_truncate_lines(verdict.output[:1000], 10)}",
    ]
    for line in "\n".join(filter(None, details)).splitlines():
        console.print(sanitize_text(f"  {line}"), soft_wrap=True)


def _truncate_lines(text: str, max_lines: int) -> str:
    lines = text.splitlines()
    if len(lines) > max_lines:
        lines[max_lines // 2 : -max_lines // 2] = [f"... {len(lines) - max_lines} more lines ..."]
    return "\n".join(lines)


def _print_class(console: Console, results: Results) -> None:
    table = Table(box=None, header_style="dim")
    table.add_column("Student", overflow="fold")
    for heading in ("Score", "Passed", "Failed", "Not attempted", "Could not grade"):
        table.add_column(heading, justify="right")
    for submission in results.submissions:
        statuses = Counter(verdict.status for verdict in submission.exercises)
        score = "-" if describe_missing_score(submission) else submission.score
        table.add_row(
            sanitize_text(submission.name)
            + sanitize_text(f" {format_status_labels(submission)}".rstrip(), "dim"),
            f"{score}/{submission.max_score}",
            *(str(statuses[status] or "") for status in ("passed", "failed", "not_attempted")),
            Text(str(len(submission.ungraded_verdicts) or ""), "yellow"),
        )
    console.print(table)
    for submission in results.submissions:
        for message in dict.fromkeys(verdict.message for verdict in submission.ungraded_verdicts):
            line = sanitize_text(f"Could not grade {submission.name}: ", "yellow") + sanitize_text(
                message, "default"
            )
            console.print(line, soft_wrap=True)
    for submission in results.submissions:
        if submission.not_regraded and not results.interrupted:
            line = sanitize_text(f"{submission.name}: ", "yellow")
            console.print(line + sanitize_text(submission.not_regraded, "default"), soft_wrap=True)
        if submission.unlisted:
            line = sanitize_text("Matches nobody on the roster: ", "yellow")
            console.print(
                line + sanitize_text(f"{submission.name} ({submission.path})", "default"),
                soft_wrap=True,
            )
    console.print(Text(_summarize_class(results.submissions), "bold"))


def _summarize_class(rows: Sequence[Submission]) -> str:
    percents = [row.percent for row in rows if row.has_grade]
    sentences = (
        [f"{len(percents)} graded, mean {sum(percents) / len(percents):.0f}%."] if percents else []
    )
    incomplete_count = sum(not (row.has_grade or row.missing or row.excused) for row in rows)
    if incomplete_count:
        sentences.append(f"{incomplete_count} not fully graded, and in no mean.")
    noted_count = sum(
        bool(row.instructor_notes or row.warnings or any(v.warnings for v in row.exercises))
        for row in rows
    )
    if noted_count:
        sentences.append(f"{noted_count} with notes, which --csv and --html show.")
    return " ".join(sentences)
