"""The timers of one session, and its calls of `pg_sleep`, in virtual time.

When a timer expires during a statement, the statement is cancelled on the server. The client then
receives the error that the server raises for that timer, with the cancellation's context.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from retrylab.sim.postgres import locks, timers, wire
from retrylab.sim.postgres.rewrite import TimerAssignment
from retrylab.sim.postgres.scheduler import ScheduledSession, SessionScheduler
from retrylab.sim.postgres.upstream import decode_rows
from retrylab.sim.postgres.wire import Backend, Message

# The SQLSTATEs of the notices from `functions.sql`, and its values of `expired_timer`.
_SLEEP_NOTICE, _SETTING_NOTICE, _CANCELLED_NOTICE = "RL001", "RL002", "RL003"
_TIMER_CODES = {timers.STATEMENT: 1, timers.LOCK: 2, timers.DEADLOCK: 3}
_QUERY_CANCELED = "57014"
_TIMER_SQLSTATES = (_QUERY_CANCELED, "55P03", "40P01")
_TIMER_ROUTINES = ("ProcessInterrupts", "DeadLockReport")
_SLEEP = "pg_sleep"
_MIN_REAL_SECONDS, _DEFAULT_REAL_SECONDS = 10, 60
_INTERNAL_NAME = "retrylab_show"


class SessionTimers:
    def __init__(
        self, session: ScheduledSession, scheduler: SessionScheduler, timeouts: dict[str, int]
    ) -> None:
        self._session, self._scheduler = session, scheduler
        self.is_cancelling = False
        self._initial_timeouts = timeouts
        """The value in milliseconds of each timer setting at the start of the session."""
        self._timeouts, self._committed_timeouts = dict(timeouts), dict(timeouts)
        self._has_changed_timeouts = False
        self._running_timers: dict[str, object] = {}
        self._awaited_lock = ""
        self._sleep: tuple[int, float] | None = None
        """The ID and the duration in seconds of the current `pg_sleep`."""
        self._expired_timer: str | None = None
        self._error_detail: dict[str, str] = {}
        self._real_seconds = 0.0

    @property
    def is_sleeping(self) -> bool:
        return self._sleep is not None

    # Settings

    def fetch_timeouts(self, is_synchronized: bool, in_transaction: bool) -> list[Message]:
        """Read the timer settings, which a commit or a rollback can also change.

        Return the notifications received during the query. The query takes no snapshot, and
        preserves the client's unnamed statement. Unless `is_synchronized`, it also preserves the
        client's implicit transaction.
        """
        if not self._has_changed_timeouts:
            return []
        upstream = self._session.upstream
        for timer in self._initial_timeouts:
            upstream.send_messages(*wire.make_named_query(_INTERNAL_NAME, f"SHOW retrylab.{timer}"))
        if is_synchronized:
            replies = upstream.exchange_messages(wire.SYNC)
        else:
            upstream.send_messages(wire.FLUSH)
            replies = []
            for _ in range(2 * len(self._initial_timeouts)):
                replies += upstream.receive_until(Backend.CLOSE_COMPLETE)
        for timer, [value] in zip(self._initial_timeouts, decode_rows(replies), strict=True):
            self._timeouts[timer] = timers.parse_milliseconds(value) or 0
        if not in_transaction:
            self._committed_timeouts = dict(self._timeouts)
        return [reply for reply in replies if reply.kind == Backend.NOTIFICATION]

    def roll_back_timeouts(self) -> None:
        self._timeouts = dict(self._committed_timeouts)

    def handle_notice(self, notice: Message) -> bool:
        """Handle `notice` if it comes from `functions.sql`, and return whether it does."""
        fields = wire.parse_error_fields(notice.body)
        sqlstate = fields.get("C")
        if sqlstate == _SLEEP_NOTICE:
            sleep_id, seconds = fields["M"].split()
            self._sleep = int(sleep_id), float(seconds)
        elif sqlstate == _SETTING_NOTICE:
            name, value = fields["M"].split()
            self._timeouts[name] = timers.parse_milliseconds(value) or 0
            self._has_changed_timeouts = True
        elif sqlstate == _CANCELLED_NOTICE:
            self.is_cancelling = False
        return sqlstate in (_SLEEP_NOTICE, _SETTING_NOTICE, _CANCELLED_NOTICE)

    # Starting and stopping

    def _start_timer(self, name: str, expire: Callable[[], object], seconds: float = 0) -> None:
        """Call `expire` after `seconds`, or after the setting `name`, unless that is 0."""
        seconds = seconds or self._timeouts.get(name, 0) / 1000
        if not seconds:
            return
        schedule, token = self._scheduler.schedule, object()
        self._running_timers[name] = token
        if name not in (timers.DEADLOCK, _SLEEP):
            schedule.injector.deadlines.add(seconds)

        def expire_if_running() -> None:
            if self._running_timers.get(name) is token:
                del self._running_timers[name]
                self._session.submit_action(expire)

        schedule.call_later(seconds, expire_if_running)

    def stop_timers(self) -> None:
        self._running_timers.clear()

    def start_statement(self, assignments: Sequence[TimerAssignment]) -> None:
        self._running_timers.pop(timers.IDLE_IN_TRANSACTION, None)
        self._running_timers.pop(timers.IDLE_SESSION, None)
        for name, milliseconds in assignments:
            initial = self._initial_timeouts.get(name, 0)
            self._timeouts[name] = initial if milliseconds is None else milliseconds
            self._has_changed_timeouts = True
        self._real_seconds = 0.0

    def start_wait_timers(self) -> None:
        """Start the statement's timers, including those of its current lock wait or `pg_sleep`.

        Virtual time advances only while the statement is blocked.
        """
        wait = self._session.lock_wait
        lock = wait.lock if wait else ""
        if lock != self._awaited_lock:
            self._awaited_lock = lock
            self._running_timers.pop(timers.LOCK, None)
            self._running_timers.pop(timers.DEADLOCK, None)
            if lock:
                self._start_timer(timers.LOCK, partial(self.cancel_statement, timers.LOCK))
                self._start_timer(timers.DEADLOCK, self._check_for_deadlock)
        if self._sleep and _SLEEP not in self._running_timers:
            self._start_timer(_SLEEP, self._end_sleep, self._sleep[1])
        if self._session.is_executing and timers.STATEMENT not in self._running_timers:
            self._start_timer(timers.STATEMENT, partial(self.cancel_statement, timers.STATEMENT))

    def finish_statement(self, in_transaction: bool) -> None:
        self.stop_timers()
        self._sleep = self._expired_timer = None
        self.is_cancelling = False
        if in_transaction and self._timeouts.get(timers.TRANSACTION):
            self._scheduler.stop_run(f"The simulator does not support {timers.TRANSACTION}.")

    def start_idle_timer(self, in_transaction: bool) -> None:
        name = timers.IDLE_IN_TRANSACTION if in_transaction else timers.IDLE_SESSION
        self._start_timer(name, partial(self._close_idle_session, name))

    def check_real_duration(self, elapsed_seconds: float) -> None:
        """Add `elapsed_seconds` to the statement's real duration, and end the run above the limit.

        The limit is the greater of `statement_timeout` and `_MIN_REAL_SECONDS`, or
        `_DEFAULT_REAL_SECONDS` if `statement_timeout` is disabled.
        """
        self._real_seconds += elapsed_seconds
        timeout = self._timeouts.get(timers.STATEMENT, 0) / 1000
        limit = max(timeout, _MIN_REAL_SECONDS) if timeout else _DEFAULT_REAL_SECONDS
        if self._real_seconds > limit:
            self._real_seconds = 0.0
            self._scheduler.stop_run(
                f"A statement computed for more than {limit:g} s. Computation takes no virtual "
                "time, so the clock does not advance and statement_timeout cannot expire."
            )
            self.cancel_statement()

    # Expiry

    def _end_sleep(self) -> None:
        if self._sleep:
            self._scheduler.set_sequences(expired_sleep=self._sleep[0])
            self._sleep = None

    def _close_idle_session(self, name: str) -> None:
        if not self._session.is_observer:
            error = wire.make_error(self._scheduler.storage.get_timer_error(name))
            self._session.close_session(error.encode_frame())

    def cancel_statement(self, timer: str = "") -> None:
        """Cancel the executing statement, because `timer` expired or the client requested it."""
        if self._session.is_executing:
            self._scheduler.set_sequences(expired_timer=_TIMER_CODES.get(timer, 0))
            self._scheduler.storage.server.cancel_statement(self._session.upstream.pid)
            self._expired_timer, self.is_cancelling = timer, True
            self._sleep, self._awaited_lock = None, ""
            for name in (_SLEEP, timers.LOCK, timers.DEADLOCK):
                self._running_timers.pop(name, None)

    def _check_for_deadlock(self) -> None:
        sessions, pid = self._scheduler.sessions, self._session.upstream.pid
        waits = {item.upstream.pid: item.lock_wait for item in sessions if item.lock_wait}
        cycle = locks.find_cycle({key: wait.holder_pids for key, wait in waits.items()}, pid)
        if cycle:
            self._error_detail = {"D": locks.describe_deadlock(waits, cycle)}
            self.cancel_statement(timers.DEADLOCK)
        elif locks.find_cycle({key: wait.blocker_pids for key, wait in waits.items()}, pid):
            self._scheduler.stop_run(
                "Sessions are in a deadlock that PostgreSQL resolves by reordering a lock's queue, "
                "which the simulator does not support."
            )

    def translate_error(self, error: Message) -> Message:
        """Return `error`, or the expired timer's error if `error` reports its cancellation."""
        fields = wire.parse_error_fields(error.body)
        timer, self._expired_timer = self._expired_timer, None
        self.is_cancelling, self._sleep = False, None
        if fields.get("C") not in _TIMER_SQLSTATES or fields.get("R") not in _TIMER_ROUTINES:
            return error
        if timer is None:
            self._scheduler.stop_run(
                f"PostgreSQL ended a statement in real time, not virtual time: {fields['M']}."
            )
        if not timer:
            return error
        fields |= self._scheduler.storage.get_timer_error(timer)
        return wire.make_error(fields | self._error_detail if timer == timers.DEADLOCK else fields)
