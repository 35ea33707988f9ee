"""`retrylab start` exits when it receives a stop signal."""

import json
import os
import subprocess
import sys

import httpx
import pytest


@pytest.fixture
def server(tmp_path):
    """Provide a running `retrylab start` whose log is a pipe with no reader."""
    settings = {"ServerApp": {"open_browser": False, "port": 0}, "LabApp": {"open_browser": False}}
    (tmp_path / "jupyter_server_config.json").write_text(json.dumps(settings))
    environment = os.environ | {
        **{f"JUPYTER_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "DATA", "RUNTIME")},
        "PYTHONUNBUFFERED": "",
    }
    with subprocess.Popen(
        [sys.executable, "-m", "retrylab", "start", tmp_path / "workspace"],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert any(b"is running at" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle.")
def test_sigterm_during_log_write_stops_server(server):
    url = next(line for line in server.stderr if b"http://127.0.0.1" in line).split()[-1].decode()
    missing_page = httpx.URL(url).copy_with(path="/" + "x" * 20_000)
    # Each 404 is logged with its path, so the pipe fills and the server blocks in a log write.
    with httpx.Client(trust_env=False, timeout=3) as client, pytest.raises(httpx.ReadTimeout):
        for _ in range(100):
            client.get(missing_page)

    server.terminate()

    server.communicate(timeout=60)
    assert server.returncode == 0
