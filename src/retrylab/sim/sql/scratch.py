"""The registry of the current run's scratch databases, and of resources shared between runs.

This module is imported before any run, so it must not import a database driver.
"""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

from retrylab.core.clients.database import Schema
from retrylab.sim.loop import VirtualLoop

OWNER_PATTERN = "retrylab_scratch_[0-9a-f]{12}_[0-9]+"
"""A regular expression that matches the result of `get_owner_name` in any process."""

# Generated at import time, because randomness is seeded during a run.
_TOKEN = os.urandom(6).hex()


class Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closeable)
Templates = dict[Hashable, Any]
"""The picklable results of a search's migrations, which its worker processes share."""


class Registry:
    """The scratch state of the simulator, which executes one run at a time, or of one live run."""

    def __init__(self, token: str = _TOKEN) -> None:
        self._token = token
        """Twelve hexadecimal digits that make the names of the databases unique."""
        self.databases: list[Closeable] = []
        """The databases of the current run."""
        self.lock = threading.Lock()
        self.search_count = 0
        self.search_key: Hashable = None
        self.templates: Templates = {}
        self.entries: dict[str, tuple[Hashable, Any]] = {}
        """Maps the name of each resource to its version and to the resource."""

    @property
    def owner_name(self) -> str:
        return f"retrylab_scratch_{self._token}_{os.getpid()}"

    def close(self) -> None:
        """Close the databases, and then the resources that outlive a simulated run."""
        closeables = [*(resource for _, resource in self.entries.values()), *self.databases]
        self.entries.clear()
        self.databases.clear()
        _close_resources(closeables, self.owner_name)


_resources = Registry()
_inherited_resources: list[Registry] = []
_thread_state = threading.local()


def set_thread_registry(registry: Registry) -> None:
    """Make the current thread use `registry` instead of the simulator's."""
    _thread_state.registry = registry


def _get_registry() -> Registry:
    return getattr(_thread_state, "registry", _resources)


def get_databases() -> list[Closeable]:
    return _get_registry().databases


def _disown_resources() -> None:
    """Prevent a forked process from using or finalizing the resources of its parent."""
    global _resources
    _inherited_resources.append(_resources)
    _resources = Registry()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_resources)


def get_owner_name() -> str:
    """Return the prefix of the names of the current registry's databases."""
    return _get_registry().owner_name


def make_database_name(number: int) -> str:
    """Return the name of the run's database `number`, counting from 1.

    The name is the same in every schedule, because a framework may cache its settings.
    """
    return f"{get_owner_name()}_{number}"


def identify_schema(schema: Schema) -> str:
    """Return text that is equal for the same `schema` in all runs and processes of a search.

    A function is identified by its definition, because each run may create a new closure.
    """
    if isinstance(schema, str):
        return schema
    function: Any = inspect.unwrap(schema)
    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return f"{code.co_qualname}:{code.co_firstlineno}" if code else type(function).__qualname__


def get_schema_version(schema: Schema) -> Hashable:
    """Return a value that is equal in all runs of this search that pass the same `schema`."""
    return _get_registry().search_key, identify_schema(schema)


def get_templates() -> Templates:
    return _get_registry().templates


def get_search_resource(name: str, version: Hashable, create: Callable[[], C]) -> C:
    """Return the resource `name`. Replace it with `create()` if it does not have `version`."""
    entries = _get_registry().entries
    if name in entries and entries[name][0] != version:
        entries.pop(name)[1].close()
    if name not in entries:
        entries[name] = version, create()
    resource: C = entries[name][1]
    return resource


@contextmanager
def retain_search_resources() -> Iterator[None]:
    """Retain the results of `get_search_resource` until all blocks of this context manager exit."""
    resources = _resources
    with resources.lock:
        resources.search_count += 1
    try:
        yield
    finally:
        with resources.lock:
            resources.search_count -= 1
            if not resources.search_count and resources is _resources:
                resources.close()


def reject_stale_connection(loop: VirtualLoop) -> NoReturn:
    """Halt the run of `loop` as unsupported, because it used a connection opened before the run."""
    loop.termination.halt_run(
        "unsupported",
        "This code used a database connection from before the run, which does not belong to this "
        "world. Nothing was sent. Connect to world.database from inside make_app or main, or "
        "serve the app by its import string.",
    )


@contextmanager
def close_databases_on_exit(search_key: Hashable, templates: Templates) -> Iterator[None]:
    """Close the databases that the block creates. Only runs with one `search_key` share data."""
    _resources.search_key, _resources.templates = search_key, templates
    try:
        yield
    finally:
        _resources.templates = {}
        _close_resources(_resources.databases, _resources.owner_name)


def _close_resources(resources: list[Closeable], owner_name: str) -> None:
    """Close and remove all `resources`, last first, even if one fails, and then raise any error.

    The first `KeyboardInterrupt` is deferred until all are closed. Each further interrupt skips
    one resource. `owner_name` is for the error's note.
    """
    pending_error: BaseException | None = None
    while resources:
        try:
            resources[-1].close()
        except KeyboardInterrupt as interrupt:
            is_first_interrupt = not isinstance(pending_error, KeyboardInterrupt)
            pending_error = interrupt
            if is_first_interrupt:
                continue
        except Exception as error:
            error.add_note(f"A scratch database named {owner_name}_* could not be dropped.")
            pending_error = pending_error or error
        resources.pop()
    if pending_error:
        raise pending_error
