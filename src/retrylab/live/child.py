"""The entry point of a live process, which runs one service instance under uvicorn or one job."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from typing import Any

import httpx
from redis.asyncio import Redis

from retrylab.child import guards, http_clients, job, origins, resolver, server, sqlite, tls
from retrylab.child.backend import ChildBackend
from retrylab.child.file_steps import ParentFiles
from retrylab.child.link import Link, RemoteTermination
from retrylab.child.patching import apply_patches, replace_function
from retrylab.child.real_link import RealTimeLink
from retrylab.child.real_psycopg import install_psycopg_redirection
from retrylab.child.real_sockets import create_real_listener, install_socket_redirection
from retrylab.core.clients.redis_options import connect_redis
from retrylab.core.execution.diagnosis import describe_error
from retrylab.core.processes.launcher import open_parent_channel
from retrylab.core.stores.redis_command import REDIS_PORT
from retrylab.live import serialization


class _LiveBackend(ChildBackend):
    """A backend whose Redis clients have the defaults of redis-py 8.

    If `raises_store_errors` is true, a client created with `resend=False` does not resend commands,
    so that an injected store fault raises an error, as it does in the simulator.
    """

    def __init__(self, link: Link, raises_store_errors: bool) -> None:
        super().__init__(link)
        self._raises_store_errors = raises_store_errors

    def create_redis(self, decode_responses: bool, resend: bool) -> Redis:
        resend = resend or not self._raises_store_errors
        return connect_redis(REDIS_PORT, decode_responses, resend=resend, has_limits=True)


def _run_server(code: Any, backend: ChildBackend) -> None:
    with asyncio.Runner() as runner:
        app = server.load_server_app(code, backend, runner)
        listener = create_real_listener()
        port = listener.getsockname()[1]
        runner.run(
            server.serve_app(
                app, backend, listener, lambda: backend.link.notify_parent("mark_listening", port)
            )
        )


def main() -> None:
    channel = open_parent_channel()
    os.dup2(2, 1)  # The parent reads the process's output from one file.
    link = RealTimeLink(channel)
    # Libraries are patched as they are imported, so this precedes the import of the user's code.
    origins.track_task_creators()
    resolver.install_resolver()
    tls.install_plain_text_tls()
    http_clients.install_http_announcements(link)
    guards.install_client_guards(RemoteTermination(link))
    install_socket_redirection(link)
    install_psycopg_redirection(RemoteTermination(link))
    sqlite.install_sqlite_driver(link)
    # Creating a transport imports the rest of httpx, which would otherwise delay the first request.
    httpx.AsyncHTTPTransport()
    try:
        code = serialization.unpack_code(link.wait_for_message())
    except BaseException as error:
        channel.send_message(describe_error(error))
        return
    channel.send_message(os.getpid())
    is_server, skew, name, raises_store_errors, has_file_steps = link.wait_for_message()
    if has_file_steps:
        ParentFiles(link).intercept_changes()
    apply_patches(replace_function(socket, "gethostname", lambda: name))
    if skew:
        import time_machine

        time_machine.travel(time.time() + skew).start()
    backend = _LiveBackend(link, raises_store_errors)
    backend.record_thread_errors()
    if is_server:
        _run_server(code, backend)
    else:
        job.run_job(code, backend)
