"""The faults `throttle` and `outage`, which a gateway applies."""

import asyncio

import pytest
from starlette.responses import PlainTextResponse

import retrylab
from retrylab.core.faults.plan import Plan


def make_shop(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            await process.effect("charge")
            await PlainTextResponse("ok")(scope, receive, send)

    return handle_request


async def poll_shop(world):
    world.serve("shop", make_shop)
    responses = []
    for _ in range(5):
        responses.append(await world.client("shop").post("/"))
        await asyncio.sleep(4)
    return responses


@pytest.mark.parametrize(("qualifier", "retry_after"), [("", "1"), (" for 29.5s", "30")])
def test_throttle_returns_one_429_without_running_handler(qualifier, retry_after):
    run = retrylab.run(poll_shop, f"throttle{qualifier} at shop POST / #1")
    assert [response.status_code for response in run.value] == [429, 200, 200, 200, 200]
    assert run.value[0].headers["Retry-After"] == retry_after
    assert len(run.effects()) == 4
    assert "429 Too Many Requests" in repr(run)


@pytest.mark.parametrize(
    ("qualifier", "expected_statuses"),
    [("", [200, 503, 503, 503, 200]), (" for 5s", [200, 503, 503, 200, 200])],
)
def test_outage_returns_503_for_its_duration_as_one_fault(qualifier, expected_statuses):
    run = retrylab.run(poll_shop, f"outage{qualifier} at shop POST / #2")
    assert [response.status_code for response in run.value] == expected_statuses
    assert len(run.effects()) == expected_statuses.count(200)
    assert len(run.plan) == 1
    assert repr(run).count("[outage]") == expected_statuses.count(503)


def test_urllib3_waits_for_retry_after_of_throttle():
    urllib3 = pytest.importorskip("urllib3")

    def send_request():
        return urllib3.PoolManager(retries=urllib3.Retry(1)).request("GET", "http://shop/").status

    async def scenario(world):
        world.serve("shop", make_shop)
        return await world.spawn("job", lambda process: asyncio.to_thread(send_request))

    run = retrylab.run(scenario, "throttle for 7s at shop GET /")
    assert run.value == 200, run
    assert [round(request.time) for request in run.requests()] == [0, 7]


def test_outage_spares_other_services_and_fault_free_clients():
    async def scenario(world):
        world.serve("shop", make_shop)
        world.serve("bank", make_shop)
        clients = [world.client("shop"), world.client("bank"), world.client("shop", faults=[])]
        statuses = [(await client.post("/")).status_code for client in clients]
        await world.settle()
        return [*statuses, (await clients[0].post("/")).status_code]

    assert retrylab.run(scenario, "outage for 1min at shop POST /").value == [503, 200, 200, 200]


@pytest.mark.parametrize(
    "text",
    [
        "throttle at a GET / #1",
        "throttle for 10s at a GET / #1",
        "outage for 90s at a GET / #2",
        "drop-store-request at a sql COMMIT #1; restart-store at a redis GET #3",
    ],
)
def test_plan_text_round_trips(text):
    assert str(Plan.parse(text)) == text
