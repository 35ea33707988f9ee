"""The server's timer settings. The real timers are disabled, and the proxy runs them instead.

The value that a session sets is stored in a custom setting with the prefix "retrylab.", so that
`SET LOCAL`, `RESET` and rollbacks apply to it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

STATEMENT, LOCK, DEADLOCK = "statement_timeout", "lock_timeout", "deadlock_timeout"
IDLE_IN_TRANSACTION, IDLE_SESSION = "idle_in_transaction_session_timeout", "idle_session_timeout"
TRANSACTION = "transaction_timeout"
NAMES = (STATEMENT, LOCK, DEADLOCK, IDLE_IN_TRANSACTION, IDLE_SESSION, TRANSACTION)

_MAX_MILLISECONDS = 2**31 - 1
_UNIT_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1}
_DURATION = re.compile(r"\s*\+?((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*(d|h|min|s|ms|us|)\s*")
_OPTION = re.compile(r"(?:-c\s*|--)([\w-]+)=((?:\\.|\S)*)")


def parse_milliseconds(value: str) -> int | None:
    """Return the duration `value`, such as "2s", in milliseconds, or None if it is invalid."""
    match = _DURATION.fullmatch(value)
    if not match:
        return None
    factor = 0.001 if match[2] == "us" else _UNIT_MILLISECONDS.get(match[2], 1)
    milliseconds = round(float(match[1]) * factor)
    return milliseconds if milliseconds <= _MAX_MILLISECONDS else None


def format_milliseconds(milliseconds: int) -> str:
    """Format `milliseconds` as `SHOW` does, in the largest unit that divides it."""
    for unit, factor in _UNIT_MILLISECONDS.items():
        if milliseconds and milliseconds % factor == 0:
            return f"{milliseconds // factor}{unit}"
    return "0"


def redirect_startup_timers(
    parameters: Mapping[str, str], defaults: Mapping[str, int], is_superuser: bool
) -> tuple[dict[str, str], dict[str, int]]:
    """Return the startup `parameters` with the real timers disabled, and the session's timeouts.

    `defaults` has the server's value of each timer. All timeouts are in milliseconds.
    """
    requested = {
        name.lower().replace("-", "_"): value.replace("\\", "")
        for name, value in _OPTION.findall(parameters.get("options", ""))
    }
    requested |= {name.lower(): value for name, value in parameters.items()}
    redirected, timeouts = dict(parameters), {}
    for name, default in defaults.items():
        milliseconds = parse_milliseconds(requested.get(name, str(default)))
        if milliseconds is None:  # The server will reject it.
            continue
        timeouts[name] = milliseconds
        redirected[f"retrylab.{name}"] = format_milliseconds(milliseconds)
        if name != DEADLOCK:
            redirected[name] = "0"
        elif is_superuser:
            redirected[name] = str(_MAX_MILLISECONDS)
    return redirected, timeouts
