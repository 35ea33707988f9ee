"""Tests of apps and jobs given as import strings: per-process isolation and error reporting."""

import asyncio
import importlib
import os
import socket
import sys

import pytest

import retrylab
from retrylab import live

COUNTER_APP_FILES = {
    "shop/__init__.py": "",
    "shop/state.py": "visits = []",
    "shop/main.py": """
        import os

        from starlette.applications import Starlette
        from starlette.responses import JSONResponse
        from starlette.routing import Route

        COLOUR_AT_IMPORT = os.environ.get("COLOUR")
        os.environ["SET_BY_THE_APP"] = "yes"


        async def count_visits(request):
            from shop.state import visits

            visits.append(1)
            return JSONResponse(len(visits))


        def get_colours(request):
            return JSONResponse([COLOUR_AT_IMPORT, os.getenv("COLOUR")])


        app = Starlette(routes=[Route("/", count_visits), Route("/colour", get_colours)])
        """,
}


def fetch_json_responses(app, paths=("/",), plan=None, **options):
    """Serve `app`, send a GET request to each of `paths` and return the JSON response bodies."""

    async def scenario(world):
        world.serve("shop", app, **options)
        return [(await world.client("shop").get(path)).json() for path in paths]

    run = retrylab.run(scenario, plan)
    assert run.ok, run.message
    return run.value


def test_module_state_is_per_instance_and_reset_by_crash(project_writer):
    project_writer(COUNTER_APP_FILES)

    async def scenario(world):
        shop = world.serve("shop", "shop.main:app", instances=2)
        client = world.client("shop")
        counts_before_crash = [(await client.get("/")).json() for _ in range(4)]
        shop.kill("shop-1")
        await world.settle()
        return counts_before_crash, [(await client.get("/")).json() for _ in range(2)]

    for _ in range(2):
        assert retrylab.run(scenario).value == ([1, 1, 2, 2], [1, 3])


def test_environment_variables_are_isolated_per_process(project_writer, monkeypatch):
    project_writer(COUNTER_APP_FILES)
    monkeypatch.setenv("COLOUR", "grey")

    async def scenario(world):
        world.serve("a", "shop.main:app", env={"COLOUR": "red"})
        world.serve("b", "shop.main:app")
        colours = [(await world.client(name).get("/colour")).json() for name in "aba"]
        return colours, os.environ["COLOUR"]

    expected = [["red", "red"], ["grey", "grey"], ["red", "red"]]
    assert retrylab.run(scenario).value == (expected, "grey")
    assert "SET_BY_THE_APP" not in os.environ


def test_spawn_applies_env_to_function_job():
    async def main(process):
        return os.environ["COLOUR"]

    async def scenario(world):
        return await world.spawn("job", main, env={"COLOUR": "red"}), os.getenv("COLOUR")

    assert retrylab.run(scenario).value == ("red", None)


def test_import_string_does_not_modify_modules_imported_by_caller(project_writer, monkeypatch):
    monkeypatch.syspath_prepend(project_writer(COUNTER_APP_FILES))
    state = importlib.import_module("shop.state")
    state.visits.append("caller")
    original_path = list(sys.path)
    assert fetch_json_responses("shop.main:app", ["/"] * 2) == [1, 2]
    assert (sys.modules["shop.state"], state.visits, sys.path) == (state, ["caller"], original_path)
    assert "shop.main" not in sys.modules


def test_import_string_reloads_edited_file(project_writer):
    project_writer(COUNTER_APP_FILES)
    assert fetch_json_responses("shop.main:app") == [1]
    project_writer({"shop/state.py": "visits = [0]"})
    assert fetch_json_responses("shop.main:app") == [2]


def test_import_string_supports_namespace_package(project_writer):
    project_writer({name: text for name, text in COUNTER_APP_FILES.items() if text})
    assert fetch_json_responses("shop.main:app", ["/"] * 3, instances=2) == [1, 1, 2]


def test_library_state_is_per_process(project_writer, monkeypatch):
    files = {f"target/{name}": text for name, text in COUNTER_APP_FILES.items()}
    files["target/shop/state.py"] = "from library import visits"
    files["target/library.py"] = "visits = []"
    files["target/shop-1.dist-info/RECORD"] = "shop/main.py,,\n"
    files["target/library-1.dist-info/RECORD"] = "library.py,,\n"
    monkeypatch.syspath_prepend(project_writer(files) / "target")
    assert fetch_json_responses("shop.main:app", ["/"] * 3, instances=2) == [1, 1, 2]
    assert "library" not in sys.modules


FACTORIES_SOURCE = """
    import json


    def create_app(text="default"):
        def app(environ, start_response):
            start_response("200 OK", [])
            return [json.dumps(text).encode()]

        return app


    async def create_app_async():
        return create_app("awaited")


    def make_app(process):
        return create_app(process.name)


    def require_arguments(positional, *, keyword):
        pass


    class Namespace:
        app = staticmethod(create_app("attribute"))


    port = 8000
    """


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("create_app", "default"),
        ("create_app()", "default"),
        ("create_app('a: b')", "a: b"),
        ("create_app(text=[1])", [1]),
        ("create_app_async", "awaited"),
        ("make_app", "shop"),
        ("Namespace.app", "attribute"),
    ],
)
def test_import_string_resolves_app_factory(project_writer, name, expected):
    project_writer({"factories.py": FACTORIES_SOURCE})
    assert fetch_json_responses(f"factories:{name}") == [expected]


@pytest.mark.parametrize(
    ("app", "env", "expected_message"),
    [
        ("factories", None, 'Write "module:name"'),
        ("factories.py:create_app", None, 'no ".py"'),
        ("src/factories:create_app", None, "dots for packages"),
        ("factories:create_app(open('x'))", None, "must be literals"),
        ("__main__:app", None, "a separate module"),
        ("missing.main:app", None, "There is no module 'missing'"),
        ("factories:app", None, "Available callables: create_app, create_app_async"),
        ("factories:port", None, "cannot be called"),
        ("factories:require_arguments", None, "missing a required"),
        ("json:JSONDecoder", None, "not an ASGI or WSGI app"),
        ("broken:app", None, "No module named 'not_installed' (in <module>, broken.py, line 1)"),
        ("factories:create_app", {"PORT": 80}, "'PORT' has a value of type int"),
        ("factories:create_app", {"A=B": ""}, "env entry 'A=B' is invalid"),
    ],
)
def test_serve_reports_invalid_import_string_or_env(project_writer, app, env, expected_message):
    project_writer({"factories.py": FACTORIES_SOURCE, "broken.py": "import not_installed"})

    async def scenario(world):
        world.serve("shop", app, env=env)
        await world.client("shop").get("/")

    run = retrylab.run(scenario)
    assert not run.ok
    assert expected_message in run.message


JOBS_SOURCE = """
    import argparse
    import asyncio
    import os
    import sys
    import time

    starts = []


    async def record_effect(process):
        starts.append(1)
        await process.effect("work")
        return len(starts)


    async def get_queue_name():
        return os.environ["QUEUE"]


    def run_blocking_job():
        argparse.ArgumentParser().parse_args()
        time.sleep(60)
        return asyncio.run(get_queue_name())


    def exit_successfully():
        sys.exit(0)
    """


@pytest.mark.parametrize(
    ("name", "plan", "expected"),
    [
        ("record_effect", "crash at job return #1", 1),
        ("get_queue_name", None, "mail"),
        ("run_blocking_job", None, "mail"),
        ("exit_successfully", None, None),
    ],
)
def test_spawn_accepts_import_string(project_writer, name, plan, expected):
    project_writer({"jobs.py": JOBS_SOURCE})

    async def scenario(world):
        return await world.spawn("job", f"jobs:{name}", env={"QUEUE": "mail"})

    run = retrylab.run(scenario, plan)
    assert (run.status, run.value) == ("held", expected)


def test_event_location_refers_to_app_source_file(project_writer):
    directory = project_writer({"jobs.py": JOBS_SOURCE})

    async def scenario(world):
        await world.spawn("job", "jobs:record_effect")

    assert retrylab.run(scenario).effects()[0].where == (str(directory / "jobs.py"), 13)


def test_live_mode_accepts_import_string_and_env(project_writer):
    project_writer(COUNTER_APP_FILES)

    async def scenario(world):
        world.serve("shop", "shop.main:app", instances=2, env={"COLOUR": "red"})
        paths = ("/", "/", "/", "/colour")
        return [(await world.client("shop").get(path)).json() for path in paths]

    assert live.run(scenario).value == retrylab.run(scenario).value == [1, 1, 2, ["red", "red"]]


@pytest.mark.parametrize(
    "call",
    [
        "import socket; socket.create_connection(('127.0.0.1', PORT)).sendall(b'?')",
        "import psycopg; psycopg.connect(host='127.0.0.1', port=PORT, dbname='real')",
        "import sqlite3; sqlite3.connect('file:/no-such-directory/real.db')",
        "httpx.get(f'http://localhost:{PORT}')",
    ],
)
def test_live_mode_gives_no_verdict_for_server_outside_world(project_writer, call):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = f"""
            import httpx, redis
            PORT = {listener.getsockname()[1]}

            async def main(process):
                await process.effect("count", n=await process.redis.incr("n"))
                {call}
            """
        project_writer({"worker.py": source})
        run = live.run(lambda world: world.spawn("worker", "worker:main"), timeout=60)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert run.status == "no verdict"
    assert run.effects("count")[0]["n"] == 1


@pytest.mark.parametrize(
    "startup_statement", ["record_start()", "app.router.lifespan_context = lifespan"]
)
def test_server_restarts_after_fault_during_startup(startup_statement, project_writer):
    source = f"""
        import contextlib, redis
        from starlette.applications import Starlette

        def record_start():
            with redis.Redis.from_url("redis://cache") as store:
                assert store.incr("starts") != 2 or not store.get("fail_restart")

        @contextlib.asynccontextmanager
        async def lifespan(app):
            record_start()
            yield

        app = Starlette()
        {startup_statement}
        """
    project_writer({"shop.py": source})

    async def scenario(world, fail_restart=""):
        await world.redis.set("fail_restart", fail_restart)
        world.serve("shop", "shop:app")
        await asyncio.sleep(5)
        assert (await world.client("shop").get("/")).status_code == 404

    plan = "drop-store-reply at shop redis INCRBY"
    run = retrylab.run(scenario, plan)
    assert run.ok, run.message
    assert "restart" in [event.kind for event in run.trace], run.message
    failed_run = retrylab.run(lambda world: scenario(world, "yes"), plan)
    assert failed_run.message.startswith("shop failed to start.")


@pytest.mark.parametrize("def_keyword", ["def", "async def"])
def test_job_can_sleep_during_import_and_exit_with_status_code(project_writer, def_keyword):
    project_writer(
        {"job.py": f"import sys, time\ntime.sleep(3)\n{def_keyword} main(code): sys.exit(code)"}
    )

    async def scenario(world, exit_code):
        await world.spawn("job", f"job:main({exit_code})")
        return world.now

    assert retrylab.run(lambda world: scenario(world, 0)).value == 3
    assert "exited with 1" in retrylab.run(lambda world: scenario(world, 1)).message
