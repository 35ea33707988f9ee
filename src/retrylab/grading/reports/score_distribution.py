"""The histogram of a class's scores."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from statistics import mean, median

from retrylab.grading.results import Results, Submission

_MAX_POINT_BINS = 16
_PERCENT_LABELS = (*(f"{lower}–{lower + 9}" for lower in range(0, 90, 10)), "90–100")


@dataclass(frozen=True)
class ScoreDistribution:
    count_by_label: dict[str, int]
    """The number of students in each bin, in ascending order of score."""
    axis_title: str
    median_percent: float
    mean_percent: float


def compute_score_distribution(results: Results) -> ScoreDistribution | None:
    """Return the histogram of the final grades in `results`, or None if there are none.

    It has one bin per point if the scores are integers with the same `max_score` and need at most
    `_MAX_POINT_BINS` bins. Otherwise it has one bin per 10%.
    """
    rows = [row for row in results.submissions if row.has_grade]
    if not rows:
        return None
    max_score = rows[0].max_score
    points = range(max_score + 1)
    has_point_bins = len(points) <= _MAX_POINT_BINS and all(
        row.max_score == max_score and row.score in points for row in rows
    )
    if has_point_bins:
        point_counts = Counter(row.score for row in rows)
        count_by_label = {str(score): point_counts[score] for score in points}
        axis_title = f"Score (points out of {max_score})"
    else:
        label_counts = Counter(map(_get_percent_label, rows))
        count_by_label = {label: label_counts[label] for label in _PERCENT_LABELS}
        axis_title = "Score (%)"
    percents = [row.percent for row in rows]
    return ScoreDistribution(count_by_label, axis_title, median(percents), mean(percents))


def _get_percent_label(row: Submission) -> str:
    """Return the bin of `row`. An override outside 0–100% counts in the nearest bin."""
    index = int(round(row.percent, 9) // 10)  # Floating-point error must not change the bin.
    return _PERCENT_LABELS[max(0, min(index, len(_PERCENT_LABELS) - 1))]
