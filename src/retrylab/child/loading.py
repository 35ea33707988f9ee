"""Loading of the app or function that an import string names, as uvicorn and gunicorn do it."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from typing import Any

from retrylab.child.link import Link
from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.execution.frames import is_user_file, register_user_paths
from retrylab.core.patching.attributes import Function
from retrylab.core.processes.import_string import ImportString
from retrylab.core.processes.process import ImportStringError, count_required_arguments
from retrylab.core.processes.serialization import pickle_user_modules_by_value


def _compile_user_module(original: Function, loader: Any, name: str) -> Any:
    """Return the code object of the module `name`, compiled from source if it is user code.

    A .pyc file is not invalidated by an edit that preserves the source file's size and its
    modification time in whole seconds.
    """
    if is_user_file(loader.path) and "site-packages" not in loader.path:
        return loader.source_to_code(loader.get_data(loader.path), loader.path)
    return original(loader, name)


def _register_user_package(package: str, link: Link) -> None:
    """Treat `package` as user code here and in the parent, even if it is installed."""
    spec = None if package in ("retrylab", *sys.stdlib_module_names) else find_spec(package)
    if spec:
        directories = [directory + os.sep for directory in spec.submodule_search_locations or ()]
        prefixes = directories or [spec.origin or package]
        register_user_paths(*prefixes)
        link.notify_parent("register_user_paths", *prefixes)


def import_target(code: ImportString, link: Link) -> Any:
    """Import and return the callable that `code` names, or raise `ImportStringError`."""
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.append(os.getcwd())
    sys.argv = [code.module]
    pickle_user_modules_by_value()
    apply_patches(route_calls(SourceFileLoader, "get_code", _compile_user_module))
    _register_user_package(code.module.partition(".")[0], link)
    try:
        target = import_module(code.module)
    except ModuleNotFoundError as error:
        if not f"{code.module}.".startswith(f"{error.name}."):
            raise
        raise ImportStringError(
            f"There is no module {error.name!r} for {code.text!r}. Run from the directory that "
            "you would start the app from, or add that directory to sys.path."
        ) from None
    link.notify_parent("mark_imported")
    for name in code.attribute.split("."):
        if not hasattr(target, name):
            callables = [
                attribute
                for attribute, value in vars(target).items()
                if not attribute.startswith("_") and callable(value)
            ]
            raise ImportStringError(
                f"There is no attribute {name!r} for {code.text!r}. "
                f"Available callables: {', '.join(callables[-10:]) or 'none'}."
            )
        target = getattr(target, name)
    if not callable(target):
        raise ImportStringError(
            f"{code.text!r} is a {type(target).__name__}, which cannot be called."
        )
    return target


def has_process_parameter(code: ImportString, function: Function) -> bool:
    """Return whether `function`, the target of `code`, must be called with a `Process`."""
    return code.arguments is None and count_required_arguments(function) > 0


def bind_arguments(code: ImportString, function: Function) -> Callable[..., Any]:
    """Return `function` bound to the literal arguments of `code`, or raise `ImportStringError`.

    A `Process` parameter is left unbound.
    """
    args, kwargs = code.arguments or ([], {})
    process_placeholder = [None] if has_process_parameter(code, function) else []
    try:
        inspect.signature(function).bind(*process_placeholder, *args, **kwargs)
    except TypeError as error:
        raise ImportStringError(
            f"{code.text!r} cannot be called: {error}. Give it literal arguments, as in "
            f"\"{code.module}:{code.attribute}('test')\"."
        ) from None
    return partial(function, *args, **kwargs)


def is_app_factory(code: ImportString, target: Any) -> bool:
    """Return whether `target`, which `code` names, is an app factory rather than an app.

    An app takes two or three arguments, although a wrapper around an app may declare only `*args`.
    """
    if code.arguments is not None:
        return True
    if count_required_arguments(target) > 1:
        return False
    kinds = [parameter.kind for parameter in inspect.signature(target).parameters.values()]
    return inspect.Parameter.VAR_POSITIONAL not in kinds or inspect.isroutine(target)
