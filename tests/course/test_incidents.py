"""Tests that each incident of the appendix breaks as intended, and passes only with a correct fix.

This file has the reference fixes, which the notebook must not contain.
"""

import ast
import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from retrylab.core.faults.plan import DEFAULT_FAULTS, Plan
from retrylab.views import challenge
from retrylab.workspace import create_or_upgrade_workspace

NOTEBOOK = "notebooks/appendix/incidents.ipynb"
NOTEBOOK_PATH = Path(__file__).parents[2] / NOTEBOOK
CELLS = json.loads(NOTEBOOK_PATH.read_bytes())["cells"]
CODE_CELLS = [cell for cell in CELLS if cell["cell_type"] == "code"]
INCIDENT_CELLS = {
    re.search(r"open_challenge\(check_(\w+)", "".join(cell["source"]))[1]: cell
    for cell in CODE_CELLS
    if "prediction" in cell["metadata"].get("tags", [])
}


class Incident(NamedTuple):
    """The expected behavior of one incident. Each fix maps source text to its replacement."""

    message: str
    plans: list[str]
    correct_fixes: list[dict[str, str]]
    incorrect_fixes: list[dict[str, str]]


RATE_LIMIT_BODY = """\
    count = await redis.incr(key)  # Atomic, so concurrent requests get different counts.
    if count == 1:
        await redis.expire(key, window_seconds)  # The first request starts the window.
"""
RATE_LIMIT_TRANSACTION = """\
    transaction = redis.pipeline().set(key, 0, nx=True, ex=window_seconds).incr(key)
    _, count = await transaction.execute()
"""
RATE_LIMIT_RENEWED_TTL = """\
    count, _ = await redis.pipeline().incr(key).expire(key, window_seconds).execute()
"""
RATE_LIMIT_SET_THEN_INCR = """\
    await redis.set(key, 0, nx=True, ex=window_seconds)
    count = await redis.incr(key)
"""
RATE_LIMIT_SCRIPT = """\
    script = '''local count = redis.call('INCR', KEYS[1])
    if count == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
    return count'''
    count = await redis.eval(script, 1, key, window_seconds)
"""
STATUS_WRITE = """await redis.set(f"status:{event['subscription']}", event["status"])"""
STATUS_SCRIPT = """script = '''
    if tonumber(redis.call('GET', KEYS[2]) or 0) < tonumber(ARGV[2]) then
        redis.call('MSET', KEYS[1], ARGV[1], KEYS[2], ARGV[2])
    end'''
    keys = f"status:{event['subscription']}", f"version:{event['subscription']}"
    await redis.eval(script, 2, *keys, event["status"], event["version"])"""
STATUS_TEXT_COMPARISON = STATUS_SCRIPT.replace("or 0", "or ''").replace("tonumber", "")
STATUS_SHARED_VERSION = STATUS_SCRIPT.replace("version:{event['subscription']}", "version")
STATUS_CHECK_THEN_SET = """name = event["subscription"]
    if int(await redis.get(name) or 0) < event["version"]:
        await redis.mset({f"status:{name}": event["status"], name: event["version"]})"""
STATUS_HISTORY = {
    STATUS_WRITE: 'await redis.hset(event["subscription"], event["version"], event["status"])',
    'return await redis.get(f"status:{subscription}")': (
        "history = await redis.hgetall(subscription)\n    return history[max(history, key=int)]"
    ),
}
DOWNLOAD_RANGE = {
    '"GET", path) as response:': (
        '"GET", path, headers={"Range": f"bytes={file.tell()}-"}) as response:\n'
        "                if response.status_code == 416:\n"
        "                    return file.getvalue()"
    )
}
MESSAGE_TASK = """\
        task = asyncio.create_task(answer_message(process, message))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
"""
MESSAGE_BACKGROUND_TASK = """\
        from starlette.background import BackgroundTask
        return Response(background=BackgroundTask(answer_message, process, message))
"""
MESSAGE_DURABLE_QUEUE = """\
def create_agent(process):
    redis = process.connect_redis(resend=True)

    async def run_queue_worker():
        while True:
            for message_id, text in (await redis.hgetall("inbox")).items():
                await answer_message(process, {"text": text})
                await redis.hdel("inbox", message_id)
            await asyncio.sleep(2)

    tasks = {asyncio.create_task(run_queue_worker())}"""
LOCK_TOKEN = {
    'if not await redis.set(key, "locked",': (
        "token = uuid.uuid4().hex\n    if not await redis.set(key, token,"
    )
}
LOCK_RELEASE_SCRIPT = (
    "await redis.eval(\"if redis.call('GET', KEYS[1]) == ARGV[1] then "
    "redis.call('DEL', KEYS[1]) end\", 1, key, token)"
)
LOCK_FIX = LOCK_TOKEN | {"await redis.delete(key)": LOCK_RELEASE_SCRIPT}
LOCK_POLLING = {"if not await": "while not await", "return  #": "await asyncio.sleep(1)  #"}
USAGE_CHECK = 'if await redis.sismember("billed-calls", call_id):'
USAGE_SCRIPT = """script = '''if redis.call('SADD', KEYS[1], ARGV[1]) == 1 then
        redis.call('INCRBY', KEYS[2], ARGV[2])
    end'''
    await redis.eval(script, 2, "billed-calls", f"usage:{customer}", call_id, token_count)
    if True:"""
USAGE_ABSOLUTE_WRITE = {
    'incrby(f"usage:{customer}", token_count)': (
        'set(f"usage:{customer}", int(await redis.get(f"usage:{customer}") or 0) + token_count)'
    )
}
ORDER_CLAIM = 'await process.redis.set(key, "in progress", ex=DAY)'
ORDER_ATOMIC_CLAIM = 'process.redis.set(key, "in progress", nx=True, get=True, ex=DAY)'
ORDER_CONDITIONAL_CLAIM = """if not await process.redis.set(key, "in progress", nx=True, ex=DAY):
        return Response(status_code=409)"""
REFUND_REQUEST = "provider POST /refunds"

INCIDENTS = {
    "webhooks": Incident(
        "Event 2 is valid, and was never delivered",
        ["throttle at subscriber POST /hooks #2"],
        [
            {"< 500": "< 500 and response.status_code != 429"},
            {
                "< 500": "< 500 and response.status_code != 429",
                "return  #": "return response.raise_for_status()  #",
            },
            {
                "if response.status_code < 500": (
                    "if response.status_code == 400:\n"
                    "                raise ValueError(response.text)\n"
                    "            if response.is_success"
                )
            },
        ],
        [{"< 500": "< 400"}],
    ),
    "download": Incident(
        "got `b'header;code;header;",
        ["cut-response at mirror GET /package.tar"],
        [{"        try:": "        file = io.BytesIO()\n        try:"}, DOWNLOAD_RANGE],
        [{"await asyncio.sleep(2**attempt)": "return file.getvalue()"}],
    ),
    "account_sync": Incident(
        "Ada is an employee, and was suspended",
        ["outage at directory GET /employees"],
        [
            {"break": "return employees", "\n    return employees": "\n    raise RuntimeError"},
            {"if account not in": "if employees and account not in"},
        ],
        [{"range(3)": "range(6)"}, {"employees = []": "employees = ['Ada']"}],
    ),
    "messages": Incident(
        "acknowledged, and never answered",
        ["terminate at agent step call model", "crash at agent step call model"],
        [
            {MESSAGE_TASK: "        await answer_message(process, message)\n"},
            {
                "def create_agent(process):": MESSAGE_DURABLE_QUEUE,
                "    tasks = set()": "",
                MESSAGE_TASK: '        await redis.hset("inbox", message["id"], message["text"])\n',
            },
        ],
        [{MESSAGE_TASK: MESSAGE_BACKGROUND_TASK}, {"status_code=200": "status_code=503"}],
    ),
    "rate_limit": Incident(
        "got [200, 429, 429]",
        [
            "drop-store-request at api redis EXPIRE",
            "crash at api redis EXPIRE",
            "drop-store-reply at api redis INCRBY",
        ],
        [{RATE_LIMIT_BODY: RATE_LIMIT_TRANSACTION}, {RATE_LIMIT_BODY: RATE_LIMIT_SCRIPT}],
        [
            {"count == 1": "True"},
            {"count <= limit": "True"},
            {RATE_LIMIT_BODY: RATE_LIMIT_RENEWED_TTL},
            {RATE_LIMIT_BODY: RATE_LIMIT_SET_THEN_INCR},
        ],
    ),
    "subscription": Incident(
        "get_status returns 'incomplete'",
        ["delay at app POST /events"],
        [{STATUS_WRITE: STATUS_SCRIPT}, STATUS_HISTORY],
        [
            {STATUS_WRITE: STATUS_CHECK_THEN_SET},
            {'event["status"])': 'event["status"], nx=True)'},
            {'event["status"])': 'event["status"], nx=event["status"] != "active")'},
            {STATUS_WRITE: STATUS_TEXT_COMPARISON},
            {STATUS_WRITE: STATUS_SHARED_VERSION},
        ],
    ),
    "orders": Incident(
        "The order was placed twice",
        ["duplicate at shop POST /orders", "stall at shop redis SET"],
        [
            {ORDER_CLAIM: "", "process.redis.get(key)": ORDER_ATOMIC_CLAIM},
            {ORDER_CLAIM: ORDER_CONDITIONAL_CLAIM},
        ],
        [
            {ORDER_CLAIM: ORDER_CONDITIONAL_CLAIM, "{request.headers['Idempotency-Key']}": ""},
            {ORDER_CLAIM: ORDER_CLAIM.replace("ex=DAY", "nx=True, ex=DAY")},
            {ORDER_CLAIM: "", "process.redis.get(key)": ORDER_ATOMIC_CLAIM.replace("DAY", "30")},
        ],
    ),
    "backups": Incident(
        "The third worker started",
        ["stall at first redis DEL", "stall at first effect finish backup"],
        [LOCK_FIX, LOCK_FIX | LOCK_POLLING],
        [
            LOCK_TOKEN | {"await redis.del": "if await redis.get(key) == token: await redis.del"},
            {"await redis.delete(key)": "pass"},
            {"ex=5": "ex=60"},
            LOCK_FIX | {"finally:": "except OSError:\n        raise\n    else:"},
        ],
    ),
    "usage": Incident(
        "billed for 220",
        ["drop-store-reply at worker redis MULTI"],
        [{USAGE_CHECK: USAGE_SCRIPT}, USAGE_ABSOLUTE_WRITE],
        [
            {USAGE_CHECK: 'if not await redis.sadd("billed-calls", call_id):'},
            {"transaction.incrby": "transaction.set"},
        ],
    ),
    "refund": Incident(
        "The order was refunded twice",
        [
            f"drop-response at {REFUND_REQUEST} #1; refuse at {REFUND_REQUEST} #2",
            f"error-after at {REFUND_REQUEST} #1; drop-request at {REFUND_REQUEST} #2",
            f"drop-response at {REFUND_REQUEST} #1; error-before at {REFUND_REQUEST} #2",
        ],
        [{"await redis.delete(record_key)": ""}, {"await redis.get(record_key)": "record_key"}],
        [
            {"range(2)": "range(5)"},
            {"return False": "return True"},
            {"await redis.get(record_key)": '"refund"'},
            {"redis.delete(record_key)": "redis.expire(record_key, 60)"},
        ],
    ),
}

for_each_incident = pytest.mark.parametrize("name", INCIDENTS)


def get_source(name):
    return "".join(INCIDENT_CELLS[name]["source"])


def apply_fix(source, fix):
    for old, new in fix.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def run_incident_cell(module):
    """Execute the setup cells and the AST `module`, and return the viewer of its last line."""
    namespace = {"__name__": "page"}
    for cell in CODE_CELLS:
        if cell not in INCIDENT_CELLS.values():
            exec("".join(cell["source"]), namespace)
    *statements, last_statement = module.body
    exec(compile(ast.Module(statements, []), NOTEBOOK, "exec"), namespace)
    return eval(compile(ast.Expression(last_statement.value), NOTEBOOK, "eval"), namespace)


def click_fault(viewer, fault):
    """Add `fault` to the plan of `viewer`, which must offer it in a row's menu."""
    steps = [step for row in viewer.state.scene["diagram"]["rows"] for step in row["steps"]]
    assert any(
        step["name"] == str(fault.step) and step["open"] and fault.kind in step["kinds"]
        for step in steps
    ), f"No menu offers {fault}."
    viewer.handle_request({"do": "add", "kind": fault.kind, "step": str(fault.step)})


@pytest.fixture(autouse=True)
def _reset_last_plans(monkeypatch):
    monkeypatch.setattr(challenge, "_last_plan_by_name", {})


def test_notebook_has_ten_incidents_with_distinct_root_causes_and_reports():
    assert list(INCIDENT_CELLS) == list(INCIDENTS)
    text = "\n".join("".join(cell["source"]) for cell in CELLS)
    hidden_text = "\n".join(re.findall(r"(?s)<details>.*?</details>", text))
    assert len(set(re.findall(r"\*\*Root cause: (.*?)\*\*", hidden_text))) == 10
    assert len(set(re.findall(r"\*\*The report\.\*\* \[.*?\]\((https://.*?)\)", hidden_text))) == 10


def test_intended_plans_use_every_default_fault():
    plans = [Plan.parse(plan) for incident in INCIDENTS.values() for plan in incident.plans]
    assert {fault.kind for plan in plans for fault in plan} == set(DEFAULT_FAULTS)


@for_each_incident
def test_incident_has_at_most_30_lines(name):
    assert len(get_source(name).splitlines()) <= 30


@for_each_incident
def test_saved_output_shows_only_the_run_without_faults(name):
    saved_output = json.dumps(INCIDENT_CELLS[name]["outputs"])
    assert "Not fixed" in saved_output
    assert re.findall(r"Plan: <code>(.*?)</code>", saved_output) == ["no faults"]
    assert INCIDENTS[name].message not in saved_output


@for_each_incident
def test_incident_holds_without_faults_and_breaks_on_intended_clicks(name):
    viewer = run_incident_cell(ast.parse(get_source(name)))
    assert viewer.run.ok, viewer.run.message
    for plan in map(Plan.parse, INCIDENTS[name].plans):
        assert len(plan) == len(viewer.result.counterexample.plan)
        viewer.handle_request({"do": "plan", "text": ""})
        for fault in plan:
            click_fault(viewer, fault)
        assert INCIDENTS[name].message in viewer.run.message, plan


@for_each_incident
def test_correct_fix_passes(name):
    for fix in INCIDENTS[name].correct_fixes:
        result = run_incident_cell(ast.parse(apply_fix(get_source(name), fix))).result
        assert result.ok, result


@for_each_incident
def test_incorrect_fix_violates_rule(name):
    for fix in INCIDENTS[name].incorrect_fixes:
        result = run_incident_cell(ast.parse(apply_fix(get_source(name), fix))).result
        assert result.status == "broke", fix
        assert result.counterexample.cause == "violation" or "not delivered" in result.message, fix


def test_account_sync_passes_if_scheduler_timeout_precedes_last_attempt():
    source = apply_fix(get_source("account_sync"), {"range(3)": "range(20)"})
    assert run_incident_cell(ast.parse(source)).result.ok


@for_each_incident
@pytest.mark.parametrize("body", ["pass", "return True", "return Response()"])
def test_no_op_fix_fails(name, body):
    module = ast.parse(get_source(name))
    for node in ast.walk(module):
        if isinstance(node, ast.AsyncFunctionDef):
            node.body = ast.parse(body).body
    assert run_incident_cell(module).result.status == "broke"


def test_workspace_receives_notebook(tmp_path):
    create_or_upgrade_workspace(tmp_path)
    assert json.loads((tmp_path / NOTEBOOK).read_bytes())["cells"] == CELLS
