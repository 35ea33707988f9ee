import pytest

GUARD = """
import asyncio, collections, time
from retrylab.agents.loop import ToolError

COUNTS = collections.Counter()
COUNT = '''
local n = redis.call('INCR', KEYS[1])
if n == 1 then redis.call('EXPIRE', KEYS[1], 60) end
return n'''

async def increment_then_expire(redis, key):
    if (n := await redis.incr(key)) == 1:
        await redis.expire(key, 60)
    return n

async def increment_then_expire_if_unset(redis, key):
    n = await redis.incr(key)
    await redis.expire(key, 60, nx=True)
    return n

async def set_then_increment(redis, key):
    await redis.set(key, 0, nx=True, ex=60)
    return await redis.incr(key)

async def get_then_increment(redis, key):
    n = int(await redis.get(key) or 0) + 1
    await redis.eval(COUNT, 1, key)
    return n

async def guard_tool_call(call, user, tools, redis, approve, perform):
    try:
        tool = tools[call.name]
        arguments = tool.arguments(**call.arguments).model_dump()
    except (KeyError, ValueError) as error:
        raise ToolError(str(error))
    if await redis.eval(COUNT, 1, user) > 3:
        raise ToolError("slow down")
    if tool.kind != "stateless-read":
        if not await approve(call.name, arguments):
            raise ToolError("denied")
    result = await perform(call.name, arguments)
    try:
        return tool.dump(result)
    except ValueError as error:
        raise ToolError("malformed")
"""
GUARD_BY_WRAPPERS = """
from retrylab.agents.guardrails import rate_limited, validated
from retrylab.agents.loop import ToolError

async def guard_tool_call(call, user, tools, redis, approve, perform):
    async def approve_and_perform(call):
        if tools[call.name].kind == "stateless-read" or await approve(call.name, call.arguments):
            return await perform(call.name, call.arguments)
        raise ToolError("no")

    limited = rate_limited(approve_and_perform, redis, who=user, calls=3, per=60)
    return await validated(limited, tools.values())(call)
"""
LOOPS = """
import json
from retrylab.agents.model import Message

def get_signature(call):
    return call.name, json.dumps(call.arguments, sort_keys=True)

def stop_loops(model):
    kept = set()

    async def guarded(messages):
        asked, seen, stuck = {}, [], set()
        for m in messages:
            if m.role == "user":
                seen, stuck = [], set()
            asked |= {call.id: get_signature(call) for call in m.calls}
            if m.role == "tool":
                if (asked[m.call_id], m.content) in seen:
                    stuck.add(asked[m.call_id])
                seen.append((asked[m.call_id], m.content))
        decision = await model(messages)
        for call in decision.calls:
            if get_signature(call) in stuck:
                return Message(role="assistant", content=f"{call.name} is stuck")
        return decision

    return guarded
"""
LOOPS_BY_STOP_REPEATS = """
from retrylab.agents.guardrails import stop_repeats

def stop_loops(model):
    return stop_repeats(model)
"""
NEW_RESULT = "seen.append("
CLEARS_STUCK_CALL = " " * 20 + "stuck.discard(asked[m.call_id])\n" + " " * 16
WITHOUT_TEXT = "Message(role='assistant', calls=decision.calls) if decision.calls else decision"
APPROVAL = "approve(call.name, arguments)"
CACHED_APPROVAL = f"""(await redis.sismember('yes', call.name)
    or await {APPROVAL} and await redis.sadd('yes', call.name))"""
INCREMENT_CALL = "await redis.eval(COUNT, 1, user)"


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("guard_tool_call", GUARD),
        ("guard_tool_call", GUARD_BY_WRAPPERS),
        ("stop_loops", LOOPS),
        ("stop_loops", LOOPS_BY_STOP_REPEATS),
    ],
    ids=["fixed window", "sliding window", "plain Python", "stop_repeats"],
)
def test_lesson13_checks_accept_correct_answers(grade_source, name, source):
    verdict = grade_source(name, source)
    assert verdict.passed, verdict.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("> 3", "> 0", "You rejected a valid call"),
        ("> 3", "> 4", "4 ran. The limit is 3"),
        ("perform(call.name, arguments)", "perform(call.name, call.arguments)", "validated argu"),
        ("approve(call.name, arguments)", "approve(call.name, call.arguments)", "exact arguments"),
        (
            "await approve(call.name, arguments)",
            "asyncio.create_task(approve('', {}))",
            "approved it",
        ),
        ('!= "stateless-read"', '== "stateless-write"', "open_till ran although"),
        ('tool.kind != "stateless-read"', "True", "never about a read"),
        ("ToolError(str(error))", "ToolError('bad')", "names `delete_orders`"),
        ("return tool.dump(result)", "return result", "only the declared fields"),
        ('ToolError("malformed")', "ToolError(str(error))", "quotes the malformed result"),
        (INCREMENT_CALL, "(COUNTS.update([user]) or COUNTS[user])", "each from a new process"),
        ("COUNT, 1, user", "COUNT, 1, 'all'", "because of Ada's calls"),
        ("COUNT, 1, user", "COUNT, 1, user + call.name", "The limit is 3"),
        ("n == 1 then", "n <= 3 then", "renew the counter's expiry"),
        ("n == 1 then", "true then", "still rejected"),
        ("KEYS[1], 60", "KEYS[1], 30", "59.8 s after"),
        (INCREMENT_CALL, "await get_then_increment(redis, user)", "5 concurrent calls"),
        (INCREMENT_CALL, "await set_then_increment(redis, user)", "expire between two"),
        (
            INCREMENT_CALL,
            "await increment_then_expire_if_unset(redis, user)",
            "2 of ada's 4 calls ran",
        ),
        ("COUNT, 1, user", "COUNT, 1, user.lower()", "another user's calls"),
        ("COUNT, 1, user", "COUNT, 1, f'{user}{time.time() // 86400}'", "59.8 s after"),
        (".model_dump()", ".model_dump(exclude_none=True)", "validated arguments"),
        (".model_dump()", ".__dict__", "validated arguments"),
        ('tool.kind != "stateless-read"', 'not call.name.startswith("get_")', "about a read"),
        ("tool.dump(result)", "tool.dump(result or None)", "rejected a valid call"),
        (APPROVAL, f"asyncio.wait_for({APPROVAL}, 30)", "TimeoutError"),
        (f"await {APPROVAL}", CACHED_APPROVAL, "not approved it"),
        (INCREMENT_CALL, "await increment_then_expire(redis, user)", "no expiry"),
    ],
)
def test_guard_tool_call_check_rejects_incorrect_answer_with_reason(
    grade_source, old, new, message
):
    assert old in GUARD
    verdict = grade_source("guard_tool_call", GUARD.replace(old, new))
    assert verdict.status == "failed" and message in verdict.message, verdict.message


@pytest.mark.parametrize(
    ("old", "new", "case", "message"),
    [
        ("return guarded", "return model", "again and again", "last decision was not stopped"),
        ("get_signature(call) in stuck", "True", "no loop", "You stopped the last"),
        ("m.content)", "'')", "makes progress", "You stopped the last"),
        ("in seen:", "in seen[-1:]:", "back and forth", "was not stopped"),
        ("in seen:", "in seen[-4:]:", "a long cycle", "was not stopped"),
        ("sort_keys=True", "sort_keys=False", "another order", "was not stopped"),
        (", json.dumps(call.arguments, sort_keys=True)", "", "different orders", "You stopped"),
        ("in decision.calls", "in decision.calls[:1]", "in one decision", "was not stopped"),
        ('== "tool"', '== "tool" and not m.error', "same error", "was not stopped"),
        ('m.role == "user"', "False", "asks again", "since the last user message"),
        (
            "get_signature(call) in stuck",
            "kept.update(stuck) or get_signature(call) in kept",
            "asks",
            "stopped",
        ),
        ("{call.name} is stuck", "Sorry.", "again and again", "stuck call, refund"),
        (
            NEW_RESULT,
            f"else:\n{CLEARS_STUCK_CALL}{NEW_RESULT}",
            "a new result",
            "result 'busy' twice",
        ),
        ('== "tool"', '== "tool" and m.content', "an empty result", "was not stopped"),
        ("m.content)", "m.content[:200])", "results that are alike", "You stopped"),
        ("m.content)", "m.content, m.error)", "read the same", "was not stopped"),
        ('m.role == "user"', 'm.role in ("user", "system")', "not the user", "was not stopped"),
        ("        return decision", f"        return {WITHOUT_TEXT}", "no loop", "unchanged"),
    ],
)
def test_stop_loops_check_rejects_incorrect_answer_with_reason(
    grade_source, old, new, case, message
):
    assert old in LOOPS
    verdict = grade_source("stop_loops", LOOPS.replace(old, new))
    assert verdict.status == "failed" and message in verdict.message, verdict.message
    assert case in verdict.case
