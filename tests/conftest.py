"""Fixtures for real servers on loopback, and for sending signals to real processes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest
import redis.asyncio
from redis.asyncio.retry import Retry

from retrylab.core.clients.redis_options import make_resend_options

CTRL_C_SCRIPT = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


class Terminal:
    """Signals a process that was started with `popen_options`, which give it a separate session."""

    if sys.platform == "win32":
        popen_options = {"creationflags": subprocess.CREATE_NO_WINDOW}
    else:
        popen_options = {"start_new_session": True}

    def send_signal(self, process, signal_name):
        """Send SIGINT to the whole group of `process`, as Ctrl-C does, and others to it alone."""
        if signal_name == "SIGKILL":
            process.kill()
        elif signal_name == "SIGTERM":
            process.terminate()
        elif sys.platform == "win32":
            subprocess.run([sys.executable, "-c", CTRL_C_SCRIPT, str(process.pid)], check=True)
        else:
            os.killpg(process.pid, signal.SIGINT)


@pytest.fixture
def terminal():
    return Terminal()


@pytest.fixture(scope="session")
def redis_8_options():
    """Return options that give an older `Redis(host, port)` the resend behaviour of redis-py 8."""
    return {} if redis.VERSION >= (8,) else make_resend_options(Retry)


@pytest.fixture
async def make_default_redis(redis_url, redis_8_options):
    """Provide a factory for `Redis(host, port)`, which unlike `from_url` resends commands."""
    clients = []

    def make_default_redis(port=urlsplit(redis_url).port, **options):  # noqa: B008
        options = {"decode_responses": True} | redis_8_options | options
        clients.append(redis.asyncio.Redis(host="127.0.0.1", port=port, **options))
        return clients[-1]

    yield make_default_redis
    for client in clients:
        await client.connection_pool.disconnect()


class RedisProxy:
    """A TCP proxy to Redis that injects faults.

    It drops the reply to the next command that contains `drop_reply_to`, and forwards nothing while
    `is_unresponsive` is true.
    """

    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.drop_reply_to = None
        self.is_unresponsive = False
        self.tasks = []

    async def forward_connection(self, client_reader, client):
        self.tasks.append(asyncio.current_task())
        server_reader, server = await asyncio.open_connection("127.0.0.1", self.upstream_port)
        should_drop_reply = False

        async def forward_replies():
            while (data := await server_reader.read(65536)) and not should_drop_reply:
                client.write(data)
            client.close()

        self.tasks.append(asyncio.create_task(forward_replies()))
        with suppress(ConnectionError, asyncio.CancelledError):
            while data := await client_reader.read(65536):
                if self.drop_reply_to and self.drop_reply_to.encode() in data:
                    self.drop_reply_to, should_drop_reply = None, True
                if not self.is_unresponsive:
                    server.write(data)
        server.close()
        client.close()


@pytest.fixture
async def redis_proxy(redis_url, make_default_redis):
    """Provide a `RedisProxy` to `redis_url`, with a default client in its `redis` attribute."""
    proxy = RedisProxy(urlsplit(redis_url).port)
    server = await asyncio.start_server(proxy.forward_connection, "127.0.0.1", 0)
    proxy.redis = make_default_redis(server.sockets[0].getsockname()[1])
    yield proxy
    server.close()
    for task in proxy.tasks:
        task.cancel()
    await asyncio.gather(*proxy.tasks, return_exceptions=True)
    assert proxy.drop_reply_to is None, (
        f"No command contained {proxy.drop_reply_to!r}, so no reply was dropped."
    )


@pytest.fixture
def serve_http():
    """Return a context manager factory: `async with serve_http(app) as url` runs uvicorn."""
    import uvicorn

    @asynccontextmanager
    async def serve_http(app):
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            task = asyncio.create_task(server.serve([listener]))
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                await task

    return serve_http
