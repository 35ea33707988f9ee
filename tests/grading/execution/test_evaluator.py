from contextlib import suppress
from dataclasses import replace

import httpx
import pytest
from starlette.applications import Starlette

from retrylab import Case, exercise
from retrylab.core.execution import watchdog
from retrylab.grading.execution.evaluator import grade_document
from retrylab.grading.submissions.notebook import Document


@pytest.fixture
def grade_cells(shop_entries):
    return lambda name, *cells, **options: grade_document(
        shop_entries[name].load_exercise(), Document.from_sources(*cells), **options
    )


def test_correct_answer_passes_with_bounds_and_check_return_message(grade_cells, correct_source):
    verdict = grade_cells("order", correct_source)
    assert (verdict.status, verdict.score, verdict.schedules, verdict.plan) == (
        "passed",
        2,
        3,
        None,
    )
    assert "all 2 schedules of up to 1 fault" in verdict.message
    assert verdict.message.endswith("One key for one intent.")


def test_failed_verdict_includes_case_plan_diagram_and_output(grade_cells, correct_source, capsys):
    verdict = grade_cells(
        "order", "", correct_source.replace(", headers=headers", ""), with_diagrams=True
    )
    assert (verdict.status, verdict.score, verdict.case) == ("failed", 0, "a lost reply")
    assert verdict.message == "Ada got two orders."
    assert verdict.plan == "drop-response at shop POST /orders #1"
    assert "POST /orders" in verdict.diagram_text and verdict.diagram_svg.startswith("<svg")
    assert (verdict.where, verdict.output) == ("answer, cell 2", "trying again\n")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("order", ""),
        ("order", "async def order(client):\n    '''Doc.'''\n    raise NotImplementedError"),
        ("order", "async def order(client):\n    key = 1\n    raise NotImplementedError('todo')"),
        ("order", "async def order(client):\n    pass"),
        ("order", "async def order(client):\n    # my answer goes here\n"),
        ("order", "async def order(client):\n    for _ in 'a':\n        raise NotImplementedError"),
        ("double", "class double:\n    def __init__(s, n):\n        raise NotImplementedError"),
        ("q_shop", "q_shop = ..."),
        ("q_shop", "q_shop = (..., ...)"),
    ],
)
def test_starter_code_is_not_attempted(grade_cells, name, source):
    assert grade_cells(name, source).status == "not_attempted"


def test_unreachable_not_implemented_error_does_not_fail_answer(grade_cells, correct_source):
    source = correct_source.replace('again")\n', 'again")\n    raise NotImplementedError\n')
    assert source != correct_source and grade_cells("order", source).passed


@pytest.mark.parametrize(
    ("name", "source", "advice"),
    [
        ("order", "def order(client):\n    return client.post('/').json()", "an `async def`"),
        ("order", "async def order(client):\n    return client.post('/').json()", "`await` is"),
        ("order", "import time\nasync def order(c):\n    time.sleep(1)", "asyncio.sleep"),
        ("order", "async def order():\n    return 1", "`async def order(client):`"),
        ("order", "async def order(client):\n    yield 1", "uses `yield`"),
        ("order", "order = 3", "cannot be called"),
        ("order", "import sys\nasync def order(client):\n    sys.exit(0)", "cell 1, line 3"),
        ("order", "async def order(client):\n    return input()", "keyboard"),
        ("double", "async def double(n):\n    return 42", "called without `await`"),
        ("double", "def double(n):\n    return n.x", "cell 1, line 2) raised AttributeError"),
        ("double", "def double(n):\n    raise SystemExit(0)", "sys.exit"),
        ("double", "def double(n):\n    return n", "Twice 21 is 42."),
    ],
)
@pytest.mark.filterwarnings("ignore:coroutine")
def test_incorrect_answer_fails_with_specific_hint(grade_cells, name, source, advice):
    verdict = grade_cells(name, source)
    assert verdict.status == "failed" and advice in verdict.message


def test_plain_def_returning_awaitable_is_graded_on_behavior(grade_cells, correct_source):
    correct_source = (
        correct_source.replace("def order", "def inner") + "def order(c):\n    return inner(c)"
    )
    assert grade_cells("order", correct_source).passed
    assert (
        grade_cells("order", correct_source.replace(", headers=headers", "")).message
        == "Ada got two orders."
    )


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("order", "async def order(client):\n    while True:\n        pass"),
        ("double", "def double(n):\n    while True:\n        pass"),
        ("double", "def double(n):\n while 1:\n  try:\n   print(n)\n  except:\n   pass"),
        ("double", "N = 1\nwhile N:\n    N = 2\ndef double(n):\n    return N * n"),
    ],
)
def test_infinite_loop_times_out_with_location(grade_cells, name, source, monkeypatch):
    monkeypatch.setattr(watchdog, "CPU_TIMEOUT_SECONDS", 0.1)
    verdict = grade_cells(name, source)
    assert verdict.status == "timeout"
    assert "endless loop" in verdict.message and "cell 1" in verdict.message
    assert len(verdict.output) < 30_000


def test_syntax_error_returns_ungraded_error_status(grade_cells):
    verdict = grade_cells("double", "def double(n)\n    return 2 * n")
    assert (verdict.status, verdict.is_graded) == ("error", False)


def test_missing_dependency_returns_unavailable_status(shop_entries, correct_source):
    exercise_with_extra = replace(shop_entries["double"].load_exercise(), needs=["absent.part"])
    assert (
        grade_document(exercise_with_extra, Document.from_sources(correct_source)).status
        == "unavailable"
    )


def test_answer_loaded_inside_run_uses_virtual_time():
    @exercise(lesson="x")
    def load_year(load):
        async def scenario(world):
            assert load() == 2026 and world.now == 0

        yield Case("now", scenario)

    assert grade_document(
        load_year, Document.from_sources("from time import gmtime\nload_year = gmtime().tm_year")
    ).passed


@pytest.mark.parametrize(
    ("value", "clause_statuses"),
    [
        (-1, ["broken", "not yet tried", "not yet tried"]),
        (1, ["held", "broken", "not yet tried"]),
        (200, ["held", "held", "broken"]),
        (2, ["held", "held", "held"]),
    ],
)
def test_verdict_reports_status_of_each_clause(value, clause_statuses):
    @exercise(lesson="x", clauses=["positive", "even", "small"])
    def number(load):
        async def assert_even(world):
            assert load() % 2 == 0

        yield "positive"
        assert load() > 0
        yield "even"
        yield Case("a run", assert_even)
        yield "small"
        assert load() < 100

    verdict = grade_document(number, Document.from_sources(f"number = {value}"))
    assert verdict.clauses == tuple(zip(number.clauses, clause_statuses, strict=True))


@pytest.mark.parametrize("yielded", [["b", "a"], ["a"], ["a", "b", "c"]])
def test_check_with_mismatched_clauses_returns_error_status(yielded):
    @exercise(lesson="x", clauses=["a", "b"])
    def number(load):
        yield from yielded

    assert grade_document(number, Document.from_sources("number = 1")).status == "error"


@pytest.mark.parametrize(
    ("source", "expects_warning"),
    [
        ("from retrylab.agents.context import fit as answer", True),
        ("from retrylab import agents\ndef answer(x):\n    return agents.context.fit(x)", True),
        ("def answer(x):\n    from retrylab.retry import retry\n    return retry(x)", True),
        (
            "from retrylab.retry import retry\ndef answer(x):\n    return [retry(y) for y in x]",
            False,
        ),
        ("from retrylab.retry import Backoff\ndef answer(x: Backoff):\n    return x", False),
    ],
)
def test_answer_that_only_calls_reference_code_gets_warning(source, expects_warning):
    @exercise(lesson="x")
    def answer(load):
        yield from ()

    verdict = grade_document(answer, Document.from_sources(source))
    assert (
        verdict.passed
        and any("the reference implementation" in warning for warning in verdict.warnings)
        == expects_warning
    )


async def run_empty_scenario(world):
    pass


def test_strict_case_with_unreached_fault_deducts_only_case_points():
    @exercise(lesson="x", points=3)
    def number(load):
        yield Case(
            "unreached", run_empty_scenario, plan="refuse at shop GET /", strict=True, points=1
        )
        yield Case("fault-free", run_empty_scenario, points=2)

    verdict = grade_document(number, Document.from_sources("number = 1"))
    assert (verdict.status, verdict.case, verdict.score) == ("failed", "unreached", 2)
    assert "refuse at shop GET /" in verdict.message


def test_failure_summary_lists_only_case_titles():
    async def raise_assertion_error(world):
        raise AssertionError("No.")

    @exercise(lesson="x", points=2)
    def number(load):
        yield Case("first", raise_assertion_error, points=1)
        yield Case("second", raise_assertion_error, points=1)
        raise AssertionError("The check failed outside any case.")

    assert (
        grade_document(number, Document.from_sources("number = 1")).message
        == "No.\nIt also fails in: second."
    )


@pytest.mark.parametrize(
    "case_options",
    [
        {"plan": "drop-reponse at shop GET /"},
        {"plan": "drop-response shop"},
        {"faults": ["drop-reponse"], "max_faults": 1},
    ],
)
def test_invalid_case_returns_ungraded_error_status(case_options):
    @exercise(lesson="x")
    def order(load):
        yield Case("a lost reply", run_empty_scenario, **case_options)

    verdict = grade_document(order, Document.from_sources("def order():\n    return 1"))
    assert (verdict.status, verdict.is_graded) == ("error", False)
    assert verdict.message.startswith("The check defines an invalid case 'a lost reply'.")


def test_invalid_plan_as_answer_returns_failed_status():
    @exercise(lesson="x")
    def plan(load):
        yield Case("your plan", run_empty_scenario, plan=load())

    verdict = grade_document(plan, Document.from_sources("plan = 'drop-reponse at shop GET /'"))
    assert verdict.status == "failed" and "Did you mean 'drop-response'?" in verdict.message


@pytest.mark.parametrize(("module", "expects_note"), [("checks", True), ("retrylab.course", False)])
def test_missing_effect_note_is_omitted_only_for_course_checks(module, expects_note):
    @exercise(lesson="x")
    def get_order(load):
        yield Case("no effects", run_empty_scenario, max_faults=1)

    get_order.check.__module__ = module
    verdict = grade_document(get_order, Document.from_sources("def get_order():\n    return 1"))
    assert verdict.passed
    assert ("no run called process.effect" in verdict.message) == expects_note


@pytest.mark.parametrize("source", ["limit = 1", "def limit():\n    return 1"])
def test_case_searches_basic_faults_for_value_and_function_answers(source):
    async def scenario(world):
        world.serve("shop", lambda process: Starlette())
        with suppress(httpx.TransportError):
            response = await world.client("shop").get("/")
            assert response.status_code != 429

    @exercise(lesson="x")
    def limit(load):
        yield Case("one fault", scenario, max_faults=1)

    verdict = grade_document(limit, Document.from_sources(source))
    assert verdict.passed, verdict.plan


def test_case_accepts_iterator_of_faults():
    async def scenario(world):
        await world.spawn("agent", lambda process: process.effect("mail"))
        assert len(world.effects()) == 1

    @exercise(lesson="x")
    def order(load):
        yield Case("a crash", scenario, max_faults=1, faults=iter(["crash"]))

    assert (
        grade_document(order, Document.from_sources("def order():\n    return 1")).status
        == "failed"
    )
