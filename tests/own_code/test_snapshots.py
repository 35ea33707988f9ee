"""A process that is forked from a snapshot behaves like one that starts from nothing."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import retrylab
from retrylab.core.processes import process_tree

STARTUP_SOURCE = """
    import pathlib, random, socket, time, uuid

    STATE_FILE = pathlib.Path("state.txt")
    AT_IMPORT = {expression}

    async def main(process):
        await process.effect("start", value=AT_IMPORT)
        await process.step("work")
    """


def collect_start_values(project_writer, expression):
    """Return the values of `expression` at each import, in each schedule of a search."""
    directory = project_writer({"job.py": STARTUP_SOURCE.format(expression=expression)})
    schedules = []

    async def run_two_jobs(world):
        for name in "ab":
            (directory / "state.txt").write_text(f"before {name}")
            await world.spawn(name, "job:main")
        schedules.append([effect["value"] for effect in world.effects()])

    assert retrylab.explore(run_two_jobs, 1, faults=["crash"]).ok
    return schedules


@pytest.mark.parametrize("expression", ["uuid.uuid4()", "random.random()", "time.time()"])
def test_import_reads_distinct_repeatable_value_at_each_start(project_writer, expression):
    schedules = collect_start_values(project_writer, expression)
    assert max(map(len, schedules)) == 3
    assert all(len(set(values)) == len(values) for values in schedules)
    assert schedules[0] == schedules[-1]  # The search ends with the fault-free plan again.


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("socket.gethostname()", ["a", "b"]), ("STATE_FILE.read_text()", ["before a", "before b"])],
)
def test_import_reads_current_hostname_and_file(project_writer, expression, expected):
    schedules = collect_start_values(project_writer, expression)
    assert all(list(dict.fromkeys(values)) == expected for values in schedules)


@pytest.mark.skipif(process_tree.START_METHOD != "fork", reason="Snapshots need fork.")
def test_search_imports_app_once_and_repeats_its_output(project_writer):
    # The CPU clock is real, so its value identifies the import that a process descends from.
    source = """
        import time
        print("imported")
        IMPORT_ID = time.process_time_ns()
        async def main(process):
            await process.effect("start", value=IMPORT_ID)
        """
    project_writer({"job.py": source})
    import_ids = []

    async def run_job(world):
        await world.spawn("job", "job:main")
        import_ids.extend(effect["value"] for effect in world.effects())

    assert retrylab.explore(run_job, 1, faults=["crash"]).ok
    assert len(import_ids) > 3 and len(set(import_ids)) == 1
    assert retrylab.run(run_job, "crash at job return").output == "imported\n" * 2


def test_spawned_and_forked_processes_give_equal_traces(project_writer, monkeypatch):
    source = """
        import random, time, uuid, redis
        TOKEN = uuid.uuid4().hex
        def main():
            redis.Redis().set(TOKEN, f"{random.random()} {time.time()} {uuid.uuid4()} {set('abc')}")
        """
    project_writer({"job.py": source})

    def run_with_crash():
        return retrylab.run(lambda world: world.spawn("job", "job:main"), "crash at job return")

    forked_run = run_with_crash()
    monkeypatch.setattr(process_tree, "START_METHOD", "spawn")
    assert run_with_crash().trace == forked_run.trace
    assert len({event.text for event in forked_run.trace if event.kind == "redis"}) == 2


def test_search_leaves_no_child_process(project_writer):
    project_writer({"job.py": "import time\ndef main(): time.sleep(3600)"})

    async def leave_job_running(world):
        world.spawn("job", "job:main")
        await asyncio.sleep(1)

    initial_children = set(psutil.Process().children(recursive=True))
    assert retrylab.explore(leave_job_running).ok
    assert set(psutil.Process().children(recursive=True)) <= initial_children


KILLED_SEARCH_SCRIPT = """
import asyncio, os, retrylab

async def start_jobs(world):
    world.spawn("idle", "jobs:sleep_forever")
    await asyncio.sleep(1)
    os.write(1, b"started\\n")
    await world.spawn("busy", "jobs:block_forever")

retrylab.run(start_jobs)
"""


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals.")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_children_exit_when_search_is_killed(project_writer, signal_name):
    source = """
        import ctypes, time
        def sleep_forever(): time.sleep(3600)
        def block_forever(): ctypes.CDLL(None).sleep(3600)  # Blocks in real time.
        """
    project_writer({"jobs.py": source})
    command = [sys.executable, "-c", KILLED_SEARCH_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as search:
        assert search.stdout.readline() == b"started\n"
        time.sleep(0.5)
        descendants = psutil.Process(search.pid).children(recursive=True)
        search.send_signal(getattr(signal, signal_name))
    assert descendants
    deadline = time.monotonic() + 8  # Less than the time after which a blocked child gives up.
    while any(map(is_process_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_process_alive, descendants))


def is_process_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_lazily_imported_library_does_not_change_random_values(project_writer, monkeypatch):
    files = {
        "target/library.py": "import random\nIDENTIFIER = random.random()",
        "target/library-1.dist-info/RECORD": "library.py,,\n",
        "shop.py": """
            import random
            def app(environ, start_response):
                value = random.random()
                import library
                start_response("200 OK", [])
                return [f"{value} {random.random()}".encode()]
            """,
    }
    monkeypatch.syspath_prepend(project_writer(files) / "target")
    bodies = []

    async def request_random_values(world):
        world.serve("shop", "shop:app")
        bodies.append((await world.client("shop").get("/")).text)

    assert retrylab.explore(request_random_values, 0).ok
    assert len(bodies) == 2 and bodies[0] == bodies[1]


@pytest.mark.parametrize("expression", ["glob.glob('marker')", "os.path.lexists('marker')"])
def test_import_detects_file_created_after_snapshot(project_writer, expression):
    source = f"import glob, os\nAT_IMPORT = {expression}\ndef main(): return bool(AT_IMPORT)"
    directory = project_writer({"job.py": source})

    async def run_two_jobs(world):
        first_result = await world.spawn("a", "job:main")
        (directory / "marker").touch()
        return first_result, await world.spawn("b", "job:main")

    assert retrylab.run(run_two_jobs).value == (False, True)


def test_import_detects_link_changed_after_snapshot(project_writer):
    source = "import os\nTARGET = os.readlink('current')\ndef main(): return TARGET"
    link = project_writer({"job.py": source}) / "current"
    link.symlink_to("first")

    async def run_two_jobs(world):
        first_result = await world.spawn("a", "job:main")
        link.unlink()
        link.symlink_to("other")
        return first_result, await world.spawn("b", "job:main")

    assert retrylab.run(run_two_jobs).value == ("first", "other")
