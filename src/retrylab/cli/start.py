"""The `retrylab start` command, which creates or upgrades a workspace."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from retrylab.workspace import UpgradeResult

__all__ = ["start"]


@click.command(short_help="Create or upgrade your copy of the course, and open it.")
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--launch/--no-launch", default=True, help="Whether to open JupyterLab afterwards.")
def start(directory: Path | None, launch: bool) -> None:
    """Create or upgrade your copy of the course, never overwriting work, and open JupyterLab.

    DIR is the workspace directory. Default: the workspace that you are in, or ./workspace.
    """
    from retrylab import workspace
    from retrylab.workspace import launch as lab

    directory = (directory or workspace.get_default_directory()).expanduser()
    try:
        changes = workspace.create_or_upgrade_workspace(directory)
    except workspace.WorkspaceError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"Error: cannot create a workspace in {directory}: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"Your workspace is {directory.resolve()}")
    _print_changes(changes, workspace.BACKUP_DIRECTORY)
    if launch:
        print(f"Opening {lab.FIRST_LESSON} in JupyterLab. Press Ctrl+C twice to stop.", flush=True)
        lab.launch_lab(directory)


def _print_changes(changes: UpgradeResult, backup: Path) -> None:
    if changes.created_repository:
        print(
            "It is now a git repository of its own, so the enclosing repository does not track\n"
            "it and `git clean` there skips it."
        )
    print(f"Files added: {len(changes.added)}.")
    if changes.updated:
        print(f"Files renewed: {len(changes.updated)}.")
    if changes.removed:
        print(f"Files removed, which the course no longer has: {len(changes.removed)}.")
    if changes.backed_up:
        print(
            f"Old copies that held outputs or settings of yours: {len(changes.backed_up)}. "
            f"They are in {backup}."
        )
    if changes.kept:
        print(f"Files kept as you have them: {len(changes.kept)}.")
    for path in changes.kept:
        new_version = changes.new_versions.get(path)
        print(
            f"  {path}"
            + (f"  (the new version is beside it: {new_version.name})" if new_version else "")
        )
    if changes.new_versions:
        print(
            "Your own files still count. To switch to a new version, copy your work into it and\n"
            "give it the name of your file. To stay with yours, delete the new one."
        )
