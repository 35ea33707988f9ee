"""SQLite in a process that is started from an import string."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import retrylab

SCHEMA = "CREATE TABLE orders (key TEXT UNIQUE)"
SOURCE = """
import os
import sqlite3
import tempfile


def insert_order(key):
    with sqlite3.connect(os.environ["DATABASE"]) as connection:
        connection.execute("INSERT INTO orders VALUES (?)", [key])


async def insert_order_async(key):
    import aiosqlite

    async with aiosqlite.connect(os.environ["DATABASE"]) as connection:
        await connection.execute("INSERT INTO orders VALUES (?)", [key])
        await connection.commit()


def attach_database():
    connection = sqlite3.connect(":memory:")
    connection.execute("ATTACH ? AS real", [os.environ["DATABASE"]])
    connection.execute("DROP TABLE real.orders")


def reopen_scratch_file():
    with tempfile.TemporaryDirectory() as directory:
        sqlite3.connect(f"{directory}/a.db").execute("CREATE TABLE t (n)")
        os.rename(f"{directory}/a.db", f"{directory}/b.db")
        return sqlite3.connect(f"{directory}/b.db").execute("SELECT count(*) FROM t").fetchone()
"""


@pytest.fixture(autouse=True)
def write_app(tmp_path, monkeypatch):
    (tmp_path / "orders_app.py").write_text(SOURCE, encoding="utf-8")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("function", ["insert_order", "insert_order_async"])
def test_kill_rolls_back_transaction_and_wakes_waiting_process(function, require_dependency):
    require_dependency(module="aiosqlite")

    async def scenario(world):
        database = world.database(SCHEMA)
        env = {"DATABASE": database.path}
        holder = world.spawn("holder", f"orders_app:{function}('a')", env=env)
        await asyncio.sleep(1)
        waiter = world.spawn("waiter", f"orders_app:{function}('b')", env=env)
        await asyncio.sleep(1)
        holder.kill(restart=False)
        await waiter
        return world.now, database.query("SELECT key FROM orders")

    run = retrylab.run(scenario, "stall at holder sql COMMIT")
    finish_time, rows = run.value
    assert 2 < finish_time < 2.2 and rows == [("b",)], run
    assert "rolls back the transaction of holder" in repr(run)
    events = [event for event in run.trace if event.lane == "waiter"]
    assert [event["answer"] for event in events] == ["waits for a lock", "1 row", "done"]
    assert events[0].where.file.endswith("orders_app.py")
    pending = [changes for state in run.database_states for changes in state.pending]
    assert [changes.inserted for changes in pending] == [{"orders": [("a",)]}, {"orders": [("b",)]}]


def test_commit_persists_when_its_reply_is_lost():
    async def scenario(world):
        database = world.database(SCHEMA)
        with pytest.raises(sqlite3.IntegrityError):  # The restarted job repeats its INSERT.
            await world.spawn(
                "app", "orders_app:insert_order('a')", env={"DATABASE": database.path}
            )
        return database.query("SELECT key FROM orders")

    run = retrylab.run(scenario, "drop-store-reply at app sql COMMIT")
    assert run.value == [("a",)], run
    assert "OperationalError: disk I/O error" in repr(run)


@pytest.mark.parametrize("call", ["insert_order('a')", "attach_database"])
def test_real_file_is_rejected(call, tmp_path):
    file = tmp_path / "real.db"
    with closing(sqlite3.connect(file)) as connection:
        connection.execute(SCHEMA)
    original_bytes = file.read_bytes()

    async def scenario(world):
        await world.spawn("app", f"orders_app:{call}", env={"DATABASE": str(file)})

    run = retrylab.run(scenario)
    assert run.status == "no verdict"
    assert "real.db" in run.message and "orders_app.py" in run.message
    assert file.read_bytes() == original_bytes


def test_file_in_new_temporary_directory_is_allowed():
    async def scenario(world):
        return await world.spawn("app", "orders_app:reopen_scratch_file")

    assert retrylab.run(scenario).value == (0,)
