import asyncio
import logging
import pickle
import random
import shutil
import subprocess
import sys
import time
from email.utils import formatdate
from itertools import islice, pairwise

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Route

import retrylab
import retrylab.retry
from retrylab.retry import (
    Backoff,
    Breaker,
    Budget,
    GaveUp,
    Outcome,
    is_transient,
    outcome_of,
    retry,
    retry_after,
)

ONE_SECOND = Backoff(first=1, cap=1, jitter="none")
FAULTS_WITHOUT_DUPLICATE = [
    "refuse",
    "drop-request",
    "drop-response",
    "error-before",
    "error-after",
]
FAULTS_WITHOUT_DUPLICATE += ["delay", "stall", "crash"]


@pytest.fixture(params=["httpx", "httpx2"])
def library(request, require_dependency):
    require_dependency(module=request.param)
    return __import__(request.param)


def run_scenario(scenario):
    run = retrylab.run(scenario)
    assert run.ok, run
    return run.value


def run_retry(*script, library=httpx, headers=None, **options):
    """Run `retry` against the responses in `script`, repeating the last one indefinitely.

    Return the result or exception, and the time of each attempt.
    """

    async def run_scripted_responses(world):
        attempt_times = []

        async def handle_request(request):
            scripted_response = script[min(len(attempt_times), len(script) - 1)]
            attempt_times.append(round(world.now, 3))
            if scripted_response == "hang":
                await asyncio.sleep(1000)
            if isinstance(scripted_response, Exception):
                raise scripted_response
            status, response_headers = (
                scripted_response
                if isinstance(scripted_response, tuple)
                else (scripted_response, {})
            )
            response_headers = (
                {"Retry-After": response_headers}
                if isinstance(response_headers, str)
                else response_headers
            )
            return library.Response(status, headers=response_headers)

        client = library.AsyncClient(
            transport=library.MockTransport(handle_request), headers=headers
        )
        settings = {"kind": "read", "backoff": ONE_SECOND} | options
        try:
            return await retry(lambda: client.post("http://shop/"), **settings), attempt_times
        except Exception as error:
            return error, attempt_times

    return run_scenario(run_scripted_responses)


@pytest.mark.parametrize(
    ("name", "outcome", "transient"),
    [
        ("ConnectError", Outcome.NOT_SENT, True),
        ("ConnectTimeout", Outcome.NOT_SENT, True),
        ("PoolTimeout", Outcome.NOT_SENT, True),
        ("InvalidURL", Outcome.NOT_SENT, False),
        ("UnsupportedProtocol", Outcome.NOT_SENT, False),
        ("ReadTimeout", Outcome.UNKNOWN, True),
        ("WriteError", Outcome.UNKNOWN, True),
        ("RemoteProtocolError", Outcome.UNKNOWN, True),
        ("DecodingError", Outcome.UNKNOWN, False),
    ],
)
def test_httpx_and_httpx2_errors_are_classified_identically(library, name, outcome, transient):
    error = getattr(library, name)("failed")
    assert (outcome_of(error), is_transient(error)) == (outcome, transient)


def test_outcome_of_ignores_same_class_name_from_other_module():
    class ConnectError(Exception):
        pass

    assert outcome_of(ConnectError()) is Outcome.UNKNOWN


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_retry_retries_transient_status(library, status):
    response, attempt_times = run_retry(status, 200, library=library)
    assert (response.status_code, attempt_times) == (200, [0, 1])


@pytest.mark.parametrize("status", [400, 402, 404, 409])
def test_retry_reraises_permanent_status(library, status):
    error, attempt_times = run_retry(status, library=library, kind="write")
    assert isinstance(error, library.HTTPStatusError)
    assert (outcome_of(error), attempt_times) == (Outcome.REJECTED, [0])


def test_retry_retries_keyed_409_with_unknown_outcome():
    error, attempt_times = run_retry(
        409, headers={"Idempotency-Key": "k"}, kind="idempotent-write", attempts=3
    )
    assert (error.outcome, len(attempt_times)) == (Outcome.UNKNOWN, 3)


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ([httpx.ConnectError("")], Outcome.NOT_SENT),
        ([429, httpx.ConnectError("")], Outcome.REJECTED),
        ([httpx.ReadTimeout(""), httpx.ConnectError("")], Outcome.UNKNOWN),
        ([503, 429], Outcome.UNKNOWN),
        ([503, 401], Outcome.UNKNOWN),
    ],
)
def test_gave_up_outcome_combines_all_attempts(script, outcome):
    error, _ = run_retry(*script, kind="idempotent-write")
    assert error.outcome is outcome
    assert isinstance(error.__cause__, httpx.HTTPError)


REPLAYED, KEYED = {"Idempotent-Replayed": "true"}, {"Idempotency-Key": "k"}


@pytest.mark.parametrize(
    ("scripted_response", "outcome"),
    [
        ((500, REPLAYED), Outcome.UNKNOWN),
        ((429, REPLAYED), Outcome.REJECTED),
        ((503, {"Stripe-Should-Retry": "false"}), Outcome.UNKNOWN),
        ((429, {"X-Should-Retry": "false"}), Outcome.REJECTED),
        (501, Outcome.UNKNOWN),
    ],
)
def test_retry_gives_up_on_error_marked_permanent(library, scripted_response, outcome):
    error, attempt_times = run_retry(
        scripted_response, 200, library=library, kind="idempotent-write"
    )
    assert (error.outcome, error.reason, attempt_times) == (outcome, "permanent error", [0])


@pytest.mark.parametrize(
    "scripted_response",
    [(400, {"Stripe-Should-Retry": "true"}), (413, "0"), (413, {"retry-after-ms": "0"})],
)
def test_retry_retries_4xx_marked_retryable(scripted_response):
    assert run_retry(scripted_response, 200, kind="write")[1] == [0, 1]


def test_should_retry_header_does_not_allow_unsafe_write_retry():
    error, attempt_times = run_retry((500, {"Stripe-Should-Retry": "true"}), 200, kind="write")
    assert (error.reason, attempt_times) == ("unsafe to repeat", [0])


@pytest.mark.parametrize("first_response", [httpx.ReadTimeout(""), 409])
def test_replayed_rejection_overrides_previous_unknown_outcome(first_response):
    error, attempt_times = run_retry(
        first_response, (409, REPLAYED), headers=KEYED, kind="idempotent-write"
    )
    assert (error.outcome, error.reason, attempt_times) == (
        Outcome.REJECTED,
        "permanent error",
        [0, 1],
    )


@pytest.mark.parametrize("status", [303, 307])
async def test_outcome_of_connect_error_is_unknown_after_redirect(library, status):
    def handle_request(request):
        if request.url.host == "down":
            raise library.ConnectError("refused")
        return library.Response(status, headers={"Location": "http://down/"})

    client = library.AsyncClient(
        transport=library.MockTransport(handle_request), follow_redirects=True
    )
    for url, outcome in ("http://shop/", Outcome.UNKNOWN), ("http://down/", Outcome.NOT_SENT):
        with pytest.raises(library.ConnectError) as raised:
            await client.post(url)
        assert outcome_of(raised.value) is outcome


def test_breaker_ignores_replayed_responses():
    breaker, states = Breaker(threshold=3), []
    for _ in range(3):
        run_retry(500, (500, REPLAYED), breaker=breaker)
        states.append(breaker.state)
    assert states == ["closed", "closed", "open"]


@pytest.mark.parametrize("status", [301, 307, 308])
def test_retry_raises_on_unfollowed_301_307_or_308(library, status):
    error, attempt_times = run_retry((status, {"Location": "/new"}), library=library, kind="write")
    assert isinstance(error, library.HTTPStatusError) and attempt_times == [0]


@pytest.mark.parametrize(
    "scripted_response", [(302, {"Location": "/1"}), (303, {"Location": "/1"}), 304, 308]
)
def test_retry_returns_3xx_that_can_indicate_success(scripted_response):
    assert isinstance(run_retry(scripted_response, kind="write")[0], httpx.Response)


def test_read_reraises_permanent_error_after_transient_error():
    assert run_retry(503, 404)[0].response.status_code == 404


def test_write_is_retried_only_while_no_effect_is_possible():
    error, attempt_times = run_retry(httpx.ConnectError(""), 429, 503, 200, kind="write")
    assert (error.reason, error.attempts, len(attempt_times)) == ("unsafe to repeat", 3, 3)


def test_retry_reraises_non_transient_exception():
    bug = KeyError("id")
    assert run_retry(bug) == (bug, [0])


def test_on_predicate_overrides_is_transient():
    assert run_retry(404, 200, on=lambda error: True)[1] == [0, 1]


def test_retry_after_is_added_to_backoff_without_cap():
    assert run_retry((429, "20"), 200)[1] == [0, 21]


@pytest.mark.parametrize("header_value", ["3600", "9" * 400])
def test_retry_gives_up_if_delay_exceeds_deadline(header_value):
    error, attempt_times = run_retry((429, header_value))
    assert (error.reason, attempt_times) == ("deadline", [0])


def test_deadline_cancels_attempt_with_unknown_outcome():
    async def run_deadline_scenario(world):
        with pytest.raises(GaveUp) as raised:
            await retry(lambda: asyncio.sleep(100), kind="idempotent-write", deadline=5)
        return raised.value.outcome, raised.value.reason, world.now

    assert run_scenario(run_deadline_scenario) == (Outcome.UNKNOWN, "deadline", 5)


def test_unlimited_attempts_continue_until_deadline():
    assert run_retry(503, attempts=None, deadline=9.5)[1] == list(range(10))


def test_cancellation_is_not_retried():
    async def cancel_retry(world):
        task = asyncio.create_task(retry(lambda: asyncio.sleep(9), kind="read", on=lambda _: True))
        await asyncio.sleep(1)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), world.now

    assert run_scenario(cancel_retry) == (True, 1)


def test_nested_retries_do_not_multiply():
    attempts = []

    async def raise_connection_reset():
        attempts.append(1)
        raise ConnectionResetError

    async def run_nested_retries(world):
        with pytest.raises(GaveUp):
            await retry(
                lambda: retry(raise_connection_reset, kind="read", attempts=3),
                kind="read",
                attempts=4,
            )

    run_scenario(run_nested_retries)
    assert len(attempts) == 3


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 0),
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "1.5"}, 1.5),
        ({"retry-after-ms": "5000"}, 5),
        ({"retry-after-ms": "250.5", "Retry-After": "7"}, 0.2505),
        ({"retry-after-ms": "0", "Retry-After": "7"}, 0),
        ({"retry-after-ms": "-1", "Retry-After": "7"}, 7),
        ({"retry-after-ms": "nan", "Retry-After": "7"}, 7),
        ({"retry-after-ms": "inf"}, 0),
        ({"Retry-After": "-3"}, 0),
        ({"Retry-After": "nan"}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"Retry-After": "Sun Nov  6 08:49:37 1994", "Date": "Sun, 06 Nov 1994 08:49:07 GMT"}, 30),
    ],
)
def test_retry_after_parses_headers(headers, seconds):
    assert retry_after(httpx.Response(503, headers=headers)) == seconds


@pytest.mark.parametrize("milliseconds", ["1500", "0", "2.5", "1e3", "+20", "", "-5", "inf", "x"])
def test_retry_after_ms_matches_openai_sdk(require_dependency, milliseconds):
    require_dependency(module="openai")
    from openai._base_client import BaseClient

    response = httpx.Response(429, headers={"retry-after-ms": milliseconds, "retry-after": "7"})
    expected = object.__new__(BaseClient)._parse_retry_after_header(response.headers)
    assert retry_after(response) == expected


@pytest.mark.parametrize(
    "first_response", [409, 502, httpx.ReadError(""), httpx.RemoteProtocolError("")]
)
@pytest.mark.parametrize("deadline", [60, None])
def test_default_attempts_continue_for_60_seconds_if_key_may_be_leased(first_response, deadline):
    script = first_response, httpx.ConnectError("")
    error, attempt_times = run_retry(
        *script, headers=KEYED, kind="idempotent-write", deadline=deadline
    )
    assert error.outcome is Outcome.UNKNOWN
    assert attempt_times[-1] in (59, 60)


@pytest.mark.parametrize(
    ("scripted_response", "options"),
    [
        (409, {"headers": KEYED, "kind": "idempotent-write", "attempts": 6}),
        (503, {"headers": KEYED, "kind": "idempotent-write"}),
        (502, {"kind": "idempotent-write"}),
        (502, {"headers": KEYED, "kind": "read"}),
    ],
)
def test_retry_stops_after_six_attempts_unless_waiting_for_lease(scripted_response, options):
    error, _ = run_retry(scripted_response, **options)
    assert (error.reason, error.attempts) == ("out of attempts", 6)


def test_retry_after_uses_local_clock_without_date_header():
    async def parse_retry_after_date(world):
        date = formatdate(time.time() + 45, usegmt=True)
        return retry_after(httpx.Response(503, headers={"Retry-After": date}))

    assert run_scenario(parse_retry_after_date) == 45


@pytest.mark.parametrize(("jitter", "min_fraction"), [("none", 1), ("equal", 0.5), ("full", 0)])
def test_backoff_delays_span_range_below_doubling_maximum(jitter, min_fraction):
    rng, backoff = random.Random(0), Backoff(first=1, cap=5, jitter=jitter)
    columns = zip(*(islice(backoff.waits(rng), 5) for _ in range(500)), strict=True)
    for max_delay, delays in zip([1, 2, 4, 5, 5], columns, strict=True):
        assert min_fraction * max_delay <= min(delays) <= (min_fraction + 0.05) * max_delay
        assert 0.95 * max_delay <= max(delays) <= max_delay


def test_decorrelated_delay_is_at_most_three_times_previous():
    delays = list(islice(Backoff(first=1, jitter="decorrelated").waits(random.Random(0)), 2000))
    assert all(1 <= after <= min(10, 3 * before) for before, after in pairwise(delays))


def test_shared_budget_limits_retries_and_refills_per_call():
    budget = Budget(ratio=0.1, burst=2)
    error, attempt_times = run_retry(503, budget=budget)
    assert (error.reason, len(attempt_times)) == ("out of budget", 3)
    assert [len(run_retry(503, budget=budget)[1]) for _ in range(10)] == [1] * 9 + [2]


def test_budget_is_capped_at_burst():
    budget = Budget(ratio=1, burst=3)
    for _ in range(100):
        budget.earn()
    assert sum(budget.spend() for _ in range(100)) == 3


def test_open_breaker_prevents_attempts():
    breaker = Breaker(threshold=3)
    error, attempt_times = run_retry(503, breaker=breaker)
    assert (error.reason, error.outcome, len(attempt_times)) == ("circuit open", Outcome.UNKNOWN, 3)
    error, attempt_times = run_retry(200, breaker=breaker)
    assert (error.reason, error.outcome, attempt_times) == ("circuit open", Outcome.NOT_SENT, [])


def test_breaker_stays_closed_on_4xx_rejections():
    breaker = Breaker(threshold=2)
    run_retry(503, 404, breaker=breaker)
    run_retry(503, 404, breaker=breaker)
    run_retry(409, breaker=breaker, headers={"Idempotency-Key": "k"})
    assert breaker.state == "closed"


def test_breaker_allows_one_probe_per_cooldown_until_success():
    async def run_cooldown_scenario(world):
        breaker = Breaker(threshold=1, cooldown=10)
        breaker.record(healthy=False)
        breaker.record(healthy=True)  # An attempt that started before the breaker opened.
        for probe_result in (False, None, True):
            assert not breaker.allow()
            await asyncio.sleep(10.1)
            assert [breaker.allow(), breaker.allow()] == [True, False]
            if probe_result is not None:
                breaker.record(healthy=probe_result)
        return breaker.state

    assert run_scenario(run_cooldown_scenario) == "closed"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"kind": "safe"}, "kind must be"),
        ({"attempts": 0}, "at least 1"),
        ({"attempts": "many"}, "at least 1"),
        ({"deadline": float("nan")}, "positive"),
        ({"attempts": None, "deadline": None}, "cannot both be None"),
    ],
)
def test_retry_rejects_invalid_options_before_first_attempt(options, expected_message):
    error, attempt_times = run_retry(200, **options)
    assert expected_message in str(error)
    assert attempt_times == []


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (Backoff, {"first": 5, "cap": 1}),
        (Backoff, {"jitter": "some"}),
        (Budget, {"ratio": -1}),
        (Breaker, {"threshold": 0}),
    ],
)
def test_policy_classes_reject_invalid_options(policy, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        policy(**options)


def test_gave_up_round_trips_through_pickle():
    error = pickle.loads(pickle.dumps(GaveUp(Outcome.UNKNOWN, 1, "deadline")))
    assert str(error) == "gave up after 1 attempt (deadline); outcome: unknown"


def test_log_contains_error_type_but_not_url(caplog):
    with caplog.at_level(logging.INFO, "retrylab.retry"):
        run_retry(503, 200)
    assert caplog.messages == ["attempt 1: HTTPStatusError; waiting 1.00 s"]


def test_module_runs_standalone_with_standard_library_only(tmp_path):
    shutil.copy(retrylab.retry.__file__, tmp_path)
    code = "import asyncio, retry; print(asyncio.run(retry.retry(lambda: asyncio.sleep(0, 7), "
    command = [sys.executable, "-S", "-c", code + "kind='read')))"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == "7"


def make_payment_scenario(kind, *, keys=False, redirect=False):
    """Return a scenario that asserts that the outcome from `retry` matches the charge count."""

    async def run_payment_scenario(world):
        seen_keys = set()  # Simulates a store that survives a crash.

        def make_app(process):
            async def create_charge(request):
                if keys and seen_keys:
                    return JSONResponse({})
                await process.effect("charge")
                seen_keys.add(request.headers.get("Idempotency-Key"))
                return RedirectResponse("/receipt", 303) if redirect else JSONResponse({})

            receipt = Route("/receipt", lambda request: JSONResponse({}))
            return Starlette(routes=[Route("/charges", create_charge, methods=["POST"]), receipt])

        world.serve("shop", make_app)
        client = world.client("shop", follow_redirects=True, headers={"Idempotency-Key": "k"})
        try:
            await retry(lambda: client.post("/charges"), kind=kind)
            possible_charge_counts = {1}
        except GaveUp as error:
            assert kind == "write", "retry raised GaveUp although another attempt was safe."
            possible_charge_counts = {0, 1} if error.outcome is Outcome.UNKNOWN else {0}
        await world.settle()
        assert len(world.effects("charge")) in possible_charge_counts

    return run_payment_scenario


@pytest.mark.parametrize("redirect", [False, True])
def test_write_is_never_duplicated_and_outcome_matches_effects(redirect):
    result = retrylab.explore(
        make_payment_scenario("write", redirect=redirect), 2, faults=FAULTS_WITHOUT_DUPLICATE
    )
    assert result.ok, result


def test_keyed_write_takes_effect_exactly_once():
    result = retrylab.explore(
        make_payment_scenario("idempotent-write", keys=True),
        2,
        faults=FAULTS_WITHOUT_DUPLICATE[:-2],
    )
    assert result.ok, result


def test_misdeclared_idempotent_write_charges_twice():
    result = retrylab.explore(
        make_payment_scenario("idempotent-write"), 1, faults=["drop-response"]
    )
    assert len(result.counterexample.effects("charge")) == 2
