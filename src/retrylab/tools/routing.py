"""Session-affinity routing for the load balancer."""

from __future__ import annotations

import asyncio
import hashlib
import json
import random
from contextlib import suppress
from weakref import WeakKeyDictionary

import httpx

from retrylab.tools.sessions import get_session_owner

_MAX_ROUTED_KEYS = 10_000

# Maps (host, idempotency key) to an instance. Each event loop has its own table, to isolate runs.
_routing_tables: WeakKeyDictionary[object, dict[tuple[str, str], str]] = WeakKeyDictionary()


def affinity(request: httpx.Request, names: list[str]) -> str:
    """Return the instance in `names` for `request`. Pass this as `route` to `world.serve`.

    A session's requests are routed to the instance that owns it, and requests with the same
    idempotency key are routed to the same instance. Other requests, and those whose instance is
    down, are routed to any instance.
    """
    session = request.url.path.partition("/sessions/")[2]
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        session = session or str(json.loads(request.content)["session"])
    owner = get_session_owner(session)
    if owner in names:
        return owner
    key = request.headers.get("Idempotency-Key")
    if not key:
        return random.choice(names)
    # Hashing alone would remap the key when an instance restarts or is added, and a retried
    # request would then open a second session there.
    table = _routing_tables.setdefault(asyncio.get_running_loop(), {})
    entry = request.url.host, key
    if table.get(entry) not in names:
        table[entry] = max(
            names, key=lambda name: hashlib.sha256(f"{name} {key}".encode()).digest()
        )
    if len(table) > _MAX_ROUTED_KEYS:
        del table[next(iter(table))]
    return table[entry]
