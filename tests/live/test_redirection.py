"""Every connection of a live process goes to its run, whatever address it names."""

import socket

import httpx
import pytest
from redis import Redis
from starlette.responses import Response

from retrylab import live


def test_connection_to_external_server_is_redirected_to_run():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        async def main(process):
            Redis(host="127.0.0.1", port=port, socket_timeout=20, password="x").set("order", 1)

        async def read_order_after_job(world):
            await world.spawn("agent", main)
            return await world.redis.get("order")

        run = live.run(read_order_after_job)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert run.value == "1", run.message
    assert [str(step) for step in run.steps] == ["agent redis SET #1", "agent return #1"]


def test_connection_to_world_url_is_not_redirected():
    async def scenario(world):
        world.serve("shop", lambda process: Response(status_code=201))
        shop_url, redis_url = world.url("shop"), world.redis_url

        async def main(process):
            response = httpx.post(shop_url, trust_env=False, timeout=60)
            return response.status_code, Redis.from_url(redis_url).incr("visits")

        return await world.spawn("agent", main)

    run = live.run(scenario)
    assert run.value == (201, 1), run.message
