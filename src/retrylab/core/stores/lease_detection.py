"""Detects lease deadlines that code stores as values instead of as key expiries."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_YEAR_SECONDS = 365 * 86400
_TIME_PATTERN = re.compile(
    r"(?<![\w.])(?P<unix>1\d{9})(?P<fraction>(?:\d{3}){0,3}|\.\d+)(?![\w.-])"
    r"|(?P<iso>20\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:\.\d+)?(?:[+-]\d\d:\d\d)?)"
    r"|'[+-]?(?P<amount>\d{1,9}) (?P<unit>second|minute|hour|day)"
)


def find_time_offsets(text: str, now: float) -> Iterator[float]:
    """Yield the offset from `now`, in seconds, of each Unix time, ISO time and SQL interval in
    `text`.
    """
    for match in _TIME_PATTERN.finditer(text):
        seconds = 0.0
        if match["unix"]:
            seconds = float(f"{match['unix']}.{match['fraction'].lstrip('.')}") - now
        elif match["iso"]:
            with suppress(ValueError):
                timestamp = datetime.fromisoformat(match["iso"])
                seconds = timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() - now
        else:
            seconds = int(match["amount"]) * _UNIT_SECONDS[match["unit"]]
        # An offset of at most 1 s is the current time after rounding.
        if 1 < abs(seconds) < _YEAR_SECONDS:
            yield seconds
