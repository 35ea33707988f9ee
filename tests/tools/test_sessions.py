import asyncio

import pytest

import retrylab
from retrylab.tools import Harness, ToolError, affinity, lab, tool, tool_app

SHELL_TOOLS = [lab.run_command]


async def open_session(harness):
    return (await harness.call("open_terminal_session")).value


async def send_command(client, session, command, seq=None):
    body, params = {"session": session, "command": command}, {} if seq is None else {"seq": seq}
    response = await client.post("/run_command", json=body, params=params)
    return response.status_code, response.json().get("error") or response.json()["result"]["output"]


async def get_session_count(client):
    return (await client.get("/sessions")).json()["open"]


def test_expired_closed_invalid_and_lost_sessions_have_distinct_errors(run_with_tools):
    async def collect_session_errors(world, harness, client):
        idle, closed = await open_session(harness), await open_session(harness)
        await harness.close(closed)
        await asyncio.sleep(61)
        results = [
            await send_command(client, session, "pwd") for session in (idle, closed, "nonsense")
        ]
        lost = await open_session(harness)
        world.service.kill("tools")
        return [*results, await send_command(client, lost, "pwd"), await get_session_count(client)]

    assert run_with_tools(SHELL_TOOLS, collect_session_errors, idle=60) == [
        (410, "session-expired"),
        (410, "session-closed"),
        (400, "bad-arguments"),
        (410, "session-lost"),
        0,
    ]


def test_affinity_avoids_wrong_instance_error_of_round_robin(run_with_tools):
    async def run_routing_scenario(world, harness, client):
        session = await open_session(harness)
        return [(await send_command(client, session, "pwd"))[1] for _ in range(2)]

    assert run_with_tools(SHELL_TOOLS, run_routing_scenario, instances=2, route=None) == [
        "wrong-instance",
        "/home/ada\n",
    ]
    assert run_with_tools(SHELL_TOOLS, run_routing_scenario, instances=3) == ["/home/ada\n"] * 2


def test_keep_alive_resets_idle_timer(run_with_tools):
    async def send_keep_alive(world, harness, client):
        session, results = await open_session(harness), []
        for idle_seconds in (59, 59, 61):
            await asyncio.sleep(idle_seconds)
            results.append((await harness.keep_alive(session)).error)
        return results

    assert run_with_tools(SHELL_TOOLS, send_keep_alive, idle=60) == [None, None, "session-expired"]


def test_session_stays_open_while_command_runs(run_with_tools):
    class State:
        close_count = 0

        def close(self):
            State.close_count += 1

    @tool(kind="stateful", opens_session=True)
    async def create_state(context):
        return State()

    @tool(kind="stateful", session=create_state)
    async def get_close_count(context) -> int:
        await asyncio.sleep(20)
        return State.close_count

    async def run_slow_command(world, harness, client):
        session = (await harness.call("create_state")).value
        no_timeout_client = world.client("tools", timeout=None)
        running_request = asyncio.create_task(
            no_timeout_client.post("/get_close_count", json={"session": session})
        )
        await asyncio.sleep(15)
        close_statuses = [(await harness.close(session)).status for _ in range(2)]
        return (await running_request).json(), close_statuses, State.close_count

    assert run_with_tools([get_close_count], run_slow_command, idle=5) == (
        {"result": 0},
        ["done", "done"],
        1,
    )


def test_retried_create_leaks_no_session():
    def route_request(request, names):
        return request.headers.get("Instance") or affinity(request, names)

    async def create_session_with_retry(world):
        service = world.serve("tools", tool_app(SHELL_TOOLS), instances=2, route=route_request)
        harness = Harness(world.client("tools"), SHELL_TOOLS)
        session = await open_session(harness)
        await world.settle()
        assert (await harness.close(session)).status == "done"
        for name in service.instances:
            assert await get_session_count(world.client("tools", headers={"Instance": name})) == 0

    # The default search has a stall that outlasts the harness's deadline.
    result = retrylab.explore(create_session_with_retry, 2, stall=10)
    assert result.ok, result


def test_repeated_create_does_not_reopen_closed_or_lost_session(run_with_tools):
    async def repeat_create_request(world, harness, client):
        async def create_session():
            return (await harness.call("open_terminal_session", key="k")).value

        first = await create_session()
        await harness.close(first)
        assert (await create_session(), await get_session_count(client)) == (first, 0)
        world.service.kill("tools")
        assert await create_session() != first
        return await send_command(client, first, "pwd")

    assert run_with_tools(SHELL_TOOLS, repeat_create_request) == (410, "session-lost")


def test_create_key_is_scoped_to_tenant_and_request(run_with_tools):
    async def create_tenant_sessions(world, harness, client):
        async def create_session(tenant, files):
            headers = {"Idempotency-Key": "k", "Tenant": tenant}
            response = await client.post("/open_terminal_session", json=files, headers=headers)
            return response.json()

        assert await create_session("ada", {}) != await create_session("grace", {})
        return (await create_session("ada", {"files": {}}))["error"]

    def get_tenant_header(scope):
        return dict(scope["headers"])[b"tenant"].decode()

    assert (
        run_with_tools(SHELL_TOOLS, create_tenant_sessions, tenant=get_tenant_header)
        == "key-reused"
    )


def test_create_returns_429_at_max_sessions(run_with_tools):
    async def exceed_max_sessions(world, harness, client):
        await open_session(harness)
        response = await client.post("/open_terminal_session")
        return response.status_code, bool(await open_session(harness)), world.now > 30

    assert run_with_tools(SHELL_TOOLS, exceed_max_sessions, idle=30, max_sessions=1) == (
        429,
        True,
        True,
    )


def test_failed_create_releases_key_and_session_slot(run_with_tools):
    pending_errors = [ToolError("Not now.", status=429)]

    @tool(kind="stateful", opens_session=True)
    async def create_state(context):
        if pending_errors:
            raise pending_errors.pop()

    async def run_failed_create_scenario(world, harness, client):
        result = await harness.call("create_state")
        return result.status, result.attempts

    assert run_with_tools([create_state], run_failed_create_scenario, max_sessions=1) == ("done", 2)


def test_ended_session_is_reported_lost_after_one_day(run_with_tools):
    async def query_ended_session(world, harness, client):
        old_session = await open_session(harness)
        await asyncio.sleep(25 * 3600)
        await harness.close(await open_session(harness))
        return await send_command(client, old_session, "pwd")

    assert run_with_tools(SHELL_TOOLS, query_ended_session) == (410, "session-lost")


def test_numbered_commands_run_once_and_in_order(run_with_tools):
    async def send_numbered_commands(world, harness, client):
        session = await open_session(harness)
        first, second = "echo 1 >> log && cat log", "echo 2 >> log && cat log"
        calls = [(second, 2), (first, 1), (second, 2), (first, 1), ("pwd", 1)]
        results = [await send_command(client, session, *call) for call in calls]
        duplicate_results = await asyncio.gather(
            *(send_command(client, session, "touch x", 3) for _ in range(2))
        )
        return results, sorted(duplicate_results), len(world.effects("write"))

    assert run_with_tools(SHELL_TOOLS, send_numbered_commands) == (
        [(409, "out-of-order"), (200, "1\n"), (200, "1\n2\n"), (200, "1\n"), (422, "number-taken")],
        [(200, ""), (409, "still-running")],
        3,
    )


@pytest.mark.parametrize("seq", ["0", "-1", "one", "", "9" * 5000])
def test_invalid_sequence_number_is_rejected(run_with_tools, seq):
    async def send_invalid_sequence_number(world, harness, client):
        return await send_command(client, await open_session(harness), "pwd", seq)

    assert run_with_tools(SHELL_TOOLS, send_invalid_sequence_number) == (400, "bad-arguments")


def test_tool_rejects_session_from_another_opener(run_with_tools):
    async def use_mismatched_session(world, harness, client):
        return await send_command(client, (await harness.call("open_workspace")).value, "pwd")

    assert run_with_tools([lab.run_command, lab.clone], use_mismatched_session) == (
        400,
        "bad-arguments",
    )


def test_cancelled_create_is_retried_with_same_key(run_with_tools):
    async def cancel_create_request(world, harness, client):
        result = await harness.call("open_terminal_session")
        return result.status, result.attempts, await get_session_count(client)

    assert run_with_tools(
        SHELL_TOOLS, cancel_create_request, "cancel at tools step start shell"
    ) == (
        "done",
        2,
        1,
    )


def test_cancelled_command_is_unknown_and_not_rerun(run_with_tools):
    async def cancel_command(world, harness, client):
        session = await open_session(harness)
        result = await harness.call("run_command", {"session": session, "command": "rm -r build"})
        return (
            result.status,
            result.error,
            result.attempts,
            await send_command(client, session, "ls build"),
        )

    expected_listing = 200, "b.o\nc.o\n"
    assert run_with_tools(SHELL_TOOLS, cancel_command, "cancel at tools effect rm #2") == (
        "unknown",
        "tool-raised",
        2,
        expected_listing,
    )


def test_create_rejects_key_with_different_credentials(run_with_tools):
    async def create_with_different_credentials(world, harness, client):
        results = []
        for token in ("ada", "grace", "ada"):
            client.headers["Authorization"] = token
            results.append(await harness.call("open_terminal_session", key="k"))
        return results, await get_session_count(client)

    (first, other, repeat), session_count = run_with_tools(
        SHELL_TOOLS, create_with_different_credentials
    )
    assert (other.error, other.value) == ("wrong-caller", None)
    assert (repeat.value, session_count) == (first.value, 1)


def get_tenant(scope):
    return dict(scope["headers"])[b"authorization"].decode().partition("/")[0]


@pytest.mark.parametrize("options", [{}, {"tenant": get_tenant}])
def test_session_rejects_requests_from_another_caller(run_with_tools, options):
    async def send_as_another_caller(world, harness, client):
        client.headers["Authorization"] = "ada"
        session = await open_session(harness)
        await send_command(client, session, "pwd", 1)
        other = world.client("tools", headers={"Authorization": "grace"})
        responses = [
            await send_command(other, session, "pwd", 1),
            await send_command(other, session, "touch x"),
            await other.get(f"/sessions/{session}"),
            await other.delete(f"/sessions/{session}"),
        ]
        assert responses[:2] == [(403, "wrong-caller")] * 2
        assert [response.status_code for response in responses[2:]] == [403, 403]
        return await send_command(client, session, "pwd", 2)

    assert run_with_tools(SHELL_TOOLS, send_as_another_caller, **options) == (200, "/home/ada\n")


def test_query_string_credential_identifies_caller(run_with_tools):
    async def send_query_credentials(world, harness, client):
        client.headers["Idempotency-Key"] = "k"
        paths = [f"/open_terminal_session?api_key={token}" for token in ("ada", "grace")]
        return [(await client.post(path)).status_code for path in paths]

    assert run_with_tools(SHELL_TOOLS, send_query_credentials) == [200, 422]


def test_session_persists_after_token_refresh_with_tenant_callback(run_with_tools):
    async def run_token_refresh_scenario(world, harness, client):
        client.headers["Authorization"] = "ada/expired"
        session = await open_session(harness)
        client.headers["Authorization"] = "ada/refreshed"
        return await send_command(client, session, "pwd")

    assert run_with_tools(SHELL_TOOLS, run_token_refresh_scenario, tenant=get_tenant) == (
        200,
        "/home/ada\n",
    )


def test_session_evicts_oldest_responses_without_rerunning_commands(run_with_tools):
    @tool(kind="stateful", session=lab.open_terminal_session)
    async def export_data(context) -> str:
        await context.process.effect("export")
        return "x" * 4_000_000

    async def run_eviction_scenario(world, harness, client):
        arguments = {"session": await open_session(harness)}
        results = [await harness.call("export_data", arguments, key=key) for key in "abcabc"]
        return [(result.status, result.error) for result in results], len(world.effects("export"))

    done = "done", None
    expected = [done, done, done, ("unknown", "response-too-large"), done, done]
    assert run_with_tools([export_data], run_eviction_scenario) == (expected, 3)
