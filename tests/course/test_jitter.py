"""Tests that the checks reject answers that break their contract in only some seeds."""

import json
from pathlib import Path

import pytest

from .sources import replace_in_source
from .test_lesson04 import EXPENSE

SOLUTIONS = Path(__file__).resolve().parents[2] / "solutions"

TENACITY_CHARGE = """
import uuid, httpx, tenacity

def is_transient(error):
    return not isinstance(error, httpx.HTTPStatusError) or error.response.status_code != 402

@tenacity.retry(
    retry=tenacity.retry_if_exception(is_transient),
    wait=tenacity.wait_random_exponential(max=10),
    stop=tenacity.STOP,
    reraise=True,
)
async def post_charge(client, order, key):
    response = await client.post("/charges", json=order, headers={"Idempotency-Key": key})
    return response.raise_for_status().json()["id"]

async def charge_once(client, customer, cents):
    return await post_charge(client, {"customer": customer, "cents": cents}, str(uuid.uuid4()))
"""


def read_solution_source(lesson, name):
    """Return the code cells of the solution of `lesson`, up to the one that defines `name`."""
    (path,) = SOLUTIONS.glob(f"{lesson}_*.ipynb")
    source = ""
    for cell in json.loads(path.read_bytes())["cells"]:
        if cell["cell_type"] == "code" and f"def {name}(" not in source:
            source += "".join(cell["source"]) + "\n"
    return source


@pytest.mark.parametrize(
    ("stop", "expected_status"),
    [
        ("stop_after_attempt(10)", "failed"),
        ("stop_after_attempt(12)", "failed"),
        ("stop_after_delay(30)", "passed"),
    ],
)
def test_charge_once_check_requires_30_seconds_in_every_seed(grade_source, stop, expected_status):
    verdict = grade_source("charge_once", replace_in_source(TENACITY_CHARGE, "STOP", stop))
    assert verdict.status == expected_status, verdict.message
    assert verdict.passed or "gave up too soon" in verdict.message


def test_handle_once_check_rejects_ttl_that_is_rarely_too_short(grade_source):
    source = replace_in_source(
        read_solution_source("05", "handle_once"),
        "json.dumps(record), ex=2 * day",
        "json.dumps(record), ex=int(day * random.uniform(0.9, 2))",
    )
    verdict = grade_source("handle_once", f"import random\n{source}")
    assert verdict.status == "failed" and "depends on chance" in verdict.message, verdict.message


def test_search_check_rejects_jitter_that_rarely_shortens_retry_after(grade_source):
    source = replace_in_source(
        read_solution_source("03", "search_with_retry"),
        "sleep(floor + ",
        "sleep(floor * random.uniform(0.97, 1.5) + ",
    )
    verdict = grade_source("search_with_retry", source)
    assert verdict.status == "failed" and "Retry-After" in verdict.message, verdict.message


def test_expense_check_rejects_jitter_that_rarely_exceeds_5_minutes(grade_source):
    source = replace_in_source(EXPENSE, "sleep(1)", "sleep(random.uniform(0, 170))")
    verdict = grade_source("submit_expense_once", f"import random\n{source}")
    assert verdict.status == "failed" and "5 min" in verdict.message, verdict.message
