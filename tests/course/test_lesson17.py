import pytest

WITH_RETRYLAB = """
import asyncio, json, time
from retrylab.agents.approvals import Approvals, Waiting
from retrylab.agents.loop import ToolError
from retrylab.agents.threads import Thread
from retrylab.course.lesson17.scaffold import TOOLS
from retrylab.tools import Harness, Policy

async def expense_agent(redis, client, model, claim, request):
    harness, approvals = Harness(client, TOOLS), Approvals(redis)

    async def call_harness(name, arguments, **options):
        result = await harness.call(name, arguments, **options)
        if result.error == "no-answer":
            raise TimeoutError(result.message)
        if result.status != "done":
            raise ToolError(result.message)
        return result.value

    async def call_tool(call):
        if call.name != "submit_expense_report":
            return await call_harness(call.name, call.arguments, key=call.id)

        def perform(key):
            return call_harness(call.name, call.arguments, key=key)

        try:
            return await approvals.spend(claim, call, perform)
        except Waiting:
            decision = "approved"
            if call.arguments["cents"] > 50000:
                decision = await call_harness("ask_grace", call.arguments, policy=Policy.RETRY)
            if decision == "pending":
                raise
            await approvals.decide(claim, approve=decision == "approved", by="Grace")
            return await approvals.spend(claim, call, perform)

    thread = await Thread.load(redis, claim)
    await thread.say(request, key="request")
    try:
        answer = await thread.run(model, call_tool)
    except Waiting:
        return "waiting"
    calls = [call for message in thread.messages for call in message.calls]
    for session in {c.arguments["session"] for c in calls if c.name == "run_command"}:
        await harness.close(session)
    return answer
"""

PLAIN = """
import asyncio, json, uuid
import httpx

async def expense_agent(redis, client, model, claim, request):
    async def send_request(method, path, **options):
        for attempt in range(6):
            try:
                response = await client.request(method, path, **options)
                if response.status_code != 409 and response.status_code < 500:
                    return response.json()
            except httpx.TransportError:
                pass
            await asyncio.sleep(2**attempt)
        raise TimeoutError(path)

    async def post_tool(name, arguments, key=None, **params):
        headers = {"Idempotency-Key": key} if key else {}
        options = {"json": arguments, "headers": headers, "params": params}
        return await send_request("POST", f"/{name}", **options)

    async def run_tool_call(call):
        name, arguments = call["name"], call["arguments"]
        same = [c for m in log for c in m.get("calls", []) if c["name"] == name]
        if name == "run_command":
            return await post_tool(name, arguments, seq=len(same))
        if name != "submit_expense_report":
            return await post_tool(name, arguments, call["id"])
        if arguments != same[0]["arguments"]:
            return {"message": "The amount is fixed."}
        if arguments["cents"] > 50000:
            decision = (await post_tool("ask_grace", arguments))["result"]
            if decision == "pending":
                return None
            if decision == "denied":
                return {"message": "Grace denied it."}
        found = await post_tool("find_expense_report", {"reference": claim})
        return found if found["result"] else await post_tool(name, arguments, claim)

    name = f"log:{claim}"
    stored = await redis.hgetall(name)
    log = [{"role": "user", "content": request}]
    log += [json.loads(stored[at]) for at in sorted(stored, key=int)]
    while log[-1]["role"] != "assistant" or log[-1]["calls"]:
        if log[-1]["role"] == "assistant":
            call = log[-1]["calls"][0]
            response = await run_tool_call(call)
            if response is None:
                return "waiting"
            error = "result" not in response
            content = str(response) if error else json.dumps(response["result"])
            message = {"role": "tool", "call_id": call["id"], "content": content, "error": error}
        else:
            message = (await model(log)).model_dump()
        if not await redis.hsetnx(name, len(log), json.dumps(message)):
            return "waiting"
        log.append(message)
    (opened,) = [m["content"] for m in log if m["content"].startswith('"tools.')]
    await send_request("DELETE", f"/sessions/{json.loads(opened)}")
    return log[-1]["content"]
"""

REPLACES_THE_SESSION = """
        if result.error == "session-lost":
            fresh = await call_harness("open_terminal_session", {})
            return await call_harness(name, arguments | {"session": fresh})
        if result.error == "no-answer":"""
NO_ANSWER = '\n        if result.error == "no-answer":'
FIND = 'await post_tool("find_expense_report", {"reference": claim})'
FIND_THEN_FILE = 'found if found["result"] else await post_tool(name, arguments, claim)'
SAVE = "if not await redis.hsetnx(name, len(log), json.dumps(message)):"
STORED = "await redis.hgetall(name)"

MISTAKES = {
    "no stored state": (PLAIN, STORED, "await redis.delete(name) and {} or {}", "second terminal"),
    "a record that expires": (
        PLAIN,
        "log.append(message)",
        "log.append(message); await redis.expire(name, 5 * 86400)",
        "second terminal",
    ),
    "one thread for all claims": (
        WITH_RETRYLAB,
        "load(redis, claim)",
        "load(redis, 'ada')",
        "a different message",
    ),
    "appends the request again": (
        WITH_RETRYLAB,
        'key="request"',
        "key=str(len(thread.messages))",
        "once",
    ),
    "no approval": (PLAIN, "> 50000", "> 500000", "without approval"),
    "asks at the limit": (PLAIN, "> 50000", ">= 50000", "Grace was asked about 50000"),
    "waits in memory": (
        PLAIN,
        "return None",
        "await asyncio.sleep(10**6)",
        "still running after five minutes",
    ),
    "pending as an error": (PLAIN, "return None", "return {'message': 'wait'}", "not answered"),
    "ignores a denial": (PLAIN, '== "denied"', '== "no"', "after Grace's denial"),
    "hides a denial": (PLAIN, "Grace denied it.", "Error.", "does not contain 'denied'"),
    "accepts a lower amount after a denial": (
        PLAIN,
        'arguments != same[0]["arguments"]',
        "False",
        "49000 cents were filed for trip-42 after Grace's denial",
    ),
    "keyed by call id": (
        PLAIN,
        FIND_THEN_FILE,
        'await post_tool(name, arguments, call["id"])',
        "filed twice: every attempt",
    ),
    "keyed by amount": (
        PLAIN,
        "arguments, claim)",
        'arguments, str(arguments["cents"]))',
        "another intent",
    ),
    "ignores key expiry": (PLAIN, FIND, '{"result": None}', "keys expire after a day"),
    "equal commands as one": (
        WITH_RETRYLAB,
        "key=call.id",
        "key=call.arguments.get('command', call.id).encode().hex()",
        "does not contain 'filed.log'",
    ),
    "replaces a lost session": (
        WITH_RETRYLAB,
        NO_ANSWER,
        REPLACES_THE_SESSION,
        "to replace the lost session",
    ),
    "errors as results": (
        PLAIN,
        '"error": error',
        '"error": False',
        "return an error to the model",
    ),
    "unknown as failed": (
        WITH_RETRYLAB,
        "raise TimeoutError",
        "raise ToolError",
        "only for a rejection",
    ),
    "never closes": (WITH_RETRYLAB, "await harness.close(session)", "pass", "left open"),
    "replaces the final answer": (WITH_RETRYLAB, "return answer", "return 'Filed.'", "neither"),
    "answer not recorded": (
        PLAIN,
        SAVE,
        SAVE.replace("if", 'if (message["role"] == "tool" or message["calls"]) and'),
        "Record the final answer",
    ),
    "last write wins": (PLAIN, SAVE, SAVE.replace("hsetnx", "hset")[:-1] + " + 1:", "second"),
    "keys that are not stored": (WITH_RETRYLAB, ", key=call.id", "", "second terminal"),
    "numbers from the session": (
        PLAIN,
        "seq=len(same)",
        'seq=(await send_request("GET", "/sessions/" + arguments["session"])).get("last", 0) + 1',
        "written twice",
    ),
    "lets the amount go down": (
        PLAIN,
        'arguments != same[0]["arguments"]',
        'arguments["cents"] > (first := same[0]["arguments"]["cents"])'
        ' or arguments["cents"] <= 50000 < first or 50000 < arguments["cents"] < first',
        "already fixed at 4200",
    ),
    "a lowercased claim name": (
        WITH_RETRYLAB,
        "load(redis, claim)",
        "load(redis, claim.lower())",
        "a different message",
    ),
    "the date in the key": (
        WITH_RETRYLAB,
        "key=key)",
        "key=f'{key}{time.time() // 86400}')",
        "filed twice",
    ),
    "leaves closing to another worker": (
        PLAIN,
        '    await send_request("DELETE"',
        '    if await redis.sadd("closing", claim): await send_request("DELETE"',
        "left open",
    ),
    "no retries": (PLAIN, "range(6)", "range(1)", "TimeoutError"),
}


@pytest.mark.parametrize(
    "source", [WITH_RETRYLAB, PLAIN], ids=["retrylab components", "httpx and redis"]
)
def test_expense_agent_check_accepts_correct_answers(grade_source, source):
    verdict = grade_source("expense_agent", source)
    assert verdict.passed, verdict.message


def test_expense_agent_check_fails_lease_without_conditional_write_under_stall(grade_source):
    lease = "if not await redis.set(f'lock:{claim}', 1, nx=True, ex=60): return 'waiting'"
    source = PLAIN.replace("    stored = ", f"    {lease}\n    stored = ")
    source = source.replace(SAVE, "if await redis.hset(name, len(log), json.dumps(message)) < 0:")
    verdict = grade_source("expense_agent", source)
    assert verdict.plan.startswith("stall") and "second terminal" in verdict.message


@pytest.mark.parametrize("mistake", MISTAKES)
def test_expense_agent_check_rejects_incorrect_answer_with_reason(grade_source, mistake):
    source, old, new, message = MISTAKES[mistake]
    assert source.count(old) == 1
    verdict = grade_source("expense_agent", source.replace(old, new))
    assert verdict.status == "failed" and message in verdict.message, verdict.message


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 'waiting'", "Ada has no answer"),
        ("raise TimeoutError('no')", "TimeoutError"),
        ("return (await model(request)).content", "a list of Message"),
        (
            "m = [dict(role='user', content=request)]; await model([*m, await model(m)])",
            "unanswered call",
        ),
    ],
)
def test_expense_agent_check_fails_incomplete_answers(grade_source, body, message):
    source = f"async def expense_agent(redis, client, model, claim, request):\n    {body}"
    verdict = grade_source("expense_agent", source)
    assert verdict.status == "failed" and message in verdict.message, verdict.message
