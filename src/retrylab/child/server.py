"""Execution of a service instance in a child process, under uvicorn."""

from __future__ import annotations

import asyncio
import inspect
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.lifespan import on as _lifespan  # noqa: F401  # Imported before any snapshot.
from uvicorn.protocols.http.h11_impl import H11Protocol

from retrylab.child import loading
from retrylab.child.backend import ChildBackend
from retrylab.child.instrumented_app import InstrumentedApp
from retrylab.core.execution.diagnosis import make_exception_data
from retrylab.core.patching.attributes import set_attribute
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.process import (
    App,
    MakeApp,
    Process,
    convert_to_asgi,
    report_startup_errors,
)


class _Server(uvicorn.Server):
    """A uvicorn server that waits for a signal, instead of polling every 0.1 seconds."""

    def __init__(self, app: InstrumentedApp, on_listening: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=H11Protocol,
            ws="none",
            interface="asgi3",
            proxy_headers=False,
            log_config=None,
            log_level="critical",
            access_log=False,
            # The parent adds these headers.
            date_header=False,
            server_header=False,
        )
        super().__init__(config)
        self._on_listening = on_listening
        self._loop = asyncio.get_running_loop()
        self._exit_requested = asyncio.Event()

    async def main_loop(self) -> None:
        self._on_listening()
        await self._exit_requested.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self._exit_requested.set)


def _import_app(code: ImportString, backend: ChildBackend, runner: asyncio.Runner) -> Any:
    """Return the app that `code` names, calling its factory if it has one.

    As under gunicorn, no loop runs during the import, which may therefore call `asyncio.run`. As
    under uvicorn, it may also create tasks.
    """
    loop = runner.get_loop()
    with ExitStack() as undo:
        set_attribute(
            asyncio.events, "get_running_loop", lambda: asyncio._get_running_loop() or loop
        )(undo)
        target = loading.import_target(code, backend.link)
        if not loading.is_app_factory(code, target):
            return target
        factory = loading.bind_arguments(code, target)
        if not loading.has_process_parameter(code, target):
            return factory()
    return _call_on_loop(factory, backend)


async def _call_on_loop(make_app: MakeApp, backend: ChildBackend) -> Any:
    return await _resolve_awaitable(make_app(Process(backend)))


async def _resolve_awaitable(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def load_server_app(
    code: ImportString | MakeApp, backend: ChildBackend, runner: asyncio.Runner
) -> App:
    """Return the ASGI app of `code`, or halt the run. Async code runs on the loop of `runner`."""
    with report_startup_errors(backend):
        if isinstance(code, ImportString):
            app = _import_app(code, backend, runner)
        else:
            app = _call_on_loop(code, backend)
        if inspect.isawaitable(app):
            app = runner.run(_resolve_awaitable(app))
    if type(app).__module__.startswith(("aiohttp.", "tornado.")):
        backend.halt_run(
            "unsupported",
            f"The app of {backend.name} requires its framework's server. "
            "Only ASGI and WSGI apps are supported.",
        )
    _subscribe_to_framework_errors(backend)
    _import_django_urls()
    return convert_to_asgi(app, backend)


def _import_django_urls() -> None:
    """Import Django's URLconf as a first health check would, so that it is in every snapshot.

    An error is raised again by the first request.
    """
    if urls := sys.modules.get("django.urls"):
        with suppress(Exception):
            len(urls.get_resolver().url_patterns)


def _subscribe_to_framework_errors(backend: ChildBackend) -> None:
    """Record the handler exceptions of Flask and Django, which return a 500 and send a signal."""

    def record_current_exception(sender: object, **_: object) -> None:
        if error := sys.exception():
            backend.record_exception(f"raises {type(error).__name__}", make_exception_data(error))

    for name in ("flask.signals", "django.core.signals"):
        if module := sys.modules.get(name):
            module.got_request_exception.connect(record_current_exception, weak=False)


async def serve_app(
    app: App, backend: ChildBackend, listener: socket.socket, on_listening: Callable[[], None]
) -> None:
    """Serve `app` on `listener` until SIGTERM. Call `on_listening` after the app's startup."""
    await _Server(InstrumentedApp(app, backend), on_listening).serve([listener])
