"""Atomic file replacement."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

__all__ = ["write_file_atomically"]


def write_file_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace `path` with `chunks`, creating its directory. On an error, the file is unchanged."""
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as stream:
            stream.writelines(chunks)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with temporary_path.open("wb") as stream:
            stream.writelines(chunks)
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
