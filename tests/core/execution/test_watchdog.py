import contextlib
import subprocess
import sys
import threading
import time

import pytest

import retrylab
from retrylab.core.execution.frames import format_user_location
from retrylab.core.execution.watchdog import Watchdog


def loop_forever():
    while True:
        pass


def loop_with_bare_except():
    while True:
        try:  # noqa: SIM105
            loop_forever()
        except:  # noqa: E722
            pass


def loop_with_nested_handlers():
    while True:
        with contextlib.suppress(BaseException):
            while True:
                try:
                    loop_with_bare_except()
                except BaseException:
                    continue


def consume_cpu(seconds):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass


@pytest.mark.parametrize("spin", [loop_forever, loop_with_bare_except, loop_with_nested_handlers])
def test_watchdog_aborts_infinite_loop_that_catches_base_exception(spin):
    before, cleanup_calls = (sys.gettrace(), threading.active_count()), []
    with Watchdog(0.05) as watchdog:
        try:
            spin()
        finally:
            cleanup_calls.append(True)
    assert format_user_location(watchdog.frames).startswith(" (in loop_forever, test_watchdog.py")
    assert cleanup_calls and (sys.gettrace(), threading.active_count()) == before


def test_watchdog_does_not_count_sleep_time():
    with Watchdog(0.05) as watchdog:
        time.sleep(0.5)
    assert not watchdog.frames


@pytest.mark.skipif(
    not hasattr(time, "pthread_getcpuclockid"), reason="requires a per-thread CPU clock"
)
def test_watchdog_does_not_count_cpu_time_of_other_threads():
    other = threading.Thread(target=consume_cpu, args=[0.5])
    with Watchdog(0.05) as watchdog:
        other.start()
        other.join()
    assert not watchdog.frames


def test_watchdog_does_not_count_time_under_nested_simulation_watchdog():
    async def scenario(world):
        consume_cpu(0.6)

    run = retrylab.run
    with Watchdog(0.2) as watchdog:
        assert run(scenario).ok
    assert not watchdog.frames


def test_watchdog_propagates_exception_from_block():
    with pytest.raises(KeyError), Watchdog():
        raise KeyError


STACK_READER_SCRIPT = """
import gc, threading, time
from retrylab.core.execution.frames import get_thread_stack

class CyclicGarbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0001)

def recurse(n):
    return recurse(n - 1) if n else time.sleep(0)

def recurse_forever():
    while True:
        for n in range(0, 400, 37):
            recurse(n)

gc.set_threshold(20)
(thread := threading.Thread(target=recurse_forever, daemon=True)).start()
for _ in range(2000):
    CyclicGarbage()
    get_thread_stack(thread.ident)
"""


def test_get_thread_stack_does_not_crash_when_finalizer_releases_gil():
    assert subprocess.run([sys.executable, "-c", STACK_READER_SCRIPT], timeout=120).returncode == 0
