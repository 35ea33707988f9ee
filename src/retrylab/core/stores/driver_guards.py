"""Guards for drivers that connect from C code and so bypass Python's sockets.

The run is halted before such a driver connects or sends anything.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from retrylab.core.execution.termination import Termination
from retrylab.core.patching.attributes import AddGuard, Patch
from retrylab.core.patching.imports import patch_on_import
from retrylab.core.stores.unsupported_drivers import UNSUPPORTED_DRIVERS


def reject_driver(
    termination: Termination, driver: str, destination: str = "a real server"
) -> NoReturn:
    """Halt the run as unsupported, because `driver` tried to reach `destination`."""
    termination.halt_run(
        "unsupported",
        f"This code tried to reach {destination} through {driver}, which the simulator does not "
        "support. Nothing was sent. Replace the driver with a fake or, for SQL, use "
        "world.database with sqlite3, psycopg 3 or asyncpg.",
    )


def _create_driver_guards(add_guard: AddGuard, names: str, module: ModuleType) -> Iterator[Patch]:
    """Yield a guard for each of the space-separated dotted `names` that exists in `module`."""
    driver = module.__name__.partition(".")[0].strip("_")

    def reject_call(termination: Termination, /, *args: Any, **kwargs: Any) -> NoReturn:
        reject_driver(termination, driver)

    for dotted_name in names.split():
        *path, name = dotted_name.split(".")
        target: object = module
        for part in path:
            target = getattr(target, part, None)
        if target is not None and hasattr(target, name):
            yield add_guard(target, name, reject_call)


# DuckDB and APSW are embedded databases. In-memory databases are allowed, and files are rejected.


def _create_duckdb_guards(add_guard: AddGuard, duckdb: ModuleType) -> Iterator[Patch]:
    connection = duckdb.DuckDBPyConnection
    execute, cursor = connection.execute, connection.cursor

    def check_database(
        termination: Termination, /, database: object = "", *args: Any, **kwargs: Any
    ) -> None:
        if str(database) not in ("", ":default:") and not str(database).startswith(":memory:"):
            reject_driver(termination, "duckdb", f"the database {database}")

    def check_connection(termination: Termination, self: Any, /, *args: Any, **kwargs: Any) -> None:
        with cursor(self) as probe_cursor:
            for (path,) in execute(probe_cursor, "SELECT path FROM duckdb_databases()").fetchall():
                check_database(termination, path or "")

    yield add_guard(duckdb, "connect", check_database)
    for name in ("execute", "executemany", "sql", "query", "from_query", "append", "table"):
        yield add_guard(connection, name, check_connection)


def _create_apsw_guards(add_guard: AddGuard, apsw: ModuleType) -> Iterator[Patch]:
    def check_filename(
        termination: Termination, _: object, /, filename: str, *args: Any, **kwargs: Any
    ) -> None:
        if filename not in ("", ":memory:"):
            reject_driver(termination, "apsw", f"the database {filename}")

    def check_cursor(termination: Termination, cursor: Any, /, *args: Any, **kwargs: Any) -> None:
        check_filename(termination, None, cursor.connection.filename)

    yield add_guard(apsw.Connection, "__init__", check_filename)
    yield add_guard(apsw.Cursor, "execute", check_cursor)
    yield add_guard(apsw.Cursor, "executemany", check_cursor)


def create_driver_patches(add_guard: AddGuard) -> list[Patch]:
    """Return the patches that guard every unsupported driver, each created by `add_guard`."""
    return [
        *(
            patch_on_import(module, partial(_create_driver_guards, add_guard, names))
            for module, names in UNSUPPORTED_DRIVERS.items()
        ),
        patch_on_import("duckdb", partial(_create_duckdb_guards, add_guard)),
        patch_on_import("apsw", partial(_create_apsw_guards, add_guard)),
    ]
