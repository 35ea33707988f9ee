"""An IPython exception handler that explains common mistakes in a learner's notebook."""

from __future__ import annotations

import re
from types import TracebackType
from typing import Any

from retrylab.course import LESSONS
from retrylab.grading.exercises.catalog import CatalogError
from retrylab.grading.submissions.kernel import KernelTracker

__all__ = ["install_exception_handler"]


def install_exception_handler() -> None:
    """Handle `NameError` and `CatalogError` in the kernel, unless it has a custom handler."""
    kernel = KernelTracker.get_current_tracker()
    if kernel and not kernel.shell.custom_exceptions:
        kernel.shell.set_custom_exc((NameError, CatalogError), _show_exception)


def _show_exception(
    shell: Any,
    error_class: type,
    error: Exception,
    traceback: TracebackType,
    tb_offset: int | None = None,
) -> None:
    """Display a card with the cause of `error`, or the traceback if the cause is unknown.

    The cell still counts as failed, so Run All stops at it.
    """
    from IPython.display import display

    from retrylab.views.cards import render_card

    cause = _explain_name_error(error) if isinstance(error, NameError) else str(error)
    if cause:
        display({"text/plain": cause, "text/html": render_card("no verdict", cause)}, raw=True)  # type: ignore[no-untyped-call]
    else:
        shell.showtraceback((error_class, error, traceback), tb_offset=tb_offset)


def _explain_name_error(error: NameError) -> str:
    """Return the likely cause of `error` in the learner's notebook, or "" if none is found."""
    from retrylab.grading.loading.mistake_hints import suggest_quotes, suggest_rename
    from retrylab.grading.loading.stale_cells import describe_unexecuted_cell
    from retrylab.grading.loading.statements import Outline
    from retrylab.grading.loading.text_cells import describe_text_cells

    kernel, name = KernelTracker.get_current_tracker(), error.name
    if not kernel or not name:
        return ""
    notebook = kernel.get_notebook_state()
    outline, pending_cells = Outline(notebook.displayed), notebook.pending_cells
    answer_names = outline.checked_names.union(*(lesson.exercises for lesson in LESSONS))
    for statement in outline.statements:
        defines_answer = statement.cell == notebook.running and statement.binds & answer_names
        if defines_answer and name in statement.uses:
            advice = suggest_quotes(statement.node, error)
            if advice:
                return advice
    for statement in outline.binders[name]:
        if statement.cell in pending_cells:
            return describe_unexecuted_cell(statement.cell, name)
    if outline.binders[name]:
        return ""
    warnings = describe_text_cells(notebook.saved, name, None)
    if warnings:
        return warnings[0]
    if re.search(rf"\bcheck\(\s*{name}\b", notebook.running.source):
        exercises = (
            e for lesson in LESSONS if name in lesson.exercises for e in lesson.load_exercises()
        )
        advice = "".join(
            suggest_rename(e, outline, answer_names) for e in exercises if e.name == name
        )
        return f"Nothing named {name} has been defined. " + (
            advice or "Run the cell with your answer, and check that it has this name."
        )
    return ""
