import json
from pathlib import Path

import pytest

from retrylab.agents import embeddings

APPENDIX = Path(__file__).parents[2] / "notebooks" / "appendix"

FIT = """
def fit_context(messages, budget, count, summarize):
    size = lambda some: sum(count(m) for m in some)
    if size(messages) <= budget:
        return messages
    system = [m for m in messages if m.role == "system"]
    rest = messages[len(system):]
    cuts = [at for at, m in enumerate(rest) if m.role == "user"]
    best = system + rest[cuts[-1]:]
    if size(best) > budget:
        raise ValueError("too big")
    for cut in reversed(cuts[1:]):
        candidate = system + [summarize(rest[:cut])] + rest[cut:]
        if size(candidate) > budget:
            break
        best = candidate
    return best
"""
FIT_BY_POPPING = """
def fit_context(messages, budget, count, summarize):
    head, exchanges, dropped = [], [], []
    for message in messages:
        if message.role == "user":
            exchanges.append([])
        (exchanges[-1] if exchanges else head).append(message)
    while True:
        result = head + ([summarize(dropped)] if dropped else []) + sum(exchanges, [])
        if sum(map(count, result)) <= budget:
            return result
        if len(exchanges) > 1:
            dropped += exchanges.pop(0)
        elif dropped:
            dropped = []
        else:
            raise ValueError
"""
ACCEPT = """
import asyncio, datetime, uuid, httpx

async def send_request(client, method, path, **options):
    for attempt in range(5):
        try:
            response = await client.request(method, path, **options)
            if response.status_code in (200, 201, 404):
                return response
        except httpx.TransportError:
            pass
        await asyncio.sleep(1)
    raise RuntimeError("down")

def send_in_background(*arguments, **options):
    asyncio.create_task(send_request(*arguments, **options))

async def accept_handoff(client, note):
    age = datetime.datetime.now(datetime.UTC) - note.written_at
    conflicts, absent = ["old"] if age.total_seconds() > 7 * 86400 else [], []
    for decision in note.decided:
        for name, value in decision.assumes.items():
            if (await send_request(client, "GET", f"/facts/{name}")).json()["value"] != value:
                conflicts.append(name)
    for action in note.actions:
        response = await send_request(client, "GET", f"/bookings/{action.key}")
        if response.status_code != 200:
            absent.append(action)
        elif response.json()["state"] == "cancelled":
            conflicts.append(action.key)
    for action in [] if conflicts else absent:
        headers = {"Idempotency-Key": action.key}
        await send_request(client, "POST", "/bookings", json=action.arguments, headers=headers)
    return conflicts
"""
ACCEPT_BY_REVIEW = """
import asyncio, httpx
from retrylab.agents.handoff import review
from retrylab.retry import retry

async def accept_handoff(client, note):
    async def get_state(action):
        try:
            response = await retry(lambda: client.get(f"/bookings/{action.key}"), kind="read")
        except httpx.HTTPStatusError:
            return "absent"
        return {"booked": "done", "cancelled": "undone"}[response.json()["state"]]

    async def get_fact(name):
        return (await retry(lambda: client.get(f"/facts/{name}"), kind="read")).json()["value"]

    async def book_action(action):
        options = {"json": action.arguments, "headers": {"Idempotency-Key": f'"{action.key}"'}}
        await retry(lambda: client.post("/bookings", **options), kind="idempotent-write")

    found = await review(note, look=get_state, read=get_fact)
    if not found.conflicts:
        await asyncio.gather(*map(book_action, found.to_do))
    return found.conflicts
"""
ASSUMPTION_LOOP = "in note.decided:\n        for name, value in decision.assumes"
MERGED_ASSUMPTION_LOOP = """in [note]:
        for name, value in {k: v for d in note.decided for k, v in d.assumes.items()}"""


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("fit_context", FIT),
        ("fit_context", FIT_BY_POPPING),
        ("accept_handoff", ACCEPT),
        ("accept_handoff", ACCEPT_BY_REVIEW),
    ],
    ids=["growing", "popping", "plain httpx", "retrylab review"],
)
def test_lesson12_checks_accept_correct_answers(grade_source, name, source):
    verdict = grade_source(name, source)
    assert verdict.passed, verdict.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size(messages) <= budget", "True", "your result has size"),
        ("size(messages) <= budget", "size(messages) < budget", "everything fits"),
        ("count(m)", "len(m.content) // 4", "your result has size|you raised"),
        ("size(candidate)", "size(system + rest[cut:])", "The summary counts toward"),
        ('if m.role == "user"]', "]", "Cut only just before a user's message"),
        ("candidate = system + ", "candidate = ", "system messages"),
        ("[summarize(rest[:cut])]", "[]", "no summary"),
        ("summarize(rest[:cut])", "summarize(rest)", "the budget allows|exactly the messages"),
        ("reversed(cuts[1:])", "cuts[-1:]", "the budget allows"),
        ('raise ValueError("too big")', "return system", "Raise ValueError"),
        ("    return best", "    messages[:] = best\n    return best", "You changed the list"),
        ("size(best) > budget", "True", "but the last exchange fits"),
        ("summarize(rest[:cut])", "summarize(rest[:cut][::-1])", "in order"),
        (
            "[at for at, m in enumerate(rest)",
            "[rest.index(m) for m in rest",
            "the budget allows|you raised",
        ),
    ],
)
def test_fit_context_check_rejects_incorrect_answer_with_reason(grade_source, old, new, message):
    assert old in FIT
    verdict = grade_source("fit_context", FIT.replace(old, new))
    assert verdict.status == "failed"
    assert any(part in verdict.message for part in message.split("|")), verdict.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("in note.actions", "in []", "The hotel is not booked"),
        ("in note.actions", "in note.unsure + note.remaining", "lists it under `done`"),
        ("!= 200", "!= 200 or action in note.remaining", "taxi was booked twice"),
        ("!= 200", "!= 200 or action in note.unsure", "hotel was booked twice"),
        ('Key": action.key', 'Key": str(uuid.uuid4())', "without the note's key"),
        ("in note.decided", "in []", "`city` has changed"),
        ("in note.decided", "in note.decided[:1]", "`nights` has changed"),
        ("[] if conflicts else absent", "absent", "Check every fact and booking"),
        ("conflicts.append(action.key)", "absent.append(action)", "somebody has cancelled"),
        ("age.total_seconds() > 7 * 86400", "age.days > 7", "over 7 days old"),
        ("response.status_code in (200, 201, 404)", "True", "Only a 404 proves"),
        ("response.status_code in (200, 201, 404)", "response.status_code < 500", "Only a 404"),
        ("    return conflicts", "    return None", "Return a list"),
        (ASSUMPTION_LOOP, MERGED_ASSUMPTION_LOOP, "`city` has changed from 'Oslo' to 'Rome'"),
        ('["value"] != value', '["value"] != value and value', "`remote` has changed"),
        ('["value"] != value', '["value"].__str__() != str(value)', "There is no conflict"),
        ("> 7 * 86400", "> 7 * 86400 + 60", "over 7 days old"),
        (
            "- note.written_at",
            "- note.written_at.replace(tzinfo=datetime.UTC)",
            "There is no conflict",
        ),
        ("    return conflicts", "    return conflicts[:1]", "does not report"),
        ("    return conflicts", "    return conflicts and [str(conflicts)]", "one for each"),
        ("    for decision", "    if conflicts: return conflicts\n    for decision", "not report"),
        ("else absent", "else {str(a.arguments): a for a in absent}.values()", "taxi is not"),
        (
            'await send_request(client, "POST"',
            'send_in_background(client, "POST"',
            "when you return",
        ),
        ("range(5)", "range(150)", "still running after 5 min"),
    ],
)
def test_accept_handoff_check_rejects_incorrect_answer_with_reason(grade_source, old, new, message):
    assert old in ACCEPT
    verdict = grade_source("accept_handoff", ACCEPT.replace(old, new))
    assert verdict.status == "failed" and message in verdict.message, verdict.message


def test_accept_handoff_check_fails_single_retry_under_two_faults(grade_source):
    verdict = grade_source("accept_handoff", ACCEPT.replace("range(5)", "range(2)"))
    assert verdict.status == "failed" and verdict.plan.count(" at ") == 2


@pytest.fixture
def appendix_runner(monkeypatch):
    """Return a function that runs the retrieval appendix and returns its global variables."""
    monkeypatch.chdir(APPENDIX)

    def run_appendix():
        variables = {}
        for cell in json.loads(Path("12_retrieval.ipynb").read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), variables)
        return variables

    return run_appendix


def test_retrieval_appendix_shows_recorded_results_without_embedder(
    appendix_runner, monkeypatch, capsys
):
    def raise_unavailable():
        raise embeddings.Unavailable("The embedding package is not installed.")

    monkeypatch.setattr(embeddings, "Embedder", raise_unavailable)
    namespace = appendix_runner()
    for table in (namespace["show_recall"](), namespace["show_best_memory"]()):
        assert repr(table).count("(recorded)") == 3
    assert "recorded" not in repr(namespace["show_best_memory"]("Which seat?"))
    assert "(recorded): 1.000" in capsys.readouterr().out


def test_retrieval_appendix_recording_matches_embedder_results(appendix_runner, require_dependency):
    require_dependency(module="onnxruntime")
    namespace = appendix_runner()
    if not namespace["embedder"]:
        pytest.skip("the model cannot be fetched")
    recorded = namespace["RECORDED"]
    assert recorded["places"].items() < namespace["RANKS"].items()
    assert recorded["likeness"] == pytest.approx(
        namespace["first_vector"] @ namespace["second_vector"], abs=0.0005
    )
    for question, best in recorded["best"].items():
        for method, text in best.items():
            (record,) = namespace["memory"].recall(
                question, limit=1, **namespace["METHODS"][method]
            )
            assert record.text == text
