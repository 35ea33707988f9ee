import os
import subprocess
import sys
import time

import psutil
import pytest

# A script with no main guard. Its job starts a subprocess, and is then stalled for 200 s.
SCRIPT = """
import asyncio, signal, subprocess, sys
from retrylab import live

signal.signal(signal.SIGINT, signal.default_int_handler)

async def main(process):
    program = "import time; print(flush=True); time.sleep(600)"
    # Under Wine, a process whose parent is killed while creating it never runs or exits.
    subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE).stdout.readline()
    await process.effect("charge")

async def scenario(world):
    job = world.spawn("worker", main)
    while not any(event.kind == "stall" for event in world.trace):
        await asyncio.sleep(0.02)
    print("paused", flush=True)
    await job

live.run(scenario, "stall for 200s at worker effect charge")
"""


def is_process_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_reaper_kills_descendants_when_parent_is_interrupted_or_killed(
    signal_name, tmp_path, terminal
):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        **terminal.popen_options,
    ) as parent:
        assert parent.stdout.readline() == "paused\n", parent.stderr.read()
        descendants = psutil.Process(parent.pid).children(recursive=True)
        terminal.send_signal(parent, signal_name)
        errors = parent.communicate(timeout=60)[1]
    assert len(descendants) >= 3
    if signal_name == "SIGINT":
        assert errors.endswith("no verdict.\n")
    else:
        assert not errors
    deadline = time.monotonic() + 30
    while any(map(is_process_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_process_alive, descendants))
    assert not list(tmp_path.iterdir())
