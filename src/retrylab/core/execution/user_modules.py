"""Distinguish the user's modules from those of Python, libraries and retrylab."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from retrylab.core.execution.frames import is_user_file


def is_user_module(
    namespace: Mapping[str, Any], file_predicate: Callable[[str], bool] = is_user_file
) -> bool:
    """Return whether the module whose globals are `namespace` was loaded from a user's file.

    A namespace package qualifies if all of its directories belong to the user.
    """
    file = namespace.get("__file__")
    if isinstance(file, str):
        return file_predicate(file)
    # Iterating over a namespace package's `__path__` would look up its parent in `sys.modules`.
    path = namespace.get("__path__")
    directories = getattr(path, "_path", path)
    if not isinstance(directories, list) or not directories:
        return False
    return all(file_predicate(os.path.join(directory, "__init__.py")) for directory in directories)


def get_user_modules(
    names: Iterable[str], file_predicate: Callable[[str], bool] = is_user_file
) -> dict[str, ModuleType]:
    """Return the entries of `sys.modules` that are in `names` and satisfy `is_user_module`."""
    user_modules = {}
    for name in list(names):
        module = sys.modules.get(name)
        # `isinstance` and `vars` would trigger the import of a lazy module.
        if module is None or not issubclass(type(module), ModuleType):
            continue
        if is_user_module(object.__getattribute__(module, "__dict__"), file_predicate):
            user_modules[name] = module
    return user_modules
