"""Adapters that connect client libraries to the simulator.

`httpx.py` and `redis.py` implement the provided clients. The other adapters patch a library so that
a client created by the user's code gets an in-memory pipe instead of a socket. Each of those is
imported only when its library is.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from types import ModuleType

from retrylab.core.patching.attributes import Patch
from retrylab.core.patching.imports import patch_on_import

_ADAPTER_MODULES = {
    "aiohttp": "aiohttp",
    "http.client": "http_client",
    "httpcore": "httpcore",
    "httpcore2": "httpcore",
    "redis": "redis_py",
    "smtplib": "smtplib",
    "urllib3": "urllib3",
}


def _load_patches(module_name: str, library: ModuleType) -> Iterable[Patch]:
    """Import the adapter `module_name`, and return its patches for `library`."""
    adapter = import_module(f"{__name__}.{module_name}")
    patches: Iterable[Patch] = adapter.create_patches(library)
    return patches


PATCHES = [
    patch_on_import(library, partial(_load_patches, module_name))
    for library, module_name in _ADAPTER_MODULES.items()
]
