"""The `Process` object that user code receives, and the loading of a service's app."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

from retrylab.core.clients.factory import ClientFactory, Connector
from retrylab.core.execution.diagnosis import describe_error, make_exception_data
from retrylab.core.execution.termination import RunAborted

EFFECT_SECONDS = 0.02

Message = dict[str, Any]
App = Callable[..., Awaitable[object]]


class Backend(Connector, Protocol):
    """The operations that a runtime implements for the code of one process."""

    @property
    def name(self) -> str: ...

    async def perform_effect(self, name: str, data: dict[str, Any]) -> int: ...

    async def take_step(self, name: str) -> None: ...

    def record_note(self, text: str) -> None: ...

    def record_exception(self, text: str, data: dict[str, Any]) -> None: ...

    def add_crash_callback(self, callback: Callable[[], object]) -> None: ...


class Process(ClientFactory):
    """The interface through which the code of a process creates clients and performs effects."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._backend = backend
        self.name = backend.name
        """The process's lane in the diagram, such as "shop-2". It is unchanged by a restart."""

    async def effect(self, name: str, /, **data: Any) -> int:
        """Perform the external side effect `name`, and record it with `data`.

        Return the number of effects named `name` in this run, including this one.
        """
        effect_count = await self._backend.perform_effect(name, data)
        await asyncio.sleep(EFFECT_SECONDS)
        return effect_count

    async def step(self, name: str, /, seconds: float = 0.002) -> None:
        """Perform I/O that is not an effect, such as a disk write, and that takes `seconds`.

        A fault can be injected just before the step.
        """
        await self._backend.take_step(name)
        await asyncio.sleep(seconds)

    def note(self, text: str) -> None:
        """Add a note with `text` to this process's lane. A note is not a step."""
        self._backend.record_note(str(text))

    def on_crash(self, callback: Callable[[], object]) -> None:
        """Register `callback` to run on a crash, to release OS-managed resources such as file
        locks.
        """
        self._backend.add_crash_callback(callback)


MakeApp = Callable[[Process], Any]
Main = Callable[[Process], Awaitable[Any]]


def report_error(error: BaseException, backend: Backend) -> None:
    """Record `error`, raised by a handler or job, in the trace. Re-raise it if it ends the run."""
    if isinstance(error, RunAborted | KeyboardInterrupt | SystemExit | GeneratorExit):
        raise error
    if isinstance(error, ImportStringError):
        backend.halt_run("misuse", f"{backend.name} cannot start. {error}")
    backend.record_exception(f"raises {type(error).__name__}", make_exception_data(error))


class ImportStringError(Exception):
    """Raised when an import string does not refer to a usable callable."""


def count_required_arguments(function: Callable[..., Any]) -> int:
    """Return the number of positional parameters of `function` that have no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A function implemented in C may have no signature.
        return 0
    return sum(
        parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
        for parameter in parameters
    )


@contextmanager
def report_startup_errors(backend: Backend) -> Iterator[None]:
    """Halt the run through `backend` if the block, which creates an app, raises an exception."""
    try:
        yield
    except ImportStringError as error:
        backend.halt_run("misuse", f"{backend.name} cannot start. {error}")
    except Exception as error:
        backend.record_exception("fails to start", make_exception_data(error))
        backend.halt_run("exception", f"{backend.name} failed to start. {describe_error(error)}")


async def load_app(make_app: MakeApp, backend: Backend) -> App:
    """Call `make_app` and return its app as an ASGI app. Halt the run if that fails."""
    with report_startup_errors(backend):
        result = make_app(Process(backend))
        app = await result if inspect.isawaitable(result) else result
    return convert_to_asgi(app, backend)


def convert_to_asgi(app: App, backend: Backend) -> App:
    """Return the ASGI or WSGI `app` as an ASGI app. Halt the run if it is neither."""
    if not callable(app) or not (
        _accepts_argument_count(app, 3) or _accepts_argument_count(app, 2)
    ):
        backend.halt_run(
            "misuse", f"make_app of {backend.name} returned {app!r}, not an ASGI or WSGI app."
        )
    if _accepts_argument_count(app, 3):
        return app
    from retrylab.core.http.wsgi import wrap_wsgi_app

    return cast(App, wrap_wsgi_app(app))


def _accepts_argument_count(app: App, argument_count: int) -> bool:
    """Return whether `app` accepts `argument_count` arguments: ASGI passes 3, and WSGI 2."""
    code = getattr(app if inspect.isfunction(app) else type(app).__call__, "__code__", None)
    if code and code.co_flags & inspect.CO_COROUTINE and code.co_argcount >= 3:
        # Fast path for the common case: a tenth of the cost of inspect.signature.
        return argument_count == 3
    try:
        inspect.signature(app).bind(*range(argument_count))
    except TypeError:
        return False
    return True


def check_startup(message: Message, backend: Backend) -> None:
    """Halt the run if the ASGI lifespan `message` reports a failed startup."""
    if message["type"] == "lifespan.startup.failed":
        reason = (message.get("message") or "").strip().rpartition("\n")[2]
        backend.halt_run("exception", f"{backend.name} failed to start. {reason}")
