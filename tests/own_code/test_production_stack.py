"""Celery, SMTP, TLS and task faults in processes that are started from import strings."""

import asyncio

import pytest
import redis
from starlette.responses import Response

import retrylab

CELERY_SOURCE = """
    import requests
    from celery import Celery

    app = Celery("shop", broker="redis://queue")
    app.conf.task_acks_late = True
    app.conf.broker_transport_options = {"visibility_timeout": 30}

    @app.task
    def charge_card():
        requests.post("http://bank/charges", timeout=5)

    def run_worker():
        app.worker_main("--quiet worker --pool=solo --without-mingle --without-gossip".split())

    def enqueue_task():
        charge_card.delay()
    """


def make_bank(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            await process.effect("charge", scheme=scope["scheme"])
            await Response()(scope, receive, send)

    return handle_request


@pytest.mark.skipif(redis.VERSION < (6, 1), reason="Celery requires redis-py 6.1.")
def test_celery_runs_task_twice_when_worker_stalls_past_visibility_timeout(
    project_writer, require_dependency
):
    require_dependency(module="celery")
    project_writer({"tasks.py": CELERY_SOURCE})

    async def run_task(world):
        world.serve("bank", make_bank, faults=[])
        world.spawn("first", "tasks:run_worker")
        await world.spawn("producer", "tasks:enqueue_task")
        await asyncio.sleep(5)
        world.spawn("second", "tasks:run_worker")
        await asyncio.sleep(115)  # A worker looks for expired tasks every 100 s.
        return [request.lane for request in world.requests("bank")]

    run = retrylab.run(run_task, "stall for 115s at first call bank POST /charges")
    assert run.value == ["second", "first"], run.message


CLIENTS_SOURCE = """
    import asyncio, smtplib, socket, urllib.request

    def send_mail():
        for _ in range(2):
            try:
                with smtplib.SMTP("smtp.example.com", 8025, timeout=5) as connection:
                    connection.starttls()
                    connection.login("shop", "secret")
                    return connection.sendmail("shop@a.test", "ada@a.test", "Subject: Hi")
            except OSError:
                pass

    def post_with_urllib():
        try:
            return urllib.request.urlopen("https://bank/charges", b"", timeout=2).status
        except OSError as error:
            return type(getattr(error, "reason", error)).__name__

    async def post_with_streams():
        reader, writer = await asyncio.open_connection("bank", 443, ssl=True)
        writer.write(b"POST /charges HTTP/1.1\\r\\nHost: bank\\r\\n\\r\\n")
        return await reader.readline()

    def wait_for_greeting():
        socket.create_connection(("mysql", 3306)).recv(1)

    async def increment_beside_timer():
        from redis.asyncio import Redis
        task = asyncio.create_task(increment_counter(Redis()))
        await asyncio.sleep(1)
        return "cancelled" if task.cancelled() else task.done()

    async def increment_counter(redis):
        await redis.incr("count")

    def loop_forever():
        while True:
            pass
    """


@pytest.fixture
def job_runner(project_writer):
    """A function that runs a function of `CLIENTS_SOURCE` as a job under a plan."""
    project_writer({"clients.py": CLIENTS_SOURCE})

    def run_job(name, plan=None):
        async def spawn_job(world):
            world.serve("bank", make_bank)
            world.serve_smtp("mail")
            result = await world.spawn("job", f"clients:{name}")
            return result, await world.redis.get("count")

        return retrylab.run(spawn_job, plan)

    return run_job


@pytest.mark.parametrize(
    ("plan", "email_count"),
    [(None, 1), ("refuse at mail CONNECT", 1), ("drop-response at mail DATA", 2)],
)
def test_smtp_retry_duplicates_mail_only_after_lost_reply(job_runner, plan, email_count):
    run = job_runner("send_mail", plan)
    assert run.ok, run
    assert [effect["subject"] for effect in run.effects("email")] == ["Hi"] * email_count


@pytest.mark.parametrize(
    ("fault", "expected", "charge_count"),
    [("refuse", "ConnectionRefusedError", 0), ("drop-response", "TimeoutError", 1), (None, 200, 1)],
)
def test_urllib_gets_socket_error_of_each_fault_over_tls(job_runner, fault, expected, charge_count):
    run = job_runner("post_with_urllib", fault and f"{fault} at bank POST /charges")
    assert run.value[0] == expected, run
    assert [effect["scheme"] for effect in run.effects()] == ["https"] * charge_count


def test_unknown_http_client_takes_same_steps(job_runner):
    run = job_runner("post_with_streams", "error-after at bank POST /charges")
    assert run.value[0] == b"HTTP/1.1 503 Service Unavailable\r\n", run


def test_unknown_protocol_gives_no_verdict_with_address_and_location(job_runner):
    run = job_runner("wait_for_greeting")
    assert run.status == "no verdict"
    assert "mysql:3306" in run.message and "in wait_for_greeting" in run.message


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("cancel", ("cancelled", None)),
        ("cancel midway", ("cancelled", "1")),
        ("slow", (False, None)),
    ],
)
def test_task_fault_at_redis_command_affects_only_calling_task(job_runner, fault, expected):
    run = job_runner("increment_beside_timer", f"{fault} at job redis INCRBY")
    assert run.value == expected, run
    lines = {event.where.line for event in run.trace if event.kind == "redis"}
    assert lines <= {CLIENTS_SOURCE.splitlines().index('        await redis.incr("count")') + 1}


def test_busy_loop_in_child_ends_run_with_its_location(job_runner):
    run = job_runner("loop_forever")
    assert run.cause == "spin"
    assert "in loop_forever" in run.message
