import json
import random
from pathlib import Path

import pytest

from retrylab.course.lesson03 import backoff, storm
from retrylab.retry import Backoff, Budget

COMMON = """
import asyncio, random, time
from email.utils import parsedate_to_datetime
import httpx

def get_retry_after(error):
    value = error.response.headers.get("Retry-After") if hasattr(error, "response") else None
    if value is None:
        return 0
    if value.isdigit():
        return int(value)
    return parsedate_to_datetime(value).timestamp() - time.time()

def is_transient(error):
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    return isinstance(error, httpx.TransportError)

async def search_once(client, query):
    response = await client.get("/search", params={"q": query})
    response.raise_for_status()
    return response.json()["hits"]
"""

HAS_RETRY_AFTER = "hasattr(error, 'response') and 'Retry-After' in error.response.headers"
JITTER = "random.uniform(0, 0.5 * 2**n)"
LOOP = f"""{COMMON}
async def search_with_retry(client, query):
    wait, attempts = 0.1, 5
    for n in range(attempts):
        try:
            return await search_once(client, query)
        except httpx.HTTPError as error:
            if not is_transient(error): raise
            if n == attempts - 1: raise
            wait = {JITTER}
            await asyncio.sleep(max(wait, get_retry_after(error)))
"""


def replace_single_occurrence(source, old, new):
    assert source.count(old) == 1, old
    return source.replace(old, new)


CORRECT_SEARCHES = {
    "full jitter": LOOP,
    "decorrelated": replace_single_occurrence(
        LOOP, JITTER, "min(20, random.uniform(0.1, 3 * wait))"
    ),
    "jitter on top of Retry-After, which does not grow": replace_single_occurrence(
        LOOP,
        "max(wait, get_retry_after(error))",
        f"get_retry_after(error) + random.random() if {HAS_RETRY_AFTER} else wait",
    ),
    "capped after jitter": replace_single_occurrence(
        LOOP, JITTER, "min(4, 2**n + random.uniform(0, 0.1))"
    ),
    "tenacity": f"""{COMMON}
import tenacity
backoff = tenacity.wait_random_exponential(multiplier=0.5, max=10)

@tenacity.retry(
    retry=tenacity.retry_if_exception(is_transient),
    wait=lambda state: max(backoff(state), get_retry_after(state.outcome.exception())),
    stop=tenacity.stop_after_attempt(8),
)
async def search_with_retry(client, query):
    return await search_once(client, query)
""",
    "stamina": f"""{COMMON}
import stamina

def get_retry_delay(error):
    retry_after = get_retry_after(error)
    return is_transient(error) and (float(retry_after) if retry_after > 0 else True)

@stamina.retry(on=get_retry_delay, attempts=4)
async def search_with_retry(client, query):
    return await search_once(client, query)
""",
    "retrylab.retry, with its deadline": f"""{COMMON}
from retrylab.retry import retry

async def search_with_retry(client, query):
    return await retry(lambda: search_once(client, query), kind="read", on=is_transient)
""",
}

SLEEP = "max(wait, get_retry_after(error))"
WRONG_SEARCHES = {
    "query not escaped": ('"/search", params={"q": query}', 'f"/search?q={query}"', "params="),
    "whole body": ('.json()["hits"]', ".json()", "must return"),
    "only timeouts": ("httpx.TransportError)", "httpx.TimeoutException)", "was a ConnectError"),
    "no 429": ("== 429", "== 430", "was a 429"),
    "some 5xx": (">= 500", "in (500, 502, 503, 504)", "was a 501"),
    "every 4xx": (">= 500", ">= 400", "A 404 was retried"),
    "408 too": ("== 429", "in (408, 429)", "A 408 was retried"),
    "4xx swallowed": (
        "not is_transient(error): raise",
        "not is_transient(error): return []",
        "A 404",
    ),
    "3 attempts": (
        "0.1, 5",
        "0.1, 3",
        "gave up too soon: it raised HTTPStatusError after 3 attempts",
    ),
    "9 attempts": ("0.1, 5", "0.1, 9", "ninth attempt"),
    "outage swallowed": ("attempts - 1: raise", "attempts - 1: return []", "returned []"),
    "4xx returned": (
        "is_transient(error): raise",
        "is_transient(error): return error",
        "must be raised",
    ),
    "outage returned": ("attempts - 1: raise", "attempts - 1: return error", "must be raised"),
    "Retry-After capped at an hour": (SLEEP, f"min(3600, {SLEEP})", "after 3600.0 s"),
    "a list of transport errors": (
        "httpx.TransportError)",
        "(httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError))",
        "was a ProxyError",
    ),
    "returns None early": ("attempts - 1: raise", "1: return", "too soon: it returned None"),
    "a late 4xx wrapped": (
        "if not is_transient(error): raise",
        "if n < 4 and not is_transient(error): raise\n            if n == 4: raise TimeoutError",
        "A 403 response must raise",
    ),
    "raises on Retry-After of 30 s": (
        "            wait = ",
        "            if get_retry_after(error) >= 30: raise\n            wait = ",
        "Retry-After is 30 s",
    ),
    "Retry-After: 0 replaces the backoff": (
        SLEEP,
        f"get_retry_after(error) if {HAS_RETRY_AFTER} else wait",
        "no wait at all",
    ),
    "date treated as a duration": (
        "(value).timestamp() - time.time()",
        "(value).timestamp()",
        "HTTP date as a timestamp",
    ),
    "no Retry-After": (SLEEP, "wait", "given as seconds"),
    "no dates": ("parsedate_to_datetime(value).timestamp() - time.time()", "0", "as a date"),
    "Retry-After capped": (SLEEP, f"min(60, {SLEEP})", "after 60.0 s"),
    "Retry-After jittered": (SLEEP, f"{SLEEP} * random.uniform(0.9, 1.5)", "Retry-After"),
    "no jitter": (JITTER, "2**n", "had the same waits"),
    "negligible jitter": (JITTER, "2**n + random.random() / 1000", "had the same waits"),
    "one seed for all": (JITTER, "random.Random(n).uniform(0, 1) + 2**n", "had the same waits"),
    "no growth": (JITTER, "random.uniform(0, 2)", "do not grow"),
    "no wait": (JITTER, "0", "no wait"),
    "no wait after a transport error": (
        JITTER,
        f"{JITTER} * hasattr(error, 'response')",
        "After a ConnectError",
    ),
    "blocking sleep": ("await asyncio.sleep", "time.sleep", "asyncio.sleep"),
}


@pytest.mark.parametrize("name", CORRECT_SEARCHES)
def test_search_with_retry_accepts_correct_answers(grade_source, require_dependency, name):
    if name == "stamina":
        require_dependency(module="stamina")
    verdict = grade_source("search_with_retry", CORRECT_SEARCHES[name])
    assert verdict.passed, verdict.message


@pytest.mark.parametrize("name", WRONG_SEARCHES)
def test_search_with_retry_rejects_wrong_answer_with_reason(grade_source, name):
    old, new, message = WRONG_SEARCHES[name]
    verdict = grade_source("search_with_retry", replace_single_occurrence(LOOP, old, new))
    assert verdict.status == "failed"
    assert message in verdict.message


def test_search_with_retry_counts_nested_retries_toward_attempt_limit(grade_source):
    inner = """
async def search_twice(client, query):
    try:
        return await search_once(client, query)
    except httpx.TransportError:
        return await search_once(client, query)
"""
    source = (
        replace_single_occurrence(LOOP, "return await search_once(", "return await search_twice(")
        + inner
    )
    assert "ninth attempt" in grade_source("search_with_retry", source).message


@pytest.mark.parametrize(
    ("wait", "is_acceptable"),
    [
        (lambda rng, n: rng.uniform(0, 2**n), True),
        (lambda rng, n: 2**n * rng.uniform(0.5, 1), True),
        (lambda rng, n: 2**n * rng.uniform(0.95, 1.05), True),
        (lambda rng, n: 0.1 * 2**n + rng.random(), True),
        (lambda rng, n: rng.uniform(0, min(2, 2**n)), True),
        (lambda rng, n: n * rng.random(), True),
        (lambda rng, n: rng.random(), False),
        (lambda rng, n: rng.expovariate(1), False),
        (lambda rng, n: rng.uniform(0, 2**-n), False),
        (lambda rng, n: 2**n + (n == 0) * rng.random(), False),
    ],
)
def test_describe_backoff_problem_is_independent_of_seed(wait, is_acceptable):
    for seed in range(20):
        rng = random.Random(seed)
        samples = [[wait(rng, n) for n in range(3)] for _ in range(300)]
        assert (backoff.describe_backoff_problem(samples) == "") is is_acceptable


BUCKET = """
import asyncio, httpx

def retry_budget(ratio, burst):
    tokens = burst

    async def call(send):
        nonlocal tokens
        tokens = min(burst, tokens + ratio)
        for attempt in range(4):
            try:
                return await send()
            except httpx.TransportError:
                if attempt == 3 or tokens < 1: raise
                tokens -= 1; await asyncio.sleep(0.1)

    return call
"""

CORRECT_BUDGETS = {
    "bucket": BUCKET,
    "three retries reserved, and the rest given back": """
import httpx

def retry_budget(ratio, burst):
    bank = [burst]

    async def call(send):
        held = min(3, int(bank[0]))
        bank[0] -= held
        try:
            while True:
                try:
                    return await send()
                except httpx.TransportError:
                    if not held:
                        raise
                    held -= 1
        finally:
            bank[0] = min(burst, bank[0] + held + ratio)

    return call
""",
    "debt repaid by successes": """
import httpx

class Debt:
    def __init__(self, ratio, burst):
        self.ratio, self.burst, self.owed = ratio, burst, 0

    async def call(self, send, left=3):
        try:
            result = await send()
        except httpx.TransportError:
            if not left or self.owed + 1 > self.burst:
                raise
            self.owed += 1
            return await self.call(send, left - 1)
        self.owed = max(0, self.owed - self.ratio)
        return result

def retry_budget(ratio, burst):
    return Debt(ratio, burst).call
""",
}

EARN = "min(burst, tokens + ratio)"
SPEND = "tokens -= 1; await asyncio.sleep(0.1)"
WRONG_BUDGETS = {
    "one budget per call": (EARN, "burst", "allow"),
    "balance without a cap": (EARN, "tokens + ratio", "allow"),
    "never refills": (EARN, "tokens", "successful calls"),
    "refills too fast": (EARN, "min(burst, tokens + 2 * ratio)", "allow"),
    "a burst of at least one": (EARN, "min(burst or 1, tokens + ratio if burst else 1)", "allow"),
    "starts empty": ("tokens = burst", "tokens = 0", "must start with `burst` tokens"),
    "pays after waiting": (SPEND, "await asyncio.sleep(0.1); tokens -= 1", "50 calls"),
    "two kinds of error": (
        "httpx.TransportError",
        "(httpx.TimeoutException, httpx.NetworkError)",
        "ProtocolError was not retried",
    ),
    "any httpx error": ("httpx.TransportError", "httpx.HTTPError", "HTTPStatusError was retried"),
    "timeouts of any kind": (
        "httpx.TransportError",
        "(httpx.TransportError, OSError)",
        "TimeoutError was",
    ),
    "spends a part of a token": ("tokens < 1", "tokens <= 0", "allow"),
    "keeps the last token": ("tokens < 1", "tokens <= 1", "must allow"),
    "wraps the error": (": raise", ": raise RuntimeError('gave up') from None", "gave up"),
    "a falsy result retried": (
        "return await send()",
        "if result := await send(): return result",
        "called again",
    ),
    "a retry that succeeds is free": (
        "return await send()",
        "result = await send(); tokens += bool(attempt); return result",
        "allow",
    ),
    "a stale count written back": (
        "return await send()",
        "seen = tokens; result = await send(); tokens = seen; return result",
        "allow",
    ),
    "one count for all budgets": (
        "    tokens = burst\n\n    async def call(send):\n        nonlocal",
        "    global tokens; tokens = burst\n\n    async def call(send):\n        global",
        "must not affect it",
    ),
    "swallows the error": (": raise", ": return None", "raise the last"),
    "no nonlocal": ("nonlocal tokens", "pass", "UnboundLocalError"),
    "retries bugs": ("httpx.TransportError", "Exception", "ValueError"),
    "blocks first attempts": (
        "for attempt in range(4):",
        "if tokens < 1: raise RuntimeError('no budget')\n        for attempt in range(4):",
        "regardless of the budget",
    ),
}


@pytest.mark.parametrize("name", CORRECT_BUDGETS)
def test_retry_budget_accepts_correct_answers(grade_source, name):
    verdict = grade_source("retry_budget", CORRECT_BUDGETS[name])
    assert verdict.passed, verdict.message


@pytest.mark.parametrize("name", WRONG_BUDGETS)
def test_retry_budget_rejects_wrong_answer_with_reason(grade_source, name):
    old, new, message = WRONG_BUDGETS[name]
    verdict = grade_source("retry_budget", replace_single_occurrence(BUCKET, old, new))
    assert verdict.status == "failed"
    assert message in verdict.message


@pytest.mark.parametrize(
    ("refill_expression", "clause"), [("burst", "at most"), ("tokens", "fill it again")]
)
def test_retry_budget_reports_limit_and_refill_violations_under_their_clauses(
    grade_source, refill_expression, clause
):
    verdict = grade_source(
        "retry_budget", replace_single_occurrence(BUCKET, EARN, refill_expression)
    )
    (broken,) = (text for text, standing in verdict.clauses if standing == "broken")
    assert clause in broken


def test_storm_does_not_recover_after_outage_with_unbudgeted_retries():
    assert storm(outage=0).succeeded == storm(outage=0).calls
    assert storm(attempts=1).recovery is not None
    assert storm(backoff=Backoff(first=1)).recovery is None


def test_storm_recovers_with_budget_and_retries_stay_within_limit():
    result = storm(budget=Budget(ratio=0.1, burst=10))
    assert result.recovery is not None
    assert sum(result.calls) < sum(result.attempts) <= 1.1 * sum(result.calls) + 10


def test_storm_serves_no_calls_during_outage():
    result = storm(attempts=1, outage=5)
    assert result.answered[10:15] == [0] * 5 and result.answered[9] > 0
    assert sum(result.answered) == pytest.approx(sum(result.succeeded), abs=10)


def test_storm_recovers_with_bounded_queue():
    assert storm(max_queue=150).recovery is not None


def test_storm_call_arrivals_are_independent_of_retry_policy():
    assert storm(clients=100, attempts=1).calls == storm(clients=100, backoff=Backoff()).calls


def test_storm_throughput_equals_capacity_under_overload():
    result = storm(clients=200, capacity=10, outage=0, attempts=1, max_queue=5)
    assert sum(result.succeeded) == pytest.approx(10 * len(result.calls), rel=0.02)


AWS = {
    "no wait": (2423, 2028),
    "no jitter": (1856, 63426),
    "equal jitter": (812, 6591),
    "full jitter": (796, 4887),
    "decorrelated": (1001, 4566),
}


@pytest.mark.parametrize("policy", AWS)
def test_backoff_appendix_matches_aws_simulator_within_5_percent(policy):
    path = Path(__file__).parents[2] / "notebooks/appendix/03_backoff.ipynb"
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    namespace = {}
    for cell in cells:
        if cell["cell_type"] == "code" and "measure_means" not in namespace:
            exec("".join(cell["source"]), namespace)
    assert namespace["measure_means"](namespace["POLICIES"][policy]) == pytest.approx(
        AWS[policy], rel=0.05
    )
