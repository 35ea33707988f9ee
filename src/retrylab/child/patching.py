"""Permanent patches. A child process serves one run, so it never reverts them."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from retrylab.core.patching.attributes import Function, Patch, wrap_function

_never_closed = ExitStack()


def apply_patches(*patches: Patch) -> None:
    for patch in patches:
        patch(_never_closed)


def route_calls(target: object, name: str, handler: Function) -> Patch:
    """Return a patch that routes each call of `target.name` to `handler(original, *args)`."""

    def create_wrapper(original: Function) -> Function:
        def call_handler(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        return call_handler

    return wrap_function(target, name, create_wrapper)


def replace_function(target: object, name: str, replacement: Function) -> Patch:
    """Return a patch that makes `target.name` call `replacement`, and never the original."""
    return route_calls(target, name, lambda _, /, *args, **kwargs: replacement(*args, **kwargs))
