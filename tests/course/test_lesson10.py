import pytest

CONSUMER = """
import asyncio, uuid
async def consume_safely(redis, worker, handle):
    while True:
        _, jobs, _ = await redis.xautoclaim("jobs", "workers", worker, 15_000, count=1)
        if not jobs:
            new = await redis.xreadgroup("workers", worker, {"jobs": ">"}, count=1, block=5000)
            jobs = new[0][1] if new else []
        for id, fields in jobs:
            pending = await redis.xpending_range("jobs", "workers", id, id, 1)
            if not pending:
                continue
            if pending[0]["times_delivered"] > 3:
                both = redis.pipeline()
                await both.xadd("jobs:dead", fields).xack("jobs", "workers", id).execute()
                continue
            try:
                await handle(id, fields)
            except Exception:
                continue
            await redis.xack("jobs", "workers", id)
"""

POLLING_CONSUMER = """
import asyncio
DEAD_LETTER = '''if redis.call('XACK', 'jobs', 'workers', ARGV[1]) == 1 then
  redis.call('XADD', 'jobs:dead', '*', 'why', 'gave up', unpack(ARGV, 2)) end'''
async def consume_safely(redis, worker, handle):
    while True:
        if idle := await redis.xpending_range("jobs", "workers", "-", "+", 1, idle=8000):
            jobs = await redis.xclaim("jobs", "workers", worker, 8000, [idle[0]["message_id"]])
        elif new := await redis.xreadgroup("workers", worker, {"jobs": ">"}, count=1):
            jobs = new[0][1]
        else:
            await asyncio.sleep(3)
            continue
        for id, fields in jobs:
            if await redis.hincrby("tries", id) > 5:
                await redis.eval(DEAD_LETTER, 0, id, *sum(fields.items(), ()))
                continue
            try:
                await handle(f"job {id}", fields)
                await redis.xack("jobs", "workers", id)
                await redis.xdel("jobs", id)
            except Exception:
                pass
"""

# Reads new jobs while nothing is pending, which the checker must not treat as completion.
READING_FIRST_CONSUMER = """
async def consume_safely(redis, worker, handle):
    while True:
        for fresh in (True, False):
            if fresh:
                new = await redis.xreadgroup("workers", worker, {"jobs": ">"}, 1, 2000)
                jobs = new[0][1] if new else []
            else:
                jobs = (await redis.xautoclaim("jobs", "workers", worker, 15_000, count=1))[1]
            for id, fields in jobs:
                for entry in await redis.xpending_range("jobs", "workers", id, id, 1):
                    end = redis.pipeline().xack("jobs", "workers", id)
                    try:
                        if entry["times_delivered"] > 5:
                            end.xadd("jobs:dead", fields)
                        else:
                            await handle(id, fields)
                    except Exception:
                        continue
                    await end.execute()
"""

# Between attempts, a job is neither unread nor pending.
SORTED_SET_CONSUMER = """
import json, time
CLAIM_DUE_JOB = '''local due = redis.call('ZRANGEBYSCORE', 'due', 1, ARGV[1], 'LIMIT', 0, 1)[1]
  or redis.call('ZRANGEBYSCORE', 'due', 0, 0, 'LIMIT', 0, 1)[1]
if not due then return nil end
redis.call('ZADD', 'due', ARGV[1] + 20, due)
return {due, redis.call('HINCRBY', 'tries', due, 1)}'''
async def consume_safely(redis, worker, handle):
    while True:
        _, jobs, _ = await redis.xautoclaim("jobs", "workers", worker, 9000)
        for _, new in await redis.xreadgroup("workers", worker, {"jobs": ">"}, block=2000):
            jobs += new
        for id, fields in jobs:
            both = redis.pipeline().zadd("due", {json.dumps([id, fields]): 0}, nx=True)
            await both.xack("jobs", "workers", id).execute()
        while taken := await redis.eval(CLAIM_DUE_JOB, 0, int(time.time())):
            (id, fields), done = json.loads(taken[0]), redis.pipeline().zrem("due", taken[0])
            try:
                done.xadd("jobs:dead", fields) if taken[1] > 4 else await handle(id, fields)
            except Exception:
                continue
            await done.execute()
"""

RESUMER = """
from retrylab.agents.loop import unanswered
from retrylab.agents.model import Message
async def resume_from_log(redis, log, model, call_tool, repeatable):
    messages = [Message.model_validate_json(f["message"]) for _, f in await redis.xrange(log)]
    async def save(message):
        await redis.xadd(log, {"message": message.model_dump_json()})
        messages.append(message)
    for call in unanswered(messages)[:1]:
        if call.name not in repeatable:
            await save(Message(role="tool", call_id=call.id, content="unknown", error=True))
    while True:
        for call in unanswered(messages):
            await save(Message(role="tool", call_id=call.id, content=await call_tool(call)))
        if messages[-1].role == "assistant":
            return messages[-1].content
        await save(await model(messages))
"""

MARKING_RESUMER = """
from retrylab.agents.loop import ToolError, run_agent
from retrylab.agents.model import Message
async def resume_from_log(redis, log, model, call_tool, repeatable):
    async def call_once(call):
        if call.name in repeatable or await redis.sadd("begun", call.id):
            return await call_tool(call)
        raise ToolError("unknown")
    messages = [Message.model_validate_json(f["message"]) for _, f in await redis.xrange(log)]
    save = lambda message: redis.xadd(log, {"message": message.model_dump_json()})
    return (await run_agent(model, call_once, messages, save=save))[-1].content
"""

LOOP_HEADER = "    while True:"
CLAIM = 'await redis.xautoclaim("jobs", "workers", worker, 15_000, count=1)'
READ_FIRST = """next(((0, new, 0) for _, new in
    await redis.xreadgroup("workers", worker, {"jobs": ">"}, count=1)), None)"""
DEAD_LETTER_IF_ABSENT = """if fields not in [f for _, f in await redis.xrange("jobs:dead")]:
                    both.xadd("jobs:dead", fields)
                await both.xack("jobs", "workers", id).execute()"""
TEXT_IS_FINAL = """        if messages[-1].role == "assistant" and messages[-1].content:
            return messages[-1].content
        for call in unanswered(messages):"""
WITHOUT_TEXT = (
    "save((m := await model(messages)).model_copy(update={'content': ''} if m.calls else {}))"
)
ACK = 'await redis.xack("jobs", "workers", id)'
DEAD_LETTER = 'await both.xadd("jobs:dead", fields).xack("jobs", "workers", id).execute()'


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("consume_safely", CONSUMER),
        ("consume_safely", POLLING_CONSUMER),
        ("consume_safely", READING_FIRST_CONSUMER),
        ("consume_safely", SORTED_SET_CONSUMER),
        ("resume_from_log", RESUMER),
        ("resume_from_log", MARKING_RESUMER),
    ],
    ids=[
        "autoclaim",
        "polling",
        "reads first",
        "stores jobs in a sorted set",
        "first call unknown",
        "marks its calls",
    ],
)
def test_checker_accepts_different_correct_answers(grade_source, name, source):
    verdict = grade_source(name, source)
    assert verdict.passed, verdict.message


def test_resume_checker_rejects_marker_that_expires_before_restart(grade_source):
    source = MARKING_RESUMER.replace('sadd("begun", call.id)', "set(call.id, 1, nx=True, ex=3600)")
    assert "happened twice" in grade_source("resume_from_log", source).message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    while True:", "    for _ in ():", "returned"),
        ("            try:", f"            {ACK}\n            try:", "never completed"),
        ("15_000", "10**9", "never completed"),
        ("15_000", "120_000", "within 60 s"),
        ("15_000", "0", "live worker"),
        ("count=1, block", "count=100, block", "live worker"),
        (", block=5000", "", "idle worker"),
        ("handle(id,", "handle(str(uuid.uuid4()),", "done twice"),
        ("handle(id,", "handle(str(fields),", "equal fields"),
        ("handle(id,", "handle(id.partition('-')[0],", "both got the key"),
        ("except Exception", "except (RuntimeError, OSError)", "stopped with KeyError"),
        ("block=5000", "block=250", "more than five per second"),
        (", block=5000)", ") or await asyncio.sleep(90)", "waited over a minute"),
        ("15_000", "0 if await redis.sadd('started', worker) else 15_000", "live worker"),
        ("15_000", "60_000", "within 60 s"),
        ("15_000, count=1", "15_000", "same batch as the job that kills its worker"),
        (CLAIM, f"{READ_FIRST} or {CLAIM}", "new jobs are waiting"),
        (DEAD_LETTER, DEAD_LETTER_IF_ABSENT, "added twice"),
        (
            DEAD_LETTER,
            f"await redis.xadd('jobs:dead', {{'id': id}}); {ACK}",
            "lacks the job's fields",
        ),
        (
            "Exception:\n                continue",
            "Exception:\n                pass",
            "never completed",
        ),
        ("except Exception", "except KeyError", "stopped with RuntimeError"),
        ("> 3", "> 1000", "jobs:dead 0 times"),
        ("> 3", "> 8", "not 3 to 5"),
        ("> 3", "> 1", "could have succeeded"),
        ('dead", fields', 'dead", {"order": fields["order"]}', "lacks"),
        (DEAD_LETTER, f'await redis.xadd("jobs:dead", fields); {ACK}', "jobs:dead 2 times"),
        (DEAD_LETTER, f'{ACK}; await redis.xadd("jobs:dead", fields)', "jobs:dead 0 times"),
        ("if not pending:", "if False:", "IndexError"),
    ],
)
def test_consumer_checker_rejects_incorrect_answer_with_specific_message(
    grade_source, old, new, message
):
    assert old in CONSUMER
    verdict = grade_source("consume_safely", CONSUMER.replace(old, new))
    assert verdict.status == "failed" and message in verdict.message, verdict.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    while True:", "    return 'Done'\n    while True:", "before the log held"),
        ("[:1]", "[:0]", "happened twice"),
        ("[:1]", "", "at most one outcome unknown"),
        ("call.name not in repeatable", "True", "safe to repeat"),
        ("call.name not in repeatable", "call.name == 'email'", "happened twice"),
        ('"unknown", error=True', '"failed", error=True', 'log "unknown"'),
        ('"unknown", error=True', '"sent"', "never ran"),
        ("await save(await model(messages))", "messages.append(await model(messages))", "before"),
        ("await redis.xrange(log)", "await redis.xrange(log, count=1)", "differ"),
        ("return messages[-1].content", "return 'Done'", "you returned"),
        ("        for call in unanswered(messages):", TEXT_IS_FINAL, "even if it has text"),
        ('role == "assistant":', 'role == "assistant" and messages[-1].content:', "called again"),
        ("await call_tool(call)", "await call_tool(call) or 'ok'", "which returned ''"),
        ("await call_tool(call)", "(await call_tool(call))[:1000]", "The log records"),
        (LOOP_HEADER, "    for _ in range(10):", "before the log held"),
        ("xrange(log)", "xrange(log, count=100)", "differ"),
        ("save(await model(messages))", WITHOUT_TEXT, "never returned"),
    ],
)
def test_resume_checker_rejects_incorrect_answer_with_specific_message(
    grade_source, old, new, message
):
    assert old in RESUMER
    verdict = grade_source("resume_from_log", RESUMER.replace(old, new))
    assert verdict.status == "failed" and message in verdict.message, verdict.message


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("set(call.id, 1, nx=True, ex=60)", "happened twice"),
        ('sadd("begun", str(call))', "Nothing crashed"),
    ],
    ids=["a marker that expires", "a marker by content"],
)
def test_resume_checker_rejects_short_lived_or_content_based_marker(grade_source, new, message):
    verdict = grade_source(
        "resume_from_log", MARKING_RESUMER.replace('sadd("begun", call.id)', new)
    )
    assert verdict.status == "failed" and message in verdict.message, verdict.message


def test_resume_checker_reports_violation_when_answer_catches_exceptions(grade_source):
    duplicating_source = RESUMER.replace("[:1]", "[:0]").replace(
        "await call_tool(call)", "await run(call)"
    )
    catching_wrapper = """    async def run(call):
        try:
            return await call_tool(call)
        except Exception:
            return "email_1"
"""
    verdict = grade_source(
        "resume_from_log", duplicating_source.replace(LOOP_HEADER, catching_wrapper + LOOP_HEADER)
    )
    assert "happened twice" in verdict.message
