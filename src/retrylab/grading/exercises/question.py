"""Multiple-choice questions that are graded on a choice and on its reason."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from retrylab.grading.exercises.exercise import Case, Exercise, Load

__all__ = ["Part", "Question", "question"]

_ANSWER_FORMAT = '("<choice>", <reason number>)'


@dataclass(frozen=True, kw_only=True)
class Part:
    """One part of a question: its choices, its reasons, and feedback for every incorrect option."""

    prompt: str = ""
    choices: Mapping[str, str]
    reasons: Mapping[int, str]
    answer: tuple[str, int]
    feedback: Mapping[str | int, str]

    def __post_init__(self) -> None:
        choice, reason = self.answer
        if choice not in self.choices or reason not in self.reasons:
            raise ValueError(
                f"`answer` must pair a `choices` key with a `reasons` key, got {self.answer}."
            )
        wrong = [key for key in (*self.choices, *self.reasons) if key not in self.answer]
        if missing := [key for key in wrong if not self.feedback.get(key)]:  # type: ignore[call-overload]
            raise ValueError(
                f"`feedback` must cover every incorrect option. Missing options: {missing}."
            )

    def get_rejection_reason(self, given: object) -> str:
        """Return why `given` is incorrect, or "" if it is correct."""
        words = re.findall(r"[^\s,]+", given) if isinstance(given, str) else given
        if isinstance(given, str) and (joined := re.fullmatch(r"\s*([A-Za-z])(\d+)\s*", given)):
            words = joined.groups()
        if given is ... or (isinstance(words, Sequence) and ... in words):
            return "Replace each ... with your answer."
        if not isinstance(words, Sequence) or len(words) != 2:
            return f"Give a choice and a reason, in the form {_ANSWER_FORMAT}, not {given!r:.80}."
        choices = {_normalize_option(key): key for key in self.choices}
        reasons = {_normalize_option(key): key for key in self.reasons}
        choice, reason = map(_normalize_option, words)
        if choice in reasons and reason in choices:
            choice, reason = reason, choice
        if choice not in choices:
            return f"{words[0]!r:.40} is not a choice. Choose from {', '.join(self.choices)}."
        if reason not in reasons:
            return f"{words[1]!r:.40} is not a reason. Choose from {', '.join(reasons)}."
        if choices[choice] != self.answer[0]:
            return f"Not ({choices[choice]}). {self.feedback[choices[choice]]}"
        if reasons[reason] != self.answer[1]:
            return (
                f"The choice is right, but not for reason {reason}. "
                + self.feedback[reasons[reason]]
            )
        return ""

    def render_markdown(self) -> str:
        choices = "\n".join(f"- **{key}**: {text}" for key, text in self.choices.items())
        reasons = "\n".join(f"- **{key}**: {text}" for key, text in self.reasons.items())
        return f"{self.prompt}\n\n{choices}\n\nBecause:\n\n{reasons}".strip()


@dataclass(frozen=True)
class Question(Exercise):
    """An exercise whose `parts` can be rendered as Markdown. A single part has the name ""."""

    parts: Mapping[str, Part] = field(default_factory=dict)

    def render_markdown(self) -> str:
        return "\n\n".join(
            f"**`{name}`**. {part.render_markdown()}" if name else part.render_markdown()
            for name, part in self.parts.items()
        )


def question(
    name: str,
    parts: Part | Mapping[str, Part],
    *,
    lesson: str,
    model_answer: str,
    points: int = 1,
    hints: Sequence[str] = (),
) -> Question:
    """Return an exercise whose answer is a pair such as `("b", 2)`, or a dict with a pair per part.

    `model_answer` is shown after a pass.
    """
    named = {"": parts} if isinstance(parts, Part) else dict(parts)

    def check_answer(load: Load) -> Iterator[Case]:
        if reason := _get_rejection_reason(named, load()):
            raise AssertionError(reason)
        yield from ()
        return model_answer  # type: ignore[return-value]

    return Question(name, check_answer, lesson, points, None, hints, parts=named)


def _get_rejection_reason(parts: Mapping[str, Part], given: object) -> str:
    if "" in parts:
        return parts[""].get_rejection_reason(given)
    if not isinstance(given, Mapping):
        first = next(iter(parts))
        return (
            f"Give a dict with an entry for each of {', '.join(parts)}, "
            f'in the form {{"{first}": {_ANSWER_FORMAT}, ...}}.'
        )
    answers = {_normalize_option(key): value for key, value in given.items()}
    if unknown_names := sorted(answers.keys() - set(map(_normalize_option, parts))):
        return f"{unknown_names[0]!r:.40} is not a part of this question: {', '.join(parts)}."
    reasons = {
        name: part.get_rejection_reason(answers[_normalize_option(name)])
        if _normalize_option(name) in answers
        else "It is missing."
        for name, part in parts.items()
    }
    return "\n".join(f"{name}: {text}" for name, text in reasons.items() if text)


def _normalize_option(key: object) -> str:
    return str(key).strip(" ().'\"").casefold()
