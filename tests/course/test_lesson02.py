import pytest

SCORE = """
import bisect, functools, hashlib, itertools, random, zlib

def score(text):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
"""


def make_answer_source(body, preamble=""):
    return f"{SCORE}\n{preamble}\ndef pick_instance(session, instances):\n    {body}\n"


RING = """
@functools.cache
def ring(instances):
    return sorted((score(f"{name}#{n}"), name) for name in instances for n in range(100))
"""

CORRECT_ANSWERS = {
    "rendezvous": make_answer_source(
        "return max(instances, key=lambda name: score(session + name))"
    ),
    "ring": make_answer_source(
        "points = ring(tuple(instances))\n"
        "    return points[bisect.bisect(points, (score(session),)) % len(points)][1]",
        RING,
    ),
    "seeded random score": make_answer_source(
        "return min(instances, key=lambda name: random.Random(name + session).random())"
    ),
}

WRONG_ANSWERS = {
    "round-robin": (
        make_answer_source(
            "return instances[next(turn) % len(instances)]", "turn = itertools.count()"
        ),
        "loses its cart",
    ),
    "modulo": (
        make_answer_source("return instances[score(session) % len(instances)]"),
        "another order",
    ),
    "sorted modulo": (
        make_answer_source("return sorted(instances)[score(session) % len(instances)]"),
        "Only its sessions may move",
    ),
    "built-in hash": (
        make_answer_source("return max(instances, key=lambda name: hash((session, name)))"),
        "hash() differs between processes",
    ),
    "table in memory": (
        make_answer_source(
            "if homes.get(session) not in instances:\n"
            "        homes[session] = instances[len(homes) % len(instances)]\n"
            "    return homes[session]",
            "homes = {}",
        ),
        "second balancer",
    ),
    "a ring that does not wrap around": (
        make_answer_source(
            "points = ring(tuple(instances))\n"
            "    return points[bisect.bisect(points, (score(session),))][1]",
            RING.replace("100", "1000"),
        ),
        "IndexError",
    ),
    "a ring whose points collide": (
        make_answer_source(
            "points = {score(f'{name}{n}'): name for name in instances for n in range(60)}\n"
            "    at = score(session)\n"
            "    return points[min((p for p in points if p >= at), default=min(points))]"
        ),
        "another order",
    ),
    "short scores, which tie": (
        make_answer_source("return max(instances, key=lambda name: score(session + name) % 1000)"),
        "even to break a tie",
    ),
    "only the start of the session": (
        make_answer_source("return max(instances, key=lambda name: score(session[:64] + name))"),
        "even share",
    ),
    "ASCII only": (
        make_answer_source(
            "return max(instances, key=lambda n: score(str(session.encode('ascii')) + n))"
        ),
        "UnicodeEncodeError",
    ),
    "a ring with one point each": (
        make_answer_source(
            "ring = sorted((hashlib.md5(f'{n}#0'.encode()).digest(), n) for n in instances)\n"
            "    at = bisect.bisect(ring, (hashlib.md5(session.encode()).digest(),))\n"
            "    return ring[at % len(ring)][1]"
        ),
        "even share",
    ),
    "one instance for all": (make_answer_source("return min(instances)"), "even share"),
    "an index": (make_answer_source("return score(session) % len(instances)"), "one of the names"),
}


@pytest.mark.parametrize("name", CORRECT_ANSWERS)
def test_pick_instance_accepts_correct_answers(grade_source, name):
    verdict = grade_source("pick_instance", CORRECT_ANSWERS[name])
    assert verdict.passed, verdict.message


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_pick_instance_rejects_wrong_answer_with_reason(grade_source, name):
    source, message = WRONG_ANSWERS[name]
    verdict = grade_source("pick_instance", source)
    assert verdict.status == "failed"
    assert message in verdict.message


def test_pick_instance_diagram_shows_404_of_moved_session(grade_source):
    assert "404" in grade_source("pick_instance", WRONG_ANSWERS["sorted modulo"][0]).diagram_text


@pytest.mark.parametrize(
    ("balance", "passed", "message"),
    [(("b", 2), True, "freshly started"), (("a", 1), False, "where?"), (("b", 3), False, "cloned")],
)
def test_q_classify_tools_requires_correct_choice_and_reason_for_get_balance(
    grade_source, balance, passed, message
):
    given = {"translate": ("b", 3), "add_to_cart": ("a", 1), "get_balance": balance}
    verdict = grade_source("q_classify_tools", f"q_classify_tools = {given}")
    assert verdict.passed is passed
    assert message in verdict.message
