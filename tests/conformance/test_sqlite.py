"""Each row gives the same result on plain sqlite3 and on a world's database."""

import asyncio
import pickle
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import retrylab
from retrylab.sim.sql.sqlite_service import InProcessLink

from .sqlite_rows import ROWS, SCHEMA, SELECT, UPDATE, open_autocommit


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:Passing more than 1 positional")
@pytest.mark.parametrize("row", ROWS)
def test_row_on_plain_sqlite(row, tmp_path):
    path = tmp_path / "plain.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(SCHEMA)
    assert asyncio.run(row(path)) == ROWS[row]


@pytest.mark.parametrize("row", ROWS)
def test_row_in_simulator(row):
    async def scenario(world):
        path = world.database(SCHEMA).path
        return await world.spawn("app", lambda process: row(path))

    run = retrylab.run(scenario)
    assert run.value == ROWS[row], run


def test_rows_in_child_process(monkeypatch):
    """The rows share one run, because starting an interpreter takes longer than all of them."""
    monkeypatch.chdir(Path(__file__).parent)

    async def scenario(world):
        results = {}
        for row in ROWS:
            arguments = f"{row.__name__!r}, {world.database(SCHEMA).path!r}"
            results[row] = await world.spawn(
                row.__name__, f"sqlite_rows:run_row_by_name({arguments})"
            )
        return results

    run = retrylab.run(scenario)
    assert run.value == ROWS, run.message


@pytest.mark.parametrize(
    ("sql", "closes_connection"),
    [(SELECT, False), (SELECT, True), (f"{UPDATE} RETURNING id", False)],
)
def test_crash_releases_locks_of_unfinished_cursor(sql, closes_connection):
    async def scenario(world):
        database = world.database(SCHEMA)

        async def hold_cursor(process):
            connection = open_autocommit(database.path)
            _cursor = connection.execute(sql)
            if closes_connection:
                connection.close()
            await asyncio.sleep(60)

        async def write_rows(process):
            sqlite3.connect(database.path, isolation_level=None).execute(UPDATE)
            return round(world.now)

        holder = world.spawn("holder", hold_cursor)
        await asyncio.sleep(1)
        writer = world.spawn("writer", write_rows)
        await asyncio.sleep(1)
        holder.kill(restart=False)
        return await writer, database.query("SELECT min(id) FROM jobs")

    assert retrylab.run(scenario).value == (2, [(11,)])


@pytest.mark.skipif(sqlite3.sqlite_version_info < (3, 43), reason="Requires SQLite 3.43.")
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("unixepoch('subsec')", 1767258001.5),
        ("datetime('SUBSECOND', '+1 day')", "2026-01-02 09:00:01.500"),
        ("strftime('%F %H:%M:%f', 'subsec')", "2026-01-01 09:00:01.500"),
        ("timediff('now', '2026-01-01')", "+0000-00-00 09:00:01.500"),
        ("timediff('2026-01-01', 'subsec')", "-0000-00-00 09:00:01.500"),
    ],
)
def test_subsec_and_timediff_use_virtual_time(expression, expected):
    async def scenario(world):
        database = world.database()
        await asyncio.sleep(1.5)
        return database.query(f"SELECT {expression}")

    assert retrylab.run(scenario).value == [(expected,)]


def test_discarded_returning_cursor_that_cannot_commit_gives_no_verdict():
    async def scenario(world):
        path = world.database(SCHEMA).path
        _reader = sqlite3.connect(path).execute(SELECT)
        open_autocommit(path).execute(f"{UPDATE} RETURNING id")
        await asyncio.sleep(1)

    run = retrylab.run(scenario)
    assert run.status == "no verdict" and "unread RETURNING rows" in run.message


def test_statement_makes_two_calls_with_picklable_arguments(monkeypatch):
    methods, original_call = [], InProcessLink.call_method

    class Key:  # A local class cannot be pickled.
        def __conform__(self, protocol):
            return 1

        def __str__(self):
            return "key"

    def record_call(link, method, *args):
        methods.append(method)
        return original_call(link, method, *pickle.loads(pickle.dumps(args)))

    async def scenario(world):
        connection = sqlite3.connect(world.database(SCHEMA).path)

        async def main(process):
            monkeypatch.setattr(InProcessLink, "call_method", record_call)
            connection.execute("SELECT ?, ?, ?", [Key(), memoryview(b"a"), "b"]).fetchall()

        await world.spawn("app", main)

    assert retrylab.run(scenario).trace[0].text == "SELECT key, b'a', 'b'"
    assert methods == ["begin_statement", "finish_statement"]
