"""The proxy's steps and faults for asyncpg, its guards, and its login to the real server."""

import asyncio
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import retrylab

psycopg = pytest.importorskip("psycopg")
asyncpg = pytest.importorskip("asyncpg")

SCHEMA = "CREATE TABLE orders (id INT, key TEXT, is_paid BOOL)"


def create_order_scenario(server_url):
    async def scenario(world):
        db = world.database(SCHEMA, server=server_url)

        async def main(process):
            async with asyncpg.create_pool(db.url, min_size=1) as pool:
                async with pool.acquire() as connection, connection.transaction():
                    await connection.execute("INSERT INTO orders VALUES ($1, $2, true)", 7, "a")
                await pool.fetch("SELECT * FROM orders")

        error_name = None
        try:
            await world.spawn("app", main)
        except Exception as error:
            error_name = type(error).__name__
        return error_name, db.query("SELECT id FROM orders")

    return scenario


def test_asyncpg_statements_are_steps_with_text_result_and_location(postgres_url):
    run = retrylab.run(create_order_scenario(postgres_url))
    assert [(event.text, event["answer"]) for event in run.trace] == [
        ("INSERT INTO orders VALUES (7, 'a', true)", "1 row"),
        ("COMMIT", "done"),
        ("SELECT * FROM orders", "(7, 'a', 't')"),
    ]
    assert {event.where.file for event in run.trace} == {__file__}


@pytest.mark.parametrize(
    ("plan", "has_error", "expected_rows"),
    [
        ("crash at app sql COMMIT", False, [(7,)]),
        ("crash at app sql SELECT orders", False, [(7,), (7,)]),
        ("cancel at app sql INSERT orders", False, [(7,)]),
        ("drop-store-reply at app sql INSERT orders", False, [(7,)]),
        ("drop-store-reply at app sql COMMIT", False, [(7,), (7,)]),
        ("drop-store-request at app sql INSERT orders", False, [(7,)]),
        ("drop-store-request at app sql COMMIT", False, [(7,)]),
    ],
)
def test_fault_at_asyncpg_statement(plan, has_error, expected_rows, postgres_url):
    run = retrylab.run(create_order_scenario(postgres_url), plan)
    assert (run.value[0] is not None, run.value[1]) == (has_error, expected_rows), run


def test_dropped_commit_matches_real_closed_socket(postgres_url):
    def commit_on_closed_connection(url, close_socket):
        connection = psycopg.connect(url)
        connection.execute("CREATE TABLE uncommitted (id INT)")
        close_socket(connection)
        with pytest.raises(psycopg.OperationalError):
            connection.commit()
        with psycopg.connect(url) as new_connection:
            table = new_connection.execute("SELECT to_regclass('uncommitted')").fetchone()
        return connection.broken, table

    def shut_down_socket(connection):
        with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    async def scenario(world):
        db = world.database(server=postgres_url)

        async def main(process):
            return commit_on_closed_connection(db.url, lambda connection: None)

        return await world.spawn("app", main)

    run = retrylab.run(scenario, "drop-store-request at app sql COMMIT")
    expected = commit_on_closed_connection(postgres_url, shut_down_socket)
    assert run.value == expected == (True, (None,)), run


@pytest.mark.parametrize(("variant", "row_count"), [("cancel", 0), ("cancel midway", 1)])
def test_cancelled_psycopg_statement_executes_only_if_sent(variant, row_count, postgres_url):
    async def scenario(world):
        db = world.database(SCHEMA, server=postgres_url)

        async def main(process):
            async with await psycopg.AsyncConnection.connect(db.url, autocommit=True) as connection:
                with suppress(asyncio.CancelledError):
                    await connection.execute("INSERT INTO orders VALUES (%s)", [1])
                return await (await connection.execute("SELECT count(*) FROM orders")).fetchone()

        return await world.spawn("app", main)

    assert retrylab.run(scenario, f"{variant} at app sql INSERT orders").value == (row_count,)


def test_asyncpg_connection_to_other_database_has_no_verdict(postgres_url):
    async def scenario(world):
        world.database(server=postgres_url)
        await asyncpg.connect(postgres_url)

    run = retrylab.run(scenario)
    assert run.status == "no verdict" and "a real database, 'postgres'" in run.message


def test_maintenance_database_answers_only_catalog_queries(postgres_url):
    async def scenario(world):
        db = world.database(SCHEMA, server=postgres_url)

        async def main(process):
            connection = await asyncpg.connect(postgres_url)
            query = "SELECT count(*) FROM pg_database WHERE datname = $1"
            print(await connection.fetchval(query, db.url.rpartition("/")[2]))
            await connection.execute("INSERT INTO orders VALUES (1)")

        await world.spawn("app", main)

    run = retrylab.run(scenario)
    assert run.output == "1\n"
    assert run.status == "no verdict" and "a real database, 'postgres'" in run.message


@pytest.mark.parametrize(
    ("sql", "status"), [("SELECT datname FROM pg_database", "held"), (SCHEMA, "no verdict")]
)
def test_migration_can_only_query_catalog_of_maintenance_database(sql, status, postgres_url):
    def migrate(url):
        with psycopg.connect(url, dbname="postgres") as connection:
            connection.execute(sql)

    async def scenario(world):
        world.database(migrate, server=postgres_url)

    assert retrylab.run(scenario).status == status


def test_blocking_libpq_call_has_no_verdict(postgres_url):
    async def scenario(world):
        psycopg.connect(world.database(server=postgres_url).url).pgconn.exec_(b"SELECT 1")

    assert "psycopg.pq" in retrylab.run(scenario).message


@pytest.fixture(scope="module")
def restricted_url(postgres_url, require_dependency):
    """A URL template for roles that are not superusers, and that each log in by another method."""
    openssl = require_dependency(program="openssl")
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        directory = Path(admin.execute("SHOW data_directory").fetchone()[0])
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
        outputs = "subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
        arguments = [openssl, *request.split(), *outputs.split()]
        subprocess.run(arguments, cwd=directory, check=True, capture_output=True)
        (directory / "server.key").chmod(0o600)
        if os.name == "posix":
            shutil.chown(directory / "server.key", directory.stat().st_uid)
        rules_path = directory / "pg_hba.conf"
        rules = rules_path.read_text()
        rules_path.write_text(
            "host all by_password all password\nhost all by_md5 all md5\n"
            "host all by_scram all scram-sha-256\nhostssl all by_tls all scram-sha-256\n"
            f"host all by_tls all reject\n{rules}"
        )
        roles = ("by_password", "by_scram", "by_tls", "by_md5")
        for role in roles:
            if role == "by_md5":
                admin.execute("SET password_encryption = md5")
            admin.execute(f"CREATE ROLE {role} LOGIN CREATEDB PASSWORD 'secret'")
        admin.execute("ALTER SYSTEM SET ssl = on")
        admin.execute("SELECT pg_reload_conf(), pg_sleep(0.2)")
        template = postgres_url.replace("lab@", "{role}:secret@")
        yield template + f"?sslrootcert={directory / 'server.crt'}&sslmode={{sslmode}}"
        admin.execute(f"DROP ROLE {', '.join(roles)}")
        rules_path.write_text(rules)
        admin.execute("ALTER SYSTEM RESET ssl")
        admin.execute("SELECT pg_reload_conf(), pg_sleep(0.2)")


@pytest.mark.parametrize("role", ["by_password", "by_md5", "by_scram", "by_tls"])
def test_proxy_logs_in_with_credentials_of_server_url(role, restricted_url):
    url = restricted_url.format(role=role, sslmode="verify-full" if role == "by_tls" else "disable")
    run = retrylab.run(create_order_scenario(url))
    assert run.value == (None, [(7,)]), run


def test_role_without_superuser_gets_deadlock_error_and_reused_database(restricted_url):
    url = restricted_url.format(role="by_scram", sslmode="disable")
    database_ids = set()

    async def scenario(world):
        db = world.database(SCHEMA, server=url)
        database_ids.update(db.query("SELECT oid FROM pg_database WHERE datname ~ 'scratch'"))
        first, second = [await asyncpg.connect(db.url) for _ in range(2)]
        await first.execute("BEGIN; SELECT pg_advisory_xact_lock(1)")
        await second.execute("BEGIN; SELECT pg_advisory_xact_lock(2)")
        results = await asyncio.gather(
            first.execute("SELECT pg_advisory_xact_lock(2)"),
            second.execute("SELECT pg_advisory_xact_lock(1)"),
            return_exceptions=True,
        )
        assert [type(result) for result in results] == [asyncpg.DeadlockDetectedError, str]
        assert world.now == 1

    result = retrylab.explore(scenario)
    assert result.ok and len(database_ids) == 1, result


def test_default_timeout_of_role_expires_in_virtual_time(restricted_url):
    url = restricted_url.format(role="by_password", sslmode="disable")

    async def scenario(world):
        connection = await asyncpg.connect(world.database(server=url).url)
        await asyncio.sleep(3599)
        was_closed = connection.is_closed()
        await asyncio.sleep(2)
        return was_closed, connection.is_closed()

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("ALTER ROLE by_password SET idle_session_timeout = '1h'")
    assert retrylab.run(scenario).value == (False, True)
