"""An in-memory connection to a world's PostgreSQL database, where each statement is a step."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from retrylab.core.execution.termination import RunAborted
from retrylab.core.stores.sql_statement import parse_statement
from retrylab.sim.clients.pipe import Pipe
from retrylab.sim.connections import Connections
from retrylab.sim.postgres import wire
from retrylab.sim.postgres.requests import Request, RequestParser
from retrylab.sim.postgres.translator import MAINTENANCE_DATABASES, REAL_DATABASE_MESSAGE
from retrylab.sim.postgres.wire import Frontend, ServerError
from retrylab.sim.sql import scratch

if TYPE_CHECKING:
    from retrylab.sim.postgres.database import PostgresDatabase
    from retrylab.sim.postgres.session import PostgresSession

_CANCELLED_QUERY = wire.make_query(
    "DO $$ BEGIN RAISE query_canceled USING MESSAGE = 'canceling statement due to user request'; "
    "END $$"
)


def _list_databases() -> list[PostgresDatabase]:
    # The class is not imported, because a client can connect although psycopg is not installed.
    databases: list[Any] = scratch.get_databases()
    return [database for database in databases if hasattr(database, "open_session")]


class PostgresPipe(Pipe):
    """A pipe whose server end is a proxy for the scratch database that the client names."""

    def __init__(self, connections: Connections, protocol: asyncio.Protocol | None) -> None:
        super().__init__(connections, protocol)
        self._input = bytearray()
        self._parser = RequestParser()
        self._session: PostgresSession | None = None
        self._is_flushing = False
        self._is_dropped = False
        self._last_delivery_time = 0.0
        self._pending_delivery_count = 0

    def write(self, data: Any) -> None:
        self._input += data

    async def flush_writes(self) -> None:
        """Take the step of each complete statement that was written, and send it to the server."""
        if self._is_flushing:  # The earlier call will also process the new data.
            return
        self._is_flushing = True
        try:
            while not (self._session or self.is_closing()):
                packet = wire.pop_startup_packet(self._input)
                if packet is None:
                    return
                self._handle_startup_packet(*packet)
            while not self.is_closing() and (request := self._parser.pop_request(self._input)):
                await self._submit_request(request)
        finally:
            self._is_flushing = False

    def _handle_startup_packet(self, code: int, body: bytes) -> None:
        if code == wire.SSL_REQUEST:
            self.deliver_data(b"S")  # Accept it: the patches skip the client's TLS handshake.
        elif code == wire.GSS_REQUEST:
            self.deliver_data(b"N")
        elif code == wire.CANCEL_REQUEST:
            for database in _list_databases():
                for session in database.sessions:
                    if session.upstream.pid == int.from_bytes(body[:4]):
                        session.cancel_statement()
            self.close_from_server()
        else:
            self._open_session(wire.parse_startup_parameters(body))

    def _open_session(self, parameters: dict[str, str]) -> None:
        halt_run = self.schedule.termination.halt_run
        name = parameters.get("database") or parameters.get("user")
        database = next((item for item in _list_databases() if item.name == name), None)
        if name in MAINTENANCE_DATABASES and Connections.get_current_instance():
            database = next(iter(_list_databases()), None)
        if database is None:
            halt_run("unsupported", REAL_DATABASE_MESSAGE.format(name=name))
        if "replication" in parameters:
            halt_run("unsupported", "The simulator does not support replication connections.")
        try:
            self._session = database.open_session(parameters, self)
        except ServerError as error:
            if wire.parse_error_fields(error.response.body).get("C") == "53300":
                halt_run("unsupported", f"The PostgreSQL server refused a connection: {error}")
            self.send_reply(error.response.encode_frame(), 0, close=True)
        except OSError as error:
            halt_run("unsupported", f"Could not connect to the PostgreSQL server: {error}")
        else:
            greeting = self._session.upstream.greeting
            self.deliver_data(b"".join(message.encode_frame() for message in greeting))

    async def _submit_request(self, request: Request) -> None:
        session = self._session
        assert session
        if self._is_dropped:
            return
        if request.messages[-1].kind == Frontend.TERMINATE:
            return session.disconnect_client()
        if request.portal:
            try:
                request.execution = await session.begin_statement(
                    parse_statement(request.portal.statement.sql),
                    request.portal.decode_parameters(),
                    can_lose_reply=request.is_synchronizing,
                )
            except asyncio.CancelledError:
                # The client considers the statement sent, so it will wait for its cancellation.
                cancelled = [_CANCELLED_QUERY] if request.is_synchronizing else request.messages
                session.submit_request(Request(cancelled, request.described))
                raise
        if request.execution and request.execution.request_lost:
            self._is_dropped = True
            session.drop_connection()
        elif session in session.scheduler.sessions:
            session.submit_request(request)
        elif request.execution:
            result_text = "error: the server has closed the connection"
            request.execution.record_result(result_text, False, changed=False, failed=True)
        if self.schedule.termination.reason and session.scheduler.closed:
            raise RunAborted

    def send_reply(self, data: bytes, delay: float, *, close: bool = False) -> None:
        """Deliver `data` after `delay` seconds and after all earlier replies."""
        self._pending_delivery_count += 1
        if delay or self._pending_delivery_count > 1:
            self._last_delivery_time = max(self._last_delivery_time, self.loop.time() + delay)
            self.loop.schedule_at(self._last_delivery_time, self._deliver_reply, data, close)
        else:
            self._deliver_reply(data, close)

    def _deliver_reply(self, data: bytes, close: bool) -> None:
        self._pending_delivery_count -= 1
        self.deliver_data(data)
        if close:
            self.close_from_server()

    def close(self) -> None:
        super().close()
        if self._session:
            self._session.disconnect_client()
