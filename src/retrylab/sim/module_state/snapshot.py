"""Snapshots of a variable's content, which can be compared cheaply after every callback."""

from __future__ import annotations

import array
import asyncio
import itertools
import os
import queue
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from functools import lru_cache, partial
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from retrylab.core.execution.frames import is_user_file

MAX_ITEMS = 1_000
"""Only the length of a larger container is compared. It also limits a variable's containers."""

_CONTAINER_TYPES = (dict, list, set, deque, bytearray)
_STATE_TYPES = (
    *(MutableMapping, MutableSequence, MutableSet),
    *(SimpleNamespace, asyncio.Queue, queue.Queue),
)
_STATE_MODULES = ("retrylab.retry", "retrylab.idempotency", "starlette.datastructures")


def _count_changed_rows(connection: Any) -> object:
    with suppress(connection.ProgrammingError):  # The connection is closed.
        return connection.total_changes
    return None


def _read_array(values: Any) -> object:
    """Return the bytes of the numpy array `values`, or only the size of a large one."""
    return values.tobytes() if values.size <= MAX_ITEMS else values.size


_PROBES: dict[type, Callable[[Any], object]] = {
    type(lru_cache(len)): lambda function: function.cache_info().currsize,
    itertools.count: repr,
    random.Random: random.Random.getstate,
    asyncio.Lock: asyncio.Lock.locked,
    asyncio.Event: asyncio.Event.is_set,
    asyncio.Semaphore: asyncio.Semaphore.locked,
    threading.Event: threading.Event.is_set,
    queue.SimpleQueue: queue.SimpleQueue.qsize,
    array.array: lambda values: (len(values), values[:MAX_ITEMS].tobytes()),
}
"""For each type whose state is not in containers, a function that returns that state."""
_PROBES_BY_NAME: dict[tuple[str, str], Callable[[Any], object]] = {
    ("numpy", "ndarray"): _read_array,
    ("sqlite3", "Connection"): _count_changed_rows,
}
"""The same by module and class name, for types that a search does not otherwise import."""


def is_user_class(cls: type) -> bool:
    """Return whether `cls` is defined in a user's file or notebook."""
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None)
    return is_user_file(file) if file else cls.__module__ == "__main__" or module is None


def get_attributes(value: object) -> Mapping[str, Any]:
    """Return the `__dict__` of `value`, without running the code of a proxy or a lazy module."""
    try:
        attributes: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _is_client(value: object) -> bool:
    """Return whether `value` is a client or connection object rather than application state.

    A process recreates such an object and stores no data in it.
    """
    cls = type(value)
    is_closeable = any(hasattr(cls, name) for name in ("close", "aclose", "dispose"))
    return (is_closeable or cls.__module__.startswith("retrylab.core")) and not is_user_class(cls)


def compare_safely(first: object, second: object) -> bool:
    """Return `first == second`, or False if that raises, as it does for two numpy arrays."""
    try:
        return bool(first == second)
    except Exception:
        return False


class Snapshot:
    """The content of the value that `get_value` returns, at the time of construction.

    `content` omits the `ignored_attributes` of the user's objects.
    """

    def __init__(self, get_value: Callable[[], object], ignored_attributes: frozenset[str]) -> None:
        self._ignored_attributes = ignored_attributes
        self.content: list[object] = []
        """The keys, lengths and immutable values in the value, in the order of traversal."""
        self.has_opaque_value = False
        """Whether the value has a part, such as an iterator, whose changes cannot be detected."""
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._probes: list[tuple[Callable[[], object], object]] = []
        self._visited_ids: set[int] = set()
        self._get_value, self._value = get_value, get_value()
        with suppress(RecursionError):
            self._add_value(self._value)

    def is_current(self) -> bool:
        """Return whether the value is unchanged. `__eq__` is not called for identical items."""
        if self._get_value() is not self._value:
            return False
        for read_state, state in self._probes:
            if not compare_safely(read_state(), state):
                return False
        try:  # `compare_safely` is inlined, because this method runs after most callbacks.
            return self._containers == self._copies
        except Exception:
            return False

    def _add_value(self, value: Any) -> None:
        cls = type(value)
        if cls in (str, int, float, bool, bytes):
            self.content.append(value)
            return
        if value is None or id(value) in self._visited_ids or len(self._copies) > MAX_ITEMS:
            return
        self._visited_ids.add(id(value))
        if probe := _PROBES.get(cls) or _PROBES_BY_NAME.get((cls.__module__, cls.__name__)):
            self._add_probe(partial(probe, value))
        elif issubclass(cls, _CONTAINER_TYPES):
            self._add_container(value)
        elif issubclass(cls, tuple):
            for item in value[:MAX_ITEMS]:
                self._add_value(item)
        elif issubclass(cls, type | FunctionType) or cls is type(os.environ):
            self.content.append(id(value))
        elif _has_state_attributes(cls):
            self._add_attributes(value)
        else:
            self.has_opaque_value = True
            if not _is_client(value):
                self.content.append(value)

    def _add_probe(self, read_state: Callable[[], object]) -> None:
        state = read_state()
        self._probes.append((read_state, state))
        self.content.append(state)

    def _add_container(self, container: Any) -> None:
        if len(container) > MAX_ITEMS:
            return self._add_probe(container.__len__)
        base_type = next(cls for cls in _CONTAINER_TYPES if isinstance(container, cls))
        copy: Any = base_type(container)
        self._containers.append(container)
        self._copies.append(copy)
        if base_type is dict:
            for key, item in copy.items():
                if not _is_client(item):
                    self.content.append(key)
                    self._add_value(item)
        elif base_type is set:
            self.content.append(copy)
        else:
            self.content.append(len(copy))
            for item in copy:
                self._add_value(item)

    def _add_attributes(self, instance: object) -> None:
        attributes = get_attributes(instance)
        if type(attributes) is dict:
            self._containers.append(attributes)
            self._copies.append(attributes.copy())
        for name, item in list(attributes.items()):
            if name not in self._ignored_attributes:
                self._add_value(item)
        for name, member in vars(type(instance)).items():
            is_slot = isinstance(member, MemberDescriptorType)
            if is_slot and name not in self._ignored_attributes:
                read_slot = partial(getattr, instance, name, None)
                self._probes.append((read_slot, read_slot()))
                self._add_value(read_slot())


def _has_state_attributes(cls: type) -> bool:
    """Return whether the attributes of an instance of `cls` hold application state."""
    return is_user_class(cls) or issubclass(cls, _STATE_TYPES) or cls.__module__ in _STATE_MODULES
