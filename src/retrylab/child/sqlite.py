"""Install the SQLite driver and its file guard in a child process."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from retrylab.child.link import Link
from retrylab.child.patching import apply_patches, route_calls
from retrylab.core.patching.attributes import Patch
from retrylab.core.patching.imports import patch_on_import


class _SqliteLink:
    """The driver's `Link` to the parent's SQLite service."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def call_method(self, method: str, /, *args: Any) -> Any:
        return self._link.call_parent("invoke_sqlite_method", method, *args)

    def notify_method(self, method: str, /, *args: Any) -> None:
        self._link.notify_parent("invoke_sqlite_method", method, *args)


def install_sqlite_driver(link: Link) -> None:
    """Patch sqlite3 on import, so that its statements are executed as steps through `link`."""

    def create_patches(sqlite3: ModuleType) -> Iterator[Patch]:
        from retrylab.core.stores.sqlite.guard import FileGuard, iter_interceptions

        # The first connection follows the last snapshot, so each fork would repeat this import.
        import_module("retrylab.core.stores.sqlite.connection")
        guard = FileGuard(_SqliteLink(link))
        for target, name, handler in iter_interceptions():
            yield route_calls(target, name, partial(handler, guard))

    apply_patches(patch_on_import("sqlite3", create_patches))
