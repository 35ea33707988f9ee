"""Creation of a world's databases, for the simulator and for live mode."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from retrylab.core.clients.database import Schema
from retrylab.core.execution.schedule import Schedule
from retrylab.sim.migration import wrap_migration
from retrylab.sim.sql import scratch

if TYPE_CHECKING:
    from retrylab.sim.sql.session import ScratchDatabase


def create_scratch_database(
    schedule: Schedule, schema: Schema, server: str | None, postgres_class_name: str
) -> ScratchDatabase:
    """Create a database with `schema` for the run of `schedule`, in SQLite if `server` is None.

    `postgres_class_name` is an import string, so that a driver is imported only if it is needed.
    """
    database_class: type[ScratchDatabase]
    if callable(schema):
        schema = wrap_migration(schema)
    if server is None:
        from retrylab.sim import sqlite_files
        from retrylab.sim.sql.sqlite import SqliteDatabase as database_class

        sqlite_files.lock_scratch_directories()
        if callable(schema):
            schema = partial(sqlite_files.write_migrated_file, schema)
    elif find_spec("psycopg"):
        database_class = resolve_name(postgres_class_name)
    else:
        schedule.termination.halt_run(
            "unsupported",
            'PostgreSQL requires psycopg. Install it with: pip install "psycopg[binary]"',
        )
    databases = scratch.get_databases()
    database = database_class(schedule, len(databases) + 1)
    databases.append(database)
    database.create_database(schema, server or "")
    return database
