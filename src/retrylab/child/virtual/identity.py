"""Derive the randomness and the hostname of a child process from its identity."""

from __future__ import annotations

import os
import random
import socket
import tempfile
from collections.abc import Callable
from functools import cache
from typing import Any

from retrylab.child.patching import apply_patches, replace_function, route_calls
from retrylab.child.virtual.snapshots import inputs
from retrylab.core.execution.frames import Frames, get_thread_stack, is_importing_library
from retrylab.core.patching.attributes import Function, get_original
from retrylab.core.patching.temporary_names import generate_temporary_name
from retrylab.core.processes import serialization

_generate_real_bytes: Callable[[int], bytes] = get_original(os.urandom)


@cache
def _get_generator(stream_name: str) -> random.Random:
    return random.Random(f"{stream_name} {inputs.read_input('identity')}")


def _generate_bytes(size: int) -> bytes:
    """Return `size` seeded random bytes.

    A library's import uses a separate generator, so that preloading the library does not change the
    random values of other code.
    """
    # A reference to its own frame would be a cycle, which delays the finalizers of the callers.
    stack = get_thread_stack()[:-1]
    if any(frame.f_globals is vars(serialization) for frame, _ in stack):
        # cloudpickle identifies a class by a `uuid4`. With seeded IDs, the parent would mistake a
        # class for a different one from an earlier run.
        return _generate_real_bytes(size)
    stream_name = _find_importing_library(stack) or "entropy"
    return _get_generator(stream_name).randbytes(size)


def _find_importing_library(stack: Frames) -> str | None:
    """Return the name of the library module whose import `stack` shows, or None."""
    if not is_importing_library(stack):
        return None
    module_frames = [frame for frame, _ in stack if frame.f_code.co_name == "<module>"]
    return module_frames[-1].f_globals.get("__name__")


def _seed_generator(original: Function, *args: Any, **kwargs: Any) -> None:
    generator, *rest = args
    seed = rest[0] if rest else kwargs.pop("a", None)
    original(generator, _generate_bytes(16) if seed is None else seed, *rest[1:], **kwargs)


class _GlobalGenerator:
    """Saves and restores the state of `random`, whose C functions cannot be intercepted."""

    def __init__(self) -> None:
        self._state = random.getstate()

    def save_state(self) -> None:
        """Save the state before a snapshot. If it changed, mark the "identity" input as read."""
        if random.getstate() != self._state:
            inputs.read_names.add("identity")
        self._state = random.getstate()

    def restore_state(self) -> None:
        if "identity" in inputs.read_names:
            random.setstate(self._state)
        else:
            random.seed(str(inputs.values["identity"]))
            self._state = random.getstate()


def install_identity() -> None:
    generator = _GlobalGenerator()
    inputs.before_snapshot.append(generator.save_state)
    inputs.after_start.append(generator.restore_state)
    apply_patches(
        replace_function(os, "urandom", _generate_bytes),
        route_calls(random.Random, "seed", _seed_generator),
        replace_function(
            vars(tempfile)["_RandomNameSequence"],
            "__next__",
            lambda names: generate_temporary_name(_get_generator("tempfile")),
        ),
        # Code uses the hostname as the owner of a lock, or as the name of a stream's consumer.
        replace_function(socket, "gethostname", lambda: inputs.read_input("identity").name),
    )
    random.seed = vars(random)["_inst"].seed
