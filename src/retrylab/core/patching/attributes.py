"""Revertible replacement of attributes and functions, including those implemented in C."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from retrylab.core import cpython

Function = Callable[..., Any]
Patch = Callable[[ExitStack], object]
"""A function that applies a change, and pushes the callback that reverts it onto the stack."""
AddGuard = Callable[[object, str, Function], Patch]
"""Given `target`, `name` and `check`, returns a patch that calls `check(termination, *args)` before
`target.name` during a run.
"""


def set_attribute(target: object, name: str, value: object) -> Patch:
    """Return a patch that sets `target.name` to `value`, even if `target` is a C type."""

    def apply_patch(undo: ExitStack) -> None:
        if name in vars(target):
            undo.callback(_mutate_attribute, setattr, target, name, vars(target)[name])
        else:
            undo.callback(_mutate_attribute, delattr, target, name)
        _mutate_attribute(setattr, target, name, value)
        if name == "__init__" and cpython.is_immutable_type(target):
            assert isinstance(target, type)
            # Cython classes have a vectorcall constructor, which would bypass the new `__init__`.
            cpython.disable_vectorcall(target, undo)

    return apply_patch


def wrap_function(
    target: object,
    name: str,
    create_wrapper: Callable[[Function], Function],
    *,
    in_place: bool = False,
) -> Patch:
    """Return a patch that replaces the function `target.name` with `create_wrapper(original)`.

    A module-level function is modified in place if its calling convention allows, because
    `from time import monotonic` and `def f(timer=time.monotonic)` keep references that no search
    of namespaces could find. With `in_place`, so is a method, which covers existing bound methods.
    """
    attribute = inspect.getattr_static(target, name)
    is_descriptor = isinstance(attribute, classmethod | staticmethod)
    function = attribute.__func__ if is_descriptor else attribute
    in_place = in_place or (isinstance(target, ModuleType) and _can_redirect_function(function))
    original = get_original(function) if in_place else function
    wrapper = wraps(function)(create_wrapper(original))
    if not in_place:
        return set_attribute(target, name, type(attribute)(wrapper) if is_descriptor else wrapper)
    if isinstance(function, FunctionType):
        return _create_python_redirect(function, wrapper)
    return cpython.create_builtin_redirect(function, wrapper)


@cache
def get_original(function: Function) -> Function:
    """Return a copy of `function` that in-place patches do not affect.

    The first call must precede any patch of `function`, so make it at import time.
    """
    if not isinstance(function, FunctionType):
        return cpython.copy_builtin(function)
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _mutate_attribute(operation: Function, target: object, *args: object) -> None:
    """Call `operation`, which is `setattr` or `delattr`, even if `target` is an immutable type."""
    if isinstance(target, type) and cpython.is_immutable_type(target):
        with cpython.allow_type_mutation(target):
            operation(target, *args)
    else:
        operation(target, *args)


def _can_redirect_function(function: Function) -> bool:
    if isinstance(function, BuiltinFunctionType):
        return cpython.can_redirect_builtin(function)
    return isinstance(function, FunctionType)


def _create_python_redirect(function: FunctionType, replacement: Function) -> Patch:
    """Return a patch that swaps the code of `function` for code that calls `replacement`."""

    def forward_call(*args: Any, _replacement: Function, **kwargs: Any) -> Any:
        return _replacement(*args, **kwargs)

    async def forward_async_call(*args: Any, _replacement: Function, **kwargs: Any) -> Any:
        return await _replacement(*args, **kwargs)

    # Python 3.13 warns if a coroutine function gets non-coroutine code, or the reverse.
    forwarder = forward_async_call if inspect.iscoroutinefunction(function) else forward_call

    def apply_patch(undo: ExitStack) -> None:
        defaults = {**(function.__kwdefaults__ or {}), "_replacement": replacement}
        for name, value in (("__kwdefaults__", defaults), ("__code__", forwarder.__code__)):
            undo.callback(setattr, function, name, getattr(function, name))
            setattr(function, name, value)

    return apply_patch
