"""Lazy patches for libraries that may be missing, or first imported during a run."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType

from retrylab.core.patching.attributes import Patch

PatchFactory = Callable[[ModuleType], Iterable[Patch]]


class _PatchingFinder:
    """A meta path finder that patches a module after it executes and before its import returns."""

    def __init__(self, undo: ExitStack) -> None:
        self.undo = undo
        self.pending_factories: dict[str, list[PatchFactory]] = {}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        # Removing the entry keeps the nested `find_spec` call from recursing.
        factories = self.pending_factories.pop(name, None)
        if not factories:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.pending_factories[name] = factories
        if spec and (loader := spec.loader):

            def exec_module(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                loader.exec_module(module)
                if self not in sys.meta_path:  # The patches have been uninstalled.
                    return
                for factory in factories:
                    _apply_patches(factory, sys.modules[name], self.undo)

            vars(loader)["exec_module"] = exec_module
        return spec


@cache
def _get_patches(factory: PatchFactory, module: ModuleType) -> list[Patch]:
    return list(factory(module))


def _apply_patches(factory: PatchFactory, module: ModuleType, undo: ExitStack) -> None:
    for patch in _get_patches(factory, module):
        patch(undo)


def _get_or_install_finder(undo: ExitStack) -> _PatchingFinder:
    for finder in sys.meta_path:
        if isinstance(finder, _PatchingFinder):
            return finder
    new_finder = _PatchingFinder(undo)
    sys.meta_path.insert(0, new_finder)
    undo.callback(sys.meta_path.remove, new_finder)
    return new_finder


def patch_on_import(name: str, factory: PatchFactory) -> Patch:
    """Return a patch that applies `factory(module)` to the module `name`, now or on import.

    `factory` is called once per module, before any of its patches is applied.
    """

    def apply_patch(undo: ExitStack) -> None:
        if module := sys.modules.get(name):
            _apply_patches(factory, module, undo)
            return
        finder = _get_or_install_finder(undo)
        finder.pending_factories.setdefault(name, []).append(factory)

    return apply_patch
