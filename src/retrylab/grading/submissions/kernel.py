"""Reconstruct the open notebook from its kernel's requests and its saved file.

Each execute request names its cell, and the cells that were deleted since the previous request. The
saved file adds the cells' order, and the cells that were edited or have not been run.
"""

from __future__ import annotations

import linecache
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from retrylab.grading.submissions.notebook import Cell, Document, UnreadableFileError, read_document

__all__ = ["KernelTracker", "NotebookState"]


@dataclass(frozen=True)
class NotebookState:
    """The state of the open notebook that is observable from its kernel."""

    executed: Document
    """The cells that still exist, each with the source that it last ran."""
    displayed: Document
    """The cells of `executed` with their saved edits, and the saved cells that were never run."""
    edited: dict[Cell, Cell]
    """Maps an edited cell of `displayed` to the version that ran."""
    running: Cell
    """The cell that is running. It has an id only if a notebook sent the request."""
    saved: Document
    """The notebook's file. It has no cells if the file cannot be read."""
    removed: Document
    """The cells that were cut or deleted. Jupyter does not report that one was restored."""

    @property
    def pending_cells(self) -> set[Cell]:
        return set(self.displayed.cells) - set(self.executed.cells)


class KernelTracker:
    """Records which cells an IPython shell has run."""

    _instance: ClassVar[KernelTracker | None] = None

    @classmethod
    def get_current_tracker(cls) -> KernelTracker | None:
        """Return the tracker of this process's IPython shell, creating it on first use."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if shell and (cls._instance is None or cls._instance.shell is not shell):
            cls._instance = cls(shell)
        return cls._instance if shell else None

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self._cells: dict[str | int, tuple[Cell, object]] = {}
        """Maps a cell's id or number to the cell and the file's modification time at its last run,
        in order of first execution.
        """
        self._count = self._depth = 0
        self._running = Cell("", "")
        self._deleted: dict[str, object] = {}
        self._deleted_cells: dict[str, tuple[Cell, object]] = {}
        """The entries of `_cells` that were deleted and have not been run since."""
        history = shell.history_manager.input_hist_raw[1:]
        if not history:
            # nbval keeps no history, but linecache holds each cell's source for tracebacks.
            names = [name for name in list(linecache.cache) if shell.compile.format_code_name(name)]
            history = ["".join(linecache.getlines(name)) for name in names]
        ids = {
            cell.source.strip(): cell.id for cell in self._read_saved_notebook().cells if cell.id
        }
        for source in history[:-1]:
            self._record_execution(source, ids.get(source.strip()))
        for source in history[-1:]:
            self._record_execution(source, self._get_request_metadata().get("cellId"))
        shell.events.register("pre_run_cell", self._handle_pre_run)
        shell.events.register("post_run_cell", self._handle_post_run)

    def get_notebook_state(self) -> NotebookState:
        saved_document = self._read_saved_notebook()
        saved = {cell.id: cell for cell in saved_document.cells if cell.id}
        if self._cells.keys().isdisjoint(saved):
            saved = {}  # The file is another notebook's, or predates cell ids.
        modification_time, edited = self._get_modification_time(), {}
        executed: dict[str | int, Cell] = {}
        for key, (cell, modification_time_at_run) in self._cells.items():
            current_cell = (
                saved.get(cell.id)
                if saved and modification_time_at_run != modification_time and cell.id
                else cell
            )
            # Jupyter sends no request for a cell that was emptied or converted to Markdown.
            if current_cell and current_cell.source.strip():
                executed[key] = cell
                if current_cell.source.strip() != cell.source.strip():
                    edited[key] = replace(current_cell, label=cell.label)
        order = [*dict.fromkeys([*(k for k in executed if isinstance(k, int)), *saved, *executed])]
        undeleted = {
            key: cell for key, cell in saved.items() if self._deleted.get(key) != modification_time
        }
        displayed = dict([*undeleted.items(), *executed.items(), *edited.items()])
        removed = {key: cell for key, cell in saved.items() if key not in displayed} | {
            key: cell
            for key, (cell, modification_time_at_run) in self._deleted_cells.items()
            if modification_time_at_run == modification_time and key not in displayed
        }
        directory = Path(self.shell.starting_dir)
        document = Document("", (), directory, is_history=not self._running.id)
        return NotebookState(
            replace(document, cells=tuple(executed[key] for key in order if key in executed)),
            replace(document, cells=tuple(displayed[key] for key in order if key in displayed)),
            {cell: executed[key] for key, cell in edited.items()},
            self._running,
            saved_document,
            replace(document, cells=tuple(removed.values())),
        )

    def _handle_pre_run(self, info: Any) -> None:
        self._depth += 1
        if self._depth == 1:  # `%%capture` and `%run` execute nested cells.
            for cell_id in self._get_request_metadata().get("deletedCells") or ():
                if cell_id in self._cells:
                    self._deleted_cells[cell_id] = self._cells.pop(cell_id)
                self._deleted[cell_id] = self._get_modification_time()
            self._record_execution(info.raw_cell, info.cell_id)

    def _handle_post_run(self, result: object) -> None:
        self._depth = max(0, self._depth - 1)

    def _record_execution(self, source: str, cell_id: str | None) -> None:
        self._count += 1
        self._deleted_cells.pop(cell_id or "", None)
        self._running = Cell(f"cell [{self._count}]", source, id=cell_id or "")
        self._cells[cell_id or self._count] = self._running, self._get_modification_time()

    def _get_request_metadata(self) -> dict[str, Any]:
        kernel = getattr(self.shell, "kernel", None)
        return dict(kernel.get_parent().get("metadata") or {}) if kernel else {}

    def _get_notebook_path(self) -> Path:
        """Return the notebook's path, from the session name and the kernel's starting directory."""
        name = self.shell.user_ns.get("__session__") or os.environ.get("JPY_SESSION_NAME", "")
        return Path(self.shell.starting_dir, Path(name).name)

    def _get_modification_time(self) -> object:
        """Return the notebook's `st_mtime_ns`, or None on `OSError`.

        The value is for change detection only, and must not be used as a wall-clock time.
        """
        with suppress(OSError):
            return self._get_notebook_path().stat().st_mtime_ns
        return None

    def _read_saved_notebook(self) -> Document:
        with suppress(UnreadableFileError):
            return read_document(self._get_notebook_path())
        return Document("", ())
