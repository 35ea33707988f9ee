import pytest

LOOP = """
import asyncio, itertools, random, time, uuid, httpx
COUNTER = itertools.count()
FIXED = str(uuid.uuid4())
STARTED, PENDING = time.monotonic(), {}

async def charge_once(client, customer, cents):
    key = str(uuid.uuid4())
    for attempt in range(8):
        try:
            response = await client.post(
                "/charges",
                json={"customer": customer, "cents": cents},
                headers={"Idempotency-Key": key},
            )
            if response.status_code < 500 and response.status_code != 409:
                return response.raise_for_status().json()["id"]
        except httpx.TransportError:
            pass
        await asyncio.sleep(min(2**attempt, 10))
    raise RuntimeError("gave up")
"""
TENACITY = """
import secrets, httpx, tenacity

class Declined(Exception):
    pass

@tenacity.retry(
    stop=tenacity.stop_after_delay(45),
    wait=tenacity.wait_random_exponential(max=4),
    retry=tenacity.retry_if_not_exception_type(Declined),
)
async def send(client, key, **order):
    response = await client.post("/charges", json=order, headers={"idempotency-key": f'"{key}"'})
    if response.status_code == 402:
        raise Declined
    return response.raise_for_status().json()["id"]

async def charge_once(client, customer, cents):
    return await send(client, secrets.token_urlsafe(), customer=customer, cents=cents)
"""
POLLING = LOOP.replace("range(8)", "range(120)").replace("min(2**attempt, 10)", "0.3")
KEY = "key = str(uuid.uuid4())"
ON_THE_CLIENT = LOOP.replace(KEY, 'client.headers["Idempotency-Key"] = uuid.uuid4().hex').replace(
    'headers={"Idempotency-Key": key},', ""
)
CLOCK_AND_COUNTER = LOOP.replace(KEY, 'key = f"{time.time_ns()}-{next(COUNTER)}"')


@pytest.mark.parametrize(
    "source",
    [LOOP, TENACITY, POLLING, ON_THE_CLIENT, CLOCK_AND_COUNTER],
    ids=["loop", "tenacity", "polling", "key on the client", "clock and counter"],
)
def test_charge_once_accepts_correct_answers(grade_source, source):
    verdict = grade_source("charge_once", source)
    assert verdict.passed, verdict.message


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ('{"Idempotency-Key": key}', "{}", "no attempt carried"),
        ('{"Idempotency-Key": key}', '{"Idempotency-Key": key} if attempt else {}', "attempt 1"),
        (": key}", ': f"{key}-{attempt}"}', "Ada was charged twice: attempt 2 carried a new key"),
        (KEY, 'key = f"{customer}-{cents}"', "key of an earlier purchase"),
        (KEY, "key = str(int(time.time()))", "key of an earlier purchase"),
        (KEY, "key = str(uuid.uuid4())[:1]", "key of an earlier purchase"),
        (KEY, "key = FIXED", "key of an earlier purchase"),
        (KEY, "key = str(int(time.time() * 1000))", "key of an earlier purchase"),
        (KEY, "key = str(random.randrange(10_000))", "key of an earlier purchase"),
        (KEY, 'key = f"{customer}-{uuid.uuid4()}"', "UnicodeEncodeError"),
        (": key}", ': f"{key}-{time.time() // 3600}"}', "attempt 2 carried a new key"),
        ('"customer": customer', '"customer": customer[:40]', "must match the purchase"),
        (
            "2**attempt, 10))",
            "2**attempt, 10))\n        assert time.monotonic() < STARTED + 45",
            "too soon",
        ),
        ("httpx.TransportError", "(httpx.ConnectError, httpx.ReadTimeout)", "a timeout too"),
        ("!= 409:", "!= 409 and (response.is_success or attempt != 1):", "charge_once retried"),
        (KEY, "key = str(next(COUNTER))", "restart resets a counter"),
        (" and response.status_code != 409", "", "A 409 means"),
        ("response.status_code < 500 and ", "", "A 503 can be transient"),
        (
            "httpx.TransportError",
            "httpx.TimeoutException",
            "too soon: it raised ConnectError after 1 attempt",
        ),
        ("httpx.TransportError", "httpx.HTTPError", "charge_once retried"),
        ('.raise_for_status().json()["id"]', '.json().get("id")', "returned None"),
        ('.json()["id"]', ".json()", "Return the charge's id"),
        ('"cents": cents', '"cents": 5000', "must match the purchase"),
        ("json=", "data=", "returned 400"),
        ("range(8)", "range(5)", "at least 30 s"),
        ("range(8)", "itertools.count()", "still running after 5 min"),
        ('raise RuntimeError("gave up")', "return None", "The shop never recovered"),
        (KEY, 'return "ch_1"', "Nothing was sent"),
        (KEY, "raise ValueError", "before it sent anything"),
        ("await client", "client", "`await` is missing"),
        ("await asyncio.sleep", "asyncio.sleep", "`await` is missing"),
        ("await asyncio.sleep", "time.sleep", "await asyncio.sleep"),
    ],
)
def test_charge_once_rejects_wrong_answer_with_reason(grade_source, old, new, expected_text):
    assert old in LOOP
    verdict = grade_source("charge_once", LOOP.replace(old, new))
    assert verdict.status == "failed" and expected_text in verdict.message, verdict.message


def test_charge_once_rejects_key_reuse_after_failed_call(grade_source):
    source = LOOP.replace(KEY, "key = PENDING.setdefault((client, cents), str(uuid.uuid4()))")
    source = source.replace("return response", "del PENDING[client, cents]; return response")
    assert "after a failed call" in grade_source("charge_once", source).message


def test_charge_once_reports_none_result_as_insufficient_retries(grade_source):
    source = LOOP.replace("range(8)", "range(2)").replace('raise RuntimeError("gave up")', "")
    verdict = grade_source("charge_once", source)
    assert "gave up too soon: it returned None after 2 attempts" in verdict.message
    assert [standing for _, standing in verdict.clauses][:2] == ["broken", "not yet tried"]


EXPENSE = """
import asyncio, httpx

async def submit_expense_once(client, reference, cents):
    send = True
    for _ in range(6):
        looking = not send
        try:
            if send:
                send = False
                body = {"reference": reference, "cents": cents}
                response = await client.post("/reports", json=body)
                return response.raise_for_status().json()["id"]
            response = await client.get("/reports", params={"reference": reference})
            for report in response.raise_for_status().json()["reports"]:
                return report["id"]
            return "unknown"
        except httpx.ConnectError:
            send = not looking
        except httpx.HTTPError:
            await asyncio.sleep(1)
"""
WITH_RETRYLAB = """
from retrylab.retry import GaveUp, retry

async def submit_expense_once(client, reference, cents):
    body = {"reference": reference, "cents": cents}
    try:
        return (await retry(lambda: client.post("/reports", json=body), kind="write")).json()["id"]
    except GaveUp:
        listed = (await retry(lambda: client.get("/reports"), kind="read")).json()["reports"]
        return next((r["id"] for r in listed if r["reference"] == reference), "unknown")
"""


@pytest.mark.parametrize("source", [EXPENSE, WITH_RETRYLAB], ids=["loop", "retrylab"])
def test_submit_expense_once_accepts_correct_answers(grade_source, source):
    verdict = grade_source("submit_expense_once", source)
    assert verdict.passed, verdict.message
    warnings_text = " ".join(verdict.warnings)
    assert ("after a ConnectTimeout or a PoolTimeout" in warnings_text) == (source is EXPENSE)


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ('return "unknown"', "send = True; await asyncio.sleep(60)", "filed twice"),
        ("send = not looking", "send = True", "filed twice"),
        ("send = not looking", "pass", "No report was ever sent"),
        ("await asyncio.sleep(1)", 'return "unknown"', "no look-up has succeeded"),
        ("range(6)", "range(2)", "gave up too soon: it returned None"),
        ("httpx.ConnectError", "httpx.NetworkError", "filed twice"),
        ('params={"reference": reference}', "", "id of another report"),
        ('params={"reference": reference}', 'params={"reference": reference.strip()}', "exactly"),
        (
            'body = {"reference": reference',
            'body = {"reference": reference.lower()',
            "Expected a report for",
        ),
        ("json=body", "data=body", "returned 400"),
        (
            'return response.raise_for_status().json()["id"]',
            "return response.text",
            "id is 'rep_1'",
        ),
        ('return "unknown"', 'return "failed"', "the result must be 'unknown'"),
        (
            '"/reports", params={"reference": reference}',
            'f"/reports?reference={reference}"',
            "params=",
        ),
    ],
)
def test_submit_expense_once_rejects_wrong_answer_with_reason(
    grade_source, old, new, expected_text
):
    assert old in EXPENSE
    verdict = grade_source("submit_expense_once", EXPENSE.replace(old, new))
    assert verdict.status == "failed" and expected_text in verdict.message, verdict.message
