"""Mark an output as stale in the front end when a cell that it depends on changes.

The kernel does not receive an edit that was neither run nor saved, so static/stale_outputs.js
compares the sources in the browser, if the front end exposes its notebook to scripts.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import anywidget

from retrylab.views import assets


class _NotebookWatcher(anywidget.AnyWidget):
    _esm = assets.bundle_scripts("stale_outputs.js")


@cache
def _start_watcher() -> _NotebookWatcher:
    """Create the kernel's watcher. Its script runs without being displayed."""
    return _NotebookWatcher()


def watch_sources(source_by_cell_id: Mapping[str, str]) -> dict[str, Any]:
    """Start the watcher, and return metadata for an output that depends on `source_by_cell_id`."""
    _start_watcher()
    return {"retrylab.sources": dict(source_by_cell_id)}
