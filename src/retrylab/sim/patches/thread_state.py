"""Thread-local state that associates a thread with a run."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from retrylab.sim.loop import VirtualLoop
from retrylab.sim.random_streams import RandomStreams
from retrylab.sim.threads import Worker


class _ThreadState(threading.local):
    loop: VirtualLoop | None = None
    """The run's loop, on the loop thread and on worker threads. None on any other thread."""
    entropy: RandomStreams
    worker: Worker | None = None


current = _ThreadState()
real_thread_loops: WeakKeyDictionary[threading.Thread, VirtualLoop] = WeakKeyDictionary()
"""Maps each real thread that a run started to that run's loop."""


@contextmanager
def suspend_patches() -> Iterator[None]:
    """Disable the clock, network and thread patches on the calling thread during the block."""
    loop, current.loop = current.loop, None
    try:
        yield
    finally:
        current.loop = loop
