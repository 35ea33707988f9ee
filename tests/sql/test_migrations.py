"""`world.database(migrate)`, the reset between schedules, and the lifetime of scratch databases."""

import asyncio
import random
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import retrylab

psycopg = pytest.importorskip("psycopg")


@pytest.fixture(params=["sqlite", "postgresql"])
def server_url(request, tmp_path, monkeypatch):
    """The server's URL, or None for SQLite, which gets a private temporary directory."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres_url")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return None


def connect(url):
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))
    return psycopg.connect(url, autocommit=True)


def list_scratch_databases(server_url):
    if server_url is None:
        return sorted(path.name for path in Path(tempfile.gettempdir()).glob("retrylab_scratch*"))
    with connect(server_url) as connection:
        rows = connection.execute("SELECT datname FROM pg_database WHERE datname ~ '^retrylab'")
        return sorted(name for (name,) in rows)


@pytest.mark.parametrize("jobs", [1, 2])
def test_migration_runs_once_per_search(jobs, server_url, tmp_path):
    log_path = tmp_path / "migrations.log"

    async def scenario(world):
        def migrate(url):
            with log_path.open("a") as log:
                print(random.random(), file=log)
            with connect(url) as connection:
                connection.execute("CREATE TABLE t (n INT)")
                connection.execute("INSERT INTO t VALUES (0)")

        db = world.database(migrate, server=server_url)
        assert db.query("SELECT n FROM t") == [(0,)]

        async def main(process):
            with connect(db.url) as connection:
                await process.effect(f"draw-{random.randrange(1000)}")
                for _ in range(3):
                    connection.execute("INSERT INTO t VALUES (1)")

        await world.spawn("app", main)

    result = retrylab.explore(scenario, 1, faults=["crash", "stall"], jobs=jobs)
    assert result.ok, result
    assert len(log_path.read_text().split()) == 1
    assert list_scratch_databases(server_url) == []


def test_migration_can_use_event_loop_and_subprocess(postgres_url):
    asyncpg = pytest.importorskip("asyncpg")
    program = (
        "import sys, psycopg2; connection = psycopg2.connect(sys.argv[1]); "
        "connection.cursor().execute('INSERT INTO t DEFAULT VALUES'); connection.commit()"
    )

    async def migrate(url):
        connection = await asyncpg.connect(url)
        await connection.execute("CREATE TABLE t (created date DEFAULT now())")
        subprocess.run([sys.executable, "-c", program, url], check=True)

    async def scenario(world):
        db = world.database(migrate, server=postgres_url)
        await asyncio.sleep(86400)
        db.query("INSERT INTO t DEFAULT VALUES")
        return db.query("SELECT created::text FROM t")

    run = retrylab.run(scenario)
    assert run.value == [("2026-01-01",), ("2026-01-02",)], run


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE t (created timestamp DEFAULT CURRENT_TIMESTAMP)",
        "CREATE TABLE t (id uuid DEFAULT gen_random_uuid())",
        "CREATE FUNCTION get_time() RETURNS timestamptz LANGUAGE sql AS 'SELECT now()'",
    ],
)
def test_real_clock_that_bypassed_proxy_has_no_verdict(sql, postgres_url):
    program = (
        "import sys, psycopg2; connection = psycopg2.connect(sys.argv[1]); "
        "connection.cursor().execute(sys.argv[2]); connection.commit()"
    )

    async def scenario(world):
        db = world.database(server=postgres_url)
        subprocess.run([sys.executable, "-c", program, db.url, sql], check=True)
        db.query("SELECT 1")

    run = retrylab.run(scenario)
    assert run.status == "no verdict" and "world.database(migrate)" in run.message


def test_migration_error_is_reported(server_url):
    def migrate(url):
        raise OSError("alembic.ini is missing")

    async def scenario(world):
        world.database(migrate, server=server_url)

    run = retrylab.run(scenario)
    assert run.cause == "exception" and "alembic.ini is missing" in run.message
    assert list_scratch_databases(server_url) == []


SHOP_SCHEMA = """
    CREATE TABLE users (id INT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name TEXT);
    CREATE TABLE orders (id SERIAL, user_id INT REFERENCES users,
        total INT GENERATED ALWAYS AS (id * 2) STORED);
    CREATE TABLE audit (n SERIAL);
    CREATE FUNCTION write_audit() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO audit DEFAULT VALUES; RETURN NEW; END $$;
    CREATE TRIGGER write_audit AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION write_audit();
    INSERT INTO users (name) VALUES ('a'), (E'b\\n'); INSERT INTO orders (user_id) VALUES (2);
"""


@pytest.mark.parametrize(
    ("change", "is_recreated"),
    [
        ("UPDATE users SET name = 'c' WHERE id = 1", False),
        ("DELETE FROM orders", False),
        ("BEGIN; INSERT INTO users (name) VALUES ('c'); ROLLBACK", False),
        ("DO $$ BEGIN CREATE TABLE extra (); END $$", True),
        ("DROP TRIGGER write_audit ON orders", True),
    ],
)
def test_each_schedule_starts_from_same_state(change, is_recreated, postgres_url):
    states, database_ids = [], set()

    async def scenario(world):
        db = world.database(SHOP_SCHEMA, server=postgres_url)
        database_ids.update(db.query("SELECT oid FROM pg_database WHERE datname ~ 'scratch.*1$'"))
        if len(states) != 1:  # The second schedule differs, and must leave no trace either.
            db.query("INSERT INTO orders (user_id) VALUES (1)")
        tables = db.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")
        states.append([db.query(f"SELECT ctid::text, * FROM {name}") for (name,) in tables])
        db.query(change)
        await world.spawn("app", lambda process: process.effect("done"))

    assert retrylab.explore(scenario, 1, faults=["crash"]).ok
    del states[1]
    assert len(states) > 1 and all(state == states[0] for state in states)
    assert (len(database_ids) > 1) == is_recreated


def test_next_search_drops_database_of_killed_search_but_not_of_live_search(server_url):
    program = f"""
import os, retrylab
async def scenario(world):
    world.database(lambda url: None, server={server_url!r})
    os.write(1, b"ready\\n")
    os.read(0, 1)
retrylab.run(scenario)
"""

    async def scenario(world):
        world.database(server=server_url)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other_search:
        assert other_search.stdout.readline() == b"ready\n"
        names = list_scratch_databases(server_url)
        assert retrylab.run(scenario).ok
        assert list_scratch_databases(server_url) == names != []
        other_search.kill()
    assert retrylab.run(scenario).ok
    assert list_scratch_databases(server_url) == []
