"""The names of the files and directories that `tempfile` creates during a run."""

from __future__ import annotations

import os
import random
import re
from pathlib import PurePath


def generate_temporary_name(generator: random.Random) -> str:
    """Return the random part of a temporary name, drawn from the seeded `generator`.

    The seeded prefix makes the order of the names repeatable, and the process ID separates
    concurrent searches. The name has the form of a digest, so step names mask it.
    """
    return f"{generator.getrandbits(32):08x}{os.getpid():08x}"


def has_own_temporary_name(path: PurePath) -> bool:
    """Return whether `path` contains a result of `generate_temporary_name` in this process."""
    return re.search(f"[0-9a-f]{{8}}{os.getpid():08x}", str(path)) is not None
