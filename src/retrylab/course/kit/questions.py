"""Defers a notebook's experiment until the learner has answered the question about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

__all__ = ["once_answered"]

T = TypeVar("T")


def once_answered(answer: object, experiment: Callable[[], T]) -> T | None:
    """Return `experiment()`, or print a reminder and return None if any part of `answer` is blank.

    The answer does not have to be correct.
    """
    if _is_blank(answer):
        print("Choose first: fill in your answer above and run its cell. Then run this one.")
        return None
    return experiment()


def _is_blank(answer: object) -> bool:
    if isinstance(answer, Mapping):
        answer = list(answer.values())
    if isinstance(answer, tuple | list):
        return not answer or any(map(_is_blank, answer))
    return answer in (..., None, "")
