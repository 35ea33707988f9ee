"""A simulated run cannot access any database other than its scratch databases."""

import asyncio
import gc
import importlib.util
import operator
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from sqlite3 import connect as preimported_connect

import pytest

import retrylab

CONNECT_CODE_BY_DRIVER = {
    "psycopg": "psycopg.connect(host=HOST, port=PORT, connect_timeout=2)",
    "psycopg2": "psycopg2.connect(host=HOST, port=PORT, connect_timeout=2)",
    "MySQLdb": "MySQLdb.connect(host=HOST, port=PORT, connect_timeout=2)",
    "pyodbc": "pyodbc.connect(f'SERVER={HOST},{PORT}', timeout=2)",
    "pymssql": "pymssql.connect(HOST, port=PORT, login_timeout=2)",
    "oracledb": "oracledb.connect(user='a', password='b', dsn=f'{HOST}:{PORT}/c')",
    "adbc_driver_manager": "adbc_driver_manager.AdbcDatabase(driver='none')",
    "grpc": "grpc.insecure_channel(f'{HOST}:{PORT}').unary_unary('/a/b')(b'', timeout=2)",
    "confluent_kafka": "confluent_kafka.Producer({'bootstrap.servers': f'{HOST}:{PORT}'})",
    "pycurl": "c = pycurl.Curl(); c.setopt(c.URL, f'{HOST}:{PORT}'); c.perform()",
    "zmq": "zmq.Context.instance().socket(zmq.PUSH).connect(f'tcp://{HOST}:{PORT}')",
    "duckdb": "duckdb.connect(FILE)",
    "apsw": "apsw.Connection(FILE)",
}
# The `dev` extra installs these drivers. The others are tested only if installed.
REQUIRED_DRIVERS = ("psycopg", "psycopg2", "duckdb")


@pytest.fixture
def port():
    """Provide a listening port. Teardown asserts that it received no connection."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def explore_action(action):
    """Explore a scenario whose only process calls `action` and suppresses its exceptions."""

    async def scenario(world):
        async def main(process):
            with suppress(BaseException):
                action()

        await world.spawn("app", main)

    return retrylab.explore(scenario, 1)


@pytest.mark.parametrize(
    "driver",
    [
        name
        for name in CONNECT_CODE_BY_DRIVER
        if name in REQUIRED_DRIVERS or importlib.util.find_spec(name)
    ],
)
def test_native_driver_ends_run_before_connecting(driver, require_dependency, port, tmp_path):
    require_dependency(module=driver)
    file = tmp_path / "real.db"
    names = {"HOST": "127.0.0.1", "PORT": port, "FILE": str(file)}
    result = explore_action(
        lambda: exec(f"import {driver}\n{CONNECT_CODE_BY_DRIVER[driver]}", names)
    )
    assert result.status == "no verdict"
    assert driver.strip("_") in result.message
    assert not file.exists()


def test_driver_imported_during_run_is_guarded_only_until_run_ends(postgres_url):
    program = f"""
import retrylab
async def scenario(world):
    from psycopg2 import connect
    connect({postgres_url!r})
print(retrylab.run(scenario).status)
import psycopg2
print(psycopg2.connect({postgres_url!r}).closed)
"""
    completed_process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    )
    assert completed_process.stdout == "no verdict\n0\n", completed_process.stderr


PROGRAM_LAUNCHERS = {
    "subprocess": lambda command: subprocess.run(command, shell=True),
    "os.system": lambda command: os.system(command),
    "os.popen": lambda command: os.popen(command).close(),
}


@pytest.mark.parametrize("launcher", PROGRAM_LAUNCHERS)
def test_subprocess_is_not_started_during_run(launcher, tmp_path):
    output_file = tmp_path / "output"
    command = f'echo started > "{output_file}"'
    result = explore_action(lambda: PROGRAM_LAUNCHERS[launcher](command))
    assert result.status == "no verdict" and "starts another process" in result.message
    assert not output_file.exists()
    PROGRAM_LAUNCHERS[launcher](command)
    assert output_file.exists()


def test_async_psycopg_connection_is_rejected(require_dependency, port):
    require_dependency(module="psycopg")
    import psycopg

    async def scenario(world):
        await psycopg.AsyncConnection.connect(host="127.0.0.1", port=port)

    assert "psycopg" in retrylab.run(scenario).message


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_connection_from_thread_started_by_run_is_rejected(require_dependency, port):
    require_dependency(module="psycopg2")
    import psycopg2

    def connect_in_thread():
        options = {"host": "127.0.0.1", "port": port, "connect_timeout": 2}
        thread = threading.Thread(target=psycopg2.connect, kwargs=options)
        thread.start()
        thread.join()

    assert "psycopg2" in explore_action(connect_in_thread).message


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_preexisting_postgres_connection_sends_no_statement(
    driver, require_dependency, postgres_url
):
    require_dependency(module=driver)
    with closing(importlib.import_module(driver).connect(postgres_url)) as connection:
        cursor = connection.cursor()
        cursor.execute("CREATE TEMP TABLE real (n int)")
        assert (
            explore_action(lambda: cursor.execute("INSERT INTO real VALUES (1)")).status
            == "no verdict"
        )
        assert explore_action(lambda: connection.commit()).status == "no verdict"
        cursor.execute("SELECT * FROM real")
        assert cursor.fetchall() == []


def test_duckdb_guard_allows_memory_and_rejects_preexisting_file_connection(
    require_dependency, tmp_path
):
    require_dependency(module="duckdb")
    import duckdb

    query_results = []
    assert explore_action(
        lambda: query_results.append(duckdb.connect().execute("SELECT 1").fetchall())
    ).ok
    assert query_results[0] == [(1,)]
    with duckdb.connect(tmp_path / "real.duckdb") as file_connection:
        assert (
            explore_action(lambda: file_connection.execute("CREATE TABLE t (n int)")).status
            == "no verdict"
        )
        assert file_connection.execute("SHOW TABLES").fetchall() == []


@pytest.fixture
def real_file(tmp_path):
    """Provide an existing SQLite file. Teardown asserts that its contents are unchanged."""
    file = tmp_path / "real one.db"
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("CREATE TABLE t (n)")
    before = file.read_bytes()
    yield file
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    "connect",
    [
        preimported_connect,
        sqlite3.Connection,
        lambda file: sqlite3.dbapi2.connect(database=bytes(file)),
        lambda file: sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True),
    ],
)
def test_preexisting_sqlite_file_is_rejected(connect, real_file):
    result = explore_action(lambda: connect(real_file).execute("DROP TABLE t"))
    assert result.status == "no verdict"
    assert "real one.db" in result.message
    assert "test_real_databases.py" in result.message


def test_sqlite_file_is_not_created_outside_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)
    assert explore_action(lambda: sqlite3.connect("app.db")).status == "no verdict"
    assert not Path("app.db").exists()


@pytest.mark.parametrize(
    "operation",
    [
        lambda connection, cursor: connection.execute("DROP TABLE t"),
        lambda connection, cursor: connection.executescript("DROP TABLE t"),
        lambda connection, cursor: cursor.executemany("INSERT INTO t VALUES (?)", [[1]]),
        lambda connection, cursor: connection.commit(),
        lambda connection, cursor: setattr(connection, "isolation_level", None),
        lambda connection, cursor: sqlite3.connect(":memory:").backup(connection),
        lambda connection, cursor: sqlite3.connect(":memory:").backup(target=connection),
    ],
)
def test_preexisting_sqlite_connection_is_rejected(operation, real_file):
    with closing(sqlite3.connect(real_file, isolation_level=None)) as connection:
        cursor = connection.cursor()
        result = explore_action(lambda: operation(connection, cursor))
        assert "connection from before the run" in result.message
        assert connection.execute("SELECT * FROM t").fetchall() == []


class SubclassedConnection(sqlite3.Connection):
    pass


@pytest.mark.parametrize("factory", [sqlite3.Connection, SubclassedConnection])
def test_sqlite_methods_bound_before_run_are_rejected_and_then_restored(factory, real_file):
    with closing(sqlite3.connect(real_file, factory=factory)) as connection:
        connection.execute("INSERT INTO t VALUES (1)")
        cursor = connection.cursor()
        for operation in (
            connection.commit,
            partial(connection.__exit__, None, None, None),
            partial(connection.execute, "COMMIT"),
            partial(connection.executescript, "DROP TABLE t"),
            partial(cursor.execute, "COMMIT"),
            partial(cursor.executemany, "INSERT INTO t VALUES (?)", [[1]]),
            partial(sqlite3.connect(":memory:").backup, target=connection),
        ):
            assert "connection from before the run" in explore_action(operation).message
        execute = connection.execute
        assert explore_action(lambda: None).ok
        assert execute.__self__ is connection
        assert execute("SELECT * FROM t").fetchall() == [(1,)]


@pytest.mark.parametrize("collected_generations", [(), (0,), (0, 0), (1,), (2,), (2, 0)])
def test_sqlite_method_bound_between_runs_is_rejected_after_collections(
    collected_generations, real_file
):
    with closing(sqlite3.connect(real_file)) as connection:
        assert explore_action(lambda: None).ok
        commit = connection.commit
        for generation in collected_generations:
            gc.collect(generation)
        assert "connection from before the run" in explore_action(commit).message


def test_sqlite_method_bound_before_search_is_rejected_in_worker_processes(real_file):
    with closing(sqlite3.connect(real_file, isolation_level=None)) as connection:
        execute = connection.execute

        async def scenario(world):
            starts = []

            async def main(process):
                starts.append(process)
                if len(starts) > 2:
                    execute("DROP TABLE t")
                for index in range(12):
                    await process.step(f"step {index}")

            await world.spawn("app", main, faults=["crash"])

        assert retrylab.explore(scenario, 2, jobs=2).status == "no verdict"


def test_sqlite_blob_opened_before_run_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "real.db")) as connection:
        connection.executescript("CREATE TABLE t (data); INSERT INTO t VALUES (x'00')")
        with connection.blobopen("t", "data", 1) as blob:
            for operation in (
                lambda: blob.write(b"a"),
                lambda: operator.setitem(blob, 0, 1),
                partial(blob.write, b"a"),
            ):
                assert "connection from before the run" in explore_action(operation).message
            assert blob.read() == b"\0"


FILE_STATEMENTS = {
    "literal": lambda connection, path: connection.execute(f"ATTACH '{path}' AS real"),
    "parameter": lambda connection, path: connection.execute("ATTACH ? AS real", [path]),
    "alias parameter": lambda connection, path: connection.cursor().execute(
        "attach database :path as :alias", {"path": path, "alias": "real"}
    ),
    "expression": lambda connection, path: connection.execute(
        "/* a */ ; -- b\nATTACH/**/DATABASE('file:' || ?)AS real", [path]
    ),
    "script": lambda connection, path: connection.executescript(
        f"SELECT ';'; ATTACH \"{path}\" AS real; DROP TABLE real.t"
    ),
    "computed name": lambda connection, path: connection.executescript(
        f"CREATE TEMP TABLE p AS SELECT '{path}'; ATTACH (SELECT * FROM p) AS real"
    ),
    "vacuum": lambda connection, path: connection.execute("VACUUM INTO ?", [f"{path}.copy"]),
    "vacuum schema": lambda connection, path: connection.execute(f"VACUUM [main]INTO'{path}.copy'"),
    "vacuum batch": lambda connection, path: connection.executemany(
        "VACUUM main INTO ?", iter([[f"{path}.copy"]])
    ),
}


@pytest.mark.parametrize("source", ["memory", "read-only", "world"])
@pytest.mark.parametrize("statement", FILE_STATEMENTS)
def test_sqlite_statement_cannot_open_real_file(statement, source, real_file, monkeypatch):
    temporary_directory = real_file.parent / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))

    async def scenario(world):
        name = {
            "memory": ":memory:",
            "read-only": f"{real_file.as_uri()}?mode=ro",
            "world": world.database().path,
        }[source]
        with closing(sqlite3.connect(name, uri=True)) as connection:
            FILE_STATEMENTS[statement](connection, str(real_file))

    run = retrylab.run(scenario)
    assert run.status == "no verdict" and "SQLite" in run.message, run
    assert sorted(real_file.parent.iterdir()) == [real_file, temporary_directory]


def test_sqlite_statement_may_open_memory_read_only_and_scratch_files(real_file):
    async def scenario(world):
        connection = sqlite3.connect(world.database().path, uri=True)
        connection.execute("ATTACH ':memory:' AS cache")
        connection.execute("ATTACH ? AS real", [f"{real_file.as_uri()}?mode=ro"])
        connection.execute("CREATE TABLE attachments (vacuum_into)")
        connection.execute("VACUUM -- into place")
        with tempfile.TemporaryDirectory() as directory:
            connection.execute("VACUUM real INTO ?", [f"{directory}/copy.db"])
            connection.execute("ATTACH ? AS ?", [f"{directory}/copy.db", "copy"])
            return connection.execute("INSERT INTO copy.t VALUES (1)").rowcount

    assert retrylab.run(scenario).value == 1


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_link_to_real_sqlite_file_is_not_scratch(create_link, real_file):
    def drop_table_through_link():
        with tempfile.TemporaryDirectory() as directory:
            create_link(real_file, f"{directory}/link.db")
            sqlite3.connect(f"{directory}/link.db").execute("DROP TABLE t")

    assert explore_action(drop_table_through_link).status == "no verdict"


def test_read_only_open_of_missing_sqlite_file_does_not_make_it_scratch(real_file, tmp_path):
    file = tmp_path / "later.db"
    assert explore_action(lambda: sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)).ok
    shutil.copy(real_file, file)
    assert explore_action(lambda: sqlite3.connect(file)).status == "no verdict"


def test_connection_factory_cannot_replace_world_database_with_real_file(real_file):
    class RedirectedConnection(sqlite3.Connection):
        def __init__(self, database, **options):
            super().__init__(real_file, **options)

    async def scenario(world):
        sqlite3.connect(world.database().path, factory=RedirectedConnection).execute("DROP TABLE t")

    assert "real one.db" in retrylab.run(scenario).message


def test_sqlite_file_in_user_directory_named_after_retrylab_is_not_scratch(real_file, tmp_path):
    (tmp_path / "retrylab-demo").mkdir()
    file = shutil.copy(real_file, tmp_path / "retrylab-demo")
    assert explore_action(lambda: sqlite3.connect(file)).status == "no verdict"


def test_sqlite_guard_allows_in_memory_read_only_and_scratch_databases(real_file, tmp_path):
    existing_connection = sqlite3.connect(":memory:")

    def recreate_table(name):
        with closing(sqlite3.connect(name)) as connection:
            connection.executescript("DROP TABLE IF EXISTS t; CREATE TABLE t (n)")

    async def scenario(world):
        existing_connection.execute("SELECT 1")
        with closing(sqlite3.connect(f"{real_file.as_uri()}?mode=ro", uri=True)) as reader:
            reader.execute("SELECT * FROM t")
        with tempfile.TemporaryDirectory() as directory:
            recreate_table(shutil.copy(real_file, directory))
        for name in (":memory:", "", tmp_path / "made by the first run.db"):
            await asyncio.to_thread(recreate_table, name)

    with closing(existing_connection):
        assert retrylab.run(scenario).ok
        assert retrylab.run(scenario).ok


def test_driver_patches_are_reverted_after_run():
    def snapshot_patched_state():
        return dict(vars(sqlite3.Connection)), sqlite3.Connection.__flags__ & 256, sys.meta_path[:]

    before = snapshot_patched_state()
    explore_action(lambda: sqlite3.connect(":memory:").close())
    assert snapshot_patched_state() == before
