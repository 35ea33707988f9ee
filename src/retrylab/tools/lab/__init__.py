"""Example tools for the lessons. They do not access your files or run real commands.

The tools' docstrings, error messages and output are sent to models, so recordings depend on their
exact text.
"""

from retrylab.tools.lab.database import Database, begin_transaction, commit, execute_sql
from retrylab.tools.lab.office import (
    find_expense_report,
    search_docs,
    send_email,
    submit_expense_report,
    submit_legacy_report,
)
from retrylab.tools.lab.repository import clone, inspect_clone, open_workspace, remove_clone
from retrylab.tools.lab.terminal import open_terminal_session, run_command

__all__ = [
    "Database",
    "begin_transaction",
    "clone",
    "commit",
    "execute_sql",
    "find_expense_report",
    "inspect_clone",
    "open_terminal_session",
    "open_workspace",
    "remove_clone",
    "run_command",
    "search_docs",
    "send_email",
    "submit_expense_report",
    "submit_legacy_report",
]
