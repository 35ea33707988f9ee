"""PostgreSQL-specific behaviour: server cleanup, row locks, isolation levels and pools."""

import asyncio
import socket
import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest

import retrylab

ACCOUNTS_SCHEMA = "CREATE TABLE a (id INT PRIMARY KEY, n INT); INSERT INTO a VALUES (1, 0), (2, 0)"


@pytest.fixture
def psycopg(postgres_url):
    """Provide the psycopg module.

    Teardown asserts that the server's databases and roles are unchanged.
    """
    import psycopg

    catalog_query = "SELECT datname FROM pg_database UNION SELECT rolname FROM pg_roles ORDER BY 1"
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        before = admin.execute(catalog_query).fetchall()
        yield psycopg
        assert admin.execute(catalog_query).fetchall() == before


@pytest.fixture
def scenario_factory(psycopg, postgres_url):
    """Provide a function that returns a scenario with one process per script, started one second
    apart.
    """

    def create_scenario(*scripts):
        async def scenario(world):
            db = world.database(ACCOUNTS_SCHEMA, server=postgres_url)

            async def run_script(script, delay):
                await asyncio.sleep(delay)
                try:
                    async with await psycopg.AsyncConnection.connect(db.url) as connection:
                        for statement in script:
                            cursor = await connection.execute(statement)
                        return await cursor.fetchall() if cursor.description else None
                except psycopg.Error as error:
                    return type(error).__name__, round(world.now)

            jobs = [
                world.spawn(f"p{n}", lambda process, args=(script, n): run_script(*args))
                for n, script in enumerate(scripts)
            ]
            return await asyncio.gather(*jobs)

        return scenario

    return create_scenario


@pytest.mark.parametrize("error", [AssertionError, KeyboardInterrupt])
def test_scratch_database_is_dropped_when_scenario_raises(error, psycopg, postgres_url):
    names = []

    async def scenario(world):
        db = world.database(ACCOUNTS_SCHEMA, server=postgres_url)
        unclosed_connection = psycopg.connect(db.url)
        names.extend(
            unclosed_connection.execute("SELECT current_database() FROM a FOR UPDATE").fetchone()
        )
        raise error

    with suppress(KeyboardInterrupt):
        retrylab.run(scenario)
    assert names[0].startswith("retrylab_")


def test_connection_to_database_in_server_url_is_rejected(psycopg, postgres_url):
    async def scenario(world):
        world.database(server=postgres_url)
        psycopg.connect(postgres_url)

    result = retrylab.explore(scenario)
    assert result.status == "no verdict" and "a real database" in result.message


@pytest.mark.parametrize("sql", ["DROP DATABASE template1", "SELECT 1; create role intern"])
def test_server_wide_statement_is_not_sent(sql, psycopg, postgres_url):
    async def execute_in_schema(world):
        world.database(sql, server=postgres_url)

    async def execute_in_process(world):
        url = world.database(server=postgres_url).url

        async def main(process):
            psycopg.connect(url, autocommit=True).execute(sql)

        await world.spawn("app", main)

    for scenario in (execute_in_schema, execute_in_process):
        result = retrylab.explore(scenario)
        assert result.status == "no verdict" and "was not sent" in result.message


def test_unreachable_server_gives_no_verdict_without_leaking_password(require_dependency):
    require_dependency(module="psycopg")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://lab:hunter2@127.0.0.1:{closed.getsockname()[1]}/x"

        async def scenario(world):
            world.database(server=url)

        result = retrylab.explore(scenario)
    assert result.status == "no verdict" and "Could not create a scratch database" in result.message
    assert "hunter2" not in repr(result)


@pytest.mark.parametrize("use_postgres", [False, True])
def test_schema_syntax_error_is_reported_and_database_is_dropped(
    use_postgres, psycopg, postgres_url
):
    async def scenario(world):
        world.database("CREATE TABEL a (n INT)", server=postgres_url if use_postgres else None)

    assert "TABEL" in retrylab.run(scenario).message


def test_for_update_blocks_on_locked_row_unless_skip_locked(scenario_factory):
    lock_query = "SELECT id, n FROM a ORDER BY id LIMIT 1 FOR UPDATE"
    scenario = scenario_factory(
        ["UPDATE a SET n = 5 WHERE id = 1"], [lock_query], [f"{lock_query} SKIP LOCKED"]
    )
    run = retrylab.run(scenario, "stall at p0 sql COMMIT")
    assert run.value == [None, [(1, 5)], [(2, 0)]]


def test_crash_releases_advisory_lock(scenario_factory):
    script = ["SELECT pg_advisory_lock(1)", "UPDATE a SET n = n + 1 WHERE id = 1 RETURNING n"]
    run = retrylab.run(scenario_factory(script, script), "crash at p0 sql UPDATE a")
    assert run.value == [[(1,)], [(2,)]]


def test_lock_timeout_expires_in_virtual_time(scenario_factory):
    write = "UPDATE a SET n = 1"
    scenario = scenario_factory([write], ["SET lock_timeout = '30s'", write])
    run = retrylab.run(scenario, "stall for 1min at p0 sql COMMIT")
    assert run.value == [None, ("LockNotAvailable", 31)]


def test_deadlock_aborts_last_waiter_after_one_second(scenario_factory):
    update_first, update_second = (f"UPDATE a SET n = 1 WHERE id = {n}" for n in (1, 2))
    run = retrylab.run(
        scenario_factory([update_first, update_second], [update_second, update_first]),
        "stall at p0 sql UPDATE a #2",
    )
    assert run.value == [("DeadlockDetected", 11), None]


def test_serializable_isolation_rejects_write_skew(scenario_factory):
    begin = ["SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "SELECT sum(n) FROM a"]
    scripts = ([*begin, f"UPDATE a SET n = 1 WHERE id = {n}"] for n in (1, 2))
    run = retrylab.run(scenario_factory(*scripts), "stall at p0 sql UPDATE a")
    assert run.value == [("SerializationFailure", 10), None]


def test_asyncio_timeout_cancels_blocked_statement(psycopg, postgres_url):
    async def scenario(world):
        db = world.database(ACCOUNTS_SCHEMA, server=postgres_url)

        async def increment_balances(process):
            with suppress(TimeoutError):
                async with await psycopg.AsyncConnection.connect(db.url) as connection:
                    async with asyncio.timeout(3):
                        await connection.execute("UPDATE a SET n = n + 1")
            return round(world.now)

        times = await asyncio.gather(
            world.spawn("first", increment_balances), world.spawn("second", increment_balances)
        )
        return times, db.query("SELECT n FROM a")

    run = retrylab.run(scenario, "stall at first sql COMMIT")
    assert run.value == ([10, 3], [(1,), (1,)])


@pytest.mark.parametrize("blocking", [False, True])
def test_psycopg_pool_serializes_access_to_single_connection(
    blocking, require_dependency, psycopg, postgres_url
):
    require_dependency(module="psycopg_pool")
    import psycopg_pool

    insert_sql = "INSERT INTO a VALUES (%s, 0) ON CONFLICT DO NOTHING"

    async def scenario(world):
        db = world.database(ACCOUNTS_SCHEMA, server=postgres_url)

        async def main(process):
            pool_class = (
                psycopg_pool.ConnectionPool if blocking else psycopg_pool.AsyncConnectionPool
            )
            pool = pool_class(db.url, min_size=1, open=blocking)

            def insert_blocking(n):
                with pool.connection() as connection:
                    connection.cursor().executemany(insert_sql, [(n,)])

            async def insert_async(n):
                await pool.open()
                async with pool.connection() as connection:
                    await connection.cursor().executemany(insert_sql, [(n,)])

            insert = partial(asyncio.to_thread, insert_blocking) if blocking else insert_async
            await asyncio.gather(insert(3), insert(4))

        await world.spawn("app", main)
        assert db.query("SELECT count(*) FROM a") == [(4,)]

    result = retrylab.explore(scenario, 1, faults=["crash"])
    assert result.ok and "thread" not in result.message, result


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_sqlite_and_postgres_emit_no_deprecation_warning(scenario_factory):
    async def count_sqlite_rows(world):
        with closing(sqlite3.connect(world.database(ACCOUNTS_SCHEMA).path)) as connection:
            return connection.execute("SELECT count(*) FROM a").fetchall()

    assert retrylab.run(count_sqlite_rows).value == [(2,)]
    assert retrylab.run(scenario_factory(["SELECT count(*) FROM a"])).value == [[(2,)]]
