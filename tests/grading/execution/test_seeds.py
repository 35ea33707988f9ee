import asyncio
import random
import uuid
from contextlib import suppress

import httpx
import pytest
from starlette.applications import Starlette

from retrylab import Case, exercise
from retrylab.core.faults.plan import Plan
from retrylab.grading.execution.evaluator import Evaluator
from retrylab.grading.execution.seeds import find_failing_seed


async def retry_with_jitter(world):
    """Break the rule in a tenth of the seeds, and only after a refused request."""
    world.serve("shop", lambda process: Starlette())
    with suppress(httpx.ConnectError):
        return await world.client("shop").get("/")
    await asyncio.sleep(random.uniform(0, 10))
    assert world.now > 1, "The wait was too short."
    return await world.client("shop").get("/")


def create_exercise(**case_options):
    @exercise(lesson="x")
    def wait_long_enough(load):
        yield Case("a refusal", retry_with_jitter, **case_options)

    return wait_long_enough


@pytest.mark.parametrize(
    "case_options",
    [
        {"plan": "refuse at shop GET /"},
        {"plan": "refuse at shop GET /", "seed": 2},
        {"max_faults": 1, "faults": ["refuse"]},
    ],
)
def test_extra_seeds_find_rare_failure_that_its_plan_replays(case_options):
    assert Evaluator(create_exercise(**case_options)).grade_object(None).passed
    seeded_exercise = create_exercise(**case_options, extra_seeds=50)
    verdict = Evaluator(seeded_exercise).grade_object(None)
    assert verdict.status == "failed" and "depends on chance" in verdict.message
    replay = Evaluator(seeded_exercise, plan=verdict.plan, case=1).grade_object(None)
    assert replay.message == "The wait was too short."


def test_search_of_course_check_tries_extra_seeds_by_default():
    @exercise(lesson="x")
    def wait_long_enough(load):
        for _ in range(10):
            yield Case("a refusal", retry_with_jitter, max_faults=1, faults=["refuse"])

    wait_long_enough.check.__module__ = "retrylab.course"
    assert Evaluator(wait_long_enough).grade_object(None).status == "failed"


@pytest.mark.parametrize(
    ("max_wait", "event_count", "expected_run_count"), [(0, 1, 2), (1, 1, 20), (1, 500, 4)]
)
def test_find_failing_seed_stops_early_without_jitter_or_after_many_events(
    max_wait, event_count, expected_run_count
):
    worlds = []

    async def record_notes(world):
        worlds.append(world)
        await asyncio.sleep(random.uniform(0, max_wait))
        for _ in range(event_count):
            world.note(str(uuid.uuid4()))

    assert find_failing_seed(record_notes, Plan(), range(20)) is None
    assert len(worlds) == expected_run_count


@pytest.mark.parametrize("extra_seeds", [-1, 1.5])
def test_case_rejects_invalid_extra_seeds(extra_seeds):
    with pytest.raises(ValueError, match="must be a non-negative integer"):
        Case("a refusal", retry_with_jitter, extra_seeds=extra_seeds)
