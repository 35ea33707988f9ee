"""Compare the CPU time of a call through `retry()` to tenacity's and stamina's decorators."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from statistics import median

import httpx
import stamina
import tenacity
from measuring import Row, print_table

from retrylab.retry import Backoff, retry

ROUNDS, CALL_COUNT = 9, 500
MAX_ATTEMPTS, DEADLINE = 6, 60


def create_callers(send_request) -> list:
    """Wrap `send_request` in each library, with the same limits and no delay between attempts."""
    backoff = Backoff(first=0, cap=0)
    tenacity_decorator = tenacity.retry(
        retry=tenacity.retry_if_exception_type(httpx.TransportError),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS) | tenacity.stop_after_delay(DEADLINE),
        wait=tenacity.wait_random_exponential(max=0),
    )
    stamina_decorator = stamina.retry(
        on=httpx.TransportError,
        attempts=MAX_ATTEMPTS,
        timeout=DEADLINE,
        wait_initial=0,
        wait_jitter=0,
    )
    limits = {"attempts": MAX_ATTEMPTS, "deadline": DEADLINE}
    return [
        partial(retry, send_request, kind="read", backoff=backoff, **limits),
        tenacity_decorator(send_request),
        stamina_decorator(send_request),
    ]


async def measure_call_microseconds(call) -> float:
    start_time = time.process_time()
    for _ in range(CALL_COUNT):
        assert await call() == "ok"
    return (time.process_time() - start_time) / CALL_COUNT * 1e6


async def compare_libraries(failure_count: int) -> str:
    """Return each library's median cost of a call that succeeds after `failure_count` failures."""
    should_fail = cycle([True] * failure_count + [False])

    async def send_request():
        if next(should_fail):
            raise httpx.ConnectError("Connection refused")
        return "ok"

    callers = create_callers(send_request)
    rounds = [[await measure_call_microseconds(call) for call in callers] for _ in range(ROUNDS)]
    costs = map(median, zip(*rounds, strict=True))
    return "{:.0f} µs against tenacity's {:.0f} and stamina's {:.0f}".format(*costs)


def run_benchmark() -> Iterator[Row]:
    stamina.instrumentation.set_on_retry_hooks([])  # The others log nothing by default.
    yield Row("`retry()`, success at once", asyncio.run(compare_libraries(0)))
    yield Row("`retry()`, success after three failures", asyncio.run(compare_libraries(3)))


if __name__ == "__main__":
    print_table(run_benchmark())
