"""Derive a run's randomness from the plan's seed, without affecting the host's generators."""

from __future__ import annotations

import _random
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from retrylab.core.cpython import create_builtin_redirect
from retrylab.core.execution.frames import is_importing_library
from retrylab.core.patching.attributes import Function, Patch, get_original, set_attribute
from retrylab.core.patching.imports import patch_on_import
from retrylab.core.patching.temporary_names import generate_temporary_name
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls
from retrylab.sim.patches.thread_state import current
from retrylab.sim.random_streams import RandomStreams

_host_generator: random.Random = vars(random)["_inst"]
"""The generator behind the functions of the `random` module."""
_seeded_generators: WeakValueDictionary[int, random.Random] = WeakValueDictionary()
"""The generators that requested a seed from the operating system, and got it from a run."""
_seeded_bit_generators: list[Any] = []
"""The same for numpy's generators, which cannot be referenced weakly."""
_generate_real_bytes = get_original(os.urandom)


def _generate_bytes(loop: VirtualLoop, original: Function, size: int) -> Any:
    # A library is imported in one run only, and keeps what it draws after that run.
    if is_importing_library():
        return original(size)
    return current.entropy.system.randbytes(size)


def _seed_generator(
    loop: VirtualLoop, original: Function, generator: random.Random, seed: object = None
) -> None:
    _seeded_generators.pop(id(generator), None)
    if seed is None and not is_importing_library():
        seed = current.entropy.system.getrandbits(64)
        if generator is not _host_generator:
            _seeded_generators[id(generator)] = generator
    _call_on_run_generator(loop, original, generator, seed)


def _call_on_run_generator(
    loop: VirtualLoop, original: Function, generator: random.Random, *args: Any
) -> Any:
    """Call `original` on `generator`, or on the run's generator if it is the `random` module's."""
    return original(current.entropy.module if generator is _host_generator else generator, *args)


def _iter_draw_patches(name: str) -> Iterator[Patch]:
    """Yield the patches that make `random.<name>`, a C method, draw from the run's generator."""
    method = getattr(_random.Random, name)

    def draw_value(*args: Any) -> Any:
        return method(current.entropy.module if current.loop else _host_generator, *args)

    yield create_builtin_redirect(getattr(random, name), draw_value)
    yield set_attribute(_host_generator, name, draw_value)  # For `uniform`, `choice` and the like.


def _generate_temporary_name(loop: VirtualLoop, original: Function, names: object) -> str:
    return generate_temporary_name(current.entropy.temporary_names)


def _create_numpy_patches(module: ModuleType) -> Iterator[Patch]:
    """Route the functions of `numpy.random` to a `RandomState` that belongs to the run."""

    def create_patch(name: str) -> Patch:
        def call_method(loop: VirtualLoop, original: Function, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(current.entropy.numpy, name)(*args, **kwargs)

        return intercept_calls(module, name, call_method, real_threads=False)

    yield from (create_patch(name) for name in module.__all__ if name in vars(module.RandomState))
    yield intercept_calls(module, "default_rng", _create_numpy_generator, real_threads=False)


def _create_numpy_generator(loop: VirtualLoop, original: Function, /, seed: object = None) -> Any:
    generator = original(seed)
    if seed is None:
        _seeded_bit_generators.append(generator.bit_generator)
    return generator


def _reseed_numpy_generators() -> None:
    """Seed the numpy generators of earlier runs from the operating system."""
    while _seeded_bit_generators:
        bit_generator = _seeded_bit_generators.pop()
        seed = int.from_bytes(_generate_real_bytes(16))
        bit_generator.state = type(bit_generator)(seed).state


def _reseed_surviving_generators() -> None:
    """Seed each generator that outlived its run from the operating system."""
    for generator in list(_seeded_generators.values()):
        random.Random.seed(generator)
    _seeded_generators.clear()


def _restore_host_randomness(undo: ExitStack) -> None:
    undo.callback(_reseed_surviving_generators)
    undo.callback(_reseed_numpy_generators)
    undo.callback(setattr, _host_generator, "gauss_next", vars(_host_generator)["gauss_next"])


def seed_entropy(seed: int) -> None:
    _reseed_numpy_generators()
    current.entropy = RandomStreams(seed)
    vars(_host_generator)["gauss_next"] = None  # `gauss` caches every second value.


PATCHES: list[Patch] = [
    _restore_host_randomness,
    # The first call draws a name, which would shift the names of the first run only.
    lambda undo: tempfile.gettempdir(),
    # `uuid4` and `secrets` call `os.urandom`. `Random()` gets its seed directly from the OS.
    intercept_calls(os, "urandom", _generate_bytes, real_threads=False),
    intercept_calls(_random.Random, "seed", _seed_generator, real_threads=False),
    intercept_calls(_random.Random, "getstate", _call_on_run_generator, real_threads=False),
    intercept_calls(_random.Random, "setstate", _call_on_run_generator, real_threads=False),
    *_iter_draw_patches("random"),
    *_iter_draw_patches("getrandbits"),
    intercept_calls(
        vars(tempfile)["_RandomNameSequence"],
        "__next__",
        _generate_temporary_name,
        real_threads=False,
    ),
    patch_on_import("numpy.random", _create_numpy_patches),
]
