import asyncio
import gc

import pytest

import retrylab
from retrylab.tools import Harness, lab, tool_app

TOOLS = [lab.execute_sql, lab.commit]
TABLE = "CREATE TABLE t (n INTEGER CHECK (n > 0))"


def test_transaction_is_atomic_and_unknown_only_at_commit():
    outcomes = set()

    async def run_transaction(world):
        with lab.Database(TABLE) as database:
            world.serve("db", tool_app(TOOLS, shared=database))
            harness = Harness(world.client("db"), TOOLS)
            session = {"session": (await harness.call("begin_transaction")).value}
            for n in (1, 2):
                insert = {"sql": "INSERT INTO t VALUES (?)", "parameters": [n]}
                await harness.call("execute_sql", session | insert)
            assert database.query("SELECT * FROM t") == []
            result = await harness.call("commit", session)
            await world.settle()
            outcomes.add((result.status, len(database.query("SELECT * FROM t"))))
            assert (await harness.call("begin_transaction")).attempts == 1, (
                "The database lock was not released."
            )

    # The default search has a stall that outlasts the harness's deadline.
    assert retrylab.explore(run_transaction, 1, stall=10).ok
    assert outcomes == {("done", 2), ("failed", 0), ("unknown", 0), ("unknown", 2)}


@pytest.mark.parametrize("termination", ["close", "expiry"])
def test_session_termination_rolls_back_and_releases_lock(run_with_tools, termination):
    async def terminate_session(world, harness, client):
        session = (await harness.call("begin_transaction")).value
        await harness.call("execute_sql", {"session": session, "sql": "INSERT INTO t VALUES (1)"})
        locked_response = await client.post("/begin_transaction")
        await (harness.close(session) if termination == "close" else asyncio.sleep(31))
        return locked_response.status_code, (await client.post("/begin_transaction")).status_code

    with lab.Database(TABLE) as database:
        assert run_with_tools(TOOLS, terminate_session, shared=database, idle=30) == (429, 200)
        assert database.query("SELECT * FROM t") == []


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("INSERT INTO t VALUES (0)", "constraint"),
        ("SELEKT", "bad-sql"),
        ("COMMIT", "bad-sql"),
        ("PRAGMA user_version = 3", "bad-sql"),
        ("ATTACH ':memory:' AS other", "bad-sql"),
        (
            "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT max(n) FROM r",
            "bad-sql",
        ),
    ],
)
def test_execute_sql_rejects_invalid_statement_and_keeps_transaction_open(
    run_with_tools, sql, error
):
    async def execute_invalid_statement(world, harness, client):
        session = {"session": (await harness.call("begin_transaction")).value}
        calls = [("execute_sql", session | {"sql": sql}), ("commit", session), ("commit", session)]
        return [(await harness.call(*call)).error for call in calls]

    with lab.Database(TABLE) as database:
        assert run_with_tools(TOOLS, execute_invalid_statement, shared=database) == [
            error,
            None,
            "no-transaction",
        ]


def test_close_releases_lock_while_statement_is_referenced():
    with lab.Database("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2)") as database:
        connection = database.open_connection()
        connection.execute("BEGIN IMMEDIATE")
        connection.execute("DELETE FROM t")
        # This keeps the statement cache alive, as a retained frame of `connect` would.
        statements = gc.get_referents(connection)
        connection.close()
        assert database.open_connection().execute("BEGIN IMMEDIATE") and statements
        assert database.query("SELECT n FROM t") == [(1,), (2,)]
