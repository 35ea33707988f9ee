import logging
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import retrylab
from retrylab.core.processes.process_tree import START_METHOD
from retrylab.search import workers

START_METHODS = sorted({START_METHOD, "spawn"})


async def main(process):
    if not await process.redis.exists("charged"):
        await process.effect("charge", receipt=threading.Lock())
        await process.redis.set("charged", 1)
    await process.effect("mail")


def make_order_scenario(invariant):
    async def scenario(world):
        await world.spawn("agent", main)
        print("It is", world.now)
        assert invariant(world)
        return world

    return scenario


HOLDING_SCENARIO = make_order_scenario(lambda world: world.effects("charge"))
TWO_FAULT_FAILURE_SCENARIO = make_order_scenario(lambda world: len(world.effects()) < 4)
MULTI_FAILURE_SCENARIO = make_order_scenario(lambda world: len(world.effects()) == 2)
SEARCHES = [
    (TWO_FAULT_FAILURE_SCENARIO, {}),
    (HOLDING_SCENARIO, {"max_faults": 3}),
    (HOLDING_SCENARIO, {"max_schedules": 30}),
    (MULTI_FAILURE_SCENARIO, {"keep_going": True, "allow": ["crash at agent return"]}),
]


def assert_matches_serial_search(searches, **parallel_options):
    for scenario, options in searches:
        serial, parallel = (
            retrylab.explore(scenario, **options, **extra_options)
            for extra_options in ({}, parallel_options)
        )
        assert (parallel.status, parallel.schedules) == (serial.status, serial.schedules)
        assert repr(parallel) == repr(serial)
        for serial_run, parallel_run in zip(
            serial.counterexamples, parallel.counterexamples, strict=True
        ):
            assert (parallel_run.plan, parallel_run.also, parallel_run.output) == (
                serial_run.plan,
                serial_run.also,
                serial_run.output,
            )
            assert [e.where for e in parallel_run.trace] == [e.where for e in serial_run.trace]
            assert "receipt" in parallel_run.effects("charge")[0].data


@pytest.fixture(autouse=True)
def stable_reprs(monkeypatch):
    """Omit the diagram from reprs, because the repr of a lock contains its memory address."""
    monkeypatch.setattr("retrylab.views.cards.format_diagram", lambda run: str(run.steps))


@pytest.mark.parametrize("method", START_METHODS)
def test_explore_with_jobs_matches_serial_result(monkeypatch, method):
    monkeypatch.setattr(workers, "START_METHOD", method)
    assert_matches_serial_search(SEARCHES if method == START_METHOD else SEARCHES[:1], jobs=2)


def test_explore_with_thread_pool_matches_serial_result_and_leaves_pool_open():
    stdout = sys.stdout
    with ThreadPoolExecutor(2) as executor:
        assert_matches_serial_search(SEARCHES, executor=executor)
        assert sys.stdout is stdout and executor.submit(int).result() == 0


def test_batch_timeout_resubmits_remaining_schedules(monkeypatch):
    monkeypatch.setattr(workers, "_MAX_BATCH_SECONDS", 0)
    assert_matches_serial_search(SEARCHES[:2], jobs=2)


def test_explore_with_jobs_runs_in_workers_and_emits_warning_once(tmp_path):
    async def scenario(world):
        logging.FileHandler(tmp_path / str(os.getpid())).close()  # A log outlives its run.
        await HOLDING_SCENARIO(world)
        if world.now > 10:
            warnings.warn("Slow.", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
        assert retrylab.explore(scenario, 3, jobs=2)
    assert [str(warning.message) for warning in recorded_warnings] == ["Slow."]
    worker_pids = {int(file.name) for file in tmp_path.iterdir()} - {os.getpid()}
    assert worker_pids and not any(map(psutil.pid_exists, worker_pids))


def test_dask_executor_matches_serial_result_and_rejects_stale_modules(
    require_dependency, tmp_path
):
    require_dependency(module="distributed")
    import distributed

    module = tmp_path / "edited.py"
    module.write_text("async def scenario(world): ...")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        executor = client.get_executor()
        assert_matches_serial_search(SEARCHES, executor=executor)
        with pytest.raises(TypeError, match=r"client.get_executor\(\)"):
            retrylab.explore(HOLDING_SCENARIO, executor=client)

        patch.syspath_prepend(tmp_path)
        scenario = __import__("edited").scenario
        assert retrylab.explore(scenario, executor=executor)
        module.write_text("async def scenario(world): assert False")
        with pytest.raises(RuntimeError, match="edited.py has changed"):
            retrylab.explore(scenario, executor=executor)


def test_explore_has_no_verdict_when_worker_imports_different_code(monkeypatch):
    monkeypatch.setattr(workers, "START_METHOD", "spawn")
    monkeypatch.setitem(globals(), "main", lambda process: process.effect("charge"))
    result = retrylab.explore(global_lookup_scenario, 0, jobs=2)
    assert result.status == "no verdict" and "try without jobs" in result.message


async def global_lookup_scenario(world):
    await world.spawn("agent", main)


def test_explore_raises_type_error_for_unpicklable_scenario(monkeypatch):
    monkeypatch.setattr(workers, "START_METHOD", "spawn")
    lock = threading.Lock()
    with pytest.raises(TypeError, match="`scenario` cannot be sent there"):
        retrylab.explore(make_order_scenario(lambda world: lock), jobs=2)


@pytest.mark.parametrize("jobs", [0, -1, 1.5, True, "2"])
def test_explore_rejects_jobs_that_is_not_positive_integer(jobs):
    with pytest.raises(ValueError, match="jobs must be a positive integer"):
        retrylab.explore(HOLDING_SCENARIO, jobs=jobs)


CELL = """
import retrylab
from retrylab.search import workers

async def mail_scenario(world):
    await world.spawn("agent", lambda process: process.effect("mail"))
    assert len(world.effects()) == 1
"""


def test_explore_with_jobs_in_notebook_matches_serial_result_with_source_lines():
    compare = f"""
for workers.START_METHOD in {START_METHODS}:
    result = retrylab.explore(mail_scenario, jobs=2)
    assert repr(result) == repr(retrylab.explore(mail_scenario))
print(result.counterexample.message)
"""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [CELL, compare])))
    (output,) = NotebookClient(notebook, timeout=120).execute().cells[1].outputs
    assert output.text.startswith("`assert len(world.effects()) == 1` failed.")


def test_worker_rejects_nested_search_started_at_import(tmp_path):
    search = "workers.START_METHOD = 'spawn'\nretrylab.explore(mail_scenario, jobs=2)"
    (tmp_path / "eager.py").write_text(CELL + search)
    command = [sys.executable, "-c", "import eager"]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "Move the call of explore() into a function" in completed.stderr


LONG_SEARCH_SCRIPT = """
import logging, os, signal, sys, retrylab
from retrylab.search import workers

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
workers.START_METHOD = sys.argv[1]

async def scenario(world):
    async def main(process):
        for number in range(40):
            await process.effect("mail", number=number)

    await world.spawn("agent", main)
    logging.FileHandler(f"{os.getpid()}.pid").close()  # A log outlives its run.
    while world.now > 10 and sys.argv[2] == "stuck":
        logging.FileHandler("stuck").close()

retrylab.explore(scenario, 3, jobs=2)
"""


@pytest.mark.parametrize(
    ("method", "state", "name"),
    [
        ("spawn", "busy", "SIGINT"),
        (START_METHOD, "stuck", "SIGINT"),
        (START_METHOD, "busy", "SIGKILL"),
    ],
)
def test_workers_exit_when_parent_is_interrupted_or_killed(tmp_path, terminal, method, state, name):
    (tmp_path / "search.py").write_text(LONG_SEARCH_SCRIPT)
    command = [sys.executable, "search.py", method, state]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **terminal.popen_options, **options) as script:
        try:
            while len(list(tmp_path.glob("*.pid"))) < 2 and not (tmp_path / "stuck").exists():
                assert script.poll() is None
                time.sleep(0.05)
            descendants = psutil.Process(script.pid).children(recursive=True)
            terminal.send_signal(script, name)
            errors = script.communicate(timeout=60)[1]  # Each worker holds this pipe open.
        finally:
            script.kill()
    _, alive = psutil.wait_procs(descendants, timeout=1)
    assert len(descendants) >= 2 and all(
        process.status() == psutil.STATUS_ZOMBIE for process in alive
    )
    if name == "SIGINT":
        assert errors.endswith("no verdict.\n")
        # With "stuck", the second worker may still be starting, and then prints a traceback.
        assert errors.count("Traceback") == 1 or (method, state) == ("spawn", "stuck")


@pytest.mark.parametrize("jobs", [1, 2])
def test_explore_detects_leaked_state_in_parent_and_in_workers(jobs):
    stalled = []

    async def scenario(world):
        await world.spawn("agent", lambda process: process.step("work"))
        if stalled and world.now < 10:
            await world.spawn("other", lambda process: process.effect("mail"))
        if world.now > 10:
            stalled.append(True)

    result = retrylab.explore(scenario, 1, faults="stall", jobs=jobs)
    assert result.status == "no verdict" and "does not replay" in result.message
