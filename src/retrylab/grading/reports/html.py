"""The self-contained HTML report, the feedback pages and the GitHub job summary."""

from __future__ import annotations

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import sha256
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from retrylab import __version__
from retrylab.grading.atomic import write_file_atomically
from retrylab.grading.exercises.hidden_checks import redact_submission
from retrylab.grading.reports.labels import (
    LABELS,
    escape_unprintable,
    format_details,
    format_grade,
    format_score,
    list_exercise_names,
)
from retrylab.grading.reports.mistakes import find_common_mistakes
from retrylab.grading.reports.score_distribution import compute_score_distribution
from retrylab.grading.results import Results, Submission
from retrylab.views import assets
from retrylab.views.cards import render_text

if TYPE_CHECKING:
    from jinja2 import Template

_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
"""Windows reserves these filenames."""
_SUMMARY_BYTES = 900_000
"""GitHub discards a summary larger than 1 MiB."""


def write_feedback(results: Results, directory: Path, max_points: float | None = None) -> None:
    """Write an HTML page for each student in `results` to `directory`, from redacted rows only.

    `max_points` is the maximum to which each grade is scaled, if it is known.
    """
    rows = results.submissions
    names = [re.sub(r"[^\w@-]+", "_", row.name).strip("_-")[:50] or "student" for row in rows]
    counts = Counter(name.casefold() for name in names)
    directory.mkdir(parents=True, exist_ok=True)
    for row, name in zip(rows, names, strict=True):
        if counts[name.casefold()] > 1 or _DEVICE.fullmatch(name):
            has_namesake = sum(other.name == row.name for other in rows) > 1
            name += (
                "-" + sha256(ascii([row.name, row.path * has_namesake]).encode()).hexdigest()[:8]
            )
        redacted = Results((redact_submission(row),))
        write_html(redacted, directory / f"{name}.html", feedback=True, max_points=max_points)


@cache
def _load_template() -> Template:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    mark_safe = environment.filters["safe"]
    environment.filters["prose"] = lambda text: mark_safe(render_text(escape_unprintable(text)))
    environment.filters["data_url"] = _encode_image
    return environment.get_template("report.html")


def write_html(
    results: Results, path: Path, *, feedback: bool = False, max_points: float | None = None
) -> None:
    status_counts: dict[str, Counter[str]] = {
        name: Counter() for name in list_exercise_names(results)
    }
    for submission in results.submissions:
        for verdict in submission.exercises:
            status_counts[verdict.name][verdict.status] += 1
    has_steps = any(v.steps for submission in results.submissions for v in submission.exercises)
    script = assets.bundle_scripts("stepper.js", "report.js") if has_steps else ""
    chunks = _load_template().generate(
        feedback=feedback,
        results=results,
        version=__version__,
        status_counts=status_counts,
        mistakes=find_common_mistakes(results),
        distribution=compute_score_distribution(results),
        labels=LABELS,
        format_score=format_score,
        format_grade=format_grade,
        max_points=max_points,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        style=assets.bundle_styles("stepper.css") if has_steps else assets.bundle_styles(),
    )
    write_file_atomically(path, (escape_unprintable(chunk).encode() for chunk in chunks))


def _encode_image(svg: str) -> str:
    """Return `svg` as a data URL. Inside an <img>, an SVG cannot run scripts or fetch resources."""
    return "data:image/svg+xml;base64," + b64encode(escape_unprintable(svg).encode()).decode()


def write_github_summary(results: Results, path: Path) -> None:
    """Append a summary of `results` to `path`, the file that $GITHUB_STEP_SUMMARY names."""
    blocks, size = [], 0
    for block in _render_summary(results):
        size += len(block.encode()) + 2
        if size > _SUMMARY_BYTES:
            blocks.append("The rest does not fit here. See the HTML report.")
            break
        blocks.append(block)
    with path.open("a", encoding="utf-8", newline="\n") as stream:
        stream.write("\n" + "\n\n".join(blocks) + "\n")


def _render_summary(results: Results) -> Iterator[str]:
    yield f"## retrylab {__version__}"
    if results.interrupted:
        yield f"**Interrupted.** Submissions not reached: {len(results.unfinished)}."
    if len(results.submissions) > 1:
        rows = [(_render_code(s.name), format_score(s)) for s in results.submissions]
        yield _render_table(("Submission", "Score"), rows)
    for submission in results.submissions:
        yield from _render_section(submission)


def _render_section(submission: Submission) -> Iterator[str]:
    yield f"<h3>{_render_code(submission.name)}: {format_score(submission)}</h3>"
    rows = [
        (
            _render_code(v.name),
            LABELS[v.status],
            f"{v.score if v.is_graded else '–'} / {v.max_score}",
        )
        for v in submission.exercises
    ]
    yield _render_table(("Exercise", "Result", "Score"), rows)
    for warning in submission.warnings:
        yield f"<p>Warning: {_render_code(warning)}</p>"
    for v in submission.exercises:
        if v.status not in ("passed", "not_attempted") or v.warnings:
            heading = f"<summary>{_render_code(v.name)}: {LABELS[v.status]}</summary>"
            yield f"<details>{heading}<pre>{_render_code(format_details(v))}</pre></details>"


def _render_table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>\n" for row in rows)
    return f"<table>\n<tr>{head}</tr>\n{body}</table>"


def _render_code(text: str) -> str:
    """Render `text` as inline code. Newlines are escaped, since a blank line would end the HTML
    block.
    """
    return "<code>" + escape(escape_unprintable(text)).replace("\n", "&#10;") + "</code>"
