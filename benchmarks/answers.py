"""The answers that the benchmarks grade."""

IMPORTS = "import asyncio, json, random, time, uuid\nimport httpx"

_CHARGE_ONCE = """
async def charge_once(client, customer, cents):
    key = "{prefix}-" + str(uuid.uuid4())
    order = {{"customer": customer, "cents": cents}}
    deadline, wait = time.monotonic() + {deadline}, {wait}
    while True:
        try:
            response = await client.post("/charges", json=order, headers={{"Idempotency-Key": key}})
        except httpx.TransportError:
            if time.monotonic() >= deadline:
                raise
        else:
            is_transient = response.status_code == 409 or response.is_server_error
            if not is_transient or time.monotonic() >= deadline:
                return response.raise_for_status().json()["id"]
        await asyncio.sleep(random.uniform(wait / 2, wait))
        wait = min(2 * wait, 8)
"""


def make_correct_answer(student: int = 0) -> str:
    """Return a correct `charge_once` whose keys, waits and deadline are unique to `student`.

    It retries for at least 90 s, with jitter.
    """
    deadline = 90 + student / 100
    return _CHARGE_ONCE.format(prefix=student, deadline=deadline, wait=0.5 + student / 500)


NEW_KEY_PER_ATTEMPT = make_correct_answer().replace('Key": key', 'Key": str(uuid.uuid4())')

# The slowest known correct answers: a waiting caller polls Redis ten times per second.
BLOCKING_LOCK = {
    "handle_once": """
async def handle_once(redis, tenant, key, body, perform):
    name = json.dumps([tenant, key])
    async with redis.lock(f"lock:{name}", timeout=60):
        if stored := await redis.get(name):
            first, result = json.loads(stored)
            return (200, result) if first == body else (422, {})
        result = await perform(body)
        await redis.set(name, json.dumps([body, result]), ex=2 * 86400)
        return 200, result
""",
    "credit_once": """
async def credit_once(redis, key, account, cents):
    async with redis.lock(f"lock:{account}", timeout=30):
        if (done := await redis.get(f"credit:{key}")) is not None:
            return int(done)
        balance = int(await redis.get(f"balance:{account}") or 0) + cents
        await redis.mset({f"balance:{account}": balance, f"credit:{key}": balance})
        return balance
""",
}
