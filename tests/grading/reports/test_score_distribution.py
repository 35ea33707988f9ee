from dataclasses import replace

from retrylab.grading.reports.score_distribution import compute_score_distribution
from retrylab.grading.results import Results, Submission, Verdict


def build_row(score, status="failed", **fields):
    return Submission("", "", (Verdict("charge", "04", status, 3, "", earned=score),), **fields)


def test_integer_scores_have_one_bin_per_point():
    rows = (build_row(0), build_row(0), build_row(1, override=3))
    distribution = compute_score_distribution(Results(rows))
    assert distribution.count_by_label == {"0": 2, "1": 0, "2": 0, "3": 1}
    assert (distribution.median_percent, round(distribution.mean_percent)) == (0, 33)


def test_fractional_and_out_of_range_scores_have_percent_bins():
    rows = tuple(build_row(0, override=score) for score in (-1, 0.3, 2.1, 2.69, 3, 4))
    counts = compute_score_distribution(Results(rows)).count_by_label
    assert list(counts.values()) == [1, 1, 0, 0, 0, 0, 0, 1, 1, 2]


def test_rows_without_a_grade_are_not_counted_as_zero():
    row = build_row(0)
    rows = (replace(row, missing=True), replace(row, excused=True), build_row(0, "error"))
    assert compute_score_distribution(Results(rows)) is None
