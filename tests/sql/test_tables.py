"""The rows that the viewer shows at each step."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import retrylab
from retrylab import views
from retrylab.core.execution.sql_tables import TableRecorder

SCHEMA = """
    CREATE TABLE stock (item TEXT, units INT); INSERT INTO stock VALUES ('lamp', 10);
    CREATE TABLE orders (item TEXT)
"""
UPDATE = "UPDATE stock SET units = units - 2"


@pytest.fixture(params=["sqlite", "postgres"])
def server(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None


def create_scenario(server, *scripts):
    """Return a scenario with one process per script. A number in a script is a sleep in seconds."""

    async def scenario(world):
        database = world.database(SCHEMA, server=server)

        async def run_script(script):
            if server:
                import psycopg

                connection = psycopg.connect(database.url, autocommit=True)
            else:
                connection = sqlite3.connect(database.path, isolation_level=None)
            with closing(connection):
                for statement in script:
                    if isinstance(statement, str):
                        cursor = connection.execute(statement)
                    else:
                        await asyncio.sleep(statement)
                return cursor.fetchall() if cursor.description else None

        jobs = [
            world.spawn(f"p{index}", lambda process, script=script: run_script(script))
            for index, script in enumerate(scripts)
        ]
        return await asyncio.gather(*jobs)

    return scenario


def list_displayed_rows(scenario, label, plan=""):
    """Return the rows of `stock` at the first diagram row whose text contains `label`."""
    diagram = views.fault_picker(scenario, plan=plan).state.scene["diagram"]
    row = next(row for row in diagram["rows"] if label in row["says"]["what"])
    table = diagram["databases"][row["databases"][0]]["tables"][0]
    return [(row["values"][1], row["change"], row["by"], row["new"]) for row in table["rows"]]


def test_update_is_pending_until_commit_or_rollback(server):
    scenario = create_scenario(server, ["BEGIN", "SELECT * FROM stock", UPDATE, "COMMIT"])
    assert list_displayed_rows(scenario, "SELECT") == [("10", "", "", False)]
    expected_pending = [("10", "delete", "p0", True), ("8", "insert", "p0", True)]
    assert list_displayed_rows(scenario, "UPDATE") == expected_pending
    assert list_displayed_rows(scenario, "COMMIT") == [
        ("10", "delete", "", True),
        ("8", "", "", True),
    ]
    rolled_back = list_displayed_rows(scenario, "rolls back", "crash at p0 sql COMMIT")
    assert rolled_back == [("10", "", "", True)]


def test_rollback_to_savepoint_removes_pending_rows(server):
    scenario = create_scenario(server, ["BEGIN", "SAVEPOINT a", UPDATE, "ROLLBACK TO a", "COMMIT"])
    assert list_displayed_rows(scenario, "ROLLBACK") == [("10", "", "", True)]


def test_search_that_holds_reads_no_tables(server, monkeypatch):
    monkeypatch.delattr(TableRecorder, "refresh_committed_rows")
    assert retrylab.explore(create_scenario(server, [UPDATE]), 1, faults=["stall"]).ok


def test_write_to_temporary_table_leaves_sqlite_database_unlocked():
    holder = ["CREATE TEMP TABLE t (n)", "BEGIN", "INSERT INTO t VALUES (1)", 60, "COMMIT"]
    run = retrylab.run(create_scenario(None, holder, [1, UPDATE]))
    assert run.ok and "waits for a lock" not in repr(run)


@pytest.mark.parametrize("isolation_level", ["READ COMMITTED", "SERIALIZABLE"])
def test_recording_leaves_no_postgres_lock_on_other_tables(postgres_url, isolation_level):
    locks_query = "SELECT mode FROM pg_locks WHERE relation = 'orders'::regclass"
    holder = [f"BEGIN ISOLATION LEVEL {isolation_level}", UPDATE, 2, "COMMIT"]
    assert retrylab.run(create_scenario(postgres_url, holder, [1, locks_query])).value[1] == []


def test_recording_does_not_wait_for_locked_postgres_table(postgres_url):
    scenario = create_scenario(postgres_url, ["BEGIN", "LOCK orders", 2, "COMMIT"], [1, UPDATE])
    assert list_displayed_rows(scenario, "UPDATE")[-1] == ("8", "", "", True)


def test_later_commit_is_not_pending_in_repeatable_read_transaction(postgres_url):
    reader = ["BEGIN ISOLATION LEVEL REPEATABLE READ", "SELECT * FROM stock", 2]
    reader += ["INSERT INTO orders VALUES ('lamp')", "COMMIT"]
    scenario = create_scenario(postgres_url, reader, [1, UPDATE])
    assert list_displayed_rows(scenario, "INSERT") == [("8", "", "", False)]
