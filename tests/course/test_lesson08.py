import pytest

IMPORTS = "import asyncio, httpx, itertools, time, uuid\nfrom retrylab.retry import GaveUp, retry\n"

ONE_LOOP = """
COUNTER, NUMBERS = itertools.count(), {}

async def mixed_tool_policy(client, tool, arguments):
    headers, params = {"Idempotency-Key": str(uuid.uuid4())}, {}
    if "session" in arguments:
        path = f"/sessions/{arguments['session']}"
        params["seq"] = (await retry(lambda: client.get(path), kind="read")).json()["last"] + 1
    safe = tool["kind"] != "stateless-write" or tool["keyed"]
    while True:
        try:
            response = await client.post(
                tool["name"], json=arguments, headers=headers, params=params
            )
            if response.status_code != 409 and response.status_code < 500:
                return response.raise_for_status().json()["result"]
        except httpx.ConnectError:
            continue
        except httpx.TransportError:
            pass
        if tool["lookup"]:
            lookup = {"name": tool["lookup"], "kind": "stateless-read", "lookup": None}
            if (found := await mixed_tool_policy(client, lookup, arguments)) is not None:
                return found
        if not safe:
            return "unknown"
        await asyncio.sleep(1)
"""

ON_RETRY = """
async def mixed_tool_policy(client, tool, arguments):
    async def post(name, kind, **options):
        async def send():
            response = await client.post(f"/{name}", json=arguments, **options)
            if response.status_code in (408, 429):
                raise PermissionError(response.text)
            return response

        return (await retry(send, kind=kind, attempts=None)).json()["result"]

    key = {"Idempotency-Key": uuid.uuid4().hex}
    match tool:
        case {"kind": "stateless-read"}:
            return await post(tool["name"], "read")
        case {"keyed": True} | {"opens_session": True}:
            return await post(tool["name"], "idempotent-write", headers=key)
        case {"kind": "stateful"}:
            seen = await retry(lambda: client.get("/sessions/" + arguments["session"]), kind="read")
            seq = {"seq": seen.json()["last"] + 1}
            return await post(tool["name"], "idempotent-write", headers=key, params=seq)
    try:
        return await post(tool["name"], "write")
    except GaveUp:
        found = tool["lookup"] and await post(tool["lookup"], "read")
        return "unknown" if found is None else found
"""

SAFE = 'safe = tool["kind"] != "stateless-write" or tool["keyed"]'
INCORRECT_EDITS = {
    "always retry": (SAFE, "safe = True", "may still be in flight"),
    "never retry": (SAFE, "safe = False", "can be retried safely"),
    "resubmit when not found": (SAFE, f'{SAFE} or tool["lookup"]', "may still be in flight"),
    "a key per attempt": (
        "headers=headers",
        'headers={"Idempotency-Key": str(uuid.uuid4())}',
        "one key with every attempt",
    ),
    "a key from the content": ("str(uuid.uuid4())", 'arguments["text"]', "a separate intent"),
    "a create with no key": (
        "headers=headers",
        'headers=headers if tool.get("keyed") else {}',
        "open_notebook took effect twice",
    ),
    "commands with no number": (
        "params=params",
        "params={}",
        "one sequence number with every attempt",
    ),
    "unknown without a lookup": ('if tool["lookup"]:', "if False:", "Call the lookup first"),
    "unknown when not sent": ("            continue", "            pass", "nothing had been sent"),
    "a falsy result treated as none": ("is not None:", "or None:", "Only None means"),
    "a falsy result dropped": ('.json()["result"]', '.json()["result"] or None', "Return 0"),
    "a key from the clock": ("str(uuid.uuid4())", "str(time.time())", "a separate intent"),
    "a key from a counter": ("str(uuid.uuid4())", "str(next(COUNTER))", "a separate intent"),
    "a number that is cached": (
        'params["seq"] = (await',
        'params["seq"] = NUMBERS[path] = NUMBERS[path] + 1 if path in NUMBERS else (await',
        "rejected POST /evaluate?seq=2 with a 422",
    ),
    "a lookup takes precedence over a key": (
        SAFE,
        f'{SAFE} and not tool["lookup"]',
        "list_rooms can be retried",
    ),
    "a 429 retried": ("!= 409", "not in (409, 429)", "after 5 min"),
    "a broken connection treated as not sent": (
        "httpx.ConnectError",
        "httpx.NetworkError",
        "took effect twice",
    ),
    "too few attempts": ("while True:", "for _ in range(2):", "gave up too soon: it returned None"),
    "a rejection returned": (
        'response.raise_for_status().json()["result"]',
        'response.json().get("result")',
        "Raise an exception",
    ),
    "a rejection treated as unknown": ("< 500", "< 400", "after 5 min"),
}


@pytest.mark.parametrize("source", [ONE_LOOP, ON_RETRY], ids=["one loop", "on retry"])
def test_checker_accepts_correct_answer(grade_source, source):
    verdict = grade_source("mixed_tool_policy", IMPORTS + source)
    assert verdict.passed, (verdict.message, verdict.plan)


@pytest.mark.parametrize("title", INCORRECT_EDITS)
def test_checker_rejects_incorrect_answer_with_specific_message(grade_source, title):
    old, new, expected_message = INCORRECT_EDITS[title]
    assert old in ONE_LOOP
    verdict = grade_source("mixed_tool_policy", IMPORTS + ONE_LOOP.replace(old, new))
    assert verdict.status == "failed"
    assert expected_message in verdict.message


@pytest.mark.parametrize("body", ["return 'unknown'", "raise RuntimeError"])
def test_checker_rejects_answer_that_is_always_unknown_or_always_raises(grade_source, body):
    source = f"async def mixed_tool_policy(client, tool, arguments):\n    {body}"
    assert grade_source("mixed_tool_policy", source).status == "failed"


def test_checker_reports_response_body_when_lookup_request_is_rejected(grade_source):
    source = ONE_LOOP.replace('"name": tool["lookup"]', '"name": "no_such_tool"')
    verdict = grade_source("mixed_tool_policy", IMPORTS + source)
    assert verdict.clauses[0][1] == "broken" and "There is no such tool" in verdict.message
