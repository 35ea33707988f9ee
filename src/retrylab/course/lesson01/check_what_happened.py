"""Checker for the `what_happened` exercise."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import httpx

from retrylab.core.world import World
from retrylab.course.kit.inputs import list_error_classes
from retrylab.course.kit.providers import open_shop
from retrylab.grading.exercises.exercise import Case, Load, exercise

_REAL_OUTCOMES_CLAUSE = (
    "It classifies a success, a refused connection, a lost response, a crash and a 503"
)
_EVERY_STATUS_CLAUSE = "It classifies every 2xx, 4xx and 5xx status"
_EVERY_ERROR_CLAUSE = "It classifies every error that httpx raises for a request"

_NO_CONNECTION_REASON = "No connection was ever made or used, so the request was not sent."
_NOT_SENT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
# These usually occur before anything is sent, but the lesson does not rely on that, so both "not
# sent" and "unknown" are accepted.
_AMBIGUOUS_ERRORS = (httpx.UnsupportedProtocol, httpx.LocalProtocolError, httpx.ProxyError)
_EXPECTED_BY_STATUS_CLASS = {
    2: ("done", "A 2xx comes from the handler itself."),
    4: ("rejected", "A 4xx means that the server rejected the request."),
    5: ("unknown", "A 5xx can be sent before or after the effect."),
}
_REQUEST = httpx.Request("POST", "http://shop/charges")


def _assert_outcome(
    actual: object, input_description: str, expected: str, explanation: str
) -> None:
    assert actual == expected, (
        f"For {input_description} you returned {actual!r:.40}, but the outcome is {expected!r}. "
        f"{explanation}"
    )


async def _check_single_attempt(load: Load, expected: str, explanation: str, world: World) -> None:
    open_shop(world)
    result: httpx.Response | Exception
    try:
        order = {"customer": "Ada", "cents": 5000}
        result = await world.client("shop").post("/charges", json=order)
        input_description = f"status {result.status_code}"
    except httpx.TransportError as error:
        result, input_description = error, type(error).__name__
    await world.settle()
    _assert_outcome(load()(result), input_description, expected, explanation)


async def _check_all_statuses(load: Load, world: World) -> None:
    answer = load()
    for status_class, (expected, explanation) in _EXPECTED_BY_STATUS_CLASS.items():
        for status in range(100 * status_class, 100 * status_class + 100):
            actual = answer(httpx.Response(status, request=_REQUEST))
            _assert_outcome(actual, f"status {status}", expected, explanation)


async def _check_all_errors(load: Load, world: World) -> None:
    answer = load()
    for error_class in list_error_classes(httpx.RequestError):
        for text in ("", "Connection reset by peer"):
            actual = answer(error_class(text, request=_REQUEST))
            input_description = (
                f"{error_class.__name__}({text!r})" if text else error_class.__name__
            )
            if error_class in _NOT_SENT_ERRORS:
                _assert_outcome(actual, input_description, "not sent", _NO_CONNECTION_REASON)
            elif not (error_class in _AMBIGUOUS_ERRORS and actual == "not sent"):
                _assert_outcome(
                    actual,
                    input_description,
                    "unknown",
                    "This result does not prove that nothing was sent.",
                )


@exercise(
    lesson="01",
    signature="def what_happened(result)",
    hints=(
        "Start with `isinstance(result, httpx.Response)`. A response has a `status_code`.",
        "Make 'unknown' the answer for everything that you cannot prove.",
        "Only `ConnectError`, `ConnectTimeout` and `PoolTimeout` happen before anything is sent. "
        "`isinstance` takes a tuple of classes.",
    ),
    clauses=(_REAL_OUTCOMES_CLAUSE, _EVERY_STATUS_CLAUSE, _EVERY_ERROR_CLAUSE),
)
def what_happened(load: Load) -> Iterator[Case | str]:
    charged_explanation = "Here Ada was charged; {} looks the same."
    yield _REAL_OUTCOMES_CLAUSE
    yield Case(
        "no fault", partial(_check_single_attempt, load, "done", "The handler answered 201.")
    )
    for fault, step, expected, explanation in [
        ("refuse", "POST", "not sent", _NO_CONNECTION_REASON),
        ("drop-response", "POST", "unknown", charged_explanation.format("a lost request")),
        ("crash", "reply POST", "unknown", charged_explanation.format("a crash before the work")),
        ("error-after", "POST", "unknown", charged_explanation.format("a 503 before the work")),
    ]:
        scenario = partial(_check_single_attempt, load, expected, explanation)
        yield Case(fault, scenario, plan=f"{fault} at shop {step} /charges")
    yield _EVERY_STATUS_CLAUSE
    yield Case("other statuses", partial(_check_all_statuses, load))
    yield _EVERY_ERROR_CLAUSE
    yield Case("other errors", partial(_check_all_errors, load))
