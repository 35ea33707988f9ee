"""Signatures for detecting a change in the result of a file operation."""

from __future__ import annotations

import hashlib
import os
import stat

# A child process replaces these with functions that call `get_file_signature`.
from os import readlink as _read_link
from os import stat as _get_file_status


def get_file_signature(operation: str, path: str) -> object:
    """Return a value that changes with the result of `operation` on `path`.

    `operation` is "read", "list", "stat" or "lstat". Timestamps are excluded, because a scenario
    rewrites the same files in every schedule.
    """
    try:
        status = _get_file_status(path, follow_symlinks=operation != "lstat")
        if operation == "list":
            return sorted(os.listdir(path))
        if stat.S_ISLNK(status.st_mode):
            return _read_link(path)
        if not stat.S_ISREG(status.st_mode):
            return status.st_mode
        if operation != "read":
            return status.st_mode, status.st_size
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        return str(error.errno)
