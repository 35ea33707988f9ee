import json
from pathlib import Path

import pytest

import retrylab
from retrylab.course.lesson09.scaffold import Placement, workload

from .sources import replace_in_source

IMPORTS = "import asyncio, json\nfrom redis.exceptions import RedisError, WatchError\n"

WATCH = """
async def externalize_cart(redis, action, cart, line, item):
    key = f"cart:{cart}"
    if action == "close":
        await redis.delete(key)
        return None
    while True:
        async with redis.pipeline() as pipe:
            await pipe.watch(key)
            saved = await pipe.get(key)
            if saved is None and action != "open":
                return None
            lines = json.loads(saved or "{}")
            if action == "add":
                lines[str(line)] = item
            pipe.multi()
            try:
                await pipe.set(key, json.dumps(lines), ex=1800).execute()
            except WatchError:
                continue
            return [lines[n] for n in sorted(lines, key=int)]
"""

SORTED_SET = """
ADD = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('ZADD', KEYS[1], ARGV[1], ARGV[2]) end"

async def externalize_cart(redis, action, cart, line, item):
    pipe = redis.pipeline()
    if action == "open":
        pipe.zadd(cart, {"": 0})
    elif action == "add":
        pipe.eval(ADD, 1, cart, line, f"{line} {item}")
    elif action == "close":
        pipe.delete(cart)
    *_, members = await pipe.expire(cart, 1800).zrange(cart, 0, -1).execute()
    return [member.partition(" ")[2] for member in members[1:]] if members else None
"""

CHECK_THEN_WRITE = """
async def externalize_cart(redis, action, cart, line, item):
    if action == "close":
        await redis.delete(cart)
    if action != "open" and not await redis.exists(cart):
        return None
    fields = {"0": "", str(line): item} if action == "add" else {"0": ""}
    pipe = redis.pipeline().hset(cart, mapping=fields).expire(cart, 1800)
    *_, lines = await pipe.hgetall(cart).execute()
    return [lines[n] for n in sorted(lines, key=int)][1:]
"""

TWO_KEYS = """
TOUCH = '''
if ARGV[1] == 'open' then redis.call('SET', KEYS[1], 1) end
if redis.call('EXPIRE', KEYS[1], 1800) == 0 then return false end
if ARGV[1] == 'add' then redis.call('HSETNX', KEYS[2], ARGV[2], ARGV[3]) end
redis.call('EXPIRE', KEYS[2], 1800)
return redis.call('HGETALL', KEYS[2])
'''

async def externalize_cart(redis, action, cart, line, item):
    mark, lines = cart + ":open", cart + ":lines"
    if action == "close":
        await redis.delete(mark, lines)
        return None
    flat = await redis.register_script(TOUCH)([mark, lines], [action, str(line), str(item)])
    return flat and [item for _, item in sorted(zip(map(int, flat[::2]), flat[1::2]))]
"""

LOCK = """
async def cached_setup(redis, tenant, name, version, build):
    key = repr((tenant, name, version))
    try:
        if hit := await redis.get(key):
            return json.loads(hit)
        while not await redis.set("lock" + key, 1, nx=True, ex=20):
            await asyncio.sleep(1)
        cached = await redis.get(key)
    except RedisError:
        return await build()
    try:
        result = json.loads(cached) if cached else await build()
        try:
            await redis.set(key, json.dumps(result), ex=900)
        except RedisError:
            pass
        return result
    finally:
        try:
            await redis.delete("lock" + key)
        except RedisError:
            pass
"""

PLACEHOLDER = """
async def cached_setup(redis, tenant, name, version, build):
    key, result = json.dumps([tenant, name, version]), None
    try:
        while (seen := await redis.set(key, "pending", nx=True, get=True, ex=8)) == "pending":
            await asyncio.sleep(2)
        if seen:
            return json.loads(seen)
        result = await build()
        await redis.set(key, json.dumps(result), ex=6000)
    except RedisError:
        pass
    return await build() if result is None else result
"""


def get_exercise_name(source):
    return "cached_setup" if "cached_setup" in source else "externalize_cart"


CORRECT_ANSWERS = {
    "watch": WATCH,
    "sorted set": SORTED_SET,
    "two keys": TWO_KEYS,
    "lock": LOCK,
    "placeholder": PLACEHOLDER,
}
UNWATCHED = replace_in_source(WATCH, "await pipe.watch(key)", 'await pipe.watch("other")')
INCORRECT_ANSWERS = {
    "load, change, save": (UNWATCHED, "must each take effect once"),
    "check, then write": (CHECK_THEN_WRITE, "entirely before a close"),
    "an open that empties": (
        replace_in_source(WATCH, 'saved or "{}"', '"{}" if action == "open" else saved'),
        "must not empty",
    ),
    "a silent fresh cart": (
        replace_in_source(WATCH, 'and action != "open"', "and False"),
        "Only `open` may",
    ),
    "lines sorted as text": (replace_in_source(WATCH, ", key=int", ""), "line order"),
    "no expiry": (replace_in_source(WATCH, ", ex=1800", ""), "still holds"),
    "expiry as a second step": (
        replace_in_source(
            SORTED_SET, 'pipe.zadd(cart, {"": 0})', 'await redis.zadd(cart, {"": 0})'
        ),
        "in the command that writes the key",
    ),
    "no keep-alive": (
        replace_in_source(SORTED_SET, "expire(cart, 1800)", "expire(cart, 1800, nx=True)"),
        "must reset the cart's expiry",
    ),
    "a repeat that does not keep the cart alive": (
        replace_in_source(
            WATCH,
            '            if action == "add":\n',
            "            if str(line) in lines:\n"
            "                return [lines[n] for n in sorted(lines, key=int)]\n"
            '            if action == "add":\n',
        ),
        "must reset the cart's expiry",
    ),
    "a TTL of 30 minutes and a half": (
        replace_in_source(WATCH, "1800", "1830"),
        "must expire after 30",
    ),
    "an empty item dropped": (replace_in_source(WATCH, 'action == "add"', "item"), "Any string"),
    "two keys, closed one at a time": (
        replace_in_source(
            TWO_KEYS, "delete(mark, lines)", "delete(mark)\n        await redis.delete(lines)"
        ),
        "no item behind",
    ),
    "two keys, of which a view refreshes one": (
        replace_in_source(
            TWO_KEYS,
            "redis.call('EXPIRE', KEYS[2], 1800)",
            "if ARGV[1] == 'add' then redis.call('EXPIRE', KEYS[2], 1800) end",
        ),
        "must reset the cart's expiry",
    ),
    "a close by prefix": (
        replace_in_source(
            WATCH, "redis.delete(key)", 'redis.delete(key, *await redis.keys(key + "*"))'
        ),
        "Carts are separate",
    ),
    "no second read after locking": (
        replace_in_source(
            replace_in_source(
                LOCK,
                "cached = await redis.get(key)",
                "cached = await redis.get(key) if waited else None",
            ),
            "            await asyncio.sleep(1)",
            "            waited = await asyncio.sleep(1, True)",
        ).replace("    key = ", "    waited, key = False, "),
        "its miss and its lock",
    ),
    "a key joined by bars": (
        replace_in_source(PLACEHOLDER, "json.dumps([t", '"|".join([t'),
        "'b|c1'",
    ),
    "a key in lower case": (replace_in_source(LOCK, "version))", "version)).lower()"), "'K1'"),
    "ten minutes from the start of the build": (
        replace_in_source(
            replace_in_source(PLACEHOLDER, "ex=6000", "keepttl=True"), "ex=8", "ex=600"
        ),
        "within 10 minutes",
    ),
    "an expiry of two days": (replace_in_source(LOCK, "ex=900", "ex=172800"), "too long"),
    "only connection errors": (
        "from redis import ConnectionError as Down\n"
        + replace_in_source(PLACEHOLDER, "except RedisError", "except Down"),
        "Redis raised TimeoutError",
    ),
    "an unguarded unlock": (
        replace_in_source(LOCK, "key)\n        except RedisError", "key)\n        except KeyError"),
        "must not fail the call",
    ),
    "a failed build retried": (
        replace_in_source(PLACEHOLDER, "except RedisError", "except Exception"),
        "Let the exception propagate",
    ),
    "a key with no tenant": (replace_in_source(PLACEHOLDER, "[tenant, name", "[name"), "'grace'"),
    "a key joined by colons": (
        replace_in_source(PLACEHOLDER, "json.dumps([t", '":".join([t'),
        "'b:c0'",
    ),
    "an empty result treated as a miss": (
        replace_in_source(PLACEHOLDER, "if seen:", "if seen and json.loads(seen):"),
        "empty result, within 10 minutes, `build` ran twice",
    ),
    "a stampede": (
        replace_in_source(PLACEHOLDER, 'set(key, "pending", nx=True, get=True, ex=8)', "get(key)"),
        "ran 5 times",
    ),
    "a lock with no lease": (replace_in_source(LOCK, ", ex=20", ""), "Give the lock an expiry"),
    "a cache that fails the call": (
        replace_in_source(PLACEHOLDER, "except RedisError", "except KeyError"),
        "must not fail the call",
    ),
}


@pytest.mark.parametrize("title", CORRECT_ANSWERS)
def test_checker_accepts_correct_answer(grade_source, title):
    verdict = grade_source(
        get_exercise_name(CORRECT_ANSWERS[title]), IMPORTS + CORRECT_ANSWERS[title]
    )
    assert verdict.passed, (verdict.message, verdict.plan)


@pytest.mark.parametrize("title", INCORRECT_ANSWERS)
def test_checker_rejects_incorrect_answer_with_specific_message(grade_source, title):
    source, expected_message = INCORRECT_ANSWERS[title]
    verdict = grade_source(get_exercise_name(source), IMPORTS + source)
    assert verdict.status == "failed"
    assert expected_message in verdict.message


@pytest.mark.parametrize("body", ["await asyncio.sleep(0)", "raise RuntimeError"])
@pytest.mark.parametrize("name", ["externalize_cart", "cached_setup"])
def test_checker_rejects_no_op_and_always_raising_answers(grade_source, name, body):
    assert (
        grade_source(name, f"{IMPORTS}async def {name}(*arguments):\n    {body}").status == "failed"
    )


def test_stateful_question_fails_correct_choice_with_incorrect_reason(grade_source):
    def grade_choice(cache):
        answer = {"against": ("b", 3), "cache": cache}
        return grade_source("q_stateful_everywhere", f"q_stateful_everywhere = {answer}")

    assert grade_choice(("d", 1)).passed
    assert "Memory is faster" in grade_choice(("d", 4)).message


@pytest.fixture(scope="module")
def placement_runner():
    """Return a function that measures the metrics of a placement defined in the lesson notebook."""
    path = Path(__file__).parents[2] / "notebooks" / "09_where_state_lives.ipynb"
    names = {}
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code" and "PLACEMENTS" not in names:
            exec("".join(cell["source"]), names)

    def measure_placement(name, crash_rate):
        return retrylab.run(workload(names["PLACEMENTS"][name], 0.1, 10, crash_rate)).value

    return measure_placement


@pytest.mark.parametrize(
    ("name", "setup_count", "redis_trips"),
    [
        ("redo the set-up", 40, 0),
        ("affinity", 4, 0),
        ("affinity, checkpoints", 4, 4 + 5 + 2 + 1 + 1),
        ("state in Redis", 4, 2 * 40),
        ("shared cache", 4, 40 + 4),
    ],
)
def test_workload_metrics_match_computed_values_without_crashes(
    placement_runner, name, setup_count, redis_trips
):
    metrics = placement_runner(name, 0)
    assert (metrics["set-ups"], metrics["Redis trips"]) == (setup_count, redis_trips)
    assert metrics["mean ms"] == pytest.approx(
        30 + (100 * setup_count + 2 * redis_trips) / 40, abs=0.1
    )
    assert metrics["load"] == ("25/10/5" if "affinity" in name else "14/13/13")


def test_workload_resends_items_after_crash_only_for_in_memory_placements(placement_runner):
    names = ["affinity", "affinity, checkpoints", "state in Redis", "shared cache"]
    memory, checkpoints, *external_state = (
        placement_runner(name, 0.1)["items redone"] for name in names
    )
    assert memory > checkpoints > 0
    assert external_state == [0, 0]


def test_workload_fails_when_placement_returns_incorrect_cart():
    async def add_with_zero_price(call):
        return await call.add({"each": 0}, call.cart)

    placement = Placement(add_with_zero_price, caller_carries_cart=True)
    assert "cart must be" in retrylab.run(workload(placement, 0, 1, 0)).message
