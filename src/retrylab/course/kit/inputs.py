"""Edge-case inputs for checks. Generated values are seeded, so they are equal in all processes."""

from __future__ import annotations

import copy
import random
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)

FALSY_VALUES: tuple[Any, ...] = (0, "", False, [], {}, 0.0)
"""Values other than None that `if value:` mistakes for a missing value."""

SEPARATORS = (":", "|", "/", "-", "_", ".", ",", " ", "")

_STRING_FRAGMENTS = (
    *":|/-_.,;=&?#%+*'\"\\{}[] ",
    "é",
    "ß",
    "日本",
    "🙂",
    "0",
    "null",
    "None",
    "Ab",
    "aB",
)


def generate_strings(count: int, seed: int = 0) -> list[str]:
    """Return `count` distinct strings with separators, quotes and non-ASCII characters.

    The first string is 200 characters long.
    """
    rng = random.Random(seed)
    strings = {"".join(rng.choices("abc123", k=200)): None}
    while len(strings) < count:
        strings[f"a{''.join(rng.choices(_STRING_FRAGMENTS, k=rng.randint(2, 6)))}z"] = None
    return list(strings)[:count]


def make_similar_strings() -> list[str]:
    """Return distinct strings that collide when lowercased, truncated or stripped of punctuation.

    Each string is a valid HTTP header value.
    """
    return ["k1", "K1", "k-1", "k_1", "k:1", "k.1", "k01", "k" * 100 + "1", "k" * 100 + "2"]


def make_ambiguous_pairs() -> list[tuple[tuple[str, str], tuple[str, str]]]:
    """Return, for each of `SEPARATORS`, two different pairs that it joins into the same string."""
    return [
        ((f"a{separator}b", f"c{n}"), ("a", f"b{separator}c{n}"))
        for n, separator in enumerate(SEPARATORS)
    ]


def generate_json_values(count: int) -> list[Any]:
    """Return `count` JSON values: `FALSY_VALUES` first, then random nested lists and dicts."""
    rng = random.Random(0)
    strings = generate_strings(12)[1:]
    leaves = [None, True, -1, 2**53 + 1, 0.1, *FALSY_VALUES, *strings]

    def generate_value(depth: int) -> Any:
        shape = rng.choice((list, dict, None)) if depth else None
        if shape is list:
            return [generate_value(depth - 1) for _ in range(rng.randint(1, 3))]
        if shape is dict:
            keys = rng.sample(strings, rng.randint(1, 3))
            return {key: generate_value(depth - 1) for key in keys}
        return rng.choice(leaves)

    nested_values = [generate_value(2) for _ in range(count)]
    return copy.deepcopy([*FALSY_VALUES, *nested_values][:count])


def list_error_classes(base: type[E]) -> list[type[E]]:
    """Return `base` and all of its subclasses that the same library defines.

    Classes that have subclasses come last, because the library raises only the leaf classes.
    """
    library = base.__module__.partition(".")[0]
    classes = {base}
    for subclass in base.__subclasses__():
        if subclass.__module__.partition(".")[0] == library:
            classes.update(list_error_classes(subclass))
    return sorted(classes, key=lambda kind: (bool(kind.__subclasses__()), kind.__name__))
