"""Import in advance the library modules that a service's handlers import lazily.

Without this, every fork of a snapshot would import them again.
"""

from __future__ import annotations

import io
import os
import random
import sys
import tokenize
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import ModuleType

from retrylab.child.patching import apply_patches, route_calls
from retrylab.child.virtual.lock_step import link
from retrylab.child.virtual.snapshots import inputs
from retrylab.core.execution.frames import is_user_file
from retrylab.core.execution.user_modules import get_user_modules
from retrylab.core.patching.attributes import Function


def _execute_module(original: Function, loader: SourceFileLoader, module: ModuleType) -> None:
    """Execute `module`. If it is a library module, restore the state of `random` afterwards.

    Otherwise, preloading would change the order in which random numbers are consumed.
    """
    state = random.getstate()
    original(loader, module)
    if not is_user_file(loader.path):
        random.setstate(state)


class ImportRecorder:
    """Imports the modules that earlier processes reported, and reports those imported later."""

    def __init__(self) -> None:
        inputs.read_input("identity")  # It determines the state that `_execute_module` saves.
        apply_patches(route_calls(SourceFileLoader, "exec_module", _execute_module))
        for name in inputs.read_input("preload"):
            with suppress(Exception):
                import_module(name)
        # FastAPI tokenizes an endpoint at its first request, which compiles a large pattern.
        list(tokenize.generate_tokens(io.StringIO("pass").readline))
        self._environment = dict(os.environ)
        self._module_count = 0

    def start_recording(self) -> None:
        self._module_count = len(sys.modules)
        link.before_idle = self._report_imports

    def _report_imports(self) -> None:
        if len(sys.modules) == self._module_count:
            return
        names = list(sys.modules)[self._module_count :]
        self._module_count = len(sys.modules)
        # A library may read the environment when it is imported.
        if dict(os.environ) == self._environment:
            user_modules = get_user_modules(names)
            library_names = [name for name in names if name not in user_modules]
            link.notify_parent("record_imports", library_names)
