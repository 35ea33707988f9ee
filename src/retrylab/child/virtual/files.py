"""Tracking of file access during startup, so that a snapshot is used only while it is valid."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

from retrylab.child.patching import apply_patches, route_calls
from retrylab.child.virtual.snapshots import inputs
from retrylab.core.audit import install_audit_hook
from retrylab.core.execution.frames import PACKAGE_DIRECTORY, is_user_file
from retrylab.core.patching.attributes import Function, set_attribute
from retrylab.core.processes.file_signatures import get_file_signature

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_WRITE_EVENTS = {
    *("os.mkdir", "os.rmdir", "os.remove", "os.rename", "os.link", "os.symlink", "os.truncate"),
    *("os.chmod", "os.utime", "sqlite3.connect", "mmap.__new__"),
}
_SYSTEM_DIRECTORIES = ("/dev/", "/proc/", "/sys/", "/etc/", "/usr/share/", "/usr/lib/")
_IMPORT_SYSTEM_MODULES = ("importlib.", "_frozen_importlib", "importlib_metadata", "pkgutil")
_real_stat = os.stat


def _record_file_read(operation: str, path: Any) -> None:
    """Make later snapshots depend on the result of `operation` on `path`."""
    if isinstance(path, int):
        return
    path = os.path.abspath(os.fsdecode(path or "."))
    is_constant = path.endswith(".py") or path.startswith(_SYSTEM_DIRECTORIES)
    if is_constant or (operation, path) in inputs.file_signatures:
        return
    with inputs.suspend_snapshots():
        if not is_user_file(path + os.sep):
            return
    inputs.read_input("files")
    with inputs.suspend_snapshots():
        inputs.file_signatures[operation, path] = get_file_signature(operation, path)


def _handle_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if not inputs.can_snapshot:
        return
    is_write = event in _WRITE_EVENTS
    if not is_write and event not in ("open", "os.listdir", "os.scandir"):
        return
    caller = sys._getframe(1)
    while caller.f_back and caller.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
        caller = caller.f_back  # Skip the wrappers of the file functions.
    if caller.f_globals.get("__name__", "").startswith(_IMPORT_SYSTEM_MODULES):
        return  # Python searches for a module or a plugin, reads it, or caches its bytecode.
    if is_write or (event == "open" and args[2] & _WRITE_FLAGS and args[0] != os.devnull):
        inputs.take_last_snapshot()
    else:
        _record_file_read("read" if event == "open" else "list", args[0])


def _get_file_status(path: Any, **options: Any) -> os.stat_result:
    if inputs.can_snapshot:
        _record_file_read("stat" if options.get("follow_symlinks", True) else "lstat", path)
    return _real_stat(path, **options)


def _track_file_query(
    operation: str, original: Function, path: Any, *args: Any, **options: Any
) -> Any:
    if inputs.can_snapshot:
        _record_file_read(operation, path)
    return original(path, *args, **options)


def install_file_tracking() -> None:
    install_audit_hook(_handle_audit_event)
    # Python raises no audit event for these functions. The import system keeps the real `stat`.
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if _real_stat in functions:
            functions.add(_get_file_status)
    apply_patches(
        set_attribute(os, "stat", _get_file_status),
        route_calls(os, "access", partial(_track_file_query, "stat")),
        route_calls(os, "lstat", partial(_track_file_query, "lstat")),
        route_calls(os, "readlink", partial(_track_file_query, "lstat")),
    )
