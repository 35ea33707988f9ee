"""A pool of workers that run `consume_safely`, with checks of each job's final state."""

from __future__ import annotations

import asyncio
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import httpx
import redis.exceptions

from retrylab.core.processes.job import Job
from retrylab.core.processes.process import Process
from retrylab.core.results import DeferredViolation
from retrylab.core.trace import (
    Event,
    RedisEvent,
    Violation,
    filter_events,
    format_count,
    format_duration,
)
from retrylab.core.world import World
from retrylab.course.kit.providers import act, open_provider
from retrylab.course.kit.rules import (
    RuleMonitor,
    at_most_once,
    find_redis_write,
    format_times,
    get_exit_location,
    record_exception_note,
    record_note,
)
from retrylab.course.kit.waits import MINUTE
from retrylab.grading.exercises.exercise import Load

# Order names that make `handle` fail. Any other order is refunded.
FLAKY_ORDER = "flaky"
"""`handle` raises before the refund on attempt 1, raises after it on attempt 2, then succeeds."""
FAILING_ORDER = "failing"
"""`handle` always raises."""
CRASH_LOOP_ORDER = "deadly"
"""`handle` kills the worker on every attempt, and the worker restarts."""
PERMANENT_CRASH_ORDER = "fatal"
"""`handle` kills the worker on the first attempt, and that worker does not restart."""

_DELIVERY_COMMAND = re.compile("XREADGROUP|XAUTOCLAIM|XCLAIM")
_ENTRY_ID = re.compile(r"\d+-\d+")
_find_dead_letter = partial(find_redis_write, "jobs:dead")

_ERRORS = (
    RuntimeError,
    TimeoutError,
    KeyError,
    httpx.ConnectError,
    redis.exceptions.ConnectionError,
    ValueError,
    Exception,
)


def _make_job_fields(order: str) -> dict[str, str]:
    return {"order": order, "cents": "4200", "note": "", "to": 'Zoë, "flat": 2'}


def _parse_entry_id(entry_id: str) -> list[int]:
    return [int(part) for part in entry_id.split("-")]


class Attempt(NamedTuple):
    """One call of `handle`."""

    time: float
    delivery: Event | None
    """The command with which the worker read or claimed the job."""


@dataclass(frozen=True)
class _StreamSnapshot:
    """An atomic snapshot of the unread orders, the pending orders and the dead letters."""

    unread: list[Any]
    pending: list[Any]
    dead: list[dict[str, str]]


class WorkerPool:
    """Runs the answer in worker processes. Each job takes `seconds`, including its refund."""

    def __init__(self, world: World, load: Load, seconds: float) -> None:
        self.world, self._load, self._seconds = world, load, seconds
        self.monitor = RuleMonitor()
        self._workers: dict[str, Job[None]] = {}
        self._job_counts: Counter[str] = Counter()
        self._orders_by_entry_id: dict[str, str] = {}
        self.attempts: defaultdict[str, list[Attempt]] = defaultdict(list)
        """The calls of `handle` for each order."""
        self._orders_by_key: dict[str, str] = {}
        self._completed_keys: set[str] = set()
        self._error_count = 0

    async def create_provider_and_group(self) -> None:
        open_provider(self.world)
        await self.world.redis.xgroup_create("jobs", "workers", id="0", mkstream=True)

    def start_workers(self, worker_count: int = 1) -> None:
        for _ in range(worker_count):
            name = f"worker-{len(self._workers) + 1}"
            self._workers[name] = self.world.spawn(name, self._run_worker)

    async def add_jobs(self, *orders: str) -> None:
        """Add one job per item of `orders` to the stream, all within the same millisecond."""
        self._job_counts.update(orders)
        pipeline: Any = self.world.redis.pipeline()
        for order in orders:
            pipeline.xadd("jobs", _make_job_fields(order))
        self._orders_by_entry_id.update(zip(await pipeline.execute(), orders, strict=True))

    def get_last_delivery(self, order: str) -> Event | None:
        return self.attempts[order][-1].delivery if self.attempts[order] else None

    def _find_delivery(self, lane: str) -> Event | None:
        """Return the last command on `lane` that reads or claims jobs."""
        for event in reversed(self.world.trace):
            if event.lane == lane and _DELIVERY_COMMAND.match(event.text):
                return event
        return None

    def _find_acknowledgement(self, order: str) -> Event | None:
        """Return the first command that acknowledges a job for `order`."""
        for event in filter_events(self.world.trace, RedisEvent):
            entry_ids = _ENTRY_ID.findall(event.text.partition("XACK")[2])
            if order in map(self._orders_by_entry_id.get, entry_ids):
                return event
        return None

    def get_refunds(self, order: str) -> list[Event]:
        return [effect for effect in self.world.effects() if effect["order"] == order]

    async def _run_worker(self, process: Process) -> None:
        name = f"{process.name}.{self._workers[process.name].starts}"
        try:
            call = self._load()(process.redis, name, partial(self._handle_job, process))
            frame = getattr(call, "cr_frame", None)
            await call
        except Exception as error:
            note_event = record_exception_note(self.world, process, error)
            violation = Violation(
                f"Your worker stopped with {type(error).__name__}: {error}", note_event
            )
            await self.monitor.report_violation(violation.with_traceback(error.__traceback__))
        note_event = record_note(self.world, process, "returns")
        note_event.where = get_exit_location(frame)
        message = "Your worker returned. It must keep waiting for jobs indefinitely."
        await self.monitor.report_violation(Violation(message, at=note_event))

    async def _handle_job(self, process: Process, key: Any, fields: Any) -> None:
        record_call = partial(record_note, self.world, process, f"calls handle({key!r:.40}, …)")
        async with self.monitor.catch_violations(record_call):
            assert (
                isinstance(key, str) and key and fields in map(_make_job_fields, self._job_counts)
            ), (
                "handle must be called with a non-empty string key and a job's fields, got "
                f"{key!r:.80} and {fields!r:.200}."
            )
            order = fields["order"]
            first_order = self._orders_by_key.setdefault(key, order)
            assert first_order == order, (
                f"Jobs {first_order} and {order} both got the key {key!r:.80}, so only one can "
                "take effect. Entry ids are unique, even for jobs added in the same millisecond."
            )
        self.attempts[order].append(Attempt(self.world.now, self._find_delivery(process.name)))
        attempt_count = len(self.attempts[order])
        if order == CRASH_LOOP_ORDER or (order == PERMANENT_CRASH_ORDER and attempt_count == 1):
            process.note(f"begins the {order} job")
            self._workers[process.name].kill(restart=order == CRASH_LOOP_ORDER)
            await asyncio.Future()
        await asyncio.sleep(max(0, self._seconds - 0.05))
        if order != FAILING_ORDER and (order, attempt_count) != (FLAKY_ORDER, 1):
            await act(process, "refund", key, order=order)
            async with self.monitor.catch_violations():
                advice = "two deliveries of the job used different keys"
                description = f"Job {order} was done"
                at_most_once(
                    self.get_refunds(order), description, advice, intents=self._job_counts[order]
                )
        if order == FAILING_ORDER or (order == FLAKY_ORDER and attempt_count <= 2):
            error = _ERRORS[self._error_count % len(_ERRORS)]
            self._error_count += 1
            process.note(f"handle raises {error.__name__} for the {order} job")
            raise error(f"handle failed for the {order} job")
        self._completed_keys.add(key)

    async def wait_and_check_jobs(self) -> None:
        """Wait up to ten minutes for the jobs to finish, then check each job's final state."""
        deadline = self.world.now + 10 * MINUTE
        while self.world.now < deadline and not await self._is_stream_drained():
            await asyncio.sleep(min(4, deadline - self.world.now))
        if self.world.now < deadline:
            await self.world.settle()
        streams = await self._read_streams()
        for order in self._job_counts:
            dead = [letter for letter in streams.dead if letter.get("order") == order]
            if order in (FAILING_ORDER, CRASH_LOOP_ORDER):
                self._assert_job_dead_lettered(order, dead, streams)
            else:
                self._assert_job_completed(order, dead, streams)
        assert not streams.pending and not streams.unread, (
            "All jobs were processed, but some were not acknowledged."
        )

    async def _is_stream_drained(self) -> bool:
        # An empty consumer group is not enough: an answer may store a job elsewhere between
        # attempts.
        streams = await self._read_streams()
        finished_count = len(self._completed_keys) + len(streams.dead)
        return finished_count >= self._job_counts.total() and not (
            streams.unread or streams.pending
        )

    async def _read_streams(self) -> _StreamSnapshot:
        # Without a transaction, a job could move from unread to pending and be seen as neither.
        pipeline: Any = self.world.redis.pipeline(transaction=True)
        pipeline.xinfo_groups("jobs").xpending_range("jobs", "workers", "-", "+", 1000)
        groups, pending, jobs, dead = await pipeline.xrange("jobs").xrange("jobs:dead").execute()
        (last_delivered_id,) = [
            group["last-delivered-id"] for group in groups if group["name"] == "workers"
        ]
        orders = {entry_id: fields.get("order") for entry_id, fields in jobs}
        last_delivered = _parse_entry_id(last_delivered_id)
        unread_ids = [entry_id for entry_id in orders if _parse_entry_id(entry_id) > last_delivered]
        return _StreamSnapshot(
            unread=[orders[entry_id] for entry_id in unread_ids],
            pending=[orders.get(entry["message_id"]) for entry in pending],
            dead=[fields for _, fields in dead],
        )

    def _assert_job_dead_lettered(
        self, order: str, dead: list[dict[str, str]], streams: _StreamSnapshot
    ) -> None:
        job_count, attempt_count = self._job_counts[order], len(self.attempts[order])
        if not dead and any("order" not in letter for letter in streams.dead):
            message = "The dead letter lacks the job's fields. Add them unchanged."
            raise DeferredViolation(message, _find_dead_letter)
        if len(dead) != job_count:
            if len(dead) < job_count and attempt_count > 5 * job_count:
                advice = "Check times_delivered before you call handle, and stop above a limit."
            elif len(dead) < job_count and order in streams.pending:
                advice = f"After {format_duration(10 * MINUTE)} it is still pending."
            else:
                advice = "After the last attempt, add the dead letter and XACK in one atomic step."
            description = "always fails" if order == FAILING_ORDER else "kills its worker"
            added = f", added {format_times(job_count)}," if job_count > 1 else ""
            message = (
                f"A job that {description}{added} was passed to handle "
                f"{format_times(attempt_count)} and is in jobs:dead "
                f"{format_count(len(dead), 'time')}, not {format_times(job_count)}. {advice}"
            )
            if len(dead) > job_count:
                raise DeferredViolation(message, _find_dead_letter)
            event = self._find_acknowledgement(order) or self.get_last_delivery(order)
            raise Violation(message, event)
        for letter in dead:
            missing_fields = [name for name, _ in _make_job_fields(order).items() - letter.items()]
            if missing_fields:
                message = f"The dead letter lacks the job's {', '.join(sorted(missing_fields))}."
                raise DeferredViolation(message, _find_dead_letter)

    def _assert_job_completed(
        self, order: str, dead: list[dict[str, str]], streams: _StreamSnapshot
    ) -> None:
        job_count = self._job_counts[order]
        attempt_count = len(self.attempts[order])
        refund_count = len(self.get_refunds(order))
        if dead:
            if CRASH_LOOP_ORDER in self._job_counts:
                advice = (
                    "Each claim in the same batch as the job that kills its worker counted as a "
                    "delivery."
                )
            else:
                advice = "A crash counts as a delivery too, so allow at least three."
            index = streams.dead.index(dead[0]) - len(streams.dead)
            raise DeferredViolation(
                f"Job {order} could have succeeded, but became a dead letter after being passed "
                f"to handle {format_times(attempt_count)}. {advice}",
                partial(_find_dead_letter, index=index),
            )
        if refund_count == job_count:
            return
        if order in streams.unread:
            advice = "No worker read it."
        elif order in streams.pending:
            advice = "It is still pending, and no worker reclaimed it."
        elif refund_count and attempt_count >= job_count:
            raise Violation(
                f"Of {job_count} jobs with equal fields only {refund_count} took effect, as they "
                "shared a key. Entry ids are unique, even for jobs added in the same millisecond.",
                at=self.get_last_delivery(order),
            )
        else:
            advice = "It was acknowledged too early, before handle succeeded."
        raise Violation(
            f"Job {order} was never completed. {advice}", self._find_acknowledgement(order)
        )
