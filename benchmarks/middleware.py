"""Compare the latency of `IdempotencyMiddleware` to asgi-idempotency-header's, on redis-server.

Set IDEMPOTENCY_HEADER to a directory into which that package is installed.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import redis.asyncio
from measuring import Row, print_table
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from retrylab.idempotency import IdempotencyMiddleware, KeyStore

ROUNDS = 200


def create_order(item_count: int) -> dict:
    items = [
        {"sku": f"sku-{index}", "quantity": index % 7, "price": index * 137 / 100, "note": "gift"}
        for index in range(item_count)
    ]
    return {"items": items}


BODIES = {
    "a small request": create_order(2),
    "100 KB of JSON objects": create_order(1460),
    "100 KB of text in JSON": {"document": "lorem ipsum " * 8330},
}


async def handle_order(request):
    return JSONResponse({"field_count": len(await request.json())}, 201)


@contextmanager
def start_redis_server() -> Iterator[str]:
    """Run redis-server on a temporary Unix socket, and yield the socket's path."""
    with tempfile.TemporaryDirectory() as directory:
        socket_path = Path(directory, "redis.sock")
        command = ["redis-server", "--port", "0", "--unixsocket", socket_path, "--save", ""]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as server:
            try:
                while not socket_path.exists() and server.poll() is None:
                    time.sleep(0.01)
                yield str(socket_path)
            finally:
                server.terminate()


async def measure_request_ms(app, key: str, body: bytes, *, expect_replay: bool) -> float:
    """Return the real milliseconds that `app` takes to answer a POST of `body` with `key`."""
    headers = [(b"content-type", b"application/json"), (b"idempotency-key", key.encode())]
    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b"", "headers": headers}
    messages = []

    async def receive_request():
        return {"type": "http.request", "body": body}

    async def record_message(message):
        messages.append(message)

    start_time = time.perf_counter()
    await app(scope, receive_request, record_message)
    elapsed_ms = (time.perf_counter() - start_time) * 1000
    is_replay = b"idempotent-replayed" in dict(messages[0]["headers"])
    assert (messages[0]["status"], is_replay) == (201, expect_replay), messages
    return elapsed_ms


def create_apps(client: redis.asyncio.Redis) -> list:
    """Return one app behind retrylab's middleware and, if it is installed, behind the peer's."""
    app = Starlette(routes=[Route("/", handle_order, methods=["POST"])])
    apps = [IdempotencyMiddleware(app, KeyStore(client), tenant=lambda scope: "acme")]
    peer_directory = os.environ.get("IDEMPOTENCY_HEADER")
    if peer_directory:
        sys.path.append(peer_directory)
        from idempotency_header_middleware import IdempotencyHeaderMiddleware
        from idempotency_header_middleware.backends import RedisBackend

        apps.append(IdempotencyHeaderMiddleware(app, RedisBackend(client)))
    return apps


def format_latencies(retrylab_ms: float, peer_ms: float | None = None) -> str:
    if peer_ms is None:
        return f"{retrylab_ms:.2f} ms"
    return (
        f"{retrylab_ms:.2f} ms against asgi-idempotency-header's {peer_ms:.2f} ms: "
        f"{retrylab_ms / peer_ms:.1f}×"
    )


async def compare_middleware(socket_path: str) -> list[Row]:
    rows = []
    async with redis.asyncio.Redis(unix_socket_path=socket_path) as client:
        apps = create_apps(client)
        for body_name, document in BODIES.items():
            body = json.dumps(document).encode()
            samples = defaultdict(list)
            for _ in range(ROUNDS):
                for index, app in enumerate(apps):
                    key = uuid.uuid4().hex
                    for is_replay in (False, True):
                        elapsed_ms = await measure_request_ms(
                            app, key, body, expect_replay=is_replay
                        )
                        samples[index, is_replay].append(elapsed_ms)
            for is_replay, label in ((False, "first attempt"), (True, "replay")):
                medians = [median(samples[index, is_replay]) for index in range(len(apps))]
                rows.append(Row(f"Middleware, {body_name}: {label}", format_latencies(*medians)))
    return rows


def run_benchmark() -> Iterator[Row]:
    if not shutil.which("redis-server"):
        yield Row("The idempotency middleware", "not run: redis-server is not on PATH")
        return
    with start_redis_server() as socket_path:
        yield from asyncio.run(compare_middleware(socket_path))


if __name__ == "__main__":
    print_table(run_benchmark())
