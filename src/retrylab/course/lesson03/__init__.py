"""Lesson 03: retryable errors, backoff and retry budgets.

A discrete-event simulation of many retrying clients and one server with limited capacity.

It uses no HTTP, which keeps 1,000 clients fast. The backoff and the budget are the same objects
that `retry` uses.
"""

from __future__ import annotations

import heapq
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from retrylab.retry import Backoff

__all__ = ["Storm", "storm"]

DURATION_SECONDS = 90
OUTAGE_START = 10
TIMEOUT = 2
NO_BACKOFF = Backoff(first=0)
MEAN_CALL_INTERVAL = 10
"""Mean seconds between one client's calls, whether or not its earlier calls have finished."""


class RetryBudget(Protocol):
    def earn(self) -> None: ...
    def spend(self) -> bool: ...


@dataclass(frozen=True)
class Storm:
    """Per-second counts of one simulation. A call is counted in the second in which it started."""

    capacity: float
    outage: tuple[int, int]
    calls: list[int]
    attempts: list[int]
    succeeded: list[int]
    answered: list[int]
    """Successful calls, counted instead in the second in which the server processed them."""

    @property
    def recovery(self) -> int | None:
        """Seconds from the outage's end until the success rate stays at 95% or more, or None."""
        degraded_seconds = [
            t for t in range(DURATION_SECONDS) if self.succeeded[t] < 0.95 * self.calls[t]
        ]
        if degraded_seconds and degraded_seconds[-1] >= DURATION_SECONDS - 5:
            return None
        return max(0, degraded_seconds[-1] + 1 - self.outage[1]) if degraded_seconds else 0

    def __str__(self) -> str:
        calls = max(1, sum(self.calls))
        recovery_text = f"recovered in {self.recovery} s"
        if self.succeeded == self.calls:
            recovery_text = "none failed"
        elif self.recovery is None:
            recovery_text = f"still down at {DURATION_SECONDS} s"
        return (
            f"{sum(self.succeeded) / calls:.0%} of calls succeeded, "
            f"{sum(self.attempts) / calls:.2f} attempts per call, {recovery_text}"
        )


def storm(
    *,
    clients: int = 1000,
    capacity: float = 150,
    outage: int = 5,
    attempts: int = 4,
    backoff: Backoff = NO_BACKOFF,
    budget: RetryBudget | None = None,
    max_queue: int | None = None,
    seed: int = 0,
) -> Storm:
    """Simulate a server that handles `capacity` attempts per second and stalls `outage` seconds.

    The server processes its queue in order, and cannot detect that a caller has timed out. With
    `max_queue`, it rejects attempts at no cost while that many are queued. All clients share
    `budget`.
    """
    if clients < 1 or capacity <= 0 or attempts < 1 or outage < 0:
        raise ValueError(
            "clients, capacity and attempts must be positive and outage must be non-negative, got "
            f"{clients=}, {capacity=}, {attempts=}, {outage=}."
        )
    # Separate generators, so that every retry policy gets the same call arrivals.
    arrivals, jitter = random.Random(seed), random.Random(seed + 1)
    outage_end = OUTAGE_START + outage
    result = Storm(
        capacity, (OUTAGE_START, outage_end), *([0] * DURATION_SECONDS for _ in range(4))
    )
    server_free_at = 0.0

    def send_attempt(now: float) -> tuple[bool, float]:
        """Return whether an attempt sent at `now` succeeds, and the time of its outcome."""
        nonlocal server_free_at
        if now < DURATION_SECONDS:
            result.attempts[int(now)] += 1
        start = max(now, server_free_at)
        if OUTAGE_START <= start < outage_end:
            start = outage_end
        working_from = outage_end if OUTAGE_START <= now < outage_end else now
        if max_queue is not None and (start - working_from) * capacity >= max_queue:
            return False, now
        server_free_at = start + 1 / capacity
        if server_free_at > now + TIMEOUT:
            return False, now + TIMEOUT
        if start < DURATION_SECONDS:
            result.answered[int(start)] += 1
        return True, server_free_at

    def simulate_call(start_time: float) -> Iterator[float]:
        """Simulate one call and its retries, yielding each time at which to resume."""
        result.calls[int(start_time)] += 1
        if budget is not None:
            budget.earn()
        now, waits = start_time, backoff.waits(jitter)
        for attempt in range(1, attempts + 1):
            ok, now = send_attempt(now)
            if ok:
                result.succeeded[int(start_time)] += 1
            if ok or attempt == attempts:
                return
            if budget is not None:
                yield now
                if not budget.spend():
                    return
            now += next(waits)
            yield now

    pending: list[tuple[float, int, Iterator[float]]] = []

    def run_events_until(limit: float) -> None:
        while pending and pending[0][0] <= limit:
            _, call_number, call_steps = heapq.heappop(pending)
            wake_time = next(call_steps, None)
            if wake_time is not None:
                heapq.heappush(pending, (wake_time, call_number, call_steps))

    arrival_rate = clients / MEAN_CALL_INTERVAL
    call_number = 0
    now = arrivals.expovariate(arrival_rate)
    while now < DURATION_SECONDS:
        call_number += 1
        heapq.heappush(pending, (now, call_number, simulate_call(now)))
        run_events_until(now)
        now += arrivals.expovariate(arrival_rate)
    run_events_until(float("inf"))
    return result
