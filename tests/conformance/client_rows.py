"""Conformance rows for third-party HTTP clients, configured as an application would.

A standalone uvicorn process also imports this module, so it must not import retrylab.
"""

import asyncio
import http.client
import io
import urllib.request
from collections import Counter
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

from starlette.responses import JSONResponse

from . import http_rows
from .http_rows import (
    LARGE_BODY,
    ROWS,
    SHORT_TIMEOUT_SECONDS,
    TIMEOUT_SECONDS,
    Row,
    format_error_class,
    resolve_options,
    send_and_time_out,
    strip_date_value,
    wait_for_pending_io,
)


class ClientAdapter:
    """A common interface to HTTP libraries. Subclasses define `open_session` and `send_request`.

    `with_retries` enables every retry that the library supports. `single_connection` limits the
    pool to one connection.
    """

    def __init__(self, with_retries=False, single_connection=False):
        self.with_retries = with_retries
        self.single_connection = single_connection
        self.session = self.open_session()

    async def observe_request(self, url, method="POST", body=None, timeout=TIMEOUT_SECONDS):
        """Return the status, headers and body, or the classes of the error and of its causes."""
        try:
            status, headers, content = await self.send_request(method, url, body, timeout)
        except Exception as error:
            errors = [error]
            if "http" not in type(error).__module__:
                errors += [argument for argument in error.args if isinstance(argument, Exception)]
            return list(map(format_error_class, errors))
        return status, strip_date_value(headers.items()), content

    async def close(self):
        self.session.close()


async def iterate_async(chunks):
    for chunk in chunks:
        yield chunk


def make_async_body(body):
    return body if isinstance(body, bytes | None) else iterate_async(body)


class HttpxAdapter(ClientAdapter):
    module_name = "httpx"
    is_async = False

    def open_session(self):
        self.module = __import__(self.module_name)
        if self.is_async:
            client_class, transport_class = self.module.AsyncClient, self.module.AsyncHTTPTransport
        else:
            client_class, transport_class = self.module.Client, self.module.HTTPTransport
        limits = self.module.Limits(max_connections=1 if self.single_connection else 100)
        retries = 2 if self.with_retries else 0
        transport = transport_class(retries=retries, limits=limits, verify=False)
        return client_class(transport=transport, follow_redirects=True)

    async def send_request(self, method, url, body, timeout):
        timeout = self.module.Timeout(TIMEOUT_SECONDS, read=timeout, pool=SHORT_TIMEOUT_SECONDS)
        send = partial(self.session.request, method, url, timeout=timeout)
        if self.is_async:
            response = await send(content=make_async_body(body))
        else:
            response = await asyncio.to_thread(send, content=body)
        return response.status_code, response.headers, response.content

    async def close(self):
        if self.is_async:
            await self.session.aclose()
        else:
            await super().close()


class AsyncHttpxAdapter(HttpxAdapter):
    is_async = True


class Httpx2Adapter(HttpxAdapter):
    module_name = "httpx2"


class AsyncHttpx2Adapter(AsyncHttpxAdapter):
    module_name = "httpx2"


def make_urllib3_retry(with_retries):
    import urllib3

    retry_count = 2 if with_retries else 0
    return urllib3.Retry(
        total=None,
        connect=retry_count,
        read=retry_count,
        redirect=5,
        status=retry_count,
        status_forcelist=[500] if with_retries else [],
        backoff_factor=0.01,
    )


class RequestsAdapter(ClientAdapter):
    def open_session(self):
        import requests

        session = requests.Session()
        session.trust_env = False
        if self.with_retries:
            session.mount(
                "http://",
                requests.adapters.HTTPAdapter(max_retries=make_urllib3_retry(with_retries=True)),
            )
        return session

    async def send_request(self, method, url, body, timeout):
        send = partial(
            self.session.request, method, url, data=body, timeout=(TIMEOUT_SECONDS, timeout)
        )
        response = await asyncio.to_thread(send)
        return response.status_code, response.headers, response.content


class Urllib3Adapter(ClientAdapter):
    def open_session(self):
        import urllib3

        self.make_timeout = partial(urllib3.Timeout, connect=TIMEOUT_SECONDS)
        return urllib3.PoolManager(
            retries=make_urllib3_retry(self.with_retries), block=self.single_connection
        )

    async def send_request(self, method, url, body, timeout):
        options = {
            "body": body,
            "timeout": self.make_timeout(read=timeout),
            "pool_timeout": SHORT_TIMEOUT_SECONDS,
        }
        response = await asyncio.to_thread(self.session.request, method, url, **options)
        return response.status, response.headers, response.data

    async def close(self):
        self.session.clear()


class AiohttpAdapter(ClientAdapter):
    def open_session(self):
        import aiohttp

        self.make_timeout = partial(
            aiohttp.ClientTimeout, connect=3 if self.single_connection else None
        )
        # Without `unsafe`, aiohttp ignores cookies from an IP address.
        jar = aiohttp.CookieJar(unsafe=True)
        connector = aiohttp.TCPConnector(limit=1 if self.single_connection else 0)
        return aiohttp.ClientSession(connector=connector, cookie_jar=jar)

    async def send_request(self, method, url, body, timeout):
        options = {"data": make_async_body(body), "timeout": self.make_timeout(sock_read=timeout)}
        async with self.session.request(method, url, **options) as response:
            return response.status, response.headers, await response.read()

    async def close(self):
        await self.session.close()


class UrllibAdapter(ClientAdapter):
    def open_session(self):
        return urllib.request.build_opener(urllib.request.ProxyHandler({}))

    async def send_request(self, method, url, body, timeout):
        def send_blocking_request():
            request = urllib.request.Request(url, body, method=method)
            try:
                response = self.session.open(request, timeout=timeout)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                return response.status, response.headers, response.read()

        return await asyncio.to_thread(send_blocking_request)


class HttpClientAdapter(ClientAdapter):
    """Opens one connection per request, because `http.client` has no pool."""

    def open_session(self):
        return None

    async def send_request(self, method, url, body, timeout):
        def send_blocking_request():
            parts = urlsplit(url)
            with closing(http.client.HTTPConnection(parts.netloc, timeout=timeout)) as connection:
                connection.request(method, f"{parts.path or '/'}?{parts.query}".rstrip("?"), body)
                with connection.getresponse() as response:
                    return response.status, response.headers, response.read()

        return await asyncio.to_thread(send_blocking_request)

    async def close(self):
        pass


CLIENT_ADAPTERS = {
    "httpx": HttpxAdapter,
    "async httpx": AsyncHttpxAdapter,
    "httpx2": Httpx2Adapter,
    "async httpx2": AsyncHttpx2Adapter,
    "requests": RequestsAdapter,
    "urllib3": Urllib3Adapter,
    "aiohttp": AiohttpAdapter,
    "urllib.request": UrllibAdapter,
    "http.client": HttpClientAdapter,
}


def add_request_counter(app):
    """Wrap `app` so that `/count?TAG` returns the number of requests with query string TAG."""
    request_counts = Counter()

    async def count_requests(scope, receive, send):
        if scope.get("path") == "/count":
            response = JSONResponse(request_counts[scope["query_string"]])
            return await response(scope, receive, send)
        request_counts[scope.get("query_string")] += 1
        await app(scope, receive, send)

    return count_requests


def make_uvicorn_app():
    return add_request_counter(http_rows.make_uvicorn_app())


def get_handler_path(row_name):
    """Return the URL path that runs the handler of `http_rows.ROWS[row_name]`."""
    return f"/{list(ROWS).index(row_name)}"


async def fetch_request_count(server, tag):
    response = await server.observer.get(f"/count?{tag}")
    return response.json()


async def wait_for_request_count(server, tag, expected_count):
    while await fetch_request_count(server, tag) < expected_count:
        await asyncio.sleep(0.02)


def make_logged_row(row_name, **options):
    """Return a row that sends one request, and returns the client's result and the handler log."""

    async def run_row(server, client):
        path = get_handler_path(row_name)
        result = await client.observe_request(server.url + path, **resolve_options(options))
        log_response = await server.observer.get(f"{path}/log?wait")
        return result, log_response.json()

    return run_row


def make_blocked_row(row_name, **options):
    """Return a row that sends one request and never releases the blocked handler."""

    async def run_row(server, client):
        return await client.observe_request(server.url + get_handler_path(row_name), **options)

    return run_row


def make_retry_row(row_name, method):
    """Return a row that enables retries, and returns the result and the number of attempts."""

    async def run_row(server, client):
        retrying_client = type(client)(with_retries=True)
        path = get_handler_path(row_name)
        tag = f"{type(client).__name__}{method}{path.lstrip('/')}"
        result = await retrying_client.observe_request(f"{server.url}{path}?{tag}", method)
        await retrying_client.close()
        return result, await fetch_request_count(server, tag)

    return run_row


async def exhaust_pool(server, client):
    """Return the result of a request that is sent while the pool's only connection is in use."""
    limited_client = type(client)(single_connection=True)
    tag = f"{type(client).__name__}pool"
    blocking_url = f"{server.url}{get_handler_path(BLOCKS_BEFORE_RESPONSE)}?{tag}"
    blocked_task = asyncio.ensure_future(limited_client.observe_request(blocking_url))
    await wait_for_request_count(server, tag, 1)
    result = await limited_client.observe_request(server.url + get_handler_path("204"))
    server.pending_requests.append((blocked_task, limited_client))
    return result


async def reuse_http_connection(server):
    """Return the results of three requests that share one `http.client` connection."""

    def send_requests():
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
        path = get_handler_path("a request with a JSON body")
        with closing(connection):
            connection.connect()
            first_socket = connection.sock
            connection.request("POST", path, "text")
            results = [connection.getresponse().read()]
            connection.request("POST", path, io.BytesIO(b"file"))
            results.append(connection.getresponse().read())
            connection.putrequest("POST", path)
            connection.putheader("Content-Length", 2)
            connection.endheaders()
            connection.send(b"a")
            connection.send(b"b")
            results.append(connection.getresponse().read())
            return results, connection.sock is first_socket

    results = await asyncio.to_thread(send_requests)
    log_path = get_handler_path("a request with a JSON body")
    return results, (await server.observer.get(f"{log_path}/log?wait")).json()


# Names of the `http_rows` rows whose handlers are reused here.
BLOCKS_BEFORE_RESPONSE = "the handler outlives a timeout"
BLOCKS_MID_STREAM = "a timeout in a stream"
SENDS_NO_RESPONSE = "the handler returns an unsent response"

RUNNING_SERVER_ROWS = {
    **{
        name: make_logged_row(name)
        for name, row in ROWS.items()
        if row.caller is Row.caller
        and not row.fault
        and http_rows.wait_for_release not in row.actions
    },
    "a request with a body": make_logged_row("a request with a JSON body", body=b"order"),
    "a request without a body": make_logged_row("no body", method="GET"),
    "a chunked request": make_logged_row(
        "a request with a JSON body", body=lambda: iter([b"a", b"b"])
    ),
    "a large request": make_logged_row("a request with a JSON body", body=LARGE_BODY),
    "a HEAD": make_logged_row("HEAD", method="HEAD"),
    "the server closes the connection": make_logged_row("the server closes the connection"),
    "a 302": make_logged_row("a followed 302", body=b"order"),
    "a 307": make_logged_row("a followed 307", body=b"order"),
    "a timeout": make_blocked_row(BLOCKS_BEFORE_RESPONSE, timeout=SHORT_TIMEOUT_SECONDS),
    "a timeout in a stream": make_blocked_row(BLOCKS_MID_STREAM, timeout=SHORT_TIMEOUT_SECONDS),
    "retries of a GET with no response": make_retry_row(SENDS_NO_RESPONSE, "GET"),
    "retries of a POST with no response": make_retry_row(SENDS_NO_RESPONSE, "POST"),
    "retries of a 500": make_retry_row("an exception before the response", "GET"),
    "an exhausted connection pool": exhaust_pool,
}


KEEP_ALIVE_ROW_NAME = "requests on one connection"
CRASH_AFTER_READ = "a crash after the handler reads the body"
CRASH_MID_STREAM = "a crash in a stream"
CRASH_WITH_KEEP_ALIVE = "a crash with an idle keep-alive connection"
CRASH_BEFORE_READ = "a crash before the socket is read"
UPLOAD_AFTER_CRASH = "a refused connection does not read the stream"
CRASH_ROW_NAMES = (
    CRASH_AFTER_READ,
    CRASH_MID_STREAM,
    CRASH_WITH_KEEP_ALIVE,
    CRASH_BEFORE_READ,
    UPLOAD_AFTER_CRASH,
)


def start_requests(server, clients, row_name, tag):
    """Start one request per client, and return the tasks by client name.

    Starting a server is slow, so all clients share one crash.
    """
    url = f"{server.url}{get_handler_path(row_name)}?{tag}"
    return {
        client_name: asyncio.ensure_future(client.observe_request(url, body=b"order"))
        for client_name, client in clients.items()
    }


async def upload_to_dead_server(server, client):
    """Return the result of a streamed request, and the chunks that were not read."""
    chunks = iter([b"a", b"b"])
    return await client.observe_request(server.url, body=chunks), list(chunks)


async def run_running_server_rows(server, clients):
    """Run the rows in which `server` stays up, and return results by `(client_name, row_name)`."""
    server.pending_requests = []
    return {
        (client_name, row_name): await row(server, client)
        for row_name, row in RUNNING_SERVER_ROWS.items()
        for client_name, client in clients.items()
    }


def create_clients():
    return {name: adapter_class() for name, adapter_class in CLIENT_ADAPTERS.items()}


async def run_rows_in_process(process):
    """Run the rows of `run_running_server_rows` in a job, against the service "shop"."""
    client = process.client("shop", timeout=TIMEOUT_SECONDS)
    server = SimpleNamespace(url="http://shop", client=client, observer=client, was_killed=False)
    return await run_running_server_rows(server, create_clients())


async def run_rows(server):
    """Run every row with every client, and return the results by `(client_name, row_name)`."""
    clients = create_clients()
    results = await run_running_server_rows(server, clients)

    async def run_with_each_client(row_name, row):
        for client_name, client in clients.items():
            results[client_name, row_name] = await row(server, client)

    async def collect_results(row_name, tasks):
        for client_name, task in tasks.items():
            results[client_name, row_name] = await task

    results["http.client", KEEP_ALIVE_ROW_NAME] = await reuse_http_connection(server)

    # Restart the server while each client has two requests in flight and an idle connection.
    after_read_tasks = start_requests(server, clients, BLOCKS_BEFORE_RESPONSE, "after-read")
    await wait_for_request_count(server, "after-read", len(clients))
    mid_stream_tasks = start_requests(server, clients, BLOCKS_MID_STREAM, "mid-stream")
    await wait_for_request_count(server, "mid-stream", len(clients))
    await run_with_each_client(CRASH_WITH_KEEP_ALIVE, make_logged_row("204"))
    await wait_for_pending_io()
    await server.restart_server()
    await wait_for_pending_io()
    await collect_results(CRASH_AFTER_READ, after_read_tasks)
    await collect_results(CRASH_MID_STREAM, mid_stream_tasks)
    for task, client in server.pending_requests:
        await task
        await client.close()
    await run_with_each_client(CRASH_WITH_KEEP_ALIVE, make_logged_row("204"))

    # Kill the server while it is stalled, with each client's request still unread.
    await send_and_time_out(server, f"{get_handler_path(CRASH_BEFORE_READ)}?stall")
    await server.wait_until_stalled()
    unread_tasks = start_requests(server, clients, "204", "")
    await wait_for_pending_io()
    await wait_for_pending_io()
    await server.kill_server()
    await collect_results(CRASH_BEFORE_READ, unread_tasks)

    await run_with_each_client(UPLOAD_AFTER_CRASH, upload_to_dead_server)
    for client in clients.values():
        await client.close()
    return results
