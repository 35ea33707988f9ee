"""Behaviour that depends on the operating system: loops, timers, files, paths and encodings."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import retrylab
from retrylab import live

NON_ASCII_TEXT = "Zoë 日本語 ✓"
JOB_SOURCE = f"""
import asyncio, os, time
from redis.asyncio import Redis

async def main():
    global open_file
    print({NON_ASCII_TEXT!r})
    with open(os.devnull, "w") as null_device:
        null_device.write("ignored")
    open_file = open("résumé.txt", "w")
    await Redis.from_url("redis://localhost").set("name", {NON_ASCII_TEXT!r})
    start_time = time.monotonic()
    await asyncio.gather(asyncio.sleep(0.001), asyncio.sleep(0.005))
    return round(time.monotonic() - start_time, 4)
"""
GRADED_SOURCE = """
from retrylab import Case, exercise

@exercise(lesson="greetings")
def get_greeting(load):
    async def assert_greeting(world):
        assert load()() == "hello", load()()
    yield Case("It greets", assert_greeting)
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    directory = tmp_path / NON_ASCII_TEXT
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


def test_child_process_has_exact_timers_and_leaves_no_file():
    Path("portable_job.py").write_text(JOB_SOURCE, encoding="utf-8")

    async def scenario(world):
        return await world.spawn("job", "portable_job:main"), await world.redis.get("name")

    run = retrylab.run(scenario)
    assert run.ok, run.message
    assert run.value == (0.005, NON_ASCII_TEXT)
    assert run.output == f"{NON_ASCII_TEXT}\n"
    assert [step.what for step in run.steps if step.what.startswith("file")] == [
        "file open résumé.txt"
    ]
    assert os.listdir() == ["portable_job.py"]


def test_workflow_passes_actionlint(require_dependency, pytestconfig):
    workflow_path = pytestconfig.rootpath / ".github/workflows/test.yml"
    subprocess.run([require_dependency(program="actionlint"), workflow_path], check=True)


def test_crash_closes_the_files_of_a_function():
    descriptors = []

    async def main(process):
        if not descriptors:
            descriptors.append(os.open("raw.txt", os.O_CREAT | os.O_WRONLY))
            with open("buffered.txt", "w") as file:
                descriptors.append(file.fileno())
                await process.effect("mail")
        paths = ["raw.txt", "buffered.txt"]
        is_open = list(map(os.path.samestat, map(os.fstat, descriptors), map(os.stat, paths)))
        for path in paths:
            os.remove(path)
        return is_open

    run = retrylab.run(lambda world: world.spawn("job", main), "crash at job effect mail")
    os.close(descriptors[0])
    assert run.value == [False, False], run.message


def test_event_loop_of_a_thread_cannot_reach_the_real_network():
    def connect_to_server(address):
        with asyncio.Runner() as runner:
            runner.run(asyncio.sleep(0))
            addresses.append(address)
            runner.run(asyncio.open_connection(*address))

    addresses = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        run = retrylab.run(lambda world: asyncio.to_thread(connect_to_server, server.getsockname()))
        assert addresses == [server.getsockname()]
        assert "the real network" in run.message
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_async_connections_of_a_live_process_are_redirected():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        async def main(process):
            print(NON_ASCII_TEXT)
            replies = []
            for host in ("127.0.0.1", "::1"):
                reader, writer = await asyncio.open_connection(host, port)
                writer.write(b"*2\r\n$4\r\nINCR\r\n$6\r\nvisits\r\n")
                replies.append(await asyncio.wait_for(reader.readline(), 20))
            return replies

        run = live.run(lambda world: world.spawn("job", main), fake_redis=True)
    assert signal.set_wakeup_fd(-1) == -1  # The run's closed socket must not receive Ctrl-C.
    assert run.value == [b":1\r\n", b":2\r\n"], run.message
    assert run.output == f"{NON_ASCII_TEXT}\n"


def test_grade_handles_text_outside_the_encoding_of_its_output():
    Path("checks.py").write_text(GRADED_SOURCE, encoding="utf-8")
    answer_path = Path(f"{NON_ASCII_TEXT}.py")
    answer_path.write_text(f"def get_greeting(): return {NON_ASCII_TEXT!r}", encoding="utf-8")
    options = ["--exercises", "checks.py", "--json", "grades.json", "--feedback", "reports"]
    result = subprocess.run(
        [sys.executable, "-m", "retrylab", "grade", answer_path, *options],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert b"Traceback" not in result.stderr
    assert b"It greets" in result.stdout, result.stderr
    [submission] = json.loads(Path("grades.json").read_bytes())["submissions"]
    assert submission["name"] == answer_path.name
    [page] = Path("reports").glob("*.html")
    assert NON_ASCII_TEXT in page.read_text(encoding="utf-8")
