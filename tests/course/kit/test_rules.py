import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from retrylab import Violation, run
from retrylab.course.kit.rules import RuleMonitor, at_most_once, explain_duplicate, record_note


@pytest.mark.parametrize(
    ("intents", "message"),
    [(1, "Ada paid 3 times: no key."), (2, "Ada paid 3 times, not twice: no key.")],
)
def test_at_most_once_reports_count_at_first_excess_effect(intents, message):
    async def record_excess_effects(world):
        for _ in range(3):
            await world.spawn("worker", lambda process: process.effect("pay"))
        at_most_once(world.effects(), "Ada paid", "no key", intents=intents)

    result = run(record_excess_effects)
    assert result.message == message
    assert [effect.broke for effect in result.effects()].index(True) == intents


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([None, ""], "no attempt carried"),
        ([None, "a"], "attempt 1 carried no key"),
        (["a", "a", "b", None], "attempt 3 carried a new key"),
        (["a", "a"], "expired"),
    ],
)
def test_explain_duplicate_names_first_attempt_with_wrong_key(keys, expected):
    assert expected in explain_duplicate(keys)


def test_rule_monitor_ends_run_without_response_on_handler_violation():
    async def call_violating_handler(world):
        monitor = RuleMonitor()

        def make_app(process):
            async def handle_request(request):
                async with monitor.catch_violations():
                    raise Violation("Too early.", record_note(world, process, "returns 200"))
                return JSONResponse({})

            return Starlette(routes=[Route("/", handle_request)])

        world.serve("shop", make_app)
        await monitor.run_scenario(world.client("shop").get("/"))

    result = run(call_violating_handler)
    assert (result.message, result.output) == ("Too early.", "")
    assert [(e.kind, e.broke) for e in result.trace] == [("request", False), ("note", True)]
