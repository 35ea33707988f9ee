"""The round-trip logic of a simulated Redis connection: steps, faults and trace events.

Two transports use it. `redis.py` passes replies to a provided client as Python objects, and
`redis_pipe.py` sends RESP bytes to a client that the user's code creates. They are separate
because their traces differ. A pipe delays every reply by `ROUND_TRIP_SECONDS` and records it as
the server sent it. A provided client waits that long after sending, so a pushed message or the
reply to a blocked read arrives at once, and it records the reply as the client decoded it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from fakeredis import FakeServer

from retrylab.core.execution.schedule import Schedule
from retrylab.core.processes.supervisor import ProcessInstance
from retrylab.core.stores.redis_command import RoundTrip
from retrylab.sim.patches.fakeredis import CorrectedSocket, restart_server

ROUND_TRIP_SECONDS = 0.002


class RedisSession:
    """The state of one connection: its current round trip, and the process that used it last."""

    def __init__(
        self, schedule: Schedule, server: FakeServer, close_socket: Callable[[], None]
    ) -> None:
        self._schedule, self._server = schedule, server
        self._close_socket = close_socket
        self._last_sender: ProcessInstance | None = None
        self._round_trip: RoundTrip | None = None
        """The current round trip, or None if the scenario sent the last commands."""
        self._pending_reply_count = 0
        self._has_changed_keys = False

    @property
    def is_reply_lost(self) -> bool:
        """Return whether a `drop-store-reply` fault was injected into the current round trip."""
        return self._round_trip is not None and self._round_trip.reply_lost

    @property
    def is_request_lost(self) -> bool:
        """Return whether a fault closes the connection before the current round trip executes."""
        return self._round_trip is not None and self._round_trip.request_lost

    def handle_server_restart(self, close_connection: Callable[[], None]) -> None:
        """Call `close_connection`, unless the connection is the scenario's, which has no faults."""
        if self._last_sender:
            close_connection()

    async def begin_round_trip(self, sender: ProcessInstance | None, packed: bytes) -> None:
        """Take the step for the RESP-encoded commands in `packed`.

        If `sender` is None, the scenario sends them, and they only count towards the step limit.
        """
        if sender is None:
            self._round_trip = None
            await self._schedule.count_step(packed)
        else:
            round_trip = RoundTrip(sender, packed)
            await round_trip.take_step()
            self._round_trip = round_trip
            self._pending_reply_count = len(round_trip.commands)
            if round_trip.restarts_store:
                restart_server(self._server)
        self.set_sender(sender)

    def set_sender(self, sender: ProcessInstance | None) -> None:
        """Close the server's socket when `sender` exits, unless another sender has used it since.

        Redis then discards the blocked read of the terminated process.
        """
        if sender is not self._last_sender:
            self._last_sender = sender
            if sender:
                sender.exit_callbacks.append(partial(self._handle_process_exit, sender))

    def _handle_process_exit(self, process: ProcessInstance) -> None:
        if process is self._last_sender:
            self._close_socket()

    @contextmanager
    def track_execution(self, socket: CorrectedSocket) -> Iterator[None]:
        """Apply a `lose-write` fault to the commands that the `with` block executes on `socket`.

        Also record whether they change a key, and end the run if fakeredis does not support them.
        """

        def record_change() -> None:
            self._has_changed_keys = True

        self._has_changed_keys = False
        socket.drops_next_write = self._round_trip is not None and self._round_trip.write_lost
        database = socket._db
        database.add_change_callback(record_change)
        try:
            yield
        finally:
            database.remove_change_callback(record_change)
        if socket.unsupported_feature:
            self._schedule.termination.halt_run(
                "unsupported",
                f"The simulator's Redis does not support {socket.unsupported_feature}. "
                "Run this scenario against a real Redis server, with retrylab.live.run.",
            )

    def count_reply(self) -> RoundTrip | None:
        """Count one reply. Return the current round trip if this is its last reply, else None."""
        self._pending_reply_count -= 1
        return self._round_trip if self._pending_reply_count == 0 else None

    def record_reply(self, round_trip: RoundTrip, reply: object) -> None:
        """Record `reply` in the trace as the result of `round_trip`."""
        round_trip.record_reply(reply, self._has_changed_keys)
