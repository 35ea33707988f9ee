"""Normalize filenames and people's names, so that they can be compared."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

__all__ = [
    "normalize_text",
    "is_generic_word",
    "fold_name",
    "extract_name_words",
    "strip_extensions",
    "strip_copy_number",
    "split_words",
]

_GENERIC_WORD = re.compile(
    r"(hw|homework|lab|assignment|ex|exercises?|lesson|week|part|project|p?set|ps|task|quiz|unit|v"
    r"|version|copy|of|final|late|new|old|fixed|draft|test|scratch|untitled|work|answers?"
    r"|solutions?|submissions?|notebook|main|helpers?|utils?|syllabus|instructions|handout|rubric"
    r"|spring|summer|fall|autumn|winter)\d*"
    r"|\d{1,2}|20\d\d([01]\d[0-3]\d)?"
)


def normalize_text(name: str) -> str:
    """Return `name` as valid NFC text. macOS decomposes accents, and a zip's names may be
    undecodable.
    """
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def strip_extensions(name: str) -> str:
    return re.sub(r"(?i)(\.(ipynb|py|json|txt|zip|rar|7z|tar|t?gz|pdf|html|docx?))+$", "", name)


def strip_copy_number(name: str) -> str:
    """Remove the number that Canvas or a browser appends to a repeated filename."""
    return re.sub(r"(-\d+| ?\(\d+\))+(?=\.\w+$)", "", name)


def split_words(name: str) -> list[str]:
    """Return the words of `name` in lower case, without the accents of Latin letters."""
    unaccented = re.sub("[\u0300-\u036f'’]", "", unicodedata.normalize("NFKD", name.casefold()))
    return "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in unaccented).split()


def fold_name(name: str) -> str:
    """Return `name` without case, accents, spaces or punctuation."""
    return "".join(split_words(name))


def is_generic_word(word: str, titles: Collection[str]) -> bool:
    """Return whether `word` is a generic filename word, and so not part of a person's name.

    The words of `titles`, which are the assignment's names, are also generic.
    """
    return bool(_GENERIC_WORD.fullmatch(word)) or word in _collect_title_words(tuple(titles))


@lru_cache
def _collect_title_words(titles: tuple[str, ...]) -> frozenset[str]:
    return frozenset(word for title in titles for word in split_words(title))


def extract_name_words(name: str, titles: Collection[str]) -> str:
    """Return the words of a filename that may be part of a person's name."""
    return " ".join(
        word for word in split_words(strip_extensions(name)) if not is_generic_word(word, titles)
    )
