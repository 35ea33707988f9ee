"""Diagnosis of runs that never finish, deadlock, omit an `await` or misuse the API."""

import asyncio
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from starlette.responses import Response

import retrylab
from retrylab.core.execution import watchdog


async def empty_response_app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})


def test_run_reports_endless_retry_behind_bare_except_and_interpreter_exits():
    program = textwrap.dedent("""
        import asyncio, gc, retrylab

        async def scenario(world):
            world.serve("shop", lambda process: lambda *args: asyncio.sleep(0))
            client = world.client("shop")
            while True:
                try:
                    await client.post("/charges")
                    await asyncio.sleep(1)
                except:
                    pass

        for _ in range(2):
            print(retrylab.run(scenario, max_steps=100).message)
            gc.collect()
    """)
    completed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    first, second = completed.stdout.splitlines()
    assert first == second and "never finishes" in first and "POST /charges" in first
    assert (completed.returncode, completed.stderr) == (0, "")


@pytest.mark.parametrize("sleep_seconds", [0, 1])
def test_run_reports_sleep_only_loop_as_endless(sleep_seconds):
    async def scenario(world):
        while True:
            await asyncio.sleep(sleep_seconds)

    assert retrylab.run(scenario, max_steps=100).cause == "endless"


def test_watchdog_aborts_busy_loop_behind_bare_except(monkeypatch):
    monkeypatch.setattr(watchdog, "CPU_TIMEOUT_SECONDS", 0.2)

    async def scenario(world):
        while True:
            try:  # noqa: SIM105
                time.monotonic()
            except:  # noqa: E722
                pass

    run = retrylab.run(scenario)
    assert run.cause == "spin" and "in scenario, test_diagnosis.py" in run.message


def test_clock_advances_during_sleep_zero_polling():
    async def scenario(world):
        task = asyncio.create_task(asyncio.sleep(5))
        while not task.done():
            await asyncio.sleep(0)

    assert retrylab.run(scenario).ok


def test_run_reports_deadlock_on_lock_and_on_request_without_timeout():
    async def acquire_lock_twice(world):
        async with (lock := asyncio.Lock()), lock:
            pass

    async def request_without_timeout(world):
        world.serve("shop", lambda process: empty_response_app)
        await world.client("shop", timeout=None).get("/")

    run = retrylab.run(acquire_lock_twice)
    assert run.cause == "deadlock" and "Deadlock" in run.message
    assert (
        "Give the request a timeout"
        in retrylab.explore(request_without_timeout, faults=["drop-request"]).message
    )


def test_sigint_interrupts_explore_despite_bare_except_and_restores_handler(
    default_sigint_handler,
):
    async def scenario(world):
        while True:
            try:
                if not world.now:
                    signal.raise_signal(signal.SIGINT)
            except:  # noqa: E722
                pass
            await asyncio.sleep(1)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        retrylab.explore(scenario)
    assert signal.getsignal(signal.SIGINT) == handler
    assert retrylab.run(lambda world: asyncio.sleep(1)).ok


def test_missing_await_hint_names_the_call():
    async def scenario(world):
        world.serve("shop", lambda process: empty_response_app)
        response = world.client("shop").get("/")
        return response.status_code

    assert "`await` is missing before `client.get(...)`" in retrylab.run(scenario).message


@pytest.mark.parametrize(
    ("scenario", "expected_text"),
    [
        (lambda world: None, "must be an `async def`"),
        (lambda world: world.client("nowhere").get("/"), "no service named 'nowhere'"),
        (lambda world: world.serve("my shop", lambda process: empty_response_app), "no whitespace"),
        (lambda world: retrylab.run(lambda inner: None), "inside a scenario"),
        (lambda world: sys.exit(3), "sys.exit"),
    ],
)
def test_run_message_describes_api_misuse(scenario, expected_text):
    assert expected_text in retrylab.run(scenario).message


def test_run_fails_when_unawaited_job_raises():
    async def scenario(world):
        async def main(process):
            raise KeyError("worker")

        world.spawn("worker", main)
        await world.settle()

    assert retrylab.run(scenario).error == "KeyError"


def test_run_succeeds_under_cprofile():
    program = (
        "import asyncio, cProfile, retrylab\n"
        "for _ in range(2):\n"
        "    cProfile.Profile().runcall(retrylab.run, lambda world: asyncio.sleep(1))"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_misuse_message_includes_location_in_child_task():
    async def scenario(world):
        async def sleep_blocking():
            time.sleep(1)

        await asyncio.wait([asyncio.create_task(sleep_blocking())])

    assert "(in sleep_blocking, test_diagnosis.py, line" in retrylab.run(scenario).message


def test_run_reports_violation_raised_inside_task_group():
    async def scenario(world):
        async with asyncio.TaskGroup():
            raise retrylab.Violation("Ada paid twice.")

    run = retrylab.run(scenario)
    assert (run.cause, run.message) == ("violation", "Ada paid twice.")


def test_missing_await_hint_quotes_only_the_line_that_lacks_await():
    async def omit_await_in_scenario(world):
        world.redis.set("seat", "Ada")
        raise KeyError

    async def reserve_seat(redis):
        result = redis.set("seat", "Ada")
        return result is None

    async def omit_await_in_helper(world):
        assert await reserve_seat(world.connect_redis())

    message = retrylab.run(omit_await_in_scenario).message
    assert """before `redis.set(...)` in `world.redis.set("seat", "Ada")`, so""" in message
    assert "is missing before a call to Redis, so" in retrylab.run(omit_await_in_helper).message


def test_run_message_includes_response_body_of_http_status_error():
    async def scenario(world):
        world.serve("shop", lambda process: Response("Send\n cents.", 400))
        (await world.client("shop").get("/")).raise_for_status()

    assert "Response body: Send cents." in retrylab.run(scenario).message
