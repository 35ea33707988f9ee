"""The patches of the PostgreSQL drivers. Each adapter is imported only when its driver is."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from retrylab.core.patching.attributes import Patch
from retrylab.core.patching.imports import patch_on_import


def _load_patches(driver: ModuleType) -> Iterable[Patch]:
    patches: Iterable[Patch] = import_module(f"{__package__}.{driver.__name__}").create_patches(
        driver
    )
    return patches


PATCHES = [patch_on_import(name, _load_patches) for name in ("asyncpg", "psycopg")]
