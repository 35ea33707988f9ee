"""A failed check opens on the row where its rule broke, and names the cause."""

import json

import pytest

from retrylab.course.checking import catalog
from retrylab.grading.execution.evaluator import grade_document
from retrylab.grading.exercises.catalog import select_entries
from retrylab.grading.submissions.notebook import Document

ORDER = """
def place_order_once(sql, customer, key, item, quantity):
    with sql:
        rows = sql.execute("SELECT units FROM stock WHERE item = ?", [item]).fetchall()
        insert = "INSERT OR IGNORE INTO orders (customer, key, item, quantity) VALUES (?, ?, ?, ?)"
        cursor = sql.execute(insert, [customer, key, item, quantity])
        if not cursor.rowcount:
            query = "SELECT id FROM orders WHERE customer = ? AND key = ?"
            return sql.execute(query, [customer, key]).fetchone()[0]
        if not rows or rows[0][0] < quantity:
            return sql.rollback()
        sql.execute("UPDATE stock SET units = ? WHERE item = ?", [rows[0][0] - quantity, item])
        sql.execute("INSERT INTO outbox (order_id) VALUES (?)", [cursor.lastrowid])
        return cursor.lastrowid
"""
CREDIT = """
async def credit_once(redis, key, account, cents):
    if record := await redis.get(f"credit:{key}"):
        return int(record)
    balance = int(await redis.get(f"balance:{account}") or 0) + cents
    await redis.set(f"balance:{account}", balance)
    await redis.set(f"credit:{key}", balance)
    return balance
"""
CHARGE = """
import httpx

async def charge_once(client, customer, cents):
    for attempt in range(3):
        try:
            response = await client.post("/charges", json={"customer": customer, "cents": cents})
            return response.json().get("id")
        except httpx.TransportError:
            pass
"""
HANDLE = """
import json

async def handle_once(redis, tenant, key, body, perform):
    name, request = json.dumps([tenant, key]), json.dumps(body, sort_keys=True)
    if record := await redis.set(name, json.dumps([request, None]), nx=True, get=True, ex=15):
        first_request, result = json.loads(record)
        if first_request != request:
            return 422, {}
        return (409, {}) if result is None else (200, result)
    result = await perform(body)
    await redis.set(name, json.dumps([request, result]), ex=2 * 86400)
    return 200, result
"""
PAY = """
import httpx, json

async def pay_through_once(redis, provider, key, cents):
    if record := await redis.get(key):
        return json.loads(record)
    try:
        headers = {"Idempotency-Key": json.dumps(key)}
        response = await provider.post("/payments", json={"cents": cents}, headers=headers)
    except httpx.TransportError:
        return 503, {}
    outcome = (402, {}) if response.is_client_error else (200, response.json())
    await redis.set(key, json.dumps(outcome))
    return outcome
"""
CACHE = """
import json

async def cached_setup(redis, tenant, name, version, build):
    key = json.dumps([tenant, name, version])
    if cached := await redis.get(key):
        return json.loads(cached)
    await redis.set(f"lock:{key}", 1, nx=True, ex=10)
    result = await build()
    await redis.set(key, json.dumps(result), ex=60)
    return result
"""
REFUND = """
async def durable_refund(redis, ticket, desk):
    if not await redis.get(ticket):
        await redis.set(ticket, await desk.propose(), ex=3600)
    await desk.ask(int(await redis.get(ticket)))
    return "waiting"
"""
BUDGET = """
import httpx

def retry_budget(ratio, burst):
    async def call(send):
        for attempt in range(4):
            try:
                return await send()
            except httpx.TransportError:
                if attempt == 3:
                    raise
    return call
"""
GUARD = """
def stop_loops(model):
    async def guarded(messages):
        decision = await model(messages)
        return decision
    return guarded
"""
CONSUME = """
async def consume_safely(redis, worker, handle):
    while True:
        _, jobs, _ = await redis.xautoclaim("jobs", "workers", worker, 15_000, count=1)
        if not jobs:
            for _, new in await redis.xreadgroup("workers", worker, {"jobs": ">"}, 1, block=999):
                jobs += new
        for entry_id, fields in jobs:
            await handle(entry_id, fields)
            await redis.xack("jobs", "workers", entry_id)
"""
RESUME = """
from retrylab.agents.model import Message

async def resume_from_log(redis, log, model, call_tool, repeatable):
    messages = [Message.model_validate_json(f["message"]) for _, f in await redis.xrange(log)]
    while True:
        decision = await model(messages)
        await redis.xadd(log, {"message": decision.model_dump_json()})
        messages.append(decision)
        if not decision.calls:
            return decision.content
        for call in decision.calls:
            result = Message(role="tool", call_id=call.id, content=await call_tool(call))
            await redis.xadd(log, {"message": result.model_dump_json()})
            messages.append(result)
"""
WRONG_RETURN = """
async def NAME(PARAMETERS):
    return "wrong"
"""
PARAMETERS_BY_EXERCISE = {
    "search_with_retry": "client, query",
    "submit_expense_once": "client, reference, cents",
    "ensure_clone": "client, session, url, directory",
    "mixed_tool_policy": "client, tool, arguments",
    "accept_handoff": "client, note",
    "cached_setup": "redis, tenant, name, version, build",
    "externalize_cart": "redis, *request",
    "resume_from_log": "redis, log, model, call_tool, repeatable",
    "guard_tool_call": "call, user, tools, redis, approve, perform",
}

FAILURES = {
    "lost update": (
        "place_order_once",
        ORDER,
        "shop-2 read the stock, shop-1 changed",
        "UPDATE stock",
    ),
    "missing message": (
        "place_order_once",
        ORDER.replace("INSERT INTO outbox (order_id) VALUES (?)", "SELECT ?"),
        "never ship",
        "sql.execute(insert",
    ),
    "wrong id": ("place_order_once", ORDER.replace("SELECT id", "SELECT 7"), "7", "execute(query"),
    "lost credit": (
        "credit_once",
        CREDIT,
        "bank-2 read balance:ada, bank-1 changed",
        'set(f"balance:',
    ),
    "wrong repeat": ("credit_once", CREDIT.replace("int(record)", "0"), "repeat", "return 0"),
    "second charge": (
        "charge_once",
        CHARGE.replace('.get("id")', '["id"]').replace(
            "            return r", "            if response.is_success:\n                return r"
        ),
        "twice",
        "client.post",
    ),
    "wrong result": ("charge_once", CHARGE.replace('"id"', '"di"'), "id", "return response"),
    "expired claim": ("handle_once", HANDLE, "had expired, 15 s after", "await perform"),
    "false decline": ("pay_through_once", PAY, "409 was read as a decline", "return outcome"),
    "expired credit record": (
        "credit_once",
        CREDIT.replace('{key}", balance)', '{key}", balance, ex=600)'),
        "'credit:k1' had expired, 10 min after",
        "return balance",
    ),
    "expired payment record": (
        "pay_through_once",
        PAY.replace("dumps(outcome))", "dumps(outcome), ex=7200)"),
        "'order-1' had expired, 2 h after",
        "provider.post",
    ),
    "expired result and lock": (
        "cached_setup",
        CACHE,
        "60 s after its last write, and the key 'lock:",
        "await build()",
    ),
    "endless retry": (
        "charge_once",
        "import asyncio\nasync def charge_once(*args):\n    while True: await asyncio.sleep(7)",
        "still running",
        "asyncio.sleep(7)",
    ),
    "suppressed cancellation": (
        "charge_once",
        "import asyncio\nasync def charge_once(*args):\n"
        "    try: await asyncio.sleep(999)\n    except BaseException: return None",
        "still running",
        "asyncio.sleep(999)",
    ),
    "worker exception": (
        "consume_safely",
        "async def consume_safely(*args):\n    return {}['cents']",
        "KeyError",
        "['cents']",
    ),
    "expired amount": ("durable_refund", REFUND, "'A17' had expired", "desk.propose()"),
    "exceeded budget": ("retry_budget", BUDGET, "allow 5", "await send()"),
    "too few attempts": ("retry_budget", BUDGET.replace("== 3", "== 1"), "too soon", "raise"),
    "retried bug": (
        "retry_budget",
        BUDGET.replace("httpx.TransportError", "Exception"),
        "ValueError was retried",
        "await send()",
    ),
    "unstopped loop": ("stop_loops", GUARD, "not stopped", "return decision"),
    "early reclaim": ("consume_safely", CONSUME.replace("15_000", "10"), "twice", "xautoclaim"),
    "late reclaim": ("consume_safely", CONSUME.replace("15_000", "99_000"), "waited", "xautoclaim"),
    "busy polling": ("consume_safely", CONSUME.replace("999", "9"), "round trips", "xreadgroup"),
    "shared job key": (
        "consume_safely",
        CONSUME.replace("handle(entry_id", "handle(worker"),
        "both got the key",
        "await handle",
    ),
    "early acknowledgement": (
        "consume_safely",
        CONSUME.replace("await handle(entry_id, fields)", "pass"),
        "acknowledged too early",
        "xack",
    ),
    "wrong logged result": (
        "resume_from_log",
        RESUME.replace("await call_tool(call)", "'ok'"),
        "never ran",
        "result.model_dump_json",
    ),
    "unlogged decision": (
        "resume_from_log",
        RESUME.replace('await redis.xadd(log, {"message": decision.model_dump_json()})', "pass"),
        "before the log held it",
        "await call_tool",
    ),
    "key without expiry": (
        "cached_setup",
        CACHE.replace(", ex=60", ""),
        "no expiry",
        "redis.set(key",
    ),
    "uncaught exception": ("charge_once", CHARGE.replace('.get("id")', "[0]"), "KeyError", "[0]"),
    "blocking sleep": (
        "charge_once",
        "import time\nasync def charge_once(*args):\n    time.sleep(1)",
        "blocks every task",
        "time.sleep(1)",
    ),
    "unfinished workflow": (
        "durable_refund",
        REFUND.replace("await desk.ask(int(await redis.get(ticket)))", "pass"),
        "never asked",
        "redis.get(ticket)",
    ),
}
for exercise_name, parameters in PARAMETERS_BY_EXERCISE.items():
    source = WRONG_RETURN.replace("NAME", exercise_name).replace("PARAMETERS", parameters)
    FAILURES[f"wrong result of {exercise_name}"] = (exercise_name, source, "", 'return "wrong"')


@pytest.mark.parametrize("name", FAILURES)
def test_failure_opens_on_marked_row_and_relevant_line(name):
    exercise_name, source, expected_text, expected_code = FAILURES[name]
    (entry,) = select_entries(catalog(), (), [exercise_name])
    document = Document.from_sources(source)
    verdict = grade_document(entry.load_exercise(), document, with_diagrams=True)
    assert expected_text in verdict.message
    steps = json.loads(verdict.steps)
    row = steps["rows"][steps["opening"]]
    code = steps["code"][row["code"]]
    assert row["broke"]
    assert verdict.diagram_text.count("raises KeyError") <= 1
    assert expected_code in code["lines"][code["line"] - code["first"]]
