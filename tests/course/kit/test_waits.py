import asyncio
import time

import pytest

from retrylab import run
from retrylab.course.kit.waits import DAY, sleep_until_before_midnight, wait_for_result


def test_wait_for_result_times_out_when_call_swallows_cancellation():
    async def swallow_cancellation():
        for _ in range(1000):
            try:
                await asyncio.sleep(1)
            except asyncio.CancelledError:
                continue

    result = run(
        lambda world: wait_for_result(world, swallow_cancellation(), timeout=90, advice="Let go.")
    )
    assert result.message == "The call was still running after 90 s. Let go."


def test_wait_for_result_returns_custom_error_and_raises_programming_error():
    class SessionLost(KeyError):
        pass

    async def raise_after_6_seconds(error_class):
        await asyncio.sleep(6)
        raise error_class

    call_result = run(
        lambda world: wait_for_result(world, raise_after_6_seconds(SessionLost))
    ).value
    assert call_result.describe_giving_up("pay", 3) == (
        "pay gave up too soon: it raised SessionLost after 3 attempts in 6 s."
    )
    assert (
        run(lambda world: wait_for_result(world, raise_after_6_seconds(KeyError))).error
        == "KeyError"
    )


def test_sleep_until_before_midnight_uses_wall_clock():
    async def measure_time_of_day(world):
        await sleep_until_before_midnight(1.5)
        return time.time() % DAY

    assert run(measure_time_of_day).value == pytest.approx(DAY - 1.5)
