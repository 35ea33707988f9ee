"""Shared test configuration: optional dependencies, a real Redis server and nbval hooks."""

import functools
import gc
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import redis

NON_TEXT_MIME_TYPES = ("text/html", "image/svg+xml")


def pytest_configure():
    # Kernels inherit this. A progress bar would make their output depend on the machine's speed.
    os.environ["RETRYLAB_PROGRESS"] = "0"


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += NON_TEXT_MIME_TYPES


def pytest_itemcollected(item):
    """Make nbval compare a `prediction` cell with the outputs stored in its `folded` metadata."""
    cell = getattr(item, "cell", None)
    if cell and cell.outputs:
        cell.outputs = cell.outputs[0].get("metadata", {}).get("folded", cell.outputs)


def pytest_runtest_setup(item):
    """Skip the output comparison for a `needs-NAME` cell whose dependency is missing.

    NAME is a program, `embeddings` or `fork`. The cell still runs, but its output differs.
    """
    cell = getattr(item, "cell", None)
    for tag in cell.metadata.get("tags", []) if cell else []:
        if not tag.startswith("needs-"):
            continue
        reason = _get_unavailable_reason(tag.removeprefix("needs-"))
        if reason:
            _fail_in_ci(reason)
            item.options["check"] = False


@functools.cache
def _get_unavailable_reason(name):
    if name == "fork":
        return None if sys.platform == "linux" else "only Linux forks child processes"
    if name != "embeddings":
        return None if shutil.which(name) else f"{name} is not on PATH"
    from retrylab.agents.embeddings import Embedder, Unavailable

    try:
        Embedder()
    except Unavailable as error:
        return str(error)
    return None


def _fail_in_ci(reason):
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"{reason}, and CI must run every test", pytrace=False)


@pytest.fixture(scope="session")
def require_dependency():
    """A function that skips the test (or fails it in CI) if `module` or `program` is missing.

    `require_dependency(program="node")` returns the program's path.
    """

    def require_dependency(*, module=None, program=None):
        if module and not importlib.util.find_spec(module):
            reason = f"the module {module} is not installed"
        elif program and not shutil.which(program):
            reason = f"{program} is not on PATH"
        else:
            return shutil.which(program) if program else None
        _fail_in_ci(reason)
        pytest.skip(reason)

    return require_dependency


@pytest.fixture(scope="module", autouse=True)
def _freeze_heap():
    """Exclude the objects of imports and of earlier test files from the garbage collector.

    Full collections and the SQLite guard would otherwise scan all of them, again and again.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture
def default_sigint_handler():
    """Restore Python's SIGINT handler, which a shell's background jobs inherit as ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def _redis_server(require_dependency, tmp_path_factory):
    """The URL of a Redis server per pytest process, so that workers do not share keys."""
    program = require_dependency(program="redis-server")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no"],
        cwd=tmp_path_factory.mktemp("redis"),
        stdout=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + 30
        while server.poll() is None and time.monotonic() < deadline:
            try:
                socket.create_connection(("127.0.0.1", port), timeout=1).close()
                break
            except OSError:
                time.sleep(0.02)
        else:
            pytest.fail(f"redis-server did not start on port {port}")
        yield f"redis://127.0.0.1:{port}/0"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def redis_url(_redis_server):
    """The URL of a real, empty Redis server."""
    with redis.Redis.from_url(_redis_server) as client:
        client.flushall()
    return _redis_server
