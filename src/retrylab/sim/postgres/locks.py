"""Query the server for the lock that a session waits for, and detect deadlocks between sessions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from retrylab.sim.postgres.upstream import UpstreamConnection

_FIND_WAIT_SQL = """
    WITH locks AS MATERIALIZED (
        SELECT *, (locktype, database, relation, page, tuple, virtualxid, transactionid, classid,
            objid, objsubid)::text AS tag
        FROM pg_locks
    ), wait AS (SELECT * FROM locks WHERE pid = {pid} AND NOT granted)
    SELECT
        array_to_string(pg_blocking_pids({pid}) || pg_safe_snapshot_blocking_pids({pid}), ' '),
        (SELECT string_agg(pid::text, ' ') FROM locks
            WHERE granted AND tag IN (SELECT tag FROM wait)),
        (SELECT mode || ' on ' || CASE locktype
            WHEN 'transactionid' THEN 'transaction ' || transactionid
            WHEN 'virtualxid' THEN 'virtual transaction ' || virtualxid
            WHEN 'relation' THEN format('relation %s of database %s', relation, database)
            WHEN 'tuple' THEN format(
                'tuple (%s,%s) of relation %s of database %s', page, tuple, relation, database)
            WHEN 'advisory' THEN format(
                'advisory lock [%s,%s,%s,%s]', database, classid, objid, objsubid)
            ELSE tag END FROM wait)
"""


class LockWait(NamedTuple):
    lock: str
    """The lock, as a deadlock report names it. It is "" in a wait for a safe snapshot."""
    blocker_pids: frozenset[int]
    holder_pids: frozenset[int]
    """The blockers that hold the lock. The others are ahead in its queue."""


def find_lock_wait(control: UpstreamConnection, pid: int) -> LockWait | None:
    """Return the `LockWait` of the session `pid`, or None if no session blocks it."""
    sql = _FIND_WAIT_SQL.format(pid=pid)
    [[blockers, holders, lock]] = control.fetch_rows(sql)
    blocker_pids = frozenset(map(int, blockers.split()))
    if not blocker_pids:
        return None
    return LockWait(lock, blocker_pids, blocker_pids & set(map(int, holders.split())))


def find_cycle(edges: Mapping[int, frozenset[int]], pid: int) -> list[int]:
    """Return the PIDs on a shortest cycle of `edges` that starts at `pid`, or [] if none does."""
    paths = [[pid]]
    visited: set[int] = set()
    for path in paths:
        for blocker_pid in sorted(edges.get(path[-1], frozenset()) - visited):
            if blocker_pid == pid:
                return path
            visited.add(blocker_pid)
            paths.append([*path, blocker_pid])
    return []


def describe_deadlock(waits: Mapping[int, LockWait], cycle: list[int]) -> str:
    """Return the DETAIL field of the deadlock error for the PIDs in `cycle`."""
    return "\n".join(
        f"Process {pid} waits for {waits[pid].lock}; blocked by process {blocker_pid}."
        for pid, blocker_pid in zip(cycle, [*cycle[1:], cycle[0]], strict=True)
    )
