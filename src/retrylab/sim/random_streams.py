"""The seeded random generators of one run."""

from __future__ import annotations

import random
import sys
from functools import cached_property
from typing import Any


class RandomStreams:
    """Independent generators, so that a draw from one source does not shift another's values.

    Each is created at its first use, because seeding takes longer than a step.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @cached_property
    def module(self) -> random.Random:
        """Return the generator for the functions of the `random` module."""
        return random.Random(self._seed)

    @cached_property
    def system(self) -> random.Random:
        """Return the generator that replaces the operating system's entropy."""
        return random.Random(f"entropy {self._seed}")

    @cached_property
    def temporary_names(self) -> random.Random:
        return random.Random(f"tempfile {self._seed}")

    @cached_property
    def numpy(self) -> Any:
        """Return the `RandomState` for the functions of `numpy.random`."""
        numpy_random = sys.modules["numpy.random"]
        return numpy_random.RandomState(numpy_random.MT19937(abs(self._seed)))
