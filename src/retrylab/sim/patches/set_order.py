"""Make the order of a Redis set independent of `PYTHONHASHSEED`, in scripts and in replies."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from retrylab.core.patching.attributes import Function, Patch, set_attribute
from retrylab.core.patching.imports import patch_on_import
from retrylab.sim.loop import VirtualLoop
from retrylab.sim.patches.primitives import intercept_calls


def _get_sort_key(member: object) -> tuple[int, str]:
    """Order `member` by length and then by text, so that integers ascend as they do in Redis."""
    text = member.decode("latin-1") if isinstance(member, bytes) else str(member)
    return len(text), text


class SortedSet(set[Any]):
    """A set that iterates in sorted order. The result of a set operator is a plain set."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_get_sort_key))

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}" if self else "set()"

    def pop(self) -> Any:
        if not self:
            return super().pop()
        member = min(super().__iter__(), key=_get_sort_key)
        self.remove(member)
        return member


def _iter_members(loop: VirtualLoop, original: Function, members: object) -> Iterator[bytes]:
    return iter(sorted(original(members), key=_get_sort_key))


def _create_server_patches(module: ModuleType) -> Iterator[Patch]:
    yield intercept_calls(module.ExpiringMembersSet, "__iter__", _iter_members)


def _create_client_patches(module: ModuleType) -> Iterator[Patch]:
    """Shadow the built-in `set` in `module`, whose callbacks convert replies to sets."""
    yield set_attribute(module, "set", SortedSet)


PATCHES = [
    patch_on_import("fakeredis.model", _create_server_patches),
    # The callbacks' module depends on the version of redis-py.
    patch_on_import("redis._parsers.helpers", _create_client_patches),
    patch_on_import("redis._parsers.response_callbacks", _create_client_patches),
]
