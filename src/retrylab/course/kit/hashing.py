"""Per-process string hashing for simulated processes.

Python salts `hash(str)` differently in each real process. Simulated processes share one salt, which
would hide an answer's reliance on `hash`.
"""

import inspect
from typing import Any


def salt_hash(answer: Any, salt: object) -> None:
    """Shadow the built-in `hash` in the module of `answer` with one that depends on `salt`."""

    def compute_salted_hash(value: Any) -> int:
        return hash(value) if isinstance(value, int | float) else hash(f"{salt} {value!r}")

    getattr(inspect.unwrap(answer), "__globals__", {}).setdefault("hash", compute_salted_hash)
