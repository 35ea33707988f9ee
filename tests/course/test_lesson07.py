import pytest

from .sources import replace_in_source

IMPORTS = "import asyncio, uuid\nimport httpx\nfrom retrylab.tools import Harness, lab\n"

REQUEST = """
async def send_request(client, method, path, **options):
    for attempt in range(40):
        try:
            response = await client.request(method, path, **options)
            if response.status_code not in (409, 429) and response.status_code < 500:
                return response.raise_for_status().json()
        except httpx.TransportError:
            pass
        await asyncio.sleep(3)
    raise TimeoutError
"""

CLONE_FIRST = """
async def ensure_clone(client, session, url, directory):
    location = {"session": session, "directory": directory}
    while True:
        try:
            await send_request(client, "POST", "/clone", json=location | {"url": url})
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 400:
                raise
        clone = (await send_request(client, "POST", "/inspect_clone", json=location))["result"]
        if clone["url"] != url:
            raise ValueError("another repository")
        if clone["state"] == "complete":
            return clone["commit"]
        await send_request(client, "POST", "/remove_clone", json=location)
"""

CLONE_BY_HARNESS = """
async def ensure_clone(client, session, url, directory):
    harness = Harness(client, [lab.clone, lab.inspect_clone, lab.remove_clone])
    async def call(name, **extra):
        result = await harness.call(name, dict(session=session, directory=directory, **extra))
        if result.status != "done":
            raise RuntimeError(result.message)
        return result.value
    while (clone := await call("inspect_clone"))["url"] in (None, url):
        if clone["commit"]:
            return clone["commit"]
        await (call("remove_clone") if clone["url"] else call("clone", url=url))
    raise FileExistsError(directory)
"""

READ_SEQ_THEN_SEND = """
async def run_command_safely(client, session, command):
    seq = (await send_request(client, "GET", f"/sessions/{session}"))["last"] + 1
    body = {"session": session, "command": command}
    response = await send_request(client, "POST", "/run_command", json=body, params={"seq": seq})
    return response["result"]
"""

COUNTER = """
last = {}
async def run_command_safely(client, session, command):
    if session not in last:
        last[session] = (await send_request(client, "GET", f"/sessions/{session}"))["last"]
    last[session] += 1
    body = {"session": session, "command": command}
    response = await send_request(client, "POST", f"/run_command?seq={last[session]}", json=body)
    return response["result"]
"""

NUMBER_PER_ATTEMPT = """
async def run_command_safely(client, session, command):
    while True:
        seq = (await send_request(client, "GET", f"/sessions/{session}"))["last"] + 1
        try:
            body = {"session": session, "command": command}
            response = await client.post("/run_command", json=body, params={"seq": seq})
            if response.status_code == 200:
                return response.json()["result"]
        except httpx.TransportError:
            await asyncio.sleep(1)
"""

FRESH_SHELL = (
    READ_SEQ_THEN_SEND.replace("def run_command_safely", "def run_once")
    + """
async def run_command_safely(client, session, command):
    try:
        return await run_once(client, session, command)
    except httpx.HTTPStatusError:
        session = (await send_request(client, "POST", "/open_terminal_session"))["result"]
        return await run_once(client, session, command)
"""
)

STATEMENT_RETRIES = """
async def transfer_in_transaction(client, transfer_id, source, target, cents):
    while True:
        headers = {"Idempotency-Key": str(uuid.uuid4())}
        response = await send_request(client, "POST", "/begin_transaction", headers=headers)
        session = response["result"]
        numbers = iter(range(1, 9))
        async def post(tool, **body):
            options = {"json": body | {"session": session}, "params": {"seq": next(numbers)}}
            return (await send_request(client, "POST", f"/{tool}", **options))["result"]
        async def execute_sql(text, *values):
            return await post("execute_sql", sql=text, parameters=values)
        try:
            insert = "INSERT OR IGNORE INTO transfers VALUES (?) RETURNING id"
            if await execute_sql(insert, transfer_id):
                for name, change in ((source, -cents), (target, cents)):
                    update = "UPDATE accounts SET cents = cents + ? WHERE name = ?"
                    await execute_sql(update, change, name)
                await post("commit")
            return
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 410:
                raise
        finally:
            await send_request(client, "DELETE", f"/sessions/{session}")
"""

TRANSFER_BY_HARNESS = """
async def transfer_in_transaction(client, transfer_id, source, target, cents):
    harness = Harness(client, [lab.execute_sql, lab.commit])
    statements = [
        ("INSERT INTO transfers VALUES (?)", [transfer_id]),
        ("UPDATE accounts SET cents = cents + IIF(name = ?1, -?3, ?3) WHERE name IN (?1, ?2)",
         [source, target, cents]),
    ]
    while True:
        location = {"session": (await harness.call("begin_transaction")).value}
        for sql, values in statements:
            arguments = location | {"sql": sql, "parameters": values}
            result = await harness.call("execute_sql", arguments)
            if result.error:
                break
        else:
            result = await harness.call("commit", location)
        await harness.close(location["session"])
        if result.status == "done" or "UNIQUE" in result.message:
            return
        if result.error == "constraint":
            raise ValueError("too little money")
"""

PROBING = """
async def run_command_safely(client, session, command):
    for seq in range(1, 99):
        key = {"Idempotency-Key": str(uuid.uuid4())} if command in sent else {}
        options = {"json": {"session": session, "command": command}, "headers": key}
        response = await client.post(f"/run_command?seq={seq}", **options)
        if response.status_code != 422:
            sent.add(command)
            return response.json()["result"]
sent = set()
"""

RESTARTING = """
async def transfer_in_transaction(client, transfer_id, source, target, cents):
    async def post(path, **body):
        return (await client.post(path, json=body)).raise_for_status().json()["result"]
    while True:
        session, numbers = None, iter(range(1, 9))
        async def execute_sql(text, *values):
            path = f"/execute_sql?seq={next(numbers)}"
            return await post(path, session=session, sql=text, parameters=values)
        try:
            session = await post("/begin_transaction")
            if await execute_sql("SELECT id FROM transfers WHERE id = ?", "id " + transfer_id):
                return
            balances = dict(await execute_sql("SELECT name, cents FROM accounts"))
            if balances[source] < cents:
                raise LookupError("too little money")
            for name, change in ((source, -cents), (target, cents)):
                balance = balances[name] + change
                await execute_sql("UPDATE accounts SET cents = ? WHERE name = ?", balance, name)
            await execute_sql("INSERT INTO transfers VALUES (?)", "id " + transfer_id)
            return await post(f"/commit?seq={next(numbers)}", session=session)
        except httpx.HTTPStatusError:
            pass
        except httpx.TransportError:
            pass
        finally:
            if session:
                await send_request(client, "DELETE", f"/sessions/{session}")
        await asyncio.sleep(8)
"""


def get_exercise_name(source):
    names = ("ensure_clone", "run_command_safely", "transfer_in_transaction")
    return next(name for name in names if name in source)


CORRECT_ANSWERS = {
    "clone first": CLONE_FIRST,
    "clone by harness": CLONE_BY_HARNESS,
    "read the sequence number, then send": READ_SEQ_THEN_SEND,
    "a counter": COUNTER,
    "reads the balance itself": RESTARTING,
    "statement retries": STATEMENT_RETRIES,
    "transfer by harness": TRANSFER_BY_HARNESS,
}

INCORRECT_ANSWERS = {
    "a directory treated as a clone": (
        replace_in_source(
            CLONE_FIRST, 'clone["state"] == "complete"', 'clone["state"] != "missing"'
        ),
        "the clone is partial",
    ),
    "always removes the directory": (
        replace_in_source(
            CLONE_FIRST,
            "    while True:",
            '    await send_request(client, "POST", "/remove_clone", json=location)\n'
            "    while True:",
        ),
        "removed a complete clone",
    ),
    "removes the directory if the first inspection fails": (
        replace_in_source(
            CLONE_FIRST,
            "    while True:",
            "    try:\n"
            '        await client.post("/inspect_clone", json=location)\n'
            "    except httpx.TransportError:\n"
            '        await send_request(client, "POST", "/remove_clone", json=location)\n'
            "    while True:",
        ),
        "removed a complete clone",
    ),
    "a removal that is never retried": (
        replace_in_source(
            CLONE_FIRST,
            'send_request(client, "POST", "/remove_clone"',
            'client.post("/remove_clone"',
        ),
        "gave up too soon: it raised ConnectError",
    ),
    "urls compared by prefix": (
        replace_in_source(CLONE_FIRST, 'clone["url"] != url', 'not clone["url"].startswith(url)'),
        "holds another repository",
    ),
    "a wait before the 410 is raised": (
        replace_in_source(
            CLONE_FIRST, "!= 400:\n", "!= 400:\n                await asyncio.sleep(1)\n"
        ),
        "continued for 1 s",
    ),
    "a 410 raised only from the inspection": (
        replace_in_source(
            CLONE_FIRST,
            '        await send_request(client, "POST", "/remove_clone", json=location)',
            "        try:\n"
            '            await send_request(client, "POST", "/remove_clone", json=location)\n'
            "        except httpx.HTTPStatusError:\n"
            "            await asyncio.sleep(1)",
        ),
        "continued for 1 s",
    ),
    "too few attempts, and then None": (
        replace_in_source(
            replace_in_source(REQUEST, "range(40)", "range(2)"),
            "raise TimeoutError",
            'return {"result": None, "last": 0}',
        )
        + READ_SEQ_THEN_SEND,
        "gave up too soon: it returned None after 2 attempts",
    ),
    "one counter for all sessions": (
        COUNTER.replace("last[session]", "last[0]").replace("session not in last", "not last"),
        "still getting 409 after 2 min",
    ),
    "a killed command run again": (
        READ_SEQ_THEN_SEND.replace("def run_command_safely", "def run_once")
        + "async def run_command_safely(*arguments):\n"
        "    result = await run_once(*arguments)\n"
        "    return await run_once(*arguments) if result['exit_code'] == 124 else result\n",
        "`echo a` took effect twice",
    ),
    "the first number that is not rejected": (PROBING, "had not taken effect"),
    "a rejection after a crash treated as a repeat": (
        replace_in_source(
            replace_in_source(STATEMENT_RETRIES, "    while True:", "    for rerun in range(9):"),
            "!= 410:\n",
            "!= 410:\n                if rerun:\n                    return\n",
        ),
        "insufficient funds, but your code returned",
    ),
    "a rejection retried": (
        STATEMENT_RETRIES.replace("def transfer_in_transaction", "def run_once")
        + "async def transfer_in_transaction(*arguments):\n"
        "    try:\n        await run_once(*arguments)\n"
        "    except httpx.HTTPStatusError:\n        await run_once(*arguments)\n",
        "tried the debit twice",
    ),
    "the id in a header": (
        replace_in_source(
            STATEMENT_RETRIES, "str(uuid.uuid4())", 'f"{transfer_id}-{uuid.uuid4()}"'
        ),
        "UnicodeEncodeError",
    ),
    "ids compared without case": (
        replace_in_source(
            STATEMENT_RETRIES, "insert, transfer_id)", "insert, transfer_id.lower())"
        ),
        "'T-1' did not move",
    ),
    "a session left to expire after a lost response": (
        replace_in_source(
            RESTARTING,
            "except httpx.TransportError:\n",
            "except httpx.TransportError:\n            session = None\n",
        ),
        "left its session",
    ),
    "any repository accepted": (
        replace_in_source(CLONE_FIRST, 'clone["url"] != url', "False"),
        "holds another repository",
    ),
    "a number per attempt": (NUMBER_PER_ATTEMPT, "must carry the same sequence number"),
    "no number": (
        replace_in_source(READ_SEQ_THEN_SEND, ', params={"seq": seq}', ""),
        "took effect twice",
    ),
    "the same number always": (
        replace_in_source(READ_SEQ_THEN_SEND, '{"seq": seq}', '{"seq": 1}'),
        "422",
    ),
    "a shell restarted without its set-up": (FRESH_SHELL, "opened a new session"),
    "a lost session retried": (
        replace_in_source(REQUEST, "(409, 429)", "(409, 410)") + READ_SEQ_THEN_SEND,
        "cannot be recovered",
    ),
    "a 409 treated as a rejection": (
        replace_in_source(REQUEST, "(409, 429)", "()") + READ_SEQ_THEN_SEND,
        "409",
    ),
    "no record": (
        replace_in_source(STATEMENT_RETRIES, "insert, transfer_id)", 'insert, "") or True'),
        "moved twice",
    ),
    "a rejected transfer recorded as committed": (
        replace_in_source(STATEMENT_RETRIES, "  raise\n", '  await post("commit"); raise\n'),
        "insufficient funds",
    ),
    "unnumbered statements": (
        replace_in_source(STATEMENT_RETRIES, '{"seq": next(numbers)}', "{}"),
        "did not move",
    ),
    "a session left open": (
        replace_in_source(
            STATEMENT_RETRIES, 'await send_request(client, "DELETE", f"/sessions/{session}")', "0"
        ),
        "left its session",
    ),
    "a lost session treated as success": (
        replace_in_source(
            STATEMENT_RETRIES,
            "                raise\n",
            "                raise\n            return\n",
        ),
        "The session is lost, but the work must still be done",
    ),
}


@pytest.mark.parametrize("title", CORRECT_ANSWERS)
def test_checker_accepts_correct_answer(grade_source, title):
    verdict = grade_source(
        get_exercise_name(CORRECT_ANSWERS[title]), IMPORTS + REQUEST + CORRECT_ANSWERS[title]
    )
    assert verdict.passed, (verdict.message, verdict.plan)


@pytest.mark.parametrize("title", INCORRECT_ANSWERS)
def test_checker_rejects_incorrect_answer_with_specific_message(grade_source, title):
    source, expected_message = INCORRECT_ANSWERS[title]
    verdict = grade_source(get_exercise_name(source), IMPORTS + REQUEST + source)
    assert verdict.status == "failed"
    assert expected_message in verdict.message


@pytest.mark.parametrize("body", ["await asyncio.sleep(0)", "raise RuntimeError"])
@pytest.mark.parametrize("name", ["ensure_clone", "run_command_safely", "transfer_in_transaction"])
def test_checker_rejects_no_op_and_always_raising_answers(grade_source, name, body):
    assert (
        grade_source(name, f"{IMPORTS}async def {name}(*arguments):\n    {body}").status == "failed"
    )


def test_transaction_crash_question_requires_both_parts_correct(grade_source):
    def grade_choice(at_commit):
        answer = {"midway": ("c", 2), "at_commit": at_commit}
        return grade_source("q_transaction_crash", f"q_transaction_crash = {answer}")

    assert grade_choice(("a", 4)).passed
    assert "moves the money twice" in grade_choice(("b", 1)).message
