"""Checker for the `search_with_retry` exercise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from http import HTTPStatus
from itertools import cycle, pairwise

import httpx

from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.core.trace import Violation, format_duration
from retrylab.core.world import World
from retrylab.course.kit.inputs import generate_strings, list_error_classes
from retrylab.course.kit.waits import HOUR
from retrylab.course.lesson03 import backoff
from retrylab.course.lesson03.search_service import (
    Attempt,
    RetryAfterResponse,
    ScriptedResponse,
    SearchService,
    describe_response,
)
from retrylab.grading.exercises.exercise import Case, Load, exercise
from retrylab.search.explorer import run

_HITS_CLAUSE = "It returns the hits for any query"
_TRANSIENT_CLAUSE = "It retries a transport error, a 429 and every 5xx"
_PERMANENT_CLAUSE = "It raises any other 4xx at once"
_OUTAGE_CLAUSE = "In a lasting outage it makes 4 to 8 attempts, then raises"
_RETRY_AFTER_CLAUSE = "It never waits less than Retry-After, nor hours more"
_TWO_FAULTS_CLAUSE = "No two network faults stop it"
_BACKOFF_CLAUSE = "Its waits grow and are jittered"

_QUERIES = ("taxi fares", "R&D + travel = 100%? #2", " Zürich/東京 ", "a%20b", "", "nothing")
# Errors in the caller's own request, which waiting cannot fix. Retrying them is optional.
_CALLER_ERRORS = (httpx.UnsupportedProtocol, httpx.LocalProtocolError)
_CLIENTS_PER_BATCH = 25
_MAX_BATCHES = 12


async def _check_healthy_search(load: Load, query: str, world: World) -> None:
    search = SearchService(world)
    search.assert_hits(await search.call_answer(load(), iter(()), query), query)
    if not any(request.fault for request in world.trace) and len(search.attempts) > 1:
        message = "The first attempt succeeded, but the search was sent again."
        raise Violation(message, at=world.requests()[1])


def _assert_retry_after_respected(previous: Attempt, attempt: Attempt, world: World) -> None:
    """Raise `Violation` if `attempt` started before `previous.not_before`.

    Also raise it if `previous` received Retry-After, and the delay before `attempt` exceeded three
    times the requested delay plus one hour.
    """
    requested_wait = previous.not_before - previous.end_time
    actual_wait = attempt.start_time - previous.end_time
    if attempt.start_time < previous.not_before - 0.001:
        form = "a date" if getattr(previous.response, "as_date", False) else "seconds"
        status = getattr(previous.response, "status", None)
        advice = "Neither jitter nor a cap may shorten the wait."
        # The cases with a 429 run first, so the answer has respected the same header on one.
        if status != 429:
            advice = f"The header of a {status} was ignored: read it on every 5xx, as on a 429."
        raise Violation(
            f"Retry-After, given as {form}, specified {requested_wait:.1f} s, but the next "
            f"attempt started after {actual_wait:.1f} s. {advice}",
            at=next((r for r in world.requests() if r.time >= attempt.start_time), None),
        )
    requested_wait = max(0, requested_wait)
    has_retry_after = isinstance(previous.response, RetryAfterResponse)
    if has_retry_after and actual_wait > 3 * requested_wait + HOUR:
        raise Violation(
            f"Retry-After specified {requested_wait:.1f} s, but the next attempt started only "
            f"after {format_duration(actual_wait)}. Treat an HTTP date as a timestamp, not a "
            "duration. The date may be in the past."
        )


async def _check_recovery(
    load: Load, script: Sequence[ScriptedResponse], world: World, calls: int = 1
) -> None:
    search, answer = SearchService(world), load()
    for _ in range(calls):
        actual = await search.call_answer(answer, iter(script))
        for previous, attempt in pairwise(search.attempts):
            _assert_retry_after_respected(previous, attempt, world)
        if not (search.can_stop_retrying() and isinstance(actual, Exception)):
            search.assert_hits(actual)


async def _check_permanent_error(
    load: Load, script: Sequence[ScriptedResponse], world: World
) -> None:
    search, status = SearchService(world), getattr(script[-1], "status", script[-1])
    actual = await search.call_answer(load(), iter(script))
    if len(search.attempts) < len(script):
        if not (search.can_stop_retrying() and isinstance(actual, Exception)):
            search.assert_hits(actual)
        return
    if len(search.attempts) > len(script):
        raise Violation(
            f"A {status} was retried. Of the 4xx statuses retry only 429, and raise the others.",
            at=next(
                r for r in world.requests() if r.time >= search.attempts[len(script)].start_time
            ),
        )
    if not isinstance(actual, httpx.HTTPStatusError) or actual.response.status_code != status:
        raise Violation(
            f"A {status} response must raise its httpx.HTTPStatusError, got {actual!r:.80}."
        )
    delay = world.now - search.attempts[-1].end_time
    if delay > 0.005:
        raise Violation(
            f"The {status} was raised only after a wait of {delay:.2f} s. Raise immediately."
        )


async def _measure_waits(
    search: SearchService, load: Load, script: Sequence[ScriptedResponse]
) -> list[float]:
    """Return the waits of one client during an outage that repeats `script` indefinitely."""
    actual = await search.call_answer(load(), cycle(script))
    if not (isinstance(actual, Exception) and len(search.attempts) >= 4):
        search.assert_hits(actual)
    return [
        attempt.start_time - previous.end_time for previous, attempt in pairwise(search.attempts)
    ]


async def _check_lasting_outage(
    load: Load, script: Sequence[ScriptedResponse], world: World, backoff_problem: str = ""
) -> None:
    await _measure_waits(SearchService(world), load, script)
    if backoff_problem:
        raise Violation(f"After {describe_response(script[0])}, {backoff_problem}")


def _make_backoff_case(load: Load, response: ScriptedResponse) -> Case:
    """Return a case that checks the retry delays of clients that always receive `response`.

    The measurement is a separate run, so that the diagram of a failure shows only one client.
    """
    title = f"the waits of many clients that each keep getting {describe_response(response)}"
    # With Retry-After, some schemes only add jitter to the requested wait, so growth is optional.
    must_grow = not isinstance(response, RetryAfterResponse)

    async def measure_many_clients(world: World) -> str:
        search, samples = SearchService(world), []
        for _ in range(_MAX_BATCHES):
            samples += [
                await _measure_waits(search, load, [response]) for _ in range(_CLIENTS_PER_BATCH)
            ]
            # Detecting slow growth under wide jitter needs more samples.
            if (
                not must_grow
                or backoff.has_increasing_delays(samples)
                or not backoff.has_jittered_waits(samples)
            ):
                break
        return backoff.describe_backoff_problem(samples, must_grow=must_grow)

    measured = run(measure_many_clients, echo=False, max_steps=100_000)
    if not measured.ok:
        return Case(title, measure_many_clients)
    return Case(
        title, partial(_check_lasting_outage, load, [response], backoff_problem=measured.value)
    )


@exercise(
    lesson="03",
    points=2,
    signature="async def search_with_retry(client, query)",
    hints=[
        "Loop over a fixed number of attempts. Each ends in one of three ways: return the hits, "
        "raise immediately, or wait and retry.",
        "`httpx.TransportError` covers every timeout and broken connection. "
        "`response.raise_for_status()` raises the error that the contract asks for. "
        "`email.utils.parsedate_to_datetime` reads a date.",
        "Compute `random.uniform(0, 0.5 * 2**attempt)` first, then add the Retry-After seconds, "
        "or the date's `.timestamp() - time.time()`. On the last attempt raise instead of waiting.",
    ],
    clauses=(
        _HITS_CLAUSE,
        _TRANSIENT_CLAUSE,
        _PERMANENT_CLAUSE,
        _OUTAGE_CLAUSE,
        _RETRY_AFTER_CLAUSE,
        _TWO_FAULTS_CLAUSE,
        _BACKOFF_CLAUSE,
    ),
)
def search_with_retry(load: Load) -> Iterator[Case | str]:
    yield _HITS_CLAUSE
    for query in (*_QUERIES, *generate_strings(4)):
        yield Case(f"a search for {query!r:.60}", partial(_check_healthy_search, load, query))

    yield _TRANSIENT_CLAUSE
    transient: list[ScriptedResponse] = [503, 429, httpx.ConnectError, httpx.ReadTimeout]
    transient += [*range(500, 512), 520, 529, 599]
    transient += [
        error_class
        for error_class in list_error_classes(httpx.TransportError)
        if error_class not in _CALLER_ERRORS
    ]
    for response in dict.fromkeys(transient):
        yield Case(
            f"{describe_response(response)}, once", partial(_check_recovery, load, [response])
        )

    yield _PERMANENT_CLAUSE
    permanent_statuses = [
        status.value for status in HTTPStatus if 400 <= status < 500 and status != 429
    ]
    for status in dict.fromkeys([404, *permanent_statuses, 499]):
        yield Case(f"a {status}", partial(_check_permanent_error, load, [status]))
    yield Case(
        "a 403 with Retry-After",
        partial(_check_permanent_error, load, [RetryAfterResponse(403, 5)]),
    )
    yield Case(
        "a ReadTimeout, then a 404", partial(_check_permanent_error, load, [httpx.ReadTimeout, 404])
    )
    yield Case("a 503, then a 403", partial(_check_permanent_error, load, [503, 403]))

    yield _OUTAGE_CLAUSE
    outages: list[list[ScriptedResponse]] = [
        [503],
        [429],
        [httpx.ConnectError],
        [httpx.ReadTimeout],
    ]
    outages += [
        [RetryAfterResponse(429, 1)],
        [RetryAfterResponse(503, 0)],
        [500, httpx.ConnectError, 429],
    ]
    for script in outages:
        title = f"a lasting outage: {', '.join(map(describe_response, script))}, and so on"
        yield Case(title, partial(_check_lasting_outage, load, script))
    for failures in range(3, 8):
        streak: list[ScriptedResponse] = [503] * failures
        yield Case(f"{failures} failures in a row", partial(_check_recovery, load, streak))
        yield Case(
            f"{failures} failures, then a 403",
            partial(_check_permanent_error, load, [*streak, 403]),
        )
    yield Case(
        "three searches that each fail three times",
        partial(_check_recovery, load, [httpx.ConnectError, 502, 429], calls=3),
    )

    yield _RETRY_AFTER_CLAUSE
    for as_date, form in ((False, "in seconds"), (True, "as a date")):
        for status in (429, 503, 500):
            busy = partial(RetryAfterResponse, status, as_date=as_date)
            scripts: list[list[ScriptedResponse]] = [
                [busy(7)],
                [busy(3), busy(12), busy(2)],
                [502, busy(25)],
            ]
            scripts += [[busy(30)], [busy(20), busy(20)], [busy(31)], [busy(90)], [busy(90_000)]]
            for seed, script in enumerate(scripts, start=status):
                title = f"a {status} with Retry-After {form}"
                # Jitter around the requested wait is too short in only some seeds.
                extra_seeds = 8 if len(script) > 1 else 0
                scenario = partial(_check_recovery, load, script)
                yield Case(title, scenario, seed=seed, extra_seeds=extra_seeds)
    yield Case("a Retry-After of 0", partial(_check_recovery, load, [RetryAfterResponse(503, 0)]))
    yield Case(
        "a Retry-After date in the past",
        partial(_check_recovery, load, [RetryAfterResponse(503, -5, True)]),
    )

    yield _TWO_FAULTS_CLAUSE
    healthy = partial(_check_healthy_search, load, _QUERIES[0])
    yield Case("any two network faults", healthy, max_faults=2, faults=NETWORK_FAULTS)

    yield _BACKOFF_CLAUSE
    for response in (503, 429, httpx.ConnectError, httpx.ReadTimeout, RetryAfterResponse(503, 0)):
        yield _make_backoff_case(load, response)
