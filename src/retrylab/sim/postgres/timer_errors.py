"""Obtain the server's error for each timer by triggering it on a temporary connection."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from itertools import cycle

from retrylab.sim.postgres import timers, wire
from retrylab.sim.postgres.upstream import UpstreamConnection
from retrylab.sim.postgres.wire import Backend

_POLL_SECONDS = 0.001
_LOCK_SQL = "SELECT pg_advisory_lock(hashtext('retrylab'), {});"
_WAIT_SQL = {
    timers.STATEMENT: "SELECT pg_sleep(60)",
    timers.LOCK: _LOCK_SQL.format(2),
    timers.DEADLOCK: _LOCK_SQL.format(2),
    timers.IDLE_IN_TRANSACTION: "BEGIN",
    timers.IDLE_SESSION: "",
    timers.TRANSACTION: "BEGIN; SELECT pg_sleep(60)",
}


def trigger_timer_error(name: str, connect: Callable[[], UpstreamConnection]) -> dict[str, str]:
    """Return the fields of the error that the timer `name` raises on a connection of `connect`."""
    with closing(connect()) as waiter, closing(connect()) as holder:
        waiter.fetch_rows(_LOCK_SQL.format(1))
        holder.fetch_rows(_LOCK_SQL.format(2))
        # Any other role has to wait for the server's deadlock_timeout.
        can_set_timer = name != timers.DEADLOCK or waiter.settings["is_superuser"] == "on"
        set_timer_sql = f"SET {name} = 1;" if can_set_timer else ""
        waiter.send_messages(wire.make_query(set_timer_sql + _WAIT_SQL[name]))
        if name == timers.DEADLOCK:
            holder.send_messages(wire.make_query(set_timer_sql + _LOCK_SQL.format(1)))
        connections = cycle((waiter, holder))
        while True:
            reply = next(connections).receive_message(_POLL_SECONDS)
            if reply and reply.kind == Backend.ERROR:
                return wire.parse_error_fields(reply.body)
