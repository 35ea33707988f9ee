"""Provides a LangGraph checkpointer that outlives a process. Requires the frameworks extra."""

from __future__ import annotations

from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from retrylab.core.processes.process import Process

__all__ = ["CheckpointDatabase"]


class CheckpointDatabase:
    """A fake Postgres database: LangGraph's in-memory saver, stored outside the processes."""

    def __init__(self) -> None:
        self._tables = InMemorySaver()

    def saver(self, process: Process) -> InMemorySaver:
        """Return a connection for `process`. Each write is a step, so a crash can precede it."""
        return _Connection(self._tables, process)


class _Connection(InMemorySaver):
    def __init__(self, tables: InMemorySaver, process: Process) -> None:
        vars(self).update(vars(tables))
        self._process = process

    async def aput(self, *args: Any, **kwargs: Any) -> Any:
        await self._process.step("save checkpoint")
        return await super().aput(*args, **kwargs)

    async def aput_writes(self, *args: Any, **kwargs: Any) -> None:
        await self._process.step("save writes")
        await super().aput_writes(*args, **kwargs)
