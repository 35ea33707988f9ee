import asyncio

import httpx
import pytest

import retrylab
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.tools import Harness, Policy, ToolError, affinity, lab, tool, tool_app

REPORT = {"reference": "trip", "cents": 5}
EMAIL = {"to": "grace", "text": "hi"}
FAULTS_WITHOUT_DUPLICATE = [*NETWORK_FAULTS[:-1], "stall", "crash"]


def make_call_scenario(called_tool, arguments, *, must_succeed, policy=None):
    async def run_call_scenario(world):
        world.serve("tools", tool_app([called_tool]), instances=2, route=affinity)
        harness = Harness(world.client("tools"), [called_tool], deadline=40)
        result = await harness.call(called_tool.name, arguments, policy=policy)
        await world.settle()
        allowed_effect_counts = {"done": [1], "failed": [0], "unknown": [0, 1]}[result.status]
        assert called_tool.kind == "stateless-read" or len(world.effects()) in allowed_effect_counts
        assert result.status == "done" or not must_succeed

    return run_call_scenario


@pytest.mark.parametrize(
    ("called_tool", "arguments", "faults", "must_succeed"),
    [
        (lab.search_docs, {"query": "taxi"}, None, True),
        (lab.submit_expense_report, REPORT, [*NETWORK_FAULTS, "stall"], True),
        (lab.submit_expense_report, REPORT, ["crash", "drop-response"], False),
        (lab.submit_legacy_report, REPORT, FAULTS_WITHOUT_DUPLICATE, False),
        (lab.submit_legacy_report, REPORT, ["refuse", "drop-response", "error-after"], True),
        (lab.send_email, EMAIL, FAULTS_WITHOUT_DUPLICATE, False),
        (lab.send_email, EMAIL, ["refuse"], True),
    ],
)
def test_declared_policy_reports_status_consistent_with_effects(
    called_tool, arguments, faults, must_succeed
):
    result = retrylab.explore(
        make_call_scenario(called_tool, arguments, must_succeed=must_succeed), 2, faults=faults
    )
    assert result.ok, result


def test_forced_retry_policy_produces_counterexample():
    scenario = make_call_scenario(lab.send_email, EMAIL, must_succeed=False, policy=Policy.RETRY)
    assert retrylab.explore(scenario, 1, faults=FAULTS_WITHOUT_DUPLICATE).counterexample


@pytest.mark.parametrize("fault", ["drop-request", "drop-response", "error-before", "delay"])
def test_unprotected_write_is_not_resent(run_with_tools, fault):
    async def run_unprotected_write(world, harness, client):
        result = await harness.call("send_email", EMAIL, key="changes-nothing")
        return result.status, result.attempts, len(world.requests())

    plan = f"{fault} at tools POST /send_email"
    assert run_with_tools([lab.send_email], run_unprotected_write, plan) == ("unknown", 1, 1)


def test_settles_within_allows_resubmission_and_duplicates_if_too_short():
    def explore_with_settle_time(seconds):
        called_tool = lab.submit_legacy_report.model_copy(update={"settles_within": seconds})
        scenario = make_call_scenario(called_tool, REPORT, must_succeed=True)
        return retrylab.explore(scenario, 2, faults=["drop-request", "delay"])

    assert explore_with_settle_time(11).ok
    assert len(explore_with_settle_time(1).counterexample.effects()) == 2


@pytest.mark.parametrize(
    ("max_faults", "faults"), [(1, None), (2, ["drop-response", "delay", "crash"])]
)
def test_commands_run_once_in_order_or_report_session_lost(max_faults, faults):
    async def run_session_commands(world):
        world.serve("tools", tool_app([lab.run_command]), instances=2, route=affinity)
        harness = Harness(world.client("tools"), [lab.run_command])
        session = (await harness.call("open_terminal_session")).value
        results = [
            await harness.call("run_command", {"session": session, "command": f"echo {n} >> log"})
            for n in (1, 2)
        ]
        await world.settle()
        written = [effect["text"] for effect in world.effects("write")]
        assert written == ["1\n", "2\n"][: len(written)]
        for text, result in zip(["1\n", "2\n"], results, strict=True):
            assert result.status == "unknown" or (text in written) == (result.status == "done")
            assert result.error in (None, "session-lost")
            assert result.error is None or any(event.kind == "crash" for event in world.trace)

    # The default search has a stall that outlasts the harness's deadline.
    result = retrylab.explore(run_session_commands, max_faults, faults=faults, stall=10)
    assert result.ok, result


def test_persisted_keys_prevent_duplicates_after_caller_crash():
    tools = [lab.submit_expense_report, lab.run_command]

    async def main(process):
        harness = Harness(process.client("tools"), tools)
        await harness.call("submit_expense_report", REPORT, key="a")
        session = (await harness.call("open_terminal_session", key="b")).value
        for key in "cd":
            arguments = {"session": session, "command": "echo hi >> log && cat log"}
            result = await harness.call("run_command", arguments, key=key)
        return result.value["output"]

    async def run_caller_crash_scenario(world):
        world.serve("tools", tool_app(tools), faults=[])
        assert await world.spawn("agent", main) == "hi\nhi\n"
        assert [effect.text for effect in world.effects()] == ["report", "write", "write"]

    assert retrylab.explore(run_caller_crash_scenario, 2, faults=["crash"]).ok


def test_timed_out_command_neither_blocks_nor_runs_after_next_command(run_with_tools):
    async def run_timeout_scenario(world, harness, client):
        session = (await harness.call("open_terminal_session")).value
        results = [
            await harness.call("run_command", {"session": session, "command": f"touch {name}"})
            for name in "ab"
        ]
        await world.settle()
        return [result.status for result in results], [effect["path"] for effect in world.effects()]

    plan = "delay at tools POST /run_command #1"
    assert run_with_tools([lab.run_command], run_timeout_scenario, plan, deadline=1) == (
        ["unknown", "done"],
        ["b"],
    )


def test_concurrent_calls_from_two_harnesses_share_session(run_with_tools):
    async def run_concurrent_calls(world, harness, client):
        session = (await harness.call("open_terminal_session")).value
        other_harness = Harness(client, [lab.run_command])
        arguments = {"session": session, "command": "touch x"}
        calls = [caller.call("run_command", arguments) for caller in (harness, other_harness) * 2]
        return [result.status for result in await asyncio.gather(*calls)], len(world.effects())

    assert run_with_tools([lab.run_command], run_concurrent_calls) == (["done"] * 4, 4)


def test_reused_key_fails_without_retry(run_with_tools):
    async def reuse_key(world, harness, client):
        session = (await harness.call("open_terminal_session")).value
        for n in (1, 2):
            command = {"session": session, "command": f"touch {n}"}
            results = [
                await harness.call("run_command", command, key="c"),
                await harness.call("submit_expense_report", REPORT | {"cents": n}, key="r"),
            ]
        return [(result.status, result.error, result.attempts) for result in results]

    tools = [lab.run_command, lab.submit_expense_report]
    assert run_with_tools(tools, reuse_key) == [("failed", "key-reused", 1)] * 2


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (ToolError("No.", code="declined"), "failed", "declined"),
        (KeyError(), "unknown", "tool-raised"),
    ],
)
def test_stored_error_determines_status_after_lost_response(run_with_tools, error, status, code):
    @tool(kind="stateless-write", keyed=True)
    async def send_payment(context):
        raise error

    async def run_stored_error_scenario(world, harness, client):
        result = await harness.call("send_payment")
        return result.status, result.error, result.attempts

    assert run_with_tools(
        [send_payment], run_stored_error_scenario, "drop-response at tools POST /send_payment"
    ) == (status, code, 2)


def test_keyed_write_falls_back_to_lookup_if_record_is_lost(run_with_tools):
    async def run_lost_record_scenario(world, harness, client):
        return (await harness.call("submit_expense_report", REPORT)).value

    assert (
        run_with_tools(
            [lab.submit_expense_report], run_lost_record_scenario, "crash at tools redis EVAL #2"
        )
        == "R1"
    )


def test_outage_is_failed_with_generated_key_and_unknown_with_caller_key(run_with_tools):
    async def run_outage_scenario(world, harness, client):
        world.service.kill("tools", restart=False)
        calls = [harness.call("submit_expense_report", REPORT, key=key) for key in (None, "k")]
        return [(await call).status for call in calls]

    assert run_with_tools([lab.submit_expense_report], run_outage_scenario) == ["failed", "unknown"]


def test_invalid_call_returns_error_without_sending(run_with_tools):
    async def make_invalid_call(world, harness, client):
        calls = [("sned_email", EMAIL), ("send_email", {"to": 3}), ("send_email", "hello")]
        return [(await harness.call(*call)).error for call in calls], world.requests()

    assert run_with_tools([lab.send_email], make_invalid_call) == (
        ["no-such-tool", *["bad-arguments"] * 2],
        [],
    )


@pytest.mark.parametrize("body", [b"<html>", b"{}", b'{"result": 3}'])
async def test_malformed_200_response_to_write_is_unknown(body):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=body))
    async with httpx.AsyncClient(transport=transport, base_url="http://tools") as client:
        result = await Harness(client, [lab.send_email]).call("send_email", EMAIL)
    assert (result.status, result.error, result.attempts) == ("unknown", "bad-reply", 1)


@pytest.mark.parametrize("key", ["", "a b", "é", "k" * 256])
async def test_call_rejects_invalid_key(key):
    with pytest.raises(ValueError, match="key must be"):
        await Harness(None, [lab.send_email]).call("send_email", EMAIL, key=key)


def test_different_credentials_get_wrong_caller_without_second_effect(run_with_tools):
    async def call_with_different_credentials(world, harness, client):
        results = []
        for token in ("ada", "grace"):
            client.headers["Authorization"] = token
            results.append(await harness.call("submit_expense_report", REPORT, key="k"))
        return results[1], len(world.effects())

    result, effect_count = run_with_tools(
        [lab.submit_expense_report], call_with_different_credentials
    )
    assert (result.error, result.value, effect_count) == ("wrong-caller", None, 1)


def test_token_refresh_after_lost_response_is_unknown(run_with_tools):
    def add_fresh_token(request):
        request.headers["Authorization"] = next(tokens)
        return request

    async def run_token_refresh_scenario(world, harness, client):
        client.auth = add_fresh_token
        result = await harness.call("submit_expense_report", REPORT)
        return result.status, result.error, len(world.effects())

    tokens = iter(["expired", "refreshed"])
    plan = "drop-response at tools POST /submit_expense_report #1"
    assert run_with_tools([lab.submit_expense_report], run_token_refresh_scenario, plan) == (
        "unknown",
        "wrong-caller",
        1,
    )


async def test_gateway_401_after_lost_response_is_unknown():
    requests = []

    def handle_request(request):
        requests.append(request)
        if len(requests) == 1:
            raise httpx.ReadTimeout("")
        return httpx.Response(401, json={"error": "expired", "message": "The token expired."})

    transport = httpx.MockTransport(handle_request)
    async with httpx.AsyncClient(transport=transport, base_url="http://tools") as client:
        harness = Harness(client, [lab.submit_expense_report])
        result = await harness.call("submit_expense_report", REPORT)
    assert (result.status, result.error) == ("unknown", "expired")


def test_oversized_result_is_returned_once_and_repeat_is_unknown(run_with_tools):
    @tool(kind="stateless-write", keyed=True)
    async def export_data(context) -> str:
        await context.process.effect("export")
        return "x" * 10_000_000

    async def request_oversized_result(world, harness, client):
        first = await harness.call("export_data", key="k")
        repeat = await harness.call("export_data", key="k")
        return len(first.value), repeat.status, repeat.error, len(world.effects())

    assert run_with_tools([export_data], request_oversized_result) == (
        10_000_000,
        "unknown",
        "response-too-large",
        1,
    )
