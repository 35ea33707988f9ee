"""Aggregation of a class's failures by exercise, clause and case."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from retrylab.grading.results import Results, Verdict

_TIMEOUT_TITLE = "Ran out of time"
_NO_CASE_TITLE = "Wrong answer"
# The parts of a message that vary within one mistake: locations, values, keys and counts.
_INCIDENTAL = re.compile(
    r"""
      \( (?: [^()] | \(\d+\) )* line\ \d+ \)  # (answers (1).ipynb, cell 3, line 4)
    | (?<!\w) '[^']*' | "[^"]*"
    | \b [\da-f-]{8,} \b
    | \d+
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class FailedCase:
    """The failures of one case across a class."""

    title: str
    """The case's title, or "" for failures outside any case."""
    verdict_by_index: dict[int, Verdict]
    """Each student's failure, by the index of their submission in the results."""

    def find_most_frequent_index(self) -> int:
        """Return the index of a submission whose verdict has the most frequent message.

        Ties are resolved by preferring a verdict with a stored diagram, then the most frequent
        plan.
        """
        verdicts = self.verdict_by_index
        patterns = {index: _INCIDENTAL.sub("_", v.message) for index, v in verdicts.items()}
        pattern_counts = Counter(patterns.values())
        plan_counts = Counter(verdict.plan for verdict in verdicts.values())
        return max(
            verdicts,
            key=lambda index: (
                pattern_counts[patterns[index]],
                bool(verdicts[index].steps),
                plan_counts[verdicts[index].plan],
            ),
        )


@dataclass(frozen=True)
class Mistake:
    """One bar of the chart: a violated clause, or a failed case that belongs to no clause."""

    exercise_name: str
    title: str
    cases: list[FailedCase]
    """Sorted by descending student count."""

    @property
    def student_count(self) -> int:
        return len({index for case in self.cases for index in case.verdict_by_index})


def find_common_mistakes(results: Results) -> list[Mistake]:
    """Group the failures in `results` by clause and case, sorted by descending student count."""
    groups: dict[tuple[str, str], dict[str, FailedCase]] = defaultdict(dict)
    for index, failure in _iter_failures(results):
        cases = groups[failure.name, _get_mistake_title(failure)]
        case = cases.setdefault(failure.case, FailedCase(failure.case, {}))
        case.verdict_by_index.setdefault(index, failure)
    mistakes = [
        Mistake(name, title, sorted(cases.values(), key=lambda case: -len(case.verdict_by_index)))
        for (name, title), cases in groups.items()
    ]
    return sorted(mistakes, key=lambda mistake: -mistake.student_count)


def _iter_failures(results: Results) -> Iterator[tuple[int, Verdict]]:
    """Yield the submission index and the verdict of each failed case in `results`."""
    for index, submission in enumerate(results.submissions):
        for verdict in submission.exercises:
            if verdict.status in ("failed", "timeout"):
                for failure in verdict.case_failures or (verdict,):
                    yield index, failure


def _get_mistake_title(failure: Verdict) -> str:
    """Return the first clause that `failure` violated, or else its case.

    A timeout, and a failure without a case, each have a constant title.
    """
    if failure.status == "timeout":
        return _TIMEOUT_TITLE
    for clause, status in failure.clauses:
        if status == "broken":
            return clause
    return failure.case or _NO_CASE_TITLE
