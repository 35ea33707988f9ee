"""Block a statement's effects outside the copy of its directory, with an audit hook."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from retrylab.core.audit import install_audit_hook
from retrylab.core.execution.frames import is_importing_library

__all__ = ["SideEffectGuard", "StatementBlockedError"]


class StatementBlockedError(Exception):
    """The loader aborted or skipped a statement.

    The message is a verb phrase, to which the caller prepends the statement's location.
    """


# Maps each audit event that modifies a file to the slice of its arguments that holds the paths.
_PATH_ARGUMENTS = {
    **dict.fromkeys(["open", "os.mkdir", "os.remove", "os.rmdir", "os.chmod"], slice(1)),
    **dict.fromkeys(["os.truncate", "shutil.rmtree", "sqlite3.connect"], slice(1)),
    **dict.fromkeys(["os.link", "os.symlink"], slice(1, 2)),
    "os.rename": slice(2),
}
_EXTERNAL_ACTIONS = {
    **dict.fromkeys(["socket.connect", "socket.bind", "socket.sendto"], "use the network"),
    "socket.getaddrinfo": "use the network",
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.exec", "os.fork"], "start a program"),
    **dict.fromkeys(["os.posix_spawn", "os.spawn", "os.startfile"], "start a program"),
    **dict.fromkeys(["os.kill", "os.killpg"], "signal a process"),
}


class SideEffectGuard:
    """An audit hook that blocks a cell's external side effects during grading.

    It prevents accidental side effects, and is not a security sandbox.
    """

    _allowed_directory: Path | None = None
    _files_only = False

    @classmethod
    @contextmanager
    def restrict_to_directory(cls, directory: Path, *, files_only: bool) -> Iterator[None]:
        """Raise `StatementBlockedError` in the enclosed code for effects outside `directory`.

        With `files_only`, allow network access, subprocesses, and writes by a library's import.
        """
        install_audit_hook(_handle_audit_event)
        cls._allowed_directory, cls._files_only = directory, files_only
        try:
            yield
        finally:
            cls._allowed_directory = None

    @classmethod
    def check_event(cls, event: str, arguments: tuple[Any, ...]) -> None:
        """Raise `StatementBlockedError` if the audit `event` with `arguments` is not allowed."""
        if cls._allowed_directory is None:
            return
        if event in _EXTERNAL_ACTIONS and not cls._files_only and not _is_in_socketpair():
            raise StatementBlockedError(f"would {_EXTERNAL_ACTIONS[event]}")
        for file in _get_modified_paths(event, arguments):
            if file.resolve().is_relative_to(cls._allowed_directory):
                continue
            if not (cls._files_only and is_importing_library()):
                raise StatementBlockedError(
                    f"would change {file.name}, outside the notebook's directory"
                )


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    # This is not a method, because CPython calls a bound method as a hook several times slower.
    if event in _PATH_ARGUMENTS or event in _EXTERNAL_ACTIONS:
        SideEffectGuard.check_event(event, arguments)


def _get_modified_paths(event: str, arguments: tuple[Any, ...]) -> list[Path]:
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return []
    paths = [
        path
        for path in arguments[_PATH_ARGUMENTS.get(event, slice(0))]
        if not isinstance(path, int)
    ]
    return [Path(name) for name in map(os.fsdecode, paths) if name not in (os.devnull, ":memory:")]


def _is_in_socketpair() -> bool:
    """Return whether `socketpair` raised the audit event, as an event loop does on Windows."""
    return sys._getframe(3).f_code.co_name.endswith("socketpair")
