"""Options that make a provided Redis client behave identically on every version of redis-py."""

from __future__ import annotations

import random
from typing import Any

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import AbstractBackoff
from redis.exceptions import ConnectionError, TimeoutError

SOCKET_TIMEOUT_SECONDS = 5


class _FullJitterBackoff(AbstractBackoff):
    def compute(self, failures: int) -> float:
        return min(1, random.random() * 0.01 * 2.0**failures)


def make_resend_options(retry_class: type) -> dict[str, Any]:
    """Return the retry options that redis-py 8 uses for `Redis(host, port)`.

    `retry_class` is redis-py's async or blocking `Retry` class.
    """
    # redis-py 5 retries only the errors in `retry_on_error`.
    return {
        "retry": retry_class(_FullJitterBackoff(), 10),
        "retry_on_error": [ConnectionError, TimeoutError],
    }


def skip_handshake(connection: Any) -> None:
    """Disable the `CLIENT SETINFO` commands that `connection` would send when it connects.

    Together with `protocol=2`, this ensures that only user commands are sent. No constructor
    argument does this in every version of redis-py.
    """
    connection.driver_info = connection.lib_name = connection.lib_version = None


def connect_redis(
    port: int, decode_responses: bool, *, resend: bool, has_limits: bool
) -> redis.asyncio.Redis:
    """Return a client of the Redis on the loopback port `port`.

    `resend` enables the retries of redis-py 8, and `has_limits` its socket timeout and pool size.
    """
    return redis.asyncio.Redis(
        host="127.0.0.1",
        port=port,
        decode_responses=decode_responses,
        protocol=2,
        socket_timeout=SOCKET_TIMEOUT_SECONDS if has_limits else None,
        max_connections=100 if has_limits else 2**31,
        **(make_resend_options(Retry) if resend else {"retry": None}),
    )
