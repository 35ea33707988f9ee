"""Serialize functions for transfer between processes."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import httpx
from redis.asyncio import Redis
from starlette.datastructures import State

from retrylab.core.clients.factory import ClientFactory
from retrylab.core.processes.serialization import install_module_locations, locate_user_modules


class LiveError(RuntimeError):
    """Raised when a scenario cannot be run in live mode. It does not imply a bug in its code."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is State:
            # `State.__getattr__` recurses infinitely unless `__init__` has run.
            return State, (), vars(value)
        # A module-level app may still reference the clients of the last simulated run. They are
        # replaced with placeholders, because `make_app` is about to provide new clients.
        schedule = None
        if isinstance(value, ClientFactory):
            schedule = getattr(value._connector, "schedule", None)
        elif isinstance(value, Redis):
            schedule = value.connection_pool.connection_kwargs.get("schedule")
        elif isinstance(value, httpx.AsyncClient):
            schedule = getattr(value._transport, "schedule", None)
        if schedule and schedule.finished:
            return object, ()
        return super().reducer_override(value)


def serialize_value(value: object) -> bytes:
    """Pickle `value` with cloudpickle.

    Module-level definitions are pickled by reference. Closures, and code from a notebook cell or a
    script, are pickled by value.
    """
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def pack_code(function: object, process_name: str) -> bytes:
    """Serialize `function` with the import paths that it needs, or raise `LiveError`.

    `process_name` is used in the error message.
    """
    try:
        code = serialize_value(function)
    except Exception as error:
        name = getattr(function, "__name__", "the function")
        raise LiveError(
            f"{process_name} runs in another process, and `{name}` cannot be sent there: "
            f"{error}. It references an object that cannot be pickled, such as the world, a "
            f"client, a lock or an open file. Create that object inside `{name}`, or move the "
            "code to an importable module."
        ) from None
    return pickle.dumps((sys.path, locate_user_modules(), code))


def unpack_code(packed: bytes) -> Any:
    path, locations, code = pickle.loads(packed)
    install_module_locations(path, locations)
    return pickle.loads(code)
