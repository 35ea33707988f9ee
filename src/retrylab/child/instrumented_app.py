"""An ASGI wrapper that makes each response a step, and records exceptions in the trace."""

from __future__ import annotations

from typing import Any

from retrylab.child.backend import ChildBackend
from retrylab.core.http.upstream import REQUEST_ID_HEADER
from retrylab.core.processes.process import App, Message, check_startup, report_error


class InstrumentedApp:
    """Reports the progress of each request that `app` handles to the parent."""

    def __init__(self, app: App, backend: ChildBackend) -> None:
        self._app, self._backend = app, backend

    async def __call__(self, scope: Message, receive: Any, send: Any) -> object:
        handle = self._handle_lifespan if scope["type"] == "lifespan" else self._handle_request
        return await handle(scope, receive, send)

    async def _handle_lifespan(self, scope: Message, receive: Any, send: Any) -> None:
        async def send_checked_message(message: Message) -> None:
            check_startup(message, self._backend)
            await send(message)

        await self._app(scope, receive, send_checked_message)

    async def _handle_request(self, scope: Message, receive: Any, send: Any) -> object:
        link = self._backend.link
        request_id = int(dict(scope["headers"])[REQUEST_ID_HEADER])
        scope["headers"] = [pair for pair in scope["headers"] if pair[0] != REQUEST_ID_HEADER]
        response_started = client_disconnected = False
        buffered_messages: list[Message] = []

        async def receive_buffered_message() -> Any:
            return buffered_messages.pop(0) if buffered_messages else await receive()

        async def report_message(message: Message) -> None:
            nonlocal response_started, client_disconnected
            if message["type"] == "http.response.start" and not response_started:
                response_started = True
                headers = [
                    (name, value)
                    for name, value in message.get("headers", [])
                    if type(name) is bytes and type(value) is bytes
                ]
                client_disconnected = await link.call_parent_async(
                    "start_response", request_id, message["status"], headers
                )
            elif message["type"] == "http.response.body" and client_disconnected:
                is_last = not message.get("more_body")
                link.notify_parent(
                    "write_body", request_id, bytes(message.get("body", b"")), is_last
                )

        async def report_and_send_message(message: Message) -> None:
            await report_message(message)
            await send(message)

        # This call blocks the loop, so that uvicorn cannot discard the body in the meantime.
        scope["scheme"], should_buffer_body = link.call_parent("begin_request", request_id)
        if should_buffer_body:  # The handler must be able to read it after the client disconnects.
            while not buffered_messages or buffered_messages[-1].get("more_body"):
                buffered_messages.append(await receive())
        returned = None
        try:
            returned = await self._app(scope, receive_buffered_message, report_and_send_message)
        except BaseException as error:
            report_error(error, self._backend)
            raise
        finally:
            if not response_started and returned is None:
                # Report the 500 response that uvicorn is about to send.
                await report_message({"type": "http.response.start", "status": 500})
                await report_message(
                    {"type": "http.response.body", "body": b"Internal Server Error"}
                )
            link.notify_parent("finish_request", request_id)
        return returned
