"""Statements are steps, and behave identically for every SQLite and PostgreSQL driver."""

import asyncio
import gc
import inspect
import sqlite3
import weakref
from contextlib import asynccontextmanager, suppress

import pytest

import retrylab
from retrylab.views.diagram import render_diagram_svg

UNCONSTRAINED_SCHEMA = "CREATE TABLE orders (k TEXT)"
UNIQUE_KEY_SCHEMA = "CREATE TABLE orders (k TEXT UNIQUE)"
DRIVERS = [
    "sqlite3",
    "sqlite3 in a thread",
    "aiosqlite",
    "psycopg",
    "psycopg in a thread",
    "async psycopg",
]


class Driver:
    """An async adapter for any driver in `DRIVERS`.

    A blocking driver runs on the event loop or, if its name contains "thread", in a worker thread.
    """

    def __init__(self, name, server):
        self.name, self.server = name, server

    def create_database(self, world, schema):
        self.db = world.database(schema, server=self.server)
        return self.db

    async def call_driver(self, function, *args):
        if "thread" in self.name:
            return await asyncio.to_thread(function, *args)
        result = function(*args)
        return await result if inspect.isawaitable(result) else result

    @asynccontextmanager
    async def open_connection(self):
        if self.server:
            import psycopg

            connection_class = (
                psycopg.AsyncConnection if "async" in self.name else psycopg.Connection
            )
            connection = await self.call_driver(connection_class.connect, self.db.url)
        else:
            connection = await self.call_driver(
                __import__(self.name.split()[0]).connect, self.db.path
            )

        async def execute_sql(text):
            if text in ("commit", "rollback"):
                return await self.call_driver(getattr(connection, text))
            cursor = await self.call_driver(connection.execute, text)
            return await self.call_driver(cursor.fetchall) if cursor.description else None

        try:
            yield execute_sql
        finally:
            await self.call_driver(connection.close)

    def make_insert_main(self, key="a", delay=0):
        async def main(process):
            await asyncio.sleep(delay)
            async with self.open_connection() as execute_sql:
                await execute_sql(f"INSERT INTO orders VALUES ('{key}') ON CONFLICT DO NOTHING")
                await execute_sql("commit")

        return main


@pytest.fixture(params=DRIVERS)
def driver(request, require_dependency):
    if "psycopg" in request.param:
        return Driver(request.param, request.getfixturevalue("postgres_url"))
    require_dependency(module=request.param.split()[0])
    return Driver(request.param, None)


def explore_check_then_insert(driver, schema):
    async def create_order(delay):
        await asyncio.sleep(delay)
        async with driver.open_connection() as execute_sql:
            while True:
                with suppress(sqlite3.OperationalError):  # Locked for more than 5 s.
                    if not await execute_sql("SELECT k FROM orders WHERE k = 'a'"):
                        await execute_sql("INSERT INTO orders VALUES ('a') ON CONFLICT DO NOTHING")
                    return await execute_sql("commit")
                await execute_sql("rollback")

    async def scenario(world):
        db = driver.create_database(world, schema)
        await asyncio.gather(
            world.spawn("first", lambda process: create_order(0)),
            world.spawn("second", lambda process: create_order(1)),
        )
        assert db.query("SELECT k FROM orders") == [("a",)], "Expected exactly one order."

    return retrylab.explore(scenario, 1)


def test_explore_finds_check_then_insert_race(driver):
    run = explore_check_then_insert(driver, UNCONSTRAINED_SCHEMA).counterexample
    assert str(run.plan) == "stall at first sql INSERT orders #1"
    assert run.message == "Expected exactly one order."


def test_explore_finds_no_race_with_unique_constraint(driver):
    result = explore_check_then_insert(driver, UNIQUE_KEY_SCHEMA)
    assert result.ok, result
    assert "no effect" not in result.message


def test_crash_rolls_back_transaction_and_releases_lock(driver):
    async def scenario(world):
        db = driver.create_database(world, UNIQUE_KEY_SCHEMA)
        keys = iter("ab")

        async def main(process):
            await driver.make_insert_main(next(keys))(process)

        await world.spawn("app", main)
        return db.query("SELECT k FROM orders")

    run = retrylab.run(scenario, "crash at app sql COMMIT")
    assert run.value == [("b",)]
    assert "rolls back the transaction of app" in repr(run)


def test_commit_persists_after_drop_store_reply(driver):
    async def scenario(world):
        db = driver.create_database(world, UNCONSTRAINED_SCHEMA)
        await world.spawn("app", driver.make_insert_main())
        return db.query("SELECT k FROM orders")

    run = retrylab.run(scenario, "drop-store-reply at app sql COMMIT")
    assert "raises OperationalError" in repr(run)
    assert run.value == [("a",), ("a",)]  # The restarted job repeats its INSERT.


def test_uncommitted_write_blocks_writer_in_virtual_time_and_is_invisible_to_query(driver):
    async def scenario(world):
        db = driver.create_database(world, UNIQUE_KEY_SCHEMA)
        world.spawn("holder", driver.make_insert_main())
        waiter = world.spawn("waiter", driver.make_insert_main(delay=1))
        await asyncio.sleep(2)
        assert db.query("SELECT * FROM orders") == []
        await waiter
        return world.now

    run = retrylab.run(scenario, "stall for 3s at holder sql COMMIT")
    assert 3 < run.value < 3.2, run
    results = [event["answer"] for event in run.trace if event.lane == "waiter"]
    assert results == ["waits for a lock", "0 rows", "done"]


def test_statement_blocks_its_process_only_when_called_synchronously_on_loop(driver):
    async def scenario(world):
        driver.create_database(world, UNIQUE_KEY_SCHEMA)

        async def main(process):
            insert = asyncio.create_task(driver.make_insert_main(delay=1)(process))
            await asyncio.sleep(2)
            wake_time = world.now
            await insert
            return wake_time

        world.spawn("holder", driver.make_insert_main())
        return await world.spawn("waiter", main)

    wake_time = retrylab.run(scenario, "stall for 3s at holder sql COMMIT").value
    assert round(wake_time) == (3 if driver.name in ("sqlite3", "psycopg") else 2)


def test_kill_during_lock_wait_rolls_back_rows_and_releases_locks(driver):
    async def scenario(world):
        db = driver.create_database(world, UNIQUE_KEY_SCHEMA)
        holder = world.spawn("holder", driver.make_insert_main())
        waiter = world.spawn("waiter", driver.make_insert_main(delay=1))
        await asyncio.sleep(2)
        waiter.kill(restart=False)
        holder.kill(restart=False)
        await world.spawn("third", driver.make_insert_main("c"))
        return db.query("SELECT * FROM orders")

    assert retrylab.run(scenario, "stall at holder sql COMMIT").value == [("c",)]


def test_current_timestamp_returns_virtual_time(driver):
    async def scenario(world):
        db = driver.create_database(
            world, "CREATE TABLE t (k INT, at TIMESTAMP DEFAULT CURRENT_TIMESTAMP)"
        )

        async def main(process):
            await asyncio.sleep(3600)
            async with driver.open_connection() as execute_sql:
                await execute_sql("INSERT INTO t (k) VALUES (1)")
                await execute_sql("commit")

        await world.spawn("app", main)
        return str(db.query("SELECT at FROM t")[0][0])

    assert retrylab.run(scenario).value[:11] == "2026-01-01 "


def test_explore_injects_faults_only_into_first_repeats_of_poll(driver):
    async def scenario(world):
        driver.create_database(world, UNCONSTRAINED_SCHEMA)

        async def poll_orders(process):
            async with driver.open_connection() as execute_sql:
                while not await execute_sql("SELECT * FROM orders"):
                    await asyncio.sleep(0.1)

        world.spawn("writer", driver.make_insert_main(delay=1), faults=[])
        await world.spawn("poller", poll_orders, faults=["crash"])

    result = retrylab.explore(scenario, 1)
    assert result.ok and "polling" in result.message


def test_trace_shows_statement_with_result_and_source_location(driver):
    async def scenario(world):
        driver.create_database(world, UNCONSTRAINED_SCHEMA)

        async def main(process):
            await driver.make_insert_main()(process)
            async with driver.open_connection() as execute_sql:
                await execute_sql("SELECT k, 7 FROM orders")

        await world.spawn("app", main)

    run = retrylab.run(scenario)
    for expected_text in (
        "ON CONFLICT DO NOTHING  -> 1 row",
        "SELECT k, 7 FROM orders  -> ('a', 7)",
    ):
        assert expected_text in repr(run)
    assert "SELECT k, 7 FROM orders" in render_diagram_svg(run)
    assert run.trace[0].steps == (run.steps[0],)
    assert run.trace[0].where.file == __file__


@pytest.mark.parametrize(
    "script",
    [
        "a; SAVEPOINT s; b; ROLLBACK TO s",
        'SAVEPOINT "s"; a; ROLLBACK TO SAVEPOINT "s"; RELEASE SAVEPOINT "s"',
        "a; SAVEPOINT s; b; SAVEPOINT t; c; ROLLBACK TO S; d; ROLLBACK TO s",
        "a; SAVEPOINT s; b; SAVEPOINT s; c; RELEASE s; ROLLBACK TO s",
        "a; SAVEPOINT s; b; RELEASE s",
    ],
)
def test_write_rolled_back_to_savepoint_is_not_flagged_committed(driver, script):
    async def main(process):
        async with driver.open_connection() as execute_sql:
            for text in script.split("; "):
                is_key = len(text) == 1
                await execute_sql(f"INSERT INTO orders VALUES ('{text}')" if is_key else text)
            await execute_sql("commit")

    async def scenario(world):
        db = driver.create_database(world, UNCONSTRAINED_SCHEMA)
        await world.spawn("app", main)
        return db.query("SELECT k FROM orders ORDER BY k DESC LIMIT 1")

    run = retrylab.run(scenario)
    committed = [event.text for event in run.trace if getattr(event, "committed", False)]
    assert committed == [f"INSERT INTO orders VALUES ('{key}')" for (key,) in run.value]


def test_sqlite_executemany_resumes_after_a_lock_conflict_without_repeating_rows():
    async def scenario(world):
        db = world.database(UNCONSTRAINED_SCHEMA)
        writer, lock_holder = (sqlite3.connect(db.path, isolation_level=None) for _ in range(2))
        pending_statements = ["BEGIN IMMEDIATE"]

        class LockingValue:
            """Takes the write lock within the batch, as another live process can."""

            def __conform__(self, protocol):
                if pending_statements:
                    lock_holder.execute(pending_statements.pop())
                    asyncio.get_running_loop().call_later(1, lock_holder.rollback)
                return "b"

        cursor = writer.executemany("INSERT INTO orders VALUES (?)", [["a"], [LockingValue()]])
        return cursor.rowcount, db.query("SELECT k FROM orders")

    run = retrylab.run(scenario)
    assert run.value == (2, [("a",), ("b",)]), run.message


def test_search_frees_each_run(driver):
    loops = weakref.WeakSet()

    async def scenario(world):
        loops.add(asyncio.get_running_loop())
        driver.create_database(world, UNIQUE_KEY_SCHEMA)
        await world.spawn("app", driver.make_insert_main())

    assert retrylab.explore(scenario, 1, faults=["crash", "stall"]).schedules > 5
    gc.collect()
    assert len(loops) <= 1  # `driver` keeps the last run's database.
