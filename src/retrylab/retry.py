"""Retry an async call, and report whether a failed call may have had a side effect.

This module depends only on the standard library, so it can be copied into another project. It
recognizes `httpx` and `httpx2` exceptions by class name and imports neither package.
"""

from __future__ import annotations

import asyncio
import logging
import math
import random
import re
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any, Literal, TypeVar, get_args

__all__ = [
    "Backoff",
    "Breaker",
    "Budget",
    "GaveUp",
    "Outcome",
    "is_transient",
    "outcome_of",
    "retry",
    "retry_after",
]

T = TypeVar("T")
Kind = Literal["read", "idempotent-write", "write"]
Jitter = Literal["full", "equal", "decorrelated", "none"]

_logger = logging.getLogger(__name__)

_DEFAULT_ATTEMPTS = 6
_DEFAULT_DEADLINE = 60
_NON_NEGATIVE_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


class Outcome(StrEnum):
    """The classification of a failed request by whether it may have had a side effect."""

    NOT_SENT = "not sent"
    """The request was not sent, so it had no effect."""
    REJECTED = "rejected"
    """The server returned a 4xx status, which is taken to mean that there was no effect."""
    UNKNOWN = "unknown"
    """The effect may have occurred, or may still occur."""


_OUTCOMES_BY_UNCERTAINTY = [Outcome.NOT_SENT, Outcome.REJECTED, Outcome.UNKNOWN]


class GaveUp(Exception):
    """Raised when `retry` stops without a successful attempt.

    `outcome` is the combined outcome of all attempts, `attempts` is their count, `reason` is the
    stop condition, and `__cause__` is the last attempt's exception.
    """

    def __init__(self, outcome: Outcome, attempts: int, reason: str) -> None:
        super().__init__(outcome, attempts, reason)
        self.outcome = outcome
        self.attempts = attempts
        self.reason = reason

    def __str__(self) -> str:
        noun = "attempt" if self.attempts == 1 else "attempts"
        return f"gave up after {self.attempts} {noun} ({self.reason}); outcome: {self.outcome}"


def outcome_of(error: BaseException) -> Outcome:
    """Return the `Outcome` of the attempt that raised `error`. The default is `Outcome.UNKNOWN`.

    A custom exception can set its own classification in an `outcome` attribute.
    """
    outcome = getattr(error, "outcome", None)
    if isinstance(outcome, Outcome):
        return outcome
    if _is_redirected_request(error):
        return Outcome.UNKNOWN  # The server may have processed the request before redirecting.
    if _is_httpx_instance(
        error, "ConnectError", "ConnectTimeout", "PoolTimeout", "InvalidURL", "UnsupportedProtocol"
    ):
        return Outcome.NOT_SENT
    # Proxies use 499 for a client that disconnected while the server was processing the request.
    if 400 <= _get_status_code(error) < 499 and (
        _is_replayed_response(error) or not _is_key_conflict(error)
    ):
        return Outcome.REJECTED
    return Outcome.UNKNOWN


def is_transient(error: BaseException) -> bool:
    """Return whether a retry after `error` could succeed, regardless of whether it is safe.

    The result is True for timeouts, connection errors, 408, 429, most 5xx, and a 409 to a request
    with an `Idempotency-Key`. The `Stripe-Should-Retry`, `X-Should-Retry` and `Idempotent-Replayed`
    headers override the status. The result is False for `GaveUp`, so nested `retry` calls do not
    multiply.
    """
    status = _get_status_code(error)
    if status:
        should_retry = _get_response_header(error, "Stripe-Should-Retry") or _get_response_header(
            error, "X-Should-Retry"
        )
        if should_retry in ("true", "false"):
            return should_retry == "true"
        if _is_replayed_response(error) or status in (501, 505):
            return False
        if status == 413:  # Content Too Large is temporary only if the server sends a delay.
            return bool(
                _get_response_header(error, "Retry-After")
                or _get_response_header(error, "retry-after-ms")
            )
        return _has_retryable_status(error)
    if _is_httpx_instance(error, "TransportError"):
        return not _is_httpx_instance(error, "UnsupportedProtocol", "LocalProtocolError")
    return isinstance(error, TimeoutError | ConnectionError)


def retry_after(response: Any) -> float:
    """Return the delay that `response` requests, in seconds; 0 if absent, past or malformed.

    A valid `retry-after-ms` takes precedence over `Retry-After`, as in OpenAI's SDK. An HTTP date
    is measured from the response's `Date` header, if any, because the two clocks may differ.
    """
    headers = getattr(response, "headers", {})
    milliseconds = headers.get("retry-after-ms", "").strip()
    if _NON_NEGATIVE_NUMBER.fullmatch(milliseconds):
        return float(milliseconds) / 1000
    value = headers.get("Retry-After", "").strip()
    if _NON_NEGATIVE_NUMBER.fullmatch(value):
        return float(value)
    retry_time = _parse_http_date(value)
    if retry_time is None:
        return 0.0
    now = _parse_http_date(headers.get("Date", "")) or time.time()
    return max(0.0, retry_time - now)


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """Exponential backoff with jitter. All durations are in seconds.

    After failure n (counting from 1), the maximum delay is v = min(cap, first * 2**(n-1)). With
    U(a, b) a uniform random number, the delay for each value of `jitter` is:

    - "full": U(0, v)
    - "equal": U(v/2, v)
    - "none": v
    - "decorrelated": min(cap, U(first, 3 * previous delay)), with `first` as the initial delay
    """

    first: float = 0.5
    cap: float = 10
    jitter: Jitter = "full"

    def __post_init__(self) -> None:
        if not 0 <= self.first <= self.cap < math.inf:
            raise ValueError(
                "first and cap must satisfy 0 <= first <= cap < inf, "
                f"got first={self.first!r} and cap={self.cap!r}"
            )
        if self.jitter not in get_args(Jitter):
            raise ValueError(f"jitter must be one of {get_args(Jitter)}, got {self.jitter!r}")

    def waits(self, rng: random.Random | None = None) -> Iterator[float]:
        """Yield the delays for one call, indefinitely. `rng` defaults to the `random` module."""
        uniform = rng.uniform if rng else random.uniform
        max_delay = delay = self.first
        while True:
            if self.jitter == "decorrelated":
                delay = min(self.cap, uniform(self.first, 3 * delay))
            else:
                min_delay = {"full": 0, "equal": max_delay / 2, "none": max_delay}[self.jitter]
                delay = uniform(min_delay, max_delay)
            yield delay
            max_delay = min(self.cap, 2 * max_delay)


class Budget:
    """A token bucket that limits retries. Share one instance among all calls to a service.

    It starts full, at `burst` tokens. Each call adds `ratio` tokens and each retry consumes one.
    """

    def __init__(self, *, ratio: float = 0.1, burst: float = 10) -> None:
        if not (ratio >= 0 and burst >= 1):
            raise ValueError(
                f"ratio must be >= 0 and burst must be >= 1, got {ratio=} and {burst=}"
            )
        self._ratio = ratio
        self._burst = self._tokens = burst

    def earn(self) -> None:
        """Add `ratio` tokens, up to `burst`. Call this once per call, not per attempt."""
        self._tokens = min(self._burst, self._tokens + self._ratio)

    def spend(self) -> bool:
        """Consume one token for a retry. Return False if less than one is available."""
        if self._tokens < 1 - 1e-9:  # Allow for rounding: adding 0.1 ten times gives less than 1.
            return False
        self._tokens -= 1
        return True


class Breaker:
    """A circuit breaker. Share one instance among all calls to a service.

    It opens after `threshold` consecutive failed attempts. It then allows one probe attempt every
    `cooldown` seconds, and closes when a probe succeeds.
    """

    def __init__(self, *, threshold: int = 5, cooldown: float = 30) -> None:
        if not (threshold >= 1 and cooldown > 0):
            raise ValueError(
                f"threshold must be >= 1 and cooldown must be > 0, got {threshold=} and {cooldown=}"
            )
        self._threshold = threshold
        self._cooldown = cooldown
        self._failure_count = 0
        self._next_probe_time = 0.0
        self.state: Literal["closed", "open", "half-open"] = "closed"

    def allow(self) -> bool:
        """Return whether an attempt may start. If True, pass the attempt's result to `record`."""
        if self.state == "closed":
            return True
        if time.monotonic() < self._next_probe_time:
            return False
        # Restart the cooldown, so that a probe that is never recorded cannot block the next one.
        self.state = "half-open"
        self._next_probe_time = time.monotonic() + self._cooldown
        return True

    def record(self, *, healthy: bool) -> None:
        """Record whether an attempt was `healthy`. A valid rejection, such as a 404, is healthy."""
        if self.state == "open":  # The attempt started before the breaker opened.
            return
        self._failure_count = 0 if healthy else self._failure_count + 1
        if healthy:
            self.state = "closed"
        elif self._failure_count >= self._threshold:
            self.state = "open"
            self._next_probe_time = time.monotonic() + self._cooldown


async def retry(
    call: Callable[[], Awaitable[T]],
    *,
    kind: Kind,
    attempts: int | Literal["auto"] | None = "auto",
    deadline: float | None = _DEFAULT_DEADLINE,
    backoff: Backoff = Backoff(),
    budget: Budget | None = None,
    breaker: Breaker | None = None,
    on: Callable[[Exception], bool] = is_transient,
) -> T:
    """Await `call()` until it succeeds, and return its result. `call` should send one request.

    An attempt fails if it raises, or returns a 4xx, a 5xx, or an unfollowed 301, 307 or 308.

    Args:
        kind: Declares when a retry is safe. A "read" has no side effect. An "idempotent-write"
            takes effect once however often it is sent, for example because its idempotency key is
            created outside `call`. A "write" is retried only if no attempt can have taken effect.
        attempts: The maximum number of attempts, including the first, or None for no limit.
            "auto" means 6, unless an "idempotent-write" fails in a way that suggests that the
            server holds a lease on its `Idempotency-Key`. A lease can outlast 6 attempts, so the
            call then continues until the deadline (for 60 seconds if `deadline` is None).
        deadline: The timeout for the whole call, in seconds. It cancels an attempt in flight.
        backoff: The delays between attempts. The response's `retry_after` is added to each.
        budget: A limit on retries that is shared with other calls.
        breaker: A circuit breaker that is shared with other calls.
        on: A predicate that returns whether an exception is retryable.

    Raises:
        GaveUp: If a retryable failure cannot be retried, or if the server marks a 408, 429, keyed
            409 or 5xx as permanent.
        Exception: An exception for which `on` returns False is re-raised. It is wrapped in
            `GaveUp` if an earlier attempt of a write has an unknown outcome.
    """
    _validate_arguments(call, kind, attempts, deadline)
    clock = asyncio.get_running_loop().time
    end_time = math.inf if deadline is None else clock() + deadline
    max_attempts = _DEFAULT_ATTEMPTS if attempts == "auto" else attempts
    lease_wait_end = clock() + (deadline or _DEFAULT_DEADLINE)
    key_may_be_leased = False
    delays = backoff.waits()
    outcome = Outcome.NOT_SENT
    attempt_count = 0
    last_error: Exception | None = None
    if budget:
        budget.earn()

    while True:
        if breaker and not breaker.allow():
            raise GaveUp(outcome, attempt_count, "circuit open") from last_error
        attempt_count += 1
        timeout = asyncio.timeout_at(None if deadline is None else end_time)
        try:
            async with timeout:
                result = await _run_attempt(call)
        except Exception as error:
            last_error = error
        else:
            if breaker:
                breaker.record(healthy=True)
            return result

        retryable = timeout.expired() or on(last_error)
        may_have_written = outcome is Outcome.UNKNOWN and kind != "read"
        if _is_replayed_response(last_error):
            # A stored response is the outcome of all attempts. It is not a health signal.
            outcome = outcome_of(last_error)
        elif breaker and (retryable or _get_status_code(last_error)):
            rejected = not retryable and _get_status_code(last_error) < 500
            breaker.record(healthy=rejected or _is_key_conflict(last_error))
        if not retryable:
            marked_permanent = _has_retryable_status(last_error) and not is_transient(last_error)
            if may_have_written or marked_permanent:
                outcome = _combine_outcomes(outcome, outcome_of(last_error))
                raise GaveUp(outcome, attempt_count, "permanent error") from last_error
            raise last_error
        if kind != "read" and getattr(_get_request(last_error), "method", "") == "GET":
            # The write may have succeeded before this GET, or have been redirected to it.
            outcome = Outcome.UNKNOWN
        else:
            outcome = _combine_outcomes(outcome, outcome_of(last_error))

        if attempts == "auto" and kind == "idempotent-write" and _suggests_leased_key(last_error):
            key_may_be_leased = True
        waiting_for_lease = key_may_be_leased and clock() < lease_wait_end

        delay = retry_after(getattr(last_error, "response", None)) + next(delays)
        if kind == "write" and outcome is Outcome.UNKNOWN:
            reason = "unsafe to repeat"
        elif clock() + delay >= end_time:
            reason = "deadline"
        elif max_attempts is not None and attempt_count >= max_attempts and not waiting_for_lease:
            reason = "out of attempts"
        elif breaker and breaker.state == "open":
            reason = "circuit open"
        elif budget and not budget.spend():
            reason = "out of budget"
        else:
            # Log only the exception's type, because its message can contain a URL with secrets.
            error_type = type(last_error).__name__
            _logger.info("attempt %d: %s; waiting %.2f s", attempt_count, error_type, delay)
            await asyncio.sleep(delay)
            if clock() < end_time:  # A suspended process can resume after the deadline.
                continue
            reason = "deadline"
        raise GaveUp(outcome, attempt_count, reason) from last_error


def _combine_outcomes(first: Outcome, second: Outcome) -> Outcome:
    """Return the more uncertain of the outcomes `first` and `second`."""
    return max(first, second, key=_OUTCOMES_BY_UNCERTAINTY.index)


async def _run_attempt(call: Callable[[], Awaitable[T]]) -> T:
    """Await `call()`, and raise `HTTPStatusError` if it returns a failed response."""
    result = await call()
    response: Any = result
    if not _is_httpx_instance(response, "Response"):
        return result
    # A 302 or 303 is returned, because many servers send one after a successful write.
    must_resend = response.status_code in (301, 307, 308) and response.has_redirect_location
    if response.is_error or must_resend:
        await response.aread()  # Releases the connection of a streamed response.
        response.raise_for_status()
    return result


def _validate_arguments(call: object, kind: str, attempts: Any, deadline: float | None) -> None:
    if not callable(call):
        raise TypeError(
            f"call must be callable, got {type(call).__name__}; use `lambda: client.get(...)`"
        )
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {get_args(Kind)}, got {kind!r}")
    if attempts not in (None, "auto") and (isinstance(attempts, str) or not attempts >= 1):
        raise ValueError(f'attempts must be at least 1, "auto" or None, got {attempts!r}')
    if deadline is not None and not 0 < deadline < math.inf:
        raise ValueError(f"deadline must be a positive number of seconds or None, got {deadline!r}")
    if attempts is None and deadline is None:
        raise ValueError(
            "attempts and deadline cannot both be None, because retries would be unbounded"
        )


def _is_httpx_instance(value: object, *class_names: str) -> bool:
    """Return whether `value` is an instance of an httpx or httpx2 class in `class_names`."""
    return any(
        cls.__name__ in class_names and cls.__module__.partition(".")[0] in ("httpx", "httpx2")
        for cls in type(value).__mro__
    )


def _get_status_code(error: BaseException) -> int:
    """Return the status code of `error.response`, or 0 if there is no response."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def _get_request(error: BaseException) -> Any:
    try:
        return getattr(error, "request", None)
    except RuntimeError:  # httpx raises this if the `request` property is unset.
        return None


def _get_response_header(error: BaseException, name: str) -> str:
    """Return the header `name` of `error.response` in lowercase, or "" if it is absent."""
    return str(getattr(getattr(error, "response", None), "headers", {}).get(name, "")).lower()


def _is_redirected_request(error: BaseException) -> bool:
    if getattr(getattr(error, "response", None), "history", None):
        return True
    # If a redirect's target is unreachable, the redirect history exists only in httpx's frame.
    return any(
        frame.f_code.co_name == "_send_handling_redirects" and frame.f_locals.get("history")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _has_retryable_status(error: BaseException) -> bool:
    """Return whether the status code of `error.response` is retryable, ignoring its headers."""
    return (
        _get_status_code(error) in (408, 429)
        or _get_status_code(error) >= 500
        or _is_key_conflict(error)
    )


def _is_replayed_response(error: BaseException) -> bool:
    """Return whether `error.response` is the stored response for its idempotency key.

    Every retry would receive the same response.
    """
    return _get_response_header(error, "Idempotent-Replayed") == "true"


def _is_key_conflict(error: BaseException) -> bool:
    """Return whether `error` is a 409 to a keyed request, whose key may be in flight."""
    return _get_status_code(error) == 409 and _has_idempotency_key(error)


def _has_idempotency_key(error: BaseException) -> bool:
    return "Idempotency-Key" in getattr(_get_request(error), "headers", ())


def _suggests_leased_key(error: BaseException) -> bool:
    """Return whether `error` indicates an in-flight key (409) or a crash of the key's owner.

    A crash appears as a connection that closes mid-request, or as a 502 from a proxy.
    """
    disconnected = _is_httpx_instance(error, "ReadError", "WriteError", "RemoteProtocolError")
    return _has_idempotency_key(error) and (disconnected or _get_status_code(error) in (409, 502))


def _parse_http_date(http_date: str) -> float | None:
    try:
        parsed = parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    # HTTP dates are always GMT, including the asctime format, which has no time zone.
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
