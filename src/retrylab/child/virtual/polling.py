"""Implement `select` and `poll` on the endpoints of a child process, in virtual time."""

from __future__ import annotations

import select
import selectors
from collections.abc import Iterable
from typing import Any

from retrylab.child.patching import apply_patches
from retrylab.child.virtual.endpoints import endpoints
from retrylab.child.virtual.scheduler import scheduler
from retrylab.core.patching.attributes import set_attribute

select_real_descriptors = select.select


def _get_descriptor(file: Any) -> int:
    return file if isinstance(file, int) else int(file.fileno())


def _is_ready(descriptor: int, is_read: bool) -> bool:
    """Return whether `descriptor` is readable or, if `is_read` is false, writable."""
    if endpoint := endpoints.get(descriptor):
        return endpoint.is_readable or not is_read
    readers, writers = ([descriptor], []) if is_read else ([], [descriptor])
    try:
        return any(select_real_descriptors(readers, writers, [], 0))
    except (OSError, ValueError):  # Another thread has closed it.
        return False


def _select_files(
    readers: Iterable[Any], writers: Iterable[Any], others: Any, timeout: float | None = None
) -> tuple[list[Any], list[Any], list[Any]]:
    if not scheduler.is_current_thread_scheduled:
        return select_real_descriptors(readers, writers, others, timeout)
    reads = [(file, _get_descriptor(file)) for file in readers]
    writes = [(file, _get_descriptor(file)) for file in writers]

    def get_ready_files() -> tuple[list[Any], list[Any], list[Any]]:
        readable = [file for file, descriptor in reads if _is_ready(descriptor, is_read=True)]
        writable = [file for file, descriptor in writes if _is_ready(descriptor, is_read=False)]
        return readable, writable, []

    scheduler.wait_until(lambda: any(get_ready_files()), timeout)
    return get_ready_files()


class _Poller:
    """The object that `select.poll` returns."""

    def __init__(self) -> None:
        self._event_masks: dict[int, int] = {}

    def register(self, file: Any, event_mask: int | None = None) -> None:
        default_mask = select.POLLIN | select.POLLOUT
        self._event_masks[_get_descriptor(file)] = (
            default_mask if event_mask is None else event_mask
        )

    modify = register

    def unregister(self, file: Any) -> None:
        del self._event_masks[_get_descriptor(file)]

    def poll(self, timeout: float | None = None) -> list[tuple[int, int]]:
        """Return the ready descriptors and their events. `timeout` is in milliseconds."""
        masks = self._event_masks.items()
        readable, writable, _ = _select_files(
            [descriptor for descriptor, mask in masks if mask & select.POLLIN],
            [descriptor for descriptor, mask in masks if mask & select.POLLOUT],
            [],
            None if timeout is None or timeout < 0 else timeout / 1000,
        )
        events = dict.fromkeys(readable, select.POLLIN)
        for descriptor in writable:
            events[descriptor] = events.get(descriptor, 0) | select.POLLOUT
        return list(events.items())


class _Selector(selectors.SelectSelector):
    """A selector that reports events in registration order, independent of descriptor numbers."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys = list(self.get_map().values())
        readable, writable, _ = _select_files(
            [key.fd for key in keys if key.events & selectors.EVENT_READ],
            [key.fd for key in keys if key.events & selectors.EVENT_WRITE],
            [],
            timeout,
        )
        ready = []
        for key in keys:
            events = selectors.EVENT_READ if key.fd in readable else 0
            events |= selectors.EVENT_WRITE if key.fd in writable else 0
            if events:
                ready.append((key, events))
        return ready


def install_polling() -> None:
    apply_patches(set_attribute(select, "select", _select_files))
    if hasattr(select, "poll"):
        apply_patches(
            set_attribute(select, "poll", _Poller),
            # Modules that are already imported, such as `socketserver`, refer to this class.
            set_attribute(selectors.PollSelector, "_selector_cls", _Poller),
        )
    # Libraries use these interfaces only if they exist.
    for name in ("epoll", "kqueue", "devpoll"):
        vars(select).pop(name, None)
    for name in dir(selectors):
        if name.endswith("Selector") and "Base" not in name:
            apply_patches(set_attribute(selectors, name, _Selector))
