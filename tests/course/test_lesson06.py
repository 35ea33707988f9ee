import pytest

from .sources import replace_in_source

IMPORTS = (
    "import asyncio, json, time, uuid\nimport httpx\nfrom redis.exceptions import WatchError\n"
)


LUA = '''
SCRIPT = """
local seen = redis.call('GET', KEYS[1])
if seen then return seen end
local balance = redis.call('INCRBY', KEYS[2], ARGV[1])
redis.call('SET', KEYS[1], balance, 'EX', 86400)
return balance
"""

async def credit_once(redis, key, account, cents):
    return int(await redis.eval(SCRIPT, 2, f"credit:{key}", f"balance:{account}", cents))
'''

WATCH = """
async def credit_once(redis, key, account, cents):
    record, name = f"credit:{key}", f"balance:{account}"
    while True:
        async with redis.pipeline() as pipe:
            try:
                await pipe.watch(record, name)
                seen, balance = await pipe.mget(record, name)
                if seen is not None:
                    return int(seen)
                balance = int(balance or 0) + cents
                pipe.multi()
                await pipe.set(name, balance).set(record, balance).execute()
                return balance
            except WatchError:
                continue
"""

LOCK_AND_MULTI = """
async def credit_once(redis, key, account, cents):
    async with redis.lock(f"lock:{account}", timeout=60, sleep=0.5):
        if (seen := await redis.hget(f"credits:{account}", key)) is not None:
            return int(seen)
        balance = int(await redis.get(f"balance:{account}") or 0) + cents
        both = redis.pipeline().set(f"balance:{account}", balance)
        await both.hset(f"credits:{account}", key, balance).execute()
        return balance
"""

CLAIM_THEN_CREDIT = """
async def credit_once(redis, key, account, cents):
    while not await redis.set(f"claim:{key}", 1, nx=True, ex=30):
        if seen := await redis.get(f"credit:{key}"):
            return int(seen)
        await asyncio.sleep(1)
    if seen := await redis.get(f"credit:{key}"):
        return int(seen)
    balance = await redis.incrby(f"balance:{account}", cents)
    await redis.set(f"credit:{key}", balance)
    return balance
"""

MARKER_THEN_CREDIT = """
async def credit_once(redis, key, account, cents):
    if await redis.set(f"credit:{key}", 1, nx=True):
        return await redis.incrby(f"balance:{account}", cents)
    return int(await redis.get(f"balance:{account}"))
"""

INCORRECT_CREDITS = {
    "record after the effect": (CLAIM_THEN_CREDIT, "must hold 1530. It holds 2030"),
    "current balance on a repeat": (MARKER_THEN_CREDIT, "its repeat returned 1530"),
    "five attempts": (replace_in_source(WATCH, "while True", "for _ in range(5)"), "returned None"),
    "twenty attempts": (
        replace_in_source(WATCH, "while True", "for _ in range(20)"),
        "returned None",
    ),
    "record named by the hour": (
        replace_in_source(LUA, "credit:{key}", "credit:{key}:{time.time() // 7200}"),
        "its repeat returned",
    ),
    "one expiry for all records": (
        replace_in_source(
            LOCK_AND_MULTI, ".execute()", '.expire(f"credits:{account}", 3600, nx=True).execute()'
        ),
        "its repeat returned",
    ),
    "a lock that never expires": (
        replace_in_source(LOCK_AND_MULTI, "timeout=60, ", ""),
        "after 5 min",
    ),
    "account in lower case": (
        replace_in_source(LUA, "{account}", "{account.lower()}"),
        "must hold",
    ),
    "record kept a minute": (replace_in_source(LUA, "86400", "60"), "its repeat returned"),
    "balance expires": (
        replace_in_source(WATCH, "name, balance)", "name, balance, ex=86400)"),
        "nothing",
    ),
    "key in lower case": (
        replace_in_source(LUA, "credit:{key}", "credit:{key.lower()}"),
        "must hold",
    ),
    "text for a number": (replace_in_source(LUA, "return int(", "return ("), "as an int"),
    "lost update": (
        replace_in_source(WATCH, "watch(record, name)", "watch(record)"),
        "must hold",
    ),
    "falsy balance": (
        replace_in_source(WATCH, "seen is not None", "int(seen or 0)"),
        "repeat returned",
    ),
    "no new accounts": (replace_in_source(WATCH, "balance or 0", "balance"), "TypeError"),
    "conflict not retried": (replace_in_source(WATCH, "continue", "raise"), "WatchError"),
    "named by content": (
        replace_in_source(LUA, "credit:{key}", "{account}:{cents}"),
        "must hold",
    ),
    "balance before": (
        replace_in_source(LUA, "cents))", "cents)) - cents"),
        "right after that credit",
    ),
}

PASS_THE_KEY = """
async def pay_through_once(redis, provider, key, cents):
    if record := await redis.get(key):
        return tuple(json.loads(record))
    try:
        headers = {"Idempotency-Key": key}
        response = await provider.post("/payments", json={"cents": cents}, headers=headers)
    except httpx.TransportError:
        return 503, {}
    if response.status_code not in (201, 402):
        return 503, {}
    outcome = 200 if response.status_code == 201 else 402, response.json()
    await redis.set(key, json.dumps(outcome), ex=86400)
    return outcome
"""

LEASE = """
RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"

async def pay_through_once(redis, provider, key, cents):
    token = uuid.uuid4().hex
    if old := await redis.set(key, token, nx=True, get=True, ex=120):
        return json.loads(old) if old.startswith("[") else (409, {})
    try:
        headers = {"Idempotency-Key": f'"shop-{key}"'}
        response = await provider.post("/payments", json={"cents": cents}, headers=headers)
        if response.status_code != 402:
            response.raise_for_status()
    except httpx.HTTPError:
        await redis.eval(RELEASE, 1, key, token)
        return 503, {}
    outcome = 200 if response.is_success else 402, response.json()
    await redis.set(key, json.dumps(outcome), ex=86400)
    return outcome
"""

INCORRECT_PAYMENTS = {
    "no key": (replace_in_source(PASS_THE_KEY, ", headers=headers", ""), "no Idempotency-Key"),
    "a key per holder": (replace_in_source(LEASE, "shop-{key}", "{token}"), "a new key"),
    "a key from content": (replace_in_source(LEASE, "shop-{key}", "{cents}"), "has not been paid"),
    "a key that holds the hour": (
        replace_in_source(PASS_THE_KEY, '": key}', '": f"{key}:{time.time() // 3600}"}'),
        "paid twice: a later call to the provider carried a new key",
    ),
    "a key in lower case": (
        replace_in_source(PASS_THE_KEY, '": key}', '": key.lower()}'),
        "not been paid",
    ),
    "a record that a repeat deletes and rewrites": (
        replace_in_source(
            PASS_THE_KEY,
            "redis.get(key):",
            "redis.getdel(key):\n        await redis.set(key, record, ex=86400)",
        ),
        "key had expired",
    ),
    "a slow decline reported as paid": (
        replace_in_source(PASS_THE_KEY, "200 if response.status_code == 201 else 402", "200"),
        "has not been paid",
    ),
    "another amount": (
        replace_in_source(PASS_THE_KEY, '"cents": cents', '"cents": 5000'),
        "paid 3 times",
    ),
    "no lease": (replace_in_source(LEASE, ", ex=120", ""), "never finished"),
    "no fencing": (
        replace_in_source(LEASE, "eval(RELEASE, 1, key, token)", "delete(key)"),
        "was missing",
    ),
    "record kept an hour": (replace_in_source(PASS_THE_KEY, "86400", "3600"), "key had expired"),
    "unknown as declined": (
        replace_in_source(PASS_THE_KEY, "(201, 402)", "(201, 402, 409)"),
        "never decl",
    ),
    "decline not kept": (
        replace_in_source(
            PASS_THE_KEY, "    await redis.set", "    if outcome[0] == 200: await redis.set"
        ),
        "Store a decline as a final outcome",
    ),
}


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        pytest.param("credit_once", LUA, id="Lua"),
        pytest.param("credit_once", WATCH, id="WATCH"),
        pytest.param("credit_once", LOCK_AND_MULTI, id="lock and MULTI"),
        pytest.param("pay_through_once", PASS_THE_KEY, id="no claim"),
        pytest.param("pay_through_once", LEASE, id="fenced lease"),
    ],
)
def test_checker_accepts_different_correct_answers(grade_source, name, answer):
    verdict = grade_source(name, IMPORTS + answer)
    assert verdict.passed, verdict.message
    assert "no effect" not in verdict.message


@pytest.mark.parametrize(
    ("name", "answer", "expected_message"),
    [pytest.param("credit_once", *case, id=title) for title, case in INCORRECT_CREDITS.items()]
    + [
        pytest.param("pay_through_once", *case, id=title)
        for title, case in INCORRECT_PAYMENTS.items()
    ],
)
def test_checker_rejects_incorrect_answer_with_specific_message(
    grade_source, name, answer, expected_message
):
    verdict = grade_source(name, IMPORTS + answer)
    assert verdict.status == "failed"
    assert expected_message in verdict.message
    assert "Internal Server Error" not in verdict.diagram_text
