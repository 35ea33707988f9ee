"""The `exercise` decorator and the `Case` class, which define exercises."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from retrylab.core.world import Scenario

Load = Callable[[], Any]
"""Executes the answer's definitions again and returns the answer.

Call it at each process start, so that module-level state belongs to that process alone.
"""


@dataclass(frozen=True)
class Case:
    """One scenario that an answer must pass.

    With `max_faults` it is explored. Otherwise it runs once under `plan`, and since answers differ
    in their steps, an unreached fault is ignored unless `strict` is true.
    """

    title: str
    """The situation in the learner's terms, such as "two equal purchases"."""
    scenario: Scenario
    _: KW_ONLY
    plan: str = ""
    strict: bool = False
    max_faults: int = 0
    faults: Collection[str] | None = None
    """The fault kinds of the search. None means "basic"."""
    delay: float = 10
    stall: float = 10
    seed: int = 0
    extra_seeds: int = 0
    """The number of further seeds to try if the answer has jitter, such as a random wait.

    They are tried under `plan` or, with `max_faults`, under the schedule with the most requests.
    """
    show: bool = False
    """Whether to draw this run even if the exercise passes."""
    points: float = 0
    """The case's share of the exercise's points. If a case with points fails, the check continues.
    """

    def __post_init__(self) -> None:
        if not 0 <= self.points < math.inf:
            raise ValueError(
                f"`points` of case {self.title!r} must be non-negative, got {self.points!r}."
            )
        if type(self.extra_seeds) is not int or self.extra_seeds < 0:
            raise ValueError(
                f"`extra_seeds` of case {self.title!r} must be a non-negative integer, got "
                f"{self.extra_seeds!r}."
            )


Check = Callable[[Load], Iterator[Case | str]]
"""A generator of cases, cheapest first. The first case that fails determines the verdict.

It yields a clause's text to start that clause, which marks the previous one as held. It may also
raise `Violation` or fail an `assert`. A string that it returns is added to the message of a pass.
A `Warning` that it returns is shown in every report, even if the check is hidden.
"""


@dataclass(frozen=True)
class Exercise:
    name: str
    check: Check
    lesson: str
    points: int = 1
    signature: str | None = None
    hints: Sequence[str] = ()
    needs: Sequence[str] = ()
    clauses: Sequence[str] = ()


def exercise(
    *,
    lesson: str,
    points: int = 1,
    signature: str | None = None,
    hints: Sequence[str] = (),
    needs: Sequence[str] = (),
    clauses: Sequence[str] = (),
) -> Callable[[Check], Exercise]:
    """Return a decorator that turns a check into an exercise. The answer has the check's name.

    `signature` is the answer's first line, such as "async def charge_once(client, customer,
    cents)", or None if the answer is a value. `hints` are ordered from least to most revealing.
    `needs` names the modules that the exercise requires. `clauses` are the contract's requirements,
    in the order in which the check tests them.
    """

    def define_exercise(check: Check) -> Exercise:
        return Exercise(check.__name__, check, lesson, points, signature, hints, needs, clauses)

    return define_exercise
