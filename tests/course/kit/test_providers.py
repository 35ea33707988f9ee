import asyncio

import httpx
import pytest
from starlette.applications import Starlette

from retrylab import run
from retrylab.course.kit import inputs
from retrylab.course.kit.providers import (
    ProviderKeyStore,
    act,
    make_idempotent_route,
    open_provider,
)


def get_responses(requests, plan="", **options):
    """Return (status, id) for each (delay in seconds, key, cents). Each payment takes 1 s."""

    async def send_requests(world):
        keys = ProviderKeyStore(**options)

        async def perform_payment(request):
            await asyncio.sleep(1)
            return 201, {"id": await request.process.effect("pay", **request.body)}

        async def send_request(delay, key, cents):
            await asyncio.sleep(delay)
            headers = {"Idempotency-Key": key} if key else {}
            try:
                response = await world.client("bank").post(
                    "/", json={"cents": cents}, headers=headers
                )
            except httpx.TransportError:
                return None
            return response.status_code, response.json().get("id")

        world.serve(
            "bank",
            lambda p: Starlette(routes=[make_idempotent_route(p, "/", keys, perform_payment)]),
        )
        return await asyncio.gather(*(send_request(*request) for request in requests))

    return run(send_requests, plan).value


@pytest.mark.parametrize(
    ("first", "second", "options", "expected"),
    [
        ("k", (5, "k", 1), {}, (201, 1)),
        ("k", (5, '"k"', 1), {}, (201, 1)),
        ("k", (5, "other", 1), {}, (201, 2)),
        (None, (5, None, 1), {}, (201, 2)),
        ("k", (0.5, "k", 1), {}, (409, None)),
        ("k", (0.5, "k", 1), {"wait_for_in_flight": True}, (201, 1)),
        ("k", (5, "k", 2), {}, (422, None)),
        ("k", (5, "k", 2), {"compare_requests": False}, (201, 1)),
        ("k", (59.9, "k", 1), {"ttl": 60}, (201, 1)),
        ("k", (60.1, "k", 1), {"ttl": 60}, (201, 2)),
    ],
)
def test_idempotent_route_responds_to_second_request_per_store_options(
    first, second, options, expected
):
    assert get_responses([(0, first, 1), second], **options) == [(201, 1), expected]


@pytest.mark.parametrize("step", ["effect pay", "reply POST /"])
def test_key_store_releases_key_on_crash_only_if_work_is_unfinished(step):
    assert get_responses([(0, "k", 1), (5, "k", 1)], f"crash at bank {step}") == [None, (201, 1)]


def test_act_deduplicates_each_distinct_string_key():
    keys = [*inputs.generate_strings(20), *inputs.make_similar_strings(), '"k1"', " k1"]

    async def run_worker_scenario(world):
        async def main(process):
            return [await act(process, "refund", key) for key in keys * 2]

        open_provider(world)
        return await world.spawn("worker", main)

    assert run(run_worker_scenario).value == [f"refund_{n + 1}" for n in range(len(keys))] * 2
