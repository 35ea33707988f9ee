import pytest

REFUND = """
import asyncio, time, uuid
async def durable_refund(redis, ticket, desk):
    if receipt := await redis.get(f"receipt:{ticket}"):
        return receipt
    cents = await redis.get(f"cents:{ticket}")
    if cents is None:
        await redis.set(f"cents:{ticket}", await desk.propose(), nx=True)
        cents = await redis.get(f"cents:{ticket}")
    decision = await redis.get(f"decision:{ticket}")
    if decision is None:
        await desk.ask(int(cents))
        return "waiting"
    if decision == "denied":
        return "denied"
    receipt = await desk.pay(int(cents), f"refund:{ticket}")
    await redis.set(f"receipt:{ticket}", receipt)
    return receipt
"""

LOCKING_REFUND = """
import json, uuid
async def durable_refund(redis, ticket, desk):
    if not await redis.set(f"lock:{ticket}", 1, nx=True, ex=30):
        return "waiting"
    if not await redis.exists(ticket):
        await redis.hsetnx(ticket, "plan", json.dumps([await desk.propose(), uuid.uuid4().hex]))
    state = await redis.hgetall(ticket)
    cents, key = json.loads(state["plan"])
    if "asked" not in state:
        await desk.ask(cents)
        await redis.hset(ticket, "asked", 1)
    decision = await redis.get(f"decision:{ticket}")
    for _ in range(3):
        if decision != "approved" or "receipt" in state:
            break
        try:
            state["receipt"] = await desk.pay(cents, key=key)
            await redis.hset(ticket, "receipt", state["receipt"])
        except TimeoutError:
            pass
    return state.get("receipt") or ("denied" if decision == "denied" else "waiting")
"""

ASK, PAY = "await desk.ask(int(cents))", "    receipt = await desk.pay"
PAYMENT_LINE = '    receipt = await desk.pay(int(cents), f"refund:{ticket}")'
RETRIES_PAYMENT_FOREVER = """    while not receipt:
        try:
            receipt = await desk.pay(int(cents), ticket)
        except TimeoutError:
            await asyncio.sleep(2)"""
READ_DECISION = '    decision = await redis.get(f"decision:{ticket}")\n'
READS_TWICE = """    if await redis.get(f"decision:{ticket}") == "denied":
        return "denied"
    decision = await redis.exists(f"decision:{ticket}") or None
"""
PAYS_AND_SUPPRESSES_ERRORS = f"""    try:
        await desk.pay(int(cents), f"refund:{{ticket}}")
    except Exception:
        pass
{READ_DECISION}"""
STORE_AMOUNT = 'await redis.set(f"cents:{ticket}", await desk.propose(), nx=True)'
STORE_AMOUNT_UNDER_LOCK = """if not await redis.set(f"lock:{ticket}", 1, nx=True, ex=120):
            return "waiting"
        await redis.set(f"cents:{ticket}", await desk.propose())"""


@pytest.mark.parametrize("source", [REFUND, LOCKING_REFUND], ids=["first write wins", "lease"])
def test_durable_refund_check_accepts_correct_answers(grade_source, source):
    verdict = grade_source("durable_refund", source)
    assert verdict.passed, verdict.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (ASK, "pass", "never asked"),
        (ASK, f"if await redis.sadd('asked', ticket): {ASK}", "never asked"),
        (ASK, "await desk.ask(cents)", "not an int"),
        (ASK, f"{ASK}; await asyncio.sleep(10**6)", "still running after a minute"),
        (", nx=True", "", "Grace was shown 4200 and then"),
        ("nx=True", "nx=True, ex=86400", "model was asked again"),
        ("nx=True", "nx=True, ex=30 * 86400", "amount with no expiry"),
        ('decision == "denied"', "False", "without Grace's approval"),
        ("pay(int(cents)", "pay(4000", "Grace approved 4200"),
        ('f"refund:{ticket}"', "uuid.uuid4().hex", "key had changed"),
        ('f"refund:{ticket}"', "cents", "another ticket's key"),
        ('ticket}", receipt)', 'ticket}", receipt, ex=86400)', "key had expired"),
        (
            PAY,
            f"    if not await redis.sadd('paid', ticket): return 'waiting'\n{PAY}",
            "unfinished",
        ),
        ('return "waiting"', "return None", "returned None"),
        ('f"refund:{ticket}"', 'f"{ticket}:{time.time() // 86400}"', "key had changed"),
        ('f"refund:{ticket}"', "ticket.lower()", "another ticket's key"),
        ("if cents is None", "if not int(cents or 0)", "model was asked again"),
        (PAYMENT_LINE, RETRIES_PAYMENT_FOREVER, "still running after a minute"),
        (READ_DECISION, READS_TWICE, "without Grace's approval"),
        (READ_DECISION, PAYS_AND_SUPPRESSES_ERRORS, "without Grace's approval"),
        (STORE_AMOUNT, STORE_AMOUNT_UNDER_LOCK, "Grace was shown"),
    ],
)
def test_durable_refund_check_rejects_incorrect_answer_with_reason(grade_source, old, new, message):
    assert old in REFUND
    verdict = grade_source("durable_refund", REFUND.replace(old, new))
    assert verdict.status == "failed" and message in verdict.message, verdict.message


@pytest.mark.parametrize(("tutor", "passed"), [("thread", True), ("durable", False)])
def test_architecture_question_accepts_only_simplest_correct_choice(grade_source, tutor, passed):
    answer = {"tutor": (tutor, 3), "buyer": ("durable", 1), "tagger": ("stateless", 2)}
    verdict = grade_source("q_choose_architecture", f"q_choose_architecture = {answer}")
    assert verdict.passed is passed
