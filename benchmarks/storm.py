"""Measure how the retry storm's CPU time grows with its clients. browser.py times its repaint."""

import time
from collections.abc import Iterator
from statistics import median

from measuring import Row, print_table

from retrylab.course.lesson03 import storm
from retrylab.retry import Backoff

ROUNDS = 5
CLIENTS = (1000, 2000, 4000, 8000)


def measure_storm_ms(clients: int) -> float:
    """Return the CPU milliseconds of one storm. Capacity scales with `clients` to keep the load."""
    start_time = time.process_time()
    result = storm(clients=clients, capacity=0.15 * clients, backoff=Backoff(first=1))
    assert result.recovery is None, (
        f"Expected a storm that never recovers, got recovery={result.recovery}."
    )
    return (time.process_time() - start_time) * 1000


def run_benchmark() -> Iterator[Row]:
    rounds = [[measure_storm_ms(clients) for clients in CLIENTS] for _ in range(ROUNDS)]
    costs = list(map(median, zip(*rounds, strict=True)))
    growth = (costs[-1] / CLIENTS[-1]) / (costs[0] / CLIENTS[0])
    yield Row(
        f"The storm with {' / '.join(f'{clients:,}' for clients in CLIENTS)} clients",
        f"{' / '.join(f'{ms:.0f}' for ms in costs)} ms: {growth:.2f}× per client",
    )


if __name__ == "__main__":
    print_table(run_benchmark())
