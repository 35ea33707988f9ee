"""Install the SQLite driver and its file guard in the simulator's process."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from types import BuiltinMethodType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from retrylab.core import cpython
from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls


def _create_patches(sqlite3: ModuleType) -> Iterator[Patch]:
    from retrylab.core.stores.sqlite.guard import FileGuard, iter_interceptions

    def call_with_guard(handler: Function, loop: VirtualLoop, /, *args: Any, **kwargs: Any) -> Any:
        if FileGuard not in loop.extensions:
            from retrylab.sim.sql.sqlite_service import InProcessLink, get_sqlite_service

            loop.extensions[FileGuard] = FileGuard(InProcessLink(get_sqlite_service(loop)))
        return handler(loop.extensions[FileGuard], *args, **kwargs)

    method_names: dict[type, set[str]] = {}
    for target, name, handler in iter_interceptions():
        yield intercept_calls(target, name, partial(call_with_guard, handler))
        if isinstance(target, type):
            method_names.setdefault(target, set()).add(name)
    yield _BoundMethodRedirector(method_names).redirect_methods


class _BoundMethodRedirector:
    """Guards variables such as `commit = connection.commit`, which bypass a patch of the class."""

    def __init__(self, method_names: dict[type, set[str]]) -> None:
        self._method_names = method_names
        self._methods: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """The bound methods of the patched classes that have been found, by `id()`."""
        self._marker: list[None] | None = None
        """An object that was allocated when the patches were last removed."""

    def redirect_methods(self, undo: ExitStack) -> None:
        """Redirect every existing bound method to its patch until `undo` closes."""
        self._find_new_methods()
        undo.callback(self._allocate_marker)
        for method in list(self._methods.values()):
            for cls, names in self._method_names.items():
                if isinstance(method.__self__, cls) and method.__name__ in names:
                    patched_method = partial(getattr(cls, method.__name__), method.__self__)
                    cpython.redirect_bound_method(method, patched_method, undo)
                    break

    def _find_new_methods(self) -> None:
        # A method that was bound while the patches were installed is already guarded.
        classes = tuple(self._method_names)
        for value in _list_objects_since(self._marker):
            if type(value) is BuiltinMethodType and issubclass(type(value.__self__), classes):
                self._methods[id(value)] = value

    def _allocate_marker(self) -> None:
        self._marker = []


def _list_objects_since(marker: object) -> list[Any]:
    """Return a superset of the GC-tracked objects that were allocated after `marker`.

    None of them is in an older generation than `marker`, so the oldest generation is usually
    skipped.
    """
    young_objects = []
    for generation in (0, 1):
        young_objects += gc.get_objects(generation)
        if any(value is marker for value in young_objects):
            return young_objects
    return gc.get_objects()


PATCHES = [patch_on_import("sqlite3", _create_patches)]
