"""HTTP conformance cases, called rows. A row defines the handler's actions and the caller.

A standalone uvicorn process also imports this module, so it must not import retrylab.
"""

import asyncio
import io
import os
import signal
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from time import time

import httpx
from starlette.responses import JSONResponse, StreamingResponse

TIMEOUT_SECONDS = 60
SHORT_TIMEOUT_SECONDS = 0.2

# Handler actions. An action is an ASGI message to send, or an async function of a `Handler`.


def make_head(status=200, **headers):
    """Return an `http.response.start` message. Underscores in header names become hyphens."""
    raw_headers = [
        (name.replace("_", "-").encode(), str(value).encode()) for name, value in headers.items()
    ]
    return {"type": "http.response.start", "status": status, "headers": raw_headers}


def make_raw_head(*headers):
    """Return an `http.response.start` message with status 200 and unencoded `headers`."""
    return {"type": "http.response.start", "status": 200, "headers": list(headers)}


def make_chunk(data):
    return {"type": "http.response.body", "body": data, "more_body": True}


def make_last_chunk(data=b""):
    return {"type": "http.response.body", "body": data}


OK_RESPONSE = (make_head(content_length=2), make_last_chunk(b"ok"))


@dataclass
class Handler:
    """The state of one ASGI request. Each method is an action that a row can list."""

    scope: dict
    receive: object
    send: object
    fault_step: object
    released: asyncio.Event

    async def read_body(self):
        """Return the request body, its length if it has 100 bytes or more, or "disconnect"."""
        body = b""
        while (message := await self.receive())["type"] == "http.request":
            body += message["body"]
            if not message["more_body"]:
                return body.decode() if len(body) < 100 else len(body)
        return "disconnect"

    async def is_body_split(self):
        """Return whether the request body arrives complete, and in more than one message."""
        first_message = await self.receive()
        return first_message["more_body"] and await self.read_body() != "disconnect"

    async def receive_message_type(self):
        return (await self.receive())["type"]

    async def describe_request(self):
        names = ["method", "path", "raw_path", "query_string", "http_version", "root_path"]
        headers = [pair for pair in self.scope["headers"] if pair[0] != b"host"]
        return repr([*(self.scope[name] for name in names), headers])

    async def sleep_briefly(self):
        await asyncio.sleep(0.05)

    async def wait_for_release(self):
        """Block until the caller has finished and the test requests the handler's log."""
        await self.released.wait()
        await self.sleep_briefly()

    async def inject_fault(self):
        await self.fault_step()
        await self.sleep_briefly()

    async def raise_error(self):
        raise ValueError("broken")

    async def return_response(self):
        raise HandlerReturn(JSONResponse({}))

    async def raise_cancelled(self):
        raise asyncio.CancelledError

    async def stream_forever(self):
        async def generate_ticks():
            while True:
                yield b"tick"
                await self.sleep_briefly()

        await StreamingResponse(generate_ticks())(self.scope, self.receive, self.send)
        return "stopped"

    async def send_redirect(self, status):
        if self.scope["query_string"]:
            return self.scope["method"], await self.read_body()
        await self.read_body()
        await self.send(make_head(status, location="?again", content_length=0))
        await self.send(make_last_chunk())
        raise HandlerReturn


class HandlerReturn(Exception):
    """Raised by an action to make the ASGI app return, with `args[0]` as the value if given."""


read_body = Handler.read_body
receive_message_type = Handler.receive_message_type
describe_request = Handler.describe_request
sleep_briefly = Handler.sleep_briefly
wait_for_release = Handler.wait_for_release
inject_fault = Handler.inject_fault
raise_error = Handler.raise_error


def make_app(fault_step):
    """Return an ASGI app that serves every row. `inject_fault` awaits `fault_step(row_index)`.

    `/N` runs the actions of the row at index N. `/N/log` releases that handler and returns its
    log: the actions' results, followed by the name of any exception.
    """
    released = defaultdict(asyncio.Event)
    finished = defaultdict(asyncio.Event)
    logs = {}
    rows = list(ROWS.values())

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        index = int(scope["path"].split("/")[1])
        if scope["path"].endswith("/log"):
            released[index].set()
            if index in logs or scope["query_string"]:
                await finished[index].wait()
            return await JSONResponse(logs.get(index))(scope, receive, send)
        log = logs[index] = []
        finished[index].clear()
        handler = Handler(scope, receive, send, partial(fault_step, index), released[index])
        try:
            for action in rows[index].actions:
                if isinstance(action, dict):
                    result = await send(action)
                else:
                    result = await action(handler)
                if result is not None:
                    log.append(result)
        except HandlerReturn as early_return:
            return early_return.args[0] if early_return.args else None
        except BaseException as error:
            log.append(type(error).__name__)
            raise
        finally:
            finished[index].set()

    return app


def make_uvicorn_app():
    """Return the app for standalone uvicorn, which injects faults by signalling its own process."""

    async def send_fault_signal(row_index):
        fault = list(ROWS.values())[row_index].fault
        os.kill(os.getpid(), signal.SIGKILL if fault == "crash" else signal.SIGSTOP)

    return make_app(send_fault_signal)


# Callers: async functions of `(server, url)`, where `server` is a `UvicornServer` or a
# `WorldServer`.


def format_error_class(error):
    """Return the top-level package and the class of `error`, such as "httpx.ReadError"."""
    error_class = type(error)
    package = error_class.__module__.partition(".")[0]
    return f"{package}.{error_class.__name__}"


def strip_date_value(headers):
    """Return the `(name, value)` pairs of `headers`, but only the name of the `date` header."""
    return [name if name.lower() == "date" else (name, value) for name, value in headers]


def resolve_options(options):
    """Return `options` with each callable replaced by its result, since a stream is single-use."""
    return {name: value() if callable(value) else value for name, value in options.items()}


async def observe_request(client, url, method="POST", **options):
    """Send a request and return the status, headers and body, as far as they were received.

    If the request raises, the list ends with the error's class and its message. The message is
    empty except for a protocol error.
    """
    head = []
    body = b""
    try:
        async with client.stream(method, url, **options) as response:
            head = [response.status_code, strip_date_value(response.headers.multi_items())]
            async for chunk in response.aiter_raw():
                body += chunk
    except Exception as error:
        message = str(error) if "Protocol" in type(error).__name__ else ""
        return [*head, body, format_error_class(error), message]
    return [*head, body]


def make_caller(method="POST", suffix="", **options):
    """Return a caller that sends one request, with httpx `options`, to its URL plus `suffix`."""

    async def send_request(server, url):
        return await observe_request(
            server.client, url + suffix, method, **resolve_options(options)
        )

    return send_request


def make_stream_factory(*chunks):
    """Return an async generator function that yields `chunks`, and raises any exception in them."""

    async def generate_chunks():
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    return generate_chunks


send_and_time_out = make_caller(
    content=b"order", timeout=httpx.Timeout(TIMEOUT_SECONDS, read=SHORT_TIMEOUT_SECONDS)
)


async def wait_for_pending_io():
    """Sleep for 0.5 s in 25 steps, so that the event loop polls often even under CPU load."""
    for _ in range(25):
        await asyncio.sleep(0.02)


async def cancel_request(server, url):
    request_task = asyncio.ensure_future(server.client.post(url, content=b"order"))
    await wait_for_pending_io()
    request_task.cancel()
    with suppress(asyncio.CancelledError):
        await request_task


async def close_response_early(server, url):
    async with server.client.stream("POST", url, content=b"order") as response:
        return response.status_code


async def send_twice(server, url):
    return [await observe_request(server.client, url), await observe_request(server.client, url)]


async def resend_streamed_request(server, url):
    request = server.client.build_request("POST", url, content=make_stream_factory(b"a", b"b")())
    await server.client.send(request)
    with suppress(httpx.StreamConsumed):
        return (await server.client.send(request)).status_code


async def is_date_current(server, url):
    response = await server.client.get(url)
    date = parsedate_to_datetime(response.headers["date"])
    return abs(date.timestamp() - time()) < TIMEOUT_SECONDS


async def upload_stream(server, url):
    """Send a streamed body, and return the result and the number of bytes read from the stream."""
    source = io.BytesIO(b"quarterly figures")

    async def generate_chunks():
        while chunk := source.read(4):
            yield chunk

    return await observe_request(server.client, url, content=generate_chunks()), source.tell()


def make_caller_after_kill(caller):
    async def call_after_kill(server, url):
        await server.kill_server()
        return await caller(server, url)

    return call_after_kill


async def send_across_restart(server, url):
    first_result = await observe_request(server.client, url)
    await server.restart_server()
    return first_result, await observe_request(server.client, url)


async def time_out_during_stall(server, url):
    result = await send_and_time_out(server, url)
    await server.wait_until_stalled()
    await server.end_stall()
    return result


def make_caller_during_stall(caller):
    """Return a caller that stalls the server with a first request, and then runs `caller`."""

    async def call_during_stall(server, url):
        await send_and_time_out(server, url + "?stall")
        await server.wait_until_stalled()
        return await caller(server, url)

    return call_during_stall


async def stall_if_requested(handler):
    if handler.scope["query_string"]:
        await handler.fault_step()
        await asyncio.Event().wait()


async def kill_during_request(server, url):
    request_task = asyncio.ensure_future(observe_request(server.client, url, content=b"order"))
    await wait_for_pending_io()
    await server.kill_server()
    return await request_task


@dataclass
class Row:
    """One conformance case: the handler's `actions`, and the `caller` that sends the requests."""

    actions: tuple
    caller: object = make_caller()
    fault: str | None = None
    """Either "crash" or "stall" for `inject_fault`, or "kill" if `caller` kills the server."""
    starts_handler: bool = True
    """Whether the request starts the handler. If so, the log request waits for it to finish."""


def make_header_row(name, value):
    return Row(
        (describe_request, *OK_RESPONSE), make_caller(headers=[(name, value)]), starts_handler=False
    )


def make_length_row(declared_length, content, *actions):
    caller = make_caller(headers={"content-length": declared_length}, content=content)
    return Row(actions or (read_body, *OK_RESPONSE), caller)


STREAM_START = (make_head(), make_chunk(b"one"))
LARGE_BODY = b"x" * 2_000_000

ROWS = {
    # The request's ASGI scope and the response's headers
    "a request with a JSON body": Row(
        (describe_request, read_body, *OK_RESPONSE), make_caller(json={"cents": 1})
    ),
    "no body": Row((describe_request, read_body, *OK_RESPONSE), make_caller("GET")),
    "an escaped path": Row(
        (describe_request, *OK_RESPONSE), make_caller("GET", "/caf%C3%A9/a%2Fb c?q=%20&q=é#top")
    ),
    "a duplicate request header": Row(
        (describe_request, *OK_RESPONSE), make_caller(headers=[("X-A", "1"), ("x-a", "2")])
    ),
    "a streamed request": Row(
        (describe_request, read_body, *OK_RESPONSE),
        make_caller(content=make_stream_factory(b"a", b"", b"b")),
    ),
    "a large request arrives in several messages": Row(
        (Handler.is_body_split, *OK_RESPONSE), make_caller(content=LARGE_BODY)
    ),
    "a streamed response": Row(
        (*STREAM_START, sleep_briefly, make_chunk(b""), make_chunk(b"two"), make_last_chunk())
    ),
    "the date header": Row(OK_RESPONSE, is_date_current),
    "the app sets the date and server headers": Row(
        (make_head(server="mine", date="today"), make_last_chunk())
    ),
    "cookies": Row(
        (make_raw_head((b"set-cookie", b"a=1"), (b"Set-Cookie", b"b=2")), make_last_chunk())
    ),
    "a keep-alive connection is reused": Row(OK_RESPONSE, send_twice),
    "the server closes the connection": Row(
        (make_head(connection="close"), make_last_chunk(b"ok")), send_twice
    ),
    "the caller closes the connection": Row(
        OK_RESPONSE, make_caller(headers={"connection": "close"})
    ),
    "Expect: 100-continue": Row(
        (describe_request, read_body, *OK_RESPONSE),
        make_caller(headers={"expect": "100-continue"}, content=b"a"),
    ),
    # Responses that must not have a body
    "HEAD": Row(OK_RESPONSE, make_caller("HEAD")),
    "HEAD of a stream": Row(
        (*STREAM_START, wait_for_release, make_last_chunk()), make_caller("HEAD")
    ),
    "204": Row((make_head(204), make_last_chunk())),
    "204 with a body": Row((make_head(204), make_last_chunk(b"{}"))),
    "204 with a body and its length": Row(
        (make_head(204, content_length=2), make_last_chunk(b"{}"))
    ),
    "304 with a length": Row((make_head(304, content_length=2), make_last_chunk())),
    "304 with a body": Row((make_head(304), make_last_chunk(b"{}"))),
    # Content-Length
    "a response longer than its Content-Length": Row(
        (make_head(content_length=2), make_last_chunk(b"long"))
    ),
    "a response shorter than its Content-Length": Row(
        (make_head(content_length=9), make_last_chunk(b"short"))
    ),
    "a streamed response exceeds its Content-Length": Row(
        (make_head(content_length=3), make_chunk(b"one"), make_last_chunk(b"!"))
    ),
    "Content-Length is reached before the last message": Row(
        (make_head(content_length=3), make_chunk(b"one"), wait_for_release, make_last_chunk())
    ),
    "a response with a non-numeric Content-Length": Row(
        (make_head(content_length="two"), make_last_chunk(b"ok"))
    ),
    "a response with two Content-Length headers": Row(
        (
            make_raw_head((b"content-length", b"2"), (b"content-length", b"3")),
            make_last_chunk(b"ok"),
        )
    ),
    "a chunked response with a Content-Length": Row(
        (make_head(content_length=1, transfer_encoding="chunked"), make_last_chunk(b"ok"))
    ),
    "a request longer than its Content-Length": make_length_row("2", b"long"),
    "a request shorter than its Content-Length": make_length_row("9", b"short"),
    "a truncated request whose body is not read": make_length_row(
        "9", b"short", wait_for_release, *OK_RESPONSE
    ),
    "a request with a non-numeric Content-Length": make_header_row("content-length", "two"),
    "a request whose stream fails": Row(
        (read_body, *OK_RESPONSE), make_caller(content=make_stream_factory(b"a", OSError()))
    ),
    # Headers
    "a request header value ends in a newline": make_header_row("idempotency-key", "order-7\n"),
    "a request header value ends in a space": make_header_row("idempotency-key", "order: "),
    "a request header value begins with a space": make_header_row("idempotency-key", " order"),
    "a request header value contains CRLF": make_header_row("idempotency-key", "a\r\nx-admin: 1"),
    "a request header value contains NUL": make_header_row("idempotency-key", "a\0b"),
    "a request header value is empty": make_header_row("idempotency-key", ""),
    "a request header value is not ASCII": make_header_row(b"idempotency-key", "é".encode()),
    "a request header name contains a space": make_header_row("idempotency key", "a"),
    "a request header name is empty": make_header_row("", "a"),
    "a request's transfer-encoding is unknown": make_header_row("transfer-encoding", "gzip"),
    "a request with two Host headers": Row(
        OK_RESPONSE, make_caller(headers=[("host", "a"), ("host", "b")]), starts_handler=False
    ),
    "a method with a space": Row(OK_RESPONSE, make_caller("GET IT"), starts_handler=False),
    "a response header value ends in a newline": Row((make_head(x_id="7\n"), make_last_chunk())),
    "a response header value ends in a space": Row((make_head(x_id="7 "), make_last_chunk())),
    "a response header value is not ASCII": Row((make_head(x_id="é"), make_last_chunk())),
    "a response header name contains a colon": Row(
        (make_raw_head((b"x:id", b"7")), make_last_chunk())
    ),
    "a response header is str": Row((make_raw_head(("x-id", "7")), make_last_chunk())),
    "a response header is a list": Row((make_raw_head([b"x-id", b"7"]), make_last_chunk())),
    "a response header value is a number": Row((make_raw_head((b"x-id", 7)), make_last_chunk())),
    # Handler errors
    "an exception before the response": Row((raise_error,), send_twice),
    "an exception in a HEAD request": Row((raise_error,), make_caller("HEAD")),
    "an exception after the headers": Row((make_head(), raise_error)),
    "an exception in a stream": Row((*STREAM_START, raise_error)),
    "an exception before Content-Length is reached": Row(
        (make_head(content_length=9), make_chunk(b"one"), raise_error)
    ),
    "an exception after the response": Row((*OK_RESPONSE, raise_error)),
    "the handler is cancelled": Row((Handler.raise_cancelled,)),
    "the handler returns without a response": Row(()),
    "the handler returns an unsent response": Row((Handler.return_response,)),
    "the handler returns in a stream": Row(STREAM_START),
    "a body before the headers": Row((make_last_chunk(b"ok"),)),
    "headers twice": Row((make_head(), make_head())),
    "a body after the end": Row((*OK_RESPONSE, make_last_chunk(b"more"))),
    "a response body is str": Row((make_head(), make_last_chunk("ok"))),
    "status 102": Row((make_head(102), make_last_chunk())),
    "status 599": Row((make_head(599), make_last_chunk())),
    "status 600": Row((make_head(600), make_last_chunk())),
    # Redirects
    **{
        f"a followed {status}": Row(
            (partial(Handler.send_redirect, status=status), *OK_RESPONSE),
            make_caller(content=b"order", follow_redirects=True),
        )
        for status in (302, 303, 307, 308)
    },
    "a redirect that is not followed": Row((partial(Handler.send_redirect, status=307),)),
    "a followed 307 cannot send a stream again": Row(
        (make_head(307, location="?again", content_length=0), make_last_chunk()),
        make_caller(content=make_stream_factory(b"a"), follow_redirects=True),
    ),
    "a streamed request cannot be sent twice": Row(OK_RESPONSE, resend_streamed_request),
    # Client disconnects
    "the handler outlives a timeout": Row(
        (read_body, wait_for_release, *OK_RESPONSE, describe_request), send_and_time_out
    ),
    "a timeout, with the body unread": Row(
        (wait_for_release, read_body, *OK_RESPONSE), send_and_time_out
    ),
    "a cancellation, with the body unread": Row(
        (wait_for_release, read_body, *OK_RESPONSE), cancel_request
    ),
    "an early close, with the body unread": Row(
        (*STREAM_START, wait_for_release, read_body, make_last_chunk()), close_response_early
    ),
    "receive reports a disconnect after a timeout": Row(
        (read_body, receive_message_type), send_and_time_out
    ),
    "a timeout in a stream": Row(
        (*STREAM_START, wait_for_release, make_last_chunk()),
        make_caller(timeout=httpx.Timeout(TIMEOUT_SECONDS, read=3)),
    ),
    "Starlette stops a stream after a disconnect": Row(
        (Handler.stream_forever,), close_response_early
    ),
    "an invalid response after a disconnect": Row(
        (wait_for_release, make_head(content_length=1), make_last_chunk(b"long")), send_and_time_out
    ),
    "the request body is discarded after the response": Row(
        (*OK_RESPONSE, read_body), make_caller(content=b"order")
    ),
    "reaching Content-Length is not a disconnect": Row(
        (
            make_head(content_length=3),
            make_chunk(b"one"),
            wait_for_release,
            read_body,
            make_last_chunk(),
        ),
        make_caller(content=b"order"),
    ),
    "a stall, with the body unread": Row(
        (inject_fault, read_body, *OK_RESPONSE), time_out_during_stall, "stall"
    ),
    "a timeout during a stall, then an immediate read": Row(
        (stall_if_requested, read_body, *OK_RESPONSE),
        make_caller_during_stall(time_out_during_stall),
        "stall",
    ),
    "a timeout during a stall, then a delayed read": Row(
        (stall_if_requested, sleep_briefly, read_body, *OK_RESPONSE),
        make_caller_during_stall(time_out_during_stall),
        "stall",
    ),
    # Server crashes
    "a crash before the socket is read": Row(
        (stall_if_requested, *OK_RESPONSE), make_caller_during_stall(kill_during_request), "stall"
    ),
    "a crash before the handler reads the body": Row(
        (sleep_briefly, inject_fault), make_caller(content=b"order"), "crash"
    ),
    "a crash with a large body unread": Row(
        (sleep_briefly, inject_fault), make_caller(content=LARGE_BODY), "crash"
    ),
    "a crash after the handler reads the body": Row(
        (read_body, inject_fault), make_caller(content=b"order"), "crash"
    ),
    "a crash after the headers": Row((make_head(), inject_fault), fault="crash"),
    "a crash in a stream": Row((*STREAM_START, inject_fault), fault="crash"),
    "a crash before Content-Length is reached": Row(
        (make_head(content_length=9), make_chunk(b"one"), inject_fault), fault="crash"
    ),
    "a crash after Content-Length is reached": Row(
        (make_head(content_length=2), make_chunk(b"ok"), inject_fault), fault="crash"
    ),
    "a crash after the response": Row((*OK_RESPONSE, inject_fault), fault="crash"),
    "a crash with an idle keep-alive connection": Row(OK_RESPONSE, send_across_restart, "kill"),
    "a refused connection does not read the stream": Row(
        OK_RESPONSE, make_caller_after_kill(upload_stream), "kill"
    ),
    "a connection error precedes header validation": Row(
        OK_RESPONSE, make_caller_after_kill(make_caller(headers={"x-id": "7\n"})), "kill"
    ),
}


async def run_row(server, name):
    """Run row `name` and return the caller's result and the handler's log.

    The log is None if the server died.
    """
    row = ROWS[name]
    url = f"/{list(ROWS).index(name)}"
    server.client.cookies.clear()
    result = await row.caller(server, url)
    if row.fault in ("crash", "kill") or server.was_killed:
        return result, None
    query = "?wait" if row.starts_handler else ""
    # Use a separate connection: uvicorn closes a connection without notice if its handler raised.
    response = await server.observer.get(f"{url}/log{query}", headers={"connection": "close"})
    return result, response.json()
