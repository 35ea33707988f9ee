"""Tests of typical FastAPI apps under the simulator."""

import asyncio
import logging
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
import pytest

import retrylab

try:
    from fastapi import (
        BackgroundTasks,
        Depends,
        FastAPI,
        Header,
        HTTPException,
        Request,
        UploadFile,
    )
    from fastapi.middleware.cors import CORSMiddleware
    from fastapi.middleware.gzip import GZipMiddleware
    from fastapi.responses import FileResponse, StreamingResponse
    from pydantic import BaseModel
except ImportError:
    pass


@pytest.fixture(autouse=True)
def fastapi_dependency(require_dependency):
    require_dependency(module="fastapi")


def run_single_request(configure_app, path="/", plan="", method="POST", **options):
    """Serve an app set up by `configure_app(app, process)`, send one request and return the run."""

    def make_app(process):
        app = FastAPI()
        configure_app(app, process)
        return app

    async def scenario(world):
        world.serve("api", make_app)
        response = await world.client("api").request(method, path, **options)
        await asyncio.sleep(1)  # No fault is injected after settle() is called.
        await world.settle()
        return response

    run = retrylab.run(scenario, plan)
    assert run.ok, run
    return run


def make_orders_app(redis, record_effect, use_lock):
    class Order(BaseModel):
        cents: int

    @asynccontextmanager
    async def lifespan(app):
        async def delete_stale_key_periodically():
            while True:
                await asyncio.sleep(60)
                await redis.delete("stale")

        await redis.ping()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(delete_stale_key_periodically)
            yield {"redis": redis}

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(GZipMiddleware, minimum_size=1)
    app.add_middleware(CORSMiddleware, allow_origins=["*"])

    @app.middleware("http")
    async def add_request_header(request, call_next):
        start_time = time.perf_counter()
        response = await call_next(request)
        response.headers["x-request"] = f"{uuid.uuid4()} {time.perf_counter() - start_time}"
        return response

    def get_redis(request: Request):
        yield request.state.redis

    async def acquire_idempotency_key(
        idempotency_key: Annotated[str, Header()],
        db=Depends(get_redis),  # noqa: B008
    ):
        if use_lock:
            async with db.lock(f"lock:{idempotency_key}", timeout=15, sleep=1):
                yield idempotency_key
        else:
            yield idempotency_key

    @app.post("/orders", status_code=201)
    async def create_order(
        order: Order,
        key: Annotated[str, Depends(acquire_idempotency_key)],
        background_tasks: BackgroundTasks,
    ):
        if not await redis.exists(key):
            await record_effect("charge", cents=order.cents)
            await redis.set(key, "done", ex=3600)
            background_tasks.add_task(logging.getLogger("orders").info, "charged")
        return {"key": key}

    return app


def make_order_scenario(use_lock):
    async def scenario(world):
        def make_app(process):
            return make_orders_app(process.redis, process.effect, use_lock)

        world.serve("api", make_app, instances=2)
        client = world.client("api", headers={"Idempotency-Key": "k"})
        for _ in range(8):
            try:
                if (await client.post("/orders", json={"cents": 5})).status_code == 201:
                    break
            except Exception:
                await asyncio.sleep(2)
        await world.settle()
        assert len(world.effects("charge")) == 1

    return scenario


def test_explore_finds_check_then_set_race_and_requires_crash_with_lock():
    faults = ["duplicate", "stall", "drop-response"]
    race_result = retrylab.explore(make_order_scenario(use_lock=False), 1, faults=faults)
    assert len(race_result.counterexample.effects("charge")) == 2
    assert retrylab.explore(make_order_scenario(use_lock=True), 1, faults=faults).ok
    crash_result = retrylab.explore(make_order_scenario(use_lock=True), 1, faults=["crash"])
    assert crash_result.counterexample.plan.faults[0].kind == "crash"


@pytest.mark.parametrize("bridge", ["from_thread", "threadsafe", "asyncio.run"])
def test_sync_endpoint_can_call_async_code(bridge):
    def configure_app(app, process):
        loop = asyncio.get_running_loop()

        @app.post("/")
        def increment_counter():
            if bridge == "from_thread":
                anyio.from_thread.run_sync(process.note, "counting")
                return anyio.from_thread.run(process.redis.incr, "n")
            if bridge == "asyncio.run":
                return asyncio.run(process.redis.incr("n"))
            return asyncio.run_coroutine_threadsafe(process.redis.incr("n"), loop).result(5)

    assert run_single_request(configure_app).value.json() == 1


def test_sync_endpoint_records_no_effect_from_finally_block_after_crash():
    def make_app(process):
        app = FastAPI()

        @app.post("/")
        def charge_card():
            try:
                anyio.from_thread.run(process.effect, "charge")
            finally:
                anyio.from_thread.run(process.effect, "release")

        return app

    async def scenario(world):
        world.serve("api", make_app)
        await asyncio.gather(world.client("api").post("/"), return_exceptions=True)
        await world.settle()

    assert retrylab.run(scenario, "crash at api effect charge").effects() == []
    assert len(retrylab.run(scenario).effects()) == 2
    assert retrylab.explore(scenario, 1).ok


def run_concurrent_requests(handler):
    def make_app(process):
        app = FastAPI()
        app.post("/")(lambda: handler(process))
        return app

    async def scenario(world):
        world.serve("api", make_app)
        client = world.client("api")
        await asyncio.gather(client.post("/"), client.post("/"))

    return retrylab.run(scenario)


def test_sync_endpoints_interleave_at_steps():
    def check_then_set(process):
        if not anyio.from_thread.run(process.redis.get, "done"):
            anyio.from_thread.run(process.effect, "charge")
            anyio.from_thread.run(process.redis.set, "done", 1)

    assert len(run_concurrent_requests(check_then_set).effects()) == 2


def test_run_reports_thread_blocked_on_native_lock_unless_holder_only_sleeps(monkeypatch):
    lock = threading.Lock()

    def run_with_lock(operation):
        def run_critical_section(process):
            with lock:
                operation(process)

        return run_concurrent_requests(run_critical_section)

    assert run_with_lock(lambda process: time.sleep(0.5)).ok
    monkeypatch.setattr("retrylab.sim.threads.BLOCKED_TIMEOUT_SECONDS", 0.5)
    run = run_with_lock(lambda process: anyio.from_thread.run(process.effect, "charge"))
    assert run.message.startswith(
        "A worker thread is blocked (in run_critical_section, test_apps.py"
    )


def test_watchdog_stops_infinite_loop_in_sync_endpoint(monkeypatch):
    def loop_forever(process):
        while True:
            pass

    monkeypatch.setattr("retrylab.core.execution.watchdog.CPU_TIMEOUT_SECONDS", 0.5)
    assert run_concurrent_requests(loop_forever).message.startswith(
        "An endless loop (in loop_forever"
    )


def test_worker_threads_sleep_in_virtual_time():
    def sleep_and_get_time():
        time.sleep(0.3)
        return time.time()

    def configure_app(app, process):
        @app.post("/")
        async def measure_thread_sleeps():
            loop = asyncio.get_running_loop()
            times = [time.time()]
            times.append(await asyncio.to_thread(sleep_and_get_time))
            times.append(await anyio.to_thread.run_sync(sleep_and_get_time))
            with ThreadPoolExecutor() as pool:
                times.append(await loop.run_in_executor(pool, sleep_and_get_time))
            return [round(timestamp - times[0], 3) for timestamp in times]

    assert run_single_request(configure_app).value.json() == [0, 0.3, 0.6, 0.9]


def test_explore_supports_shared_asyncio_lock_and_signal_handler():
    lock = asyncio.Lock()

    async def hold_lock():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
        async with lock:
            await asyncio.sleep(1)

    assert retrylab.explore(lambda world: asyncio.gather(hold_lock(), hold_lock())).ok


def test_background_tasks_run_after_response_and_are_lost_on_crash():
    def configure_app(app, process):
        @app.post("/")
        def schedule_email(background_tasks: BackgroundTasks):
            background_tasks.add_task(time.sleep, 0.5)
            background_tasks.add_task(process.effect, "email")

    assert len(run_single_request(configure_app).effects("email")) == 1
    crashed_run = run_single_request(configure_app, plan="crash at api effect email")
    assert (crashed_run.value.status_code, crashed_run.effects()) == (200, [])


def test_server_supports_streaming_file_responses_and_uploads(tmp_path):
    (tmp_path / "receipt.txt").write_text("taxi")

    def configure_app(app, process):
        @app.post("/stream")
        def stream_text():
            return StreamingResponse(iter(["a", "b"]))

        @app.post("/file")
        def download_receipt():
            return FileResponse(tmp_path / "receipt.txt")

        @app.post("/upload")
        async def upload_receipt(receipt: UploadFile):
            return len(await receipt.read())

    assert run_single_request(configure_app, "/stream").value.text == "ab"
    assert run_single_request(configure_app, "/file").value.text == "taxi"
    assert (
        run_single_request(
            configure_app, "/upload", files={"receipt": b"x" * 2_000_000}
        ).value.json()
        == 2_000_000
    )


def test_handler_exception_returns_500_and_records_traceback():
    def configure_app(app, process):
        @app.middleware("http")
        async def forward_request(request, call_next):
            return await call_next(request)

        @app.post("/")
        def raise_key_error():
            return {}["cents"]

        @app.post("/declined")
        def decline_payment():
            raise HTTPException(402)

    run = run_single_request(configure_app)
    (exception_event,) = [event for event in run.trace if event.kind == "exception"]
    assert run.value.status_code == 500
    assert 'return {}["cents"]' in exception_event["traceback"]
    assert run_single_request(configure_app, "/declined").value.status_code == 402


def make_shared_app():
    app = FastAPI()

    def get_process():
        raise NotImplementedError

    @app.post("/")
    async def charge_card(process: Annotated[object, Depends(get_process)]):
        await process.effect("charge")

    return app, get_process


def test_shared_app_receives_process_through_dependency_overrides():
    app, get_process = make_shared_app()

    def make_app(process):
        app.dependency_overrides[get_process] = lambda: process
        return app

    def make_scenario(instances):
        async def scenario(world):
            world.serve("api", make_app, instances=instances)
            client = world.client("api")
            await asyncio.gather(client.post("/"), client.post("/"), return_exceptions=True)
            await world.settle()

        return scenario

    assert retrylab.explore(make_scenario(1), 1).ok
    assert [effect.lane for effect in retrylab.run(make_scenario(2)).effects()] == [
        "api-1",
        "api-2",
    ]
    assert retrylab.explore(make_scenario(2), 1).ok


def test_explore_prints_logs_only_for_reported_schedule(capsys):
    logger = logging.getLogger("orders.audit")
    handler = logging.StreamHandler()
    logger.addHandler(handler)

    async def scenario(world):
        async def main(process):
            logger.warning("charging")
            await process.effect("charge")

        await world.spawn("worker", main)
        assert len(world.effects()) == 1

    try:
        assert not retrylab.explore(scenario)
    finally:
        logger.removeHandler(handler)
    captured = capsys.readouterr()
    assert (captured.out + captured.err).count("charging") == 2
