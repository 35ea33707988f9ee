"""Server-side idempotency keys: a key store on Redis 7.0 or later, and ASGI middleware.

This module depends only on redis-py, so it can be copied into another project.

A side effect and its Redis record cannot be written atomically. If a handler crashes or is
cancelled between the two, or stalls for longer than its lease, a retry runs it again. To prevent a
duplicate, pass `Claim.downstream_key` to the service that performs the side effect.
"""

from __future__ import annotations

import asyncio
import base64
import decimal
import hashlib
import json
import logging
import math
import re
import time
import uuid
from collections.abc import (
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    MutableMapping,
)
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from operator import itemgetter
from typing import Any
from urllib.parse import quote, unquote

import redis.asyncio
import redis.exceptions

__all__ = ["Claim", "IdempotencyMiddleware", "InFlight", "KeyReused", "KeyStore"]

_logger = logging.getLogger(__name__)

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_MAX_CONNECTIONS = 32  # redis-py's default pool has 100. The app can use the rest.
_RESEND_STATUSES = (307, 308)  # These redirects preserve the method and body.
_MAX_REDIRECTS = 20
_LARGE_BODY_SIZE = 10_000  # Bytes. Parsing this much JSON takes longer than a Redis round trip.
_RECONNECT_INTERVAL = 0.25  # Seconds between attempts to reach Redis during an outage.
# There is no standard list of credential headers, so match the words in their names.
_CREDENTIAL_NAME = re.compile(
    "auth|cookie|key|token|bearer|jwt|oidc|secret|pass|credential|access|signature|hmac|assertion"
    "|cert|session|user|guest|login|email|identity|principal|account|tenant|customer|client.?id"
    "|organization",
    re.IGNORECASE,
)
_NON_CREDENTIAL_NAME = re.compile("idempotency|user.agent|sec-fetch-user", re.IGNORECASE)
_EXACT_DECIMAL_CONTEXT = decimal.Context(
    decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX
)

# Each operation is one Lua script: atomic, idempotent and one round trip. Leases use the Redis
# server's clock, so clock skew between app instances has no effect. Every script starts with this
# prelude and returns {state, value}. Durations are in milliseconds.
_SCRIPT_PRELUDE = """
local key, owner, fingerprint, exact, raw, credentials, lease, ttl = KEYS[1], unpack(ARGV)
local format, stored_fingerprint, stored_exact, stored_raw, stored_credentials, stored_owner,
    lease_expiry, attempt, result = unpack(redis.call('HMGET', key,
    'format', 'fingerprint', 'exact', 'raw', 'credentials', 'owner', 'until', 'attempt', 'result'))
if format and format ~= '1' then return {'unsupported-format', format} end
if stored_credentials and stored_credentials ~= credentials then
    return {'wrong-caller', result or ''}
end
if result and stored_raw == raw then return {'identical', result} end
local fingerprint_differs = format and stored_fingerprint ~= fingerprint
local exact_differs = stored_exact and exact ~= '' and stored_exact ~= exact
if fingerprint_differs or exact_differs then return {'reused', result or ''} end
if result then return {'completed', result} end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function write_lease()
    redis.call('HSET', key, 'format', '1', 'fingerprint', fingerprint, 'owner', owner,
        'until', string.format('%.0f', now + lease), 'attempt', attempt)
    if not format and exact ~= '' then redis.call('HSET', key, 'exact', exact) end
    if not format and raw ~= '' then redis.call('HSET', key, 'raw', raw) end
    if credentials ~= '' then redis.call('HSET', key, 'credentials', credentials) end
    redis.call('PEXPIRE', key, ttl)
end
"""
_LOOKUP_SCRIPT = """-- lookup
return {'ok', ''}
"""
_CLAIM_SCRIPT = """-- claim
local grace_period = ARGV[8]
if stored_owner ~= owner then
    if format and lease_expiry + grace_period > now then return {'in-flight', ''} end
    attempt = string.format('%.0f', (attempt or 0) + 1)
end
write_lease()
return {'ok', attempt}
"""
_RENEW_SCRIPT = """-- renew
if stored_owner ~= owner then return {'in-flight', ''} end
write_lease()
return {'ok', ''}
"""
_COMPLETE_SCRIPT = """-- complete
if format and stored_owner ~= owner then return {'in-flight', ''} end
attempt = attempt or '1'
write_lease()
redis.call('HSET', key, 'result', ARGV[8])
return {'ok', ''}
"""
# After a takeover, keep the record: the previous owner may have performed the side effect.
_RELEASE_SCRIPT = """-- release
if stored_owner ~= owner then return {'in-flight', ''} end
if attempt == '1' then redis.call('DEL', key)
else redis.call('HSET', key, 'owner', '', 'until', '0') end
return {'ok', ''}
"""


class InFlight(Exception):
    """Raised when another owner holds the key's lease and has stored no result. Retry later."""


class KeyReused(Exception):
    """Raised when an idempotency key was first used for a different request."""

    _stored_result = b""  # The first request's result, if it has completed.


class _WrongCaller(KeyReused):
    """Raised when an idempotency key was first used with different credentials."""


@dataclass(frozen=True)
class Claim:
    """A lease on one idempotency key. After it expires, another request can acquire the key."""

    record: str
    """The Redis key of the record."""
    fingerprint: str
    owner: str
    """A random token that is unique to this claim."""
    attempt: int
    """1 for the first owner. If greater, a previous owner may have performed the side effect."""
    exact: str = ""
    credentials: str = ""
    raw: str = ""

    @property
    def downstream_key(self) -> str:
        """Return the idempotency key for downstream services, which is stable across takeovers."""
        return hashlib.sha256(self.record.encode()).hexdigest()


class KeyStore:
    """A Redis store for the owner, lease and result of each tenant's idempotency keys.

    A Redis call times out after `lease / 3` seconds, clamped to between 0.5 and 10, and raises
    `redis.exceptions.TimeoutError`.

    Args:
        redis: The client. It may have `decode_responses` on or off.
        lease: Seconds without a renewal after which another request can take a key over.
            `lease == ttl` disables takeovers.
        ttl: Seconds after its last write at which a record expires.
        prefix: The prefix of the Redis keys. Use a different one for each service.
    """

    def __init__(
        self,
        redis: redis.asyncio.Redis,
        *,
        lease: float = 30,
        ttl: float = 24 * 3600,
        prefix: str = "idempotency",
    ) -> None:
        if not 0 < lease <= ttl < math.inf:
            raise ValueError(
                f"lease and ttl must satisfy 0 < lease <= ttl < inf, got {lease=} and {ttl=}"
            )
        self._redis = redis
        self._lease = lease
        self._ttl = ttl
        self._prefix = prefix
        self._timeout = min(max(lease / 3, 0.5), 10)
        self._connection_semaphore = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._tasks: set[asyncio.Task[Any]] = set()  # asyncio keeps only weak references to tasks.
        self._last_failure_time = -math.inf
        # Avoid nested retries. From redis-py 6, `Redis(...)` retries; `from_url(...)` does not.
        policy = redis.get_retry() if hasattr(redis, "get_retry") else None
        client_retries = policy and hasattr(policy, "get_retries") and policy.get_retries()
        self._retry_delays = () if client_retries else (0.05, 0.2)

    async def claim(
        self,
        tenant: str,
        key: str,
        fingerprint: str,
        *,
        exact: str = "",
        credentials: str = "",
        raw: str = "",
    ) -> Claim | bytes:
        """Acquire `key` and return a `Claim`, or return the stored result if there is one.

        Args:
            fingerprint: Identifies the request, so that reuse of the key can be detected.
            exact: A second, stricter fingerprint. It is compared only if the record has one too.
            credentials: A hash that identifies the caller. It is compared if the record has one.
            raw: A hash of the request's unparsed bytes, which is stored for `get_result`.

        Raises:
            InFlight: If another owner holds the lease.
            KeyReused: If `fingerprint`, `exact` or `credentials` differs from the record's.
        """
        record = self._get_record_name(tenant, key)
        claim = Claim(record, fingerprint, uuid.uuid4().hex, 0, exact, credentials, raw)
        # An outage also blocks renewals, so a lease can expire although its owner is alive. Give
        # that owner time to reconnect and store its result before taking the key over.
        recent_outage = time.monotonic() - self._last_failure_time < self._lease
        grace_period = self._lease / 2 if recent_outage else 0
        state, value = await self._run_script(
            _CLAIM_SCRIPT, claim, str(math.ceil(grace_period * 1000))
        )
        if state == "ok":
            return replace(claim, attempt=int(value))
        return _decode_result(state, value)

    async def get_result(
        self, tenant: str, key: str, *, raw: str, credentials: str = ""
    ) -> bytes | None:
        """Return the result of `key` if its record matches `raw` and `credentials`, or else None.

        It needs no fingerprint, so a byte-identical retry can be replayed without being parsed.
        """
        query = Claim(self._get_record_name(tenant, key), "", "", 0, "", credentials, raw)
        state, value = await self._run_script(_LOOKUP_SCRIPT, query)
        return base64.b64decode(value) if state == "identical" else None

    async def renew(self, claim: Claim) -> bool:
        """Renew the lease of `claim`. Return False if `claim` no longer owns the key."""
        state, _ = await self._run_script(_RENEW_SCRIPT, claim)
        return state == "ok"

    @contextmanager
    def renewing(self, claim: Claim) -> Iterator[None]:
        """Renew `claim` in a background task every `lease / 3` seconds until the block exits."""

        async def renew_claim_periodically() -> None:
            clock = asyncio.get_running_loop().time
            next_renewal = clock() + self._lease / 3
            while not task.cancelling():  # Python 3.11 can suppress a CancelledError.
                await asyncio.sleep(next_renewal - clock())
                next_renewal = clock() + self._lease / 3
                try:
                    if not await self.renew(claim):
                        return
                except redis.exceptions.RedisError:
                    next_renewal = min(next_renewal, clock() + _RECONNECT_INTERVAL)

        task = asyncio.create_task(renew_claim_periodically())
        try:
            yield
        finally:
            task.cancel()

    async def complete(self, claim: Claim, result: bytes) -> bytes:
        """Store `result` for `claim` and return it. After a takeover, return the new owner's result
        instead.

        Raises `InFlight` if the new owner has no result yet. If this call fails or is cancelled,
        the write is retried in the background for up to `2 * lease` seconds.
        """
        state, value = await self._end_claim(
            _COMPLETE_SCRIPT, claim, base64.b64encode(result).decode()
        )
        return result if state == "ok" else _decode_result(state, value)

    async def release(self, claim: Claim) -> None:
        """Release the key of `claim` for the next attempt. Call only if no side effect occurred."""
        await self._end_claim(_RELEASE_SCRIPT, claim)

    def _get_record_name(self, tenant: str, key: str) -> str:
        # Percent-encoding distinguishes tenant "a:b" with key "c" from tenant "a" with key "b:c".
        return f"{self._prefix}:{quote(tenant, safe='')}:{quote(key, safe='')}"

    async def _end_claim(self, script: str, claim: Claim, *arguments: str) -> tuple[str, str]:
        """Run `script` to end `claim`. On failure, raise and retry `script` in the background."""
        try:
            return await self._run_script(script, claim, *arguments)
        except (redis.exceptions.RedisError, asyncio.CancelledError):
            self._start_task(self._retry_end_claim(script, claim, *arguments))
            raise

    async def _retry_end_claim(self, script: str, claim: Claim, *arguments: str) -> None:
        # A late write is safe, because the script checks that `claim` still owns the key.
        deadline = time.monotonic() + 2 * self._lease
        # Abandon a dead connection quickly, but allow a second for each megabyte.
        timeout = 1 + sum(map(len, arguments)) / 1_000_000
        while True:
            with suppress(redis.exceptions.RedisError):
                await self._run_script(script, claim, *arguments, timeout=timeout)
                return
            if time.monotonic() >= deadline:
                _logger.error("Stopped retrying the write to %s after two leases", claim.record)
                return
            await asyncio.sleep(_RECONNECT_INTERVAL)

    def _start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_script(
        self, script: str, claim: Claim, *extra_arguments: str, timeout: float | None = None
    ) -> tuple[str, str]:
        """Run `script` on the record of `claim`, and return its (state, value) reply."""
        durations_ms = (math.ceil(self._lease * 1000), math.ceil(self._ttl * 1000))
        fields = (claim.owner, claim.fingerprint, claim.exact, claim.raw, claim.credentials)
        arguments = (claim.record, *fields, *map(str, durations_ms), *extra_arguments)
        # Keep the name comment on the first line, where SLOWLOG and traces show it.
        name_comment, _, body = script.partition("\n")
        source = name_comment + _SCRIPT_PRELUDE + body
        task = self._start_task(self._eval_with_retries(source, *arguments))
        try:
            reply = await _wait_for_reply(task, timeout or self._timeout)
        except redis.exceptions.RedisError:
            self._last_failure_time = time.monotonic()
            raise
        state, value = (part.decode() if isinstance(part, bytes) else part for part in reply)
        if state == "unsupported-format":
            raise redis.exceptions.DataError(
                f"{claim.record} has record format {value}, but only format 1 is supported"
            )
        return state, value

    async def _eval_with_retries(self, source: str, *arguments: str) -> Any:
        delays = list(self._retry_delays)
        async with self._connection_semaphore:
            while True:
                try:
                    return await self._redis.eval(source, 1, *arguments)
                except (redis.exceptions.ConnectionError, redis.exceptions.TimeoutError) as error:
                    pool_exhausted = str(error) == "Too many connections"  # Nothing was sent.
                    if not (pool_exhausted or delays):
                        raise
                    await asyncio.sleep(0.02 if pool_exhausted else delays.pop(0))


async def _wait_for_reply(task: asyncio.Task[Any], timeout: float) -> Any:
    """Return the result of `task`, or cancel it and raise after `timeout` seconds."""
    try:
        # Wait in ten intervals, so that a stall of this process consumes only one of them.
        for _ in range(10):
            await asyncio.wait([task], timeout=timeout / 10)
            if task.done():
                return task.result()
        raise redis.exceptions.TimeoutError(f"Redis call timed out after {timeout:.3g} s.")
    finally:
        task.cancel()


def _decode_result(state: str, value: str) -> bytes:
    """Return the stored result `value` as bytes, or raise the error that `state` indicates."""
    if state == "in-flight":
        raise InFlight("A request with this Idempotency-Key is still in flight.")
    if state == "reused":
        error = KeyReused("This Idempotency-Key was first used for a different request.")
    elif state == "wrong-caller":
        error = _WrongCaller("This Idempotency-Key was first used with different credentials.")
    else:
        return base64.b64decode(value)
    error._stored_result = base64.b64decode(value)
    raise error


class IdempotencyMiddleware:
    """ASGI middleware that runs `app` once per `Idempotency-Key` and replays the response.

    Error responses are stored too. A handler's `Claim` is at `request.state.idempotency`.

    Args:
        tenant: Returns the authenticated caller's id for an ASGI scope. If it returns "", the key
            is bound to the credentials of its first request, and other credentials get a 422.
        release_on: Status codes that guarantee that there was no side effect. They release the
            key instead of being stored.
        required: Whether a request without a key gets a 400. If False, it is passed to `app`.
        methods: The HTTP methods to deduplicate.
        max_body: The maximum size of a request body, in bytes. A larger one gets a 413.
        max_response: The maximum size of a stored response body, in bytes. A larger one is
            streamed to the first caller, and a retry gets a 507.
    """

    def __init__(
        self,
        app: _App,
        store: KeyStore,
        *,
        tenant: Callable[[_Message], str],
        release_on: Collection[int] = (),
        required: bool = True,
        methods: Collection[str] = ("POST", "PATCH"),
        max_body: int = 1_000_000,
        max_response: int = 10_000_000,
    ) -> None:
        self._app = app
        self._store = store
        self._get_tenant = tenant
        self._release_on = release_on
        self._required = required
        self._max_body = max_body
        self._max_response = max_response
        self._methods = {method.upper() for method in methods}

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http" or scope["method"] not in self._methods:
            return await self._app(scope, receive, send)
        key_headers = _get_header_values(scope, b"idempotency-key")
        if not key_headers and not self._required:
            return await self._app(scope, receive, send)
        key = _parse_key(key_headers[0]) if len(key_headers) == 1 else None
        if key is None:
            detail = "Expected one Idempotency-Key header of 1 to 255 printable ASCII characters."
            return await _make_problem_response(400, detail).send_to_client(send)

        body = bytearray()
        more_body = True
        while more_body:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            more_body = message.get("more_body", False)
            if len(body) > self._max_body:
                detail = f"The request body exceeds max_body ({self._max_body} bytes)."
                return await _make_problem_response(413, detail).send_to_client(send)

        try:
            claim_or_result = await self._claim_key(scope, key, bytes(body))
        except (InFlight, KeyReused) as error:
            return await _make_rejection_response(error).send_to_client(send)
        except redis.exceptions.RedisError:
            _logger.exception("Could not claim the idempotency key; the request was not processed")
            return await _make_problem_response(
                503, "The key store is unavailable."
            ).send_to_client(send)
        if isinstance(claim_or_result, bytes):
            return await _Response.parse_stored_response(claim_or_result).send_to_client(send)
        await self._run_app(claim_or_result, scope, bytes(body), receive, send)

    async def _claim_key(self, scope: _Message, key: str, body: bytes) -> Claim | bytes:
        """Claim `key` for this request, or return its stored response.

        After a 307 or 308 the client sends the same key to another URL, so each hop has its own
        record. Releasing the key instead would be unsafe: a retry restarts from the first URL.
        """
        tenant = self._get_tenant(scope)
        url = _get_request_url(scope)
        # Credentials are compared, not added to the record's name. Otherwise a retry with a
        # refreshed token would get a new record and repeat the side effect.
        credentials = "" if tenant else hash_credentials(scope["headers"], salt=key)
        raw = ""
        if len(body) >= _LARGE_BODY_SIZE:  # Replay a byte-identical retry without parsing it.
            raw = _hash_request(scope, body, _get_content_type(scope))
            result = await self._store.get_result(tenant, key, raw=raw, credentials=credentials)
            if result and not _parse_redirect(result, current_url=url):
                return result
        fingerprint, exact = _compute_fingerprints(scope, body)
        for hop in range(_MAX_REDIRECTS + 1):
            hop_key = f"{key}\n{hop}" if hop else key  # A client's key cannot contain a newline.
            try:
                claim_or_result = await self._store.claim(
                    tenant, hop_key, fingerprint, exact=exact, credentials=credentials, raw=raw
                )
            except KeyReused as error:
                if not _parse_redirect(error._stored_result, current_url=url):
                    raise
                continue
            if isinstance(claim_or_result, Claim):
                return claim_or_result
            # A redirect that changes only the scheme or host does not change the fingerprint.
            redirect = _parse_redirect(claim_or_result, current_url=url)
            if not (redirect and redirect.is_redirect_to_url(url)):
                return claim_or_result
        raise KeyReused(f"This Idempotency-Key exceeded the limit of {_MAX_REDIRECTS} redirects.")

    async def _run_app(
        self, claim: Claim, scope: _Message, body: bytes, receive: _Receive, send: _Send
    ) -> None:
        """Run the app while renewing `claim`, and record its response, or a 500 if it raises."""
        pending_messages: list[_Message] = [{"type": "http.request", "body": body}]
        record = partial(self._record_response, claim)
        recorder = _ResponseRecorder(record, send, _get_request_url(scope), self._max_response)

        async def receive_buffered_request() -> _Message:
            if pending_messages:
                return pending_messages.pop()
            # Delay http.disconnect, which could make the app abort partway through its work.
            await recorder.finished.wait()
            return await receive()

        scope.setdefault("state", {})["idempotency"] = claim
        # Response extensions, such as pathsend and trailers, would bypass the recorder.
        extensions = scope.get("extensions") or {}
        scope["extensions"] = {
            name: options for name, options in extensions.items() if "http.response." not in name
        }
        failure = _make_problem_response(
            500, "The request failed, and may or may not have taken effect."
        )
        with self._store.renewing(claim):
            try:
                await self._app(scope, receive_buffered_request, recorder.handle_message)
                if not recorder.finished.is_set():
                    raise RuntimeError("The ASGI app returned without completing its response.")
            except Exception:
                if not recorder.recorded:
                    await recorder.record_and_send_response(failure)
                raise

    async def _record_response(
        self, claim: Claim, response: _Response, app_status: int
    ) -> _Response:
        """Store `response`, or release the key if `app_status` is in `release_on`.

        Returns the response to send to the client, which after a takeover is the new owner's
        response.
        """
        try:
            if app_status in self._release_on:
                await self._store.release(claim)
                return response
            result = response.serialize_response()
            stored_result = await self._store.complete(claim, result)
        except (InFlight, KeyReused) as error:
            _logger.warning("%s was taken over while its handler was running", claim.record)
            return _make_rejection_response(error)
        except redis.exceptions.RedisError:
            # Send the response anyway, because a client that receives it does not need to retry.
            _logger.exception("Could not record the result of %s; retrying", claim.record)
            return response
        if stored_result == result:
            return response
        _logger.warning("%s was taken over while its handler was running", claim.record)
        return _Response.parse_stored_response(stored_result)


class _ResponseRecorder:
    """A buffer that records the app's response before the client receives any of it.

    Once the body exceeds `max_size` bytes, an error is recorded instead and the body is streamed.
    """

    def __init__(
        self,
        record: Callable[[_Response, int], Awaitable[_Response]],
        send: _Send,
        url: str,
        max_size: int,
    ) -> None:
        self._record = record
        self._send = send
        self._url = url
        self._max_size = max_size
        self._start_message: _Message = {}
        self._chunks: list[bytes] = []
        self._size = 0
        self._streaming = False
        self.recorded = False
        self.finished = asyncio.Event()

    async def handle_message(self, message: _Message) -> None:
        """Handle one ASGI `message` from the app. This method is the app's `send` callable."""
        if message["type"] == "http.response.start":
            self._start_message = message
        elif message["type"] == "http.response.body":
            is_last = not message.get("more_body", False)
            if self.recorded:
                await self._forward_message(message)
            else:
                await self._buffer_chunk(message.get("body", b""), is_last=is_last)
            if is_last:
                self.finished.set()

    async def record_and_send_response(self, response: _Response) -> None:
        """Record `response` and send it. After a takeover, send the new owner's response."""
        response = await self._record(response, response.status)
        self.recorded = True
        try:
            await response.send_to_client(self._send)
        finally:
            self.finished.set()

    async def _buffer_chunk(self, chunk: bytes, *, is_last: bool) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > self._max_size:
            await self._start_streaming(is_last=is_last)
        elif is_last:
            status = self._start_message["status"]
            headers = list(self._start_message.get("headers", ()))
            body = b"".join(self._chunks)
            self._chunks.clear()
            await self.record_and_send_response(_Response(status, headers, body, self._url))

    async def _start_streaming(self, *, is_last: bool) -> None:
        status = self._start_message["status"]
        detail = (
            f"The request was already processed, with status {status}. Its response exceeded "
            f"max_response ({self._max_size} bytes) and cannot be replayed."
        )
        # A 5xx, because a 4xx would tell the client that the request had no effect.
        placeholder = _make_problem_response(507, detail, code="response-too-large")
        response = await self._record(placeholder, status)
        self.recorded = True
        if response is not placeholder:  # Another owner took the key over.
            await response.send_to_client(self._send)
            return
        self._streaming = True
        await self._forward_message(self._start_message)
        for chunk in self._chunks:
            await self._forward_message(
                {"type": "http.response.body", "body": chunk, "more_body": True}
            )
        self._chunks.clear()
        if is_last:
            await self._forward_message({"type": "http.response.body"})

    async def _forward_message(self, message: _Message) -> None:
        if not self._streaming:
            return
        try:
            await self._send(message)
        except OSError:  # The client disconnected, which must not interrupt the handler.
            self._streaming = False


@dataclass(frozen=True)
class _Response:
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    url: str = ""
    """The request's URL. It is stored only for a 307 or 308."""

    def serialize_response(self) -> bytes:
        """Return the stored format: one line of JSON metadata, then the body."""
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in self.headers
            if name.lower() != b"set-cookie"  # Cookies are credentials, so they are not stored.
        ]
        metadata = {"status": self.status, "headers": headers}
        if self.status in _RESEND_STATUSES:
            metadata["url"] = self.url
        return json.dumps(metadata).encode() + b"\n" + self.body

    @classmethod
    def parse_stored_response(cls, stored: bytes) -> _Response:
        """Parse `stored`, the output of `serialize_response`, and add `Idempotent-Replayed`."""
        first_line, _, body = stored.partition(b"\n")
        metadata = json.loads(first_line)
        headers = [
            (name.encode("latin-1"), value.encode("latin-1")) for name, value in metadata["headers"]
        ]
        headers.append((b"idempotent-replayed", b"true"))
        return cls(metadata["status"], headers, body, metadata.get("url", ""))

    def is_redirect_to_url(self, url: str) -> bool:
        location = "".join(_get_header_values({"headers": self.headers}, b"location"))
        return bool(self.url) and unquote(location) == url

    async def send_to_client(self, send: _Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        await send({"type": "http.response.body", "body": self.body})


def _make_problem_response(status: int, detail: str, *, code: str = "") -> _Response:
    """Return an `application/problem+json` error response with `status`, `detail` and `code`."""
    problem = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    if code:
        problem["code"] = code
    body = json.dumps(problem)
    headers = [
        (b"content-type", b"application/problem+json"),
        (b"content-length", b"%d" % len(body)),
    ]
    if status in (409, 503):
        headers.append((b"retry-after", b"1"))
    return _Response(status, headers, body.encode())


def _make_rejection_response(error: InFlight | KeyReused) -> _Response:
    if isinstance(error, _WrongCaller):
        return _make_problem_response(422, str(error), code="wrong-caller")
    return _make_problem_response(409 if isinstance(error, InFlight) else 422, str(error))


def _parse_redirect(stored: bytes, *, current_url: str) -> _Response | None:
    """Return the response in `stored` if it is a 307 or 308 from a URL other than `current_url`."""
    # `stored` can be empty, or a non-HTTP result from direct use of the KeyStore.
    with suppress(ValueError, LookupError, TypeError):
        response = _Response.parse_stored_response(stored)
        if response.status in _RESEND_STATUSES and response.url != current_url:
            return response
    return None


def _get_request_url(scope: _Message) -> str:
    host = "".join(_get_header_values(scope, b"host"))
    query = scope.get("query_string", b"").decode("latin-1")
    url = f"{scope.get('scheme', 'http')}://{host}{scope['path']}"
    return f"{url}?{unquote(query)}" if query else url


def _get_header_values(scope: _Message, name: bytes) -> list[str]:
    return [value.decode("latin-1") for key, value in scope["headers"] if key.lower() == name]


def _get_content_type(scope: _Message) -> str:
    return "".join(_get_header_values(scope, b"content-type"))


def _parse_key(value: str) -> str | None:
    """Return the key in the `Idempotency-Key` header `value`, or None if it is malformed.

    The IETF draft quotes the key and Stripe's clients do not. The two forms are equivalent.
    """
    key = value.strip(" \t")
    if key.startswith('"'):
        if not re.fullmatch(r'"(?:[^"\\]|\\["\\])*"', key):
            return None
        key = re.sub(r"\\(.)", r"\1", key[1:-1])
    return key if re.fullmatch(r"[ -~]{1,255}", key) else None


def hash_credentials(fields: Iterable[tuple[bytes, bytes]], *, salt: str = "") -> str:
    """Return a SHA-256 of the (name, value) `fields` whose names suggest a credential.

    The order of headers and of cookies is ignored.
    """
    credentials = []
    for raw_name, raw_value in fields:
        name = raw_name.decode("latin-1").lower()
        value = raw_value.decode("latin-1")
        if name == "cookie":
            credentials += [(name, cookie.strip()) for cookie in value.split(";")]
        elif _CREDENTIAL_NAME.search(name) and not _NON_CREDENTIAL_NAME.search(name):
            credentials.append((name, value))
    return hashlib.sha256(json.dumps([salt, sorted(credentials)]).encode()).hexdigest()


def _compute_fingerprints(scope: _Message, body: bytes) -> tuple[str, str]:
    """Return the `fingerprint` and `exact` hashes of the request with `scope` and `body`.

    Both ignore JSON field order, JSON whitespace and the multipart boundary, which can change
    between attempts. `fingerprint` covers the method, path, query and body, and must stay stable
    because every stored record has it. It rounds numbers to floats, and drops duplicate JSON keys
    and the positions of multipart boundaries. `exact` covers the body without those losses.
    """
    content_type = _get_content_type(scope)
    boundary = re.search(r'boundary="?([^";]+)', content_type)
    normalized, exact = body, ""
    if content_type.partition(";")[0].strip().lower().endswith(("/json", "+json")):
        with suppress(ValueError, ArithmeticError, RecursionError):
            parsed = json.loads(
                body,
                parse_float=lambda text: decimal.Decimal(text).normalize(_EXACT_DECIMAL_CONTEXT),
                object_pairs_hook=lambda pairs: tuple(sorted(pairs, key=itemgetter(0))),
            )
            exact = ascii(parsed)
        with suppress(ValueError, RecursionError):
            normalized = json.dumps(json.loads(body), sort_keys=True, check_circular=False).encode()
    elif boundary:
        parts = body.split(b"--" + boundary[1].encode("latin-1"))
        normalized = b"--".join(parts)
        exact = ascii(parts)
    exact = exact or ascii(body)
    return _hash_request(scope, normalized), hashlib.sha256(exact.encode()).hexdigest()


def _hash_request(scope: _Message, body: bytes, *headers: str) -> str:
    """Return a SHA-256 of the method, path and query in `scope`, `headers` and `body`."""
    query = scope.get("query_string", b"").decode("latin-1")
    head = json.dumps([scope["method"], scope["path"], query, *headers])
    return hashlib.sha256(head.encode() + body).hexdigest()
