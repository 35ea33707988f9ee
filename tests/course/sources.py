"""Helpers for deriving wrong answers from the source code of correct ones."""


def replace_in_source(source, old, new):
    """Return `source` with every `old` replaced by `new`. Fail if `old` does not occur."""
    assert old in source, f"{old!r} does not occur in the source"
    return source.replace(old, new)
