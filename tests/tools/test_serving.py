import subprocess
import sys

import pytest

from retrylab.tools import lab, tool


@pytest.mark.parametrize(
    ("path", "body", "status", "error"),
    [
        ("/nothing", b"{}", 404, "no-such-tool"),
        ("/search_docs", b"{", 400, "bad-arguments"),
        ("/search_docs", b"\xff", 400, "bad-arguments"),
        ("/search_docs", b"[1]", 400, "bad-arguments"),
        ("/search_docs", b'{"query": 3}', 400, "bad-arguments"),
        ("/run_command", b'{"session": 3, "command": "ls"}', 400, "bad-arguments"),
    ],
)
def test_invalid_request_returns_error_code(run_with_tools, path, body, status, error):
    async def send_invalid_request(world, harness, client):
        response = await client.post(path, content=body)
        return response.status_code, response.json()["error"]

    assert run_with_tools(
        [lab.search_docs, lab.run_command], send_invalid_request, instances=2
    ) == (
        status,
        error,
    )


def test_tool_listing_includes_openers_and_lookups(run_with_tools):
    async def list_tools(world, harness, client):
        return [spec["name"] for spec in (await client.get("/tools")).json()]

    assert run_with_tools([lab.run_command, lab.submit_legacy_report], list_tools) == [
        "open_terminal_session",
        "run_command",
        "submit_legacy_report",
        "find_expense_report",
    ]


def test_invalid_result_returns_500_without_value(run_with_tools):
    @tool(kind="stateless-read")
    async def get_count(context) -> int:
        return "a secret"

    async def request_invalid_result(world, harness, client):
        return await client.post("/get_count")

    response = run_with_tools([get_count], request_invalid_result)
    assert response.status_code == 500
    assert "secret" not in response.text


def test_keyed_tool_reruns_with_same_downstream_key_after_lease_expires(run_with_tools):
    @tool(kind="stateless-write", keyed=True)
    async def send_payment(context) -> str:
        await context.process.effect("send_payment", key=context.key)
        return "paid"

    async def run_lease_expiry_scenario(world, harness, client):
        return (await harness.call("send_payment")).status, [
            effect["key"] for effect in world.effects("send_payment")
        ]

    plan = "crash at tools redis EVAL #2"
    status, (first, second) = run_with_tools(
        [send_payment], run_lease_expiry_scenario, plan, lease=5
    )
    assert (status, first) == ("done", second) and first
    status, keys = run_with_tools([send_payment], run_lease_expiry_scenario, plan)
    assert (status, len(keys)) == ("unknown", 1)


def test_session_id_is_identical_in_first_and_second_run():
    program = """
import retrylab
from retrylab.tools import lab, tool_app

async def scenario(world):
    world.serve("tools", tool_app([lab.run_command, lab.submit_expense_report]))
    return (await world.client("tools").post("/open_terminal_session")).json()["result"]

for _ in range(2):
    print(retrylab.run(scenario).value)
"""
    first, second = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert first == second
    assert first.startswith("tools.")
