"""Installs and runs lesson 15's Node project."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

__all__ = ["NoNode", "NodeProject", "install"]

_MIN_NODE_VERSION = (18, 17)
_INSTALL_TIMEOUT_SECONDS = 100
_NPM_CI = ("ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")


class NoNode(Exception):
    """Raised when Node or the project's npm packages are unavailable."""


@dataclass(frozen=True)
class NodeProject:
    node: str
    directory: Path

    async def run(self, script: str, **request: Any) -> Any:
        """Send `request` to `script` as JSON, and return the JSON that it prints."""
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(
            self.node, script, cwd=self.directory, stdin=pipe, stdout=pipe, stderr=pipe
        )
        stdout, stderr = await child.communicate(json.dumps(request).encode())
        if child.returncode:
            raise RuntimeError(
                f"{script} failed with exit code "
                f"{child.returncode}:\n{stderr.decode(errors='replace')}"
            )
        return json.loads(stdout)


def install(project: str | Path) -> NodeProject:
    """Copy `project` to the user's cache, where its locked packages are installed once."""
    node, npm = _find_executable("node"), _find_executable("npm")
    version = subprocess.run([node, "--version"], capture_output=True, text=True).stdout.strip()
    major_and_minor = version.lstrip("v").split(".")[:2]
    if tuple(int(part) for part in major_and_minor if part.isdigit()) < _MIN_NODE_VERSION:
        raise NoNode(f"Node {version} is too old: the AI SDK needs 18.17 or newer.")
    project = Path(project)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "retrylab", "node")
    try:
        manifests = [project / "package.json", project / "package-lock.json"]
        packages = _copy_to_cache(
            manifests, cache, lambda directory: _install_packages(npm, directory)
        )
        # Node looks for packages in a script's parent directories.
        return NodeProject(node, _copy_to_cache(sorted(project.glob("*.mjs")), packages))
    except OSError as error:
        raise NoNode(f"The Node project could not be set up: {error}") from error


def _find_executable(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise NoNode(
        f"{name} is not on PATH. Install Node, which includes it, from https://nodejs.org."
    )


def _copy_to_cache(
    files: list[Path], parent: Path, prepare: Callable[[Path], None] | None = None
) -> Path:
    """Copy `files` to a subdirectory of `parent` named by their hash, and return its path.

    `prepare` runs on the copy before an atomic rename, so concurrent callers never see a partial
    directory.
    """
    contents = {file.name: file.read_bytes() for file in files}
    target = parent / hashlib.sha256(repr(contents).encode()).hexdigest()[:12]
    if target.is_dir():
        return target
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "project")
        staging_directory.mkdir()
        for name, content in contents.items():
            (staging_directory / name).write_bytes(content)
        if prepare:
            prepare(staging_directory)
        try:
            staging_directory.rename(target)
        except OSError:
            if not target.is_dir():
                raise
    return target


def _install_packages(npm: str, directory: Path) -> None:
    try:
        completed = subprocess.run(
            [npm, *_NPM_CI], cwd=directory, capture_output=True, timeout=_INSTALL_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise NoNode(
            f"npm did not finish in {_INSTALL_TIMEOUT_SECONDS} s. Check the network connection to "
            "the npm registry."
        ) from None
    if completed.returncode:
        reason = completed.stderr.decode(errors="replace").strip()[:500]
        raise NoNode(f"npm could not install the AI SDK:\n{reason}")
