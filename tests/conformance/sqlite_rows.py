"""SQLite situations, each with its result on plain sqlite3."""

import asyncio
import sqlite3
from contextlib import closing

SCHEMA = """
CREATE TABLE jobs (id INT, created TEXT DEFAULT CURRENT_TIMESTAMP);
INSERT INTO jobs (id) VALUES (1), (2), (3);
"""
LOCKED = "OperationalError: database is locked"
WRONG_THREAD = "ProgrammingError: SQLite objects created in a thread can only be used in that same"
SELECT = "SELECT id FROM jobs"
UPDATE = "UPDATE jobs SET id = id + 10"

ROWS = {}


def expect_result(expected):
    def register_row(row):
        ROWS[row] = expected
        return row

    return register_row


def capture_result(function, *args):
    try:
        return function(*args)
    except sqlite3.Error as error:
        return f"{type(error).__name__}: {error}"[: len(WRONG_THREAD)]


def open_autocommit(path):
    return sqlite3.connect(path, timeout=0.01, isolation_level=None)


def try_write(path):
    with closing(open_autocommit(path)) as connection:
        return capture_result(lambda: connection.execute(UPDATE).rowcount)


def read_first_id(path):
    with closing(open_autocommit(path)) as connection:
        return connection.execute("SELECT min(id) FROM jobs").fetchone()[0]


@expect_result([LOCKED, LOCKED, LOCKED, 3])
async def hold_read_lock_until_last_row(path):
    cursor = sqlite3.connect(path).execute(SELECT)
    results = [try_write(path)]
    for _ in cursor:
        results.append(try_write(path))
    return results


@expect_result([3, 3, 3, 3, 3])
async def release_read_lock(path):
    connection, results = sqlite3.connect(path), []
    for finish_cursor in (
        lambda cursor: cursor.close(),
        lambda cursor: cursor.fetchall(),
        lambda cursor: cursor.fetchmany(3),
        lambda cursor: cursor.execute("SELECT 1"),
    ):
        cursor = connection.execute(SELECT)
        finish_cursor(cursor)
        results.append(try_write(path))
    connection.execute("SELECT id, random() FROM jobs").fetchone()
    return [*results, try_write(path)]


@expect_result([LOCKED, LOCKED, LOCKED, 3])
async def hold_read_lock_after_commit_rollback_and_close(path):
    connection, results = sqlite3.connect(path), []
    cursor = connection.execute(SELECT)
    for end_transaction in (connection.commit, connection.rollback, connection.close):
        end_transaction()
        results.append(try_write(path))
    del cursor
    return [*results, try_write(path)]


@expect_result([3, 3, 3, 3, LOCKED, LOCKED])
async def hold_read_lock_only_for_rows_of_main_database(path):
    cursor, results = open_autocommit(path).cursor(), []
    cursor.execute("CREATE TEMP TABLE t AS SELECT 1")
    for sql in (
        "SELECT 1",
        "WITH c AS (VALUES (1), (2)) SELECT * FROM c",
        "SELECT * FROM t",
        f"{SELECT} WHERE id < 0",
        "SELECT count(*) FROM jobs",
        "PRAGMA user_version",
    ):
        cursor.execute(sql)
        results.append(try_write(path))
    return results


@expect_result([3, LOCKED])
async def hold_read_lock_unless_temporary_table_shadows_main_table(path):
    results = []
    for setup_sql in ("CREATE TEMP TABLE jobs AS SELECT 1 AS id", ""):
        cursor = open_autocommit(path).execute(setup_sql)
        cursor.execute(SELECT)
        results.append(try_write(path))
    return results


@expect_result((3, LOCKED, [(1,), (2,), (3,)]))
async def write_on_stale_wal_snapshot(path):
    reader = sqlite3.connect(path)
    reader.execute("PRAGMA journal_mode = WAL")
    cursor = reader.execute(SELECT)
    return try_write(path), capture_result(reader.execute, UPDATE), cursor.fetchall()


@expect_result("OperationalError: database table is locked")
async def drop_table_with_unfinished_cursor(path):
    connection = sqlite3.connect(path)
    _cursor = connection.execute(SELECT)
    return capture_result(connection.execute, "DROP TABLE jobs")


@expect_result(("OperationalError: cannot commit transaction - SQL statements in progress", 11))
async def commit_with_unread_returning_rows(path):
    connection = sqlite3.connect(path)
    cursor = connection.execute(f"{UPDATE} RETURNING id")
    error = capture_result(connection.commit)
    cursor.fetchall()
    connection.commit()
    return error, read_first_id(path)


@expect_result("OperationalError: cannot commit transaction - SQL statements in progress")
async def commit_with_unread_journal_mode(path):
    connection = sqlite3.connect(path)
    _cursor = connection.execute("PRAGMA journal_mode = WAL")
    connection.execute(UPDATE)
    return capture_result(connection.commit)


@expect_result([1, LOCKED, 11, 21, 31])
async def defer_autocommit_until_returning_is_finished(path):
    connection = open_autocommit(path)
    cursor = connection.execute(f"{UPDATE} RETURNING id")
    results = [read_first_id(path), try_write(path)]
    cursor.fetchall()
    results.append(read_first_id(path))
    connection.execute(f"{UPDATE} RETURNING id").close()
    results.append(read_first_id(path))
    connection.execute(f"{UPDATE} RETURNING id")
    return [*results, read_first_id(path)]


@expect_result([LOCKED, LOCKED, False, 1])
async def roll_back_returning_autocommit_that_reader_blocks(path):
    _reader = sqlite3.connect(path).execute(SELECT)
    connection = open_autocommit(path)
    results = [
        capture_result(lambda sql: connection.execute(sql).fetchall(), sql)
        for sql in (f"{UPDATE} RETURNING id", f"{UPDATE} WHERE id = 1 RETURNING id")
    ]
    return [*results, connection.in_transaction, read_first_id(path)]


@expect_result([True, False])
async def wait_for_commit_but_not_for_lock_upgrade(path):
    loop = asyncio.get_running_loop()
    connection = sqlite3.connect(path, timeout=0.3, isolation_level=None)
    other = open_autocommit(path)
    _cursor, has_waited = connection.execute(SELECT), []
    for sql in (SELECT, "BEGIN IMMEDIATE"):
        _other_cursor = other.execute(sql)
        start = loop.time()
        assert capture_result(connection.execute, UPDATE) == LOCKED
        has_waited.append(loop.time() - start >= 0.29)
    return has_waited


@expect_result(([SELECT], {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ}))
async def show_callbacks_only_application_statements(path):
    connection, statements, actions = sqlite3.connect(path), [], set()
    connection.execute("SELECT 0 FROM jobs").fetchall()  # Loads the schema.
    connection.set_trace_callback(statements.append)
    connection.set_authorizer(lambda action, *details: actions.add(action) or sqlite3.SQLITE_OK)
    connection.execute(SELECT).fetchall()
    return statements, actions


@expect_result({WRONG_THREAD})
async def use_connection_on_other_thread(path):
    connection = sqlite3.connect(path)
    cursor = connection.execute(SELECT)
    calls = [
        (connection.execute, SELECT),
        (connection.executescript, SELECT),
        (connection.create_function, "f", 0, int),
        (connection.cursor,),
        (connection.commit,),
        (connection.rollback,),
        (connection.close,),
        (cursor.execute, SELECT),
        (cursor.fetchone,),
        (next, cursor),
        (cursor.close,),
    ]
    return {await asyncio.to_thread(capture_result, *call) for call in calls}


@expect_result(WRONG_THREAD)
async def use_worker_connection_on_loop_thread(path):
    connection = await asyncio.to_thread(sqlite3.connect, path)
    return capture_result(connection.execute, SELECT)


@expect_result([None, None])
async def disable_thread_check(path):
    connections = [
        sqlite3.connect(path, check_same_thread=False),
        sqlite3.connect(path, 5, 0, "", False),
    ]
    return [await asyncio.to_thread(connection.commit) for connection in connections]


@expect_result((None, WRONG_THREAD))
async def use_connection_in_event_loop_of_its_thread(path):
    async def commit_on_both_threads(connection):
        return connection.commit(), await asyncio.to_thread(capture_result, connection.commit)

    return await asyncio.to_thread(
        lambda: asyncio.run(commit_on_both_threads(sqlite3.connect(path)))
    )


@expect_result((1, 4, (0,), "OperationalError: unsafe use of custom()"))
async def call_functions_from_untrusted_schema(path):
    connection = open_autocommit(path)
    connection.create_function("custom", 0, int)
    connection.executescript("""
        CREATE VIEW built_in AS SELECT random(), date('now') FROM jobs;
        CREATE VIEW custom AS SELECT custom();
        PRAGMA trusted_schema = OFF;
    """)
    return (
        connection.execute("INSERT INTO jobs (id) VALUES (4)").rowcount,
        len(connection.execute("SELECT * FROM built_in").fetchall()),
        connection.execute("PRAGMA trusted_schema").fetchone(),
        capture_result(connection.execute, "SELECT * FROM custom"),
    )


@expect_result(3)
async def load_untrusted_schema_with_date_index(path):
    connection = open_autocommit(path)
    connection.execute("PRAGMA trusted_schema = OFF")
    open_autocommit(path).execute("CREATE INDEX by_day ON jobs (date(created))")
    return len(connection.execute(SELECT).fetchall())


async def run_row_by_name(name, path):
    return await globals()[name](path)
