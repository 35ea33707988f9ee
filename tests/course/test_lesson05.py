import subprocess
import sys
from pathlib import Path

import pytest

from .sources import replace_in_source

IMPORTS = "import asyncio, hashlib, json\n"

CLAIM = """
async def handle_once(redis, tenant, key, body, perform):
    name = json.dumps([tenant, key])
    fingerprint = json.dumps(body, sort_keys=True)
    old = await redis.set(name, json.dumps({"fingerprint": fingerprint}), nx=True, get=True, ex=30)
    if old is None:
        result = await perform(body)
        await redis.set(name, json.dumps({"fingerprint": fingerprint, "result": result}), ex=86400)
        return 200, result
    old = json.loads(old)
    if old["fingerprint"] != fingerprint:
        return 422, {}
    if "result" not in old:
        return 409, {}
    return 200, old["result"]
"""

LUA_THEN_WAIT = '''
CLAIM = """
if redis.call('HSETNX', KEYS[1], 'body', ARGV[1]) == 0 then return 0 end
return redis.call('EXPIRE', KEYS[1], 7 * 86400)
"""

async def handle_once(redis, tenant, key, body, perform):
    name = f"{len(tenant)}:{tenant}:{key}"
    if await redis.eval(CLAIM, 1, name, json.dumps(body)):
        await redis.hset(name, "result", json.dumps(await perform(body)))
    while True:
        record = await redis.hgetall(name)
        if json.loads(record["body"]) != body:
            return 422, {"error": "another body"}
        if "result" in record:
            return 200, json.loads(record["result"])
        await asyncio.sleep(0.25)
'''

LOCK = """
async def handle_once(redis, tenant, key, body, perform):
    name = hashlib.sha256(repr((tenant, key)).encode()).hexdigest()
    lock = redis.lock(f"lock:{name}", timeout=60)
    await lock.acquire(sleep=1)
    try:
        if stored := await redis.get(name):
            first, result = json.loads(stored)
            return (200, result) if first == body else (422, {})
        result = await perform(body)
        await redis.set(name, json.dumps([body, result]), ex=2 * 86400)
        return 200, result
    finally:
        await lock.release()
"""

NX = 'await redis.set(name, json.dumps({"fingerprint": fingerprint}), nx=True, get=True, ex=30)'
NAME = "json.dumps([tenant, key])"
FINGERPRINT = "json.dumps(body, sort_keys=True)"


CHECK_THEN_SET = replace_in_source(CLAIM, NX, "await redis.get(name)").replace(
    "        result =", f"        {NX.replace('nx=True, ', '')}\n        result ="
)
BUSY_WHILE_READING = replace_in_source(
    CLAIM,
    '    return 200, old["result"]',
    """    if not await redis.set(f"reading{name}", 1, nx=True, ex=30):
        return 409, {}
    await redis.delete(f"reading{name}")
    return 200, old["result"]""",
)
ONE_LOCK = replace_in_source(
    LOCK,
    "await lock.acquire(sleep=1)",
    """if await redis.set("busy", name, nx=True, get=True, px=400) not in (None, name):
        return 409, {}
    await lock.acquire(sleep=1)""",
)
IN_MEMORY = """
seen = {}
async def handle_once(redis, tenant, key, body, perform):
    if (tenant, key) not in seen:
        seen[tenant, key] = await perform(body)
    return 200, seen[tenant, key]
"""
WRONG_ANSWERS = {
    "check then set": (CHECK_THEN_SET, "ran 4 times"),
    "409 for another body in flight": (
        replace_in_source(
            CLAIM,
            'old["fingerprint"] != fingerprint',
            '"result" in old and old["fingerprint"] != fingerprint',
        ),
        "even while the first is in flight",
    ),
    "409 for a finished request": (BUSY_WHILE_READING, "had finished"),
    "a suffix that a key can contain": (
        replace_in_source(
            LOCK,
            "name = hashlib.sha256(repr((tenant, key)).encode()).hexdigest()",
            'name = f"r:{tenant}:{key}"',
        ).replace('f"lock:{name}"', 'f"{name}:lock"'),
        "never finished",
    ),
    "key stripped": (
        replace_in_source(CLAIM, NAME, "repr((tenant, key.strip()))"),
        "the result of tenant",
    ),
    "key made ASCII": (
        replace_in_source(CLAIM, NAME, "repr((tenant, key.encode('ascii', 'ignore')))"),
        "the result of tenant",
    ),
    "body truncated": (replace_in_source(CLAIM, FINGERPRINT, f"{FINGERPRINT}[:1000]"), "needs 422"),
    "values as text": (
        replace_in_source(
            CLAIM,
            FINGERPRINT,
            "json.dumps(json.loads(json.dumps(body), parse_int=str), sort_keys=True)",
        ),
        "needs 422",
    ),
    "a repeat removes the expiry": (
        replace_in_source(
            CLAIM,
            '    return 200, old["result"]',
            '    await redis.persist(name)\n    return 200, old["result"]',
        ),
        "no expiry",
    ),
    "process memory": (IN_MEMORY, "ran twice"),
    "lease under one stall": (replace_in_source(CLAIM, "ex=30", "ex=10"), "ran twice"),
    "lease under two stalls": (replace_in_source(CLAIM, "ex=30", "ex=20"), "ran twice"),
    "record kept 23 hours": (replace_in_source(CLAIM, "ex=86400", "ex=23 * 3600"), "ran twice"),
    "record kept 8 days": (replace_in_source(CLAIM, "ex=86400", "ex=8 * 86400"), "too long"),
    "SET erases the expiry": (replace_in_source(CLAIM, ", ex=86400", ""), "no expiry"),
    "no tenant": (replace_in_source(CLAIM, NAME, "key"), "the result of tenant 'acme'"),
    "joined without separator": (
        replace_in_source(CLAIM, NAME, "tenant + key"),
        "the result of tenant 'acmeeu'",
    ),
    "key truncated": (
        replace_in_source(CLAIM, NAME, "repr((tenant, key[:64]))"),
        "the result of tenant",
    ),
    "hyphens removed from key": (
        replace_in_source(CLAIM, NAME, "repr((tenant, key.replace('-', '')))"),
        "the result of tenant",
    ),
    "tenant in lower case": (
        replace_in_source(CLAIM, NAME, "repr((tenant.lower(), key))"),
        "Tenant 'Acme'",
    ),
    "a 422 shortens the expiry": (
        replace_in_source(CLAIM, "return 422", "await redis.expire(name, 60); return 422"),
        "ran twice",
    ),
    "falsy fields omitted": (
        replace_in_source(
            CLAIM, FINGERPRINT, "json.dumps({k: v for k, v in body.items() if v}, sort_keys=True)"
        ),
        "needs 422",
    ),
    "named by content": (
        replace_in_source(CLAIM, NAME, "repr((tenant, sorted(body.items())))"),
        "ran twice",
    ),
    "field order": (replace_in_source(CLAIM, FINGERPRINT, "json.dumps(body)"), "same body"),
    "nested field order": (
        replace_in_source(CLAIM, FINGERPRINT, "str(sorted(body.items()))"),
        "same body",
    ),
    "salted hash": (replace_in_source(CLAIM, FINGERPRINT, f"hash({FINGERPRINT})"), "same body"),
    "no fingerprint": (replace_in_source(CLAIM, FINGERPRINT, "0"), "needs 422"),
    "falsy result": (
        replace_in_source(CLAIM, '"result" not in old', 'not old.get("result")'),
        "got 409",
    ),
    "200 while in flight": (
        replace_in_source(CLAIM, "return 409", "return 200"),
        "had not finished",
    ),
    "result not decoded": (
        replace_in_source(CLAIM, 'old["result"]', 'json.dumps(old["result"])'),
        "you returned",
    ),
    "raises in flight": (
        replace_in_source(CLAIM, "return 409, {}", "raise KeyError(key)"),
        "must not raise, but did on shop",
    ),
    "no status": (replace_in_source(CLAIM, "return 200, result", "return result"), "Return a pair"),
    "always busy": (
        replace_in_source(CLAIM, "    name =", "    return 409, {}\n    name ="),
        "got 409",
    ),
    "one lock for all": (ONE_LOCK, "it was the first with that key"),
}


@pytest.mark.parametrize("answer", [CLAIM, LUA_THEN_WAIT, LOCK], ids=["claim", "wait", "lock"])
def test_handle_once_accepts_correct_answers(grade_source, answer):
    verdict = grade_source("handle_once", IMPORTS + answer)
    assert verdict.passed, verdict.message


def test_handle_once_does_not_warn_when_answer_distinguishes_1_from_true(grade_source):
    assert not grade_source("handle_once", IMPORTS + CLAIM).warnings


def test_every_report_shows_that_answer_treats_1_as_true(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("answer.py").write_text(IMPORTS + LUA_THEN_WAIT, encoding="utf-8")
    formats = ["json", "csv", "html", "junit", "gradescope"]
    options = [f"--{name}=report.{name}" for name in formats]
    command = [sys.executable, "-m", "retrylab", "grade", "answer.py", "--only", "handle_once"]
    assert b"Not scored" in subprocess.check_output([*command, *options])
    for name in formats:
        assert "Not scored" in Path(f"report.{name}").read_text(encoding="utf-8"), name


def test_handle_once_accepts_binary_redis_keys(grade_source):
    answer = replace_in_source(CLAIM, NAME, f"hashlib.sha256({NAME}.encode()).digest()")
    verdict = grade_source("handle_once", IMPORTS + answer)
    assert verdict.passed, verdict.message


def test_handle_once_accepts_tenant_and_key_joined_by_colon(grade_source):
    assert grade_source(
        "handle_once", IMPORTS + replace_in_source(CLAIM, NAME, 'f"{tenant}:{key}"')
    ).passed


@pytest.mark.parametrize("mistake", WRONG_ANSWERS)
def test_handle_once_rejects_wrong_answer_with_reason(grade_source, mistake):
    answer, reason = WRONG_ANSWERS[mistake]
    verdict = grade_source("handle_once", IMPORTS + answer)
    assert verdict.status == "failed"
    assert reason in verdict.message
    assert "Internal Server Error" not in verdict.diagram_text


def test_handle_once_locates_violation_at_return_value(grade_source):
    verdict = grade_source("handle_once", IMPORTS + WRONG_ANSWERS["no fingerprint"][0])
    last = verdict.diagram_text.splitlines()[-1]
    assert "returns (200, {'id': 'ch_1'})" in last and "the rule broke here" in last
