"""`world.database` in live mode has the steps, the faults and the rows of the simulator."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name

import pytest

import retrylab
from retrylab import live

psycopg = pytest.importorskip("psycopg")

SCHEMA = "CREATE TABLE ledger (cents int)"
# The job, whether it is given as an import string, the plan, and the expected row count.
CASES = [
    ("insert_with_sqlite3", True, "crash at job sql COMMIT", 1),
    ("insert_with_aiosqlite", False, "drop-store-reply at job sql COMMIT", 2),
    ("insert_with_psycopg", False, "drop-store-reply at job sql COMMIT", 2),
    ("insert_with_async_psycopg", True, "cancel at job sql COMMIT", 1),
    ("insert_with_asyncpg", True, "drop-store-reply at job sql INSERT ledger", 2),
]


@pytest.fixture(scope="module", autouse=True)
def importable_jobs():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(Path(__file__).parent)
        yield


def migrate_database(url):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"))
    else:
        connection = psycopg.connect(url)
    with closing(connection):
        connection.execute(SCHEMA)
        connection.commit()


def make_scenario(job_name, is_import_string, postgres_url):
    """Return a scenario that runs `job_name`, after a migration if `is_import_string`."""
    import_string = f"ledger_jobs:{job_name}"
    main = import_string if is_import_string else resolve_name(import_string)

    async def count_rows_after_job(world):
        schema = migrate_database if is_import_string else SCHEMA
        database = world.database(schema, server=None if "sqlite" in job_name else postgres_url)
        await world.spawn("job", main, env={"DATABASE_URL": database.url})
        return database.query("SELECT count(*) FROM ledger")[0][0], database.url

    return count_rows_after_job


@pytest.fixture(scope="module")
def live_runs(postgres_url):
    """Run the cases concurrently, so that each must keep its database apart from the others."""
    with ThreadPoolExecutor(len(CASES)) as pool:
        return [
            pool.submit(live.run, make_scenario(*job, postgres_url), plan)
            for *job, plan, _ in CASES
        ]


@pytest.mark.parametrize("case_index", range(len(CASES)))
def test_live_run_matches_simulator_and_drops_database(case_index, live_runs, postgres_url):
    *job, plan, expected_row_count = CASES[case_index]
    real = live_runs[case_index].result()
    simulated = retrylab.run(make_scenario(*job, postgres_url), plan)

    assert real.ok, real
    row_count, url = real.value
    assert row_count == simulated.value[0] == expected_row_count
    assert list(map(str, real.steps)) == list(map(str, simulated.steps))
    if url.startswith("sqlite"):
        assert not Path(url.removeprefix("sqlite:///")).parent.exists()
    else:
        with pytest.raises(psycopg.OperationalError, match="does not exist"):
            psycopg.connect(url)


def test_query_waits_for_lock_of_live_process():
    async def query_during_transaction(world):
        database = world.database(SCHEMA)
        world.spawn("job", "ledger_jobs:hold_exclusive_lock", env={"DATABASE_URL": database.url})
        while not world.effects("locked"):
            await asyncio.sleep(0.01)
        return database.query("SELECT cents FROM ledger")

    run = live.run(query_during_transaction, timeout=60)
    assert run.value == [(5,)], run


def test_postgres_has_real_clock_notifications_and_large_values(postgres_url):
    async def scenario(world):
        schema = "CREATE TABLE log (created_at timestamptz DEFAULT now())"
        database = world.database(schema, server=postgres_url)
        url = database.url

        async def receive_notification(process):
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute("LISTEN jobs")
                [echoed] = connection.execute("SELECT %s", ["x" * 2**21]).fetchone()
                await process.effect("listening")
                return len(echoed), next(connection.notifies()).payload

        job = world.spawn("job", receive_notification)
        while not world.effects("listening"):
            await asyncio.sleep(0.01)
        start_time = time.time()
        [(created_at,)] = database.query("INSERT INTO log DEFAULT VALUES RETURNING created_at")
        assert start_time <= created_at.timestamp() <= time.time()
        database.query("NOTIFY jobs, 'ready'")
        return await job

    run = live.run(scenario, timeout=60)
    assert run.value == (2**21, "ready"), run
