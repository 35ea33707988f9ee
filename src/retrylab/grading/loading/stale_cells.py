"""Report differences between the code that the kernel executed and the displayed notebook."""

from __future__ import annotations

from retrylab.grading.loading.statements import PREDEFINED_NAMES, CellStatement, Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.submissions.kernel import NotebookState
from retrylab.grading.submissions.notebook import Cell

__all__ = ["describe_stale_cells", "describe_unexecuted_cell", "list_relevant_cells"]


def describe_stale_cells(notebook: NotebookState, executed: StaticSlice) -> tuple[str, list[str]]:
    """Compare the `executed` answer with the displayed `notebook`, and return (error, warnings).

    The error is not empty if a verdict on the executed code would not apply to the displayed
    code. The warnings accompany a verdict.
    """
    executed_statements = _list_relevant_statements(executed) if executed.definition else []
    warnings = []
    if pending_cells := notebook.pending_cells:
        displayed = StaticSlice(Outline(notebook.displayed), executed.name)
        pending_statements = [
            statement
            for statement in _list_relevant_statements(displayed)
            if statement.cell in pending_cells
        ]
        relevant_cells = {statement.cell for statement in pending_statements + executed_statements}
        for new_cell, old_cell in notebook.edited.items():
            if new_cell in relevant_cells or old_cell in relevant_cells:
                error = f"{_describe_cell(new_cell)} was edited after it was run."
                return f"{error} Run it, and then check again.", []
        for statement in pending_statements:
            for name in sorted(statement.binds & displayed.required_names):
                if not executed.outline.get_binding_statements(name):
                    return describe_unexecuted_cell(statement.cell, name), []
        for statement in pending_statements:
            if statement.binds & displayed.required_names or not statement.is_definition:
                warnings.append(
                    f"{_describe_cell(statement.cell)} has not been run, so it does not count "
                    "here. `retrylab grade` does run it."
                )
                break
    if removed_cell_error := _describe_removed_cell(notebook, executed):
        return removed_cell_error, []
    labels = []
    for statement in executed_statements:
        is_dependency = statement.binds & executed.required_names and not statement.import_path
        is_other_cell = notebook.running.id not in ("", statement.cell.id)
        if is_dependency and is_other_cell and statement.cell.label not in labels:
            labels.append(statement.cell.label)
    if labels:
        label_list = ", ".join(labels[:5])
        if len(labels) > 5:
            label_list += " and more"
        warnings.append(
            f"This is about {label_list} as last run. An edit counts once you run its cell."
        )
    return "", warnings


def _describe_removed_cell(notebook: NotebookState, executed: StaticSlice) -> str:
    """Return an error if only a removed cell of `notebook` binds a name that `executed` needs."""
    for statement in Outline(notebook.removed).statements:
        for name in sorted(statement.binds & executed.required_names - PREDEFINED_NAMES):
            if not executed.outline.get_binding_statements(name):
                return (
                    f"{_describe_cell(statement.cell)} defines {name}, and has not been run since "
                    "it was cut or deleted. Restore it if it is missing, run it, and check again."
                )
    return ""


def list_relevant_cells(selection: StaticSlice) -> list[Cell]:
    """Return the cells whose code can affect the answer of `selection`, in order."""
    statements = _list_relevant_statements(selection) if selection.definition else []
    return list(dict.fromkeys(statement.cell for statement in statements))


def _list_relevant_statements(selection: StaticSlice) -> list[CellStatement]:
    return [
        statement for statement in selection.statements if selection.can_affect_answer(statement)
    ]


def describe_unexecuted_cell(cell: Cell, name: str) -> str:
    return (
        f"{_describe_cell(cell)} defines {name}, and has not been run since the kernel started. "
        "Run it, or choose Run ▸ Run All Above Selected Cell."
    )


def _describe_cell(cell: Cell) -> str:
    """Describe `cell` by its first line, since an unexecuted cell has no execution count."""
    line = cell.source.strip().partition("\n")[0].replace("`", "'")
    return f"The cell that begins `{line[:50]}{'…' if line[50:] else ''}`"
