"""Each script gives the same result in the simulator and on the real server, in real time."""

import asyncio
import re
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest

import retrylab

psycopg = pytest.importorskip("psycopg")
asyncpg = pytest.importorskip("asyncpg")

START_TIME = datetime(2026, 1, 1, 9, tzinfo=UTC)
SCHEMA = """
    CREATE TABLE a (id INT PRIMARY KEY, n INT); INSERT INTO a VALUES (1, 0), (2, 0);
    CREATE TABLE child (id INT REFERENCES a DEFERRABLE INITIALLY DEFERRED);
    CREATE TYPE colour AS ENUM ('red', 'today');
    CREATE FUNCTION claim_row() RETURNS text LANGUAGE plpgsql AS $$ BEGIN
        SET LOCAL lock_timeout = '20ms';
        IF true THEN UPDATE a SET n = CASE WHEN true THEN 3 END; END IF;
        RETURN 'claimed';
    EXCEPTION WHEN OTHERS THEN RETURN SQLSTATE || ' ' || SQLERRM;
    END $$;
"""
DIAGNOSTIC_FIELDS = ("severity", "sqlstate", "message_primary", "message_detail", "message_hint")
DIAGNOSTIC_FIELDS += ("context", "source_file", "source_line", "source_function")


async def try_statement(connection, sql, parameters=None):
    """Return the column names and rows of `sql`, or the fields of its error without numeric IDs."""
    try:
        cursor = await connection.execute(sql, parameters)
    except psycopg.Error as error:
        fields = {name: getattr(error.diag, name) for name in DIAGNOSTIC_FIELDS}
        fields["message_detail"] = re.sub(r"\d+", "N", fields["message_detail"] or "")
        return type(error).__name__, fields, connection.closed
    if not cursor.description:
        return cursor.statusmessage
    return [column.name for column in cursor.description], await cursor.fetchall()


@asynccontextmanager
async def connect(url, **options):
    connection = await psycopg.AsyncConnection.connect(url, autocommit=True, **options)
    try:
        yield connection
    finally:
        await connection.close()


def create_script(*statements, holder_sql="", **options):
    """Return a script that runs `statements`, and sleeps for each number of seconds among them."""

    async def run_statements(url):
        results = []
        async with connect(url) as holder, connect(url, **options) as connection:
            await holder.execute(f"BEGIN; {holder_sql}")
            for statement in statements:
                if isinstance(statement, str):
                    results.append(await try_statement(connection, statement))
                else:
                    await asyncio.sleep(statement)
        return results

    return run_statements


async def run_deadlock(url):
    async with connect(url) as first, connect(url) as second:
        await first.execute("SET deadlock_timeout = '1min'; BEGIN; UPDATE a SET n = 1 WHERE id = 1")
        await second.execute("SET deadlock_timeout = 300; BEGIN; UPDATE a SET n = 2 WHERE id = 2")
        updates = [try_statement(item, "UPDATE a SET n = 3") for item in (first, second)]
        return await asyncio.gather(*updates)


async def run_autocommit_write_of_disconnected_client(url):
    async with connect(url) as holder:
        await holder.execute("BEGIN; UPDATE a SET n = 1")
        waiter = await asyncpg.connect(url)
        update = asyncio.create_task(waiter.execute("UPDATE a SET n = n + 10"))
        await asyncio.sleep(0.3)
        waiter._transport.abort()
        await asyncio.gather(update, return_exceptions=True)
        await holder.execute("COMMIT")
        await holder.execute("BEGIN; LOCK TABLE a")  # Waits for the update.
        return await try_statement(holder, "SELECT n FROM a")


async def run_pipeline_with_error(url):
    async with connect(url) as connection:
        with pytest.raises(psycopg.errors.UniqueViolation):
            async with connection.pipeline():
                await connection.execute("SET lock_timeout = '1min'")
                for row_id in (3, 1, 4):
                    await connection.execute("INSERT INTO a VALUES (%s, 0)", [row_id])
        await connection.cursor().executemany("INSERT INTO a VALUES (%s, 1)", [[5], [6]])
        return [
            await try_statement(connection, "INSERT INTO child VALUES (%s)", [9]),
            await try_statement(connection, "SELECT * FROM a ORDER BY id"),
            await try_statement(connection, "SHOW lock_timeout"),
        ]


async def run_large_copy(url):
    async with connect(url) as connection:
        async with connection.cursor().copy("COPY a FROM STDIN") as copy:
            await copy.write("".join(f"{n}\t{n}\n" for n in range(3, 50_000)))
        with pytest.raises(psycopg.errors.UniqueViolation):
            async with connection.cursor().copy("COPY a FROM STDIN") as copy:
                await copy.write_row((1, 1))
        async with connection.cursor().copy("COPY (SELECT * FROM a LIMIT 9) TO STDOUT") as copy:
            rows = [row async for row in copy.rows()]
        text = "x" * 2_000_000
        return rows, await try_statement(connection, "SELECT %s::text", [text]) == (
            ["text"],
            [(text,)],
        )


async def run_psycopg_notifications(url):
    async with connect(url) as listener, connect(url) as sender:
        await listener.execute("LISTEN jobs")
        await sender.execute("BEGIN; NOTIFY jobs, 'lost'; ROLLBACK; BEGIN; NOTIFY jobs, 'a'")
        before_commit = [item.payload async for item in listener.notifies(timeout=0.05)]
        await sender.execute("SELECT pg_notify('jobs', 'b'); COMMIT")
        return before_commit, [item.payload async for item in listener.notifies(stop_after=2)]


async def run_asyncpg_features(url):
    results, payloads = [], asyncio.Queue()
    async with asyncpg.create_pool(url, min_size=2, max_size=2) as pool, pool.acquire() as first:
        await first.add_listener("jobs", lambda *arguments: payloads.put_nowait(arguments[3]))
        await pool.execute("SELECT pg_notify('jobs', $1)", "a")
        results.append(await payloads.get())
        await first.reset()
        await pool.executemany("INSERT INTO a VALUES ($1, $2)", [(3, 3), (4, 4)])
        await pool.copy_records_to_table("a", records=[(5, 5)])
        results.append(await pool.fetchval("SELECT ARRAY['red']::colour[]"))
        statement = await first.prepare("SELECT n FROM a WHERE id > $1 ORDER BY id")
        async with first.transaction():
            results.append([row["n"] async for row in statement.cursor(1, prefetch=2)])
            await first.execute("UPDATE a SET n = 9")
            for sql in ("UPDATE a SET n = $1", "SELECT missing FROM a WHERE n = $1"):
                try:
                    await pool.execute(sql, 1, timeout=0.1)
                except (TimeoutError, asyncpg.PostgresError) as error:
                    results.append(type(error).__name__)
        results.append(await pool.fetchval("SELECT sum(n) FROM a"))
    return results


UPDATE = "UPDATE a SET n = 1"
SCRIPTS = {
    "lock_timeout": create_script("SET lock_timeout = 20", UPDATE, "SELECT 1", holder_sql=UPDATE),
    "lock_timeout in the same query": create_script(
        f"SET LOCAL lock_timeout TO '20ms'; {UPDATE}", "SHOW lock_timeout", holder_sql=UPDATE
    ),
    "lock_timeout after another statement": create_script(
        f"SELECT 1; SET lock_timeout = 20; {UPDATE}; SET lock_timeout = 0", holder_sql=UPDATE
    ),
    "lock_timeout from set_config": create_script(
        "SELECT set_config('lock_timeout', '0.02s', false)", UPDATE, holder_sql=UPDATE
    ),
    "lock_timeout in a handler": create_script("SELECT claim_row()", holder_sql=UPDATE),
    "lock_timeout in a handler after a CASE that precedes LOOP": create_script(
        """DO $$ DECLARE item text; BEGIN
            SET LOCAL lock_timeout = 20;
            FOR item IN SELECT CASE WHEN true THEN 'x' END LOOP UPDATE a SET n = 1; END LOOP;
        EXCEPTION WHEN lock_not_available THEN NULL;
        END $$""",
        holder_sql=UPDATE,
    ),
    "lock_timeout as a column of a quoted table": create_script(
        "CREATE TEMP TABLE jobs AS SELECT 1 AS lock_timeout",
        'UPDATE "jobs" SET "lock_timeout" = 30',
        "SELECT * FROM jobs",
    ),
    "NOWAIT": create_script("SELECT * FROM a FOR UPDATE NOWAIT", holder_sql=UPDATE),
    "statement_timeout in a lock wait": create_script(
        UPDATE, holder_sql=UPDATE, options="-c statement_timeout=200"
    ),
    "idle_in_transaction_session_timeout": create_script(
        *("SET idle_in_transaction_session_timeout = 200", 0.3, "BEGIN", UPDATE, 0.4, "COMMIT")
    ),
    "idle_session_timeout": create_script(0.4, "SELECT 1", options="--idle-session-timeout=200"),
    "deadlock_timeout": run_deadlock,
    "timer settings": create_script(
        *("SET lock_timeout = 120000", "SHOW lock_timeout", "SET lock_timeout = 'soon'", "BEGIN"),
        *("SET LOCAL lock_timeout = '1h'", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
        *("SELECT current_setting('lock_timeout')", "COMMIT", "SHOW lock_timeout", "RESET ALL"),
        *("SHOW lock_timeout", "SHOW deadlock_timeout"),
        options="-c lock_timeout=5s",
    ),
    "clock columns": create_script(
        "SELECT now(), current_date, current_time(2), localtime, localtimestamp, timeofday(), "
        "current_timestamp(0), clock_timestamp(), age(now()), gen_random_uuid() LIMIT 0",
        "SELECT pg_typeof(localtime), pg_typeof(current_time), pg_typeof(localtimestamp(1))",
    ),
    "text that resembles a clock": create_script(
        "SELECT 'now()', 'now', $x$ now() $x$, E'\\' now()', 'today'::colour AS current_date"
    ),
    "disconnect in a lock wait": run_autocommit_write_of_disconnected_client,
    "pipeline": run_pipeline_with_error,
    "COPY": run_large_copy,
    "psycopg notifications": run_psycopg_notifications,
    "asyncpg": run_asyncpg_features,
}


def run_script(server_url, script, schema=SCHEMA, **options):
    async def scenario(world):
        url = world.database(schema, server=server_url).url
        return await world.spawn("app", lambda process: script(url))

    return retrylab.run(scenario, **options)


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_result_matches_real_server(name, postgres_url):
    real_url = re.sub(r"/postgres$", "/reference", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE reference")
        try:
            with psycopg.connect(real_url) as connection:
                connection.execute(SCHEMA)
            expected = asyncio.run(SCRIPTS[name](real_url))
        finally:
            admin.execute("DROP DATABASE reference WITH (FORCE)")
    run = run_script(postgres_url, SCRIPTS[name])
    assert run.value == expected, run


CLOCK_SCHEMA = """
    CREATE TABLE t (id INT, created timestamptz DEFAULT CURRENT_TIMESTAMP, updated timestamptz);
    CREATE FUNCTION set_updated() RETURNS trigger AS 'BEGIN NEW.updated := now(); RETURN NEW; END'
        LANGUAGE plpgsql;
    CREATE TRIGGER set_updated BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION set_updated();
    CREATE FUNCTION get_dynamic_time(OUT result timestamptz) LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE 'SELECT ' || 'pg_catalog.now()' INTO result; END $$;
    CREATE VIEW clock AS SELECT localtimestamp AS reading;
    INSERT INTO t VALUES (0);
"""
SECONDS_BY_QUERY = {
    "SELECT created FROM t WHERE id = 0": 0,
    "INSERT INTO t VALUES (1) RETURNING created": 100,
    "INSERT INTO t VALUES (1) RETURNING updated": 100,
    "INSERT INTO t VALUES (1, 'now') RETURNING created": 100,
    "SELECT get_dynamic_time()": 100,
    "SELECT reading::timestamptz FROM clock": 100,
    'SELECT /* /* nested */ \' */ "now" ()': 100,
    "SELECT timestamptz 'NOW'": 100,
    "SELECT CAST('now' AS timestamp)::timestamptz": 100,
    "SELECT ('now'::text)::timestamptz": 100,
    "SELECT 'tomorrow 09:00'::timestamptz": 86400,
    "SELECT current_date + current_time": 100,
    "SELECT timestamptz '2025-01-01 09:00' + age(timestamp '2025-01-01')": 0,
    "SELECT statement_timestamp()": 300,
    "SELECT clock_timestamp() FROM pg_sleep(3600)": 3900,
    "SELECT timeofday()::timestamptz FROM pg_sleep_for('1 min')": 3960,
    "SELECT clock_timestamp() FROM pg_sleep_until(now() + '2 h')": 7300,
}


def test_every_clock_follows_virtual_time(postgres_url):
    async def read_clocks(url):
        async with connect(url, options="-c TimeZone=UTC") as connection:
            await asyncio.sleep(100)
            await connection.execute("BEGIN")
            await asyncio.sleep(200)
            seconds = {}
            for sql in SECONDS_BY_QUERY:
                [reading] = await (await connection.execute(sql)).fetchone()
                seconds[sql] = round((reading - START_TIME).total_seconds())
            cursor = await connection.execute("SELECT %s::timestamptz, %s", ["now", "now"])
            return seconds, await cursor.fetchone()

    run = run_script(postgres_url, read_clocks, CLOCK_SCHEMA)
    assert run.value == (SECONDS_BY_QUERY, (START_TIME + timedelta(seconds=100), "now")), run


def test_statement_timeout_interrupts_pg_sleep_and_ignores_real_time(postgres_url):
    slow_query = "SELECT count(*) FROM generate_series(1, 200000)"
    script = create_script("SET statement_timeout = 1", slow_query, "SELECT pg_sleep(3600)")
    run = run_script(postgres_url, script)
    assert run.value[1] == (["count"], [(200_000,)])
    assert run.value[2][1]["message_primary"] == "canceling statement due to statement timeout"
    assert run.trace[-1].time < 1


def test_nested_query_uses_virtual_time_and_non_time_arrays_are_unchanged(postgres_url):
    script = create_script(
        """SELECT query_to_xml('SELECT now()', true, true, '')::text,
            '{now}'::text[], '["today", "now"]'::jsonb"""
    )
    [(xml, words, document)] = run_script(postgres_url, script).value[0][1]
    assert "2026-01-01" in xml
    assert (words, document) == (["now"], ["today", "now"])


def test_random_functions_follow_seed(postgres_url):
    schema = """CREATE EXTENSION "uuid-ossp"; CREATE EXTENSION pgcrypto;
        CREATE TABLE t (id uuid DEFAULT public.uuid_generate_v4()); INSERT INTO t DEFAULT VALUES"""
    script = create_script(
        "SELECT id, gen_random_uuid(), random(), gen_random_bytes(20) FROM t",
    )
    first, repeated, other = (
        run_script(postgres_url, script, schema, seed=seed).value[0][1][0] for seed in (1, 1, 2)
    )
    assert first == repeated
    assert not set(first) & set(other)
    assert (first[0].version, first[1].version, len(first[3])) == (4, 4, 20)


@pytest.mark.parametrize(
    ("sql", "expected_text"),
    [
        ("SELECT gen_salt('bf')", "gen_salt()"),
        ("SELECT * FROM a TABLESAMPLE BERNOULLI (50)", "REPEATABLE"),
        ("SELECT xact_start FROM pg_stat_activity", "xact_start"),
        ("CREATE TABLE t (created timestamp DEFAULT 'now')", "'now'"),
        ("SELECT '[now,)'::tstzrange", "'[now,)'"),
        ("SELECT '{today}'::date[]", "'{today}'"),
        ("INSERT INTO leases (period) VALUES ('[2026-01-01, now)')", "now)'"),
        ("DO LANGUAGE plpython3u 'pass'", "plpython3u"),
        ("ALTER FUNCTION claim_row SET lock_timeout = 5", "SET clause"),
        ("DO $$ BEGIN EXECUTE 'SET lock_timeout = 5'; END $$", "set_config"),
    ],
)
def test_sql_that_cannot_be_redirected_has_no_verdict(sql, expected_text, postgres_url):
    run = run_script(postgres_url, create_script(sql))
    assert run.status == "no verdict" and expected_text in run.message


CHILD_PROGRAM = """
import asyncio, os, select
import asyncpg, psycopg

URL = os.environ["DATABASE_URL"]

def poll_socket():
    with psycopg.connect(URL, autocommit=True) as connection:
        connection.execute("LISTEN jobs")
        select.select([connection], [], [])
        connection.pgconn.consume_input()
        return connection.pgconn.notifies().extra.decode()

async def wait_with_psycopg():
    async with await psycopg.AsyncConnection.connect(URL, autocommit=True) as connection:
        try:
            await asyncio.wait_for(connection.execute("SELECT pg_sleep(60)"), 1)
        except TimeoutError:
            await connection.execute("LISTEN jobs")
        async for notification in connection.notifies():
            return notification.payload

async def notify_with_asyncpg():
    await asyncio.sleep(5)
    async with asyncpg.create_pool(URL, ssl="require", min_size=1) as pool:
        await pool.execute("SELECT pg_notify('jobs', $1)", "ready")
"""


def test_child_processes_exchange_notification(postgres_url, tmp_path, monkeypatch):
    (tmp_path / "listeners.py").write_text(CHILD_PROGRAM, encoding="utf-8")
    monkeypatch.chdir(tmp_path)

    async def scenario(world):
        env = {"DATABASE_URL": world.database(server=postgres_url).url}
        names = ("poll_socket", "wait_with_psycopg", "notify_with_asyncpg")
        jobs = [world.spawn(name, f"listeners:{name}", env=env) for name in names]
        return await asyncio.gather(*jobs), round(world.now)

    run = retrylab.run(scenario)
    assert run.value == (["ready", "ready", None], 5), run
