"""Installation of Python audit hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def install_audit_hook(hook: Callable[[str, tuple[Any, ...]], None]) -> None:
    """Install `hook`, at most once per process.

    An audit hook cannot be removed and adds overhead to every audited call. Install it only when
    it is first needed, and make it return early while it is inactive.
    """
    sys.addaudithook(hook)
