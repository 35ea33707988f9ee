"""Tests of per-process threads, locks, event loops and host state in import-string apps."""

import asyncio
import atexit
import logging
import textwrap
import threading
from typing import NamedTuple

import pytest
from starlette.responses import Response

import retrylab

MODULE_HEADER = """
import asyncio, concurrent.futures as cf, logging, multiprocessing, os, queue, socket
import subprocess, threading, time
import redis, requests

def charge_card(key="k"):
    headers = {"Key": key} if os.getenv("SEND_IDEMPOTENCY_KEY") else {}
    requests.post("http://bank/", headers=headers, timeout=1)
"""


def make_bank(process):
    seen_keys = set()

    async def app(scope, receive, send):
        if scope["type"] == "http":
            key = dict(scope["headers"]).get(b"key") or object()
            if key not in seen_keys:
                seen_keys.add(key)
                await process.effect("charge")
            await Response()(scope, receive, send)

    return app


@pytest.fixture
def module_writer(project_writer):
    """Provide a function that writes `MODULE_HEADER` and `source` to shop.py and returns its
    directory.
    """

    def write_module(source):
        return project_writer({"shop.py": MODULE_HEADER + textwrap.dedent(source)})

    return write_module


class JobResult(NamedTuple):
    return_value: object
    end_time: float
    charge_count: int


def make_job_scenario(**env):
    """Return a scenario that runs `shop:main` with environment `env` and returns a `JobResult`."""

    async def scenario(world):
        world.serve("bank", make_bank, faults=[])
        return_value = await world.spawn("job", "shop:main", env=env)
        return JobResult(return_value, world.now, len(world.effects("charge")))

    return scenario


CONCURRENCY_PATTERNS = {
    "thread that outlives main": "def main(): threading.Timer(30, charge_card).start()",
    "unclosed thread pool": "pool = cf.ThreadPoolExecutor()\ndef main(): pool.submit(charge_card)",
    "awaited future": """
        async def main():
            with cf.ThreadPoolExecutor() as pool:
                await asyncio.wrap_future(pool.submit(charge_card))
        """,
    "daemon thread consuming a queue": """
        orders = queue.Queue()
        def consume_orders():
            while True:
                try:
                    charge_card(orders.get())
                    orders.task_done()
                except:
                    time.sleep(1)
        threading.Thread(target=consume_orders, daemon=True).start()
        def main():
            orders.put("k")
            orders.join()
        """,
    "event loop in a thread while the main loop is blocked": """
        def main():
            async def block_main_loop():
                cf.ThreadPoolExecutor().submit(asyncio.run, asyncio.to_thread(charge_card)).result()
            assert threading.current_thread() is threading.main_thread()
            asyncio.run(block_main_loop())
        """,
    "background event loop": """
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        async def main():
            asyncio.run_coroutine_threadsafe(asyncio.to_thread(charge_card), loop).result()
        """,
    "event loop at import time": "asyncio.run(asyncio.to_thread(charge_card))\ndef main(): pass",
    "manually managed event loop": """
        def main():
            loop = asyncio.new_event_loop()
            loop.run_until_complete(asyncio.to_thread(charge_card))
            loop.close()
        """,
}


@pytest.mark.parametrize("pattern", CONCURRENCY_PATTERNS)
def test_explore_covers_steps_executed_by_threads(pattern, module_writer):
    module_writer(CONCURRENCY_PATTERNS[pattern])

    async def scenario(world, **env):
        job_result = await make_job_scenario(**env)(world)
        assert job_result.charge_count == 1

    initial_thread_count = threading.active_count()
    assert str(retrylab.explore(scenario, 1).counterexample.plan) == "crash at job return #1"
    fixed_result = retrylab.explore(lambda world: scenario(world, SEND_IDEMPOTENCY_KEY="1"), 1)
    assert fixed_result.ok, fixed_result
    assert "thread" not in fixed_result.message, fixed_result
    assert threading.active_count() == initial_thread_count


def test_threading_and_queue_timeouts_use_virtual_time(module_writer):
    module_writer("""
        def main():
            assert not threading.Event().wait(100)
            assert not threading.Semaphore(0).acquire(timeout=100)
            for queue_class in (queue.Queue, queue.SimpleQueue):
                try:
                    queue_class().get(timeout=100)
                except queue.Empty:
                    pass
            thread = threading.Thread(target=time.sleep, args=[200])
            thread.start()
            thread.join(100)
            was_alive = thread.is_alive()
            thread.join()
            return was_alive, thread.is_alive(), thread.daemon
        """)
    assert retrylab.run(make_job_scenario()).value == ((True, False, False), 600, 0)


@pytest.mark.parametrize(
    ("lock_expression", "expected_charges"),
    [("Lock()", 1), ("RLock()", 1), ("Condition()", 1), ("Semaphore(2)", 2)],
)
def test_wsgi_requests_interleave_during_sleep_unless_serialized_by_lock(
    lock_expression, expected_charges, module_writer
):
    module_writer(f"""
        lock = threading.{lock_expression}
        charges = []
        def app(environ, start_response):
            with lock:
                if not charges:
                    time.sleep(1)
                    charges.append(1)
                    charge_card()
            start_response("200 OK", [])
            return []
        """)

    async def scenario(world):
        world.serve("bank", make_bank)
        world.serve("shop", "shop:app")
        await asyncio.gather(*(world.client("shop").post("/") for _ in range(2)))

    run = retrylab.run(scenario)
    assert run.ok, run
    assert len(run.effects("charge")) == expected_charges


def test_library_lock_is_per_process_and_released_by_crash(module_writer):
    module_writer("""
        def main():
            with logging._lock:
                time.sleep(1)
                charge_card()
        """)

    async def scenario(world):
        world.serve("bank", make_bank)
        await asyncio.gather(world.spawn("a", "shop:main"), world.spawn("b", "shop:main"))

    run = retrylab.run(scenario, "crash at a call bank POST /")
    assert run.ok, run
    assert [effect.time for effect in run.effects()] == [1.01, 2.11]


def test_thread_event_loop_has_only_its_own_tasks(module_writer):
    module_writer("""
        async def cancel_all_tasks():
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        async def main():
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever)
            thread.start()
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(cancel_all_tasks(), loop))
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            await asyncio.sleep(1)
            return "finished"
        """)
    assert retrylab.run(make_job_scenario()).value == ("finished", 1, 0)


def test_daemon_thread_ends_with_process_and_thread_exception_is_traced(module_writer):
    module_writer("""
        def charge_after_delay():
            time.sleep(1)
            charge_card()
        def main():
            threading.Thread(target=lambda: 1 / 0).start()
            threading.Thread(target=charge_after_delay, daemon=True).start()
        """)

    async def scenario(world):
        await make_job_scenario()(world)
        await asyncio.sleep(5)

    run = retrylab.run(scenario)
    assert run.ok, run
    assert [event.text for event in run.trace] == ["a thread raises ZeroDivisionError"]


def test_asyncio_run_propagates_context_and_cancels_pending_tasks(module_writer):
    module_writer("""
        import contextvars
        user = contextvars.ContextVar("user")
        async def charge_after_delay():
            await asyncio.sleep(1)
            charge_card()
        async def start_task():
            asyncio.create_task(charge_after_delay())
            return user.get(), len(asyncio.all_tasks())
        def main():
            user.set("ada")
            result = asyncio.run(start_task())
            time.sleep(5)
            return result
        """)
    assert retrylab.run(make_job_scenario()).value == (("ada", 2), 5, 0)


@pytest.mark.parametrize(
    "main_source",
    [
        "async def main(): await block_event_loop()",
        "main = lambda: asyncio.run(block_event_loop())",
    ],
)
def test_time_sleep_on_event_loop_blocks_other_tasks(main_source, module_writer):
    module_writer(f"""
        async def block_event_loop():
            start_time = time.time()
            sleep_task = asyncio.create_task(asyncio.sleep(1))
            await asyncio.sleep(0)
            time.sleep(5)
            assert not sleep_task.done()
            assert time.time() - start_time == 5
        {main_source}
        """)
    assert retrylab.run(make_job_scenario()).ok


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.run(['touch', 'marker'])",
        "os.system('touch marker')",
        "os.forkpty()[0] or open('marker', 'w')",
        "multiprocessing.Process(target=open, args=['marker', 'w']).start()",
        "os.kill(os.getppid(), __import__('signal').SIGCONT)",
        "breakpoint()",
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_unsupported_os_call_is_rejected_with_no_verdict(call, module_writer):
    directory = module_writer(f"def main(): {call}")
    run = retrylab.run(make_job_scenario())
    assert run.status == "no verdict"
    assert "(in main, shop.py" in run.message
    assert not (directory / "marker").exists()


def test_process_has_hostname_and_redis_accepts_any_password(module_writer):
    module_writer("""
        def main():
            store = redis.Redis.from_url("redis://:secret@cache", protocol=2)
            assert store.client_list()[0]["addr"]
            return socket.getfqdn(), socket.gethostbyname(socket.gethostname())[:4]
        """)
    assert retrylab.run(make_job_scenario()).value.return_value == ("job", "127.")


def test_atexit_callback_runs_at_job_exit_instead_of_interpreter_exit(module_writer):
    module_writer("import atexit\natexit.register(charge_card)\ndef main(): pass")
    assert retrylab.run(make_job_scenario()).value.charge_count == 1
    initial_callback_count = atexit._ncallbacks()
    assert (
        retrylab.run(make_job_scenario(), "crash at job call bank POST /").value.charge_count == 1
    )
    assert atexit._ncallbacks() == initial_callback_count


def test_log_handlers_do_not_accumulate_across_runs(module_writer):
    module_writer("""
        logging.getLogger("shop").addHandler(logging.StreamHandler())
        def main(): logging.getLogger("shop").error("hello")
        """)
    assert [retrylab.run(make_job_scenario()).output for _ in range(2)] == ["hello\n"] * 2
    assert not logging.getLogger("shop").handlers


@pytest.mark.parametrize(
    "handler", ["(stop_event.set(), thread.join())", "(stop_event.set(), sys.exit(0))"]
)
def test_signal_handler_does_not_run_in_thread_that_executes_step(handler, module_writer):
    module_writer(f"""
        import signal, sys
        stop_event = threading.Event()
        store = redis.Redis()
        def process_order():
            while not stop_event.is_set() and store.set("claimed", 1, nx=True):
                charge_card()
        def main():
            thread = threading.Thread(target=process_order)
            signal.signal(signal.SIGTERM, lambda *_: {handler})
            thread.start()
            thread.join()
        """)
    run = retrylab.run(make_job_scenario(), "terminate at job call bank POST /")
    assert run.ok, run
    assert run.value.charge_count == 1
    assert "exception" not in [event.kind for event in run.trace]
