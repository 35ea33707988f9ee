"""Tools that clone a repository into an in-memory workspace, one file at a time."""

import hashlib
import time
from typing import Literal

from pydantic import BaseModel

from retrylab.tools.declaration import Context, ToolError, tool
from retrylab.tools.lab.terminal import TIME_LIMIT, Output

_FILES = ("README.md", "app.py", "tests.py")


class Directory(BaseModel):
    state: Literal["missing", "partial", "complete"]
    url: str | None = None
    files: list[str] = []
    commit: str | None = None
    """The commit hash. It is None until the clone is complete."""


@tool(kind="stateful", opens_session=True)
async def open_workspace(context: Context) -> dict[str, Directory]:
    """Make an empty workspace. Returns a session id."""
    return {}


@tool(kind="stateful", session=open_workspace)
async def clone(context: Context, url: str, directory: str) -> Output:
    """Clone into a new directory. A clone that is killed at the time limit leaves a part behind."""
    if directory in context.state:
        raise ToolError(f"{directory} already exists.", code="already-exists")
    kill_at = time.monotonic() + TIME_LIMIT
    cloned = context.state[directory] = Directory(state="partial", url=url)
    for name in _FILES:
        if time.monotonic() > kill_at:
            return Output(exit_code=124, output=f"killed after {TIME_LIMIT:g} s")
        await context.process.step(f"fetch {name}", seconds=0.3)
        cloned.files.append(name)
    cloned.state, cloned.commit = "complete", hashlib.sha256(url.encode()).hexdigest()[:7]
    return Output(exit_code=0, output="done")


@tool(kind="stateful", session=open_workspace)
async def inspect_clone(context: Context, directory: str) -> Directory:
    """Say whether a directory is missing, or holds a partial or a complete clone, and of what."""
    entry: Directory = context.state.get(directory, Directory(state="missing"))
    return entry


@tool(kind="stateful", session=open_workspace)
async def remove_clone(context: Context, directory: str) -> None:
    """Delete a directory and all that is in it, if it is there."""
    if entry := context.state.get(directory):
        await context.process.effect("remove", directory=directory, state=entry.state)
        del context.state[directory]
