"""Unsupported operations give no verdict, with the user's line. Bugs are still reported."""

import asyncio
import concurrent.futures
import inspect
import socket
import threading
import time
import uuid
import warnings

import httpx
import pytest
from starlette.responses import Response

import retrylab
from retrylab.core.execution import watchdog


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(int).result()  # Start the pool's thread before the run.
        yield pool


async def request_real_server(world, address, pool):
    await httpx.AsyncClient(trust_env=False).get("http://{}:{}".format(*address))  # here


async def connect_socket_in_thread(world, address, pool):
    await asyncio.to_thread(socket.create_connection, address)  # here


async def connect_and_suppress_error(world, address, pool):
    try:
        await asyncio.open_connection(*address)  # here
    except BaseException:
        return


async def request_unknown_service(world, address, pool):
    await asyncio.wait_for(world.client("bank").get("/"), 5)  # here


async def start_subprocess(world, address, pool):
    await asyncio.create_subprocess_shell("true")  # here


async def add_loop_reader(world, address, pool):
    asyncio.get_running_loop().add_reader(0, print)  # here


async def send_unsupported_redis_command(world, address, pool):
    await world.redis.execute_command("FT.SEARCH", "index", "word")  # here


async def subscribe_with_blocking_client(world, address, pool):
    await asyncio.to_thread(world.blocking_redis().pubsub().subscribe, "news")  # here


async def await_preexisting_pool(world, address, pool):
    await asyncio.wrap_future(pool.submit(int))  # here


async def wait_for_timer_thread(world, address, pool):
    done, loop = asyncio.Event(), asyncio.get_running_loop()
    threading.Timer(0.2, loop.call_soon_threadsafe, [done.set]).start()  # here
    await asyncio.wait_for(done.wait(), 60)


async def run_second_loop(world, address, pool):
    def run_in_thread():
        with asyncio.Runner() as runner:
            runner.run(asyncio.sleep(1))  # here

    await asyncio.to_thread(run_in_thread)


async def poll_in_thread(world, address, pool):
    def run_in_thread():
        while not world.now: time.sleep(1)  # here  # fmt: skip  # noqa: E701

    await asyncio.to_thread(run_in_thread)


UNSUPPORTED_OPERATIONS = [
    request_real_server,
    connect_socket_in_thread,
    connect_and_suppress_error,
    request_unknown_service,
    start_subprocess,
    add_loop_reader,
    send_unsupported_redis_command,
    subscribe_with_blocking_client,
    await_preexisting_pool,
    wait_for_timer_thread,
    run_second_loop,
    poll_in_thread,
]


@pytest.mark.parametrize("operation", UNSUPPORTED_OPERATIONS)
def test_unsupported_operation_gives_no_verdict_with_source_line(
    operation, address, pool, monkeypatch
):
    if operation is poll_in_thread:
        monkeypatch.setattr(watchdog, "CPU_TIMEOUT_SECONDS", 0.1)
    lines, first = inspect.getsourcelines(operation)
    line = first + next(n for n, text in enumerate(lines) if "# here" in text)
    run = retrylab.run(lambda world: operation(world, address, pool), "crash at shop return")
    assert (run.status, run.ok) == ("no verdict", False)
    assert f"test_limits.py, line {line})" in run.message


def test_step_limit_cause_is_budget_for_progress_and_endless_for_failed_retries():
    def run_posts(status):
        async def scenario(world):
            world.serve("shop", lambda process: Response(status_code=status))
            for _ in range(1000):
                await world.client("shop").post("/", json=str(uuid.uuid4()))

        return retrylab.run(scenario, max_steps=100)

    assert (run_posts(201).status, run_posts(201).cause) == ("no verdict", "budget")
    assert (run_posts(503).status, run_posts(503).cause) == ("broke", "endless")


@pytest.mark.parametrize(("key", "cause"), [(str, "budget"), (lambda n: "done", "endless")])
def test_step_limit_cause_accounts_for_scenario_redis_commands(key, cause):
    async def scenario(world):
        for number in range(1000):
            await world.redis.set(key(number), 1)

    assert retrylab.run(scenario, max_steps=100).cause == cause


def test_unjoined_real_thread_gives_no_verdict():
    stop = threading.Event()

    async def scenario(world):
        threading.Thread(target=stop.wait).start()
        await asyncio.sleep(1)

    try:
        result = retrylab.explore(scenario)
    finally:
        stop.set()
    assert result.status == "no verdict" and "(in scenario" in result.message


def test_submit_is_rejected_if_executor_thread_predates_run():
    calls = []

    async def scenario(world):
        executor.submit(calls.append, "charge").result()

    with concurrent.futures.ThreadPoolExecutor() as executor:
        executor.submit(int).result()
        assert retrylab.run(scenario).status == "no verdict"
        executor.submit(calls.append, "after the run")
    assert calls == ["after the run"]


def test_violation_is_reported_if_real_thread_was_joined():
    async def scenario(world):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(int)
        raise retrylab.Violation("Ada paid twice.")

    assert retrylab.run(scenario).status == "broke"


@pytest.mark.parametrize("error", [asyncio.CancelledError, pytest.fail.Exception])
@pytest.mark.parametrize("awaited", [True, False])
def test_job_raising_base_exception_is_reported_as_exception(error, awaited):
    async def main(process):
        raise error

    async def scenario(world):
        job = world.spawn("agent", main)
        await (job if awaited else world.settle())

    run = retrylab.run(scenario)
    assert (run.cause, run.error) == ("exception", error.__name__)
    assert "(in main, test_limits.py" in run.message


def test_job_cancelled_before_start_is_reported_as_cancelled():
    async def scenario(world):
        job = world.spawn("agent", lambda process: asyncio.sleep(1))
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await job

    assert retrylab.run(scenario).message.startswith("CancelledError: agent was cancelled.")


def test_deadlock_message_names_awaited_killed_job():
    async def scenario(world):
        job = world.spawn("agent", lambda process: asyncio.sleep(1))
        job.kill(restart=False)
        await job

    assert (
        "agent, which was killed without a restart (in scenario" in retrylab.run(scenario).message
    )


def test_task_factory_and_exception_handler_are_per_process():
    task_names, handled_errors = [], []

    def create_task(loop, coroutine, **options):
        task_names.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def main(process):
        loop = asyncio.get_running_loop()
        loop.set_task_factory(create_task)
        loop.set_exception_handler(
            lambda loop, context: handled_errors.append(context["exception"])
        )
        loop.call_soon(int, "x")
        await asyncio.create_task(process.step("work"))

    async def scenario(world):
        await world.spawn("agent", main)
        await asyncio.create_task(asyncio.sleep(1))

    assert retrylab.run(scenario).ok
    assert task_names == ["step"] and [type(error) for error in handled_errors] == [ValueError]


def test_explore_shows_each_warning_once():
    async def main(process):
        warnings.warn("The key is missing.", stacklevel=1)
        await process.effect("mail")

    with pytest.warns(UserWarning, match="key is missing") as caught_warnings:
        assert retrylab.explore(lambda world: world.spawn("agent", main)).schedules > 1
    assert [warning.filename for warning in caught_warnings] == [__file__]
