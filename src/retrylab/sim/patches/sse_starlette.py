"""Give each simulated process a separate sse-starlette shutdown watcher.

sse-starlette runs one watcher task per thread, which ends that thread's event streams once the
server's `should_exit` is true. Simulated processes share a thread, so SIGTERM would end the streams
of every instance, or of none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType

from retrylab.core.patching.attributes import Function, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.sim.loop import VirtualLoop, get_current_owner
from retrylab.sim.patches.primitives import intercept_calls


def _create_patches(sse: ModuleType) -> Iterator[Patch]:
    def get_process_state(loop: VirtualLoop, original: Function) -> object:
        states = loop.extensions.setdefault(sse._ShutdownState, defaultdict(sse._ShutdownState))
        assert isinstance(states, defaultdict)
        return states[get_current_owner()]

    if hasattr(sse, "_get_shutdown_state"):  # Older releases have no watcher.
        yield intercept_calls(sse, "_get_shutdown_state", get_process_state, real_threads=False)


PATCHES = [patch_on_import("sse_starlette.sse", _create_patches)]
